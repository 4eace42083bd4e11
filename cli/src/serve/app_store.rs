//! One string for each application, stored in a private file in every state directory.
//!
//! As with registrations, memory is authoritative, and a failed or hung disk affects only its own replica. The
//! format is specified in `docs/cluster-managers.md`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use croupier_transport::disk::StagedFile;
use futures::future::join_all;
use parking_lot::RwLock;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

const MAX_APPS: usize = 10_000;
/// More than [`MAX_APPS`] records of the maximum length.
const MAX_FILE_LEN: u64 = 320 << 20;
/// How long [`AppStore::flush_changes`] waits for a slow disk.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(2500);
/// How often a replica retries a failed write, and looks for a file that has appeared.
const SYNC_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("the number of applications is over the limit of {MAX_APPS}")]
pub(super) struct StoreFull;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Durability {
    Persistent,
    MemoryOnly,
}

/// One line of the file. It has no `Debug`, because `value` may be a secret.
#[derive(Serialize, Deserialize)]
struct Record {
    app: String,
    value: String,
    /// Milliseconds since the Unix epoch. If replicas disagree, the latest record is used.
    updated_ms: u64,
}

struct Entry {
    record: Record,
    durability: Durability,
    /// When the entry was loaded or last inserted, even with an unchanged value.
    refreshed_at: Instant,
}

type Entries = Arc<RwLock<BTreeMap<String, Entry>>>;

pub(super) struct AppStore {
    entries: Entries,
    /// The sequence number of the latest change. Dropping it stops the replicas.
    changes: watch::Sender<u64>,
    /// For each replica, the latest change that it has written or failed to write.
    completions: Vec<watch::Receiver<u64>>,
}

impl AppStore {
    /// Starts to load `file_name` from each of `directories`. [`Self::flush_changes`] waits for that.
    pub(super) fn open(directories: &[PathBuf], file_name: &str) -> Self {
        let entries = Entries::default();
        let changes = watch::Sender::new(1);
        let spawn_replica = |directory: &PathBuf| {
            let replica = Replica {
                directory: directory.clone(),
                path: directory.join(file_name),
                entries: entries.clone(),
                contents: Vec::new(),
            };
            let (sender, receiver) = watch::channel(0);
            tokio::spawn(replica.follow_changes(changes.subscribe(), sender));
            receiver
        };
        let completions = directories.iter().map(spawn_replica).collect();
        Self { entries, changes, completions }
    }

    pub(super) fn get(&self, app: &str) -> Option<String> {
        self.entries.read().get(app).map(|entry| entry.record.value.clone())
    }

    /// Lists each application, with the time since its entry was loaded or last inserted.
    pub(super) fn list_ages(&self) -> Vec<(String, Duration)> {
        self.entries.read().iter().map(|(app, entry)| (app.clone(), entry.refreshed_at.elapsed())).collect()
    }

    /// Sets the value of `app`, and returns whether that is a change. Only a change is written.
    pub(super) fn insert(&self, app: &str, value: &str, durability: Durability) -> Result<bool, StoreFull> {
        let mut entries = self.entries.write();
        let is_full = entries.len() >= MAX_APPS;
        let min_updated_ms = match entries.get_mut(app) {
            Some(entry) if entry.record.value == value && entry.durability == durability => {
                entry.refreshed_at = Instant::now();
                return Ok(false);
            }
            Some(entry) => entry.record.updated_ms.saturating_add(1),
            None if is_full => return Err(StoreFull),
            None => 0,
        };
        let now_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let record =
            Record { app: app.to_owned(), value: value.to_owned(), updated_ms: now_ms.max(min_updated_ms) };
        entries.insert(app.to_owned(), Entry { record, durability, refreshed_at: Instant::now() });
        self.changes.send_modify(|sequence| *sequence += 1);
        Ok(true)
    }

    /// Returns whether `app` had an entry.
    pub(super) fn remove(&self, app: &str) -> bool {
        let is_removed = self.entries.write().remove(app).is_some();
        if is_removed {
            self.changes.send_modify(|sequence| *sequence += 1);
        }
        is_removed
    }

