//! Captures log lines.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::subscriber::DefaultGuard;
use tracing::{Dispatch, Level};

#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<u8>>>);

impl Log {
    /// Captures the events of this thread, which runs the server too, up to `level`, until the result is dropped.
    pub(crate) fn capture(&self, level: Level) -> (DefaultGuard, Dispatch) {
        let writer = self.clone();
        let subscriber = tracing_subscriber::fmt().with_max_level(level).with_writer(move || writer.clone());
        // A second subscriber forces `tracing` to consult each thread's default.
        let other = Dispatch::new(tracing_subscriber::fmt().finish());
        (tracing::subscriber::set_default(subscriber.finish()), other)
    }

    pub(crate) fn take_text(&self) -> String {
        String::from_utf8(std::mem::take(&mut self.0.lock())).unwrap()
    }
}

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
