//! `croupier demo`: a word count through a real shuffle between servers on loopback.

mod args;
mod cluster;
mod count;
mod encoding;
mod input;
mod report;
mod sample;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{SignalKind, signal};

pub(crate) use self::args::Args;
use self::cluster::Cluster;
use self::input::Input;

/// How long the tasks have to stop after a signal, before their files are removed.
const CANCELLATION_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn run(args: Args) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(run_until_interrupted(args));
    // A task may be blocked reading a pipe.
    runtime.shutdown_background();
    result
}

/// Runs the job. On SIGINT or SIGTERM it cancels the tasks, so that their files can be removed.
async fn run_until_interrupted(args: Args) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let parent = args.dir.clone().unwrap_or_else(std::env::temp_dir);
    let directory = tempfile::TempDir::with_prefix_in("croupier-demo-", &parent)
        .with_context(|| format!("cannot create a directory in {parent:?}"))?;
    let is_cancelled = Arc::new(AtomicBool::new(false));
    let cluster = Cluster::start(directory.path(), &args, is_cancelled.clone()).await?;
    let sample_path = directory.path().join("sample.txt");
    let mut job = tokio::task::spawn_blocking(move || {
        let mut paths = args.files;
        if paths.is_empty() {
            sample::write_sample_text(&sample_path)
                .with_context(|| format!("cannot write {sample_path:?}"))?;
            paths.push(sample_path);
        }
        count::count_words(&cluster, &Input::plan_maps(paths)?, args.top)
    });
    tokio::select! {
        result = &mut job => return result?,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    is_cancelled.store(true, Ordering::Relaxed);
    let _ = tokio::time::timeout(CANCELLATION_TIMEOUT, job).await;
    bail!("interrupted")
}
