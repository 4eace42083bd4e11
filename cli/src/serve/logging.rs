//! Rate-limited, asynchronous logging: a peer cannot flood the log, and a network thread never blocks on it.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, fmt};

use super::rate_limit::{RateLimit, get_app};

/// The period of the [`RateLimit`].
const PERIOD: Duration = Duration::from_secs(10);
const QUEUE_LEN: usize = 1024;
/// How long the process waits at exit for a stalled reader of the log.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Format {
    Plain,
    Json,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Level {
    Error,
    Warn,
    Info,
    Debug,
}

/// Flushes the queued lines on drop.
pub(super) struct LogGuard {
    queue: Queue,
    /// Disconnects when the writer thread exits.
    writer_exit: Receiver<()>,
}

pub(super) fn start_logging(format: Format, level: Level) -> Result<LogGuard> {
    let (sender, receiver) = mpsc::sync_channel(QUEUE_LEN);
    let queue = Queue { sender, rate_limit: Arc::default() };
    let writer = queue.clone();
    let layer = fmt::layer().with_target(false).with_writer(move || writer.clone());
    let layer = match format {
        Format::Plain => layer.boxed(),
        Format::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let level = match level {
        Level::Error => LevelFilter::ERROR,
        Level::Warn => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
    };
    let subscriber = tracing_subscriber::registry().with(layer).with(queue.clone()).with(level);
    tracing::subscriber::set_global_default(subscriber)?;

    let (exit_sender, writer_exit) = mpsc::channel();
    let writer = queue.clone();
    let thread = std::thread::Builder::new().name("log".to_owned()).spawn(move || {
        writer.write_lines(&receiver);
        drop(exit_sender);
    });
    thread.context("cannot start the log writer thread")?;
    Ok(LogGuard { queue, writer_exit })
}

impl Drop for LogGuard {
    fn drop(&mut self) {
        self.queue.end_period();
        let _ = self.queue.sender.try_send(None);
        let _ = self.writer_exit.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// As a `Layer` it applies the rate limit, and as a `Write` it queues the formatted lines.
#[derive(Clone)]
struct Queue {
    /// `None` stops the writer thread.
    sender: SyncSender<Option<Vec<u8>>>,
    rate_limit: Arc<Mutex<RateLimit>>,
}

impl Queue {
    fn write_lines(&self, receiver: &Receiver<Option<Vec<u8>>>) {
        let mut period_start = Instant::now();
        loop {
            match receiver.recv_timeout(PERIOD.saturating_sub(period_start.elapsed())) {
                // On a full disk or a closed pipe, the line is dropped and the service continues.
                Ok(Some(line)) => drop(io::stderr().write_all(&line)),
                Ok(None) => return,
                Err(_) => {}
            }
            if period_start.elapsed() >= PERIOD {
                period_start = Instant::now();
                self.end_period();
            }
        }
    }

    fn end_period(&self) {
        let rate_limit = std::mem::take(&mut *self.rate_limit.lock());
        for (app, lines) in rate_limit.into_suppressed_lines() {
            tracing::warn!(app = app.map(display), lines, "suppressed repeated log lines");
        }
    }
}

impl<S: Subscriber> Layer<S> for Queue {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let app = get_app(event);
        self.rate_limit.lock().admit_line(event.metadata().callsite(), app)
    }
}

impl Write for Queue {
    /// The formatter passes one complete line in each call.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.sender.try_send(Some(line.to_vec())).is_err() {
            self.rate_limit.lock().count_suppressed_line(None);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
