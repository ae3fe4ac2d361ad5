//! This module is the discovery for `kubernetes://`. It gives the catalog an actor for each
//! labelled Service in the cache, binds each Service to its workload, and reports mistakes as
//! Events.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use rouse_catalog::{Directory, Discovered, Discovery, Platform, Remarks};
use rouse_core::{Backend, BackendEvent};
use rouse_proto::ActorId;
use tokio::time::sleep;
use tracing::warn;

use super::{
    KubernetesBackend,
    binding::{Binding, Candidate, OWN_KEYS, WorkloadIndex},
    needs,
    service::{PREFIX, ServiceInfo},
};

/// The least pause between two rounds of discovery, so that changes that come together are handled
/// together.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// A problem gets an Event only if it lasts this long, since one `kubectl apply` may create a Service
/// a moment before its workload or its needs.
const REPORT_DELAY: Duration = Duration::from_secs(1);
/// The subject of the ConfigMap that stores `failed_claims`.
const FAILED_CLAIMS: &str = "failed-claims";

/// The discovery of labelled Services.
pub struct ServiceDiscovery {
    cluster: Arc<KubernetesBackend>,
    /// What each Service claims, and the round in which that claim was first seen, by the Service's
    /// uid.
    claims: HashMap<String, (ServiceClaim, u64)>,
    /// The number of times that the Services have been ranked.
    round: u64,
    /// The uids of Services that have lost a host or a workload. They are kept in the cluster,
    /// since nothing there says when a claim was made, and an older Service must gain nothing by a
    /// restart of Rouse.
    failed_claims: BTreeSet<String>,
    /// The Services, in the order in which their claims are granted.
    services: Vec<Candidate>,
    /// The actors whose workload belongs to another actor already.
    duplicates: HashSet<ActorId>,
    /// The uid of each Service that has a problem or a remark at present, with its text.
    reported: Arc<Mutex<HashSet<(String, String)>>>,
    /// The remarks of the last round, each with the Service that it is about.
    remarks: Vec<(Arc<ServiceInfo>, String)>,
    /// Whether the backend's background tasks have been started.
    has_started_upkeep: bool,
}

/// What a Service lays claim to: its `rouse/hosts`, its `rouse/workload` and its selector.
type ServiceClaim = (Option<String>, Option<String>, Vec<(String, String)>);

impl ServiceDiscovery {
    /// Starts the backend's watches, and returns once the cache is filled and the stored failed
    /// claims have been read.
    pub async fn start(cluster: Arc<KubernetesBackend>) -> anyhow::Result<Self> {
        cluster.start_watching().await?;
        let failed = cluster.read(FAILED_CLAIMS).await;
        let failed =
            failed.map_err(|error| anyhow::anyhow!("--backend kubernetes://: {}", error.cause))?;
        Ok(Self {
            cluster,
            claims: HashMap::new(),
            round: 0,
            failed_claims: failed.value,
            services: Vec::new(),
            duplicates: HashSet::new(),
            reported: Arc::default(),
            remarks: Vec::new(),
            has_started_upkeep: false,
        })
    }

    /// Binds every Service, and gives each workload to the first Service that asks for it.
    fn bind_all(&mut self, index: &WorkloadIndex) -> HashMap<ActorId, Result<Binding, String>> {
        let (mut bindings, mut owners, mut dependents) =
            (HashMap::new(), HashMap::new(), HashMap::new());
        self.duplicates.clear();
        for candidate @ Candidate { actor, service, .. } in &self.services {
            let last = self.cluster.binding(actor).ok();
            // The Service may have been busy until now with calls that Rouse could not see.
            if service.asks_for_interception
                && last.as_ref().is_some_and(|last| !last.service.asks_for_interception)
            {
                self.cluster.events.send(BackendEvent::Used(actor.clone()));
            }
            let mut bound = Binding::new(candidate, index, &self.cluster, last.as_deref());
            if let Ok(binding) = &mut bound {
                if let Some(workload) = binding.workload.take() {
                    match *owners.entry(workload.uid.clone()).or_insert(actor) {
                        owner if owner == actor => binding.workload = Some(workload),
                        owner => {
                            self.duplicates.insert(actor.clone());
                            let fix =
                                format!("{workload} is `{owner}` already; label only one Service");
                            binding.problem = Some(fix);
                        }
                    }
                }
                if binding.workload.is_none() && candidate.is_enabled {
                    let selected = index.selected_by(service);
                    dependents.extend(selected.iter().map(|one| (one.uid.clone(), actor)));
                }
            }
            bindings.insert(actor.clone(), bound);
        }
        for binding in bindings.values_mut().flatten() {
            let dependent = binding.workload.as_ref().and_then(|own| dependents.get(&own.uid));
            binding.dependent = dependent.map(|actor| (*actor).clone());
        }
        bindings
    }

