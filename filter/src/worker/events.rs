//! What happens between a request's own callbacks: answers from coordinators, and the tick.

use prost::Message;
use rouse_proto::{
    Reason,
    v1::{PeekRequest, PeekResponse},
};

use super::{
    holding::Occasion,
    state::{Caller, Worker, pop_due},
};
use crate::{
    Millis,
    host::{CallId, Host, StreamId},
    obstacles::PEEK_TIMEOUT,
    wait::{Answer, Lent},
};

const CALLS_PER_TICK: usize = 64;
/// Long, because a late answer from a slow coordinator still extends the route.
const REFRESH_TIMEOUT: Millis = 5000;

impl<H: Host> Worker<H> {
    /// `body` is `None` if the call failed.
    pub fn on_answer(&mut self, call: CallId, body: Option<&[u8]>) {
        let Some(caller) = self.calls.remove(&call) else { return };
        let now = self.host.now();
        if body.is_some() {
            self.obstacles.note_answer(now);
        }
        let body = body.unwrap_or_default();
        match caller {
            Caller::Request(stream) => self.attend(stream, Occasion::Answered(body)),
            Caller::Check { question, called } => drop(self.learn_entry(&question, body, called)),
            // Refreshes may overlap, and be answered in any order.
            Caller::Refresh { endpoint, called } if self.has_learned_since(&endpoint, called) => {}
            Caller::Refresh { endpoint, called } => {
                match Answer::decode(body, endpoint.port.as_ref()) {
                    Answer::Route { place, valid, usable, .. } => {
                        let (valid_until, is_managed) = (called.saturating_add(valid), usable > 0);
                        self.learn(&endpoint, Lent { place, valid_until, is_managed }, now);
                    }
                    Answer::Refusal { reason, .. }
                        if !reason.is_transient() && reason != Reason::TooManyWaiters =>
                    {
                        self.forget(&endpoint);
                    }
                    // The route stays until its promise ends.
                    Answer::Refusal { .. } | Answer::Lost => {}
                }
            }
            Caller::Report(batch) => self.on_report_answer(&batch, body, now),
            Caller::Review { called, .. } => self.end_streams_of_sleepers(body, called),
            Caller::Peek(_, actor) => {
                let response = PeekResponse::decode(body).unwrap_or_default();
                if let Some(reason) = Reason::from_name(&response.reason) {
                    self.obstacles.note(&actor, reason, now);
                }
            }
        }
    }

    pub fn on_tick(&mut self) {
        // These first, while no request is current.
        self.run_errands();
        self.run_timers();
        let has_work = self.flush_counts()
            || self.next_timer().is_some()
            || self.shared.lock().next_errand().is_some();
        if !has_work {
            self.is_ticking = false;
            self.host.set_ticking(false);
        }
    }

    /// The calls that are for no one request. Any worker that shares its state can make them.
    pub fn run_errands(&mut self) {
        let now = self.host.now();
        self.send_reports(now);
        self.send_refreshes(now);
        self.send_check(now);
    }

    pub fn run_timers(&mut self) {
        let now = self.host.now();
        self.send_peeks(now);
        self.review_passive_streams(now);
        self.check_lingering(now);
        while let Some(stream) = pop_due(&mut self.weighings, now) {
            self.attend(stream, Occasion::WeighingIsDue);
        }
        while let Some(stream) = pop_due(&mut self.retries, now) {
            self.attend(stream, Occasion::RetryIsDue);
        }
    }

    /// When `run_timers` next has work, and for which request.
    pub fn next_timer(&self) -> Option<(Millis, StreamId)> {
        let timers = [&self.retries, &self.peeks, &self.weighings, &self.uploads.checks];
        timers
            .iter()
            .filter_map(|timers| timers.first().copied())
            .chain(self.passive.next_review())
            .min()
    }

    /// Whether anything had been counted.
    pub fn flush_counts(&mut self) -> bool {
        self.counters.flush(&self.host)
    }

    fn send_refreshes(&mut self, now: Millis) {
        for _ in 0..CALLS_PER_TICK {
            let Some((endpoint, message)) = self.shared.lock().refreshes.pop_front() else {
                return;
            };
            let caller = Caller::Refresh { endpoint, called: now };
            self.call("Wake", &message.encode_to_vec(), &[], REFRESH_TIMEOUT, caller);
        }
    }

    fn send_peeks(&mut self, now: Millis) {
        let mut sent = 0;
        while sent < CALLS_PER_TICK
            && let Some(stream) = pop_due(&mut self.peeks, now)
        {
            let held = self.held.get(&stream).filter(|held| held.inquiry.is_none());
            let actor = held.map(|held| held.wait.request.actor.clone());
            if let Some(actor) = actor.filter(|actor| self.obstacles.should_peek(actor, now)) {
                let message = PeekRequest { actor: actor.to_string() }.encode_to_vec();
                self.call("Peek", &message, &[], PEEK_TIMEOUT, Caller::Peek(stream, actor));
                sent += 1;
            }
        }
    }
}
