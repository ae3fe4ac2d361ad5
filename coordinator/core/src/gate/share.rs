//! Decides who shares a limit, and how much of it each may take, so that one tenant cannot starve
//! another. A tenant is a space.
//!
//! [`Spaces`] maps an actor to its [`Share`]. `pool` and [`Quota`] both divide their limits by the
//! rule in `may_take`.

use std::{collections::HashMap, num::NonZeroUsize};

use lru::LruCache;
use parking_lot::Mutex;
use rouse_proto::ActorId;

const REMEMBERED_SPACES: NonZeroUsize = NonZeroUsize::new(32_768).unwrap();
/// The id of the one share that all unconfirmed spaces have between them.
const UNCONFIRMED: u64 = 0;

/// The identity under which a tenant's calls and waiters count at every limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub(super) id: u64,
    /// Whether another space exists. Part of each limit is then kept for the other space even while
    /// it is quiet, because a call cannot be taken back.
    pub(super) has_rivals: bool,
}

/// The spaces that have a share of their own.
///
/// Any client can invent a space. So a space gets its own share only once the backend has confirmed
/// an actor in it, and all other spaces have one share between them.
pub struct Spaces(Mutex<ConfirmedSpaces>);

struct ConfirmedSpaces {
    ids: LruCache<Box<str>, u64>,
    last_id: u64,
}

impl Default for Spaces {
    fn default() -> Self {
        let ids = LruCache::sparse(REMEMBERED_SPACES);
        Self(Mutex::new(ConfirmedSpaces { ids, last_id: UNCONFIRMED }))
    }
}

impl Spaces {
    /// Gives the actor's space a share of its own. Call this once the backend has shown that the
    /// actor exists.
    pub fn confirm(&self, actor: &ActorId) {
        let (ConfirmedSpaces { ids, last_id }, space) = (&mut *self.0.lock(), space_of(actor));
        if ids.get(space).is_none() {
            *last_id += 1;
            ids.put(space.into(), *last_id);
        }
    }

    /// Returns the share that the actor's calls and waiters count against.
    pub fn share(&self, actor: &ActorId) -> Share {
        let ids = &self.0.lock().ids;
        let id = ids.peek(space_of(actor)).copied();
        Share { id: id.unwrap_or(UNCONFIRMED), has_rivals: ids.len() > usize::from(id.is_some()) }
    }
}

fn space_of(actor: &ActorId) -> &str {
    actor.space().unwrap_or_default()
}

/// Returns whether a share that has `own` places may take one of the `free` ones.
///
/// A share that is alone may take them all. Beside others it may have about three times what it
/// leaves free, so one greedy share gets three quarters of a limit, and the next gets three
/// quarters of the rest.
pub(super) fn may_take(own: usize, free: usize, is_alone: bool) -> bool {
    free > 0 && (is_alone || own == 0 || own < 3 * (free - 1))
}

/// A limit that is divided between shares like a pool's, but that refuses at once and has no queue.
pub struct Quota {
    limit: usize,
    total: usize,
    taken: HashMap<u64, usize>,
}

impl Quota {
    /// Returns a quota of `limit` places, with none taken.
    pub fn new(limit: usize) -> Self {
        Self { limit, total: 0, taken: HashMap::new() }
    }

    /// Takes one place for the share, or returns `false` if the share may have no more.
    pub fn take(&mut self, share: Share) -> bool {
        let own = self.taken_by(share);
        let is_alone = !share.has_rivals && own == self.total;
        may_take(own, self.limit.saturating_sub(self.total), is_alone)
            && self.take_regardless(share)
    }

    /// Takes one place even past the limit, and so always returns `true`.
    pub fn take_regardless(&mut self, share: Share) -> bool {
        self.total += 1;
        *self.taken.entry(share.id).or_default() += 1;
        true
    }

    /// Frees one place, which this share must have taken.
    pub fn give_back(&mut self, share: Share) {
        self.total -= 1;
        match self.taken_by(share) - 1 {
            0 => self.taken.remove(&share.id),
            left => self.taken.insert(share.id, left),
        };
    }

    /// Returns how many places all shares have taken together.
    pub fn total(&self) -> usize {
        self.total
    }

    /// Returns the number of places by which a share's polling is slowed. That is the total, or
    /// proportionally less for a share that has taken less than the average.
    pub fn crowding(&self, share: Share) -> usize {
        (self.taken_by(share) * self.taken.len()).min(self.total)
    }

    fn taken_by(&self, share: Share) -> usize {
        self.taken.get(&share.id).copied().unwrap_or(0)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::testing::actor;

    pub const ALONE: Share = Share { id: 1, has_rivals: false };

    pub const fn rival(id: u64) -> Share {
        Share { id, has_rivals: true }
    }

    fn fill(quota: &mut Quota, share: Share) -> usize {
        (0..).take_while(|_| quota.take(share)).count()
    }

    #[test]
    fn the_only_space_gets_the_whole_limit() {
        for id in ["demo/a", "a"] {
            let spaces = Spaces::default();
            assert_eq!(fill(&mut Quota::new(100), spaces.share(&actor(id))), 100);
            spaces.confirm(&actor(id));
            assert_eq!(fill(&mut Quota::new(100), spaces.share(&actor(id))), 100);
        }
    }

    #[test]
    fn each_greedy_space_leaves_room_for_the_next() {
        let mut quota = Quota::new(1000);
        assert_eq!([1, 2, 3, 4].map(|id| fill(&mut quota, rival(id))), [750, 187, 47, 12]);
        assert_eq!(fill(&mut Quota::new(2), rival(1)), 1);
    }

    #[test]
    fn invented_spaces_have_one_share_between_them_and_leave_room_for_a_real_one() {
        let spaces = Spaces::default();
        spaces.confirm(&actor("real/a"));
        let [real, invented, other] = ["real/b", "x/a", "y/a"].map(|id| spaces.share(&actor(id)));
        assert_eq!(invented, other);

        let mut quota = Quota::new(100);
        assert_eq!([invented, other, real].map(|share| fill(&mut quota, share)), [75, 0, 18]);
    }
}
