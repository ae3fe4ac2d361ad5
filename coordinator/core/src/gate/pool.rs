//! A limit on calls under way, with a queue for each share. The shares take turns.
//!
//! Lookups, resumes, drains, suspends and probes each have a [`Pool`]. `share` says how much of a
//! pool one share may take, and `queue` orders the calls within a share.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::oneshot, time::Instant};

use super::{
    queue::{Priority, Queue, QueueFilter, QueueKey},
    share::{Share, may_take},
};

/// This many overdue calls count as one place, and only against their own share. So a few actors
/// that hang shut nobody out, and a backend that has stalled gets a bounded backlog.
const OVERDUE_PER_PLACE: usize = 4;

/// A limit on calls under way that is divided fairly between shares. Clones refer to the same pool.
#[derive(Clone)]
pub struct Pool(Arc<Mutex<PoolState>>);

/// How full a [`Pool`] is at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolUsage {
    /// The most calls that may be under way, not counting overdue ones in full.
    pub limit: usize,
    /// The calls that have a place, including overdue ones.
    pub under_way: usize,
    /// The calls that wait for a place.
    pub queued: usize,
}

#[derive(Default)]
struct PoolState {
    usage: PoolUsage,
    /// How many calls are under way and not overdue.
    timely: usize,
    /// The accounts of the shares that have calls, by the share's id.
    accounts: HashMap<u64, ShareAccount>,
    /// The shares that have a queue, in the order of their next turns.
    rotation: VecDeque<u64>,
    last_number: u64,
    /// Whether lookups of names that may not exist go after all other calls of their share.
    unknown_last: bool,
}

/// One share's calls in a pool.
#[derive(Default)]
struct ShareAccount {
    has_rivals: bool,
    /// How many of the share's calls are under way and not overdue.
    timely: usize,
    /// How many of the calls in `timely` are retries.
    retrying: usize,
    overdue: usize,
    queue: Queue<oneshot::Sender<()>>,
    is_in_rotation: bool,
}

/// A call's place, first in the queue and then in the pool. Dropping the permit gives up either
/// place.
pub struct Permit {
    pool: Pool,
    share: u64,
    key: QueueKey,
    /// The receiver that signals the grant, or `None` once the place is known to be granted.
    grant: Option<oneshot::Receiver<()>>,
    had_to_queue: bool,
    is_overdue: bool,
}

impl Pool {
    /// Returns an empty pool that allows `limit` calls at once.
    pub fn new(limit: usize) -> Self {
        let usage = PoolUsage { limit, ..PoolUsage::default() };
        Self(Arc::new(Mutex::new(PoolState { usage, ..PoolState::default() })))
    }

    /// Waits for a place, and returns the permit that holds it.
    pub async fn take(&self, share: Share, priority: Priority) -> Permit {
        let mut permit = self.enter(share, priority, Instant::now());
        permit.until_granted().await;
        permit
    }

    /// Joins the queue as if the call had come at `since`, which must not be in the future. The
    /// call may go once [`Permit::until_granted`] returns.
    pub fn enter(&self, share: Share, priority: Priority, since: Instant) -> Permit {
        let (sender, mut grant) = oneshot::channel();
        let mut state = self.0.lock();
        state.last_number += 1;
        state.usage.queued += 1;
        let key = (priority, since, state.last_number);
        let account = state.accounts.entry(share.id).or_default();
        account.has_rivals = share.has_rivals;
        account.queue.push(key, sender);
        if !std::mem::replace(&mut account.is_in_rotation, true) {
            state.rotation.push_back(share.id);
        }
        state.grant_places();
        let grant = grant.try_recv().is_err().then_some(grant);
        let had_to_queue = grant.is_some();
        Permit { pool: self.clone(), share: share.id, key, grant, had_to_queue, is_overdue: false }
    }

    /// Returns the limit, and how many calls are under way and queued.
    pub fn usage(&self) -> PoolUsage {
        self.0.lock().usage
    }

