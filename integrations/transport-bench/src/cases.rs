//! The rows of the comparison.

use crate::croupier_side::Interface;
use crate::dataset::BATCH_ROW_COUNTS;
use crate::workload::Workload;

pub(crate) struct Case {
    pub(crate) name: String,
    pub(crate) interface: Interface,
    pub(crate) workload: Workload,
}

pub(crate) fn list_cases() -> Vec<Case> {
    use Interface::{Call, Spark, Tower};
    let echo = |payload_len, in_flight| Workload::Echo { payload_len, in_flight };
    let cases = [
        ("64 B RPC, 1 in flight", Spark, Workload::Latency),
        ("64 B call, 1 in flight", Call, Workload::Latency),
        ("64 B RPCs, 64 in flight", Spark, echo(64, 64)),
        ("64 B calls, 64 in flight", Call, echo(64, 64)),
        ("64 B tower calls, 64 in flight", Tower, echo(64, 64)),
        ("64 B messages on streams, 64 in flight", Call, Workload::StreamedEcho { in_flight: 64 }),
        ("64 B RPCs beside gRPC streams, 64 in flight", Spark, Workload::StreamedEcho { in_flight: 64 }),
        ("64 KiB RPCs, 16 in flight", Spark, echo(64 << 10, 16)),
        ("1 MiB RPCs, 4 in flight", Spark, echo(1 << 20, 4)),
        ("3 MiB RPCs, 4 in flight", Spark, echo(3 << 20, 4)),
        ("10 ms handlers, 512 in flight", Spark, Workload::DelayedEcho { in_flight: 512 }),
        ("16 KiB blocks, 4 x 256 in flight", Spark, Workload::Blocks { block_len: 16 << 10, batch_len: 256 }),
        ("1 MiB blocks, 4 x 4 in flight", Spark, Workload::Blocks { block_len: 1 << 20, batch_len: 4 }),
        ("256 MiB file, download", Spark, Workload::Download),
        ("256 MiB file, upload", Spark, Workload::Upload),
        ("256 MiB file, response body", Call, Workload::Download),
        ("256 MiB file, request body", Call, Workload::Upload),
        ("64 B RPC during a download", Spark, Workload::LatencyDuringDownload),
    ];
    let to_batch_case = |row_count| Case {
        name: format!("Arrow batches of {row_count} rows, beside Flight"),
        interface: Call,
        workload: Workload::Batches { row_count },
    };
    let cases = cases.map(|(name, interface, workload)| Case { name: name.to_owned(), interface, workload });
    cases.into_iter().chain(BATCH_ROW_COUNTS.map(to_batch_case)).collect()
}
