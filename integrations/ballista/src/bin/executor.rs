//! A Ballista executor that shuffles through croupier.

use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;

use ballista_core::config::LogRotationPolicy;
use ballista_core::object_store::{runtime_env_with_s3_support, session_config_with_s3_support};
use ballista_executor::alloc_accounting::{AccountingAllocator, current_balance};
use ballista_executor::config::Config;
use ballista_executor::executor_process::{
    ExecutorProcessConfig, raise_open_file_limit, start_executor_process_with_memory_metrics, with_spill_dir,
};
use ballista_executor::health::spawn_health_server;
use ballista_executor::metrics::ExecutorMemoryMetrics;
use clap::Parser;
use croupier_ballista::{InstallError, ShuffleOptions};
use tracing_appender::rolling::{RollingFileAppender, Rotation};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

#[global_allocator]
static ALLOCATOR: AccountingAllocator<mimalloc::MiMalloc> = AccountingAllocator::new(mimalloc::MiMalloc);

const USAGE_ERROR: u8 = 2;

#[derive(Debug, Parser)]
#[command(name = "croupier-ballista-executor", version)]
struct Args {
    #[command(flatten)]
    executor: Config,
    #[command(flatten)]
    shuffle: ShuffleOptions,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = run_executor(parse_args()).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    match error.downcast_ref() {
        Some(InstallError::Unauthenticated(_) | InstallError::BindHost(_)) => USAGE_ERROR.into(),
        _ => ExitCode::FAILURE,
    }
}

/// Parses the command line. The flattened `Config` would otherwise supply Ballista's description and version.
fn parse_args() -> Args {
    let command = <Args as clap::CommandFactory>::command()
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .version(env!("CARGO_PKG_VERSION"));
    clap::FromArgMatches::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

async fn run_executor(args: Args) -> Result<(), Box<dyn Error>> {
    let health_port = args.executor.bind_health_port;
    let mut config = ExecutorProcessConfig::try_from(args.executor)?;
    start_logging(&config)?;
    raise_open_file_limit();
    let service = croupier_ballista::install(&mut config, args.shuffle).await?;
    tracing::info!("Block server listening on {}", service.local_addr());

    config.override_config_producer = Some(Arc::new(session_config_with_s3_support));
    config.override_runtime_producer = config
        .work_dir
        .clone()
        .map(|directory| with_spill_dir(Arc::new(runtime_env_with_s3_support), directory));
    let memory_metrics = ExecutorMemoryMetrics::default();
    memory_metrics.set_allocated_bytes_source(current_balance);

    let health_address = SocketAddr::new(service.local_addr().ip(), health_port);
    let (stop_health_server, health_shutdown) = tokio::sync::oneshot::channel();
    let health_server = spawn_health_server(health_address, config.health.clone(), health_shutdown);
    let result = start_executor_process_with_memory_metrics(Arc::new(config), memory_metrics).await;
    // This fails only if the server has already stopped.
    let _ = stop_health_server.send(());
    if let Err(error) = health_server.await? {
        tracing::warn!(%error, "the health server failed");
    }
    Ok(result?)
}

/// Logs where and as Ballista's executor does.
fn start_logging(config: &ExecutorProcessConfig) -> Result<(), Box<dyn Error>> {
    let rotation = match config.log_rotation_policy {
        LogRotationPolicy::Minutely => Rotation::MINUTELY,
        LogRotationPolicy::Hourly => Rotation::HOURLY,
        LogRotationPolicy::Daily => Rotation::DAILY,
        LogRotationPolicy::Never => Rotation::NEVER,
    };
    let writer = match &config.log_dir {
        Some(directory) => {
            let builder = RollingFileAppender::builder().rotation(rotation);
            BoxMakeWriter::new(builder.filename_prefix(config.log_file_name_prefix()).build(directory)?)
        }
        None => BoxMakeWriter::new(std::io::stdout),
    };
    let filter =
        std::env::var(EnvFilter::DEFAULT_ENV).unwrap_or_else(|_| config.special_mod_log_level.clone());
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_thread_names(config.print_thread_info)
        .with_thread_ids(config.print_thread_info)
        .with_env_filter(filter)
        .with_writer(writer)
        .init();
    Ok(())
}
