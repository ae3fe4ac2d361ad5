//! The core as the server sees it.

use std::{sync::Arc, time::Duration};

use rouse_proto::{ActorId, Reason};
use serde::{Deserialize, Serialize};
use tokio::{sync::oneshot, time::timeout};

use crate::{
    config::Config,
    flight::{FlightStatus, Flights},
    gate::Usage,
    history::{Happening, What, unix_millis},
    parts::Parts,
    request,
    sleep::{Change, DrainKind, Idle, Kept, Phase, Slept, put_to_sleep, review, start_sweeping},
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
    /// `None` with sleep off.
    pub suspends: Option<Usage>,
}

impl Load {
    pub fn by_call(self) -> impl Iterator<Item = (&'static str, Usage)> {
        let suspends = self.suspends.map(|usage| ("suspend", usage));
        [("lookup", self.lookups), ("resume", self.resumes)].into_iter().chain(suspends)
    }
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

    /// From now on it looks for idle actors, if it manages any.
    pub fn start_sweeping(&self) {
        if self.manages_sleep() {
            start_sweeping(&self.parts);
        }
    }

    pub fn manages_sleep(&self) -> bool {
        self.parts.config.manages_sleep()
    }

    /// An actor's idle time if the backend gives none. `None` if it is not managed.
    pub fn idle(&self, actor: &ActorId) -> Option<Idle> {
        self.parts.config.policy(actor).idle
    }

    /// Notes that these actors have just been in use. `false` if the store may not know it.
    pub async fn report(&self, actors: Vec<ActorId>) -> bool {
        self.manages_sleep() && self.parts.records.report(actors).await
    }

    /// Goes on even if the future is dropped. With `force`, open requests are not waited for.
    pub async fn sleep(&self, actor: ActorId, force: bool, trigger: String) -> Result<Slept, Kept> {
        let (parts, (sender, result)) = (self.parts.clone(), oneshot::channel());
        let kind = if force { DrainKind::Abrupt } else { DrainKind::Forced };
        self.parts.spawn_work(async move {
            _ = sender.send(put_to_sleep(&parts, &actor, kind, &trigger).await);
        });
        result.await.unwrap_or_else(|_| Err(Kept::gave_way("the replica is shutting down")))
    }

    /// For an actor whose settings have changed.
    pub async fn reconsider(&self, actor: &ActorId) {
        self.parts.setbacks.forget_failed_starts(actor);
        review(&self.parts, actor).await;
    }

    /// For an actor that has stopped by itself.
    pub async fn note_exit(&self, actor: &ActorId, how: String) {
        let exit = Happening { error: Some(how), ..Happening::now(What::Exited) };
        self.parts.history.add(actor, exit).await;
        review(&self.parts, actor).await;
    }

    /// Those that are awake, and those whose last start failed.
    pub fn actors_of_note(&self) -> Vec<ActorId> {
        [self.parts.records.actors(), self.parts.setbacks.failed_actors()].concat()
    }

    /// `None` unless it is awake, and no wake or sleep is under way.
    pub async fn unused_for(&self, actor: &ActorId) -> Option<Duration> {
        let reading = self.parts.records.change(actor, &Change::Read).await.ok()?;
        let record =
            reading.record.filter(|record| record.phase == Phase::Awake && !reading.is_leased)?;
        Some(Duration::from_millis(reading.now.saturating_sub(record.used_at)))
    }

    /// Returns how long ago Rouse put the actor to sleep, if nothing shows that it has run since.
    pub async fn asleep_for(&self, actor: &ActorId) -> Option<Duration> {
        self.idle(actor)?;
        let reading = self.parts.records.change(actor, &Change::Read).await.ok()?;
        if reading.record.is_some() || reading.is_leased {
            return None;
        }
        let history = self.history(actor).await;
        let last = history.iter().rfind(|one| matches!(one.what, What::Slept | What::Woke))?;
        (last.what == What::Slept)
            .then(|| Duration::from_millis(unix_millis().saturating_sub(last.at_ms)))
    }

    /// Returns why the actor must not be put to sleep, if the backend knows of a reason.
    pub fn stop_hazard(&self, actor: &ActorId) -> Option<String> {
        self.parts.outside.backend.stop_hazard(actor)
    }

    /// Oldest first.
    pub async fn history(&self, actor: &ActorId) -> Vec<Happening> {
        self.parts.history.of(actor).await
    }

    /// The last few that this replica has woken, put to sleep, or failed to.
    pub fn recent_actors(&self) -> Vec<ActorId> {
        self.parts.history.recent()
    }

    /// On all replicas, as this one last heard.
    pub fn actors_awake(&self) -> usize {
        self.parts.records.awake()
    }

    /// What requests for this actor are waiting on, here or on the replica that holds its lease.
    pub async fn peek(&self, actor: &ActorId) -> Reason {
        let here = self.flights.obstacle(&actor.clone().into());
        if let Some(reason) = here.or_else(|| Some(self.parts.obstacle(actor)?.reason)) {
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
        let Parts { lookups, resume_slots, turns, .. } = &*self.parts;
        let suspends = self.manages_sleep().then(|| {
            let calls = turns.calls.usage();
            Usage { queued: calls.queued + turns.drains.usage().queued, ..calls }
        });
        Load { lookups: lookups.usage(), resumes: resume_slots.usage(), suspends }
    }

    /// Every actor that has a flight or a waiter here.
    pub fn flights(&self) -> Vec<FlightStatus> {
        let (mut statuses, mut waiters) = (self.flights.statuses(), self.waiters.by_actor());
        for status in &mut statuses {
            status.waiters = waiters.remove(&status.actor).map_or(0, |(count, _)| count);
        }
        statuses.extend(waiters.into_iter().map(|(actor, (waiters, age))| {
            let obstacle = self.parts.obstacle(&actor).unwrap_or(Obstacle::STARTING);
            FlightStatus { waiters, ..FlightStatus::pending(actor, age, obstacle) }
        }));
        statuses
    }
}
