//! The selection of a shuffle's writer.

use std::fmt;

use crate::dependency::Dependency;
use crate::error::{Result, ShuffleError};
use crate::records::Framing;

/// How a writer buffers records. All three kinds produce the same file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WriterKind {
    /// One buffer per partition: Spark's `BypassMergeSortShuffleWriter`.
    Bypass,
    /// Pages of serialized records, sorted by partition: Spark's `UnsafeShuffleWriter`.
    Serialized,
    /// A combining hash table or a sortable buffer: Spark's `SortShuffleWriter`.
    Sort,
}

/// The writer selected for a shuffle, and the reason. `Display` formats both for a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WriterChoice {
    /// The selected writer.
    pub kind: WriterKind,
    /// The rule that selected it.
    pub reason: &'static str,
}

impl WriterChoice {
    /// Validates `requested_kind`. If there is none, follows Spark's `SortShuffleManager.registerShuffle`.
    pub(crate) fn select(
        dependency: &Dependency,
        requested_kind: Option<WriterKind>,
        bypass_threshold: u32,
    ) -> Result<Self> {
        use WriterKind::{Bypass, Serialized, Sort};
        let reject =
            |reason| Err(ShuffleError::Invalid(format!("shuffle {}: {reason}", dependency.shuffle_id)));
        let is_unframed = dependency.framing == Framing::None;
        let combines = dependency.combines_on_map_side();
        let (kind, reason) = match requested_kind {
            Some(Serialized | Sort) if is_unframed => {
                return reject("only the bypass writer accepts opaque or Arrow data");
            }
            Some(Bypass | Serialized) if combines => {
                return reject("only the sort writer combines on the map side");
            }
            Some(kind) => (kind, "set by `ShuffleSpec::writer`"),
            None if is_unframed => (Bypass, "the format partitions its own data"),
            None if combines => (Sort, "values are combined on the map side"),
            None if dependency.partition_count <= bypass_threshold => {
                (Bypass, "no map-side combine, and no more partitions than the bypass threshold")
            }
            None => (Serialized, "no map-side combine, and more partitions than the bypass threshold"),
        };
        Ok(Self { kind, reason })
    }
}

impl fmt::Display for WriterKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Bypass => "bypass",
            Self::Serialized => "serialized",
            Self::Sort => "sort",
        })
    }
}

impl fmt::Display for WriterChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} writer: {}", self.kind, self.reason)
    }
}
