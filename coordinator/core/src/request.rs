//! Takes one request from its arrival to its outcome, within its own deadline.
//!
//! `Coordinator::wake` calls [`serve`]. The request looks its actor up through `replica`, and gets
//! a route at once if the actor is awake. Otherwise it joins the actor's flight and waits for the
//! result.

use std::{
    net::SocketAddr,
    ops::ControlFlow::{self, Break, Continue},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use rouse_proto::{
    Reason,
    timing::{self, ms},
    v1::Mode,
};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{Instrument, field, info_span, warn};

use crate::{
    backend::{Failure, Fault},
    config::Policy,
    flight::{self, FlightResult, FlightWaiter, Flights, WaiterKind},
    gate::Priority,
    history::{HistoryEntry, HistoryKind},
    observer::Event,
    ready::{ReadyCheck, ReadyHint},
    replica::ReplicaState,
    state::{ActorState, Obstacle, RouteUse, TimedRoute},
    waiters::WaiterSlot,
    wake::{Outcome, Wake},
};

/// A request whose first look at its actor takes longer than this counts as a waiter, although it
/// has joined no flight.
const COUNTS_AS_WAITER_AFTER: Duration = Duration::from_millis(100);

/// Returns the outcome of one request, shortly before its deadline at the latest.
pub async fn serve(replica: &Arc<ReplicaState>, flights: &Arc<Flights>, mut wake: Wake) -> Outcome {
    let span = info_span!(parent: None, "hold", actor = %wake.actor, reason = field::Empty);
    wake.trace = replica.deps.observer.enter(&wake.trace, &span);
    let arrived = Instant::now();
    wake.deadline -= reply_margin(wake.deadline - arrived);
    let is_browser = wake.comes_back;
    wake.comes_back |= matches!(wake.mode, Mode::TunnelData | Mode::TunnelControl);
    wake.mode = allowed_mode(&wake, &replica.config.policy(&wake.actor));

    let wake = &wake;
    let mut request = HeldRequest {
        replica,
        flights,
        wake,
        arrived,
        is_browser,
        slot: None,
        waiter: None,
        waited: false,
        known_ready: None,
        outcome: None,
    };
    let resolution = {
        let resolution = pin!(request.resolve().instrument(span.clone()));
        // The obstacle is read before the future is dropped, while the request still counts as a
        // caller of its lookup.
        timeout_at(wake.deadline, resolution).await.map_err(|_| replica.obstacle(&wake.actor))
    };
    let outcome = resolution.unwrap_or_else(|lookup| request.give_up(lookup));
    if let Outcome::Refused { reason, .. } = outcome {
        span.record("reason", reason.name());
    }
    request.outcome.insert(outcome).clone()
}

/// Returns the mode that the call is served in, which starts no resume if the actor's policy allows
/// this call none. The result is never `TunnelData`.
fn allowed_mode(wake: &Wake, policy: &Policy) -> Mode {
    let may_resume = wake.is_by_hand || !policy.wakes_only_by_hand;
    // A resume does nothing for a tunnel that the sleep has closed.
    let tunnel_may_resume = may_resume && !policy.sleep_closes_connections;
    match wake.mode {
        Mode::TunnelData if tunnel_may_resume => Mode::Wait,
        Mode::TunnelControl if tunnel_may_resume => Mode::TunnelControl,
        Mode::NoWake | Mode::TunnelControl => Mode::NoWake,
        mode @ (Mode::Wait | Mode::Nudge) if may_resume => mode,
        Mode::Wait | Mode::Nudge | Mode::IfAwake | Mode::TunnelData => Mode::IfAwake,
    }
}

/// Returns how long before its deadline a request is answered. The reply has to reach Envoy before
/// the deadline, or its reason is lost.
fn reply_margin(hold: Duration) -> Duration {
    (hold / 40 + Duration::from_millis(20)).min(Duration::from_millis(100)).min(hold / 4)
}

/// The state of one request while the core works on it.
struct HeldRequest<'a> {
    replica: &'a Arc<ReplicaState>,
    flights: &'a Arc<Flights>,
    wake: &'a Wake,
    arrived: Instant,
    /// Whether the request is a browser's, which is shown the waiting page.
    is_browser: bool,
    /// The request's part of the waiter limits, once it counts as a waiter.
    slot: Option<WaiterSlot<'a>>,
    /// The request's place in a flight, while it waits for one.
    waiter: Option<FlightWaiter>,
    /// Whether the request has waited for a resume. A slow lookup does not count.
    waited: bool,
    /// The address at which the actor was ready, if the request could not use that route and has to
    /// look again.
    known_ready: Option<SocketAddr>,
    /// The outcome, which is kept so that `drop` can report it.
    outcome: Option<Outcome>,
}

