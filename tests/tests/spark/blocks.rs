//! croupier's client against Spark's server, and Spark's client against croupier's server.

use std::os::unix::fs::FileExt;
use std::{fs, io};

use croupier_blockstore::files::{ChecksumAlgorithm, Checksums, FileName, LocalDirs};
use croupier_blockstore::{BlockId, CorruptionCause, ExecutorId, OneForOneBlockFetcher, Transfer};
use croupier_tests::outputs::{
    Outputs, assert_block, create_block_id, create_client, generate_block_bytes, read_buffer,
};
use croupier_tests::spark::{self, SparkServer};
use croupier_transport::{Cause, ManagedBuffer, TransportContext};
use futures::StreamExt;

use crate::{JVM_LOCK, create_launch};

const ADLER32: ChecksumAlgorithm = ChecksumAlgorithm::Adler32;
/// The name, map count and partition count of each shape of `peer outputs`.
const SHAPES: [(&str, u64, u32); 5] =
    [("tiny", 1000, 200), ("small", 256, 128), ("medium", 64, 32), ("large", 8, 8), ("huge", 1, 2)];

fn compute_adler32(block: &ManagedBuffer) -> u32 {
    let mut hasher = ADLER32.hasher();
    io::copy(&mut io::BufReader::with_capacity(1 << 16, block.reader()), &mut hasher).unwrap();
    hasher.finish()
}

#[tokio::test]
async fn each_client_verifies_every_block_of_every_shape_from_the_other_server() {
    let _guard = JVM_LOCK.lock().await;
    let root = tempfile::tempdir().unwrap();
    let croupier_server = create_launch(root.path()).start();
    let spark_server = SparkServer::start(&[]);
    let client = create_client(&TransportContext::default());
    for (shape, map_count, partition_count) in SHAPES {
        let directory = root.path().join(shape);
        spark::write_outputs(&directory, shape);
        let report = spark::fetch_blocks(&directory, croupier_server.port(), &["--app", shape]).unwrap();
        assert_eq!(report["verified_blocks"], map_count * u64::from(partition_count), "{shape}");

        let dirs = LocalDirs::new([&directory], 64).unwrap();
        client.register_executor(&spark_server.peer_addr(), shape, &dirs).await.unwrap();
        let read_checksum_file =
            |map| fs::read(dirs.path(FileName::Checksum { shuffle: 0, map, algorithm: ADLER32 })).unwrap();
        let checksums: Vec<_> =
            (0..map_count).map(|map| Checksums::parse(&read_checksum_file(map)).unwrap().0).collect();
        for reduce in 0..partition_count {
            let fetch = client.fetch(
                &spark_server.peer_addr(),
                shape,
                (0..map_count).map(|map| create_block_id(map, reduce)).collect(),
            );
            let verified = fetch.map(|(map, fetched)| {
                assert_eq!(
                    compute_adler32(&fetched.unwrap()),
                    checksums[map][reduce as usize],
                    "{shape} {map} {reduce}"
                );
            });
            assert_eq!(verified.count().await as u64, map_count);
        }
        fs::remove_dir_all(directory).unwrap();
    }
    assert_eq!(croupier_server.get_metric("croupier_refused_requests_total"), 0.0);
}

#[tokio::test]
async fn spark_server_handles_every_request_type_of_the_croupier_client() {
    const LENGTHS: [usize; 3] = [1000, 0, 100_000];
    let _guard = JVM_LOCK.lock().await;
    let server = SparkServer::start(&[]);
    let peer = server.peer_addr();
    let outputs = Outputs::new(2, &LENGTHS);
    let context = TransportContext::default();
    let client = create_client(&context);
    let fetch_block = async |id| client.fetch(&peer, "1", vec![id]).next().await.unwrap().1;

    let Cause::Refused(message) = fetch_block(create_block_id(0, 0)).await.unwrap_err().cause else {
        panic!("expected Cause::Refused")
    };
    assert!(message.contains("Executor is not registered (appId=app, execId=1)"), "{message}");
    client.register_executor(&peer, "1", &outputs.dirs).await.unwrap();
    assert_eq!(client.local_dirs(&peer, &["1"]).await.unwrap()["1"], outputs.dirs.dirs());

    let range = fetch_block(BlockId::ShuffleBatch { shuffle: 0, map: 1, start: 0, end: 3 }).await.unwrap();
    assert!(
        read_buffer(&range)
            == [
                generate_block_bytes(create_block_id(1, 0), LENGTHS[0]),
                generate_block_bytes(create_block_id(1, 2), LENGTHS[2])
            ]
            .concat()
    );

    // The maps are interleaved, so map 1 appears twice in one request.
    let ids = [create_block_id(1, 2), create_block_id(0, 0), create_block_id(1, 0)];
    let lengths = [LENGTHS[2], LENGTHS[0], LENGTHS[0]];
    let connection = context.client_factory().connect(&peer).await.unwrap();
    for transfer in [Transfer::Chunks, Transfer::Streams] {
        let executor = ExecutorId::new("app", "1");
        let fetcher =
            OneForOneBlockFetcher::start(&connection, &executor, &ids, transfer, context.clone()).await;
        let verified = fetcher
            .unwrap()
            .map(|(index, fetched)| assert_block(ids[index], &fetched.unwrap(), lengths[index]));
        assert_eq!(verified.count().await, ids.len());
    }

    let rdd_file = FileName::Rdd { rdd: 3, partition: 4 };
    fs::create_dir_all(outputs.dirs.path(rdd_file).parent().unwrap()).unwrap();
    fs::write(outputs.dirs.path(rdd_file), "cached").unwrap();
    assert_eq!(read_buffer(&fetch_block(BlockId::Rdd { rdd: 3, partition: 4 }).await.unwrap()), b"cached");

    let bytes = generate_block_bytes(create_block_id(0, 0), LENGTHS[0]);
    let diagnose_block =
        async |checksum| client.diagnose(&peer, "1", create_block_id(0, 0), ADLER32, checksum).await.unwrap();
    assert_eq!(diagnose_block(ADLER32.checksum(&bytes)).await, CorruptionCause::ChecksumsAgree);
    assert_eq!(diagnose_block(0).await, CorruptionCause::Network);
    outputs.open_data_file(0).write_all_at(&[!bytes[0]], 0).unwrap();
    assert_eq!(diagnose_block(0).await, CorruptionCause::Disk);

    let files = [rdd_file, FileName::Data { shuffle: 0, map: 0 }, FileName::Index { shuffle: 0, map: 7 }];
    assert_eq!(client.remove_blocks(&peer, "1", &files).await.unwrap(), 2);
    assert!(files.iter().all(|file| !outputs.dirs.path(file).exists()));
}