    /// Returns whether any call of this share waits for a place.
    pub(super) fn has_queue(&self, share: Share) -> bool {
        self.0.lock().accounts.get(&share.id).is_some_and(|account| !account.queue.is_empty())
    }

    /// Changes the limit. Calls under way keep their places if it shrinks.
    pub(super) fn set_limit(&self, limit: usize) {
        let mut state = self.0.lock();
        state.usage.limit = limit;
        state.grant_places();
    }

    /// Sets whether calls with [`Priority::Unknown`] go after all other calls of their share.
    pub(super) fn put_unknown_last(&self, unknown_last: bool) {
        self.0.lock().unknown_last = unknown_last;
    }
}

impl PoolState {
    /// Gives free places to queued calls, one share at a time.
    fn grant_places(&mut self) {
        // After the limit has shrunk, one share may have more calls than the whole limit. That
        // share's excess is not held against the others.
        let fair_most = self.usage.limit - self.usage.limit / 4;
        let excess = |account: &ShareAccount| account.timely.saturating_sub(fair_most);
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
        // A share can always have one timely call. Otherwise no answer could show that only some of
        // its actors hang.
        let overdue =
            if account.timely == 0 { 0 } else { account.overdue.div_ceil(OVERDUE_PER_PLACE) };
        let free = (limit + forgiven).saturating_sub(self.timely + overdue);
        if !may_take(account.timely + overdue, free, !has_company && !account.has_rivals) {
            return false;
        }
        // Retries leave room for first tries, as one share does for another.
        let retrying = account.retrying + overdue;
        let no_retries = !may_take(retrying, limit.saturating_sub(retrying), false);
        let filter = QueueFilter { no_retries, unknown_last: self.unknown_last };
        let Some((priority, grant)) = account.queue.pop(filter) else { return false };

        let _ = grant.send(());
        account.timely += 1;
        account.retrying += usize::from(priority == Priority::Again);
        self.timely += 1;
        self.usage.under_way += 1;
        self.usage.queued -= 1;
        true
    }

    fn end_timely(&mut self, share: u64, priority: Priority) {
        self.timely -= 1;
        let account = self.account(share);
        account.timely -= 1;
        account.retrying -= usize::from(priority == Priority::Again);
    }

    fn account(&mut self, share: u64) -> &mut ShareAccount {
        self.accounts.entry(share).or_default()
    }

    fn close_if_unused(&mut self, share: u64) {
        let account = self.account(share);
        if account.timely + account.overdue == 0 && !account.is_in_rotation {
            self.accounts.remove(&share);
        }
    }
}

impl Permit {
    /// Waits until the call has its place. The future may be dropped, and the method called again.
    pub async fn until_granted(&mut self) {
        if let Some(grant) = &mut self.grant {
            let _ = grant.await;
            self.grant = None;
        }
    }

    /// Returns whether the call got no place at once, even if it has one by now.
    pub fn had_to_queue(&self) -> bool {
        self.had_to_queue
    }

    /// Returns the priority that the call was queued with.
    pub(super) fn priority(&self) -> Priority {
        self.key.0
    }

    /// Marks the call as overdue, which frees most of its place. Call this at most once, and only
    /// after the place has been granted.
    pub(super) fn mark_overdue(&mut self) {
        self.is_overdue = true;
        let mut state = self.pool.0.lock();
        state.end_timely(self.share, self.key.0);
        state.account(self.share).overdue += 1;
        state.grant_places();
    }

