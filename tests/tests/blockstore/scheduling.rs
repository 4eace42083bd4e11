//! How cold reads are grouped, ordered and limited. The `slow_device` suite checks the same on a real device.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};

use croupier_blockstore::files::{FileName, Index, LocalDirs};
use croupier_blockstore::{BlockId, BlockList, Blocks, LocalBlocks, OutputCache, OutputCacheConfig};
use croupier_faults::BadDisk;
use croupier_faults::leaks::{eventually, open_files_under};
use croupier_tests::outputs::{Outputs, assert_block, create_block_id, read_buffer};
use croupier_transport::Reply;
use croupier_transport::disk::Disk;
use croupier_transport::disk::fault::Operation;
use futures::future::join_all;
use futures::{FutureExt, poll};
use parking_lot::Mutex;

/// Occupies the only read thread of `disk` until the result is dropped.
async fn block_reads(disk: &Disk) -> mpsc::Sender<()> {
    let (release, released) = mpsc::channel();
    let (started, has_started) = tokio::sync::oneshot::channel();
    let disk = disk.clone();
    let job = move || {
        started.send(()).unwrap();
        Ok(released.recv().is_err())
    };
    tokio::spawn(async move { disk.run_read(job).await });
    has_started.await.unwrap();
    release
}

#[tokio::test]
async fn applications_alternate_and_other_jobs_do_not_queue_behind_reads() {
    let disk = Disk::new(1);
    let release = block_reads(&disk).await;
    let order = Arc::new(Mutex::new(String::new()));
    let create_job = |application: char| {
        let disk = disk.for_application(&application.to_string());
        let order = order.clone();
        let record = move || {
            order.lock().push(application);
            Ok(())
        };
        async move { disk.run_read(record).await.unwrap() }.boxed()
    };
    let mut cancelled = create_job('x');
    assert!(poll!(&mut cancelled).is_pending());
    let mut jobs = join_all("aaaaaabb".chars().map(create_job));
    assert!(poll!(&mut jobs).is_pending());
    drop(cancelled);
    assert_eq!(disk.run(|| Ok(7)).await.unwrap(), 7);

    drop(release);
    eventually("the jobs run although they are not polled", || order.lock().len() == 8).await;
    assert!(["ababaaaa", "babaaaaa"].contains(&order.lock().as_str()), "{order:?}");
}

#[tokio::test]
async fn a_job_that_panics_does_not_affect_later_jobs() {
    let disk = Disk::new(1);
    let error = disk.run::<()>(|| panic!("expected by the test")).await.unwrap_err();
    assert_eq!(error.to_string(), "a disk job panicked");
    assert_eq!(disk.run(|| Ok(7)).await.unwrap(), 7);
}

#[test]
fn a_job_fails_if_its_runtime_has_shut_down() {
    let handle = tokio::runtime::Runtime::new().unwrap().handle().clone();
    let _guard = handle.enter();
    let error = futures::executor::block_on(Disk::default().run(|| Ok(()))).unwrap_err();
    assert_eq!(error.to_string(), "the runtime has shut down");
}

#[tokio::test]
async fn concurrent_misses_open_each_file_once() {
    let outputs = Outputs::new(9, &[100; 200]);
    let blocks = outputs.open_blocks();
    let open_count = Arc::new(Mutex::new(0));
    let counted = open_count.clone();
    let index_path = outputs.dirs.path(FileName::Index { shuffle: 0, map: 8 });
    let _counter = BadDisk::failing(outputs.path(), ErrorKind::Other, move |operation, path| {
        *counted.lock() += usize::from(operation == Operation::Read && path == index_path);
        false
    });
    let stuck = BadDisk::stuck(outputs.path());
    let mut other_maps = join_all((0..8).map(|map| blocks.block(create_block_id(map, 0)).into_future()));
    assert!(poll!(&mut other_maps).is_pending());
    eventually("every thread is blocked", || stuck.hits() == 8).await;

    let replies = (0..200).map(|reduce| tokio::spawn(blocks.block(create_block_id(8, reduce)).into_future()));
    let replies: Vec<_> = replies.collect();
    for _ in 0..200 {
        tokio::task::yield_now().await;
    }
    assert_eq!(open_files_under(outputs.path()), 0, "a queued request holds no descriptor");
    drop(stuck);
    for (reduce, reply) in (0..).zip(replies) {
        assert_block(create_block_id(8, reduce), &reply.await.unwrap().unwrap(), 100);
    }
    assert_eq!(*open_count.lock(), 2, "the index is opened once and read once");
}

