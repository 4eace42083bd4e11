//! Writing compressed blocks as the per-partition streams of a map output.

use croupier_blockstore::files::{CommittedOutput, MapOutputWriter};

use super::context::MapAttempt;
use crate::codec::{IoKey, Keystream};
use crate::error::Result;
use crate::spill::BlockSink;

/// Writes the blocks of each partition as one complete stream, encrypted if there is a key.
pub(super) struct OutputSink {
    stream: PartitionStream,
    encryption_key: Option<IoKey>,
    /// The codec's header, then the format's.
    stream_header: Vec<u8>,
    /// The format's trailer, then the codec's.
    stream_trailer: Vec<u8>,
    is_stream_open: bool,
}

struct PartitionStream {
    writer: MapOutputWriter,
    partition: u32,
    keystream: Option<Keystream>,
    scratch: Vec<u8>,
}

impl OutputSink {
    /// Returns the size of the write buffer, plus the index and checksums in parsed and serialized form.
    pub(super) fn estimate_memory_size(partition_count: u32) -> usize {
        (128 << 10) + 32 * partition_count as usize
    }

    pub(super) fn create(attempt: &MapAttempt) -> Result<Self> {
        let MapAttempt { context, resources, .. } = attempt;
        let writer = MapOutputWriter::create(
            &resources.dirs,
            context.dependency.shuffle_id,
            attempt.map_id,
            context.dependency.partition_count,
            context.checksum_algorithm,
        )?;
        let envelope = &context.compressed_envelope;
        Ok(Self {
            stream: PartitionStream { writer, partition: 0, keystream: None, scratch: Vec::new() },
            encryption_key: resources.encryption_key.clone(),
            stream_header: [resources.codec.header(), &envelope.header].concat(),
            stream_trailer: [&envelope.trailer, resources.codec.trailer()].concat(),
            is_stream_open: false,
        })
    }

    pub(super) fn commit(mut self) -> Result<CommittedOutput> {
        self.close_stream()?;
        Ok(self.stream.writer.commit()?)
    }

    fn open_stream(&mut self, partition: u32) -> Result<()> {
        self.is_stream_open = true;
        self.stream.partition = partition;
        self.stream.keystream = self.encryption_key.as_ref().map(IoKey::start_keystream);
        if let Some(keystream) = &self.stream.keystream {
            self.stream.writer.write(partition, &keystream.iv())?;
        }
        self.stream.write_bytes(&self.stream_header)
    }

    fn close_stream(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_stream_open) {
            self.stream.write_bytes(&self.stream_trailer)?;
        }
        Ok(())
    }
}

impl BlockSink for OutputSink {
    fn write_block(&mut self, partition: u32, block: &[u8]) -> Result<()> {
        if !self.is_stream_open || partition != self.stream.partition {
            self.close_stream()?;
            self.open_stream(partition)?;
        }
        self.stream.write_bytes(block)
    }
}

impl PartitionStream {
    fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(keystream) = &mut self.keystream else {
            return Ok(self.writer.write(self.partition, bytes)?);
        };
        Ok(self.writer.write(self.partition, keystream.encrypt_into(bytes, &mut self.scratch))?)
    }
}
