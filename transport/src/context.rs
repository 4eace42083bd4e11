use std::sync::Arc;

use crate::buffer::{BufferPool, Placement, Placer};
use crate::config::TransportConfig;
use crate::metrics::{Counters, TransportMetrics};

/// Creates servers and clients that share settings, receive buffers and metrics. Cheap to clone.
#[derive(Clone, Debug)]
pub struct TransportContext(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    config: TransportConfig,
    counters: Counters,
    pool: BufferPool,
}

impl TransportContext {
    /// Creates a context with `config`. It starts no task or thread.
    pub fn new(config: TransportConfig) -> Self {
        let pool = BufferPool::new(config.buffer_pool_len);
        Self(Arc::new(Shared { config, counters: Counters::default(), pool }))
    }

    /// The settings.
    pub fn config(&self) -> &TransportConfig {
        &self.0.config
    }

    /// A snapshot of the metrics.
    pub fn metrics(&self) -> TransportMetrics {
        self.0.counters.snapshot()
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.0.counters
    }

    pub(crate) fn pool(&self) -> &BufferPool {
        &self.0.pool
    }
}

impl Placer for TransportContext {
    fn place(&self, _: usize, len: u64) -> Placement {
        Placement::by_size(self.config(), len)
    }
}

impl Default for TransportContext {
    fn default() -> Self {
        Self::new(TransportConfig::default())
    }
}
