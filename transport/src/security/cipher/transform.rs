//! The interface between a cipher and the stream that drives it.

use std::io;

use tokio::io::ReadBuf;

use crate::buffer::Staging;

/// The settings to check when the first encrypted bytes cannot be decrypted.
pub(super) const SETTINGS_HINT: &str =
    "spark.network.crypto.cipher and .authEngineVersion must be the same on both sides";

/// The sending half of a cipher.
pub(in crate::security) trait Encrypt: Send + Unpin + 'static {
    /// Consumes between 1 and `limit` bytes of `plaintext`, and returns how many. Appends the ciphertext
    /// that is complete to `output`.
    fn encrypt(&mut self, plaintext: &[u8], limit: usize, output: &mut Staging) -> io::Result<usize>;

    /// Frees the buffers that are not in use.
    fn release_buffers(&mut self) {}
}

/// The receiving half of a cipher.
pub(in crate::security) trait Decrypt: Send + Unpin + 'static {
    /// Decrypts the next chunk of `ciphertext`. Appends nothing to `output` if that chunk is incomplete or
    /// fails authentication.
    fn decrypt(&mut self, ciphertext: &mut Staging, output: PlaintextSink<'_, '_>) -> io::Result<()>;
}

/// The destination of a decrypted chunk: the reader's buffer if the entire chunk fits, which saves a copy.
pub(in crate::security) struct PlaintextSink<'a, 'b> {
    pub(super) reader: &'a mut ReadBuf<'b>,
    pub(super) overflow: &'a mut Staging,
}

impl PlaintextSink<'_, '_> {
    /// Calls `append` with a buffer that has at least `len` bytes of spare capacity.
    pub(super) fn append_with<T>(self, len: usize, append: impl FnOnce(&mut ReadBuf<'_>) -> T) -> T {
        if self.reader.remaining() >= len {
            return append(self.reader);
        }
        let mut buffer = ReadBuf::new(self.overflow.spare(len));
        let result = append(&mut buffer);
        let filled_len = buffer.filled().len();
        self.overflow.commit(filled_len);
        result
    }
}
