//! This module reduces a pod to what the cache keeps of it: where it is, which probes would make it
//! ready, and what keeps it from starting. `serving` and `wake` choose pods by these facts.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::util::intstr::IntOrString};
use parking_lot::Mutex;

use tokio::time::Instant;

use super::{
    cache::{Cached, ClusterCache},
    obstacle::PodObstacle,
    service::{IpFamily, ServiceInfo, ServicePortInfo},
    workload::{Workload, WorkloadKind},
};

/// What Rouse keeps of a pod, with the results of this replica's own checks on it.
pub struct PodInfo {
    pub namespace: String,
    labels: BTreeMap<String, String>,
    has_ended: bool,
    /// The kind and name of the pod's workload. It is `None` once the pod has ended.
    owner: Option<(WorkloadKind, String)>,
    /// The pod's uid, and how often its containers have restarted. A change in either discards
    /// `checks`.
    run: (String, i32),
    /// When the pod was created, in seconds since the Unix epoch.
    pub created: i64,
    pub is_terminating: bool,
    /// The pod's IP addresses, one for each family, with the primary one first.
    pub ips: Vec<IpAddr>,
    /// Whether the pod is on its node's own network, and so shares its addresses.
    is_on_host_network: bool,
    named_ports: Vec<(String, i32)>,
    /// Whether Kubernetes calls the pod ready, which it may do while the pod is terminating too.
    has_ready_condition: bool,
    /// The readiness probes that are all that keeps the pod from being ready. It is `None` if Rouse
    /// cannot tell by probing whether the pod is ready.
    pub pending: Option<Vec<ReadinessProbe>>,
    /// When this replica first saw all of the pod's containers running, from which each probe's
    /// initial delay counts.
    pub running_since: Option<Instant>,
    /// Why the pod cannot be scheduled or does not start, if it is stuck.
    pub obstacle: Option<PodObstacle>,
    /// The results of this replica's checks, which all versions of one run of the pod share.
    pub checks: Arc<Mutex<CheckResults>>,
}

/// A container's readiness probe, in a form that Rouse can run itself.
#[derive(Debug, PartialEq)]
pub struct ReadinessProbe {
    pub port: u16,
    /// The path and headers of an HTTP probe, or `None` for a probe that only opens a connection.
    pub http: Option<(String, Vec<(String, String)>)>,
    pub timeout: Duration,
    /// The time after the container's start in which the probe must not be run.
    pub initial_delay: Duration,
}

/// What this replica has found out about a pod for itself, beyond what the watch tells.
#[derive(Default)]
pub struct CheckResults {
    /// When the pod's pending probes last all passed.
    pub probes: Option<Instant>,
    /// The pod's own address, once it has accepted a connection.
    pub own_address: Option<SocketAddr>,
    /// Whether that address has passed the actor's own HTTP check.
    pub has_passed_http_check: bool,
    /// When the pod was last found unable to serve.
    pub failed: Option<Instant>,
    /// The Service's address, once it has accepted a connection while this pod was ready.
    pub service_address: Option<SocketAddr>,
    /// Until when the pod is sure to have its address, by a listing from the API server.
    pub confirmed_until: Option<Instant>,
    /// Until when the pod is sure to have its address, because it has never stopped accepting.
    pub vouched_until: Option<Instant>,
}

impl From<core::Pod> for PodInfo {
    fn from(pod: core::Pod) -> Self {
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let has_ended = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let ports = containers(&spec).flat_map(|one| one.ports.iter().flatten());
        let named_ports = ports.filter_map(|one| Some((one.name.clone()?, one.container_port)));
        let pending = pending_probes(&spec, &status);
        let ips = status.pod_ips.iter().flatten().filter_map(|one| one.ip.parse().ok());
        let restarts = statuses(&status).map(|one| one.restart_count).sum();
        Self {
            owner: owner(&pod.metadata).filter(|_| !has_ended),
            namespace: pod.metadata.namespace.unwrap_or_default(),
            labels: pod.metadata.labels.unwrap_or_default(),
            has_ended,
            run: (pod.metadata.uid.unwrap_or_default(), restarts),
            created: pod.metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
            is_terminating: pod.metadata.deletion_timestamp.is_some(),
            ips: ips.collect(),
            is_on_host_network: spec.host_network == Some(true),
            named_ports: named_ports.collect(),
            has_ready_condition: holds(&status, "Ready"),
            running_since: pending.is_some().then(Instant::now),
            pending,
            obstacle: PodObstacle::of(&status),
            checks: Arc::default(),
        }
    }
}

