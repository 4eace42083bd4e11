//! The executor's Arrow Flight service: Ballista's own, extended to croupier's map outputs.
//!
//! A task cannot tell whether its stage is the last, whose output a client fetches over Flight. Stock executors
//! in the same cluster also fetch over Flight. So this service verifies and decodes a block on request.
//!
//! Flight has no authentication. A request needs the block's file id, which only the scheduler passes on.

use std::sync::Arc;
use std::time::Duration;

use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_server::FlightService;
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo, HandshakeRequest,
    HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use ballista_core::execution_plans::PipelinedRegistry;
use ballista_core::serde::decode_protobuf;
use ballista_core::serde::scheduler::{Action as BallistaAction, ShuffleFileKind};
use ballista_core::serving::BoxedFlightStream;
use ballista_executor::flight_service::BallistaFlightService;
use bytes::Bytes;
use croupier_shuffle::ReadPlan;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::ipc::CompressionType;
use datafusion::arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use futures::{StreamExt, TryFutureExt, TryStreamExt, future, stream};
use tokio::sync::SetOnce;
use tonic::{Request, Response, Status, Streaming};

use crate::descriptor::FileId;
use crate::error::format_error_chain;
use crate::store::OutputStore;

/// The action with which a stock executor fetches a partition as the bytes of an IPC stream.
const BLOCK_TRANSPORT_ACTION: &str = "IO_BLOCK_TRANSPORT";
/// Below the default limit of a gRPC message.
const MAX_CHUNK_LEN: usize = 2 << 20;
/// Ballista's default, for a ticket that has no timeout.
const DEFAULT_REGISTRATION_TIMEOUT: Duration = Duration::from_secs(60);

type FlightResult<T> = Result<Response<BoxedFlightStream<T>>, Status>;

pub(crate) struct CroupierFlightService {
    pub(crate) stock: BallistaFlightService,
    pub(crate) store: OutputStore,
    pub(crate) pipelined_registry: Arc<SetOnce<Arc<PipelinedRegistry>>>,
}

struct Partition {
    schema: SchemaRef,
    batches: BoxedFlightStream<RecordBatch>,
}

impl CroupierFlightService {
    /// Opens the block that `action` names. Returns `None` if it does not name one of croupier's.
    fn open_partition(&self, action: &BallistaAction) -> Result<Option<Partition>, Status> {
        let BallistaAction::FetchPartition {
            job_id,
            stage_id,
            partition_id,
            file_id,
            file_kind,
            byte_ranges,
            ..
        } = action
        else {
            return Ok(None);
        };
        let Some(file_id) = file_id.and_then(FileId::decode) else { return Ok(None) };
        if *file_kind != ShuffleFileKind::Data || !byte_ranges.is_empty() {
            return Err(Status::invalid_argument("a croupier map output has no range index"));
        }
        // One error for every mismatch, so that it reveals no part of a file id.
        let not_found =
            || Status::not_found(format!("stage {stage_id} has no such block of partition {partition_id}"));
        let stage = self.store.get_stage(job_id.as_str(), *stage_id);
        let output = stage.and_then(|stage| stage.get_output(file_id.output_number)).ok_or_else(not_found)?;
        let partition = if output.is_hash_partitioned { *partition_id } else { 0 };
        let partition = u32::try_from(partition).map_err(|_| not_found())?;
        let partitions = partition..partition.saturating_add(1);
        if !output.status.blocks(partitions.clone()).any(|block| block.checksum == Some(file_id.checksum)) {
            return Err(not_found());
        }
        let plan = ReadPlan::from_statuses([&output.status], partitions).map_err(convert_to_status)?;
        let batches = Box::pin(output.shuffle.reader_of_plan(plan).map_err(convert_to_status));
        Ok(Some(Partition { schema: output.schema, batches }))
    }

    /// Passes `request` to Ballista's service once this executor has started a task, which a consumer may precede.
    fn get_pipelined_partition(
        &self,
        request: Request<Ticket>,
        timeout_ms: u64,
    ) -> BoxedFlightStream<FlightData> {
        let timeout =
            if timeout_ms == 0 { DEFAULT_REGISTRATION_TIMEOUT } else { Duration::from_millis(timeout_ms) };
        let stock = self.stock.clone();
        let registry = self.pipelined_registry.clone();
        let open_stream = async move {
            let registry = tokio::time::timeout(timeout, registry.wait())
                .await
                .map_err(|_| Status::deadline_exceeded("the producer task has not started"))?;
            stock.with_pipelined_registry(registry.clone()).do_get(request).await.map(Response::into_inner)
        };
        Box::pin(open_stream.try_flatten_stream())
    }
}

