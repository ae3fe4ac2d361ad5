//! This module provides seeded hash tables, for the caches whose keys clients choose.
//!
//! In Wasm the usual hashers find no source of randomness, so a client could work out names that
//! collide. The Wasm filter therefore calls [`seed`] as it starts, with a random number from Envoy.

use std::{
    hash::{BuildHasher, Hash},
    sync::OnceLock,
};

use foldhash::{
    SharedSeed,
    fast::{FoldHasher, SeedableRandomState},
};

/// The standard hash map, with the seeded hasher.
pub type HashMap<K, V> = std::collections::HashMap<K, V, Hashing>;
/// A map in order of last use, with the seeded hasher.
pub type LruCache<K, V> = lru::LruCache<K, V, Hashing>;

static SEED: OnceLock<SharedSeed> = OnceLock::new();

/// Sets the seed for all the tables that are made after this call. Only the first call counts.
pub fn seed(secret: u64) {
    SEED.get_or_init(|| SharedSeed::from_u64(secret));
}

/// Makes an LRU cache with no capacity, which its owner has to keep within a bound. A cache with a
/// capacity would allocate its whole table in every VM, even in those with no traffic.
pub fn unbounded<K: Hash + Eq, V>() -> LruCache<K, V> {
    LruCache::unbounded_with_hasher(Hashing::default())
}

/// The builder of hashers for these tables. It uses the seed from [`seed`], or foldhash's own if
/// none was set.
pub struct Hashing(SeedableRandomState);

impl Default for Hashing {
    fn default() -> Self {
        let seed = SEED.get().unwrap_or_else(|| SharedSeed::global_random());
        Self(SeedableRandomState::with_seed(0, seed))
    }
}

impl BuildHasher for Hashing {
    type Hasher = FoldHasher<'static>;

    fn build_hasher(&self) -> Self::Hasher {
        self.0.build_hasher()
    }
}
