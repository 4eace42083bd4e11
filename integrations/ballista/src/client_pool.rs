//! Reuses the Flight connections of Ballista's own readers. A stock executor's pool is private to its engine.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ballista_core::client::BallistaClient;
use ballista_core::client_pool::{BallistaClientPool, PooledClient};
use ballista_core::error::Result;
use ballista_core::extension::BallistaConfigGrpcEndpoint;
use ballista_core::utils::GrpcClientConfig;
use parking_lot::Mutex;

/// Ballista's default limit on the concurrent requests of one reader.
const MAX_IDLE_CLIENTS_PER_ENDPOINT: usize = 64;

/// The idle clients of each host, port and configuration, with the times at which they became idle.
type IdleClients = HashMap<(String, u16, GrpcClientConfig), Vec<(Instant, BallistaClient)>>;

pub(crate) struct FlightClientPool {
    idle_timeout: Duration,
    idle_clients: Arc<Mutex<IdleClients>>,
}

impl FlightClientPool {
    /// Creates a pool that closes a client that has been idle for `idle_timeout`, when it is next used.
    pub(crate) fn new(idle_timeout: Duration) -> Self {
        Self { idle_timeout, idle_clients: Arc::default() }
    }
}

#[async_trait::async_trait]
impl BallistaClientPool for FlightClientPool {
    async fn acquire(
        &self,
        host: &str,
        port: u16,
        config: &GrpcClientConfig,
        customize_endpoint: Option<Arc<BallistaConfigGrpcEndpoint>>,
    ) -> Result<PooledClient> {
        self.evict_idle().await;
        let key = (host.to_owned(), port, config.clone());
        let idle_client = self.idle_clients.lock().get_mut(&key).and_then(Vec::pop);
        let client = match idle_client {
            Some((_, client)) => client,
            None => {
                BallistaClient::try_new(
                    host,
                    port,
                    config.max_message_size,
                    config.use_tls,
                    customize_endpoint,
                    config.io_retries_times,
                    config.io_retry_wait_time_ms,
                    config.initial_connection_window_size,
                    config.initial_stream_window_size,
                )
                .await?
            }
        };
        let idle_clients = self.idle_clients.clone();
        let release_client = move |client| {
            let mut idle_clients = idle_clients.lock();
            let clients = idle_clients.entry(key).or_default();
            if clients.len() < MAX_IDLE_CLIENTS_PER_ENDPOINT {
                clients.push((Instant::now(), client));
            }
        };
        Ok(PooledClient::new(client, Box::new(release_client)))
    }

    async fn evict_idle(&self) {
        let now = Instant::now();
        self.idle_clients.lock().retain(|_, clients| {
            clients.retain(|&(idle_since, _)| now - idle_since < self.idle_timeout);
            !clients.is_empty()
        });
    }
}

impl fmt::Debug for FlightClientPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FlightClientPool").field("idle_timeout", &self.idle_timeout).finish_non_exhaustive()
    }
}
