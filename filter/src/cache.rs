//! One Envoy worker's routes to running actors, each kept no longer than the backend promised.

use std::{num::NonZeroUsize, rc::Rc};

use lru::LruCache;
use rouse_proto::ActorId;

use crate::{Millis, wire};

const ADDRESS_STATE: &str = "envoy.network.transport_socket.original_dst_address";
/// Envoy keys its connection pools by this name, with or without TLS. Addresses change hands,
/// so a connection opened for one actor must never carry another's request.
const POOL_STATE: &str = "envoy.network.upstream_server_name";

/// Also the time after which a refresh that got no answer is tried again.
pub const REFRESH_TIMEOUT: Millis = 1000;
const LONGEST_TRAVEL_MARGIN: Millis = 100;

/// The last request sent must also arrive within the promise.
pub fn usable_part(promise: Millis) -> Millis {
    promise - (promise / 50).min(LONGEST_TRAVEL_MARGIN)
}

/// Where to send an actor's requests, encoded once for Envoy.
#[derive(Debug, PartialEq, Eq)]
pub struct Target {
    pub address: String,
    pub filter_state: [Vec<u8>; 2],
}

impl Target {
    pub fn new(actor: &ActorId, address: String) -> Self {
        let server_name = match actor.space() {
            Some(space) => [actor.name(), ".", space].concat(),
            None => actor.name().to_owned(),
        };
        let filter_state = [
            wire::filter_state(ADDRESS_STATE, address.clone()),
            wire::filter_state(POOL_STATE, server_name),
        ];
        Self { address, filter_state }
    }
}

#[derive(Debug)]
pub struct Hit {
    pub target: Rc<Target>,
    /// The caller should ask for this route again. One hit per `REFRESH_TIMEOUT` says so.
    pub wants_refresh: bool,
}

struct Entry {
    target: Rc<Target>,
    expires: Millis,
    refresh_from: Millis,
}

pub struct RouteCache {
    entries: LruCache<ActorId, Entry>,
    capacity: NonZeroUsize,
}

impl RouteCache {
    pub fn new(capacity: NonZeroUsize) -> Self {
        // `LruCache::new` would allocate the whole table in every VM, also those with no traffic.
        Self { entries: LruCache::unbounded(), capacity }
    }

    pub fn get(&mut self, actor: &ActorId, now: Millis) -> Option<Hit> {
        let entry = self.entries.get_mut(actor)?;
        if now >= entry.expires {
            self.entries.pop(actor);
            return None;
        }
        let wants_refresh = now >= entry.refresh_from;
        if wants_refresh {
            entry.refresh_from = now + REFRESH_TIMEOUT;
        }
        Some(Hit { target: entry.target.clone(), wants_refresh })
    }

    /// Replaces the actor's route. One whose promise is over only removes the old one.
    pub fn put(
        &mut self,
        actor: &ActorId,
        target: Rc<Target>,
        valid_until: Millis,
        now: Millis,
        rng: &mut fastrand::Rng,
    ) {
        let promised = valid_until.saturating_sub(now);
        if promised == 0 {
            self.entries.pop(actor);
            return;
        }
        let life = usable_part(promised);
        // Jitter keeps routes that were learned together from being refreshed together.
        let refresh_from = now + rng.u64(life / 2..=life - life / 4);
        self.entries.put(actor.clone(), Entry { target, expires: now + life, refresh_from });

        let oldest_expired = self.entries.peek_lru().is_some_and(|(_, entry)| now >= entry.expires);
        if oldest_expired || self.entries.len() > self.capacity.get() {
            self.entries.pop_lru();
        }
    }

    pub fn remove(&mut self, actor: &ActorId) {
        self.entries.pop(actor);
    }

    /// Leaves a newer route alone: many requests may fail on one old address.
    pub fn remove_address(&mut self, actor: &ActorId, address: &str) {
        if self.entries.peek(actor).is_some_and(|entry| entry.target.address == address) {
            self.entries.pop(actor);
        }
    }
}
