//! The shipped manifests on a real API server, with real Spark drivers. No executor can run without a kubelet, so
//! the test registers one for each application.

use std::fs;
use std::path::Path;

use croupier_tests::apps::{TestApp, wait_for_metric};
use croupier_tests::service::{Launch, Service, wait_until};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::api_server::{ApiServer, NAMESPACE};
use crate::process::{Process, create_spark_command, run_command};
use crate::{CROUPIER, JVM_LOCK, get_repository_path};

const UP_METRIC: &str = "croupier_cluster_manager_up";
const MANIFEST: &str = "deploy/daemonset.yaml";
/// The contents of the secret file, and their Base64 encoding.
const SECRET: (&str, &str) = ("secret", "c2VjcmV0");

struct Cluster {
    service: Service,
    launch: Launch,
    api: ApiServer,
    root: TempDir,
}

impl Cluster {
    /// Applies the manifest, and runs the service with its arguments and its service account.
    fn start() -> Self {
        let api = ApiServer::start();
        api.apply_file(&get_repository_path(MANIFEST));
        let daemon_set: Value =
            api.run_kubectl(&["get", "daemonset", "croupier", "-o=json"]).parse().unwrap();
        let pod = &daemon_set["spec"]["template"]["spec"];
        let container = &pod["containers"][0];
        let token = api.run_kubectl(&["create", "token", pod["serviceAccountName"].as_str().unwrap()]);
        let root = TempDir::new().unwrap();
        fs::write(root.path().join("secret"), SECRET.0).unwrap();
        assert_eq!(container["env"][0]["valueFrom"]["fieldRef"]["fieldPath"], "metadata.namespace");
        let namespace_variable = format!("$({})", container["env"][0]["name"].as_str().unwrap());
        let args = container["args"].as_array().unwrap()[1..].iter().map(|arg| {
            let arg =
                arg.as_str().unwrap().replace(&namespace_variable, NAMESPACE).replace("0.0.0.0", "127.0.0.1");
            let root = root.path().to_str().unwrap();
            arg.replace("/var/lib/spark-local", root).replace("/etc/spark-auth", root)
        });
        let launch = Launch::new(CROUPIER).args(args).args(["--cleanup-grace", "1s"]);
        let launch = launch.option("--kubeconfig", api.write_kubeconfig("croupier", &token));
        let service = launch.start();
        wait_for_metric(&service, UP_METRIC, 1);
        let scrape_path = &daemon_set["spec"]["template"]["metadata"]["annotations"]["prometheus.io/path"];
        for path in [&container["livenessProbe"]["httpGet"]["path"], scrape_path] {
            assert_eq!(service.get_page(path.as_str().unwrap()).0, 200);
        }
        Self { service, launch, api, root }
    }

    fn start_app(&self, id: &str) -> TestApp {
        TestApp::start(id, self.root.path(), &self.service, Some(SECRET.1))
    }

    /// Creates a pod named `name`, with the labels of the application `name` if it has a `role`.
    fn create_pod(&self, name: &str, role: Option<&str>) {
        let labels = role.map(|role| json!({"spark-app-selector": name, "spark-role": role}));
        let containers =
            ["spark-kubernetes-driver", "sidecar"].map(|name| json!({"name": name, "image": "spark"}));
        self.api.create_object(&json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": labels},
            "spec": {"restartPolicy": "Never", "containers": containers},
        }));
    }

    fn create_config_map(&self, app: &str) {
        let metadata = json!({"name": app, "labels": {"spark-app-selector": app, "spark-role": "executor"}});
        self.api.create_object(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}));
    }

    /// Asserts that `apps` outlive an application that ends now, even before its executor registers.
    #[track_caller]
    fn assert_kept(&self, apps: &[&TestApp]) {
        self.create_config_map("marker");
        self.api.run_kubectl(&["delete", "configmap", "marker"]);
        self.start_app("marker").wait_for_removal(&self.service);
        apps.iter().for_each(|app| app.assert_kept(&self.service));
    }

    fn get_spark_settings(&self, extra_setting: &str) -> Vec<String> {
        let template = get_repository_path("deploy/executor-template.yaml");
        let mut settings = self.api.get_spark_settings();
        settings.push(format!("spark.kubernetes.executor.podTemplateFile={}", template.display()));
        settings.push(format!("spark.local.dir={}", self.root.path().display()));
        let constants = [
            "spark.kubernetes.container.image=spark",
            "spark.kubernetes.executor.useDriverPodIP=false",
            "spark.scheduler.maxRegisteredResourcesWaitingTime=1s",
            extra_setting,
        ];
        settings.extend(constants.map(str::to_owned));
        settings
    }

    fn spawn_driver(&self, setting: &str) -> Process {
        Process::spawn("a driver", &mut create_spark_command(&["driver"], &self.get_spark_settings(setting)))
    }
}

/// The phases share one cluster, because each start of the API server takes seconds.
#[test]
fn applications_are_removed_only_on_a_sure_sign_of_their_end() {
    let _guard = JVM_LOCK.lock();
    let mut cluster = Cluster::start();
    check_permissions(&cluster.api);
    let killed = check_real_drivers(&cluster);
    check_pod_states(&cluster);
    check_restart(&mut cluster);
    check_api_errors(&mut cluster, &killed);
}

