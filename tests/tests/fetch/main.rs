//! The shuffle block fetcher under skew and faults, and `croupier fetch`.

mod command;
mod corruption;
mod failures;
mod limits;
mod remedies;

use std::path::Path;

use croupier_shuffle::fetch::{BlockRequest, FetchConfig, FetchContext, Location};
use croupier_tests::outputs::{create_block_id, create_client};
use croupier_transport::{PeerAddr, TransportConfig, TransportContext};

fn create_context_with_transport(transport: TransportConfig, config: FetchConfig) -> FetchContext {
    FetchContext::new(config, tokio::runtime::Handle::current())
        .client(create_client(&TransportContext::new(transport)))
}

fn create_context(config: FetchConfig) -> FetchContext {
    create_context_with_transport(TransportConfig { connections_per_peer: 1, ..Default::default() }, config)
}

fn create_config_with_temp_dir(directory: &Path) -> FetchConfig {
    FetchConfig { temp_dir: Some(directory.to_owned()), ..Default::default() }
}

/// Lists every partition of the first `map_count` maps at `peer`, with one of `size_hints` for each.
fn list_requests(
    peer: &PeerAddr,
    map_count: u64,
    size_hints: &[usize],
) -> Vec<(Location, Vec<BlockRequest>)> {
    let list_map_requests = |map| {
        (0..).zip(size_hints).map(move |(reduce, &hint)| BlockRequest {
            id: create_block_id(map, reduce),
            size_hint: hint as u64,
        })
    };
    vec![(Location::new("remote", peer.clone()), (0..map_count).flat_map(list_map_requests).collect())]
}
