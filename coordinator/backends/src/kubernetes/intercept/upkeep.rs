//! This module has the task that keeps interception in line with the Services. Each pass first brings
//! the table of ports up to date, and then makes the EndpointSlices follow from the stored table.
//!
//! Every replica runs the task, and one replica's cache may be behind another's. So a replica reads a
//! Service afresh before it takes anything away from it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use rouse_catalog::InterceptPorts;
use rouse_proto::ActorId;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{
    Interception,
    ports::{Assignment, Demand, FreePorts, PORTS, PortTable, ServicePorts, Standing},
    slices::{FAMILIES, SliceContent},
};
use crate::kubernetes::{
    KubernetesBackend,
    api::ApiError,
    cache::{ClusterCache, Watched},
    notes::Versioned,
    service::{IpFamily, PortProtocol, ServiceInfo, ServiceKind},
};

/// A pass runs at least this often, which also follows the gateways and repairs a changed slice.
const INTERVAL: Duration = Duration::from_millis(500);
/// The least pause between two passes, in which the cache learns of the last one's writes.
const SETTLING: Duration = Duration::from_millis(100);
const FAILURE_PAUSE: Duration = Duration::from_secs(2);
const WRITES_AT_ONCE: usize = 8;
/// A Service that has lost its key keeps its slices until it has a ready pod, so that its callers are
/// held and not refused, but for no more than this many seconds.
pub const HANDOVER_SECONDS: i64 = 60;

/// The Services that one pass looks at, each as the cache has it, and with its demand.
type Demands = BTreeMap<ActorId, (Option<Arc<ServiceInfo>>, Demand)>;
/// A slice that differs from what it should be, with its new content.
type SliceChange = (ActorId, IpFamily, Option<SliceContent>);

impl KubernetesBackend {
    /// Runs passes for as long as the coordinator does, if interception is on.
    pub(in crate::kubernetes) async fn keep_intercepting(self: Arc<Self>) {
        let Some(interception) = &self.interception else { return };
        loop {
            let has_failed = self.pass(interception).await;
            sleep(if has_failed { FAILURE_PAUSE } else { SETTLING }).await;
            let _ = timeout(INTERVAL - SETTLING, interception.changed.notified()).await;
        }
    }

    /// Makes one pass, and notes what stands in each Service's way. Returns whether a write failed.
    async fn pass(&self, interception: &Interception) -> bool {
        let (stored, demands, gateways) = {
            let cache = self.cache.borrow();
            if self.interception_outage(&cache).is_some() {
                return false;
            }
            let stored = cache
                .ports
                .values()
                .next()
                .map_or_else(|| Ok(Versioned::absent(PORTS)), |one| one.table.clone());
            (stored, self.demands(&cache), cache.gateway_addresses(&interception.gateways))
        };
        let table = async { self.update_table(stored?, &demands, &interception.ports).await };
        let (mut obstacles, mut failures) = (HashMap::new(), Vec::new());
        match table.await {
            Ok(table) => {
                let found = demands.iter().filter_map(|(actor, (service, demand))| {
                    let service =
                        service.as_ref().filter(|_| matches!(demand, Demand::Carried(_)))?;
                    let obstacle = obstacle(
                        service,
                        table.services.get(actor),
                        &gateways,
                        &interception.ports,
                    );
                    Some((actor.clone(), obstacle?))
                });
                obstacles.extend(found);
                failures = self.update_slices(&table, &demands, &gateways).await;
            }
            // Another replica has written the table, and the next pass starts from that.
            Err(error) if error.is_conflict() => return false,
            Err(error) => failures.extend(demands.into_keys().map(|actor| (actor, error.clone()))),
        }
        let has_failed = failures
            .first()
            .inspect(|(actor, error)| warn!(%actor, cause = error.cause, "cannot intercept"))
            .is_some();
        // A failure that may pass by itself is only logged.
        let refusals = failures.into_iter().filter(|(_, error)| error.changed_nothing());
        obstacles.extend(refusals.map(|(actor, error)| (actor, error.cause)));
        obstacles.extend(self.unwatched_slices());
        if std::mem::replace(&mut *interception.obstacles.lock(), obstacles.clone()) != obstacles {
            self.actors_changed.notify_one();
        }
        has_failed
    }

