//! The executor binary that users run. `cargo test --workspace` builds it beside `tpch`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use tpch::STACK_SIZE;

use crate::support::{Fixture, JOIN, NO_BROADCAST, list_files, run_test, wait_until};

fn is_ready(health_port: &str) -> bool {
    let Ok(mut stream) = TcpStream::connect(format!("127.0.0.1:{health_port}")) else { return false };
    let mut response = String::new();
    stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    response.contains(" 200 ")
}

#[test]
fn the_binary_runs_queries_and_deletes_its_temporary_directory() {
    run_test(async || {
        let fixture = Fixture::start(&[]).await;
        let temporary_directory = tempfile::tempdir().unwrap();
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [flight_port, grpc_port, health_port] =
            listeners.map(|listener| listener.local_addr().unwrap().port().to_string());
        let program = Path::new(env!("CARGO_BIN_EXE_tpch")).with_file_name("croupier-ballista-executor");
        let mut executor = Command::new(program)
            .args([
                "--scheduler-host",
                "127.0.0.1",
                "--scheduler-port",
                &fixture.cluster.scheduler_port().to_string(),
            ])
            .args(["--bind-host", "127.0.0.1", "--bind-port", &flight_port, "--bind-grpc-port", &grpc_port])
            .args(["--bind-health-port", &health_port, "--vcores", "2"])
            .env("TMPDIR", temporary_directory.path())
            .env("RUST_MIN_STACK", STACK_SIZE.to_string())
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        wait_until("the executor is ready", || is_ready(&health_port)).await;

        let job = fixture.assert_query(JOIN, &[NO_BROADCAST]).await;
        assert!(job.sum_read_bytes("ShuffleReaderExec") > 0, "{job:?}");
        assert!(!list_files(temporary_directory.path()).is_empty());

        kill_process(Pid::from_raw(executor.id().unwrap().cast_signed()).unwrap(), Signal::TERM).unwrap();
        assert!(executor.wait().await.unwrap().success());
        assert!(list_files(temporary_directory.path()).is_empty());
    });
}
