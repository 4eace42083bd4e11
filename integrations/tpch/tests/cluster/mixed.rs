//! Clusters whose executors differ in their engine, secret or codec.

use ballista_core::client::BallistaClient;
use ballista_core::serde::protobuf::GetJobStatusParams;
use ballista_core::serde::protobuf::job_status::Status;
use ballista_core::serde::scheduler::PartitionLocation;
use tempfile::NamedTempFile;

use crate::support::{ADAPTIVE, CROUPIER, Fixture, JOIN, NO_BROADCAST, STATIC, STOCK, Settings, run_test};

fn write_secret_file(contents: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    file
}

fn create_secret_args(file: &NamedTempFile) -> Vec<&str> {
    [CROUPIER, &["--shuffle-secret-file", file.path().to_str().unwrap()]].concat()
}

async fn assert_failure(executors: &[&[&str]], expected_message: &str) {
    let fixture = Fixture::start(executors).await;
    for planner in [STATIC, ADAPTIVE] {
        let client = fixture.connect(&[planner, NO_BROADCAST]).await;
        let error = client.run_query(JOIN).await.unwrap_err();
        assert!(error.to_string().contains(expected_message), "{error}");
    }
}

#[test]
fn stock_and_croupier_executors_read_each_others_outputs() {
    run_test(async || {
        let file = write_secret_file("open sesame");
        let fixture = Fixture::start(&[STOCK, &create_secret_args(&file)]).await;
        let prefer_flight: Settings<'_> = &[("ballista.shuffle.remote_read_prefer_flight", "true")];
        for settings in [&[ADAPTIVE][..], &[STATIC, NO_BROADCAST], &[ADAPTIVE, NO_BROADCAST, prefer_flight]] {
            let job = fixture.assert_query(JOIN, settings).await;
            // Each engine's writer has a metric that the other's lacks.
            assert!(!job.list_metric("SortShuffleWriterExec", "written_bytes").is_empty(), "{job:?}");
            assert!(!job.list_metric("SortShuffleWriterExec", "repart_time").is_empty(), "{job:?}");
        }
    });
}

#[test]
fn executors_with_the_same_secret_exchange_blocks() {
    run_test(async || {
        let files = ["open sesame", "\u{feff}open sesame\r\n"].map(write_secret_file);
        let fixture = Fixture::start(&[&create_secret_args(&files[0]), &create_secret_args(&files[1])]).await;
        let job = fixture.assert_query(JOIN, &[NO_BROADCAST]).await;
        assert!(job.sum_metric("ShuffleReaderExec", "remote_bytes") > 0, "{job:?}");
    });
}

#[test]
fn a_different_secret_fails_the_job() {
    run_test(async || {
        let files = ["open sesame", "open barley"].map(write_secret_file);
        assert_failure(&[&create_secret_args(&files[0]), &create_secret_args(&files[1])], "secret").await;
    });
}

#[test]
fn flight_serves_a_block_only_for_its_exact_file_id() {
    run_test(async || {
        let fixture = Fixture::start(&[CROUPIER]).await;
        let job_id = fixture.assert_query(JOIN, &[]).await.id;
        let mut scheduler = fixture.connect_to_scheduler().await;
        let status =
            scheduler.get_job_status(GetJobStatusParams { job_id }).await.unwrap().into_inner().status;
        let Some(Status::Successful(mut job)) = status.unwrap().status else {
            panic!("expected a successful job")
        };
        let location: PartitionLocation = job.partition_location.remove(0).try_into().unwrap();
        let executor = &location.executor_meta;
        let client =
            BallistaClient::try_new(&executor.host, executor.port, 16 << 20, false, None, 1, 0, 0, 0);
        let mut client = client.await.unwrap();
        // The checksum is in the low half, and the output's number in the high half.
        for flipped_bits in [0, 1, 1 << 32] {
            let file_id = location.file_id.map(|id| id ^ flipped_bits);
            let fetch = client.fetch_partition(
                &executor.id,
                &location.partition_id,
                file_id,
                location.layout(),
                true,
            );
            assert_eq!(fetch.await.is_ok(), flipped_bits == 0);
        }
    });
}

#[test]
fn a_different_codec_fails_the_job() {
    run_test(async || {
        assert_failure(
            &[CROUPIER, &[CROUPIER, &["--shuffle-codec", "zstd"]].concat()],
            "has --shuffle-codec",
        )
        .await;
    });
}
