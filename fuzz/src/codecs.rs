//! The framings of the four codecs, and the tracker's requests with their map statuses.

use std::io::{BufRead, BufReader, Read};

use croupier_shuffle::{Codec, MapOutputTracker, TrackerHandler};
use croupier_transport::RpcHandler;

/// A few bytes can decompress to gigabytes, which would only slow the fuzzer.
const MAX_DECOMPRESSED_LEN: u64 = 1 << 20;

/// Checks that decoding does not depend on read sizes, and that compression round-trips.
pub fn check(input: &[u8]) {
    for codec in Codec::ALL {
        let unchunked = decode(codec, input);
        let chunked = decode(codec, BufReader::with_capacity(7, input));
        if let (Some(unchunked), Some(chunked)) = (unchunked, chunked) {
            assert_eq!(unchunked, chunked, "{codec}");
        }
        assert_eq!(decode(codec, &codec.compress(input).unwrap()[..]).as_deref(), Some(input), "{codec}");
    }
    let mut tracker = MapOutputTracker::new().handler().unwrap();
    for request in input.split(|&byte| byte == TrackerHandler::TAG).take(4) {
        drop(tracker.receive([&[TrackerHandler::TAG], request].concat().into()));
    }
}

fn decode(codec: Codec, compressed: impl BufRead) -> Option<Vec<u8>> {
    let mut decompressed = Vec::new();
    codec
        .decoder(compressed)
        .take(MAX_DECOMPRESSED_LEN)
        .read_to_end(&mut decompressed)
        .ok()
        .map(|_| decompressed)
}
