//! Mappers that push blocks, and the driver that finalizes them. Both services get this same client.
//!
//! It writes frames directly, so that it takes as little as possible of the cores that it shares with the service.

use std::io::IoSlice;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::BytesMut;
use croupier_blockstore::ExecutorId;
use croupier_blockstore::files::LocalDirs;
use croupier_blockstore::message::BlockMessage;
use croupier_transport::protocol::{Header, Message};
use croupier_transport::{PeerAddr, TransportClient, TransportContext};
use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

/// Each has its own connection, as each executor does.
pub(super) const MAPPER_COUNT: usize = 64;
const APP_ID: &str = "application_1700000000000_0001";
const NO_ATTEMPT: i32 = -1;

/// The blocks of one shuffle.
#[derive(Clone, Copy)]
pub(super) struct Workload {
    pub(super) block_len: usize,
    pub(super) partition_count: usize,
    /// Each mapper pushes the blocks of this many maps, one map after another.
    pub(super) maps_per_mapper: usize,
}

impl Workload {
    pub(super) fn get_block_count(&self) -> usize {
        MAPPER_COUNT * self.maps_per_mapper * self.partition_count
    }

    pub(super) fn get_total_len(&self) -> usize {
        self.get_block_count() * self.block_len
    }
}

pub(super) struct Application {
    peer: PeerAddr,
    driver: TransportClient,
    next_shuffle_id: i32,
}

impl Application {
    /// Creates an executor's directories in `root`, and registers them with the service at `peer`.
    pub(super) async fn register(peer: PeerAddr, root: &Path) -> Result<Self> {
        let local_dir = root.join("blockmgr-1");
        std::fs::create_dir(&local_dir)?;
        for index in 0..LocalDirs::DEFAULT_SUB_DIRS {
            std::fs::create_dir_all(root.join(format!("merge_manager/{index:02x}")))?;
        }
        let registration = BlockMessage::RegisterExecutor {
            executor: ExecutorId::new(APP_ID, "1"),
            local_dirs: vec![local_dir.display().to_string()],
            sub_dirs: LocalDirs::DEFAULT_SUB_DIRS.cast_signed(),
            shuffle_manager:
                r#"org.apache.spark.shuffle.sort.SortShuffleManager:{"mergeDir":"merge_manager"}"#.into(),
        };
        let driver = TransportContext::default().client_factory().connect(&peer).await?;
        driver.send_rpc(registration.encode()).await?;
        Ok(Self { peer, driver, next_shuffle_id: 0 })
    }

    /// Pushes and finalizes a new shuffle. Returns the number of blocks that were merged.
    pub(super) async fn merge_shuffle(&mut self, workload: Workload) -> Result<u64> {
        let shuffle_id = self.next_shuffle_id;
        self.next_shuffle_id += 1;
        let mut block = vec![0; workload.block_len];
        fastrand::fill(&mut block);
        let block: Arc<[u8]> = block.into();
        let mappers = (0..MAPPER_COUNT).map(|index| {
            let mapper = Mapper { index, shuffle_id, workload, block: block.clone() };
            let task = tokio::spawn(mapper.run(self.peer.clone()));
            async { task.await? }
        });
        try_join_all(mappers).await?;

        let app_id = APP_ID.to_owned();
        let request =
            BlockMessage::FinalizeShuffleMerge { app_id, attempt_id: NO_ATTEMPT, shuffle_id, merge_id: 0 };
        let response = BlockMessage::decode(&self.driver.send_rpc(request.encode()).await?)?;
        let BlockMessage::MergeStatuses { bitmaps, sizes, .. } = response else {
            bail!("expected MergeStatuses, got {}", response.name());
        };
        for (bitmap, size) in bitmaps.iter().zip(sizes) {
            let expected_size = bitmap.len() * workload.block_len as u64;
            ensure!(size as u64 == expected_size, "a partition has {size} bytes, expected {expected_size}");
        }
        Ok(bitmaps.iter().map(|bitmap| bitmap.len()).sum())
    }

    /// Asks the service to delete the files of the last shuffle.
    pub(super) async fn remove_shuffle(&self) -> Result<()> {
        let shuffle_id = self.next_shuffle_id - 1;
        let app_id = APP_ID.to_owned();
        let request =
            BlockMessage::RemoveShuffleMerge { app_id, attempt_id: NO_ATTEMPT, shuffle_id, merge_id: -1 };
        Ok(self.driver.send_one_way(request.encode()).await?)
    }
}

struct Mapper {
    index: usize,
    shuffle_id: i32,
    workload: Workload,
    block: Arc<[u8]>,
}

impl Mapper {
    async fn run(self, peer: PeerAddr) -> Result<()> {
        let mut stream = TcpStream::connect((peer.host(), peer.port())).await?;
        stream.set_nodelay(true)?;
        let (reader, writer) = stream.split();
        let response_count = self.workload.maps_per_mapper * self.workload.partition_count;
        tokio::try_join!(self.push_maps(writer), read_responses(reader, response_count))?;
        Ok(())
    }

    /// Spark's mappers start at random partitions too, which makes collisions rare.
    async fn push_maps(&self, mut writer: WriteHalf<'_>) -> Result<()> {
        let Workload { partition_count, maps_per_mapper, .. } = self.workload;
        for map_index in (0..maps_per_mapper).map(|wave| wave * MAPPER_COUNT + self.index) {
            let first_partition = fastrand::Rng::with_seed(map_index as u64).usize(..partition_count);
            let mut headers = Vec::new();
            for offset in 0..partition_count {
                self.create_header(map_index, (first_partition + offset) % partition_count)
                    .encode(&mut headers);
            }
            let frames =
                headers.chunks(headers.len() / partition_count).flat_map(|header| [header, &self.block]);
            let mut slices: Vec<_> = frames.map(IoSlice::new).collect();
            let mut remaining = &mut slices[..];
            while !remaining.is_empty() {
                let written_len = writer.write_vectored(remaining).await?;
                IoSlice::advance_slices(&mut remaining, written_len);
            }
        }
        Ok(())
    }

    fn create_header(&self, map_index: usize, partition: usize) -> Header {
        let push = BlockMessage::PushBlockStream {
            app_id: APP_ID.to_owned(),
            attempt_id: NO_ATTEMPT,
            shuffle_id: self.shuffle_id,
            merge_id: 0,
            map_index: map_index as i32,
            reduce_id: partition as i32,
            index: 0,
        };
        let request_id = (map_index * self.workload.partition_count + partition) as i64;
        Header {
            message: Message::UploadStream { request_id, meta: push.encode() },
            body_len: self.block.len() as u64,
        }
    }
}

/// Any return code is accepted, since finalizing reports which blocks were merged.
async fn read_responses(mut reader: ReadHalf<'_>, mut remaining_count: usize) -> Result<()> {
    let mut buffer = BytesMut::new();
    while remaining_count > 0 {
        buffer.reserve(64 << 10);
        ensure!(reader.read_buf(&mut buffer).await? > 0, "the service closed the connection");
        while let Some((header, header_len)) = Header::decode(&buffer).context("invalid response")?
            && let frame_len = header_len + header.body_len as usize
            && frame_len <= buffer.len()
        {
            ensure!(
                matches!(header.message, Message::RpcResponse { .. }),
                "a push failed: {:?}",
                header.message
            );
            bytes::Buf::advance(&mut buffer, frame_len);
            remaining_count -= 1;
        }
    }
    Ok(())
}
