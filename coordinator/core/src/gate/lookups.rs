//! The gate that every lookup to one backend passes.
//!
//! `replica` calls [`LookupGate::ask`]. Each actor that has callers gets one task, which queues for
//! the gate's pool, calls the backend, shares the answer among the callers and does all the
//! retrying. `actor_lookups` makes that task's decisions, and `limit` sets the size of the pool.

use std::{collections::HashMap, future::pending, pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use rouse_proto::ActorId;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{Instrument, info_span, warn};

pub use super::actor_lookups::LookupResult;
use super::{
    actor_lookups::{ActorLookups, LookupCall, LookupDemand},
    known_names::KnownNames,
    limit::AdaptiveLimit,
    pool::{Permit, Pool, PoolUsage},
    queue::Priority,
    share::Spaces,
};
use crate::{
    backend::{Failure, Fault, Retry, Route},
    config::Config,
    cooldown::RetryAfter,
    dependencies::Dependencies,
    observer::Event,
    state::Obstacle,
    trace::Trace,
};

/// A call is given up only after this many lookup timeouts. Hanging up sooner would not take the
/// work away from the backend, and a late answer is still of use.
const TIMEOUTS_KEPT: u32 = 8;
/// A call that failed keeps its place in the pool for this long. The delay bounds how many calls go
/// to a backend that fails fast, and slows nothing once the backend has recovered.
const FAILURE_PENALTY: Duration = Duration::from_millis(100);

/// Lookups pause for no longer than this, whatever the backend asks for, because only a lookup can
/// notice that the actor runs.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// A request leaves the queue no earlier than this before its deadline. The cap is needed because,
/// just after the backend has stalled, the latency that was last seen says little.
const LONGEST_TIME_NEEDED: Duration = Duration::from_millis(300);

/// The gate for one backend's lookups, which limits, shares and retries them.
pub struct LookupGate {
    deps: Dependencies,
    timeout: Duration,
    spaces: Arc<Spaces>,
    pool: Pool,
    /// The actors whose next lookup the backend has asked to delay.
    put_off: RetryAfter,
    /// This lock is taken before the pool's, never after it.
    state: Mutex<GateState>,
}

struct GateState {
    /// The lookups of each actor that has a task, with the signal that tells the task of a change.
    actors: HashMap<ActorId, (ActorLookups, Arc<Notify>)>,
    /// The number of the newest caller. Numbers follow the order of arrival.
    last_caller: u64,
    limit: AdaptiveLimit,
    names: KnownNames,
    rng: fastrand::Rng,
}

impl LookupGate {
    /// Returns a gate that knows nothing of its backend yet, and so has the initial limit.
    pub fn new(deps: Dependencies, config: &Config, spaces: Arc<Spaces>) -> Arc<Self> {
        let timeout = config.lookup_timeout;
        let limit = AdaptiveLimit::new(timeout, config.max_concurrent_checks);
        let pool = Pool::new(limit.get());
        let rng = fastrand::Rng::with_seed(!deps.seed);
        let names = KnownNames::new();
        let state = GateState { actors: HashMap::new(), last_caller: 0, limit, names, rng };
        let (put_off, state) = (RetryAfter::new(), Mutex::new(state));
        Arc::new(Self { deps, timeout, spaces, pool, put_off, state })
    }

    /// Looks the actor up, and waits for an answer however many tries that takes.
    ///
    /// The answer comes from a call that was sent after this one began, and a route's promise had
    /// not ended when the answer came. `deadline` only decides when queueing stops being of use, so
    /// the caller has to enforce it by dropping the future.
    pub async fn ask(
        self: &Arc<Self>,
        actor: &ActorId,
        priority: Priority,
        deadline: Option<Instant>,
        trace: &Trace,
    ) -> LookupResult {
        let (number, answer) = {
            let state = &mut *self.state.lock();
            let is_new = priority == Priority::FirstTry && !state.names.is_real(actor);
            if is_new
                && state.names.was_just_missing(actor)
                && self.pool.has_queue(self.spaces.share(actor))
            {
                return Err(Failure::new(Fault::NotFound, "it was not found a moment ago"));
            }
            let since = Instant::now();
            let time_needed = (state.limit.tolerated_latency() * 2).min(LONGEST_TIME_NEEDED);
            let until = deadline.map(|end| end - time_needed.min((end - since) / 4));
            let priority = if is_new { Priority::Unknown } else { priority };
            let demand = LookupDemand { priority, since, until };

            state.last_caller += 1;
            let actors = state.actors.entry(actor.clone());
            let (lookups, changed) =
                actors.or_insert_with(|| self.start_actor_task(actor, state.rng.fork()));
            changed.notify_one();
            (state.last_caller, lookups.enter(state.last_caller, demand, trace))
        };
        let caller = CallerGuard { gate: self, actor, number };
        // An actor's entry is dropped with callers in it only when the runtime shuts down.
        let Ok(answer) = answer.await else { return pending().await };
        drop(caller);
        answer
    }

    /// Returns what the callers of this actor's lookup are waiting on, if the lookup is slow or
    /// failing.
    pub fn obstacle(&self, actor: &ActorId) -> Option<Obstacle> {
        self.with_actor(actor, |lookups| lookups.obstacle()).flatten()
    }

    /// Returns whether the actor's lookup is queued, overdue or failing.
    pub fn is_stuck(&self, actor: &ActorId) -> bool {
        self.with_actor(actor, |lookups| lookups.is_stuck()).unwrap_or(false)
    }

    /// Returns whether the backend has confirmed that an actor with this name exists.
    pub fn is_real(&self, actor: &ActorId) -> bool {
        self.state.lock().names.is_real(actor)
    }

    /// Returns the gate's current limit, and how many lookups are under way and queued.
    pub fn usage(&self) -> PoolUsage {
        self.pool.usage()
    }

    fn with_actor<T>(
        &self,
        actor: &ActorId,
        act: impl FnOnce(&mut ActorLookups) -> T,
    ) -> Option<T> {
        self.state.lock().actors.get_mut(actor).map(|(lookups, _)| act(lookups))
    }

    /// Spawns the task for an actor's lookups, and returns the entry that the task works on.
    fn start_actor_task(
        self: &Arc<Self>,
        actor: &ActorId,
        rng: fastrand::Rng,
    ) -> (ActorLookups, Arc<Notify>) {
        let (mut lookups, changed) = (ActorLookups::new(rng), Arc::new(Notify::new()));
        if let Some((until, obstacle)) = self.put_off.until(actor) {
            lookups.put_off(until, obstacle);
        }
        (self.deps.spawn)(Box::pin(self.clone().run_actor_task(actor.clone(), changed.clone())));
        (lookups, changed)
    }

    /// Sends the actor's lookups as they become due. Ends when the actor has no caller and no call.
    async fn run_actor_task(self: Arc<Self>, actor: ActorId, changed: Arc<Notify>) {
        let (mut calls, mut permit) = (FuturesUnordered::new(), None);
        loop {
            let review_at = {
                let mut state = self.state.lock();
                let Some((lookups, _)) = state.actors.get_mut(&actor) else { return };
                let next = lookups.next_call(self.timeout);
                let review_at = self.keep_in_queue(&actor, &mut permit, next);
                lookups.is_queued = permit.as_ref().is_some_and(Permit::had_to_queue);
                if next.is_none() && calls.is_empty() {
                    state.actors.remove(&actor);
                    return;
                }
                review_at
            };
            tokio::select! {
                biased;
                Some(()) = calls.next() => {}
                Some(()) = async { permit.as_mut()?.until_granted().await; Some(()) } => {
                    calls.extend(permit.take().and_then(|permit| self.send(&actor, permit)));
                }
                () = changed.notified() => {}
                Some(()) = async { sleep_until(review_at?).await; Some(()) } => {}
            }
        }
    }

    /// Puts the actor's next call in the pool's queue or takes it out, and returns when that next
    /// has to be decided.
    fn keep_in_queue(
        &self,
        actor: &ActorId,
        permit: &mut Option<Permit>,
        next: Option<(Instant, LookupDemand)>,
    ) -> Option<Instant> {
        let now = Instant::now();
        let Some((_, demand)) = next.filter(|(due, _)| *due <= now) else {
            *permit = None;
            return next.map(|(due, _)| due);
        };
        if permit.as_ref().is_none_or(|permit| demand.priority < permit.priority()) {
            *permit = None;
            *permit =
                Some(self.pool.enter(self.spaces.share(actor), demand.priority, demand.since));
        }
        if demand.until.is_some_and(|until| until <= now) {
            if let Some(permit) = permit.take_if(|permit| permit.had_to_queue()) {
                permit.run_out_of_time();
            }
            return None;
        }
        demand.until
    }

    fn send(&self, actor: &ActorId, permit: Permit) -> Option<impl Future<Output = ()>> {
        let (call, trace) = self.with_actor(actor, ActorLookups::send)??;
        Some(Box::pin(self.make_call(actor.clone(), call, trace, permit)))
    }

    /// Makes one call to the backend, and keeps the call's place in the pool until the call is
    /// over.
    async fn make_call(&self, actor: ActorId, call: LookupCall, trace: Trace, mut permit: Permit) {
        let Dependencies { backend, observer, .. } = &self.deps;
        observer.record(Event::LookupSent);
        let span = info_span!(parent: None, "lookup", %actor);
        let trace = observer.enter(&trace, &span);
        let log = |failure: &Failure| {
            let (reason, request_id) = (failure.reason(), trace.request_id());
            warn!(%actor, %reason, cause = failure.cause, request_id, "lookup failed");
        };

        let mut answer = pin!(backend.lookup(&actor, &trace).instrument(span));
        let result = match timeout(self.timeout, &mut answer).await {
            Ok(result) => result,
            Err(_) => {
                let limit = self.timeout;
                let cause = format!("no answer within the lookup timeout ({limit:?})");
                let failure = Failure::unavailable(cause);
                log(&failure);
                self.with_actor(&actor, |lookups| lookups.on_overdue(call, (&failure).into()));
                permit.mark_overdue();
                timeout(limit * (TIMEOUTS_KEPT - 1), answer).await.unwrap_or(Err(failure))
            }
        };
        match result.inspect_err(log) {
            Err(failure) if failure.retry() != Retry::Never => {
                self.on_failure(&actor, call, &failure);
                sleep(FAILURE_PENALTY).await;
            }
            result => self.on_answer(&actor, call, &permit, result),
        }
    }

    fn on_failure(&self, actor: &ActorId, call: LookupCall, failure: &Failure) {
        let mut state = self.state.lock();
        let Some((lookups, changed)) = state.actors.get_mut(actor) else { return };
        lookups.on_failure(call, failure.into());
        if let Retry::After(time) = failure.retry() {
            let time = time.min(LONGEST_PAUSE);
            lookups.put_off(Instant::now() + time, failure.into());
            self.put_off.note(actor, time, failure.into());
        }
        changed.notify_one();
    }

    fn on_answer(
        &self,
        actor: &ActorId,
        call: LookupCall,
        permit: &Permit,
        answer: Result<Option<Route>, Failure>,
    ) {
        let mut state = self.state.lock();
        match &answer {
            Ok(_) => {
                self.spaces.confirm(actor);
                state.names.note_real(actor);
            }
            Err(failure) if failure.fault == Fault::NotFound => state.names.note_missing(actor),
            Err(_) => {}
        }
        self.pool.put_unknown_last(!state.names.are_new_ones_mostly_real());
        let new_limit = state.limit.on_answer(call.sent, permit.had_to_queue(), answer.is_err());
        if let Some(limit) = new_limit {
            self.pool.set_limit(limit);
        }
        if state.actors.get_mut(actor).is_some_and(|(lookups, _)| lookups.on_answer(call, answer)) {
            warn!(%actor, "lookups outlast the route's promise; using it uncached");
        }
    }
}

/// A guard that removes a caller from its actor's lookups when it is dropped.
struct CallerGuard<'a> {
    gate: &'a LookupGate,
    actor: &'a ActorId,
    number: u64,
}

impl Drop for CallerGuard<'_> {
    fn drop(&mut self) {
        if let Some((lookups, changed)) = self.gate.state.lock().actors.get_mut(self.actor)
            && lookups.leave(self.number)
        {
            changed.notify_one();
        }
    }
}
