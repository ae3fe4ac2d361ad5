//! The state of one actor's lookups: which callers wait, when the next call may be sent, and which
//! callers an answer serves. This module does no I/O. The actor's task in `lookups` acts on its
//! decisions.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use rouse_proto::{Backoff, Reason};
use tokio::{sync::oneshot, time::Instant};

use super::queue::Priority;
use crate::{
    backend::{Failure, Route},
    state::{Obstacle, TimedRoute},
    trace::Trace,
};

/// Callers that arrive after a call was sent wait behind it for this long, and then a second call
/// is sent beside it.
const HEDGE_DELAY: Duration = Duration::from_millis(250);
/// A wait shorter than this is not blamed on the backend.
const SLOW_AFTER: Duration = Duration::from_millis(25);

/// The answer to a lookup, which is `None` for an actor that is not running. The error is always
/// one that no retry can help, since the gate retries the others.
pub type LookupResult = Result<Option<TimedRoute>, Failure>;

/// How urgently a lookup is wanted, by one caller or by all of an actor's callers together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LookupDemand {
    pub priority: Priority,
    /// When the earliest caller arrived.
    pub since: Instant,
    /// When a place in the queue stops being of use, or `None` if a caller has no deadline.
    pub until: Option<Instant>,
}

impl LookupDemand {
    fn and(self, other: Self) -> Self {
        Self {
            priority: self.priority.min(other.priority),
            since: self.since.min(other.since),
            until: self.until.zip(other.until).map(|(one, other)| one.max(other)),
        }
    }
}

struct LookupCaller {
    demand: LookupDemand,
    answer: oneshot::Sender<LookupResult>,
}

/// One lookup that has been sent to the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LookupCall {
    pub sent: Instant,
    /// The number of the newest caller when the call was sent. For a later caller the answer may be
    /// out of date.
    last_caller: u64,
}

/// The callers that wait for one actor's lookup, and the calls that have been sent for them.
pub struct ActorLookups {
    /// The callers by their number, which follows the order of arrival.
    callers: BTreeMap<u64, LookupCaller>,
    /// The callers' combined demand, or `None` if there is no caller.
    demand: Option<LookupDemand>,
    /// The trace for the next call, which is that of the first caller that no call has been sent
    /// for.
    trace: Option<Trace>,
    /// The calls under way that were sent after the newest call that has been answered.
    calls: Vec<LookupCall>,
    /// The last failure or timeout, until an answer comes.
    failure: Option<Obstacle>,
    /// The end of the pause after a failure.
    not_before: Instant,
    failures: u32,
    rng: fastrand::Rng,
    /// An address that came after its promise had ended, and when it came.
    lapsed: Option<(SocketAddr, Instant)>,
    /// Whether the next call waits in the pool's queue. The actor's task sets this.
    pub is_queued: bool,
}

impl ActorLookups {
    /// Returns a state with no callers, which takes the jitter of its backoff from `rng`.
    pub fn new(rng: fastrand::Rng) -> Self {
        Self {
            callers: BTreeMap::new(),
            demand: None,
            trace: None,
            calls: Vec::new(),
            failure: None,
            not_before: Instant::now(),
            failures: 0,
            rng,
            lapsed: None,
            is_queued: false,
        }
    }

    /// Adds a caller, and returns the receiver for its answer. `number` must be above those of all
    /// earlier callers.
    pub fn enter(
        &mut self,
        number: u64,
        demand: LookupDemand,
        trace: &Trace,
    ) -> oneshot::Receiver<LookupResult> {
        if !self.has_caller_after(self.calls.last()) {
            self.trace = Some(trace.clone());
        }
        let (answer, receiver) = oneshot::channel();
        self.callers.insert(number, LookupCaller { demand, answer });
        self.demand = Some(self.demand.map_or(demand, |others| others.and(demand)));
        receiver
    }

    /// Removes a caller, and returns whether it was the last one.
    pub fn leave(&mut self, number: u64) -> bool {
        self.callers.remove(&number);
        self.demand.take_if(|_| self.callers.is_empty()).is_some()
    }

