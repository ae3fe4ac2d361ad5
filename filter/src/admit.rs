//! Which actor a request is for, and how long it may wait.

use rouse_proto::{ActorId, Reason, normalize_host, v1::Mode};

use crate::{
    Millis,
    config::{Config, Unmatched},
    headers::RequestHead,
    hold,
    route_metadata::RouteMetadata,
    ticket::Ticket,
};

#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    /// Not Rouse's request.
    Pass,
    Refuse(Reason),
    Serve(Request),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub actor: ActorId,
    pub mode: Mode,
    pub arrived: Millis,
    pub deadline: Millis,
    /// When the client's `grpc-timeout` ends.
    pub grpc_deadline: Option<Millis>,
    pub replayable: bool,
    /// How many addresses have turned it away, and the last of them.
    pub replays: u8,
    pub failed_address: Option<String>,
    pub waited: bool,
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
        replayable: config.replay.as_ref().is_some_and(|replay| {
            // The replay hop is HTTP/2, where every upgrade becomes a GET.
            (head.is_get || !head.is_upgrade)
                && head.content_length.is_none_or(|length| length <= replay.buffer_bytes)
        }),
        replays: 0,
        failed_address: None,
        waited: false,
    }))
}

fn readmit(head: &RequestHead, now: Millis) -> Result<Request, Reason> {
    let ticket = head.ticket.and_then(Ticket::parse).ok_or(Reason::StaleRoute)?;
    Ok(ticket.into_replay(now))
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
