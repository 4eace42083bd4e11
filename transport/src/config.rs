use std::path::PathBuf;
use std::time::Duration;

/// Credit is granted in quarters of a window, and a reader reports in steps of 128 KiB. With a smaller window, a sender
/// could be left with too little for an item of 1 MiB.
pub(crate) const MIN_STREAM_WINDOW: u64 = 2 << 20;

/// Settings of a [`TransportContext`](crate::TransportContext), for both clients and servers.
///
/// ```
/// use std::time::Duration;
/// use croupier_transport::TransportConfig;
///
/// let config = TransportConfig { idle_timeout: Duration::from_secs(30), ..Default::default() };
/// # assert_eq!(config.connections_per_peer, 2);
/// ```
#[derive(Clone, Debug)]
pub struct TransportConfig {
    /// How long a connection may go without progress, whether idle, awaiting a reply or unable to
    /// write. A slow transfer is progress. `spark.shuffle.io.connectionTimeout`; 120 s.
    pub idle_timeout: Duration,
    /// How long one request may wait for its response on a connection that is otherwise active.
    /// No Spark key; 10 minutes.
    pub request_timeout: Duration,
    /// How long a client may take to connect, including the handshake.
    /// `spark.shuffle.io.connectionCreationTimeout`; 120 s.
    pub connect_timeout: Duration,
    /// How long a peer may take to pass a server's bootstraps. `spark.network.auth.rpcTimeout`; 30 s.
    pub handshake_timeout: Duration,
    /// Connections that a client keeps to each peer. One connection uses one core at each end.
    /// `spark.shuffle.io.numConnectionsPerPeer`; 2, where Spark has 1.
    pub connections_per_peer: usize,
    /// Connections that a server holds at once. Others wait to be accepted. No Spark key; 16,384.
    pub max_connections: usize,
    /// The memory that one server uses for requests, open streams, buffers and queued responses. One application
    /// gets at most half. At the limit, requests wait. No Spark key; 256 MiB.
    pub server_memory_limit: usize,
    /// The calls of one connection whose reply is pending, or whose response is still streaming. Further calls wait.
    /// The limit is lower while `server_memory_limit` is nearly exhausted. No Spark key; 1,024.
    pub max_concurrent_calls: usize,
    /// The bytes of one body that may be in transit or unread. It bounds that body's throughput to this much for
    /// each round trip. At least 2 MiB is used. No Spark key; 4 MiB.
    pub stream_window: usize,
    /// The memory of one fetch's bodies that have arrived and have not been polled. A croupier server is paused at
    /// a quarter of this. Bodies beyond it wait in `temp_dir`. No Spark key; 64 MiB.
    pub max_unread_len: usize,
    /// Use croupier's extensions of the protocol with peers that have them. Otherwise only Spark's frames are sent
    /// and accepted. No Spark key; on.
    pub protocol_extensions: bool,
    /// The largest body of an RPC, its reply or a one-way message. No Spark key; 32 MiB.
    pub max_message_len: usize,
    /// The largest chunk, stream or upload that is received into memory by default.
    /// `spark.network.maxRemoteBlockSizeFetchToMem`; 200 MiB.
    pub max_body_in_memory: u64,
    /// The directory for larger bodies. `spark.local.dir`; the system's temporary directory.
    pub temp_dir: PathBuf,
    /// Receive buffers are kept for reuse while they and those in use take less than this. Small fetched bodies
    /// share the buffers of their reads, up to a sixteenth of it.
    /// No Spark key; 64 MiB.
    pub buffer_pool_len: usize,
    /// Use `sendfile` and `splice`, on Linux. Otherwise bytes are copied. No Spark key; on.
    pub zero_copy: bool,
    /// Length of the queue of connections to accept. `spark.shuffle.io.backLog`; the system's maximum.
    pub backlog: Option<u32>,
    /// `SO_SNDBUF`. `spark.shuffle.io.sendBuffer`; the system tunes it.
    pub send_buffer: Option<usize>,
    /// `SO_RCVBUF`. `spark.shuffle.io.receiveBuffer`; the system tunes it.
    pub receive_buffer: Option<usize>,
    /// `SO_KEEPALIVE`. `spark.shuffle.io.enableTcpKeepAlive`; off.
    pub keep_alive: bool,
}

impl TransportConfig {
    pub(crate) fn get_stream_window(&self) -> u64 {
        (self.stream_window as u64).clamp(MIN_STREAM_WINDOW, u32::MAX.into())
    }
}

impl Default for TransportConfig {
    fn default() -> Self {
        Self {
            idle_timeout: Duration::from_secs(120),
            request_timeout: Duration::from_secs(600),
            connect_timeout: Duration::from_secs(120),
            handshake_timeout: Duration::from_secs(30),
            connections_per_peer: 2,
            max_connections: 16_384,
            server_memory_limit: 256 << 20,
            max_concurrent_calls: 1024,
            stream_window: 4 << 20,
            max_unread_len: 64 << 20,
            protocol_extensions: true,
            max_message_len: 32 << 20,
            max_body_in_memory: 200 << 20,
            temp_dir: std::env::temp_dir(),
            buffer_pool_len: 64 << 20,
            zero_copy: true,
            backlog: None,
            send_buffer: None,
            receive_buffer: None,
            keep_alive: false,
        }
    }
}
