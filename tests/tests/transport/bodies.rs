//! Chunk, stream and upload bodies on every send and receive path.

use std::fs::File;
use std::io::ErrorKind;
use std::time::Duration;

use croupier_faults::leaks::{assert_none_under, eventually};
use croupier_faults::{BadDisk, Fault, Harm, MockPeer, Proxy};
use croupier_tests::outputs::{generate_random_bytes, read_buffer};
use croupier_transport::disk::Spool;
use croupier_transport::protocol::Message;
use croupier_transport::{Cause, ManagedBuffer, Placement, TransportConfig};
use futures::StreamExt;

use crate::service::{Service, create_chunk_id, create_file, get_sent_bytes};

/// Lengths on both sides of every threshold of the read and write paths.
const LENGTHS: [usize; 14] = [
    0,
    1,
    4095,
    4096,
    32 << 10,
    (32 << 10) + 1,
    48 << 10,
    128 << 10,
    300_001,
    1 << 20,
    (1 << 20) + 1,
    5_000_003,
    7,
    0,
];

/// Transfers each length from memory and from a file, as a chunk and as a stream, into memory and onto disk.
async fn transfer_all_lengths(zero_copy: bool, is_cold: bool) -> Service {
    let directory = tempfile::tempdir().unwrap();
    let spool_directory = tempfile::tempdir().unwrap();
    let contents: Vec<_> = LENGTHS
        .iter()
        .flat_map(|&len| [generate_random_bytes(1, len), generate_random_bytes(2, len)])
        .collect();
    let create_body = |(index, bytes): (usize, &Vec<u8>)| {
        if index % 2 == 0 { create_file(&directory, index, bytes) } else { bytes.clone().into() }
    };
    let config = TransportConfig { zero_copy, ..Default::default() };
    let service =
        Service::start_at("127.0.0.1:0", config, contents.iter().enumerate().map(create_body).collect())
            .await;
    let _disk = is_cold.then(|| BadDisk::slow(directory.path(), Duration::ZERO));
    let client = service.connect().await;
    for placement in [Placement::Memory, Placement::Disk(Spool::new(spool_directory.path()))] {
        let is_in_memory = matches!(placement, Placement::Memory);
        let placer = move |_, _| placement.clone();
        let chunks = client.fetch_chunks(1, 0..contents.len() as i32, placer.clone()).await;
        let streams =
            client.fetch_streams((0..contents.len()).map(|index| index.to_string()).collect(), placer).await;
        let bodies: Vec<_> = chunks.chain(streams).collect().await;
        assert_eq!(bodies.len(), 2 * contents.len());
        for (position, body) in bodies {
            let body = body.unwrap();
            assert!(read_buffer(&body) == contents[position], "body {position}");
            assert_eq!(body.as_bytes().is_some(), is_in_memory || body.is_empty());
        }
    }
    assert_none_under(spool_directory.path()).await;
    service
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn large_files_are_sent_by_sendfile_and_small_ones_are_gathered() {
    let metrics = transfer_all_lengths(true, false).await.context.metrics();
    let sum_lengths = |is_large: bool| {
        4 * LENGTHS.iter().filter(|&&len| (len > 32 << 10) == is_large).sum::<usize>() as u64
    };
    assert_eq!((metrics.bytes_sendfile, metrics.bytes_copied), (sum_lengths(true), sum_lengths(true)));
    assert_eq!(metrics.bytes_gathered, 2 * sum_lengths(false));
    assert_eq!(metrics.bytes_received_to_disk, sum_lengths(true) + sum_lengths(false));
}

#[tokio::test]
async fn the_copying_path_sends_the_same_bytes() {
    assert_eq!(transfer_all_lengths(false, false).await.context.metrics().bytes_sendfile, 0);
}

#[tokio::test]
async fn files_that_are_not_cached_arrive_on_both_paths() {
    for zero_copy in [true, false] {
        assert_eq!(transfer_all_lengths(zero_copy, true).await.context.metrics().requests_refused, 0);
    }
}

#[tokio::test]
async fn uploads_arrive_in_memory_and_on_disk() {
    let service = Service::start(vec![]).await;
    let directory = tempfile::tempdir().unwrap();
    let client = service.connect().await;
    for len in LENGTHS {
        let bytes = generate_random_bytes(3, len);
        assert!(client.upload("memory", create_file(&directory, len, &bytes)).await.unwrap() == bytes);
        assert!(client.upload("disk", bytes.clone().into()).await.unwrap() == bytes);
    }
}

#[tokio::test]
async fn a_response_that_arrives_byte_by_byte_is_complete() {
    let service = Service::start(vec![generate_random_bytes(0, 40).into()]).await;
    let stalls =
        |_| (0..200).map(|offset| Fault::to_client(offset, Harm::Stall(Duration::from_millis(1)))).collect();
    let proxy = Proxy::start(service.server.peer_addr(), stalls).await;
    let client = service.context.client_factory().connect(&proxy.peer_addr()).await.unwrap();
    assert_eq!(
        read_buffer(&client.fetch_chunk(create_chunk_id(0)).await.unwrap()),
        generate_random_bytes(0, 40)
    );
    assert_eq!(read_buffer(&client.fetch_stream("0").await.unwrap()), generate_random_bytes(0, 40));
}

#[tokio::test]
async fn a_hung_disk_blocks_only_its_own_chunks() {
    let stuck = tempfile::tempdir().unwrap();
    let healthy = tempfile::tempdir().unwrap();
    let bodies = [(&stuck, 10), (&stuck, 1 << 20), (&healthy, 11), (&healthy, 2 << 20)];
    let service = Service::start(
        bodies.map(|(directory, len)| create_file(directory, len, &generate_random_bytes(0, len))).to_vec(),
    )
    .await;
    let disk = BadDisk::stuck(stuck.path());
    let client = service.connect().await;
    let mut replies =
        client.fetch_chunks(1, 0..4, service.context.clone()).await.map(|(_, body)| body.unwrap().len());
    assert_eq!(replies.by_ref().take(2).fold(0, async |sum, len| sum + len).await, 11 + (2 << 20));
    assert_eq!(client.send_rpc("alive").await.unwrap(), "alive");
    drop(disk);
    assert_eq!(replies.fold(0, async |sum, len| sum + len).await, 10 + (1 << 20));
}

#[tokio::test]
async fn a_file_that_is_truncated_during_a_send_closes_the_connection() {
    for zero_copy in [true, false] {
        let directory = tempfile::tempdir().unwrap();
        let config = TransportConfig { zero_copy, ..Default::default() };
        let service = Service::start_at(
            "127.0.0.1:0",
            config,
            vec![create_file(&directory, "big", &vec![1; 64 << 20])],
        )
        .await;
        let mut peer = MockPeer::connect(service.server.local_addr()).await;
        peer.send(Message::ChunkFetchRequest { chunk: create_chunk_id(0) }, "").await;
        eventually("the send has started", || get_sent_bytes(&service.context) > 0).await;
        File::create(directory.path().join("big")).unwrap();

        assert_eq!(peer.receive().await, None);
        eventually("the server stops sending", || service.context.metrics().connections_active == 0).await;
        assert_eq!(service.context.metrics().connections_failed, 1);
    }
}

#[tokio::test]
async fn a_file_that_was_truncated_earlier_is_rejected_and_an_empty_one_completes() {
    let directory = tempfile::tempdir().unwrap();
    let service = Service::start(
        [100, 1 << 20, 0].map(|len| create_file(&directory, len, &generate_random_bytes(0, len))).to_vec(),
    )
    .await;
    let client = service.connect().await;
    for (index, name) in [(0, "100"), (1, "1048576")] {
        File::options().write(true).open(directory.path().join(name)).unwrap().set_len(0).unwrap();
        let error = client.fetch_chunk(create_chunk_id(index)).await.unwrap_err();
        assert!(error.to_string().contains("shorter than the segment"), "{error}");
    }
    assert!(client.fetch_chunk(create_chunk_id(2)).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_full_disk_fails_only_the_body_that_needed_it() {
    let spool_directory = tempfile::tempdir().unwrap();
    let config = TransportConfig {
        temp_dir: spool_directory.path().into(),
        max_body_in_memory: 10,
        ..Default::default()
    };
    let service = Service::start_at(
        "127.0.0.1:0",
        config,
        vec![generate_random_bytes(0, 8 << 20).into(), "small".into()],
    )
    .await;
    let client = service.connect().await;
    let disk = BadDisk::full(spool_directory.path(), 3 << 20);
    let error = client.fetch_stream("0").await.unwrap_err();
    assert!(
        matches!(&error.cause, Cause::Disk { error, .. } if error.kind() == ErrorKind::StorageFull),
        "{error}"
    );
    assert_none_under(spool_directory.path()).await;
    assert_eq!(read_buffer(&client.fetch_stream("1").await.unwrap()), b"small");
    drop(disk);
    assert!(read_buffer(&client.fetch_stream("0").await.unwrap()) == generate_random_bytes(0, 8 << 20));
}

#[tokio::test]
async fn a_download_cancelled_halfway_leaves_no_file_and_affects_no_other_request() {
    let spool_directory = tempfile::tempdir().unwrap();
    let config = TransportConfig {
        temp_dir: spool_directory.path().into(),
        max_body_in_memory: 10,
        ..Default::default()
    };
    let service = Service::start_at("127.0.0.1:0", config, vec![ManagedBuffer::from(vec![0; 8 << 20])]).await;
    let proxy = Proxy::once(
        service.server.peer_addr(),
        Fault::to_client(3 << 20, Harm::Stall(Duration::from_millis(300))),
    )
    .await;
    let client = service.context.client_factory().connect(&proxy.peer_addr()).await.unwrap();
    let replies = client.fetch_streams(vec!["0".to_owned()], service.context.clone()).await;
    eventually("some of it is on disk", || service.context.metrics().bytes_received_to_disk > 1 << 20).await;
    drop(replies);
    assert_eq!(client.send_rpc("sibling").await.unwrap(), "sibling");
    assert_none_under(spool_directory.path()).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_file_that_rejects_sendfile_is_copied() {
    use std::sync::Arc;

    use croupier_transport::FileSegment;
    use croupier_transport::disk::{Disk, DiskFile};

    // `sendfile` fails for this file. Reading it at an address returns the bytes there.
    const PATH: &str = "/proc/self/mem";
    let content = generate_random_bytes(0, 3 << 20);
    let file = Arc::new(DiskFile::new(File::open(PATH).unwrap(), PATH.into(), Disk::default()));
    let segment = FileSegment::new(file, content.as_ptr().expose_provenance() as u64, content.len() as u64);
    let service = Service::start(vec![segment.into()]).await;
    assert!(read_buffer(&service.connect().await.fetch_chunk(create_chunk_id(0)).await.unwrap()) == content);
    let metrics = service.context.metrics();
    assert_eq!((metrics.bytes_sendfile, metrics.bytes_copied), (0, content.len() as u64));
}
