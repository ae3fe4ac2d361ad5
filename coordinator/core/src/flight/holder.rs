//! Bidding for the lease, and resuming the actor under it.

use std::{
    pin::pin,
    time::{Duration, SystemTime},
};

use rouse_proto::Reason;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{Span, info, info_span, warn};

use super::{
    call::{self, ResumeCall},
    context::{Context, FLIGHTS_AT_FULL_PACE, Step},
    follower::{Ending, follow},
    ledger::{self, Attempt, Ground},
    record::{Blocker, Role, Verdict},
};
use crate::{
    backend::{Failure, Fault, Retry},
    backoff::Backoff,
    config::OnStoreLoss,
    gate::{Place, Turn},
    lease::{Claim, Lease, LeaseGuard, Notice, Purpose, StoreError, StoreResult},
    observer::{Event, Takeover},
    ready::Hint,
    sleep::{CALL_PATIENCE, suspend_call},
    state::{ActorState, Found, Obstacle},
    wake::Trace,
};

/// A call that lasts this long, and twice as long as the last, has got past the last obstacle.
const CALL_UNDER_WAY: Duration = Duration::from_secs(1);
/// For a call whose actor has been seen ready. There is then no restore to lose.
const CALL_GRACE: Duration = Duration::from_secs(2);
/// A lookup that takes longer may take any time, so its flight gives the slot up meanwhile.
const SLOT_KEPT: Duration = Duration::from_millis(250);
/// How long a flight that may proceed without the store waits for it.
const STORE_PATIENCE: Duration = Duration::from_secs(1);
/// How long resumes must stay locked out before a suspend that was cut off is repeated.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

/// One spell of holding a lease.
struct Tenure {
    guard: LeaseGuard,
    trace: Trace,
    _span: Span,
}

/// What a flight keeps from one try to the next.
pub struct Bidder<'a> {
    cx: &'a Context,
    backoff: Backoff,
    is_retry: bool,
    tenure: Option<Box<Tenure>>,
    call: Option<ResumeCall>,
    /// The lease last followed, and why the flight stopped following it.
    passed: Option<Box<(Lease, Takeover)>>,
    /// The highest seen, so that tokens grow even if the store fails over to a slower clock.
    last_token: u64,
    last_attempt: Option<Box<Attempt>>,
    locked_out_since: Option<Instant>,
}

impl<'a> Bidder<'a> {
    pub fn new(cx: &'a Context) -> Self {
        Self {
            cx,
            backoff: Backoff::retries(cx.parts.fork_rng()),
            is_retry: false,
            tenure: None,
            call: None,
            passed: None,
            last_token: 0,
            last_attempt: None,
            locked_out_since: None,
        }
    }

    /// Tries until the actor is no longer asleep.
    pub async fn wake(&mut self) -> Step<ActorState> {
        loop {
            match self.try_to_wake().await? {
                ActorState::Asleep | ActorState::Stopping => {}
                state => return Ok(state),
            }
        }
    }

    /// One try: a resume call of its own, or following another's. Returns the state after it.
    async fn try_to_wake(&mut self) -> Step<ActorState> {
        let cx = self.cx;
        if self.is_retry {
            sleep(cx.paced(self.backoff.next_pause(), FLIGHTS_AT_FULL_PACE)).await;
        }
        if let Some((until, obstacle)) = cx.parts.setbacks.resumes_put_off.until(&cx.flight.actor) {
            cx.flight.set_obstacle(obstacle);
            sleep_until(until).await;
        }

        let slot = ask_for_slot(cx, Turn::FirstTry);
        // Following takes no slot, so it must not queue for one.
        if slot.had_to_queue() && self.tenure.is_none() && Box::pin(is_held_by_another(cx)).await {
            drop(slot);
            return Box::pin(self.follow()).await;
        }
        let slot = until_granted(cx, slot).await;
        if self.tenure.is_none() {
            match Box::pin(self.bid()).await {
                Ok(true) => {}
                Ok(false) => {
                    drop(slot);
                    return Box::pin(self.follow()).await;
                }
                Err(_) if proceeds_without_store(cx) => {}
                Err(_) => return self.try_again(),
            }
        }
        cx.flight.set_role(Role::Holder, Some(&cx.parts.config.node));
        Box::pin(self.attempt(slot)).await
    }

    pub async fn wind_up(mut self, verdict: Verdict) {
        let (cx, attempt) = (self.cx, self.last_attempt.take());
        tokio::join!(biased; self.let_go(&verdict), ledger::conclude(cx, &verdict, attempt.as_deref(), cx.flight.role()));
    }

