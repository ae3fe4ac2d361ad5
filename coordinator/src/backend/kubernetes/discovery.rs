//! Which Services are actors, and the workload of each.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use rouse_core::ready::ReadyCheck;
use rouse_proto::ActorId;
use tokio::time::sleep;
use tracing::warn;

use super::{
    Cluster,
    service::{PREFIX, Port, Service},
    workload::Workload,
};
use crate::{
    settings::{DEFAULT_STOP_TIMEOUT, Directory, Found, Platform},
    values,
};

/// Changes that come together are taken up together.
const REST: Duration = Duration::from_millis(100);
const FAILED_CLAIMS: &str = "failed-claims";
/// These are read here, and the rest by the directory.
const OWN_KEYS: [&str; 4] = ["workload", "port", "sleep", "stop_timeout"];

pub struct Binding {
    pub service: Arc<Service>,
    /// As it was when it was bound.
    pub workload: Arc<Workload>,
    pub port: Port,
    /// Whether Rouse may connect to it.
    pub is_checked: bool,
    pub stop_timeout: Duration,
}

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
        self.seconds.clear();
        let (index, mut owners) = (index_by_label(&workloads), HashMap::new());
        let (mut bindings, mut found) = (HashMap::new(), Vec::new());
        for (actor, service) in &self.services {
            let binding = bind(service, &index, &self.cluster.usual_check).and_then(|binding| {
                let workload = &binding.workload;
                self.ever_bound.insert(workload.uid.clone(), workload.clone());
                // One would put it to sleep under the other's requests.
                match *owners.entry(workload.uid.clone()).or_insert(actor) {
                    owner if owner == actor => Ok(Arc::new(binding)),
                    owner => {
                        self.seconds.insert(actor.clone());
                        Err(format!("{workload} is `{owner}` already; label only one Service"))
                    }
                }
            });
            let mut labels = service.keys.clone();
            labels.retain(|key, _| !OWN_KEYS.contains(&key.as_str()));
            let (platform, problem) = (Platform::Usual, binding.as_ref().err().cloned());
            found.push(Found { actor: actor.clone(), platform, prefix: PREFIX, labels, problem });
            bindings.insert(actor.clone(), binding);
        }
        *self.cluster.bindings.write() = bindings;
        found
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
            self.services.iter().filter_map(|(actor, one)| Some((one, problem_of(actor)?)));
        let (failed, cluster): (Vec<_>, _) = (failed.collect(), self.cluster.clone());
        let id =
            |(service, problem): &(&Arc<Service>, String)| (service.uid.clone(), problem.clone());
        let new = failed.iter().filter(|one| !self.reported.contains(&id(one)));
        let reports: Vec<_> =
            new.map(|(service, problem)| cluster.report(service, problem)).collect();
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

/// By a namespace, and a label of their pods.
type Index<'a> = HashMap<[&'a str; 3], Vec<&'a Arc<Workload>>>;

fn index_by_label(workloads: &[Arc<Workload>]) -> Index<'_> {
    let mut index = Index::new();
    for workload in workloads {
        for (key, value) in &workload.pod_labels {
            index.entry([&workload.namespace, key, value]).or_default().push(workload);
        }
    }
    index
}

fn bind(
    service: &Arc<Service>,
    index: &Index,
    usual_check: &ReadyCheck,
) -> Result<Binding, String> {
    let key = |key: &str| service.keys.get(key).map(|text| text.trim());
    if key("sleep").is_some_and(|how| how != "stop") {
        return Err("rouse/sleep: remove it; a pod cannot be paused".into());
    }
    let stop_timeout = key("stop_timeout").map_or(Ok(DEFAULT_STOP_TIMEOUT), values::duration);
    Ok(Binding {
        service: service.clone(),
        workload: workload_of(service, key("workload"), index)?,
        port: service.main_port()?.clone(),
        is_checked: key("ready").map_or(*usual_check != ReadyCheck::None, |check| check != "none"),
        stop_timeout: stop_timeout.map_err(|fix| format!("rouse/stop_timeout: {fix}"))?,
    })
}

/// Always one in the Service's namespace whose pods it selects.
fn workload_of(
    service: &Service,
    named: Option<&str>,
    index: &Index,
) -> Result<Arc<Workload>, String> {
    let with_label = |(key, value): (&String, &String)| {
        index
            .get(&[&service.namespace, key, value].map(String::as_str))
            .cloned()
            .unwrap_or_default()
    };
    let narrowest = service.selector.iter().map(with_label).min_by_key(Vec::len);
    let mut selected = narrowest.ok_or("the Service has no selector")?;
    selected.retain(|one| {
        service.selects(&one.pod_labels)
            && named.is_none_or(|name| name.eq_ignore_ascii_case(&one.to_string()))
    });
    match (&selected[..], named) {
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
