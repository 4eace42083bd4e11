//! The reasons for which a merge request is rejected.

use croupier_transport::{Failure, PeerText};

use super::name::MergeId;

/// Where Spark has a message for the same case, it is part of the text, because operators search logs for it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum MergeError {
    #[error("application {} is not registered or NM was restarted.", PeerText(.0))]
    UnknownApp(String),
    #[error("the request is from application attempt {requested}, but attempt {current} is registered")]
    WrongAttempt { requested: i32, current: i32 },
    #[error("{field_name} is negative: {value}")]
    NegativeId { field_name: &'static str, value: i32 },
    #[error("mergeDir must be the name of one directory, but it is {}", PeerText(.0))]
    InvalidDirectoryName(String),
    #[error("attemptId must be a 32-bit integer, but it is {}", PeerText(.0))]
    InvalidAttempt(String),
    #[error("{quantity} is {value}, maximum {limit}")]
    Limit { quantity: &'static str, value: u64, limit: u64 },
    #[error("IOExceptions exceeded the threshold when merging {block_id}")]
    TooManyWriteErrors { block_id: String },
    #[error(
        "cannot finalize {0}, which is finalized or superseded: stale shuffle finalize request as shuffle blocks of \
         a higher shuffleMergeId for the shuffle is already being pushed"
    )]
    StaleFinalize(MergeId),
    #[error(
        "cannot read {0}: stale shuffle block fetch request as shuffle blocks of a higher shuffleMergeId for the \
         shuffle is available"
    )]
    StaleRead(MergeId),
    #[error("cannot read {0}: it has not been finalized, or it has been removed")]
    NotFinalized(MergeId),
    #[error("cannot remove {0}: the shuffle has a higher shuffleMergeId")]
    StaleRemove(MergeId),
}

impl From<MergeError> for Failure {
    fn from(error: MergeError) -> Self {
        Self::Refuse(error.to_string())
    }
}

/// Converts the id `value` of a peer's message.
pub(super) fn to_unsigned(field_name: &'static str, value: i32) -> Result<u32, MergeError> {
    u32::try_from(value).or(Err(MergeError::NegativeId { field_name, value }))
}

/// Fails if `value`, which `quantity` describes, exceeds `limit`.
pub(super) fn check_limit(quantity: &'static str, value: u64, limit: u64) -> Result<(), MergeError> {
    if value > limit { Err(MergeError::Limit { quantity, value, limit }) } else { Ok(()) }
}
