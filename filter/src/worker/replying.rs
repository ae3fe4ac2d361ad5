//! This module sends the replies that the filter gives by itself: refusals, waiting pages and the
//! answers to their polls. Each function answers the host's current request, with a reply that
//! [`crate::local_reply`] builds.

use rouse_proto::{ActorId, Reason};

use super::state::{HeldRequest, Worker};
use crate::{
    Millis, cors, headers,
    host::Host,
    local_reply::{LocalReply, ReplyForm},
};

impl<H: Host> Worker<H> {
    /// Refuses the current request, and counts the refusal.
    #[cold]
    pub(super) fn refuse(
        &mut self,
        reason: Reason,
        form: ReplyForm,
        actor: Option<&ActorId>,
        time_held: Option<Millis>,
    ) {
        self.counters.add_refusal(reason);
        self.answer(LocalReply::new(reason, form, actor, time_held), reason.name());
    }

    /// Answers a held request whose wait has ended with no route. A browser may get the waiting
    /// page in place of the refusal, and a passive request the status that its rule gives.
    pub(super) fn refuse_held(&mut self, held: &HeldRequest, reason: Reason, now: Millis) {
        let request = &held.wait.request;
        let actor = held.pending_resolve.is_none().then_some(&request.actor);
        match (request.form, request.asleep_status) {
            // The waiting page and the answer to its poll are not counted as refusals, since the
            // browser goes on waiting.
            (ReplyForm::WaitingPage, _)
                if reason.is_transient() || reason == Reason::StaleRoute =>
            {
                let time = now.saturating_sub(request.arrived);
                let page = LocalReply::waiting_page(&request.actor, time, &held.wait.waiting_page);
                self.answer(page, "waiting_page");
            }
            (ReplyForm::Poll, _) if reason == Reason::ResumeInProgress => {
                self.answer(LocalReply::new(reason, ReplyForm::Poll, actor, None), "waiting_page");
            }
            (form, Some(status)) if reason == Reason::ActorAsleep && form != ReplyForm::Grpc => {
                let mut answer = LocalReply::empty(status);
                answer.headers.push((headers::REASON, reason.name().into()));
                self.counters.add_refusal(reason);
                self.answer(answer, reason.name());
            }
            (form, _) => self.refuse(reason, form, actor, request.time_held(now)),
        }
    }

    /// Sends a reply to the current request, with CORS headers if its origin is allowed. `details`
    /// shows in Envoy's access log.
    pub(super) fn answer(&mut self, mut answer: LocalReply, details: &str) {
        if !self.config.cors_origin.is_empty() {
            cors::allow(&mut answer, &self.config.cors_origin, &self.host.request_headers());
        }
        self.keep_ticking();
        self.host.refuse(&answer, details);
    }
}
