//! A TCP proxy that injects faults at chosen byte offsets.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use croupier_transport::PeerAddr;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

const BUFFER_LEN: usize = 64 << 10;
/// The time between the writes of a throttled connection.
const THROTTLE_INTERVAL: Duration = Duration::from_millis(10);

/// One direction of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client to the server.
    ToServer,
    /// From the server to the client.
    ToClient,
}

/// The effect of a [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    /// Closes the connection at both ends.
    Cut,
    /// Forwards nothing for this duration.
    Stall(Duration),
    /// Limits the rest of the stream to this many bytes per second.
    Throttle(u64),
    /// XORs the byte with this mask.
    Corrupt(u8),
}

/// A fault in one connection, triggered at a byte offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The stream that `at` refers to and that `harm` affects.
    pub direction: Direction,
    /// The offset of the byte that triggers the fault.
    pub at: u64,
    /// The effect.
    pub harm: Harm,
}

impl Fault {
    /// Applies `harm` at `offset` in the stream that the client receives.
    pub fn to_client(offset: u64, harm: Harm) -> Self {
        Self { direction: Direction::ToClient, at: offset, harm }
    }

    /// Applies `harm` at `offset` in the stream that the server receives.
    pub fn to_server(offset: u64, harm: Harm) -> Self {
        Self { direction: Direction::ToServer, at: offset, harm }
    }

    /// Returns a fault with one of `harms`, in either direction, at an offset below `offset_limit`. The same `seed`
    /// gives the same fault.
    ///
    /// Offsets are roughly log-uniform, so that faults also occur in headers.
    ///
    /// # Panics
    /// If `harms` is empty.
    pub fn seeded(seed: u64, offset_limit: u64, harms: &[Harm]) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let direction = if random.u8(..3) == 0 { Direction::ToServer } else { Direction::ToClient };
        let scaled_limit = (offset_limit >> random.u32(0..=offset_limit.max(1).ilog2() * 2 / 3)).max(1);
        Self {
            direction,
            at: random.u64(..scaled_limit),
            harm: *random.choice(harms).expect("harms is empty"),
        }
    }
}

/// A TCP proxy on loopback that injects [`Fault`]s. Dropping it closes every connection.
///
/// ```
/// use croupier_faults::{Fault, Harm, MockServer, Proxy};
/// use croupier_transport::TransportContext;
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let server = MockServer::start().await;
/// // An RPC's body begins at byte 21.
/// let proxy = Proxy::once(server.peer_addr(), Fault::to_server(21, Harm::Corrupt(0x20))).await;
///
/// let client = TransportContext::default().client_factory().connect(&proxy.peer_addr()).await?;
/// let mut peer = server.accept().await;
/// tokio::spawn(async move { client.send_rpc("hello").await });
/// assert_eq!(peer.receive_rpc().await.1, "Hello");
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Debug)]
struct Shared {
    server: Mutex<PeerAddr>,
    connection_count: AtomicU64,
    triggered_faults: AtomicU64,
    forwarded_bytes: [AtomicU64; 2],
}

impl Proxy {
    /// Forwards connections to `server`. `plan_faults` returns the faults for each connection's index, from 0.
    ///
    /// # Panics
    /// If no port can be bound.
    pub async fn start(
        server: PeerAddr,
        mut plan_faults: impl FnMut(u64) -> Vec<Fault> + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("cannot bind a loopback port");
        let address = listener.local_addr().expect("cannot get the listener's address");
        let shared = Arc::new(Shared {
            server: server.into(),
            connection_count: 0.into(),
            triggered_faults: 0.into(),
            forwarded_bytes: Default::default(),
        });
        let task_shared = shared.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let faults = plan_faults(task_shared.connection_count.fetch_add(1, Relaxed));
                connections.spawn(task_shared.clone().relay_connection(client, faults));
                while connections.try_join_next().is_some() {}
            }
        });
        Self { address, shared, _task: AbortOnDropHandle::new(task) }
    }

    /// Forwards connections to `server`, and injects `fault` into the first one only.
    ///
    /// # Panics
    /// If no port can be bound.
    pub async fn once(server: PeerAddr, fault: Fault) -> Self {
        Self::start(server, move |index| if index == 0 { vec![fault] } else { Vec::new() }).await
    }

    /// The address to which clients connect.
    pub fn peer_addr(&self) -> PeerAddr {
        self.address.into()
    }

    /// Forwards new connections to `server`, for example after a restart on another port.
    pub fn redirect(&self, server: PeerAddr) {
        *self.shared.server.lock() = server;
    }

    /// The number of accepted connections.
    pub fn connections(&self) -> u64 {
        self.shared.connection_count.load(Relaxed)
    }

    /// The number of faults that have been triggered.
    pub fn strikes(&self) -> u64 {
        self.shared.triggered_faults.load(Relaxed)
    }

    /// The number of bytes forwarded in `direction`, over all connections.
    pub fn passed(&self, direction: Direction) -> u64 {
        self.shared.forwarded_bytes[direction as usize].load(Relaxed)
    }
}

impl Shared {
    async fn relay_connection(
        self: Arc<Self>,
        mut client: TcpStream,
        mut faults: Vec<Fault>,
    ) -> io::Result<()> {
        let server = self.server.lock().clone();
        let mut server = TcpStream::connect((server.host(), server.port())).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        faults.sort_by_key(|fault| fault.at);
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        let upstream = self.forward_stream(Direction::ToServer, from_client, to_server, &faults);
        let downstream = self.forward_stream(Direction::ToClient, from_server, to_client, &faults);
        tokio::try_join!(upstream, downstream).map(drop)
    }

    async fn forward_stream(
        &self,
        direction: Direction,
        mut reader: ReadHalf<'_>,
        mut writer: WriteHalf<'_>,
        faults: &[Fault],
    ) -> io::Result<()> {
        let faults: Vec<_> = faults.iter().filter(|fault| fault.direction == direction).collect();
        let mut faults = faults.into_iter().peekable();
        let mut buffer = vec![0; BUFFER_LEN];
        let mut offset = 0;
        let mut throttled_write_len = None;
        loop {
            // A fault is triggered only when its byte arrives, so one beyond the end of the stream never is.
            if reader.peek(&mut buffer[..1]).await? == 0 {
                return writer.shutdown().await;
            }
            let mut xor_mask = 0;
            while let Some(fault) = faults.next_if(|fault| fault.at == offset) {
                self.triggered_faults.fetch_add(1, Relaxed);
                match fault.harm {
                    Harm::Cut => return Err(io::ErrorKind::ConnectionAborted.into()),
                    Harm::Stall(duration) => tokio::time::sleep(duration).await,
                    Harm::Throttle(bytes_per_second) => {
                        throttled_write_len =
                            Some(((bytes_per_second as f64 * THROTTLE_INTERVAL.as_secs_f64()) as u64).max(1))
                    }
                    Harm::Corrupt(mask) => xor_mask ^= mask,
                }
            }
            let len_before_fault = faults.peek().map_or(u64::MAX, |fault| fault.at - offset);
            let max_len = len_before_fault
                .min(throttled_write_len.unwrap_or(u64::MAX))
                .min(buffer.len() as u64) as usize;
            let len = reader.read(&mut buffer[..max_len]).await?;
            buffer[0] ^= xor_mask;
            offset += len as u64;
            self.forwarded_bytes[direction as usize].fetch_add(len as u64, Relaxed);
            writer.write_all(&buffer[..len]).await?;
            if throttled_write_len.is_some() {
                tokio::time::sleep(THROTTLE_INTERVAL).await;
            }
        }
    }
}
