//! The answers that the filter gives by itself, to the current request.

use rouse_proto::{ActorId, Reason};

use super::state::{Held, Worker};
use crate::{
    Millis, cors, headers,
    host::Host,
    refusal::{Form, Refusal},
};

impl<H: Host> Worker<H> {
    #[cold]
    pub(super) fn refuse(
        &mut self,
        reason: Reason,
        form: Form,
        actor: Option<&ActorId>,
        time_held: Option<Millis>,
    ) {
        self.counters.add_refusal(reason);
        self.answer(Refusal::new(reason, form, actor, time_held), reason.name());
    }

    pub(super) fn refuse_held(&mut self, held: &Held, reason: Reason, now: Millis) {
        let request = &held.wait.request;
        let actor = held.inquiry.is_none().then_some(&request.actor);
        match (request.form, request.asleep_status) {
            // Neither is counted as a refusal, since the browser goes on waiting.
            (Form::WaitingPage, _) if reason.is_transient() || reason == Reason::StaleRoute => {
                let time = now.saturating_sub(request.arrived);
                let page = Refusal::waiting_page(&request.actor, time, &held.wait.waiting_page);
                self.answer(page, "waiting_page");
            }
            (Form::Poll, _) if reason == Reason::ResumeInProgress => {
                self.answer(Refusal::new(reason, Form::Poll, actor, None), "waiting_page");
            }
            (form, Some(status)) if reason == Reason::ActorAsleep && form != Form::Grpc => {
                let mut answer = Refusal::empty(status);
                answer.headers.push((headers::REASON, reason.name().into()));
                self.counters.add_refusal(reason);
                self.answer(answer, reason.name());
            }
            (form, _) => self.refuse(reason, form, actor, request.time_held(now)),
        }
    }

    pub(super) fn answer(&mut self, mut answer: Refusal, details: &str) {
        if !self.config.cors_origin.is_empty() {
            cors::allow(&mut answer, &self.config.cors_origin, &self.host.request_headers());
        }
        self.keep_ticking();
        self.host.refuse(&answer, details);
    }
}
