//! The constants on which both ends of a connection must agree.

use crate::protocol::frame::MAX_FRAME_LEN;

/// The id of the first request on a connection; later ones count up. Spark's ids, and croupier 0.1's, are positive.
pub const FIRST_REQUEST_ID: i64 = i64::from_be_bytes(*b"\xc7roup\0\0\0");

/// The stream that is requested to offer the extensions, if no request with an id has done so in time.
pub const PROBE_STREAM_NAME: &str = "croupier-protocol-extensions-1";

/// The maximum length of a body that follows one extension frame. A longer item of a stream is split.
pub const MAX_ITEM_LEN: usize = 1 << 20;

/// The credit that each item of a stream costs beyond its length, which bounds the number of small items.
pub(crate) const ITEM_OVERHEAD: u64 = 64;
/// Lets a small request stream start without a round trip, and bounds the memory of one that is never read.
pub(crate) const REQUEST_STREAM_CREDIT: u64 = 32 << 10;
pub(crate) const RESPONSE_STREAM_CREDIT: u64 = 2 << 20;
pub(crate) const SIZED_RESPONSE_CREDIT: u64 = 4 << 20;

/// The maximum length of a sized transfer, whose header must be that of a valid frame.
pub(crate) const MAX_SIZED_LEN: u64 = MAX_FRAME_LEN as u64 - 32;
/// The maximum length of the method name and the metadata of a call.
pub(crate) const MAX_CALL_HEAD_LEN: usize = 64 << 10;
pub(crate) const MAX_METADATA_COUNT: usize = 256;
/// The maximum number of names in one `FetchStreams`.
pub(crate) const MAX_STREAM_NAME_COUNT: usize = 4096;
/// The maximum number of chunks or streams in one fetch.
pub(crate) const MAX_FETCH_COUNT: usize = 1 << 20;

/// Whether a request with the id `request_id` offers the extensions.
pub(crate) fn is_offer(request_id: i64) -> bool {
    (FIRST_REQUEST_ID..FIRST_REQUEST_ID + (1 << 24)).contains(&request_id)
}
