//! One actor's lookups: who waits for one, when the next may go, and whom an answer serves.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use rouse_proto::Reason;
use tokio::{sync::oneshot, time::Instant};

use super::queue::Turn;
use crate::{
    backend::{Failure, Route},
    backoff::Backoff,
    state::{Found, Obstacle},
    wake::Trace,
};

/// How long later callers wait behind a call before the next is sent beside it.
const PATIENCE: Duration = Duration::from_millis(250);
/// A wait shorter than this is no evidence against the backend.
const BLAMELESS: Duration = Duration::from_millis(25);

/// Only a failure that is not worth a retry.
pub type Lookup = Result<Option<Found>, Failure>;

/// How badly a lookup is wanted, by one caller or by all together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    pub turn: Turn,
    pub since: Instant,
    /// When a place in the queue stops being of use. `None` is never.
    pub until: Option<Instant>,
}

impl Demand {
    fn and(self, other: Self) -> Self {
        Self {
            turn: self.turn.min(other.turn),
            since: self.since.min(other.since),
            until: self.until.zip(other.until).map(|(one, other)| one.max(other)),
        }
    }
}

struct Caller {
    demand: Demand,
    answer: oneshot::Sender<Lookup>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub sent: Instant,
    /// The last caller that had arrived by then. For a later one the answer may be out of date.
    last_caller: u64,
}

pub struct Lane {
    /// By their number, which follows the order of arrival.
    callers: BTreeMap<u64, Caller>,
    demand: Option<Demand>,
    /// The first one's, of the callers that no call has been sent for.
    trace: Option<Trace>,
    /// Sent since the newest that has been answered.
    calls: Vec<Call>,
    failure: Option<Obstacle>,
    not_before: Instant,
    backoff: Backoff,
    /// An address that came after its promise had ended, and when it came.
    lapsed: Option<(SocketAddr, Instant)>,
    pub is_queued: bool,
}

impl Lane {
    pub fn new(backoff: Backoff) -> Self {
        Self {
            callers: BTreeMap::new(),
            demand: None,
            trace: None,
            calls: Vec::new(),
            failure: None,
            not_before: Instant::now(),
            backoff,
            lapsed: None,
            is_queued: false,
        }
    }

    pub fn enter(
        &mut self,
        number: u64,
        demand: Demand,
        trace: &Trace,
    ) -> oneshot::Receiver<Lookup> {
        if !self.has_caller_after(self.calls.last()) {
            self.trace = Some(trace.clone());
        }
        let (answer, receiver) = oneshot::channel();
        self.callers.insert(number, Caller { demand, answer });
        self.demand = Some(self.demand.map_or(demand, |others| others.and(demand)));
        receiver
    }

    /// Whether that was the last caller.
    pub fn leave(&mut self, number: u64) -> bool {
        self.callers.remove(&number);
        self.demand.take_if(|_| self.callers.is_empty()).is_some()
    }

    /// When the next call may queue, and with what claim. `None` if nobody waits for one.
    pub fn next_call(&self, timeout: Duration) -> Option<(Instant, Demand)> {
        let mut demand = self.demand?;
        let (due, is_repeat) = match self.calls[..] {
            [] => (self.not_before, false),
            [only] if self.has_caller_after(Some(&only)) => (only.sent + PATIENCE, false),
            [.., last] => (last.sent + timeout, true),
        };
        // Its callers have a call under way, which after a pause is the one that serves them.
        if is_repeat {
            demand.since = due;
        }
        if is_repeat || self.failure.is_some() {
            demand.turn = Turn::Again;
        }
        Some((due.max(self.not_before), demand))
    }

    fn has_caller_after(&self, call: Option<&Call>) -> bool {
        let newest = self.callers.keys().next_back();
        newest.is_some_and(|newest| call.is_none_or(|call| *newest > call.last_caller))
    }

    /// `None` if every caller has left.
    pub fn send(&mut self) -> Option<(Call, Trace)> {
        let call = Call { sent: Instant::now(), last_caller: *self.callers.keys().next_back()? };
        self.calls.push(call);
        Some((call, self.trace.clone().unwrap_or_default()))
    }

    pub fn on_overdue(&mut self, call: Call, obstacle: Obstacle) {
        if self.calls.contains(&call) {
            self.failure = Some(obstacle);
        }
    }

    /// For a failure that is worth a retry.
    pub fn on_failure(&mut self, call: Call, obstacle: Obstacle) {
        if self.calls.contains(&call) {
            self.calls.retain(|other| *other != call);
            let until = Instant::now() + self.backoff.next_pause();
            self.put_off(until, obstacle);
        }
    }

    pub fn put_off(&mut self, until: Instant, obstacle: Obstacle) {
        self.not_before = self.not_before.max(until);
        self.failure = Some(obstacle);
    }

