//! The reply of `/status`, which joins the leases of all replicas with the waiters on this one.
//! `admin` serves it through a [`StatusReader`]. `rouse status` parses the same types, and the
//! status page shows them.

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

use super::ServerState;

const MOST_LISTED: usize = 1000;
/// The time that a scan of the leases gets, after which the list is marked as truncated.
const SCAN_TIME: Duration = Duration::from_millis(1500);
/// How long a reply is cached. However many people watch the status page, Valkey is scanned no more
/// often than this.
const FRESH_FOR: Duration = Duration::from_millis(100);

/// What `/status` says about one replica, and about the resumes under way on all of them.
#[derive(Serialize, Deserialize)]
pub struct ReplicaStatus {
    /// The replica is shown to people under this name, which `--node-id` sets.
    pub node: String,
    pub version: String,
    pub draining: bool,
    pub store: StoreStatus,
    /// The number of requests that are waiting on this replica.
    pub waiters: usize,
    /// This replica's calls to the backend that are under way or queued, with their limits.
    pub calls: Load,
    /// The resumes under way on all replicas, oldest first.
    pub resumes: Vec<ResumeStatus>,
    /// Whether `resumes` may be incomplete, because there were too many or the scan took too long.
    pub truncated: bool,
}

/// The health of the lease store, as this replica sees it.
#[derive(Serialize, Deserialize)]
pub struct StoreStatus {
    /// The store's name, which is `valkey` or `memory`.
    pub kind: String,
    pub up: bool,
    /// Why the store cannot be used, or `None` while it is up.
    pub error: Option<String>,
}

/// One resume that is under way, from the actor's lease and from this replica's flight for it.
#[derive(Serialize, Deserialize)]
pub struct ResumeStatus {
    pub actor: ActorId,
    /// The node id of the lease's holder, or `None` if no holder is known.
    pub holder: Option<String>,
    pub age_ms: u64,
    /// The number of resume calls so far.
    pub attempts: u32,
    /// The reason that a waiter would be given if its hold ended.
    pub obstacle: String,
    /// The details behind the obstacle, as far as this replica knows them.
    pub cause: Option<String>,
    /// This replica's role in the resume, or `None` if it has no flight for the actor.
    pub role: Option<Role>,
    /// The number of requests that wait for the actor on this replica.
    pub waiters: usize,
}

impl ResumeStatus {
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

    /// Describes a resume from its lease. `here` is this replica's flight for the actor, if any.
    fn of_lease(actor: ActorId, lease: Lease, here: Option<Self>) -> Self {
        let (holder, attempts) = (Some(lease.node), lease.attempts);
        let age_ms = lease.age.as_millis() as u64;
        if let Some(here) = here {
            return Self { holder, attempts, age_ms: age_ms.max(here.age_ms), ..here };
        }
        let obstacle = lease.obstacle.name().into();
        Self { actor, holder, age_ms, attempts, obstacle, cause: None, role: None, waiters: 0 }
    }
}

/// The source of `/status` replies, which keeps the last one so that callers share a scan.
pub struct StatusReader {
    server: Arc<ServerState>,
    last: Mutex<Option<(Instant, Bytes)>>,
}

impl StatusReader {
    /// Returns a reader that has no reply cached yet.
    pub fn new(server: Arc<ServerState>) -> Self {
        Self { server, last: Mutex::default() }
    }

    /// Returns the [`ReplicaStatus`] as JSON, from the cache if that is fresh. Only one caller
    /// scans the store at a time, and the others wait for it.
    pub async fn json(&self) -> Bytes {
        let mut last = self.last.lock().await;
        if let Some((_, json)) = last.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
            return json.clone();
        }
        let json =
            serde_json::to_vec(&self.gather().await).expect("it has only strings and numbers");
        last.insert((Instant::now(), json.into())).1.clone()
    }

    async fn gather(&self) -> ReplicaStatus {
        let ServerState { node, coordinator, stores, .. } = &*self.server;
        let mut leases = BTreeMap::new();
        let scanned = read_leases(&*stores.leases, &mut leases, SCAN_TIME).await;
        let error = stores.leases.health().and(scanned.clone()).err().map(|error| error.0);

        let flights = coordinator.flights().into_iter();
        let mut here: BTreeMap<_, _> =
            flights.map(|f| (f.actor.clone(), ResumeStatus::of_flight(f))).collect();
        let mut resumes = Vec::new();
        for (actor, lease) in leases {
            let flight = here.remove(&actor);
            if flight.is_some() || lease.purpose == Purpose::Wake {
                resumes.push(ResumeStatus::of_lease(actor, lease, flight));
            }
        }
        resumes.extend(here.into_values());
        resumes.sort_by_key(|resume| Reverse(resume.age_ms));
        let truncated = scanned == Ok(false) || resumes.len() > MOST_LISTED;
        resumes.truncate(MOST_LISTED);

        ReplicaStatus {
            node: node.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            draining: coordinator.is_draining(),
            store: StoreStatus { kind: stores.kind.into(), up: error.is_none(), error },
            waiters: coordinator.waiters(),
            calls: coordinator.load(),
            resumes,
            truncated,
        }
    }
}

/// Reads the store's leases into `leases`, and returns whether it read them all. It stops once it
/// has more than `MOST_LISTED` or `time_limit` has passed, and keeps the leases read so far.
pub async fn read_leases(
    store: &dyn LeaseStore,
    leases: &mut BTreeMap<ActorId, Lease>,
    time_limit: Duration,
) -> StoreResult<bool> {
    let scan = async {
        let mut next = Some(Cursor::default());
        while let Some(cursor) = next.filter(|_| leases.len() <= MOST_LISTED) {
            let batch;
            (batch, next) = read_batch(store, cursor).await?;
            leases.extend(batch);
        }
        Ok(next.is_none())
    };
    timeout(time_limit, scan).await.unwrap_or(Ok(false))
}
