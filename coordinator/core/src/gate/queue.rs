//! The order in which one share's calls go.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

/// How much earlier a lesser call must have come to go first. It is not starved, because after a
/// pause in the backend that would fail requests that a plain queue serves.
const HANDICAP: Duration = Duration::from_millis(500);

/// A call's claim to go soon, the strongest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    /// The next step of a wake. If it waited, the earlier steps would be wasted.
    UnderWay,
    FirstTry,
    /// A first try for a name that may not exist.
    Unknown,
    /// A retry, or a poll.
    Again,
}

/// The number keeps calls of one instant apart, and in order.
pub type Ticket = (Turn, Instant, u64);

/// What may be left waiting although there is room.
#[derive(Clone, Copy, Default)]
pub struct Restraint {
    pub no_retries: bool,
    pub unknown_last: bool,
}

pub struct Queue<T> {
    entries: BTreeMap<Ticket, T>,
    has_overflowed: bool,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), has_overflowed: false }
    }
}

impl<T> Queue<T> {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn push(&mut self, ticket: Ticket, entry: T) {
        self.entries.insert(ticket, entry);
    }

    pub fn remove(&mut self, ticket: &Ticket) -> Option<T> {
        self.entries.remove(ticket)
    }

    /// A call has run out of time here, so the newest goes next. Under lasting overload, strict
    /// order would serve every request only when it has no time left.
    pub fn note_overflow(&mut self) {
        self.has_overflowed = true;
    }

    pub fn pop(&mut self, restraint: Restraint) -> Option<(Turn, T)> {
        let rank = |(turn, since, _): &Ticket| match turn {
            Turn::UnderWay => (0, *since),
            Turn::FirstTry => (1, *since),
            Turn::Unknown if restraint.unknown_last => (2, *since),
            Turn::Unknown | Turn::Again => (1, *since + HANDICAP),
        };
        let heads = self.heads().filter(|(turn, ..)| *turn != Turn::Again || !restraint.no_retries);
        let mut next = heads.min_by_key(rank)?;
        if std::mem::take(&mut self.has_overflowed) {
            next = *self.entries.range(..=(next.0, Instant::now(), u64::MAX)).next_back()?.0;
        }
        Some((next.0, self.entries.remove(&next)?))
    }

    /// The oldest of each turn.
    fn heads(&self) -> impl Iterator<Item = Ticket> {
        let (now, first) = (Instant::now(), self.entries.keys().next().copied());
        std::iter::successors(first, move |(turn, ..)| {
            self.entries.range((*turn, now, u64::MAX)..).next().map(|(ticket, _)| *ticket)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Turn::*, *};
    use crate::testing::ms;

    /// Each entry is its age in milliseconds.
    fn queue_of(entries: &[(Turn, u64)]) -> Queue<u64> {
        let (mut queue, now) = (Queue::default(), Instant::now());
        entries.iter().for_each(|&(turn, age)| queue.push((turn, now - ms(age), 0), age));
        queue
    }

    fn order(mut queue: Queue<u64>, restraint: Restraint) -> Vec<u64> {
        std::iter::from_fn(|| Some(queue.pop(restraint)?.1)).collect()
    }

    const MIXED: [(Turn, u64); 6] =
        [(Again, 50), (Unknown, 60), (FirstTry, 2), (UnderWay, 1), (Unknown, 900), (Again, 800)];

    #[test]
    fn better_claims_go_first_but_starve_nothing() {
        assert_eq!(order(queue_of(&MIXED), Restraint::default()), [1, 900, 800, 2, 60, 50]);
    }

    #[test]
    fn unknown_names_and_retries_can_be_held_back() {
        let restraint = Restraint { unknown_last: true, no_retries: false };
        assert_eq!(order(queue_of(&MIXED), restraint), [1, 800, 2, 50, 900, 60]);
        let restraint = Restraint { unknown_last: false, no_retries: true };
        assert_eq!(order(queue_of(&MIXED), restraint), [1, 900, 2, 60]);
    }

    #[test]
    fn after_an_overflow_the_newest_goes_once() {
        let mut queue = queue_of(&[(FirstTry, 30), (FirstTry, 20), (FirstTry, 10), (Again, 0)]);
        queue.note_overflow();
        assert_eq!(order(queue, Restraint::default()), [10, 30, 20, 0]);
    }
}
