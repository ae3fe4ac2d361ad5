//! Whether a request may wake its actor, and how long it may wait.

use rouse_proto::{ActorId, Reason, v1::Mode};

use crate::{
    Millis,
    config::{Config, Unmatched},
    directory::Entry,
    headers::RequestHead,
    hold,
    host::Pairs,
    naming::{Label, Naming},
    passive,
    refusal::Form,
    request::Request,
    route_metadata::RouteMetadata,
    ticket::Ticket,
};

/// Gateways may be chained, and an actor may call itself with the headers that it got.
const MOST_RETURNS: u8 = 3;
/// Two seconds, and the time by which a coordinator answers early.
const WAITING_PAGE_AFTER: Millis = 2080;

#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    /// Not Rouse's request.
    Pass,
    Refuse(Reason),
    Serve(Request),
}

/// A request that has just come from a client. `precedent` has to know of all that it goes by.
pub struct Arrival<'a, P> {
    pub config: &'a Config,
    pub route: &'a RouteMetadata,
    pub head: &'a RequestHead<'a>,
    pub headers: &'a P,
    pub time: Millis,
}

impl<'a, P: Pairs> Arrival<'a, P> {
    pub fn name(&self) -> Result<Naming<'a>, Reason> {
        match &self.route.actor {
            Some(actor) => Ok(Naming::of(actor.clone().into(), self.head.path)),
            None => Label::find(self.config, self.head)?.read(self.config),
        }
    }

    pub fn admit(&self, naming: &Naming, entry: &Entry) -> Admission {
        match (&entry.actor, self.config.unmatched) {
            (Some(actor), _) => {
                self.request(actor, naming, entry).map_or_else(Admission::Refuse, Admission::Serve)
            }
            (None, Unmatched::Pass) => Admission::Pass,
            (None, Unmatched::Refuse) => Admission::Refuse(Reason::InvalidActor),
        }
    }

    fn request(&self, actor: &ActorId, naming: &Naming, entry: &Entry) -> Result<Request, Reason> {
        let Self { config, route, head, time, .. } = *self;
        if config.actor_host_headers.values().any(|pattern| pattern.host(actor).is_none()) {
            return Err(Reason::InvalidActor);
        }
        if has_too_many_headers(config, head) {
            return Err(Reason::HeadersTooLarge);
        }
        let ticket = head.ticket.and_then(Ticket::parse);
        let returns = ticket.map_or(0, |ticket| ticket.returns_to(actor));
        if returns > MOST_RETURNS {
            return Err(Reason::LoopDetected);
        }

        let asked = span(head.hold, hold::parse_number)?;
        let grpc_timeout = span(head.grpc_timeout, hold::parse_grpc_timeout)?;
        let most = entry.hold.filter(|_| config.fit_max_hold).unwrap_or(0).max(config.max_hold);
        let most = most.min(route.max_hold.unwrap_or(most));
        let hold = asked.or(route.hold).or(entry.hold).unwrap_or(config.hold()).min(most);

        let form = form(config, head, entry.waiting_page);
        let rule = passive::first_match(&entry.passive, head.method, naming.path, self.headers);
        let may_wake =
            || !entry.wakes_only_on_navigation || form == Form::Poll || head.is_navigation();
        let is_ordinary =
            route.wake.unwrap_or_else(|| rule.is_none() && !is_no_wake_path(config, naming.path));
        let mode = match hold {
            _ if !is_ordinary => Mode::NoWake,
            _ if route.wake.is_none() && !may_wake() => Mode::IfAwake,
            0 => Mode::Nudge,
            _ => Mode::Wait,
        };
        let (form, wait) = match (form, hold) {
            (_, 0) => (form, hold::LOOKUP_ONLY),
            (Form::Page, WAITING_PAGE_AFTER..) if mode == Mode::Wait => {
                (Form::WaitingPage, WAITING_PAGE_AFTER)
            }
            _ => (form, hold),
        };
        // The directory may have given the host to another actor.
        let named_port =
            naming.port.as_ref().filter(|_| naming.question.actor.as_ref() == Some(actor));
        let can_be_replayed = form != Form::Poll && can_be_replayed(head, config.buffer_bytes());
        Ok(Request {
            actor: actor.clone(),
            port: route.port.as_ref().or(named_port).cloned(),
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
        })
    }
}

/// `waiting_page` is the actor's own setting.
pub fn form(config: &Config, head: &RequestHead, waiting_page: Option<bool>) -> Form {
    match waiting_page.unwrap_or(config.waiting_page) {
        _ if head.is_grpc => Form::Grpc,
        true if head.is_poll => Form::Poll,
        true if head.is_page_load() => Form::Page,
        _ => Form::Json,
    }
}

/// For the internal listener.
pub fn readmit(head: &RequestHead, now: Millis) -> Admission {
    let Some(ticket) = head.ticket.and_then(Ticket::parse) else {
        return Admission::Refuse(Reason::StaleRoute);
    };
    Admission::Serve(Request {
        body_bytes: body_bytes(head),
        is_tunnel: head.is_tunnel(),
        ..ticket.into_replay(now)
    })
}

pub fn is_no_wake_path(config: &Config, path: &[u8]) -> bool {
    config.no_wake_paths.iter().any(|prefix| path.starts_with(prefix.as_bytes()) || prefix == "/")
}

pub fn has_too_many_headers(config: &Config, head: &RequestHead) -> bool {
    let is_over = |limit: Option<usize>, figure| limit.is_some_and(|limit| figure > limit);
    is_over(config.max_header_bytes, head.bytes) || is_over(config.max_headers, head.count)
}

pub fn body_bytes(head: &RequestHead) -> Option<u64> {
    head.content_length.or((!head.has_body).then_some(0))
}

pub fn can_be_replayed(head: &RequestHead, buffer_bytes: u64) -> bool {
    // A gRPC call never states its length, and its first message is nearly always small.
    let fits = body_bytes(head).map_or(head.is_grpc, |bytes| bytes <= buffer_bytes);
    // The replay hop is HTTP/2, where every upgrade becomes a GET. And Envoy retries nothing once
    // it has passed on a 100 Continue.
    fits && (head.method == b"GET" || !head.is_upgrade) && !head.expects_continue
}

fn span(
    value: Option<&[u8]>,
    parse: fn(&[u8]) -> Option<Millis>,
) -> Result<Option<Millis>, Reason> {
    value.map(|value| parse(value).ok_or(Reason::InvalidDeadline)).transpose()
}
