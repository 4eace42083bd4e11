//! The workload of `peer fetch`, run through `ShuffleBlockFetcher`.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use croupier::settings::SettingsArgs;
use croupier_blockstore::BlockClient;
use croupier_shuffle::fetch::{FetchConfig, FetchContext, Location};
use croupier_transport::{EventLoops, PeerAddr, TransportContext};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use crate::expected_blocks::{EXECUTOR, ExpectedBlocks, Verification, create_local_dirs};
use crate::process::{read_cpu_seconds, read_peak_rss_mib};
use crate::units::{GIB, MIB, round_to_decimals};

const CONNECTIONS_PER_PEER_KEY: &str = "spark.shuffle.io.numConnectionsPerPeer";

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    client: ClientArgs,
    /// After verifying every block's ADLER32 once, repeat complete passes for this long, checking only lengths
    #[arg(long, default_value_t = 0)]
    seconds: u64,
    /// Seconds of untimed passes before the timed ones [default: the value of --seconds]
    #[arg(long)]
    warmup: Option<u64>,
    /// Also report the CPU time and peak memory of the process with this id
    #[arg(long)]
    server_pid: Option<u32>,
    /// At the end, run this shell command and time one more pass
    #[arg(long, value_name = "COMMAND")]
    last_pass_after: Option<String>,
}

/// Which blocks to fetch from which server, and how.
#[derive(clap::Args)]
struct ClientArgs {
    /// Map outputs of shuffle 0, as `peer outputs` writes them
    #[arg(long)]
    dir: PathBuf,
    /// The server's port on 127.0.0.1
    #[arg(long, default_value_t = 7337)]
    port: u16,
    /// The application id
    #[arg(long, default_value = "app")]
    app: String,
    /// The number of partitions that are read concurrently
    #[arg(long, default_value_t = 4)]
    tasks: usize,
    /// Blocks larger than this are written to a file
    #[arg(long, value_name = "BYTES", default_value_t = 200 << 20)]
    to_disk_over: u64,
    /// Use one work-stealing runtime, instead of one runtime and one connection for each core
    #[arg(long)]
    work_stealing: bool,
    /// Authenticate with this secret
    #[arg(long)]
    secret: Option<String>,
    #[command(flatten)]
    settings: SettingsArgs,
}

/// A registered directory of map outputs, and the tasks that fetch it.
struct Workload {
    /// Assigned to tasks in round-robin order.
    contexts: Vec<(Handle, FetchContext)>,
    location: Location,
    task_count: usize,
    blocks: ExpectedBlocks,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let core_count = std::thread::available_parallelism()?;
    let event_loops = (!args.client.work_stealing).then(|| EventLoops::start(core_count)).transpose()?;
    let runtimes = event_loops.as_ref().map_or(std::slice::from_ref(runtime.handle()), EventLoops::handles);
    let report = runtime.block_on(measure_workload(args, runtimes))?;
    println!("{report}");
    Ok(())
}

async fn measure_workload(args: &Args, runtimes: &[Handle]) -> Result<Value> {
    let workload = Workload::register(&args.client, runtimes).await?;
    let block_count = workload.blocks.iter_lengths().count();
    let total_bytes: u64 = workload.blocks.iter_lengths().sum();
    workload.run_pass(Verification::LengthAndChecksum).await?;
    let mut report = json!({ "verified_blocks": block_count, "bytes": total_bytes });
    if args.seconds > 0 {
        workload.repeat_passes(args.warmup.unwrap_or(args.seconds)).await?;
        let read_client_cpu = || read_cpu_seconds(std::process::id());
        let read_server_cpu = || args.server_pid.map_or(Ok(0.0), read_cpu_seconds);
        let initial_client_cpu = read_client_cpu()?;
        let initial_server_cpu = read_server_cpu()?;
        let start = Instant::now();
        let pass_count = workload.repeat_passes(args.seconds).await? as f64;
        let seconds = start.elapsed().as_secs_f64();
        let client_cpu = read_client_cpu()? - initial_client_cpu;
        let server_cpu = read_server_cpu()? - initial_server_cpu;

        let bytes = pass_count * total_bytes as f64;
        report["mib_per_s"] = round_to_decimals(bytes / MIB / seconds, 1).into();
        report["blocks_per_s"] = round_to_decimals(pass_count * block_count as f64 / seconds, 1).into();
        report["client_cpu_s_per_gib"] = round_to_decimals(client_cpu / (bytes / GIB), 3).into();
        if let Some(pid) = args.server_pid {
            report["server_cpu_s_per_gib"] = round_to_decimals(server_cpu / (bytes / GIB), 3).into();
            report["server_peak_rss_mib"] = round_to_decimals(read_peak_rss_mib(pid)?, 1).into();
        }
    }
    if let Some(command) = &args.last_pass_after {
        let status = Command::new("sh").args(["-c", command]).status()?;
        ensure!(status.success(), "the command of --last-pass-after failed: {status}");
        let start = Instant::now();
        workload.run_pass(Verification::Length).await?;
        report["last_pass_s"] = round_to_decimals(start.elapsed().as_secs_f64(), 4).into();
    }
    Ok(report)
}

