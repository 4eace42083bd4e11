//! The command line of the service.

use std::convert::Infallible;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use croupier_blockstore::RegistryConfig;

use super::logging::{Format, Level};
use super::managers::CleanupArgs;
use crate::settings::{Settings, SettingsArgs, usage_error};
use crate::units::{parse_duration, parse_size};

const PORT_KEY: &str = "spark.shuffle.service.port";
const DEFAULT_PORT: u16 = 7337;
const DEFAULT_ADMIN_PORT: u16 = 7338;

const EXAMPLES: &str = "\
Examples:
  Try it on this machine:
    croupier serve --root /tmp

  As a replacement for Spark's service, with the secret from Spark's settings:
    croupier serve --host 0.0.0.0 --properties-file /opt/spark/conf/spark-defaults.conf

  On a trusted network, with two disks:
    croupier serve --host 0.0.0.0 --no-auth --root /mnt/1/spark --root /mnt/2/spark

Once ready, it prints `listening on HOST:PORT` and `admin on HOST:PORT`. A socket that systemd
passes (LISTEN_FDS) replaces --host and --port.";

#[derive(clap::Args)]
// A later flag overrides an earlier one, so that a supervisor's defaults can be changed by appending.
#[command(after_help = EXAMPLES, args_override_self = true)]
pub(crate) struct Args {
    /// Serve only directories beneath this one; may be repeated [default: SPARK_LOCAL_DIRS, or else
    /// spark.local.dir]
    #[arg(long, value_name = "DIR", num_args = 1..)]
    root: Vec<PathBuf>,

    /// The address to listen on; any address except loopback requires authentication or --no-auth
    #[arg(long, default_value = "127.0.0.1", value_parser = parse_host)]
    pub(super) host: String,

    /// The port to listen on; 0 picks a free one [default: spark.shuffle.service.port, or else 7337]
    #[arg(long)]
    port: Option<u16>,

    /// Allow a non-loopback address without authentication
    #[arg(long)]
    pub(super) no_auth: bool,

    /// The address of the admin endpoint: /healthz, /livez, /metrics and /apps
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1", value_parser = parse_host)]
    pub(super) admin_host: String,

    /// The port of the admin endpoint; 0 picks a free one [default: 7338 if --port is 7337, or else 0]
    #[arg(long, value_name = "PORT")]
    admin_port: Option<u16>,

    /// The directory that stores registrations across restarts [default: croupier-state in every root]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,

    #[command(flatten)]
    settings: SettingsArgs,

    /// Allow an application to register another application's directory, which Spark's executors never do
    #[arg(long)]
    share_dirs: bool,

    /// The maximum number of concurrent reads on each disk
    #[arg(long, value_name = "N", default_value = "8")]
    disk_threads: NonZero<u8>,

    /// The memory budget for requests, open streams and buffers; at the limit, requests wait
    #[arg(long, value_name = "SIZE", default_value = "256m", value_parser = parse_size)]
    pub(super) memory: u64,

    /// How long transfers may continue after SIGTERM; keep it well under Spark's 15 s of retries
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    pub(super) drain_timeout: Duration,

    /// Validate the settings and exit, without opening a port or writing a file
    #[arg(long)]
    pub(super) check: bool,

    /// Stop, as on SIGTERM, when standard input is closed, so that the service does not outlive its supervisor
    #[arg(long)]
    pub(super) stop_on_stdin_eof: bool,

    /// The format of the log, which is written to standard error
    #[arg(long, value_name = "FORMAT", default_value = "plain", ignore_case = true)]
    pub(super) log_format: Format,

    /// The minimum severity of logged events
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    pub(super) log_level: Level,

    #[command(flatten)]
    pub(super) cleanup: CleanupArgs,
}

impl Args {
    /// Applies the properties file, then `--conf`, then the flags that correspond to a key.
    pub(super) fn load_settings(&self) -> Result<Settings> {
        let mut settings = self.settings.load()?;
        if let Some(port) = self.port {
            settings.set(PORT_KEY, port, "--port");
        }
        Ok(settings)
    }

    /// A service on a non-default `port` may be one of several, so its admin port defaults to a free one.
    pub(super) fn get_admin_port(&self, port: u16) -> u16 {
        self.admin_port.unwrap_or(if port == DEFAULT_PORT { DEFAULT_ADMIN_PORT } else { 0 })
    }

    pub(super) fn build_registry_config(&self, settings: &Settings) -> Result<RegistryConfig> {
        let uses_local_dirs = self.root.is_empty();
        let roots = if uses_local_dirs { settings.local_dirs() } else { self.root.clone() };
        if roots.is_empty() {
            return Err(usage_error(
                "no roots: pass --root DIR for each directory in which executors store their files, or set \
                 spark.local.dir or SPARK_LOCAL_DIRS",
            ));
        }
        Ok(RegistryConfig {
            roots,
            create_roots: uses_local_dirs,
            state_dir: self.state_dir.clone(),
            share_dirs: self.share_dirs,
            threads_per_disk: self.disk_threads.get().into(),
            ..Default::default()
        })
    }
}

pub(super) fn get_port(settings: &Settings) -> Result<u16> {
    Ok(settings.parse_integer(PORT_KEY)?.unwrap_or(DEFAULT_PORT))
}

/// Accepts an IPv6 address with or without brackets.
fn parse_host(text: &str) -> Result<String, Infallible> {
    Ok(text.trim().trim_matches(['[', ']']).to_owned())
}
