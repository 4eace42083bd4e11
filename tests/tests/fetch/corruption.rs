//! The refetching and diagnosis of corrupt blocks.

use std::os::unix::fs::FileExt;

use croupier_blockstore::CorruptionCause;
use croupier_faults::{Fault, Harm, Proxy};
use croupier_shuffle::fetch::{FetchConfig, FetchError, FetchErrorKind, Remedy, ShuffleBlockFetcher};
use croupier_tests::outputs::{Outputs, create_block_id, generate_block_bytes, read_buffer};
use futures::TryStreamExt;

use crate::{create_context, list_requests};

const SINGLE_BLOCK_LENGTHS: &[usize] = &[5000];
const RANGE_LENGTHS: &[usize] = &[1000, 0, 4000];

/// Fetches map 0 as one block, and reports it as corrupt unless it has the expected bytes. Returns the
/// number of refetches.
async fn fetch_and_verify(
    mut fetcher: ShuffleBlockFetcher,
    lengths: &[usize],
    has_emitted_records: bool,
) -> Result<u64, FetchError> {
    let expected: Vec<_> = (0..)
        .zip(lengths)
        .flat_map(|(reduce, &len)| generate_block_bytes(create_block_id(0, reduce), len))
        .collect();
    let mut intact_count = 0;
    while let Some(fetched) = fetcher.try_next().await? {
        if read_buffer(fetched.buffer()) == expected {
            intact_count += 1;
        } else {
            fetcher.corrupt(fetched, "wrong bytes", has_emitted_records).await?;
        }
    }
    assert_eq!(intact_count, 1);
    Ok(fetcher.metrics().refetches)
}

fn get_cause_and_remedy(error: FetchError) -> (CorruptionCause, Remedy) {
    let FetchErrorKind::Corrupt { cause, .. } = error.kind else { panic!("{error}") };
    assert!(error.to_string().contains("wrong bytes"));
    (cause, error.remedy())
}

#[tokio::test]
async fn corruption_on_disk_is_diagnosed_and_reruns_the_map() {
    for lengths in [SINGLE_BLOCK_LENGTHS, RANGE_LENGTHS] {
        let outputs = Outputs::new(1, lengths);
        outputs.open_data_file(0).write_all_at(b"corrupt", 3000).unwrap();
        let server = outputs.serve().await;
        let remote_context = create_context(FetchConfig::default());
        for context in [remote_context.clone(), remote_context.local("remote", outputs.open_blocks())] {
            let error = fetch_and_verify(
                context.fetch_ranges(list_requests(&server.peer, 1, lengths)),
                lengths,
                false,
            )
            .await
            .unwrap_err();
            assert_eq!(get_cause_and_remedy(error), (CorruptionCause::Disk, Remedy::RunMapAgain));
        }
    }
}

#[tokio::test]
async fn corruption_on_the_network_is_repaired_by_one_refetch_or_diagnosed() {
    for lengths in [SINGLE_BLOCK_LENGTHS, RANGE_LENGTHS] {
        let outputs = Outputs::new(1, lengths);
        let server = outputs.serve().await;
        let fetch_through_proxy = async |corrupt_offsets: &'static [u64], has_emitted_records| {
            let faults = |_| {
                corrupt_offsets.iter().map(|&offset| Fault::to_client(offset, Harm::Corrupt(1))).collect()
            };
            let proxy = Proxy::start(server.peer.clone(), faults).await;
            let fetcher = create_context(FetchConfig::default()).fetch_ranges(list_requests(
                &proxy.peer_addr(),
                1,
                lengths,
            ));
            fetch_and_verify(fetcher, lengths, has_emitted_records).await.map_err(get_cause_and_remedy)
        };
        let network_error = Err((CorruptionCause::Network, Remedy::Retry));
        assert_eq!(fetch_through_proxy(&[3000], false).await, Ok(1));
        assert_eq!(fetch_through_proxy(&[3000, 8000], false).await, network_error);
        assert_eq!(fetch_through_proxy(&[3000], true).await, network_error);
    }
}

#[tokio::test]
async fn an_intact_block_that_does_not_decode_fails_the_job() {
    for lengths in [SINGLE_BLOCK_LENGTHS, RANGE_LENGTHS] {
        let outputs = Outputs::new(1, lengths);
        let server = outputs.serve().await;
        let remote_context = create_context(FetchConfig::default());
        for context in [remote_context.clone(), remote_context.local("remote", outputs.open_blocks())] {
            let fetcher = context.fetch_ranges(list_requests(&server.peer, 1, lengths));
            // The reader expects bytes that the map never wrote.
            let error = fetch_and_verify(fetcher, &[1], false).await.unwrap_err();
            assert_eq!(get_cause_and_remedy(error), (CorruptionCause::ChecksumsAgree, Remedy::FailJob));
        }
    }
}
