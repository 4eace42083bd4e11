//! Heap usage during transfers. The allocator counts for the entire process, so tests run one at a time.

mod server_budget;

use std::io::Read;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use croupier_blockstore::ExecutorId;
use croupier_blockstore::message::BlockMessage;
use croupier_faults::MockPeer;
use croupier_faults::leaks::{CountingAllocator, assert_none_under, eventually, open_files_under};
use croupier_shuffle::fetch::{BlockRequest, FetchBudget, FetchConfig, FetchContext, Location};
use croupier_tests::outputs::{Outputs, RunningServer, assert_block, create_block_id, create_client};
use croupier_transport::protocol::{ChunkId, Frame, Message};
use croupier_transport::{TransportConfig, TransportContext};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator;

const MIB: usize = 1 << 20;

/// Runs `test` on a new runtime, which is dropped with all its tasks before the next test starts.
fn run_exclusively(test: impl Future<Output = ()>) {
    static LOCK: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _guard = LOCK.lock();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test);
}

/// Resets the peak to the current usage, and returns that usage.
fn reset_peak() -> usize {
    HEAP.reset_peak_usage();
    HEAP.current_usage()
}

fn create_context(config: &FetchConfig) -> FetchContext {
    FetchContext::new(config.clone(), tokio::runtime::Handle::current())
        .client(create_client(&TransportContext::default()))
}

fn build_requests(
    server: &RunningServer,
    blocks: impl IntoIterator<Item = (u64, u32, usize)>,
) -> Vec<(Location, Vec<BlockRequest>)> {
    let request =
        |(map, reduce, hint)| BlockRequest { id: create_block_id(map, reduce), size_hint: hint as u64 };
    vec![(Location::new("0", server.peer.clone()), blocks.into_iter().map(request).collect())]
}