    /// Returns the demand of each Service that has the key, an entry in the table or a slice. Those in
    /// a namespace that cannot be seen are left out, and so keep what they have.
    fn demands(&self, cache: &ClusterCache) -> Demands {
        let with_key = cache
            .services
            .values()
            .filter(|one| one.asks_for_interception)
            .filter_map(|one| one.actor());
        let in_table =
            cache.port_table().into_iter().flat_map(|table| table.services.keys().cloned());
        let actors: BTreeSet<_> =
            with_key.chain(in_table).chain(cache.actors_with_slices()).collect();
        let demand = |actor: ActorId| {
            let namespace = actor.space()?;
            if cache.outage(namespace).is_some()
                || cache.watch(namespace, Watched::Slices)?.outage.is_some()
            {
                return None;
            }
            let service = cache.services.get(&(namespace.into(), actor.name().into())).cloned();
            let demand = match service.as_ref().and_then(|service| self.candidate(cache, service)) {
                Some(one)
                    if one.service.asks_for_interception
                        && one.service.kind == ServiceKind::Ordinary =>
                {
                    let ports = one.service.ports.iter();
                    Demand::Carried(
                        ports
                            .map(|port| (port.number, port.protocol != PortProtocol::Tcp))
                            .collect(),
                    )
                }
                Some(one) if one.is_enabled && !one.service.asks_for_interception => Demand::Direct,
                _ => Demand::Nothing,
            };
            Some((actor, (service, demand)))
        };
        actors.into_iter().filter_map(demand).collect()
    }

    /// Returns the Services that ask for interception in a namespace whose slices cannot be watched,
    /// each with the cause.
    fn unwatched_slices(&self) -> Vec<(ActorId, String)> {
        let cache = self.cache.borrow();
        let cause = |one: &Arc<ServiceInfo>| {
            let outage = cache.watch(&one.namespace, Watched::Slices)?.outage.as_ref();
            Some((
                one.actor()?,
                outage.filter(|_| cache.outage(&one.namespace).is_none())?.cause.clone()?,
            ))
        };
        cache.services.values().filter(|one| one.asks_for_interception).filter_map(cause).collect()
    }

    /// Meets each demand, stores the table if that has changed it, and returns the table.
    async fn update_table(
        &self,
        mut stored: Versioned<PortTable>,
        demands: &Demands,
        range: &InterceptPorts,
    ) -> Result<PortTable, ApiError> {
        let (before, now) = (stored.value.clone(), Timestamp::now().as_second());
        let table = &mut stored.value;
        let mut free = table.free_ports(range, now);
        self.adopt_slices(table, demands, &mut free);
        for (actor, (service, demand)) in demands {
            let entry = table.services.remove(actor).unwrap_or_default();
            let next = entry.meeting(demand, &mut free, now);
            let may_change =
                next == entry || entry.is_empty() || self.is_current(actor, service).await?;
            let entry = if may_change { next } else { entry };
            table.services.extend((!entry.is_empty()).then(|| (actor.clone(), entry)));
        }
        if stored.value != before {
            self.write(&mut stored).await?;
        }
        Ok(stored.value)
    }

    /// Gives each Service that has a slice and no entry the ports in that slice, so that no call goes
    /// astray if the table has been deleted.
    fn adopt_slices(&self, table: &mut PortTable, demands: &Demands, free: &mut FreePorts) {
        let cache = self.cache.borrow();
        for (actor, (service, _)) in demands {
            let slice = FAMILIES.iter().find_map(|family| cache.slice(actor, *family));
            let (Some(service), Some(slice), false) =
                (service, slice, table.services.contains_key(actor))
            else {
                continue;
            };
            let assignments = service.ports.iter().filter_map(|port| {
                let at = *slice.content.ports.get(port.name.as_deref().unwrap_or_default())?;
                free.claim(at).then_some((
                    at,
                    Assignment {
                        port: port.number,
                        is_http: InterceptPorts::takes_http(at),
                        resting_since: None,
                    },
                ))
            });
            table.services.insert(
                actor.clone(),
                ServicePorts { ports: assignments.collect(), standing: Standing::Intercepted },
            );
        }
    }