    /// Orders the Services for their claims. Those whose claims have failed come last, and
    /// otherwise the older claim comes first, and then the older Service.
    fn rank(&mut self, mut services: Vec<Candidate>) {
        let mut before = std::mem::take(&mut self.claims);
        self.round += 1;
        for Candidate { service, .. } in &services {
            let [hosts, workload] = ["hosts", "workload"].map(|key| service.keys.get(key).cloned());
            let claim = (hosts, workload, service.selector.clone().into_iter().collect());
            let unchanged = before.remove(&service.uid).filter(|(old, _)| *old == claim);
            self.claims.insert(service.uid.clone(), unchanged.unwrap_or((claim, self.round)));
        }
        services.sort_by_key(|Candidate { service: one, is_enabled, .. }| {
            (
                !is_enabled,
                self.failed_claims.contains(&one.uid),
                self.claims[&one.uid].1,
                one.created,
            )
        });
        self.services = services;
    }
}

#[async_trait]
impl Discovery for ServiceDiscovery {
    async fn changed(&mut self) {
        sleep(DEBOUNCE).await;
        self.cluster.actors_changed.notified().await;
    }

    /// Returns the Services as actors, with the older claims first, and replaces the backend's
    /// bindings.
    fn actors(&mut self) -> Vec<Discovered> {
        let (services, workloads): (_, Vec<_>) = {
            let cache = self.cluster.cache.borrow();
            self.remarks = self.cluster.interception_remarks(&cache);
            let services =
                cache.services.values().filter_map(|one| self.cluster.candidate(&cache, one));
            (services.collect(), cache.workloads().cloned().collect())
        };
        self.rank(services);
        let index = WorkloadIndex::new(&workloads);
        let bindings = self.bind_all(&index);
        let staying = self.services.iter().filter(|one| one.unmanaged.is_none());
        let managed =
            staying.flat_map(|one| index.selected_by(&one.service)).map(|one| one.uid.clone());
        self.cluster.departures.lock().update(&workloads, &managed.collect());

        let describe = |Candidate { actor, service, is_enabled, unmanaged }: &Candidate| {
            let mut labels = service.keys.clone();
            labels.retain(|key, _| *is_enabled && !OWN_KEYS.contains(&key.as_str()));
            let problem = match &bindings[actor] {
                Ok(binding) => binding.problem.clone(),
                Err(problem) => Some(problem.clone()),
            };
            let mut found = Discovered {
                actor: actor.clone(),
                platform: Platform::Default,
                prefix: PREFIX,
                labels,
                // Taking a Service back must not publish it.
                is_private: service.asks_for_interception || unmanaged.is_some(),
                problem: problem.filter(|_| *is_enabled),
            };
            needs::qualify(&mut found);
            found
        };
        let found = self.services.iter().map(describe).collect();
        *self.cluster.bindings.write() =
            bindings.into_iter().map(|(actor, binding)| (actor, binding.map(Arc::new))).collect();
        found
    }

    fn remarks(&mut self) -> Remarks {
        self.remarks
            .iter()
            .filter_map(|(service, remark)| Some((service.actor()?, remark.clone())))
            .collect()
    }

    /// Writes the outcome of the last round to the cluster, in the background. It stores the failed
    /// claims, and reports each new problem and remark in an Event.
    fn settled(&mut self, directory: &Directory) {
        let cluster = self.cluster.clone();
        if !std::mem::replace(&mut self.has_started_upkeep, true) {
            cluster.start_upkeep();
        }
        cluster.interception.iter().for_each(|interception| interception.changed.notify_one());
        let problems = self.services.iter().filter_map(|Candidate { actor, service, .. }| {
            let problem = directory.spec(actor)?.problem.clone()?;
            Some((service, if cluster.is_up(actor) { "KeptAwake" } else { "CannotServe" }, problem))
        });
        let remarks = self
            .remarks
            .iter()
            .map(|(service, remark)| (service, "CannotIntercept", remark.clone()));
        let (mut current, mut reports) = (HashSet::new(), Vec::new());
        for (service, reason, text) in problems.chain(remarks) {
            let id = (service.uid.clone(), text);
            if !self.reported.lock().contains(&id) {
                reports
                    .push((id.clone(), cluster.report_warning(service.reference(), reason, &id.1)));
            }
            current.insert(id);
        }
        *self.reported.lock() = current;
        let has_lost = |actor| directory.has_lost_a_claim(actor) || self.duplicates.contains(actor);
        let losers = self.services.iter().filter(|one| has_lost(&one.actor));
        let claims: BTreeSet<_> = losers.map(|one| one.service.uid.clone()).collect();
        let changed = (claims != self.failed_claims).then(|| claims.clone());
        self.failed_claims = claims;
        let reported = self.reported.clone();
        tokio::spawn(async move {
            if let Some(claims) = changed {
                store_failed_claims(&cluster, claims).await;
            }
            sleep(REPORT_DELAY).await;
            for (id, report) in reports {
                if reported.lock().contains(&id) {
                    report.await;
                }
            }
        });
    }
}

async fn store_failed_claims(cluster: &KubernetesBackend, claims: BTreeSet<String>) {
    loop {
        let result = match cluster.read(FAILED_CLAIMS).await {
            Ok(mut stored) if stored.value != claims => {
                stored.value = claims.clone();
                cluster.write(&mut stored).await
            }
            other => other.map(drop),
        };
        match result {
            Err(error) if error.is_conflict() => {}
            Err(error) => {
                return warn!(cause = error.cause, "cannot note whose claims have failed");
            }
            Ok(()) => return,
        }
    }
}
