//! Spark's frames, for code that implements the protocol itself: mocks, proxies and new message sets.
//!
//! ```text
//! ┌────────────┬──────┬────────┬──────┐
//! │ i64 length │ type │ fields │ body │   The length includes itself. It excludes the
//! └────────────┴──────┴────────┴──────┘   body of a stream, which may exceed 2 GiB.
//! ```

mod error;
pub mod extension;
mod fields;
mod frame;
mod message;

pub use error::DecodeError;
pub use fields::{FieldReader, PutFields};
pub use frame::{Frame, FrameCodec, Header, MAX_FIELDS_LEN, MAX_FRAME_BODY_LEN};
pub use message::{ChunkId, Message};
