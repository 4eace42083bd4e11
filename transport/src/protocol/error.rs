/// The reason that bytes from a peer are not a valid message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The first eight bytes of a frame are not a valid length.
    #[error("invalid frame length {0}: {cause}", cause = guess_cause(*.0))]
    FrameLength(i64),
    /// The type byte is not one of Spark's.
    #[error("unknown message type {0}")]
    UnknownType(u8),
    /// The message ends inside a field.
    #[error("the message is truncated")]
    Truncated,
    /// Bytes remain after the last field.
    #[error("{0} unexpected bytes follow the message")]
    Trailing(usize),
    /// A field has an invalid value.
    #[error("malformed message: {0}")]
    Invalid(&'static str),
    /// A response matches no pending request. The text identifies the response.
    #[error("received a response for {0}, which is not pending")]
    UnexpectedResponse(String),
    /// A size or a count exceeds its limit.
    #[error("{what} of {size} is over the limit of {limit}")]
    TooLarge {
        /// The name of the size or count.
        what: &'static str,
        /// The value that the peer sent.
        size: u64,
        /// The maximum.
        limit: u64,
    },
}

impl DecodeError {
    /// Checks `size`, which `what` names, against `limit`.
    ///
    /// # Errors
    /// [`TooLarge`](Self::TooLarge) if `size` exceeds `limit`.
    pub fn check_limit(what: &'static str, size: u64, limit: usize) -> Result<(), Self> {
        let limit = limit as u64;
        if size > limit { Err(Self::TooLarge { what, size, limit }) } else { Ok(()) }
    }
}

fn guess_cause(length: i64) -> &'static str {
    match length.to_be_bytes() {
        [0x15 | 0x16, 0x03, ..] => "the peer speaks TLS and this side does not (spark.ssl.rpc.enabled)",
        [a, b, c, ..] if [a, b, c].iter().all(u8::is_ascii_uppercase) => {
            "the peer speaks HTTP or another text protocol; is this the right port?"
        }
        _ => "the peer speaks another protocol, or its encryption settings differ (spark.network.crypto.*)",
    }
}
