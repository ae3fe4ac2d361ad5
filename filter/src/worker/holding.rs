//! Carries out the steps of a paused request. It is the current one throughout.

use std::sync::Arc;

use prost::Message;
use rouse_proto::Reason;

use super::{
    asking::Inquiry,
    counters::Count,
    requests::Incoming,
    state::{Caller, Held, Sent, Worker},
};
use crate::{
    Millis,
    directory::Entry,
    headers, hold,
    host::{Host, Pairs, StreamId},
    obstacles::peek_time,
    refusal::{Form, Refusal},
    request::Request,
    wait::{Answer, Lent, Step, Wait},
};

/// Why a held request is being attended to.
pub(super) enum Occasion<'a> {
    /// With nothing, if the call failed.
    Answered(&'a [u8]),
    RetryIsDue,
    WeighingIsDue,
}

impl<H: Host> Worker<H> {
    #[cold]
    pub(super) fn hold(
        &mut self,
        incoming: &Incoming<H::Pairs>,
        request: Request,
        inquiry: Option<Inquiry>,
    ) {
        let Incoming { stream, head, headers: all_headers, now, .. } = *incoming;
        let (mut wait, step) = Wait::start(request, now);
        (wait.host, wait.origin) = (head.own_host(), head.origin());
        let is_whole =
            headers::gather(&self.config.pass_header, all_headers.pairs(), &mut wait.context);
        if !is_whole {
            self.warn(|_| {
                "rouse left a header out of a request's context, which may have 4 KiB".into()
            });
        }
        let trace = head.trace_metadata();
        let mut held =
            Box::new(Held { wait, inquiry, trace, call: None, due: 0, weigh_at: None, cost: 0 });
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
            (Ok(()), Occasion::Answered(body)) => match self.step_after(&mut held, body, now) {
                Ok(step) => step,
                Err(entry) => return self.end_inquiry(stream, &held, entry, now),
            },
            (Ok(()), Occasion::RetryIsDue) => {
                match held.inquiry.as_ref().and_then(|inquiry| inquiry.kept.clone()) {
                    Some(entry) => return self.end_inquiry(stream, &held, entry, now),
                    None => held.wait.on_time(now),
                }
            }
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

    fn end_inquiry(&mut self, stream: StreamId, held: &Held, entry: Arc<Entry>, now: Millis) {
        self.stop_holding(stream, held);
        self.refund(&held.wait.request.actor, held.cost);
        self.start_over(stream, held, entry, now);
    }

    /// The next step, or else what the directory has said.
    fn step_after(
        &mut self,
        held: &mut Held,
        body: &[u8],
        now: Millis,
    ) -> Result<Step, Arc<Entry>> {
        if let Some(entry) = self.settle_inquiry(held, body) {
            return Err(entry);
        }
        let answer = if held.inquiry.is_some() {
            Answer::Lost
        } else {
            Answer::decode(body, held.wait.request.port.as_ref())
        };
        if answer == Answer::Lost {
            self.count(Count::LostCall);
        }
        Ok(held.wait.on_answer(answer, now, &mut self.obstacles, &mut self.rng))
    }

    fn take_step(&mut self, stream: StreamId, mut held: Box<Held>, mut step: Step, now: Millis) {
        loop {
            step = match step {
                Step::Call { timeout } => {
                    let (method, message) = match &held.inquiry {
                        Some(inquiry) => ("Resolve", inquiry.question.message().encode_to_vec()),
                        None => ("Wake", held.wait.message()),
                    };
                    let caller = Caller::Request(stream);
                    held.call = self.call(method, &message, &held.trace, timeout, caller);
                    if held.call.is_some() {
                        held.due = peek_time(now, timeout);
                        self.peeks.insert((held.due, stream));
                        break;
                    }
                    // It cannot go on from inside its own callback, so that waits for the tick.
                    self.step_after(&mut held, &[], now).unwrap_or(Step::Pause { until: now })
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
                    self.stop_holding(stream, &held);
                    self.refund(&held.wait.request.actor, held.cost);
                    // A refusal at the deadline has no time left to wait for the upload.
                    if reason.is_transient() {
                        self.uploads.forget(stream);
                    }
                    return self.refuse_held(&held, reason, now);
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
        let request @ Request { actor, form, .. } = &held.wait.request;
        if request.waited {
            self.shared.lock().wakes.note(actor, held.wait.started, now);
        }
        let target = self.learn(&request.endpoint(), route, now);
        if *form == Form::Poll {
            self.stop_holding(stream, held);
            self.refund(actor, held.cost);
            self.answer(Refusal::empty(204), "ready");
            return Ok(());
        }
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
        let (endpoint, form, time_held) = (request.endpoint(), *form, request.time_held(now));
        self.sent.insert(stream, Sent { endpoint, form, time_held, cost });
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