#[async_trait::async_trait]
impl FlightService for CroupierFlightService {
    type DoActionStream = BoxedFlightStream<arrow_flight::Result>;
    type DoExchangeStream = BoxedFlightStream<FlightData>;
    type DoGetStream = BoxedFlightStream<FlightData>;
    type DoPutStream = BoxedFlightStream<PutResult>;
    type HandshakeStream = BoxedFlightStream<HandshakeResponse>;
    type ListActionsStream = BoxedFlightStream<ActionType>;
    type ListFlightsStream = BoxedFlightStream<FlightInfo>;

    async fn do_get(&self, request: Request<Ticket>) -> FlightResult<FlightData> {
        let Ok(action) = decode_protobuf(&request.get_ref().ticket) else {
            return self.stock.do_get(request).await;
        };
        if let BallistaAction::FetchPipelinedPartition { registration_timeout_ms, .. } = action {
            return Ok(Response::new(self.get_pipelined_partition(request, registration_timeout_ms)));
        }
        match self.open_partition(&action)? {
            Some(partition) => encode_flight_data(partition).map(Response::new),
            None => self.stock.do_get(request).await,
        }
    }

    async fn do_action(&self, request: Request<Action>) -> FlightResult<arrow_flight::Result> {
        if request.get_ref().r#type == BLOCK_TRANSPORT_ACTION
            && let Ok(action) = decode_protobuf(&request.get_ref().body)
            && let Some(partition) = self.open_partition(&action)?
        {
            return encode_ipc_stream(partition).map(Response::new);
        }
        self.stock.do_action(request).await
    }

    async fn handshake(
        &self,
        request: Request<Streaming<HandshakeRequest>>,
    ) -> FlightResult<HandshakeResponse> {
        self.stock.handshake(request).await
    }

    async fn list_flights(&self, request: Request<Criteria>) -> FlightResult<FlightInfo> {
        self.stock.list_flights(request).await
    }

    async fn get_flight_info(
        &self,
        request: Request<FlightDescriptor>,
    ) -> Result<Response<FlightInfo>, Status> {
        self.stock.get_flight_info(request).await
    }

    async fn poll_flight_info(
        &self,
        request: Request<FlightDescriptor>,
    ) -> Result<Response<PollInfo>, Status> {
        self.stock.poll_flight_info(request).await
    }

    async fn get_schema(&self, request: Request<FlightDescriptor>) -> Result<Response<SchemaResult>, Status> {
        self.stock.get_schema(request).await
    }

    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> FlightResult<PutResult> {
        self.stock.do_put(request).await
    }

    async fn do_exchange(&self, request: Request<Streaming<FlightData>>) -> FlightResult<FlightData> {
        self.stock.do_exchange(request).await
    }

    async fn list_actions(&self, request: Request<Empty>) -> FlightResult<ActionType> {
        self.stock.list_actions(request).await
    }
}

fn encode_flight_data(partition: Partition) -> Result<BoxedFlightStream<FlightData>, Status> {
    let encoder =
        FlightDataEncoderBuilder::new().with_schema(partition.schema).with_options(create_ipc_options()?);
    Ok(Box::pin(encoder.build(partition.batches.map_err(FlightError::from)).map_err(Status::from)))
}

/// Encodes `partition` as one IPC stream, in chunks of any length.
fn encode_ipc_stream(partition: Partition) -> Result<BoxedFlightStream<arrow_flight::Result>, Status> {
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), &partition.schema, create_ipc_options()?)
        .map_err(convert_to_status)?;
    // `None` is the end of the stream.
    let mut encode_batch = move |batch: Option<RecordBatch>| -> Result<Bytes, ArrowError> {
        match batch {
            Some(batch) => writer.write(&batch)?,
            None => writer.finish()?,
        }
        Ok(std::mem::take(writer.get_mut()).into())
    };
    let batches = partition.batches.map_ok(Some).chain(stream::once(future::ok(None)));
    let encoded_batches = batches.map(move |batch| encode_batch(batch?).map_err(convert_to_status));
    Ok(Box::pin(encoded_batches.map_ok(|bytes| stream::iter(split_into_chunks(bytes))).try_flatten()))
}

fn split_into_chunks(bytes: Bytes) -> Vec<Result<arrow_flight::Result, Status>> {
    bytes
        .chunks(MAX_CHUNK_LEN)
        .map(|chunk| Ok(arrow_flight::Result { body: bytes.slice_ref(chunk) }))
        .collect()
}

/// Returns the options of Ballista's own service.
fn create_ipc_options() -> Result<IpcWriteOptions, Status> {
    IpcWriteOptions::default()
        .try_with_compression(Some(CompressionType::LZ4_FRAME))
        .map_err(convert_to_status)
}

fn convert_to_status(error: impl std::error::Error) -> Status {
    Status::internal(format_error_chain(&error))
}
