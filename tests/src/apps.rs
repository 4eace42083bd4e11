//! An application with one executor on a service, for tests of its lifecycle. Every method blocks.

use std::fs;
use std::path::{Path, PathBuf};

use croupier::settings::Settings;
use croupier_blockstore::files::LocalDirs;
use croupier_blockstore::{BlockClient, RetryPolicy};
use croupier_transport::{PeerAddr, TransportContext, TransportError};
use futures::StreamExt;

use crate::outputs::{Outputs, assert_block, create_block_id};
use crate::service::{Service, wait_until};

/// The id that `peer fetch` uses too.
const EXECUTOR_ID: &str = "exec";
const BLOCK_LEN: usize = 1000;

/// An application whose executor has one map output.
#[derive(Debug)]
pub struct TestApp {
    /// The application's id.
    pub id: String,
    /// The secret with which it authenticates.
    pub secret: Option<String>,
    /// Its executor's files.
    pub outputs: Outputs,
}

impl TestApp {
    /// Writes the map output into a new `blockmgr-*` directory in `parent`.
    pub fn create(id: &str, parent: &Path, secret: Option<&str>) -> Self {
        let directory = parent.join(format!("blockmgr-{}", hex::encode(id)));
        fs::create_dir_all(&directory).unwrap();
        let mut outputs = Outputs::new(0, &[]);
        outputs.dirs = LocalDirs::new([directory], LocalDirs::DEFAULT_SUB_DIRS).unwrap();
        outputs.write_map(0, &[BLOCK_LEN]);
        Self { id: id.to_owned(), secret: secret.map(str::to_owned), outputs }
    }

    /// Creates an application in `root`, and registers its executor with `service`.
    pub fn start(id: &str, root: &Path, service: &Service, secret: Option<&str>) -> Self {
        let app = Self::create(id, root, secret);
        app.register_executor(service.port()).unwrap();
        app
    }

    /// The executor's directory.
    pub fn directory(&self) -> &PathBuf {
        &self.outputs.dirs.dirs()[0]
    }

    /// Registers the executor with the service on `port`, over a new connection.
    #[tokio::main(flavor = "current_thread")]
    pub async fn register_executor(&self, port: u16) -> Result<(), TransportError> {
        let peer = PeerAddr::new("127.0.0.1", port);
        self.create_client().register_executor(&peer, EXECUTOR_ID, &self.outputs.dirs).await
    }

    /// Fetches the block from the service on `port`, over a new connection, and checks its bytes.
    #[tokio::main(flavor = "current_thread")]
    pub async fn fetch_block(&self, port: u16) -> Result<(), TransportError> {
        let id = create_block_id(0, 0);
        let client = self.create_client();
        let (_, block) =
            client.fetch(&PeerAddr::new("127.0.0.1", port), EXECUTOR_ID, vec![id]).next().await.unwrap();
        assert_block(id, &block?, BLOCK_LEN);
        Ok(())
    }

    /// Waits until `service` has deleted the executor's directory and unregistered the application.
    pub fn wait_for_removal(&self, service: &Service) {
        let is_removed = || !self.directory().exists() && !list_app_ids(service).contains(&self.id);
        wait_until(&format!("the removal of {}", self.id), || is_removed().then_some(()));
    }

    /// Asserts that the application is registered and has its files. This does not count as an access.
    #[track_caller]
    pub fn assert_kept(&self, service: &Service) {
        assert!(list_app_ids(service).contains(&self.id), "{} was unregistered", self.id);
        self.outputs.open_data_file(0);
    }

    fn create_client(&self) -> BlockClient {
        let mut settings = Settings::default();
        settings.set("spark.authenticate", self.secret.is_some(), "the test");
        settings.set("spark.authenticate.secret", self.secret.as_deref().unwrap_or_default(), "the test");
        let client = settings.create_block_client(&TransportContext::default(), &self.id).unwrap();
        client.retry(RetryPolicy { max_retries: 0, ..Default::default() })
    }
}

/// Returns the ids that `GET /apps` lists.
pub fn list_app_ids(service: &Service) -> Vec<String> {
    let apps: Vec<serde_json::Value> = serde_json::from_str(&service.get_page("/apps").1).unwrap();
    apps.iter().map(|app| app["id"].as_str().unwrap().to_owned()).collect()
}

/// Waits until the sample `name` of `/metrics`, with its labels, has the value `expected`.
pub fn wait_for_metric(service: &Service, name: &str, expected: u64) {
    let sample = format!("{name} {expected}");
    wait_until(&sample, || service.get_page("/metrics").1.lines().any(|line| line == sample).then_some(()));
}
