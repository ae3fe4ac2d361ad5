//! What Rouse keeps of a pod: where it is, what would make it ready, and what keeps it from that.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::util::intstr::IntOrString};
use parking_lot::Mutex;
use rouse_core::backend::{Failure, Fault};
use tokio::time::Instant;

use super::{
    mirror::Mirrored,
    service::Service,
    workload::{Kind, Workload},
};

/// Why a container waits, when it is not for anything that passes by itself.
const HOPELESS: [&str; 8] = [
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "RunContainerError",
];

pub struct Pod {
    pub name: String,
    labels: BTreeMap<String, String>,
    has_ended: bool,
    owner: Option<(Kind, String)>,
    /// Its id, and how often its containers have restarted.
    run: (String, i32),
    /// In seconds.
    pub created: i64,
    pub is_terminating: bool,
    pub ip: Option<IpAddr>,
    named_ports: Vec<(String, i32)>,
    /// When this replica first saw that Kubernetes calls it ready.
    pub ready_since: Option<Instant>,
    /// All that stands between it and being ready. `None` if Rouse cannot tell by probing.
    pub pending: Option<Vec<Probe>>,
    pub obstacle: Option<Failure>,
    pub passed: Arc<Mutex<Passed>>,
    /// When the API server was last asked whether the pod still has its address, and what it said.
    pub confirmation: tokio::sync::Mutex<(Instant, Result<bool, Failure>)>,
}

#[derive(Debug, PartialEq)]
pub struct Probe {
    pub port: u16,
    /// A path and headers. `None` for a connection alone.
    pub http: Option<(String, Vec<(String, String)>)>,
    pub timeout: Duration,
}

/// What this replica has found out for itself.
#[derive(Default)]
pub struct Passed {
    pub probes: Option<Instant>,
    pub own_address: Option<SocketAddr>,
    pub service_address: Option<SocketAddr>,
    pub service_failed: Option<Instant>,
}

impl From<core::Pod> for Pod {
    fn from(pod: core::Pod) -> Self {
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let has_ended = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let ports = containers(&spec).flat_map(|one| one.ports.iter().flatten());
        Self {
            owner: owner(&pod.metadata).filter(|_| !has_ended),
            name: pod.metadata.name.unwrap_or_default(),
            labels: pod.metadata.labels.unwrap_or_default(),
            has_ended,
            run: (
                pod.metadata.uid.unwrap_or_default(),
                statuses(&status).map(|one| one.restart_count).sum(),
            ),
            created: pod.metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
            is_terminating: pod.metadata.deletion_timestamp.is_some(),
            ip: status.pod_ip.as_ref().and_then(|ip| ip.parse().ok()),
            named_ports: ports
                .flat_map(|one| Some((one.name.clone()?, one.container_port)))
                .collect(),
            ready_since: holds(&status, "Ready").then(Instant::now),
            pending: pending_probes(&spec, &status),
            obstacle: obstacle(&status),
            passed: Arc::default(),
            confirmation: (Instant::now(), Ok(true)).into(),
        }
    }
}

impl Mirrored for Pod {
    fn succeed(&mut self, last: Option<&Self>) -> bool {
        if let Some(last) = last.filter(|last| last.run == self.run) {
            self.passed = last.passed.clone();
            self.ready_since = self.ready_since.map(|now| last.ready_since.unwrap_or(now));
        }
        false
    }

    fn is_discovered() -> bool {
        false
    }
}

impl Pod {
    pub fn belongs_to(&self, workload: &Workload) -> bool {
        self.owner
            .as_ref()
            .is_some_and(|(kind, name)| (kind, name) == (&workload.kind, &workload.name))
    }

    pub fn is_selected_by(&self, service: &Service) -> bool {
        !self.has_ended && service.selects(&self.labels)
    }

    /// Returns whether a later reading of the pod shows that it can still take requests at its address.
    pub fn is_confirmed_by(&self, later: &Self, service: &Service) -> bool {
        (&later.run.0, later.ip) == (&self.run.0, self.ip)
            && !later.is_terminating
            && later.is_selected_by(service)
    }

