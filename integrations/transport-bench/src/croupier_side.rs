//! The benchmark's service and client on croupier-transport, with default settings.

use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use arrow_array::{ArrayRef, RecordBatch};
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_ipc::writer::StreamEncoder;
use bytes::Bytes;
use croupier_transport::disk::Spool;
use croupier_transport::protocol::ChunkId;
use croupier_transport::protocol::extension::MAX_ITEM_LEN;
use croupier_transport::{
    Body, Code, Failure, ManagedBuffer, PeerAddr, Placement, Reply, Request, Response, RpcHandler,
    ServiceHandler, Status, StreamManager, TransportClient, TransportContext,
};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tower::{ServiceExt, service_fn};

use crate::dataset::{
    Batches, DELAYED_ECHO, HANDLER_DELAY, Paths, compute_block_offset, verify_batch, verify_block,
};
use crate::workload::{BenchClient, repeat_echo};

/// The API that a client uses, where there is a choice.
#[derive(Clone, Copy)]
pub(crate) enum Interface {
    /// Spark's requests: `send_rpc`, `download_stream` and `upload`.
    Spark,
    /// `send_call`, with bodies.
    Call,
    /// A tower service at each end.
    Tower,
}

#[derive(Clone)]
struct Handler {
    file: ManagedBuffer,
    batches: Batches,
    paths: Paths,
}

impl RpcHandler for Handler {
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        if request.first() != Some(&DELAYED_ECHO) {
            return Reply::ok(request);
        }
        Reply::later(async move {
            tokio::time::sleep(HANDLER_DELAY).await;
            Ok(request)
        })
    }

    fn receive_call(&mut self, request: Request) -> Reply<Response> {
        match &*request.method {
            "echo" => Reply::ok(Response::new(request.body)),
            "tower-echo" => {
                let echo = async |request: Request| Ok::<_, Status>(Response::new(request.body));
                ServiceHandler::new(service_fn(echo)).receive_call(request)
            }
            "download" => Reply::ok(Response::new(self.file.clone())),
            "upload" => {
                let path = self.paths.output.clone();
                Reply::later(
                    async move { Ok(request.body.save_as(path).await.map(|_| Response::default())?) },
                )
            }
            method => match method.strip_prefix("batches/").and_then(|row_count| row_count.parse().ok()) {
                Some(row_count) => Reply::Now(self.encode_batches(row_count).map(Response::new)),
                None => Reply::fail(Code::Unimplemented, method),
            },
        }
    }

    fn accept_upload(&mut self, _: &Bytes, _: u64) -> Result<Placement, Failure> {
        Ok(Placement::Disk(Spool::new(self.paths.output.with_file_name(""))))
    }

    fn receive_upload(&mut self, _: Bytes, body: ManagedBuffer) -> Reply<Bytes> {
        let path = self.paths.output.clone();
        Reply::later(async move {
            tokio::task::spawn_blocking(move || body.save_as(path)).await.map_err(std::io::Error::from)??;
            Ok(Bytes::new())
        })
    }

    fn stream_manager(&mut self) -> Option<&mut dyn StreamManager> {
        Some(self)
    }
}

impl StreamManager for Handler {
    /// The stream id is the block length, so no RPC opens the stream. tonic's side also needs one request.
    fn chunk(&mut self, chunk: ChunkId) -> Reply<ManagedBuffer> {
        let offset = compute_block_offset(chunk.index.cast_unsigned(), chunk.stream as u32);
        let block = self.file.slice(offset..offset + chunk.stream.cast_unsigned());
        block.map_or_else(|| Reply::fail(Code::OutOfRange, "the block is beyond the file"), Reply::ok)
    }

    fn open_stream(&mut self, _: &str) -> Reply<ManagedBuffer> {
        Reply::ok(self.file.clone())
    }
}

impl Handler {
    /// Returns an Arrow IPC stream. Each message is one item, so the client decodes it without a copy.
    fn encode_batches(&self, row_count: usize) -> Result<Body, Failure> {
        let to_status = |error| Status::new(Code::Internal, error);
        let batches = self.batches.list_stream(row_count);
        let schema =
            batches.first().ok_or(Status::new(Code::NotFound, "there are no such batches"))?.schema();
        let mut encoder = StreamEncoder::try_new(&schema).map_err(to_status)?;
        let encode = move |batch| {
            Ok(encoder.encode(&batch).map_err(to_status)?.into_iter().map(Bytes::from).collect())
        };
        Ok(Body::from_vectored_stream(stream::iter(batches.into_iter().flat_map(split_batch)).map(encode)))
    }
}

