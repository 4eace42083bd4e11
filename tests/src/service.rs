//! The real `croupier serve`, as a child process.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use croupier_transport::PeerAddr;
pub use rustix::process::Signal;
use tempfile::NamedTempFile;

/// Long enough for a loaded machine. It expires only in a test that fails.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The value of `--conf` that turns on push-based merge.
pub const MERGING_SETTING: &str = "spark.shuffle.push.server.mergedShuffleFileManagerImpl=org.apache.spark.network.shuffle.RemoteBlockPushResolver";

/// The command line of a service. It uses a free port unless its arguments include `--port`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Launch {
    program: PathBuf,
    args: Vec<OsString>,
    envs: Vec<(OsString, OsString)>,
    ulimit: Option<String>,
    listener: Option<Arc<TcpListener>>,
}

/// The result of a service that exited before it listened.
#[derive(Debug)]
pub struct StartupFailure {
    /// The exit status.
    pub code: Option<i32>,
    /// Its standard error.
    pub log: String,
}

impl Launch {
    /// `program` is `env!("CARGO_BIN_EXE_croupier-under-test")`.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        Self { program: program.into(), args: Vec::new(), envs: Vec::new(), ulimit: None, listener: None }
    }

    /// Adds arguments of `serve`.
    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Adds the option `name` with `value`.
    pub fn option(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.args([name.as_ref(), value.as_ref()])
    }

    /// Sets the environment variable `name`. Spark's variables are not inherited from the test.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.envs.push((name.into(), value.as_ref().to_owned()));
        self
    }

    /// Runs the service under the shell's `ulimit` with `options`, such as `-n 64`.
    pub fn ulimit(self, options: &str) -> Self {
        Self { ulimit: Some(options.to_owned()), ..self }
    }

    /// Passes `listener` to the service as systemd does, and keeps it open across restarts.
    pub fn listener(self, listener: TcpListener) -> Self {
        Self { listener: Some(Arc::new(listener)), ..self }
    }

    /// Starts the service, and returns once it listens.
    ///
    /// # Panics
    /// With the service's log, if it exits first.
    pub fn start(&self) -> Service {
        self.try_start(0).unwrap_or_else(|failure| panic!("the service did not start:\n{}", failure.log))
    }

    /// Runs a service that is expected to exit during start-up.
    ///
    /// # Panics
    /// If it starts.
    pub fn expect_startup_failure(&self) -> StartupFailure {
        self.try_start(0).expect_err("the service should not have started")
    }

    fn try_start(&self, port: u16) -> Result<Service, StartupFailure> {
        let mut script = String::new();
        let mut stdin = Stdio::null();
        if let Some(listener) = &self.listener {
            // The shell moves the listener from standard input to descriptor 3.
            stdin = OwnedFd::from(listener.try_clone().unwrap()).into();
            script += "exec 3<&0 </dev/null && export LISTEN_FDS=1 LISTEN_PID=$$ && ";
        }
        if let Some(options) = &self.ulimit {
            script += &format!("ulimit {options} && ");
        }
        let mut command = Command::new(&self.program);
        if !script.is_empty() {
            command = Command::new("sh");
            command.arg("-c").arg(script + "exec \"$0\" \"$@\"").arg(&self.program);
        }
        command.arg("serve").args(&self.args);
        if !self.args.iter().any(|arg| arg == "--port") {
            command.args(["--port", &port.to_string()]);
        }
        for name in ["SPARK_LOCAL_DIRS", "SPARK_AUTHENTICATE_SECRET", "NOTIFY_SOCKET"] {
            command.env_remove(name);
        }
        let log = NamedTempFile::new().unwrap();
        command.envs(self.envs.clone()).stdin(stdin).stdout(Stdio::piped()).stderr(log.reopen().unwrap());
        let mut child = Process(command.spawn().unwrap());
        let mut lines = BufReader::new(child.0.stdout.take().unwrap()).lines();
        let mut read_port = |prefix| {
            let line = lines.next()?.unwrap();
            let address =
                line.strip_prefix(prefix).unwrap_or_else(|| panic!("expected {prefix:?} in {line:?}"));
            Some(address.parse::<SocketAddr>().unwrap().port())
        };
        match (read_port("listening on "), read_port("admin on ")) {
            (Some(port), Some(admin_port)) => {
                Ok(Service { launch: self.clone(), child, port, admin_port, log })
            }
            _ => Err(StartupFailure {
                code: child.wait_for_exit().code(),
                log: fs::read_to_string(log.path()).unwrap(),
            }),
        }
    }
}

