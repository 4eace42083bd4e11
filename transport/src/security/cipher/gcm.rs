//! Spark's `GcmTransportCipher`: a series of messages, each with its own key.
//!
//! ```text
//! ┌────────────┬───────────────┬──────┬──────────────┬─────────────────────┬───
//! │ i64 length │ header's size │ salt │ nonce prefix │ 32,752 bytes │ tag  │ ...
//! └────────────┴───────────────┴──────┴──────────────┴─────────────────────┴───
//! ```
//!
//! The format orders the segments of a message, but binds a message neither to its position nor to a direction.
//! Two conventions, both compatible with Spark, mitigate that:
//!
//! - A frame never spans messages, so reordering entire messages cannot change a block's bytes.
//! - Our salt is a direction marker and a sequence number, whereas Spark's is random. The salt is an
//!   input of the message key, so it cannot be altered. See [`ReplayDetector`].

use std::collections::VecDeque;
use std::io;

use aws_lc_rs::aead::NONCE_LEN;
use aws_lc_rs::error::Unspecified;
use zeroize::Zeroizing;

use super::kdf::Kdf;
use super::role::Role;
use super::segment::{SegmentKey, TAG_LEN};
use super::transform::{Decrypt, Encrypt, PlaintextSink, SETTINGS_HINT};
use crate::buffer::Staging;
use crate::protocol::Header;

const LENGTH_FIELD_LEN: usize = 8;
const NONCE_PREFIX_LEN: usize = 7;
const SEGMENT_LEN: usize = 32 << 10;
const SEGMENT_PLAINTEXT_LEN: usize = SEGMENT_LEN - TAG_LEN;
/// Segments are numbered in 32 bits.
const MAX_MESSAGE_LEN: u64 = (SEGMENT_LEN as u64) << 32;
/// The number of a Spark peer's latest messages whose replay is detected.
const REPLAY_WINDOW_LEN: usize = 1024;

type SessionKey = Zeroizing<Vec<u8>>;
type DirectionMarker = [u8; 8];

/// Creates the encryptor and the decryptor of the side that has `role`.
pub(in crate::security) fn create_pair(
    key: SessionKey,
    kdf: &Kdf,
    role: Role,
) -> Result<(Encryptor, Decryptor), Unspecified> {
    let (local_marker, peer_marker) =
        role.order_local_first(kdf.derive(b"croupierClientMark")?, kdf.derive(b"croupierServerMark")?);
    let replay_detector = ReplayDetector {
        local_marker,
        peer_marker,
        sequence_number: 0,
        recent_random_salts: VecDeque::new(),
    };
    let encryptor = Encryptor {
        key: key.clone(),
        marker: local_marker,
        sequence_number: 0,
        is_frame_aligned: true,
        message: None,
        header: Vec::new(),
        partial_segment: Vec::new(),
    };
    Ok((encryptor, Decryptor { key, replay_detector, message: None, is_key_confirmed: false }))
}

/// Returns the size of the length field plus Tink's header, whose salt is as long as the key.
fn get_header_len(key: &[u8]) -> usize {
    LENGTH_FIELD_LEN + 1 + key.len() + NONCE_PREFIX_LEN
}

/// A message that is partly encrypted or partly decrypted.
struct Message {
    key: SegmentKey,
    nonce: [u8; NONCE_LEN],
    segment_index: u32,
    /// The plaintext bytes in the remaining segments.
    remaining: u64,
}

impl Message {
    fn new(session_key: &[u8], header: &[u8], plaintext_len: u64) -> io::Result<Self> {
        let (salt, prefix) = header[LENGTH_FIELD_LEN + 1..].split_at(session_key.len());
        // A shorter output of HKDF is a prefix of a longer one, and 32 bytes are a single round.
        let bytes = Kdf::new(session_key, salt).derive::<32>(&header[..LENGTH_FIELD_LEN]).map(Zeroizing::new);
        let key = bytes.and_then(|bytes| SegmentKey::new(&bytes[..session_key.len()]));
        let mut nonce = [0; NONCE_LEN];
        nonce[..NONCE_PREFIX_LEN].copy_from_slice(prefix);
        Ok(Self { key: key.map_err(to_library_error)?, nonce, segment_index: 0, remaining: plaintext_len })
    }

    /// Returns the plaintext length of the next segment.
    fn next_segment_len(&self) -> usize {
        self.remaining.min(SEGMENT_PLAINTEXT_LEN as u64) as usize
    }

