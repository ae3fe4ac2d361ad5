//! What one route sets under `filter_metadata.rouse`.

use rouse_proto::{ActorId, PortName, Reason};

use crate::{Millis, hold};

#[derive(Debug, PartialEq, Eq)]
pub struct RouteMetadata {
    pub actor: Option<ActorId>,
    pub port: Option<PortName>,
    pub hold: Option<Millis>,
    pub max_hold: Option<Millis>,
    pub wake: Option<bool>,
    pub enabled: bool,
}

/// Envoy cannot check metadata when it loads a route, so the route's requests are refused instead.
#[derive(Debug, PartialEq, Eq)]
pub struct BadMetadata {
    pub reason: Reason,
    pub message: &'static str,
}

impl Default for RouteMetadata {
    fn default() -> Self {
        Self { actor: None, port: None, hold: None, max_hold: None, wake: None, enabled: true }
    }
}

impl RouteMetadata {
    /// Of two pairs with one key, the later counts.
    pub fn read<'a>(
        pairs: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    ) -> Result<Self, BadMetadata> {
        let bad = |reason, message| BadMetadata { reason, message };
        let mut route = Self::default();
        for (key, value) in pairs {
            let text = str::from_utf8(value).unwrap_or_default();
            match key {
                b"actor" => {
                    let error =
                        bad(Reason::InvalidActor, "actor: write \"space/name\" or \"name\"");
                    route.actor = Some(text.parse().ok().ok_or(error)?);
                }
                b"hold" => {
                    let error = bad(Reason::InvalidDeadline, "hold: write a duration like \"15s\"");
                    route.hold = Some(hold::parse_duration(text).ok_or(error)?);
                }
                b"max_hold" => {
                    let error =
                        bad(Reason::InvalidDeadline, "max_hold: write a duration like \"15s\"");
                    route.max_hold = Some(hold::parse_duration(text).ok_or(error)?);
                }
                b"port" => {
                    let error = bad(
                        Reason::InvalidActor,
                        "port: write a name in quotes, like \"ide\" or \"3000\"",
                    );
                    route.port = Some(text.parse().ok().ok_or(error)?);
                }
                b"wake" => {
                    let error = bad(Reason::InvalidActor, "wake: write true or false");
                    route.wake = Some(boolean(value).ok_or(error)?);
                }
                b"enabled" => {
                    let error = bad(Reason::InvalidActor, "enabled: write true or false");
                    route.enabled = boolean(value).ok_or(error)?;
                }
                _ => {
                    return Err(bad(
                        Reason::InvalidActor,
                        "unknown key; use actor, port, hold, max_hold, wake or enabled",
                    ));
                }
            }
        }
        Ok(route)
    }
}

/// Envoy sends a boolean as one byte. Some control planes can only write strings.
fn boolean(value: &[u8]) -> Option<bool> {
    match value {
        [1] | b"true" => Some(true),
        [0] | b"false" => Some(false),
        _ => None,
    }
}
