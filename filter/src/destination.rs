//! This module works out which actor an Envoy route leads to, under `name_by`, and remembers which
//! destinations are no actors at all. In a mesh most are not, and `worker::sorting` lets their
//! requests pass before it has read a header.

use rouse_proto::{ActorId, v1::Presence};

use crate::{
    Millis,
    tables::{self, HashMap, LruCache},
    wire,
};

/// The key under which Envoy Gateway gives the annotation `gateway.envoyproxy.io/rouse-actor`.
const ANNOTATION: &[u8] = b"rouse-actor";
/// A warning shows at most this many characters of each text that a tenant has written.
const LONGEST_SHOWN: usize = 128;

const MOST_DESTINATIONS: usize = 20_000;
/// A destination counts as no actor for this long after a coordinator was asked. It is no longer
/// than the shortest idle time, so a Service that is labelled is noticed before it can sleep.
const TRUSTED_FOR: Millis = rouse_proto::timing::SHORTEST_IDLE;
/// While requests come, a destination that is no actor is checked this often, in the background.
const CHECK_INTERVAL: Millis = TRUSTED_FOR / 2;

/// A route is sorted afresh after this long, which is how late a change of its annotation is seen.
const SORTED_FOR: Millis = 100;
/// This many names fit a hash table of 8,192 slots. The table is emptied when it is full.
const MOST_RECENT_ROUTES: usize = 7000;

/// Returns the Service that an Istio cluster leads to. A sidecar's or gateway's cluster is
/// `outbound|PORT|SUBSET|NAME.NAMESPACE.svc.DOMAIN`, and a waypoint's starts with `inbound-vip`.
pub fn actor_of_cluster(cluster: &[u8]) -> Option<ActorId> {
    let mut parts = str::from_utf8(cluster).ok()?.split('|');
    let ("outbound" | "inbound-vip", host) = (parts.next()?, parts.nth(2)?) else { return None };
    let mut labels = host.split('.');
    let (name, space, "svc") = (labels.next()?, labels.next()?, labels.next()?) else {
        return None;
    };
    ActorId::from_parts(Some(space), name).ok()
}

/// Returns the Service that an HTTPRoute's annotation names, if the route has the annotation.
/// `resource` is Envoy Gateway's description of the route, in the format that [`wire::pairs`] reads.
/// The error is a warning for the log.
pub fn actor_of_route(resource: &[u8]) -> Result<Option<ActorId>, String> {
    let annotations = value_of(resource, b"annotations").unwrap_or_default();
    let Some(named) = value_of(annotations, ANNOTATION) else { return Ok(None) };
    let text = |key: &[u8]| String::from_utf8_lossy(value_of(resource, key).unwrap_or_default());
    let (space, named) = (text(b"namespace"), String::from_utf8_lossy(named));
    let (named_space, service) = named.trim().split_once('/').unwrap_or((&space, named.trim()));
    let problem = match ActorId::from_parts(Some(named_space), service) {
        Ok(actor) if named_space == space => return Ok(Some(actor)),
        Ok(_) => "is in another namespace",
        Err(_) => "is no Service's name",
    };
    let shown = |text: &str| {
        text.chars().take(LONGEST_SHOWN).flat_map(char::escape_default).collect::<String>()
    };
    Err(format!(
        "rouse wakes nothing for the route {}/{}: its annotation rouse-actor, \"{}\", {problem}; name a Service in the route's own namespace",
        shown(&space),
        shown(&text(b"name")),
        shown(&named),
    ))
}

/// Returns whether a route's name is one that Envoy Gateway gives. Those hold the namespace and the
/// name of the HTTPRoute, so routes with the same name have the same annotation.
pub fn identifies_its_route(name: &[u8]) -> bool {
    name.starts_with(b"httproute/") || name.starts_with(b"grpcroute/")
}

fn value_of<'a>(map: &'a [u8], key: &[u8]) -> Option<&'a [u8]> {
    wire::pairs(map).find(|(known, _)| *known == key).map(|(_, value)| value)
}

