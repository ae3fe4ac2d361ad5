//! This module has the callbacks that a host makes for each request: its headers, its response's
//! headers, and its end. A request whose admission and route are both cached is sent on from here
//! with no pause.

use std::{ops::ControlFlow, rc::Rc, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use rouse_proto::{
    Reason,
    filter_config::{NameBy, Routing},
};

use super::{
    counters::CounterKind,
    state::{SentRequest, Worker},
};
use crate::{
    Millis,
    admit::{Admission, form, readmit},
    directory::ResolvedActor,
    headers::{self, RequestHead, ResponseHead},
    host::{Host, Pairs, StreamId},
    lookalikes::is_lookalike,
    request::ActorRequest,
    shortcuts::RouteShortcut,
};

/// What the host has to tell Envoy when one of a request's callbacks returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// The request or response goes on to the next filter.
    Continue,
    /// The request or response stops until the worker resumes or refuses it, which the worker may
    /// have done already.
    Pause,
    /// The response must not end until the worker calls `Host::resume_response`.
    Linger,
}

/// The facts about a request's arrival that cannot be read from Envoy again later.
#[derive(Clone, Copy)]
pub(super) struct RequestStart {
    /// The time when the request's headers arrived.
    pub time: Millis,
    /// Whether the headers were the whole request, so that no body follows.
    is_whole: bool,
    /// The deadline from the request's first admission, if this is its second. The headers that set
    /// it have been removed by then.
    pub first_deadline: Option<Millis>,
}

/// The current request, while the worker goes through its headers.
pub(super) struct IncomingRequest<'a, P> {
    pub stream: StreamId,
    /// The headers that the filter always reads.
    pub head: &'a RequestHead<'a>,
    /// All of the request's headers.
    pub headers: &'a P,
    /// The name of the route's cluster, if that has been read already.
    pub cluster: Option<&'a [u8]>,
    pub start: RequestStart,
    /// The current time, which is later than `start.time` if the request has waited for the
    /// directory.
    pub now: Millis,
}

impl<H: Host> Worker<H> {
    /// Handles a new request, which must be the host's current one. `is_whole` says that no body
    /// follows.
    pub fn on_request_headers(&mut self, stream: StreamId, is_whole: bool) -> Flow {
        let time = self.host.now();
        self.begin(stream, RequestStart { time, is_whole, first_deadline: None }, None, time)
    }

    /// Reads the current request's headers, admits it, and acts on the result. `entry` is the
    /// directory's answer, if the request has waited for one.
    pub(super) fn begin(
        &mut self,
        stream: StreamId,
        start: RequestStart,
        entry: Option<Arc<ResolvedActor>>,
        now: Millis,
    ) -> Flow {
        let destination = match self.config.name_by {
            NameBy::Host => None,
            NameBy::Cluster | NameBy::Route => match self.sort(stream, start, now) {
                ControlFlow::Continue(destination) => Some(destination),
                ControlFlow::Break(flow) => return flow,
            },
        };
        let headers = &self.host.request_headers();
        let mut head = RequestHead::read(headers.pairs(), self.config.actor_header.as_deref());
        head.has_body = !start.is_whole && !head.is_upgrade;
        head.destination = destination.as_ref().map(|destination| &destination.actor);
        let cluster = destination.as_ref().and_then(|destination| destination.cluster.as_deref());
        let incoming = &IncomingRequest { stream, head: &head, headers, cluster, start, now };

        if head.is_upgrade {
            self.tunnels.expect(stream, &head);
        }
        if self.config.is_internal() {
            return self.act_on(readmit(&head, start.time), incoming, None);
        }
        if head.has_body {
            self.uploads.note(stream, &head);
        }
        let metadata = self.metadata();
        if metadata.is_empty()
            && entry.is_none()
            && let Some((request, known)) = self.admit_from_cache(incoming)
        {
            return self.serve(incoming, request, known);
        }
        self.admit(incoming, &metadata, entry)
    }

    /// Serves, refuses or passes the current request, as its admission says. `entry` is the
    /// directory's answer, if there is one, which may decide the form of a refusal.
    #[cold]
    pub(super) fn act_on(
        &mut self,
        admission: Admission,
        incoming: &IncomingRequest<H::Pairs>,
        entry: Option<&ResolvedActor>,
    ) -> Flow {
        match admission {
            Admission::Serve(request) => self.serve(incoming, request, None),
            Admission::Refuse(reason) => {
                let waiting_page = entry.and_then(|entry| entry.settings.waiting_page);
                self.refuse(reason, form(&self.config, incoming.head, waiting_page), None, None);
                Flow::Pause
            }
            Admission::Pass => {
                // The internal listener trusts the replay header, whichever route leads there, so a
                // client's own must not get through.
                if incoming.head.replay_header.is_some() && self.config.replay.is_some() {
                    self.host.remove_request_header(headers::REPLAY);
                }
                self.uploads.forget(incoming.stream);
                self.count(CounterKind::Passed);
                Flow::Continue
            }
        }
    }

