//! Key derivation.

use aws_lc_rs::error::Unspecified;
use aws_lc_rs::hkdf::{HKDF_SHA256, KeyType, Prk, Salt};

/// HKDF-SHA256 with a fixed input key and salt.
pub(in crate::security) struct Kdf(Prk);

impl Kdf {
    pub(in crate::security) fn new(key: &[u8], salt: &[u8]) -> Self {
        Self(Salt::new(HKDF_SHA256, salt).extract(key))
    }

    pub(in crate::security) fn derive<const N: usize>(&self, info: &[u8]) -> Result<[u8; N], Unspecified> {
        let mut bytes = [0; N];
        self.0.expand(&[info], OutputLen(N))?.fill(&mut bytes)?;
        Ok(bytes)
    }
}

struct OutputLen(usize);

impl KeyType for OutputLen {
    fn len(&self) -> usize {
        self.0
    }
}
