//! The handling of names in `RemoveBlocks`.

use std::sync::Arc;

use croupier_blockstore::files::FileName;
use croupier_blockstore::message::BlockMessage;
use croupier_blockstore::{BlockId, BlockServer, Blocks, ExecutorId};
use croupier_transport::{ManagedBuffer, Reply, TransportContext};
use parking_lot::Mutex;

/// Records the files of each removal request.
#[derive(Clone, Default)]
struct RemovalRecorder(Arc<Mutex<Vec<FileName>>>);

impl Blocks for RemovalRecorder {
    fn block(&self, id: BlockId) -> Reply<ManagedBuffer> {
        Reply::refuse(format_args!("{id} does not exist"))
    }

    fn remove(&self, files: Vec<FileName>) -> Reply<u32> {
        self.0.lock().extend(&files);
        Reply::ok(files.len() as u32)
    }
}

#[tokio::test]
async fn unknown_names_are_skipped_and_the_other_files_are_removed() {
    let recorder = RemovalRecorder::default();
    let context = TransportContext::default();
    let server = BlockServer::new(recorder.clone()).bind(context.server(), "127.0.0.1:0").await.unwrap();
    let connection = context.client_factory().connect(&server.peer_addr()).await.unwrap();
    let names =
        ["broadcast_0", "shuffle_1_2_0.data", "", "../rdd_3_4", "shuffle_1_2_0.checksum.MD5", "rdd_3_4"];
    let request = BlockMessage::RemoveBlocks {
        executor: ExecutorId::new("app", "0"),
        block_ids: names.map(str::to_owned).to_vec(),
    };
    let response = connection.send_rpc(request.encode()).await.unwrap();
    assert_eq!(BlockMessage::decode(&response), Ok(BlockMessage::BlocksRemoved { count: 2 }));
    assert_eq!(
        *recorder.0.lock(),
        [FileName::Data { shuffle: 1, map: 2 }, FileName::Rdd { rdd: 3, partition: 4 }]
    );
}