    /// Sends an admitted request on if it has a cached route, and otherwise holds it. `known` is
    /// the route, if the admission cache has already found it.
    fn serve(
        &mut self,
        incoming: &IncomingRequest<H::Pairs>,
        mut request: ActorRequest,
        known: Option<Rc<RouteShortcut>>,
    ) -> Flow {
        let IncomingRequest { stream, head, cluster, now, .. } = *incoming;
        if !head.rouse_headers.is_empty() || !head.odd_names.is_empty() || head.is_websocket {
            self.fix_headers(head);
        }
        if head.logs_in_connection && request.replays == 0 {
            // If Envoy gives no connection id, a random number keeps the login private too, though
            // the login then cannot finish.
            request.client = Some(self.host.connection_id().unwrap_or_else(|| self.rng.u64(..)));
        }
        if self.config.log_actor {
            self.host.set_state("rouse.actor", request.actor.as_str());
        }
        if request.replays > 0 {
            self.count(CounterKind::Replay);
            self.note_replay(stream, &request, now);
        }

        let route = known.or_else(|| self.cached_route(&request, head, now));
        let Some(route) = route.filter(|route| {
            let RouteShortcut { target, counter, .. } = &**route;
            (target.woke.is_none()
                || self.unproven_cluster(&request.actor, cluster, target, now).is_none())
                && (request.client.is_none() || now >= target.takes_logins_from())
                && self.note_sent(stream, &request, target, counter.as_ref(), now)
        }) else {
            // A request that Envoy will answer by itself needs no actor. It is still held under
            // `existing` routing, where a control plane may answer for a service only until that is
            // awake.
            if self.config.routing == Routing::Address && self.host.cluster_name().is_empty() {
                self.count(CounterKind::Passed);
                return Flow::Continue;
            }
            return self.hold(incoming, request, None);
        };
        if let Err(reason) = self.route(&request, &route.target) {
            self.refuse(reason, request.form, None, None);
            return Flow::Pause;
        }
        self.count(CounterKind::Cached);
        // Only these responses have to be watched. Any other request would be replayed, so no stale
        // response to it can come this far. Under `existing` routing nothing is replayed, and a sample
        // of the other responses is watched too.
        if request.body_bytes.is_none()
            || head.is_upgrade
            || (!request.replayable && self.sample.takes(&request.actor, now))
        {
            let (endpoint, form) = (request.endpoint(), request.form);
            self.sent.insert(stream, SentRequest { endpoint, form, time_held: None, cost: 0 });
        }
        Flow::Continue
    }

    /// Removes the client's `x-rouse-*` headers and any lookalikes, and adds a missing WebSocket
    /// key.
    #[cold]
    fn fix_headers(&mut self, head: &RequestHead) {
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

    /// Handles the headers of the current request's response. The worker may add the time held,
    /// replace a stale response with a refusal, or delay an early answer to an upload.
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
            || self.unsorted.contains_key(&stream)
            || self.uploads.contains(stream)
    }

    #[cold]
    fn check_response(&mut self, stream: StreamId) -> Flow {
        let Some(SentRequest { endpoint, form, time_held, cost }) = self.sent.remove(&stream)
        else {
            // If the request is still held, Envoy has answered it by itself, after a timeout or a
            // bad frame.
            self.abandon(stream);
            return Flow::Continue;
        };
        self.refund(&endpoint.actor, cost);
        let head = ResponseHead::read(self.host.response_headers().pairs());
        if self.config.routing == Routing::Existing && head.is_from_a_proxy() {
            self.forget(&endpoint);
            self.probes.forget_proofs(&endpoint.actor);
        }
        if self.went_stale(&head) {
            self.forget(&endpoint);
            self.refuse(Reason::StaleRoute, form, Some(&endpoint.actor), None);
            return Flow::Pause;
        }
        self.open_tunnel(stream, &endpoint.actor, &head);
        // After a replay, the internal listener has already given the longer time.
        if let Some(time) = time_held.filter(|time| head.held.is_none_or(|given| given < *time)) {
            self.host.set_response_header(headers::HELD, itoa::Buffer::new().format(time));
        }
        Flow::Continue
    }

    /// Returns whether the address turned the request away, and Envoy could not replay it.
    fn went_stale(&self, head: &ResponseHead) -> bool {
        let chose_address = self.config.routing == Routing::Address;
        head.is_stale
            || (chose_address
                && head.is_unavailable
                && !head.has_reason
                && self.host.could_not_connect())
    }

    /// Frees all that the worker keeps for a request. The host must call this for every request
    /// that ends, however it ends.
    pub fn on_stream_end(&mut self, stream: StreamId) {
        self.note_end(stream);
        if !self.tunnels.is_empty() {
            self.end_tunnel(stream);
        }
        if self.is_watching(stream) {
            self.stop_watching(stream);
        }
    }

    #[cold]
    fn stop_watching(&mut self, stream: StreamId) {
        self.uploads.forget(stream);
        self.abandon(stream);
        if let Some(SentRequest { endpoint, cost, .. }) = self.sent.remove(&stream) {
            self.refund(&endpoint.actor, cost);
        }
    }
}
