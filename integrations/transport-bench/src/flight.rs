//! An Arrow Flight service whose `DoGet` streams the benchmark's batches.

use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::flight_service_server::FlightService;
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo, HandshakeRequest,
    HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};

use crate::dataset::Batches;

type Replies<T> = BoxStream<'static, Result<T, Status>>;
type Outcome<T> = Result<Response<T>, Status>;

pub(crate) struct BatchService {
    pub(crate) batches: Batches,
    /// Larger batches are split.
    pub(crate) max_message_len: usize,
}

#[tonic::async_trait]
impl FlightService for BatchService {
    type HandshakeStream = Replies<HandshakeResponse>;
    type ListFlightsStream = Replies<FlightInfo>;
    type DoGetStream = Replies<FlightData>;
    type DoPutStream = Replies<PutResult>;
    type DoExchangeStream = Replies<FlightData>;
    type DoActionStream = Replies<arrow_flight::Result>;
    type ListActionsStream = Replies<ActionType>;

    /// The ticket is the number of rows in each batch, in decimal.
    async fn do_get(&self, request: Request<Ticket>) -> Outcome<Self::DoGetStream> {
        let row_count = String::from_utf8_lossy(&request.get_ref().ticket).parse();
        let row_count = row_count.map_err(|_| Status::invalid_argument("the ticket is not a number"))?;
        let batches = stream::iter(self.batches.list_stream(row_count)).map(Ok);
        let messages =
            FlightDataEncoderBuilder::new().with_max_flight_data_size(self.max_message_len).build(batches);
        Ok(Response::new(messages.map_err(Status::from).boxed()))
    }

    async fn handshake(&self, _: Request<Streaming<HandshakeRequest>>) -> Outcome<Self::HandshakeStream> {
        reject_method()
    }

    async fn list_flights(&self, _: Request<Criteria>) -> Outcome<Self::ListFlightsStream> {
        reject_method()
    }

    async fn get_flight_info(&self, _: Request<FlightDescriptor>) -> Outcome<FlightInfo> {
        reject_method()
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Outcome<PollInfo> {
        reject_method()
    }

    async fn get_schema(&self, _: Request<FlightDescriptor>) -> Outcome<SchemaResult> {
        reject_method()
    }

    async fn do_put(&self, _: Request<Streaming<FlightData>>) -> Outcome<Self::DoPutStream> {
        reject_method()
    }

    async fn do_exchange(&self, _: Request<Streaming<FlightData>>) -> Outcome<Self::DoExchangeStream> {
        reject_method()
    }

    async fn do_action(&self, _: Request<Action>) -> Outcome<Self::DoActionStream> {
        reject_method()
    }

    async fn list_actions(&self, _: Request<Empty>) -> Outcome<Self::ListActionsStream> {
        reject_method()
    }
}

fn reject_method<T>() -> Outcome<T> {
    Err(Status::unimplemented("this service has only DoGet"))
}
