//! Bodies that are produced and consumed while they are in transit.

use std::io::ErrorKind;
use std::time::Duration;

use bytes::Bytes;
use croupier_faults::leaks::{assert_none_under, eventually};
use croupier_faults::{BadDisk, Fault, Harm, Proxy};
use croupier_tests::calls::{CallServer, call_method};
use croupier_tests::outputs::{generate_random_bytes, read_buffer};
use croupier_transport::{
    Body, Cause, Code, ManagedBuffer, Request, Status, TransportConfig, TransportContext,
};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::service::{Service, create_file};

#[tokio::test]
async fn each_message_is_answered_before_the_next_is_sent() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let (mut writer, body) = Body::channel();
    let mut replies = client.send_call(Request::new("echo", body)).await.unwrap().body;
    // A body keeps its connection open.
    drop(client);
    for len in [1, 0, 100, 40_000, 1 << 20, 0, 1 << 20, 1 << 20, 5] {
        let message = Bytes::from(generate_random_bytes(0, len));
        writer.send(message.clone()).await.unwrap();
        assert!(replies.next().await.unwrap().unwrap() == message, "length {len}");
    }
    writer.finish();
    assert!(replies.next().await.is_none());
    eventually("the connection closes", || server.context.metrics().connections_active == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_streams_of_random_items_keep_their_boundaries() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let tasks = (0..12).map(|seed| {
        let client = client.clone();
        tokio::spawn(async move {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut generate_item = || {
                let max_len = 1 << random.usize(..=20);
                Bytes::from(generate_random_bytes(seed, random.usize(..=max_len)))
            };
            let items: Vec<_> = (0..200).map(|_| generate_item()).collect();
            let body = Body::from_stream(stream::iter(items.clone()).map(Ok));
            let response = client.send_call(Request::new("echo", body)).await.unwrap();
            assert!(response.body.try_collect::<Vec<_>>().await.unwrap() == items, "seed {seed}");
        })
    });
    futures::future::try_join_all(tasks).await.unwrap();
}

#[tokio::test]
async fn bodies_work_through_async_read_and_async_write() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let content = generate_random_bytes(0, 20_000_003);
    let (mut writer, body) = Body::channel();
    let write = async {
        writer.write_all(&content).await.unwrap();
        writer.shutdown().await.unwrap();
        writer.write_all(b"after the end").await.unwrap_err();
    };
    let read = async {
        let first_echo = client.send_call(Request::new("echo", body)).await.unwrap().body;
        let mut second_echo =
            client.send_call(Request::new("echo", Body::from_reader(first_echo))).await.unwrap().body;
        let mut received = Vec::new();
        second_echo.read_to_end(&mut received).await.unwrap();
        received
    };
    assert!(tokio::join!(write, read).1 == content);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn file_segments_in_a_stream_are_sent_by_sendfile() {
    let directory = tempfile::tempdir().unwrap();
    let content = generate_random_bytes(0, 9_000_000);
    let file = create_file(&directory, "file", &content);
    let server = CallServer::start().await;
    for is_cold in [false, true] {
        let _disk = is_cold.then(|| BadDisk::slow(directory.path(), Duration::ZERO));
        let context = TransportContext::default();
        let client = context.client_factory().connect(&server.server.peer_addr()).await.unwrap();
        let items = ["head".into(), file.slice(100..).unwrap(), file.slice(5..5).unwrap(), "tail".into()];
        let echoed =
            call_method(&client, "echo", Body::from_stream(stream::iter(items).map(Ok))).await.unwrap();
        assert!(echoed == [b"head", &content[100..], b"tail"].concat());
        assert_eq!(context.metrics().bytes_sendfile, content.len() as u64 - 100);
    }
    assert!(Body::from(file).into_bytes(usize::MAX).await.unwrap() == content);
}

#[tokio::test]
async fn a_body_that_is_cut_short_never_looks_complete() {
    let directory = tempfile::tempdir().unwrap();
    let server = CallServer::start().await;
    let client = server.connect().await;

    let failure = Status::new(Code::DataLoss, "the source failed");
    let body = Body::from_stream(stream::iter([Ok("item"), Err(failure.clone())]));
    assert_eq!(call_method(&client, "length", body).await.unwrap_err(), failure);

    let (mut writer, body) = Body::channel();
    writer.send("item").await.unwrap();
    drop(writer);
    let mut echo = client.send_call(Request::new("echo", body)).await.unwrap().body;
    for _ in 0..2 {
        assert_eq!(Status::from(echo.read_to_end(&mut Vec::new()).await.unwrap_err()).code(), Code::Aborted);
    }

    let file = create_file(&directory, "file", &vec![1; 3 << 20]);
    std::fs::write(directory.path().join("file"), "truncated").unwrap();
    assert_eq!(call_method(&client, "length", file).await.unwrap_err().code(), Code::Internal);
    assert!(client.is_active());

    let output_directory = tempfile::tempdir().unwrap();
    let proxy = Proxy::once(server.server.peer_addr(), Fault::to_client(5 << 20, Harm::Cut)).await;
    let client = TransportContext::default().client_factory().connect(&proxy.peer_addr()).await.unwrap();
    let body = client.send_call(Request::new("generate", "")).await.unwrap().body;
    assert_eq!(
        body.save_as(output_directory.path().join("file")).await.unwrap_err().code(),
        Code::Unavailable
    );
    assert_none_under(output_directory.path()).await;
}

