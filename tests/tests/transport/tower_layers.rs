//! tower's layers around a client and around a served service.

use std::sync::Arc;
use std::time::Duration;

use croupier_faults::leaks::eventually;
use croupier_tests::calls::{CallServer, call_method};
use croupier_transport::{
    Code, Request, Response, ServiceHandler, Status, TransportClient, TransportContext, TransportServer,
};
use futures::future::try_join_all;
use tokio::sync::Semaphore;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};

async fn serve<S>(service: S) -> (TransportServer, TransportClient)
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
{
    let context = TransportContext::default();
    let server =
        context.server().bind("127.0.0.1:0", move |_| ServiceHandler::new(service.clone())).await.unwrap();
    let client = context.client_factory().connect(&server.peer_addr()).await.unwrap();
    (server, client)
}

#[tokio::test]
async fn layers_on_a_client_add_metadata_limit_calls_and_cancel_them() {
    let server = CallServer::start().await;
    let client = ServiceBuilder::new()
        .concurrency_limit(3)
        .map_request(|request: Request| request.with_metadata("trace-id", "4bf9"))
        .service(server.connect().await);
    let release = async {
        for _ in 0..3 {
            server.handler.wait_for_active_count(3).await;
            server.handler.0.permits.add_permits(1);
        }
        server.handler.0.permits.add_permits(7);
    };
    let calls = try_join_all((0..10).map(|_| client.clone().oneshot(Request::new("wait", ""))));
    for response in tokio::join!(calls, release).0.unwrap() {
        assert_eq!(response.metadata.get("trace-id").unwrap(), "4bf9");
    }

    let client = ServiceBuilder::new().timeout(Duration::from_millis(200)).service(client);
    assert!(
        client.oneshot(Request::new("wait", "")).await.unwrap_err().is::<tower::timeout::error::Elapsed>()
    );
    eventually("the call is cancelled", || server.context.metrics().requests_cancelled == 1).await;
}

#[tokio::test]
async fn errors_of_a_served_service_and_its_layers_become_status_codes() {
    let handle = async |request: Request| -> Result<Response, BoxError> {
        match &*request.method {
            "slow" => std::future::pending().await,
            "status" => Err(Status::new(Code::PermissionDenied, "denied").into()),
            "io" => Ok(Response::new(std::fs::read("/no/such/file")?)),
            "other" => Err("any error".into()),
            _ => Ok(Response::new(request.body)),
        }
    };
    let (_server, client) =
        serve(ServiceBuilder::new().timeout(Duration::from_millis(50)).service_fn(handle)).await;
    let cases = [
        ("slow", Code::DeadlineExceeded),
        ("status", Code::PermissionDenied),
        ("io", Code::NotFound),
        ("other", Code::Unknown),
    ];
    for (method, code) in cases {
        assert_eq!(call_method(&client, method, "").await.unwrap_err().code(), code);
    }
    assert_eq!(call_method(&client, "echo", "body").await.unwrap(), "body");
}

#[tokio::test]
async fn a_served_service_sheds_load_at_its_limit() {
    let permits = Arc::new(Semaphore::new(0));
    let waiting_permits = permits.clone();
    let wait = service_fn(move |_: Request| {
        let permits = waiting_permits.clone();
        async move { permits.acquire().await.map(|_| Response::default()) }
    });
    let (_server, client) = serve(ServiceBuilder::new().load_shed().concurrency_limit(1).service(wait)).await;
    let call_again = async {
        assert_eq!(call_method(&client, "second", "").await.unwrap_err().code(), Code::ResourceExhausted);
        permits.add_permits(1);
    };
    tokio::join!(biased; call_method(&client, "first", ""), call_again).0.unwrap();
}
