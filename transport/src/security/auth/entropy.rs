//! Random bytes for handshakes.

use crate::error::Cause;

/// The system's random number generator, or fixed bytes with which a test reproduces a recording.
#[derive(Clone, Default)]
pub(super) struct Entropy {
    #[cfg(feature = "fault-injection")]
    pub(super) fixed: Option<Vec<u8>>,
}

impl Entropy {
    pub(super) fn generate_bytes<const N: usize>(&self) -> Result<[u8; N], Cause> {
        #[cfg(feature = "fault-injection")]
        if let Some(fixed) = &self.fixed {
            return Ok(std::array::from_fn(|index| fixed.get(index).copied().unwrap_or_default()));
        }
        let mut bytes = [0; N];
        aws_lc_rs::rand::fill(&mut bytes)
            .map_err(|_| Cause::Handshake("cannot generate random bytes".to_owned()))?;
        Ok(bytes)
    }
}
