//! The frames that croupier adds to Spark's protocol. They are sent only to a peer that has shown that it knows them.
//!
//! # Negotiation
//!
//! Each end offers the extensions in a frame that is valid for Spark: a request whose id is near
//! [`FIRST_REQUEST_ID`], or a request for the stream [`PROBE_STREAM_NAME`]. A peer that has the extensions sends
//! [`Hello`](ExtensionMessage::Hello) before any response. A response without one shows that it does not have them.
//!
//! # Transfers
//!
//! A *transfer* is a body that is sent in [`Data`](ExtensionMessage::Data) frames, between which other frames can
//! pass. Its sender assigns its id, and sends only as much as the receiver's [`Credit`](ExtensionMessage::Credit)
//! allows. A *sized* transfer ends with its last byte. A *stream* ends with [`End`](ExtensionMessage::End), and each
//! of its frames is one item.
//!
//! | Transfer | Initial credit of a request | Of a response | Cost of a frame |
//! | --- | --- | --- | --- |
//! | Sized | 0 | 4 MiB | Its length |
//! | Stream | 32 KiB | 2 MiB | Its length plus 64 |
//!
//! A frame's length counts its fields and not its body.

mod codec;
mod limits;
mod message;

pub(crate) use codec::{DATA_HEADER_LEN, FrameKind};
pub(crate) use limits::*;
pub use limits::{FIRST_REQUEST_ID, MAX_ITEM_LEN, PROBE_STREAM_NAME};
pub use message::{CallBody, ExtensionMessage};