impl Cached for PodInfo {
    const AFFECTS_DISCOVERY: bool = false;

    fn carry_over(&mut self, last: Option<&Self>) -> bool {
        if let Some(last) = last.filter(|last| last.run == self.run) {
            self.checks = last.checks.clone();
            self.running_since = self.running_since.map(|now| last.running_since.unwrap_or(now));
            if let Some((obstacle, last)) = self.obstacle.as_mut().zip(last.obstacle.as_ref()) {
                obstacle.since = last.since;
            }
        }
        false
    }

    fn index(cache: &mut ClusterCache, last: Option<&Arc<Self>>, new: Option<&Arc<Self>>) {
        for (pod, ip) in last.into_iter().flat_map(|pod| pod.ips.iter().map(move |ip| (pod, ip))) {
            let Some(holders) = cache.callers.get_mut(ip) else { continue };
            holders.retain(|other| !Arc::ptr_eq(other, pod));
            if holders.is_empty() {
                cache.callers.remove(ip);
            }
        }
        // A pod that has ended still lists an address that it has given up.
        if let Some(pod) = new.filter(|pod| !pod.has_ended && !pod.is_on_host_network) {
            pod.ips.iter().for_each(|ip| cache.callers.entry(*ip).or_default().push(pod.clone()));
        }
    }
}

impl PodInfo {
    /// Returns whether the workload controls this pod, and the pod has not ended. The caller
    /// compares their namespaces.
    pub fn belongs_to(&self, workload: &Workload) -> bool {
        matches!(&self.owner, Some((kind, name)) if *kind == workload.kind && *name == workload.name)
    }

    /// Returns whether the Service's selector matches this pod, and the pod has not ended.
    pub fn is_selected_by(&self, service: &ServiceInfo) -> bool {
        !self.has_ended && service.selects(&self.labels)
    }

    /// Returns whether a later reading of the pod shows that it can still take requests at its
    /// address.
    pub fn is_confirmed_by(&self, later: &Self, service: &ServiceInfo) -> bool {
        (&later.run.0, &later.ips) == (&self.run.0, &self.ips)
            && !later.is_terminating
            && (later.is_ready() || !self.is_ready())
            && later.is_selected_by(service)
    }

    /// Returns whether Kubernetes calls the pod ready, and it is not terminating.
    pub fn is_ready(&self) -> bool {
        self.has_ready_condition && !self.is_terminating
    }

    /// Returns the pod's address for one of a Service's ports, in the Service's own IP family if it
    /// has one there. The result is `None` if it has no IP address yet, or lacks the `targetPort`.
    pub fn address(&self, service: &ServiceInfo, port: &ServicePortInfo) -> Option<SocketAddr> {
        let ip = self.ips.iter().find(|ip| service.families.first() == Some(&IpFamily::of(**ip)));
        let named = self.named_ports.iter().map(|(name, number)| (name, *number));
        Some(SocketAddr::new(*ip.or(self.ips.first())?, port_number(&port.target, named)?))
    }
}

fn port_number<'a>(
    port: &IntOrString,
    mut named: impl Iterator<Item = (&'a String, i32)>,
) -> Option<u16> {
    match port {
        IntOrString::Int(number) => (*number).try_into().ok(),
        IntOrString::String(name) => named.find(|(own, _)| *own == name)?.1.try_into().ok(),
    }
}

fn owner(meta: &kube::api::ObjectMeta) -> Option<(WorkloadKind, String)> {
    let owner = meta.owner_references.iter().flatten().find(|one| one.controller == Some(true))?;
    match owner.kind.as_str() {
        "StatefulSet" => Some((WorkloadKind::StatefulSet, owner.name.clone())),
        // A Deployment names each ReplicaSet after itself and the hash of a pod template.
        "ReplicaSet" => {
            let hash = meta.labels.as_ref()?.get("pod-template-hash")?;
            let name = owner.name.strip_suffix(hash)?.strip_suffix('-')?;
            Some((WorkloadKind::Deployment, name.into()))
        }
        _ => None,
    }
}

/// Returns the containers that the pod's readiness depends on, which are the main ones and the
/// sidecars.
pub fn containers(spec: &core::PodSpec) -> impl Iterator<Item = &core::Container> {
    let is_sidecar = |one: &&core::Container| one.restart_policy.as_deref() == Some("Always");
    spec.containers.iter().chain(spec.init_containers.iter().flatten().filter(is_sidecar))
}

