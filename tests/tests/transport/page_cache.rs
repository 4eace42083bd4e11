//! Residency in the page cache: its expiry, and ranges that no file has.

use std::io::ErrorKind;
use std::time::Duration;

use croupier_faults::BadDisk;
use croupier_transport::protocol::{Frame, Message};
use croupier_transport::{FileSegment, ManagedBuffer, TransportConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;

use crate::service::{Service, create_chunk_id, create_file};

#[tokio::test]
async fn pages_evicted_while_the_peer_does_not_read_are_loaded_by_a_disk_job() {
    let directory = tempfile::tempdir().unwrap();
    // One `sendfile` window, which is much more than the socket buffers hold.
    let contents: Vec<_> = (0..2 << 20).map(|index| (index % 251) as u8).collect();
    let config = TransportConfig { send_buffer: Some(64 << 10), ..Default::default() };
    let service = Service::start_at("127.0.0.1:0", config, vec![create_file(&directory, 0, &contents)]).await;
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(64 << 10).unwrap();
    let mut stream = socket.connect(service.server.local_addr()).await.unwrap();
    let chunk = create_chunk_id(0);
    stream.write_all(&Frame::new(Message::ChunkFetchRequest { chunk }, "").to_vec()).await.unwrap();
    let expected = Frame::new(Message::ChunkFetchSuccess { chunk }, contents).to_vec();
    let mut received = vec![0; expected.len()];
    let (prefix, suffix) = received.split_at_mut(1024);
    stream.read_exact(prefix).await.unwrap();

    let disk = BadDisk::slow(directory.path(), Duration::ZERO);
    // Residency expires every second, on this runtime.
    tokio::time::sleep(Duration::from_millis(2500)).await;
    stream.read_exact(suffix).await.unwrap();

    assert!(disk.hits() > 0, "the network thread read pages that were evicted");
    assert!(received == expected);
}

#[tokio::test]
async fn ranges_far_beyond_the_end_of_a_file_are_errors() {
    let directory = tempfile::tempdir().unwrap();
    let ManagedBuffer::File(segment) = create_file(&directory, 0, b"") else { panic!("expected a file") };
    let file = segment.file();
    for range in [0..u64::MAX, 0..1 << 60, 1 << 60..u64::MAX, u64::MAX - 1..u64::MAX] {
        assert!(!file.is_resident(range.clone()), "{range:?}");
        let ranges = [range.clone()];
        file.prefetch(&ranges, &ranges).unwrap_err();
        let body = ManagedBuffer::from(FileSegment::new(file.clone(), range.start, range.end));
        assert_eq!(body.into_bytes().await.unwrap_err().kind(), ErrorKind::UnexpectedEof, "{range:?}");
    }
}
