//! What every step of a flight needs: the replica's state, the pace of polling, and wrappers for
//! lookups and store operations that show a delay as the flight's obstacle. `task` makes one
//! [`FlightContext`] for each flight.

use std::{pin::pin, sync::Arc, time::Duration};

use rouse_proto::Reason;
use tokio::time::{Instant, timeout};
use tracing::warn;

use super::{
    handle::{Blocker, Flight},
    table::Flights,
};
use crate::{
    config::Policy,
    gate::Priority,
    lease::StoreResult,
    ready::ReadyHint,
    replica::ReplicaState,
    state::{ActorState, Obstacle, TimedRoute},
    trace::Trace,
};

/// A lookup or store operation that takes longer than this is named as the flight's obstacle.
const SLOW: Duration = Duration::from_millis(250);
/// However many requests join, they cause no more than one lookup in this time.
const PROMPTED_LOOK: Duration = Duration::from_millis(100);
/// With more flights than this, each polls less often, so that their sum stays level.
pub const FLIGHTS_AT_FULL_PACE: usize = 1000;

/// The result of one step of a flight. The error is the reason for a wake that no retry can help.
pub type FlightStep<T> = Result<T, Reason>;

/// One flight, together with the replica that it runs on.
pub struct FlightContext {
    pub replica: Arc<ReplicaState>,
    pub flights: Arc<Flights>,
    pub flight: Arc<Flight>,
    /// The trace of the request that started the flight.
    pub trace: Trace,
}

impl FlightContext {
    /// Returns the current policy of the flight's actor.
    pub fn policy(&self) -> Arc<Policy> {
        self.replica.config.policy(&self.flight.actor)
    }

    /// Returns the interval, stretched in proportion if there are more than `flights_at_full_pace`
    /// flights.
    pub fn paced(&self, interval: Duration, flights_at_full_pace: usize) -> Duration {
        interval.mul_f64(self.flights.slowdown(self.flight.share, flights_at_full_pace))
    }

    /// Returns when the next lookup is due, and its priority. It is due `interval` after the last,
    /// or sooner if a request has joined since.
    pub fn next_look(
        &self,
        interval: Duration,
        prompts_at_full_pace: usize,
    ) -> (Instant, Priority) {
        let (last, is_prompted) = self.flight.last_look();
        let regular = self.paced(interval, FLIGHTS_AT_FULL_PACE);
        if !is_prompted {
            return (last + regular, Priority::Again);
        }
        (last + regular.min(self.paced(PROMPTED_LOOK, prompts_at_full_pace)), Priority::FirstTry)
    }

    /// Looks the actor up without naming a delay as the obstacle. This is for a lookup that the
    /// flight does not depend on.
    pub async fn look_up_quietly(&self, priority: Priority) -> FlightStep<Option<TimedRoute>> {
        self.flight.note_look();
        let found = self.replica.look_up(&self.flight.actor, priority, None, &self.trace).await;
        found.map_err(|failure| failure.reason())
    }

    /// Looks the actor up, and names the lookup as the flight's obstacle while it is slow or
    /// failing.
    pub async fn look_up(&self, priority: Priority) -> FlightStep<Option<TimedRoute>> {
        let mut lookup = pin!(self.look_up_quietly(priority));
        loop {
            if let Ok(found) = timeout(self.paced(SLOW, FLIGHTS_AT_FULL_PACE), &mut lookup).await {
                self.flight.unblock(Blocker::Lookup);
                return found;
            }
            let actor = &self.flight.actor;
            if let Some(obstacle) = self.replica.gate(actor).obstacle(actor) {
                self.flight.block(Blocker::Lookup, obstacle);
            }
        }
    }

    /// Returns the actor's state for the flight's waiters, given the result of a lookup or a
    /// resume.
    pub async fn assess(&self, found: Option<TimedRoute>, hint: ReadyHint) -> ActorState {
        let (endpoint, mode) = (self.flight.endpoint(), self.flight.mode());
        let state = self.replica.assess(&endpoint, found, hint, mode, &self.trace).await;
        if !matches!(state, ActorState::Awake(_)) {
            self.flight.note_not_awake();
        }
        state
    }

    /// Runs a store operation, and names the store as the flight's obstacle if the operation is
    /// slow or fails.
    pub async fn store<T>(
        &self,
        operation: impl Future<Output = StoreResult<T>>,
    ) -> StoreResult<T> {
        let reason = Reason::LeaseStoreUnavailable;
        let mut operation = pin!(operation);
        let result = match timeout(SLOW, &mut operation).await {
            Ok(result) => result,
            Err(_) => {
                self.flight.block(Blocker::Store, Obstacle::new(reason, "no answer yet"));
                operation.await
            }
        };
        match &result {
            Err(error) => {
                warn!(actor = %self.flight.actor, %reason, cause = error.0, "lease store failed");
                self.flight.block(Blocker::Store, Obstacle::new(reason, &error.0));
            }
            Ok(_) => self.flight.unblock(Blocker::Store),
        }
        result
    }
}
