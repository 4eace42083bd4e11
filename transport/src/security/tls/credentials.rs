//! Certificates and keys, from PEM files and PKCS12 stores. Loading does blocking file I/O.

use std::fmt;
use std::path::Path;

use p12_keystore::{Certificate, KeyStore, KeyStoreEntry, Pkcs12ImportPolicy};
use pkcs8::{EncryptedPrivateKeyInfoRef, SecretDocument};
use tokio_rustls::rustls::RootCertStore;
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use tokio_rustls::rustls::crypto::aws_lc_rs::sign::any_supported_type;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use zeroize::Zeroizing;

use super::error::{TlsError, describe_error, is_validity_error};
use crate::security::secret::Secret;

const JKS_MAGIC: [u8; 4] = [0xFE, 0xED, 0xFE, 0xED];
const UNSUPPORTED_KEY_ENCRYPTION: &str =
    "the key's encryption is not supported; convert it with `openssl pkcs8 -topk8 -v2 aes256`";

/// The certificate chain that this side presents, and its private key.
pub struct Identity {
    pub(super) chain: Vec<CertificateDer<'static>>,
    pub(super) key: PrivateKeyDer<'static>,
}

impl Identity {
    /// Loads the PEM files `chain` and `key` (`spark.ssl.rpc.certChain` and `.privateKey`). An encrypted
    /// PKCS8 key needs `password` (`.privateKeyPassword`). Logs a warning if the certificate is expired.
    ///
    /// # Errors
    ///
    /// Returns [`TlsError::File`] if a file cannot be read or decrypted, or has no usable certificate or key.
    pub fn from_pem(
        chain: impl AsRef<Path>,
        key: impl AsRef<Path>,
        password: Option<&Secret>,
    ) -> Result<Self, TlsError> {
        let chain_path = chain.as_ref();
        let chain =
            load_file(chain_path, |bytes| validate_chain(parse_pem_certificates(bytes)?, chain_path))?;
        let key = load_file(key.as_ref(), |bytes| validate_key(parse_pem_key(bytes, password)?))?;
        Ok(Self { chain, key })
    }

    /// Loads the first key of the PKCS12 store at `path` with `password` (`spark.ssl.rpc.keyStore` and
    /// `.keyStorePassword`). Logs a warning if its certificate is expired.
    ///
    /// # Errors
    ///
    /// Returns [`TlsError::File`] if the store cannot be read or decrypted, or has no usable certificate or key.
    pub fn from_pkcs12(path: impl AsRef<Path>, password: &Secret) -> Result<Self, TlsError> {
        load_file(path.as_ref(), |bytes| {
            let store = open_store(bytes, password, Pkcs12ImportPolicy::Strict)?;
            let (_, entry) =
                store.private_key_chain().ok_or("the file contains no private key with a certificate")?;
            let chain = validate_chain(entry.certs().iter().map(to_der).collect(), path.as_ref())?;
            let key = validate_key(PrivateKeyDer::Pkcs8(entry.key().as_der().to_vec().into()))?;
            Ok(Self { chain, key })
        })
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").field("certificates", &self.chain.len()).finish_non_exhaustive()
    }
}

/// The trusted certificates against which a peer is verified.
///
/// A peer's certificate must be within its validity period, and either be one of these or be issued by
/// one. An issued server certificate must also match the host name.
#[derive(Clone)]
pub struct Trust(pub(super) Vec<CertificateDer<'static>>);

impl Trust {
    /// Trusts every certificate in the PEM file at `path`, as Spark's client does with `spark.ssl.rpc.certChain`.
    ///
    /// # Errors
    ///
    /// Returns [`TlsError::File`] if the file cannot be read or has no certificate.
    pub fn from_pem(path: impl AsRef<Path>) -> Result<Self, TlsError> {
        load_file(path.as_ref(), parse_pem_certificates).map(Self)
    }

    /// Trusts every certificate in the PKCS12 store at `path`, opened with `password`
    /// (`spark.ssl.rpc.trustStore` and `.trustStorePassword`).
    ///
    /// # Errors
    ///
    /// Returns [`TlsError::File`] if the store cannot be read or decrypted, or has no certificate.
    pub fn from_pkcs12(path: impl AsRef<Path>, password: &Secret) -> Result<Self, TlsError> {
        load_file(path.as_ref(), |bytes| {
            let store = open_store(bytes, password, Pkcs12ImportPolicy::Raw)?;
            let certificates = store.entries().filter_map(|(_, entry)| match entry {
                KeyStoreEntry::Certificate(certificate) => Some(to_der(certificate)),
                _ => None,
            });
            require_certificates(certificates.collect()).map(Self)
        })
    }
}

impl fmt::Debug for Trust {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trust").field("certificates", &self.0.len()).finish()
    }
}

