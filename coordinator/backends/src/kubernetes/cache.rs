//! This module defines the cache of the cluster's objects, which `watches` keeps up to date. The rest
//! of the backend reads the cache, and can see from it whether a watch is down.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
};

use tokio::time::Instant;

use super::{
    binding::Binding,
    intercept::{SliceInfo, StoredPorts},
    pod::PodInfo,
    service::ServiceInfo,
    workload::{Workload, WorkloadKind},
};

/// The number of bytes of a workload's name that its pods' names are sure to start with. Kubernetes
/// shortens a longer name when it names a pod.
const SHARED_NAME_PREFIX: usize = 50;

/// The namespace that a watch covers, or `None` for all of them.
pub type Scope = Option<String>;
/// An object's namespace and name. The namespace is empty for an object that is in none.
pub type ObjectKey = (String, String);
/// The cached objects of one kind.
pub type ObjectTable<T> = BTreeMap<ObjectKey, Arc<T>>;

/// What the watches have last told of the cluster.
#[derive(Default)]
pub struct ClusterCache {
    /// The Services that have the label `rouse/enabled=true`, and with interception on all others.
    pub services: ObjectTable<ServiceInfo>,
    pub deployments: ObjectTable<Workload>,
    pub stateful_sets: ObjectTable<Workload>,
    pub pods: ObjectTable<PodInfo>,
    /// The namespaces that match `--namespace-selector`.
    pub namespaces: ObjectTable<SelectedNamespace>,
    /// The EndpointSlices that Rouse has written for intercepted Services.
    pub slices: ObjectTable<SliceInfo>,
    /// The EndpointSlices of the gateways' own Service.
    pub gateways: ObjectTable<SliceInfo>,
    /// The one ConfigMap that assigns the gateways' ports, if it exists.
    pub ports: ObjectTable<StoredPorts>,
    /// The pods that can be told by their address. An address has two while it changes hands.
    pub callers: HashMap<IpAddr, Vec<Arc<PodInfo>>>,
    pub watches: HashMap<(Scope, Watched), WatchState>,
}

/// What a watch is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Watched {
    Services,
    Deployments,
    StatefulSets,
    Pods,
    Namespaces,
    Slices,
    Gateways,
    Ports,
}

impl Watched {
    /// Returns whether only interception depends on the watch, so that waking and sleep go on
    /// without it.
    pub fn is_for_interception(self) -> bool {
        matches!(self, Self::Slices | Self::Gateways | Self::Ports)
    }
}

/// How far one watch can be trusted.
#[derive(Default)]
pub struct WatchState {
    /// The outage that the watch is in, or `None` while it runs.
    pub outage: Option<Outage>,
    /// The `resourceVersion` up to which the cache has every change.
    pub version: String,
    /// The last time at which the cache is known to have had every change. A watch can stay open
    /// and carry nothing, so that it runs is no proof.
    pub current_at: Option<Instant>,
}

/// A period in which a watch is not running, so that its part of the cache may be out of date.
#[derive(Clone)]
pub struct Outage {
    pub since: Instant,
    /// Why the watch last failed. It is `None` while the first listing is still under way.
    pub cause: Option<String>,
}

/// An object that the cache keeps.
pub trait Cached: Send + Sync + Sized + 'static {
    /// Whether objects of this kind can change which actors there are, or their bindings.
    const AFFECTS_DISCOVERY: bool = true;

    /// Carries over what was learnt of the object's `last` version, as this one replaces it. The
    /// result says whether the discovery has to look again.
    fn carry_over(&mut self, _last: Option<&Self>) -> bool {
        true
    }

    /// Updates any index that the cache has of this kind, once `new` has replaced `last`.
    fn index(_cache: &mut ClusterCache, _last: Option<&Arc<Self>>, _new: Option<&Arc<Self>>) {}
}

/// A namespace that matches the selector. Only its name matters, which is its key in the table.
pub struct SelectedNamespace;

impl From<k8s_openapi::api::core::v1::Namespace> for SelectedNamespace {
    fn from(_: k8s_openapi::api::core::v1::Namespace) -> Self {
        Self
    }
}

impl Cached for SelectedNamespace {}

impl ClusterCache {
    /// Returns every Deployment and StatefulSet in the watched namespaces.
    pub fn workloads(&self) -> impl Iterator<Item = &Arc<Workload>> {
        self.deployments.values().chain(self.stateful_sets.values())
    }

    /// Returns the latest version of a workload, or `None` if it has been deleted or replaced by
    /// another of the same name.
    pub fn latest(&self, workload: &Workload) -> Option<&Arc<Workload>> {
        let table = match workload.kind {
            WorkloadKind::Deployment => &self.deployments,
            WorkloadKind::StatefulSet => &self.stateful_sets,
        };
        let key = (workload.namespace.clone(), workload.name.clone());
        table.get(&key).filter(|now| now.uid == workload.uid)
    }

    /// Returns the workload's pods that have not ended, including those that are terminating.
    pub fn pods_of<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = &'a Arc<PodInfo>> {
        let start = workload.name.get(..SHARED_NAME_PREFIX).unwrap_or(&workload.name);
        let alike = (workload.namespace.clone(), start.to_owned())
            ..(workload.namespace.clone(), format!("{start}~"));
        self.pods.range(alike).map(|(_, pod)| pod).filter(|pod| pod.belongs_to(workload))
    }

    /// Returns the pods that may get the Service's requests, including those that are terminating.
    /// A workload that is scaled to zero has none.
    pub fn pods_for(&self, Binding { service, workload, .. }: &Binding) -> Vec<Arc<PodInfo>> {
        let is_selected = |pod: &&Arc<PodInfo>| pod.is_selected_by(service);
        let Some(workload) = workload else {
            let from_namespace = self.pods.range((service.namespace.clone(), String::new())..);
            let in_namespace =
                from_namespace.take_while(|((namespace, _), _)| *namespace == service.namespace);
            return in_namespace.map(|(_, pod)| pod).filter(is_selected).cloned().collect();
        };
        let is_wanted = self.latest(workload).is_some_and(|now| now.replicas > 0);
        self.pods_of(workload).filter(|pod| is_wanted && is_selected(pod)).cloned().collect()
    }

    /// Returns whether a namespace matches `--namespace-selector`.
    pub fn is_selected(&self, namespace: &str) -> bool {
        self.namespaces.contains_key(&(String::new(), namespace.into()))
    }

    /// Returns the state of the watch that covers one kind of object in a namespace.
    pub fn watch(&self, namespace: &str, watched: Watched) -> Option<&WatchState> {
        let everywhere = self.watches.get(&(None, watched));
        everywhere.or_else(|| self.watches.get(&(Some(namespace.into()), watched)))
    }

    /// Returns the oldest outage among the watches that waking and sleep in this namespace depend
    /// on, or `None` if all of those are running.
    pub fn outage(&self, namespace: &str) -> Option<&Outage> {
        use Watched::{Deployments, Namespaces, Pods, Services, StatefulSets};
        let all = [Services, Deployments, StatefulSets, Pods, Namespaces].into_iter();
        let outages = all.filter_map(|watched| self.watch(namespace, watched)?.outage.as_ref());
        outages.min_by_key(|outage| outage.since)
    }
}

impl Outage {
    /// Returns the cause of the outage, in words for an operator.
    pub fn describe(&self) -> String {
        self.cause.clone().unwrap_or("the API server has not listed everything yet".into())
    }
}

/// Returns whether a watch with this scope sees the objects in a namespace.
pub fn covers(scope: &Scope, namespace: &str) -> bool {
    scope.as_ref().is_none_or(|own| own == namespace)
}
