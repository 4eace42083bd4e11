//! AES-GCM for one segment, using the library that is faster on this CPU.
//!
//! AWS-LC uses the vector AES instructions only with AVX-512, and ring only with AVX2. On a CPU that has them
//! without AVX-512, such as AMD's Zen 3, ring is nearly twice as fast.

use ::ring::aead as ring;
use aws_lc_rs::aead::{self as aws_lc, NONCE_LEN};
use aws_lc_rs::error::Unspecified;

pub(super) const TAG_LEN: usize = 16;

pub(super) enum SegmentKey {
    AwsLc(aws_lc::LessSafeKey),
    Ring(Box<ring::LessSafeKey>),
}

impl SegmentKey {
    /// Creates a key from the 16 or 32 bytes of `key`.
    pub(super) fn new(key: &[u8]) -> Result<Self, Unspecified> {
        let ring_is_faster = cfg_select! {
            target_arch = "x86_64" => is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f"),
            _ => false,
        };
        if ring_is_faster { Self::with_ring(key) } else { Self::with_aws_lc(key) }
    }

    fn with_aws_lc(key: &[u8]) -> Result<Self, Unspecified> {
        let algorithm = if key.len() == 16 { &aws_lc::AES_128_GCM } else { &aws_lc::AES_256_GCM };
        Ok(Self::AwsLc(aws_lc::LessSafeKey::new(aws_lc::UnboundKey::new(algorithm, key)?)))
    }

    fn with_ring(key: &[u8]) -> Result<Self, Unspecified> {
        let algorithm = if key.len() == 16 { &ring::AES_128_GCM } else { &ring::AES_256_GCM };
        let key = ring::UnboundKey::new(algorithm, key).or(Err(Unspecified))?;
        Ok(Self::Ring(Box::new(ring::LessSafeKey::new(key))))
    }

    /// Encrypts `plaintext` into `output`, which must be `TAG_LEN` bytes longer.
    pub(super) fn encrypt(
        &self,
        nonce: [u8; NONCE_LEN],
        plaintext: &[u8],
        output: &mut [u8],
    ) -> Result<(), Unspecified> {
        let (buffer, tag) = output.split_at_mut(plaintext.len());
        match self {
            Self::AwsLc(key) => {
                let nonce = aws_lc::Nonce::assume_unique_for_key(nonce);
                key.seal_out_of_place_scatter(nonce, aws_lc::Aad::empty(), plaintext, buffer, &[], tag)
            }
            Self::Ring(key) => {
                buffer.copy_from_slice(plaintext);
                let nonce = ring::Nonce::assume_unique_for_key(nonce);
                let result = key.seal_in_place_separate_tag(nonce, ring::Aad::empty(), buffer);
                result.map(|computed| tag.copy_from_slice(computed.as_ref())).or(Err(Unspecified))
            }
        }
    }

    /// Verifies `tag` and decrypts `buffer` in place. After an error, the contents of `buffer` must not be used.
    pub(super) fn decrypt(
        &self,
        nonce: [u8; NONCE_LEN],
        buffer: &mut [u8],
        tag: [u8; TAG_LEN],
    ) -> Result<(), Unspecified> {
        match self {
            Self::AwsLc(key) => {
                let nonce = aws_lc::Nonce::assume_unique_for_key(nonce);
                key.open_in_place_separate_tag(nonce, aws_lc::Aad::empty(), &tag, buffer).map(drop)
            }
            Self::Ring(key) => {
                let nonce = ring::Nonce::assume_unique_for_key(nonce);
                let result =
                    key.open_in_place_separate_tag(nonce, ring::Aad::empty(), tag.into(), buffer, 0..);
                result.map(drop).or(Err(Unspecified))
            }
        }
    }
}

/// The integration tests exercise only the library that is selected for the CPU that runs them.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_libraries_produce_the_same_ciphertext_and_reject_corruption() {
        for (key, len) in [(&[7; 16][..], 1), (&[8; 32], 100), (&[9; 16], 32_752)] {
            let plaintext: Vec<_> = (0..len).map(|index| index as u8).collect();
            let [first, second] = [SegmentKey::with_aws_lc(key), SegmentKey::with_ring(key)].map(|key| {
                let key = key.unwrap();
                let mut output = vec![0; len + TAG_LEN];
                key.encrypt([1; NONCE_LEN], &plaintext, &mut output).unwrap();
                let (buffer, &tag) = output.split_last_chunk().unwrap();
                let mut intact = buffer.to_vec();
                let mut corrupted = buffer.to_vec();
                key.decrypt([1; NONCE_LEN], &mut intact, tag).unwrap();
                assert!(intact == plaintext);
                corrupted[len / 2] ^= 1;
                key.decrypt([1; NONCE_LEN], &mut corrupted, tag).unwrap_err();
                output
            });
            assert!(first == second);
        }
    }
}
