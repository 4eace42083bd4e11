//! TLS errors, and descriptions of them that an operator can act on.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use pkcs8::der::DateTime;
use tokio_rustls::rustls::pki_types::UnixTime;
use tokio_rustls::rustls::{self, AlertDescription, CertificateError, InconsistentKeys, InvalidMessage};

use crate::error::Cause;
use crate::peer_text::PeerText;

/// Why TLS cannot be configured.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TlsError {
    /// A file cannot be read, or does not have the expected contents.
    #[error("{}: {problem}", path.display())]
    File {
        /// The path of the file.
        path: PathBuf,
        /// What is wrong with the file.
        problem: String,
    },
    /// The policy allows no supported cipher suite. Holds the names of the supported suites.
    #[error("none of the requested cipher suites is supported; the supported suites are {0}")]
    NoCipherSuite(String),
    /// rustls rejected a certificate or a key.
    #[error("{}", describe_error(.0))]
    Rejected(rustls::Error),
}

// Not `#[from]`: as a source, rustls's own message would be printed after the description.
impl From<rustls::Error> for TlsError {
    fn from(error: rustls::Error) -> Self {
        Self::Rejected(error)
    }
}

/// Converts `error` to a [`Cause::Handshake`] if TLS caused it. Returns `None` for a connection failure.
pub(super) fn to_handshake_failure(error: &io::Error) -> Option<Cause> {
    if is_plaintext_peer(error) {
        let message = "this side speaks TLS and the peer does not (spark.ssl.rpc.enabled)";
        return Some(Cause::Handshake(message.to_owned()));
    }
    let error = get_rustls_error(error)?;
    let subject = match error {
        rustls::Error::InvalidCertificate(_) => "cannot verify the peer: ",
        _ => "",
    };
    Some(Cause::Handshake(format!("TLS: {subject}{}", PeerText(&describe_error(error)))))
}

/// Returns whether `error` means that the peer sent something other than TLS records.
pub(super) fn is_plaintext_peer(error: &io::Error) -> bool {
    matches!(get_rustls_error(error), Some(rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType)))
}

/// Returns whether `error` is an alert with which the peer aborts a handshake.
pub(super) fn is_handshake_alert(error: &io::Error) -> bool {
    matches!(get_rustls_error(error), Some(&rustls::Error::AlertReceived(alert)) if describe_alert(alert).is_some())
}

/// Returns whether `error` means that a certificate is outside its validity period.
pub(super) fn is_validity_error(error: &rustls::Error) -> bool {
    use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
    matches!(
        error,
        rustls::Error::InvalidCertificate(
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. }
        )
    )
}

/// Describes `error` in words, where rustls would print the name of an enum variant.
pub(super) fn describe_error(error: &rustls::Error) -> String {
    let description = match error {
        rustls::Error::InvalidCertificate(error) => return describe_certificate_error(error),
        rustls::Error::AlertReceived(alert) => describe_alert(*alert),
        rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => {
            Some("the private key does not match the first certificate of the chain")
        }
        rustls::Error::NoCertificatesPresented => {
            Some("the peer sent no certificate, and one is required (spark.ssl.rpc.needClientAuth)")
        }
        _ => None,
    };
    description.map_or_else(|| error.to_string(), str::to_owned)
}

