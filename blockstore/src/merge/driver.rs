//! The task that performs all the I/O of one application, from recovery to the deletion of its last file.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use croupier_transport::PeerText;
use croupier_transport::disk::Disk;
use futures::StreamExt;
use futures::future::join;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, MissedTickBehavior, timeout};

use super::application::{Application, Inner};
use super::files::{delete_files, perform_write};
use super::name::{FileKind, MergedFile};
use super::state::{MergeState, Snapshot, Write};
use super::store::StoredApp;

/// At this interval, queued blocks are written and the registry is asked whether the application has ended.
const TICK_INTERVAL: Duration = Duration::from_secs(1);
/// The wait after a deletion or a save has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// For an hour. The application's state file then remains, so the deletion is repeated after a restart.
const MAX_FINAL_DELETIONS: usize = 360;

/// The writes of one job, with their paths.
type Batch = Vec<(PathBuf, Write)>;

/// Runs until `app` is closed and its files are deleted. `predecessor` had the same id, and so may have had the
/// same file names.
pub(super) async fn drive_application(app: &Arc<Application>, predecessor: Option<Arc<Application>>) {
    let maintenance = async {
        if let Some(predecessor) = predecessor {
            predecessor.wait_until(|inner| inner.is_stopped).await;
        }
        join(save_changes(app), delete_garbage(app)).await;
    };
    join(write_blocks(app), maintenance).await;
    // A connection may keep the application alive for a while.
    app.update(|inner| inner.state = MergeState::new(&app.context.config, &Snapshot::default()));
    delete_application(app).await;
}