    /// Leaves the queue because the call's turn would come too late. The share's newest call then
    /// goes next.
    pub(super) fn run_out_of_time(self) {
        self.pool.0.lock().account(self.share).queue.note_overflow();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.pool.0.lock();
        if state.account(self.share).queue.remove(&self.key).is_some() {
            state.usage.queued -= 1;
        } else {
            state.usage.under_way -= 1;
            if self.is_overdue {
                state.account(self.share).overdue -= 1;
            } else {
                state.end_timely(self.share, self.key.0);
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

    fn enter(pool: &Pool, share: Share, priority: Priority, count: usize) -> Vec<Permit> {
        (0..count).map(|_| pool.enter(share, priority, Instant::now())).collect()
    }

    fn is_granted(permit: &mut Permit) -> bool {
        permit.until_granted().now_or_never().is_some()
    }

    fn granted(permits: &mut [Permit]) -> usize {
        permits.iter_mut().map(is_granted).filter(|is_granted| *is_granted).count()
    }

    #[test]
    fn a_share_that_is_alone_gets_every_place_in_order() {
        let pool = Pool::new(2);
        let mut permits = enter(&pool, ALONE, Priority::FirstTry, 4);
        assert_eq!(pool.usage(), PoolUsage { limit: 2, under_way: 2, queued: 2 });
        permits.remove(0);
        assert_eq!(permits.iter_mut().map(is_granted).collect::<Vec<_>>(), [true, true, false]);
    }

    #[test]
    fn a_long_queue_does_not_delay_another_share() {
        let pool = Pool::new(40);
        let mut flood = enter(&pool, rival(1), Priority::FirstTry, 1000);
        assert_eq!(granted(&mut flood), 30);
        assert_eq!(granted(&mut enter(&pool, rival(2), Priority::FirstTry, 5)), 5);
        pool.set_limit(8);
        assert_eq!(granted(&mut enter(&pool, rival(2), Priority::FirstTry, 1)), 1);
    }

    #[test]
    fn calls_that_hang_are_bounded_and_count_only_against_their_own_share() {
        let pool = Pool::new(40);
        let mut hung = enter(&pool, rival(1), Priority::FirstTry, 1000);
        let mut overdue = Vec::new();
        let sent_in_each_timeout = [(); 14].map(|()| {
            let timely: Vec<_> = hung.extract_if(.., is_granted).collect();
            let count = timely.len();
            for mut permit in timely {
                permit.mark_overdue();
                overdue.push(permit);
            }
            count
        });
        assert_eq!((sent_in_each_timeout[0], sent_in_each_timeout[13]), (30, 1));
        assert!(overdue.len() <= 4 * 30 + 14, "{sent_in_each_timeout:?}");
        assert_eq!(granted(&mut enter(&pool, rival(2), Priority::FirstTry, 100)), 29);
    }

    #[test]
    fn retries_leave_room_for_first_tries() {
        let pool = Pool::new(40);
        let mut retries = enter(&pool, ALONE, Priority::Again, 100);
        assert_eq!(granted(&mut retries), 30);
        assert_eq!(granted(&mut enter(&pool, ALONE, Priority::FirstTry, 100)), 10);
    }

    #[test]
    fn whatever_comes_and_goes_the_limit_holds_nothing_is_stranded_and_nothing_is_left() {
        for seed in 0..200 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let limit = rng.usize(1..12);
            let (pool, mut permits) = (Pool::new(limit), Vec::new());
            for _ in 0..200 {
                if rng.u8(..5) < 3 {
                    let priority =
                        [Priority::FirstTry, Priority::Unknown, Priority::Again][rng.usize(..3)];
                    permits.extend(enter(&pool, rival(rng.u64(..4)), priority, 1));
                } else if !permits.is_empty() {
                    permits.swap_remove(rng.usize(..permits.len()));
                }
                let under_way = granted(&mut permits);
                assert!(under_way <= limit && (under_way > 0 || permits.is_empty()), "{seed}");
                let queued = permits.len() - under_way;
                assert_eq!(pool.usage(), PoolUsage { limit, under_way, queued }, "{seed}");
            }
            drop(permits);
            assert!(pool.0.lock().accounts.is_empty(), "{seed}");
        }
    }
}
