//! An authenticated connection can access only its own application.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use croupier_blockstore::ExecutorId;
use croupier_blockstore::files::{FileName, LocalDirs, MapOutputWriter};
use croupier_blockstore::message::BlockMessage;
use croupier_tests::service::Service;
use croupier_transport::protocol::ChunkId;
use croupier_transport::security::{AuthClient, Mechanism, Secret};
use croupier_transport::{TransportClient, TransportError};
use tempfile::TempDir;

use crate::support::*;

/// A service on which `alice` has registered one block.
struct Cluster {
    service: Service,
    root: TempDir,
    alices_dir: PathBuf,
}

impl Cluster {
    async fn start() -> Self {
        let root = TempDir::new().unwrap();
        let alices_dir = root.path().join("jobs/alice");
        let mut output =
            MapOutputWriter::create(&LocalDirs::new([&alices_dir], 64).unwrap(), 0, 0, 1, None).unwrap();
        output.write(0, b"alice's rows").unwrap();
        output.commit().unwrap();
        let service = configure_service(root.path(), &[]).env("SPARK_AUTHENTICATE_SECRET", SECRET).start();
        let cluster = Self { service, root, alices_dir };
        register_directory(&cluster.connect("alice").await, "alice", &cluster.alices_dir).await.unwrap();
        cluster
    }

    async fn connect(&self, app: &str) -> TransportClient {
        let factory = create_factory(AuthClient::new(app, Secret::new(SECRET), Mechanism::Sasl));
        factory.connect(&self.service.peer_addr()).await.unwrap()
    }

    async fn assert_alices_block_is_intact(&self) {
        let alice = self.connect("alice").await;
        assert_eq!(
            read_first_chunk(&alice, open_stream(&alice, "alice").await).await.unwrap(),
            "alice's rows"
        );
    }
}

async fn register_directory(
    client: &TransportClient,
    app: &str,
    dir: &Path,
) -> Result<Bytes, TransportError> {
    let message = BlockMessage::RegisterExecutor {
        executor: ExecutorId::new(app, "1"),
        local_dirs: vec![dir.to_str().unwrap().to_owned()],
        sub_dirs: 64,
        shuffle_manager: "org.apache.spark.shuffle.sort.SortShuffleManager".to_owned(),
    };
    client.send_rpc(message.encode()).await
}

async fn open_stream(client: &TransportClient, app: &str) -> i64 {
    let message = BlockMessage::OpenBlocks {
        executor: ExecutorId::new(app, "1"),
        block_ids: vec!["shuffle_0_0_0".into()],
    };
    match BlockMessage::decode(&client.send_rpc(message.encode()).await.unwrap()).unwrap() {
        BlockMessage::StreamHandle { stream_id, .. } => stream_id,
        other => panic!("{other:?}"),
    }
}

async fn read_first_chunk(client: &TransportClient, stream: i64) -> Result<Bytes, TransportError> {
    Ok(client.fetch_chunk(ChunkId { stream, index: 0 }).await?.into_bytes().await.unwrap())
}

#[tokio::test]
async fn no_request_may_name_another_application() {
    let cluster = Cluster::start().await;
    let executor = || ExecutorId::new("alice", "1");
    let requests = [
        BlockMessage::OpenBlocks { executor: executor(), block_ids: vec!["shuffle_0_0_0".into()] },
        BlockMessage::FetchShuffleBlocks {
            executor: executor(),
            shuffle_id: 0,
            map_ids: vec![0],
            reduce_ids: vec![vec![0]],
            batch: false,
        },
        BlockMessage::RemoveBlocks { executor: executor(), block_ids: vec!["shuffle_0_0_0.data".into()] },
        BlockMessage::GetLocalDirsForExecutors { app_id: "alice".into(), exec_ids: vec!["1".into()] },
        BlockMessage::DiagnoseCorruption {
            executor: executor(),
            shuffle_id: 0,
            map_id: 0,
            reduce_id: 0,
            checksum: 0,
            algorithm: "ADLER32".into(),
        },
    ];
    for other in ["bob", "", "Alice", "alice "] {
        let client = cluster.connect(other).await;
        for request in &requests {
            client.send_one_way(request.encode()).await.unwrap();
            assert_error_contains(
                client.send_rpc(request.encode()).await,
                "not authorized for application alice",
            );
        }
        assert_error_contains(
            register_directory(&client, "alice", cluster.root.path()).await,
            "not authorized",
        );
    }
    cluster.assert_alices_block_is_intact().await;
}

#[tokio::test]
async fn a_stream_belongs_to_the_connection_that_opened_it() {
    let cluster = Cluster::start().await;
    let owner = cluster.connect("alice").await;
    let stream = open_stream(&owner, "alice").await;
    for app in ["bob", "alice"] {
        let other = cluster.connect(app).await;
        read_first_chunk(&other, stream).await.unwrap_err();
        other.fetch_stream(&format!("{stream}_0")).await.unwrap_err();
    }
    assert_eq!(read_first_chunk(&owner, stream).await.unwrap(), "alice's rows");
}

#[tokio::test]
async fn another_applications_directory_cannot_be_registered_even_after_a_restart() {
    let mut cluster = Cluster::start().await;
    let dir = cluster.alices_dir.clone();
    let link = cluster.root.path().join("link");
    std::os::unix::fs::symlink(&dir, &link).unwrap();
    let subdirectory = std::fs::read_dir(&dir).unwrap().next().unwrap().unwrap().path();
    let overlapping_paths =
        [dir.clone(), dir.join("."), dir.join(""), link, subdirectory, dir.parent().unwrap().to_owned()];
    for _ in 0..2 {
        let bob = cluster.connect("bob").await;
        for path in &overlapping_paths {
            assert_error_contains(register_directory(&bob, "bob", path).await, "another application");
        }
        register_directory(&bob, "bob", &dir.join("../alice")).await.unwrap_err();
        cluster.service.restart();
    }
    cluster.assert_alices_block_is_intact().await;
}

#[tokio::test]
async fn a_symlink_created_after_registration_is_not_followed() {
    let cluster = Cluster::start().await;
    let bob = cluster.connect("bob").await;
    let bobs_dir = cluster.root.path().join("bob");
    std::fs::create_dir(&bobs_dir).unwrap();
    register_directory(&bob, "bob", &bobs_dir).await.unwrap();
    std::fs::remove_dir(&bobs_dir).unwrap();
    std::os::unix::fs::symlink(&cluster.alices_dir, &bobs_dir).unwrap();

    read_first_chunk(&bob, open_stream(&bob, "bob").await).await.unwrap_err();
    let block_ids = vec![FileName::Data { shuffle: 0, map: 0 }.to_string()];
    let removal = bob
        .send_rpc(BlockMessage::RemoveBlocks { executor: ExecutorId::new("bob", "1"), block_ids }.encode())
        .await;
    assert_ne!(removal.ok(), Some(BlockMessage::BlocksRemoved { count: 1 }.encode()));
    cluster.service.send_http_request("DELETE", "/apps/bob", &[&format!("Authorization: Bearer {SECRET}")]);
    cluster.assert_alices_block_is_intact().await;
}
