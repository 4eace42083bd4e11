//! The ids of merges and their partitions, and the names of their files.

use std::fmt;

use crate::block_id::parse_int;

/// One attempt to merge a shuffle. Each run of an indeterminate stage has a higher `merge`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct MergeId {
    pub(super) shuffle: u32,
    pub(super) merge: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PartitionId {
    pub(super) merge_id: MergeId,
    pub(super) reduce: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum FileKind {
    /// The blocks.
    Data,
    /// A Roaring bitmap of map indexes for each chunk.
    Meta,
    /// Zero, then the end offset of each chunk.
    Index,
}

/// One of an application's merged files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct MergedFile {
    pub(super) partition: PartitionId,
    pub(super) kind: FileKind,
}

impl FileKind {
    fn extension(self) -> &'static str {
        match self {
            Self::Data => "data",
            Self::Meta => "meta",
            Self::Index => "index",
        }
    }
}

impl MergedFile {
    /// Returns the name of this file of the application `app`.
    pub(super) fn get_name(self, app: &str) -> String {
        let PartitionId { merge_id: MergeId { shuffle, merge }, reduce } = self.partition;
        format!("shuffleMerged_{app}_{shuffle}_{merge}_{reduce}.{}", self.kind.extension())
    }

    /// Returns `None` unless `name` is that of a file of `app`. Exactly three numbers follow the application's
    /// id, so no name belongs to two applications.
    pub(super) fn parse_name(name: &str, app: &str) -> Option<Self> {
        let suffix = name.strip_prefix("shuffleMerged_")?.strip_prefix(app)?.strip_prefix('_')?;
        let (numbers, extension) = suffix.split_once('.')?;
        let kinds = [FileKind::Data, FileKind::Meta, FileKind::Index];
        let kind = kinds.into_iter().find(|kind| kind.extension() == extension)?;
        let mut numbers = numbers.splitn(3, '_').map(parse_int);
        let merge_id = MergeId { shuffle: numbers.next()??, merge: numbers.next()?? };
        Some(Self { partition: PartitionId { merge_id, reduce: numbers.next()?? }, kind })
    }
}

impl fmt::Display for MergeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shuffle {} with shuffleMergeId {}", self.shuffle, self.merge)
    }
}
