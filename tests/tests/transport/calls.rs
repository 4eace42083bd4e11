//! Calls: methods, metadata, status codes, deadlines, panics, concurrency and their measurement.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use croupier_tests::calls::{CallServer, call_method};
use croupier_tests::outputs::{generate_random_bytes, read_buffer};
use croupier_transport::{Cause, Code, ManagedBuffer, Request, TransportConfig, TransportContext};
use futures::StreamExt;
use futures::future::try_join_all;

use crate::log::Log;

const SHORT_TIMEOUT: Duration = Duration::from_millis(100);

#[tokio::test]
async fn a_call_carries_its_metadata_and_a_body_of_any_length() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    for len in [0, 1, 4095, 4096, 1 << 20, (1 << 20) + 1, 32 << 20, (32 << 20) + 1] {
        let content = generate_random_bytes(0, len);
        let request =
            Request::new("echo", content.clone()).with_metadata("key", "old").with_metadata("key", "new");
        let response = client.send_call(request.with_metadata("binary", vec![0, 255])).await.unwrap();
        let entries: Vec<_> = response.metadata.iter().map(|(key, value)| (key, value.to_vec())).collect();
        assert_eq!(entries, [("key", b"new".to_vec()), ("binary", vec![0, 255])]);
        assert!(response.body.into_bytes(len).await.unwrap() == content, "length {len}");
    }
}

#[tokio::test]
async fn oversized_metadata_and_bodies_fail_only_their_call() {
    let config = TransportConfig { max_message_len: 1000, ..Default::default() };
    let server = CallServer::start_with(config, ManagedBuffer::default(), |builder| builder).await;
    let client = server.connect().await;
    let error =
        client.send_call(Request::new("echo", "").with_metadata("key", vec![0; 65_536])).await.unwrap_err();
    assert!(matches!(error.cause, Cause::MetadataTooLarge { count: 1, .. }));
    for len in [1001, 2 << 20] {
        assert_eq!(
            call_method(&client, "echo", vec![0; len]).await.unwrap_err().code(),
            Code::ResourceExhausted
        );
    }
    let response = client.send_call(Request::new("generate", "")).await.unwrap();
    assert_eq!(response.body.into_bytes(100).await.unwrap_err().code(), Code::ResourceExhausted);
    assert_eq!(call_method(&client, "echo", "alive").await.unwrap(), "alive");
}

#[tokio::test]
async fn errors_carry_status_codes() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let error = client.send_call(Request::new("open", "/no/such/file")).await.unwrap_err();
    assert!(error.code() == Code::NotFound && !error.cause.is_transient());
    assert!(error.to_string().contains("No such file"), "{error}");
    assert_eq!(call_method(&client, "missing", "").await.unwrap_err().code(), Code::Unimplemented);
    assert_eq!(client.upload("meta", "body".into()).await.unwrap_err().code(), Code::Unknown);
    drop(server);
    assert_eq!(client.send_rpc("wait").await.unwrap_err().code(), Code::Unavailable);
}

#[tokio::test]
async fn a_panic_fails_only_its_own_request_is_counted_and_is_not_transient() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let panic_in_each_way = async {
        server.handler.wait_for_active_count(1).await;
        for name in ["panic", "panic-later"] {
            let errors = [
                client.send_rpc(name).await.unwrap_err(),
                client.send_call(Request::new(name, "")).await.unwrap_err(),
                client.fetch_stream(name).await.unwrap_err(),
            ];
            for error in errors {
                assert!(error.code() == Code::Internal && !error.cause.is_transient(), "{error}");
                assert!(!error.to_string().contains("requested"), "{error}");
            }
        }
        let items: Vec<_> =
            client.send_call(Request::new("panic-body", "")).await.unwrap().body.collect().await;
        assert!(
            matches!(&items[..], [Ok(first), Err(status)] if first == "first" && status.code() == Code::Internal)
        );
        client.send_one_way("panic").await.unwrap();
        server.handler.0.permits.add_permits(1);
    };
    assert_eq!(tokio::join!(client.send_rpc("wait"), panic_in_each_way).0.unwrap(), "wait");
    assert_eq!(client.send_rpc("alive").await.unwrap(), "alive");
    let metrics = server.context.metrics();
    assert_eq!((metrics.handler_panics, metrics.connections_failed), (8, 0));
}

