//! Determines whether a block was corrupted on disk or on the network.

use std::io::{self, Read};
use std::sync::Arc;

use croupier_blockstore::files::ChecksumAlgorithm;
use croupier_blockstore::{BlockClient, BlockId, Blocks, CorruptionCause, LocalBlocks, PartitionRange};
use croupier_transport::{Cause, ManagedBuffer, PeerAddr, Placement};
use futures::StreamExt;

/// The store that has a block's data and checksum files.
pub(super) enum BlockOwner {
    Local(LocalBlocks),
    Remote { client: BlockClient, peer: PeerAddr, executor: Arc<str> },
}

impl BlockOwner {
    /// Diagnoses block `id` from the `received` bytes. Returns `None` if a step of the diagnosis fails.
    ///
    /// A checksum covers one partition, so a range is split, and its first corrupt partition is reported.
    pub(super) async fn diagnose_block(
        &self,
        id: BlockId,
        received: ManagedBuffer,
        algorithm: ChecksumAlgorithm,
    ) -> Option<CorruptionCause> {
        let PartitionRange { shuffle, map, partitions } = id.partition_range()?;
        let ids: Vec<_> = partitions.map(|reduce| BlockId::Shuffle { shuffle, map, reduce }).collect();
        let mut lengths = if ids.len() > 1 { self.fetch_lengths(&ids).await? } else { vec![0] };
        // Bytes beyond the expected length are attributed to the last partition.
        *lengths.last_mut()? = u64::MAX;
        let compute_checksums = move || {
            let mut reader = io::BufReader::with_capacity(128 << 10, received.reader());
            lengths
                .into_iter()
                .map(|len| algorithm.checksum_reader(reader.by_ref().take(len)))
                .collect::<io::Result<Vec<_>>>()
        };
        let checksums = tokio::task::spawn_blocking(compute_checksums).await.ok()?.ok()?;
        for (id, checksum) in ids.into_iter().zip(checksums) {
            let cause = self.diagnose_partition(id, algorithm, checksum).await?;
            if cause != CorruptionCause::ChecksumsAgree {
                return Some(cause);
            }
        }
        Some(CorruptionCause::ChecksumsAgree)
    }

    async fn diagnose_partition(
        &self,
        id: BlockId,
        algorithm: ChecksumAlgorithm,
        checksum: u32,
    ) -> Option<CorruptionCause> {
        match self {
            Self::Local(blocks) => blocks.diagnose(id, algorithm, checksum).await.ok(),
            Self::Remote { client, peer, executor } => {
                client.diagnose(peer, executor, id, algorithm, checksum).await.ok()
            }
        }
    }

    async fn fetch_lengths(&self, ids: &[BlockId]) -> Option<Vec<u64>> {
        let mut lengths = vec![0; ids.len()];
        match self {
            Self::Local(blocks) => {
                for (length, &id) in lengths.iter_mut().zip(ids) {
                    *length = blocks.block(id).await.ok()?.len();
                }
            }
            // Spark has no message that returns a length, but the error for a discarded body contains it.
            Self::Remote { client, peer, executor } => {
                let mut fetch = client.fetch_into(peer, executor, ids.to_vec(), |_, _| Placement::Discard);
                while let Some((index, result)) = fetch.next().await {
                    let Cause::TooLarge(length) = result.err()?.cause else { return None };
                    lengths[index] = length;
                }
            }
        }
        Some(lengths)
    }
}
