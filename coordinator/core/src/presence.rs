//! Answers two questions for gateways that do their own routing: whether an actor exists and runs,
//! and how long ago it woke. Neither answer wakes an actor or counts as its use.

use std::{num::NonZeroUsize, pin::pin, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use rouse_proto::{ActorId, Endpoint, v1::Presence};
use tokio::time::{Instant, timeout, timeout_at};

use crate::{backend::Fault, flight::Flights, gate::Priority, replica::ReplicaState, trace::Trace};

const REMEMBERED_ENDPOINTS: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();
/// The lookup and the store each get this long at first. Under `fail_open`, the filter lets requests
/// pass unless it soon hears that their actor is down.
const QUICK_ANSWER: Duration = Duration::from_millis(100);
const LONGEST_LOOKUP: Duration = Duration::from_millis(1500);

/// The last time at which this replica knew each endpoint not to be ready.
pub struct LastDown(Mutex<LruCache<Endpoint, Instant>>);

impl LastDown {
    /// Returns an empty table.
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED_ENDPOINTS)))
    }

    /// Notes that the endpoint has not been ready until now.
    pub fn note(&self, endpoint: &Endpoint) {
        self.0.lock().put(endpoint.clone(), Instant::now());
    }

    /// Returns the time that was last noted for the endpoint, if it is remembered.
    pub fn of(&self, endpoint: &Endpoint) -> Option<Instant> {
        self.0.lock().peek(endpoint).copied()
    }
}

/// Finds out whether the actor exists and runs. An actor that any replica is waking is down, even if
/// the backend is too busy with the resume to answer.
pub async fn look_up(replica: &ReplicaState, flights: &Flights, actor: &ActorId) -> Presence {
    let (deadline, trace) = (Instant::now() + LONGEST_LOOKUP, Trace::default());
    let mut lookup = pin!(replica.look_up(actor, Priority::FirstTry, Some(deadline), &trace));
    let quick = timeout(QUICK_ANSWER, &mut lookup).await;
    let is_waited_for = async || {
        flights.contains(&actor.clone().into())
            || matches!(
                timeout(QUICK_ANSWER, replica.deps.store.read(actor)).await,
                Ok(Ok(Some(_)))
            )
    };
    match quick {
        Err(_) if is_waited_for().await => return Presence::Down,
        Ok(Ok(Some(_))) if is_waited_for().await => return Presence::NotReady,
        _ => {}
    }
    let found = if quick.is_ok() { quick } else { timeout_at(deadline, lookup).await };
    match found {
        Ok(Ok(Some(_))) => Presence::Running,
        Ok(Ok(None)) => Presence::Down,
        Ok(Err(failure)) if matches!(failure.fault, Fault::NotFound | Fault::BadName) => {
            Presence::NoActor
        }
        Ok(Err(_)) | Err(_) => Presence::Unknown,
    }
}
