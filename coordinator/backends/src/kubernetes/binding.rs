//! This module binds a labelled Service to its port, and to the workload that Rouse scales for it.
//! The discovery makes the bindings, and every call about an actor starts from one.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use rouse_catalog::{DEFAULT_STOP_TIMEOUT, values};
use rouse_core::ReadyCheck;
use rouse_proto::ActorId;

use tokio::sync::Mutex;

use super::{
    KubernetesBackend,
    intercept::Callers,
    pod::PodInfo,
    promise::LastListing,
    service::{ServiceInfo, ServicePortInfo},
    workload::Workload,
};

/// The annotations that a binding reads. The discovery passes the rest on to the catalog.
pub const OWN_KEYS: [&str; 5] = ["workload", "port", "sleep", "stop_timeout", "callers"];

/// A labelled Service, with the port and the workload that Rouse uses for it.
pub struct Binding {
    pub actor: ActorId,
    pub service: Arc<ServiceInfo>,
    /// The workload as it was when it was bound. It is `None` if the Service has no workload that
    /// is clearly its own. Nothing is then scaled, and requests go to any pod that the Service
    /// selects.
    pub workload: Option<Arc<Workload>>,
    /// Another actor that has no workload of its own, and is served by this one's pods.
    pub dependent: Option<ActorId>,
    /// The Service's port for requests that name none.
    pub port: ServicePortInfo,
    /// The actor's ready check. With `none`, Rouse makes no connection to the pods or the Service.
    pub ready_check: ReadyCheck,
    /// The pods that may make intercepted calls to the Service.
    pub callers: Callers,
    /// Why Rouse no longer scales the workload, if it is handing the Service back.
    pub unmanaged: Option<&'static str>,
    /// The last listing of the Service's pods, which lookups share.
    pub last_listing: Arc<Mutex<LastListing>>,
    /// How long a sleep waits for every pod to be told to end.
    pub stop_timeout: Duration,
    /// The first mistake in the Service's setup. A fallback then stands in for the part that is
    /// wrong.
    pub problem: Option<String>,
}

/// A Service that is to be an actor, before it is bound.
pub struct Candidate {
    pub actor: ActorId,
    pub service: Arc<ServiceInfo>,
    /// Whether the Service has the label, in a namespace that Rouse manages. One that does not is an
    /// actor only for as long as intercepted calls may still come for it.
    pub is_enabled: bool,
    /// Why Rouse no longer scales the workload, if it is handing the Service back.
    pub unmanaged: Option<&'static str>,
}

/// An index of workloads, by their namespace and by the key and the value of each label of their
/// pods.
pub struct WorkloadIndex<'a>(HashMap<[&'a str; 3], Vec<&'a Arc<Workload>>>);

impl<'a> WorkloadIndex<'a> {
    /// Indexes the workloads, so that a Service's selector need not be tried against each of them.
    pub fn new(workloads: &'a [Arc<Workload>]) -> Self {
        let mut index = HashMap::<_, Vec<_>>::new();
        for workload in workloads {
            for (key, value) in &workload.pod_labels {
                index.entry([&*workload.namespace, key, value]).or_default().push(workload);
            }
        }
        Self(index)
    }

    /// Returns the workloads in the Service's namespace whose pods it selects.
    pub fn selected_by(&self, service: &ServiceInfo) -> Vec<Arc<Workload>> {
        let with_label = |(key, value): (&String, &String)| {
            let found = self.0.get(&[&service.namespace, key, value].map(String::as_str));
            found.into_iter().flatten().map(|one| Arc::clone(one)).collect::<Vec<_>>()
        };
        let mut selected =
            service.selector.iter().map(with_label).min_by_key(Vec::len).unwrap_or_default();
        selected.retain(|one| service.selects(&one.pod_labels));
        selected
    }
}

impl Binding {
    /// Binds a Service. It fails only if there is no telling which port is meant, and any other
    /// mistake goes in `problem`. `last` is the Service's previous binding.
    pub fn new(
        Candidate { actor, service, unmanaged, .. }: &Candidate,
        index: &WorkloadIndex,
        cluster: &KubernetesBackend,
        last: Option<&Self>,
    ) -> Result<Self, String> {
        let last = last.filter(|last| last.service.uid == service.uid);
        let key = |key: &str| service.keys.get(key).map(|text| text.trim());
        let pause = key("sleep").filter(|how| *how != "stop");
        let pause = pause.map(|_| "rouse/sleep: remove it; a pod cannot be paused".to_owned());
        let stop_timeout = key("stop_timeout").map_or(Ok(DEFAULT_STOP_TIMEOUT), values::duration);
        let stop_timeout = stop_timeout.map_err(|fix| format!("rouse/stop_timeout: {fix}"));
        let (workload, port) = (workload_of(service, key("workload"), index), service.main_port());
        let misfit = cluster.interception_misfit(service, workload.as_deref().ok());
        let (callers, bad_caller) = cluster.callers_of(service, last.map(|last| &last.callers));
        let problems = [
            misfit.clone(),
            pause,
            workload.clone().err(),
            port.clone().err(),
            stop_timeout.clone().err(),
            bad_caller,
        ];
        let ready_check = key("ready").and_then(|text| values::ready_check(text).ok());
        Ok(Self {
            actor: actor.clone(),
            service: service.clone(),
            workload: workload.ok(),
            dependent: None,
            port: port
                .or_else(|problem| fallback_port(service, last).ok_or(misfit.unwrap_or(problem)))?
                .clone(),
            ready_check: ready_check.unwrap_or_else(|| cluster.default_check.clone()),
            callers,
            unmanaged: *unmanaged,
            last_listing: last.map(|last| last.last_listing.clone()).unwrap_or_default(),
            stop_timeout: stop_timeout.unwrap_or(DEFAULT_STOP_TIMEOUT),
            problem: problems.into_iter().flatten().next(),
        })
    }

    /// Returns a pod's address for the requests that name no port.
    pub fn address_of(&self, pod: &PodInfo) -> Option<SocketAddr> {
        pod.address(&self.service, &self.port)
    }
}

/// Returns the last good port, or the only one. A guess among several could expose the wrong one.
fn fallback_port<'a>(
    service: &'a ServiceInfo,
    last: Option<&Binding>,
) -> Option<&'a ServicePortInfo> {
    let is_private = service.asks_for_interception && !service.keys.contains_key("hosts");
    match &service.ports[..] {
        // Each intercepted call names its own port, so here the choice exposes nothing.
        [first, ..] if is_private => Some(first),
        [only] if last.is_none() => Some(only),
        ports => ports.iter().find(|port| last.is_some_and(|last| last.port.number == port.number)),
    }
}

/// Returns the one workload whose pods the Service selects. `named` is the value of
/// `rouse/workload`, which chooses among several.
fn workload_of(
    service: &ServiceInfo,
    named: Option<&str>,
    index: &WorkloadIndex,
) -> Result<Arc<Workload>, String> {
    let mut selected = index.selected_by(service);
    selected.retain(|one| named.is_none_or(|name| name.eq_ignore_ascii_case(&one.to_string())));
    match (&selected[..], named) {
        _ if service.selector.is_empty() => Err("the Service has no selector".into()),
        ([only], _) => Ok(Arc::clone(only)),
        ([first, second, ..], _) => {
            Err(format!("the Service selects both {first} and {second}; name one in rouse/workload"))
        }
        ([], None) => Err("the Service selects the pods of no Deployment or StatefulSet".into()),
        ([], Some(_)) => Err(
            "rouse/workload: write deployment/NAME or statefulset/NAME, of one in this namespace whose pods the Service selects".into(),
        ),
    }
}