/// Returns the status of each of a pod's containers, beginning with the init containers.
pub fn statuses(status: &core::PodStatus) -> impl Iterator<Item = &core::ContainerStatus> {
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten()
}

fn holds(status: &core::PodStatus, condition: &str) -> bool {
    status.conditions.iter().flatten().any(|one| one.type_ == condition && one.status == "True")
}

fn pending_probes(spec: &core::PodSpec, status: &core::PodStatus) -> Option<Vec<ReadinessProbe>> {
    if !spec.readiness_gates.iter().flatten().all(|gate| holds(status, &gate.condition_type)) {
        return None;
    }
    let mut probes = Vec::new();
    for container in containers(spec) {
        let own = statuses(status).find(|one| one.name == container.name)?;
        // A container has started only once its start-up probe has passed.
        if !own.ready && own.started == Some(true) {
            probes.push(probe(container)?);
        } else if !own.ready {
            return None;
        }
    }
    Some(probes)
}

/// Returns the container's readiness probe, or `None` if one plain TCP or HTTP attempt at the pod's
/// own address would not settle it.
fn probe(container: &core::Container) -> Option<ReadinessProbe> {
    let probe = container.readiness_probe.as_ref();
    let probe = probe.filter(|probe| probe.success_threshold.unwrap_or(1) == 1)?;
    let (host, port, http) = match (&probe.tcp_socket, &probe.http_get) {
        (Some(tcp), _) => (&tcp.host, &tcp.port, None),
        (_, Some(get)) if get.scheme.as_deref() != Some("HTTPS") => {
            let path = format!("/{}", get.path.as_deref().unwrap_or("").trim_start_matches('/'));
            let headers = get.http_headers.iter().flatten();
            let headers = headers.map(|one| (one.name.clone(), one.value.clone())).collect();
            (&get.host, &get.port, Some((path, headers)))
        }
        _ => return None,
    };
    let ports = container.ports.iter().flatten();
    let named = ports.filter_map(|one| Some((one.name.as_ref()?, one.container_port)));
    let seconds = |given: Option<i32>, usual: i32| {
        Duration::from_secs(given.unwrap_or(usual).unsigned_abs().into())
    };
    host.is_none().then_some(ReadinessProbe {
        port: port_number(port, named)?,
        http,
        timeout: seconds(probe.timeout_seconds, 1),
        initial_delay: seconds(probe.initial_delay_seconds, 0),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pending(probe: &Value, gates: Value, has_started: bool) -> Option<Vec<ReadinessProbe>> {
        let ports = json!([{"name": "web", "containerPort": 8080}]);
        let pod: core::Pod = serde_json::from_value(json!({
            "spec": {
                "containers": [{"name": "a", "ports": ports, "readinessProbe": probe}, {"name": "b"}],
                "readinessGates": gates,
            },
            "status": {
                "conditions": [{"type": "open", "status": "True"}, {"type": "shut", "status": "False"}],
                "containerStatuses": [
                    {"name": "a", "started": has_started, "ready": false},
                    {"name": "b", "started": true, "ready": true},
                ],
            },
        }))
        .unwrap();
        PodInfo::from(pod).pending
    }

    #[test]
    fn only_a_plain_probe_of_the_pod_itself_is_run_early() {
        let http = json!({"httpGet": {"port": "web", "path": "ready"}, "timeoutSeconds": 3, "initialDelaySeconds": 3});
        let (path, timeout) = (Some(("/ready".into(), Vec::new())), Duration::from_secs(3));
        assert_eq!(
            pending(&http, json!([{"conditionType": "open"}]), true),
            Some(vec![ReadinessProbe { port: 8080, http: path, timeout, initial_delay: timeout }])
        );
        assert_eq!(pending(&http, json!([{"conditionType": "shut"}]), true), None);
        assert_eq!(pending(&http, json!([{"conditionType": "absent"}]), true), None);
        assert_eq!(pending(&http, json!([]), false), None);
        for probe in [
            json!({"exec": {"command": ["true"]}}),
            json!({"grpc": {"port": 80}}),
            json!({"httpGet": {"port": 80, "scheme": "HTTPS"}}),
            json!({"httpGet": {"port": 80, "host": "elsewhere.test"}}),
            json!({"tcpSocket": {"port": 80, "host": "elsewhere.test"}}),
            json!({"tcpSocket": {"port": "unknown"}}),
            json!({"tcpSocket": {"port": 80}, "successThreshold": 2}),
        ] {
            assert_eq!(pending(&probe, json!([]), true), None, "{probe}");
        }
    }
}
