//! A limit on calls under way, with a queue for each share. The shares take turns.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::oneshot, time::Instant};

use super::{
    queue::{Queue, Restraint, Ticket, Turn},
    share::{Share, may_take},
};

/// An overdue call counts as this fraction of a place, and only against its own share. So a few
/// actors that hang shut nobody out, and a backend that has paused gets a bounded backlog.
const OVERDUE_PER_PLACE: usize = 4;

#[derive(Clone)]
pub struct Pool(Arc<Mutex<State>>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub limit: usize,
    pub under_way: usize,
    pub queued: usize,
}

#[derive(Default)]
struct State {
    usage: Usage,
    /// Under way, and not overdue.
    timely: usize,
    accounts: HashMap<u64, Account>,
    /// The shares that have a queue, the next one first.
    rotation: VecDeque<u64>,
    last_number: u64,
    unknown_last: bool,
}

#[derive(Default)]
struct Account {
    has_rivals: bool,
    timely: usize,
    /// Those of `timely` that are retries.
    retrying: usize,
    overdue: usize,
    queue: Queue<oneshot::Sender<()>>,
    is_in_rotation: bool,
}

/// A call's place, in the queue and then in the pool. Dropping it gives up either.
pub struct Place {
    pool: Pool,
    share: u64,
    ticket: Ticket,
    /// `None` once it is known to be granted.
    grant: Option<oneshot::Receiver<()>>,
    had_to_queue: bool,
    is_overdue: bool,
}

impl Pool {
    pub fn new(limit: usize) -> Self {
        let usage = Usage { limit, ..Usage::default() };
        Self(Arc::new(Mutex::new(State { usage, ..State::default() })))
    }

    pub async fn take(&self, share: Share, turn: Turn) -> Place {
        let mut place = self.enter(share, turn, Instant::now());
        place.until_granted().await;
        place
    }

    /// Queues as if it had come at `since`, which is not in the future.
    pub fn enter(&self, share: Share, turn: Turn, since: Instant) -> Place {
        let (sender, mut grant) = oneshot::channel();
        let mut state = self.0.lock();
        state.last_number += 1;
        state.usage.queued += 1;
        let ticket = (turn, since, state.last_number);
        let account = state.accounts.entry(share.id).or_default();
        account.has_rivals = share.has_rivals;
        account.queue.push(ticket, sender);
        if !std::mem::replace(&mut account.is_in_rotation, true) {
            state.rotation.push_back(share.id);
        }
        state.grant_places();
        let grant = grant.try_recv().is_err().then_some(grant);
        let had_to_queue = grant.is_some();
        Place {
            pool: self.clone(),
            share: share.id,
            ticket,
            grant,
            had_to_queue,
            is_overdue: false,
        }
    }

    pub fn usage(&self) -> Usage {
        self.0.lock().usage
    }

    pub(super) fn has_queue(&self, share: Share) -> bool {
        self.0.lock().accounts.get(&share.id).is_some_and(|account| !account.queue.is_empty())
    }

    pub(super) fn set_limit(&self, limit: usize) {
        let mut state = self.0.lock();
        state.usage.limit = limit;
        state.grant_places();
    }

    pub(super) fn put_unknown_last(&self, unknown_last: bool) {
        self.0.lock().unknown_last = unknown_last;
    }
}

impl State {
    fn grant_places(&mut self) {
        // After the limit has shrunk, one share may have more than all of it. Its excess is not
        // held against the others.
        let fair_most = self.usage.limit - self.usage.limit / 4;
        let excess = |account: &Account| account.timely.saturating_sub(fair_most);
        let has_shrunk = self.timely > self.usage.limit;
        let forgiven = if has_shrunk { self.accounts.values().map(excess).sum() } else { 0 };

        let mut passed_over = 0;
        while passed_over < self.rotation.len() && self.timely - forgiven < self.usage.limit {
            let Some(share) = self.rotation.pop_front() else { break };
            let own_excess = self.accounts.get(&share).map_or(0, excess);
            let granted = self.grant_one(share, forgiven.saturating_sub(own_excess));
            match self.accounts.get_mut(&share) {
                Some(account) if account.queue.is_empty() => {
                    account.is_in_rotation = false;
                    self.close_if_unused(share);
                }
                _ => {
                    self.rotation.push_back(share);
                    passed_over = if granted { 0 } else { passed_over + 1 };
                }
            }
        }
    }

    fn grant_one(&mut self, share: u64, forgiven: usize) -> bool {
        let (limit, has_company) = (self.usage.limit, self.accounts.len() > 1);
        let Some(account) = self.accounts.get_mut(&share) else { return false };
        // One call can always go, or no answer could show that only some actors hang.
        let overdue =
            if account.timely == 0 { 0 } else { account.overdue.div_ceil(OVERDUE_PER_PLACE) };
        let free = (limit + forgiven).saturating_sub(self.timely + overdue);
        if !may_take(account.timely + overdue, free, !has_company && !account.has_rivals) {
            return false;
        }
        // Retries leave room for first tries, as one share does for another.
        let retrying = account.retrying + overdue;
        let no_retries = !may_take(retrying, limit.saturating_sub(retrying), false);
        let restraint = Restraint { no_retries, unknown_last: self.unknown_last };
        let Some((turn, grant)) = account.queue.pop(restraint) else { return false };

        let _ = grant.send(());
        account.timely += 1;
        account.retrying += usize::from(turn == Turn::Again);
        self.timely += 1;
        self.usage.under_way += 1;
        self.usage.queued -= 1;
        true
    }

