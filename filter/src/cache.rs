//! Routes to running actors, each kept no longer than the backend promised.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Weak},
};

use rouse_proto::{ActorId, Endpoint};

use crate::{
    Millis,
    config::{Config, PoolKey},
    tables::{self, LruCache},
    wire,
};

const ADDRESS_STATE: &str = "envoy.network.transport_socket.original_dst_address";
/// Envoy keys its connection pools by this name, with or without TLS. Addresses change hands,
/// so a connection opened for one actor must never carry another's request.
const POOL_STATE: &str = "envoy.network.upstream_server_name";
const IDENTITY_STATE: &str = "envoy.network.upstream_subject_alt_names";

/// Envoy keys its pools by this list too. A server with TLS ignores a protocol that it does not know.
const PROTOCOLS_STATE: &str = "envoy.network.application_protocols";

/// After this, a refresh that has had no answer is tried again.
pub const REFRESH_INTERVAL: Millis = 1000;
const REMEMBERED_WAKES: usize = 20_000;
const LONGEST_TRAVEL_MARGIN: Millis = 100;

/// The last request sent must also arrive within the promise.
pub fn usable_part(promise: Millis) -> Millis {
    promise - (promise / 50).min(LONGEST_TRAVEL_MARGIN)
}

/// Where to send an actor's requests, encoded once for Envoy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub address: String,
    /// From `Wakes`.
    pub wake: u16,
    /// Rouse puts it to sleep, and so has to hear of its use.
    pub is_managed: bool,
    pub filter_state: Vec<State>,
    /// The settings that `filter_state` was encoded for.
    server_naming: ServerNaming,
}

/// What a filter's config puts in the server name. Configs that share a cache may differ in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ServerNaming {
    /// The cluster's own server name is kept.
    Kept,
    Actor,
    ActorAndWake,
}

impl ServerNaming {
    fn of(config: &Config) -> Self {
        match config.pool_key {
            _ if config.keep_sni => Self::Kept,
            Some(PoolKey::ServerName) => Self::ActorAndWake,
            Some(PoolKey::FilterState) | None => Self::Actor,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    pub key: &'static str,
    pub value: String,
    /// Both, as Wasm passes them.
    pub encoded: Vec<u8>,
}

impl State {
    fn new(key: &'static str, value: String) -> Self {
        Self { key, encoded: wire::filter_state(key, value.clone()), value }
    }
}

/// What a coordinator says of where an actor is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub address: String,
    /// If not empty, a name that its certificate must have.
    pub identity: String,
}

impl Target {
    pub fn new(actor: &ActorId, place: Place, config: &Config, wake: u16) -> Self {
        let mut server_name = match actor.space() {
            Some(space) => [actor.name(), ".", space].concat(),
            None => actor.name().to_owned(),
        };
        let server_naming = ServerNaming::of(config);
        match server_naming {
            ServerNaming::Kept => server_name.clear(),
            ServerNaming::ActorAndWake if wake > 0 => {
                server_name.extend(["~", itoa::Buffer::new().format(wake)])
            }
            ServerNaming::ActorAndWake | ServerNaming::Actor => {}
        }
        let Place { address, identity } = place;
        let states = [
            (ADDRESS_STATE, address.clone()),
            (POOL_STATE, server_name),
            (IDENTITY_STATE, identity),
        ];
        let given = states.into_iter().filter(|(_, value)| !value.is_empty());
        let filter_state = given.map(|(key, value)| State::new(key, value)).collect();
        Self { address, wake, is_managed: false, filter_state, server_naming }
    }

    /// Returns whether the target was encoded for a config that names servers as this one does.
    pub fn suits(&self, config: &Config) -> bool {
        self.server_naming == ServerNaming::of(config)
    }

    /// Returns the same target, encoded for another config.
    #[cold]
    pub fn encoded_for(&self, actor: &ActorId, config: &Config) -> Self {
        let identity = self.filter_state.iter().find(|state| state.key == IDENTITY_STATE);
        let identity = identity.map(|state| state.value.clone()).unwrap_or_default();
        let place = Place { address: self.address.clone(), identity };
        Self { is_managed: self.is_managed, ..Self::new(actor, place, config, self.wake) }
    }

    /// Returns the same target, with a connection pool that only this client's connection uses.
    #[cold]
    pub fn for_client(&self, client: u64, is_grpc: bool) -> Self {
        let protocol = if is_grpc { "h2" } else { "http/1.1" };
        let mut private = self.clone();
        private
            .filter_state
            .push(State::new(PROTOCOLS_STATE, format!("{protocol},rouse-client-{client}")));
        private
    }

