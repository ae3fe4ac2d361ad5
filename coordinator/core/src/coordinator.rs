//! The core as the server sees it.

use std::{sync::Arc, time::Duration};

use rouse_proto::{ActorId, Reason};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::{
    config::Config,
    flight::{FlightStatus, Flights},
    gate::Usage,
    parts::Parts,
    request,
    state::Obstacle,
    surroundings::Surroundings,
    waiters::Waiters,
    wake::{Outcome, Wake},
};

const PEEK_TIMEOUT: Duration = Duration::from_millis(250);

pub struct Coordinator {
    parts: Arc<Parts>,
    flights: Arc<Flights>,
    waiters: Waiters,
}

/// What this replica has asked of the backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub lookups: Usage,
    pub resumes: Usage,
}

impl Coordinator {
    pub fn new(config: Config, surroundings: Surroundings) -> Arc<Self> {
        Arc::new(Self {
            // A hold of 0 starts a flight with no waiter, so flights need a bound of their own.
            flights: Arc::new(Flights::new(config.max_waiters + config.max_concurrent_resumes)),
            waiters: Waiters::new(config.max_waiters),
            parts: Arc::new(Parts::new(config, surroundings)),
        })
    }

    /// Ends by the request's own deadline. Dropping the future takes only this waiter away.
    pub async fn wake(&self, wake: Wake) -> Outcome {
        request::serve(&self.parts, &self.flights, &self.waiters, wake).await
    }

    /// What requests for this actor are waiting on, here or on the replica that holds its lease.
    pub async fn peek(&self, actor: &ActorId) -> Reason {
        let here = self.flights.obstacle(actor);
        if let Some(reason) = here.or_else(|| Some(self.parts.lookups.obstacle(actor)?.reason)) {
            return reason;
        }
        let store = &self.parts.outside.store;
        match timeout(PEEK_TIMEOUT, store.read(actor)).await {
            Ok(Ok(Some(lease))) => lease.obstacle,
            _ if store.health().is_err() => Reason::LeaseStoreUnavailable,
            _ => Reason::ResumeInProgress,
        }
    }

    /// Starts no more attempts, and returns once the calls under way have ended and their
    /// leases are released.
    pub async fn drain(&self) {
        self.parts.draining.cancel();
        self.parts.work.close();
        self.parts.work.wait().await;
    }

    pub fn is_draining(&self) -> bool {
        self.parts.draining.is_cancelled()
    }

    pub fn waiters(&self) -> usize {
        self.waiters.total()
    }

    pub fn load(&self) -> Load {
        Load { lookups: self.parts.lookups.usage(), resumes: self.parts.resume_slots.usage() }
    }

    /// Every actor that has a flight or a waiter here.
    pub fn flights(&self) -> Vec<FlightStatus> {
        let (mut statuses, mut waiters) = (self.flights.statuses(), self.waiters.by_actor());
        for status in &mut statuses {
            status.waiters = waiters.remove(&status.actor).map_or(0, |(count, _)| count);
        }
        statuses.extend(waiters.into_iter().map(|(actor, (waiters, age))| {
            let obstacle = self.parts.lookups.obstacle(&actor).unwrap_or(Obstacle::STARTING);
            FlightStatus { waiters, ..FlightStatus::pending(actor, age, obstacle) }
        }));
        statuses
    }
}