fn load_file<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, String>) -> Result<T, TlsError> {
    let bytes = std::fs::read(path).map(Zeroizing::new).map_err(|error| error.to_string());
    bytes
        .and_then(|bytes| parse(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)))
        .map_err(|problem| TlsError::File { path: path.to_owned(), problem })
}

/// Rejects a chain whose first certificate cannot be parsed. One outside its validity period is only logged,
/// because Spark's client accepts any certificate when it has no trust store.
fn validate_chain(
    chain: Vec<CertificateDer<'static>>,
    path: &Path,
) -> Result<Vec<CertificateDer<'static>>, String> {
    let chain = require_certificates(chain)?;
    let certificate = ParsedCertificate::try_from(&chain[0]).map_err(|error| describe_error(&error))?;
    // Verification checks the validity period before it looks for an issuer, so it needs no roots for that.
    let roots = RootCertStore::empty();
    if let Err(error) =
        verify_server_cert_signed_by_trust_anchor(&certificate, &roots, &[], UnixTime::now(), &[])
        && is_validity_error(&error)
    {
        tracing::warn!(?path, "{}: peers that verify it will reject it", describe_error(&error));
    }
    Ok(chain)
}

fn validate_key(key: PrivateKeyDer<'static>) -> Result<PrivateKeyDer<'static>, String> {
    any_supported_type(&key).or(Err(
        "the private key is malformed or of an unsupported type; use RSA with 2048 bits or more, ECDSA or Ed25519",
    ))?;
    Ok(key)
}

// The PEM parser's errors quote the file, which may contain a key, so they are discarded.
fn parse_pem_certificates(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    require_certificates(
        CertificateDer::pem_slice_iter(bytes)
            .collect::<Result<_, _>>()
            .or(Err("the PEM data is malformed"))?,
    )
}

fn parse_pem_key(bytes: &[u8], password: Option<&Secret>) -> Result<PrivateKeyDer<'static>, String> {
    let text = str::from_utf8(bytes).or(Err("the file is not in PEM format"))?;
    if text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(UNSUPPORTED_KEY_ENCRYPTION.to_owned());
    }
    let Some(section) = find_encrypted_section(text) else {
        return Ok(
            PrivateKeyDer::from_pem_slice(bytes).or(Err("the file contains no private key in PEM format"))?
        );
    };
    let password = password.ok_or("the key is encrypted, and no password was given")?;
    let (_, document) = SecretDocument::from_pem(section).or(Err("the PEM data is malformed"))?;
    let encrypted =
        EncryptedPrivateKeyInfoRef::try_from(document.as_bytes()).or(Err(UNSUPPORTED_KEY_ENCRYPTION))?;
    let key = encrypted
        .decrypt(password.expose())
        .or(Err("wrong password, or the key is not encrypted with AES"))?;
    Ok(PrivateKeyDer::Pkcs8(key.as_bytes().to_vec().into()))
}

fn find_encrypted_section(text: &str) -> Option<&str> {
    const END: &str = "-----END ENCRYPTED PRIVATE KEY-----";
    text.get(text.find("-----BEGIN ENCRYPTED PRIVATE KEY-----")?..text.find(END)? + END.len())
}

fn open_store(bytes: &[u8], password: &Secret, policy: Pkcs12ImportPolicy) -> Result<KeyStore, String> {
    if bytes.starts_with(&JKS_MAGIC) {
        return Err("JKS is not supported; convert it with `keytool -importkeystore -deststoretype PKCS12`"
            .to_owned());
    }
    KeyStore::from_pkcs12(bytes, password.expose(), policy)
        .map_err(|error| format!("wrong password, or not a PKCS12 store ({error})"))
}

fn to_der(certificate: &Certificate) -> CertificateDer<'static> {
    certificate.as_der().to_vec().into()
}

fn require_certificates(
    certificates: Vec<CertificateDer<'static>>,
) -> Result<Vec<CertificateDer<'static>>, String> {
    if certificates.is_empty() {
        Err("the file contains no certificate".to_owned())
    } else {
        Ok(certificates)
    }
}
