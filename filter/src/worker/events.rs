//! This module handles what happens between a request's own callbacks: answers from coordinators,
//! timers, and the calls that the worker makes in the background.
//!
//! The Wasm host drives timers and background calls through [`Worker::on_tick`]. The native host
//! runs each part of the tick by itself, when that part is due.

use prost::Message;
use rouse_proto::{
    Reason,
    v1::{PeekRequest, PeekResponse, WakeRequest},
};

use super::{
    holding::HeldEvent,
    state::{CallPurpose, Worker, pop_due},
};
use crate::{
    Millis,
    host::{CallId, Host, StreamId},
    obstacles::PEEK_TIMEOUT,
    wait::WakeReply,
};

/// One tick sends at most this many refreshes, and as many `Peek` calls.
const CALLS_PER_TICK: usize = 64;
/// The timeout of a refresh. It is long, because a late answer from a slow coordinator still
/// extends the route.
const REFRESH_TIMEOUT: Millis = 5000;

impl<H: Host> Worker<H> {
    /// Handles the end of a call to a coordinator. `body` is the reply's message, or `None` if the
    /// call failed. A call that the worker has cancelled is ignored.
    pub fn on_answer(&mut self, call: CallId, body: Option<&[u8]>) {
        let Some(purpose) = self.calls.remove(&call) else { return };
        let now = self.host.now();
        if body.is_some() {
            self.obstacles.note_answer(now);
        }
        let body = body.unwrap_or_default();
        match purpose {
            CallPurpose::Request(stream) => self.on_request_answer(stream, call, body, now),
            CallPurpose::DirectoryCheck { query, called } => {
                drop(self.store_directory_answer(&query, body, called))
            }
            // Refreshes may overlap, and be answered in any order.
            CallPurpose::Refresh { endpoint, called }
                if self.has_learned_since(&endpoint, called) => {}
            CallPurpose::Refresh { endpoint, called } => {
                match WakeReply::decode(body) {
                    WakeReply::Route(route) => {
                        drop(self.learn(&endpoint, route.granted(called), now))
                    }
                    WakeReply::Refusal { reason, .. }
                        if !reason.is_transient() && reason != Reason::TooManyWaiters =>
                    {
                        self.forget(&endpoint);
                    }
                    // After a failure that may pass, the route stays until its promise ends.
                    WakeReply::Refusal { .. } | WakeReply::Lost => {}
                }
            }
            CallPurpose::Report(batch) => self.on_report_answer(&batch, body, now),
            CallPurpose::AwaitRecall { called } => self.on_recall(body, called, now),
            CallPurpose::ListAsleep { called, .. } => self.end_streams_of_sleepers(body, called),
            CallPurpose::TunnelWake(_, wake) => self.on_tunnel_wake_answer(&wake, body, now),
            CallPurpose::ReviewTunnels { called } => self.on_tunnel_rules(body, called, now),
            CallPurpose::Sort { stream, called } => self.on_sorted(stream, body, called),
            CallPurpose::PresenceCheck { actor, called } => {
                _ = self.learn_presence(&actor, body, called)
            }
            CallPurpose::Confirm(_, actor) => self.on_confirmation(&actor, body, now),
            CallPurpose::Probe(key) => self.end_probe(key, false, now),
            CallPurpose::Peek(_, actor) => {
                let response = PeekResponse::decode(body).unwrap_or_default();
                if let Some(reason) = Reason::from_name(&response.reason) {
                    self.obstacles.note(&actor, reason, now);
                }
            }
        }
    }

    /// Does all the work that is due, and turns the tick off if no work is left.
    pub fn on_tick(&mut self) {
        // The background calls go first, while no request is current.
        self.run_background_calls();
        self.run_timers();
        let has_work = self.flush_counts()
            || self.next_timer().is_some()
            || self.shared.lock().next_background_call().is_some();
        if !has_work {
            self.is_ticking = false;
            self.host.set_ticking(false);
        }
    }

    /// Makes the calls that belong to no one request: reports, refreshes, reviews and checks of answers.
    /// Any worker that has the same shared state can make them.
    pub fn run_background_calls(&mut self) {
        let now = self.host.now();
        self.send_reports(now);
        self.send_refreshes(now);
        self.send_checks(now);
        self.send_tunnel_calls(now);
        self.send_presence_checks(now);
    }

    /// Does the timed work that is due for this worker's own requests. It changes which request is
    /// the host's current one.
    pub fn run_timers(&mut self) {
        let now = self.host.now();
        self.send_peeks(now);
        self.send_probes(now);
        self.review_passive_streams(now);
        self.review_passed_streams(now);
        self.close_tunnels(now);
        self.check_lingering(now);
        while let Some(stream) = pop_due(&mut self.size_checks, now) {
            self.on_held_event(stream, HeldEvent::SizeCheckIsDue);
        }
        while let Some(stream) = pop_due(&mut self.doubt_checks, now) {
            self.on_held_event(stream, HeldEvent::DoubtCheckIsDue);
        }
        while let Some(stream) = pop_due(&mut self.retries, now) {
            self.on_held_event(stream, HeldEvent::RetryIsDue);
        }
    }

    /// Returns when [`Self::run_timers`] next has work, and for which request.
    pub fn next_timer(&self) -> Option<(Millis, StreamId)> {
        let timers = [
            &self.retries,
            &self.peeks,
            &self.size_checks,
            &self.doubt_checks,
            &self.uploads.checks,
        ];
        timers
            .iter()
            .filter_map(|timers| timers.first().copied())
            .chain(self.passive.next_review())
            .chain(self.passed.next_review())
            .chain(self.tunnels.next_look())
            .chain(self.probes.next_due())
            .min()
    }

    /// Hands the worker's counts to Envoy. Returns whether anything had been counted.
    pub fn flush_counts(&mut self) -> bool {
        self.counters.flush(&self.host)
    }

    fn send_refreshes(&mut self, now: Millis) {
        for _ in 0..CALLS_PER_TICK {
            let Some((endpoint, message)) = self.shared.lock().refreshes.pop_front() else {
                return;
            };
            let message = WakeRequest { worker: self.id, sent_ms: now, ..message };
            let purpose = CallPurpose::Refresh { endpoint, called: now };
            self.call("Wake", &message.encode_to_vec(), &[], REFRESH_TIMEOUT, purpose);
        }
    }

    fn send_peeks(&mut self, now: Millis) {
        let mut sent = 0;
        while sent < CALLS_PER_TICK
            && let Some(stream) = pop_due(&mut self.peeks, now)
        {
            let held = self.held.get(&stream).filter(|held| held.pending_resolve.is_none());
            let actor = held.map(|held| held.wait.request.actor.clone());
            if let Some(actor) = actor.filter(|actor| self.obstacles.should_peek(actor, now)) {
                let message =
                    PeekRequest { actor: actor.to_string(), looks_up: false }.encode_to_vec();
                self.call("Peek", &message, &[], PEEK_TIMEOUT, CallPurpose::Peek(stream, actor));
                sent += 1;
            }
        }
    }
}
