//! The benchmark's service and client on tonic and Arrow Flight.
//!
//! File I/O blocks the runtime's threads. The input is in the page cache, so that favours tonic.

use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::flight_service_server::FlightServiceServer;
use arrow_flight::{FlightClient, Ticket};
use bytes::{Buf, Bytes};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http::uri::PathAndQuery;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};
use tower::{ServiceExt, service_fn};

use crate::dataset::{
    Batches, DELAYED_ECHO, FILE_LEN, HANDLER_DELAY, Paths, compute_block_offset, verify_batch, verify_block,
};
use crate::flight::BatchService;
use crate::tonic_codec::{Payload, RawCodec};
use crate::workload::BenchClient;

// tonic's defaults are 64 KiB to 2 MiB for windows and 16 KiB for frames, which are much slower for bulk data.
const STREAM_WINDOW: u32 = 16 << 20;
const CONNECTION_WINDOW: u32 = 4 * STREAM_WINDOW;
const MAX_FRAME_LEN: u32 = 1 << 20;
const MAX_CONCURRENT_STREAMS: u32 = 4096;
/// The length of each message of a file.
const CHUNK_LEN: usize = 256 << 10;
/// Flight's default. Its encoder splits larger batches.
const MAX_FLIGHT_DATA_LEN: usize = 2 << 20;

type HttpRequest = http::Request<tonic::body::Body>;
type HttpResponse = http::Response<tonic::body::Body>;

struct Service {
    file: Arc<File>,
    flight: FlightServiceServer<BatchService>,
    paths: Paths,
}

impl Service {
    async fn route_request(&'static self, request: HttpRequest) -> Result<HttpResponse, Infallible> {
        let mut grpc = tonic::server::Grpc::new(RawCodec);
        Ok(match request.uri().path() {
            "/bench/Echo" => grpc.unary(service_fn(echo_message), request).await,
            "/bench/EchoStream" => {
                let echo = async |request: Request<Streaming<Bytes>>| {
                    Ok(Response::new(request.into_inner().map_ok(Payload::Memory)))
                };
                grpc.streaming(service_fn(echo), request).await
            }
            "/bench/Download" => {
                let download =
                    |_| std::future::ready(Ok(Response::new(stream_file(self.file.clone()).map(Ok))));
                grpc.server_streaming(service_fn(download), request).await
            }
            "/bench/Upload" => {
                let upload = move |request: Request<Streaming<Bytes>>| async move {
                    save_stream(request.into_inner(), &self.paths.output).await?;
                    Ok(Response::new(Payload::Memory(Bytes::new())))
                };
                grpc.client_streaming(service_fn(upload), request).await
            }
            "/bench/Blocks" => {
                let fetch = |request: Request<Bytes>| {
                    std::future::ready(Ok(Response::new(stream_blocks(
                        self.file.clone(),
                        request.into_inner(),
                    ))))
                };
                grpc.server_streaming(service_fn(fetch), request).await
            }
            _ => return self.flight.clone().oneshot(request).await,
        })
    }
}

async fn echo_message(request: Request<Bytes>) -> Result<Response<Payload>, Status> {
    let payload = request.into_inner();
    if payload.first() == Some(&DELAYED_ECHO) {
        tokio::time::sleep(HANDLER_DELAY).await;
    }
    Ok(Response::new(Payload::Memory(payload)))
}

fn stream_file(file: Arc<File>) -> impl Stream<Item = Payload> + Send + 'static {
    let offsets = stream::iter((0..FILE_LEN).step_by(CHUNK_LEN));
    offsets.map(move |offset| Payload::FileRange { file: file.clone(), offset, len: CHUNK_LEN })
}

/// `request` holds the range of the blocks' indexes, and their length.
fn stream_blocks(
    file: Arc<File>,
    mut request: Bytes,
) -> impl Stream<Item = Result<Payload, Status>> + Send + 'static {
    let indexes = request.get_u32()..request.get_u32();
    let block_len = request.get_u32();
    stream::iter(indexes).map(move |index| {
        let offset = compute_block_offset(index, block_len);
        Ok(Payload::FileRange { file: file.clone(), offset, len: block_len as usize })
    })
}

async fn save_stream(mut messages: Streaming<Bytes>, path: &Path) -> Result<(), Status> {
    let mut file = File::create(path)?;
    while let Some(message) = messages.message().await? {
        file.write_all(&message)?;
    }
    Ok(())
}

