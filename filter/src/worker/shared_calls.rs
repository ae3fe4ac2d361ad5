//! This module lets the requests for one busy actor share their calls to a coordinator, when the
//! actor's backend promises no route. A call costs Envoy more than the request that it is made for.
//!
//! Such a route is good only for the requests that had arrived when it was asked for. So a request
//! that arrives during a call queues, and the whole queue then shares the next call. Sharing only
//! ever saves a call: a request makes its own if the shared one brings anything but a route, or is
//! slow, as it is when the actor has gone to sleep.

use rouse_proto::{Endpoint, filter_config::Routing, v1::Mode};

use super::{
    holding::HeldEvent,
    state::{HeldRequest, Worker},
};
use crate::{
    Millis,
    host::{CallId, Host, StreamId},
    local_reply::ReplyForm,
    tables::HashMap,
    wait::{WaitStep, WakeReply},
};

/// Calls are shared only while they take no longer than this, since a request may have to wait for
/// two.
const QUICK_CALL: Millis = 10;
/// A request that no shared call has served in this time makes its own.
const LONGEST_WAIT: Millis = 3 * QUICK_CALL;
/// A request with less of its hold left than this makes its own call at once.
const SHORTEST_HOLD: Millis = 10 * LONGEST_WAIT;
/// An endpoint's calls are shared for this long after one has brought a route with no promise.
const SHARED_FOR: Millis = 1000;
/// The table is emptied when it has this many endpoints. A busy one is back after its next call.
const MOST_ENDPOINTS: usize = 1000;

/// The number by which a waiting request is told from a later one that has the same `StreamId`.
pub(super) type Ticket = u64;

/// The endpoints whose calls are being shared on one worker.
#[derive(Default)]
pub(super) struct SharedCalls {
    endpoints: HashMap<Endpoint, CallQueue>,
    last_ticket: Ticket,
}

/// The requests that wait for one endpoint's calls.
#[derive(Default)]
struct CallQueue {
    /// The time when the endpoint's calls stop being shared.
    until: Millis,
    /// The last call that requests may queue behind, with the time when it was sent.
    call: Option<(CallId, Millis)>,
    /// The requests that had arrived when that call was sent, and that it therefore serves.
    passengers: Vec<(StreamId, Ticket)>,
    /// The requests that have arrived since.
    queued: Vec<(StreamId, Ticket)>,
}

/// Returns whether a request needs no more from a call than any other for its endpoint.
fn is_ordinary(held: &HeldRequest) -> bool {
    let request = &held.wait.request;
    held.pending_resolve.is_none()
        && request.mode == Mode::Wait
        && request.replayable
        && request.replays == 0
        && request.form != ReplyForm::Poll
}

impl SharedCalls {
    /// Notes a call that a request has just made, so that later requests can queue behind it.
    pub fn note_call(&mut self, held: &HeldRequest, call: CallId) {
        let called = held.wait.called;
        if is_ordinary(held)
            && let Some(queue) = self.endpoints.get_mut(&held.wait.request.endpoint())
            && queue.call.is_none_or(|(_, sent)| called > sent + QUICK_CALL)
        {
            // Any requests that were waiting for the slow call before this one are left to their timers.
            *queue = CallQueue {
                until: queue.until,
                call: Some((call, called)),
                ..CallQueue::default()
            };
        }
    }
}

impl<H: Host> Worker<H> {
    /// Returns the first step of a new held request, which is a pause in place of a call if the
    /// request has joined a queue.
    pub(super) fn share_call(
        &mut self,
        stream: StreamId,
        held: &mut HeldRequest,
        step: WaitStep,
        now: Millis,
    ) -> WaitStep {
        let SharedCalls { endpoints, last_ticket } = &mut self.shared_calls;
        if matches!(step, WaitStep::Call { timeout: SHORTEST_HOLD.. })
            && is_ordinary(held)
            && let Some(queue) = endpoints.get_mut(&held.wait.request.endpoint())
            && queue.call.is_some_and(|(_, sent)| now <= sent + QUICK_CALL && now < queue.until)
        {
            *last_ticket += 1;
            held.ticket = Some(*last_ticket);
            queue.queued.push((stream, *last_ticket));
            return WaitStep::Pause { until: now + LONGEST_WAIT };
        }
        step
    }

    /// Passes the reply to a held request's call to that request, and to those that share the call.
    /// It then makes the next call for those that have queued. `body` is empty if the call failed.
    pub(super) fn on_request_answer(
        &mut self,
        stream: StreamId,
        call: CallId,
        body: &[u8],
        now: Millis,
    ) {
        let held = self.held.get(&stream).filter(|held| is_ordinary(held));
        let asked = held.map(|held| (held.wait.request.endpoint(), held.wait.called));
        self.on_held_event(stream, HeldEvent::Answered(body));
        let Some((endpoint, called)) = asked.filter(|_| self.config.routing == Routing::Address)
        else {
            return;
        };
        let may_share = now <= called + QUICK_CALL
            && matches!(WakeReply::decode(body), WakeReply::Route(route) if route.valid == 0 && !route.waited);
        let CallQueue { passengers, queued, .. } = self.end_call(&endpoint, call, may_share, now);

        for passenger in passengers {
            match self.waiting(passenger) {
                Some(held) if may_share => {
                    held.wait.called = called;
                    self.on_held_event(passenger.0, HeldEvent::Answered(body));
                }
                Some(_) => self.on_held_event(passenger.0, HeldEvent::RetryIsDue),
                None => {}
            }
        }
        self.call_for_queue(&endpoint, queued, may_share);
    }

    /// Notes whether an endpoint's calls may go on being shared, and returns the requests that were
    /// waiting for the call that has ended.
    fn end_call(
        &mut self,
        endpoint: &Endpoint,
        call: CallId,
        may_share: bool,
        now: Millis,
    ) -> CallQueue {
        let endpoints = &mut self.shared_calls.endpoints;
        if may_share && !endpoints.contains_key(endpoint) {
            if endpoints.len() >= MOST_ENDPOINTS {
                endpoints.clear();
            }
            endpoints.insert(endpoint.clone(), CallQueue::default());
        }
        let Some(queue) = endpoints.get_mut(endpoint) else { return CallQueue::default() };
        let is_awaited = queue.call.is_some_and(|(awaited, _)| awaited == call);
        let ended = if is_awaited { std::mem::take(queue) } else { CallQueue::default() };
        queue.until = if may_share { now + SHARED_FOR } else { 0 };
        ended
    }

    /// Has the first of the queued requests make a call, which the others share if they may.
    fn call_for_queue(
        &mut self,
        endpoint: &Endpoint,
        queued: Vec<(StreamId, Ticket)>,
        may_share: bool,
    ) {
        let mut queued = queued.into_iter();
        while let Some(next) = queued.next() {
            if self.waiting(next).is_none() {
                continue;
            }
            self.on_held_event(next.0, HeldEvent::RetryIsDue);
            if let Some(queue) = self.shared_calls.endpoints.get_mut(endpoint)
                && queue.call.is_some()
                && may_share
            {
                return queue.passengers.extend(queued);
            }
        }
    }

    /// Returns the request that has this ticket, unless it has ended or has stopped waiting.
    fn waiting(&mut self, (stream, ticket): (StreamId, Ticket)) -> Option<&mut HeldRequest> {
        self.held
            .get_mut(&stream)
            .map(|held| &mut **held)
            .filter(|held| held.ticket == Some(ticket))
    }
}