    /// Ends the call and the lease, in that order, so that no call is ever outside its lease.
    async fn let_go(mut self, verdict: &Verdict) {
        let actor = &self.cx.flight.actor;
        if let Some(call) = self.call.take()
            && timeout(CALL_GRACE, call).await.is_err()
        {
            warn!(%actor, "cut off a resume call that still hung after its actor was ready");
        }
        let notice = match verdict {
            // `Done` says that the actor's own address is ready.
            Verdict::Awake(_) if self.cx.flight.port.is_some() => Notice::Released,
            Verdict::Awake(_) => Notice::Done,
            Verdict::Failed(reason) => Notice::Reason(*reason),
            Verdict::Dropped => Notice::Released,
        };
        if let Some(tenure) = self.tenure
            && let Err(error) = tenure.guard.release(notice).await
        {
            warn!(%actor, cause = error.0, "cannot release the lease");
        }
    }

    fn try_again(&mut self) -> Step<ActorState> {
        self.is_retry = true;
        Ok(ActorState::Asleep)
    }

    async fn follow(&mut self) -> Step<ActorState> {
        let cx = self.cx;
        self.passed = None;
        let ending = follow(cx, &mut self.last_token).await;
        if !matches!(ending, Ok(Ending::Failed(_))) {
            cx.flight.set_role(Role::Pending, None);
        }
        self.is_retry = false;
        match ending {
            Ok(Ending::Done) => {
                cx.flight.note_not_awake();
                let found = cx.look_up(Turn::UnderWay).await?;
                let hint = found
                    .as_ref()
                    .map_or(Hint::Doubtful, |found| Hint::ReadyAt(found.route.address));
                Ok(cx.state(found, hint).await)
            }
            Ok(Ending::Failed(reason)) => Err(reason),
            Ok(Ending::Vacant(passed)) => {
                // A suspend always ends so.
                let is_takeover = |(lease, how): &(Lease, Takeover)| {
                    lease.purpose == Purpose::Wake || *how != Takeover::Handover
                };
                self.passed = passed.filter(is_takeover).map(Box::new);
                if self.absent_holder().is_some() {
                    return Ok(ActorState::Asleep);
                }
                cx.flight.note_not_awake();
                Ok(cx.state(cx.look_up(Turn::UnderWay).await?, Hint::Doubtful).await)
            }
            Ok(Ending::Interrupted) | Err(_) => self.try_again(),
        }
    }

    fn absent_holder(&self) -> Option<Lease> {
        let (lease, how) = self.passed.as_deref()?;
        (*how == Takeover::Presence).then(|| lease.clone())
    }

    async fn bid(&mut self) -> StoreResult<bool> {
        let (cx, absent) = (self.cx, self.absent_holder());
        let guard = &mut self.tenure.insert(new_tenure(cx)).guard;
        let acquired = ask_store(cx, guard.acquire(absent.as_ref().map(|l| &l.version))).await;
        match acquired {
            Ok(true) => {
                if let Some((lease, how)) = self.passed.take().map(|passed| *passed) {
                    cx.parts.outside.observer.record(Event::Takeover(how));
                    info!(actor = %cx.flight.actor, from = lease.node, how = how.name(), "took over a lease");
                }
            }
            Ok(false) => self.tenure = None,
            Err(_) => self.give_up_lease(),
        }
        acquired
    }

    /// In the background, since the store may not be answering.
    fn give_up_lease(&mut self) {
        self.cx.flight.set_role(Role::Pending, None);
        if let Some(tenure) = self.tenure.take() {
            self.cx.parts.spawn_work(async { drop(tenure.guard.release(Notice::Released).await) });
        }
    }

    async fn attempt(&mut self, slot: Place) -> Step<ActorState> {
        let cx = self.cx;
        let turn = if self.is_retry { Turn::Again } else { Turn::UnderWay };
        let mut lookup = pin!(cx.look_up(turn));
        let (found, mut slot) = match timeout(SLOT_KEPT, &mut lookup).await {
            Ok(found) => (found?, Some(slot)),
            Err(_) => {
                drop(slot);
                (lookup.await?, None)
            }
        };
        if found.is_some() {
            slot = None;
            match cx.state(found, Hint::Doubtful).await {
                ActorState::Stopping => {}
                state => return Ok(state),
            }
        }
        let slot = match slot {
            Some(slot) => slot,
            None => until_granted(cx, ask_for_slot(cx, Turn::UnderWay)).await,
        };
        self.last_token = match self.mint_token().await {
            Ok(Some(token)) => token,
            Ok(None) => {
                self.give_up_lease();
                return self.try_again();
            }
            Err(_) => return self.try_again(),
        };

        let token = self.last_token;
        let ground = match ask_store(cx, ledger::announce(cx, &mut self.last_token)).await {
            Ok(ground) => ground,
            Err(_) if proceeds_without_store(cx) => Ground::Clear,
            Err(_) => return self.try_again(),
        };

        let _calling = cx.flight.begin_call();
        let result = self.call(token, slot).await;
        cx.flight.note_not_awake();
        let failure = match result {
            Ok(found) => {
                self.is_retry = true;
                if ground != Ground::Clear {
                    ledger::note_resumed(cx, token).await;
                }
                return Ok(cx.state(Some(found), Hint::Doubtful).await);
            }
            Err(failure) => failure,
        };
        match failure.retry() {
            // No resume will ever confirm this actor, which is no reason to stop serving it.
            Retry::Never if ground == Ground::Unconfirmed => {
                ledger::note_resumed(cx, token).await;
                return self.try_again();
            }
            Retry::Never => return Err(failure.reason()),
            Retry::Soon => {}
            Retry::After(time) => {
                cx.parts.setbacks.resumes_put_off.note(&cx.flight.actor, time, (&failure).into());
            }
        }
        cx.flight.set_obstacle((&failure).into());
        if failure.fault == Fault::Locked && ground == (Ground::HalfStopped { is_quiet: true }) {
            self.finish_stop().await;
        }
        self.try_again()
    }

