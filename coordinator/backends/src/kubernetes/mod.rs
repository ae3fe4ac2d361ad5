//! This module is the backend for Kubernetes, which `kubernetes://` chooses. Each labelled Service
//! is an actor, and is put to sleep by scaling its workload (a Deployment or a StatefulSet) to
//! zero. This file implements `Backend`, and the others do the following:
//!
//! - `config` has the flags and opens the backend, and `client` connects to the API server.
//! - `api` bounds each call to the API server, and classifies its errors.
//! - `watches` keeps `cache`, a copy of the cluster's Services, workloads and pods, up to date.
//! - `service`, `workload` and `pod` hold what the cache keeps of each of those.
//! - `discovery` makes actors of the Services, and `binding` finds the port and workload of each.
//! - `route` leads to the pods that `serving` finds able to serve, for as long as `promise` allows.
//! - `wake` scales a workload up, and `sleep` scales it down. `obstacle` says why a pod is stuck.
//! - `hazards` finds the scale-downs that would do harm, which Rouse refuses.
//! - `needs` does the backend's part of `rouse/needs`.
//! - `intercept` leads pods' calls to a Service through the gateways.
//! - `release` hands back a workload that Rouse no longer manages, and `uninstall` all of them.
//! - `notes` stores each workload's replica count and fencing token in a ConfigMap.
//! - `events` writes and reads Kubernetes Events.
//! - `access` checks Rouse's RBAC rights for `rouse doctor`.

mod access;
mod api;
mod binding;
mod cache;
mod client;
mod config;
mod discovery;
mod events;
mod hazards;
mod intercept;
mod needs;
mod notes;
mod obstacle;
mod pod;
mod promise;
mod release;
mod route;
mod service;
mod serving;
mod sleep;
mod uninstall;
mod wake;
mod watches;
mod workload;

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use kube::Client;
use parking_lot::{Mutex, RwLock};
use rouse_catalog::Catalog;
use rouse_core::{
    AddressPool, Backend, BackendEvent, Failure, Fault, Page, ReadyCheck, Route, SuspendError,
    Trace,
};
use rouse_proto::{ActorId, Endpoint};
use tokio::sync::{Notify, watch};
use url::Url;

pub use self::config::{KubernetesConfig, KubernetesKind};
use self::{binding::Binding, cache::ClusterCache, intercept::Interception, release::Departures};
use crate::{ActorProber, BackendConfig, events::EventQueue};

/// The backend that scales the workloads of one cluster.
pub struct KubernetesBackend {
    client: Client,
    /// The namespaces to watch. A single `None` stands for all namespaces.
    namespaces: Vec<Option<String>>,
    /// The labels that a namespace must have for Rouse to manage its Services, if any are required.
    namespace_selector: Option<String>,
    /// The settings and the state of interception, or `None` if it is off.
    interception: Option<Interception>,
    prober: ActorProber,
    events: EventQueue,
    departures: Mutex<Departures>,
    /// The ready check for Services that have no `rouse/ready` annotation.
    default_check: ReadyCheck,
    cache: watch::Sender<ClusterCache>,
    /// Wakes the discovery when the set of actors, or their keys, may have changed.
    actors_changed: Notify,
    /// Each actor's binding, or why it could not be bound. The discovery replaces the whole map.
    bindings: RwLock<HashMap<ActorId, Result<Arc<Binding>, String>>>,
}

impl KubernetesBackend {
    /// Creates the backend, which makes no call yet.
    async fn new(
        url: &Url,
        flags: &BackendConfig,
        catalog: Arc<Catalog>,
    ) -> anyhow::Result<Arc<Self>> {
        let KubernetesConfig { namespace_selector, intercept_ports, intercept_via } =
            flags.kubernetes.clone();
        let namespaces: Vec<_> =
            config::namespaces_in(url).map(|name| Some(name.to_owned())).collect();
        Ok(Arc::new(Self {
            client: client::connect().await?,
            namespaces: if namespaces.is_empty() { vec![None] } else { namespaces },
            namespace_selector,
            interception: intercept_ports
                .zip(intercept_via)
                .map(|(ports, via)| Interception::new(ports, via)),
            prober: ActorProber::new(flags, catalog),
            events: EventQueue::default(),
            departures: Mutex::default(),
            default_check: flags.policy().ready_check,
            cache: watch::Sender::default(),
            actors_changed: Notify::new(),
            bindings: RwLock::default(),
        }))
    }

    /// Starts the background tasks that change the cluster. Only a coordinator does this, and not
    /// `rouse doctor`.
    fn start_upkeep(self: &Arc<Self>) {
        tokio::spawn(self.clone().keep_releasing());
        tokio::spawn(self.clone().keep_announcing_starts());
        tokio::spawn(self.clone().keep_intercepting());
    }

