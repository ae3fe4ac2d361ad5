//! A copy of what Rouse needs to know of the cluster, kept by watches.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    fmt::Debug,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::bail;
use futures_util::TryStreamExt;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{apps::v1 as apps, core::v1 as core},
};
use kube::{
    Api, Resource, ResourceExt,
    runtime::watcher::{self, Event, watcher},
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::{
    Cluster,
    api::ApiError,
    binding::Binding,
    pod::Pod,
    service::{ENABLED, Service},
    workload::{Kind, Workload},
};

const FIRST_LISTING: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A watch that dies unheard is noticed soon after this.
const WATCH_SECONDS: u32 = 10;
/// A pod's name starts with at least this much of its workload's.
const SHARED_NAME: usize = 50;

/// By namespace and name.
pub type Table<T> = BTreeMap<(String, String), Arc<T>>;

#[derive(Default)]
pub struct Mirror {
    pub services: Table<Service>,
    deployments: Table<Workload>,
    stateful_sets: Table<Workload>,
    pods: Table<Pod>,
    /// The watches that may be behind, by namespace and kind.
    outages: HashMap<(Option<String>, String), Outage>,
}

#[derive(Clone)]
pub struct Outage {
    since: Instant,
    /// `None` until the first listing has ended.
    pub cause: Option<String>,
}

pub trait Mirrored: Send + Sync + 'static {
    /// Takes over what was learnt of the last version. True if discovery has to look again.
    fn succeed(&mut self, last: Option<&Self>) -> bool;

    fn is_discovered() -> bool {
        true
    }
}

impl Mirror {
    pub fn workloads(&self) -> impl Iterator<Item = &Arc<Workload>> {
        self.deployments.values().chain(self.stateful_sets.values())
    }

    /// The same one, as it is now.
    pub fn latest(&self, workload: &Workload) -> Option<&Arc<Workload>> {
        let table = match workload.kind {
            Kind::Deployment => &self.deployments,
            Kind::StatefulSet => &self.stateful_sets,
        };
        let key = (workload.namespace.clone(), workload.name.clone());
        table.get(&key).filter(|now| now.uid == workload.uid)
    }

    /// With those that are terminating.
    pub fn pods_of<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = &'a Arc<Pod>> {
        let start = workload.name.get(..SHARED_NAME).unwrap_or(&workload.name);
        let alike = (workload.namespace.clone(), start.to_owned())
            ..(workload.namespace.clone(), format!("{start}~"));
        self.pods.range(alike).map(|(_, pod)| pod).filter(|pod| pod.belongs_to(workload))
    }

    /// Returns the pods that may get the Service's requests, with those that are terminating.
    pub fn pods_for(&self, Binding { service, workload, .. }: &Binding) -> Vec<Arc<Pod>> {
        let is_selected = |pod: &&Arc<Pod>| pod.is_selected_by(service);
        let Some(workload) = workload else {
            let from_namespace = self.pods.range((service.namespace.clone(), String::new())..);
            let in_namespace =
                from_namespace.take_while(|((namespace, _), _)| *namespace == service.namespace);
            return in_namespace.map(|(_, pod)| pod).filter(is_selected).cloned().collect();
        };
        let is_wanted = self.latest(workload).is_some_and(|now| now.replicas > 0);
        self.pods_of(workload).filter(|pod| is_wanted && is_selected(pod)).cloned().collect()
    }

    /// The oldest that concerns this namespace.
    pub fn outage(&self, namespace: &str) -> Option<&Outage> {
        let own = self.outages.iter().filter(|((scope, _), _)| covers(scope, namespace));
        own.map(|(_, outage)| outage).min_by_key(|outage| outage.since)
    }
}

impl Outage {
    pub fn describe(&self) -> String {
        self.cause.clone().unwrap_or("the API server has not listed everything yet".into())
    }
}

fn covers(scope: &Option<String>, namespace: &str) -> bool {
    scope.as_ref().is_none_or(|own| own == namespace)
}

