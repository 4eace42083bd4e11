//! Shuffles in small memory pools.

use crate::support::{Fixture, NO_BROADCAST, STATIC, Settings, run_test};

/// Returns the options of an executor whose tasks each have a pool of `size`.
fn limit_pool<'a>(engine_args: &[&'a str], size: &'a str) -> Vec<&'a str> {
    [engine_args, &["--vcores", "1", "--memory-pool-size", size]].concat()
}

#[test]
fn a_skewed_join_that_exceeds_the_pool_spills_and_fetches_to_disk() {
    const POOL_SIZE: u64 = 256 << 20;
    // One map writes 340 MB, of which 90% has one key. Without compression, that is also the size of its block.
    let query = "select label, count(*), sum(octet_length(payload)) from labels join \
                 (select hot_key, repeat(name, 500) as payload from (select * from facts limit 20000)) \
                 on label_key = hot_key group by label order by label";
    let settings: Settings<'_> = &[
        ("datafusion.optimizer.prefer_hash_join", "true"),
        ("datafusion.execution.batch_size", "256"),
        ("ballista.shuffle.force_remote_read", "true"),
    ];
    run_test(async move || {
        let args = limit_pool(&["--croupier", "--shuffle-codec", "none"], "256MiB");
        let fixture = Fixture::start(&[&args, &args]).await;
        let job = fixture.assert_query(query, &[STATIC, NO_BROADCAST, settings]).await;
        assert!(job.sum_metric("SortShuffleWriterExec", "written_bytes") > POOL_SIZE, "{job:?}");
        assert!(job.sum_metric("SortShuffleWriterExec", "spill_count") > 0, "{job:?}");
        assert!(job.sum_metric("SortShuffleWriterExec", "spilled_bytes") > 0, "{job:?}");
        assert!(job.sum_metric("ShuffleReaderExec", "spilled_bytes") > POOL_SIZE, "{job:?}");
        let peak = job.list_metric("SortShuffleWriterExec", "peak_mem_used").into_iter().max().unwrap();
        assert!(peak <= POOL_SIZE, "{peak}");
    });
}

#[test]
fn a_query_that_fits_a_stock_pool_fits_the_same_pool_with_croupier() {
    // Each has an operator that needs much memory between a shuffle's reader and the next one's writer.
    let sort_merge_join = "select a.key, count(*), max(b.name) from facts a join facts b on a.name = b.name \
                           group by a.key order by a.key limit 5";
    let sort = "select name, id from facts order by name, id offset 19995";
    let cases = [(sort_merge_join, "false"), (sort_merge_join, "true"), (sort, "false")];
    run_test(async move || {
        let mut stock_outcomes = Vec::new();
        for size in ["256KiB", "1MiB", "2MiB", "4MiB"] {
            let stock = Fixture::start(&[&limit_pool(&[], size)]).await;
            let croupier = Fixture::start(&[&limit_pool(&["--croupier"], size)]).await;
            for (query, prefers_hash_join) in cases {
                let settings: Settings<'_> = &[
                    ("datafusion.optimizer.prefer_hash_join", prefers_hash_join),
                    ("datafusion.execution.target_partitions", "2"),
                    ("datafusion.execution.batch_size", "512"),
                    ("datafusion.execution.sort_spill_reservation_bytes", "131072"),
                    ("ballista.shuffle.force_remote_read", "true"),
                ];
                let settings = [STATIC, NO_BROADCAST, settings];
                let is_finished = stock.connect(&settings).await.run_query(query).await.is_ok();
                if is_finished {
                    croupier.assert_query(query, &settings).await;
                }
                stock_outcomes.push(is_finished);
            }
        }
        assert!(stock_outcomes.contains(&true) && stock_outcomes.contains(&false), "{stock_outcomes:?}");
    });
}
