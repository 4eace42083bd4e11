//! The RPCs of a block client, with and without retries.

use std::sync::Arc;

use bytes::Bytes;
use croupier_transport::protocol::DecodeError;
use croupier_transport::{Cause, ClientFactory, PeerAddr, TransportClient, TransportError};

use super::retry::{Backoff, RetryPolicy};
use crate::executor_id::ExecutorId;
use crate::message::BlockMessage;

/// The connections, application id and retry policy that a client's requests share.
#[derive(Clone, Debug)]
pub(super) struct RpcClient {
    pub(super) factory: ClientFactory,
    pub(super) app: Arc<str>,
    pub(super) retry_policy: RetryPolicy,
}

impl RpcClient {
    pub(super) fn to_executor_id(&self, executor: &str) -> ExecutorId {
        ExecutorId::new(&*self.app, executor)
    }

    /// Sends `message` to `peer` as [`send_request`] does, and retries according to the policy.
    pub(super) async fn send_with_retries<T>(
        &self,
        peer: &PeerAddr,
        message: BlockMessage,
        parse_response: fn(Option<BlockMessage>) -> Option<T>,
    ) -> Result<T, TransportError> {
        let request = message.encode();
        let mut backoff = Backoff::default();
        loop {
            let attempt = async {
                let connection = self.factory.client(peer).await?;
                send_request(&connection, request.clone(), parse_response).await
            };
            let error = match attempt.await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            let Some(delay) = backoff.next_delay(&error.cause, &self.retry_policy) else { return Err(error) };
            tracing::info!(%error, request = message.name(), ?delay, "retrying a request");
            tokio::time::sleep(delay).await;
        }
    }
}

/// Sends one RPC. `parse_response` receives the decoded response, or `None` if its body is empty, and
/// returns `None` if that is not a valid response to `request`.
pub(super) async fn send_request<T>(
    connection: &TransportClient,
    request: Bytes,
    parse_response: impl FnOnce(Option<BlockMessage>) -> Option<T>,
) -> Result<T, TransportError> {
    let to_error = |error: DecodeError| Cause::from(error).with_peer(connection.peer());
    let body = connection.send_rpc(request).await?;
    let response = if body.is_empty() { None } else { Some(BlockMessage::decode(&body).map_err(to_error)?) };
    parse_response(response)
        .ok_or_else(|| to_error(DecodeError::Invalid("the response does not match the request")))
}
