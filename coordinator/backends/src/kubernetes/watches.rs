//! This module keeps the cache up to date, with one watch for each kind of object in each namespace.
//!
//! It lists and watches by itself, since `promise` needs the version that a watch has reached, which
//! the watcher of the crate `kube` does not tell.

use std::{
    collections::BTreeMap, convert::Infallible, fmt::Debug, pin::pin, sync::Arc, time::Duration,
};

use anyhow::bail;
use futures_util::TryStreamExt;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{apps::v1 as apps, core::v1 as core},
};
use kube::{
    Api, Resource, ResourceExt,
    api::{ListParams, WatchEvent, WatchParams},
};
use rouse_proto::Backoff;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::warn;

use super::{
    KubernetesBackend,
    api::{ApiError, call, call_within},
    cache::{
        Cached, ClusterCache, ObjectKey, ObjectTable, Outage, Scope, WatchState, Watched, covers,
    },
    service::ENABLED,
};

/// How long the coordinator's start waits for the first listing of each watch, and how long any one
/// page of a listing may take.
const LISTING_TIMEOUT: Duration = Duration::from_secs(60);
const PAGE_SIZE: u32 = 500;
const RETRIES: Backoff = Backoff::between_millis(250, 5000);
/// A watch that has lasted this long has worked, so the backoff starts over when it fails.
const STEADY_AFTER: Duration = Duration::from_secs(5);
/// The API server is asked to end each watch request after this many seconds.
const WATCH_SECONDS: u32 = 10;
/// A watch that has brought nothing and has not ended in this time has died with no error.
const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 5);
/// The least time between two watch requests, in case the API server ends them at once.
const SHORTEST_WATCH: Duration = Duration::from_millis(250);

/// A kind of object that can be watched.
pub trait Watchable:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static
{
}

impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static> Watchable
    for K
{
}

impl KubernetesBackend {
    /// Starts every watch, and returns once each has listed its objects or failed. It is an error if
    /// no namespace could be listed in full, or if interception cannot work at all.
    pub(super) async fn start_watching(self: &Arc<Self>) -> anyhow::Result<()> {
        let all = ListParams::default;
        // A Service that has lost its label may still be intercepted.
        let services = if self.interception.is_some() { all() } else { all().labels(ENABLED) };
        for scope in &self.namespaces {
            self.watch::<core::Service, _>(scope, Watched::Services, services.clone(), |cache| {
                &mut cache.services
            });
            self.watch::<apps::Deployment, _>(scope, Watched::Deployments, all(), |cache| {
                &mut cache.deployments
            });
            self.watch::<apps::StatefulSet, _>(scope, Watched::StatefulSets, all(), |cache| {
                &mut cache.stateful_sets
            });
            self.watch::<core::Pod, _>(scope, Watched::Pods, all(), |cache| &mut cache.pods);
            tokio::spawn(self.clone().keep_proving(scope.clone()));
        }
        if let Some(selector) = &self.namespace_selector {
            let (id, table) =
                ((None, Watched::Namespaces), (|cache| &mut cache.namespaces) as TableOf<_>);
            let watch =
                CacheWatch { cluster: self.clone(), id, selection: all().labels(selector), table };
            watch.start(Api::<core::Namespace>::all(self.client.clone()));
        }
        self.watch_for_interception();

        let mut changes = self.cache.subscribe();
        let has_tried =
            |state: &WatchState| state.outage.as_ref().is_none_or(|one| one.cause.is_some());
        let _ = timeout(
            LISTING_TIMEOUT,
            changes.wait_for(|cache| cache.watches.values().all(has_tried)),
        )
        .await;
        // One namespace that has gone, or has shut Rouse out, must not stop the others.
        let cache = self.cache.borrow();
        let outage = |scope: &Scope| cache.outage(scope.as_deref().unwrap_or_default());
        if let Some([first, ..]) =
            self.namespaces.iter().map(outage).collect::<Option<Vec<_>>>().as_deref()
        {
            bail!("--backend kubernetes://: {}", first.describe());
        }
        match self.interception_outage(&cache) {
            Some(outage) => bail!("--intercept-via: {}", outage.describe()),
            None => Ok(()),
        }
    }

    /// Returns the API for one kind of object in a namespace, or in all of them.
    pub(super) fn api_in<K: Watchable<Scope = NamespaceResourceScope>>(
        &self,
        scope: &Scope,
    ) -> Api<K> {
        match scope {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        }
    }

    /// Spawns a task that keeps one table current for one scope, with the objects that `selection`
    /// selects.
    pub(super) fn watch<K, T>(
        self: &Arc<Self>,
        scope: &Scope,
        watched: Watched,
        selection: ListParams,
        table: TableOf<T>,
    ) where
        K: Watchable<Scope = NamespaceResourceScope>,
        T: Cached + From<K>,
    {
        let id = (scope.clone(), watched);
        CacheWatch { cluster: self.clone(), id, selection, table }.start(self.api_in::<K>(scope));
    }
}

/// A function that picks one of the cache's tables.
pub type TableOf<T> = fn(&mut ClusterCache) -> &mut ObjectTable<T>;

