//! A small service for these tests: it echoes RPCs and serves numbered bodies.

use std::sync::Arc;

use bytes::Bytes;
use croupier_tests::outputs::read_buffer;
use croupier_transport::disk::Spool;
use croupier_transport::protocol::ChunkId;
use croupier_transport::{
    Failure, ManagedBuffer, MergedBlock, MergedBlockMeta, Placement, Reply, RpcHandler, StreamManager,
    TransportClient, TransportConfig, TransportContext, TransportServer,
};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

pub(crate) struct Service {
    pub(crate) context: TransportContext,
    pub(crate) server: TransportServer,
    pub(crate) state: Arc<State>,
}

pub(crate) struct State {
    bodies: Vec<ManagedBuffer>,
    /// The RPC and the stream named `wait` each need a permit.
    pub(crate) permits: Semaphore,
    pub(crate) received: Mutex<Vec<Bytes>>,
}

impl State {
    fn new(bodies: Vec<ManagedBuffer>) -> Arc<Self> {
        Arc::new(Self { bodies, permits: Semaphore::new(0), received: Mutex::default() })
    }
}

struct Handler {
    state: Arc<State>,
    client: TransportClient,
}

impl Service {
    pub(crate) async fn start(bodies: Vec<ManagedBuffer>) -> Self {
        Self::start_at("127.0.0.1:0", TransportConfig::default(), bodies).await
    }

    pub(crate) async fn start_at(address: &str, config: TransportConfig, bodies: Vec<ManagedBuffer>) -> Self {
        let state = State::new(bodies);
        let context = TransportContext::new(config);
        let server = context.server().bind(address, Handler::create_factory(&state)).await.unwrap();
        Self { context, server, state }
    }

    pub(crate) async fn start_on(listener: std::net::TcpListener) -> std::io::Result<Self> {
        let state = State::new(vec![]);
        let context = TransportContext::default();
        let server = context.server().serve_listener(listener, Handler::create_factory(&state)).await?;
        Ok(Self { context, server, state })
    }

    /// Opens a connection with the same settings and metrics as the server.
    pub(crate) async fn connect(&self) -> TransportClient {
        self.context.client_factory().connect(&self.server.peer_addr()).await.unwrap()
    }
}

impl Handler {
    fn create_factory(state: &Arc<State>) -> impl Fn(&TransportClient) -> Self + use<> {
        let state = state.clone();
        move |client| Self { state: state.clone(), client: client.clone() }
    }

    fn reply_after_permit<T: Send + 'static>(&self, value: T) -> Reply<T> {
        let state = self.state.clone();
        Reply::later(async move {
            state.permits.acquire().await.unwrap().forget();
            Ok(value)
        })
    }
}

impl RpcHandler for Handler {
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        self.state.received.lock().push(request.clone());
        match &request[..] {
            b"wait" => self.reply_after_permit(request),
            b"reject" => Reply::refuse("no\n\tat a second line"),
            b"disconnect" => Failure::Disconnect("requested".to_owned()).into(),
            b"call back" => {
                let client = self.client.clone();
                Reply::later(async move {
                    client.send_rpc("ping").await.map_err(|error| Failure::Refuse(error.to_string()))
                })
            }
            _ => Reply::ok(request),
        }
    }

    fn accept_upload(&mut self, meta: &Bytes, _: u64) -> Result<Placement, Failure> {
        match &meta[..] {
            b"memory" => Ok(Placement::Memory),
            b"disk" | b"length" => Ok(Placement::Disk(Spool::new(std::env::temp_dir()))),
            _ => Err(Failure::Refuse("unknown placement".to_owned())),
        }
    }

    fn receive_upload(&mut self, meta: Bytes, body: ManagedBuffer) -> Reply<Bytes> {
        if meta == "length" { Reply::ok(body.len().to_string()) } else { Reply::ok(read_buffer(&body)) }
    }

    fn merged_block_meta(&mut self, block: MergedBlock) -> Reply<MergedBlockMeta> {
        Reply::ok(MergedBlockMeta { chunks: block.reduce_id, bitmaps: block.app_id.into() })
    }

    fn stream_manager(&mut self) -> Option<&mut dyn StreamManager> {
        Some(self)
    }
}

impl StreamManager for Handler {
    fn chunk(&mut self, chunk: ChunkId) -> Reply<ManagedBuffer> {
        self.open_stream(&chunk.index.to_string())
    }

    fn open_stream(&mut self, name: &str) -> Reply<ManagedBuffer> {
        match name.parse().ok().and_then(|index: usize| self.state.bodies.get(index)) {
            Some(body) => Reply::ok(body.clone()),
            None if name == "wait" => self.reply_after_permit("waited".into()),
            None => Reply::refuse("no such body"),
        }
    }
}

/// Creates the file `name` in `directory`, with the content `bytes`.
pub(crate) fn create_file(directory: &tempfile::TempDir, name: impl ToString, bytes: &[u8]) -> ManagedBuffer {
    let path = directory.path().join(name.to_string());
    std::fs::write(&path, bytes).unwrap();
    ManagedBuffer::open(path).unwrap()
}

/// Creates a file of `len` zeros in `directory`, which takes no space.
pub(crate) fn create_sparse_file(directory: &tempfile::TempDir, len: u64) -> ManagedBuffer {
    let path = directory.path().join(format!("sparse-{len}"));
    std::fs::File::create(&path).unwrap().set_len(len).unwrap();
    ManagedBuffer::open(path).unwrap()
}

/// Returns the bytes of large bodies that the connections of `context` have sent.
pub(crate) fn get_sent_bytes(context: &TransportContext) -> u64 {
    let metrics = context.metrics();
    metrics.bytes_sendfile + metrics.bytes_copied
}

pub(crate) fn create_chunk_id(index: i32) -> ChunkId {
    ChunkId { stream: 1, index }
}
