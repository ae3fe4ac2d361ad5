//! The order in which the queued calls of one share get their places. `pool` keeps one [`Queue`]
//! for each share.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

/// A call of low priority goes before a first try only if it came this much earlier. Such calls are
/// delayed and never starved, because after a stall in the backend, starving them would fail
/// requests that a plain queue serves.
const LOW_PRIORITY_DELAY: Duration = Duration::from_millis(500);

/// How urgent a call is among those of its share. The most urgent variant comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// The call is the next step of a wake. If it waited, the earlier steps would be wasted.
    UnderWay,
    /// The call is an ordinary first try.
    FirstTry,
    /// The call is a first try for a name that may not exist.
    Unknown,
    /// The call is a retry or a poll.
    Again,
}

/// A call's priority, its time of arrival, and a serial number that keeps calls of one instant
/// apart and in order.
pub type QueueKey = (Priority, Instant, u64);

/// The kinds of call that [`Queue::pop`] holds back although there is a free place.
#[derive(Clone, Copy, Default)]
pub struct QueueFilter {
    /// Whether retries have to stay in the queue.
    pub no_retries: bool,
    /// Whether calls for names that may not exist go after all others.
    pub unknown_last: bool,
}

/// The calls of one share that wait for a place, ordered by priority and age.
pub struct Queue<T> {
    entries: BTreeMap<QueueKey, T>,
    has_overflowed: bool,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), has_overflowed: false }
    }
}

impl<T> Queue<T> {
    /// Returns whether no call waits.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Adds a call. The key must be unique, and its time must not be in the future.
    pub fn push(&mut self, key: QueueKey, entry: T) {
        self.entries.insert(key, entry);
    }

    /// Takes a call out of the queue. Returns `None` if the call has left the queue already.
    pub fn remove(&mut self, key: &QueueKey) -> Option<T> {
        self.entries.remove(key)
    }

    /// Notes that a call has run out of time in the queue, so that the newest call goes next. Under
    /// lasting overload, strict order would serve every request only when it has no time left.
    pub fn note_overflow(&mut self) {
        self.has_overflowed = true;
    }

    /// Removes and returns the call that goes next, or `None` if the filter allows none.
    pub fn pop(&mut self, filter: QueueFilter) -> Option<(Priority, T)> {
        let rank = |(priority, since, _): &QueueKey| match priority {
            Priority::UnderWay => (0, *since),
            Priority::FirstTry => (1, *since),
            Priority::Unknown if filter.unknown_last => (2, *since),
            Priority::Unknown | Priority::Again => (1, *since + LOW_PRIORITY_DELAY),
        };
        let may_go = |(priority, ..): &QueueKey| *priority != Priority::Again || !filter.no_retries;
        let mut next = self.heads().filter(may_go).min_by_key(rank)?;
        if std::mem::take(&mut self.has_overflowed) {
            next = *self.entries.range(..=(next.0, Instant::now(), u64::MAX)).next_back()?.0;
        }
        Some((next.0, self.entries.remove(&next)?))
    }

    /// Returns the key of the oldest call of each priority.
    fn heads(&self) -> impl Iterator<Item = QueueKey> {
        let (now, first) = (Instant::now(), self.entries.keys().next().copied());
        std::iter::successors(first, move |(priority, ..)| {
            self.entries.range((*priority, now, u64::MAX)..).next().map(|(key, _)| *key)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Priority::*, *};
    use crate::testing::ms;

    /// Each entry is its age in milliseconds.
    fn queue_of(entries: &[(Priority, u64)]) -> Queue<u64> {
        let (mut queue, now) = (Queue::default(), Instant::now());
        entries.iter().for_each(|&(priority, age)| queue.push((priority, now - ms(age), 0), age));
        queue
    }

    fn order(mut queue: Queue<u64>, filter: QueueFilter) -> Vec<u64> {
        std::iter::from_fn(|| Some(queue.pop(filter)?.1)).collect()
    }

    const MIXED: [(Priority, u64); 6] =
        [(Again, 50), (Unknown, 60), (FirstTry, 2), (UnderWay, 1), (Unknown, 900), (Again, 800)];

    #[test]
    fn better_claims_go_first_but_starve_nothing() {
        assert_eq!(order(queue_of(&MIXED), QueueFilter::default()), [1, 900, 800, 2, 60, 50]);
    }

    #[test]
    fn unknown_names_and_retries_can_be_held_back() {
        let filter = QueueFilter { unknown_last: true, no_retries: false };
        assert_eq!(order(queue_of(&MIXED), filter), [1, 800, 2, 50, 900, 60]);
        let filter = QueueFilter { unknown_last: false, no_retries: true };
        assert_eq!(order(queue_of(&MIXED), filter), [1, 900, 2, 60]);
    }

    #[test]
    fn after_an_overflow_the_newest_goes_once() {
        let mut queue = queue_of(&[(FirstTry, 30), (FirstTry, 20), (FirstTry, 10), (Again, 0)]);
        queue.note_overflow();
        assert_eq!(order(queue, QueueFilter::default()), [10, 30, 20, 0]);
    }
}