/// The watch of one kind of object in one namespace, or in all.
struct CacheWatch<T> {
    cluster: Arc<KubernetesBackend>,
    /// The watch's key in `ClusterCache::watches`.
    id: (Scope, Watched),
    selection: ListParams,
    table: TableOf<T>,
}

impl<T: Cached> CacheWatch<T> {
    fn start<K: Watchable>(self, api: Api<K>)
    where
        T: From<K>,
    {
        self.set_outage(None);
        tokio::spawn(async move {
            let mut failures = 0;
            loop {
                let began = Instant::now();
                // Each attempt starts from a new listing, since nothing else tells when a watch has
                // caught up.
                let Err(error) = self.follow(&api).await;
                let cause = format!("cannot watch {}: {}", K::plural(&()), error.cause);
                match self.id.1.is_for_interception() {
                    true => warn!(cause, "no interception is set up or changed until it is back"),
                    false => warn!(cause, "nothing is woken or put to sleep until it is back"),
                }
                self.set_outage(Some(cause));
                failures = if began.elapsed() > STEADY_AFTER { 0 } else { failures + 1 };
                sleep(RETRIES.jittered(failures, &mut fastrand::Rng::new())).await;
            }
        });
    }

    async fn follow<K: Watchable>(&self, api: &Api<K>) -> Result<Infallible, ApiError>
    where
        T: From<K>,
    {
        let mut version = self.list(api).await?;
        let ListParams { label_selector, field_selector, .. } = self.selection.clone();
        let params = WatchParams { label_selector, field_selector, ..WatchParams::default() }
            .timeout(WATCH_SECONDS);
        loop {
            let began = Instant::now();
            let mut events = pin!(call(api.watch(&params, &version)).await?);
            while let Some(event) = call_within(SILENCE, events.try_next()).await? {
                let change;
                (version, change) = match event {
                    WatchEvent::Added(one) | WatchEvent::Modified(one) => {
                        (version_of(&one), Some((key_of(&one), Some(T::from(one)))))
                    }
                    WatchEvent::Deleted(one) => (version_of(&one), Some((key_of(&one), None))),
                    WatchEvent::Bookmark(mark) => (mark.metadata.resource_version, None),
                    WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
                };
                self.cluster.cache.send_modify(|cache| {
                    change.into_iter().for_each(|(key, new)| self.replace(cache, key, new));
                    self.state(cache).version.clone_from(&version);
                });
            }
            sleep_until(began + SHORTEST_WATCH).await;
        }
    }

    /// Replaces this watch's part of the table with a new listing, and ends its outage. Returns the
    /// listing's version.
    async fn list<K: Watchable>(&self, api: &Api<K>) -> Result<String, ApiError>
    where
        T: From<K>,
    {
        let (asked, mut listed) = (Instant::now(), BTreeMap::new());
        let mut params = self.selection.clone().limit(PAGE_SIZE);
        let version = loop {
            let page = call_within(LISTING_TIMEOUT, api.list(&params)).await?;
            listed.extend(page.items.into_iter().map(|one| (key_of(&one), T::from(one))));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                break page.metadata.resource_version.unwrap_or_default();
            }
        };
        self.cluster.cache.send_modify(|cache| {
            let is_gone =
                |key: &&ObjectKey| covers(&self.id.0, &key.0) && !listed.contains_key(key);
            let gone: Vec<_> = (self.table)(cache).keys().filter(is_gone).cloned().collect();
            gone.into_iter().for_each(|key| self.replace(cache, key, None));
            listed.into_iter().for_each(|(key, one)| self.replace(cache, key, Some(one)));
            *self.state(cache) =
                WatchState { outage: None, version: version.clone(), current_at: Some(asked) };
        });
        self.cluster.actors_changed.notify_one();
        Ok(version)
    }

    /// Puts an object's new version in the table, or with `None` removes the object.
    fn replace(&self, cache: &mut ClusterCache, key: ObjectKey, mut new: Option<T>) {
        let table = (self.table)(cache);
        let last = table.remove(&key);
        let has_changed = new.as_mut().is_none_or(|new| new.carry_over(last.as_deref()));
        let new = new.map(Arc::new);
        table.extend(new.clone().map(|new| (key, new)));
        T::index(cache, last.as_ref(), new.as_ref());
        if has_changed && T::AFFECTS_DISCOVERY {
            self.cluster.actors_changed.notify_one();
        }
    }

    fn state<'a>(&self, cache: &'a mut ClusterCache) -> &'a mut WatchState {
        cache.watches.entry(self.id.clone()).or_default()
    }

    fn set_outage(&self, cause: Option<String>) {
        self.cluster.cache.send_modify(|cache| {
            let new = Outage { since: Instant::now(), cause: None };
            self.state(cache).outage.get_or_insert(new).cause = cause;
        });
    }
}

fn key_of(object: &impl ResourceExt) -> ObjectKey {
    (object.namespace().unwrap_or_default(), object.name_any())
}

/// Returns an object's `resourceVersion`.
pub fn version_of(object: &impl ResourceExt) -> String {
    object.resource_version().unwrap_or_default()
}
