//! AES-CTR, for the transport's cipher and for the I/O encryption of `croupier-shuffle`. Not a stable API.

use std::fmt;

use aws_lc_rs::cipher::{
    AES_128, AES_192, AES_256, Algorithm, EncryptionContext, StreamingEncryptingKey, UnboundCipherKey,
};
use parking_lot::Mutex;
use zeroize::Zeroizing;

/// The length of an AES block, and of an initialization vector (IV).
pub const BLOCK_LEN: usize = 16;

/// AWS-LC takes the length of an update as an `i32`.
const MAX_UPDATE_LEN: usize = 1 << 30;
/// The chunk length of in-place encryption, small enough for the copy to stay in the L1 cache.
const IN_PLACE_CHUNK_LEN: usize = 4 << 10;

/// An AES key, zeroed on drop.
pub struct Key {
    algorithm: &'static Algorithm,
    bytes: Zeroizing<Vec<u8>>,
}

impl Key {
    /// Returns `None` unless `bytes` has a length of 16, 24 or 32.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let algorithm = match bytes.len() {
            16 => &AES_128,
            24 => &AES_192,
            32 => &AES_256,
            _ => return None,
        };
        Some(Self { algorithm, bytes: Zeroizing::new(bytes.to_vec()) })
    }

    /// Generates a random IV for a new stream.
    ///
    /// # Panics
    ///
    /// Does not panic in practice: AWS-LC aborts the process if the system has no random number generator.
    pub fn generate_iv(&self) -> [u8; BLOCK_LEN] {
        let mut iv = [0; BLOCK_LEN];
        aws_lc_rs::rand::fill(&mut iv).expect("AWS-LC aborts instead of returning this error");
        iv
    }

    /// Creates the keystream whose first counter block is `iv`.
    ///
    /// # Panics
    ///
    /// Panics if AWS-LC cannot allocate a cipher context.
    pub fn create_keystream(&self, iv: [u8; BLOCK_LEN]) -> Keystream {
        let context = EncryptionContext::Iv128(iv.into());
        let cipher = UnboundCipherKey::new(self.algorithm, &self.bytes)
            .and_then(|key| StreamingEncryptingKey::less_safe_ctr(key, context))
            .expect("`Key::new` checked the key length");
        Keystream(Mutex::new(cipher))
    }
}

/// A position in a keystream. Encryption and decryption are the same operation.
// The mutex is never locked: it only makes the type `Sync`, which AWS-LC's context is not.
pub struct Keystream(Mutex<StreamingEncryptingKey>);

impl Keystream {
    /// XORs `input` with the next bytes of the keystream, into the first `input.len()` bytes of `output`.
    ///
    /// # Panics
    ///
    /// Panics if `output` is shorter than `input.len() + BLOCK_LEN`. AWS-LC requires that extra block,
    /// although CTR mode never writes to it.
    pub fn apply(&mut self, input: &[u8], output: &mut [u8]) {
        for (index, chunk) in input.chunks(MAX_UPDATE_LEN).enumerate() {
            let output = &mut output[index * MAX_UPDATE_LEN..];
            self.0.get_mut().update(chunk, output).expect("`output` must be a block longer than `input`");
        }
    }

    /// XORs `bytes` with the next bytes of the keystream. Costs one copy more than [`apply`](Self::apply).
    pub fn apply_in_place(&mut self, bytes: &mut [u8]) {
        let mut output = [0; IN_PLACE_CHUNK_LEN + BLOCK_LEN];
        for chunk in bytes.chunks_mut(IN_PLACE_CHUNK_LEN) {
            self.apply(chunk, &mut output);
            chunk.copy_from_slice(&output[..chunk.len()]);
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

impl fmt::Debug for Keystream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keystream").finish_non_exhaustive()
    }
}
