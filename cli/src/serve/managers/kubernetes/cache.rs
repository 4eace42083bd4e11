//! A copy of Spark's objects that a list and a watch keep up to date.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use kube::core::params::ListParams;
use kube::core::watch::WatchEvent;
use parking_lot::Mutex;

use super::api::{Collection, MAX_OBJECTS, WATCH_TIMEOUT};
use super::object::Object;

const MIN_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// How long a deletion is remembered, for an application that ends before the first check after its registration.
const DELETION_RETENTION: Duration = Duration::from_mins(10);

struct Deletion {
    app: String,
    namespace: String,
    time: Instant,
}

#[derive(Default)]
struct State {
    /// By application id and uid.
    objects: BTreeMap<(String, String), Object>,
    /// Oldest first.
    deletions: VecDeque<Deletion>,
    /// `None` until the first list completes, and then the reason why `objects` may be out of date.
    health: Option<Result<(), String>>,
}

#[derive(Clone)]
pub(super) struct Cache(Arc<Mutex<State>>);

impl Cache {
    /// Follows the objects of `collection` that have `labels`, until the runtime stops.
    pub(super) fn start(collection: Collection, labels: &'static str) -> Self {
        let cache = Self(Arc::default());
        tokio::spawn(cache.clone().follow_collection(collection, labels));
        cache
    }

    pub(super) fn is_starting(&self) -> bool {
        self.0.lock().health.is_none()
    }

    /// Fails unless the cache is following the API server.
    pub(super) fn check_health(&self) -> Result<()> {
        let health = self.0.lock().health.clone();
        health.context("the first list has not completed")?.map_err(anyhow::Error::msg)
    }

    pub(super) fn get_objects(&self, app: &str) -> Vec<Object> {
        let state = self.0.lock();
        let objects = state.objects.range((app.to_owned(), String::new())..);
        objects.take_while(|((owner, _), _)| owner == app).map(|(_, object)| object.clone()).collect()
    }

    /// Returns the namespace of an object of `app` that exists or was deleted recently.
    pub(super) fn find_namespace(&self, app: &str) -> Option<String> {
        self.get_objects(app).pop().map(|object| object.metadata.namespace).or_else(|| {
            let state = self.0.lock();
            state.deletions.iter().rfind(|deletion| deletion.app == app).map(|found| found.namespace.clone())
        })
    }

    async fn follow_collection(self, collection: Collection, labels: &str) {
        let mut backoff = MIN_BACKOFF;
        loop {
            let start_time = Instant::now();
            let Err(error) = self.list_and_watch(&collection, labels).await;
            self.0.lock().health = Some(Err(format!("{error:#}")));
            backoff =
                if start_time.elapsed() > MAX_BACKOFF { MIN_BACKOFF } else { MAX_BACKOFF.min(backoff * 2) };
            // The jitter spreads the lists of all nodes after an outage.
            tokio::time::sleep(backoff.mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    async fn list_and_watch(&self, collection: &Collection, labels: &str) -> Result<Infallible> {
        let (objects, mut version) = collection.list_objects(ListParams::default().labels(labels)).await?;
        self.0.lock().replace_objects(objects);
        loop {
            let watch =
                tokio::time::timeout(WATCH_TIMEOUT, self.apply_events(collection, labels, &mut version));
            let result = watch.await.map_err(anyhow::Error::from).flatten();
            result.with_context(|| format!("cannot watch {}", collection.path()))?;
            tokio::time::sleep(MIN_BACKOFF).await;
        }
    }

    /// Applies the events after `version` until the server ends the watch, and advances `version`.
    async fn apply_events(&self, collection: &Collection, labels: &str, version: &mut String) -> Result<()> {
        let mut events = pin!(collection.watch_objects(labels, version).await?);
        self.0.lock().health = Some(Ok(()));
        while let Some(event) = events.next().await {
            let mut state = self.0.lock();
            match event? {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                    version.clone_from(&object.metadata.resource_version);
                    ensure!(state.objects.len() < MAX_OBJECTS, "over {MAX_OBJECTS} objects");
                    state.objects.extend(get_key(&object).map(|key| (key, object)));
                }
                WatchEvent::Deleted(object) => {
                    version.clone_from(&object.metadata.resource_version);
                    if let Some(key) = get_key(&object) {
                        state.objects.remove(&key);
                        state.record_deletion(key.0, object);
                    }
                }
                WatchEvent::Bookmark(bookmark) => *version = bookmark.metadata.resource_version,
                // Usually `version` has expired, which only a new list repairs.
                WatchEvent::Error(status) => bail!("{status}"),
            }
        }
        Ok(())
    }
}

impl State {
    fn replace_objects(&mut self, objects: Vec<Object>) {
        let objects = objects.into_iter().filter_map(|object| Some((get_key(&object)?, object))).collect();
        for (key, object) in std::mem::replace(&mut self.objects, objects) {
            if !self.objects.contains_key(&key) {
                self.record_deletion(key.0, object);
            }
        }
    }

    fn record_deletion(&mut self, app: String, object: Object) {
        while self.deletions.len() >= MAX_OBJECTS
            || self.deletions.front().is_some_and(|oldest| oldest.time.elapsed() > DELETION_RETENTION)
        {
            self.deletions.pop_front();
        }
        self.deletions.push_back(Deletion {
            app,
            namespace: object.metadata.namespace,
            time: Instant::now(),
        });
    }
}

fn get_key(object: &Object) -> Option<(String, String)> {
    Some((object.app()?.to_owned(), object.metadata.uid.clone()))
}
