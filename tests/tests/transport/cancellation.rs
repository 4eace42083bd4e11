//! Dropped calls, downloads and uploads.

use std::time::Duration;

use bytes::Bytes;
use croupier_faults::leaks::{assert_none_under, eventually};
use croupier_faults::{BadDisk, Fault, Harm, Proxy};
use croupier_tests::calls::{CallServer, call_method};
use croupier_tests::outputs::read_buffer;
use croupier_transport::{Body, Placement, Request, TransportConfig, TransportContext};
use futures::StreamExt;
use futures::future::join_all;

use crate::service::{GIB, MIB, Service, create_sparse_file, get_sent_bytes};

#[tokio::test]
async fn abandoned_long_polls_are_cancelled_and_free_their_connection() {
    // More than the server's limit, its backlog and the requests that it reads; then more bytes than it reads.
    for (limit, count, request_len) in [(32, 32, 4), (32, 5000, 4), (1024, 5000, 4), (8, 100, MIB as usize)] {
        let config = TransportConfig { max_concurrent_calls: limit, ..Default::default() };
        let server = CallServer::start_with(config, Default::default(), |builder| builder).await;
        let client = server.connect().await;
        let request = Bytes::from("wait".repeat(request_len / 4));
        tokio::select! {
            _ = join_all((0..count).map(|_| client.send_rpc(request.clone()))) => panic!("a long poll completed"),
            () = server.handler.wait_for_active_count(limit as u64) => {}
        }
        assert_eq!(client.send_rpc("alive").await.unwrap(), "alive");
        server.handler.wait_for_active_count(0).await;
        assert!(server.context.metrics().requests_cancelled >= limit as u64);
    }
}

#[tokio::test]
async fn a_call_that_is_dropped_before_the_negotiation_ends_is_cancelled() {
    let server = CallServer::start().await;
    let stall = Harm::Stall(Duration::from_millis(300));
    let proxy = Proxy::once(server.server.peer_addr(), Fault::to_client(0, stall)).await;
    let client = TransportContext::default().client_factory().connect(&proxy.peer_addr()).await.unwrap();
    tokio::select! {
        _ = client.send_rpc("wait") => panic!("a long poll completed"),
        () = server.handler.wait_for_active_count(1) => {}
    }
    server.handler.wait_for_active_count(0).await;
    assert!(client.is_active());
}

#[tokio::test]
async fn the_calls_of_a_client_that_disappears_are_cancelled() {
    let server = CallServer::start().await;
    let proxy = Proxy::start(server.server.peer_addr(), |_| Vec::new()).await;
    let client = TransportContext::default().client_factory().connect(&proxy.peer_addr()).await.unwrap();
    let (_writer, body) = Body::channel();
    let disconnect = async {
        server.handler.wait_for_active_count(2).await;
        drop(proxy);
    };
    let (rpc, call, ()) =
        tokio::join!(client.send_rpc("wait"), call_method(&client, "length", body), disconnect);
    assert!(rpc.is_err() && call.is_err());
    server.handler.wait_for_active_count(0).await;
}

#[tokio::test]
async fn a_dropped_download_is_not_sent_in_full() {
    let directory = tempfile::tempdir().unwrap();
    let output_directory = tempfile::tempdir().unwrap();
    let service = Service::start(vec![create_sparse_file(&directory, GIB)]).await;
    let client = service.connect().await;
    tokio::select! {
        _ = client.download_stream("0", output_directory.path().join("file")) => panic!("the download completed"),
        () = eventually("a part has arrived", || service.context.metrics().bytes_received_to_disk > MIB) => {}
    }
    assert_none_under(output_directory.path()).await;
    assert_eq!(client.send_rpc("alive").await.unwrap(), "alive");
    drop(client);
    eventually("both ends close", || service.context.metrics().connections_active == 0).await;
    assert!(get_sent_bytes(&service.context) < GIB / 4);
}

