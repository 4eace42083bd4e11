//! The client side of the tracker's RPCs.
//!
//! A status can be larger than the transport's maximum message, so it is transferred in ranges of partitions.

use std::ops::Range;

use croupier_transport::{ClientFactory, PeerAddr};

use super::operations::{
    GetStatusPage, Operation, REQUEST_TAG, RegisterStatus, RegisterUpload, UploadStatusPart,
};
use super::state::Rejection;
use super::status::MapStatus;
use crate::error::tracker::TrackerError;

/// The maximum number of partitions of one status in one message. At about 8 bytes per block, this keeps
/// messages far below the default `TransportConfig::max_message_len` of 32 MiB.
const PARTITIONS_PER_MESSAGE: u32 = 1 << 18;
/// A status of at most this size is registered in one message, whatever its partition count.
const MAX_UNSPLIT_STATUS_SIZE: usize = 2 << 20;

#[derive(Clone, Debug)]
pub(super) struct RemoteTracker {
    pub(super) client_factory: ClientFactory,
    pub(super) peer: PeerAddr,
}

impl RemoteTracker {
    pub(super) async fn send_request<O: Operation>(&self, operation: O) -> Result<O::Output, TrackerError> {
        let mut request = vec![REQUEST_TAG, O::OPCODE];
        postcard::to_extend(&operation, &mut request)
            .expect("serializing an operation into a `Vec` cannot fail");
        let response = self.client_factory.client(&self.peer).await?.send_rpc(request).await?;
        let result: Result<O::Output, Rejection> =
            postcard::from_bytes(&response).map_err(|_| self.bad_reply_error())?;
        Ok(result?)
    }

    /// Sends `operation` in one message, or in parts if its status is large.
    pub(super) async fn send_status(&self, operation: RegisterStatus) -> Result<bool, TrackerError> {
        if operation.status.memory_size() <= MAX_UNSPLIT_STATUS_SIZE {
            return self.send_request(operation).await;
        }
        let RegisterStatus { status, start_epoch } = operation;
        let upload_id = crate::random::generate_id();
        let mut part_count = 0;
        for partitions in split_partitions(0..status.partition_count()) {
            self.send_request(UploadStatusPart { upload_id, part: status.slice_partitions(partitions) })
                .await?;
            part_count += 1;
        }
        self.send_request(RegisterUpload { upload_id, part_count, start_epoch }).await
    }

    /// Returns the statuses of `maps`, with only the blocks of `partitions`.
    pub(super) async fn fetch_statuses(
        &self,
        shuffle_id: u32,
        maps: Range<u32>,
        partitions: Range<u32>,
    ) -> Result<Vec<MapStatus>, TrackerError> {
        let first_range = split_partitions(partitions.clone()).next().unwrap_or(0..0);
        let first_parts = self.fetch_pages(shuffle_id, maps.clone(), first_range.clone()).await?;
        let partition_count = first_parts.iter().map(MapStatus::partition_count).max().unwrap_or(0);
        let remaining_partitions = first_range.end..partitions.end.min(partition_count);
        if first_range.is_empty() || remaining_partitions.is_empty() {
            return Ok(first_parts);
        }
        let mut parts_by_map: Vec<_> = first_parts.into_iter().map(|part| vec![part]).collect();
        for range in split_partitions(remaining_partitions) {
            let next_parts = self.fetch_pages(shuffle_id, maps.clone(), range).await?;
            parts_by_map.iter_mut().zip(next_parts).for_each(|(parts, part)| parts.push(part));
        }
        // The parts of a map are inconsistent if its output was removed and registered again between requests.
        let concat_parts = |(map_index, parts): (u32, Vec<MapStatus>)| {
            MapStatus::concat_parts(&parts)
                .ok_or(TrackerError::MissingOutput { shuffle: shuffle_id, map: map_index })
        };
        maps.zip(parts_by_map).map(concat_parts).collect()
    }

    /// Requests pages until there is a status for each of `maps`.
    async fn fetch_pages(
        &self,
        shuffle_id: u32,
        mut maps: Range<u32>,
        partitions: Range<u32>,
    ) -> Result<Vec<MapStatus>, TrackerError> {
        let mut statuses = Vec::new();
        while !maps.is_empty() {
            let request = GetStatusPage { shuffle_id, maps: maps.clone(), partitions: partitions.clone() };
            let page = self.send_request(request).await?;
            let is_next_map =
                |status: &MapStatus| status.shuffle() == shuffle_id && Some(status.map()) == maps.next();
            if page.is_empty() || !page.iter().all(is_next_map) {
                return Err(self.bad_reply_error());
            }
            statuses.extend(page);
        }
        Ok(statuses)
    }

    fn bad_reply_error(&self) -> TrackerError {
        TrackerError::BadReply(self.peer.clone())
    }
}

/// Splits `partitions` into consecutive ranges of at most [`PARTITIONS_PER_MESSAGE`].
fn split_partitions(partitions: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    let end = partitions.end;
    let starts = partitions.step_by(PARTITIONS_PER_MESSAGE as usize);
    starts.map(move |start| start..end.min(start.saturating_add(PARTITIONS_PER_MESSAGE)))
}