    /// Returns whether Rouse manages the Services in a namespace, by the cache.
    fn manages(&self, cache: &ClusterCache, namespace: &str) -> bool {
        self.namespaces.iter().any(|scope| cache::covers(scope, namespace))
            && (self.namespace_selector.is_none() || cache.is_selected(namespace))
    }

    /// Returns the actor's binding. While a watch of its namespace is down, an unknown actor is
    /// reported as unavailable and not as missing.
    fn binding(&self, actor: &ActorId) -> Result<Arc<Binding>, Failure> {
        let binding = self.bindings.read().get(actor).cloned().ok_or_else(|| {
            let absent = "no Service of that name has the label rouse/enabled=true";
            match actor.space().and_then(|space| self.cache.borrow().outage(space).cloned()) {
                Some(outage) => Failure::unavailable(outage.describe()),
                None => Failure::new(Fault::NotFound, absent),
            }
        })?;
        binding.map_err(|problem| Failure::new(Fault::Broken, problem))
    }
}

#[async_trait]
impl Backend for KubernetesBackend {
    async fn lookup(&self, actor: &ActorId, _: &Trace) -> Result<Option<Route>, Failure> {
        self.route(&*self.binding(actor)?).await
    }

    async fn resume(&self, actor: &ActorId, token: u64, _: &Trace) -> Result<Route, Failure> {
        self.wake(actor, token).await
    }

    async fn suspend(&self, actor: &ActorId, token: u64) -> Result<(), SuspendError> {
        let binding =
            self.binding(actor).map_err(|failure| SuspendError::Refused(failure.cause))?;
        self.put_to_sleep(&binding, token).await
    }

    async fn list(&self, _: Option<&str>) -> Result<Option<Page>, Failure> {
        let mut actors: Vec<_> = self.bindings.read().keys().cloned().collect();
        actors.retain(|actor| self.is_up(actor));
        Ok(Some(Page { actors, cursor: None }))
    }

    /// Returns every pod that may be at work, since a busy one often fails its readiness probe.
    fn all_instances(&self, actor: &ActorId) -> Option<AddressPool> {
        let (binding, cache) = (self.binding(actor).ok()?, self.cache.borrow());
        // Without its watch, the cache may have addresses that have passed to other pods.
        if cache.outage(&binding.service.namespace).is_some() {
            return None;
        }
        let mut pods = cache.pods_for(&binding);
        pods.retain(|pod| !pod.is_terminating && (pod.is_ready() || pod.obstacle.is_none()));
        Some(AddressPool {
            addresses: pods.iter().filter_map(|pod| binding.address_of(pod)).collect(),
            is_sticky: false,
            speaks_http2: binding.port.protocol == service::PortProtocol::Http2,
        })
    }

    fn stop_hazard(&self, actor: &ActorId) -> Option<String> {
        let binding = self.binding(actor).ok()?;
        let cache = self.cache.borrow();
        hazards::find(&binding, cache.latest(binding.workload.as_ref()?)?, &cache)
    }

    fn events(&self) -> BoxStream<'static, BackendEvent> {
        self.events.stream()
    }

    fn is_ending(&self, actor: &ActorId) -> bool {
        let workload = self.binding(actor).ok().and_then(|binding| binding.workload.clone());
        workload.is_some_and(|workload| self.cache.borrow().pods_of(&workload).next().is_some())
    }

    async fn unreachable_as_need(&self, actor: &ActorId) -> Option<String> {
        self.unreachable_at_service(&*self.binding(actor).ok()?).await
    }

    async fn intercepted(&self, port: u16, caller: IpAddr) -> Result<Endpoint, Failure> {
        self.admit_call(port, caller).await
    }

    fn report_hazard(&self, actor: &ActorId, hazard: &str) {
        let Ok(binding) = self.binding(actor) else { return };
        if let Some(workload) = &binding.workload {
            tokio::spawn(self.report_warning(workload.reference(), "KeptAwake", hazard));
        }
    }

    /// Returns whether the cache shows the actor's workload above zero replicas. An actor with no
    /// workload counts as up if its Service selects a pod that is not terminating.
    fn is_up(&self, actor: &ActorId) -> bool {
        let Ok(binding) = self.binding(actor) else { return false };
        let cache = self.cache.borrow();
        match &binding.workload {
            Some(workload) => cache.latest(workload).is_some_and(|now| now.replicas > 0),
            None => cache.pods_for(&binding).iter().any(|pod| !pod.is_terminating),
        }
    }
}