#[test]
fn fetchers_whose_blocks_are_ten_times_their_hints_stay_inside_a_shared_budget() {
    run_exclusively(async {
        let outputs = Outputs::new(20, &[MIB]);
        let spool_directory = tempfile::tempdir().unwrap();
        let server = outputs.serve().await;
        let budget = FetchBudget::new(64 * MIB as u64);
        let config = FetchConfig {
            budget: budget.clone(),
            temp_dir: Some(spool_directory.path().into()),
            ..Default::default()
        };
        let context = create_context(&config);
        let initial_usage = reset_peak();
        let to_disk = join_all((0..32).map(async |_| {
            let mut fetcher = context.fetch(build_requests(&server, (0..20).map(|map| (map, 0, MIB / 10))));
            while let Some(fetched) = fetcher.try_next().await.unwrap() {
                assert_block(fetched.id(), fetched.buffer(), MIB);
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            assert_eq!(fetcher.metrics().remote_blocks, 20);
            fetcher.metrics().blocks_to_disk
        }));
        assert!(
            to_disk.await.iter().sum::<u64>() > 0 && budget.peak() <= 64 * MIB as u64 && budget.used() == 0
        );
        // The rest is this test's own copies of a block, and the connections' buffers at both ends.
        let growth = HEAP.peak_usage() - initial_usage;
        assert!(growth < 64 * MIB * 5 / 4, "the heap grew by {growth}");
        assert_none_under(spool_directory.path()).await;
    });
}

#[test]
fn small_blocks_kept_from_large_reads_retain_no_other_memory() {
    run_exclusively(async {
        let outputs = Outputs::new(1, &[30_000, 1024, 30_000, 30_000]);
        let server = outputs.serve().await;
        let config = FetchConfig::default();
        let context = create_context(&config);
        let initial_usage = reset_peak();
        let mut kept = Vec::with_capacity(10_000);
        for _ in 0..10_000 {
            let fetcher = context.fetch(build_requests(
                &server,
                [(0, 0, 30_000), (0, 1, 1024), (0, 2, 30_000), (0, 3, 30_000)],
            ));
            kept.extend(
                fetcher
                    .map(Result::unwrap)
                    .collect::<Vec<_>>()
                    .await
                    .into_iter()
                    .filter(|fetched| fetched.id() == create_block_id(0, 1)),
            );
        }
        let counted = config.budget.used() as usize;
        assert!(kept.len() == 10_000 && counted >= 10_000 * 1024);
        eventually("the heap is within a fifth of what is counted", || {
            HEAP.current_usage() - initial_usage < counted * 6 / 5
        })
        .await;
    });
}

#[test]
fn blocks_that_share_their_read_buffers_retain_a_bounded_amount() {
    run_exclusively(async {
        const BLOCK_LEN: usize = 4000;
        let outputs = Outputs::new(1, &[BLOCK_LEN; 500]);
        let server = outputs.serve().await;
        let context = create_context(&FetchConfig::default());
        let initial_usage = reset_peak();
        let mut kept = Vec::new();
        for _ in 0..40 {
            let mut fetcher =
                context.fetch(build_requests(&server, (0..500).map(|reduce| (0, reduce, BLOCK_LEN))));
            let mut block_count = 0;
            while let Some(fetched) = fetcher.try_next().await.unwrap() {
                block_count += 1;
                kept.extend((block_count % 50 == 0).then_some(fetched));
            }
        }
        assert_eq!(kept.len(), 400);
        kept.iter().for_each(|fetched| assert_block(fetched.id(), fetched.buffer(), BLOCK_LEN));
        // Without the bound of 4 MiB, they would retain all 80 MB.
        eventually("the heap is within 6 MiB of the blocks", || {
            HEAP.current_usage().saturating_sub(initial_usage) < kept.len() * BLOCK_LEN + 6 * MIB
        })
        .await;
    });
}

#[test]
fn a_five_gibibyte_block_with_a_tiny_hint_streams_to_disk_in_constant_memory() {
    run_exclusively(async {
        const LEN: u64 = 5 << 30;
        let outputs = Outputs::new(0, &[]);
        let spool_directory = tempfile::tempdir().unwrap();
        let marker_offsets = [0, (2 << 30) - 4, (4 << 30) - 4, LEN - 8];
        let data = outputs.write_sparse(0, &[7, LEN]);
        marker_offsets
            .iter()
            .for_each(|&offset| data.write_all_at(&(!offset).to_le_bytes(), 7 + offset).unwrap());
        let server = outputs.serve().await;
        let config = FetchConfig { temp_dir: Some(spool_directory.path().into()), ..Default::default() };
        let initial_usage = reset_peak();
        let fetched = create_context(&config)
            .fetch(build_requests(&server, [(0, 1, 100)]))
            .try_next()
            .await
            .unwrap()
            .unwrap();
        assert!(HEAP.peak_usage() - initial_usage < 4 * MIB);

        assert_eq!(fetched.buffer().len(), LEN);
        let mut reader = fetched.buffer().reader();
        let mut received = vec![0; MIB];
        let mut sent = vec![0; MIB];
        for offset in (0..LEN).step_by(MIB) {
            reader.read_exact(&mut received).unwrap();
            data.read_exact_at(&mut sent, 7 + offset).unwrap();
            assert!(received == sent, "the bytes from {offset} differ");
        }
        drop((reader, fetched));
        assert_none_under(spool_directory.path()).await;
    });
}

#[test]
fn clients_that_request_a_gibibyte_and_never_read_use_little_memory_and_time_out() {
    run_exclusively(async {
        let outputs = Outputs::new(8, &[16 << 10, MIB]);
        let server = outputs
            .serve_with(TransportConfig { idle_timeout: Duration::from_secs(3), ..Default::default() })
            .await;
        let mut stalled = Vec::new();
        let initial_usage = HEAP.current_usage();
        for reduce in (0..2).cycle().take(50) {
            let count = [1 << 16, 1 << 10][reduce];
            let mut peer = MockPeer::connect(server.transport.local_addr()).await;
            let map_ids = (0..8).collect();
            let reduce_ids = vec![vec![reduce as i32; count / 8]; 8];
            let executor = ExecutorId::new("app", "0");
            let open = BlockMessage::FetchShuffleBlocks {
                executor,
                shuffle_id: 0,
                map_ids,
                reduce_ids,
                batch: false,
            };
            peer.send(Message::RpcRequest { request_id: 1 }, open.encode()).await;
            let handle = BlockMessage::decode(&peer.receive().await.unwrap().body);
            let Ok(BlockMessage::StreamHandle { stream_id: stream, num_chunks }) = handle else {
                panic!("{handle:?}")
            };
            let encode_request = |index| {
                Frame::new(Message::ChunkFetchRequest { chunk: ChunkId { stream, index } }, "").to_vec()
            };
            assert!(peer.send_bytes(&(0..num_chunks).flat_map(encode_request).collect::<Vec<_>>()).await);
            stalled.push(peer);
        }
        let healthy = create_context(&FetchConfig::default())
            .fetch(build_requests(&server, (0..8).map(|map| (map, 0, 16 << 10))));
        assert_eq!(
            healthy
                .map(|result| result
                    .map(|fetched| assert_block(fetched.id(), fetched.buffer(), 16 << 10))
                    .unwrap())
                .count()
                .await,
            8
        );
        // Of the 50 GiB requested, a server holds the ids and one buffer in each direction for each connection.
        let growth = HEAP.current_usage() - initial_usage;
        assert!(growth < 80 * MIB && open_files_under(outputs.path()) <= 8, "the heap grew by {growth}");

        eventually("the stalled clients are dropped", || server.context.metrics().connections_failed == 50)
            .await;
        eventually("their streams are closed", || server.blocks.metrics().open_streams == 0).await;
    });
}
