//! The streams that one connection has opened.
//!
//! A stream is freed when its last chunk is requested, when the client cancels it, or when the
//! connection closes. Until then, its memory counts against its application's share of the server's budget.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use croupier_transport::protocol::ChunkId;
use croupier_transport::{
    Failure, FailureReporter, ManagedBuffer, MemoryCharge, PeerText, Reply, StreamManager,
};
use foldhash::HashMap;

use super::activity::TransferGuard;
use super::id_list::BlockIdList;
use super::metrics::RejectionReason;
use super::request::{RequestContext, count_blocks};
use super::source::Blocks;
use super::state::ServerState;
use crate::block_id::BlockId;
use crate::message::{CANCELLABLE_STREAM_IDS, MAX_IDS};

const MAX_STREAMS_PER_CONNECTION: usize = 1 << 16;
const MAX_IDS_PER_CONNECTION: usize = 2 * MAX_IDS;
/// The capacity that an empty table keeps.
const RETAINED_TABLE_LEN: usize = 3;

pub(super) struct StreamTable {
    /// For requests that name no open stream. It has no executor.
    context: RequestContext,
    open_streams: HashMap<i64, OpenStream>,
    /// For each cancelled stream, the number of chunk requests that the client has yet to send.
    cancelled_streams: HashMap<i64, usize>,
    open_id_count: usize,
    /// The sum of [`OpenStream::get_memory_len`].
    open_stream_bytes: usize,
    charge: MemoryCharge,
    last_stream_id: i64,
    /// The stream and the block of the last request, if it was valid.
    last_chunk: Option<(i64, BlockId)>,
    /// The stream that was freed last, until the connection is idle. Its responses may still be queued.
    last_transfer: Option<Transfer>,
}

/// The part of a stream that outlasts its last chunk request.
struct Transfer {
    context: RequestContext,
    /// The reason for which a chunk of the stream would fail.
    reason: RejectionReason,
    _guard: Option<TransferGuard>,
}

/// Holds only block ids, and resolves each one when its chunk is requested.
struct OpenStream {
    transfer: Transfer,
    /// As in Spark, an unknown executor fails each chunk request, and not the request that opens the stream.
    blocks: Result<Arc<dyn Blocks>, Failure>,
    /// The source has a weak reference, from the announcement.
    ids: Arc<BlockIdList>,
    /// A bit for each of `ids`, so that each chunk is served once.
    served_bits: Box<[u8]>,
    opened_at: Instant,
    /// The index of the one chunk that is timed.
    sample_index: i32,
    /// The chunks that have been requested, including `discarded_chunk_count` whose fetch was cancelled.
    served_chunk_count: usize,
    discarded_chunk_count: usize,
    served_block_count: u64,
}

impl StreamTable {
    pub(super) fn new(context: RequestContext, charge: MemoryCharge) -> Self {
        Self {
            context,
            open_streams: HashMap::default(),
            cancelled_streams: HashMap::default(),
            open_id_count: 0,
            open_stream_bytes: 0,
            charge,
            // The random start makes a stream id from another connection invalid on this one.
            last_stream_id: CANCELLABLE_STREAM_IDS.start + fastrand::i64(0..1 << 40),
            last_chunk: None,
            last_transfer: None,
        }
    }

    /// Charges the connection's memory to `app`, unless it is already charged to an application.
    pub(super) fn set_application(&self, app: &str) {
        self.charge.set_application(app);
    }

    /// Opens a stream with one chunk for each of `ids`, and returns its stream id.
    pub(super) fn register_stream(
        &mut self,
        context: &RequestContext,
        blocks: Result<Arc<dyn Blocks>, Failure>,
        ids: BlockIdList,
    ) -> Result<i64, Failure> {
        self.last_stream_id += 1;
        if ids.len() == 0 {
            return Ok(self.last_stream_id);
        }
        self.reserve_ids(ids.len())?;
        let ids = Arc::new(ids);
        if let Ok(blocks) = &blocks {
            blocks.announce(Arc::<BlockIdList>::downgrade(&ids));
        }
        if self.context.connection.is_none() {
            self.context.connection.clone_from(&context.connection);
        }
        let transfer = Transfer {
            context: context.clone(),
            reason: if blocks.is_ok() {
                RejectionReason::BlockUnavailable
            } else {
                RejectionReason::UnknownExecutor
            },
            _guard: context.connection.clone().map(TransferGuard::new),
        };
        let stream = OpenStream {
            transfer,
            sample_index: fastrand::i32(0..ids.len() as i32),
            blocks,
            served_bits: vec![0; ids.len().div_ceil(8)].into(),
            ids,
            opened_at: Instant::now(),
            served_chunk_count: 0,
            discarded_chunk_count: 0,
            served_block_count: 0,
        };
        self.open_stream_bytes += stream.get_memory_len();
        self.open_streams.insert(self.last_stream_id, stream);
        self.update_charge();
        Ok(self.last_stream_id)
    }

