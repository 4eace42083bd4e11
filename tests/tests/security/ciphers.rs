//! Encrypted streams deliver their bytes intact, and AES-GCM detects tampering.

use croupier_blockstore::files::{LocalDirs, MapOutputWriter};
use croupier_blockstore::{BlockClient, BlockId, BlockServer, LocalBlocks, OutputCache};
use croupier_shuffle::IoKey;
use croupier_transport::protocol::ChunkId;
use croupier_transport::security::{AuthServer, Mechanism, Secret};
use croupier_transport::{TransportClient, TransportConfig, TransportContext, TransportError};
use futures::StreamExt;
use futures::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

const SEGMENT_LEN: usize = 32 << 10;
/// The header length of a GCM message with engine version 2.
const HEADER_LEN: usize = 32;

async fn fetch_and_verify(client: &TransportClient, len: usize) -> Result<(), TransportError> {
    let chunk = client.fetch_chunk(ChunkId { stream: 0, index: len as i32 }).await?;
    assert!(
        chunk.into_bytes().await.unwrap() == generate_random_bytes(len),
        "wrong bytes in a chunk of {len}"
    );
    Ok(())
}

#[tokio::test]
async fn bodies_of_boundary_sizes_arrive_intact() {
    // With its 21 bytes of header, a body of 32,731 fills a segment exactly.
    let boundaries = [1, 32_731, 32_752, 32_768, 65_483, 128 << 10, 192 << 10, 1 << 20];
    let mut sizes: Vec<usize> =
        boundaries.into_iter().flat_map(|boundary| boundary - 1..=boundary + 1).collect();
    let mut rng = fastrand::Rng::with_seed(6);
    sizes.extend((0..200).map(|step| 10 + step * 150 + rng.usize(..150)));
    rng.shuffle(&mut sizes);
    for (mechanism, socket_buffer) in
        KEY_EXCHANGES.into_iter().zip([None, None, Some(64 << 10), Some(64 << 10)])
    {
        let context =
            TransportContext::new(TransportConfig { send_buffer: socket_buffer, ..Default::default() });
        let server =
            start_echo_server(context.server().bootstrap(AuthServer::new(Secret::new(SECRET), mechanism)))
                .await;
        let client = context
            .client_factory()
            .bootstrap(create_auth_client(mechanism))
            .connect(&server.peer_addr())
            .await
            .unwrap();
        let round_trips = sizes.iter().map(async |&len| {
            fetch_and_verify(&client, len).await.unwrap();
            assert!(
                client.send_rpc(generate_random_bytes(len + 1)).await.unwrap()
                    == generate_random_bytes(len + 1)
            );
        });
        join_all(round_trips).await;
    }
}

#[tokio::test]
async fn files_use_sendfile_unless_the_connection_is_encrypted() {
    let directory = tempfile::tempdir().unwrap();
    let dirs = LocalDirs::new([directory.path()], 64).unwrap();
    let sizes = [0, 900, 300_000, 9_000_000];
    let mut output = MapOutputWriter::create(&dirs, 0, 0, 4, None).unwrap();
    (0..).zip(sizes).for_each(|(reduce, len)| output.write(reduce, &generate_random_bytes(len)).unwrap());
    output.commit().unwrap();
    let blocks = BlockServer::new(LocalBlocks::open(&dirs, &OutputCache::default()).unwrap());

    for mechanism in [Mechanism::Sasl, GCM, CTR] {
        let temp_dir = directory.path().to_owned();
        let context = TransportContext::new(TransportConfig {
            max_body_in_memory: 1 << 20,
            temp_dir,
            ..Default::default()
        });
        let server = context.server().bootstrap(AuthServer::new(Secret::new(SECRET), mechanism));
        let server = blocks.bind(server, "127.0.0.1:0").await.unwrap();
        let client =
            BlockClient::new(context.client_factory().bootstrap(create_auth_client(mechanism)), "app");
        let ids = (0..4).map(|reduce| BlockId::Shuffle { shuffle: 0, map: 0, reduce }).collect();
        let fetched: Vec<_> = client.fetch(&server.peer_addr(), "exec", ids).collect().await;
        assert_eq!(fetched.len(), sizes.len());
        for (index, block) in fetched {
            assert!(block.unwrap().into_bytes().await.unwrap() == generate_random_bytes(sizes[index]));
        }
        let metrics = context.metrics();
        assert_eq!(metrics.bytes_received_to_disk, 9_000_000);
        assert_eq!(metrics.bytes_sendfile > 0, cfg!(target_os = "linux") && mechanism == Mechanism::Sasl);
    }
}

