use std::fmt;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use zeroize::Zeroizing;

/// A shared secret or a password. It cannot be printed, and is zeroed when its last clone is dropped.
///
/// ```
/// # use croupier_transport::security::Secret;
/// let secret = Secret::new("open-sesame");
/// assert!(secret.matches("open-sesame"));
/// assert_eq!(format!("{secret:?}"), "Secret(..)");
/// ```
#[derive(Clone)]
pub struct Secret(Arc<Zeroizing<String>>);

impl Secret {
    /// Wraps `text`: the value of `spark.authenticate.secret`, or a password.
    pub fn new(text: impl Into<String>) -> Self {
        Self(Arc::new(Zeroizing::new(text.into())))
    }

    /// Derives a secret from the `bytes` of `spark.authenticate.secret.file` as Spark does, by Base64 encoding.
    #[cfg(feature = "auth")]
    pub fn from_file_contents(bytes: &[u8]) -> Self {
        Self::new(base64::Engine::encode(&base64::prelude::BASE64_STANDARD, bytes))
    }

    /// Returns whether `candidate` equals the secret, in constant time.
    pub fn matches(&self, candidate: impl AsRef<[u8]>) -> bool {
        // Digests have a fixed length, so the timing does not reveal the length of the secret.
        let expected = digest(&SHA256, self.expose().as_bytes());
        let actual = digest(&SHA256, candidate.as_ref());
        verify_slices_are_equal(expected.as_ref(), actual.as_ref()).is_ok()
    }

    /// Returns the text, for a use such as an HTTP bearer token. A copy of it is not zeroed.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Looks up each application's secret for a server. Spark's `SecretKeyHolder`.
///
/// A [`Secret`] is a source that all applications share, so a peer that has it can authenticate as any
/// of them. A closure can return a different secret for each.
pub trait SecretSource: Send + Sync + 'static {
    /// Returns the secret of `app_id`, the application id that a peer sent. `None` or an empty secret
    /// rejects the peer. This runs on a network thread and must not block.
    fn secret(&self, app_id: &str) -> Option<Secret>;
}

impl SecretSource for Secret {
    fn secret(&self, _: &str) -> Option<Secret> {
        Some(self.clone())
    }
}

impl<F: Fn(&str) -> Option<Secret> + Send + Sync + 'static> SecretSource for F {
    fn secret(&self, app_id: &str) -> Option<Secret> {
        self(app_id)
    }
}
