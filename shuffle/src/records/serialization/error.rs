//! The error of the serializer and the deserializer.

use std::convert::Infallible;
use std::fmt::Display;

use postcard_core::de::{DecodeError, UnexpectedEnd};

pub(super) type Result<T, E = SerdeError> = std::result::Result<T, E>;

/// Why a value cannot be encoded or decoded.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct SerdeError(Box<str>);

impl SerdeError {
    #[cold]
    pub(super) fn new(message: impl Display) -> Self {
        Self(message.to_string().into())
    }
}

impl serde::ser::Error for SerdeError {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }
}

impl serde::de::Error for SerdeError {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }
}

impl From<Infallible> for SerdeError {
    #[inline]
    fn from(error: Infallible) -> Self {
        match error {}
    }
}

impl From<DecodeError<UnexpectedEnd>> for SerdeError {
    #[cold]
    fn from(error: DecodeError<UnexpectedEnd>) -> Self {
        match error {
            DecodeError::Pop(UnexpectedEnd) => Self::new("unexpected end of input"),
            DecodeError::BadVarint => Self::new("invalid or out-of-range varint"),
            DecodeError::BadBool => Self::new("invalid bool"),
            DecodeError::BadOption => Self::new("invalid option tag"),
            DecodeError::BadUtf8 => Self::new("invalid UTF-8"),
            DecodeError::BadChar => Self::new("invalid char"),
            other => Self::new(other),
        }
    }
}
