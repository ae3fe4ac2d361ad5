//! Acquires the actor's lease, and resumes the actor under it, with retries. `task` calls
//! [`LeaseContender::wake`] once the actor has its room. If another has the lease,
//! the flight waits in `follower` and then comes back here.

use std::{
    pin::pin,
    time::{Duration, SystemTime},
};

use rouse_proto::{
    Backoff, Reason,
    timing::{LOOKUP_TRUSTED_FOR, ms},
};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{Span, info, info_span, warn};

use super::{
    call::{self, ResumeCall},
    context::{FLIGHTS_AT_FULL_PACE, FlightContext, FlightStep},
    follower::{FollowEnd, follow},
    handle::{Blocker, FlightResult, Role},
    needs::{has_shared_needs, needs_are_secure, wake_needs},
    recording::{self, PriorState, ResumeAttempt},
};
use crate::{
    backend::{Failure, Fault, Retry},
    config::OnStoreLoss,
    gate::{Permit, Priority},
    lease::{Acquisition, Lease, LeaseClaim, LeaseGuard, Notice, Purpose, StoreError, StoreResult},
    observer::{Event, Takeover},
    ready::ReadyHint,
    sleep::{SUSPEND_CUTOFF, suspend_call},
    state::{ActorState, Obstacle, TimedRoute},
    trace::Trace,
};

/// A resume call that lasts this long, and twice as long as the call before it, is taken to have
/// got past the last obstacle, which is then cleared.
const CALL_UNDER_WAY: Duration = Duration::from_secs(1);
/// A resume call may go on for this long after its actor has been seen ready. It is then cut off,
/// since there is no restore to lose.
const CALL_GRACE: Duration = Duration::from_secs(2);
/// A flight keeps its resume slot for this long during a lookup. A slower lookup may take any time,
/// so the flight gives the slot up meanwhile.
const SLOT_KEPT: Duration = Duration::from_millis(250);
/// A flight that may proceed without the store waits this long for it.
const STORE_WAIT: Duration = Duration::from_secs(1);
/// Resumes must stay locked out for this long before a suspend that was cut off is repeated.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

/// A lease that the flight holds or is asking for, with the span that covers that time.
struct HeldLease {
    guard: LeaseGuard,
    trace: Trace,
    _span: Span,
}

/// The part of a flight that competes for the lease and calls resume. It keeps the lease and the
/// call from one try to the next.
pub struct LeaseContender<'a> {
    cx: &'a FlightContext,
    retries: u32,
    /// Whether the next try has to back off first.
    is_retry: bool,
    held_lease: Option<Box<HeldLease>>,
    /// The resume call under way. It is kept here so that it outlives a step that is dropped.
    call: Option<ResumeCall>,
    /// The lease last followed, and why the flight stopped following it.
    last_followed: Option<Box<(Lease, Takeover)>>,
    /// The highest fencing token seen, so that tokens grow even if the store fails over to a slower
    /// clock.
    last_token: u64,
    last_attempt: Option<Box<ResumeAttempt>>,
    /// Since when resumes of a half-stopped actor have been refused as locked.
    locked_out_since: Option<Instant>,
    /// When the request arrived whose lookup found the actor asleep, and so began the flight. The first
    /// try for the lease clears this.
    first_look: Option<Instant>,
}

impl<'a> LeaseContender<'a> {
    /// Returns a contender that has not asked for the lease yet. `first_look` is when the
    /// request arrived whose lookup has found the actor asleep, if there is such a request.
    pub fn new(cx: &'a FlightContext, first_look: Option<Instant>) -> Self {
        Self {
            cx,
            retries: 0,
            is_retry: false,
            held_lease: None,
            call: None,
            last_followed: None,
            last_token: 0,
            last_attempt: None,
            locked_out_since: None,
            first_look,
        }
    }

    /// Resumes the actor or follows another's resume, again and again until the actor is waking or
    /// awake. Fails only for a reason that no retry can help.
    pub async fn wake(&mut self) -> FlightStep<ActorState> {
        loop {
            match self.try_to_wake().await? {
                ActorState::Asleep | ActorState::Stopping => {}
                state => return Ok(state),
            }
        }
    }

