//! A request's own callbacks.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use rouse_proto::Reason;

use super::{
    asking::{Inquiry, Verdict, inquire},
    counters::Count,
    state::{Sent, Worker},
};
use crate::{
    Millis,
    admit::{Admission, Arrival, form, readmit},
    config::Routing,
    directory::Entry,
    headers::{self, RequestHead, ResponseHead},
    host::{Host, Pairs, StreamId},
    request::Request,
    route_metadata::RouteMetadata,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Continue,
    /// Until the worker resumes or refuses it, which it may have done already.
    Pause,
}

/// What cannot be read from a request again later.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub time: Millis,
    is_whole: bool,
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
        mut entry: Option<Arc<Entry>>,
        now: Millis,
    ) -> Flow {
        let headers = self.host.request_headers();
        let mut head = RequestHead::read(headers.pairs(), self.config.actor_header.as_deref());
        head.has_body = !start.is_whole && !head.is_upgrade;

        let served = match self.admit(&head, &headers, start, &mut entry) {
            (Admission::Serve(request), None) => self.serve(stream, &head, &headers, request, now),
            (Admission::Serve(request), inquiry) => {
                self.hold(stream, &head, &headers, request, inquiry, now);
                Ok(Flow::Pause)
            }
            (Admission::Refuse(reason), _) => Err(reason),
            (Admission::Pass, _) => {
                // The internal listener trusts this header, whichever route leads there.
                if head.ticket.is_some() && self.config.replay.is_some() {
                    self.host.remove_request_header(headers::TICKET);
                }
                self.count(Count::Passed);
                Ok(Flow::Continue)
            }
        };
        served.unwrap_or_else(|reason| {
            let form = form(&self.config, &head, entry.and_then(|entry| entry.waiting_page));
            self.refuse(reason, form, None, None);
            Flow::Pause
        })
    }

    fn admit(
        &mut self,
        head: &RequestHead,
        headers: &H::Pairs,
        start: Start,
        entry: &mut Option<Arc<Entry>>,
    ) -> (Admission, Option<Inquiry>) {
        if self.config.is_internal() {
            return (readmit(head, start.time), None);
        }
        let inherited =
            self.config.virtual_host_metadata.then(|| self.host.virtual_host_metadata());
        let own = self.host.route_metadata();
        let route =
            match RouteMetadata::read(inherited.iter().flat_map(Pairs::pairs).chain(own.pairs())) {
                Ok(route) if route.enabled => route,
                Ok(_) => return (Admission::Pass, None),
                Err(bad) => {
                    self.warn(|_| format!("bad rouse route metadata: {}", bad.message));
                    return (Admission::Refuse(bad.reason), None);
                }
            };
        let config = self.config.clone();
        let arrival = Arrival { config: &config, route: &route, head, headers, time: start.time };
        let naming = match arrival.name() {
            Ok(naming) => naming,
            Err(reason) => return (Admission::Refuse(reason), None),
        };
        if !config.directory {
            return (
                arrival.admit(
                    &naming,
                    &Entry { actor: naming.question.actor.clone(), ..Entry::default() },
                ),
                None,
            );
        }
        match entry
            .take()
            .map_or_else(|| self.consult(&naming.question, start.time), Verdict::Known)
        {
            Verdict::Known(known) => (arrival.admit(&naming, entry.insert(known)), None),
            Verdict::Ask(kept) => inquire(&arrival, naming, kept, start),
        }
    }

    fn serve(
        &mut self,
        stream: StreamId,
        head: &RequestHead,
        all_headers: &H::Pairs,
        request: Request,
        now: Millis,
    ) -> Result<Flow, Reason> {
        for name in &head.rouse_headers {
            self.host.remove_request_header(name);
        }
        // A WebSocket over HTTP/2 has no key, and an HTTP/1 server needs one.
        if head.is_websocket && !head.has_websocket_key {
            let key = BASE64_STANDARD.encode(self.rng.u128(..).to_le_bytes());
            self.host.set_request_header(headers::WEBSOCKET_KEY, &key);
        }
        if self.config.log_actor {
            self.host.set_state("rouse.actor", request.actor.as_str());
        }
        if request.replays > 0 {
            self.count(Count::Replay);
            self.note_replay(stream, &request, now);
        }

        let Some(target) = self.cached_target(&request, head, now) else {
            // Under `existing`, a control plane may answer for a service only until it is awake.
            if self.config.routing == Routing::Address && !self.host.leads_to_a_cluster() {
                self.count(Count::Passed);
                return Ok(Flow::Continue);
            }
            self.hold(stream, head, all_headers, request, None, now);
            return Ok(Flow::Pause);
        };
        self.route(stream, &request, &target, now)?;
        self.count(Count::Cached);
        // Any other request fits the replay buffer, so no stale response to it can come this far.
        if request.body_bytes.is_none() || head.is_upgrade {
            let (endpoint, form) = (request.endpoint(), request.form);
            self.sent.insert(stream, Sent { endpoint, form, time_held: None, cost: 0 });
        }
        Ok(Flow::Continue)
    }

    pub fn on_response_headers(&mut self, stream: StreamId) -> Flow {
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
        self.abandon(stream);
        if let Some(Sent { endpoint, cost, .. }) = self.sent.remove(&stream) {
            self.refund(&endpoint.actor, cost);
        }
    }
}