impl ClientArgs {
    fn create_client(&self) -> Result<BlockClient> {
        let mut settings = self.settings.load()?;
        if let Some(secret) = &self.secret {
            settings.set("spark.authenticate", true, "--secret");
            settings.set("spark.authenticate.secret", secret, "--secret");
        }
        if !self.work_stealing && settings.get(CONNECTIONS_PER_PEER_KEY).is_none() {
            settings.set(CONNECTIONS_PER_PEER_KEY, 1, "the default");
        }
        settings.create_block_client(&TransportContext::new(settings.transport_config()?), &self.app)
    }
}

impl Workload {
    async fn register(args: &ClientArgs, runtimes: &[Handle]) -> Result<Arc<Self>> {
        let directory =
            args.dir.canonicalize().with_context(|| format!("cannot use {}", args.dir.display()))?;
        let dirs = create_local_dirs(&directory)?;
        let peer = PeerAddr::new("127.0.0.1", args.port);
        args.create_client()?.register_executor(&peer, EXECUTOR, &dirs).await?;
        let config = FetchConfig {
            max_block_in_memory: args.to_disk_over,
            temp_dir: Some(directory),
            ..Default::default()
        };
        let create_context = |runtime: &Handle| {
            let context = FetchContext::new(config.clone(), runtime.clone()).client(args.create_client()?);
            Ok((runtime.clone(), context))
        };
        Ok(Arc::new(Self {
            contexts: runtimes.iter().map(create_context).collect::<Result<_>>()?,
            location: Location::new(EXECUTOR, peer),
            task_count: args.tasks.max(1),
            blocks: ExpectedBlocks::load(&dirs)?,
        }))
    }

    /// Runs complete passes for at least `seconds`, and returns their count.
    async fn repeat_passes(self: &Arc<Self>, seconds: u64) -> Result<u64> {
        let start = Instant::now();
        let mut pass_count = 0;
        while start.elapsed() < Duration::from_secs(seconds) {
            self.run_pass(Verification::Length).await?;
            pass_count += 1;
        }
        Ok(pass_count)
    }

    /// Fetches every partition once. Task `n` starts with partition `n`, then takes the next unassigned one.
    async fn run_pass(self: &Arc<Self>, verification: Verification) -> Result<()> {
        let next_partition = Arc::new(AtomicUsize::new(self.task_count));
        let spawn_task = |(mut partition, (runtime, context)): (usize, &(Handle, FetchContext))| {
            let workload = self.clone();
            let context = context.clone();
            let next_partition = next_partition.clone();
            runtime.spawn(async move {
                let Self { blocks, location, .. } = &*workload;
                while partition < blocks.partition_count() {
                    let maps = 0..blocks.map_count();
                    blocks.fetch_partition(&context, location, partition as u32, maps, verification).await?;
                    partition = next_partition.fetch_add(1, Ordering::Relaxed);
                }
                Ok(())
            })
        };
        let tasks = (0..self.task_count).zip(self.contexts.iter().cycle()).map(spawn_task);
        try_join_all(tasks).await?.into_iter().collect()
    }
}
