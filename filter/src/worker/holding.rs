//! This module holds paused requests. It passes each event to the request's [`WakeWait`], and
//! carries out the steps that come back, until the request is sent on or refused.
//!
//! `requests` and `resolving` start a hold, and `events` brings the answers and timers. The request
//! is the host's current one while its steps are carried out.

use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
};

use prost::Message;
use rouse_proto::Reason;

use super::{
    counters::CounterKind,
    requests::{Flow, IncomingRequest},
    resolving::PendingResolve,
    state::{CallPurpose, HeldRequest, SentRequest, Worker},
};
use crate::{
    Millis,
    directory::ResolvedActor,
    headers, hold,
    host::{Host, Pairs, StreamId},
    local_reply::{LocalReply, ReplyForm},
    obstacles::peek_time,
    request::ActorRequest,
    wait::{GrantedRoute, WaitStep, WakeReply, WakeWait},
};

/// An event that a held request has been waiting for.
pub(super) enum HeldEvent<'a> {
    /// The request's call has ended with this message, which is empty if the call failed.
    Answered(&'a [u8]),
    /// The pause before the request's next call has ended.
    RetryIsDue,
    /// The size of a body with no stated length has to be checked.
    SizeCheckIsDue,
    /// The request has to check whether it fails open.
    DoubtCheckIsDue,
    /// The probes that the request was waiting for have reached its actor, or have been given up.
    ProbesHaveEnded,
}

impl<H: Host> Worker<H> {
    /// Starts holding the current request, and takes its first step, which may already be a
    /// refusal. With `pending_resolve` the request waits for the directory, and otherwise for a
    /// route. It goes on at once if it fails open.
    #[cold]
    pub(super) fn hold(
        &mut self,
        incoming: &IncomingRequest<H::Pairs>,
        mut request: ActorRequest,
        pending_resolve: Option<PendingResolve>,
    ) -> Flow {
        let IncomingRequest { stream, head, headers: all_headers, start, now, .. } = *incoming;
        if self.config.fail_open && self.is_in_doubt(&request.actor, now) {
            self.pass(stream, &request, pending_resolve.as_ref(), now);
            return Flow::Continue;
        }
        request.deadline = request.deadline.min(start.first_deadline.unwrap_or(Millis::MAX));
        let is_named_by_host = head.actor.is_none()
            && head.destination.is_none()
            && self.config.target_header.is_none();
        let may_move = self.config.directory && !self.config.is_internal() && is_named_by_host;
        let second_chance = (may_move && start.first_deadline.is_none()).then_some(start);
        let (mut wait, step) = WakeWait::start(request, now);
        (wait.host, wait.origin) = (head.own_host(), head.origin());
        let is_whole =
            headers::gather(&self.config.pass_header, all_headers.pairs(), &mut wait.context);
        if !is_whole {
            self.warn(|_| {
                "rouse left a header out of a request's context, which may have 4 KiB".into()
            });
        }
        let trace = head.trace_metadata();
        let mut held = Box::new(HeldRequest {
            wait,
            pending_resolve,
            second_chance,
            trace,
            call: None,
            ticket: None,
            due: 0,
            size_check_at: None,
            cost: 0,
            doubt: None,
            probed: None,
            has_proof: false,
            is_passing: false,
        });
        self.begin_doubt(stream, &mut held, start.time);
        let step = self.admit_body(stream, &mut held, now).map_or_else(WaitStep::Refuse, |()| step);
        let step = self.share_call(stream, &mut held, step, now);
        self.take_step(stream, held, step, now);
        Flow::Pause
    }