    /// Makes one try, which is a resume call or a wait for another holder. Returns the actor's
    /// state afterwards.
    async fn try_to_wake(&mut self) -> FlightStep<ActorState> {
        let (cx, first_look) = (self.cx, self.first_look.take());
        if self.is_retry {
            let pause = Backoff::CALLS.jittered(self.retries, &mut cx.replica.fork_rng());
            self.retries = self.retries.saturating_add(1);
            sleep(cx.paced(pause, FLIGHTS_AT_FULL_PACE)).await;
        }
        let put_off = cx.replica.cooldowns.resumes_put_off.until(&cx.flight.actor);
        if let Some((until, obstacle)) = put_off {
            cx.flight.set_obstacle(obstacle);
            sleep_until(until).await;
        }

        let slot = ask_for_slot(cx, Priority::FirstTry);
        // Following another holder takes no resume slot, so a follower must not queue for one.
        if slot.had_to_queue()
            && self.held_lease.is_none()
            && Box::pin(is_held_by_another(cx)).await
        {
            drop(slot);
            return Box::pin(self.follow()).await;
        }
        let slot = until_granted(cx, slot).await;
        let mut first_token = None;
        if self.held_lease.is_none() {
            // The flight's first lookup still stands if it is recent and nobody has given up the
            // lease since, because that is how any other holder's finished resume would show.
            let is_recent =
                || first_look.is_some_and(|time| time.elapsed() < ms(LOOKUP_TRUSTED_FOR));
            match Box::pin(self.acquire_lease(is_recent() && !has_shared_needs(cx))).await {
                Ok(Acquisition::GrantedWithToken(token)) if is_recent() => {
                    first_token = Some(token)
                }
                Ok(Acquisition::Granted | Acquisition::GrantedWithToken(_)) => {}
                Ok(Acquisition::Refused) => {
                    drop(slot);
                    return Box::pin(self.follow()).await;
                }
                Err(_) if proceeds_without_store(cx) => {}
                Err(_) => return self.try_again(),
            }
        }
        cx.flight.set_role(Role::Holder, Some(&cx.replica.config.node));
        match first_token {
            Some(token) => Box::pin(self.resume(token, slot, false)).await,
            None => Box::pin(self.attempt(slot)).await,
        }
    }

    /// Ends the flight's resume call, releases its lease, and writes the result to the record and
    /// the history.
    pub async fn finish(mut self, result: FlightResult) {
        let (cx, attempt) = (self.cx, self.last_attempt.take());
        tokio::join!(biased; self.end_call_and_lease(&result), recording::record_result(cx, &result, attempt.as_deref(), cx.flight.role()));
    }

    /// Ends the call and the lease, in that order, so that no call is ever outside its lease.
    async fn end_call_and_lease(mut self, result: &FlightResult) {
        let actor = &self.cx.flight.actor;
        // A flight that was cancelled to make room has its call cut off at once.
        if let Some(call) = self.call.take()
            && matches!(result, FlightResult::Awake(_))
            && timeout(CALL_GRACE, call).await.is_err()
        {
            warn!(%actor, "cut off a resume call that still hung after its actor was ready");
        }
        let notice = match result {
            // `Done` would say that the actor's own address is ready, and only a named port has
            // been checked.
            FlightResult::Awake(_) if self.cx.flight.port.is_some() => Notice::Released,
            FlightResult::Awake(_) => Notice::Done,
            FlightResult::Failed(reason) => Notice::Reason(*reason),
            FlightResult::Dropped => Notice::Released,
        };
        if let Some(held_lease) = self.held_lease
            && let Err(error) = held_lease.guard.release(notice).await
        {
            warn!(%actor, cause = error.0, "cannot release the lease");
        }
    }

    fn try_again(&mut self) -> FlightStep<ActorState> {
        self.is_retry = true;
        Ok(ActorState::Asleep)
    }

    /// Follows the lease's holder until it has finished or gone, and returns the actor's state
    /// afterwards.
    async fn follow(&mut self) -> FlightStep<ActorState> {
        let cx = self.cx;
        self.last_followed = None;
        let ending = follow(cx, &mut self.last_token).await;
        if !matches!(ending, Ok(FollowEnd::Failed(_))) {
            cx.flight.set_role(Role::Pending, None);
        }
        self.is_retry = false;
        match ending {
            Ok(FollowEnd::Done) => {
                cx.flight.note_not_awake();
                let found = cx.look_up(Priority::UnderWay).await?;
                let address = found.as_ref().map(|found| found.route.address);
                let hint = address.map_or(ReadyHint::Doubtful, ReadyHint::ReadyAt);
                Ok(cx.assess(found, hint).await)
            }
            Ok(FollowEnd::Failed(reason)) => Err(reason),
            Ok(FollowEnd::Vacant(last_followed)) => {
                // A suspend always ends by releasing its lease, so that does not count as a
                // takeover.
                let is_takeover = |(lease, how): &(Lease, Takeover)| {
                    lease.purpose == Purpose::Wake || *how != Takeover::Handover
                };
                self.last_followed = last_followed.filter(is_takeover).map(Box::new);
                if self.absent_holder().is_some() {
                    return Ok(ActorState::Asleep);
                }
                cx.flight.note_not_awake();
                Ok(cx.assess(cx.look_up(Priority::UnderWay).await?, ReadyHint::Doubtful).await)
            }
            Ok(FollowEnd::Interrupted) | Err(_) => self.try_again(),
        }
    }