/// What the table has on a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DestinationLookup {
    /// Nothing is known, so the request has to wait for a coordinator's answer.
    Miss,
    /// The destination is an actor, or has to be treated as one.
    Actor,
    /// The destination was no actor, but may have become one. The caller asks first, and lets the
    /// request pass if no answer comes soon.
    Stale,
    /// The request may pass at once.
    NoActor {
        /// Whether the caller should ask again in the background.
        wants_check: bool,
    },
}

/// The standing of a destination that was no actor when a coordinator last answered.
#[derive(Clone, Copy)]
struct NoActor {
    /// The time when the question that has that answer was sent.
    asked: Millis,
    next_check: Millis,
    /// The time when a question last went unanswered. No request waits for another soon after that.
    unanswered: Option<Millis>,
}

/// The recent destinations, each with `None` if it is an actor.
pub struct Destinations(LruCache<ActorId, Option<NoActor>>);

impl Default for Destinations {
    fn default() -> Self {
        Self(tables::unbounded())
    }
}

impl Destinations {
    /// Looks a destination up. At most one caller in each `CHECK_INTERVAL` is asked to check it.
    pub fn find(&mut self, destination: &ActorId, now: Millis) -> DestinationLookup {
        let Some(entry) = self.0.get_mut(destination) else { return DestinationLookup::Miss };
        let Some(NoActor { asked, next_check, unanswered }) = entry else {
            return DestinationLookup::Actor;
        };
        if now >= unanswered.unwrap_or(*asked) + TRUSTED_FOR {
            return DestinationLookup::Stale;
        }
        let wants_check = now >= *next_check;
        if wants_check {
            *next_check = now + CHECK_INTERVAL;
        }
        DestinationLookup::NoActor { wants_check }
    }

    /// Notes the answer to a question that was sent at the time `asked`, and returns whether the
    /// destination now counts as an actor. With no answer, what was known stands, and a new
    /// destination counts as an actor until its request's `Wake` call shows otherwise.
    pub fn learn(
        &mut self,
        destination: &ActorId,
        presence: Presence,
        asked: Millis,
        now: Millis,
    ) -> bool {
        let entry = self.0.get_or_insert_mut_ref(destination, || None);
        *entry = match presence {
            Presence::NoActor => {
                Some(NoActor { asked, next_check: asked + CHECK_INTERVAL, unanswered: None })
            }
            Presence::Down | Presence::NotReady | Presence::Running => None,
            Presence::Unknown => entry.map(|last| NoActor { unanswered: Some(now), ..last }),
        };
        let is_actor = entry.is_none();
        if self.0.len() > MOST_DESTINATIONS {
            self.0.pop_lru();
        }
        is_actor
    }
}

/// The Service that a route leads to.
#[derive(Clone)]
pub struct Destination {
    /// The id that the Service has as an actor, or would have.
    pub id: ActorId,
    /// Whether the Service is an actor.
    pub is_actor: bool,
}

/// What one worker has just made of each route, by the route's or its cluster's name. It spares a
/// busy route's requests the reading of its metadata, and a look in [`Destinations`].
#[derive(Default)]
pub struct RecentRoutes(HashMap<Box<[u8]>, (Millis, Option<Destination>)>);

impl RecentRoutes {
    /// Returns the route's destination, or that it names none, if the route has just been sorted.
    pub fn find(&self, name: &[u8], now: Millis) -> Option<&Option<Destination>> {
        self.0.get(name).filter(|(sorted, _)| now < sorted + SORTED_FOR).map(|(_, found)| found)
    }

    /// Notes the destination that a route names, or that it names none.
    #[cold]
    pub fn note(&mut self, name: &[u8], destination: Option<Destination>, now: Millis) {
        if self.0.len() >= MOST_RECENT_ROUTES {
            self.0.clear();
        }
        self.0.insert(name.into(), (now, destination));
    }
}
