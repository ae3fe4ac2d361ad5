//! This module makes the admission decision: whether Rouse serves a request, whether the request
//! may wake its actor, and how long it may wait.
//!
//! `worker::admitting` calls it with the request's headers, its route's metadata and the
//! directory's answer. The result is the [`ActorRequest`] that the rest of the filter works on.

use rouse_proto::{
    ActorId, Reason,
    filter_config::{FilterConfig, Unmatched},
    v1::Mode,
};

use crate::{
    Millis,
    directory::ResolvedActor,
    headers::RequestHead,
    hold,
    host::Pairs,
    local_reply::ReplyForm,
    naming::{ActorNaming, RawName},
    passive,
    replay_header::ReplayHeader,
    request::ActorRequest,
    route_metadata::RouteMetadata,
};

/// A request may come back to a gateway from the same actor this many times before it counts as a
/// loop. Some returns are legitimate: gateways may be chained, and an actor may call itself with
/// the headers that it got.
const MOST_RETURNS: u8 = 3;
/// A page load gets the waiting page after a hold of this length, which is two seconds plus the
/// time by which a coordinator answers early.
const WAITING_PAGE_AFTER: Millis = 2080;

/// What the filter decides to do with a request that has just arrived.
#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    /// The request is not for Rouse, and goes on along its Envoy route.
    Pass,
    /// The request is refused at once for this reason.
    Refuse(Reason),
    /// The request is sent to its actor, after a wait if need be.
    Serve(ActorRequest),
}

/// A request that has just come from a client, with what its admission depends on. If admission
/// comes to depend on anything more, `admission_cache::is_cacheable` has to test that too.
pub struct ArrivingRequest<'a, P> {
    /// The configuration of the filter that got the request.
    pub config: &'a FilterConfig,
    /// The settings of the Envoy route that the request matched.
    pub route: &'a RouteMetadata,
    /// The headers that the filter always reads.
    pub head: &'a RequestHead<'a>,
    /// All of the request's headers, since a passive rule may name any of them.
    pub headers: &'a P,
    /// The time when the request arrived, from which its deadline counts.
    pub time: Millis,
}

impl<'a, P: Pairs> ArrivingRequest<'a, P> {
    /// Works out which actor the route's metadata or the filter's configuration names. The
    /// directory may still name another.
    pub fn name(&self) -> Result<ActorNaming<'a>, Reason> {
        match self.head.destination.or(self.route.actor.as_ref()) {
            Some(actor) => Ok(ActorNaming::of(actor.clone().into(), self.head.path)),
            None => RawName::find(self.config, self.head)?.read(self.config),
        }
    }

    /// Decides on the request. `entry` is the directory's answer, or, if the directory is off, the
    /// actor from `naming` with no settings of its own.
    pub fn admit(&self, naming: &ActorNaming, entry: &ResolvedActor) -> Admission {
        match (&entry.actor, self.config.unmatched) {
            _ if entry.settings.is_denied => Admission::Refuse(Reason::ActorDenied),
            (Some(actor), _) => {
                self.request(actor, naming, entry).map_or_else(Admission::Refuse, Admission::Serve)
            }
            (None, _) if self.head.destination.is_some() => Admission::Pass,
            (None, Unmatched::Pass) => Admission::Pass,
            (None, Unmatched::Refuse) => Admission::Refuse(Reason::InvalidActor),
        }
    }

    fn request(
        &self,
        actor: &ActorId,
        naming: &ActorNaming,
        entry: &ResolvedActor,
    ) -> Result<ActorRequest, Reason> {
        let Self { config, route, head, time, .. } = *self;
        if config.actor_host_headers.values().any(|pattern| pattern.host(actor).is_none()) {
            return Err(Reason::InvalidActor);
        }
        if has_too_many_headers(config, head) {
            return Err(Reason::HeadersTooLarge);
        }
        let replay_header = head.replay_header.and_then(ReplayHeader::parse);
        let returns = replay_header.map_or(0, |replay_header| replay_header.returns_to(actor));
        if returns > MOST_RETURNS {
            return Err(Reason::LoopDetected);
        }

        let asked = span(head.hold, hold::parse_number)?;
        let grpc_timeout = span(head.grpc_timeout, hold::parse_grpc_timeout)?;
        let own_hold = entry.settings.hold_ms;
        let most = own_hold.filter(|_| config.fit_max_hold).unwrap_or(0).max(config.max_hold.0);
        let most = most.min(route.max_hold.unwrap_or(most));
        let hold = asked.or(route.hold).or(own_hold).unwrap_or(config.hold()).min(most);

        let form = form(config, head, entry.settings.waiting_page);
        let rule = passive::first_match(&entry.passive, head.method, naming.path, self.headers);
        let may_wake = || {
            !entry.settings.wakes_only_on_navigation
                || form == ReplyForm::Poll
                || head.is_navigation()
        };
        let is_ordinary = !head.is_probe
            && route
                .wake
                .unwrap_or_else(|| rule.is_none() && !is_no_wake_path(config, naming.path));
        let mode = match hold {
            _ if !is_ordinary => Mode::NoWake,
            _ if route.wake.is_none() && !may_wake() => Mode::IfAwake,
            0 => Mode::Nudge,
            _ => Mode::Wait,
        };
        let (form, wait) = match (form, hold) {
            (_, 0) => (form, hold::LOOKUP_ONLY),
            (ReplyForm::Page, WAITING_PAGE_AFTER..) if mode == Mode::Wait => {
                (ReplyForm::WaitingPage, WAITING_PAGE_AFTER)
            }
            _ => (form, hold),
        };
        // The directory may have given the host to another actor, and then the port that the host
        // pattern found does not apply.
        let named_port =
            naming.port.as_ref().filter(|_| naming.query.actor.as_ref() == Some(actor));
        let can_be_replayed =
            form != ReplyForm::Poll && can_be_replayed(head, config.buffer_bytes());
        Ok(ActorRequest {
            actor: actor.clone(),
            port: route
                .port
                .as_ref()
                .or(named_port)
                .cloned()
                .or_else(|| entry.settings.port.parse().ok()),
            mode,
            arrived: time,
            deadline: time + wait.min(grpc_timeout.unwrap_or(Millis::MAX)),
            grpc_deadline: grpc_timeout.map(|timeout| time + timeout),
            form,
            asleep_status: rule.and_then(|rule| rule.asleep),
            body_bytes: body_bytes(head),
            is_tunnel: head.is_tunnel(),
            replayable: config.replay.is_some() && can_be_replayed,
            replays: 0,
            failed_address: None,
            waited: false,
            returns,
            client: None,
            caller: naming.query.call.map(|call| call.caller),
        })
    }
}

