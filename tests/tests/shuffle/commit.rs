//! A map output is committed atomically, and the first intact attempt wins.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::sync::Barrier;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs};

use croupier_blockstore::files::{ChecksumAlgorithm, FileName, MAX_PARTITIONS, MapOutputWriter};
use croupier_faults::BadDisk;
use croupier_shuffle::{
    HashPartitioner, Pairs, Shuffle, ShuffleConfig, ShuffleManager, ShuffleSpec, ShuffleWriter,
};
use croupier_tests::shuffles::{Executor, RUNTIME, Records, generate_random_records, read_sorted_records};

const MAP_ID: u64 = 7;

fn create_spec(id: u32) -> ShuffleSpec {
    ShuffleSpec::pairs(id, 1, HashPartitioner::new(5))
}

fn generate_records(attempt: u64) -> Records {
    generate_random_records(attempt, 100 + attempt as u32, 20)
}

fn start_attempt(shuffle: &Shuffle, number: u64) -> ShuffleWriter<Pairs> {
    let mut writer = shuffle.writer_with_id(0, MAP_ID).unwrap();
    generate_records(number).iter().for_each(|(key, value)| writer.write(key, value).unwrap());
    writer
}

#[test]
fn of_racing_attempts_one_wins_and_all_report_its_output() {
    let executor = Executor::default();
    for id in 0..20 {
        let shuffle = executor.register(create_spec(id));
        let barrier = &Barrier::new(4);
        let outputs = std::thread::scope(|scope| {
            let spawn_commit = |number| {
                let writer = start_attempt(&shuffle, number);
                scope.spawn(move || {
                    barrier.wait();
                    writer.commit().unwrap()
                })
            };
            [0, 1, 2, 3].map(spawn_commit).map(|thread| thread.join().unwrap())
        });
        let winners: Vec<_> = (0..4).filter(|&number| outputs[number].won).collect();
        assert_eq!(winners.len(), 1);
        assert!(outputs.iter().all(|output| output.status == outputs[0].status));
        RUNTIME.block_on(executor.manager.tracker().register(outputs[0].status.clone())).unwrap();
        assert_eq!(read_sorted_records(&shuffle).unwrap(), generate_records(winners[0] as u64));
    }
    assert_eq!(executor.list_files().len(), 20 * 3);
}

#[test]
fn a_dropped_or_failed_later_attempt_does_not_change_the_committed_output() {
    let executor = Executor::new(ShuffleConfig::default().spill_after_records(30), 64 << 20);
    let shuffle = executor.register(create_spec(0));
    let dropped = start_attempt(&shuffle, 1);
    let failing = start_attempt(&shuffle, 2);
    let _ = executor.commit_and_register(start_attempt(&shuffle, 0));
    drop(dropped);
    let full = BadDisk::full(executor.directory.path(), 100);
    failing.commit().unwrap_err();
    drop(full);
    assert_eq!(read_sorted_records(&shuffle).unwrap(), generate_records(0));
    assert_eq!(executor.list_files().len(), 3);
}

#[test]
fn an_earlier_output_whose_files_disagree_is_replaced() {
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(0));
    fs::write(executor.get_data_path(&start_attempt(&shuffle, 0).commit().unwrap().status), b"cut").unwrap();
    assert!(executor.commit_and_register(start_attempt(&shuffle, 1)).won);
    assert_eq!(read_sorted_records(&shuffle).unwrap(), generate_records(1));
}

#[test]
fn a_rerun_with_the_same_map_id_replaces_an_output_with_any_corrupt_byte() {
    for checksum in [Some(ChecksumAlgorithm::Adler32), None] {
        let executor = Executor::new(ShuffleConfig::default().checksum(checksum), 64 << 20);
        let shuffle = executor.register(create_spec(0));
        let _ = executor.commit_and_register(start_attempt(&shuffle, 0));
        assert!(!start_attempt(&shuffle, 1).commit().unwrap().won, "an intact output is kept");
        let mut random = fastrand::Rng::with_seed(1);
        for (attempt, path) in (0..60).zip(executor.list_files().into_iter().cycle()) {
            let mut bytes = fs::read(&path).unwrap();
            let offset = random.usize(..bytes.len());
            bytes[offset] ^= 1 << random.u8(..8);
            fs::write(&path, bytes).unwrap();
            RUNTIME.block_on(executor.manager.tracker().remove_output(0, MAP_ID)).unwrap();
            assert!(
                executor.commit_and_register(start_attempt(&shuffle, attempt)).won,
                "{path:?}, byte {offset}"
            );
            assert_eq!(read_sorted_records(&shuffle).unwrap(), generate_records(attempt));
        }
    }
}