    fn absent_holder(&self) -> Option<Lease> {
        let (lease, how) = self.last_followed.as_deref()?;
        (*how == Takeover::Presence).then(|| lease.clone())
    }

    /// Asks the store for the lease, in place of an absent holder if there is one. With
    /// `wants_token`, it asks for the first attempt's token too.
    async fn acquire_lease(&mut self, wants_token: bool) -> StoreResult<Acquisition> {
        let (cx, absent, floor) = (self.cx, self.absent_holder(), self.last_token);
        let guard = &mut self.held_lease.insert(new_held_lease(cx)).guard;
        let acquire = async {
            if wants_token {
                return guard.acquire_and_begin(floor).await;
            }
            let is_granted = guard.acquire(absent.as_ref().map(|lease| &lease.version)).await?;
            Ok(if is_granted { Acquisition::Granted } else { Acquisition::Refused })
        };
        let acquired = ask_store(cx, acquire).await;
        match acquired {
            Ok(Acquisition::Granted | Acquisition::GrantedWithToken(_)) => {
                if let Some((lease, how)) = self.last_followed.take().as_deref() {
                    cx.replica.deps.observer.record(Event::Takeover(*how));
                    info!(actor = %cx.flight.actor, from = lease.node, how = how.name(), "took over a lease");
                }
            }
            Ok(Acquisition::Refused) => self.held_lease = None,
            Err(_) => self.give_up_lease(),
        }
        acquired
    }

    /// Releases the lease in the background, since the store may not be answering.
    fn give_up_lease(&mut self) {
        self.cx.flight.set_role(Role::Pending, None);
        if let Some(held_lease) = self.held_lease.take() {
            let release = async { drop(held_lease.guard.release(Notice::Released).await) };
            self.cx.replica.spawn_work(release);
        }
    }

    /// Makes one attempt as the holder: looks the actor up, and calls resume unless the actor runs
    /// already.
    async fn attempt(&mut self, slot: Permit) -> FlightStep<ActorState> {
        let cx = self.cx;
        let priority = if self.is_retry { Priority::Again } else { Priority::UnderWay };
        let mut lookup = pin!(cx.look_up(priority));
        let (found, mut slot) = match timeout(SLOT_KEPT, &mut lookup).await {
            Ok(found) => (found?, Some(slot)),
            Err(_) => {
                drop(slot);
                (lookup.await?, None)
            }
        };
        let waits_for_needs = found.is_none() && has_shared_needs(cx);
        if waits_for_needs {
            slot = None;
            Box::pin(wake_needs(cx)).await?;
        }
        if found.is_some() {
            slot = None;
            match cx.assess(found, ReadyHint::Doubtful).await {
                ActorState::Stopping => {}
                state => return Ok(state),
            }
        }
        let slot = match slot {
            Some(slot) => slot,
            None => until_granted(cx, ask_for_slot(cx, Priority::UnderWay)).await,
        };
        match self.mint_token().await {
            Ok(Some(token)) => self.resume(token, slot, waits_for_needs).await,
            Ok(None) => {
                self.give_up_lease();
                self.try_again()
            }
            Err(_) => self.try_again(),
        }
    }

    /// Records the attempt that has this token, calls resume, and returns the actor's state
    /// afterwards. With `waits_for_needs`, it first checks that no need is being put to sleep.
    async fn resume(
        &mut self,
        token: u64,
        slot: Permit,
        waits_for_needs: bool,
    ) -> FlightStep<ActorState> {
        let cx = self.cx;
        self.last_token = token;
        let prior =
            match ask_store(cx, recording::record_resume_call(cx, &mut self.last_token)).await {
                Ok(prior) => prior,
                Err(_) if proceeds_without_store(cx) => PriorState::Clear,
                Err(_) => return self.try_again(),
            };

        if waits_for_needs && !Box::pin(needs_are_secure(cx)).await {
            return self.try_again();
        }

        let _calling = cx.flight.begin_call();
        let result = self.call(token, slot).await;
        cx.flight.note_not_awake();
        let failure = match result {
            Ok(found) => {
                self.is_retry = true;
                if prior != PriorState::Clear {
                    recording::record_resumed(cx, token).await;
                }
                return Ok(cx.assess(Some(found), ReadyHint::Doubtful).await);
            }
            Err(failure) => failure,
        };
        let obstacle = Obstacle::from(&failure);
        match failure.retry() {
            // A resume that can never succeed will never confirm this actor. The actor runs, so it
            // is marked as confirmed and served anyway.
            Retry::Never if prior == PriorState::Unconfirmed => {
                recording::record_resumed(cx, token).await;
                return self.try_again();
            }
            Retry::Never => return Err(failure.reason()),
            Retry::Soon => {}
            Retry::After(time) => {
                cx.replica.cooldowns.resumes_put_off.note(&cx.flight.actor, time, obstacle.clone());
            }
        }
        cx.flight.set_obstacle(obstacle);
        if failure.fault == Fault::Locked && prior == (PriorState::HalfStopped { is_quiet: true }) {
            self.finish_stop().await;
        }
        self.try_again()
    }

