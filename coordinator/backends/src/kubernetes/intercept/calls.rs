//! This module tells a gateway where an intercepted call is meant to go, and whether its caller may
//! make it. A call through a gateway passes the workload's NetworkPolicy, so by default only pods in
//! the Service's own namespace may.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use rouse_catalog::Discovered;
use rouse_core::{Failure, Fault};
use rouse_proto::Endpoint;
use tokio::time::{Instant, sleep};

use crate::kubernetes::{KubernetesBackend, config::is_label, service::ServiceInfo};

/// A pod runs for a moment before its address is published, so a call waits this long for its caller
/// to become known.
const UNKNOWN_FOR: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(25);
/// The most calls that wait for that at once. The gateway asks again about any other.
pub const MOST_WAITING: usize = 1000;

/// The pods that may make intercepted calls to a Service.
#[derive(Clone, Debug, PartialEq)]
pub enum Callers {
    /// Any peer may, whether or not it is a pod that Rouse knows.
    Anyone,
    /// The pods in these namespaces may.
    From(BTreeSet<String>),
}

/// What the cache says of a call.
enum Verdict {
    Decided(Result<Endpoint, Failure>),
    /// The cache may only be behind. If it stays as it is, the call fails in this way.
    Unknown(Failure),
}

impl KubernetesBackend {
    /// Reads a Service's `rouse/callers`, and returns it with any mistake in it. A value that has a
    /// mistake gives way to `last`, or else to its good entries.
    pub(in crate::kubernetes) fn callers_of(
        &self,
        service: &ServiceInfo,
        last: Option<&Callers>,
    ) -> (Callers, Option<String>) {
        let names: Vec<_> =
            Discovered::list(service.keys.get("callers").map_or("", String::as_str)).collect();
        if names.contains(&"*") {
            return (Callers::Anyone, None);
        }
        let cache = self.cache.borrow();
        let (good, bad): (Vec<_>, _) =
            names.into_iter().partition(|name| is_label(name) && self.manages(&cache, name));
        let good = if good.is_empty() { vec![service.namespace.as_str()] } else { good };
        let good = Callers::From(good.into_iter().map(str::to_owned).collect());
        let Some(name) = bad.first() else { return (good, None) };
        let fix = "list only namespaces that Rouse watches, with commas between them, or write *";
        (
            last.cloned().unwrap_or(good),
            Some(format!("rouse/callers: Rouse does not watch `{name}`; {fix}")),
        )
    }

    /// Returns the actor and the port that a call is for, if its caller may make it.
    pub(in crate::kubernetes) async fn admit_call(
        &self,
        port: u16,
        caller: IpAddr,
    ) -> Result<Endpoint, Failure> {
        let off = || Failure::new(Fault::NotFound, "this coordinator has no --intercept-ports");
        let interception = self.interception.as_ref().ok_or_else(off)?;
        let (give_up, mut place) = (Instant::now() + UNKNOWN_FOR, None);
        loop {
            match self.judge(port, caller) {
                Verdict::Decided(result) => return result,
                Verdict::Unknown(failure) if Instant::now() >= give_up => return Err(failure),
                Verdict::Unknown(_) if place.is_none() => {
                    let full = |_| Failure::unavailable("too many unknown callers are waiting");
                    place = Some(interception.waiting_calls.try_acquire().map_err(full)?);
                }
                Verdict::Unknown(_) => sleep(POLL).await,
            }
        }
    }

    fn judge(&self, port: u16, caller: IpAddr) -> Verdict {
        let (target, pod) = {
            let cache = self.cache.borrow();
            let target = cache.ports.values().next().and_then(|stored| stored.targets.get(&port));
            // While an address changes hands, it is the newer pod's.
            let holders = cache.callers.get(&caller.to_canonical()).into_iter().flatten();
            (target.cloned(), holders.max_by_key(|pod| (!pod.is_terminating, pod.created)).cloned())
        };
        let Some((actor, number)) = target else {
            return Verdict::Unknown(Failure::new(Fault::NotFound, "no Service has this port"));
        };
        let binding = match self.binding(&actor) {
            Ok(binding) => binding,
            Err(failure) => return Verdict::Unknown(failure),
        };
        let denied = |who: &str| {
            Failure::new(
                Fault::Denied,
                format!("the caller is {who}, and rouse/callers of `{actor}` does not admit it"),
            )
        };
        match (&binding.callers, pod) {
            (Callers::From(_), None) => Verdict::Unknown(denied("no pod that Rouse watches")),
            (Callers::From(namespaces), Some(pod)) if !namespaces.contains(&pod.namespace) => {
                Verdict::Decided(Err(denied(&format!("in the namespace {}", pod.namespace))))
            }
            _ => {
                let port =
                    number.to_string().parse().ok().filter(|_| number != binding.port.number);
                Verdict::Decided(Ok(Endpoint { actor, port }))
            }
        }
    }
}
