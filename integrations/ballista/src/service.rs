//! Starts the block server, and connects the engine and the Flight service to an executor's configuration.

use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use arrow_flight::flight_service_server::FlightServiceServer;
use ballista_core::error::BallistaError;
use ballista_core::utils::{create_grpc_server, create_grpc_server_incoming};
use ballista_executor::ArrowFlightServerProvider;
use ballista_executor::execution_engine::DefaultExecutionEngine;
use ballista_executor::executor_process::ExecutorProcessConfig;
use ballista_executor::flight_service::BallistaFlightService;
use croupier_blockstore::{BlockClient, BlockServer, RetryPolicy};
use croupier_shuffle::fetch::FetchConfig;
use croupier_shuffle::{LocalDirs, ShuffleConfig, ShuffleError, ShuffleManager};
use croupier_transport::security::{AuthClient, AuthServer, KeyExchange, Mechanism};
use croupier_transport::{TransportContext, TransportServer};
use tempfile::TempDir;

use crate::client_pool::FlightClientPool;
use crate::engine::CroupierEngine;
use crate::error::InstallError;
use crate::flight::CroupierFlightService;
use crate::options::ShuffleOptions;
use crate::store::{CHECKSUM_ALGORITHM, OutputStore};

const APPLICATION_ID: &str = "ballista";
/// An executor's blocks are lost with its process, so a reader need not wait for a restart.
const RETRY_POLICY: RetryPolicy = RetryPolicy { max_retries: 3, wait: Duration::from_secs(1) };

/// An executor's block server. Keep it until the executor has stopped.
#[derive(Debug)]
#[must_use = "dropping the service stops the block server"]
pub struct ShuffleService {
    server: TransportServer,
    /// The work directory, if the configuration had none.
    _temporary_directory: Option<TempDir>,
}

impl ShuffleService {
    /// Returns the address of the block server.
    pub fn local_addr(&self) -> SocketAddr {
        self.server.local_addr()
    }
}

/// Makes the executor of `config` shuffle through croupier, and starts its block server on the current runtime.
///
/// It sets the execution engine and the Flight service of `config`, and a temporary work directory if there is
/// none. Call it after setting the executor's id, bind host, work directory and gRPC limits.
///
/// # Errors
///
/// [`InstallError::Unauthenticated`] if the bind host is not a loopback address and `options` has neither a
/// secret nor `allow_unauthenticated`. See [`InstallError`] for the others.
pub async fn install(
    config: &mut ExecutorProcessConfig,
    options: ShuffleOptions,
) -> Result<ShuffleService, InstallError> {
    if config.override_execution_engine.is_some() || config.override_arrow_flight_service.is_some() {
        return Err(InstallError::AlreadyOverridden);
    }
    let address = select_address(config, &options)?;
    let (work_directory, temporary_directory) = match &config.work_dir {
        Some(path) => (path.clone(), None),
        None => {
            let directory = create_private_directory().map_err(InstallError::TemporaryDirectory)?;
            (directory.path().display().to_string(), Some(directory))
        }
    };

    let transport = TransportContext::default();
    let mut server = transport.server();
    let mut client_factory = transport.client_factory();
    if let Some(secret) = &options.secret {
        let mechanism = Mechanism::KeyExchange(KeyExchange::default());
        server = server.bootstrap(AuthServer::new(secret.clone(), mechanism));
        client_factory = client_factory.bootstrap(AuthClient::new(APPLICATION_ID, secret.clone(), mechanism));
    } else if options.allow_unauthenticated {
        server = server.allow_unauthenticated();
    }
    let client = BlockClient::new(client_factory, APPLICATION_ID).retry(RETRY_POLICY);
    let manager = build_manager(&work_directory, &config.executor_id, &options, client);
    let store = OutputStore::new(manager.map_err(InstallError::Shuffle)?);
    let server = BlockServer::new(store.clone())
        .bind(server, address)
        .await
        .map_err(|cause| InstallError::Listen { address, cause })?;

    let client_pool = Arc::new(FlightClientPool::new(Duration::from_secs(config.client_ttl)));
    let engine = CroupierEngine {
        store,
        codec: options.codec,
        port: server.local_addr().port(),
        fetch_config: FetchConfig::default(),
        stock_engine: DefaultExecutionEngine::with_client_pool(client_pool.clone()),
        client_pool,
        pipelined_registry: Arc::default(),
    };
    config.work_dir = Some(work_directory);
    config.override_arrow_flight_service = Some(create_flight_provider(config, &engine));
    config.override_execution_engine = Some(Arc::new(engine));
    Ok(ShuffleService { server, _temporary_directory: temporary_directory })
}

fn select_address(
    config: &ExecutorProcessConfig,
    options: &ShuffleOptions,
) -> Result<SocketAddr, InstallError> {
    let address: SocketAddr = format!("{}:{}", config.bind_host, options.port)
        .parse()
        .map_err(|_| InstallError::BindHost(config.bind_host.clone()))?;
    let is_allowed = address.ip().is_loopback() || options.secret.is_some() || options.allow_unauthenticated;
    if is_allowed { Ok(address) } else { Err(InstallError::Unauthenticated(address)) }
}

fn create_private_directory() -> io::Result<TempDir> {
    tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o700)).tempdir()
}

fn build_manager(
    work_directory: &str,
    executor_id: &str,
    options: &ShuffleOptions,
    client: BlockClient,
) -> Result<ShuffleManager, ShuffleError> {
    // Each stage has its own directory already, so more subdirectories would only cost system calls.
    let dirs = LocalDirs::new([work_directory], 1).expect("one directory is a valid layout");
    let config = ShuffleConfig::default().codec(options.codec).checksum(Some(CHECKSUM_ALGORITHM));
    ShuffleManager::builder_with_dirs(dirs).executor(executor_id).config(config).client(client).build()
}

fn create_flight_provider(
    config: &ExecutorProcessConfig,
    engine: &CroupierEngine,
) -> Arc<ArrowFlightServerProvider> {
    let max_decoding_size = config.grpc_max_decoding_message_size as usize;
    let max_encoding_size = config.grpc_max_encoding_message_size as usize;
    let store = engine.store.clone();
    let pipelined_registry = engine.pipelined_registry.clone();
    Arc::new(move |work_directory, address, mut shutdown, server_config| {
        let service = CroupierFlightService {
            stock: BallistaFlightService::new(work_directory),
            store: store.clone(),
            pipelined_registry: pipelined_registry.clone(),
        };
        let service = FlightServiceServer::new(service)
            .max_decoding_message_size(max_decoding_size)
            .max_encoding_message_size(max_encoding_size);
        tokio::spawn(async move {
            let incoming = create_grpc_server_incoming(address, &server_config)?;
            let server = create_grpc_server(&server_config).add_service(service);
            server.serve_with_incoming_shutdown(incoming, shutdown.recv()).await.map_err(BallistaError::from)
        })
    })
}