/// Returns when `app` is closed and no write is in progress.
async fn write_blocks(app: &Application) {
    let mut jobs = FuturesUnordered::new();
    let mut ticks = tokio::time::interval(TICK_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last_progress_at = Instant::now();
    while !(app.is_closed() && jobs.is_empty()) {
        tokio::select! {
            Some(results) = jobs.next() => {
                complete_writes(app, results);
                last_progress_at = Instant::now();
            }
            () = app.write_request.notified() => {}
            _ = ticks.tick() => {
                if !app.must_wait() {
                    last_progress_at = Instant::now();
                }
                handle_tick(app, last_progress_at.elapsed());
            }
        }
        let can_write = |inner: &Inner| inner.is_recovered && inner.state.has_writes() && !app.is_closed();
        while can_write(&app.inner.lock()) {
            let writes = app.update(|inner| inner.state.start_writes());
            jobs.extend(group_by_disk(app, writes).into_iter().map(|(disk, batch)| run_batch(disk, batch)));
        }
    }
}

/// `wait_duration` is how long pushes have waited without a write completing.
fn handle_tick(app: &Application, wait_duration: Duration) {
    if !app.context.registry.has_active_executor(&app.id) {
        app.close();
    }
    let is_stalled = app.update(|inner| {
        inner.state.flush_queues();
        wait_duration >= app.context.config.stall_timeout && inner.state.handle_stall()
    });
    if is_stalled {
        tracing::warn!(app = %PeerText(&app.id), ?wait_duration, "no write of merged blocks completes: skipping pushes");
    }
}

fn group_by_disk(app: &Application, writes: Vec<Write>) -> Vec<(Disk, Batch)> {
    let mut batches: Vec<(Disk, Batch)> = Vec::new();
    for write in writes {
        let (path, disk) = app.files.locate(write.file.get_name(&app.id));
        match batches.iter_mut().find(|(batch_disk, _)| batch_disk.is_same_disk(disk)) {
            Some((_, batch)) => batch.push((path, write)),
            None => batches.push((disk.clone(), vec![(path, write)])),
        }
    }
    batches
}

/// Returns `batch` and the result of each of its writes.
async fn run_batch(disk: Disk, batch: Batch) -> (Arc<Batch>, Vec<io::Result<()>>) {
    let batch = Arc::new(batch);
    let job_batch = batch.clone();
    let job = move || Ok(job_batch.iter().map(|(path, write)| perform_write(path, write)).collect());
    let results = disk.run(job).await;
    let fail_all =
        |error: io::Error| batch.iter().map(|_| Err(io::Error::other(error.to_string()))).collect();
    let results = results.unwrap_or_else(fail_all);
    (batch, results)
}

fn complete_writes(app: &Application, (batch, results): (Arc<Batch>, Vec<io::Result<()>>)) {
    let mut metrics = app.context.metrics.lock();
    for ((_, write), result) in batch.iter().zip(&results) {
        let block_count = write.blocks().len() as u64;
        let block_bytes = if block_count > 0 { write.get_payload_len() as u64 } else { 0 };
        if result.is_ok() {
            metrics.appends += u64::from(block_count > 0);
            metrics.merged_blocks += block_count;
            metrics.merged_bytes += block_bytes;
        } else {
            metrics.write_errors += 1;
            metrics.skipped_blocks += block_count;
            metrics.ignored_bytes += block_bytes;
        }
    }
    drop(metrics);
    // One log line for each batch, however many of its writes failed.
    let mut failures =
        batch.iter().zip(&results).filter_map(|((path, _), result)| Some((path, result.as_ref().err()?)));
    if let Some((path, error)) = failures.next() {
        tracing::warn!(app = %PeerText(&app.id), ?path, %error, "cannot write a merged file");
    }
    app.update(|inner| {
        for ((_, write), result) in batch.iter().zip(&results) {
            inner.state.complete_write(write, result.is_ok());
        }
    });
}

/// Returns when `app` is closed.
async fn save_changes(app: &Application) {
    let mut is_saved = true;
    loop {
        let change = app.wait_until(|inner| inner.change_count > inner.saved_change_count || app.is_closed());
        wait_for_work(change, !is_saved).await;
        if app.is_closed() {
            return;
        }
        let (change_count, snapshot) = app.update(|inner| (inner.change_count, inner.state.to_snapshot()));
        let stored = StoredApp { id: app.id.clone(), layout: app.layout.clone(), snapshot };
        is_saved = app.context.store.save_app(&stored).await;
        app.update(|inner| inner.saved_change_count = change_count);
    }
}

/// Recovers, and then deletes the files of each merge that is removed or superseded. Returns when `app` is closed.
async fn delete_garbage(app: &Arc<Application>) {
    let mut is_clean = recover_files(app).await;
    loop {
        wait_for_work(app.wait_until(|inner| inner.needs_cleanup || app.is_closed()), !is_clean).await;
        if app.is_closed() {
            return;
        }
        app.inner.lock().needs_cleanup = false;
        let is_garbage =
            |inner: &mut Inner, file: MergedFile| inner.state.is_garbage(file.partition.merge_id);
        (_, is_clean) = delete_selected_files(app, is_garbage).await;
    }
}

/// Keeps the merges that an earlier process finalized, and deletes every other file. Returns whether it could.
async fn recover_files(app: &Arc<Application>) -> bool {
    delete_selected_files(app, |inner, file| {
        if file.kind == FileKind::Index && !inner.is_recovered {
            inner.state.restore_finalized(file.partition.merge_id);
        }
        false
    })
    .await;
    let (_, is_clean) = delete_selected_files(app, |inner, file| {
        !inner.is_recovered && !inner.state.is_finalized(file.partition.merge_id)
    })
    .await;
    app.update(|inner| inner.is_recovered = true);
    is_clean
}

/// Deletes every file of the closed `app`, and then its state.
async fn delete_application(app: &Arc<Application>) {
    for _ in 0..MAX_FINAL_DELETIONS {
        let (file_count, is_clean) = delete_selected_files(app, |inner, _| !inner.is_stopped).await;
        if is_clean {
            app.context.store.delete_app(&app.id).await;
        }
        app.update(|inner| inner.deleted_file_count = inner.deleted_file_count.or(Some(file_count)));
        // A successor does not wait for a retry. It never writes to a file that exists.
        if is_clean
            || timeout(RETRY_INTERVAL, app.wait_until(|inner| inner.successor.is_some())).await.is_ok()
        {
            return;
        }
    }
}

/// Deletes the files of `app` that `filter` selects. Returns their number, and whether nothing failed.
///
/// After a timeout, a job on a hung disk may still call `filter`.
async fn delete_selected_files(
    app: &Arc<Application>,
    filter: impl Fn(&mut Inner, MergedFile) -> bool + Send + Sync + 'static,
) -> (u64, bool) {
    let job_app = app.clone();
    let filter = Arc::new(move |file| filter(&mut job_app.inner.lock(), file));
    let (file_count, error) = delete_files(&app.files, &app.id, filter).await;
    if let Some(error) = error.clone().map(io::Error::from) {
        tracing::warn!(app = %PeerText(&app.id), %error, "cannot clean up merged files");
    }
    (file_count, error.is_none())
}

/// Waits for `work`, but for at most [`RETRY_INTERVAL`] if `needs_retry`.
async fn wait_for_work(work: impl Future<Output = ()>, needs_retry: bool) {
    if needs_retry {
        drop(timeout(RETRY_INTERVAL, work).await);
    } else {
        work.await;
    }
}