    /// Waits until every replica is up to date or has failed, for at most [`FLUSH_TIMEOUT`]. Cancel-safe.
    pub(super) async fn flush_changes(&self) {
        let sequence = *self.changes.borrow();
        let waits = self.completions.iter().cloned().map(|mut completion| async move {
            let _ = completion.wait_for(|&completed| completed >= sequence).await;
        });
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, join_all(waits)).await;
    }
}

struct Replica {
    directory: PathBuf,
    path: PathBuf,
    entries: Entries,
    /// The file as it was last read or written. Empty if it did not exist.
    contents: Vec<u8>,
}

impl Replica {
    /// Runs one blocking job at a time, so a hung disk holds one thread.
    async fn follow_changes(mut self, mut changes: watch::Receiver<u64>, completion: watch::Sender<u64>) {
        let mut has_failed = false;
        loop {
            let sequence = *changes.borrow_and_update();
            let job = tokio::task::spawn_blocking(move || (self.synchronize_file(), self));
            // This fails only if the runtime is shutting down.
            let Ok((result, replica)) = job.await else { return };
            self = replica;
            match &result {
                Err(error) if !has_failed => {
                    tracing::error!(path = ?self.path, %error, "cannot update a state file, and will retry");
                }
                Ok(()) if has_failed => tracing::info!(path = ?self.path, "a state file is up to date again"),
                _ => {}
            }
            has_failed = result.is_err();
            completion.send_replace(sequence);
            if let Ok(Err(_closed)) = tokio::time::timeout(SYNC_INTERVAL, changes.changed()).await {
                return;
            }
        }
    }

    /// Merges the file if it has appeared or changed, then writes it if it is out of date. Blocks the thread.
    fn synchronize_file(&mut self) -> Result<()> {
        let stored = read_private_file(&self.path)?;
        if stored != self.contents {
            self.merge_records(&stored);
            self.contents = stored;
        }
        let expected = self.encode_records()?;
        if expected == self.contents {
            return Ok(());
        }
        // A process that was killed during a write has left its file, which may contain secrets.
        for entry in fs::read_dir(&self.directory)?.flatten() {
            StagedFile::remove_if_abandoned(&entry.path());
        }
        let mut staged = StagedFile::create_in(&self.directory, 0o600)?;
        staged.append(&expected)?;
        staged.as_file().sync_data()?;
        staged.persist(&self.path)?;
        self.contents = expected;
        Ok(File::open(&self.directory)?.sync_all()?)
    }

    fn merge_records(&self, contents: &[u8]) {
        for (line_number, line) in (1..).zip(contents.split(|&byte| byte == b'\n')) {
            if line.trim_ascii().is_empty() {
                continue;
            }
            // The parser's error is not logged, because it may quote a secret.
            let Ok(record) = serde_json::from_slice::<Record>(line) else {
                tracing::error!(path = ?self.path, line_number, "dropped a corrupt line of a state file");
                continue;
            };
            let mut entries = self.entries.write();
            if entries.get(&record.app).is_none_or(|entry| entry.record.updated_ms < record.updated_ms) {
                let entry =
                    Entry { record, durability: Durability::Persistent, refreshed_at: Instant::now() };
                entries.insert(entry.record.app.clone(), entry);
            }
        }
    }

    fn encode_records(&self) -> Result<Vec<u8>> {
        let mut contents = Vec::new();
        for entry in self.entries.read().values().filter(|entry| entry.durability == Durability::Persistent) {
            serde_json::to_writer(&mut contents, &entry.record)?;
            contents.push(b'\n');
        }
        Ok(contents)
    }
}

/// Returns the contents of `path`, which are empty if it does not exist.
fn read_private_file(path: &Path) -> Result<Vec<u8>> {
    // Without `NONBLOCK`, opening a named pipe would block indefinitely.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file = match rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        result => File::from(result?),
    };
    let metadata = file.metadata()?;
    // The owner of the file could choose any application's secret.
    ensure!(metadata.uid() == rustix::process::geteuid().as_raw(), "it belongs to another user");
    ensure!(metadata.len() <= MAX_FILE_LEN, "its length is over the limit of {MAX_FILE_LEN} bytes");
    let mut contents = Vec::new();
    file.take(MAX_FILE_LEN).read_to_end(&mut contents)?;
    Ok(contents)
}
