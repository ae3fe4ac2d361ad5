//! This module intercepts the calls that pods make to a Service, so that they wake it and keep it
//! awake.
//!
//! The Service's owner adds a key to its selector that no pod has, which leaves it with no endpoints.
//! Rouse then gives each of its ports a port on the gateways, and writes EndpointSlices that lead
//! there. A gateway asks a coordinator which actor a port stands for, and whether the caller may call.
//!
//! - `ports` has the table of assignments, and the rules by which it changes.
//! - `upkeep` is the task that brings that table and the slices in line with the Services.
//! - `slices` reads and writes EndpointSlices.
//! - `calls` answers the gateways.
//!
//! This file says which Services are intercepted, and what is wrong with those that cannot be. A
//! misfit is a Service that cannot be intercepted at all. That is a mistake like a bad annotation, so
//! the actor is neither woken nor put to sleep. A remark is about calls that are not all carried, as
//! when `upkeep` has met an obstacle, and it changes nothing else.

mod calls;
mod ports;
mod slices;
mod upkeep;

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::{core::v1 as core, discovery::v1::EndpointSlice};
use kube::{Api, api::ListParams};
use parking_lot::Mutex;
use rouse_catalog::InterceptPorts;
use rouse_proto::ActorId;
use tokio::sync::{Notify, Semaphore};

use self::ports::Standing;
pub use self::{
    calls::Callers,
    ports::{PORTS, PortTable, StoredPorts},
    slices::SliceInfo,
    upkeep::HANDOVER_SECONDS,
};
use super::{
    KubernetesBackend,
    api::{ApiError, call, named},
    binding::Candidate,
    cache::{ClusterCache, Outage, Watched},
    config::Gateways,
    notes::name_of,
    service::{INTERCEPT, ServiceInfo, ServiceKind},
    workload::Workload,
};

const TAKEN_BACK: &str = "its calls are no longer intercepted, so Rouse cannot see them and leaves it running; remove its label, or put the key rouse/intercept back";
const STILL_INTERCEPTED: &str = "Rouse no longer manages it and leaves it running, but its calls still pass the gateways; remove the key rouse/intercept from its selector";
const LAST_CALLS: &str =
    "Rouse no longer manages it, and only carries the last calls that reach the gateways";

/// The settings and the state of interception.
pub struct Interception {
    ports: InterceptPorts,
    pub gateways: Gateways,
    /// Wakes the task in `upkeep` when a Service or a gateway may have changed.
    pub changed: Notify,
    /// What keeps each Service from being intercepted in full, as that task last found.
    obstacles: Mutex<HashMap<ActorId, String>>,
    /// The limit on the calls that wait for their caller's pod to become known.
    waiting_calls: Semaphore,
}

impl Interception {
    /// Returns the state of interception at the coordinator's start.
    pub fn new(ports: InterceptPorts, gateways: Gateways) -> Self {
        let waiting_calls = Semaphore::new(calls::MOST_WAITING);
        Self { ports, gateways, changed: Notify::new(), obstacles: Mutex::default(), waiting_calls }
    }
}

impl KubernetesBackend {
    /// Starts the watches that only interception needs, if it is on.
    pub(super) fn watch_for_interception(self: &Arc<Self>) {
        let Some(interception) = &self.interception else { return };
        let home = Some(self.client.default_namespace().to_owned());
        self.watch::<core::ConfigMap, _>(&home, Watched::Ports, named(&name_of(PORTS)), |cache| {
            &mut cache.ports
        });
        for scope in &self.namespaces {
            let own = ListParams::default().labels(&format!("{}=rouse", slices::MANAGED_BY));
            self.watch::<EndpointSlice, _>(scope, Watched::Slices, own, |cache| &mut cache.slices);
        }
        if let Gateways::Service { namespace, name } = &interception.gateways {
            let its = ListParams::default().labels(&format!("{}={name}", slices::SERVICE_NAME));
            self.watch::<EndpointSlice, _>(
                &Some(namespace.clone()),
                Watched::Gateways,
                its,
                |cache| &mut cache.gateways,
            );
        }
    }

