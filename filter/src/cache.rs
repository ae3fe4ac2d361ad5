//! This module caches the routes to running actors, each for no longer than the backend promised.
//! It also encodes a route as the filter state from which Envoy's router takes the address and the
//! connection pool. `worker::routing` fills and reads the cache.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Weak},
};

use rouse_proto::{
    ActorId, Endpoint,
    filter_config::{FilterConfig, PoolKey},
};

use crate::{
    Millis,
    activity::RouteOrigin,
    addresses::AddressPlace,
    tables::{self, LruCache},
    wire,
};

/// The filter state from which Envoy takes the upstream address.
const ADDRESS_STATE: &str = "envoy.network.transport_socket.original_dst_address";
/// The filter state for the server name, by which Envoy keys its connection pools with or without
/// TLS. Addresses change hands, so a connection opened for one actor must never carry another's
/// request.
const POOL_STATE: &str = "envoy.network.upstream_server_name";
/// The filter state for the name that the server's certificate must have.
const IDENTITY_STATE: &str = "envoy.network.upstream_subject_alt_names";

/// The filter state for the ALPN list, by which Envoy keys its pools too. A server with TLS ignores
/// a protocol that it does not know.
const PROTOCOLS_STATE: &str = "envoy.network.application_protocols";

/// A refresh that has had no answer is tried again after this long.
pub const REFRESH_INTERVAL: Millis = 1000;
const REMEMBERED_WAKES: usize = 20_000;
const LONGEST_TRAVEL_MARGIN: Millis = 100;
/// No Envoy learns more routes than this in a millisecond. That bounds how soon a full cache can push
/// out a route that it has not been asked for.
const MOST_NEW_ROUTES_IN_A_MS: usize = 200;

/// Returns the part of a promise during which requests may be sent. The last request must also
/// arrive within the promise, so 2% of it, or at most 100 ms, is left for the journey.
pub fn usable_part(promise: Millis) -> Millis {
    promise - (promise / 50).min(LONGEST_TRAVEL_MARGIN)
}

/// The destination of an actor's requests, encoded for Envoy once so that each request can reuse
/// it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteTarget {
    /// The actor's address as the coordinator gave it, in the form `IP:port`.
    pub address: String,
    /// The number of the actor's last wake, from [`WakeNumbers`], or 0 if none is remembered.
    pub wake: u16,
    /// The call that brought the route, and whether the route's use has to be reported.
    pub origin: RouteOrigin,
    /// The time when the actor woke, if that was recent and Envoy's own route chooses the upstream.
    pub woke: Option<Millis>,
    /// Which of Envoy's clusters the address is kept in, and since when.
    pub place: AddressPlace,
    /// The filter state to set on each request. The address comes first.
    pub filter_state: Vec<FilterStateEntry>,
    /// The targets at the route's other addresses, among which [`crate::spread`] also chooses.
    pub others: Vec<RouteTarget>,
    /// How the route's addresses are to be used.
    pub terms: AddressTerms,
    /// The settings that `filter_state` was encoded for.
    server_naming: ServerNaming,
}

/// What a filter's config puts in the upstream server name. Configs that share a cache may differ
/// in this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ServerNaming {
    /// The cluster's own server name is kept.
    Kept,
    /// The server name is `name.space`, or `name` alone.
    Actor,
    /// The server name is the actor's, followed by `~` and the wake's number if there is one.
    ActorAndWake,
}

impl ServerNaming {
    fn of(config: &FilterConfig) -> Self {
        match config.pool_key {
            _ if config.keep_sni => Self::Kept,
            Some(PoolKey::ServerName) => Self::ActorAndWake,
            Some(PoolKey::FilterState) | None => Self::Actor,
        }
    }
}

/// One key and value of Envoy's filter state, ready for either kind of host to set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilterStateEntry {
    /// The name under which Envoy looks for the value.
    pub key: &'static str,
    /// The value as text, which is how the native module passes it.
    pub value: String,
    /// The key and the value as one protobuf message, which is how Wasm passes them.
    pub encoded: Vec<u8>,
}

impl FilterStateEntry {
    fn new(key: &'static str, value: String) -> Self {
        Self { key, encoded: wire::filter_state(key, value.clone()), value }
    }
}

/// Where an actor is, as a coordinator has told it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ActorLocation {
    /// The actor's address, in the form `IP:port`.
    pub address: String,
    /// A name that the actor's TLS certificate must have, or empty for none.
    pub identity: String,
    /// Further addresses that serve the same actor and port.
    pub other_addresses: Vec<String>,
    /// How the addresses are to be used.
    pub terms: AddressTerms,
}

