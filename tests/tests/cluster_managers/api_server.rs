//! A real `kube-apiserver` and etcd on loopback, with RBAC. There is no kubelet, so tests set each pod's status.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use croupier_tests::service::wait_until;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::get_repository_path;
use crate::process::{Process, find_free_ports, run_command};

pub(crate) const NAMESPACE: &str = "spark";
const CA_PATH: &str = "certificates/apiserver.crt";

pub(crate) struct ApiServer {
    server: Option<Process>,
    _etcd: Process,
    directory: TempDir,
    binary_directory: PathBuf,
    etcd_url: String,
    port: u16,
    admin_token: String,
}

impl ApiServer {
    pub(crate) fn start() -> Self {
        let binary_directory =
            PathBuf::from(run_command(&mut Command::new(get_repository_path("tests/kubernetes/install"))));
        let directory = TempDir::new().unwrap();
        let [port, etcd_port, peer_port] = find_free_ports();
        let [etcd_url, peer_url] = [etcd_port, peer_port].map(|port| format!("http://127.0.0.1:{port}"));
        let mut etcd = Command::new(binary_directory.join("etcd"));
        etcd.current_dir(&directory).arg(format!("--initial-cluster=default={peer_url}"));
        etcd.args(["--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url]);
        etcd.args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url]);
        run_command(
            Command::new("openssl").args(["genrsa", "-out", "key.pem", "2048"]).current_dir(&directory),
        );
        let admin_token = format!("{:032x}", fastrand::u128(..));
        fs::write(directory.path().join("tokens.csv"), format!("{admin_token},admin,admin,system:masters\n"))
            .unwrap();

        let etcd = Process::spawn("etcd", &mut etcd);
        let mut api =
            Self { server: None, _etcd: etcd, directory, binary_directory, etcd_url, port, admin_token };
        api.write_kubeconfig("admin", &api.admin_token);
        api.start_server();
        api.run_kubectl(&["create", "namespace", NAMESPACE]);
        api
    }

    pub(crate) fn start_server(&mut self) {
        let mut command = Command::new(self.binary_directory.join("kube-apiserver"));
        command.current_dir(&self.directory).args([
            &format!("--etcd-servers={}", self.etcd_url),
            &format!("--secure-port={}", self.port),
            &format!("--service-account-issuer={}", self.url()),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certificates",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=key.pem",
            "--service-account-signing-key-file=key.pem",
            // No controller creates the default service account.
            "--disable-admission-plugins=ServiceAccount",
            // etcd 3.4.16 lacks the progress notifications that streaming lists require.
            "--feature-gates=WatchList=false",
        ]);
        self.server = Some(Process::spawn("kube-apiserver", &mut command));
        wait_until("the API server", || {
            std::thread::sleep(std::time::Duration::from_millis(500));
            self.create_kubectl()
                .args(["get", "--raw", "/readyz"])
                .output()
                .unwrap()
                .status
                .success()
                .then_some(())
        });
    }

    pub(crate) fn kill_server(&mut self) {
        self.server = None;
    }

    fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// Writes a kubeconfig file in which `token` identifies the user `name`, and returns its path.
    pub(crate) fn write_kubeconfig(&self, name: &str, token: &str) -> PathBuf {
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": self.url(), "certificate-authority": CA_PATH}}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name, "namespace": NAMESPACE}}],
        });
        let path = self.directory.path().join(name);
        fs::write(&path, config.to_string()).unwrap();
        path
    }

    /// Returns the settings with which Spark uses this server as its administrator.
    pub(crate) fn get_spark_settings(&self) -> Vec<String> {
        let mut settings = vec![format!("spark.master=k8s://{}", self.url())];
        settings.push(format!("spark.kubernetes.namespace={NAMESPACE}"));
        for prefix in ["spark.kubernetes.authenticate", "spark.kubernetes.authenticate.submission"] {
            settings.push(format!("{prefix}.oauthToken={}", self.admin_token));
            settings.push(format!("{prefix}.caCertFile={}", self.directory.path().join(CA_PATH).display()));
        }
        settings
    }

    /// Creates `kubectl` as the administrator, in [`NAMESPACE`].
    pub(crate) fn create_kubectl(&self) -> Command {
        let mut command = Command::new(self.binary_directory.join("kubectl"));
        command.env_clear().env("HOME", self.directory.path());
        command.arg("--kubeconfig").arg(self.directory.path().join("admin"));
        command
    }

    pub(crate) fn run_kubectl(&self, args: &[&str]) -> String {
        run_command(self.create_kubectl().args(args))
    }

    pub(crate) fn apply_file(&self, path: &Path) {
        run_command(self.create_kubectl().args(["apply", "-f"]).arg(path));
    }

    pub(crate) fn create_object(&self, object: &Value) {
        let path = self.directory.path().join("object.json");
        fs::write(&path, object.to_string()).unwrap();
        self.apply_file(&path);
    }

    pub(crate) fn set_pod_status(&self, pod: &str, status: &Value) {
        let patch = json!({"status": status}).to_string();
        self.run_kubectl(&["patch", "pod", pod, "--subresource=status", "--type=merge", "--patch", &patch]);
    }
}
