//! Envoy's callbacks for one request.

use std::rc::Rc;

use proxy_wasm::{
    hostcalls,
    traits::{Context, HttpContext},
    types::{Action, MapType},
};
use rouse_proto::{ActorId, Reason};

use super::{
    abi,
    held::{Held, State},
    plugin::Plugin,
};
use crate::{
    admit::{Admission, Request, admit},
    config::Routing,
    headers::{self, RequestHead, ResponseHead},
    route_metadata::RouteMetadata,
    wire,
};

const CONNECT_FAILURE_FLAG: u8 = 0x20;

enum Path {
    /// The response is none of the filter's business.
    Done,
    Cached(ActorId),
    Held(Rc<Held>),
}

pub struct Stream {
    context: u32,
    plugin: Rc<Plugin>,
    is_grpc: bool,
    path: Path,
}

impl Stream {
    pub fn new(context: u32, plugin: Rc<Plugin>) -> Self {
        Self { context, plugin, is_grpc: false, path: Path::Done }
    }

    fn refuse(&mut self, reason: Reason) -> Action {
        self.path = Path::Done;
        self.plugin.refuse(reason, self.is_grpc, None);
        Action::Pause
    }

    fn serve(&mut self, head: &RequestHead, has_body: bool, request: Request, now: u64) -> Action {
        let plugin = &self.plugin;
        for name in &head.rouse_headers {
            remove_request_header(name);
        }
        if plugin.config.log_actor {
            let _ = hostcalls::set_property(
                vec!["rouse.actor"],
                Some(request.actor.as_str().as_bytes()),
            );
        }
        if request.replays > 0 {
            plugin.count(|counters| &counters.replays);
        }

        let Some(target) = plugin.cached_target(&request, now) else {
            self.path = Path::Held(Held::start(plugin, self.context, head, request, now));
            return Action::Pause;
        };
        if let Err(reason) = plugin.route(&request, &target) {
            return self.refuse(reason);
        }
        plugin.count(|counters| &counters.cached);
        // Any other request fits the replay buffer, so no stale response to it can come this far.
        if has_body && head.content_length.is_none() {
            self.path = Path::Cached(request.actor);
        }
        Action::Continue
    }

    /// Whether the address turned the request away and Envoy could not replay it.
    fn went_stale(&self, head: &ResponseHead) -> bool {
        let could_not_connect = || {
            let flags = abi::property(b"response\0flags");
            flags.first().is_some_and(|low_byte| low_byte & CONNECT_FAILURE_FLAG != 0)
        };
        let chose_address = self.plugin.config.routing == Routing::Address;
        head.is_stale
            || (chose_address && head.is_unavailable && !head.has_reason && could_not_connect())
    }
}

impl HttpContext for Stream {
    fn on_http_request_headers(&mut self, _: usize, is_whole: bool) -> Action {
        let (config, now) = (&self.plugin.config, abi::now());
        let map = abi::header_map(MapType::HttpRequestHeaders);
        let head = RequestHead::read(wire::pairs(&map), config.actor_header.as_deref());
        self.is_grpc = head.is_grpc;

        let metadata = abi::property(b"xds\0route_metadata\0filter_metadata\0rouse");
        let route = match RouteMetadata::read(wire::pairs(&metadata)) {
            Ok(route) => route,
            Err(bad) => {
                self.plugin.warn(|| format!("bad rouse route metadata: {}", bad.message));
                return self.refuse(bad.reason);
            }
        };
        match admit(config, &route, &head, now) {
            Admission::Serve(request) => self.serve(&head, !is_whole, request, now),
            Admission::Refuse(reason) => self.refuse(reason),
            Admission::Pass => {
                // The internal listener trusts this header, whichever route leads there.
                if head.ticket.is_some() && config.replay.is_some() {
                    remove_request_header(headers::TICKET);
                }
                self.plugin.count(|counters| &counters.passed);
                Action::Continue
            }
        }
    }

    fn on_http_response_headers(&mut self, _: usize, _: bool) -> Action {
        let held = match &self.path {
            Path::Done => return Action::Continue,
            Path::Cached(_) => None,
            Path::Held(request) => match request.state() {
                State::Released { held } => held,
                State::Refused => return Action::Continue,
                // Envoy answered by itself, after a timeout or a bad frame.
                State::Calling { .. } | State::Sleeping { .. } => {
                    request.on_request_end(&self.plugin);
                    self.path = Path::Done;
                    return Action::Continue;
                }
            },
        };

        let head = ResponseHead::read(wire::pairs(&abi::header_map(MapType::HttpResponseHeaders)));
        if self.went_stale(&head) {
            match &self.path {
                Path::Cached(actor) => self.plugin.forget(actor),
                Path::Held(request) => request.forget_route(&self.plugin),
                Path::Done => {}
            }
            return self.refuse(Reason::StaleRoute);
        }
        // After a replay, the internal listener has already given the longer time.
        if let Some(held) = held.filter(|held| head.held.is_none_or(|given| given < *held)) {
            let value = held.to_string();
            let _ =
                hostcalls::set_map_value(MapType::HttpResponseHeaders, headers::HELD, Some(&value));
        }
        Action::Continue
    }
}

impl Context for Stream {
    fn on_grpc_call_response(&mut self, token: u32, status: u32, size: usize) {
        self.plugin.on_answer(token, status, size);
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Path::Held(request) = &self.path {
            request.on_request_end(&self.plugin);
        }
    }
}

fn remove_request_header(name: &str) {
    let _ = hostcalls::remove_map_value(MapType::HttpRequestHeaders, name);
}
