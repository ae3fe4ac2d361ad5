//! One request's way to an answer, on its own deadline.

use std::{
    net::SocketAddr,
    ops::ControlFlow::{self, Break, Continue},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use rouse_proto::{Reason, v1::Mode};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{Instrument, field, info_span, warn};

use crate::{
    backend::{Failure, Fault},
    flight::{self, Flights, Passenger, Verdict},
    gate::Turn,
    history::{Happening, What},
    observer::Event,
    parts::Parts,
    ready::Hint,
    state::{ActorState, Found, Obstacle},
    waiters::{Seat, Waiters},
    wake::{Outcome, Wake},
};

/// A request whose first look at its actor takes longer than this is a waiter too.
const PROMPT: Duration = Duration::from_millis(100);
/// How long a wake goes on for a caller that will ask again.
const TIME_TO_COME_BACK: Duration = Duration::from_secs(5);

pub async fn serve(
    parts: &Arc<Parts>,
    flights: &Arc<Flights>,
    waiters: &Waiters,
    mut wake: Wake,
) -> Outcome {
    let span = info_span!(parent: None, "hold", actor = %wake.actor, reason = field::Empty);
    wake.trace = parts.outside.observer.enter(&wake.trace, &span);
    let arrived = Instant::now();
    wake.deadline -= reply_margin(wake.deadline - arrived);

    let wake = &wake;
    let mut request = Request {
        parts,
        flights,
        waiters,
        wake,
        arrived,
        seat: None,
        passenger: None,
        waited: false,
        known_ready: None,
        outcome: None,
    };
    let pursuit = {
        let pursuit = pin!(request.pursue().instrument(span.clone()));
        // Read while the request is still in its lookup's lane.
        timeout_at(wake.deadline, pursuit).await.map_err(|_| parts.obstacle(&wake.actor))
    };
    let outcome = pursuit.unwrap_or_else(|lookup| request.give_up(lookup));
    if let Outcome::Refused { reason, .. } = outcome {
        span.record("reason", reason.name());
    }
    request.outcome.insert(outcome).clone()
}

/// The reply has to reach Envoy before the deadline does, or its reason is lost.
fn reply_margin(hold: Duration) -> Duration {
    (hold / 40 + Duration::from_millis(20)).min(Duration::from_millis(100)).min(hold / 4)
}

struct Request<'a> {
    parts: &'a Arc<Parts>,
    flights: &'a Arc<Flights>,
    waiters: &'a Waiters,
    wake: &'a Wake,
    arrived: Instant,
    seat: Option<Seat<'a>>,
    passenger: Option<Passenger>,
    /// For a resume. A slow lookup does not count.
    waited: bool,
    known_ready: Option<SocketAddr>,
    outcome: Option<Outcome>,
}

