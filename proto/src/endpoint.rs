//! This module names the destinations within an actor. An actor has an address of its own, and may
//! have named ports as well. The filter caches one route for each such endpoint.

use std::{fmt, str::FromStr, sync::Arc};

use crate::{ActorId, actor::is_label};

/// The name of one of an actor's ports. It is a DNS label in lower case, like `ide` or `3000`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PortName(Arc<str>);

/// The error for a port's name that is not a DNS label.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a port's name has 1 to 63 letters, digits or inner hyphens")]
pub struct InvalidPort;

impl PortName {
    /// Returns the name, which is in lower case.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for PortName {
    type Err = InvalidPort;

    fn from_str(text: &str) -> Result<Self, InvalidPort> {
        is_label(text).then(|| Self(text.to_ascii_lowercase().into())).ok_or(InvalidPort)
    }
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// An actor's own address, or one of its named ports. It is written `ACTOR` or `ACTOR:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Endpoint {
    /// The actor that the endpoint belongs to.
    pub actor: ActorId,
    /// The named port, or `None` for the actor's own address.
    pub port: Option<PortName>,
}

impl Endpoint {
    /// Builds an endpoint in lower case. Returns `None` unless each part is a DNS label.
    pub fn from_parts(space: Option<&str>, name: &str, port: Option<&str>) -> Option<Self> {
        let port = port.map(str::parse).transpose().ok()?;
        Some(Self { actor: ActorId::from_parts(space, name).ok()?, port })
    }
}

impl From<ActorId> for Endpoint {
    fn from(actor: ActorId) -> Self {
        Self { actor, port: None }
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (actor, port) =
            text.split_once(':').map_or((text, None), |(actor, port)| (actor, Some(port)));
        Ok(Self {
            actor: actor.parse().map_err(|error| format!("{error}"))?,
            port: port.map(str::parse).transpose().map_err(|error| format!("{error}"))?,
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.actor.fmt(f)?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}
