//! Which peers authenticate, and the errors that the others receive.

use std::time::Duration;

use croupier_transport::protocol::{Frame, Message};
use croupier_transport::security::{AuthClient, AuthServer, Mechanism, Secret};
use croupier_transport::{TransportConfig, TransportContext, TransportServer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn a_connection_belongs_to_the_application_that_authenticated() {
    for mechanism in KEY_EXCHANGES.into_iter().chain([Mechanism::Sasl]) {
        let server = start_echo_server(create_auth_server(mechanism)).await;
        assert_eq!(
            get_identity(&create_factory(create_auth_client(mechanism)), &server.peer_addr()).await.unwrap(),
            "app"
        );
    }
}

#[tokio::test]
async fn each_application_needs_its_own_secret() {
    for mechanism in [Mechanism::Sasl, GCM] {
        let secrets = |app: &str| match app {
            "a" | "b" => Some(Secret::new(format!("secret of {app}"))),
            "blank" => Some(Secret::new("")),
            _ => None,
        };
        let server = start_echo_server(
            TransportContext::default().server().bootstrap(AuthServer::new(secrets, mechanism)),
        )
        .await;
        let authenticate_as = async |app, secret| {
            get_identity(
                &create_factory(AuthClient::new(app, Secret::new(secret), mechanism)),
                &server.peer_addr(),
            )
            .await
        };
        assert_eq!(authenticate_as("b", "secret of b").await.unwrap(), "b");
        for (app, secret) in [("b", "secret of a"), ("c", "secret of a"), ("c", ""), ("blank", "")] {
            assert_handshake_failure(authenticate_as(app, secret).await, "wrong secret");
        }
    }
}

#[tokio::test]
async fn a_wrong_secret_is_reported_on_both_sides_and_is_not_transient() {
    let logs = Logs::capture();
    for mechanism in KEY_EXCHANGES.into_iter().chain([Mechanism::Sasl, GCM_WITH_FALLBACK]) {
        let server = start_echo_server(create_auth_server(mechanism)).await;
        let client = AuthClient::new("app\nforged line", Secret::new(format!("{SECRET}!")), mechanism);
        let result = get_identity(&create_factory(client), &server.peer_addr()).await;
        assert_handshake_failure(result, "wrong secret");
        logs.wait_for_line(r"application app\nforged line: wrong secret").await;
    }
}

#[tokio::test]
async fn a_client_without_a_secret_receives_an_authentication_error() {
    for mechanism in [Mechanism::Sasl, GCM] {
        let server = start_echo_server(create_auth_server(mechanism)).await;
        for len in [0, 100, 1 << 20] {
            let client =
                TransportContext::default().client_factory().connect(&server.peer_addr()).await.unwrap();
            assert_error_contains(client.send_rpc(vec![9; len]).await, "spark.authenticate");
        }
    }
}

#[tokio::test]
async fn no_chunk_is_served_before_authentication() {
    let logs = Logs::capture();
    let server = start_echo_server(create_auth_server(Mechanism::Sasl)).await;
    let client = TransportContext::default().client_factory().connect(&server.peer_addr()).await.unwrap();
    client.fetch_chunk(croupier_transport::protocol::ChunkId { stream: 0, index: 10 }).await.unwrap_err();
    logs.wait_for_line("before it authenticated").await;
}

#[tokio::test]
async fn a_client_with_a_secret_rejects_a_server_without_one() {
    let server = start_echo_server(TransportContext::default().server()).await;
    for mechanism in [Mechanism::Sasl, GCM] {
        let error = get_identity(&create_factory(create_auth_client(mechanism)), &server.peer_addr())
            .await
            .unwrap_err();
        assert!(error.to_string().contains("the handshake failed"), "{error}");
    }
}

#[tokio::test]
async fn the_fallback_to_sasl_happens_only_if_enabled() {
    let logs = Logs::capture();
    let connect = async |server_side, client| {
        let server = start_echo_server(create_auth_server(server_side)).await;
        get_identity(&create_factory(create_auth_client(client)), &server.peer_addr()).await
    };
    assert_eq!(connect(GCM_WITH_FALLBACK, Mechanism::Sasl).await.unwrap(), "app");
    assert_eq!(connect(Mechanism::Sasl, GCM_WITH_FALLBACK).await.unwrap(), "app");
    logs.wait_for_line("not encrypted").await;
    assert_handshake_failure(connect(GCM, Mechanism::Sasl).await, "requires encryption");
    assert_handshake_failure(connect(Mechanism::Sasl, GCM).await, "offers only SASL");
}

#[tokio::test]
async fn mismatched_ciphers_and_versions_are_reported_on_both_sides() {
    let logs = Logs::capture();
    for server_side in KEY_EXCHANGES {
        let server = start_echo_server(create_auth_server(server_side)).await;
        for client_side in KEY_EXCHANGES.into_iter().filter(|&other| other != server_side) {
            assert_error_contains(
                get_identity(&create_factory(create_auth_client(client_side)), &server.peer_addr()).await,
                "spark.network.crypto.cipher",
            );
            logs.wait_for_line("settings differ").await;
        }
    }
}

/// Returns the bytes that the client and the server send in one successful handshake.
async fn record_handshake(
    server: &TransportServer,
    mechanism: Mechanism,
    round_count: usize,
) -> (Vec<u8>, Vec<u8>) {
    let mut upstream = TcpStream::connect(server.local_addr()).await.unwrap();
    let (address, relay) = start_mock_peer(async move |mut client| {
        let mut requests = Vec::new();
        let mut replies = Vec::new();
        for _ in 0..round_count {
            let request = read_length_prefixed(&mut client).await;
            upstream.write_all(&request).await.unwrap();
            let reply = read_length_prefixed(&mut upstream).await;
            client.write_all(&reply).await.unwrap();
            requests.extend(request);
            replies.extend(reply);
        }
        (requests, replies)
    })
    .await;
    create_factory(create_auth_client(mechanism)).connect(&address).await.unwrap();
    relay.await.unwrap()
}

#[tokio::test]
async fn a_replayed_handshake_is_rejected_by_either_side() {
    let logs = Logs::capture();
    for (mechanism, round_count) in [(Mechanism::Sasl, 2), (GCM, 1), (CTR, 1)] {
        let server = start_echo_server(create_auth_server(mechanism)).await;
        let (requests, replies) = record_handshake(&server, mechanism, round_count).await;
        assert!(!String::from_utf8_lossy(&[&requests[..], &replies].concat()).contains(SECRET));

        let mut replayer = TcpStream::connect(server.local_addr()).await.unwrap();
        let request = Frame::new(Message::RpcRequest { request_id: 9 }, "echo me").to_vec();
        replayer.write_all(&[requests, request].concat()).await.unwrap();
        let mut response = Vec::new();
        replayer.read_to_end(&mut response).await.unwrap();
        drop(replayer);
        let response = String::from_utf8_lossy(&response);
        assert!(response.contains("was replayed") && !response.contains("echo me"), "{response}");
        logs.wait_for_line("was replayed").await;

        let (address, _mock) = start_mock_peer(async move |mut client| {
            client.write_all(&replies).await.unwrap();
            client
        })
        .await;
        assert_error_contains(
            create_factory(create_auth_client(mechanism)).connect(&address).await,
            "was replayed",
        );
    }
}

#[tokio::test]
async fn unauthenticated_connections_are_limited_and_time_out() {
    let logs = Logs::capture();
    // The two valid handshakes must also complete within this timeout, even on a loaded machine.
    let handshake_timeout = Duration::from_secs(3);
    let context = TransportContext::new(TransportConfig {
        max_connections: 8,
        handshake_timeout,
        ..Default::default()
    });
    let server =
        start_echo_server(context.server().bootstrap(AuthServer::new(Secret::new(SECRET), GCM))).await;
    let authenticated = create_factory(create_auth_client(GCM)).connect(&server.peer_addr()).await.unwrap();
    let mut idle_sockets = Vec::new();
    for _ in 0..4 {
        idle_sockets.push(TcpStream::connect(server.local_addr()).await.unwrap());
    }
    assert_eq!(authenticated.send_rpc("").await.unwrap(), "app");
    // Until one times out, they are limited to a quarter of `max_connections`.
    let metrics = context.metrics();
    assert!(metrics.connections_opened - metrics.connections_failed <= 3, "{metrics:?}");
    for mut socket in idle_sockets {
        assert_eq!(socket.read(&mut [0]).await.unwrap(), 0);
    }
    logs.wait_for_line("timed out").await;
    assert_eq!(
        get_identity(&create_factory(create_auth_client(GCM)), &server.peer_addr()).await.unwrap(),
        "app"
    );
}

#[test]
fn debug_output_shows_no_secret() {
    let output = format!(
        "{:?} {:#?} {:#?}",
        Secret::new(SECRET),
        create_auth_server(GCM),
        create_factory(create_auth_client(GCM))
    );
    assert!(
        output.contains("AuthServer") && output.contains("AuthClient") && !output.contains(SECRET),
        "{output}"
    );
}

#[test]
fn a_secret_matches_only_itself() {
    let secret = Secret::new(SECRET);
    assert!(secret.matches(SECRET));
    assert!(!secret.matches("") && !secret.matches(&SECRET[1..]) && !secret.matches(format!("{SECRET}\0")));
    assert!(Secret::from_file_contents(b"key\n").matches("a2V5Cg=="));
}