    /// Frees stream `stream_id`, if it is open. Its remaining chunk requests get empty bodies.
    pub(super) fn cancel_stream(&mut self, stream_id: i64) {
        if let Some(stream) = self.open_streams.remove(&stream_id) {
            self.cancelled_streams.insert(stream_id, stream.ids.len() - stream.served_chunk_count);
            self.release_stream(stream);
        }
    }

    /// Stops counting `stream`, which has been removed from `open_streams`.
    fn release_stream(&mut self, stream: OpenStream) {
        stream.record_totals();
        self.open_id_count -= stream.ids.len();
        self.open_stream_bytes -= stream.get_memory_len();
        self.last_transfer = Some(stream.transfer);
        self.update_charge();
    }

    fn update_charge(&mut self) {
        let table_bytes = trim_table(&mut self.open_streams) + trim_table(&mut self.cancelled_streams);
        self.charge.resize(self.open_stream_bytes + table_bytes);
    }

    /// Counts a new stream of `id_count` ids against the limits.
    fn reserve_ids(&mut self, id_count: usize) -> Result<(), Failure> {
        let stream_count = self.open_streams.len() + self.cancelled_streams.len() + 1;
        check_limit("streams per connection", stream_count, MAX_STREAMS_PER_CONNECTION)?;
        check_limit("block ids per connection", self.open_id_count + id_count, MAX_IDS_PER_CONNECTION)?;
        let mut metrics = self.context.server.metrics.lock();
        metrics.open_streams += 1;
        metrics.open_ids += id_count as u64;
        self.open_id_count += id_count;
        Ok(())
    }

    /// Replies to a chunk request for a stream that is not open.
    fn reply_for_closed_stream(&mut self, stream_id: i64) -> Reply<ManagedBuffer> {
        let Entry::Occupied(mut remaining_count) = self.cancelled_streams.entry(stream_id) else {
            return Reply::refuse(format_args!(
                "Requested chunk not available since streamId {stream_id} is closed"
            ));
        };
        *remaining_count.get_mut() -= 1;
        if *remaining_count.get() == 0 {
            remaining_count.remove();
            self.update_charge();
        }
        // The client discards this reply. A failure would be logged and counted as a rejected request.
        Reply::ok(ManagedBuffer::default())
    }
}

impl StreamManager for StreamTable {
    fn chunk(&mut self, ChunkId { stream: stream_id, index }: ChunkId) -> Reply<ManagedBuffer> {
        self.last_chunk = None;
        let Entry::Occupied(mut entry) = self.open_streams.entry(stream_id) else {
            return self.reply_for_closed_stream(stream_id);
        };
        let stream = entry.get_mut();
        let Some(id) = usize::try_from(index).ok().and_then(|index| stream.take_id(index)) else {
            return Reply::refuse(format_args!(
                "chunk index {index} of stream {stream_id} is out of range or has already been served"
            ));
        };
        stream.served_chunk_count += 1;
        stream.served_block_count += count_blocks(id);
        self.last_chunk = Some((stream_id, id));
        let reply = match &stream.blocks {
            Ok(blocks) if index == stream.sample_index => {
                time_read(&self.context.server, || blocks.block_as_of(id, stream.opened_at))
            }
            Ok(blocks) => blocks.block_as_of(id, stream.opened_at),
            Err(failure) => failure.clone().into(),
        };
        if stream.served_chunk_count == stream.ids.len() {
            let stream = entry.remove();
            self.release_stream(stream);
        }
        reply
    }

    fn open_stream(&mut self, name: &str) -> Reply<ManagedBuffer> {
        self.last_chunk = None;
        match parse_chunk_id(name) {
            Some(chunk) => self.chunk(chunk),
            None => Reply::refuse(format_args!(
                "invalid stream name \"{}\": expected STREAMID_CHUNKINDEX",
                PeerText(name)
            )),
        }
    }

