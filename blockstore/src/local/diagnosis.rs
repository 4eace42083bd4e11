//! Spark's method of distinguishing corruption on disk from corruption on the network.

use std::io::BufReader;

use croupier_transport::{Failure, ManagedBuffer};

use super::executor::{ExecutorFiles, Thread, to_invalid_data};
use crate::corruption::CorruptionCause;
use crate::files::{ChecksumAlgorithm, Checksums, FileName};

const READ_BUFFER_LEN: usize = 128 << 10;

/// Reads the checksum that the writer stored for `partition` in the checksum file `name`.
pub(super) async fn read_written_checksum(
    files: std::sync::Arc<ExecutorFiles>,
    name: FileName,
    partition: u32,
) -> Result<u32, Failure> {
    let step = move |files: &ExecutorFiles, thread: Thread<'_>| {
        let (file, _) = files.open(name, thread)?;
        let mut entry = [0; 8];
        thread.read(&file, &mut entry, 8 * u64::from(partition))?;
        let Checksums(checksums) =
            Checksums::parse(&entry).map_err(|error| to_invalid_data(file.path(), error))?;
        Ok(checksums[0])
    };
    files.run_steps(name, step).await
}

/// Compares the checksum of the stored `block` with the writer's, and then with the reader's.
pub(super) async fn compare_checksums(
    block: ManagedBuffer,
    algorithm: ChecksumAlgorithm,
    written_checksum: u32,
    received_checksum: u32,
) -> Result<CorruptionCause, Failure> {
    let reader = BufReader::with_capacity(READ_BUFFER_LEN, block.reader());
    let stored_checksum = match &block {
        ManagedBuffer::File(segment) => {
            segment.file().disk().run(move || algorithm.checksum_reader(reader)).await
        }
        ManagedBuffer::Memory(_) => algorithm.checksum_reader(reader),
    };
    let stored_checksum = stored_checksum.map_err(|error| Failure::Refuse(error.to_string()))?;
    Ok(if stored_checksum != written_checksum {
        CorruptionCause::Disk
    } else if stored_checksum != received_checksum {
        CorruptionCause::Network
    } else {
        CorruptionCause::ChecksumsAgree
    })
}
