//! This module asks the directory which actor a request is for, and with what settings.
//!
//! If [`crate::directory`] has no fresh answer, the request is held like any other, but `holding`
//! calls `Resolve` for it in place of `Wake`. When the answer comes, the request's admission starts
//! over.

use std::sync::Arc;

use prost::Message;
use rouse_proto::v1::ResolveResponse;

use super::{
    requests::{Flow, IncomingRequest, RequestStart},
    state::{CallPurpose, HeldRequest, Worker},
};
use crate::{
    Millis,
    admit::{Admission, ArrivingRequest},
    directory::{DirectoryLookup, ResolveQuery, ResolvedActor},
    hold,
    host::{Host, StreamId},
    local_reply::ReplyForm,
    naming::ActorNaming,
};

/// A request waits this long for the directory if it has a stale answer to fall back on.
const STALE_ANSWER_WAIT: Millis = 250;
const CHECK_TIMEOUT: Millis = 5000;
/// The id that stands in for the actor of a host that is not known yet, in the budget for bodies.
const UNKNOWN: &str = "unknown/host";

/// The extra state of a request that is held for the directory's answer.
pub(super) struct PendingResolve {
    /// The query that the request's `Resolve` calls send.
    pub query: ResolveQuery,
    /// An older answer, which is used if no new one comes.
    pub stale_answer: Option<Arc<ResolvedActor>>,
    start: RequestStart,
}

impl<H: Host> Worker<H> {
    /// Looks a query up in the directory's cache, and queues a check of the version if one is due.
    pub(super) fn consult_directory(
        &mut self,
        query: &ResolveQuery,
        now: Millis,
    ) -> DirectoryLookup {
        let kept = self.shortcuts.answers.get(query);
        if let Some(entry) = kept.filter(|entry| self.directory_stamp.confirms(entry, now)) {
            return DirectoryLookup::Fresh { entry: entry.clone(), wants_check: false };
        }
        let lookup = self.shared.lock().directory.find(query, now);
        if let DirectoryLookup::Fresh { entry, .. } = &lookup
            && entry.actor.is_some()
        {
            self.shortcuts.answers.put(query.clone(), entry.clone());
        }
        if let DirectoryLookup::Fresh { wants_check: true, .. } = lookup {
            self.shared.lock().checks.push(query.clone());
            self.keep_ticking();
        }
        lookup
    }

    /// Holds the request until the directory has answered. Its deadline comes from a provisional
    /// admission, with none of the actor's own settings.
    #[cold]
    pub(super) fn hold_for_resolve(
        &mut self,
        incoming: &IncomingRequest<H::Pairs>,
        arrival: &ArrivingRequest<H::Pairs>,
        naming: ActorNaming,
        stale_answer: Option<Arc<ResolvedActor>>,
    ) -> Flow {
        let start = incoming.start;
        let known = stale_answer.as_ref().and_then(|entry| entry.actor.clone());
        let actor = known.or_else(|| UNKNOWN.parse().ok());
        let provisional = ResolvedActor { actor, ..ResolvedActor::default() };
        let mut request = match arrival.admit(&naming, &provisional) {
            Admission::Serve(request) => request,
            other => return self.act_on(other, incoming, None),
        };
        if request.form == ReplyForm::WaitingPage {
            request.form = ReplyForm::Page;
            request.deadline = start.time + self.config.hold().max(hold::LOOKUP_ONLY);
        }
        if stale_answer.is_some() {
            request.deadline = request.deadline.min(incoming.now + STALE_ANSWER_WAIT);
        }
        let pending_resolve = PendingResolve { query: naming.query, stale_answer, start };
        self.hold(incoming, request, Some(pending_resolve))
    }

    /// Sends the queued checks of the directory's answers.
    pub(super) fn send_checks(&mut self, now: Millis) {
        let checks = std::mem::take(&mut self.shared.lock().checks);
        for query in checks {
            let message = query.message().encode_to_vec();
            let purpose = CallPurpose::DirectoryCheck { query, called: now };
            self.call("Resolve", &message, &[], CHECK_TIMEOUT, purpose);
        }
    }

    /// Decodes and caches the reply to a `Resolve` call, and returns the new entry. An empty `body`
    /// stands for a failed call, and gives `None`.
    pub(super) fn store_directory_answer(
        &mut self,
        query: &ResolveQuery,
        body: &[u8],
        called: Millis,
    ) -> Option<Arc<ResolvedActor>> {
        let answer = ResolveResponse::decode(body).unwrap_or_default();
        self.shared.lock().directory.learn(query, answer, called)
    }

    /// Returns the answer to admit a held request by, once its call has ended: the new answer, or
    /// else the stale one. `body` is empty if the call failed. Returns `None` if the request has to
    /// go on asking, or is not waiting for the directory.
    pub(super) fn resolve_result(
        &mut self,
        held: &HeldRequest,
        body: &[u8],
    ) -> Option<Arc<ResolvedActor>> {
        let PendingResolve { query, stale_answer, .. } = held.pending_resolve.as_ref()?;
        // A call that failed because its client allowed almost no time says nothing about the
        // coordinators, so it does not mark them as unreachable.
        let is_fair = held.wait.request.deadline >= held.wait.called + STALE_ANSWER_WAIT / 2;
        let learn = || self.store_directory_answer(query, body, held.wait.called);
        (is_fair || !body.is_empty()).then(learn).flatten().or_else(|| stale_answer.clone())
    }

    /// Admits the current request once more from the start, because its actor has gone and its host
    /// names another, as after a rename.
    #[cold]
    pub(super) fn follow_move(&mut self, stream: StreamId, held: &HeldRequest, now: Millis) {
        self.stop_holding(stream, held);
        self.shared.lock().directory.distrust();
        if let Some(mut start) = held.second_chance {
            start.first_deadline = Some(held.wait.request.deadline);
            if self.begin(stream, start, None, now) == Flow::Continue {
                self.host.resume();
            }
        }
    }

    /// Stops holding the current request, admits it again with the directory's answer, and resumes
    /// it if it can go on at once.
    pub(super) fn start_over(
        &mut self,
        stream: StreamId,
        held: &HeldRequest,
        entry: Arc<ResolvedActor>,
        now: Millis,
    ) {
        self.stop_holding(stream, held);
        if let Some(PendingResolve { start, .. }) = held.pending_resolve
            && self.begin(stream, start, Some(entry), now) == Flow::Continue
        {
            self.host.resume();
        }
    }
}