#[tokio::test]
async fn announced_adjacent_blocks_are_read_with_the_first_request() {
    const BLOCK_LEN: usize = 400 << 10;
    // The system's temporary directory may be a tmpfs, whose pages cannot be evicted.
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let dirs = LocalDirs::new([directory.path()], 1).unwrap();
    let mut writer = croupier_blockstore::files::MapOutputWriter::create(&dirs, 0, 0, 64, None).unwrap();
    (0..64).for_each(|partition| writer.write(partition, &[1; BLOCK_LEN]).unwrap());
    writer.commit().unwrap();
    let data = File::open(dirs.path(FileName::Data { shuffle: 0, map: 0 })).unwrap();
    data.sync_all().unwrap();
    rustix::fs::fadvise(&data, 0, None, rustix::fs::Advice::DontNeed).unwrap();

    let blocks = LocalBlocks::open(&dirs, &OutputCache::default()).unwrap();
    let announced: Arc<dyn BlockList> =
        Arc::new([8, 9, 11, 12, 60].map(|reduce| create_block_id(0, reduce)).to_vec());
    blocks.announce(Arc::downgrade(&announced));
    blocks.block(create_block_id(0, 10)).await.unwrap();
    let is_resident = |reduce: &u32| matches!(blocks.block(create_block_id(0, *reduce)), Reply::Now(Ok(_)));
    assert_eq!((0..64).filter(is_resident).collect::<Vec<_>>(), [8, 9, 10, 11, 12]);
}

#[tokio::test]
async fn only_the_requested_entries_of_a_large_index_are_read() {
    const PARTITION_COUNT: u32 = 400_000;
    let outputs = Outputs::new(1, &[1]);
    let data: Vec<_> = (0..PARTITION_COUNT).map(|partition| partition as u8).collect();
    fs::write(outputs.dirs.path(FileName::Data { shuffle: 0, map: 0 }), &data).unwrap();
    let index_path = outputs.dirs.path(FileName::Index { shuffle: 0, map: 0 });
    fs::write(&index_path, Index::from_lengths(data.iter().map(|_| 1)).to_bytes()).unwrap();
    File::options().write(true).open(&index_path).unwrap().write_all_at(&[0xff; 8], 8 * 5000).unwrap();

    let cache = OutputCache::default();
    let blocks = LocalBlocks::open(&outputs.dirs, &cache).unwrap();
    for reduce in [0, 77, 4998, PARTITION_COUNT - 1] {
        assert_eq!(read_buffer(&blocks.block(create_block_id(0, reduce)).await.unwrap()), [reduce as u8]);
    }
    let batch = BlockId::ShuffleBatch { shuffle: 0, map: 0, start: 10_000, end: PARTITION_COUNT };
    assert!(read_buffer(&blocks.block(batch).await.unwrap()) == data[10_000..]);
    for (reduce, expected) in [(5000, "negative length"), (PARTITION_COUNT, "its map has 400000 partitions")]
    {
        let error = blocks.block(create_block_id(0, reduce)).await.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(cache.index_bytes(), 0);
}

#[tokio::test]
async fn requests_over_the_descriptor_limit_wait_until_a_block_is_dropped() {
    let outputs = Outputs::new(30, &[10]);
    let cache =
        OutputCache::with_descriptor_limit(OutputCacheConfig { open_files: 6, ..Default::default() }, 10);
    let blocks = LocalBlocks::open(&outputs.dirs, &cache).unwrap();
    let received = Arc::new(Mutex::new(Vec::new()));
    for map in 0..30 {
        let reply = blocks.block(create_block_id(map, 0));
        let received = received.clone();
        tokio::spawn(async move {
            let body = reply.await.unwrap();
            assert_block(create_block_id(map, 0), &body, 10);
            received.lock().push(body);
        });
    }
    for count in [8, 8, 8, 6] {
        eventually("the application holds its share", || received.lock().len() >= count).await;
        assert!(received.lock().len() <= 10);
        received.lock().drain(..count);
    }
}

#[tokio::test]
async fn a_hung_disk_with_an_index_does_not_take_the_threads_of_the_disk_with_the_data() {
    // With two directories, the hash always selects the same one for both files of a map.
    let directories = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let dirs = LocalDirs::new(directories.each_ref().map(|directory| directory.path()), 64).unwrap();
    let outputs = Outputs::new(200, &[10]);
    let mut maps_by_disks = vec![vec![Vec::new(); 3]; 3];
    for map in 0..200 {
        let names = [FileName::Data { shuffle: 0, map }, FileName::Index { shuffle: 0, map }];
        for name in names {
            fs::create_dir_all(dirs.path(name).parent().unwrap()).unwrap();
            fs::copy(outputs.dirs.path(name), dirs.path(name)).unwrap();
        }
        let [data_disk, index_disk] = names.map(|name| dirs.locate(name).0);
        maps_by_disks[data_disk][index_disk].push(map);
    }
    let healthy_maps = &maps_by_disks[0][0];
    let split_maps = maps_by_disks[0][1].clone();
    assert!(!healthy_maps.is_empty() && split_maps.len() > 8);

    let blocks = LocalBlocks::open(&dirs, &OutputCache::default()).unwrap();
    let stuck = BadDisk::stuck(directories[1].path());
    let _cold = BadDisk::slow(directories[0].path(), std::time::Duration::ZERO);
    let replies: Vec<_> = split_maps
        .iter()
        .map(|&map| tokio::spawn(blocks.block(create_block_id(map, 0)).into_future()))
        .collect();
    eventually("every thread of the hung disk is blocked", || stuck.hits() == 8).await;
    assert_block(
        create_block_id(healthy_maps[0], 0),
        &blocks.block(create_block_id(healthy_maps[0], 0)).await.unwrap(),
        10,
    );
    drop(stuck);
    for (map, reply) in split_maps.into_iter().zip(replies) {
        assert_block(create_block_id(map, 0), &reply.await.unwrap().unwrap(), 10);
    }
}
