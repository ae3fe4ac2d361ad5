//! What every step of a flight needs: its surroundings, and calls that show in its status.

use std::{pin::pin, sync::Arc, time::Duration};

use rouse_proto::{Reason, v1::Mode};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::warn;

use super::{
    record::{Blocker, Flight},
    table::Flights,
};
use crate::{
    config::Policy,
    gate::Turn,
    lease::StoreResult,
    parts::Parts,
    ready::Hint,
    sleep::Usage,
    state::{ActorState, Found, Obstacle},
    wake::Trace,
};

/// A lookup or store operation that takes longer is named as the obstacle.
const SLOW: Duration = Duration::from_millis(250);
/// However many requests join, they cause no more than one lookup in this time.
const PROMPTED_LOOK: Duration = Duration::from_millis(100);
/// With more flights than this, each polls less often, so that their sum stays level.
pub const FLIGHTS_AT_FULL_PACE: usize = 1000;

/// The error is for a wake that no retry can help.
pub type Step<T> = Result<T, Reason>;

pub struct Context {
    pub parts: Arc<Parts>,
    pub flights: Arc<Flights>,
    pub flight: Arc<Flight>,
    pub trace: Trace,
}

impl Context {
    pub fn policy(&self) -> Arc<Policy> {
        self.parts.config.policy(&self.flight.actor)
    }

    pub fn paced(&self, interval: Duration, flights_at_full_pace: usize) -> Duration {
        interval.mul_f64(self.flights.slowdown(self.flight.share, flights_at_full_pace))
    }

    /// Returns when the last lookup is this old, or sooner if a request has joined since.
    pub async fn until_look_is_due(&self, interval: Duration, prompts_at_full_pace: usize) -> Turn {
        loop {
            let (last, is_prompted) = self.flight.last_look();
            let regular = self.paced(interval, FLIGHTS_AT_FULL_PACE);
            let (due, turn) = match is_prompted {
                true => (
                    last + regular.min(self.paced(PROMPTED_LOOK, prompts_at_full_pace)),
                    Turn::FirstTry,
                ),
                false => (last + regular, Turn::Again),
            };
            if due <= Instant::now() {
                return turn;
            }
            let _ = timeout_at(due, self.flight.prompted.notified()).await;
        }
    }

    /// For a lookup that the flight does not depend on.
    pub async fn look_up_quietly(&self, turn: Turn) -> Step<Option<Found>> {
        self.flight.note_look();
        let found = self.parts.look_up(&self.flight.actor, turn, None, &self.trace).await;
        found.map_err(|failure| failure.reason())
    }

    pub async fn look_up(&self, turn: Turn) -> Step<Option<Found>> {
        let mut lookup = pin!(self.look_up_quietly(turn));
        loop {
            if let Ok(found) = timeout(self.paced(SLOW, FLIGHTS_AT_FULL_PACE), &mut lookup).await {
                self.flight.unblock(Blocker::Lookup);
                return found;
            }
            if let Some(obstacle) = self.parts.lookups.obstacle(&self.flight.actor) {
                self.flight.block(Blocker::Lookup, obstacle);
            }
        }
    }

    pub async fn state(&self, found: Option<Found>, hint: Hint) -> ActorState {
        let state = self
            .parts
            .state(&self.flight.endpoint(), found, hint, (Mode::Wait, Usage::Ordinary), &self.trace)
            .await;
        if !matches!(state, ActorState::Awake(_)) {
            self.flight.note_not_awake();
        }
        state
    }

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