    /// Advances past the next segment, and returns its nonce.
    fn advance(&mut self) -> [u8; NONCE_LEN] {
        self.remaining -= self.next_segment_len() as u64;
        self.nonce[NONCE_PREFIX_LEN..NONCE_LEN - 1].copy_from_slice(&self.segment_index.to_be_bytes());
        self.nonce[NONCE_LEN - 1] = (self.remaining == 0).into();
        self.segment_index = self.segment_index.wrapping_add(1);
        self.nonce
    }
}

pub(in crate::security) struct Encryptor {
    key: SessionKey,
    marker: DirectionMarker,
    sequence_number: u64,
    /// Whether messages are aligned with frames. The channel writes each frame header in one call. After a
    /// write that does not, as from another layer, each write becomes a message, so that a body is never
    /// parsed as a header.
    is_frame_aligned: bool,
    message: Option<Message>,
    /// The message's header, until it is written with the first segment.
    header: Vec<u8>,
    /// The buffered plaintext of an incomplete segment.
    partial_segment: Vec<u8>,
}

impl Encryptor {
    fn begin_message(&mut self, plaintext_len: u64) -> io::Result<Message> {
        let header_len = get_header_len(&self.key);
        let len = plaintext_len.saturating_add(
            header_len as u64 + plaintext_len.div_ceil(SEGMENT_PLAINTEXT_LEN as u64) * TAG_LEN as u64,
        );
        if len > MAX_MESSAGE_LEN {
            return Err(io::Error::other("the body is too large for one AES-GCM message"));
        }
        self.header.extend(len.to_be_bytes());
        self.header.push((header_len - LENGTH_FIELD_LEN) as u8);
        self.header.extend(self.marker);
        self.header.extend(self.sequence_number.to_be_bytes());
        // The session key is new and the salt never repeats, so the rest need not be random.
        self.header.resize(header_len, 0);
        self.sequence_number += 1;
        Message::new(&self.key, &self.header, plaintext_len)
    }
}

impl Encrypt for Encryptor {
    fn encrypt(&mut self, plaintext: &[u8], limit: usize, ciphertext: &mut Staging) -> io::Result<usize> {
        let input = &plaintext[..plaintext.len().min(limit)];
        let mut message = match self.message.take() {
            Some(message) => message,
            None => {
                let len = if self.is_frame_aligned { measure_frames(plaintext, input.len()) } else { None };
                self.is_frame_aligned = len.is_some();
                self.begin_message(len.unwrap_or(input.len() as u64))?
            }
        };
        let mut rest = input;
        while message.remaining > 0 && !rest.is_empty() {
            let len = message.next_segment_len();
            let mut segment;
            (segment, rest) = rest.split_at(rest.len().min(len - self.partial_segment.len()));
            if segment.len() < len {
                self.partial_segment.extend_from_slice(segment);
                segment = &self.partial_segment;
            }
            if segment.len() == len {
                let ciphertext_len = self.header.len() + len + TAG_LEN;
                let (header, encrypted) = ciphertext.spare(ciphertext_len).split_at_mut(self.header.len());
                header.copy_from_slice(&self.header);
                let nonce = message.advance();
                message.key.encrypt(nonce, segment, encrypted).map_err(to_library_error)?;
                ciphertext.commit(ciphertext_len);
                self.header.clear();
                self.partial_segment.clear();
            }
        }
        self.message = Some(message).filter(|message| message.remaining > 0);
        Ok(input.len() - rest.len())
    }

    fn release_buffers(&mut self) {
        self.partial_segment.shrink_to_fit();
    }
}

/// Returns the length of the message that starts with `plaintext`: the complete frames within `limit`, or else
/// the entire first frame, even if its body is incomplete. `None` if `plaintext` does not start with a header.
fn measure_frames(plaintext: &[u8], limit: usize) -> Option<u64> {
    let mut len = 0;
    while let Ok(Some((header, header_len))) = Header::decode(&plaintext[len as usize..]) {
        let end = (len + header_len as u64).saturating_add(header.body_len);
        if end > limit as u64 {
            return Some(if len == 0 { end } else { len });
        }
        len = end;
    }
    (len > 0).then_some(len)
}

pub(in crate::security) struct Decryptor {
    key: SessionKey,
    replay_detector: ReplayDetector,
    message: Option<Message>,
    /// A segment has been authenticated, so both sides have the same key and settings.
    is_key_confirmed: bool,
}

