//! The workloads as byte records and as typed records. `N` is the number of columns, excluding the key.

use std::ops::Range;

use anyhow::Result;
use croupier_shuffle::{
    ByteOrder, HashPartitioner, PairBatch, Pairs, Serializable, ShuffleSpec, ShuffleWriter, Typed,
};

use super::args::{Args, Workload};
use super::rows::{Digest, PartitionSummary, generate_row};
use super::stages::Job;

pub(super) struct BytesJob<const N: usize> {
    is_aggregation: bool,
}

impl<const N: usize> BytesJob<N> {
    pub(super) fn new(args: &Args) -> Self {
        Self { is_aggregation: args.is_aggregation() }
    }
}

impl<const N: usize> Job for BytesJob<N> {
    type Format = Pairs;

    fn create_spec(&self, shuffle_id: u32, args: &Args) -> Result<ShuffleSpec> {
        let spec = ShuffleSpec::pairs(shuffle_id, args.maps, HashPartitioner::new(args.partitions));
        Ok(match args.workload {
            Workload::Sort => spec.order(ByteOrder),
            _ if self.is_aggregation => spec.reduce(|sum, value| {
                let total = decode_values(sum).chain(decode_values(value)).fold(0, i64::wrapping_add);
                sum.copy_from_slice(&total.to_le_bytes());
            }),
            _ => spec,
        })
    }

    fn write_rows(&self, ids: Range<u64>, writer: &mut ShuffleWriter<Pairs>) -> Result<()> {
        for id in ids {
            let (key, values) = generate_row::<N>(id, self.is_aggregation);
            // Big-endian bytes with the sign bit flipped sort in numeric order.
            writer.write(&(key ^ i64::MIN).to_be_bytes(), values.map(i64::to_le_bytes).as_flattened())?;
        }
        Ok(())
    }

    fn consume_batch(&self, batch: PairBatch, summary: &mut PartitionSummary) {
        for (key, value) in batch.iter() {
            summary.add_row(i64::from_be_bytes(key.as_chunks().0[0]) ^ i64::MIN, decode_values(value));
        }
    }

    fn digest_rows(&self, ids: Range<u64>) -> Result<Digest> {
        Ok(digest_rows::<N>(ids, self.is_aggregation))
    }
}

fn decode_values(bytes: &[u8]) -> impl Iterator<Item = i64> {
    bytes.as_chunks().0.iter().map(|chunk| i64::from_le_bytes(*chunk))
}

pub(super) struct TypedJob<const N: usize> {
    is_aggregation: bool,
}

impl<const N: usize> TypedJob<N> {
    pub(super) fn new(args: &Args) -> Self {
        Self { is_aggregation: args.is_aggregation() }
    }
}

impl<const N: usize> Job for TypedJob<N>
where
    [i64; N]: Serializable,
{
    type Format = Typed<i64, [i64; N]>;

    fn create_spec(&self, shuffle_id: u32, args: &Args) -> Result<ShuffleSpec<Self::Format>> {
        let spec =
            ShuffleSpec::typed::<i64, [i64; N]>(shuffle_id, args.maps, HashPartitioner::new(args.partitions));
        Ok(match args.workload {
            Workload::Sort => spec.sorted(),
            _ if self.is_aggregation => {
                spec.reduce(|left, right| std::array::from_fn(|index| left[index].wrapping_add(right[index])))
            }
            _ => spec,
        })
    }

    fn write_rows(&self, ids: Range<u64>, writer: &mut ShuffleWriter<Self::Format>) -> Result<()> {
        for id in ids {
            let (key, values) = generate_row::<N>(id, self.is_aggregation);
            writer.write(&key, &values)?;
        }
        Ok(())
    }

    fn consume_batch(&self, batch: Vec<(i64, [i64; N])>, summary: &mut PartitionSummary) {
        batch.into_iter().for_each(|(key, values)| summary.add_row(key, values));
    }

    fn digest_rows(&self, ids: Range<u64>) -> Result<Digest> {
        Ok(digest_rows::<N>(ids, self.is_aggregation))
    }
}

fn digest_rows<const N: usize>(ids: Range<u64>, is_aggregation: bool) -> Digest {
    let mut digest = Digest::default();
    ids.map(|id| generate_row::<N>(id, is_aggregation)).for_each(|(key, values)| digest.add_row(key, values));
    digest
}