    /// Returns whether it gave out a route whose promise has ended.
    pub fn on_answer(&mut self, call: Call, answer: Result<Option<Route>, Failure>) -> bool {
        let Some(index) = self.calls.iter().position(|other| *other == call) else { return false };
        self.calls.drain(..=index);
        self.failure = None;
        let mut answer = answer.map(|route| route.map(|route| Found::new(route, call.sent)));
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
        self.demand = self.callers.values().map(|caller| caller.demand).reduce(Demand::and);
        self.lapsed.is_some()
    }

    /// Calls that overlapped do not count as two: one pause may have held both back.
    fn agrees_with_last(&mut self, found: &Found) -> bool {
        match self.lapsed {
            Some((address, came)) if address == found.route.address => came <= found.asked,
            _ => {
                self.lapsed = Some((found.route.address, Instant::now()));
                false
            }
        }
    }

    /// Whether callers wait for more than one timely call.
    pub fn is_stuck(&self) -> bool {
        self.failure.is_some() || self.is_queued
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        let waited = self.demand?.since.elapsed();
        let cause = if self.is_queued { "queued behind other lookups" } else { "no answer yet" };
        let slow =
            || (waited >= BLAMELESS).then(|| Obstacle::new(Reason::BackendUnavailable, cause));
        self.failure.clone().or_else(slow)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::testing::ms;

    const TIMEOUT: Duration = ms(2000);

    fn lane() -> Lane {
        Lane::new(Backoff::retries(fastrand::Rng::with_seed(0)))
    }

    fn enter(lane: &mut Lane, number: u64) -> oneshot::Receiver<Lookup> {
        let demand = Demand { turn: Turn::FirstTry, since: Instant::now(), until: None };
        lane.enter(number, demand, &Trace::default())
    }

    fn route(port: u16, ttl: u64) -> Result<Option<Route>, Failure> {
        Ok(Some(Route::new(([127, 0, 0, 1], port).into(), ms(ttl))))
    }

    fn next(lane: &Lane) -> (Duration, Turn) {
        let (due, demand) = lane.next_call(TIMEOUT).unwrap();
        (due - Instant::now(), demand.turn)
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_answer_serves_those_that_arrived_before_it_was_sent_and_no_others() {
        let mut lane = lane();
        let mut before = enter(&mut lane, 1);
        let (call, _) = lane.send().unwrap();
        let mut after = enter(&mut lane, 2);
        advance(ms(5000)).await;
        lane.on_overdue(call, Obstacle::STARTING);
        lane.on_answer(call, Ok(None));
        assert_eq!((before.try_recv(), after.try_recv().is_ok()), (Ok(Ok(None)), false));
        assert_eq!(next(&lane), (ms(0), Turn::FirstTry));
    }

    #[tokio::test(start_paused = true)]
    async fn calls_that_hang_are_repeated_once_in_each_timeout_however_many_callers_come() {
        let mut lane = lane();
        let _first = enter(&mut lane, 1);
        lane.send();
        assert_eq!(next(&lane), (TIMEOUT, Turn::Again));
        for (number, expected) in
            (2..).zip([(PATIENCE, Turn::FirstTry), (TIMEOUT, Turn::Again), (TIMEOUT, Turn::Again)])
        {
            let _later = enter(&mut lane, number);
            assert_eq!(next(&lane), expected);
            advance(expected.0).await;
            lane.send();
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_caller_does_not_cut_the_pause_after_a_failure_short() {
        let mut lane = lane();
        let _first = enter(&mut lane, 1);
        let (call, _) = lane.send().unwrap();
        let obstacle = Obstacle::new(Reason::NoCapacity, "full");
        lane.on_failure(call, obstacle.clone());
        let _second = enter(&mut lane, 2);
        assert!(next(&lane).0 > ms(10) && next(&lane).1 == Turn::Again);
        assert_eq!(lane.obstacle(), Some(obstacle));
        assert_eq!([1, 2].map(|number| lane.leave(number)), [false, true]);
        assert_eq!(lane.next_call(TIMEOUT), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lapsed_route_is_given_out_only_when_a_call_sent_after_it_came_agrees() {
        let mut lane = lane();
        let mut answer = enter(&mut lane, 1);
        let (first, _) = lane.send().unwrap();
        advance(ms(300)).await;
        let (overlapping, _) = lane.send().unwrap();
        advance(ms(900)).await;
        assert!(
            !lane.on_answer(first, route(1, 500)) && !lane.on_answer(overlapping, route(1, 500))
        );

        for agrees in [false, true] {
            assert!(answer.try_recv().is_err());
            let (call, _) = lane.send().unwrap();
            advance(ms(900)).await;
            assert_eq!(lane.on_answer(call, route(2, 500)), agrees);
        }
        assert_eq!(answer.try_recv().unwrap().map(|found| found.map(|f| f.route)), route(2, 0));
    }
}
