//! The scheduler and executor processes, which this program starts by executing itself. They take Ballista's
//! options, but listen only on free loopback ports.

mod shuffle_time;

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ballista_executor::executor_process::{
    ExecutorProcessConfig, raise_open_file_limit, start_executor_process,
};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use croupier_ballista::ShuffleOptions;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use tracing_subscriber::EnvFilter;

use self::shuffle_time::{TimingCodec, get_shuffle_time};

const LOOPBACK: Ipv4Addr = Ipv4Addr::LOCALHOST;
const READINESS_POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Debug, clap::Args)]
pub(crate) struct ExecutorArgs {
    /// Shuffles through croupier. Otherwise this is a stock executor.
    #[arg(long)]
    croupier: bool,
    /// Times the shuffle operators of every task.
    #[arg(long)]
    measure_shuffle_time: bool,
    #[command(flatten)]
    executor: ballista_executor::config::Config,
    #[command(flatten)]
    shuffle: ShuffleOptions,
}

pub(crate) async fn run_scheduler(args: ballista_scheduler::config::Config) -> Result<()> {
    attach_to_parent();
    let listener = tokio::net::TcpListener::bind((LOOPBACK, 0)).await?;
    let port = listener.local_addr()?.port();
    let config = SchedulerConfig::try_from(args)?.with_hostname(LOOPBACK.to_string()).with_port(port);
    let cluster = BallistaCluster::new_from_config(&config).await?;
    let scheduler = create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, Arc::new(config)).await?;
    println!("{port}");
    Ok(start_grpc_service_with_listener(listener, scheduler).await?)
}

pub(crate) async fn run_executor(args: ExecutorArgs) -> Result<()> {
    attach_to_parent();
    raise_open_file_limit();
    let mut config = ExecutorProcessConfig::try_from(args.executor)?;
    config.scheduler_host = LOOPBACK.to_string();
    config.bind_host = LOOPBACK.to_string();
    config.external_host = Some(LOOPBACK.to_string());
    if args.measure_shuffle_time {
        config.override_physical_codec = Some(Arc::new(TimingCodec::default()));
    }
    let _service =
        if args.croupier { Some(croupier_ballista::install(&mut config, args.shuffle).await?) } else { None };
    [config.port, config.grpc_port] = find_free_ports()?;

    let health = config.health.clone();
    tokio::spawn(async move {
        while !health.is_ready() {
            tokio::time::sleep(READINESS_POLL_INTERVAL).await;
        }
        println!("ready");
    });
    Ok(start_executor_process(Arc::new(config)).await?)
}

/// Ballista registers the ports in its configuration, so it cannot be given port 0.
fn find_free_ports() -> Result<[u16; 2]> {
    let first = TcpListener::bind((LOOPBACK, 0))?;
    let second = TcpListener::bind((LOOPBACK, 0))?;
    Ok([first.local_addr()?.port(), second.local_addr()?.port()])
}

/// Logs to standard error, responds to each line of input with the shuffle time, and exits at its end.
fn attach_to_parent() {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn"));
    tracing_subscriber::fmt().with_ansi(false).with_env_filter(filter).with_writer(std::io::stderr).init();
    std::thread::spawn(|| {
        for _ in std::io::stdin().lines().map_while(Result::ok) {
            println!("{}", get_shuffle_time().as_nanos());
        }
        std::process::exit(0);
    });
}