/// Slices `batch` so that each message fits in an item, as Flight's encoder does for its own limit.
fn split_batch(batch: RecordBatch) -> impl Iterator<Item = RecordBatch> {
    let get_len = |column: &ArrayRef| column.to_data().get_slice_memory_size().unwrap_or_default();
    let slice_count = batch.columns().iter().map(get_len).sum::<usize>() / (MAX_ITEM_LEN * 15 / 16) + 1;
    let row_count = batch.num_rows();
    let step = row_count.div_ceil(slice_count).max(1);
    (0..row_count).step_by(step).map(move |start| batch.slice(start, step.min(row_count - start)))
}

/// Prints the server's port, and serves for ever.
pub(crate) async fn run_server(paths: Paths) -> Result<()> {
    let handler = Handler { file: ManagedBuffer::open(&paths.input)?, batches: Batches::generate(), paths };
    let server = TransportContext::default().server().bind("127.0.0.1:0", move |_| handler.clone()).await?;
    println!("{}", server.local_addr().port());
    std::future::pending().await
}

#[derive(Clone)]
pub(crate) struct CroupierClient {
    connection: TransportClient,
    interface: Interface,
}

impl CroupierClient {
    pub(crate) async fn connect(port: u16) -> Result<Self> {
        let connection =
            TransportContext::default().client_factory().connect(&PeerAddr::new("127.0.0.1", port)).await?;
        Ok(Self { connection, interface: Interface::Spark })
    }

    pub(crate) fn with_interface(&self, interface: Interface) -> Self {
        Self { connection: self.connection.clone(), interface }
    }
}

impl BenchClient for CroupierClient {
    async fn send_echo(&mut self, payload: Bytes) -> Result<Bytes> {
        let response = match self.interface {
            Interface::Spark => return Ok(self.connection.send_rpc(payload).await?),
            Interface::Call => self.connection.send_call(Request::new("echo", payload)).await?,
            Interface::Tower => (&mut self.connection).oneshot(Request::new("tower-echo", payload)).await?,
        };
        Ok(response.body.into_bytes(usize::MAX).await?)
    }

    async fn stream_echoes(&mut self, payload: Bytes, in_flight: usize, deadline: Instant) -> Result<u64> {
        if matches!(self.interface, Interface::Spark) {
            let spawn_caller = |_| tokio::spawn(repeat_echo(self.clone(), payload.clone(), deadline));
            return try_join_all((0..in_flight).map(spawn_caller)).await?.into_iter().sum();
        }
        let (mut writer, body) = Body::channel();
        for _ in 0..in_flight {
            writer.send(payload.clone()).await?;
        }
        let mut replies = self.connection.send_call(Request::new("echo", body)).await?.body;
        let mut writer = Some(writer);
        let mut reply_count = 0;
        while let Some(reply) = replies.try_next().await? {
            ensure!(reply.len() == payload.len(), "an echo has the wrong length");
            reply_count += 1;
            if let Some(writer) = writer.take_if(|_| Instant::now() >= deadline) {
                writer.finish();
            } else if let Some(writer) = &mut writer {
                writer.send(payload.clone()).await?;
            }
        }
        Ok(reply_count)
    }

    async fn download_file(&mut self, path: &Path) -> Result<()> {
        match self.interface {
            Interface::Spark => self.connection.download_stream("file", path).await?,
            _ => {
                self.connection
                    .send_call(Request::new("download", Body::empty()))
                    .await?
                    .body
                    .save_as(path)
                    .await?
            }
        };
        Ok(())
    }

    async fn upload_file(&mut self, path: &Path) -> Result<()> {
        let file = ManagedBuffer::open(path)?;
        match self.interface {
            Interface::Spark => drop(self.connection.upload("file", file).await?),
            _ => drop(self.connection.send_call(Request::new("upload", file)).await?),
        }
        Ok(())
    }

    async fn fetch_blocks(&mut self, indexes: Range<u32>, block_len: u32) -> Result<u64> {
        let chunks = indexes.start.cast_signed()..indexes.end.cast_signed();
        let mut replies =
            self.connection.fetch_chunks(block_len.into(), chunks, |_, _| Placement::Memory).await;
        let mut block_count = 0;
        while let Some((position, body)) = replies.next().await {
            verify_block(
                body?.as_bytes().context("a block is not in memory")?,
                indexes.start + position as u32,
                block_len,
            )?;
            block_count += 1;
        }
        Ok(block_count)
    }

    async fn read_batches(&mut self, row_count: usize) -> Result<usize> {
        let mut body = self
            .connection
            .send_call(Request::new(format!("batches/{row_count}"), Body::empty()))
            .await?
            .body;
        let mut decoder = StreamDecoder::new();
        let mut next_row = 0;
        while let Some(item) = body.try_next().await? {
            let mut buffer = Buffer::from(item);
            while let Some(batch) = decoder.decode(&mut buffer)? {
                next_row = verify_batch(&batch, next_row)?;
            }
        }
        Ok(next_row)
    }
}