    fn end_timely(&mut self, share: u64, turn: Turn) {
        self.timely -= 1;
        let account = self.account(share);
        account.timely -= 1;
        account.retrying -= usize::from(turn == Turn::Again);
    }

    fn account(&mut self, share: u64) -> &mut Account {
        self.accounts.entry(share).or_default()
    }

    fn close_if_unused(&mut self, share: u64) {
        let account = self.account(share);
        if account.timely + account.overdue == 0 && !account.is_in_rotation {
            self.accounts.remove(&share);
        }
    }
}

impl Place {
    /// May be cancelled and called again.
    pub async fn until_granted(&mut self) {
        if let Some(grant) = &mut self.grant {
            let _ = grant.await;
            self.grant = None;
        }
    }

    pub fn had_to_queue(&self) -> bool {
        self.had_to_queue
    }

    pub(super) fn turn(&self) -> Turn {
        self.ticket.0
    }

    /// For a place that has been granted, once.
    pub(super) fn mark_overdue(&mut self) {
        self.is_overdue = true;
        let mut state = self.pool.0.lock();
        state.end_timely(self.share, self.ticket.0);
        state.account(self.share).overdue += 1;
        state.grant_places();
    }

    /// Leaves the queue because its turn would come too late.
    pub(super) fn run_out_of_time(self) {
        self.pool.0.lock().account(self.share).queue.note_overflow();
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = self.pool.0.lock();
        if state.account(self.share).queue.remove(&self.ticket).is_some() {
            state.usage.queued -= 1;
        } else {
            state.usage.under_way -= 1;
            if self.is_overdue {
                state.account(self.share).overdue -= 1;
            } else {
                state.end_timely(self.share, self.ticket.0);
            }
        }
        state.close_if_unused(self.share);
        state.grant_places();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::gate::share::tests::{ALONE, rival};

    fn enter(pool: &Pool, share: Share, turn: Turn, count: usize) -> Vec<Place> {
        (0..count).map(|_| pool.enter(share, turn, Instant::now())).collect()
    }

    fn is_granted(place: &mut Place) -> bool {
        place.until_granted().now_or_never().is_some()
    }

    fn granted(places: &mut [Place]) -> usize {
        places.iter_mut().map(is_granted).filter(|is_granted| *is_granted).count()
    }

    #[test]
    fn a_share_that_is_alone_gets_every_place_in_order() {
        let pool = Pool::new(2);
        let mut places = enter(&pool, ALONE, Turn::FirstTry, 4);
        assert_eq!(pool.usage(), Usage { limit: 2, under_way: 2, queued: 2 });
        places.remove(0);
        assert_eq!(places.iter_mut().map(is_granted).collect::<Vec<_>>(), [true, true, false]);
    }

    #[test]
    fn a_long_queue_does_not_delay_another_share() {
        let pool = Pool::new(40);
        let mut flood = enter(&pool, rival(1), Turn::FirstTry, 1000);
        assert_eq!(granted(&mut flood), 30);
        assert_eq!(granted(&mut enter(&pool, rival(2), Turn::FirstTry, 5)), 5);
        pool.set_limit(8);
        assert_eq!(granted(&mut enter(&pool, rival(2), Turn::FirstTry, 1)), 1);
    }

    #[test]
    fn calls_that_hang_are_bounded_and_count_only_against_their_own_share() {
        let pool = Pool::new(40);
        let mut hung = enter(&pool, rival(1), Turn::FirstTry, 1000);
        let mut overdue = Vec::new();
        let sent_in_each_timeout = [(); 14].map(|()| {
            let timely: Vec<_> = hung.extract_if(.., is_granted).collect();
            let count = timely.len();
            for mut place in timely {
                place.mark_overdue();
                overdue.push(place);
            }
            count
        });
        assert_eq!((sent_in_each_timeout[0], sent_in_each_timeout[13]), (30, 1));
        assert!(overdue.len() <= 4 * 30 + 14, "{sent_in_each_timeout:?}");
        assert_eq!(granted(&mut enter(&pool, rival(2), Turn::FirstTry, 100)), 29);
    }

    #[test]
    fn retries_leave_room_for_first_tries() {
        let pool = Pool::new(40);
        let mut retries = enter(&pool, ALONE, Turn::Again, 100);
        assert_eq!(granted(&mut retries), 30);
        assert_eq!(granted(&mut enter(&pool, ALONE, Turn::FirstTry, 100)), 10);
    }

    #[test]
    fn whatever_comes_and_goes_the_limit_holds_nothing_is_stranded_and_nothing_is_left() {
        for seed in 0..200 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let limit = rng.usize(1..12);
            let (pool, mut places) = (Pool::new(limit), Vec::new());
            for _ in 0..200 {
                if rng.u8(..5) < 3 {
                    let turn = [Turn::FirstTry, Turn::Unknown, Turn::Again][rng.usize(..3)];
                    places.extend(enter(&pool, rival(rng.u64(..4)), turn, 1));
                } else if !places.is_empty() {
                    places.swap_remove(rng.usize(..places.len()));
                }
                let under_way = granted(&mut places);
                assert!(under_way <= limit && (under_way > 0 || places.is_empty()), "{seed}");
                let queued = places.len() - under_way;
                assert_eq!(pool.usage(), Usage { limit, under_way, queued }, "{seed}");
            }
            drop(places);
            assert!(pool.0.lock().accounts.is_empty(), "{seed}");
        }
    }
}
