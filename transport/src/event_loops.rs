//! Threads that each own their connections, as Netty's event loops do.

use std::io;
use std::num::NonZero;
use std::sync::Arc;

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

/// A single-threaded runtime on each of several threads. They stop when the last clone is dropped.
///
/// A work-stealing runtime migrates a busy connection between cores, away from its cached buffers and from
/// the tasks that it wakes. A connection on an event loop never migrates.
///
/// ```
/// use croupier_transport::{EventLoops, TransportContext};
///
/// let loops = EventLoops::start(std::thread::available_parallelism()?)?;
/// let server = TransportContext::default().server().event_loops(loops);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct EventLoops {
    handles: Arc<[Handle]>,
    _stop: Arc<DropGuard>,
}

impl EventLoops {
    /// Starts `thread_count` event loops.
    ///
    /// # Errors
    /// If a thread or its runtime cannot be created.
    pub fn start(thread_count: NonZero<usize>) -> io::Result<Self> {
        let stop = CancellationToken::new();
        let guard = Arc::new(stop.clone().drop_guard());
        let handles = (0..thread_count.get()).map(|index| spawn_event_loop(index, stop.clone()));
        Ok(Self { handles: handles.collect::<io::Result<_>>()?, _stop: guard })
    }

    /// The runtime of each thread. A connection stays on the runtime that created it.
    pub fn handles(&self) -> &[Handle] {
        &self.handles
    }
}

/// Spawns a thread that runs a runtime until `stop` is cancelled.
fn spawn_event_loop(index: usize, stop: CancellationToken) -> io::Result<Handle> {
    let (sender, receiver) = std::sync::mpsc::channel();
    // The runtime is created and dropped on its own thread, because an async caller may do neither.
    std::thread::Builder::new().name(format!("event-loop-{index}")).spawn(move || {
        match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = sender.send(Ok(runtime.handle().clone()));
                runtime.block_on(stop.cancelled());
                runtime.shutdown_background();
            }
            Err(error) => drop(sender.send(Err(error))),
        }
    })?;
    receiver.recv().map_err(io::Error::other)?
}