    /// Repeats a suspend that was cut off, once resumes have been locked out for a while. Some
    /// backends resume nothing until that has been done.
    async fn finish_stop(&mut self) {
        if self.locked_out_since.get_or_insert_with(Instant::now).elapsed() >= REPEAT_AFTER
            && let Ok(Some(token)) = self.mint_token().await
        {
            (self.last_token, self.locked_out_since) = (token, None);
            let call = suspend_call(&self.cx.replica, &self.cx.flight.actor, token);
            let _ = timeout(SUSPEND_CUTOFF, call).await;
        }
    }

    /// Returns a new fencing token, or `None` if the lease is lost. A flight that proceeds without
    /// the store takes the token from this replica's clock.
    async fn mint_token(&mut self) -> StoreResult<Option<u64>> {
        if let Some(held_lease) = &self.held_lease {
            let minted = ask_store(self.cx, held_lease.guard.mint_token(self.last_token)).await;
            if minted.is_ok() || !proceeds_without_store(self.cx) {
                return minted;
            }
        }
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        Ok(Some(clock.max(self.last_token + 1)))
    }

    async fn call(&mut self, token: u64, slot: Permit) -> Result<TimedRoute, Failure> {
        let (cx, started) = (self.cx, Instant::now());
        let last_took = self.last_attempt.as_ref().and_then(|last| last.took).unwrap_or_default();
        let attempt = ResumeAttempt { token, started, took: None, failure: None };
        let attempt = self.last_attempt.insert(Box::new(attempt));
        let trace = self.held_lease.as_ref().map_or(&cx.trace, |held_lease| &held_lease.trace);
        let actor = cx.flight.actor.clone();
        let call = self.call.insert(call::resume(cx.replica.clone(), actor, token, slot, trace));
        let result = match timeout(CALL_UNDER_WAY.max(last_took * 2), &mut *call).await {
            Ok(result) => result,
            Err(_) => {
                cx.flight.set_obstacle(Obstacle::STARTING);
                call.await
            }
        };
        (attempt.took, attempt.failure) = (Some(started.elapsed()), result.clone().err());
        self.call = None;
        result
    }
}

fn new_held_lease(cx: &FlightContext) -> Box<HeldLease> {
    let (config, deps, actor) = (&cx.replica.config, &cx.replica.deps, &cx.flight.actor);
    let claim =
        LeaseClaim::new(actor.clone(), &config.node, config.lease_ttl, &mut cx.replica.fork_rng());
    let span = info_span!(parent: None, "lease", %actor, node = claim.node);
    let (store, spawn) = (deps.store.clone(), deps.spawn.clone());
    let guard = LeaseGuard::new(store, spawn, claim, cx.flight.reason_changes());
    Box::new(HeldLease { guard, trace: deps.observer.enter(&cx.trace, &span), _span: span })
}

fn ask_for_slot(cx: &FlightContext, priority: Priority) -> Permit {
    cx.replica.resume_slots.enter(cx.flight.share, priority, Instant::now())
}

async fn until_granted(cx: &FlightContext, mut slot: Permit) -> Permit {
    if slot.had_to_queue() {
        let cause = "queued behind the limit on concurrent resumes";
        cx.flight.block(Blocker::Queue, Obstacle::new(Reason::NoCapacity, cause));
        slot.until_granted().await;
        cx.flight.unblock(Blocker::Queue);
    }
    slot
}

async fn is_held_by_another(cx: &FlightContext) -> bool {
    let read = cx.replica.deps.store.read(&cx.flight.actor);
    matches!(ask_store(cx, read).await, Ok(Some(lease)) if !lease.holder_absent)
}

/// Runs a store operation, with a short timeout if the flight may proceed without the store.
async fn ask_store<T>(
    cx: &FlightContext,
    ask: impl Future<Output = StoreResult<T>>,
) -> StoreResult<T> {
    let limit = match cx.policy().on_store_loss {
        OnStoreLoss::Proceed => STORE_WAIT,
        OnStoreLoss::Wait => Duration::MAX,
    };
    let no_answer = |_| Err(StoreError("no answer".into()));
    cx.store(async { timeout(limit, ask).await.unwrap_or_else(no_answer) }).await
}

/// Returns whether the flight goes on after the store has failed, and if so stops naming the store
/// as its obstacle.
fn proceeds_without_store(cx: &FlightContext) -> bool {
    let proceeds = cx.policy().on_store_loss == OnStoreLoss::Proceed;
    if proceeds {
        cx.flight.unblock(Blocker::Store);
    }
    proceeds
}