    /// Returns when the next call may join the queue and with what demand, or `None` if nobody
    /// waits for a call.
    pub fn next_call(&self, timeout: Duration) -> Option<(Instant, LookupDemand)> {
        let mut demand = self.demand?;
        let (due, is_repeat) = match self.calls[..] {
            [] => (self.not_before, false),
            [only] if self.has_caller_after(Some(&only)) => (only.sent + HEDGE_DELAY, false),
            [.., last] => (last.sent + timeout, true),
        };
        // A repeat queues as a new arrival. Its callers already have a call under way, and after a
        // stall in the backend that earlier call is the one that serves them.
        if is_repeat {
            demand.since = due;
        }
        if is_repeat || self.failure.is_some() {
            demand.priority = Priority::Again;
        }
        Some((due.max(self.not_before), demand))
    }

    fn has_caller_after(&self, call: Option<&LookupCall>) -> bool {
        let newest = self.callers.keys().next_back();
        newest.is_some_and(|newest| call.is_none_or(|call| *newest > call.last_caller))
    }

    /// Notes that a call is being sent, and returns it with the trace to send. Returns `None` if
    /// every caller has left.
    pub fn send(&mut self) -> Option<(LookupCall, Trace)> {
        let call =
            LookupCall { sent: Instant::now(), last_caller: *self.callers.keys().next_back()? };
        self.calls.push(call);
        Some((call, self.trace.clone().unwrap_or_default()))
    }

    /// Notes that a call has passed the lookup timeout. The call goes on, and its answer still
    /// counts.
    pub fn on_overdue(&mut self, call: LookupCall, obstacle: Obstacle) {
        if self.calls.contains(&call) {
            self.failure = Some(obstacle);
        }
    }

    /// Notes a failure that is worth a retry, and delays the next call with backoff.
    pub fn on_failure(&mut self, call: LookupCall, obstacle: Obstacle) {
        if self.calls.contains(&call) {
            self.calls.retain(|other| *other != call);
            let until = Instant::now() + Backoff::CALLS.jittered(self.failures, &mut self.rng);
            self.failures = self.failures.saturating_add(1);
            self.put_off(until, obstacle);
        }
    }

    /// Delays the next call until at least this time, and names the obstacle meanwhile.
    pub fn put_off(&mut self, until: Instant, obstacle: Obstacle) {
        self.not_before = self.not_before.max(until);
        self.failure = Some(obstacle);
    }

    /// Gives an answer to the callers that arrived before its call was sent, unless a newer call
    /// has been answered already.
    ///
    /// A route whose promise has ended is held back until a second call agrees with it, and is then
    /// given out with no promise. Returns whether that has happened.
    pub fn on_answer(&mut self, call: LookupCall, answer: Result<Option<Route>, Failure>) -> bool {
        let Some(index) = self.calls.iter().position(|other| *other == call) else { return false };
        self.calls.drain(..=index);
        self.failure = None;
        let mut answer = answer.map(|route| route.map(|route| TimedRoute::new(route, call.sent)));
        match &mut answer {
            Ok(Some(found)) if found.has_lapsed() => {
                if !self.agrees_with_last(found) {
                    return false;
                }
                found.route.ttl = Duration::ZERO;
            }
            _ => self.lapsed = None,
        }

        let later = self.callers.split_off(&(call.last_caller + 1));
        for caller in std::mem::replace(&mut self.callers, later).into_values() {
            let _ = caller.answer.send(answer.clone());
        }
        self.demand = self.callers.values().map(|caller| caller.demand).reduce(LookupDemand::and);
        self.lapsed.is_some()
    }

    /// Returns whether an earlier lapsed route had the same address. Calls that overlapped do not
    /// count as two, because one stall may have held both back.
    fn agrees_with_last(&mut self, found: &TimedRoute) -> bool {
        match self.lapsed {
            Some((address, came)) if address == found.route.address => came <= found.asked,
            _ => {
                self.lapsed = Some((found.route.address, Instant::now()));
                false
            }
        }
    }

    /// Returns whether the callers wait for more than one timely call, because the lookup is
    /// queued, overdue or failing.
    pub fn is_stuck(&self) -> bool {
        self.failure.is_some() || self.is_queued
    }