    pub fn is_ready(&self) -> bool {
        self.ready_since.is_some() && !self.is_terminating
    }

    pub fn address(&self, port: &IntOrString) -> Option<SocketAddr> {
        let named = self.named_ports.iter().map(|(name, number)| (name, *number));
        Some(SocketAddr::new(self.ip?, port_number(port, named)?))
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

fn owner(meta: &kube::api::ObjectMeta) -> Option<(Kind, String)> {
    let owner = meta.owner_references.iter().flatten().find(|one| one.controller == Some(true))?;
    match owner.kind.as_str() {
        "StatefulSet" => Some((Kind::StatefulSet, owner.name.clone())),
        // A Deployment names each after itself and the hash of a template.
        "ReplicaSet" => {
            let hash = meta.labels.as_ref()?.get("pod-template-hash")?;
            Some((Kind::Deployment, owner.name.strip_suffix(hash)?.strip_suffix('-')?.into()))
        }
        _ => None,
    }
}

/// Those that its readiness hangs on.
fn containers(spec: &core::PodSpec) -> impl Iterator<Item = &core::Container> {
    let is_sidecar = |one: &&core::Container| one.restart_policy.as_deref() == Some("Always");
    spec.containers.iter().chain(spec.init_containers.iter().flatten().filter(is_sidecar))
}

fn statuses(status: &core::PodStatus) -> impl Iterator<Item = &core::ContainerStatus> {
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten()
}

fn holds(status: &core::PodStatus, condition: &str) -> bool {
    status.conditions.iter().flatten().any(|one| one.type_ == condition && one.status == "True")
}

fn pending_probes(spec: &core::PodSpec, status: &core::PodStatus) -> Option<Vec<Probe>> {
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

/// `None` for any that one plain try at the pod's own address would not settle.
fn probe(container: &core::Container) -> Option<Probe> {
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
    let timeout = Duration::from_secs(probe.timeout_seconds.unwrap_or(1).unsigned_abs().into());
    host.is_none().then_some(Probe { port: port_number(port, named)?, http, timeout })
}

fn obstacle(status: &core::PodStatus) -> Option<Failure> {
    let words = |reason: &Option<String>, message: &Option<String>| {
        [reason, message].into_iter().flatten().cloned().collect::<Vec<_>>().join(": ")
    };
    let mut conditions = status.conditions.iter().flatten();
    if let Some(stuck) = conditions.find(|one| one.reason.as_deref() == Some("Unschedulable")) {
        return Some(Failure::new(Fault::Full, words(&stuck.reason, &stuck.message)));
    }
    statuses(status).filter(|one| !one.ready).find_map(|container| {
        let state = container.state.as_ref()?;
        let cause = match (&state.waiting, &state.terminated) {
            (Some(waiting), _) if HOPELESS.contains(&waiting.reason.as_deref()?) => {
                words(&waiting.reason, &waiting.message)
            }
            // Kubernetes restarts it at once the first time, and that often helps.
            (_, Some(end)) if container.restart_count > 0 => {
                let why = words(&end.reason, &end.message);
                format!("it keeps exiting, now with status {} ({why})", end.exit_code)
            }
            _ => return None,
        };
        Some(Failure::new(Fault::Broken, format!("container `{}`: {cause}", container.name)))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pending(probe: &Value, gates: Value, has_started: bool) -> Option<Vec<Probe>> {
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
        Pod::from(pod).pending
    }

    #[test]
    fn only_a_plain_probe_of_the_pod_itself_is_run_early() {
        let http = json!({"httpGet": {"port": "web", "path": "ready"}, "timeoutSeconds": 3});
        let (path, timeout) = (Some(("/ready".into(), Vec::new())), Duration::from_secs(3));
        assert_eq!(
            pending(&http, json!([{"conditionType": "open"}]), true),
            Some(vec![Probe { port: 8080, http: path, timeout }])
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