/// Fetches two large chunks by GCM through a relay. `edit` gets the client's first message and the
/// server's two, and returns what the client receives. Returns the first failure.
async fn fetch_through_relay(
    edit: impl FnOnce(Vec<u8>, [Vec<u8>; 2]) -> Vec<Vec<u8>> + Send + 'static,
) -> Result<(), TransportError> {
    let server = start_echo_server(create_auth_server(GCM)).await;
    let mut upstream = TcpStream::connect(server.local_addr()).await.unwrap();
    let (address, _relay) = start_mock_peer(async move |mut client| {
        upstream.write_all(&read_length_prefixed(&mut client).await).await.unwrap();
        client.write_all(&read_length_prefixed(&mut upstream).await).await.unwrap();
        let requests = read_length_prefixed(&mut client).await;
        upstream.write_all(&requests).await.unwrap();
        let replies = [read_length_prefixed(&mut upstream).await, read_length_prefixed(&mut upstream).await];
        // The client may close the connection before it has read everything.
        let _ = client.write_all(&edit(requests, replies).concat()).await;
    })
    .await;
    // The relay expects exactly these messages, with no negotiation before them.
    let context = TransportContext::new(TransportConfig { protocol_extensions: false, ..Default::default() });
    let client = context.client_factory().bootstrap(create_auth_client(GCM)).connect(&address).await.unwrap();
    join_all([600_000, 600_001].map(|len| fetch_and_verify(&client, len))).await.into_iter().collect()
}

#[tokio::test]
async fn a_frame_is_one_gcm_message_and_contains_no_plaintext() {
    let check_replies = |_, replies: [Vec<u8>; 2]| {
        let plaintext_len = 21 + 600_000_usize;
        assert_eq!(
            replies[0].len(),
            HEADER_LEN + plaintext_len + plaintext_len.div_ceil(SEGMENT_LEN - 16) * 16
        );
        let start = &generate_random_bytes(600_000)[..16];
        assert!(!replies[0].windows(16).any(|window| window == start));
        replies.to_vec()
    };
    fetch_through_relay(check_replies).await.unwrap();
}

#[tokio::test]
async fn a_flipped_bit_anywhere_in_a_gcm_message_is_detected() {
    let tag = HEADER_LEN + SEGMENT_LEN - 1;
    for offset in (0..=HEADER_LEN).chain([tag, tag + 1, 300_000, 600_300]) {
        let flip_bit = move |_, mut replies: [Vec<u8>; 2]| {
            replies[1][offset] ^= 1;
            replies.to_vec()
        };
        assert_error_contains(fetch_through_relay(flip_bit).await, "in transit");
    }
}

#[tokio::test]
async fn reordered_gcm_segments_are_detected() {
    let swap_within_message = |_, mut replies: [Vec<u8>; 2]| {
        replies[0][HEADER_LEN + SEGMENT_LEN..][..2 * SEGMENT_LEN].rotate_left(SEGMENT_LEN);
        replies.to_vec()
    };
    assert_error_contains(
        fetch_through_relay(swap_within_message).await,
        "segment failed authentication: bytes were modified or reordered",
    );
    let swap_across_messages = |_, [mut first, mut second]: [Vec<u8>; 2]| {
        let segment = HEADER_LEN + SEGMENT_LEN..HEADER_LEN + 2 * SEGMENT_LEN;
        first[segment.clone()].swap_with_slice(&mut second[segment]);
        vec![first, second]
    };
    assert_error_contains(fetch_through_relay(swap_across_messages).await, "segment failed authentication");
}

#[tokio::test]
async fn gcm_messages_cannot_be_reordered_replayed_reflected_or_forged() {
    let sequence_error = "replayed, dropped or reordered";
    assert_error_contains(
        fetch_through_relay(|_, [first, second]| vec![second, first]).await,
        sequence_error,
    );
    assert_error_contains(
        fetch_through_relay(|_, [first, second]| vec![first.clone(), first, second]).await,
        sequence_error,
    );
    assert_error_contains(
        fetch_through_relay(|request, [first, second]| vec![request, first, second]).await,
        "reflected",
    );
    let with_no_tag = |_, [first, second]: [Vec<u8>; 2]| {
        vec![(HEADER_LEN as u64).to_be_bytes().to_vec(), first[8..HEADER_LEN].to_vec(), first, second]
    };
    assert_error_contains(fetch_through_relay(with_no_tag).await, "invalid length");
}

#[tokio::test]
async fn a_gcm_message_truncated_between_segments_delivers_nothing() {
    let truncate =
        |_, [first, second]: [Vec<u8>; 2]| vec![first, second[..HEADER_LEN + SEGMENT_LEN].to_vec()];
    assert_error_contains(fetch_through_relay(truncate).await, "the connection closed");
}

#[test]
fn aes_ctr_does_not_depend_on_read_sizes_and_its_counter_wraps() {
    use std::io::Read;

    let key = IoKey::new(&[7; 32]).unwrap();
    let read_keystream = |iv: [u8; 16], len: usize, read_len: usize| {
        let stream = [&iv[..], &vec![0; len]].concat();
        let mut decryptor = key.decryptor(&stream[..]).unwrap();
        let mut keystream = vec![0; len];
        keystream.chunks_mut(read_len).for_each(|chunk| decryptor.read_exact(chunk).unwrap());
        keystream
    };
    let expected = read_keystream([0; 16], 20_000, 20_000);
    for read_len in [1, 15, 16, 17, 4095, 4096, 4097] {
        assert!(read_keystream([0xFF; 16], 20_016, read_len)[16..] == expected, "read_len {read_len}");
    }
}