fn describe_certificate_error(error: &CertificateError) -> String {
    let problem = match error {
        CertificateError::ExpiredContext { not_after, .. } => {
            &format!("expired at {}", format_time(*not_after))
        }
        CertificateError::NotValidYetContext { not_before, .. } => {
            &format!("is not valid until {}; check the clocks", format_time(*not_before))
        }
        CertificateError::Expired => "has expired",
        CertificateError::NotValidYet => "is not valid yet",
        CertificateError::NotValidForNameContext { expected, presented } if presented.is_empty() => {
            &format!("is not valid for name {:?}: it has no subjectAltName", expected.to_str())
        }
        CertificateError::NotValidForNameContext { expected, presented } => {
            &format!("is not valid for name {:?}, only for {}", expected.to_str(), presented.join(", "))
        }
        CertificateError::UnknownIssuer => {
            "has an unknown issuer: its CA is not in the trust store, or the chain lacks an intermediate certificate"
        }
        CertificateError::BadSignature => {
            "has an invalid signature: a trusted CA has the same name but another key, or the peer lacks the private key"
        }
        CertificateError::BadEncoding => "is not valid X.509 DER",
        CertificateError::Revoked => "has been revoked",
        CertificateError::UnsupportedSignatureAlgorithmContext { .. }
        | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            "is signed with an unsupported algorithm, such as SHA-1, MD5 or DSA"
        }
        CertificateError::InvalidPurposeContext { required, .. } => {
            &format!("has an extendedKeyUsage that does not allow {required}")
        }
        CertificateError::Other(other)
            if let Some(problem) = other.0.downcast_ref().and_then(describe_pki_error) =>
        {
            problem
        }
        _ => &format!("is invalid: {error}"),
    };
    format!("the certificate {problem}")
}

/// Describes the errors that rustls passes through from its Web PKI verifier.
fn describe_pki_error(error: &webpki::Error) -> Option<&'static str> {
    Some(match error {
        webpki::Error::UnsupportedCertVersion => {
            "is X.509 v1, and v3 is required: reissue it with a subjectAltName extension"
        }
        webpki::Error::CaUsedAsEndEntity => {
            "is a CA certificate (CA:TRUE) used as an end entity: add it to the trust store, or reissue it with CA:FALSE"
        }
        webpki::Error::EndEntityUsedAsCa => "was issued by a certificate that is not a CA (CA:FALSE)",
        webpki::Error::UnsupportedCriticalExtension => "has an unsupported critical extension",
        webpki::Error::PathLenConstraintViolated => "has a chain that is longer than its CA's pathlen allows",
        webpki::Error::NameConstraintViolation => "has a name that its CA's name constraints do not allow",
        _ => return None,
    })
}

/// Describes `alert` if it is one that aborts a handshake. An alert carries no detail beyond its code.
fn describe_alert(alert: AlertDescription) -> Option<&'static str> {
    Some(match alert {
        AlertDescription::CertificateRequired => {
            "the server requires a client certificate (spark.ssl.rpc.needClientAuth)"
        }
        AlertDescription::CertificateExpired => {
            "the peer rejected our certificate: it is expired or not valid yet"
        }
        AlertDescription::CertificateRevoked => "the peer rejected our certificate: it has been revoked",
        AlertDescription::UnknownCA => "the peer rejected our certificate: it has an unknown issuer",
        AlertDescription::UnsupportedCertificate => {
            "the peer rejected our certificate: its type or extendedKeyUsage is not allowed"
        }
        AlertDescription::BadCertificate => {
            "the peer rejected our certificate: it has the wrong host name or is malformed"
        }
        AlertDescription::DecryptError => {
            "the peer rejected our certificate: its signature is invalid or uses an unsupported algorithm"
        }
        AlertDescription::CertificateUnknown | AlertDescription::AccessDenied => {
            "the peer rejected our certificate without a reason: it may be untrusted, X.509 v1 or a CA \
             certificate; see the peer's log"
        }
        AlertDescription::ProtocolVersion => {
            "the two sides have no TLS version in common (spark.ssl.rpc.protocol)"
        }
        AlertDescription::HandshakeFailure => {
            "the two sides have no cipher suite in common (spark.ssl.rpc.enabledAlgorithms), or the peer \
             requires a certificate"
        }
        _ => return None,
    })
}

fn get_rustls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// Formats `time` as in RFC 3339.
fn format_time(time: UnixTime) -> String {
    match DateTime::from_unix_duration(Duration::from_secs(time.as_secs())) {
        Ok(date_time) => date_time.to_string(),
        Err(_) => format!("Unix time {}", time.as_secs()),
    }
}
