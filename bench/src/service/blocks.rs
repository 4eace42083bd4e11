//! The map outputs that the service benchmarks fetch.

use std::path::Path;

use anyhow::{Result, ensure};
use croupier_blockstore::BlockId;
use croupier_blockstore::files::{LocalDirs, MapOutputWriter};
use croupier_transport::ManagedBuffer;

use crate::expected_blocks::create_local_dirs;

pub(super) const MAP_COUNT: u64 = 32;
pub(super) const PARTITION_COUNT: u32 = 64;
pub(super) const BLOCK_LEN: usize = 16 << 10;
const PATTERN_LEN: usize = 8;

pub(super) fn create_block_id(map: u64, reduce: u32) -> BlockId {
    BlockId::Shuffle { shuffle: 0, map, reduce }
}

/// A block repeats this encoding of its own id, which is cheap to verify.
fn encode_pattern(map: u64, reduce: u32) -> [u8; PATTERN_LEN] {
    (map << 32 | u64::from(reduce)).to_le_bytes()
}

pub(super) async fn verify_block(buffer: ManagedBuffer, map: u64, reduce: u32) -> Result<()> {
    let bytes = buffer.into_bytes().await?;
    let is_intact = bytes.len() == BLOCK_LEN
        && bytes[..PATTERN_LEN] == encode_pattern(map, reduce)
        && bytes[PATTERN_LEN..] == bytes[..BLOCK_LEN - PATTERN_LEN];
    ensure!(is_intact, "{} has the wrong content", create_block_id(map, reduce));
    Ok(())
}

pub(super) fn write_outputs(directory: &Path) -> Result<LocalDirs> {
    let dirs = create_local_dirs(directory)?;
    for map in 0..MAP_COUNT {
        let mut writer = MapOutputWriter::create(&dirs, 0, map, PARTITION_COUNT, None)?;
        for reduce in 0..PARTITION_COUNT {
            writer.write(reduce, &encode_pattern(map, reduce).repeat(BLOCK_LEN / PATTERN_LEN))?;
        }
        writer.commit()?;
    }
    Ok(dirs)
}
