//! The device itself, on which the other tests rely.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use croupier_blockstore::files::FileName;
use croupier_slow_device::{Counters, evict_page_cache};
use croupier_tests::outputs::{create_block_id, generate_block_bytes};
use rustix::fs::{Advice, fadvise};

use crate::support::{Dataset, Node};

const PAGE_LEN: usize = 4096;
const PAGES: Dataset = Dataset { name: "pages", map_count: 1, partition_count: 64, block_len: PAGE_LEN };

/// Opens the only data file, with readahead disabled.
fn open_data_file(node: &Node) -> File {
    let file =
        File::open(PAGES.get_dirs(node.device.path()).path(FileName::Data { shuffle: 0, map: 0 })).unwrap();
    fadvise(&file, 0, None, Advice::Random).unwrap();
    file
}

fn verify_page(file: &File, index: u32) {
    let mut page = [0; PAGE_LEN];
    file.read_exact_at(&mut page, u64::from(index) * PAGE_LEN as u64).unwrap();
    assert!(
        page[..] == generate_block_bytes(create_block_id(0, index), PAGE_LEN),
        "page {index} has the wrong content"
    );
}

#[tokio::test]
async fn counters_distinguish_seeks_sequential_reads_and_cache_hits() {
    let node = Node::create(&[PAGES]).await;
    let file = open_data_file(&node);
    for _ in 0..2 {
        node.device.reset_counters().unwrap();
        for index in [10, 11, 12, 40, 10, 40] {
            verify_page(&file, index);
        }
        assert_eq!(
            node.device.get_counters().unwrap(),
            Counters { reads: 4, seeks: 2, bytes: 4 * PAGE_LEN as u64 }
        );
        evict_page_cache(node.device.path()).unwrap();
    }
}

#[tokio::test]
async fn hang_blocks_a_read_until_the_device_resumes() {
    let node = Node::create(&[PAGES]).await;
    let file = open_data_file(&node);
    node.device.reset_counters().unwrap();
    let hang = node.device.hang().unwrap();
    let read = tokio::task::spawn_blocking(move || verify_page(&file, 5));
    node.wait_for_reads(1).await;
    assert!(!read.is_finished());
    drop(hang);
    read.await.unwrap();
}

#[tokio::test]
async fn drop_removes_the_mounts_and_their_directory() {
    let node = Node::create(&[PAGES]).await;
    let directory = node.device.path().parent().unwrap().to_owned();
    let count_mounts =
        || fs::read_to_string("/proc/self/mounts").unwrap().matches(directory.to_str().unwrap()).count();
    assert_eq!(count_mounts(), 3);
    drop(node);
    assert_eq!(count_mounts(), 0);
    assert!(!directory.exists());
}
