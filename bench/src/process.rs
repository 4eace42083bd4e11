//! The resource usage and limits of processes, from Linux's `/proc`.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const SAMPLE_PERIOD: Duration = Duration::from_millis(20);

/// Returns the user and system time of all threads of process `pid`.
pub(crate) fn read_cpu_seconds(pid: u32) -> Result<f64> {
    let stat = read_proc_file(pid, "stat")?;
    // The command name, in parentheses, may contain spaces. `utime` and `stime` are fields 12 and 13 after it.
    let (_, fields) =
        stat.rsplit_once(')').with_context(|| format!("no command name in /proc/{pid}/stat"))?;
    let ticks = fields.split_whitespace().skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

/// Returns the peak resident set size of process `pid`.
pub(crate) fn read_peak_rss_mib(pid: u32) -> Result<f64> {
    read_status_mib(pid, "VmHWM")
}

/// Calls `run`, and also returns the most anonymous memory that process `pid` had meanwhile. The kernel records a
/// peak only for the sum with mapped files, so this one is sampled.
pub(crate) fn sample_peak_anonymous_mib<T>(pid: u32, run: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let (stop_sender, stop_receiver) = mpsc::channel::<()>();
    let sampler = thread::spawn(move || -> Result<f64> {
        let mut peak_mib = read_status_mib(pid, "RssAnon")?;
        while stop_receiver.recv_timeout(SAMPLE_PERIOD) == Err(RecvTimeoutError::Timeout) {
            peak_mib = peak_mib.max(read_status_mib(pid, "RssAnon")?);
        }
        Ok(peak_mib)
    });
    let result = run()?;
    drop(stop_sender);
    Ok((result, sampler.join().expect("the sampler does not panic")?))
}

fn read_status_mib(pid: u32, field: &str) -> Result<f64> {
    let status = read_proc_file(pid, "status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let value = value.with_context(|| format!("no {field} in /proc/{pid}/status"))?;
    Ok(value.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

/// Raises the soft limit on file descriptors to the hard limit, for this process and its future children.
pub(crate) fn raise_descriptor_limit() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })
        .context("cannot raise RLIMIT_NOFILE")
}

fn read_proc_file(pid: u32, name: &str) -> Result<String> {
    let path = format!("/proc/{pid}/{name}");
    std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
}