fn check_permissions(api: &ApiServer) {
    let user = format!("--as=system:serviceaccount:{NAMESPACE}:croupier");
    let denied = ["list secrets", "delete pods", "create configmaps", "list pods --namespace=default"];
    for request in denied {
        let output =
            api.create_kubectl().args(["auth", "can-i", &user]).args(request.split(' ')).output().unwrap();
        assert_eq!(output.stdout, b"no\n", "{request}");
    }
}

/// Returns the application of a killed driver that has left no sign.
fn check_real_drivers(cluster: &Cluster) -> TestApp {
    cluster.create_pod("notebook", None);
    let drivers =
        ["spark.app.name=stopped", "spark.app.name=killed", "spark.kubernetes.driver.pod.name=notebook"];
    let drivers = drivers.map(|setting| cluster.spawn_driver(setting));
    let settings = cluster.get_spark_settings("spark.kubernetes.submission.waitAppCompletion=false");
    let mut submit = create_spark_command(&["class", "org.apache.spark.deploy.SparkSubmit"], &settings);
    submit.args(["--conf", "spark.kubernetes.driver.pod.name=submitted", "--deploy-mode", "cluster"]);
    run_command(submit.arg("local:///driver.py"));
    let id_path = "-o=jsonpath={.metadata.labels.spark-app-selector}";
    let submitted = cluster.start_app(&cluster.api.run_kubectl(&["get", "pod", "submitted", id_path]));
    let [stopped, killed, owned] =
        drivers.each_ref().map(|driver| cluster.start_app(&driver.read_value("application")));
    cluster.assert_kept(&[&submitted, &stopped, &killed, &owned]);

    drivers[0].send_command("stop");
    stopped.wait_for_removal(&cluster.service);
    drop(drivers);
    cluster.assert_kept(&[&submitted, &killed, &owned]);

    cluster.api.set_pod_status("notebook", &json!({"phase": "Failed"}));
    owned.wait_for_removal(&cluster.service);
    cluster.api.set_pod_status("submitted", &json!({"phase": "Succeeded"}));
    submitted.wait_for_removal(&cluster.service);
    killed
}

fn check_pod_states(cluster: &Cluster) {
    let [deleted, sidecar] = ["deleted", "sidecar"].map(|name| {
        cluster.create_pod(name, Some("driver"));
        cluster.start_app(name)
    });
    // The ConfigMap of an application with a running executor is deleted by mistake.
    cluster.create_config_map("executing");
    cluster.create_pod("executing", Some("executor"));
    cluster.api.set_pod_status("executing", &json!({"phase": "Running"}));
    let executing = cluster.start_app("executing");
    cluster.api.run_kubectl(&["delete", "configmap", "executing"]);
    cluster.assert_kept(&[&deleted, &sidecar, &executing]);

    let container = json!({"name": "spark-kubernetes-driver", "state": {"terminated": {"exitCode": 0}}});
    cluster.api.set_pod_status("sidecar", &json!({"phase": "Running", "containerStatuses": [container]}));
    cluster.api.run_kubectl(&["delete", "pod", "deleted"]);
    cluster.api.set_pod_status("executing", &json!({"phase": "Failed"}));
    [deleted, sidecar, executing].iter().for_each(|app| app.wait_for_removal(&cluster.service));
}

fn check_restart(cluster: &mut Cluster) {
    cluster.create_config_map("ends-offline");
    let app = cluster.start_app("ends-offline");
    wait_for_record(cluster.root.path(), &app.id);
    cluster.service.kill();
    cluster.api.run_kubectl(&["delete", "configmap", &app.id]);
    cluster.service.restart();
    app.wait_for_removal(&cluster.service);
}

fn check_api_errors(cluster: &mut Cluster, killed: &TestApp) {
    let [running, ended] = ["running", "ended"].map(|name| {
        cluster.create_pod(name, Some("driver"));
        cluster.start_app(name)
    });
    let unknown = cluster.start_app("unknown,spark-role=driver");
    cluster.assert_kept(&[killed, &unknown, &running]);

    // The open watches still deliver the event, but the confirmation is forbidden.
    cluster.api.run_kubectl(&["delete", "rolebinding", "croupier"]);
    cluster.api.set_pod_status("ended", &json!({"phase": "Failed"}));
    cluster.service.wait_for_log("cannot confirm that an application has ended");
    ended.assert_kept(&cluster.service);
    cluster.api.apply_file(&get_repository_path(MANIFEST));
    ended.wait_for_removal(&cluster.service);

    cluster.api.kill_server();
    wait_for_metric(&cluster.service, UP_METRIC, 0);
    cluster.service.kill();
    cluster.service = cluster.launch.clone().args(["--app-idle-timeout", "100ms"]).start();
    wait_for_metric(&cluster.service, UP_METRIC, 0);
    std::thread::sleep(std::time::Duration::from_secs(1));
    [killed, &unknown, &running].iter().for_each(|app| app.assert_kept(&cluster.service));

    cluster.api.start_server();
    [killed, &unknown].iter().for_each(|app| app.wait_for_removal(&cluster.service));
    cluster.assert_kept(&[&running]);
}

fn wait_for_record(root: &Path, app: &str) {
    let path = root.join("croupier-state/observed-apps.jsonl");
    wait_until("the record", || fs::read_to_string(&path).ok().filter(|text| text.contains(app)));
}