/// Returns the form of reply that a request's client expects. `waiting_page` is the actor's own
/// setting, which wins over the filter's.
pub fn form(config: &FilterConfig, head: &RequestHead, waiting_page: Option<bool>) -> ReplyForm {
    match waiting_page.unwrap_or(config.waiting_page) {
        _ if head.is_grpc => ReplyForm::Grpc,
        true if head.is_poll => ReplyForm::Poll,
        true if head.is_page_load() => ReplyForm::Page,
        _ => ReplyForm::Json,
    }
}

/// Admits a replay at the internal listener, from the replay header that the outer filter wrote. A
/// request without a valid header is refused with `stale_route`.
pub fn readmit(head: &RequestHead, now: Millis) -> Admission {
    let Some(replay_header) = head.replay_header.and_then(ReplayHeader::parse) else {
        return Admission::Refuse(Reason::StaleRoute);
    };
    Admission::Serve(ActorRequest {
        body_bytes: body_bytes(head),
        is_tunnel: head.is_tunnel(),
        ..replay_header.into_replay(now)
    })
}

/// Returns whether the path starts with one of `no_wake_paths`. The prefix `/` also matches the
/// empty path that a path pattern may leave.
pub fn is_no_wake_path(config: &FilterConfig, path: &[u8]) -> bool {
    config.no_wake_paths.iter().any(|prefix| path.starts_with(prefix.as_bytes()) || prefix == "/")
}

/// Returns whether the request's headers are over the configured limit on their size or number.
pub fn has_too_many_headers(config: &FilterConfig, head: &RequestHead) -> bool {
    let is_over = |limit: Option<usize>, figure| limit.is_some_and(|limit| figure > limit);
    is_over(config.max_header_bytes, head.bytes) || is_over(config.max_headers, head.count)
}

/// Returns the size of the request's body, or `None` if it has a body of no stated length.
pub fn body_bytes(head: &RequestHead) -> Option<u64> {
    head.content_length.or((!head.has_body).then_some(0))
}

/// Returns whether Envoy's router could send the request a second time, given the size of its
/// replay buffer.
pub fn can_be_replayed(head: &RequestHead, buffer_bytes: u64) -> bool {
    // A gRPC call never states its length, and its first message is nearly always small.
    let fits = body_bytes(head).map_or(head.is_grpc, |bytes| bytes <= buffer_bytes);
    // The replay hop is HTTP/2, where every upgrade becomes a GET. Envoy also retries nothing once
    // it has passed on a 100 Continue.
    fits && (head.method == b"GET" || !head.is_upgrade) && !head.expects_continue
}

/// Parses an optional header that holds a span of time. A malformed value is `invalid_deadline`.
fn span(
    value: Option<&[u8]>,
    parse: fn(&[u8]) -> Option<Millis>,
) -> Result<Option<Millis>, Reason> {
    value.map(|value| parse(value).ok_or(Reason::InvalidDeadline)).transpose()
}