/// A running service, killed on drop. Its log is printed if the test fails.
#[derive(Debug)]
pub struct Service {
    launch: Launch,
    child: Process,
    port: u16,
    admin_port: u16,
    log: NamedTempFile,
}

impl Service {
    /// The port of Spark's protocol.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The loopback address with that port.
    pub fn peer_addr(&self) -> PeerAddr {
        PeerAddr::new("127.0.0.1", self.port)
    }

    /// The port of the admin endpoint.
    pub fn admin_port(&self) -> u16 {
        self.admin_port
    }

    /// The id of the process.
    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    /// Returns what this process has logged so far. Logging is asynchronous: see [`Self::wait_for_log`].
    ///
    /// # Panics
    /// If the log file cannot be read.
    pub fn read_log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    /// Waits until the log contains `text`, and returns it.
    ///
    /// # Panics
    /// After one minute.
    pub fn wait_for_log(&self, text: &str) -> String {
        wait_until(&format!("{text:?} in the log"), || Some(self.read_log()).filter(|log| log.contains(text)))
    }

    /// Sends `signal` without waiting.
    ///
    /// # Panics
    /// If the process no longer exists.
    pub fn send_signal(&self, signal: Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child.0), signal).unwrap();
    }

    /// Waits for the process to exit.
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        self.child.wait_for_exit()
    }

    /// Sends SIGTERM and waits.
    pub fn stop(&mut self) -> ExitStatus {
        self.send_signal(Signal::TERM);
        self.wait_for_exit()
    }

    /// Sends SIGKILL and waits. Does nothing if the process has exited.
    pub fn kill(&mut self) {
        self.child.kill();
    }

    /// Kills the process if it is running, and starts another on the same port, with a new log.
    ///
    /// # Panics
    /// If the new process does not start.
    pub fn restart(&mut self) {
        self.kill();
        // Another test's connection may briefly use the port as its ephemeral port.
        *self = wait_until("the port to be free", || match self.launch.try_start(self.port) {
            Err(failure) if failure.log.contains("Address already in use") => None,
            result => Some(result.expect("the service should start again")),
        });
    }

    /// Returns the status and body of `GET path` on the admin endpoint.
    pub fn get_page(&self, path: &str) -> (u16, String) {
        self.send_http_request("GET", path, &[])
    }

    /// Sends `method path` to the admin endpoint, and returns the status and body. `headers` are complete lines.
    ///
    /// # Panics
    /// If the endpoint does not return an HTTP response.
    pub fn send_http_request(&self, method: &str, path: &str, headers: &[&str]) -> (u16, String) {
        send_http_request(self.admin_port, method, path, headers, "")
    }

    /// Returns the value of the metric `name` from `/metrics`.
    ///
    /// # Panics
    /// If there is no such metric.
    pub fn get_metric(&self, name: &str) -> f64 {
        let (_, page) = self.get_page("/metrics");
        let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
        value.unwrap_or_else(|| panic!("{name} is not in\n{page}"))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The service's log:\n{}", fs::read_to_string(self.log.path()).unwrap_or_default());
        }
    }
}

/// A child that does not outlive its test.
#[derive(Debug)]
pub(crate) struct Process(pub(crate) Child);

impl Process {
    fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until("the process to exit", || self.0.try_wait().unwrap())
    }

    fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Like [`Service::send_http_request`], with a `body`, for the admin endpoint on the loopback `port`.
pub fn send_http_request(port: u16, method: &str, path: &str, headers: &[&str], body: &str) -> (u16, String) {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
    let request = format!(
        "{method} {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").expect("an HTTP response");
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}

/// Calls `poll` until it returns a value.
///
/// # Panics
/// With `description`, after one minute.
pub fn wait_until<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < TIMEOUT, "timed out waiting for {description}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
