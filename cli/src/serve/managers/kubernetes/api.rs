//! Requests to the API server. They need only the verbs `list` and `watch`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::TryStream;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::Request;
use kube::core::params::{ListParams, WatchParams};
use kube::core::watch::WatchEvent;
use kube::{Client, Config};
use serde::Deserialize;

use super::object::Object;

/// The maximum number of objects in one list, and in the cache of one watch.
pub(super) const MAX_OBJECTS: usize = 100_000;
const PAGE_SIZE: u32 = 200;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The server ends a watch after this long. A watch that lasts longer has lost its connection.
const WATCH_SECONDS: u32 = 290;
pub(super) const WATCH_TIMEOUT: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Pod,
    /// Only the metadata is requested.
    ConfigMap,
}

/// The objects of one kind in one namespace, or in all.
pub(super) struct Collection {
    client: Client,
    kind: Kind,
    request: Request,
}

#[derive(Deserialize)]
struct Page {
    metadata: PageMetadata,
    items: Option<Vec<Object>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    r#continue: Option<String>,
}

/// Uses `kubeconfig`, or else the pod's service account. No other file is tried, and no proxy is used.
pub(in crate::serve::managers) async fn create_client(kubeconfig: Option<&Path>) -> Result<Client> {
    // An error means that a provider is already installed.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let mut config = match kubeconfig {
        Some(path) => {
            load_kubeconfig(path).await.with_context(|| format!("cannot use --kubeconfig {path:?}"))?
        }
        None => Config::incluster()
            .context("cannot use a pod's service account: outside a pod, pass --kubeconfig")?,
    };
    config.proxy_url = None;
    tracing::info!(url = %config.cluster_url, "using the Kubernetes API server");
    Client::try_from(config).context("cannot create a client of the Kubernetes API server")
}

async fn load_kubeconfig(path: &Path) -> Result<Config> {
    Ok(Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default()).await?)
}

impl Collection {
    pub(super) fn new(client: &Client, kind: Kind, namespace: Option<&str>) -> Self {
        let scope = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
        let plural = if kind == Kind::Pod { "pods" } else { "configmaps" };
        Self { client: client.clone(), kind, request: Request::new(format!("/api/v1{scope}/{plural}")) }
    }

    pub(super) fn path(&self) -> &str {
        &self.request.url_path
    }

    /// Returns the objects that `parameters` select now, and the resource version of that list.
    pub(super) async fn list_objects(&self, parameters: ListParams) -> Result<(Vec<Object>, String)> {
        let mut parameters = parameters.limit(PAGE_SIZE);
        let mut objects = Vec::new();
        loop {
            let page =
                self.fetch_page(&parameters).await.with_context(|| format!("cannot list {}", self.path()))?;
            objects.extend(page.items.unwrap_or_default());
            ensure!(objects.len() <= MAX_OBJECTS, "{} has over {MAX_OBJECTS} objects", self.path());
            parameters.continue_token = page.metadata.r#continue.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                return Ok((objects, page.metadata.resource_version));
            }
        }
    }

    async fn fetch_page(&self, parameters: &ListParams) -> Result<Page> {
        let request = match self.kind {
            Kind::Pod => self.request.list(parameters)?,
            Kind::ConfigMap => self.request.list_metadata(parameters)?,
        };
        let response = tokio::time::timeout(REQUEST_TIMEOUT, self.client.request(request)).await;
        Ok(response.map_err(|_| anyhow!("no response within {REQUEST_TIMEOUT:?}"))??)
    }

    /// Returns the changes after `resource_version` to the objects with `labels`.
    pub(super) async fn watch_objects(
        &self,
        labels: &str,
        resource_version: &str,
    ) -> Result<impl TryStream<Item = kube::Result<WatchEvent<Object>>> + use<>> {
        let parameters = WatchParams::default().labels(labels).timeout(WATCH_SECONDS);
        let request = match self.kind {
            Kind::Pod => self.request.watch(&parameters, resource_version)?,
            Kind::ConfigMap => self.request.watch_metadata(&parameters, resource_version)?,
        };
        Ok(self.client.request_events(request).await?)
    }
}
