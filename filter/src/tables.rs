//! Hash tables for keys that clients choose. In Wasm the usual hashers find nothing random to start
//! from, so names that collide could be worked out ahead.

use std::{
    hash::{BuildHasher, Hash},
    sync::OnceLock,
};

use foldhash::{
    SharedSeed,
    fast::{FoldHasher, SeedableRandomState},
};

pub type HashMap<K, V> = std::collections::HashMap<K, V, Hashing>;
pub type LruCache<K, V> = lru::LruCache<K, V, Hashing>;

static SEED: OnceLock<SharedSeed> = OnceLock::new();

/// For the tables that are made from now on. Only the first call counts.
pub fn seed(secret: u64) {
    SEED.get_or_init(|| SharedSeed::from_u64(secret));
}

/// One with a capacity would allocate its whole table in every VM, also those with no traffic.
pub fn unbounded<K: Hash + Eq, V>() -> LruCache<K, V> {
    LruCache::unbounded_with_hasher(Hashing::default())
}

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
