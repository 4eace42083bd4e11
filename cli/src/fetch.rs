//! `croupier fetch`: saves blocks as files.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use croupier_blockstore::{BlockClient, BlockId, Transfer};
use croupier_transport::disk::Spool;
use croupier_transport::{Cause, PeerAddr, Placement, TransportContext};
use futures::StreamExt;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use crate::settings::SettingsArgs;
use crate::terminal::print_to_stderr;

/// Each block in a request holds a file descriptor until it is saved.
const MAX_BLOCKS_PER_REQUEST: usize = 64;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  croupier fetch --server localhost:7337 --app app-1 --executor 0 --out blocks shuffle_0_3_7
  croupier fetch --server [::1]:7337 --app app-1 --executor 0 --out blocks shuffle_0_3_0_200 rdd_5_1

The secret is read from the settings or from SPARK_AUTHENTICATE_SECRET.")]
pub(crate) struct Args {
    /// The address of a shuffle service, croupier's or Spark's
    #[arg(long, value_name = "HOST:PORT")]
    server: PeerAddr,
    /// The application's id
    #[arg(long)]
    app: String,
    /// The executor that wrote the blocks
    #[arg(long)]
    executor: String,
    /// The output directory. Each block is saved atomically as DIR/BLOCK
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// shuffle_S_M_R, shuffle_S_M_START_END or rdd_I_P
    #[arg(required = true, value_name = "BLOCK")]
    blocks: Vec<BlockId>,
    #[command(flatten)]
    settings: SettingsArgs,
}

pub(crate) fn run(mut args: Args) -> Result<()> {
    let settings = args.settings.load()?;
    let context = TransportContext::new(settings.transport_config()?);
    let client = settings.create_block_client(&context, &args.app)?;
    fs::create_dir_all(&args.out)
        .with_context(|| format!("cannot create the directory {}", args.out.display()))?;
    args.blocks.sort_unstable();
    args.blocks.dedup();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(save_blocks(&args, &client, &context))
}

async fn save_blocks(args: &Args, client: &BlockClient, context: &TransportContext) -> Result<()> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} blocks, {msg}, {elapsed}")?;
    let progress = ProgressBar::new(args.blocks.len() as u64).with_style(style);
    let mut ticks = tokio::time::interval(PROGRESS_INTERVAL);
    let mut saved_count = 0;
    let mut saved_bytes = 0;
    'batches: for ids in args.blocks.chunks(MAX_BLOCKS_PER_REQUEST) {
        let output_directory = args.out.clone();
        let place_in_new_file = move |_, _| Placement::Disk(Spool::new(&output_directory));
        let mut fetch = client
            .fetch_into(&args.server, &args.executor, ids.to_vec(), place_in_new_file)
            .transfer(Transfer::Streams);
        loop {
            let (index, result) = tokio::select! {
                next = fetch.next() => match next { Some(next) => next, None => break },
                _ = ticks.tick() => {
                    progress.set_message(HumanBytes(context.metrics().bytes_received_to_disk).to_string());
                    continue;
                }
            };
            let id = ids[index];
            match result {
                Ok(block) => {
                    let path = args.out.join(id.to_string());
                    saved_bytes += block.len();
                    let save_block = move || {
                        block.save_as(&path).with_context(|| format!("cannot save {}", path.display()))
                    };
                    tokio::task::spawn_blocking(save_block).await??;
                    saved_count += 1;
                }
                Err(error) => {
                    progress.suspend(|| print_to_stderr(format_args!("cannot fetch {id} from {error}")));
                    // Unless the server rejected only this block, the remaining blocks would fail too.
                    if fetch.is_client_rejected() || !matches!(error.cause, Cause::Refused(_)) {
                        break 'batches;
                    }
                }
            }
            progress.inc(1);
        }
    }
    progress.finish_and_clear();
    let block_count = args.blocks.len();
    ensure!(saved_count == block_count, "saved {saved_count} of {block_count} blocks");
    print_to_stderr(format_args!("saved {saved_count} of {block_count} blocks, {}", HumanBytes(saved_bytes)));
    Ok(())
}
