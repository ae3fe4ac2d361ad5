//! This module keeps track of the addresses that Envoy has lately been given, to work around how
//! Envoy learns of them. `worker::routing` asks it about each route that a coordinator sends.
//!
//! A worker that meets a new address tells Envoy's main thread, which then copies the cluster's whole
//! list of addresses. That has two effects:
//!
//! - With thousands of addresses the main thread falls behind, and stops answering probes. So
//!   further addresses are spread over several clusters, called shards, to keep each list short.
//! - Until the main thread is done, each request to the address gets a connection pool of its own.
//!   A login that binds its connection, as NTLM does, would lose that between two of its requests.

use std::hash::{DefaultHasher, Hasher};

use rouse_proto::timing::ADDRESS_SETTLES_IN;

use crate::{
    Millis,
    tables::{self, LruCache},
};

/// The main cluster for actors gets this many addresses, so most gateways never use a shard, nor pay for
/// choosing one.
const MOST_UNSHARDED: usize = 1000;
const MOST_REMEMBERED: usize = 20_000;
/// Envoy may drop an address that has gone unused for this long, which is the clusters'
/// `cleanup_interval`.
const REMEMBERED_FOR: Millis = 60_000;

/// Where Envoy keeps one address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressPlace {
    /// The number of the address's shard, or 0 for the main cluster.
    pub shard: u8,
    /// The time from which all requests to the address share its connection pools.
    pub settles_at: Millis,
    /// Whether no request has gone to the address yet. The pools that the first request gets are
    /// the ones that last.
    pub is_new: bool,
}

/// The place of each address that a route has lately had, with the time of the last such route.
pub struct Addresses(LruCache<String, (AddressPlace, Millis)>);

impl Default for Addresses {
    fn default() -> Self {
        Self(tables::unbounded())
    }
}

impl Addresses {
    /// Returns the place of an address in a new route, given how many shards there are. An address
    /// keeps its place, and so its connections, for as long as routes to it keep coming.
    pub fn place(&mut self, address: &str, shards: u8, now: Millis) -> AddressPlace {
        while self.0.peek_lru().is_some_and(|(_, (_, seen))| now >= seen + REMEMBERED_FOR) {
            self.0.pop_lru();
        }
        if let Some((place, seen)) = self.0.get_mut(address) {
            *seen = now;
            return AddressPlace { is_new: false, ..*place };
        }
        let shard = if self.0.len() < MOST_UNSHARDED { 0 } else { shard_of(address, shards) };
        let place = AddressPlace { shard, settles_at: now + ADDRESS_SETTLES_IN, is_new: true };
        self.0.put(address.to_owned(), (place, now));
        if self.0.len() > MOST_REMEMBERED {
            self.0.pop_lru();
        }
        place
    }
}

/// Returns the shard that every worker chooses for an address, or 0 if there are no shards.
fn shard_of(address: &str, shards: u8) -> u8 {
    let mut hasher = DefaultHasher::new();
    hasher.write(address.as_bytes());
    hasher.finish().checked_rem(shards.into()).map_or(0, |index| index as u8 + 1)
}
