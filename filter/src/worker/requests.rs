//! A request's own callbacks.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use rouse_proto::Reason;

use super::{
    counters::Count,
    state::{Sent, Worker},
};
use crate::{
    Millis,
    admit::{Admission, form, readmit},
    cache::Target,
    config::Routing,
    directory::Entry,
    headers::{self, RequestHead, ResponseHead},
    host::{Host, Pairs, StreamId},
    lookalikes::is_lookalike,
    request::Request,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Continue,
    /// Until the worker resumes or refuses it, which it may have done already.
    Pause,
    /// The response must not end until the worker calls `Host::resume_response`.
    Linger,
}

/// What cannot be read from a request again later.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub time: Millis,
    is_whole: bool,
}

/// The current request, as its headers are gone through.
pub(super) struct Incoming<'a, P> {
    pub stream: StreamId,
    pub head: &'a RequestHead<'a>,
    pub headers: &'a P,
    pub start: Start,
    pub now: Millis,
}

impl<H: Host> Worker<H> {
    /// `is_whole` says that no body follows.
    pub fn on_request_headers(&mut self, stream: StreamId, is_whole: bool) -> Flow {
        let time = self.host.now();
        self.begin(stream, Start { time, is_whole }, None, time)
    }

    /// `entry` is the directory's answer, if the request has waited for one.
    pub(super) fn begin(
        &mut self,
        stream: StreamId,
        start: Start,
        entry: Option<Arc<Entry>>,
        now: Millis,
    ) -> Flow {
        let headers = &self.host.request_headers();
        let mut head = RequestHead::read(headers.pairs(), self.config.actor_header.as_deref());
        head.has_body = !start.is_whole && !head.is_upgrade;
        let incoming = &Incoming { stream, head: &head, headers, start, now };

        if self.config.is_internal() {
            return self.act_on(readmit(&head, start.time), incoming, None);
        }
        if head.has_body {
            self.uploads.note(stream, &head);
        }
        let metadata = self.metadata();
        if metadata.is_empty()
            && entry.is_none()
            && let Some((request, known)) = self.follow_precedent(incoming)
        {
            return self.serve(incoming, request, known);
        }
        self.admit(incoming, &metadata, entry)
    }

    #[cold]
    pub(super) fn act_on(
        &mut self,
        admission: Admission,
        incoming: &Incoming<H::Pairs>,
        entry: Option<&Entry>,
    ) -> Flow {
        match admission {
            Admission::Serve(request) => self.serve(incoming, request, None),
            Admission::Refuse(reason) => {
                let waiting_page = entry.and_then(|entry| entry.waiting_page);
                self.refuse(reason, form(&self.config, incoming.head, waiting_page), None, None);
                Flow::Pause
            }
            Admission::Pass => {
                // The internal listener trusts this header, whichever route leads there.
                if incoming.head.ticket.is_some() && self.config.replay.is_some() {
                    self.host.remove_request_header(headers::TICKET);
                }
                self.uploads.forget(incoming.stream);
                self.count(Count::Passed);
                Flow::Continue
            }
        }
    }

    fn serve(
        &mut self,
        incoming: &Incoming<H::Pairs>,
        mut request: Request,
        known: Option<Arc<Target>>,
    ) -> Flow {
        let Incoming { stream, head, now, .. } = *incoming;
        if !head.rouse_headers.is_empty() || !head.odd_names.is_empty() || head.is_websocket {
            self.mend_headers(head);
        }
        if head.logs_in_connection && request.replays == 0 {
            // A number that is drawn at random keeps the login private too, though it cannot finish.
            request.client = Some(self.host.connection_id().unwrap_or_else(|| self.rng.u64(..)));
        }
        if self.config.log_actor {
            self.host.set_state("rouse.actor", request.actor.as_str());
        }
        if request.replays > 0 {
            self.count(Count::Replay);
            self.note_replay(stream, &request, now);
        }

        let Some(target) = known.or_else(|| self.cached_target(&request, head, now)) else {
            // Under `existing`, a control plane may answer for a service only until it is awake.
            if self.config.routing == Routing::Address && !self.host.leads_to_a_cluster() {
                self.count(Count::Passed);
                return Flow::Continue;
            }
            self.hold(incoming, request, None);
            return Flow::Pause;
        };
        if let Err(reason) = self.route(stream, &request, &target, now) {
            self.refuse(reason, request.form, None, None);
            return Flow::Pause;
        }
        self.count(Count::Cached);
        // Any other request fits the replay buffer, so no stale response to it can come this far.
        if request.body_bytes.is_none() || head.is_upgrade {
            let (endpoint, form) = (request.endpoint(), request.form);
            self.sent.insert(stream, Sent { endpoint, form, time_held: None, cost: 0 });
        }
        Flow::Continue
    }

    #[cold]
    fn mend_headers(&mut self, head: &RequestHead) {
        let lookalikes = head.odd_names.iter().filter(|name| is_lookalike(name, &self.config));
        for name in head.rouse_headers.iter().chain(lookalikes) {
            self.host.remove_request_header(name);
        }
        // A WebSocket over HTTP/2 has no key, and an HTTP/1 server needs one.
        if head.is_websocket && !head.has_websocket_key {
            let key = BASE64_STANDARD.encode(self.rng.u128(..).to_le_bytes());
            self.host.set_request_header(headers::WEBSOCKET_KEY, &key);
        }
    }

    pub fn on_response_headers(&mut self, stream: StreamId) -> Flow {
        if !self.is_watching(stream) {
            return Flow::Continue;
        }
        match self.check_response(stream) {
            Flow::Continue if self.answers_upload_early(stream) => Flow::Linger,
            flow => flow,
        }
    }

    /// Returns whether the worker has to see the stream's response.
    pub fn is_watching(&self, stream: StreamId) -> bool {
        self.sent.contains_key(&stream)
            || self.held.contains_key(&stream)
            || self.uploads.contains(stream)
    }

    #[cold]
    fn check_response(&mut self, stream: StreamId) -> Flow {
        let Some(Sent { endpoint, form, time_held, cost }) = self.sent.remove(&stream) else {
            // If it is still held, Envoy has answered by itself, after a timeout or a bad frame.
            self.abandon(stream);
            return Flow::Continue;
        };
        self.refund(&endpoint.actor, cost);
        let head = ResponseHead::read(self.host.response_headers().pairs());
        if self.went_stale(&head) {
            self.forget(&endpoint);
            self.refuse(Reason::StaleRoute, form, Some(&endpoint.actor), None);
            return Flow::Pause;
        }
        // After a replay, the internal listener has already given the longer time.
        if let Some(time) = time_held.filter(|time| head.held.is_none_or(|given| given < *time)) {
            self.host.set_response_header(headers::HELD, itoa::Buffer::new().format(time));
        }
        Flow::Continue
    }

    /// Whether the address turned the request away and Envoy could not replay it.
    fn went_stale(&self, head: &ResponseHead) -> bool {
        let chose_address = self.config.routing == Routing::Address;
        head.is_stale
            || (chose_address
                && head.is_unavailable
                && !head.has_reason
                && self.host.could_not_connect())
    }

    pub fn on_stream_end(&mut self, stream: StreamId) {
        self.note_end(stream);
        if self.is_watching(stream) {
            self.stop_watching(stream);
        }
    }

    #[cold]
    fn stop_watching(&mut self, stream: StreamId) {
        self.uploads.forget(stream);
        self.abandon(stream);
        if let Some(Sent { endpoint, cost, .. }) = self.sent.remove(&stream) {
            self.refund(&endpoint.actor, cost);
        }
    }
}