impl Request<'_> {
    async fn pursue(&mut self) -> Outcome {
        let Wake { actor, mode, forget_failures, trace, .. } = self.wake;
        let endpoint = self.wake.endpoint();
        self.parts.finder.note_host(&endpoint, &self.parts.config.policy(actor).ready_check, trace);
        if *forget_failures {
            self.parts.setbacks.forget_failed_starts(actor);
        }
        // With no seat, the request's own look still serves an actor that runs.
        let may_wait =
            matches!(mode, Mode::Wait | Mode::IfAwake) && !self.parts.draining.is_cancelled();
        if may_wait && self.flights.contains(&endpoint) && self.take_seat() {
            self.passenger = self.flights.join_existing(&endpoint);
        }
        loop {
            let step = match &mut self.passenger {
                Some(passenger) => {
                    let verdict = passenger.verdict().await;
                    self.on_verdict(verdict)
                }
                None => self.look().await,
            };
            if let Break(outcome) = step {
                return outcome;
            }
        }
    }

    fn on_verdict(&mut self, verdict: Verdict) -> ControlFlow<Outcome> {
        let passenger = self.passenger.take();
        self.waited |= passenger.is_some_and(|passenger| passenger.has_waited());
        match verdict {
            Verdict::Awake(found) => self.on_awake(found),
            Verdict::Failed(reason) => Break(self.refuse(reason)),
            Verdict::Dropped => Break(Outcome::Draining),
        }
    }

    async fn look(&mut self) -> ControlFlow<Outcome> {
        match self.find_state().await? {
            Ok(ActorState::Awake(found)) => self.on_awake(found),
            Ok(state) => self.on_not_awake(state),
            Err(failure) => {
                if !matches!(failure.fault, Fault::NotFound | Fault::BadName) {
                    self.note_trouble((&failure).into());
                }
                Break(self.refuse(failure.reason()))
            }
        }
    }

    async fn find_state(&mut self) -> ControlFlow<Outcome, Result<ActorState, Failure>> {
        let Self { parts, flights, wake, known_ready, .. } = *self;
        let Wake { actor, deadline, trace, .. } = wake;
        let turn = if known_ready.is_some() { Turn::UnderWay } else { Turn::FirstTry };
        // Boxed, so that the many requests that wait in flights stay small.
        let mut find = Box::pin(async {
            let found = parts.look_up(actor, turn, Some(*deadline), trace).await?;
            let endpoint = wake.endpoint();
            let hint = match known_ready {
                Some(address) => Hint::ReadyAt(address),
                None if wake.failed_address.is_some() || flights.contains(&endpoint) => {
                    Hint::Doubtful
                }
                None if wake.unreplayable => Hint::OneTry,
                None => Hint::Replayable,
            };
            Ok(parts.state(&endpoint, found, hint, (wake.mode, wake.usage()), trace).await)
        });
        loop {
            if let Ok(state) = timeout(PROMPT, &mut find).await {
                return Continue(state);
            }
            let is_draining = parts.draining.is_cancelled();
            if self.take_seat() && !is_draining {
                if let Some(state) = parts.draining.run_until_cancelled(&mut find).await {
                    return Continue(state);
                }
            // A call that is only slow is waited for, so that no running actor is turned away.
            } else if parts.lookups.is_stuck(actor) {
                return Break(if is_draining {
                    Outcome::Draining
                } else {
                    self.refuse_for_lack_of_room()
                });
            }
        }
    }

    fn on_awake(&mut self, found: Found) -> ControlFlow<Outcome> {
        if let Some(Err(failure)) = self.wake.port.as_ref().map(|port| found.route.address_of(port))
        {
            if failure.fault != Fault::NotFound {
                warn!(actor = %self.wake.actor, cause = failure.cause, "a named port cannot be used");
            }
            return Break(self.refuse(failure.reason()));
        }
        let address = found.route.address;
        let has_leave = self.parts.config.policy(&self.wake.actor).idle.is_none()
            || found.pass.is_some_and(|pass| pass.serves(self.wake.usage()));
        if !has_leave || !found.serves(self.arrived, !self.wake.unreplayable) {
            self.known_ready = Some(address);
            return Continue(());
        }
        let (valid, usable) = found.terms();
        let [valid, usable] = [valid, usable].map(|end| Some(end? - self.arrived));
        Break(Outcome::Route {
            address,
            identity: found.route.identity,
            valid: valid.unwrap_or_default(),
            usable,
            waited: self.waited,
        })
    }

    fn on_not_awake(&mut self, state: ActorState) -> ControlFlow<Outcome> {
        let Self { parts, flights, wake: Wake { actor, mode, trace, .. }, .. } = *self;
        if matches!(mode, Mode::NoWake | Mode::IfAwake) {
            return Break(self.refuse(Reason::ActorAsleep));
        }
        if let Some(reason) = parts.setbacks.recent_failure(actor) {
            return Break(self.refuse(reason));
        }
        if parts.draining.is_cancelled() {
            return Break(Outcome::Draining);
        }

        let share = parts.spaces.share(actor);
        let launch = |flight| flight::launch(parts, flights, flight, state, trace);
        if *mode == Mode::Nudge {
            if flights.nudge(&self.wake.endpoint(), share, launch) {
                return Break(self.refuse(Reason::ResumeInProgress));
            }
        } else if self.take_seat()
            && let Some(passenger) = flights.join(&self.wake.endpoint(), share, launch)
        {
            (self.passenger, self.waited) = (Some(passenger), true);
            return Continue(());
        }
        Break(self.refuse_for_lack_of_room())
    }

    fn take_seat(&mut self) -> bool {
        if self.seat.is_none() {
            let (parts, actor) = (self.parts, &self.wake.actor);
            let most = parts.config.policy(actor).max_waiters;
            self.seat = self.waiters.seat(actor, parts.spaces.share(actor), most);
        }
        self.seat.is_some()
    }

    fn refuse_for_lack_of_room(&self) -> Outcome {
        let (actor, reason) = (&self.wake.actor, Reason::TooManyWaiters);
        warn!(%actor, %reason, "at the limit on waiters for the actor, its space or the replica");
        self.refuse(reason)
    }

    fn give_up(&mut self, lookup: Option<Obstacle>) -> Outcome {
        let Wake { actor, trace, .. } = self.wake;
        self.waited |= self.passenger.is_some();
        let obstacle = self.passenger.as_ref().map(Passenger::obstacle);
        if let (None, Some(lookup)) = (obstacle, &lookup) {
            self.note_trouble(lookup.clone());
        }
        let reason = obstacle.unwrap_or_else(|| lookup.unwrap_or(Obstacle::STARTING).reason);
        if let Some(mut passenger) = self.passenger.take_if(|_| self.wake.comes_back) {
            let stay = async move { _ = timeout(TIME_TO_COME_BACK, passenger.verdict()).await };
            (self.parts.outside.spawn)(Box::pin(stay));
            return self.refuse(reason);
        }
        warn!(%actor, %reason, request_id = trace.request_id(), "a request reached its deadline");
        self.refuse(reason)
    }

    /// For a failure that no flight knows of.
    fn note_trouble(&self, obstacle: Obstacle) {
        let (parts, actor) = (self.parts.clone(), self.wake.actor.clone());
        if !parts.history.has_room_for_trouble(&actor) {
            return;
        }
        let is_broken = obstacle.reason == Reason::ActorFailed;
        let trouble = Happening::for_request(What::WakeFailed, &self.wake.trace, Some(obstacle));
        if parts.lookups.is_real(&actor) || (is_broken && parts.history.has_room_for_stranger()) {
            self.parts.spawn_work(async move { parts.history.add(&actor, trouble).await });
        } else {
            parts.history.add_here(&actor, trouble);
        }
    }

    fn refuse(&self, reason: Reason) -> Outcome {
        Outcome::Refused { reason, waited: self.waited }
    }
}

impl Drop for Request<'_> {
    // Here, so that a request whose client has left is counted too.
    fn drop(&mut self) {
        let held = (self.waited || self.passenger.is_some()).then(|| self.arrived.elapsed());
        self.parts
            .outside
            .observer
            .record(Event::RequestEnded { outcome: self.outcome.take(), held });
    }
}
