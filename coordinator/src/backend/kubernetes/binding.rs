//! What a labelled Service stands for: its port, and the workload that Rouse scales for it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use rouse_core::ready::ReadyCheck;
use rouse_proto::ActorId;

use super::{
    service::{Port, Service},
    workload::Workload,
};
use crate::{settings::DEFAULT_STOP_TIMEOUT, values};

/// The annotations that are read here. The directory reads the rest.
pub const OWN_KEYS: [&str; 4] = ["workload", "port", "sleep", "stop_timeout"];

pub struct Binding {
    pub service: Arc<Service>,
    /// The workload as it was when it was bound. It is `None` if the Service has no workload that
    /// is clearly its own. Nothing is then scaled, and requests go to any pod that it selects.
    pub workload: Option<Arc<Workload>>,
    /// Another actor that has no workload of its own, and is served by this one's pods.
    pub dependent: Option<ActorId>,
    pub port: Port,
    /// Whether Rouse may connect to it.
    pub is_checked: bool,
    pub stop_timeout: Duration,
    /// The first mistake in it. A fallback then stands in for the part that is wrong.
    pub problem: Option<String>,
}

/// Workloads, by their namespace and by the key and the value of each label of their pods.
pub struct WorkloadIndex<'a>(HashMap<[&'a str; 3], Vec<&'a Arc<Workload>>>);

impl<'a> WorkloadIndex<'a> {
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
    pub fn selected_by(&self, service: &Service) -> Vec<Arc<Workload>> {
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
    /// Fails only if there is no telling which port is meant. `last` is the Service's last binding.
    pub fn new(
        service: &Arc<Service>,
        index: &WorkloadIndex,
        usual_check: &ReadyCheck,
        last: Option<&Self>,
    ) -> Result<Self, String> {
        let key = |key: &str| service.keys.get(key).map(|text| text.trim());
        let pause = key("sleep").filter(|how| *how != "stop");
        let pause = pause.map(|_| "rouse/sleep: remove it; a pod cannot be paused".to_owned());
        let stop_timeout = key("stop_timeout").map_or(Ok(DEFAULT_STOP_TIMEOUT), values::duration);
        let stop_timeout = stop_timeout.map_err(|fix| format!("rouse/stop_timeout: {fix}"));
        let (workload, port) = (workload_of(service, key("workload"), index), service.main_port());
        let problems =
            [pause, workload.clone().err(), port.clone().err(), stop_timeout.clone().err()];
        Ok(Self {
            service: service.clone(),
            workload: workload.ok(),
            dependent: None,
            port: port.or_else(|problem| fallback_port(service, last).ok_or(problem))?.clone(),
            is_checked: key("ready")
                .map_or(*usual_check != ReadyCheck::None, |check| check != "none"),
            stop_timeout: stop_timeout.unwrap_or(DEFAULT_STOP_TIMEOUT),
            problem: problems.into_iter().flatten().next(),
        })
    }
}

/// Returns the last good port, or the only one. A guess among several could expose the wrong one.
fn fallback_port<'a>(service: &'a Service, last: Option<&Binding>) -> Option<&'a Port> {
    let last = last.filter(|last| last.service.uid == service.uid);
    match &service.ports[..] {
        [only] if last.is_none() => Some(only),
        ports => ports.iter().find(|port| last.is_some_and(|last| last.port.number == port.number)),
    }
}

fn workload_of(
    service: &Service,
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
