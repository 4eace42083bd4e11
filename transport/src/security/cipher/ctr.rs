//! Spark's `CtrTransportCipher`: one keystream in each direction.

use std::io;

use aws_lc_rs::error::Unspecified;

use super::kdf::Kdf;
use super::role::Role;
use super::transform::{Decrypt, Encrypt, PlaintextSink};
use crate::buffer::Staging;
use crate::security::aes_ctr::{BLOCK_LEN, Key, Keystream};

/// Small enough that decrypted bytes are still in the CPU cache when they are copied to the reader.
const DECRYPT_CHUNK_LEN: usize = 32 << 10;

/// Creates the sending and the receiving keystream of the side that has `role`.
pub(in crate::security) fn create_pair(
    session_key: &[u8],
    kdf: &Kdf,
    role: Role,
) -> Result<(Keystream, Keystream), Unspecified> {
    let key = Key::new(session_key).ok_or(Unspecified)?;
    let client_keystream = key.create_keystream(kdf.derive(b"outputIv")?);
    let server_keystream = key.create_keystream(kdf.derive(b"inputIv")?);
    Ok(role.order_local_first(client_keystream, server_keystream))
}

impl Encrypt for Keystream {
    fn encrypt(&mut self, plaintext: &[u8], limit: usize, output: &mut Staging) -> io::Result<usize> {
        let len = plaintext.len().min(limit);
        self.apply(&plaintext[..len], output.spare(len + BLOCK_LEN));
        output.commit(len);
        Ok(len)
    }
}

impl Decrypt for Keystream {
    fn decrypt(&mut self, ciphertext: &mut Staging, output: PlaintextSink<'_, '_>) -> io::Result<()> {
        if !ciphertext.is_empty() {
            // AWS-LC needs an initialized output, and zeroing the reader's buffer costs as much as the copy.
            let len = self.encrypt(ciphertext.filled(), DECRYPT_CHUNK_LEN, output.overflow)?;
            ciphertext.consume(len);
        }
        Ok(())
    }
}
