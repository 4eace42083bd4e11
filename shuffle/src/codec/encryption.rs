//! Spark's I/O encryption: a random 16-byte IV, then AES-CTR.

use std::fmt;
use std::io::{self, Read};
use std::sync::Arc;

#[cfg(feature = "encryption")]
use croupier_transport::security::aes_ctr;

use crate::error::corrupt;

const IV_LEN: usize = 16;

/// The key that encrypts map outputs and spills. Creating one requires the `encryption` feature.
///
/// As in Spark, this provides confidentiality but not authentication.
#[derive(Clone)]
pub struct IoKey(Arc<aes_ctr::Key>);

impl IoKey {
    /// Creates a key from the bytes of `key` (`spark.io.encryption.keySizeBits`).
    ///
    /// ```
    /// use std::io::Read;
    ///
    /// let key = croupier_shuffle::IoKey::new(&[7; 16])?;
    /// let mut plain = Vec::new();
    /// key.decryptor(&key.encrypt(b"secret")[..])?.read_to_end(&mut plain)?;
    /// assert_eq!(plain, b"secret");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Returns an error unless `key` is 16, 24 or 32 bytes long.
    #[cfg(feature = "encryption")]
    pub fn new(key: &[u8]) -> Result<Self, crate::error::ShuffleError> {
        let Some(aes_key) = aes_ctr::Key::new(key) else {
            let message = format!("an encryption key must have 16, 24 or 32 bytes, not {}", key.len());
            return Err(crate::error::ShuffleError::Invalid(message));
        };
        Ok(Self(Arc::new(aes_key)))
    }

    /// Encrypts `plaintext` as one stream, with a random IV.
    pub fn encrypt(&self, plaintext: &[u8]) -> Vec<u8> {
        let mut keystream = self.start_keystream();
        let mut stream = [&keystream.iv(), plaintext].concat();
        keystream.apply(&mut stream[IV_LEN..]);
        stream
    }

    /// Returns a reader that decrypts the stream `ciphertext`. Reads the IV immediately.
    ///
    /// # Errors
    ///
    /// Returns an error if the IV cannot be read or is truncated.
    pub fn decryptor<R: Read>(&self, mut ciphertext: R) -> io::Result<impl Read + use<R>> {
        let mut iv = [0; IV_LEN];
        ciphertext.read_exact(&mut iv).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => corrupt("the encrypted stream ends inside its IV"),
            _ => error,
        })?;
        Ok(Decryptor { ciphertext, keystream: self.resume_keystream(iv) })
    }

    /// Starts a keystream with a random IV.
    pub(crate) fn start_keystream(&self) -> Keystream {
        self.resume_keystream(self.0.generate_iv())
    }

    /// Recreates the keystream that was started with `iv`.
    pub(crate) fn resume_keystream(&self, iv: [u8; IV_LEN]) -> Keystream {
        Keystream { iv, cipher: self.0.create_keystream(iv) }
    }

    /// Returns a value that distinguishes keys without revealing them.
    pub(crate) fn compute_fingerprint(&self) -> [u8; 4] {
        let mut fingerprint = [0; 4];
        self.resume_keystream([0; IV_LEN]).apply(&mut fingerprint);
        fingerprint
    }
}

impl fmt::Debug for IoKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IoKey").finish_non_exhaustive()
    }
}

/// The cipher state of one encrypted stream.
pub(crate) struct Keystream {
    iv: [u8; IV_LEN],
    cipher: aes_ctr::Keystream,
}

impl Keystream {
    pub(crate) fn iv(&self) -> [u8; IV_LEN] {
        self.iv
    }

    /// Encrypts or decrypts the stream's next `bytes` in place.
    pub(crate) fn apply(&mut self, bytes: &mut [u8]) {
        self.cipher.apply_in_place(bytes);
    }

    /// Encrypts the stream's next bytes, `plaintext`, into the reusable `buffer`, and returns the ciphertext.
    pub(crate) fn encrypt_into<'a>(&mut self, plaintext: &[u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
        buffer.resize(buffer.len().max(plaintext.len() + aes_ctr::BLOCK_LEN), 0);
        self.cipher.apply(plaintext, buffer);
        &buffer[..plaintext.len()]
    }
}

struct Decryptor<R> {
    ciphertext: R,
    keystream: Keystream,
}

impl<R: Read> Read for Decryptor<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.ciphertext.read(buffer)?;
        self.keystream.apply(&mut buffer[..len]);
        Ok(len)
    }
}

/// Uninhabited substitutes. Without the feature no key can exist, so the rest of the crate needs no `cfg`.
#[cfg(not(feature = "encryption"))]
mod aes_ctr {
    pub(super) const BLOCK_LEN: usize = 16;

    pub(super) enum Key {}

    /// A private field, so that callers are not reported as unreachable code.
    pub(super) struct Keystream(Key);

    impl Key {
        pub(super) fn generate_iv(&self) -> [u8; BLOCK_LEN] {
            match *self {}
        }

        pub(super) fn create_keystream(&self, _iv: [u8; BLOCK_LEN]) -> Keystream {
            match *self {}
        }
    }

    impl Keystream {
        pub(super) fn apply(&mut self, _input: &[u8], _output: &mut [u8]) {
            match self.0 {}
        }

        pub(super) fn apply_in_place(&mut self, _bytes: &mut [u8]) {
            match self.0 {}
        }
    }
}