impl Decryptor {
    /// Reads a message header, if it is complete. Each field is validated as soon as it has arrived.
    fn begin_message(&mut self, ciphertext: &mut Staging) -> io::Result<Option<Message>> {
        let header_len = get_header_len(&self.key);
        let Some((&len, &[tink_header_len, ..])) = ciphertext.filled().split_first_chunk() else {
            return Ok(None);
        };
        let len = u64::from_be_bytes(len);
        if usize::from(tink_header_len) != header_len - LENGTH_FIELD_LEN || len > MAX_MESSAGE_LEN {
            return Err(self.to_corruption_error("an AES-GCM message has an invalid header"));
        }
        // Each segment holds at least one byte. An empty message would have no tag to verify.
        let ciphertext_len = len.saturating_sub(header_len as u64);
        let Some(segment_count) = ciphertext_len
            .checked_sub(1)
            .filter(|last| last % SEGMENT_LEN as u64 >= TAG_LEN as u64)
            .map(|last| last / SEGMENT_LEN as u64 + 1)
        else {
            return Err(self.to_corruption_error("an AES-GCM message has an invalid length"));
        };
        let Some(header) = ciphertext.filled().get(..header_len) else { return Ok(None) };
        let (salt_words, _) = header[LENGTH_FIELD_LEN + 1..].as_chunks();
        self.replay_detector
            .check_salt(salt_words[0], u64::from_be_bytes(salt_words[1]))
            .map_err(to_invalid_data)?;
        let message = Message::new(&self.key, header, ciphertext_len - segment_count * TAG_LEN as u64)?;
        ciphertext.consume(header_len);
        Ok(Some(message))
    }

    fn to_corruption_error(&self, problem: &str) -> io::Error {
        if self.is_key_confirmed {
            return to_invalid_data(format!("{problem}: bytes were modified or reordered in transit"));
        }
        to_invalid_data(format!(
            "{problem}: bytes were modified or replayed in transit, or the settings differ ({SETTINGS_HINT})"
        ))
    }
}

impl Decrypt for Decryptor {
    fn decrypt(&mut self, ciphertext: &mut Staging, output: PlaintextSink<'_, '_>) -> io::Result<()> {
        if self.message.is_none() {
            self.message = self.begin_message(ciphertext)?;
        }
        let Some(message) = &mut self.message else { return Ok(()) };
        let len = message.next_segment_len();
        let segment = ciphertext.filled().get(..len + TAG_LEN);
        let Some((encrypted, &tag)) = segment.and_then(<[u8]>::split_last_chunk) else { return Ok(()) };
        let result = output.append_with(len, |buffer| {
            let nonce = message.advance();
            let start = buffer.filled().len();
            buffer.put_slice(encrypted);
            let result = message.key.decrypt(nonce, &mut buffer.filled_mut()[start..], tag);
            result.inspect_err(|_| buffer.set_filled(start))
        });
        if result.is_err() {
            return Err(self.to_corruption_error("an AES-GCM segment failed authentication"));
        }
        ciphertext.consume(len + TAG_LEN);
        self.is_key_confirmed = true;
        self.message.take_if(|message| message.remaining == 0);
        Ok(())
    }
}

/// Checks from its salt that a message is the peer's next one.
///
/// A croupier peer numbers its messages, so any replay, loss or reordering is detected. With Spark's
/// random salts, only a recent replay is. A reflected message is detected with either peer.
struct ReplayDetector {
    local_marker: DirectionMarker,
    peer_marker: DirectionMarker,
    sequence_number: u64,
    recent_random_salts: VecDeque<u64>,
}

impl ReplayDetector {
    fn check_salt(&mut self, marker: DirectionMarker, sequence_number: u64) -> Result<(), &'static str> {
        if marker == self.local_marker {
            return Err("an AES-GCM message that this side sent was reflected back");
        }
        if marker == self.peer_marker {
            if sequence_number != self.sequence_number {
                return Err("an AES-GCM message was replayed, dropped or reordered in transit");
            }
            self.sequence_number += 1;
            return Ok(());
        }
        let salt = u64::from_be_bytes(marker);
        if self.recent_random_salts.contains(&salt) {
            return Err("an AES-GCM message was replayed in transit");
        }
        if self.recent_random_salts.len() == REPLAY_WINDOW_LEN {
            self.recent_random_salts.pop_front();
        }
        self.recent_random_salts.push_back(salt);
        Ok(())
    }
}

/// The cryptography libraries fail only when they are misused or out of memory.
fn to_library_error(_: Unspecified) -> io::Error {
    io::Error::other("the AES-GCM library returned an error")
}

fn to_invalid_data(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}