    /// Makes a held request the current one, and takes the step that follows from the event. It
    /// does nothing if the request is not held.
    pub(super) fn on_held_event(&mut self, stream: StreamId, event: HeldEvent) {
        if !self.host.enter(stream) {
            return;
        }
        let Some(mut held) = self.held.remove(&stream) else { return };
        let now = self.host.now();
        let ends_pause = matches!(event, HeldEvent::Answered(_) | HeldEvent::RetryIsDue);
        if held.ticket.take_if(|_| ends_pause).is_some() {
            self.retries.remove(&(held.due, stream));
        }
        if matches!(event, HeldEvent::Answered(_)) {
            held.call = None;
            self.peeks.remove(&(held.due, stream));
        }
        // Outside a replay, the size of a body that is about to go on need not be checked.
        let needs_size =
            matches!(event, HeldEvent::SizeCheckIsDue) || held.wait.request.replays > 0;
        let checked =
            if needs_size { self.check_body_size(stream, &mut held, now) } else { Ok(()) };
        let step = match (checked, event) {
            (Err(reason), _) => WaitStep::Refuse(reason),
            (Ok(()), HeldEvent::Answered(body)) => match self.step_after(&mut held, body, now) {
                Continue(step) => step,
                Break(Some(entry)) => return self.start_over(stream, &held, entry, now),
                Break(None) => return self.follow_move(stream, &held, now),
            },
            (Ok(()), HeldEvent::RetryIsDue) if held.is_passing => {
                return self.pass_held(stream, &held, now);
            }
            (Ok(()), HeldEvent::RetryIsDue) if held.probed.is_some() => {
                WaitStep::Refuse(Reason::ResumeInProgress)
            }
            (Ok(()), HeldEvent::RetryIsDue) => {
                let pending_resolve = held.pending_resolve.as_ref();
                match pending_resolve.and_then(|pending| pending.stale_answer.clone()) {
                    Some(entry) => return self.start_over(stream, &held, entry, now),
                    None => held.wait.on_time(now),
                }
            }
            (Ok(()), HeldEvent::ProbesHaveEnded) => {
                self.retries.remove(&(held.due, stream));
                (held.probed, held.has_proof) = (None, true);
                self.begin_doubt(stream, &mut held, now);
                held.wait.on_time(now)
            }
            (Ok(()), HeldEvent::DoubtCheckIsDue)
                if self.has_doubted_too_long(stream, &mut held, now) =>
            {
                return self.pass_held(stream, &held, now);
            }
            (Ok(()), HeldEvent::SizeCheckIsDue | HeldEvent::DoubtCheckIsDue) => {
                self.held.insert(stream, held);
                return;
            }
        };
        self.take_step(stream, held, step, now);
    }

    /// Stops holding a request that has ended, or that Envoy has answered by itself. It does
    /// nothing if the request is not held.
    pub(super) fn abandon(&mut self, stream: StreamId) {
        self.abandon_unsorted(stream);
        if let Some(held) = self.held.remove(&stream) {
            self.stop_holding(stream, &held);
            self.count(CounterKind::Abandoned);
        }
    }

    /// Returns the step that follows a call's end. If the request was waiting for the directory and
    /// has an answer to go by, the wait ends with that answer. It ends with no answer if the
    /// request's host has come to name another actor.
    fn step_after(
        &mut self,
        held: &mut HeldRequest,
        body: &[u8],
        now: Millis,
    ) -> ControlFlow<Option<Arc<ResolvedActor>>, WaitStep> {
        if let Some(entry) = self.resolve_result(held, body) {
            return Break(Some(entry));
        }
        let answer =
            if held.pending_resolve.is_some() { WakeReply::Lost } else { WakeReply::decode(body) };
        if matches!(answer, WakeReply::Refusal { has_moved: true, .. })
            && held.second_chance.is_some()
        {
            return Break(None);
        }
        if answer == WakeReply::Lost {
            self.count(CounterKind::LostCall);
        }
        Continue(held.wait.on_answer(answer, now, &mut self.obstacles, &mut self.rng))
    }

