//! The server side of the tracker's RPCs.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use croupier_transport::{Reply, RpcHandler};
use parking_lot::RwLock;

use super::operations::{
    GetEpoch, GetStatusPage, ListMissingMaps, Operation, REQUEST_TAG, RegisterStatus, RegisterUpload,
    RemoveExecutor, RemoveOutput, RemoveShuffle, UploadStatusPart,
};
use super::state::TrackerState;
use crate::error::BoxError;

/// Handles the RPCs of remote trackers. Created by [`MapOutputTracker::handler`](crate::MapOutputTracker::handler).
///
/// It trusts every client, so serve it on a trusted network or with authentication.
#[derive(Clone)]
pub struct TrackerHandler(pub(super) Arc<RwLock<TrackerState>>);

impl TrackerHandler {
    /// The first byte of every tracker request, which lets a server distinguish them from its other RPCs. No
    /// Spark message starts with it.
    pub const TAG: u8 = REQUEST_TAG;

    fn dispatch_request(&self, opcode: u8, body: &[u8]) -> Result<Vec<u8>, BoxError> {
        match opcode {
            GetEpoch::OPCODE => self.apply_operation::<GetEpoch>(body),
            RegisterStatus::OPCODE => self.apply_operation::<RegisterStatus>(body),
            GetStatusPage::OPCODE => self.apply_operation::<GetStatusPage>(body),
            ListMissingMaps::OPCODE => self.apply_operation::<ListMissingMaps>(body),
            RemoveOutput::OPCODE => self.apply_operation::<RemoveOutput>(body),
            RemoveExecutor::OPCODE => self.apply_operation::<RemoveExecutor>(body),
            RemoveShuffle::OPCODE => self.apply_operation::<RemoveShuffle>(body),
            UploadStatusPart::OPCODE => self.apply_operation::<UploadStatusPart>(body),
            RegisterUpload::OPCODE => self.apply_operation::<RegisterUpload>(body),
            _ => Err(format!("unknown opcode {opcode}").into()),
        }
    }

    fn apply_operation<O: Operation>(&self, body: &[u8]) -> Result<Vec<u8>, BoxError> {
        let operation: O = postcard::from_bytes(body)?;
        Ok(postcard::to_vec(&operation.apply(&self.0))?)
    }
}

impl RpcHandler for TrackerHandler {
    fn receive(&mut self, request: Bytes) -> Reply<Bytes> {
        let [Self::TAG, opcode, body @ ..] = &request[..] else {
            return Reply::refuse(
                "this server is a map output tracker, and the message is not a tracker request",
            );
        };
        match self.dispatch_request(*opcode, body) {
            Ok(response) => Reply::ok(response),
            Err(error) => Reply::refuse(format_args!("malformed tracker request: {error}")),
        }
    }
}

impl fmt::Debug for TrackerHandler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TrackerHandler").finish_non_exhaustive()
    }
}
