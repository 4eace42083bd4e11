//! Spark's `AuthEngine`: each side sends a new X25519 public key, encrypted with the shared secret.

use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::agreement::{PrivateKey, UnparsedPublicKey, X25519, agree};
use aws_lc_rs::error::Unspecified;
use zeroize::Zeroizing;

use super::entropy::Entropy;
use super::mechanism::{Cipher, EngineVersion, KeyExchange};
use crate::bootstrap::Handshake;
use crate::error::Cause;
use crate::protocol::{DecodeError, FieldReader, PutFields};
use crate::security::cipher::{EncryptedStream, Kdf, Role, ctr, gcm};
use crate::security::secret::Secret;

/// The first byte of either side's message.
pub(super) const TAG: u8 = 0xFB;

const PRIVATE_KEY_LEN: usize = 32;
const SALT_LEN: usize = 16;

pub(super) type Salt = [u8; SALT_LEN];

/// The message that each side sends. Spark's `AuthMessage`.
pub(super) struct AuthMessage<'a> {
    pub(super) app_id: &'a str,
    pub(super) salt: Salt,
    nonce: [u8; NONCE_LEN],
    encrypted_key: &'a [u8],
}

impl<'a> AuthMessage<'a> {
    pub(super) fn decode(body: &'a [u8]) -> Result<Self, DecodeError> {
        let mut fields = FieldReader::new(body);
        if fields.u8()? != TAG {
            return Err(DecodeError::Invalid("expected a key exchange message"));
        }
        let app_id = fields.str()?;
        let salt = fields
            .bytes()?
            .try_into()
            .or(Err(DecodeError::Invalid("the key exchange salt is not 16 bytes long")))?;
        let (&nonce, encrypted_key) = fields.bytes()?.split_first_chunk().ok_or(DecodeError::Truncated)?;
        fields.finish().map(|()| Self { app_id, salt, nonce, encrypted_key })
    }

    /// Returns the sender's public key, or `None` if it was not encrypted with `secret`.
    /// `transcript` is the client's message if this is the server's, and otherwise empty.
    pub(super) fn decrypt_public_key(&self, secret: &Secret, transcript: &[u8]) -> Option<Vec<u8>> {
        let (key, associated_data) = derive_wrapping_key(secret, self.app_id, &self.salt, transcript).ok()?;
        let mut buffer = self.encrypted_key.to_vec();
        let nonce = Nonce::assume_unique_for_key(self.nonce);
        let public_key = key.open_in_place(nonce, Aad::from(associated_data), &mut buffer).ok()?;
        Some(public_key.to_vec())
    }
}

/// The local state of one key exchange.
pub(super) struct Engine {
    private_key: PrivateKey,
    /// The encoded [`AuthMessage`] to send.
    pub(super) message: Vec<u8>,
}

impl Engine {
    /// Generates a key pair. `transcript` is the client's message on a server, and empty on a client.
    pub(super) fn new(
        app_id: &str,
        secret: &Secret,
        transcript: &[u8],
        entropy: &Entropy,
    ) -> Result<Self, Cause> {
        let random = Zeroizing::new(entropy.generate_bytes::<{ PRIVATE_KEY_LEN + SALT_LEN + NONCE_LEN }>()?);
        let (private_key, random) = random.split_at(PRIVATE_KEY_LEN);
        let (salt, nonce) = random.split_at(SALT_LEN);
        let create_engine = || {
            let private_key = PrivateKey::from_private_key(&X25519, private_key)?;
            let mut encrypted_key = private_key.compute_public_key()?.as_ref().to_vec();
            let (key, associated_data) = derive_wrapping_key(secret, app_id, salt, transcript)?;
            key.seal_in_place_append_tag(
                Nonce::try_assume_unique_for_key(nonce)?,
                Aad::from(associated_data),
                &mut encrypted_key,
            )?;
            let mut message = vec![TAG];
            message.put_str(app_id);
            message.put_counted(salt);
            message.put_counted(&[nonce, &encrypted_key].concat());
            Ok(Self { private_key, message })
        };
        create_engine().map_err(|Unspecified| Cause::Handshake("cannot generate a key pair".to_owned()))
    }

    /// Encrypts the rest of the connection, given `peer_message` and the `peer_public_key` that it contained.
    pub(super) async fn start_encryption(
        self,
        handshake: Handshake,
        role: Role,
        settings: KeyExchange,
        peer_message: &[u8],
        peer_public_key: &[u8],
    ) -> Result<Handshake, Cause> {
        let transcript = match role {
            Role::Client => [&self.message, peer_message].concat(),
            Role::Server => [peer_message, &self.message].concat(),
        };
        let to_invalid_key_error =
            |Unspecified| Cause::Handshake("the peer's public key is invalid".to_owned());
        let shared_secret = agree(
            &self.private_key,
            UnparsedPublicKey::new(&X25519, peer_public_key),
            Unspecified,
            |shared| Ok(Zeroizing::new(shared.to_vec())),
        )
        .map_err(to_invalid_key_error)?;
        let kdf = Kdf::new(&shared_secret, &transcript);
        let key = match settings.version {
            EngineVersion::V1 => shared_secret,
            EngineVersion::V2 => {
                Zeroizing::new(kdf.derive::<16>(b"derivedKey").map_err(to_invalid_key_error)?.to_vec())
            }
        };
        Ok(match settings.cipher {
            Cipher::Ctr => {
                let (encryptor, decryptor) =
                    ctr::create_pair(&key, &kdf, role).map_err(to_invalid_key_error)?;
                handshake
                    .layer(async |stream| Ok(EncryptedStream::new(stream, role, encryptor, decryptor)))
                    .await?
            }
            Cipher::Gcm => {
                let (encryptor, decryptor) =
                    gcm::create_pair(key, &kdf, role).map_err(to_invalid_key_error)?;
                handshake
                    .layer(async |stream| Ok(EncryptedStream::new(stream, role, encryptor, decryptor)))
                    .await?
            }
        })
    }
}

/// Derives the key that encrypts a public key. Also returns the associated data to authenticate with it.
fn derive_wrapping_key(
    secret: &Secret,
    app_id: &str,
    salt: &[u8],
    transcript: &[u8],
) -> Result<(LessSafeKey, Vec<u8>), Unspecified> {
    let associated_data = [app_id.as_bytes(), salt, transcript].concat();
    let key = Zeroizing::new(Kdf::new(secret.expose().as_bytes(), salt).derive::<16>(&associated_data)?);
    Ok((LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &*key)?), associated_data))
}
