//! `/status`: the leases of all replicas, joined with the waiters on this one.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use rouse_core::{
    FlightStatus, Load, Role,
    lease::{Cursor, Lease, LeaseStore, Purpose, StoreResult, read_batch},
};
use rouse_proto::ActorId;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::Replica;

const MOST_LISTED: usize = 1000;
const SCAN_TIME: Duration = Duration::from_millis(1500);
/// However many people watch the page, Valkey is scanned no more often than this.
const FRESH_FOR: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub node: String,
    pub version: String,
    pub draining: bool,
    pub store: Store,
    pub waiters: usize,
    /// An earlier release does not give it.
    pub calls: Option<Load>,
    /// Oldest first.
    pub resumes: Vec<Resume>,
    pub truncated: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Store {
    pub kind: String,
    pub up: bool,
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Resume {
    pub actor: ActorId,
    pub holder: Option<String>,
    pub age_ms: u64,
    pub attempts: u32,
    pub obstacle: String,
    /// These three are this replica's own.
    pub cause: Option<String>,
    pub role: Option<Role>,
    pub waiters: usize,
}

impl Resume {
    fn of_flight(flight: FlightStatus) -> Self {
        Self {
            actor: flight.actor,
            holder: flight.holder,
            age_ms: flight.age.as_millis() as u64,
            attempts: flight.attempts,
            obstacle: flight.obstacle.name().into(),
            cause: flight.cause,
            role: Some(flight.role),
            waiters: flight.waiters,
        }
    }

    fn of_lease(actor: ActorId, lease: Lease, here: Option<Self>) -> Self {
        let age_ms = lease.age.as_millis() as u64;
        let (holder, attempts) = (Some(lease.node), lease.attempts);
        match here {
            Some(here) => Self { holder, attempts, age_ms: age_ms.max(here.age_ms), ..here },
            None => {
                let obstacle = lease.obstacle.name().into();
                Self {
                    actor,
                    holder,
                    age_ms,
                    attempts,
                    obstacle,
                    cause: None,
                    role: None,
                    waiters: 0,
                }
            }
        }
    }
}

pub struct StatusReader {
    replica: Arc<Replica>,
    last: Mutex<Option<(Instant, Bytes)>>,
}

impl StatusReader {
    pub fn new(replica: Arc<Replica>) -> Self {
        Self { replica, last: Mutex::default() }
    }

    pub async fn json(&self) -> Bytes {
        let mut last = self.last.lock().await;
        if let Some((_, json)) = last.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
            return json.clone();
        }
        let json =
            serde_json::to_vec(&self.gather().await).expect("it has only strings and numbers");
        last.insert((Instant::now(), json.into())).1.clone()
    }

    async fn gather(&self) -> Status {
        let Replica { node, coordinator, stores, .. } = &*self.replica;
        let mut leases = BTreeMap::new();
        let scanned = timeout(SCAN_TIME, read_leases(&*stores.leases, &mut leases))
            .await
            .unwrap_or(Ok(false));
        let error = stores.leases.health().and(scanned.clone()).err().map(|error| error.0);

        let flights = coordinator.flights().into_iter();
        let mut here: BTreeMap<_, _> =
            flights.map(|f| (f.actor.clone(), Resume::of_flight(f))).collect();
        let mut resumes = Vec::new();
        for (actor, lease) in leases {
            let flight = here.remove(&actor);
            if flight.is_some() || lease.purpose == Purpose::Wake {
                resumes.push(Resume::of_lease(actor, lease, flight));
            }
        }
        resumes.extend(here.into_values());
        resumes.sort_by_key(|resume| Reverse(resume.age_ms));
        let truncated = scanned == Ok(false) || resumes.len() > MOST_LISTED;
        resumes.truncate(MOST_LISTED);

        Status {
            node: node.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            draining: coordinator.is_draining(),
            store: Store { kind: stores.kind.into(), up: error.is_none(), error },
            waiters: coordinator.waiters(),
            calls: Some(coordinator.load()),
            resumes,
            truncated,
        }
    }
}

/// Whether it read them all.
pub async fn read_leases(
    store: &dyn LeaseStore,
    leases: &mut BTreeMap<ActorId, Lease>,
) -> StoreResult<bool> {
    let mut next = Some(Cursor::default());
    while let Some(cursor) = next.filter(|_| leases.len() <= MOST_LISTED) {
        let batch;
        (batch, next) = read_batch(store, cursor).await?;
        leases.extend(batch);
    }
    Ok(next.is_none())
}
