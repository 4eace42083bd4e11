//! Opens a map output's data file, and finds partitions in it with the index of the same attempt.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use croupier_transport::disk::{DiskError, DiskFile};

use super::executor::{ExecutorFiles, StepError, Thread, to_invalid_data};
use super::output::{CachedOutput, OutputKey};
use super::version::FileVersion;
use crate::files::{FileName, Index, IndexError, MAX_PARTITIONS};

/// Parsing a larger index would delay the other connections of a network thread.
const MAX_INLINE_INDEX_LEN: u64 = 256 << 10;
const OFFSET_LEN: u64 = 8;

/// Loads one map output in three steps: the data file's version, the index, and the data file again. If the version
/// is unchanged, the two files belong together.
///
/// The files may be on different disks. No descriptor is held from one call of [`load`](Self::load) to the next.
pub(super) struct OutputLoader {
    key: OutputKey,
    /// The error is that of a missing file, which is valid for a map that wrote nothing.
    data_version: Option<Result<FileVersion, DiskError>>,
    index: Option<LoadedIndex>,
}

#[derive(Clone)]
pub(super) struct LoadedOutput {
    pub(super) index: LoadedIndex,
    /// `None` for a map that wrote nothing and has no data file.
    pub(super) data: Option<Arc<DiskFile>>,
}

#[derive(Clone)]
pub(super) enum LoadedIndex {
    Parsed(Arc<CachedOutput>),
    Partial(Arc<PartialIndex>),
}

/// The entries of an index that some requests need.
pub(super) struct PartialIndex {
    /// By partition. Always includes the end of the last one.
    offsets: foldhash::HashMap<u32, u64>,
    partition_count: u32,
}

impl OutputLoader {
    pub(super) fn new(key: OutputKey) -> Self {
        Self { key, data_version: None, index: None }
    }

    /// Continues from the last step that completed. The result's index has at least the blocks of `requests`.
    pub(super) fn load(
        &mut self,
        files: &ExecutorFiles,
        requests: &[Range<u32>],
        thread: Thread<'_>,
    ) -> Result<LoadedOutput, StepError> {
        let data_name = FileName::Data { shuffle: self.key.shuffle, map: self.key.map };
        let mut opened = None;
        let data_version = match &self.data_version {
            Some(version) => version.clone(),
            None => match files.open_shared(data_name, thread) {
                Ok(file) => Ok(opened.insert(file).1),
                Err(StepError::Disk(error)) if error.kind() == io::ErrorKind::NotFound => Err(error),
                Err(error) => return Err(error),
            },
        };
        self.data_version = Some(data_version.clone());

        let cached = files
            .cache
            .get(&self.key)
            .filter(|output| data_version.as_ref().ok() == Some(&output.data_version));
        if let Some(output) = cached.as_ref().filter(|output| output.is_index_validated())
            && let Some((data, _)) = opened
        {
            files.cache.keep_open(output, &data);
            return Ok(LoadedOutput { index: LoadedIndex::Parsed(output.clone()), data: Some(data) });
        }
        let index = match &self.index {
            Some(index) => index.clone(),
            None => self.load_index(files, cached, requests, thread)?,
        };
        self.index = Some(index.clone());

        let data_version = match data_version {
            Err(_) if index.get_data_len() == 0 => return Ok(LoadedOutput { index, data: None }),
            version => version?,
        };
        let (data, _) = match opened {
            Some(opened) => opened,
            None => files.open_shared(data_name, thread)?,
        };
        if !data_version.matches_file(data.file()) {
            return Err(to_invalid_data(data.path(), "the map output is being replaced"));
        }
        if data_version.len != index.get_data_len() {
            let reason =
                format!("it has {} bytes, and its index says {}", data_version.len, index.get_data_len());
            return Err(to_invalid_data(data.path(), reason));
        }
        if let LoadedIndex::Parsed(output) = &index {
            files.cache.insert(self.key, output.clone());
            files.cache.keep_open(output, &data);
        }
        Ok(LoadedOutput { index, data: Some(data) })
    }

