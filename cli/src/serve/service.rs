//! The components of a running service, shared by the block server and the admin endpoint.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use croupier_blockstore::{
    BlockServer, ExecutorRegistry, MergeConfig, Merger, OutputCache, OutputCacheConfig, RegistryConfig,
    StorageMonitor,
};
use croupier_transport::{ServerMonitor, TransportConfig, TransportContext};
use parking_lot::Mutex;

use super::args::Args;
use super::cleanup::CleanupMetrics;
use super::descriptors::DescriptorBudget;
use super::lifecycle::AppLifecycle;
use super::managers::{ManagerKind, yarn};
use super::merge::build_merge_config;
use crate::security::Security;
use crate::settings::Settings;

#[derive(Debug)]
pub(super) struct Service {
    pub(super) context: TransportContext,
    pub(super) cache: OutputCache,
    pub(super) registry: ExecutorRegistry,
    pub(super) blocks: BlockServer,
    /// Set if push-based merge is on.
    pub(super) merger: Option<Merger>,
    pub(super) storage: StorageMonitor,
    pub(super) lifecycle: AppLifecycle,
    pub(super) cleanup_metrics: Arc<Mutex<CleanupMetrics>>,
    /// Set when the server listens.
    pub(super) monitor: OnceLock<ServerMonitor>,
    pub(super) is_draining: AtomicBool,
}

/// The parsed settings of a [`Service`]. `--check` stops after creating this.
pub(super) struct ServiceConfig {
    pub(super) transport: TransportConfig,
    pub(super) registry: RegistryConfig,
    cache: OutputCacheConfig,
    merge: Option<MergeConfig>,
    checks_secrets: bool,
    is_on_yarn: bool,
}

impl ServiceConfig {
    pub(super) fn new(
        args: &Args,
        settings: &Settings,
        security: &Security,
        budget: &DescriptorBudget,
    ) -> Result<Self> {
        let transport = TransportConfig {
            max_connections: budget.connections,
            server_memory_limit: args.memory.try_into()?,
            ..settings.transport_config()?
        };
        let index_bytes = settings.parse_size("spark.shuffle.service.index.cache.size", 1)?;
        let cache = OutputCacheConfig {
            index_bytes: index_bytes.unwrap_or(OutputCacheConfig::default().index_bytes),
            open_files: budget.cached_files,
        };
        let merge = build_merge_config(settings, transport.server_memory_limit)?;
        Ok(Self {
            transport,
            registry: args.build_registry_config(settings)?,
            cache,
            merge,
            checks_secrets: security.secret().is_some(),
            is_on_yarn: args.cleanup.cluster_manager == Some(ManagerKind::Yarn),
        })
    }
}

impl Service {
    /// Loads the registrations. Blocks the thread.
    pub(super) fn open(config: ServiceConfig, budget: &DescriptorBudget) -> Result<Self> {
        let cache = OutputCache::with_descriptor_limit(config.cache, budget.data_files);
        let mut registry = ExecutorRegistry::open(config.registry, &cache)?;
        if config.is_on_yarn {
            registry = registry.restrict_directories(yarn::is_app_directory);
        }
        let merger = config.merge.map(|config| Merger::open(config, &registry));
        let blocks =
            merger.as_ref().map_or_else(|| BlockServer::new(registry.clone()), Merger::create_server);
        Ok(Self {
            context: TransportContext::new(config.transport),
            cache,
            lifecycle: AppLifecycle::new(registry.clone(), blocks.clone(), config.checks_secrets),
            cleanup_metrics: Arc::default(),
            blocks,
            merger,
            storage: registry.create_storage_monitor(),
            registry,
            monitor: OnceLock::new(),
            is_draining: AtomicBool::new(false),
        })
    }
}
