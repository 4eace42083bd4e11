//! Frames and their headers, and the text of an address.

use bytes::BytesMut;
use croupier_transport::PeerAddr;
use croupier_transport::protocol::{Frame, FrameCodec};
use tokio_util::codec::Decoder;

/// Checks that decoding does not depend on how `input` is split, and that decoded values round-trip.
pub fn check(input: &[u8]) {
    let frames = decode(input, usize::MAX);
    assert_eq!(decode(input, 1 + input.len() % 7), frames);
    for frame in frames {
        assert_eq!(decode(&frame.to_vec(), usize::MAX), [frame]);
    }
    if let Ok(address) = String::from_utf8_lossy(input).parse::<PeerAddr>() {
        assert_eq!(address.to_string().parse::<PeerAddr>().unwrap(), address);
    }
}

/// Returns the frames before the first error.
fn decode(input: &[u8], chunk_len: usize) -> Vec<Frame> {
    let mut codec = FrameCodec::new(1 << 20);
    let mut buffer = BytesMut::new();
    let mut frames = Vec::new();
    for chunk in input.chunks(chunk_len) {
        buffer.extend_from_slice(chunk);
        loop {
            match codec.decode(&mut buffer) {
                Ok(Some(frame)) => frames.push(frame),
                Ok(None) => break,
                Err(error) => {
                    assert!(!error.to_string().contains(char::is_control));
                    return frames;
                }
            }
        }
    }
    frames
}