    fn discard_chunk(&mut self, ChunkId { stream: stream_id, index }: ChunkId) {
        let Entry::Occupied(mut entry) = self.open_streams.entry(stream_id) else {
            return drop(self.reply_for_closed_stream(stream_id));
        };
        let stream = entry.get_mut();
        if usize::try_from(index).ok().and_then(|index| stream.take_id(index)).is_some() {
            stream.served_chunk_count += 1;
            stream.discarded_chunk_count += 1;
        }
        if stream.served_chunk_count == stream.ids.len() {
            let stream = entry.remove();
            self.release_stream(stream);
        }
    }

    fn discard_stream(&mut self, name: &str) {
        if let Some(chunk) = parse_chunk_id(name) {
            self.discard_chunk(chunk);
        }
    }

    fn has_open_streams(&self) -> bool {
        !self.open_streams.is_empty()
    }

    fn create_failure_reporter(&mut self) -> Option<FailureReporter> {
        let Some((stream_id, id)) = self.last_chunk else {
            return Some(self.context.create_failure_reporter(RejectionReason::InvalidRequest, None));
        };
        let open_transfer = self.open_streams.get(&stream_id).map(|stream| &stream.transfer);
        let transfer = open_transfer.or(self.last_transfer.as_ref())?;
        Some(transfer.context.create_failure_reporter(transfer.reason, Some(id)))
    }

    fn handle_idle(&mut self) {
        self.last_transfer = None;
    }
}

impl Drop for StreamTable {
    fn drop(&mut self) {
        self.open_streams.values().for_each(OpenStream::record_totals);
    }
}

impl OpenStream {
    /// Returns the id of chunk `index` and marks it served. Returns `None` if it does not exist or was served.
    fn take_id(&mut self, index: usize) -> Option<BlockId> {
        let id = self.ids.get(index)?;
        let bits = &mut self.served_bits[index / 8];
        let mask = 1 << (index % 8);
        let is_served = *bits & mask != 0;
        *bits |= mask;
        (!is_served).then_some(id)
    }

    /// The bytes that the stream has allocated.
    fn get_memory_len(&self) -> usize {
        let failure_len = match &self.blocks {
            Ok(_) => 0,
            Err(Failure::Refuse(text) | Failure::Disconnect(text)) => text.capacity(),
            Err(failure) => failure.to_string().len(),
        };
        let id_bytes = size_of::<BlockIdList>() + self.ids.get_memory_len() + self.served_bits.len();
        id_bytes + failure_len + self.transfer.context.get_memory_len()
    }

    /// Adds the stream, which has ended, to the totals of the server and of its application.
    fn record_totals(&self) {
        let RequestContext { server, connection, .. } = &self.transfer.context;
        if let Some(connection) = connection {
            connection.record_requested_blocks(self.served_block_count);
        }
        let mut metrics = server.metrics.lock();
        metrics.open_streams -= 1;
        metrics.open_ids -= self.ids.len() as u64;
        metrics.chunks += (self.served_chunk_count - self.discarded_chunk_count) as u64;
        metrics.blocks = metrics.blocks.wrapping_add(self.served_block_count);
    }
}

/// Calls `read`, and records the time until its reply is complete.
#[inline(never)]
fn time_read(server: &Arc<ServerState>, read: impl FnOnce() -> Reply<ManagedBuffer>) -> Reply<ManagedBuffer> {
    let server = server.clone();
    let start_time = Instant::now();
    read().map(move |block| {
        let duration = start_time.elapsed();
        server.metrics.lock().read_latency.record(duration);
        block
    })
}

/// Shrinks `table` if it is mostly empty, and returns the bytes that it has allocated.
fn trim_table<V>(table: &mut HashMap<i64, V>) -> usize {
    if table.len() < table.capacity() / 4 {
        table.shrink_to(RETAINED_TABLE_LEN.max(2 * table.len()));
    }
    table.capacity() * size_of::<(i64, V)>()
}

fn parse_chunk_id(name: &str) -> Option<ChunkId> {
    let (stream, index) = name.split_once('_')?;
    Some(ChunkId { stream: stream.parse().ok()?, index: index.parse().ok()? })
}

/// Exceeding a limit closes the connection, which frees its streams and makes the client retry.
fn check_limit(limit_name: &str, count: usize, limit: usize) -> Result<(), Failure> {
    if count > limit {
        return Err(Failure::Disconnect(format!(
            "open stream limit exceeded: {limit_name} is {count}, maximum {limit}"
        )));
    }
    Ok(())
}
