//! Which actor a request is for, and how long it may wait.

use rouse_proto::{ActorId, Reason, normalize_host, v1::Mode};

use crate::{
    Millis,
    config::{Config, Unmatched},
    headers::RequestHead,
    hold,
    request::Request,
    route_metadata::RouteMetadata,
    ticket::Ticket,
};

/// Gateways may be chained, and an actor may call itself with the headers that it got.
const MOST_RETURNS: u8 = 3;

#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    /// Not Rouse's request.
    Pass,
    Refuse(Reason),
    Serve(Request),
}

pub fn admit(config: &Config, route: &RouteMetadata, head: &RequestHead, now: Millis) -> Admission {
    let request = if config.is_internal() {
        readmit(head, now).map(Some)
    } else if route.enabled {
        admit_new(config, route, head, now)
    } else {
        Ok(None)
    };
    match request {
        Ok(Some(request)) => Admission::Serve(request),
        Ok(None) => Admission::Pass,
        Err(reason) => Admission::Refuse(reason),
    }
}

fn admit_new(
    config: &Config,
    route: &RouteMetadata,
    head: &RequestHead,
    now: Millis,
) -> Result<Option<Request>, Reason> {
    let actor = match (name_actor(config, route, head)?, config.unmatched) {
        (Some(actor), _) => actor,
        (None, Unmatched::Pass) => return Ok(None),
        (None, Unmatched::Refuse) => return Err(Reason::InvalidActor),
    };
    if config.actor_host_headers.values().any(|pattern| pattern.host(&actor).is_none()) {
        return Err(Reason::InvalidActor);
    }

    let is_over = |limit: Option<usize>, figure| limit.is_some_and(|limit| figure > limit);
    if is_over(config.max_header_bytes, head.bytes) || is_over(config.max_headers, head.count) {
        return Err(Reason::HeadersTooLarge);
    }
    let returns = head.ticket.and_then(Ticket::parse).map_or(0, |ticket| ticket.returns_to(&actor));
    if returns > MOST_RETURNS {
        return Err(Reason::LoopDetected);
    }

    let asked = span(head.hold, hold::parse_number)?;
    let grpc_timeout = span(head.grpc_timeout, hold::parse_grpc_timeout)?;
    let hold = asked.or(route.hold).unwrap_or(config.hold()).min(config.max_hold);
    let wait = if hold == 0 { hold::LOOKUP_ONLY } else { hold };

    let wakes = route.wake.unwrap_or_else(|| {
        !config.no_wake_paths.iter().any(|prefix| head.path.starts_with(prefix.as_bytes()))
    });
    Ok(Some(Request {
        actor,
        mode: match (wakes, hold) {
            (false, _) => Mode::NoWake,
            (true, 0) => Mode::Nudge,
            (true, _) => Mode::Wait,
        },
        arrived: now,
        deadline: now + wait.min(grpc_timeout.unwrap_or(Millis::MAX)),
        grpc_deadline: grpc_timeout.map(|timeout| now + timeout),
        is_grpc: head.is_grpc,
        body_bytes: body_bytes(head),
        replayable: config.replay.is_some() && can_be_replayed(head, config.buffer_bytes()),
        replays: 0,
        failed_address: None,
        waited: false,
        returns,
    }))
}

fn body_bytes(head: &RequestHead) -> Option<u64> {
    head.content_length.or((!head.has_body).then_some(0))
}

fn can_be_replayed(head: &RequestHead, buffer_bytes: u64) -> bool {
    // A gRPC call never states its length, and its first message is nearly always small.
    let fits = body_bytes(head).map_or(head.is_grpc, |bytes| bytes <= buffer_bytes);
    // The replay hop is HTTP/2, where every upgrade becomes a GET. And Envoy retries nothing once
    // it has passed on a 100 Continue.
    fits && (head.method == b"GET" || !head.is_upgrade) && !head.expects_continue
}

fn readmit(head: &RequestHead, now: Millis) -> Result<Request, Reason> {
    let ticket = head.ticket.and_then(Ticket::parse).ok_or(Reason::StaleRoute)?;
    Ok(Request { is_grpc: head.is_grpc, body_bytes: body_bytes(head), ..ticket.into_replay(now) })
}

fn name_actor(
    config: &Config,
    route: &RouteMetadata,
    head: &RequestHead,
) -> Result<Option<ActorId>, Reason> {
    if let Some(actor) = route.actor.as_ref().or(config.actor.as_ref()) {
        return Ok(Some(actor.clone()));
    }
    if let Some(value) = head.actor {
        let actor = str::from_utf8(value).ok().and_then(|text| text.parse().ok());
        return actor.map(Some).ok_or(Reason::InvalidActor);
    }
    Ok(normalize_host(head.authority).and_then(|host| {
        config.hosts.get(&host).cloned().or_else(|| config.host_pattern.as_ref()?.actor(&host))
    }))
}

fn span(
    value: Option<&[u8]>,
    parse: fn(&[u8]) -> Option<Millis>,
) -> Result<Option<Millis>, Reason> {
    value.map(|value| parse(value).ok_or(Reason::InvalidDeadline)).transpose()
}
