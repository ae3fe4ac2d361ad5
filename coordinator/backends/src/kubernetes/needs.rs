//! This module does the backend's part of `rouse/needs`. The core starts needs and keeps them awake,
//! and the backend tells it what only Kubernetes can show.

use std::{collections::HashSet, sync::Arc, time::Duration};

use rouse_catalog::Discovered;
use rouse_core::{Backend, BackendEvent};
use tokio::time::sleep;

use super::{
    KubernetesBackend, binding::Binding, route::working_service_address, service::ServiceKind,
};

/// How often the backend looks for workloads that have been started without their needs.
const START_INTERVAL: Duration = Duration::from_millis(500);

/// Turns the names in an actor's `needs` into ids in its own namespace. A name in another namespace is
/// left out, and becomes the actor's problem.
pub fn qualify(found: &mut Discovered) {
    let Some(needs) = found.labels.get_mut("needs") else { return };
    let own = format!("{}/", found.actor.space().unwrap_or_default());
    let names = Discovered::list(needs).map(|name| name.strip_prefix(&own).unwrap_or(name));
    let (foreign, names): (Vec<_>, _) = names.partition(|name| name.contains(['/', '.', ':']));
    if let Some(name) = foreign.first() {
        let fix = "write the bare name of a Service in this namespace";
        found.problem.get_or_insert(format!("rouse/needs: `{name}`: {fix}"));
    }
    *needs = names.iter().map(|name| format!("{own}{name}")).collect::<Vec<_>>().join(",");
}

impl KubernetesBackend {
    /// Returns why a pod could not reach a need at the Service's address yet. Rouse's own probes find
    /// a pod ready some seconds before Kubernetes sends it any call.
    pub(super) async fn unreachable_at_service(&self, binding: &Binding) -> Option<String> {
        let (service, pods) = (&binding.service, self.cache.borrow().pods_for(binding));
        if service.asks_for_interception || service.kind == ServiceKind::Headless {
            return None;
        }
        if !pods.iter().any(|pod| pod.is_ready()) {
            return Some("Kubernetes has not called its pod ready yet".into());
        }
        // An address that works on only some nodes cannot be tried from this one.
        let works = service.ip.is_none() || working_service_address(binding, &pods).await.is_some();
        (!works).then(|| "its Service's address does not answer yet".into())
    }

    /// Tells the core of each actor with needs that has come up, so that one which a release or a
    /// person has scaled up gets its needs too.
    pub(super) async fn keep_announcing_starts(self: Arc<Self>) {
        let mut announced = HashSet::new();
        loop {
            sleep(START_INTERVAL).await;
            let with_needs = |one: &Arc<Binding>| {
                Some((one.actor.clone(), one.service.keys.get("needs")?.clone()))
            };
            let mut up: HashSet<_> =
                self.bindings.read().values().flatten().filter_map(with_needs).collect();
            up.retain(|(actor, _)| self.is_up(actor));
            up.difference(&announced)
                .for_each(|(actor, _)| self.events.send(BackendEvent::Started(actor.clone())));
            announced = up;
        }
    }
}
