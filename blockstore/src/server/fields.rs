//! Converts the fields of a peer's request into ids and file names.

use std::fmt::Display;

use croupier_transport::{Failure, PeerText};

use super::id_list::BlockIdList;
use crate::block_id::{BlockId, MergedChunkId, truncate_for_error};
use crate::executor_id::ExecutorId;
use crate::files::FileName;
use crate::message::MAX_IDS;

/// Lists the block ids of a `FetchShuffleBlocks`, in chunk order.
pub(super) fn list_shuffle_block_ids(
    shuffle_id: i32,
    map_ids: &[i64],
    reduce_ids: &[Vec<i32>],
    is_batch: bool,
) -> Result<BlockIdList, Failure> {
    if map_ids.len() != reduce_ids.len() {
        return Err(to_rejection(format_args!(
            "mapIds has {} entries, but reduceIds has {}",
            map_ids.len(),
            reduce_ids.len()
        )));
    }
    let block_count = if is_batch { map_ids.len() } else { reduce_ids.iter().map(Vec::len).sum() };
    if block_count > MAX_IDS {
        return Err(to_rejection(format_args!("the request names {block_count} blocks, maximum {MAX_IDS}")));
    }
    let shuffle = to_unsigned("shuffleId", shuffle_id)?;
    let maps: Box<[u64]> =
        map_ids.iter().map(|&map_id| to_unsigned("mapId", map_id)).collect::<Result<_, _>>()?;
    if is_batch {
        return maps.iter().zip(reduce_ids).map(|(&map, range)| to_batch_id(shuffle, map, range)).collect();
    }
    let mut end_indexes = Vec::with_capacity(maps.len());
    let mut reduces = Vec::with_capacity(block_count);
    for partitions in reduce_ids {
        for &reduce_id in partitions {
            reduces.push(to_unsigned("reduceId", reduce_id)?);
        }
        end_indexes.push(reduces.len() as u32);
    }
    Ok(BlockIdList::Partitions { shuffle, maps, end_indexes: end_indexes.into(), reduces: reduces.into() })
}

fn to_batch_id(shuffle: u32, map: u64, reduce_ids: &[i32]) -> Result<BlockId, Failure> {
    match *reduce_ids {
        [start, end] if start <= end => Ok(BlockId::ShuffleBatch {
            shuffle,
            map,
            start: to_unsigned("reduceId", start)?,
            end: to_unsigned("reduceId", end)?,
        }),
        _ => Err(to_rejection(format_args!(
            "in a batch fetch, the reduceIds of map {map} must be [start, end] with start <= end"
        ))),
    }
}

/// Lists the ids of a `FetchShuffleBlockChunks`, in chunk order.
pub(super) fn list_merged_chunk_ids(
    shuffle_id: i32,
    merge_id: i32,
    reduce_ids: &[i32],
    chunk_ids: &[Vec<i32>],
) -> Result<BlockIdList, Failure> {
    if reduce_ids.len() != chunk_ids.len() || chunk_ids.iter().flatten().any(|chunk| chunk.is_negative()) {
        return Err(to_rejection("chunkIds must have one list of non-negative ids for each of reduceIds"));
    }
    let merge = to_unsigned("shuffleMergeId", merge_id)?;
    let to_map_id =
        |&reduce_id| Ok(MergedChunkId::to_map_id(merge, to_unsigned("reduceId", reduce_id)?).cast_signed());
    let map_ids = reduce_ids.iter().map(to_map_id).collect::<Result<Vec<_>, Failure>>()?;
    list_shuffle_block_ids(shuffle_id, &map_ids, chunk_ids, false)
}

pub(super) fn parse_merged_chunk_ids(names: &[String]) -> Result<BlockIdList, Failure> {
    let to_error = |name| {
        to_rejection(format_args!(
            "{:?} is not named like shuffleChunk_S_MERGE_R_CHUNK",
            truncate_for_error(name)
        ))
    };
    names
        .iter()
        .map(|name| MergedChunkId::parse(name).map(MergedChunkId::to_block_id).ok_or_else(|| to_error(name)))
        .collect()
}

pub(super) fn parse_block_ids(names: &[String]) -> Result<BlockIdList, Failure> {
    names.iter().map(|name| name.parse::<BlockId>().map_err(to_rejection)).collect()
}

/// Parses the names of a `RemoveBlocks`. As in Spark, a name that cannot be removed is logged and left
/// out of the count, and does not fail the request.
pub(super) fn parse_file_names(executor: &ExecutorId, names: &[String]) -> Vec<FileName> {
    let mut files = Vec::with_capacity(names.len());
    let mut first_error = None;
    for name in names {
        match name.parse() {
            Ok(file) => files.push(file),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    // One log line for each request, however many names it has.
    if let Some(first_error) = first_error {
        let skipped_count = names.len() - files.len();
        let app = PeerText(&executor.app);
        let executor = PeerText(&executor.executor);
        tracing::warn!(%app, %executor, skipped_count, %first_error, "skipping unknown names in RemoveBlocks");
    }
    files
}

pub(super) fn to_unsigned<S: Copy + Display, U: TryFrom<S>>(
    field_name: &str,
    value: S,
) -> Result<U, Failure> {
    U::try_from(value).map_err(|_| to_rejection(format_args!("{field_name} is negative: {value}")))
}

pub(super) fn to_rejection(reason: impl Display) -> Failure {
    Failure::Refuse(reason.to_string())
}
