//! Small segments of a busy file, which are sent from its mapping.

use std::fs::{self, File};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use croupier_tests::outputs::generate_random_bytes;
use croupier_transport::disk::{Disk, DiskFile};
use croupier_transport::protocol::{Frame, Message};
use croupier_transport::{FileSegment, ManagedBuffer, TransportConfig};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use crate::service::{Service, create_chunk_id, create_file};

const FILE_LEN: usize = 1_000_000;

/// A service with one chunk for each of `ranges` of one file, and a connection with small buffers.
struct Fixture {
    _directory: TempDir,
    service: Service,
    file: Arc<DiskFile>,
    contents: Vec<u8>,
    ranges: Vec<Range<usize>>,
    stream: TcpStream,
}

impl Fixture {
    async fn start(ranges: Vec<Range<usize>>) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let contents = generate_random_bytes(7, FILE_LEN);
        let ManagedBuffer::File(segment) = create_file(&directory, 0, &contents) else {
            panic!("expected a file")
        };
        let path = segment.file().path().to_owned();
        let file =
            Arc::new(DiskFile::new(File::open(&path).unwrap(), path, Disk::default()).with_mapped_sends());
        // Only a file system that is known to be local is mapped, and this call identifies it.
        file.prefetch(&[], &[]).unwrap();
        let create_body = |range: &Range<usize>| {
            FileSegment::new(file.clone(), range.start as u64, range.len() as u64).into()
        };
        let config = TransportConfig { send_buffer: Some(16 << 10), ..Default::default() };
        let service =
            Service::start_at("127.0.0.1:0", config, ranges.iter().map(create_body).collect()).await;
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(64 << 10).unwrap();
        let stream = socket.connect(service.server.local_addr()).await.unwrap();
        Self { _directory: directory, service, file, contents, ranges, stream }
    }

    /// Requests the chunks `indexes`, and returns the expected responses.
    async fn request_chunks(&mut self, indexes: impl IntoIterator<Item = usize>) -> Vec<u8> {
        let mut requests = Vec::new();
        let mut responses = Vec::new();
        for index in indexes {
            let chunk = create_chunk_id(index as i32);
            let body = self.contents[self.ranges[index].clone()].to_vec();
            requests.extend(Frame::new(Message::ChunkFetchRequest { chunk }, "").to_vec());
            responses.extend(Frame::new(Message::ChunkFetchSuccess { chunk }, body).to_vec());
        }
        self.stream.write_all(&requests).await.unwrap();
        responses
    }

    async fn expect_bytes(&mut self, expected: &[u8]) {
        let mut received = vec![0; expected.len()];
        self.stream.read_exact(&mut received).await.unwrap();
        assert!(received == expected);
    }

    fn is_mapped(&self) -> bool {
        fs::read_to_string("/proc/self/maps").unwrap().contains(self.file.path().to_str().unwrap())
    }
}

#[tokio::test]
async fn segments_arrive_intact_across_partial_writes_and_a_stalled_peer() {
    let mut random = fastrand::Rng::with_seed(20);
    let generate_range = |_| {
        let max_len = random.choice([0, 10, 1000, 40_000]).unwrap();
        let len = random.usize(..=max_len);
        let start = random.usize(..=FILE_LEN - len);
        start..start + len
    };
    let mut fixture = Fixture::start((0..1000).map(generate_range).collect()).await;
    let expected = fixture.request_chunks(0..1000).await;
    let (first_half, second_half) = expected.split_at(expected.len() / 2);

    fixture.expect_bytes(first_half).await;
    assert!(fixture.is_mapped());
    // Queued bodies are copied out of the mapping after a second.
    tokio::time::sleep(Duration::from_millis(1200)).await;
    fixture.expect_bytes(second_half).await;

    let metrics = fixture.service.context.metrics();
    let body_len: usize = fixture.ranges.iter().map(Range::len).sum();
    assert_eq!(metrics.bytes_gathered + metrics.bytes_copied + metrics.bytes_sendfile, body_len as u64);
}

#[tokio::test]
async fn a_segment_of_a_truncated_file_is_never_completed() {
    // A missing page is a fault at once. A missing part of a page is noticed by the next residency test.
    for (truncated_len, delay) in [(4096, Duration::ZERO), (FILE_LEN - 1, Duration::from_millis(150))] {
        let mut fixture = Fixture::start(std::iter::once(FILE_LEN - 100..FILE_LEN).collect()).await;
        let expected = fixture.request_chunks([0; 50]).await;
        fixture.expect_bytes(&expected).await;
        assert!(fixture.is_mapped());

        File::options().write(true).open(fixture.file.path()).unwrap().set_len(truncated_len as u64).unwrap();
        tokio::time::sleep(delay).await;
        let complete_response = fixture.request_chunks([0]).await;

        // The server either reports a failure, or closes the connection within the frame.
        let success_header = &complete_response[..complete_response.len() - 100];
        let mut header = vec![0; success_header.len()];
        if fixture.stream.read_exact(&mut header).await.is_ok() && header == success_header {
            fixture.stream.read_exact(&mut [0; 100]).await.unwrap_err();
        }
    }
}
