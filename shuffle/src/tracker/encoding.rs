//! The settings that determine how a block is decoded.

use serde::{Deserialize, Serialize};

use crate::codec::Codec;
use crate::records::Framing;

/// The settings on which the writers and readers of a shuffle must agree. Each map status contains its
/// writer's, so that a mismatch is an error instead of wrong records.
///
/// The field names are part of the serialized form of a map status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Encoding {
    /// The number of partitions.
    pub(crate) partitions: u32,
    pub(crate) codec: Codec,
    pub(crate) framing: Framing,
    /// Whether blocks contain combiners instead of values.
    pub(crate) combined: bool,
    /// The hash of the format's schema.
    pub(crate) envelope_hash: u32,
    /// Identifies the encryption key.
    pub(crate) key_fingerprint: Option<[u8; 4]>,
}
