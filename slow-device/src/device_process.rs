//! The process that serves the image. It is separate from the file system's users, because a process cannot exit while
//! one of its threads waits uninterruptibly for a device that only the same process could serve.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::{Condvar, Mutex};

use crate::control::{Counters, Request, Timing};
use crate::fuse::serve_image;

/// The environment variable that holds the path of the image.
pub(crate) const IMAGE_VARIABLE: &str = "CROUPIER_SLOW_DEVICE_IMAGE";

#[derive(Default)]
struct DiskModel {
    state: Mutex<State>,
    resumed: Condvar,
}

#[derive(Default)]
struct State {
    timing: Timing,
    is_hung: bool,
    counters: Counters,
    /// The end of the previous read.
    head_offset: u64,
}

/// The `main` of the program that is passed to [`SlowDevice::mount`](crate::SlowDevice::mount). Standard input is the
/// FUSE connection, and standard output is the control socket.
///
/// # Errors
/// If the process was not started by `SlowDevice::mount`, or I/O on the image or either descriptor fails.
pub fn run_device_process() -> Result<()> {
    let image_path =
        std::env::var_os(IMAGE_VARIABLE).with_context(|| format!("{IMAGE_VARIABLE} is not set"))?;
    let image = File::options().read(true).write(true).open(image_path).context("cannot open the image")?;
    let connection = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let control_socket = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let model: &DiskModel = Box::leak(Box::default());
    thread::spawn(move || model.serve_control_socket(&control_socket));
    serve_image(&connection, &image, |offset, len| model.delay_read(offset, len))
        .context("cannot serve the image")
}

impl DiskModel {
    /// Counts a read of `len` bytes at `offset`, and blocks for as long as the disk would take.
    fn delay_read(&self, offset: u64, len: u32) {
        let mut state = self.state.lock();
        let is_seek = offset != state.head_offset;
        state.head_offset = offset + u64::from(len);
        state.counters.reads += 1;
        state.counters.seeks += u64::from(is_seek);
        state.counters.bytes += u64::from(len);
        self.resumed.wait_while(&mut state, |state| state.is_hung);
        let Timing { seek_time, mib_per_second } = state.timing;
        drop(state);

        let mib = f64::from(len) / f64::from(1 << 20);
        let transfer_seconds = mib_per_second.map_or(0.0, |rate| mib / f64::from(rate));
        thread::sleep(Duration::from_secs_f64(transfer_seconds) + seek_time * u32::from(is_seek));
    }

    fn serve_control_socket(&self, mut socket: &File) -> Result<()> {
        for line in BufReader::new(socket).lines() {
            let counters = self.handle_request(serde_json::from_str(&line?)?);
            writeln!(socket, "{}", serde_json::to_string(&counters)?)?;
        }
        Ok(())
    }

    fn handle_request(&self, request: Request) -> Counters {
        let mut state = self.state.lock();
        match request {
            Request::SetTiming(timing) => state.timing = timing,
            Request::Hang => state.is_hung = true,
            Request::Resume => {
                state.is_hung = false;
                self.resumed.notify_all();
            }
            Request::GetCounters => {}
            Request::ResetCounters => state.counters = Counters::default(),
        }
        state.counters
    }
}
