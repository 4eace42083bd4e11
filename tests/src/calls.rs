//! A service with methods and streaming bodies, and a check that exercises it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use croupier_faults::leaks::eventually;
use croupier_transport::{
    Body, Code, ManagedBuffer, Reply, Request, Response, RpcHandler, ServerBuilder, Status, StreamManager,
    TransportClient, TransportConfig, TransportContext, TransportServer,
};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use crate::outputs::{generate_random_bytes, read_buffer};

/// The length of each item of the method `generate`.
pub const ITEM_LEN: usize = 64 << 10;

/// What the handlers of one server share.
#[derive(Debug)]
pub struct CallState {
    /// Each `wait` needs one permit.
    pub permits: Semaphore,
    /// The futures and body streams that the server has not dropped.
    pub active_count: AtomicU64,
    /// The bytes that `generate` has produced.
    pub generated_len: AtomicU64,
    /// The body of the method and the stream `file`.
    pub file: ManagedBuffer,
}

/// Counts in [`CallState::active_count`] until it is dropped.
struct ActiveGuard(Arc<CallState>);

impl Drop for ActiveGuard {
    fn drop(&mut self) {
        self.0.active_count.fetch_sub(1, SeqCst);
    }
}

/// Handles these methods. An RPC or a stream may also be `wait`, `panic` or `panic-later`, and a stream `file`.
///
/// | Method | Response |
/// | --- | --- |
/// | `echo` | The request's metadata and body |
/// | `wait` | The request's body, after a permit |
/// | `length` | The length of the request's body, in decimal |
/// | `generate` | Items for ever |
/// | `file` | [`CallState::file`] |
/// | `open` | The file whose path is the request's body |
/// | `deadline` | The milliseconds until the request's deadline |
/// | `panic`, `panic-later`, `panic-body` | A panic in the method, in its future, or after the body's first item |
#[derive(Clone, Debug)]
pub struct CallHandler(pub Arc<CallState>);

impl CallHandler {
    /// Creates a handler with no permits that serves `file`.
    pub fn new(file: ManagedBuffer) -> Self {
        let permits = Semaphore::new(0);
        Self(Arc::new(CallState { permits, active_count: 0.into(), generated_len: 0.into(), file }))
    }

    /// Waits until `count` futures and streams are active.
    pub async fn wait_for_active_count(&self, count: u64) {
        eventually(&format!("{count} calls are active"), || self.0.active_count.load(SeqCst) == count).await;
    }

    fn create_guard(&self) -> ActiveGuard {
        self.0.active_count.fetch_add(1, SeqCst);
        ActiveGuard(self.0.clone())
    }

    /// Returns `value`, in the way that `name` selects.
    fn create_reply<T: Send + 'static>(&self, name: &[u8], value: T) -> Reply<T> {
        match name {
            b"panic" => panic!("a requested panic"),
            b"panic-later" => Reply::later(async {
                tokio::task::yield_now().await;
                panic!("a requested panic")
            }),
            _ if name.starts_with(b"wait") => {
                let guard = self.create_guard();
                Reply::later(async move {
                    guard.0.permits.acquire().await.unwrap().forget();
                    drop(guard);
                    Ok(value)
                })
            }
            _ => Reply::ok(value),
        }
    }

    fn generate_items(&self) -> Body {
        let guard = self.create_guard();
        Body::from_stream(stream::repeat_with(move || {
            guard.0.generated_len.fetch_add(ITEM_LEN as u64, SeqCst);
            Ok(vec![7; ITEM_LEN])
        }))
    }
}

