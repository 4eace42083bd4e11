//! Servers and clients on Unix sockets.

use std::io::ErrorKind;
use std::os::unix::net::UnixListener;

use croupier_tests::calls::{CallHandler, assert_extensions_work};
use croupier_tests::outputs::generate_random_bytes;
use croupier_transport::{Cause, ManagedBuffer, PeerAddr, TransportContext};

use crate::service::create_file;

#[tokio::test]
async fn every_kind_of_request_works_over_a_unix_socket() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let handler = CallHandler::new(create_file(&directory, "file", &generate_random_bytes(0, 9_000_001)));
    let context = TransportContext::default();
    let prototype = handler.clone();
    let server = context.server().bind_unix(&path, move |_| prototype.clone()).await.unwrap();
    assert_eq!(server.peer_addr(), PeerAddr::unix(&path));

    assert_extensions_work(&context.client_factory().client(&server.peer_addr()).await.unwrap(), &handler)
        .await;
    assert_eq!(context.metrics().bytes_sendfile > 0, cfg!(target_os = "linux"));
    drop(server);
    let error = context.client_factory().connect(&PeerAddr::unix(&path)).await.unwrap_err();
    assert!(
        matches!(error.cause, Cause::Connect(_)) && error.to_string().contains("unix:/") && !path.exists()
    );
}

#[tokio::test]
async fn only_the_socket_of_an_ended_server_is_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let context = TransportContext::default();
    let bind =
        async || context.server().bind_unix(&path, |_| CallHandler::new(ManagedBuffer::default())).await;

    std::fs::write(&path, "data").unwrap();
    assert_eq!(bind().await.unwrap_err().kind(), ErrorKind::AddrInUse);
    std::fs::remove_file(&path).unwrap();
    drop(UnixListener::bind(&path).unwrap());
    let server = bind().await.unwrap();
    assert_eq!(bind().await.unwrap_err().kind(), ErrorKind::AddrInUse);
    let client = context.client_factory().connect(&server.peer_addr()).await.unwrap();
    assert_eq!(client.send_rpc("alive").await.unwrap(), "alive");
}

#[tokio::test]
async fn a_listener_of_the_caller_is_served_and_keeps_its_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let context = TransportContext::default();
    let listener = UnixListener::bind(&path).unwrap();
    let server =
        context.server().serve_unix_listener(listener, |_| CallHandler::new(ManagedBuffer::default()));
    let server = server.await.unwrap();
    let client = context.client_factory().connect(&server.peer_addr()).await.unwrap();
    assert_eq!(client.send_rpc("hi").await.unwrap(), "hi");
    drop(server);
    assert!(path.exists());
}
