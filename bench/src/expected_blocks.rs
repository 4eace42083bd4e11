//! Fetches the blocks that `peer outputs` wrote, and checks them against their index and checksum files.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use croupier_blockstore::BlockId;
use croupier_blockstore::files::{ChecksumAlgorithm, Checksums, FileName, Index, LocalDirs};
use croupier_shuffle::fetch::{BlockRequest, FetchContext, FetchedBlock, Location};
use futures::TryStreamExt;

/// The executor id under which benchmarks register their map outputs.
pub(crate) const EXECUTOR: &str = "exec";
const ALGORITHM: ChecksumAlgorithm = ChecksumAlgorithm::Adler32;

/// What is checked of each fetched block.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verification {
    Length,
    LengthAndChecksum,
}

#[derive(Clone, Copy)]
struct ExpectedBlock {
    len: u64,
    checksum: u32,
}

/// The blocks of shuffle 0, indexed by partition and then by map.
pub(crate) struct ExpectedBlocks(Vec<Vec<ExpectedBlock>>);

/// Returns the layout of the map outputs in `directory`.
pub(crate) fn create_local_dirs(directory: &Path) -> Result<LocalDirs> {
    Ok(LocalDirs::new([directory], LocalDirs::DEFAULT_SUB_DIRS)?)
}

impl ExpectedBlocks {
    /// Reads the index and checksum files of maps 0, 1 and so on, until one is missing.
    pub(crate) fn load(dirs: &LocalDirs) -> Result<Self> {
        let read_file =
            |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        let mut partitions: Vec<Vec<_>> = Vec::new();
        for map in 0.. {
            let index_path = dirs.path(FileName::Index { shuffle: 0, map });
            if map > 0 && !index_path.exists() {
                break;
            }
            let index = Index::parse(&read_file(&index_path)?)?;
            let checksum_path = dirs.path(FileName::Checksum { shuffle: 0, map, algorithm: ALGORITHM });
            let Checksums(checksums) = Checksums::parse(&read_file(&checksum_path)?)?;
            partitions.resize(index.partitions(), Vec::new());
            for (partition, (len, checksum)) in partitions.iter_mut().zip(index.lengths().zip(checksums)) {
                partition.push(ExpectedBlock { len, checksum });
            }
        }
        Ok(Self(partitions))
    }

    pub(crate) fn partition_count(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn map_count(&self) -> u64 {
        self.0.first().map_or(0, |partition| partition.len() as u64)
    }

    /// Returns the lengths of the blocks that are not empty.
    pub(crate) fn iter_lengths(&self) -> impl Iterator<Item = u64> {
        self.0.iter().flatten().map(|block| block.len).filter(|&len| len > 0)
    }

    /// Fetches partition `reduce` from `location`. `map_order` lists every map once, in the order of the requests.
    pub(crate) async fn fetch_partition(
        &self,
        context: &FetchContext,
        location: &Location,
        reduce: u32,
        map_order: impl IntoIterator<Item = u64>,
        verification: Verification,
    ) -> Result<()> {
        let expected = &self.0[reduce as usize];
        let create_request = |map| BlockRequest {
            id: BlockId::Shuffle { shuffle: 0, map, reduce },
            size_hint: expected[map as usize].len,
        };
        let requests = map_order.into_iter().map(create_request).collect();
        let mut fetcher = context.fetch(vec![(location.clone(), requests)]);
        let mut is_pending: Vec<_> = expected.iter().map(|block| block.len > 0).collect();
        while let Some(block) = fetcher.try_next().await? {
            let BlockId::Shuffle { map, .. } = block.id() else { bail!("{} was not requested", block.id()) };
            ensure!(std::mem::take(&mut is_pending[map as usize]), "{} was received twice", block.id());
            verify_block(&block, expected[map as usize], verification)?;
        }
        ensure!(!is_pending.contains(&true), "a block of partition {reduce} was not received");
        Ok(())
    }
}

fn verify_block(block: &FetchedBlock, expected: ExpectedBlock, verification: Verification) -> Result<()> {
    let buffer = block.buffer();
    ensure!(
        buffer.len() == expected.len,
        "{} has {} bytes, expected {}",
        block.id(),
        buffer.len(),
        expected.len
    );
    if verification == Verification::Length {
        return Ok(());
    }
    let mut hasher = ALGORITHM.hasher();
    if let Some(bytes) = buffer.as_bytes() {
        hasher.update(bytes);
    } else {
        io::copy(&mut io::BufReader::with_capacity(256 << 10, buffer.reader()), &mut hasher)?;
    }
    let checksum = hasher.finish();
    ensure!(
        checksum == expected.checksum,
        "{} has checksum {checksum}, expected {}",
        block.id(),
        expected.checksum
    );
    Ok(())
}
