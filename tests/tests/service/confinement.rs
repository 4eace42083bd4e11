//! Nothing outside an application's own directories can be read or deleted.

use std::fs;
use std::os::unix::fs::symlink;

use croupier_blockstore::ExecutorId;
use croupier_blockstore::files::{FileName, LocalDirs};
use croupier_blockstore::message::BlockMessage;
use croupier_faults::leaks::files_under;
use croupier_tests::outputs::create_block_id;
use croupier_transport::TransportContext;

use crate::support::{App, Node, assert_rejected, create_launch, create_layout};

const DATA: FileName = FileName::Data { shuffle: 0, map: 0 };
const INDEX: FileName = FileName::Index { shuffle: 0, map: 0 };
const OUTSIDE: &str = "is not beneath any root";

#[tokio::test]
async fn every_path_to_a_directory_outside_the_roots_is_rejected() {
    let node = Node::new();
    let service = node.launch().start();
    let inside = node.create_dirs("inside");
    node.write_executor("../root-sibling");
    symlink(node.root_parent.join("root-sibling"), node.root.join("link")).unwrap();
    let app = App::new(&service, "app");
    for path in ["root-sibling", "root/../root-sibling", "root/link", "", "missing", "root/../missing"] {
        assert_rejected(app.register("1", &create_layout(&node.root_parent.join(path))).await, OUTSIDE);
    }
    let mixed =
        LocalDirs::new([inside.dirs()[0].clone(), node.root_parent.join("root-sibling")], 64).unwrap();
    assert_rejected(app.register("1", &mixed).await, OUTSIDE);
    assert_rejected(app.register("1", &create_layout(&node.root.join("missing"))).await, "No such file");
    assert_rejected(
        app.register("1", &create_layout(&node.root.join("croupier-state"))).await,
        "own state directory",
    );
    assert_eq!(service.get_metric("croupier_executors"), 0.0);
}

#[tokio::test]
async fn links_into_a_root_are_accepted() {
    let node = Node::new();
    node.write_executor("a");
    for link in ["given", "other"] {
        symlink(&node.root, node.root_parent.join(link)).unwrap();
    }
    let service = create_launch().option("--root", node.root_parent.join("given")).start();
    let app = App::new(&service, "app");
    for path in ["given/a", "other/a", "root//a/./"] {
        app.register(path, &create_layout(&node.root_parent.join(path))).await.unwrap();
        app.verify_blocks(path).await;
    }
}

#[tokio::test]
async fn ids_that_are_paths_access_no_file() {
    let node = Node::new();
    let service = node.launch().start();
    let outputs = node.write_executor("a");
    let marker = node.root_parent.join("marker");
    fs::write(&marker, "untouched").unwrap();
    App::new(&service, "../app").register("../1", &outputs.dirs).await.unwrap();
    let connection =
        TransportContext::default().client_factory().connect(&service.peer_addr()).await.unwrap();
    for id in
        ["../../../marker", "rdd_0_0/../../../../marker", "shuffle_0_0_0.data/..", marker.to_str().unwrap()]
    {
        let executor = ExecutorId::new("../app", "../1");
        let block_ids = vec![id.to_owned()];
        let open = BlockMessage::OpenBlocks { executor: executor.clone(), block_ids: block_ids.clone() };
        assert_rejected(connection.send_rpc(open.encode()).await, "is not a block id");
        let remove = BlockMessage::RemoveBlocks { executor, block_ids };
        let response = connection.send_rpc(remove.encode()).await.unwrap();
        assert_eq!(response, BlockMessage::BlocksRemoved { count: 0 }.encode());
    }
    assert_eq!(service.send_http_request("DELETE", "/apps/..%2Fapp", &[]).0, 200);
    assert_eq!(fs::read(marker).unwrap(), b"untouched");
}

#[tokio::test]
async fn a_link_created_after_registration_is_not_followed_by_reads_or_deletions() {
    let node = Node::new();
    let service = node.launch().start();
    let outside = node.write_executor("../outside").dirs;
    let markers = files_under(&node.root_parent.join("outside"));
    let app = App::new(&service, "app");
    // The link replaces the file, then its subdirectory, then the registered directory.
    for levels in 0..3 {
        let executor = levels.to_string();
        let dirs = node.create_dirs(&levels.to_string());
        app.register(&executor, &dirs).await.unwrap();
        for name in [DATA, INDEX] {
            let get_ancestor = |dirs: &LocalDirs| dirs.path(name).ancestors().nth(levels).unwrap().to_owned();
            fs::create_dir_all(get_ancestor(&dirs).parent().unwrap()).unwrap();
            let _ = fs::remove_dir_all(get_ancestor(&dirs));
            symlink(get_ancestor(&outside), get_ancestor(&dirs)).unwrap();
        }
        assert_rejected(app.fetch(&executor, create_block_id(0, 0)).await, "cannot read");
        let removed = app.client.remove_blocks(&app.peer, &executor, &[DATA]).await.unwrap();
        assert_eq!(removed, u32::from(levels == 0), "only the link itself may be deleted");
    }
    assert_eq!(service.send_http_request("DELETE", "/apps/app", &[]).0, 200);
    assert_eq!(files_under(&node.root_parent.join("outside")), markers);
}

#[tokio::test]
async fn another_applications_directory_is_rejected_until_that_application_is_removed() {
    let node = Node::new();
    let mut service = node.launch().start();
    let outputs = node.write_executor("apps/victim");
    let owner = App::new(&service, "owner");
    let other = App::new(&service, "other");
    owner.register("1", &outputs.dirs).await.unwrap();
    owner.register("2", &outputs.dirs).await.unwrap();
    symlink(node.root.join("apps/victim"), node.root.join("link")).unwrap();
    service.restart();
    for path in ["apps/victim", "apps", "", "apps/victim/beneath", "link"] {
        assert_rejected(
            other.register("1", &node.create_dirs(path)).await,
            "a directory of another application",
        );
    }
    other.register("1", &node.create_dirs("apps/victim-sibling")).await.unwrap();
    owner.verify_blocks("1").await;

    assert_eq!(service.send_http_request("DELETE", "/apps/owner", &[]).0, 200);
    other.register("1", &outputs.dirs).await.unwrap();
}

#[tokio::test]
async fn registering_a_root_does_not_claim_its_descendants() {
    let node = Node::new();
    let service = node.launch().start();
    let first = App::new(&service, "first");
    let second = App::new(&service, "second");
    first.register("1", &node.write_executor("").dirs).await.unwrap();
    second.register("1", &node.write_executor("0a").dirs).await.unwrap();
    first.register("2", &node.create_dirs("")).await.unwrap();
    assert_eq!(service.send_http_request("DELETE", "/apps/first", &[]).0, 200);
    second.verify_blocks("1").await;
    assert!(node.state_file().exists());
}

#[tokio::test]
async fn shared_directories_are_deleted_with_their_last_application() {
    let node = Node::new();
    let service = node.launch().args(["--share-dirs"]).start();
    let outputs = node.write_executor("a");
    for app in ["first", "second"] {
        App::new(&service, app).register("1", &outputs.dirs).await.unwrap();
    }
    assert_eq!(
        service.send_http_request("DELETE", "/apps/first", &[]),
        (200, "{\"executors\":1,\"files\":0}\n".into())
    );
    App::new(&service, "second").verify_blocks("1").await;
    assert_eq!(service.send_http_request("DELETE", "/apps/second", &[]).0, 200);
    assert!(files_under(&node.root.join("a")).is_empty());
}
