use crate::config::TransportConfig;
use crate::disk::Spool;

/// The destination of a body. It is selected when the actual length is known, before any byte is stored.
#[derive(Clone, Debug)]
pub enum Placement {
    /// A separate buffer, so that retaining the body retains no other bytes.
    Memory,
    /// A temporary file, written in constant memory.
    Disk(Spool),
    /// The body is discarded. Its request fails with [`Cause::TooLarge`](crate::Cause::TooLarge).
    Discard,
}

impl Placement {
    /// Memory if `len` is at most [`TransportConfig::max_body_in_memory`] of `config`, otherwise a separate file.
    pub fn by_size(config: &TransportConfig, len: u64) -> Self {
        if len <= config.max_body_in_memory { Self::Memory } else { Self::Disk(Spool::new(&config.temp_dir)) }
    }
}

/// Selects the [`Placement`] of each body that one call requested. It runs on a network thread and must not block.
///
/// Closures are placers, and so is a [`TransportContext`](crate::TransportContext), through [`Placement::by_size`].
pub trait Placer: Send + Sync + 'static {
    /// Returns the destination of the body at `position` in the call's list. The body has `len` bytes.
    fn place(&self, position: usize, len: u64) -> Placement;
}

impl<F: Fn(usize, u64) -> Placement + Send + Sync + 'static> Placer for F {
    fn place(&self, position: usize, len: u64) -> Placement {
        self(position, len)
    }
}
