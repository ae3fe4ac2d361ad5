//! Where requests go: to a pod as soon as it can serve, and then to the Service's address.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, api::ListParams};
use rouse_core::backend::{Failure, Fault, NamedPorts, Route};
use tokio::{
    net::TcpStream,
    time::{Instant, timeout},
};

use super::{
    Cluster,
    api::call,
    binding::Binding,
    pod::{Pod, Probe},
    service::{Port, Service},
};
use crate::probe;

/// Short, so that gateways leave their pooled connections to a pod soon after it is told to end.
const SERVICE_TTL: Duration = Duration::from_secs(2);
/// Each node learns of a Service's new pod in its own time.
const SETTLING: Duration = Duration::from_secs(2);
/// A watch can stay open and carry nothing, and a pod's address goes to another once the pod has
/// gone. So what is known of a pod counts for only this long, which is less than that takes.
const POD_NEWS_LASTS: Duration = Duration::from_millis(500);
const CONFIRMATION_PATIENCE: Duration = Duration::from_secs(1);
const PROBE_LASTS: Duration = Duration::from_millis(500);
const CONNECT_PATIENCE: Duration = Duration::from_millis(250);
const SERVICE_RETRY: Duration = Duration::from_secs(5);
const PODS_TRIED: usize = 3;

impl Cluster {
    /// Calls the API server only for a route to a pod, and at most twice a second for each pod.
    pub(super) async fn route(&self, binding: &Binding) -> Result<Option<Route>, Failure> {
        let (mut pods, outage) = {
            let all = self.mirror.borrow();
            (all.pods_for(binding), all.outage(&binding.service.namespace).cloned())
        };
        // The Service, or a connection through it, may still lead to a pod that is terminating.
        let is_losing_a_pod =
            pods.iter().any(|pod| pod.is_terminating && pod.ready_since.is_some());
        pods.retain(|pod| !pod.is_terminating && (pod.is_ready() || pod.pending.is_some()));
        if !is_losing_a_pod && let Some(route) = by_service(binding, &pods, SETTLING).await {
            return Ok(Some(route));
        }
        fastrand::shuffle(&mut pods);
        pods.sort_by_key(|pod| !pod.is_ready());
        for pod in pods.iter().take(PODS_TRIED) {
            if !serves(binding, pod).await {
                continue;
            }
            match self.confirms(&binding.service, pod).await {
                // Pods' addresses are reused, so nothing is promised.
                Ok(true) => {
                    return Ok(route_by(binding, Duration::ZERO, |port| pod.address(&port.target)));
                }
                Ok(false) => {}
                Err(failure) => {
                    return by_service(binding, &pods, Duration::ZERO)
                        .await
                        .map(Some)
                        .ok_or(failure);
                }
            }
        }
        outage.map_or(Ok(None), |outage| Err(Failure::unavailable(outage.describe())))
    }

    /// Returns whether the pod is known to have its address still. Callers share one call.
    async fn confirms(&self, service: &Service, pod: &Pod) -> Result<bool, Failure> {
        let mut last = pod.confirmation.lock().await;
        if last.0.elapsed() >= POD_NEWS_LASTS {
            let api = Api::<core::Pod>::namespaced(self.client.clone(), &service.namespace);
            let (asked, this_one) = (
                Instant::now(),
                ListParams::default().fields(&format!("metadata.name={}", pod.name)),
            );
            *last = match timeout(CONFIRMATION_PATIENCE, call(api.list(&this_one))).await {
                Ok(Ok(listed)) => (
                    asked,
                    Ok(listed.into_iter().any(|now| pod.is_confirmed_by(&now.into(), service))),
                ),
                Ok(Err(error)) => (Instant::now(), Err(Failure::unavailable(error.cause))),
                Err(_) => (
                    Instant::now(),
                    Err(Failure::unavailable(
                        "the API server is too slow to confirm its pod's address",
                    )),
                ),
            };
        }
        last.1.clone()
    }
}

/// Returns the route by the Service's own address, if one of the pods has been ready for that long.
async fn by_service(binding: &Binding, pods: &[Arc<Pod>], ready_for: Duration) -> Option<Route> {
    let pod =
        pods.iter().find(|pod| pod.ready_since.is_some_and(|at| at.elapsed() >= ready_for))?;
    let ip = working_service_ip(binding, pod).await?;
    route_by(binding, SERVICE_TTL, |port| Some(SocketAddr::new(ip, port.number)))
}

fn route_by(
    binding: &Binding,
    ttl: Duration,
    address: impl Fn(&Port) -> Option<SocketAddr>,
) -> Option<Route> {
    let mut named = NamedPorts::new();
    for port in &binding.service.ports {
        let lacking = || Failure::new(Fault::Broken, "its pod has no port for that `targetPort`");
        let names = port.names().filter_map(|name| name.parse().ok());
        named.extend(names.map(|name| (name, address(port).ok_or_else(lacking))));
    }
    Some(Route { named_ports: Some(Arc::new(named)), ..Route::new(address(&binding.port)?, ttl) })
}

async fn working_service_ip(binding: &Binding, pod: &Pod) -> Option<IpAddr> {
    let address = SocketAddr::new(binding.service.ip?, binding.port.number);
    let (worked, failed) = {
        let passed = pod.passed.lock();
        (passed.service_address, passed.service_failed)
    };
    if worked != Some(address) {
        if failed.is_some_and(|at| at.elapsed() < SERVICE_RETRY) {
            return None;
        }
        if binding.is_checked && !accepts(address).await {
            pod.passed.lock().service_failed = Some(Instant::now());
            return None;
        }
        pod.passed.lock().service_address = Some(address);
    }
    Some(address.ip())
}

/// With no probe a pod is ready before it listens, and with one, up to a period after.
async fn serves(binding: &Binding, pod: &Pod) -> bool {
    let Some(address) = pod.address(&binding.port.target) else { return false };
    if !binding.is_checked {
        return pod.is_ready();
    }
    let has_just_passed = pod.passed.lock().probes.is_some_and(|at| at.elapsed() < PROBE_LASTS);
    if !pod.is_ready() && !has_just_passed {
        let probes = pod.pending.iter().flatten().map(|probe| passes(probe, address.ip()));
        if join_all(probes).await.contains(&false) {
            return false;
        }
        pod.passed.lock().probes = Some(Instant::now());
    }
    let listens = pod.passed.lock().own_address == Some(address) || accepts(address).await;
    pod.passed.lock().own_address = listens.then_some(address);
    listens
}

async fn accepts(address: SocketAddr) -> bool {
    matches!(timeout(CONNECT_PATIENCE, TcpStream::connect(address)).await, Ok(Ok(_)))
}

/// As the kubelet would, except that a redirect, which it might follow, is left to it.
async fn passes(probe: &Probe, ip: IpAddr) -> bool {
    let address = SocketAddr::new(ip, probe.port);
    let Some((path, own)) = &probe.http else { return accepts(address).await };
    let host = address.to_string();
    let usual = [("host", host.as_str()), ("accept", "*/*"), ("user-agent", "kube-probe/rouse")];
    let is_given = |name: &str| own.iter().any(|(given, _)| given.eq_ignore_ascii_case(name));
    let mut headers: Vec<_> = usual.into_iter().filter(|(name, _)| !is_given(name)).collect();
    headers.extend(own.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    // A slower one would hold up lookups, and the kubelet still runs it.
    let limit = probe.timeout.min(Duration::from_secs(1));
    let status = timeout(limit, probe::get(address, path, &headers)).await;
    matches!(status, Ok(Ok(status)) if status.is_success())
}
