//! Spark's standalone Master, whose `/json/` page lists its applications.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use croupier_transport::PeerText;
use futures::future::join_all;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{StatusCode, Uri, header};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use serde::Deserialize;

use super::status::{AppStatus, ObservedApps};
use crate::serve::lifecycle::LocalApp;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PAGE_LEN: usize = 64 << 20;

type HttpClient = Client<HttpsConnector<HttpConnector>, Empty<Bytes>>;

/// Every field is required, so that the page of a Worker or of a proxy is not read as an empty cluster.
#[derive(Deserialize)]
struct MasterState {
    status: String,
    activeapps: Vec<AppInfo>,
    /// Only the latest `spark.deploy.retainedApplications`.
    completedapps: Vec<AppInfo>,
}

#[derive(Deserialize)]
struct AppInfo {
    id: String,
}

/// The Masters of one cluster, of which at most one is normally the leader.
pub(super) struct Masters {
    client: HttpClient,
    urls: Vec<Uri>,
    observed: ObservedApps,
}

/// Converts the URL of a Master's web UI to that of its JSON page.
pub(super) fn parse_master_url(text: &str) -> Result<Uri> {
    let base = text.trim().trim_end_matches('/');
    let url = format!("{}/json/", base.strip_suffix("/json").unwrap_or(base)).parse::<Uri>().ok();
    url.filter(|url| matches!(url.scheme_str(), Some("http" | "https")) && url.query().is_none())
        .filter(|url| url.authority().is_some_and(|authority| !authority.as_str().contains('@')))
        .context("expected the URL of the Master's web UI, such as http://master:8080, without credentials")
}

pub(super) fn create_client(urls: &[Uri]) -> Result<HttpClient> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    // A machine without trusted certificates can still use plain HTTP.
    let tls = if urls.iter().any(|url| url.scheme_str() == Some("https")) {
        tls.with_platform_verifier().context("cannot load the trusted certificates for --master-url")?
    } else {
        tls.with_root_certificates(RootCertStore::empty())
    };
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth());
    let connector = connector.https_or_http().enable_http1().build();
    Ok(Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector))
}

impl Masters {
    pub(super) fn new(urls: &[Uri], observed: ObservedApps) -> Result<Self> {
        Ok(Self { client: create_client(urls)?, urls: urls.to_vec(), observed })
    }

    pub(super) async fn get_statuses(&self, apps: &[LocalApp]) -> Result<Vec<AppStatus>> {
        self.observed.retain_apps(apps);
        let mut leaders = Vec::new();
        let mut errors = Vec::new();
        let results = join_all(self.urls.iter().map(|url| self.fetch_leader_state(url))).await;
        for (url, result) in self.urls.iter().zip(results) {
            match result {
                Ok(state) => leaders.push((url, state)),
                Err(error) => errors.push(format!("{url}: {error:#}")),
            }
        }
        ensure!(!leaders.is_empty(), errors.join("; "));
        Ok(apps.iter().map(|app| self.get_status(&app.id, &leaders)).collect())
    }

    fn get_status(&self, app: &str, leaders: &[(&Uri, MasterState)]) -> AppStatus {
        let is_listed = |list: &[AppInfo]| list.iter().any(|info| info.id == app);
        let active = leaders.iter().find(|(_, state)| is_listed(&state.activeapps));
        let completed = || leaders.iter().find(|(_, state)| is_listed(&state.completedapps));
        if let Some((url, _)) = active.or_else(completed) {
            self.observed.record_app(app, &url.to_string());
            return if active.is_some() { AppStatus::Running } else { AppStatus::Ended };
        }
        // If `--master-url` has changed, the application may still run in the previous cluster.
        let source = self.observed.get_source(app);
        let was_listed = source.is_some_and(|source| self.urls.iter().any(|url| *url == *source));
        if was_listed { AppStatus::Ended } else { AppStatus::NotFound }
    }

    /// Fails for a Master that is on standby or is recovering, because its lists are incomplete.
    async fn fetch_leader_state(&self, url: &Uri) -> Result<MasterState> {
        let page = tokio::time::timeout(REQUEST_TIMEOUT, self.fetch_page(url)).await;
        let page = page.map_err(|_| anyhow!("no response within {REQUEST_TIMEOUT:?}"))??;
        let state: MasterState = serde_json::from_slice(&page).context("not the JSON page of a Master")?;
        ensure!(state.status == "ALIVE", "the Master's status is {}", PeerText(&state.status));
        Ok(state)
    }

    /// Follows no redirect, so only a configured address is contacted.
    async fn fetch_page(&self, url: &Uri) -> Result<Bytes> {
        let response = self.client.get(url.clone()).await?;
        if let Some(location) = response.headers().get(header::LOCATION) {
            bail!("redirected to {location:?}: correct --master-url");
        }
        ensure!(response.status() == StatusCode::OK, "HTTP status {}", response.status());
        let body = Limited::new(response.into_body(), MAX_PAGE_LEN).collect().await;
        Ok(body.map_err(anyhow::Error::from_boxed)?.to_bytes())
    }
}
