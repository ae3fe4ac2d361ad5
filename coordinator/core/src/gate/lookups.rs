//! Every lookup goes through here. Each actor has one lane, which shares its calls among all
//! that wait and does all the retrying.

use std::{collections::HashMap, future::pending, pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use rouse_proto::ActorId;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{Instrument, info_span, warn};

pub use super::lane::Lookup;
use super::{
    lane::{Call, Demand, Lane},
    limit::AdaptiveLimit,
    names::Names,
    pool::{Place, Pool, Usage},
    queue::Turn,
    share::Spaces,
};
use crate::{
    backend::{Failure, Fault, Retry, Route},
    backoff::Backoff,
    config::Config,
    observer::Event,
    setbacks::PutOff,
    state::Obstacle,
    surroundings::Surroundings,
    wake::Trace,
};

/// A call is given up after this many timeouts. Hanging up would not take the work away from the
/// backend, and the answer is still of use.
const TIMEOUTS_KEPT: u32 = 8;
/// A call that failed keeps its place for this long. That bounds what a backend that fails fast
/// is sent, and slows nothing once it is well again.
const COOLING: Duration = Duration::from_millis(100);

/// Whatever the backend asks for: only a lookup can notice that the actor runs.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// A request leaves the queue no earlier than this before its deadline. Just after a pause, the
/// latency that was last seen says little.
const LONGEST_TIME_NEEDED: Duration = Duration::from_millis(300);

pub struct Lookups {
    outside: Surroundings,
    timeout: Duration,
    spaces: Arc<Spaces>,
    pool: Pool,
    put_off: PutOff,
    /// Locked before the pool, never after it.
    state: Mutex<State>,
}

struct State {
    /// Each with the signal that its task waits for.
    lanes: HashMap<ActorId, (Lane, Arc<Notify>)>,
    last_caller: u64,
    limit: AdaptiveLimit,
    names: Names,
    rng: fastrand::Rng,
}

impl Lookups {
    pub fn new(outside: Surroundings, config: &Config, spaces: Arc<Spaces>) -> Arc<Self> {
        let timeout = config.lookup_timeout;
        let limit = AdaptiveLimit::new(timeout, config.max_concurrent_checks);
        let pool = Pool::new(limit.get());
        let rng = fastrand::Rng::with_seed(!outside.seed);
        let state =
            State { lanes: HashMap::new(), last_caller: 0, limit, names: Names::new(), rng };
        let (put_off, state) = (PutOff::new(), Mutex::new(state));
        Arc::new(Self { outside, timeout, spaces, pool, put_off, state })
    }

    /// Waits for an answer to a call that is sent from now on, however many tries that takes.
    /// The route's promise, if it has one, had not ended when it came.
    pub async fn ask(
        self: &Arc<Self>,
        actor: &ActorId,
        turn: Turn,
        deadline: Option<Instant>,
        trace: &Trace,
    ) -> Lookup {
        let (number, answer) = {
            let state = &mut *self.state.lock();
            let is_new = turn == Turn::FirstTry && !state.names.is_real(actor);
            if is_new
                && state.names.was_just_missing(actor)
                && self.pool.has_queue(self.spaces.share(actor))
            {
                return Err(Failure::new(Fault::NotFound, "it was not found a moment ago"));
            }
            let since = Instant::now();
            let time_needed = (state.limit.tolerated_latency() * 2).min(LONGEST_TIME_NEEDED);
            let until = deadline.map(|end| end - time_needed.min((end - since) / 4));
            let demand = Demand { turn: if is_new { Turn::Unknown } else { turn }, since, until };

            state.last_caller += 1;
            let lanes = state.lanes.entry(actor.clone());
            let (lane, changed) = lanes.or_insert_with(|| self.open_lane(actor, state.rng.fork()));
            changed.notify_one();
            (state.last_caller, lane.enter(state.last_caller, demand, trace))
        };
        let caller = Caller { lookups: self, actor, number };
        // The lane is dropped with callers in it only when the runtime shuts down.
        let Ok(answer) = answer.await else { return pending().await };
        drop(caller);
        answer
    }

    /// What those that wait for this actor's lookup are waiting on.
    pub fn obstacle(&self, actor: &ActorId) -> Option<Obstacle> {
        self.on_lane(actor, |lane| lane.obstacle()).flatten()
    }

    pub fn is_stuck(&self, actor: &ActorId) -> bool {
        self.on_lane(actor, |lane| lane.is_stuck()).unwrap_or(false)
    }

    /// Whether the backend has said that the name exists.
    pub fn is_real(&self, actor: &ActorId) -> bool {
        self.state.lock().names.is_real(actor)
    }

    pub fn usage(&self) -> Usage {
        self.pool.usage()
    }

    fn on_lane<T>(&self, actor: &ActorId, act: impl FnOnce(&mut Lane) -> T) -> Option<T> {
        self.state.lock().lanes.get_mut(actor).map(|(lane, _)| act(lane))
    }

    fn open_lane(self: &Arc<Self>, actor: &ActorId, rng: fastrand::Rng) -> (Lane, Arc<Notify>) {
        let (mut lane, changed) = (Lane::new(Backoff::retries(rng)), Arc::new(Notify::new()));
        if let Some((until, obstacle)) = self.put_off.until(actor) {
            lane.put_off(until, obstacle);
        }
        (self.outside.spawn)(Box::pin(self.clone().run_lane(actor.clone(), changed.clone())));
        (lane, changed)
    }

    /// Ends when the lane has no caller and no call.
    async fn run_lane(self: Arc<Self>, actor: ActorId, changed: Arc<Notify>) {
        let (mut calls, mut place) = (FuturesUnordered::new(), None);
        loop {
            let review_at = {
                let mut state = self.state.lock();
                let Some((lane, _)) = state.lanes.get_mut(&actor) else { return };
                let next = lane.next_call(self.timeout);
                let review_at = self.keep_in_queue(&actor, &mut place, next);
                lane.is_queued = place.as_ref().is_some_and(Place::had_to_queue);
                if next.is_none() && calls.is_empty() {
                    state.lanes.remove(&actor);
                    return;
                }
                review_at
            };
            tokio::select! {
                biased;
                Some(()) = calls.next() => {}
                Some(()) = async { place.as_mut()?.until_granted().await; Some(()) } => {
                    calls.extend(place.take().and_then(|place| self.send(&actor, place)));
                }
                () = changed.notified() => {}
                Some(()) = async { sleep_until(review_at?).await; Some(()) } => {}
            }
        }
    }

    /// Puts the lane in the queue or takes it out, and returns when that next has to be decided.
    fn keep_in_queue(
        &self,
        actor: &ActorId,
        place: &mut Option<Place>,
        next: Option<(Instant, Demand)>,
    ) -> Option<Instant> {
        let now = Instant::now();
        let Some((_, demand)) = next.filter(|(due, _)| *due <= now) else {
            *place = None;
            return next.map(|(due, _)| due);
        };
        if place.as_ref().is_none_or(|place| demand.turn < place.turn()) {
            *place = None;
            *place = Some(self.pool.enter(self.spaces.share(actor), demand.turn, demand.since));
        }
        if demand.until.is_some_and(|until| until <= now) {
            if let Some(place) = place.take_if(|place| place.had_to_queue()) {
                place.run_out_of_time();
            }
            return None;
        }
        demand.until
    }

    fn send(&self, actor: &ActorId, place: Place) -> Option<impl Future<Output = ()>> {
        let (call, trace) = self.on_lane(actor, Lane::send)??;
        Some(Box::pin(self.make_call(actor.clone(), call, trace, place)))
    }

    async fn make_call(&self, actor: ActorId, call: Call, trace: Trace, mut place: Place) {
        let Surroundings { backend, observer, .. } = &self.outside;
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
                let failure = Failure::unavailable(format!(
                    "no answer within the lookup timeout ({limit:?})"
                ));
                log(&failure);
                self.on_lane(&actor, |lane| lane.on_overdue(call, (&failure).into()));
                place.mark_overdue();
                timeout(limit * (TIMEOUTS_KEPT - 1), answer).await.unwrap_or(Err(failure))
            }
        };
        match result.inspect_err(log) {
            Err(failure) if failure.retry() != Retry::Never => {
                self.on_failure(&actor, call, &failure);
                sleep(COOLING).await;
            }
            result => self.on_answer(&actor, call, &place, result),
        }
    }

    fn on_failure(&self, actor: &ActorId, call: Call, failure: &Failure) {
        let mut state = self.state.lock();
        let Some((lane, changed)) = state.lanes.get_mut(actor) else { return };
        lane.on_failure(call, failure.into());
        if let Retry::After(time) = failure.retry() {
            let time = time.min(LONGEST_PAUSE);
            lane.put_off(Instant::now() + time, failure.into());
            self.put_off.note(actor, time, failure.into());
        }
        changed.notify_one();
    }

    fn on_answer(
        &self,
        actor: &ActorId,
        call: Call,
        place: &Place,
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
        if let Some(limit) = state.limit.on_answer(call.sent, place.had_to_queue(), answer.is_err())
        {
            self.pool.set_limit(limit);
        }
        if state.lanes.get_mut(actor).is_some_and(|(lane, _)| lane.on_answer(call, answer)) {
            warn!(%actor, "lookups outlast the route's promise; using it uncached");
        }
    }
}

/// Takes a caller out of its lane.
struct Caller<'a> {
    lookups: &'a Lookups,
    actor: &'a ActorId,
    number: u64,
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        if let Some((lane, changed)) = self.lookups.state.lock().lanes.get_mut(self.actor)
            && lane.leave(self.number)
        {
            changed.notify_one();
        }
    }
}
