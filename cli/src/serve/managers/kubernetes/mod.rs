//! Kubernetes. An application runs while it has a driver pod, or the ConfigMap that its driver creates for
//! executors. The absence of executor pods proves nothing under dynamic allocation, so they are not watched.

mod api;
mod cache;
mod object;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kube::Client;
use kube::core::params::ListParams;

pub(super) use self::api::create_client;
use self::api::{Collection, Kind};
use self::cache::Cache;
use self::object::Object;
use super::status::{AppStatus, ObservedApps};
use crate::serve::lifecycle::LocalApp;

const DRIVER_LABELS: &str = "spark-role=driver,spark-app-selector";
const CONFIG_MAP_LABELS: &str = "spark-role=executor,spark-app-selector";
/// The limit on the length of a label's value, and of a namespace.
const MAX_NAME_LEN: usize = 63;
/// How long the first check waits for the first lists, so that a normal start reports no error.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(10);
const STARTUP_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct Kubernetes {
    client: Client,
    /// The watched namespaces. `None` is all of them.
    scopes: Vec<Option<String>>,
    driver_caches: Vec<Cache>,
    config_map_caches: Vec<Cache>,
    observed: ObservedApps,
    /// By the uid of a ConfigMap's owner: whether its driver had exited, and the time of that query.
    owner_queries: HashMap<String, (bool, Instant)>,
    owner_query_interval: Duration,
    start_time: Instant,
}

pub(super) fn parse_namespace(text: &str) -> Result<String> {
    let name = text.trim().to_ascii_lowercase();
    ensure!(is_valid_name(&name, b"-"), "expected 1 to {MAX_NAME_LEN} letters, digits and hyphens");
    Ok(name)
}

impl Kubernetes {
    /// Watches `namespaces`, or all if it is empty. A pod that owns a ConfigMap has no label to watch it by, so
    /// it is queried once in each `owner_query_interval`.
    pub(super) fn start(
        client: Client,
        namespaces: &[String],
        owner_query_interval: Duration,
        observed: ObservedApps,
    ) -> Self {
        let scopes =
            if namespaces.is_empty() { vec![None] } else { namespaces.iter().cloned().map(Some).collect() };
        let start_caches = |kind, labels| {
            let collections = scopes.iter().map(|scope| Collection::new(&client, kind, scope.as_deref()));
            collections.map(|collection| Cache::start(collection, labels)).collect()
        };
        Self {
            driver_caches: start_caches(Kind::Pod, DRIVER_LABELS),
            config_map_caches: start_caches(Kind::ConfigMap, CONFIG_MAP_LABELS),
            client,
            scopes,
            observed,
            owner_queries: HashMap::new(),
            owner_query_interval,
            start_time: Instant::now(),
        }
    }

    pub(super) async fn get_statuses(&mut self, apps: &[LocalApp]) -> Result<Vec<AppStatus>> {
        while self.iter_caches().any(Cache::is_starting) && self.start_time.elapsed() < STARTUP_TIMEOUT {
            tokio::time::sleep(STARTUP_POLL_INTERVAL).await;
        }
        self.observed.retain_apps(apps);
        for app in apps {
            if let Some(namespace) = self.iter_caches().find_map(|cache| cache.find_namespace(&app.id)) {
                self.observed.record_app(&app.id, &namespace);
            }
        }
        self.iter_caches().try_for_each(Cache::check_health)?;
        self.owner_queries.retain(|_, (_, time)| time.elapsed() < self.owner_query_interval);

        let mut statuses = Vec::new();
        for app in apps {
            let get_objects = |caches: &[Cache]| {
                caches.iter().flat_map(|cache| cache.get_objects(&app.id)).collect::<Vec<_>>()
            };
            let drivers = get_objects(&self.driver_caches);
            let config_maps = get_objects(&self.config_map_caches);
            statuses.push(self.derive_status(&app.id, &drivers, &config_maps).await?);
        }
        Ok(statuses)
    }

