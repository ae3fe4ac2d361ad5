//! A request's own callbacks.

use base64::{Engine, prelude::BASE64_STANDARD};
use rouse_proto::Reason;

use super::{
    counters::Count,
    state::{Sent, Worker},
};
use crate::{
    Millis,
    admit::{Admission, admit},
    config::Routing,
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

impl<H: Host> Worker<H> {
    /// `is_whole` says that no body follows.
    pub fn on_request_headers(&mut self, stream: StreamId, is_whole: bool) -> Flow {
        let (now, headers) = (self.host.now(), self.host.request_headers());
        let mut head = RequestHead::read(headers.pairs(), self.config.actor_header.as_deref());
        head.has_body = !is_whole && !head.is_upgrade;

        let admission = match RouteMetadata::read(self.host.route_metadata().pairs()) {
            Ok(route) => admit(&self.config, &route, &head, now),
            Err(bad) => {
                self.warn(|_| format!("bad rouse route metadata: {}", bad.message));
                Admission::Refuse(bad.reason)
            }
        };
        let served = match admission {
            Admission::Serve(request) => self.serve(stream, &head, request, now),
            Admission::Refuse(reason) => Err(reason),
            Admission::Pass => {
                // The internal listener trusts this header, whichever route leads there.
                if head.ticket.is_some() && self.config.replay.is_some() {
                    self.host.remove_request_header(headers::TICKET);
                }
                self.count(Count::Passed);
                Ok(Flow::Continue)
            }
        };
        served.unwrap_or_else(|reason| {
            self.refuse(reason, head.is_grpc, None);
            Flow::Pause
        })
    }

    fn serve(
        &mut self,
        stream: StreamId,
        head: &RequestHead,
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
            self.hold(stream, head, request, now);
            return Ok(Flow::Pause);
        };
        self.route(stream, &request, &target, now)?;
        self.count(Count::Cached);
        // Any other request fits the replay buffer, so no stale response to it can come this far.
        if request.body_bytes.is_none() || head.is_upgrade {
            let Request { actor, is_grpc, .. } = request;
            self.sent.insert(stream, Sent { actor, is_grpc, time_held: None, cost: 0 });
        }
        Ok(Flow::Continue)
    }

    pub fn on_response_headers(&mut self, stream: StreamId) -> Flow {
        let Some(Sent { actor, is_grpc, time_held, cost }) = self.sent.remove(&stream) else {
            // If it is still held, Envoy has answered by itself, after a timeout or a bad frame.
            self.abandon(stream);
            return Flow::Continue;
        };
        self.refund(&actor, cost);
        let head = ResponseHead::read(self.host.response_headers().pairs());
        if self.went_stale(&head) {
            self.forget(&actor);
            self.refuse(Reason::StaleRoute, is_grpc, None);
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
        if let Some(Sent { actor, cost, .. }) = self.sent.remove(&stream) {
            self.refund(&actor, cost);
        }
    }
}
