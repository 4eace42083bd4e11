//! Creates, controls and removes one slow device.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::command::run_command;
use crate::control::{Counters, Request, Timing};
use crate::device_process::IMAGE_VARIABLE;
use crate::namespaces::is_in_private_namespaces;

/// The image is a sparse file in memory.
const IMAGE_SIZE: &str = "1024M";
const MKFS_OPTIONS: [&str; 7] = ["-q", "-b", "4096", "-N", "70000", "-E", "lazy_itable_init=0"];

/// An ext4 file system of 1 GiB on a slow device. Dropping it unmounts the file system and ends the device process.
///
/// The device process is also killed when the thread that called [`mount`](Self::mount) ends.
#[derive(Debug)]
pub struct SlowDevice {
    // The fields are dropped in this order, which is the reverse of their creation.
    file_system: Mount,
    process: DeviceProcess,
    _fuse: Mount,
    _tmpfs: Mount,
    _directory: TempDir,
}

impl SlowDevice {
    /// Creates a file system with the content that `populate` writes into the directory that it is given. At first
    /// nothing is cached, not even inodes, and reads are not delayed.
    ///
    /// `device_program` must call [`run_device_process`](crate::run_device_process).
    ///
    /// # Errors
    /// If [`enter_private_namespaces`](crate::enter_private_namespaces) has not been called, or if `populate`,
    /// `mkfs.ext4` or a mount fails.
    pub fn mount(device_program: &Command, populate: impl FnOnce(&Path) -> Result<()>) -> Result<Self> {
        ensure!(is_in_private_namespaces(), "call enter_private_namespaces before SlowDevice::mount");
        let directory = tempfile::tempdir()?;
        let tmpfs = Mount::create(directory.path(), Command::new("mount").args(["-t", "tmpfs", "tmpfs"]))?;

        let content_directory = tmpfs.path.join("content");
        let image_path = tmpfs.path.join("image");
        fs::create_dir(&content_directory)?;
        populate(&content_directory)?;
        let mut mkfs = Command::new("mkfs.ext4");
        run_command(
            mkfs.args(MKFS_OPTIONS).arg("-d").arg(&content_directory).arg(&image_path).arg(IMAGE_SIZE),
        )?;
        fs::remove_dir_all(content_directory)?;

        let connection = File::options().read(true).write(true).open("/dev/fuse")?;
        let fuse = Mount::create(
            &tmpfs.path.join("fuse"),
            Command::new("mount")
                .args([
                    "--internal-only",
                    "-t",
                    "fuse",
                    "-o",
                    "fd=0,rootmode=40000,user_id=0,group_id=0",
                    "image",
                ])
                .stdin(connection.try_clone()?),
        )?;
        let process = DeviceProcess::spawn(device_program, connection, &image_path)?;
        let file_system = Mount::create(
            &tmpfs.path.join("ext4"),
            Command::new("mount").args(["-t", "ext4", "-o", "loop,noatime"]).arg(fuse.path.join("image")),
        )?;
        Ok(Self { file_system, process, _fuse: fuse, _tmpfs: tmpfs, _directory: directory })
    }

    /// The canonical path of the file system's root.
    pub fn path(&self) -> &Path {
        &self.file_system.path
    }

    /// Applies `timing` to the reads that start from now on.
    ///
    /// # Errors
    /// If the device process has ended.
    pub fn set_timing(&self, timing: Timing) -> Result<()> {
        self.process.send_request(&Request::SetTiming(timing)).map(drop)
    }

    /// Blocks the next read, and all requests behind it, until the guard is dropped.
    ///
    /// A process that waits for the device may not die on `SIGKILL`, so drop the guard before waiting for one.
    ///
    /// # Errors
    /// If the device process has ended.
    pub fn hang(&self) -> Result<HangGuard<'_>> {
        self.process.send_request(&Request::Hang)?;
        Ok(HangGuard(self))
    }

    /// Returns the counts since the last [`reset_counters`](Self::reset_counters).
    ///
    /// # Errors
    /// If the device process has ended.
    pub fn get_counters(&self) -> Result<Counters> {
        self.process.send_request(&Request::GetCounters)
    }

    /// Sets the counters to zero.
    ///
    /// # Errors
    /// If the device process has ended.
    pub fn reset_counters(&self) -> Result<()> {
        self.process.send_request(&Request::ResetCounters).map(drop)
    }
}

impl Drop for SlowDevice {
    fn drop(&mut self) {
        // Unmounting waits for queued reads. If the device process has ended, they fail immediately.
        let _ = self.set_timing(Timing::default());
    }
}

/// Resumes a hung [`SlowDevice`] on drop.
#[derive(Debug)]
#[must_use = "the device resumes when this is dropped"]
pub struct HangGuard<'a>(&'a SlowDevice);

impl Drop for HangGuard<'_> {
    fn drop(&mut self) {
        // This fails only if the device process has ended, which also ends the hang.
        let _ = self.0.process.send_request(&Request::Resume);
    }
}

/// A mount point that is unmounted on drop.
#[derive(Debug)]
struct Mount {
    path: PathBuf,
}

impl Mount {
    /// Creates the directory `path`, and runs `mount_command` with it as the last argument.
    fn create(path: &Path, mount_command: &mut Command) -> Result<Self> {
        fs::create_dir_all(path)?;
        let path = path.canonicalize()?;
        run_command(mount_command.arg(&path))?;
        Ok(Self { path })
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        // A lazy unmount succeeds even if files are still open.
        let mut umount = Command::new("umount");
        if let Err(error) = run_command(umount.args(["--lazy", "--no-canonicalize"]).arg(&self.path)) {
            eprintln!("{error:#}");
        }
    }
}

/// The running device process. Killed on drop, which fails all further I/O on the device.
#[derive(Debug)]
struct DeviceProcess {
    child: Child,
    control_socket: Mutex<BufReader<UnixStream>>,
}

impl DeviceProcess {
    fn spawn(program: &Command, fuse_connection: File, image_path: &Path) -> Result<Self> {
        let (control_socket, child_socket) = UnixStream::pair()?;
        // The parent-death signal ends a hang if this process is killed while one of its threads waits for the device.
        //
        // The child gets a mount namespace without the ext4 mount. As the last member of ours, it would unmount
        // ext4 while exiting, and deadlock on the writes that only it can serve.
        let child = Command::new("setpriv")
            .args(["--pdeathsig", "KILL", "unshare", "--mount"])
            .arg(program.get_program())
            .args(program.get_args())
            .env(IMAGE_VARIABLE, image_path)
            .stdin(fuse_connection)
            .stdout(OwnedFd::from(child_socket))
            .spawn()
            .context("cannot run setpriv")?;
        Ok(Self { child, control_socket: Mutex::new(BufReader::new(control_socket)) })
    }

    fn send_request(&self, request: &Request) -> Result<Counters> {
        let mut socket = self.control_socket.lock();
        writeln!(socket.get_mut(), "{}", serde_json::to_string(request)?)?;
        let mut response = String::new();
        ensure!(socket.read_line(&mut response)? > 0, "the device process has ended");
        Ok(serde_json::from_str(&response)?)
    }
}

impl Drop for DeviceProcess {
    fn drop(&mut self) {
        // These fail only if the process has already been reaped.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
