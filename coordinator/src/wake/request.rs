//! One request's way to an answer, on its own deadline.

use std::{net::SocketAddr, ops::ControlFlow, sync::Arc, time::Duration};

use rouse_proto::{Reason, v1::Mode};
use tokio::time::{Instant, timeout_at};
use tracing::{Instrument, field, info_span, warn};

use super::{
    Coordinator, Outcome, Wake,
    finder::Found,
    flight::{self, Start},
    flights::{Verdict, Waiter},
};
use crate::backoff::Backoff;

pub async fn serve(coordinator: &Arc<Coordinator>, mut wake: Wake) -> Outcome {
    let span = info_span!(parent: None, "hold", actor = %wake.actor, reason = field::Empty);
    wake.trace = wake.trace.enter(&span);
    let arrived = Instant::now();
    let answer_by = wake.deadline - reply_margin(wake.deadline.saturating_duration_since(arrived));

    let mut request = Request {
        coordinator,
        wake,
        arrived,
        waiter: None,
        waited: false,
        obstacle: Reason::BackendUnavailable,
        known_ready: None,
        outcome: None,
    };
    let pursuit = timeout_at(answer_by, request.pursue()).instrument(span.clone()).await;
    let outcome = pursuit.unwrap_or_else(|_| request.give_up());
    if let Outcome::Refused { reason, .. } = outcome {
        span.record("reason", reason.name());
    }
    *request.outcome.insert(outcome)
}

/// The reply has to reach Envoy before the deadline does, or its reason is lost.
fn reply_margin(hold: Duration) -> Duration {
    (hold / 40 + Duration::from_millis(20)).min(Duration::from_millis(100)).min(hold / 4)
}

struct Request<'a> {
    coordinator: &'a Arc<Coordinator>,
    wake: Wake,
    arrived: Instant,
    waiter: Option<Waiter>,
    waited: bool,
    /// What to blame at the deadline when it is in no flight.
    obstacle: Reason,
    known_ready: Option<SocketAddr>,
    outcome: Option<Outcome>,
}

impl Request<'_> {
    async fn pursue(&mut self) -> Outcome {
        if self.wake.mode == Mode::Wait && !self.coordinator.is_draining() {
            // If the flight is full or stuck, the lookup below still serves an actor that runs.
            self.waiter = self.coordinator.flights.join_existing(&self.wake.actor);
        }
        loop {
            let step = if self.waiter.is_some() { self.wait().await } else { self.look().await };
            if let ControlFlow::Break(outcome) = step {
                return outcome;
            }
        }
    }

    async fn wait(&mut self) -> ControlFlow<Outcome> {
        let Some(waiter) = &mut self.waiter else { return ControlFlow::Continue(()) };
        self.waited = true;
        let verdict = waiter.verdict().await;
        self.waiter = None;
        ControlFlow::Break(match verdict {
            Verdict::Running(found) if self.may_use(&found) => self.route(&found),
            Verdict::Running(found) => {
                self.known_ready = Some(found.route.address);
                return ControlFlow::Continue(());
            }
            Verdict::Failed(reason) => self.refuse(reason),
            Verdict::Dropped => Outcome::Draining,
        })
    }

    /// An address asked for before this request arrived may have changed hands since.
    fn may_use(&self, found: &Found) -> bool {
        let is_promised = !self.wake.unreplayable && !found.route.ttl.is_zero();
        !found.has_lapsed() && (found.asked >= self.arrived || is_promised)
    }

    async fn look(&mut self) -> ControlFlow<Outcome> {
        let start = match self.lookup().await? {
            Some(found) if self.is_ready(found.route.address).await => {
                if self.may_use(&found) {
                    return ControlFlow::Break(self.route(&found));
                }
                self.known_ready = Some(found.route.address);
                return ControlFlow::Continue(());
            }
            Some(_) => Start::Unready,
            None => Start::Asleep,
        };
        let Self { coordinator, wake, .. } = &*self;
        if wake.mode == Mode::NoWake {
            return ControlFlow::Break(self.refuse(Reason::ActorAsleep));
        }
        if coordinator.is_draining() {
            return ControlFlow::Break(Outcome::Draining);
        }

        let launch = |flight| flight::launch(coordinator, flight, start, &wake.trace);
        if wake.mode == Mode::Nudge {
            if coordinator.flights.nudge(&wake.actor, launch) {
                return ControlFlow::Break(self.refuse(Reason::ResumeInProgress));
            }
        } else if let Some(waiter) = coordinator.flights.join(&wake.actor, launch) {
            self.waiter = Some(waiter);
            return ControlFlow::Continue(());
        }
        warn!(actor = %wake.actor, reason = %Reason::TooManyWaiters, "at --max-waiters or --max-waiters-per-actor");
        ControlFlow::Break(self.refuse(Reason::TooManyWaiters))
    }

    async fn lookup(&mut self) -> ControlFlow<Outcome, Option<Found>> {
        let mut backoff = None;
        loop {
            match self.coordinator.finder.lookup(&self.wake.actor, &self.wake.trace).await {
                Ok(found) => return ControlFlow::Continue(found),
                Err(failure) if !failure.reason.is_transient() => {
                    return ControlFlow::Break(self.refuse(failure.reason));
                }
                Err(_) if self.coordinator.is_draining() => {
                    return ControlFlow::Break(Outcome::Draining);
                }
                Err(failure) => self.obstacle = failure.reason,
            }
            backoff
                .get_or_insert_with(|| Backoff::retries(self.coordinator.fork_rng()))
                .pause()
                .await;
        }
    }

    /// A running actor is taken to be ready if a replay would put a wrong guess right.
    async fn is_ready(&mut self, address: SocketAddr) -> bool {
        let (finder, actor) = (&self.coordinator.finder, &self.wake.actor);
        let may_guess = finder.unready_refuses && !self.wake.unreplayable;
        let in_doubt = match self.known_ready {
            Some(ready) => ready != address,
            None => {
                self.wake.failed_address.is_some()
                    || (!may_guess && !finder.was_just_ready(actor, address))
                    || self.coordinator.flights.contains(actor)
            }
        };
        if !in_doubt {
            return true;
        }
        self.obstacle = Reason::ResumeInProgress;
        finder.probe(actor, address).await.is_ok()
    }

    fn give_up(&self) -> Outcome {
        let reason = self.waiter.as_ref().map_or(self.obstacle, Waiter::obstacle);
        let (actor, request_id) = (&self.wake.actor, self.wake.trace.request_id());
        warn!(%actor, %reason, request_id, "a request reached its deadline");
        self.refuse(reason)
    }

    fn route(&self, found: &Found) -> Outcome {
        let valid = match found.route.ttl {
            Duration::ZERO => Duration::ZERO,
            _ => found.valid_until().saturating_duration_since(self.arrived),
        };
        Outcome::Route { address: found.route.address, valid, waited: self.waited }
    }

    fn refuse(&self, reason: Reason) -> Outcome {
        Outcome::Refused { reason, waited: self.waited }
    }
}

impl Drop for Request<'_> {
    // Here, so that a request whose client has left is counted too.
    fn drop(&mut self) {
        self.coordinator
            .metrics
            .count_wake(self.outcome, self.waited.then(|| self.arrived.elapsed()));
    }
}