impl ActorLocation {
    /// Returns whether an address is given, and is one of this location's.
    pub fn includes(&self, address: Option<&str>) -> bool {
        self.other_addresses.iter().chain([&self.address]).any(|own| Some(&**own) == address)
    }
}

/// What a backend asks of the requests that go to a route's addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressTerms {
    /// Whether all of one client's requests have to go to the same address.
    pub is_sticky: bool,
    /// Whether requests are sent in HTTP/2, and not only those that are gRPC.
    pub speaks_http2: bool,
}

impl RouteTarget {
    /// Encodes an actor's location for Envoy. The caller sets `origin`, `woke` and `place` afterwards.
    pub fn new(actor: &ActorId, location: ActorLocation, config: &FilterConfig, wake: u16) -> Self {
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
        let ActorLocation { address, identity, other_addresses, terms } = location;
        let at = |address| ActorLocation {
            address,
            identity: identity.clone(),
            ..ActorLocation::default()
        };
        let others = other_addresses
            .into_iter()
            .map(|other| Self::new(actor, at(other), config, wake))
            .collect();
        let states = [
            (ADDRESS_STATE, address.clone()),
            (POOL_STATE, server_name),
            (IDENTITY_STATE, identity),
        ];
        let given = states.into_iter().filter(|(_, value)| !value.is_empty());
        let filter_state = given.map(|(key, value)| FilterStateEntry::new(key, value)).collect();
        Self {
            address,
            wake,
            origin: RouteOrigin::default(),
            woke: None,
            place: AddressPlace::default(),
            filter_state,
            others,
            terms,
            server_naming,
        }
    }

    /// Returns the target at each of the route's addresses, beginning with this one.
    pub fn all(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::once(self).chain(&self.others)
    }

    /// Returns the time from which a login that takes several requests is sure to keep its
    /// connection, at any of the route's addresses.
    #[cold]
    pub fn takes_logins_from(&self) -> Millis {
        self.all().map(|one| one.place.settles_at).max().unwrap_or(0)
    }

    /// Returns whether the target was encoded for a config that names servers as this one does.
    pub fn suits(&self, config: &FilterConfig) -> bool {
        self.server_naming == ServerNaming::of(config)
    }

    /// Returns the target at this one address, encoded for another config.
    #[cold]
    pub fn encoded_for(&self, actor: &ActorId, config: &FilterConfig) -> Self {
        let identity = self.filter_state.iter().find(|state| state.key == IDENTITY_STATE);
        let identity = identity.map(|state| state.value.clone()).unwrap_or_default();
        let location =
            ActorLocation { address: self.address.clone(), identity, ..ActorLocation::default() };
        Self { origin: self.origin, ..Self::new(actor, location, config, self.wake) }
    }

    /// Returns the same target, with a connection pool that only this client's connection uses.
    #[cold]
    pub fn for_client(&self, client: u64, is_http2: bool) -> Self {
        let protocol = if is_http2 { "h2" } else { "http/1.1" };
        let mut private = self.clone();
        let protocols = format!("{protocol},rouse-client-{client}");
        private.filter_state.push(FilterStateEntry::new(PROTOCOLS_STATE, protocols));
        private
    }

    /// Returns the same target, at another port of the same machine. Only the filter state changes.
    /// `address` stays, since it is what a replay tells the coordinator.
    #[cold]
    pub fn at_port(&self, port: u16) -> Self {
        let mut other = self.clone();
        if let (Some(state), Some((ip, _))) =
            (other.filter_state.first_mut(), self.address.rsplit_once(':'))
        {
            *state = FilterStateEntry::new(ADDRESS_STATE, format!("{ip}:{port}"));
        }
        other
    }
}

/// A number for each actor's last wake, by which Envoy's connections to the actor are keyed. A
/// connection from before a sleep may look open, and be reset when it is next used.
pub struct WakeNumbers {
    /// The number of each actor's last wake, and the time when that wake was seen.
    actors: LruCache<ActorId, (u16, Millis)>,
    last_number: u16,
}

impl Default for WakeNumbers {
    fn default() -> Self {
        Self { actors: tables::unbounded(), last_number: 0 }
    }
}

impl WakeNumbers {
    /// Notes a wake that a request has waited for since `waited_since`. Requests that waited for
    /// the same wake share one number.
    pub fn note(&mut self, actor: &ActorId, waited_since: Millis, now: Millis) {
        if self.actors.peek(actor).is_none_or(|(_, seen)| *seen <= waited_since) {
            self.last_number = self.last_number % u16::MAX + 1;
            self.actors.put(actor.clone(), (self.last_number, now));
        }
        if self.actors.len() > REMEMBERED_WAKES {
            self.actors.pop_lru();
        }
    }