/// Prints the server's port, and serves for ever.
pub(crate) async fn run_server(paths: Paths) -> Result<()> {
    let flight = FlightServiceServer::new(BatchService {
        batches: Batches::generate(),
        max_message_len: MAX_FLIGHT_DATA_LEN,
    });
    let service: &'static Service =
        Box::leak(Box::new(Service { file: File::open(&paths.input)?.into(), flight, paths }));
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
    println!("{}", incoming.local_addr()?.port());
    let server = Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME_LEN)
        .max_concurrent_streams(MAX_CONCURRENT_STREAMS);
    Ok(server.serve_with_incoming(service_fn(|request| service.route_request(request)), incoming).await?)
}

#[derive(Clone)]
pub(crate) struct TonicClient {
    grpc: tonic::client::Grpc<Channel>,
    channel: Channel,
}

impl TonicClient {
    pub(crate) async fn connect(port: u16) -> Result<Self> {
        let endpoint = Endpoint::from_shared(format!("http://127.0.0.1:{port}"))?
            .tcp_nodelay(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_LEN);
        let channel = endpoint.connect().await?;
        Ok(Self { grpc: tonic::client::Grpc::new(channel.clone()), channel })
    }

    async fn open_stream(&mut self, path: &'static str, request: Bytes) -> Result<Streaming<Bytes>> {
        self.grpc.ready().await?;
        let request = Request::new(Payload::Memory(request));
        Ok(self.grpc.server_streaming(request, PathAndQuery::from_static(path), RawCodec).await?.into_inner())
    }
}

impl BenchClient for TonicClient {
    async fn send_echo(&mut self, payload: Bytes) -> Result<Bytes> {
        self.grpc.ready().await?;
        let request = Request::new(Payload::Memory(payload));
        Ok(self.grpc.unary(request, PathAndQuery::from_static("/bench/Echo"), RawCodec).await?.into_inner())
    }

    async fn stream_echoes(&mut self, payload: Bytes, in_flight: usize, deadline: Instant) -> Result<u64> {
        let (sender, receiver) = futures::channel::mpsc::unbounded();
        let send_payload = || {
            sender.unbounded_send(Payload::Memory(payload.clone())).map_err(|error| error.into_send_error())
        };
        for _ in 0..in_flight {
            send_payload()?;
        }
        self.grpc.ready().await?;
        let path = PathAndQuery::from_static("/bench/EchoStream");
        let mut replies = self.grpc.streaming(Request::new(receiver), path, RawCodec).await?.into_inner();
        let mut reply_count = 0;
        while let Some(reply) = replies.message().await? {
            ensure!(reply.len() == payload.len(), "an echo has the wrong length");
            reply_count += 1;
            if Instant::now() < deadline {
                send_payload()?;
            } else {
                sender.close_channel();
            }
        }
        Ok(reply_count)
    }

    async fn download_file(&mut self, path: &Path) -> Result<()> {
        Ok(save_stream(self.open_stream("/bench/Download", Bytes::new()).await?, path).await?)
    }

    async fn upload_file(&mut self, path: &Path) -> Result<()> {
        self.grpc.ready().await?;
        let request = Request::new(stream_file(File::open(path)?.into()).boxed());
        self.grpc.client_streaming(request, PathAndQuery::from_static("/bench/Upload"), RawCodec).await?;
        Ok(())
    }

    async fn fetch_blocks(&mut self, indexes: Range<u32>, block_len: u32) -> Result<u64> {
        let request = [indexes.start, indexes.end, block_len].map(u32::to_be_bytes).concat();
        let mut blocks = self.open_stream("/bench/Blocks", request.into()).await?;
        let mut index = indexes.start;
        while let Some(block) = blocks.message().await? {
            verify_block(&block, index, block_len)?;
            index += 1;
        }
        Ok((index - indexes.start).into())
    }

    async fn read_batches(&mut self, row_count: usize) -> Result<usize> {
        let client = FlightServiceClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        let mut batches =
            FlightClient::new_from_inner(client).do_get(Ticket::new(row_count.to_string())).await?;
        let mut next_row = 0;
        while let Some(batch) = batches.try_next().await? {
            next_row = verify_batch(&batch, next_row)?;
        }
        Ok(next_row)
    }
}