#[tokio::test]
async fn a_dropped_fetch_of_many_chunks_is_not_sent_in_full() {
    let directory = tempfile::tempdir().unwrap();
    for chunk_len in [MIB / 2, 8 * MIB] {
        let count = GIB / chunk_len;
        let service = Service::start(vec![create_sparse_file(&directory, chunk_len); count as usize]).await;
        let client = service.connect().await;
        let mut replies = client.fetch_chunks(1, 0..count as i32, |_, _| Placement::Memory).await;
        replies.next().await.unwrap().1.unwrap();
        drop(replies);
        // Chunks are served in order, so this one follows all the cancelled ones.
        let mut next = client.fetch_chunks(1, -1..0, |_, _| Placement::Memory).await;
        next.next().await.unwrap().1.unwrap_err();
        assert!(
            get_sent_bytes(&service.context) < GIB / 4 && service.context.metrics().requests_cancelled > 0
        );
    }
}

#[tokio::test]
async fn a_dropped_or_rejected_upload_is_not_sent_in_full() {
    let directory = tempfile::tempdir().unwrap();
    let file = create_sparse_file(&directory, GIB);
    let service = Service::start(vec![]).await;
    let client = service.connect().await;
    client.upload("rejected", file.clone()).await.unwrap_err();
    assert_eq!(get_sent_bytes(&service.context), 0);
    tokio::select! {
        _ = client.upload("disk", file) => panic!("the upload completed"),
        () = eventually("a part has arrived", || service.context.metrics().bytes_received_to_disk > MIB) => {}
    }
    eventually("the upload is cancelled", || service.context.metrics().requests_cancelled == 1).await;
    assert_eq!(client.send_rpc("alive").await.unwrap(), "alive");
    assert!(get_sent_bytes(&service.context) < GIB / 4 && service.server.monitor().memory_used() == 0);
}

#[tokio::test]
async fn dropping_either_end_of_a_stream_stops_the_other() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let mut body = client.send_call(Request::new("generate", "")).await.unwrap().body;
    body.next().await.unwrap().unwrap();
    drop(body);
    server.handler.wait_for_active_count(0).await;

    // This method ignores its request.
    let (mut writer, body) = Body::channel();
    call_method(&client, "deadline", body).await.unwrap();
    while writer.send("item").await.is_ok() {}
}

#[tokio::test]
async fn slow_streams_hold_up_no_other_fetch() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let fetch_others = async {
        server.handler.wait_for_active_count(100).await;
        assert_eq!(read_buffer(&client.fetch_stream("other").await.unwrap()), b"other");
    };
    tokio::select! {
        _ = join_all((0..100).map(|_| client.fetch_stream("wait"))) => panic!("a slow stream completed"),
        () = fetch_others => {}
    }
    server.handler.wait_for_active_count(0).await;
}

#[tokio::test]
async fn small_calls_pass_a_download_and_an_upload_that_wait_for_a_disk() {
    let directory = tempfile::tempdir().unwrap();
    let output_directory = tempfile::tempdir().unwrap();
    let file = create_sparse_file(&directory, 64 * MIB);
    let service = Service::start(vec![file.clone(), "small".into()]).await;
    let client = service.connect().await;
    let call_during_transfers = async {
        eventually("both have begun", || service.context.metrics().bytes_received_to_disk > 2 * MIB).await;
        let _disks = [BadDisk::stuck(directory.path()), BadDisk::stuck(output_directory.path())];
        for _ in 0..100 {
            assert_eq!(client.send_rpc("small").await.unwrap(), "small");
            assert_eq!(read_buffer(&client.fetch_stream("1").await.unwrap()), b"small");
        }
        assert!(get_sent_bytes(&service.context) < 128 * MIB);
    };
    let download = client.download_stream("0", output_directory.path().join("file"));
    let (downloaded_len, upload, ()) =
        tokio::join!(download, client.upload("length", file), call_during_transfers);
    assert_eq!((downloaded_len.unwrap(), upload.unwrap()), (64 * MIB, (64 * MIB).to_string().into()));
}