    /// Returns the outage of a watch that all interception depends on, if one is down.
    pub(super) fn interception_outage<'a>(&self, cache: &'a ClusterCache) -> Option<&'a Outage> {
        let shared = cache
            .watches
            .iter()
            .filter(|((_, watched), _)| matches!(watched, Watched::Ports | Watched::Gateways));
        shared.filter_map(|(_, state)| state.outage.as_ref()).next()
    }

    /// Returns the Service as a candidate for an actor, or `None` if it is not to be one.
    pub(super) fn candidate(
        &self,
        cache: &ClusterCache,
        service: &Arc<ServiceInfo>,
    ) -> Option<Candidate> {
        let actor = service.actor()?;
        let is_enabled = service.is_labelled && self.manages(cache, &service.namespace);
        let entry = cache.port_table().and_then(|table| table.services.get(&actor));
        let unmanaged = match (is_enabled, service.asks_for_interception, entry) {
            (true, false, Some(entry)) if entry.standing != Standing::Left => Some(TAKEN_BACK),
            (true, _, _) => None,
            (false, true, Some(_)) => Some(STILL_INTERCEPTED),
            (false, false, Some(_)) => Some(LAST_CALLS),
            (false, _, None) => return None,
        };
        Some(Candidate { actor, service: service.clone(), is_enabled, unmanaged })
    }

    /// Returns why a Service that asks to be intercepted cannot be, and what to do about it.
    pub(super) fn interception_misfit(
        &self,
        service: &ServiceInfo,
        workload: Option<&Workload>,
    ) -> Option<String> {
        let fix = match service.kind {
            _ if !service.asks_for_interception => return None,
            _ if self.interception.is_none() => {
                "interception is off, so nothing can call the Service; turn it on, as the chart's `intercept.enabled` does, or remove the key from the selector"
            }
            ServiceKind::Headless => {
                "the callers of a headless Service would bypass the gateways' ports; give it a cluster IP, or remove the key from the selector"
            }
            ServiceKind::ExternalName => {
                "an ExternalName has no address to intercept; remove the key from the selector"
            }
            ServiceKind::NodeLocal => {
                "a traffic policy of Local would not lead to gateways on other nodes; set it to Cluster, or remove the key from the selector"
            }
            ServiceKind::Ordinary
                if workload.is_some_and(|one| one.pod_labels.contains_key(INTERCEPT)) =>
            {
                "the pods have it as a label, so some calls bypass the gateways; keep it only in the Service's selector"
            }
            ServiceKind::Ordinary => return None,
        };
        Some(format!("{INTERCEPT}: {fix}"))
    }

    /// Returns what to tell the owners of Services whose calls are not all carried.
    pub(super) fn interception_remarks(
        &self,
        cache: &ClusterCache,
    ) -> Vec<(Arc<ServiceInfo>, String)> {
        let Some(interception) = &self.interception else { return Vec::new() };
        let obstacles = interception.obstacles.lock();
        let remark = |service: &Arc<ServiceInfo>| {
            let text = match (self.candidate(cache, service), &service.other_port) {
                (None, _) if !self.manages(cache, &service.namespace) => return None,
                (None, _) => {
                    "nothing can call the Service until it has the label rouse/enabled=true".into()
                }
                (Some(Candidate { actor, .. }), _) if obstacles.contains_key(&actor) => {
                    obstacles[&actor].clone()
                }
                (Some(_), Some(port)) => format!(
                    "only TCP is carried, so nothing reaches port {port}; move that port to a Service of its own"
                ),
                (Some(_), None) => return None,
            };
            Some((service.clone(), format!("{INTERCEPT}: {text}")))
        };
        cache.services.values().filter(|one| one.asks_for_interception).filter_map(remark).collect()
    }

    /// Reads an actor's Service from the API server. The result is `None` if it does not exist, or if
    /// Rouse has no rights in its namespace, as after that has been deleted.
    pub(super) async fn read_service(
        &self,
        actor: &ActorId,
    ) -> Result<Option<ServiceInfo>, ApiError> {
        let api = Api::<core::Service>::namespaced(
            self.client.clone(),
            actor.space().unwrap_or_default(),
        );
        match call(api.list(&named(actor.name()))).await {
            Err(error) if error.is_forbidden() => Ok(None),
            listed => Ok(listed?.into_iter().next().map(ServiceInfo::from)),
        }
    }
}