#[tokio::test]
async fn a_deadline_fails_and_cancels_every_kind_of_request() {
    let server = CallServer::start().await;
    let connection = server.connect().await;
    let client = connection.with_timeout(SHORT_TIMEOUT);
    let errors = [
        client.send_rpc("wait").await.unwrap_err(),
        client.fetch_stream("wait").await.unwrap_err(),
        client.send_call(Request::new("wait", "")).await.unwrap_err(),
        connection.send_call(Request::new("wait", "").with_timeout(SHORT_TIMEOUT)).await.unwrap_err(),
    ];
    for error in errors {
        assert!(error.code() == Code::DeadlineExceeded && !error.cause.is_transient(), "{error}");
    }
    server.handler.wait_for_active_count(0).await;
    assert_eq!(connection.with_timeout(Duration::MAX).send_rpc("alive").await.unwrap(), "alive");
}

#[tokio::test]
async fn a_deadline_reaches_the_handler_and_ends_a_body_that_is_not_read() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let remaining =
        call_method(&client.with_timeout(Duration::from_secs(600)), "deadline", "").await.unwrap();
    assert!((540_000..=600_000).contains(&str::from_utf8(&remaining).unwrap().parse::<u32>().unwrap()));

    let response =
        client.send_call(Request::new("generate", "").with_timeout(Duration::from_secs(2))).await.unwrap();
    server.handler.wait_for_active_count(0).await;
    assert_eq!(response.body.into_bytes(usize::MAX).await.unwrap_err().code(), Code::DeadlineExceeded);
}

#[tokio::test]
async fn the_default_limit_runs_a_thousand_calls_of_one_connection_at_once() {
    let server = CallServer::start().await;
    let client = server.connect().await;
    let release = async {
        server.handler.wait_for_active_count(1024).await;
        assert_eq!(read_buffer(&server.connect().await.fetch_stream("other").await.unwrap()), b"other");
        server.handler.wait_for_active_count(1024).await;
        server.handler.0.permits.add_permits(3000);
    };
    let (responses, ()) = tokio::join!(try_join_all((0..3000).map(|_| client.send_rpc("wait"))), release);
    assert_eq!(responses.unwrap().len(), 3000);
}

#[tokio::test]
async fn a_small_memory_budget_lowers_the_concurrency_limit() {
    const LIMIT: usize = 1 << 20;
    let config = TransportConfig { server_memory_limit: LIMIT, ..Default::default() };
    let server = CallServer::start_with(config, ManagedBuffer::default(), |builder| builder).await;
    let client = server.connect().await;
    let release = async {
        for _ in 0..300 {
            server.handler.0.permits.add_permits(10);
            tokio::time::sleep(Duration::from_millis(1)).await;
            assert!(server.handler.0.active_count.load(SeqCst) <= 16);
            assert!(server.server.monitor().memory_used() <= LIMIT);
        }
    };
    tokio::join!(try_join_all((0..3000).map(|_| client.send_rpc("wait"))), release).0.unwrap();
}

#[tokio::test]
async fn each_request_has_a_span_and_a_latency() {
    let log = Log::default();
    let _guards = log.capture(tracing::Level::TRACE);
    let server = CallServer::start().await;
    let client = server.connect().await;
    let delay = async {
        server.handler.wait_for_active_count(1).await;
        tokio::time::sleep(SHORT_TIMEOUT).await;
        server.handler.0.permits.add_permits(1);
    };
    tokio::join!(call_method(&client, "wait", ""), delay).0.unwrap();
    call_method(&client, "two\nlines", "").await.unwrap_err();
    client.send_rpc("rpc").await.unwrap();
    client.fetch_streams(vec!["name".to_owned()], TransportContext::default()).await.count().await;

    let latency = server.context.metrics().request_latency;
    assert!(latency.count() == 4 && latency.sum() >= SHORT_TIMEOUT, "{latency:?}");
    let text = log.take_text();
    let lines: Vec<_> = text.lines().filter(|line| line.contains("completed a request")).collect();
    let expected = [
        r#""call" name=wait"#,
        r#""call" name=two\nlines code=Unimplemented"#,
        r#""rpc""#,
        r#""stream" name=name"#,
    ];
    assert_eq!(lines.len(), expected.len(), "{text}");
    for (line, fields) in lines.iter().zip(expected) {
        assert!(line.contains(&format!("request{{kind={fields} latency_micros=")), "{line}");
    }
}