    /// Returns whether the API server has the Service just as the cache does.
    async fn is_current(
        &self,
        actor: &ActorId,
        cached: &Option<Arc<ServiceInfo>>,
    ) -> Result<bool, ApiError> {
        Ok(self.read_service(actor).await?.as_ref() == cached.as_deref())
    }

    /// Writes each slice that differs from what the table asks for, and returns the failures.
    async fn update_slices(
        &self,
        table: &PortTable,
        demands: &Demands,
        gateways: &BTreeSet<IpAddr>,
    ) -> Vec<(ActorId, ApiError)> {
        let mut changes = self.slice_changes(table, demands, gateways);
        // In a random order, the replicas share the work and seldom meet.
        fastrand::shuffle(&mut changes);
        let write = |(actor, family, content): SliceChange| async move {
            let result = async {
                if content.is_some() || self.is_current(&actor, &demands[&actor].0).await? {
                    self.set_slice(&actor, family, content).await?;
                }
                Ok::<_, ApiError>(())
            };
            let error = result.await.err().filter(|error| !error.is_conflict() && !error.is_gone());
            error.map(|error| (actor, error))
        };
        let writes: Vec<_> = changes.into_iter().map(write).collect();
        let results: Vec<_> = stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).collect().await;
        results.into_iter().flatten().collect()
    }

    fn slice_changes(
        &self,
        table: &PortTable,
        demands: &Demands,
        gateways: &BTreeSet<IpAddr>,
    ) -> Vec<SliceChange> {
        let now = Timestamp::now().as_second();
        let mut changes = Vec::new();
        for (actor, (service, demand)) in demands {
            // Kubernetes deletes the slices of a Service that has gone.
            let Some(service) = service else { continue };
            let entry = table.services.get(actor);
            let is_handing_over = !service.asks_for_interception
                && entry
                    .and_then(|entry| entry.last_carried(now))
                    .is_some_and(|last| now < last + HANDOVER_SECONDS)
                && self.binding(actor).is_ok_and(|binding| {
                    !self.cache.borrow().pods_for(&binding).iter().any(|pod| pod.is_ready())
                });
            for family in FAMILIES {
                let content = match demand {
                    Demand::Carried(_) => {
                        SliceContent::for_service(service, family, gateways, |port| {
                            entry?.gateway_port(port)
                        })
                    }
                    _ if is_handing_over => continue,
                    _ => None,
                };
                if self.cache.borrow().slice(actor, family).map(|slice| &slice.content)
                    != content.as_ref()
                {
                    changes.push((actor.clone(), family, content));
                }
            }
        }
        changes
    }
}

/// Returns what keeps some of an intercepted Service's calls from being carried as they should be.
fn obstacle(
    service: &ServiceInfo,
    entry: Option<&ServicePorts>,
    gateways: &BTreeSet<IpAddr>,
    range: &InterceptPorts,
) -> Option<String> {
    let fix = "widen --intercept-ports on the gateways and the coordinators";
    let to_move = "remove the key for a few seconds, so that it gets another";
    let of_port = service.ports.iter().find_map(|port| {
        let (number, is_http) = (port.number, port.protocol != PortProtocol::Tcp);
        match entry.and_then(|entry| entry.gateway_port(number)) {
            None if is_http => Some(format!("{range} has no free port, so nothing reaches port {number}; {fix}")),
            None => Some(format!("{range} has no free port for TCP, which takes an odd one, so nothing reaches port {number}; {fix}")),
            Some(at) if !range.contains(at) => Some(format!("port {number} has the gateways' port {at}, which is not in {range}; {fix}, or {to_move}")),
            Some(at) if is_http && !InterceptPorts::takes_http(at) => {
                Some(format!("{range} had no free port for HTTP, which takes an even one, so port {number} is carried as TCP; {fix}, and then {to_move}"))
            }
            Some(_) => None,
        }
    });
    let family = *service.families.first()?;
    let has_gateway = gateways.iter().any(|ip| IpFamily::of(*ip) == family);
    let no_gateway = || {
        format!(
            "no gateway is ready at an {} address; look at the gateways, and at --intercept-via",
            family.name()
        )
    };
    of_port.or((!has_gateway).then(no_gateway))
}
