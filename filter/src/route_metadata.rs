//! What one route sets under `filter_metadata.rouse`.

use rouse_proto::{ActorId, Reason};

use crate::{Millis, hold};

#[derive(Debug, PartialEq, Eq)]
pub struct RouteMetadata {
    pub actor: Option<ActorId>,
    pub hold: Option<Millis>,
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
        Self { actor: None, hold: None, wake: None, enabled: true }
    }
}

impl RouteMetadata {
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
                        "unknown key; use actor, hold, wake or enabled",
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
