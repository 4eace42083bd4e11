//! The two threads that keep one state file equal to the table.
//!
//! Writing and syncing are separate threads, so that a slow `fsync` does not delay the next append.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use parking_lot::{Mutex, RwLock};

use super::error::RegistryError;
use super::journal::{self, Journal, JournalOptions};
use super::progress::{Progress, Stage};
use super::record::Contents;
use super::table::{Registration, Table};

/// The state that all replicas of a registry share.
pub(super) struct SharedState {
    pub(super) table: RwLock<Table>,
    pub(super) progress: Progress,
    /// The total length of the corrupt ranges in the state files that have been merged.
    pub(super) corrupt_len: AtomicU64,
    /// Replicas parse and merge their files one at a time. That bounds the memory, and the first file is loaded
    /// equally soon with any number of roots.
    pub(super) parse_lock: Mutex<()>,
}

struct Replica {
    index: usize,
    directory: PathBuf,
    journal: Mutex<Journal>,
    shared: Arc<SharedState>,
}

/// The position of a replica's write thread in the table's change log.
#[derive(Default)]
struct Cursor {
    /// The number of changes that are in the file or in `unwritten_records`. `None` before the first read.
    change_count: Option<u64>,
    /// Records that have not been appended yet, or whose append failed.
    unwritten_records: Vec<u8>,
}

impl Cursor {
    /// A cursor for a file that equals `table` once `unwritten_records` are appended.
    fn new(table: &Table, unwritten_records: Vec<u8>) -> Self {
        Self { change_count: Some(table.change_count()), unwritten_records }
    }

    fn write_records(&mut self, journal: &mut Journal) -> Result<(), RegistryError> {
        journal.append_records(&self.unwritten_records)?;
        self.unwritten_records = Vec::new();
        Ok(())
    }
}

/// Starts the threads of replica `index`, which stores its file in `directory`.
pub(super) fn spawn_replica(
    index: usize,
    directory: PathBuf,
    options: JournalOptions,
    shared: Arc<SharedState>,
) -> io::Result<()> {
    let journal = Mutex::new(Journal::new(directory.clone(), options));
    let writer = Arc::new(Replica { index, directory, journal, shared });
    let syncer = writer.clone();
    std::thread::Builder::new().name("state-write".to_owned()).spawn(move || {
        let mut cursor = Cursor::default();
        writer.run_stage(Stage::Write, || writer.write_changes(&mut cursor));
    })?;
    std::thread::Builder::new()
        .name("state-sync".to_owned())
        .spawn(move || syncer.run_stage(Stage::Sync, || syncer.compact_and_sync()))?;
    Ok(())
}

impl Replica {
    fn run_stage(&self, stage: Stage, mut run_pass: impl FnMut() -> Result<(), RegistryError>) {
        let progress = &self.shared.progress;
        while let Some(sequence) = progress.wait_for_work(self.index, stage) {
            let error = run_pass().err();
            let had_failed = progress.complete_pass(self.index, stage, sequence, error.clone());
            match error {
                Some(error) if !had_failed => tracing::error!(%error, "cannot store registrations"),
                None if had_failed => {
                    tracing::info!(directory = ?self.directory, "the state directory is usable again");
                }
                _ => {}
            }
        }
    }

    /// Appends the table's changes after `cursor`. A file that something else has changed is merged first.
    fn write_changes(&self, cursor: &mut Cursor) -> Result<(), RegistryError> {
        let mut journal = self.journal.lock();
        let _directory_lock = journal.lock_directory()?;
        let mut next_cursor = None;
        if !journal.is_changed()?
            && let Some(change_count) = cursor.change_count
        {
            cursor.write_records(&mut journal)?;
            let table = self.shared.table.read();
            next_cursor =
                table.encode_changes_since(change_count).map(|records| Cursor::new(&table, records));
        }
        *cursor = match next_cursor {
            Some(next_cursor) => next_cursor,
            None => self.reconcile_file(&mut journal)?,
        };
        cursor.write_records(&mut journal)
    }

    /// Reads the file and merges it into the table. Returns a cursor with the records that the file lacks.
    fn reconcile_file(&self, journal: &mut Journal) -> Result<Cursor, RegistryError> {
        let stored = journal.read_file(&self.shared.parse_lock)?;
        // A file that this process wrote has nothing new, and may list executors that were removed since.
        if let Some(stored) = stored.as_ref().filter(|stored| stored.is_foreign) {
            self.merge_contents(&stored.contents, stored.modified_at);
        }
        let no_executors = BTreeMap::new();
        let stored_executors = stored.as_ref().map_or(&no_executors, |stored| &stored.contents.executors);
        let table = self.shared.table.read();
        Ok(Cursor::new(&table, table.encode_difference(stored_executors)))
    }

    /// Adds the executors of a file to the table, except those that this process has recently removed.
    ///
    /// If an executor has two locations, one that this process accepted wins, and then the newer file's.
    fn merge_contents(&self, contents: &Contents, modified_at: SystemTime) {
        let SharedState { table, progress, corrupt_len, .. } = &*self.shared;
        corrupt_len.fetch_add(contents.corrupt_len as u64, Ordering::Relaxed);
        let removed = table.read().collect_recent_removals();
        let mut merged_count = 0;
        for (id, location) in contents.executors.iter().filter(|(id, _)| !removed.contains(id)) {
            // Locked per executor, so that a large file does not block the network threads.
            let mut table = table.write();
            let is_newer = table.get(id).map(|entry| &entry.registration).is_none_or(|current| {
                current.location != *location && current.stored_at.is_some_and(|time| time < modified_at)
            });
            if is_newer {
                table.insert(Arc::new(Registration::new(id.clone(), location.clone(), Some(modified_at))));
                merged_count += 1;
            }
        }
        if merged_count > 0 {
            tracing::info!(directory = ?self.directory, merged_count, "loaded registrations");
            progress.request_flush();
        }
    }

    fn compact_and_sync(&self) -> Result<(), RegistryError> {
        let table = &self.shared.table;
        let live_len = table.read().records_len();
        let encode_records = || table.read().encode_difference(&BTreeMap::new());
        let compaction_result = journal::compact_file(&self.journal, live_len, encode_records);
        journal::sync_file(&self.journal).and(compaction_result)
    }
}