    /// Returns the number of the actor's last wake, or 0 if none is remembered. Connections from
    /// before a forgotten wake have long been closed as idle.
    pub fn number(&mut self, actor: &ActorId) -> u16 {
        self.actors.get(actor).map_or(0, |(number, _)| *number)
    }
}

/// A route that was found in the cache.
#[derive(Debug)]
pub struct CacheHit {
    /// The destination for the request.
    pub target: Arc<RouteTarget>,
    /// Whether the caller should ask a coordinator for this route again. At most one hit in each
    /// [`REFRESH_INTERVAL`] has this set.
    pub wants_refresh: bool,
    /// How long later requests may use the same route without a search of the cache.
    pub life: RouteLife,
}

/// The time for which a search of the cache would give the same route, and ask for no refresh. It
/// can be checked with no lock, and ends early if the route is removed or replaced.
#[derive(Debug)]
pub struct RouteLife {
    /// A token that shows whether the cache's entry still exists. It is never upgraded, so it ends
    /// with the entry.
    entry: Weak<()>,
    until: Millis,
}

impl RouteLife {
    /// Returns whether the route may still be used without a search of the cache.
    pub fn lasts(&self, now: Millis) -> bool {
        now < self.until && self.entry.strong_count() > 0
    }
}

struct CachedRoute {
    target: Arc<RouteTarget>,
    /// The token that each [`RouteLife`] of this entry watches.
    life: Arc<()>,
    stored: Millis,
    expires: Millis,
    /// The first hit at or after this time asks for a refresh.
    refresh_from: Millis,
}

/// The cached route for each endpoint. When the cache is full, the least recently used route goes.
pub struct RouteCache {
    entries: LruCache<Endpoint, CachedRoute>,
    capacity: NonZeroUsize,
}

impl RouteCache {
    /// Makes an empty cache, which allocates only as routes are added.
    pub fn new(capacity: NonZeroUsize) -> Self {
        Self { entries: tables::unbounded(), capacity }
    }

    /// Returns the endpoint's route, unless there is none or it has expired.
    pub fn get(&mut self, endpoint: &Endpoint, now: Millis) -> Option<CacheHit> {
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
        let mut until = entry.refresh_from.min(entry.expires);
        // A full cache has to see a busy route again before new ones can have pushed it out.
        if is_full {
            until = until.min(now + (self.capacity.get() / MOST_NEW_ROUTES_IN_A_MS) as Millis);
        }
        let life = RouteLife { entry: Arc::downgrade(&entry.life), until };
        Some(CacheHit { target: entry.target.clone(), wants_refresh, life })
    }

    /// Replaces the endpoint's route with one that is promised until `valid_until`. If that promise
    /// is already over, the old route is only removed.
    pub fn put(
        &mut self,
        endpoint: &Endpoint,
        target: Arc<RouteTarget>,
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
        let expires = now + span;
        let route = CachedRoute { target, life: Arc::new(()), stored: now, expires, refresh_from };
        self.entries.put(endpoint.clone(), route);

        let oldest_expired = self.entries.peek_lru().is_some_and(|(_, entry)| now >= entry.expires);
        if oldest_expired || self.entries.len() > self.capacity.get() {
            self.entries.pop_lru();
        }
    }

    /// Returns whether the endpoint has a route that was stored after `time`.
    pub fn has_route_newer_than(&self, endpoint: &Endpoint, time: Millis) -> bool {
        self.entries.peek(endpoint).is_some_and(|entry| entry.stored > time)
    }

    /// Removes the endpoint's route, whatever its address is.
    pub fn remove(&mut self, endpoint: &Endpoint) {
        self.entries.pop(endpoint);
    }

    /// Removes the routes to all of an actor's ports.
    #[cold]
    pub fn remove_actor(&mut self, actor: &ActorId) {
        let all = self.entries.iter().map(|(endpoint, _)| endpoint);
        let own: Vec<_> = all.filter(|endpoint| endpoint.actor == *actor).cloned().collect();
        own.iter().for_each(|endpoint| self.remove(endpoint));
    }

    /// Removes the endpoint's route if it leads to `address`. A newer route is left alone, since
    /// many requests may fail on one old address.
    pub fn remove_address(&mut self, endpoint: &Endpoint, address: &str) {
        if self
            .entries
            .peek(endpoint)
            .is_some_and(|entry| entry.target.all().any(|one| one.address == address))
        {
            self.entries.pop(endpoint);
        }
    }
}
