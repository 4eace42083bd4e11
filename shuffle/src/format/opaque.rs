//! Bytes that the caller has already encoded and partitioned.

use super::factory::{Format, FormatFactory};
use crate::error::{Result, ShuffleError};
use crate::read::{BatchDecoder, PieceDecoder};
use crate::records::Piece;
use crate::resources::TaskResources;
use crate::spill::{BlockSink, Spillable, Spiller};
use crate::write::{BypassBuffer, MapAttempt, ShuffleWriter, WriteBuffer};

/// The input is copied in chunks of this size, so that a large partition can spill while it is copied.
const COPY_CHUNK_SIZE: usize = 256 << 10;

/// The format of bytes that an engine has encoded and partitioned itself. They are only compressed and
/// checksummed.
#[derive(Debug)]
pub struct Opaque(BypassBuffer);

impl Format for Opaque {
    type Batch = Piece;
}

impl WriteBuffer for Opaque {
    fn write_output(&mut self, spiller: &mut Spiller, sink: &mut dyn BlockSink) -> Result<()> {
        spiller.concatenate(&mut self.0, sink)
    }
}

pub(crate) struct OpaqueFactory;

impl FormatFactory<Opaque> for OpaqueFactory {
    fn create_writer(&self, attempt: MapAttempt) -> Result<ShuffleWriter<Opaque>> {
        let buffer = BypassBuffer::new(attempt.context.dependency.partition_count);
        ShuffleWriter::new(attempt, Opaque(buffer), BypassBuffer::BYTES_PER_PARTITION)
    }

    fn create_decoder(&self, _resources: &TaskResources) -> Box<dyn BatchDecoder<Piece>> {
        Box::new(PieceDecoder(Ok))
    }
}

impl ShuffleWriter<Opaque> {
    /// Appends `bytes` to `partition`. A partition may be written in several calls, and partitions in any order.
    ///
    /// # Errors
    ///
    /// [`ShuffleError::Invalid`] if `partition` is out of range. A failure to spill poisons the writer.
    pub fn write_to(&mut self, partition: u32, bytes: &[u8]) -> Result<(), ShuffleError> {
        self.task.check_partition(partition)?;
        self.task.insert_records(1, |Opaque(buffer), spiller| {
            for chunk in bytes.chunks(COPY_CHUNK_SIZE) {
                buffer.append_bytes(partition, chunk, &mut spiller.encoder)?;
                if !spiller.try_reserve_used(buffer.memory_size()) {
                    spiller.spill_early(buffer)?;
                }
            }
            Ok(())
        })
    }
}