impl RpcHandler for CallHandler {
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        self.create_reply(&request.clone(), request)
    }

    fn receive_call(&mut self, request: Request) -> Reply<Response> {
        let Request { method, metadata, body, deadline, .. } = request;
        match &*method {
            "echo" | "wait" | "panic" | "panic-later" => {
                let mut response = Response::new(body);
                response.metadata = metadata;
                self.create_reply(method.as_bytes(), response)
            }
            "length" => {
                let guard = self.create_guard();
                Reply::later(async move {
                    let len = body.try_fold(0, async |len, item| Ok(len + item.len())).await?;
                    drop(guard);
                    Ok(Response::new(len.to_string()))
                })
            }
            "generate" => Reply::ok(Response::new(self.generate_items())),
            "file" => Reply::ok(Response::new(self.0.file.clone())),
            "open" => Reply::later(async move {
                let path = body.into_bytes(4096).await?;
                Ok(Response::new(ManagedBuffer::open(&*String::from_utf8_lossy(&path))?))
            }),
            "deadline" => {
                let remaining = deadline.map(|deadline| deadline - tokio::time::Instant::now());
                Reply::ok(Response::new(remaining.unwrap_or_default().as_millis().to_string()))
            }
            "panic-body" => {
                let panic = stream::repeat_with(|| -> Result<&str, Status> { panic!("a requested panic") });
                Reply::ok(Response::new(Body::from_stream(stream::iter([Ok("first")]).chain(panic))))
            }
            _ => Reply::fail(Code::Unimplemented, method),
        }
    }

    fn stream_manager(&mut self) -> Option<&mut dyn StreamManager> {
        Some(self)
    }
}

impl StreamManager for CallHandler {
    fn open_stream(&mut self, name: &str) -> Reply<ManagedBuffer> {
        let body = if name == "file" { self.0.file.clone() } else { name.to_owned().into() };
        self.create_reply(name.as_bytes(), body)
    }
}

/// A server of a [`CallHandler`] on loopback.
#[derive(Debug)]
pub struct CallServer {
    /// The server's context, which its clients do not share.
    pub context: TransportContext,
    /// The server.
    pub server: TransportServer,
    /// A clone of every connection's handler.
    pub handler: CallHandler,
}

impl CallServer {
    /// Starts a server with default settings and an empty file.
    pub async fn start() -> Self {
        Self::start_with(TransportConfig::default(), ManagedBuffer::default(), |builder| builder).await
    }

    /// Starts a server with `config` that serves `file`, from the builder that `configure` returns.
    ///
    /// # Panics
    /// If no port can be bound.
    pub async fn start_with(
        config: TransportConfig,
        file: ManagedBuffer,
        configure: impl FnOnce(ServerBuilder) -> ServerBuilder,
    ) -> Self {
        let context = TransportContext::new(config);
        let handler = CallHandler::new(file);
        let prototype = handler.clone();
        let server =
            configure(context.server()).bind("127.0.0.1:0", move |_| prototype.clone()).await.unwrap();
        Self { context, server, handler }
    }

    /// Opens a connection with default settings.
    ///
    /// # Panics
    /// If connecting fails.
    pub async fn connect(&self) -> TransportClient {
        TransportContext::default().client_factory().connect(&self.server.peer_addr()).await.unwrap()
    }
}

/// Calls `method` with `body`, and returns the response's entire body.
///
/// # Errors
/// The status of the call or of its body.
pub async fn call_method(
    client: &TransportClient,
    method: &'static str,
    body: impl Into<Body>,
) -> Result<Bytes, Status> {
    client.send_call(Request::new(method, body)).await?.body.into_bytes(usize::MAX).await
}

/// Uses every extension of the protocol over `client`, whose server has `handler`.
///
/// # Panics
/// If any result is wrong.
pub async fn assert_extensions_work(client: &TransportClient, handler: &CallHandler) {
    let content = Bytes::from(generate_random_bytes(1, 3_000_001));
    let items = stream::iter([content.slice(..10), content.slice(10..)]).map(Ok);
    assert!(call_method(client, "echo", Body::from_stream(items)).await.unwrap() == content);
    assert!(client.send_rpc(content.clone()).await.unwrap() == content);
    let parts = [0..10, 10..10, 10..5000, 5000..100_000, 100_000..100_001].map(|range| content.slice(range));
    let body = Body::from_vectored_stream(stream::iter([Ok(parts.to_vec())]));
    assert!(call_method(client, "echo", body).await.unwrap() == content[..100_001]);

    let file_content = read_buffer(&handler.0.file);
    assert!(call_method(client, "file", "").await.unwrap() == file_content);
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("download");
    client.download_stream("file", &path).await.unwrap();
    assert!(std::fs::read(path).unwrap() == file_content);

    assert_eq!(call_method(client, "missing", "").await.unwrap_err().code(), Code::Unimplemented);
    let unread = client.send_call(Request::new("generate", "")).await.unwrap();
    tokio::select! {
        result = client.send_rpc("wait") => panic!("expected no response, received {result:?}"),
        () = handler.wait_for_active_count(2) => drop(unread),
    }
    handler.wait_for_active_count(0).await;
}
