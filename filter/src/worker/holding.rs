//! Carries out the steps of a paused request. It is the current one throughout.

use rouse_proto::Reason;

use super::{
    counters::Count,
    state::{Caller, Held, Sent, Worker},
};
use crate::{
    Millis,
    headers::{self, RequestHead},
    hold,
    host::{Host, StreamId},
    obstacles::peek_time,
    request::Request,
    wait::{Answer, Lent, Step, Wait},
};

/// Why a held request is being attended to.
pub(super) enum Occasion {
    Answered(Answer),
    RetryIsDue,
    WeighingIsDue,
}

impl<H: Host> Worker<H> {
    pub(super) fn hold(
        &mut self,
        stream: StreamId,
        head: &RequestHead,
        request: Request,
        now: Millis,
    ) {
        let (mut wait, step) = Wait::start(request, now);
        (wait.host, wait.origin) = (head.own_host(), head.origin());
        let trace = head.trace_metadata();
        let mut held = Box::new(Held { wait, trace, call: None, due: 0, weigh_at: None, cost: 0 });
        let step = self.admit_body(stream, &mut held, now).map_or_else(Step::Refuse, |()| step);
        self.take_step(stream, held, step, now);
    }

    pub(super) fn attend(&mut self, stream: StreamId, occasion: Occasion) {
        if !self.host.enter(stream) {
            return;
        }
        let Some(mut held) = self.held.remove(&stream) else { return };
        let now = self.host.now();
        if matches!(occasion, Occasion::Answered(_)) {
            held.call = None;
            self.peeks.remove(&(held.due, stream));
        }
        // Outside a replay, a body that is about to go on need not be weighed.
        let needs_weight =
            matches!(occasion, Occasion::WeighingIsDue) || held.wait.request.replays > 0;
        let weighed = if needs_weight { self.weigh_body(stream, &mut held, now) } else { Ok(()) };
        let step = match (weighed, occasion) {
            (Err(reason), _) => Step::Refuse(reason),
            (Ok(()), Occasion::Answered(answer)) => self.step_after(&mut held, answer, now),
            (Ok(()), Occasion::RetryIsDue) => held.wait.on_time(now),
            (Ok(()), Occasion::WeighingIsDue) => {
                self.held.insert(stream, held);
                return;
            }
        };
        self.take_step(stream, held, step, now);
    }

    /// For a request that has ended, or that Envoy has answered by itself.
    pub(super) fn abandon(&mut self, stream: StreamId) {
        if let Some(held) = self.held.remove(&stream) {
            self.stop_holding(stream, &held);
            self.refund(&held.wait.request.actor, held.cost);
            self.count(Count::Abandoned);
        }
    }

    fn step_after(&mut self, held: &mut Held, answer: Answer, now: Millis) -> Step {
        if answer == Answer::Lost {
            self.count(Count::LostCall);
        }
        held.wait.on_answer(answer, now, &mut self.obstacles, &mut self.rng)
    }

    fn take_step(&mut self, stream: StreamId, mut held: Box<Held>, mut step: Step, now: Millis) {
        loop {
            step = match step {
                Step::Call { timeout } => {
                    let (message, caller) = (held.wait.message(), Caller::Request(stream));
                    held.call = self.call("Wake", &message, &held.trace, timeout, caller);
                    if held.call.is_some() {
                        held.due = peek_time(now, timeout);
                        self.peeks.insert((held.due, stream));
                        break;
                    }
                    self.step_after(&mut held, Answer::Lost, now)
                }
                Step::Pause { until } => {
                    held.due = until;
                    self.retries.insert((until, stream));
                    break;
                }
                Step::Release { route, is_late } => {
                    if is_late {
                        self.warn(|_| "rouse gets routes after their promise has ended, and uses them uncached; raise route_ttl_ms".into());
                    }
                    match self.release(stream, &held, route, now) {
                        Ok(()) => return,
                        Err(reason) => Step::Refuse(reason),
                    }
                }
                Step::Refuse(reason) => {
                    let request = &held.wait.request;
                    self.stop_holding(stream, &held);
                    self.refund(&request.actor, held.cost);
                    return self.refuse(reason, request.is_grpc, request.time_held(now));
                }
            };
        }
        self.held.insert(stream, held);
        self.keep_ticking();
    }

    fn release(
        &mut self,
        stream: StreamId,
        held: &Held,
        route: Lent,
        now: Millis,
    ) -> Result<(), Reason> {
        let request @ Request { actor, is_grpc, .. } = &held.wait.request;
        if request.waited && self.config.pool_key.is_some() {
            self.shared.borrow_mut().wakes.note(actor, held.wait.started, now);
        }
        let target = self.learn(actor, route, now);
        self.route(stream, request, &target, now)?;
        if let Some(deadline) = request.grpc_deadline {
            let rest = hold::format_grpc_timeout(deadline.saturating_sub(now));
            self.host.set_request_header(headers::GRPC_TIMEOUT, &rest);
        }
        self.stop_holding(stream, held);
        // Each hop of a replay keeps a copy of its own until the response.
        let cost = if request.replays > 0 { held.cost } else { 0 };
        self.refund(actor, held.cost - cost);
        if request.replays == 0 {
            self.count(if request.waited { Count::Woken } else { Count::LookedUp });
        }
        let (actor, is_grpc, time_held) = (actor.clone(), *is_grpc, request.time_held(now));
        self.sent.insert(stream, Sent { actor, is_grpc, time_held, cost });
        self.host.resume();
        Ok(())
    }

    fn stop_holding(&mut self, stream: StreamId, held: &Held) {
        if let Some(call) = held.call {
            self.calls.remove(&call);
            self.host.cancel_call(call);
        }
        self.peeks.remove(&(held.due, stream));
        self.retries.remove(&(held.due, stream));
        held.weigh_at.inspect(|due| _ = self.weighings.remove(&(*due, stream)));
    }
}
