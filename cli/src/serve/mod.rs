//! `croupier serve`: the external shuffle service, as a daemon.

mod admin;
mod app_store;
mod apps;
mod args;
mod check;
mod cleanup;
mod descriptors;
mod http;
mod lifecycle;
mod logging;
mod managers;
mod merge;
mod metric_writer;
mod metrics;
mod rate_limit;
mod secrets;
mod service;
mod systemd;

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use croupier_blockstore::ExecutorRegistry;
use croupier_transport::{EventLoops, PeerAddr, TransportServer};
use futures::future::OptionFuture;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub(crate) use self::args::Args;
use self::cleanup::Cleaner;
use self::descriptors::DescriptorBudget;
use self::service::{Service, ServiceConfig};
use crate::security::Security;
use crate::settings::{Settings, usage_error};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// Spark's limit on its default number of network threads.
const MAX_DEFAULT_THREADS: usize = 8;
const MAX_THREADS: u32 = 1024;

pub(crate) fn run(args: Args) -> Result<()> {
    let inherited_listener = systemd::take_listener()?;
    let _log_guard = logging::start_logging(args.log_format, args.log_level)?;
    args.cleanup.validate()?;
    let settings = args.load_settings()?;
    for warning in settings.find_misspelt_keys() {
        tracing::warn!("{warning}");
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the service's runtime")?;
    let result = runtime.block_on(serve(&args, &settings, inherited_listener));
    // A thread that is blocked on a hung disk must not keep the process alive.
    runtime.shutdown_background();
    result
}

async fn serve(args: &Args, settings: &Settings, inherited_listener: Option<TcpListener>) -> Result<()> {
    let mut stop_signals = StopSignals::register().context("cannot register signal handlers")?;
    let address = match &inherited_listener {
        Some(listener) => listener.local_addr()?.into(),
        None => PeerAddr::new(&args.host, args::get_port(settings)?),
    };
    let security = Security::from_settings(settings)?;
    if !args.no_auth && !security.authenticates() && is_exposed(address.host()).await? {
        return Err(usage_error(format_args!(
            "anyone who can reach {} could read and delete shuffle files: set spark.authenticate=true and a \
             secret, or pass --no-auth if the network is trusted",
            address.host()
        )));
    }
    let budget = DescriptorBudget::allocate(get_thread_count(settings)?, admin::MAX_CONNECTIONS)?;
    let config = ServiceConfig::new(args, settings, &security, &budget)?;
    if args.check {
        return check::check_settings(args, &address, config, &security).await;
    }
    let service = Arc::new(Service::open(config, &budget)?);
    let loops = EventLoops::start(budget.threads.try_into()?).context("cannot start the network threads")?;
    let lifecycle = service.lifecycle.clone();
    lifecycle.flush_secrets().await;
    let cleaner = Cleaner::new(&args.cleanup, lifecycle.clone(), service.cleanup_metrics.clone()).await?;
    let builder = service.context.server().event_loops(loops);
    let mut builder =
        security.configure_server_with_secrets(builder, move |app: &str| lifecycle.get_secret(app))?;
    if args.no_auth {
        builder = builder.allow_unauthenticated();
    }

    let admin_address = PeerAddr::new(&args.admin_host, args.get_admin_port(address.port()));
    let admin_address = admin::start_endpoint(&admin_address, service.clone(), security.secret().cloned())
        .await
        .with_context(|| format!("cannot open the admin endpoint on {admin_address}"))?;
    let blocks = service.blocks.clone();
    let server = match inherited_listener {
        Some(listener) => builder.serve_listener(listener, move |client| blocks.handler(client)).await,
        None => blocks.bind(builder, (address.host(), address.port())).await,
    };
    let server = server.with_context(|| format!("cannot listen on {address}"))?;
    service.monitor.get_or_init(|| server.monitor());
    announce_readiness(server.local_addr(), admin_address, &service.registry);

    tokio::select! {
        () = stop_signals.recv() => {}
        () = wait_for_stdin_eof(), if args.stop_on_stdin_eof => tracing::info!("standard input was closed"),
        never = sweep_periodically(&service.registry) => never,
        Some(never) = OptionFuture::from(cleaner.map(Cleaner::run)) => never,
    }
    service.is_draining.store(true, Ordering::Relaxed);
    drain_server(server, args.drain_timeout, &mut stop_signals).await
}

fn announce_readiness(address: SocketAddr, admin_address: SocketAddr, registry: &ExecutorRegistry) {
    // Standard output may be closed, which is not an error.
    let _ = io::stdout().write_all(format!("listening on {address}\nadmin on {admin_address}\n").as_bytes());
    let executors = registry.metrics().executors;
    tracing::info!(%address, admin = %admin_address, executors, state = ?registry.state_dir(), "serving");
    systemd::notify_state("READY=1");
}

/// Gives transfers `timeout` to finish. Aborting the rest is not a failure, because their clients retry.
async fn drain_server(
    server: TransportServer,
    timeout: Duration,
    stop_signals: &mut StopSignals,
) -> Result<()> {
    systemd::notify_state("STOPPING=1");
    tracing::info!(?timeout, "draining: a second signal stops the service immediately");
    tokio::select! {
        is_drained = server.shutdown(timeout) => if !is_drained {
            tracing::warn!(?timeout, "aborted the transfers that outlasted --drain-timeout");
        },
        () = stop_signals.recv() => bail!("transfers were aborted by a second signal"),
    }
    tracing::info!("stopped");
    Ok(())
}

fn get_thread_count(settings: &Settings) -> Result<usize> {
    let core_count = std::thread::available_parallelism().map_or(1, NonZero::get);
    let configured_count = settings.parse_positive_integer("spark.shuffle.io.serverThreads")?;
    Ok(configured_count.map_or(core_count.min(MAX_DEFAULT_THREADS), |count| count.min(MAX_THREADS) as usize))
}

/// Returns whether `host` resolves to any address other than loopback.
async fn is_exposed(host: &str) -> Result<bool> {
    let addresses = tokio::net::lookup_host((host, 0)).await;
    let mut addresses = addresses.with_context(|| format!("cannot resolve --host {host:?}"))?;
    Ok(addresses.any(|address| !address.ip().to_canonical().is_loopback()))
}

async fn sweep_periodically(registry: &ExecutorRegistry) -> ! {
    loop {
        if let Err(error) = registry.sweep().await {
            tracing::error!(%error, "cannot sweep the registrations");
        }
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

/// A read error counts as the end of the input.
async fn wait_for_stdin_eof() {
    let _ = tokio::task::spawn_blocking(|| io::copy(&mut io::stdin(), &mut io::sink())).await;
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn register() -> io::Result<Self> {
        // Registering a handler disables the default action, so neither a closed terminal (SIGHUP) nor a file
        // that exceeds `ulimit -f` (SIGXFSZ) terminates the process.
        for ignored in [SignalKind::hangup(), SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw())] {
            drop(signal(ignored)?);
        }
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn recv(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
