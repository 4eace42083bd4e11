//! Unary, streaming and cancelled calls, through a proxy that disconnects, stalls and throttles. It does not corrupt,
//! because a call without TLS or GCM has no checksum.

use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use croupier_faults::leaks::{self, eventually};
use croupier_faults::{Fault, Harm, Proxy};
use croupier_tests::calls::{CallServer, call_method};
use croupier_tests::outputs::generate_random_bytes;
use croupier_transport::{
    Body, ClientFactory, Code, ManagedBuffer, PeerAddr, Request, Status, TransportClient, TransportConfig,
    TransportContext,
};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};

const CALLER_COUNT: usize = 8;
const CALLS_PER_CALLER: usize = 6;
const FILE_LEN: usize = 5_000_003;
/// A stall of twice this duration is indistinguishable from a dead peer.
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);
const FAULT_EFFECTS: [Harm; 5] = [
    Harm::Cut,
    Harm::Cut,
    Harm::Stall(Duration::from_millis(20)),
    Harm::Stall(IDLE_TIMEOUT.saturating_mul(2)),
    Harm::Throttle(64 << 20),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Correct,
    Dropped,
    Failed(Code),
}

struct Caller<'a> {
    factory: &'a ClientFactory,
    peer: PeerAddr,
    content: &'a Bytes,
    directory: &'a Path,
    random: fastrand::Rng,
}

#[tokio::test(flavor = "multi_thread")]
async fn every_call_returns_the_exact_result_or_a_status_and_leaks_nothing() {
    let seed_count = std::env::var("CROUPIER_CHAOS_SEEDS").map_or(12, |count| count.parse().unwrap());
    let content = Bytes::from(generate_random_bytes(0, FILE_LEN));
    let input = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&input, &content).unwrap();
    let config = TransportConfig { idle_timeout: IDLE_TIMEOUT, ..Default::default() };
    let server =
        CallServer::start_with(config.clone(), ManagedBuffer::open(&input).unwrap(), |builder| builder).await;
    let mut outcomes = Vec::new();
    for seed in 0..seed_count {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut fault_random = random.fork();
        let plan_faults = move |_| {
            (0..fault_random.u8(..2))
                .map(|_| Fault::seeded(fault_random.u64(..), 20 << 20, &FAULT_EFFECTS))
                .collect()
        };
        let proxy = Proxy::start(server.server.peer_addr(), plan_faults).await;
        let directory = tempfile::tempdir().unwrap();
        let context = TransportContext::new(config.clone());
        let factory = context.client_factory();
        let callers = (0..CALLER_COUNT).map(|_| {
            let peer = proxy.peer_addr();
            Caller {
                factory: &factory,
                peer,
                content: &content,
                directory: directory.path(),
                random: random.fork(),
            }
            .run()
        });
        outcomes.extend(join_all(callers).await.concat());

        // The surviving connections are still open, so only cancellation can have freed their calls.
        server.handler.wait_for_active_count(0).await;
        leaks::assert_none_under(directory.path()).await;
        drop(factory);
        eventually("the client's connections close", || context.metrics().connections_active == 0).await;
        drop(proxy);
        eventually("the server's connections close", || server.context.metrics().connections_active == 0)
            .await;
        eventually("the server's memory is released", || server.server.monitor().memory_used() == 0).await;
    }
    let expected = [
        Outcome::Correct,
        Outcome::Dropped,
        Outcome::Failed(Code::Unavailable),
        Outcome::Failed(Code::DeadlineExceeded),
    ];
    let counts = expected.map(|expected| outcomes.iter().filter(|&&outcome| outcome == expected).count());
    println!("{seed_count} seeds: {expected:?} occurred {counts:?} times");
    assert_eq!(outcomes.iter().find(|outcome| !expected.contains(outcome)), None);
    assert!(!counts.contains(&0) && counts[0] > outcomes.len() / 4, "{counts:?}");
    assert_eq!(server.context.metrics().handler_panics, 0);
}

impl Caller<'_> {
    async fn run(mut self) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        for _ in 0..CALLS_PER_CALLER {
            let client = self.factory.client(&self.peer).await.unwrap();
            let delay = Duration::from_micros(self.random.u64(..20_000));
            let result = match self.random.u8(..6) {
                0 => tokio::time::timeout(delay, self.make_call(&client, true)).await.ok(),
                1 => Some(self.make_call(&client.with_timeout(delay), true).await),
                _ => Some(self.make_call(&client, false).await),
            };
            outcomes.push(match result {
                None => Outcome::Dropped,
                Some(Ok(())) => Outcome::Correct,
                Some(Err(status)) => Outcome::Failed(status.code()),
            });
        }
        outcomes
    }

    /// Makes a random call and checks its result. Only a call that `will_be_cancelled` may be endless.
    async fn make_call(&mut self, client: &TransportClient, will_be_cancelled: bool) -> Result<(), Status> {
        let content = self.content.slice(..self.random.usize(..FILE_LEN) >> self.random.u8(..12));
        match self.random.u8(..if will_be_cancelled { 8 } else { 6 }) {
            0 => assert!(client.send_rpc(content.clone()).await? == content),
            1 => assert!(call_method(client, "echo", content.clone()).await? == content),
            2 => {
                let items: Vec<_> =
                    content.chunks(self.random.usize(100..300_000)).map(Bytes::copy_from_slice).collect();
                let request = Request::new("echo", Body::from_stream(stream::iter(items.clone()).map(Ok)));
                assert!(client.send_call(request).await?.body.try_collect::<Vec<_>>().await? == items);
            }
            3 => assert!(call_method(client, "file", Body::empty()).await? == self.content),
            4 => {
                // Removed with whatever it contains, as a download that is dropped at its end may still appear.
                let directory = tempfile::tempdir_in(self.directory).unwrap();
                let path = directory.path().join("file");
                client.download_stream("file", &path).await?;
                assert!(std::fs::read(path).unwrap() == *self.content);
            }
            5 => {
                let body = client.send_call(Request::new("generate", Body::empty())).await?.body;
                assert_eq!(body.take(20).try_collect::<Vec<_>>().await?.len(), 20);
            }
            6 => panic!("a long poll returned {:?}", client.send_rpc("wait").await?),
            _ => {
                let body = Body::from_stream(stream::repeat_with(|| Ok(vec![0; 10_000])));
                panic!("an endless body has the length {:?}", call_method(client, "length", body).await?);
            }
        }
        Ok(())
    }
}