#[test]
fn an_output_that_no_server_could_serve_is_rejected() {
    let executor = Executor::default();
    let dirs = executor.manager.blocks().dirs();
    for (shuffle, map, partition_count, name) in [
        (0, 0, MAX_PARTITIONS + 1, "partition count"),
        (u32::MAX, 0, 1, "shuffle id"),
        (0, u64::MAX, 1, "map id"),
    ] {
        let error = MapOutputWriter::create(dirs, shuffle, map, partition_count, None).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
        assert!(error.io_error().to_string().contains(name), "{error:?}");
    }
    executor.assert_no_leaks();
}

#[test]
fn outputs_are_readable_by_the_group_only_and_spills_by_the_owner_only() {
    let get_mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let executor = Executor::new(ShuffleConfig::default().spill_after_records(30), 64 << 20);
    // A new directory has every permission that the umask allows.
    let reference = executor.directory.path().join("reference");
    fs::create_dir(&reference).unwrap();
    let allowed_bits = get_mode(&reference);

    let writer = start_attempt(&executor.register(create_spec(0)), 0);
    let spill_modes: Vec<_> = executor.list_files().iter().map(|path| get_mode(path)).collect();
    assert_eq!(spill_modes, [0o600 & allowed_bits]);
    let _ = executor.commit_and_register(writer);
    let modes: Vec<_> =
        executor.list_files().iter().map(|path| (get_mode(path), get_mode(path.parent().unwrap()))).collect();
    assert_eq!(modes, [(0o640 & allowed_bits, 0o770 & allowed_bits); 3]);
}

#[test]
fn by_default_a_job_never_inherits_the_files_of_an_earlier_one() {
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(0));
    for job in 0..2 {
        let _ = executor.write_map(&shuffle, 0, &generate_records(job));
        assert_eq!(read_sorted_records(&shuffle).unwrap(), generate_records(job));
        RUNTIME.block_on(executor.manager.tracker().remove_shuffle(0)).unwrap();
    }
}

#[test]
fn removing_a_shuffle_deletes_its_files_and_no_others() {
    let executor = Executor::default();
    let [first, second] = [1, 11].map(|id| executor.register(create_spec(id)));
    let _ = [&first, &second].map(|shuffle| executor.write_map(shuffle, 0, &generate_records(0)));
    assert_eq!(executor.manager.remove(1).unwrap(), 3);
    assert_eq!(executor.list_files().len(), 3);
    assert_eq!(read_sorted_records(&second).unwrap(), generate_records(0));
}

/// Runs again as a child process, which stops before the disk operation with a given index and is killed there.
#[test]
fn a_process_killed_at_any_step_leaves_one_complete_attempt_or_none() {
    if let (Ok(directory), Ok(step)) = (env::var("CROUPIER_CHILD_DIRECTORY"), env::var("CROUPIER_CHILD_STEP"))
    {
        return commit_until(&directory, step.parse().unwrap());
    }
    for step in 0.. {
        let executor = Executor::default();
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
            .env("CROUPIER_CHILD_DIRECTORY", executor.directory.path())
            .env("CROUPIER_CHILD_STEP", step.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let stopped = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .any(|line| line.unwrap().ends_with("stopped"));
        let dirs = executor.manager.blocks().dirs();
        assert_eq!(dirs.sweep().unwrap(), 0, "the files of a live process are kept");
        child.kill().unwrap();
        child.wait().unwrap();

        assert_eq!(dirs.path(FileName::Index { shuffle: 0, map: MAP_ID }).exists(), !stopped, "step {step}");
        ShuffleManager::builder(executor.directory.path()).runtime(RUNTIME.handle().clone()).build().unwrap();
        assert_eq!(executor.list_temporary_files().len(), 0, "step {step}");
        let shuffle = executor.register(create_spec(0));
        assert_eq!(executor.commit_and_register(start_attempt(&shuffle, 1)).won, stopped);
        assert_eq!(read_sorted_records(&shuffle).unwrap(), generate_records(stopped.into()));
        if !stopped {
            return assert!(step >= 12, "only {step} steps were tried");
        }
    }
}

fn commit_until(directory: &str, step: u32) {
    let config = ShuffleConfig::default().spill_after_records(60);
    let manager =
        ShuffleManager::builder(directory).config(config).runtime(RUNTIME.handle().clone()).build().unwrap();
    let steps = AtomicU32::new(0);
    let _disk = BadDisk::failing(directory.as_ref(), io::ErrorKind::Other, move |_, _| {
        if steps.fetch_add(1, Ordering::Relaxed) == step {
            println!("stopped");
            return io::stdin().read_exact(&mut [0]).is_err();
        }
        false
    });
    assert!(start_attempt(&manager.register(create_spec(0)).unwrap(), 0).commit().unwrap().won);
}

#[test]
fn a_writer_whose_aggregator_panicked_cannot_commit() {
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(0).reduce(|_, _| panic!("expected by the test")));
    let mut writer = shuffle.writer(0).unwrap();
    writer.write(b"key", b"first").unwrap();
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| writer.write(b"key", b"second"))).unwrap_err();
    assert!(matches!(writer.commit(), Err(croupier_shuffle::ShuffleError::Poisoned)));
    executor.assert_no_leaks();
}