    /// Returns `cached` if its index file is unchanged, and reads the file otherwise.
    fn load_index(
        &self,
        files: &ExecutorFiles,
        cached: Option<Arc<CachedOutput>>,
        requests: &[Range<u32>],
        thread: Thread<'_>,
    ) -> Result<LoadedIndex, StepError> {
        let (file, version) =
            files.open(FileName::Index { shuffle: self.key.shuffle, map: self.key.map }, thread)?;
        if let Some(output) = cached.filter(|output| output.index_version == version) {
            output.mark_index_validated();
            return Ok(LoadedIndex::Parsed(output));
        }
        let data_version = self.data_version.as_ref().and_then(|version| version.as_ref().ok());
        let Some(&data_version) = data_version.filter(|_| files.cache.can_cache_index(version.len)) else {
            return Ok(LoadedIndex::Partial(Arc::new(PartialIndex::read(
                &file,
                version.len,
                requests,
                thread,
            )?)));
        };
        if version.len > MAX_INLINE_INDEX_LEN && matches!(thread, Thread::Network) {
            return Err(StepError::WouldBlock(file.disk().clone()));
        }
        let mut bytes = vec![0; version.len as usize];
        thread.read(&file, &mut bytes, 0)?;
        let index = Index::parse(&bytes).map_err(|error| to_invalid_data(file.path(), error))?;
        Ok(LoadedIndex::Parsed(Arc::new(CachedOutput::new(index, version, data_version))))
    }
}

impl LoadedIndex {
    /// Returns the byte range of `partitions`, or `None` if they do not exist or were not loaded.
    #[inline]
    pub(super) fn get_range(&self, partitions: &Range<u32>) -> Option<Range<u64>> {
        match self {
            Self::Parsed(output) => output.index.range(partitions.start, partitions.end),
            Self::Partial(index) => index.get_range(partitions),
        }
    }

    pub(super) fn get_partition_count(&self) -> usize {
        match self {
            Self::Parsed(output) => output.index.partitions(),
            Self::Partial(index) => index.partition_count as usize,
        }
    }

    fn get_data_len(&self) -> u64 {
        match self {
            Self::Parsed(output) => output.index.data_len(),
            Self::Partial(index) => index.offsets[&index.partition_count],
        }
    }
}

impl PartialIndex {
    fn read(
        file: &DiskFile,
        file_len: u64,
        requests: &[Range<u32>],
        thread: Thread<'_>,
    ) -> Result<Self, StepError> {
        if file_len == 0 || !file_len.is_multiple_of(OFFSET_LEN) {
            return Err(to_invalid_data(file.path(), IndexError::Length(file_len as usize)));
        }
        let partition_count = file_len / OFFSET_LEN - 1;
        if partition_count > MAX_PARTITIONS.into() {
            let reason = format!("the index has {partition_count} partitions, maximum {MAX_PARTITIONS}");
            return Err(to_invalid_data(file.path(), reason));
        }
        let partition_count = partition_count as u32;
        let bounds = requests.iter().flat_map(|request| [request.start, request.end]);
        let mut entries: Vec<_> =
            bounds.filter(|&entry| entry < partition_count).chain([0, partition_count]).collect();
        entries.sort_unstable();
        entries.dedup();

        let mut offsets = foldhash::HashMap::default();
        let mut previous_offset = 0;
        for entry in entries {
            let mut bytes = [0; OFFSET_LEN as usize];
            thread.read(file, &mut bytes, u64::from(entry) * OFFSET_LEN)?;
            let offset = i64::from_be_bytes(bytes);
            if entry == 0 && offset != 0 {
                return Err(to_invalid_data(file.path(), IndexError::Start(offset)));
            }
            if offset < previous_offset {
                return Err(to_invalid_data(file.path(), IndexError::NegativeLength(entry as usize - 1)));
            }
            previous_offset = offset;
            offsets.insert(entry, offset.cast_unsigned());
        }
        Ok(Self { offsets, partition_count })
    }

    fn get_range(&self, partitions: &Range<u32>) -> Option<Range<u64>> {
        Some(*self.offsets.get(&partitions.start)?..*self.offsets.get(&partitions.end)?)
    }
}
