//! The async writer.

use std::sync::{Arc, mpsc};

use croupier_faults::leaks::eventually;
use croupier_shuffle::{ShuffleConfig, ShuffleError, ShuffleSpec};
use croupier_tests::batches::create_mixed_batch;
use croupier_tests::shuffles::{Executor, generate_random_records, read_batches};
use futures::FutureExt;

use crate::support::create_spec;

/// The test's runtime has one thread, so it would deadlock if the write ran on it.
#[tokio::test]
async fn other_tasks_run_during_a_write() {
    let executor = Executor::default();
    let mut writer = executor.register(create_spec(1, 2)).writer(0).unwrap().into_async();
    let (sender, receiver) = mpsc::channel();
    let write = writer.write_with(move |writer| writer.write(receiver.recv().unwrap(), b"value"));
    let (result, ()) = tokio::join!(biased; write, async { sender.send(b"key".as_slice()).unwrap() });
    result.unwrap();
    assert_eq!(writer.commit().await.unwrap().metrics.records, 1);
}

#[tokio::test]
async fn a_rejected_batch_leaves_the_writer_usable() {
    let executor = Executor::default();
    let batch = create_mixed_batch(0..10);
    let shuffle = executor.register(ShuffleSpec::arrow(0, 1, 2, batch.schema(), &["id"]).unwrap());
    let mut writer = shuffle.writer(0).unwrap().into_async();
    let error = writer.write_to(vec![2; 10], batch.clone()).await.unwrap_err();
    assert!(matches!(error, ShuffleError::Invalid(_)), "{error}");
    writer.write_to(vec![1; 10], batch.clone()).await.unwrap();
    writer.write(batch).await.unwrap();
    let output = writer.commit().await.unwrap();
    assert_eq!(output.partition_stats.iter().map(|stats| stats.rows).sum::<u64>(), 20);
    executor.manager.tracker().register(output.status).await.unwrap();
    let batches = read_batches(&mut shuffle.reader(..).unwrap()).unwrap();
    assert_eq!(batches.iter().map(|batch| batch.num_rows()).sum::<usize>(), 20);
}

#[tokio::test]
async fn the_result_of_a_dropped_write_reaches_the_commit() {
    let executor = Executor::default();
    let shuffle = executor.register(create_spec(1, 2));
    for (partition, is_valid) in [(1, true), (2, false)] {
        let mut writer = shuffle.writer(0).unwrap().into_async();
        let (sender, receiver) = mpsc::channel();
        let write =
            writer.write_with(move |writer| writer.write_to(receiver.recv().unwrap(), b"key", b"value"));
        assert!(write.now_or_never().is_none());
        sender.send(partition).unwrap();
        let record_count = writer.commit().await.ok().map(|output| output.metrics.records);
        assert_eq!(record_count, is_valid.then_some(1));
    }
}

#[tokio::test]
async fn a_panic_is_resumed_and_poisons_the_writer() {
    let executor = Executor::default();
    let mut writer = executor.register(create_spec(1, 2)).writer(0).unwrap().into_async();
    let write = writer.write_with(|_| panic!("injected"));
    assert!(std::panic::AssertUnwindSafe(write).catch_unwind().await.is_err());
    assert!(matches!(writer.commit().await, Err(ShuffleError::Poisoned)));
}

#[tokio::test]
async fn dropping_the_writer_releases_its_spills_and_memory() {
    let executor = Executor::new(ShuffleConfig::default().spill_after_records(10), 64 << 20);
    let mut writer = executor.register(create_spec(1, 2)).writer(0).unwrap().into_async();
    let records = generate_random_records(0, 100, 100);
    let write =
        writer.write_with(move |writer| records.iter().try_for_each(|(key, value)| writer.write(key, value)));
    write.await.unwrap();
    assert_eq!(executor.list_temporary_files().len(), 1);
    drop(writer);
    let pool = Arc::clone(&executor.pool);
    eventually("the writer is released", || pool.reserved() == 0 && executor.list_files().is_empty()).await;
}