    /// The same machine's. `address` stays, since it is what a replay tells the coordinator.
    #[cold]
    pub fn at_port(&self, port: u16) -> Self {
        let mut other = self.clone();
        if let (Some(state), Some((ip, _))) =
            (other.filter_state.first_mut(), self.address.rsplit_once(':'))
        {
            *state = State::new(ADDRESS_STATE, format!("{ip}:{port}"));
        }
        other
    }
}

/// Numbers each actor's wakes, to key its connections by. One from before a sleep may look open,
/// and be reset when it is next used.
pub struct Wakes {
    /// The number of the last, and when it was seen.
    actors: LruCache<ActorId, (u16, Millis)>,
    last_number: u16,
}

impl Default for Wakes {
    fn default() -> Self {
        Self { actors: tables::unbounded(), last_number: 0 }
    }
}

impl Wakes {
    /// A request has waited since then. Those that waited for the same wake get the same number.
    pub fn note(&mut self, actor: &ActorId, waited_since: Millis, now: Millis) {
        if self.actors.peek(actor).is_none_or(|(_, seen)| *seen <= waited_since) {
            self.last_number = self.last_number % u16::MAX + 1;
            self.actors.put(actor.clone(), (self.last_number, now));
        }
        if self.actors.len() > REMEMBERED_WAKES {
            self.actors.pop_lru();
        }
    }

    /// 0 if none is remembered. Connections from before it have long been closed as idle.
    pub fn number(&mut self, actor: &ActorId) -> u16 {
        self.actors.get(actor).map_or(0, |(number, _)| *number)
    }
}

#[derive(Debug)]
pub struct Hit {
    pub target: Arc<Target>,
    /// The caller should ask for this route again. One hit per `REFRESH_INTERVAL` says so.
    pub wants_refresh: bool,
    pub bookmark: Bookmark,
}

/// Finds a cached route again with no search and no lock, until it is removed or replaced.
#[derive(Debug, Default)]
pub struct Bookmark {
    target: Weak<Target>,
    /// Never upgraded, so it ends with the entry. Other threads may keep the target for longer.
    life: Weak<()>,
    /// Until then, another hit would give the same and want nothing.
    until: Millis,
}

impl Bookmark {
    pub fn target(&self, now: Millis) -> Option<Arc<Target>> {
        (now < self.until && self.life.strong_count() > 0).then(|| self.target.upgrade())?
    }
}

struct Entry {
    target: Arc<Target>,
    life: Arc<()>,
    stored: Millis,
    expires: Millis,
    refresh_from: Millis,
}

pub struct RouteCache {
    entries: LruCache<Endpoint, Entry>,
    capacity: NonZeroUsize,
}

impl RouteCache {
    pub fn new(capacity: NonZeroUsize) -> Self {
        Self { entries: tables::unbounded(), capacity }
    }

    pub fn get(&mut self, endpoint: &Endpoint, now: Millis) -> Option<Hit> {
        let is_full = self.entries.len() >= self.capacity.get();
        let entry = self.entries.get_mut(endpoint)?;
        if now >= entry.expires {
            self.entries.pop(endpoint);
            return None;
        }
        let wants_refresh = now >= entry.refresh_from;
        if wants_refresh {
            entry.refresh_from = now + REFRESH_INTERVAL;
        }
        // A full cache has to see every use, or it would drop its busy routes with the rest.
        let until = if is_full { now } else { entry.refresh_from.min(entry.expires) };
        let (target, life) = (Arc::downgrade(&entry.target), Arc::downgrade(&entry.life));
        let bookmark = Bookmark { target, life, until };
        Some(Hit { target: entry.target.clone(), wants_refresh, bookmark })
    }

    /// Replaces the actor's route. One whose promise is over only removes the old one.
    pub fn put(
        &mut self,
        endpoint: &Endpoint,
        target: Arc<Target>,
        valid_until: Millis,
        now: Millis,
        rng: &mut fastrand::Rng,
    ) {
        let promised = valid_until.saturating_sub(now);
        if promised == 0 {
            self.entries.pop(endpoint);
            return;
        }
        let span = usable_part(promised);
        // Jitter keeps routes that were learned together from being refreshed together.
        let refresh_from = now + rng.u64(span / 2..=span - span / 4);
        self.entries.put(
            endpoint.clone(),
            Entry { target, life: Arc::new(()), stored: now, expires: now + span, refresh_from },
        );

        let oldest_expired = self.entries.peek_lru().is_some_and(|(_, entry)| now >= entry.expires);
        if oldest_expired || self.entries.len() > self.capacity.get() {
            self.entries.pop_lru();
        }
    }

    pub fn has_route_newer_than(&self, endpoint: &Endpoint, time: Millis) -> bool {
        self.entries.peek(endpoint).is_some_and(|entry| entry.stored > time)
    }

    pub fn remove(&mut self, endpoint: &Endpoint) {
        self.entries.pop(endpoint);
    }

    /// Leaves a newer route alone: many requests may fail on one old address.
    pub fn remove_address(&mut self, endpoint: &Endpoint, address: &str) {
        if self.entries.peek(endpoint).is_some_and(|entry| entry.target.address == address) {
            self.entries.pop(endpoint);
        }
    }
}
