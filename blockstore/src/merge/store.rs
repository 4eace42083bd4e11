//! What a merger remembers across a restart: one file for each application, in every state directory.
//!
//! The format is specified in `docs/formats.md`. A file is small, so each change replaces all of it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::BufMut;
use croupier_transport::PeerText;
use croupier_transport::disk::{Disk, StagedFile};
use croupier_transport::protocol::{DecodeError, FieldReader, PutFields};
use futures::future::join_all;

use super::layout::{MergeLayout, is_valid_app_id};
use super::name::MergeId;
use super::state::{MAX_SHUFFLES, Phase, Snapshot};
use crate::files::{ChecksumAlgorithm, LocalDirs, ignore_not_found};
use crate::registry::config::MAX_DIRECTORIES;
use crate::registry::jobs::{run_all_blocking, run_with_timeout};

const DIRECTORY_NAME: &str = "merges";
const EXTENSION: &str = "state";
/// A magic number, then the format's version.
const HEADER: &[u8; 12] = b"CRMERGES\0\0\0\x01";
/// More than the limits on directories and shuffles allow.
const MAX_FILE_LEN: u64 = 2 << 20;
/// A state directory that is slower at start-up is ignored. One that is slower later misses that change.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The contents of one file.
#[derive(Debug, PartialEq)]
pub(super) struct StoredApp {
    pub(super) id: String,
    pub(super) layout: MergeLayout,
    pub(super) snapshot: Snapshot,
}

#[derive(Debug)]
pub(super) struct Store {
    /// Each directory has one thread, so its files are replaced in the order requested.
    replicas: Vec<(PathBuf, Disk)>,
}

impl Store {
    pub(super) fn new(state_directories: &[PathBuf]) -> Self {
        let replicas =
            state_directories.iter().map(|directory| (directory.join(DIRECTORY_NAME), Disk::new(1)));
        Self { replicas: replicas.collect() }
    }

    /// Returns the newest valid file of each application. Blocks the thread, for [`TIMEOUT`] at most.
    pub(super) fn load_apps(&self) -> Vec<StoredApp> {
        let directories = self.replicas.iter().map(|(directory, _)| directory.clone());
        let results =
            run_all_blocking(directories.map(|directory| move || read_directory(&directory)), TIMEOUT);
        let mut files = Vec::new();
        for ((path, _), result) in self.replicas.iter().zip(results) {
            match result {
                Ok(directory_files) => files.extend(directory_files),
                Err(error) => tracing::error!(?path, %error, "cannot load the state of merges"),
            }
        }
        files.sort_by_key(|(modified_at, _)| *modified_at);
        let newest: BTreeMap<_, _> = files.into_iter().map(|(_, app)| (app.id.clone(), app)).collect();
        newest.into_values().collect()
    }

    /// Writes and syncs the file of `app`. Returns whether that succeeded in any directory.
    pub(super) async fn save_app(&self, app: &StoredApp) -> bool {
        let bytes: Arc<[u8]> = app.encode().into();
        self.update_files(&app.id, move |path| replace_file(path, &bytes)).await
    }

    /// A file that remains is deleted after the next restart, because its application is not registered.
    pub(super) async fn delete_app(&self, app: &str) {
        self.update_files(app, |path| ignore_not_found(fs::remove_file(path)).map(drop)).await;
    }

    async fn update_files(
        &self,
        app: &str,
        update: impl Fn(&Path) -> io::Result<()> + Clone + Send + 'static,
    ) -> bool {
        let updates = self.replicas.iter().map(|(directory, disk)| {
            let path = directory.join(format!("{app}.{EXTENSION}"));
            let update = update.clone();
            async move {
                let result = run_with_timeout(disk, TIMEOUT, move || update(&path)).await;
                if let Err(error) = &result {
                    tracing::warn!(app = %PeerText(app), path = ?directory, %error, "cannot store the state of merges");
                }
                result.is_ok()
            }
        });
        join_all(updates).await.contains(&true)
    }
}

