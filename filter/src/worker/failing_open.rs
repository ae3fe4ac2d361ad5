//! This module lets held requests go on along their Envoy routes, under `fail_open`.
//!
//! A wake and a coordinator that has hung both leave a `Wake` call unanswered. So a request stays
//! held only while coordinators keep confirming that its actor is down. Once one request has
//! passed for lack of that, [`crate::doubted`] lets the actor's next ones pass at once.

use rouse_proto::{
    ActorId, Reason,
    filter_config::NameBy,
    v1::{Mode, Presence},
};

use super::{
    counters::CounterKind,
    resolving::PendingResolve,
    sorting::presence_in,
    state::{CallPurpose, HeldRequest, Worker},
};
use crate::{
    Millis,
    host::{Host, StreamId},
    local_reply::ReplyForm,
    obstacles::{PEEK_INTERVAL, PEEK_TIMEOUT},
    request::ActorRequest,
};

/// A request's first question is sent after this long, by when a running actor has been looked up.
const FIRST_CHECK: Millis = 100;
/// A request passes when its question has had no confirmation for this long. With the interval
/// between questions, that is under a second from a coordinator's last answer.
const PATIENCE: Millis = 700;
/// An actor that has been down so lately is taken to be down still, if its start has failed.
const LATELY: Millis = 10_000;

/// How long a held request has gone without a confirmation that its actor is down.
#[derive(Clone, Copy)]
pub(super) struct Doubt {
    since: Millis,
    /// The request's time in `doubt_checks`.
    pub check_at: Millis,
}

impl<H: Host> Worker<H> {
    /// Returns whether the actor's requests pass at once, and queues a question about it if one is due.
    pub(super) fn is_in_doubt(&mut self, actor: &ActorId, now: Millis) -> bool {
        let shared = &mut *self.shared.lock();
        let Some(wants_check) = shared.doubted.find(actor, now) else { return false };
        shared.presence_checks.extend(wants_check.then(|| actor.clone()));
        true
    }

    /// Starts counting the time for which a held request has had no confirmation.
    pub(super) fn begin_doubt(&mut self, stream: StreamId, held: &mut HeldRequest, since: Millis) {
        self.end_doubt(stream, held);
        if self.config.fail_open {
            held.doubt = Some(Doubt { since, check_at: since + FIRST_CHECK });
            self.doubt_checks.insert((since + FIRST_CHECK, stream));
        }
    }

    /// Stops that count, for a request that no longer waits on a coordinator.
    pub(super) fn end_doubt(&mut self, stream: StreamId, held: &mut HeldRequest) {
        if let Some(Doubt { check_at, .. }) = held.doubt.take() {
            self.doubt_checks.remove(&(check_at, stream));
        }
    }

    /// Returns whether a held request has to pass now. If not, it asks again whether the actor is
    /// down, and sets the request's next check.
    pub(super) fn has_doubted_too_long(
        &mut self,
        stream: StreamId,
        held: &mut HeldRequest,
        now: Millis,
    ) -> bool {
        let Some(Doubt { since, check_at }) = &mut held.doubt else { return false };
        let actor = held.pending_resolve.is_none().then_some(&held.wait.request.actor);
        if actor.is_some_and(|actor| self.obstacles.was_down_since(actor, *since)) {
            *since = now;
        } else if now >= *since + PATIENCE {
            self.shared.lock().doubted.add(&held.wait.request.actor, now);
            // The lookup may only be slow, and a sleeping actor must still be woken.
            if actor.is_some() && held.wait.request.mode == Mode::Wait {
                self.wake_in_background(&held.wait.request);
            }
            return true;
        }
        *check_at = (now + PEEK_INTERVAL).min(*since + PATIENCE);
        self.doubt_checks.insert((*check_at, stream));
        if let Some(actor) = actor.filter(|actor| self.obstacles.should_confirm(actor, now)) {
            self.ask_presence(actor, PEEK_TIMEOUT, CallPurpose::Confirm(stream, actor.clone()));
        }
        false
    }

    /// Notes the reply to the question whether a held request's actor is down.
    pub(super) fn on_confirmation(&mut self, actor: &ActorId, body: &[u8], now: Millis) {
        if let presence @ (Presence::Down | Presence::NotReady) = presence_in(body) {
            self.obstacles.note_down(actor, presence == Presence::NotReady, now);
        }
    }

    /// Returns whether a held request passes in place of this refusal. It does if its destination
    /// has turned out to be no actor, and under `fail_open` if the actor may well be running.
    pub(super) fn passes_instead(
        &mut self,
        held: &HeldRequest,
        reason: Reason,
        now: Millis,
    ) -> bool {
        let ActorRequest { actor, waited, mode, form, .. } = &held.wait.request;
        match reason {
            Reason::ActorNotFound | Reason::InvalidActor if self.config.name_by != NameBy::Host => {
                self.shared.lock().destinations.learn(
                    actor,
                    Presence::NoActor,
                    held.wait.called,
                    now,
                );
                true
            }
            _ if !self.config.fail_open => false,
            Reason::CoordinatorUnavailable
            | Reason::TooManyWaiters
            | Reason::GatewayFull
            | Reason::StaleRoute => true,
            Reason::ActorFailed if *waited => {
                self.obstacles.note_down(actor, false, now);
                false
            }
            Reason::ActorFailed => {
                !self.obstacles.was_down_since(actor, now.saturating_sub(LATELY))
            }
            Reason::BackendUnavailable | Reason::LeaseStoreUnavailable => {
                !self.obstacles.was_down_since(actor, held.wait.started) && !waited
            }
            // A client with a hold of 0 or a waiting page will ask again, so it keeps its answer.
            _ if *mode == Mode::Nudge
                || matches!(form, ReplyForm::WaitingPage | ReplyForm::Poll) =>
            {
                false
            }
            // The actor runs, and only a probe or the ready check has failed to reach it.
            Reason::ResumeInProgress => {
                held.probed.is_some() || self.obstacles.is_only_unready(actor)
            }
            _ => false,
        }
    }

    /// Readies the current request to go on with no route from a coordinator. The caller still has to
    /// let it go on.
    #[cold]
    pub(super) fn pass(
        &mut self,
        stream: StreamId,
        request: &ActorRequest,
        pending_resolve: Option<&PendingResolve>,
        now: Millis,
    ) {
        // Until the directory has answered, a host's actor is only what the host pattern makes of it.
        let (actor, is_certain) = match pending_resolve {
            Some(PendingResolve { query, .. }) => (query.actor.as_ref(), query.host.is_none()),
            None => (Some(&request.actor), true),
        };
        // A client's own value must not get through in a header that names the actor.
        if actor.filter(|_| is_certain).is_none_or(|actor| self.name_in_headers(actor).is_err()) {
            let names = self.config.actor_host_headers.keys().chain(&self.config.actor_id_headers);
            names.for_each(|name| self.host.remove_request_header(name));
        }
        // A coordinator that comes back must not put the actor to sleep under this request.
        if let Some(actor) = actor.filter(|_| request.mode != Mode::NoWake) {
            let open_stream = self.shared.lock().activity.send_unrouted(actor, now);
            self.open_streams.insert(stream, open_stream);
        }
        self.count(CounterKind::FailedOpen);
    }
}
