//! Asking the directory about a request, which is held meanwhile like any other.

use std::sync::Arc;

use prost::Message;
use rouse_proto::v1::ResolveResponse;

use super::{
    requests::{Flow, Incoming, Start},
    state::{Caller, Held, Worker},
};
use crate::{
    Millis,
    admit::{Admission, Arrival},
    directory::{Entry, Knowledge, Question},
    hold,
    host::{Host, StreamId},
    naming::Naming,
    refusal::Form,
};

/// How long a request waits for the directory if it has an older answer to go by.
const PATIENCE: Millis = 250;
const CHECK_TIMEOUT: Millis = 5000;
/// Stands in for the actor of a host that is not known yet, in the budget for bodies.
const UNKNOWN: &str = "unknown/host";

pub(super) struct Inquiry {
    pub question: Question,
    /// An older answer, to go by if no new one comes.
    pub kept: Option<Arc<Entry>>,
    start: Start,
}

pub(super) enum Verdict {
    Known(Arc<Entry>),
    Ask(Option<Arc<Entry>>),
}

impl<H: Host> Worker<H> {
    pub(super) fn consult(&mut self, question: &Question, now: Millis) -> Verdict {
        let knowledge = self.shared.lock().directory.find(question, now);
        match knowledge {
            Knowledge::None => Verdict::Ask(None),
            Knowledge::Doubtful(entry) => Verdict::Ask(Some(entry)),
            Knowledge::Good { entry, wants_check } => {
                if wants_check {
                    self.shared.lock().check = Some(question.clone());
                    self.keep_ticking();
                }
                Verdict::Known(entry)
            }
        }
    }

    /// Holds the request until the directory has answered.
    #[cold]
    pub(super) fn inquire(
        &mut self,
        incoming: &Incoming<H::Pairs>,
        arrival: &Arrival<H::Pairs>,
        naming: Naming,
        kept: Option<Arc<Entry>>,
    ) -> Flow {
        let start = incoming.start;
        let known = kept.as_ref().and_then(|entry| entry.actor.clone());
        let actor = known.or_else(|| UNKNOWN.parse().ok());
        let mut request = match arrival.admit(&naming, &Entry { actor, ..Entry::default() }) {
            Admission::Serve(request) => request,
            other => return self.act_on(other, incoming, None),
        };
        if request.form == Form::WaitingPage {
            request.form = Form::Page;
            request.deadline = start.time + self.config.hold().max(hold::LOOKUP_ONLY);
        }
        if kept.is_some() {
            request.deadline = request.deadline.min(start.time + PATIENCE);
        }
        self.hold(incoming, request, Some(Inquiry { question: naming.question, kept, start }));
        Flow::Pause
    }

    pub(super) fn send_check(&mut self, now: Millis) {
        let check = self.shared.lock().check.take();
        if let Some(question) = check {
            let message = question.message().encode_to_vec();
            let caller = Caller::Check { question, called: now };
            self.call("Resolve", &message, &[], CHECK_TIMEOUT, caller);
        }
    }

    pub(super) fn learn_entry(
        &mut self,
        question: &Question,
        body: &[u8],
        called: Millis,
    ) -> Option<Arc<Entry>> {
        let answer = ResolveResponse::decode(body).unwrap_or_default();
        self.shared.lock().directory.learn(question, answer, called)
    }

    /// An empty body if the call failed. `None` if the request has to go on asking.
    pub(super) fn settle_inquiry(&mut self, held: &Held, body: &[u8]) -> Option<Arc<Entry>> {
        let inquiry = held.inquiry.as_ref()?;
        // A client that allows no time says nothing about the coordinators.
        let is_fair = held.wait.request.deadline >= held.wait.called + PATIENCE / 2;
        let learn = || self.learn_entry(&inquiry.question, body, held.wait.called);
        (is_fair || !body.is_empty()).then(learn).flatten().or_else(|| inquiry.kept.clone())
    }

    /// For the current request, which is no longer held.
    pub(super) fn start_over(
        &mut self,
        stream: StreamId,
        held: &Held,
        entry: Arc<Entry>,
        now: Millis,
    ) {
        if let Some(Inquiry { start, .. }) = held.inquiry
            && self.begin(stream, start, Some(entry), now) == Flow::Continue
        {
            self.host.resume();
        }
    }
}