impl StoredApp {
    fn encode(&self) -> Vec<u8> {
        let mut bytes = HEADER.to_vec();
        bytes.put_str(&self.id);
        bytes.put_i32(self.layout.attempt);
        bytes.put_u32(self.layout.dirs.sub_dirs());
        bytes
            .put_array(self.layout.dirs.dirs(), |bytes, path| bytes.put_counted(path.as_os_str().as_bytes()));
        bytes.put_u32(self.snapshot.min_shuffle);
        bytes.put_array(&self.snapshot.merges, |bytes, (id, phase)| {
            bytes.put_u32(id.shuffle);
            bytes.put_u32(id.merge);
            bytes.put_u8((*phase == Phase::Removed).into());
        });
        bytes.put_u32(ChecksumAlgorithm::Crc32c.checksum(&bytes));
        bytes
    }

    fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let (checked_bytes, checksum) = bytes.split_last_chunk().ok_or(DecodeError::Truncated)?;
        if ChecksumAlgorithm::Crc32c.checksum(checked_bytes) != u32::from_be_bytes(*checksum) {
            return Err(DecodeError::Invalid("the checksum does not match"));
        }
        let payload =
            checked_bytes.strip_prefix(HEADER).ok_or(DecodeError::Invalid("unknown format version"))?;
        let mut fields = FieldReader::new(payload);
        let id = Some(fields.string()?).filter(|id| is_valid_app_id(id));
        let id = id.ok_or(DecodeError::Invalid("invalid application id"))?;
        let attempt = fields.i32()?;
        let sub_dirs = fields.u31()?;
        let directories = fields.array(MAX_DIRECTORIES, |fields| fields.bytes().map(OsStr::from_bytes))?;
        let dirs =
            LocalDirs::new(directories, sub_dirs).or(Err(DecodeError::Invalid("invalid directories")))?;
        let min_shuffle = fields.i32()?.cast_unsigned();
        let merges = fields.array(MAX_SHUFFLES, |fields| {
            let id = MergeId { shuffle: fields.u31()?, merge: fields.u31()? };
            Ok((id, if fields.u8()? == 0 { Phase::Finalized } else { Phase::Removed }))
        })?;
        fields.finish()?;
        Ok(Self { id, layout: MergeLayout { attempt, dirs }, snapshot: Snapshot { min_shuffle, merges } })
    }
}

/// Returns each valid file in `directory`, with its modification time.
fn read_directory(directory: &Path) -> io::Result<Vec<(SystemTime, StoredApp)>> {
    let mut files = Vec::new();
    for entry in ignore_not_found(fs::read_dir(directory))?.into_iter().flatten() {
        let path = entry?.path();
        if path.extension() != Some(EXTENSION.as_ref()) {
            StagedFile::remove_if_abandoned(&path);
            continue;
        }
        match read_file(&path) {
            Ok(file) => files.push(file),
            Err(error) => tracing::error!(?path, %error, "ignoring an invalid state file of merges"),
        }
    }
    Ok(files)
}

fn read_file(path: &Path) -> io::Result<(SystemTime, StoredApp)> {
    let metadata = path.symlink_metadata()?;
    // The owner of the file chooses the directories that the service writes to.
    if !metadata.is_file() || ![0, rustix::process::geteuid().as_raw()].contains(&metadata.uid()) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is not a regular file of this user"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_LEN).read_to_end(&mut bytes)?;
    Ok((metadata.modified()?, StoredApp::decode(&bytes).map_err(io::Error::other)?))
}

fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    if !directory.is_dir() {
        DirBuilder::new().mode(0o700).create(directory)?;
    }
    let mut staged = StagedFile::create_in(directory, 0o600)?;
    staged.append(bytes)?;
    staged.as_file().sync_data()?;
    staged.persist(path)?;
    File::open(directory)?.sync_all()
}