    /// Carries out steps until the request has to wait again, or has been sent on or refused.
    fn take_step(
        &mut self,
        stream: StreamId,
        mut held: Box<HeldRequest>,
        mut step: WaitStep,
        now: Millis,
    ) {
        loop {
            step = match step {
                WaitStep::Call { timeout } => {
                    let (method, message) = match &held.pending_resolve {
                        Some(pending) => ("Resolve", pending.query.message().encode_to_vec()),
                        None => ("Wake", held.wait.message(self.id)),
                    };
                    let purpose = CallPurpose::Request(stream);
                    held.call = self.call(method, &message, &held.trace, timeout, purpose);
                    if let Some(call) = held.call {
                        self.shared_calls.note_call(&held, call);
                        held.due = peek_time(now, timeout);
                        self.peeks.insert((held.due, stream));
                        break;
                    }
                    // The call was turned down at once. A request cannot be resumed from inside its
                    // own callback, so one that has a stale answer to go by waits for the tick.
                    let next = self.step_after(&mut held, &[], now).continue_value();
                    next.unwrap_or(WaitStep::Pause { until: now })
                }
                WaitStep::Pause { until } => {
                    held.due = until;
                    self.retries.insert((until, stream));
                    break;
                }
                WaitStep::Release { route, is_late } => {
                    if is_late {
                        self.warn(|_| "rouse gets routes after their promise has ended, and uses them uncached; raise route_ttl_ms".into());
                    }
                    match self.release(stream, &mut held, route, now) {
                        Break(()) => return,
                        Continue(step) => step,
                    }
                }
                // A request cannot be resumed from inside its own callback, so it waits for the tick.
                WaitStep::Refuse(reason) if self.passes_instead(&held, reason, now) => {
                    self.cancel_waiting(stream, &held);
                    (held.call, held.is_passing) = (None, true);
                    WaitStep::Pause { until: now }
                }
                WaitStep::Refuse(reason) => {
                    self.stop_holding(stream, &held);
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

    /// Sends a held request on, or tells a poll that its actor is ready. If the request cannot be
    /// sent yet, it continues with the step to take instead.
    fn release(
        &mut self,
        stream: StreamId,
        held: &mut HeldRequest,
        mut route: GrantedRoute,
        now: Millis,
    ) -> ControlFlow<(), WaitStep> {
        let request @ ActorRequest { actor, form, .. } = &held.wait.request;
        if request.waited {
            self.shared.lock().wakes.note(actor, held.wait.started, now);
        }
        let ready_path = std::mem::take(&mut route.last_wake.ready_path);
        let may_need_proof = !held.has_proof || route.last_wake.was_waited_for();
        let target = self.learn(&request.endpoint(), route, now);
        if let Some(woke) = target.woke.filter(|_| may_need_proof)
            && let Some(key) = self.unproven_cluster(actor, None, &target, now)
        {
            self.await_proof(stream, held, key, (woke, ready_path), now);
            return Continue(WaitStep::Pause { until: held.wait.request.deadline });
        }
        if *form == ReplyForm::Poll {
            self.stop_holding(stream, held);
            self.answer(LocalReply::empty(204), "ready");
            return Break(());
        }
        // A login would lose its connection at an address that Envoy is still taking note of, unless
        // it is the first request to go there.
        let is_early_login = request.client.is_some() && now < target.takes_logins_from();
        if is_early_login && !target.place.is_new && target.takes_logins_from() < request.deadline {
            return Continue(WaitStep::Pause { until: target.takes_logins_from() });
        }
        if !self.note_sent(stream, request, &target, None, now) {
            return Continue(held.wait.on_time(now));
        }
        if let Err(reason) = self.route(request, &target) {
            return Continue(WaitStep::Refuse(reason));
        }
        self.deduct_time_held(request, now);
        // Each hop of a replay keeps its own copy of the body until the response, so a replay stays
        // charged until then.
        let cost = if request.replays > 0 { std::mem::take(&mut held.cost) } else { 0 };
        self.stop_holding(stream, held);
        if request.replays == 0 {
            self.count(if request.waited { CounterKind::Woken } else { CounterKind::LookedUp });
        }
        let (endpoint, form, time_held) = (request.endpoint(), *form, request.time_held(now));
        self.sent.insert(stream, SentRequest { endpoint, form, time_held, cost });
        self.host.resume();
        Break(())
    }

    /// Lets a held request go on with no route from a coordinator.
    fn pass_held(&mut self, stream: StreamId, held: &HeldRequest, now: Millis) {
        let request = &held.wait.request;
        self.stop_holding(stream, held);
        self.pass(stream, request, held.pending_resolve.as_ref(), now);
        self.deduct_time_held(request, now);
        self.host.resume();
    }

    /// Shortens the current request's `grpc-timeout` to what is left of it.
    fn deduct_time_held(&self, request: &ActorRequest, now: Millis) {
        if let Some(deadline) = request.grpc_deadline {
            let rest = hold::format_grpc_timeout(deadline.saturating_sub(now));
            self.host.set_request_header(headers::GRPC_TIMEOUT, &rest);
        }
    }

    /// Cancels all that a held request waits for, and refunds the cost of its body.
    pub(super) fn stop_holding(&mut self, stream: StreamId, held: &HeldRequest) {
        self.cancel_waiting(stream, held);
        self.refund(&held.wait.request.actor, held.cost);
    }

    /// Cancels a held request's call and its timers, and takes it off its cluster's waiters.
    fn cancel_waiting(&mut self, stream: StreamId, held: &HeldRequest) {
        if let Some(call) = held.call {
            self.calls.remove(&call);
            self.host.cancel_call(call);
        }
        self.peeks.remove(&(held.due, stream));
        self.retries.remove(&(held.due, stream));
        held.size_check_at.inspect(|due| _ = self.size_checks.remove(&(*due, stream)));
        held.doubt.inspect(|doubt| _ = self.doubt_checks.remove(&(doubt.check_at, stream)));
        held.probed.as_ref().inspect(|key| self.probes.leave(key, stream));
    }
}
