//! Results and metrics, for every kind of shuffle that Ballista plans.

use datafusion::logical_expr::{Partitioning, col};

use crate::support::{
    ADAPTIVE, AGGREGATE, CROUPIER, Fixture, JOIN, KEY_COUNT, NO_BROADCAST, ROW_COUNT, STATIC, Settings,
    run_test,
};

const TWO_VCORES: &[&str] = &["--croupier", "--vcores", "2"];
const WINDOW: &str = "select count(*), sum(total) from \
                      (select sum(id) over (order by key range between 5 preceding and current row) as total from facts)";

#[test]
fn results_equal_those_of_datafusion() {
    let queries = [
        AGGREGATE,
        JOIN,
        WINDOW,
        // Sorted partitions of several batches.
        "select name, id from facts order by name desc, id limit 3 offset 15000",
        // Empty stages.
        "select key, count(*) from facts where id * 2 = 3 group by key",
        "select count(*) from facts join labels on id = label_key where label = name",
        // Rows without columns.
        "select count(*) from facts cross join (select 1 from labels where label_key < 3)",
        // Nested, dictionary and view columns.
        "select key % 3 as k, array_agg(named_struct('id', id, 'name', name) order by id) from facts \
         where id < 20 group by k order by k",
        "select arrow_cast(label, 'Dictionary(Int32, Utf8)') as d, max(arrow_cast(name, 'Utf8View')) \
         from facts join labels on key = label_key group by d order by d",
        "select key, rank() over (partition by key order by name, id) as r, id from facts \
         order by r desc, id limit 10",
    ];
    run_test(async move || {
        // A task on the first executor has several input partitions.
        let fixture = Fixture::start(&[TWO_VCORES, CROUPIER]).await;
        for query in queries {
            fixture.assert_query(query, &[ADAPTIVE]).await;
            fixture.assert_query(query, &[STATIC, NO_BROADCAST]).await;
        }
    });
}

#[test]
fn broadcast_coalesced_and_split_partitions_are_read_by_croupier() {
    let coalesce: Settings<'_> = &[("ballista.planner.coalesce.enabled", "true")];
    let split: Settings<'_> = &[
        ("ballista.planner.skew_join.enabled", "true"),
        ("ballista.planner.skew_join.partition_threshold_bytes", "10000"),
        ("ballista.planner.skew_join.advisory_partition_bytes", "10000"),
    ];
    // Its inputs have no known order, unlike those of `JOIN`. Ballista splits only unordered partitions.
    let query = "select label, count(*), min(name) from facts \
                 join (select label_key % 1000 as k, label from labels) on hot_key = k group by label order by label";
    run_test(async move || {
        let fixture = Fixture::start(&[TWO_VCORES, CROUPIER]).await;
        let cases: [(&[Settings<'_>], _); 4] = [
            (&[ADAPTIVE], "broadcast: true"),
            (&[STATIC, &[("datafusion.optimizer.prefer_hash_join", "true")]], "broadcast: true"),
            (&[ADAPTIVE, NO_BROADCAST, coalesce], "coalesce: "),
            (&[ADAPTIVE, NO_BROADCAST, split], "skew_join: "),
        ];
        for (settings, description) in cases {
            let job = fixture.assert_query(query, settings).await;
            assert!(job.sum_read_bytes(description) > 0, "{description}: {job:?}");
        }
    });
}

#[test]
fn optional_features_of_ballista_work() {
    let cases: [(&str, Settings<'_>); 4] = [
        (WINDOW, &[("ballista.planner.parallel_window.enabled", "true")]),
        (JOIN, &[("ballista.planner.runtime_filter.enabled", "true")]),
        (JOIN, &[("ballista.execution.mode", "pipelined"), ("datafusion.execution.target_partitions", "2")]),
        (JOIN, &[("ballista.shuffle.force_remote_read", "true")]),
    ];
    run_test(async move || {
        let fixture = Fixture::start(&[TWO_VCORES, TWO_VCORES]).await;
        for (query, settings) in cases {
            fixture.assert_query(query, &[NO_BROADCAST, settings]).await;
        }
    });
}

#[test]
fn a_client_reads_repartitioned_and_cached_frames() {
    run_test(async || {
        let fixture = Fixture::start(&[CROUPIER, CROUPIER]).await;
        for planner in [ADAPTIVE, STATIC] {
            let client = fixture.connect(&[planner, &[("ballista.cache.noop", "false")]]).await;
            let facts = client.session.table("facts").await.unwrap();
            let batches = facts.repartition(Partitioning::Hash(vec![col("key")], 5)).unwrap().collect().await;
            assert_eq!(batches.unwrap().iter().map(|batch| batch.num_rows()).sum::<usize>(), ROW_COUNT);

            // Most of its partitions are empty.
            let query = "select key % 2 as parity, count(*) from facts group by parity";
            let expected = fixture.compute_expected(&format!("{query} order by parity")).await;
            let cached = client.session.sql(query).await.unwrap().cache().await.unwrap();
            for _ in 0..2 {
                let sorted = cached.clone().sort_by(vec![col("parity")]).unwrap();
                assert_eq!(client.run_frame(sorted).await.unwrap().rows, expected);
            }
        }
    });
}

#[test]
fn the_scheduler_has_the_metrics_of_writers_and_readers() {
    run_test(async || {
        let fixture = Fixture::start(&[CROUPIER, CROUPIER]).await;
        let job = fixture.assert_query(AGGREGATE, &[STATIC]).await;
        // Each key is in one file, so it has one row after the partial aggregation.
        assert_eq!(job.sum_metric("SortShuffleWriterExec", "output_rows"), KEY_COUNT as u64);
        assert_eq!(job.sum_metric("upstream_stage: 1", "output_rows"), KEY_COUNT as u64);
        assert_eq!(
            job.sum_metric("SortShuffleWriterExec", "written_bytes"),
            job.sum_read_bytes("upstream_stage: 1")
        );
        assert!(job.sum_metric("ShuffleReaderExec", "remote_bytes") > 0, "{job:?}");
        assert!(!job.list_metric("ShuffleReaderExec", "fetch_wait_time").is_empty(), "{job:?}");
    });
}
