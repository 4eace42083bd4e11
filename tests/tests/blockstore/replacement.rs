//! One attempt's offsets are never used with another attempt's data.

use std::fs;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};

use croupier_blockstore::files::{FileName, Index};
use croupier_blockstore::{Blocks, LocalBlocks};
use croupier_tests::outputs::{Outputs, create_block_id, create_client, generate_block_bytes, read_buffer};
use futures::{FutureExt, StreamExt};

/// The totals are equal, so the length of the data file cannot distinguish them.
const LAYOUTS: [[usize; 2]; 2] = [[100, 50_000], [50_000, 100]];

async fn read_second_partition(blocks: &LocalBlocks) -> Option<Vec<u8>> {
    blocks.block(create_block_id(0, 1)).await.ok().map(|body| read_buffer(&body))
}

#[tokio::test]
async fn a_replaced_overwritten_or_deleted_output_is_detected_immediately() {
    let outputs = Outputs::new(1, &LAYOUTS[0]);
    let blocks = outputs.open_blocks();
    assert!(
        read_second_partition(&blocks).await == Some(generate_block_bytes(create_block_id(0, 1), 50_000))
    );

    outputs.write_map(0, &LAYOUTS[1]);
    assert!(read_second_partition(&blocks).await == Some(generate_block_bytes(create_block_id(0, 1), 100)));

    fs::write(outputs.dirs.path(FileName::Data { shuffle: 0, map: 0 }), "in place").unwrap();
    fs::write(
        outputs.dirs.path(FileName::Index { shuffle: 0, map: 0 }),
        Index::from_lengths([3, 5]).to_bytes(),
    )
    .unwrap();
    assert_eq!(read_second_partition(&blocks).await.unwrap(), b"place");

    outputs.dirs.remove_shuffle(0).unwrap();
    assert_eq!(read_second_partition(&blocks).await, None);
}

#[tokio::test]
async fn a_busy_output_follows_a_commit_immediately_and_any_other_change_after_10_ms() {
    let outputs = Outputs::new(1, &LAYOUTS[0]);
    let blocks = outputs.open_blocks();
    let request_repeatedly = async || {
        for _ in 0..100 {
            assert!(blocks.block(create_block_id(0, 1)).await.is_ok());
        }
    };
    request_repeatedly().await;
    outputs.write_map(0, &LAYOUTS[1]);
    assert!(read_second_partition(&blocks).await == Some(generate_block_bytes(create_block_id(0, 1), 100)));

    request_repeatedly().await;
    outputs.dirs.remove_shuffle(0).unwrap();
    tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    assert_eq!(read_second_partition(&blocks).await, None);
}

#[tokio::test]
async fn a_change_of_only_the_index_is_detected_after_one_second() {
    let outputs = Outputs::new(1, &LAYOUTS[0]);
    let blocks = outputs.open_blocks();
    assert!(read_second_partition(&blocks).await.is_some());
    fs::remove_file(outputs.dirs.path(FileName::Index { shuffle: 0, map: 0 })).unwrap();
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert_eq!(read_second_partition(&blocks).await, None);
}

#[test]
fn fetches_that_race_with_replacements_see_one_attempt_or_an_error() {
    let outputs = Outputs::new(1, &LAYOUTS[0]);
    let is_done = AtomicBool::new(false);
    let attempts = LAYOUTS.map(|layout| generate_block_bytes(create_block_id(0, 1), layout[1]));
    let fetch_until_both_are_seen = async {
        let server = outputs.serve().await;
        let client = create_client(&server.context);
        let mut seen = [0; 2];
        while seen.iter().any(|&count| count < 500) {
            if let Some((_, Ok(body))) =
                client.fetch(&server.peer, "0", vec![create_block_id(0, 1)]).next().await
            {
                seen[attempts.iter().position(|attempt| *attempt == read_buffer(&body))?] += 1;
            }
        }
        Some(())
    };
    let unmixed = std::thread::scope(|scope| {
        scope.spawn(|| {
            LAYOUTS
                .iter()
                .cycle()
                .take_while(|_| !is_done.load(Ordering::Relaxed))
                .for_each(|layout| outputs.write_map(0, layout))
        });
        // A panic must also stop the writer thread, or the scope would never end.
        let fetch = AssertUnwindSafe(fetch_until_both_are_seen).catch_unwind();
        let unmixed = tokio::runtime::Runtime::new().unwrap().block_on(fetch);
        is_done.store(true, Ordering::Relaxed);
        unmixed.unwrap()
    });
    assert!(unmixed.is_some(), "a block was a mix of two attempts");
}
