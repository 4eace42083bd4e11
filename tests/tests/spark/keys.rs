//! Key hashes compared with real Spark.

use croupier_shuffle::{Partitioner, SqlPartitioner};
use croupier_tests::keys::generate_key_cases;
use croupier_tests::spark;

use crate::JVM_LOCK;

const PARTITION_COUNT: u32 = 1 << 24;

#[test]
fn expected_hashes_and_sql_partitioner_match_spark() {
    let _guard = JVM_LOCK.blocking_lock();
    let cases = generate_key_cases();
    let results =
        spark::run_peer(std::iter::once("hash-keys").chain(cases.iter().map(|case| case.sql.as_str())));
    assert_eq!(results.len(), cases.len());
    for (case, result) in cases.iter().zip(results) {
        assert_eq!(result["hash"], case.hash.finish(), "{}", case.sql);
        if let Some(column) = case.column {
            let row = hex::decode(result["row"].as_str().unwrap()).unwrap();
            let partition = SqlPartitioner::new(PARTITION_COUNT, 1, [column]).partition(&row).unwrap();
            assert_eq!(partition, case.hash.partition(PARTITION_COUNT), "{}", case.sql);
        }
    }
}
