//! `croupier fetch`.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};
use std::time::Duration;

use croupier_blockstore::BlockServer;
use croupier_faults::leaks::{eventually, files_under};
use croupier_faults::{Fault, Harm, Proxy};
use croupier_tests::outputs::{Outputs, create_block_id, generate_block_bytes};
use croupier_transport::security::{AuthServer, Mechanism, Secret};
use croupier_transport::{PeerAddr, TransportContext};

fn create_command(peer: &PeerAddr, output_directory: &Path, blocks: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_croupier-under-test"));
    command.args(["fetch", "--server", &peer.to_string(), "--app", "app", "--executor", "0", "--out"]);
    command.arg(output_directory).args(blocks);
    command
}

/// Returns the exit status and standard error.
async fn run_command(mut command: Command) -> (Option<i32>, String) {
    let Output { status, stderr, .. } =
        tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    (status.code(), String::from_utf8(stderr).unwrap())
}

#[tokio::test]
async fn blocks_are_saved_under_their_ids_after_a_lost_connection() {
    let lengths = [100, 0, 3 << 20];
    let directory = tempfile::tempdir().unwrap();
    let outputs = Outputs::new(1, &lengths);
    let server = outputs.serve().await;
    let proxy = Proxy::once(server.peer.clone(), Fault::to_client(2 << 20, Harm::Cut)).await;
    let output_directory = directory.path().join("new directory");
    let names = ["shuffle_0_0_2", "shuffle_0_0_1", "shuffle_0_0_0", "shuffle_0_0_0_2", "shuffle_0_0_0"];
    let (status, stderr) = run_command(create_command(&proxy.peer_addr(), &output_directory, &names)).await;
    assert_eq!((status, proxy.strikes(), files_under(&output_directory).len()), (Some(0), 1, 4), "{stderr}");
    for (name, reduce) in names.into_iter().zip([2, 1, 0, 0]) {
        assert!(
            fs::read(output_directory.join(name)).unwrap()
                == generate_block_bytes(create_block_id(0, reduce), lengths[reduce as usize]),
            "{name}"
        );
    }
}

#[tokio::test]
async fn a_missing_block_is_reported_and_an_invalid_id_is_a_usage_error() {
    let outputs = Outputs::new(1, &[100]);
    let output_directory = tempfile::tempdir().unwrap();
    let server = outputs.serve().await;
    let (status, stderr) = run_command(create_command(
        &server.peer,
        output_directory.path(),
        &["shuffle_0_0_0", "shuffle_0_9_0"],
    ))
    .await;
    assert!(
        status == Some(1) && stderr.contains("cannot fetch shuffle_0_9_0") && stderr.contains("saved 1 of 2"),
        "{stderr}"
    );
    assert_eq!(files_under(output_directory.path()), [output_directory.path().join("shuffle_0_0_0")]);
    let (status, stderr) =
        run_command(create_command(&server.peer, output_directory.path(), &["../shuffle_0_0_0"])).await;
    assert!(status == Some(2) && stderr.contains("is not a block id"), "{stderr}");
}

#[tokio::test]
async fn a_rejected_client_stops_at_the_first_error() {
    let outputs = Outputs::new(2, &[100]);
    let output_directory = tempfile::tempdir().unwrap();
    let auth_server = AuthServer::new(Secret::new("secret"), Mechanism::Sasl);
    let builder = TransportContext::default().server().bootstrap(auth_server);
    let server = BlockServer::new(outputs.open_blocks()).bind(builder, "127.0.0.1:0").await.unwrap();
    let blocks = ["shuffle_0_0_0", "shuffle_0_1_0"];
    let (status, stderr) =
        run_command(create_command(&server.peer_addr(), output_directory.path(), &blocks)).await;
    assert_eq!((status, stderr.matches("cannot fetch").count()), (Some(1), 1), "{stderr}");
}

#[tokio::test]
async fn a_killed_fetch_leaves_no_partial_file() {
    let outputs = Outputs::new(1, &[30 << 20]);
    let output_directory = tempfile::tempdir().unwrap();
    let server = outputs.serve().await;
    let proxy =
        Proxy::once(server.peer.clone(), Fault::to_client(25 << 20, Harm::Stall(Duration::from_secs(3600))))
            .await;
    let mut child =
        create_command(&proxy.peer_addr(), output_directory.path(), &["shuffle_0_0_0"]).spawn().unwrap();
    eventually("most of the block has been sent", || proxy.strikes() == 1).await;
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(files_under(output_directory.path()).is_empty());
}