#[tokio::test]
async fn a_silent_stream_and_a_slow_call_outlast_the_idle_timeout_but_not_a_dead_peer() {
    let config = TransportConfig { idle_timeout: Duration::from_secs(1), ..Default::default() };
    let server = CallServer::start_with(config, ManagedBuffer::default(), |builder| builder).await;
    let stall = Fault::to_client(100_000, Harm::Stall(Duration::from_secs(600)));
    let proxy = Proxy::once(server.server.peer_addr(), stall).await;
    let client = server.context.client_factory().connect(&proxy.peer_addr()).await.unwrap();
    let other_client = server.context.client_factory().connect(&server.server.peer_addr()).await.unwrap();
    let (mut writer, body) = Body::channel();
    let mut replies = client.send_call(Request::new("echo", body)).await.unwrap().body;
    let release = async {
        tokio::time::sleep(Duration::from_millis(2500)).await;
        server.handler.0.permits.add_permits(1);
    };
    assert_eq!(tokio::join!(call_method(&other_client, "wait", "slow"), release).0.unwrap(), "slow");
    writer.send("late").await.unwrap();
    assert_eq!(replies.next().await.unwrap().unwrap(), "late");

    writer.send(vec![0; 200_000]).await.unwrap();
    assert_eq!(replies.next().await.unwrap().unwrap_err().code(), Code::Unavailable);
}

#[tokio::test]
async fn a_drain_waits_for_an_open_stream() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let (mut writer, body) = Body::channel();
    let replies = client.send_call(Request::new("echo", body)).await.unwrap().body;
    let finish_late = async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        writer.send("late").await.unwrap();
        writer.finish();
        replies.into_bytes(100).await.unwrap()
    };
    assert_eq!(
        tokio::join!(server.server.shutdown(Duration::from_secs(600)), finish_late),
        (true, "late".into())
    );
}

#[tokio::test]
async fn one_call_downloads_to_a_path() {
    let directory = tempfile::tempdir().unwrap();
    let contents = [0, 10, 9_000_001].map(|len| generate_random_bytes(0, len));
    let service = Service::start(contents.iter().cloned().map(Into::into).collect()).await;
    let client = service.connect().await;
    let path = directory.path().join("file");
    for (index, content) in contents.iter().enumerate() {
        assert_eq!(client.download_stream(&index.to_string(), &path).await.unwrap(), content.len() as u64);
        assert!(std::fs::read(&path).unwrap() == *content);
        assert_eq!(Body::from(content.clone()).save_as(&path).await.unwrap(), content.len() as u64);
        assert!(std::fs::read(&path).unwrap() == *content);
    }
    assert!(matches!(client.download_stream("missing", &path).await.unwrap_err().cause, Cause::Refused(_)));
    let error = client.download_stream("2", path.with_file_name("missing").join("file")).await.unwrap_err();
    assert!(
        matches!(&error.cause, Cause::Disk { error, .. } if error.kind() == ErrorKind::NotFound),
        "{error}"
    );
    assert!(
        std::fs::read(&path).unwrap() == contents[2] && directory.path().read_dir().unwrap().count() == 1
    );
}

#[test]
fn slices_of_memory_and_of_files_match_those_of_a_vector() {
    let directory = tempfile::tempdir().unwrap();
    let content = generate_random_bytes(0, 8);
    for buffer in [content.clone().into(), create_file(&directory, "file", &content)] {
        let buffer = buffer.slice(2..).unwrap();
        for (start, end) in (0..8).flat_map(|start| (0..8).map(move |end| (start, end))) {
            let slice = buffer.slice(start as u64..end as u64).map(|slice| read_buffer(&slice));
            assert_eq!(slice.as_deref(), content[2..].get(start..end));
        }
        assert!(buffer.slice(..=u64::MAX).is_none());
    }
}

#[tokio::test]
async fn the_parts_of_a_vectored_item_arrive_as_one_item_unless_they_exceed_the_limit() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let content = Bytes::from(generate_random_bytes(0, 1 << 20));
    let mut random = fastrand::Rng::with_seed(1);
    let mut create_part =
        |max_len: usize| content.slice(random.usize(..4096)..).split_to(random.usize(..max_len));
    let mut items: Vec<Vec<_>> = (0..60)
        .map(|index| (0..index % 9).map(|part| create_part([2, 3000, 100_000][part % 3])).collect())
        .collect();
    let mut expected: Vec<_> = items.iter().map(|parts| Bytes::from(parts.concat())).collect();
    let oversized = vec![content.clone(), content.slice(..1)];
    expected.extend(oversized.clone());
    items.push(oversized);

    let body = Body::from_vectored_stream(stream::iter(items).map(Ok));
    let replies = client.send_call(Request::new("echo", body)).await.unwrap().body;
    assert!(replies.try_collect::<Vec<_>>().await.unwrap() == expected);
}

/// Some offsets make the sender pad the header.
#[tokio::test]
async fn a_large_body_arrives_from_any_offset_in_a_page() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let content = Bytes::from(generate_random_bytes(0, 50_000));
    for offset in (0..4096).step_by(15) {
        let body = content.slice(offset..);
        assert!(client.send_rpc(body.clone()).await.unwrap() == body, "offset {offset}");
        assert!(call_method(&client, "echo", body.clone()).await.unwrap() == body, "offset {offset}");
    }
}