impl Cluster {
    /// Returns once everything has been listed that can be.
    pub(super) async fn start_watching(self: &Arc<Self>) -> anyhow::Result<()> {
        for scope in &self.namespaces {
            self.watch::<core::Service, _>(scope, ENABLED, |all| &mut all.services);
            self.watch::<apps::Deployment, _>(scope, "", |all| &mut all.deployments);
            self.watch::<apps::StatefulSet, _>(scope, "", |all| &mut all.stateful_sets);
            self.watch::<core::Pod, _>(scope, "", |all| &mut all.pods);
        }
        let mut changes = self.mirror.subscribe();
        let tried = changes.wait_for(|all| all.outages.values().all(|one| one.cause.is_some()));
        let _ = timeout(FIRST_LISTING, tried).await;
        // One namespace that has gone, or has shut Rouse out, must not stop the others.
        let all = self.mirror.borrow();
        let outage = |scope: &Option<String>| all.outage(scope.as_deref().unwrap_or_default());
        match self.namespaces.iter().map(outage).collect::<Option<Vec<_>>>().as_deref() {
            Some([first, ..]) => bail!("--backend kubernetes://: {}", first.describe()),
            _ => Ok(()),
        }
    }

    fn watch<K, T>(
        self: &Arc<Self>,
        scope: &Option<String>,
        labels: &'static str,
        table: fn(&mut Mirror) -> &mut Table<T>,
    ) where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
        K: Clone + Debug + DeserializeOwned + Send + 'static,
        T: Mirrored + From<K>,
    {
        let api: Api<K> = match scope {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        };
        let watch =
            Watch { cluster: self.clone(), id: (scope.clone(), K::plural(&()).into()), table };
        watch.note_outage(None);
        tokio::spawn(async move {
            let mut pause = FIRST_PAUSE;
            loop {
                let began = Instant::now();
                // From a new listing each time: nothing else tells when it has caught up.
                let Err(error) = watch.follow(api.clone(), labels).await;
                let cause = format!("cannot watch {}: {}", watch.id.1, describe(error));
                warn!(cause, "nothing is woken or put to sleep until it is back");
                watch.note_outage(Some(cause));
                let has_worked = began.elapsed() > LONGEST_PAUSE;
                pause = if has_worked { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
                sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            }
        });
    }
}

struct Watch<T> {
    cluster: Arc<Cluster>,
    id: (Option<String>, String),
    table: fn(&mut Mirror) -> &mut Table<T>,
}

impl<T: Mirrored> Watch<T> {
    async fn follow<K>(&self, api: Api<K>, labels: &str) -> watcher::Result<Infallible>
    where
        K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
        T: From<K>,
    {
        let config = watcher::Config::default().labels(labels).timeout(WATCH_SECONDS);
        let (mut events, mut listed) = (pin!(watcher(api, config)), BTreeMap::new());
        let key = |one: &K| (one.namespace().unwrap_or_default(), one.name_any());
        loop {
            match events.try_next().await?.ok_or(watcher::Error::NoResourceVersion)? {
                Event::Init => listed.clear(),
                Event::InitApply(one) => drop(listed.insert(key(&one), T::from(one))),
                Event::InitDone => self.replace_all(std::mem::take(&mut listed)),
                Event::Apply(one) => self.change(|table| put(table, key(&one), T::from(one))),
                Event::Delete(one) => self.change(|table| table.remove(&key(&one)).is_some()),
            }
        }
    }

    fn replace_all(&self, listed: BTreeMap<(String, String), T>) {
        self.change(|table| {
            table.retain(|key, _| !covers(&self.id.0, &key.0) || listed.contains_key(key));
            listed.into_iter().for_each(|(key, one)| _ = put(table, key, one));
            true
        });
        self.cluster.mirror.send_modify(|all| drop(all.outages.remove(&self.id)));
    }

    fn change(&self, change: impl FnOnce(&mut Table<T>) -> bool) {
        self.cluster.mirror.send_modify(|all| {
            if change((self.table)(all)) && T::is_discovered() {
                self.cluster.reshaped.notify_one();
            }
        });
    }

    fn note_outage(&self, cause: Option<String>) {
        self.cluster.mirror.send_modify(|all| {
            let new = Outage { since: Instant::now(), cause: None };
            all.outages.entry(self.id.clone()).or_insert(new).cause = cause;
        });
    }
}

fn put<T: Mirrored>(table: &mut Table<T>, key: (String, String), mut new: T) -> bool {
    let is_news = new.succeed(table.get(&key).map(Arc::as_ref));
    table.insert(key, Arc::new(new));
    is_news
}

fn describe(error: watcher::Error) -> String {
    use watcher::Error::*;
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => {
            ApiError::from(error).cause
        }
        WatchError(status) => status.message,
        NoResourceVersion => error.to_string(),
    }
}
