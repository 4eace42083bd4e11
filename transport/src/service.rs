//! A client as a [`tower`] service, and a service as a handler.

use std::io;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;
use tower::load_shed::error::Overloaded;
use tower::timeout::error::Elapsed;
use tower::{BoxError, Service};

use crate::call::{Request, Response};
use crate::client::TransportClient;
use crate::error::TransportError;
use crate::handler::{Failure, Reply, RpcHandler};
use crate::status::{Code, Status};

/// Calls [`send_call`](TransportClient::send_call). It is always ready: a call waits in its future, where a timeout
/// layer can cancel it.
impl Service<Request> for TransportClient {
    type Response = Response;
    type Error = TransportError;
    type Future = BoxFuture<'static, Result<Response, TransportError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let client = self.clone();
        async move { client.send_call(request).await }.boxed()
    }
}

/// Handles calls with a [`tower::Service`]. Each call waits for the readiness of its own clone of the service.
///
/// The first error in the chain of sources that has a code selects the status: a [`Status`], a [`Failure`], a
/// [`TransportError`], an [`io::Error`], or the error of tower's timeout or load-shedding layer.
///
/// ```
/// use std::time::Duration;
/// use croupier_transport::{Request, Response, ServiceHandler, Status, TransportContext};
/// use tower::{ServiceBuilder, ServiceExt};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), tower::BoxError> {
/// let echo = async |request: Request| Ok::<_, Status>(Response::new(request.body));
/// let service = ServiceBuilder::new().timeout(Duration::from_secs(5)).service_fn(echo);
/// let context = TransportContext::default();
/// let server = context.server().bind("127.0.0.1:0", move |_| ServiceHandler::new(service.clone())).await?;
///
/// let client = context.client_factory().client(&server.peer_addr()).await?;
/// let response = client.oneshot(Request::new("echo", "hello")).await?;
/// assert_eq!(response.body.into_bytes(100).await?, "hello");
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct ServiceHandler<S>(S);

impl<S> ServiceHandler<S> {
    /// Creates a handler that passes every call to `service`.
    pub fn new(service: S) -> Self {
        Self(service)
    }
}

impl<S> RpcHandler for ServiceHandler<S>
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
{
    fn receive_call(&mut self, request: Request) -> Reply<Response> {
        let mut service = self.0.clone();
        Reply::later(async move {
            std::future::poll_fn(|cx| service.poll_ready(cx).map_err(to_failure)).await?;
            service.call(request).await.map_err(to_failure)
        })
    }
}

fn to_failure(error: impl Into<BoxError>) -> Failure {
    let error: BoxError = error.into();
    let mut sources = std::iter::successors(Some(&*error as &dyn std::error::Error), |error| error.source());
    sources.find_map(to_known_failure).unwrap_or_else(|| Status::new(Code::Unknown, &error).into())
}

fn to_known_failure(error: &(dyn std::error::Error + 'static)) -> Option<Failure> {
    let to_status = |code| Some(Status::new(code, error).into());
    if let Some(status) = error.downcast_ref::<Status>() {
        Some(status.clone().into())
    } else if let Some(error) = error.downcast_ref::<TransportError>() {
        Some(error.clone().into())
    } else if let Some(error) = error.downcast_ref::<io::Error>() {
        error.get_ref().and_then(|inner| to_known_failure(inner)).or_else(|| to_status(error.kind().into()))
    } else if error.is::<Elapsed>() {
        to_status(Code::DeadlineExceeded)
    } else if error.is::<Overloaded>() {
        to_status(Code::ResourceExhausted)
    } else {
        error.downcast_ref::<Failure>().cloned()
    }
}
