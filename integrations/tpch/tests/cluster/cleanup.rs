//! A job leaves no files, however it ends.

use ballista_core::serde::protobuf::CancelJobParams;

use crate::support::{ADAPTIVE, CROUPIER, Fixture, JOIN, NO_BROADCAST, STATIC, run_test, wait_until};

#[test]
fn a_finished_job_keeps_only_its_result_until_the_scheduler_removes_it() {
    run_test(async || {
        let fixture = Fixture::start(&[CROUPIER, CROUPIER]).await;
        fixture.assert_query(JOIN, &[STATIC, NO_BROADCAST]).await;
        // A map output has a data file, an index and checksums.
        wait_until("only the result remains", || fixture.list_work_files().len() == 3).await;

        let scheduler_args = ["--finished-job-data-clean-up-interval-seconds", "3"];
        let fixture = Fixture::start_with_scheduler(&scheduler_args, &[CROUPIER, CROUPIER]).await;
        fixture.assert_query(JOIN, &[ADAPTIVE]).await;
        wait_until("no file remains", || fixture.list_work_files().is_empty()).await;
    });
}

#[test]
fn a_failed_job_leaves_no_files() {
    run_test(async || {
        let fixture = Fixture::start(&[CROUPIER, CROUPIER]).await;
        // One reduce task divides by zero, while others commit their outputs.
        let query = "select key, 1 / (min(id) - 500) as ratio from facts group by key order by ratio";
        for planner in [STATIC, ADAPTIVE] {
            let error = fixture.connect(&[planner]).await.run_query(query).await.unwrap_err();
            assert!(error.to_string().contains("DivideByZero"), "{error}");
            wait_until("no file remains", || fixture.list_work_files().is_empty()).await;
        }
    });
}

#[test]
fn a_cancelled_job_leaves_no_files() {
    run_test(async || {
        let fixture = Fixture::start(&[CROUPIER, CROUPIER]).await;
        let client = fixture.connect(&[STATIC]).await;
        // Its join would compare 10^13 rows.
        let query = "select count(*) from facts a, facts b, facts c where a.id + b.id + c.id < 0";
        let cancel_job = async {
            wait_until("a map has committed", || fixture.list_work_files().len() >= 3).await;
            // WORK_DIR/JOB/STAGE/00/FILE
            let path = fixture.list_work_files().remove(0);
            let job_id = path.iter().nth_back(3).unwrap().to_str().unwrap().to_owned();
            let mut scheduler = fixture.connect_to_scheduler().await;
            scheduler.cancel_job(CancelJobParams { job_id }).await.unwrap();
        };
        let (result, ()) = tokio::join!(client.run_query(query), cancel_job);
        let error = result.unwrap_err();
        assert!(error.to_string().contains("Cancelled"), "{error}");
        // The next job runs only after the cancelled tasks have released their slots.
        fixture.assert_query("select count(name) from facts", &[STATIC]).await;
        wait_until("only the next job's result remains", || fixture.list_work_files().len() == 3).await;
    });
}
