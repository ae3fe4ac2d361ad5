//! Which actor the filter's own configuration takes a request to be for.

use rouse_proto::{ActorId, Endpoint, PortName, Reason, normalize_host};

use crate::{config::Config, directory::Question, headers::RequestHead};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Config,
    Header,
    Path,
    Host,
}

/// The part of a request that names its actor, as it was sent.
pub struct Label<'a> {
    pub source: Source,
    pub text: &'a [u8],
    /// What follows the path pattern, if that names the actor. It may be empty, or only a query.
    pub path: &'a [u8],
}

pub struct Naming<'a> {
    pub question: Question,
    pub port: Option<PortName>,
    /// As in `Label`.
    pub path: &'a [u8],
}

impl<'a> Label<'a> {
    pub fn find(config: &Config, head: &RequestHead<'a>) -> Result<Self, Reason> {
        let label = |source, text| Ok(Self { source, text, path: head.path });
        if config.actor.is_some() {
            return label(Source::Config, b"");
        }
        if let Some(value) = head.actor {
            return label(Source::Header, value);
        }
        match config.path_pattern.as_ref().and_then(|pattern| pattern.split(head.path)) {
            Some(Ok((text, path))) => Ok(Self { source: Source::Path, text, path }),
            Some(Err(_)) => Err(Reason::InvalidActor),
            None => label(Source::Host, head.authority),
        }
    }

    pub fn read(&self, config: &Config) -> Result<Naming<'a>, Reason> {
        let Self { source, text, path } = *self;
        let endpoint = match source {
            Source::Config => config.actor.clone().map(Endpoint::from),
            Source::Header => {
                let actor = str::from_utf8(text).ok().and_then(|text| text.parse::<ActorId>().ok());
                actor.map(Endpoint::from)
            }
            Source::Path => {
                let found = config.path_pattern.as_ref().and_then(|pattern| pattern.endpoint(text));
                found.and_then(Result::ok).map(|(endpoint, _)| endpoint)
            }
            Source::Host => return Ok(Naming::by_host(config, text, path)),
        };
        Ok(Naming::of(endpoint.ok_or(Reason::InvalidActor)?, path))
    }
}

impl<'a> Naming<'a> {
    pub fn of(Endpoint { actor, port }: Endpoint, path: &'a [u8]) -> Self {
        Self { question: Question { host: None, actor: Some(actor) }, port, path }
    }

    fn by_host(config: &Config, authority: &[u8], path: &'a [u8]) -> Self {
        let host = normalize_host(authority).unwrap_or_default();
        if let Some(actor) = config.hosts.get(&host) {
            return Self::of(actor.clone().into(), path);
        }
        let found = config.host_pattern.iter().find_map(|pattern| pattern.endpoint(&host));
        let (actor, port) = found.map(|Endpoint { actor, port }| (actor, port)).unzip();
        Self { question: Question { host: Some(host), actor }, port: port.flatten(), path }
    }
}