    /// Some backends resume nothing until a suspend that was cut off has been repeated.
    async fn finish_stop(&mut self) {
        if self.locked_out_since.get_or_insert_with(Instant::now).elapsed() >= REPEAT_AFTER
            && let Ok(Some(token)) = self.mint_token().await
        {
            (self.last_token, self.locked_out_since) = (token, None);
            let call = suspend_call(&self.cx.parts, &self.cx.flight.actor, token);
            let _ = timeout(CALL_PATIENCE, call).await;
        }
    }

    async fn mint_token(&mut self) -> StoreResult<Option<u64>> {
        if let Some(tenure) = &self.tenure {
            let minted = ask_store(self.cx, tenure.guard.mint_token(self.last_token)).await;
            if minted.is_ok() || !proceeds_without_store(self.cx) {
                return minted;
            }
        }
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        Ok(Some(clock.max(self.last_token + 1)))
    }

    async fn call(&mut self, token: u64, slot: Place) -> Result<Found, Failure> {
        let (cx, started) = (self.cx, Instant::now());
        let last_took = self.last_attempt.as_ref().and_then(|last| last.took).unwrap_or_default();
        let attempt = Attempt { token, started, took: None, failure: None };
        let attempt = self.last_attempt.insert(Box::new(attempt));
        let trace = self.tenure.as_ref().map_or(&cx.trace, |tenure| &tenure.trace);
        let actor = cx.flight.actor.clone();
        let call = self.call.insert(call::resume(cx.parts.clone(), actor, token, slot, trace));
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

fn new_tenure(cx: &Context) -> Box<Tenure> {
    let (config, outside, actor) = (&cx.parts.config, &cx.parts.outside, &cx.flight.actor);
    let claim = Claim::new(actor.clone(), &config.node, config.lease_ttl, &mut cx.parts.fork_rng());
    let span = info_span!(parent: None, "lease", %actor, node = claim.node);
    let (store, spawn) = (outside.store.clone(), outside.spawn.clone());
    let guard = LeaseGuard::new(store, spawn, claim, cx.flight.reason_changes());
    Box::new(Tenure { guard, trace: outside.observer.enter(&cx.trace, &span), _span: span })
}

fn ask_for_slot(cx: &Context, turn: Turn) -> Place {
    let is_awaited = cx.parts.outside.backend.is_awaited(&cx.flight.actor);
    let slots = if is_awaited { &cx.parts.slots_for_needs } else { &cx.parts.resume_slots };
    slots.enter(cx.flight.share, turn, Instant::now())
}

async fn until_granted(cx: &Context, mut slot: Place) -> Place {
    if slot.had_to_queue() {
        let cause = "queued behind the limit on concurrent resumes";
        cx.flight.block(Blocker::Queue, Obstacle::new(Reason::NoCapacity, cause));
        slot.until_granted().await;
        cx.flight.unblock(Blocker::Queue);
    }
    slot
}

async fn is_held_by_another(cx: &Context) -> bool {
    let read = cx.parts.outside.store.read(&cx.flight.actor);
    matches!(ask_store(cx, read).await, Ok(Some(lease)) if !lease.holder_absent)
}

async fn ask_store<T>(cx: &Context, ask: impl Future<Output = StoreResult<T>>) -> StoreResult<T> {
    let patience = match cx.policy().on_store_loss {
        OnStoreLoss::Proceed => STORE_PATIENCE,
        OnStoreLoss::Wait => Duration::MAX,
    };
    let no_answer = |_| Err(StoreError("no answer".into()));
    cx.store(async { timeout(patience, ask).await.unwrap_or_else(no_answer) }).await
}

fn proceeds_without_store(cx: &Context) -> bool {
    let proceeds = cx.policy().on_store_loss == OnStoreLoss::Proceed;
    if proceeds {
        cx.flight.unblock(Blocker::Store);
    }
    proceeds
}
