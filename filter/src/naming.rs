//! This module works out which actor a request names, by the filter's own configuration.
//!
//! It does so in two steps. [`RawName::find`] cheaply picks out the bytes that name the actor,
//! which are the key of the admission cache. [`RawName::read`] parses them, and only a full
//! admission needs that.

use rouse_proto::{
    ActorId, Endpoint, PortName, Reason,
    filter_config::{FilterConfig, TargetHeader},
    normalize_host,
};

use crate::{
    directory::{InterceptedCall, ResolveQuery},
    headers::RequestHead,
};

/// The place from which a request's raw name is taken. The first variant that applies wins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NameSource {
    /// The raw name is the id of the actor that the request's route leads to.
    Destination,
    /// The raw name is the port and the caller of an intercepted call, as the listener wrote them.
    InterceptedCall,
    /// The configuration names one actor for every request, and the raw name is empty.
    FilterConfig,
    /// The raw name is the value of the configured `actor_header`.
    Header,
    /// The raw name is the start of the path, which matches `path_pattern`.
    Path,
    /// The raw name is the request's authority, or that of the tunnel that it came through.
    Host,
}

/// A request's raw name: the part of the request that names its actor, as it was sent.
pub struct RawName<'a> {
    /// The place from which the raw name was taken.
    pub source: NameSource,
    /// The raw name's bytes, which have not been checked.
    pub text: &'a [u8],
    /// The path that passive rules and `no_wake_paths` are matched against. If the path pattern
    /// names the actor, this is what follows the pattern, and may be empty or only a query.
    /// Otherwise it is the whole path.
    pub path: &'a [u8],
}

/// What the filter's own configuration makes of a request's raw name.
pub struct ActorNaming<'a> {
    /// The actor that the raw name names, if any, in the form of a query to the directory.
    pub query: ResolveQuery,
    /// The port that the raw name names, or `None` for the actor's own address.
    pub port: Option<PortName>,
    /// The path that rules are matched against, as in [`RawName::path`].
    pub path: &'a [u8],
}

impl<'a> RawName<'a> {
    /// Picks out a request's raw name. Fails if the path matches the path pattern, and then climbs out
    /// of it with `..`.
    pub fn find(config: &FilterConfig, head: &RequestHead<'a>) -> Result<Self, Reason> {
        let name = |source, text| Ok(Self { source, text, path: head.path });
        if let Some(actor) = head.destination {
            return name(NameSource::Destination, actor.as_str().as_bytes());
        }
        let host = match (config.target_header, head.target.unwrap_or_default()) {
            (Some(TargetHeader::InterceptedCall), call) => {
                return name(NameSource::InterceptedCall, call);
            }
            (Some(TargetHeader::Host), tunnel) => tunnel,
            (None, _) => head.authority,
        };
        if config.actor.is_some() {
            return name(NameSource::FilterConfig, b"");
        }
        if let Some(value) = head.actor {
            return name(NameSource::Header, value);
        }
        match config.path_pattern.as_ref().and_then(|pattern| pattern.split(head.path)) {
            Some(Ok((text, path))) => Ok(Self { source: NameSource::Path, text, path }),
            Some(Err(_)) => Err(Reason::InvalidActor),
            None => name(NameSource::Host, host),
        }
    }

    /// Parses the raw name. A header or a path that names no valid actor is an error. A host that
    /// matches nothing is not, since the directory may know it, or the request may be passed on.
    pub fn read(&self, config: &FilterConfig) -> Result<ActorNaming<'a>, Reason> {
        let Self { source, text, path } = *self;
        let endpoint = match source {
            NameSource::FilterConfig => config.actor.clone().map(Endpoint::from),
            NameSource::Destination | NameSource::Header => {
                let actor = str::from_utf8(text).ok().and_then(|text| text.parse::<ActorId>().ok());
                actor.map(Endpoint::from)
            }
            NameSource::Path => {
                let found = config.path_pattern.as_ref().and_then(|pattern| pattern.endpoint(text));
                found.and_then(Result::ok).map(|(endpoint, _)| endpoint)
            }
            NameSource::InterceptedCall => {
                let call = Some(InterceptedCall::parse(text).ok_or(Reason::InvalidActor)?);
                let query = ResolveQuery { call, ..ResolveQuery::default() };
                return Ok(ActorNaming { query, port: None, path });
            }
            NameSource::Host => return Ok(ActorNaming::by_host(config, text, path)),
        };
        Ok(ActorNaming::of(endpoint.ok_or(Reason::InvalidActor)?, path))
    }
}

impl<'a> ActorNaming<'a> {
    /// Returns the naming for an endpoint that is already known, so that the directory is asked
    /// only for the actor's settings.
    pub fn of(Endpoint { actor, port }: Endpoint, path: &'a [u8]) -> Self {
        Self { query: ResolveQuery { host: None, actor: Some(actor), call: None }, port, path }
    }

    fn by_host(config: &FilterConfig, authority: &[u8], path: &'a [u8]) -> Self {
        let host = normalize_host(authority).unwrap_or_default();
        if let Some(actor) = config.hosts.get(&host) {
            return Self::of(actor.clone().into(), path);
        }
        let found = config.host_pattern.iter().find_map(|pattern| pattern.endpoint(&host));
        let (actor, port) = found.map(|Endpoint { actor, port }| (actor, port)).unzip();
        Self {
            query: ResolveQuery { host: Some(host), actor, call: None },
            port: port.flatten(),
            path,
        }
    }
}
