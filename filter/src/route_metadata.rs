//! This module parses the settings that an Envoy route has under `filter_metadata.rouse`.
//! `worker::admitting` reads them for each request on such a route, and passes them to admission.

use rouse_proto::{ActorId, PortName, Reason, filter_config::parse_duration};

use crate::Millis;

/// The settings of one Envoy route. A field that is `None` leaves the decision to other settings.
#[derive(Debug, PartialEq, Eq)]
pub struct RouteMetadata {
    /// The actor for all of the route's requests, which wins over every way to name one but `name_by`.
    pub actor: Option<ActorId>,
    /// The named port for all of the route's requests.
    pub port: Option<PortName>,
    /// The hold for a request that asks for none, which wins over the actor's and the filter's.
    pub hold: Option<Millis>,
    /// A cap on the hold, which can only lower the filter's own cap.
    pub max_hold: Option<Millis>,
    /// Whether the route's requests wake the actor. Either value overrides `no_wake_paths`, passive
    /// rules and `wakes_only_on_navigation`.
    pub wake: Option<bool>,
    /// Whether the filter acts on the route's requests. If not, it passes them on.
    pub enabled: bool,
}

/// A mistake in a route's metadata. Envoy cannot check metadata when it loads a route, so the
/// route's requests are refused instead.
#[derive(Debug, PartialEq, Eq)]
pub struct BadMetadata {
    /// The reason that the client gets.
    pub reason: Reason,
    /// The key and the fix, for Envoy's log.
    pub message: &'static str,
}

impl Default for RouteMetadata {
    fn default() -> Self {
        Self { actor: None, port: None, hold: None, max_hold: None, wake: None, enabled: true }
    }
}

impl RouteMetadata {
    /// Parses the metadata, and fails on an unknown key or a bad value. Of two pairs with the same
    /// key the later counts, which lets a route override its virtual host.
    pub fn read<'a>(
        pairs: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    ) -> Result<Self, BadMetadata> {
        let bad = |message| BadMetadata { reason: Reason::InvalidActor, message };
        let bad_time = |message| BadMetadata { reason: Reason::InvalidDeadline, message };
        let mut route = Self::default();
        for (key, value) in pairs {
            let text = str::from_utf8(value).unwrap_or_default();
            match key {
                b"actor" => {
                    let error = bad("actor: write \"space/name\" or \"name\"");
                    route.actor = Some(text.parse().ok().ok_or(error)?);
                }
                b"hold" => {
                    let error = bad_time("hold: write a duration like \"15s\"");
                    route.hold = Some(parse_duration(text).ok_or(error)?);
                }
                b"max_hold" => {
                    let error = bad_time("max_hold: write a duration like \"15s\"");
                    route.max_hold = Some(parse_duration(text).ok_or(error)?);
                }
                b"port" => {
                    let error = bad("port: write a name in quotes, like \"ide\" or \"3000\"");
                    route.port = Some(text.parse().ok().ok_or(error)?);
                }
                b"wake" => {
                    route.wake = Some(boolean(value).ok_or(bad("wake: write true or false"))?);
                }
                b"enabled" => {
                    route.enabled = boolean(value).ok_or(bad("enabled: write true or false"))?;
                }
                _ => {
                    let message = "unknown key; use actor, port, hold, max_hold, wake or enabled";
                    return Err(bad(message));
                }
            }
        }
        Ok(route)
    }
}

/// Parses a boolean. Envoy sends one as a single byte, and some control planes can only write
/// strings.
fn boolean(value: &[u8]) -> Option<bool> {
    match value {
        [1] | b"true" => Some(true),
        [0] | b"false" => Some(false),
        _ => None,
    }
}