    /// Returns what the callers are waiting on, or `None` if nothing has failed and their wait is
    /// still short.
    pub fn obstacle(&self) -> Option<Obstacle> {
        let waited = self.demand?.since.elapsed();
        let cause = if self.is_queued { "queued behind other lookups" } else { "no answer yet" };
        let slow =
            || (waited >= SLOW_AFTER).then(|| Obstacle::new(Reason::BackendUnavailable, cause));
        self.failure.clone().or_else(slow)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::testing::ms;

    const TIMEOUT: Duration = ms(2000);

    fn lookups() -> ActorLookups {
        ActorLookups::new(fastrand::Rng::with_seed(0))
    }

    fn enter(lookups: &mut ActorLookups, number: u64) -> oneshot::Receiver<LookupResult> {
        let demand =
            LookupDemand { priority: Priority::FirstTry, since: Instant::now(), until: None };
        lookups.enter(number, demand, &Trace::default())
    }

    fn route(port: u16, ttl: u64) -> Result<Option<Route>, Failure> {
        Ok(Some(Route::new(([127, 0, 0, 1], port).into(), ms(ttl))))
    }

    fn next(lookups: &ActorLookups) -> (Duration, Priority) {
        let (due, demand) = lookups.next_call(TIMEOUT).unwrap();
        (due - Instant::now(), demand.priority)
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_answer_serves_those_that_arrived_before_it_was_sent_and_no_others() {
        let mut lookups = lookups();
        let mut before = enter(&mut lookups, 1);
        let (call, _) = lookups.send().unwrap();
        let mut after = enter(&mut lookups, 2);
        advance(ms(5000)).await;
        lookups.on_overdue(call, Obstacle::STARTING);
        lookups.on_answer(call, Ok(None));
        assert_eq!((before.try_recv(), after.try_recv().is_ok()), (Ok(Ok(None)), false));
        assert_eq!(next(&lookups), (ms(0), Priority::FirstTry));
    }

    #[tokio::test(start_paused = true)]
    async fn calls_that_hang_are_repeated_once_in_each_timeout_however_many_callers_come() {
        let mut lookups = lookups();
        let _first = enter(&mut lookups, 1);
        lookups.send();
        assert_eq!(next(&lookups), (TIMEOUT, Priority::Again));
        for (number, expected) in (2..).zip([
            (HEDGE_DELAY, Priority::FirstTry),
            (TIMEOUT, Priority::Again),
            (TIMEOUT, Priority::Again),
        ]) {
            let _later = enter(&mut lookups, number);
            assert_eq!(next(&lookups), expected);
            advance(expected.0).await;
            lookups.send();
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_caller_does_not_cut_the_pause_after_a_failure_short() {
        let mut lookups = lookups();
        let _first = enter(&mut lookups, 1);
        let (call, _) = lookups.send().unwrap();
        let obstacle = Obstacle::new(Reason::NoCapacity, "full");
        lookups.on_failure(call, obstacle.clone());
        let _second = enter(&mut lookups, 2);
        assert!(next(&lookups).0 > ms(10) && next(&lookups).1 == Priority::Again);
        assert_eq!(lookups.obstacle(), Some(obstacle));
        assert_eq!([1, 2].map(|number| lookups.leave(number)), [false, true]);
        assert_eq!(lookups.next_call(TIMEOUT), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lapsed_route_is_given_out_only_when_a_call_sent_after_it_came_agrees() {
        let mut lookups = lookups();
        let mut answer = enter(&mut lookups, 1);
        let (first, _) = lookups.send().unwrap();
        advance(ms(300)).await;
        let (overlapping, _) = lookups.send().unwrap();
        advance(ms(900)).await;
        assert!(
            !lookups.on_answer(first, route(1, 500))
                && !lookups.on_answer(overlapping, route(1, 500))
        );

        for agrees in [false, true] {
            assert!(answer.try_recv().is_err());
            let (call, _) = lookups.send().unwrap();
            advance(ms(900)).await;
            assert_eq!(lookups.on_answer(call, route(2, 500)), agrees);
        }
        assert_eq!(answer.try_recv().unwrap().map(|found| found.map(|f| f.route)), route(2, 0));
    }
}
