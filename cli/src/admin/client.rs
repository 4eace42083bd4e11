//! Sends one request to a service's admin endpoint.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use croupier_transport::PeerAddr;
use croupier_transport::security::Secret;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::http1;
use hyper::header::{AUTHORIZATION, HOST, HeaderValue};
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// More than a list of the maximum number of executors.
const MAX_RESPONSE_LEN: usize = 256 << 20;

pub(super) struct AdminClient {
    pub(super) address: PeerAddr,
    /// Covers the connection, the request and the response.
    pub(super) timeout: Duration,
}

impl AdminClient {
    /// Sends `method path`, with `secret` as the bearer token. Blocks the thread.
    pub(super) fn send_request(
        &self,
        method: Method,
        path: &str,
        secret: Option<&Secret>,
    ) -> Result<Response<Bytes>> {
        let mut request = Request::builder().method(method).uri(path).header(HOST, self.address.to_string());
        if let Some(secret) = secret {
            let credentials = HeaderValue::try_from(format!("Bearer {}", secret.expose()));
            request =
                request.header(AUTHORIZATION, credentials.context("the secret is not a valid HTTP header")?);
        }
        let request = request.body(Empty::new())?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime
            .block_on(async { tokio::time::timeout(self.timeout, self.exchange_messages(request)).await });
        // A name lookup may still be blocking a thread.
        runtime.shutdown_background();
        result.map_err(|_| anyhow!("{} did not respond within {:?}", self.address, self.timeout))?
    }

    async fn exchange_messages(&self, request: Request<Empty<Bytes>>) -> Result<Response<Bytes>> {
        let address = &self.address;
        let connect =
            tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect((address.host(), address.port())));
        let stream = async { anyhow::Ok(connect.await??) }.await;
        let stream =
            stream.with_context(|| format!("cannot connect to the admin endpoint at {address} (--admin)"))?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let response = sender.send_request(request).await.with_context(|| {
            format!("no HTTP response from {address}: pass the admin port, which is 7338 by default")
        })?;
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_LEN).collect().await;
        let body = body.map_err(|error| anyhow!("cannot read the response of {address}: {error}"))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}
