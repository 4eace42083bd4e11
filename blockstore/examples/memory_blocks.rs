//! Serves blocks from memory. Spark's own client can fetch them too.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;

use croupier_blockstore::{BlockClient, BlockId, BlockServer, Blocks};
use croupier_transport::{ManagedBuffer, Reply, TransportContext};
use futures::StreamExt;

#[derive(Clone)]
struct MemoryBlocks(Arc<HashMap<BlockId, ManagedBuffer>>);

impl Blocks for MemoryBlocks {
    fn block(&self, id: BlockId) -> Reply<ManagedBuffer> {
        self.0.get(&id).cloned().map_or_else(|| Reply::refuse(format!("{id} does not exist")), Reply::ok)
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let ids: Vec<_> = (0..3).map(|map| BlockId::Shuffle { shuffle: 0, map, reduce: 7 }).collect();
    let blocks = ids.iter().map(|&id| (id, format!("the bytes of {id}").into())).collect();
    let context = TransportContext::default();
    let server =
        BlockServer::new(MemoryBlocks(Arc::new(blocks))).bind(context.server(), "127.0.0.1:0").await?;

    let client = BlockClient::new(context.client_factory(), "app");
    let mut fetch = client.fetch(&server.peer_addr(), "executor", ids.clone());
    while let Some((index, block)) = fetch.next().await {
        println!("{}: {:?}", ids[index], block?.into_bytes().await?);
    }
    Ok(())
}
