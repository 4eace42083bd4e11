//! Web PKI certificate verification, which also accepts a pinned certificate: one that is itself trusted.
//!
//! Spark's nodes often share one self-signed certificate, which has no host name and may be marked as
//! a CA. The peer must still prove that it has the private key.

use std::sync::Arc;

use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};

use super::credentials::Trust;
use super::error::is_validity_error;

pub(super) fn create_server_verifier(
    trust: Trust,
    provider: Arc<CryptoProvider>,
) -> Result<Arc<dyn ServerCertVerifier>, Error> {
    let web_pki = WebPkiServerVerifier::builder_with_provider(create_root_store(&trust)?, provider).build();
    Ok(Arc::new(PinningVerifier {
        web_pki: web_pki.map_err(|error| Error::General(error.to_string()))?,
        trust,
    }))
}

pub(super) fn create_client_verifier(
    trust: Trust,
    provider: Arc<CryptoProvider>,
) -> Result<Arc<dyn ClientCertVerifier>, Error> {
    let web_pki = WebPkiClientVerifier::builder_with_provider(create_root_store(&trust)?, provider).build();
    Ok(Arc::new(PinningVerifier {
        web_pki: web_pki.map_err(|error| Error::General(error.to_string()))?,
        trust,
    }))
}

fn create_root_store(trust: &Trust) -> Result<Arc<RootCertStore>, Error> {
    let mut roots = RootCertStore::empty();
    trust.0.iter().try_for_each(|certificate| roots.add(certificate.clone()))?;
    Ok(roots.into())
}

#[derive(Debug)]
struct PinningVerifier<V: ?Sized> {
    web_pki: Arc<V>,
    trust: Trust,
}

impl<V: ?Sized> PinningVerifier<V> {
    /// Ignores `error` if `certificate` is pinned and within its validity period. Web PKI checks that period
    /// first, so any other error implies that it is current.
    fn accept_pinned_certificate(&self, certificate: &CertificateDer<'_>, error: Error) -> Result<(), Error> {
        let is_pinned = self.trust.0.iter().any(|trusted| trusted == certificate);
        if is_pinned && !is_validity_error(&error) { Ok(()) } else { Err(error) }
    }
}

/// Delegates the methods that both of rustls's verifier traits have to the Web PKI verifier.
macro_rules! delegate_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.web_pki.verify_tls12_signature(message, certificate, signature)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.web_pki.verify_tls13_signature(message, certificate, signature)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.web_pki.supported_verify_schemes()
        }
    };
}

impl ServerCertVerifier for PinningVerifier<WebPkiServerVerifier> {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.web_pki.verify_server_cert(certificate, intermediates, name, ocsp, now).or_else(|error| {
            self.accept_pinned_certificate(certificate, error).map(|()| ServerCertVerified::assertion())
        })
    }

    delegate_signatures!();
}

impl ClientCertVerifier for PinningVerifier<dyn ClientCertVerifier> {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.web_pki.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.web_pki.verify_client_cert(certificate, intermediates, now).or_else(|error| {
            self.accept_pinned_certificate(certificate, error).map(|()| ClientCertVerified::assertion())
        })
    }

    delegate_signatures!();
}
