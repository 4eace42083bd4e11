//! The time from starting the process to the first fetched block, after `SIGKILL` with many executors registered.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use croupier_blockstore::BlockClient;
use croupier_transport::TransportContext;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::blocks::{create_block_id, verify_block, write_outputs};
use crate::expected_blocks::create_local_dirs;
use crate::process::read_peak_rss_mib;
use crate::server::Server;
use crate::units::round_to_decimals;

const EXECUTORS_PER_APP: usize = 100;
const CONCURRENT_REGISTRATIONS: usize = 64;
const RESTART_COUNT: usize = 5;

#[derive(Serialize)]
pub(super) struct Report {
    executors: usize,
    registrations_per_s: f64,
    median_s: f64,
    slowest_s: f64,
    server_peak_rss_mib: f64,
}

fn format_app_id(executor: usize) -> String {
    format!("app-20270101000000-{:04}", executor / EXECUTORS_PER_APP)
}

pub(super) async fn run_benchmark(root: &Path, executor_count: usize) -> Result<Report> {
    let root = root.canonicalize()?;
    let factory = TransportContext::default().client_factory();
    let create_client = |executor| BlockClient::new(factory.clone(), &format_app_id(executor));
    // These paths have the length of Spark's.
    let get_directory =
        |executor| root.join(format!("executor-{}/blockmgr-{executor:036}", format_app_id(executor)));
    let last_executor = executor_count - 1;
    (0..executor_count).try_for_each(|executor| fs::create_dir_all(get_directory(executor)))?;
    write_outputs(&get_directory(last_executor))?;

    let mut server = Server::start_croupier(&root)?;
    let peer = server.peer_addr();
    let register_executor = async |executor: usize| {
        let dirs = create_local_dirs(&get_directory(executor))?;
        anyhow::Ok(create_client(executor).register_executor(&peer, &executor.to_string(), &dirs).await?)
    };
    let start = Instant::now();
    stream::iter(0..executor_count)
        .map(register_executor)
        .buffer_unordered(CONCURRENT_REGISTRATIONS)
        .try_collect::<()>()
        .await?;
    let registrations_per_s = (executor_count as f64 / start.elapsed().as_secs_f64()).round();

    let mut restart_seconds = [0.0; RESTART_COUNT];
    for seconds in &mut restart_seconds {
        drop(server);
        let start = Instant::now();
        server = Server::start_croupier(&root)?;
        let id = create_block_id(1, 2);
        let mut fetch =
            create_client(last_executor).fetch(&server.peer_addr(), &last_executor.to_string(), vec![id]);
        let (_, result) = fetch.next().await.with_context(|| format!("no response for {id}"))?;
        verify_block(result?, 1, 2).await?;
        *seconds = round_to_decimals(start.elapsed().as_secs_f64(), 3);
    }
    for executor in 0..executor_count {
        let id = executor.to_string();
        let mut dirs_by_executor = create_client(executor).local_dirs(&server.peer_addr(), &[&id]).await?;
        let actual = dirs_by_executor.remove(&id).unwrap_or_default();
        let expected = [get_directory(executor)];
        ensure!(
            actual == expected,
            "executor {id} has directories {actual:?} after a restart, expected {expected:?}"
        );
    }
    restart_seconds.sort_by(f64::total_cmp);
    Ok(Report {
        executors: executor_count,
        registrations_per_s,
        median_s: restart_seconds[RESTART_COUNT / 2],
        slowest_s: restart_seconds[RESTART_COUNT - 1],
        server_peak_rss_mib: round_to_decimals(read_peak_rss_mib(server.pid())?, 1),
    })
}
