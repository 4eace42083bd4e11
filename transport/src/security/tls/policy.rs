//! The protocol versions and cipher suites that TLS may negotiate.

use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::version::{TLS12, TLS13};
use tokio_rustls::rustls::{ALL_VERSIONS, SupportedCipherSuite, SupportedProtocolVersion};

use super::error::TlsError;

/// Restricts what TLS may negotiate. The default allows everything that rustls supports.
#[derive(Clone, Debug, Default)]
pub struct TlsPolicy {
    /// The only version to allow (`spark.ssl.rpc.protocol`). `None` allows both.
    pub version: Option<TlsVersion>,
    /// The cipher suites to allow, by their IANA names (`spark.ssl.rpc.enabledAlgorithms`). Unknown names
    /// are ignored, as in Spark. An empty list allows all.
    pub cipher_suites: Vec<String>,
}

/// A version of TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsVersion {
    /// `TLSv1.2`.
    V1_2,
    /// `TLSv1.3`.
    V1_3,
}

impl TlsPolicy {
    pub(super) fn versions(&self) -> &'static [&'static SupportedProtocolVersion] {
        static ONLY_1_2: &[&SupportedProtocolVersion] = &[&TLS12];
        static ONLY_1_3: &[&SupportedProtocolVersion] = &[&TLS13];
        match self.version {
            Some(TlsVersion::V1_2) => ONLY_1_2,
            Some(TlsVersion::V1_3) => ONLY_1_3,
            None => ALL_VERSIONS,
        }
    }

    pub(super) fn create_provider(&self) -> Result<Arc<CryptoProvider>, TlsError> {
        let mut provider = aws_lc_rs::default_provider();
        let suites = &mut provider.cipher_suites;
        suites.retain(|suite| self.versions().contains(&suite.version()));
        let supported: Vec<_> = suites.iter().map(get_iana_name).collect();
        suites.retain(|suite| {
            let name = get_iana_name(suite);
            self.cipher_suites.is_empty()
                || self.cipher_suites.iter().any(|allowed| allowed.eq_ignore_ascii_case(&name))
        });
        if suites.is_empty() {
            Err(TlsError::NoCipherSuite(supported.join(", ")))
        } else {
            Ok(provider.into())
        }
    }
}

fn get_iana_name(suite: &SupportedCipherSuite) -> String {
    suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_")
}
