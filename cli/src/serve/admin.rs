//! The admin endpoint: health, metrics, and the listing and removal of applications, over HTTP.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use croupier_transport::security::Secret;
use croupier_transport::{PeerAddr, ServerHealthError};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use percent_encoding::percent_decode_str;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::http::{Response, add_header, build_text_response};
use super::service::Service;
use super::{apps, metrics, secrets};

pub(super) const MAX_CONNECTIONS: usize = 16;
const MAX_HEAD_LEN: usize = 128 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
/// Covers the request and the response. A removal that takes longer continues in the background.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(120);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
/// The server is unhealthy if it cannot accept, or a network thread does not respond, for this long.
const SERVER_HEALTH_TIMEOUT: Duration = Duration::from_secs(5);

struct Admin {
    service: Arc<Service>,
    secret: Option<Secret>,
}

/// Serves `address` until the runtime stops, and returns the bound address. `secret` authorizes changes.
pub(super) async fn start_endpoint(
    address: &PeerAddr,
    service: Arc<Service>,
    secret: Option<Secret>,
) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((address.host(), address.port())).await?;
    let address = listener.local_addr()?;
    tokio::spawn(Arc::new(Admin { service, secret }).accept_connections(listener));
    Ok(address)
}

impl Admin {
    async fn accept_connections(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, peer)) => {
                        let connection = self.clone().serve_connection(stream, peer);
                        connections.spawn(tokio::time::timeout(CONNECTION_TIMEOUT, connection));
                    }
                    Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
                },
            }
        }
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream, peer: SocketAddr) {
        let handler = service_fn(|request| {
            let admin = self.clone();
            async move { Ok::<_, Infallible>(admin.handle_request(request, peer).await) }
        });
        let mut http = http1::Builder::new();
        // One request for each connection, so that idle scrapers do not exhaust `MAX_CONNECTIONS`.
        http.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD_LEN);
        http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
        if let Err(error) = http.serve_connection(TokioIo::new(stream), handler).await {
            tracing::debug!(%peer, %error, "an admin request failed");
        }
    }

    async fn handle_request(&self, request: Request<Incoming>, peer: SocketAddr) -> Response {
        let path = request.uri().path();
        let path = path.strip_suffix('/').unwrap_or(path);
        let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
        let reject_method = |methods| {
            add_header(
                build_text_response(StatusCode::METHOD_NOT_ALLOWED, format_args!("use {methods}")),
                header::ALLOW,
                methods,
            )
        };
        match (path, path.strip_prefix("/apps/")) {
            ("/healthz", _) if is_read => self.check_health().await,
            ("/livez", _) if is_read => self.check_liveness().await,
            ("/metrics", _) if is_read => {
                metrics::render_metrics(self.service.clone(), request.headers()).await
            }
            ("/apps", _) if is_read => apps::list_apps(&self.service).await,
            ("/healthz" | "/livez" | "/metrics" | "/apps", _) => reject_method("GET, HEAD"),
            (_, Some(app)) if matches!(*request.method(), Method::PUT | Method::DELETE) => {
                match self.check_authorization(&request, peer) {
                    Some(rejection) => rejection,
                    None => self.change_app(percent_decode_str(app).collect(), request).await,
                }
            }
            (_, Some(_)) => reject_method("PUT, DELETE"),
            _ => build_text_response(
                StatusCode::NOT_FOUND,
                "the endpoints are GET /healthz, GET /livez, GET /metrics, GET /apps, PUT /apps/ID and DELETE /apps/ID",
            ),
        }
    }

    async fn check_health(&self) -> Response {
        if self.service.is_draining.load(Ordering::Relaxed) {
            return build_text_response(StatusCode::SERVICE_UNAVAILABLE, "draining");
        }
        let Some(monitor) = self.service.monitor.get() else {
            return build_text_response(StatusCode::SERVICE_UNAVAILABLE, "starting");
        };
        match tokio::join!(self.service.registry.check_health(), monitor.check_health(SERVER_HEALTH_TIMEOUT))
        {
            (Ok(()), Ok(())) => build_text_response(StatusCode::OK, "ok"),
            (Err(error), _) => build_text_response(StatusCode::SERVICE_UNAVAILABLE, error),
            (_, Err(error)) => build_text_response(StatusCode::SERVICE_UNAVAILABLE, error),
        }
    }

    /// Fails only in a state that a restart may end. A restart does not repair a disk or reduce the load.
    async fn check_liveness(&self) -> Response {
        let Some(monitor) = self.service.monitor.get() else {
            return build_text_response(StatusCode::SERVICE_UNAVAILABLE, "starting");
        };
        match monitor.check_health(SERVER_HEALTH_TIMEOUT).await {
            Ok(()) | Err(ServerHealthError::ConnectionLimit(_) | ServerHealthError::HandshakeLimit(_)) => {}
            Err(_) if self.service.is_draining.load(Ordering::Relaxed) => {}
            Err(error) => return build_text_response(StatusCode::SERVICE_UNAVAILABLE, error),
        }
        build_text_response(StatusCode::OK, "ok")
    }

    /// Returns the rejection of an unauthorized change. A change requires the secret if the service has one,
    /// and a loopback `peer` otherwise.
    fn check_authorization(&self, request: &Request<Incoming>, peer: SocketAddr) -> Option<Response> {
        let rejection = if let Some(secret) = &self.secret {
            let credentials = request.headers().get(header::AUTHORIZATION).map(HeaderValue::as_bytes);
            let token = credentials.and_then(|bytes| str::from_utf8(bytes).ok()?.split_once(' '));
            if token.is_some_and(|(scheme, token)| {
                scheme.eq_ignore_ascii_case("Bearer") && secret.matches(token.trim())
            }) {
                return None;
            }
            let rejection = build_text_response(
                StatusCode::UNAUTHORIZED,
                "send the secret, as Authorization: Bearer SECRET",
            );
            add_header(rejection, header::WWW_AUTHENTICATE, "Bearer")
        } else if peer.ip().to_canonical().is_loopback() {
            return None;
        } else {
            build_text_response(
                StatusCode::FORBIDDEN,
                "this service has no secret, so it accepts DELETE only over loopback",
            )
        };
        tracing::warn!(%peer, status = rejection.status().as_u16(), "rejected a change to an application");
        Some(rejection)
    }

    async fn change_app(&self, app: Vec<u8>, request: Request<Incoming>) -> Response {
        match String::from_utf8(app) {
            Ok(app) if request.method() == Method::PUT => {
                secrets::put_secret(self.service.lifecycle.secrets(), &app, request).await
            }
            Ok(app) => apps::remove_app(self.service.clone(), app, request.uri().query()).await,
            Err(_) => build_text_response(StatusCode::BAD_REQUEST, "the application's id is not UTF-8"),
        }
    }
}