    /// Returns the status of `app` from consistent reads, which include its executor pods.
    pub(super) async fn query_status(&mut self, app: &str) -> Result<AppStatus> {
        // A peer chooses the id, so it must not be able to change the selector.
        if !is_valid_name(app, b"-_.") {
            return Ok(AppStatus::NotFound);
        }
        let mut scopes = self.scopes.clone();
        // The application's namespace may have been dropped from the flags since it was observed.
        let namespace = self.observed.get_source(app);
        if namespace.is_some() && !scopes.contains(&None) && !scopes.contains(&namespace) {
            scopes.push(namespace);
        }
        let pods = self.list_objects(Kind::Pod, &scopes, &format!("spark-app-selector={app}")).await?;
        let config_maps =
            self.list_objects(Kind::ConfigMap, &scopes, &format!("{CONFIG_MAP_LABELS}={app}")).await?;
        self.derive_status(app, &pods, &config_maps).await
    }

    async fn derive_status(
        &mut self,
        app: &str,
        pods: &[Object],
        config_maps: &[Object],
    ) -> Result<AppStatus> {
        let (drivers, executors): (Vec<_>, Vec<_>) = pods.iter().partition(|pod| pod.is_driver());
        if !drivers.iter().all(|driver| driver.has_driver_exited()) {
            return Ok(AppStatus::Running);
        }
        let mut has_live_config_map = false;
        for config_map in config_maps {
            has_live_config_map |= !self.has_owner_exited(config_map).await?;
        }
        let has_objects = !drivers.is_empty() || !config_maps.is_empty();
        Ok(if has_objects && !has_live_config_map {
            AppStatus::Ended
        } else if executors.iter().any(|executor| executor.is_running()) {
            // An executor exits when it loses its driver.
            AppStatus::Running
        } else if has_live_config_map {
            // A killed driver leaves its ConfigMap.
            AppStatus::Undetermined
        } else if self.observed.get_source(app).is_some() {
            AppStatus::Ended
        } else {
            AppStatus::NotFound
        })
    }

    /// Returns whether a pod owns `config_map`, and has ended or been deleted. Neither can be undone, so a
    /// cached result errs only towards keeping the application.
    async fn has_owner_exited(&mut self, config_map: &Object) -> Result<bool> {
        let Some(owner) = config_map.find_owner_pod() else { return Ok(false) };
        if let Some(&(has_exited, _)) = self.owner_queries.get(&owner.uid) {
            return Ok(has_exited);
        }
        // The API server does not validate this name, and an invalid selector would fail every check.
        if !owner.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte)) {
            return Ok(false);
        }
        let collection = Collection::new(&self.client, Kind::Pod, Some(&config_map.metadata.namespace));
        let parameters = ListParams::default().fields(&format!("metadata.name={}", owner.name));
        let (pods, _) = collection.list_objects(parameters).await?;
        let has_exited =
            pods.iter().filter(|pod| pod.metadata.uid == owner.uid).all(Object::has_driver_exited);
        self.owner_queries.insert(owner.uid.clone(), (has_exited, Instant::now()));
        Ok(has_exited)
    }

    async fn list_objects(&self, kind: Kind, scopes: &[Option<String>], labels: &str) -> Result<Vec<Object>> {
        let mut objects = Vec::new();
        for scope in scopes {
            let collection = Collection::new(&self.client, kind, scope.as_deref());
            objects.extend(collection.list_objects(ListParams::default().labels(labels)).await?.0);
        }
        Ok(objects)
    }

    fn iter_caches(&self) -> impl Iterator<Item = &Cache> {
        self.driver_caches.iter().chain(&self.config_map_caches)
    }
}

/// Returns whether `name` is alphanumeric, except for `punctuation` between its first and last bytes.
fn is_valid_name(name: &str, punctuation: &[u8]) -> bool {
    let bytes = name.as_bytes();
    bytes.len() <= MAX_NAME_LEN
        && [bytes.first(), bytes.last()].iter().all(|byte| byte.is_some_and(u8::is_ascii_alphanumeric))
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(byte))
}
