//! This module finds which of a Service's pods can take requests now, for `route`.
//!
//! Kubernetes' own view is not enough. It calls a pod with no probe ready before the pod listens,
//! and one with a probe up to a period late. So Rouse also connects to each pod, and runs its probes.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream};
use rouse_core::{Prober, ReadyCheck};
use tokio::{
    net::TcpStream,
    time::{Instant, timeout},
};

use super::{
    KubernetesBackend,
    binding::Binding,
    pod::{PodInfo, ReadinessProbe},
};
use crate::probe;

/// How long a pass of a pod's readiness probes counts before they are run again.
const PROBE_RESULT_TTL: Duration = Duration::from_millis(500);
/// While other pods serve, one that could not is tried again only after this long, so that it slows
/// few lookups down.
const FAILURE_TTL: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(250);
/// A probe gets this long at most, since a slower one would hold up lookups. The kubelet, or the
/// core, still runs it with its own timeout.
const LONGEST_PROBE: Duration = Duration::from_secs(1);
const CHECKS_AT_ONCE: usize = 32;

impl KubernetesBackend {
    /// Returns those of the pods that can serve, in a random order. Pods that Kubernetes does not
    /// call ready yet are used only while no other can serve.
    pub(super) async fn serving(
        &self,
        binding: &Binding,
        mut pods: Vec<Arc<PodInfo>>,
    ) -> Vec<Arc<PodInfo>> {
        pods.retain(|pod| !pod.is_terminating && binding.address_of(pod).is_some());
        fastrand::shuffle(&mut pods);
        let (ready, early): (Vec<_>, _) = pods.into_iter().partition(|pod| pod.is_ready());
        if binding.ready_check == ReadyCheck::None {
            return ready;
        }
        let mut pods = those_that(ready, |pod| listens(binding, pod)).await;
        if pods.is_empty() {
            let serves_early = |pod: Arc<PodInfo>| async move {
                is_due(binding, &pod).await && listens(binding, pod).await
            };
            pods = those_that(early, serves_early).await;
        }
        if pods.len() < 2
            || !matches!(binding.ready_check, ReadyCheck::Http(_) | ReadyCheck::HttpAnswer)
        {
            return pods;
        }
        // The core runs the actor's HTTP check on one address only, so the others are checked here.
        let passed = those_that(pods.clone(), |pod| self.passes_http_check(binding, pod)).await;
        if passed.is_empty() { pods[..1].to_vec() } else { passed }
    }

    async fn passes_http_check(&self, binding: &Binding, pod: Arc<PodInfo>) -> bool {
        let Some(address) = binding.address_of(&pod) else { return false };
        let probe = self.prober.probe(&binding.actor, &binding.ready_check, address, &[]);
        let has_passed = pod.checks.lock().has_passed_http_check;
        let passes = has_passed || matches!(timeout(LONGEST_PROBE, probe).await, Ok(Ok(())));
        pod.checks.lock().has_passed_http_check = passes;
        passes
    }
}

/// Returns the pods that pass a check. Those that have just failed one are left out unchecked, unless
/// no other passes.
async fn those_that<F>(
    pods: Vec<Arc<PodInfo>>,
    check: impl Fn(Arc<PodInfo>) -> F,
) -> Vec<Arc<PodInfo>>
where
    F: Future<Output = bool>,
{
    let has_just_failed =
        |pod: &Arc<PodInfo>| pod.checks.lock().failed.is_some_and(|at| at.elapsed() < FAILURE_TTL);
    let (doubtful, others): (Vec<_>, _) = pods.into_iter().partition(has_just_failed);
    let mut passed = Vec::new();
    for pods in [others, doubtful] {
        let checks: Vec<_> = pods.iter().cloned().map(&check).collect();
        let results: Vec<_> = stream::iter(checks).buffered(CHECKS_AT_ONCE).collect().await;
        for (pod, passes) in pods.into_iter().zip(results) {
            pod.checks.lock().failed = (!passes).then(Instant::now);
            passed.extend(passes.then_some(pod));
        }
        if !passed.is_empty() {
            break;
        }
    }
    passed
}

/// Returns whether the pod has accepted a connection, now or earlier in this run of it.
async fn listens(binding: &Binding, pod: Arc<PodInfo>) -> bool {
    let Some(address) = binding.address_of(&pod) else { return false };
    let listens = pod.checks.lock().own_address == Some(address) || accepts(address).await;
    pod.checks.lock().own_address = listens.then_some(address);
    listens
}

/// Returns whether the kubelet would call the pod ready if it ran the pod's probes now.
async fn is_due(binding: &Binding, pod: &PodInfo) -> bool {
    let (Some(probes), Some(since), Some(address)) =
        (&pod.pending, pod.running_since, binding.address_of(pod))
    else {
        return false;
    };
    // A probe has an initial delay when it would pass too soon without one.
    if probes.iter().any(|probe| since.elapsed() < probe.initial_delay) {
        return false;
    }
    if pod.checks.lock().probes.is_some_and(|at| at.elapsed() < PROBE_RESULT_TTL) {
        return true;
    }
    let all_pass =
        !join_all(probes.iter().map(|probe| passes(probe, address.ip()))).await.contains(&false);
    pod.checks.lock().probes = all_pass.then(Instant::now);
    all_pass
}

/// Returns whether an address accepts a connection.
pub async fn accepts(address: SocketAddr) -> bool {
    matches!(timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await, Ok(Ok(_)))
}

/// Runs a readiness probe as the kubelet would, and returns whether it passed. A redirect, which
/// the kubelet might follow, does not pass here and is left to the kubelet.
async fn passes(probe: &ReadinessProbe, ip: IpAddr) -> bool {
    let address = SocketAddr::new(ip, probe.port);
    let Some((path, own)) = &probe.http else { return accepts(address).await };
    let host = address.to_string();
    let defaults = [("host", host.as_str()), ("accept", "*/*"), ("user-agent", "kube-probe/rouse")];
    let is_given = |name: &str| own.iter().any(|(given, _)| given.eq_ignore_ascii_case(name));
    let mut headers: Vec<_> = defaults.into_iter().filter(|(name, _)| !is_given(name)).collect();
    headers.extend(own.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    let limit = probe.timeout.min(LONGEST_PROBE);
    let status = timeout(limit, probe::get(address, path, &headers)).await;
    matches!(status, Ok(Ok(status)) if status.is_success())
}