impl HeldRequest<'_> {
    /// Alternates between looking at the actor and waiting for its flight, until there is an
    /// outcome. The caller enforces the deadline.
    async fn resolve(&mut self) -> Outcome {
        let Wake { actor, mode, is_by_hand, trace, .. } = self.wake;
        if flight::has_need_in_maintenance(self.replica, actor) {
            return self.refuse(Reason::ActorAsleep);
        }
        let endpoint = self.wake.endpoint();
        let policy = self.replica.config.policy(actor);
        self.replica.probes.note_host(&endpoint, &policy.ready_check, trace);
        if *is_by_hand {
            self.replica.cooldowns.forget_failed_starts(actor);
        }
        // A request that gets no waiter slot looks for itself, so it is still served if the actor
        // runs.
        let may_wait = matches!(mode, Mode::Wait | Mode::IfAwake | Mode::TunnelControl)
            && !self.replica.draining.is_cancelled();
        if may_wait && self.flights.contains(&endpoint) && self.take_slot() {
            self.waiter = self.flights.join_existing(&endpoint, self.waiter_kind());
        }
        loop {
            let step = match &mut self.waiter {
                Some(waiter) => {
                    let result = waiter.result().await;
                    self.on_result(result)
                }
                None => self.look().await,
            };
            if let Break(outcome) = step {
                return outcome;
            }
        }
    }

    fn on_result(&mut self, result: FlightResult) -> ControlFlow<Outcome> {
        let waiter = self.waiter.take();
        self.waited |= waiter.is_some_and(|waiter| waiter.has_waited());
        match result {
            FlightResult::Awake(found) => self.on_awake(found),
            FlightResult::Failed(reason) => Break(self.refuse(reason)),
            FlightResult::Dropped if self.replica.draining.is_cancelled() => {
                Break(Outcome::Draining)
            }
            // The flight was cancelled to make room just as this request joined it.
            FlightResult::Dropped => Continue(()),
        }
    }

    async fn look(&mut self) -> ControlFlow<Outcome> {
        match self.find_state().await? {
            Ok(ActorState::Awake(found)) => self.on_awake(found),
            Ok(state) => self.on_not_awake(state),
            Err(failure) => {
                if !matches!(failure.fault, Fault::NotFound | Fault::BadName) {
                    self.record_failure((&failure).into());
                }
                Break(self.refuse(failure.reason()))
            }
        }
    }

    /// Looks the actor up and works out its state. If that is slow, the request takes a waiter
    /// slot. Breaks if the lookup is stuck and the request has no slot or the replica is shutting
    /// down.
    async fn find_state(&mut self) -> ControlFlow<Outcome, Result<ActorState, Failure>> {
        let Self { replica, flights, wake, known_ready, .. } = *self;
        let Wake { actor, deadline, trace, .. } = wake;
        let priority = if known_ready.is_some() { Priority::UnderWay } else { Priority::FirstTry };
        // The future is boxed, so that the many requests that wait in flights stay small.
        let mut find = Box::pin(async {
            let found = replica.look_up(actor, priority, Some(*deadline), trace).await?;
            let endpoint = wake.endpoint();
            let hint = match known_ready {
                Some(address) => ReadyHint::ReadyAt(address),
                None if wake.failed_address.is_some() || flights.contains(&endpoint) => {
                    ReadyHint::Doubtful
                }
                None if wake.unreplayable => ReadyHint::OneTry,
                None => ReadyHint::Replayable,
            };
            Ok(replica.assess(&endpoint, found, hint, wake.mode, trace).await)
        });
        loop {
            if let Ok(state) = timeout(COUNTS_AS_WAITER_AFTER, &mut find).await {
                return Continue(state);
            }
            let is_draining = replica.draining.is_cancelled();
            if self.take_slot() && !is_draining {
                if let Some(state) = replica.draining.run_until_cancelled(&mut find).await {
                    return Continue(state);
                }
            // A lookup that is only slow is waited for, so that no running actor is turned away.
            } else if replica.gate(actor).is_stuck(actor) {
                if is_draining {
                    return Break(Outcome::Draining);
                }
                return Break(self.refuse_at_waiter_limit());
            }
        }
    }

    /// Turns a route into the request's outcome, or continues if this request may not use that
    /// route and has to look again.
    fn on_awake(&mut self, found: TimedRoute) -> ControlFlow<Outcome> {
        if let Some(Err(failure)) = self.wake.port.as_ref().map(|port| found.route.address_of(port))
        {
            if failure.fault != Fault::NotFound {
                warn!(actor = %self.wake.actor, cause = failure.cause, "a named port cannot be used");
            }
            return Break(self.refuse(failure.reason()));
        }
        let address = found.route.address;
        let is_granted = self.replica.config.policy(&self.wake.actor).idle.is_none()
            || found.grant.is_some_and(|grant| grant.serves(RouteUse::of(self.wake.mode)));
        // A control frame has been sent already, so only a later lookup shows that it was received.
        let may_be_older = !self.wake.unreplayable && self.wake.mode != Mode::TunnelControl;
        if !is_granted || !found.serves(self.arrived, may_be_older) {
            self.known_ready = Some(address);
            return Continue(());
        }
        let (cache_for, send_within) = found.terms();
        let [mut cache_for, mut send_within] =
            [cache_for, send_within].map(|end| Some(end? - self.arrived));
        // A passive request that may not cache its route delays no suspend, so its worker has
        // nothing to release.
        let is_passive = RouteUse::of(self.wake.mode) != RouteUse::Ordinary;
        let mut is_recallable = self.replica.config.is_only_replica
            && send_within.is_some()
            && !(is_passive && cache_for.is_none());
        if is_recallable && !self.replica.route_users.add(&self.wake.actor, self.wake.caller) {
            if !is_passive {
                self.known_ready = Some(address);
                return Continue(());
            }
            (send_within, cache_for, is_recallable) = (cache_for, None, false);
        }
        flight::restore_needs(self.replica, self.flights, &self.wake.actor);
        let policy = self.replica.config.policy(&self.wake.actor);
        let ready_path = match found.route.ready_check.as_ref().unwrap_or(&policy.ready_check) {
            ReadyCheck::Http(path) => Some(path.clone()),
            _ => None,
        };
        Break(Outcome::Route {
            address,
            pool: found.route.pools.get(&self.wake.port).cloned(),
            identity: found.route.identity,
            cache_for: cache_for.unwrap_or_default(),
            send_within,
            is_recallable,
            waited: self.waited,
            since_wake: self.replica.time_since_wake(&self.wake.endpoint()),
            ready_path,
        })
    }

    /// Refuses the request, or starts or joins the actor's flight, as the request's mode says.
    fn on_not_awake(&mut self, state: ActorState) -> ControlFlow<Outcome> {
        let Self { replica, flights, arrived, wake: Wake { actor, mode, trace, .. }, .. } = *self;
        replica.last_down.note(&self.wake.endpoint());
        if matches!(mode, Mode::NoWake | Mode::IfAwake) {
            return Break(self.refuse(Reason::ActorAsleep));
        }
        if let Some(reason) = replica.cooldowns.recent_failure(actor) {
            return Break(self.refuse(reason));
        }
        if replica.draining.is_cancelled() {
            return Break(Outcome::Draining);
        }

        let share = replica.spaces.share(actor);
        let launch = |flight| flight::launch(replica, flights, flight, state, Some(arrived), trace);
        if *mode == Mode::Nudge {
            if flights.nudge(&self.wake.endpoint(), share, launch) {
                return Break(self.refuse(Reason::ResumeInProgress));
            }
        } else if self.take_slot()
            && let Some(waiter) =
                flights.join(&self.wake.endpoint(), share, self.waiter_kind(), launch)
        {
            (self.waiter, self.waited) = (Some(waiter), true);
            return Continue(());
        }
        Break(self.refuse_at_waiter_limit())
    }

    fn waiter_kind(&self) -> WaiterKind {
        match self.wake.mode {
            Mode::TunnelControl => WaiterKind::ControlFrame,
            _ if self.is_browser => WaiterKind::Browser,
            _ => WaiterKind::Request,
        }
    }

    /// Counts the request as a waiter, unless it is one already. Returns `false` at a limit.
    fn take_slot(&mut self) -> bool {
        if self.slot.is_none() {
            let (replica, actor) = (self.replica, &self.wake.actor);
            let most = replica.config.policy(actor).max_waiters;
            self.slot = replica.waiters.slot(actor, replica.spaces.share(actor), most);
        }
        self.slot.is_some()
    }

    fn refuse_at_waiter_limit(&self) -> Outcome {
        let (actor, reason) = (&self.wake.actor, Reason::TooManyWaiters);
        warn!(%actor, %reason, "at the limit on waiters for the actor, its space or the replica");
        self.refuse(reason)
    }

    /// Refuses a request that has reached its deadline. The reason is its flight's obstacle, or
    /// `lookup` if it has no flight.
    fn give_up(&mut self, lookup: Option<Obstacle>) -> Outcome {
        let Wake { actor, trace, .. } = self.wake;
        self.waited |= self.waiter.is_some();
        let obstacle = self.waiter.as_ref().map(FlightWaiter::obstacle);
        if let (None, Some(lookup)) = (obstacle, &lookup) {
            self.record_failure(lookup.clone());
        }
        let reason = obstacle.unwrap_or_else(|| lookup.unwrap_or(Obstacle::STARTING).reason);
        if let Some(mut waiter) = self.waiter.take_if(|_| self.wake.comes_back) {
            let limit = ms(timing::BROWSER_RETURNS_WITHIN);
            let stay = async move { _ = timeout(limit, waiter.result()).await };
            (self.replica.deps.spawn)(Box::pin(stay));
            return self.refuse(reason);
        }
        warn!(%actor, %reason, request_id = trace.request_id(), "a request reached its deadline");
        self.refuse(reason)
    }

    /// Adds a failure that no flight knows of to the actor's history, at a limited rate.
    fn record_failure(&self, obstacle: Obstacle) {
        let (replica, actor) = (self.replica.clone(), self.wake.actor.clone());
        if !replica.history.allow_failure_entry(&actor) {
            return;
        }
        let is_broken = obstacle.reason == Reason::ActorFailed;
        let entry =
            HistoryEntry::for_request(HistoryKind::WakeFailed, &self.wake.trace, Some(obstacle));
        if replica.gate(&actor).is_real(&actor)
            || (is_broken && replica.history.allow_unknown_name_entry())
        {
            self.replica.spawn_work(async move { replica.history.add(&actor, entry).await });
        } else {
            replica.history.add_here(&actor, entry);
        }
    }

    fn refuse(&self, reason: Reason) -> Outcome {
        Outcome::Refused { reason, waited: self.waited }
    }
}

impl Drop for HeldRequest<'_> {
    // The event is recorded on drop, so that a request whose client has left is counted too.
    fn drop(&mut self) {
        let held = (self.waited || self.waiter.is_some()).then(|| self.arrived.elapsed());
        let outcome = self.outcome.take();
        self.replica.deps.observer.record(Event::RequestEnded { outcome, held });
    }
}
