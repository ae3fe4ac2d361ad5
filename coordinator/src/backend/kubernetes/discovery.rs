//! Which Services are actors, and the workload of each.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use rouse_proto::ActorId;
use tokio::time::sleep;
use tracing::warn;

use super::{
    Cluster,
    binding::{Binding, OWN_KEYS, WorkloadIndex},
    service::{PREFIX, Service},
    workload::Workload,
};
use crate::settings::{Directory, Found, Platform};

/// Changes that come together are taken up together.
const REST: Duration = Duration::from_millis(100);
const FAILED_CLAIMS: &str = "failed-claims";

pub struct Discovery {
    cluster: Arc<Cluster>,
    /// By each Service's id: what it claims, and the round in which that was first seen.
    claims: HashMap<String, (Claim, u64)>,
    round: u64,
    /// The ids of Services that have lost a host or a workload. They are kept in the cluster,
    /// since nothing there says when a claim was made, and an older Service must gain nothing by
    /// a restart of Rouse.
    failed_claims: BTreeSet<String>,
    services: Vec<(ActorId, Arc<Service>)>,
    /// Those whose workload is another's.
    seconds: HashSet<ActorId>,
    reported: HashSet<(String, String)>,
    /// Those that may have a note, by their ids.
    ever_bound: HashMap<String, Arc<Workload>>,
}

/// Its hosts, its workload and its selector.
type Claim = (Option<String>, Option<String>, Vec<(String, String)>);

impl Discovery {
    pub async fn start(cluster: Arc<Cluster>) -> anyhow::Result<Self> {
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
            seconds: HashSet::new(),
            reported: HashSet::new(),
            ever_bound: HashMap::new(),
        })
    }

    pub async fn until_changed(&self) {
        sleep(REST).await;
        self.cluster.reshaped.notified().await;
    }

    /// The older claims first.
    pub fn look(&mut self) -> Vec<Found> {
        let (services, workloads): (_, Vec<_>) = {
            let all = self.cluster.mirror.borrow();
            (all.services.values().cloned().collect(), all.workloads().cloned().collect())
        };
        self.rank(services);
        let bindings = self.bind_all(&WorkloadIndex::new(&workloads));
        let describe = |(actor, service): &(ActorId, Arc<Service>)| {
            let mut labels = service.keys.clone();
            labels.retain(|key, _| !OWN_KEYS.contains(&key.as_str()));
            let problem = bindings[actor]
                .as_ref()
                .map_or_else(|problem| Some(problem.clone()), |binding| binding.problem.clone());
            Found {
                actor: actor.clone(),
                platform: Platform::Usual,
                prefix: PREFIX,
                labels,
                problem,
            }
        };
        let found = self.services.iter().map(describe).collect();
        *self.cluster.bindings.write() =
            bindings.into_iter().map(|(actor, binding)| (actor, binding.map(Arc::new))).collect();
        found
    }

    /// Gives each workload to the first Service that asks for it.
    fn bind_all(&mut self, index: &WorkloadIndex) -> HashMap<ActorId, Result<Binding, String>> {
        let (mut bindings, mut owners, mut dependents) =
            (HashMap::new(), HashMap::new(), HashMap::new());
        self.seconds.clear();
        for (actor, service) in &self.services {
            let last = self.cluster.binding(actor).ok();
            let mut bound =
                Binding::new(service, index, &self.cluster.usual_check, last.as_deref());
            if let Ok(binding) = &mut bound {
                if let Some(workload) = binding.workload.take() {
                    self.ever_bound.insert(workload.uid.clone(), workload.clone());
                    match *owners.entry(workload.uid.clone()).or_insert(actor) {
                        owner if owner == actor => binding.workload = Some(workload),
                        owner => {
                            self.seconds.insert(actor.clone());
                            binding.problem = Some(format!(
                                "{workload} is `{owner}` already; label only one Service"
                            ));
                        }
                    }
                }
                if binding.workload.is_none() {
                    dependents.extend(
                        index.selected_by(service).iter().map(|one| (one.uid.clone(), actor)),
                    );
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

    fn rank(&mut self, mut services: Vec<Arc<Service>>) {
        let mut before = std::mem::take(&mut self.claims);
        self.round += 1;
        for service in &services {
            let [hosts, workload] = ["hosts", "workload"].map(|key| service.keys.get(key).cloned());
            let claim = (hosts, workload, service.selector.clone().into_iter().collect());
            let unchanged = before.remove(&service.uid).filter(|(old, _)| *old == claim);
            self.claims.insert(service.uid.clone(), unchanged.unwrap_or((claim, self.round)));
        }
        services.sort_by_key(|one| {
            (self.failed_claims.contains(&one.uid), self.claims[&one.uid].1, one.created)
        });
        let with_id = |one: Arc<Service>| {
            Some((ActorId::from_parts(Some(&one.namespace), &one.name).ok()?, one))
        };
        self.services = services.into_iter().filter_map(with_id).collect();
    }

    /// Tells the cluster what came of the last look.
    pub fn conclude(&mut self, directory: &Directory) {
        let problem_of = |actor| directory.spec(actor)?.problem.clone();
        let failed =
            self.services.iter().filter_map(|(actor, one)| Some((actor, one, problem_of(actor)?)));
        let (failed, cluster): (Vec<_>, _) = (failed.collect(), self.cluster.clone());
        let id = |(_, service, problem): &(&ActorId, &Arc<Service>, String)| {
            (service.uid.clone(), problem.clone())
        };
        let new = failed.iter().filter(|one| !self.reported.contains(&id(one)));
        let report = |(actor, service, problem): &(&ActorId, &Arc<Service>, String)| {
            let reason = if cluster.is_scaled_up(actor) { "KeptAwake" } else { "CannotServe" };
            cluster.report(service.reference(), reason, problem)
        };
        let reports: Vec<_> = new.map(report).collect();
        self.reported = failed.iter().map(id).collect();
        let has_lost = |actor| directory.has_lost_a_claim(actor) || self.seconds.contains(actor);
        let losers = self.services.iter().filter(|(actor, _)| has_lost(actor));
        let claims: BTreeSet<_> = losers.map(|(_, service)| service.uid.clone()).collect();
        let changed = (claims != self.failed_claims).then(|| claims.clone());
        self.failed_claims = claims;
        let all = self.cluster.mirror.borrow();
        let deleted: Vec<_> =
            self.ever_bound.extract_if(|_, one| all.latest(one).is_none()).collect();
        tokio::spawn(async move {
            if let Some(claims) = changed {
                store_failed_claims(&cluster, claims).await;
            }
            stream::iter(reports).for_each(|report| report).await;
            for (_, workload) in deleted {
                cluster.delete_note(&workload).await;
            }
        });
    }
}

async fn store_failed_claims(cluster: &Cluster, claims: BTreeSet<String>) {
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
