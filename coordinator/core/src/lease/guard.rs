//! Acquires a lease, and keeps it in the background for as long as it is held. Flights
//! (`flight::holder`) and drains (`sleep::drain`) each use a [`LeaseGuard`], which calls the
//! `LeaseStore`.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use rouse_proto::{
    Reason,
    timing::{self, ms},
};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::store::{
    Acquisition, Channel, LeaseClaim, LeaseStore, LeaseVersion, Notice, StoreResult, Subscription,
    renewal_period,
};
use crate::spawn::Spawn;

/// This many renewals may be under way at once. They do not wait for each other's replies, because
/// a slow store would then let the lease run out.
const MOST_RENEWALS_UNDER_WAY: usize = 16;

/// One try at acquiring a lease, which also renews the lease once it is granted.
///
/// Call [`Self::release`] even if [`Self::acquire`] failed, because the store may have granted the
/// lease without its reply arriving. A guard that is only dropped leaves a lease with no presence,
/// which the next follower takes over.
pub struct LeaseGuard {
    keeper: Arc<LeaseKeeper>,
    spawn: Spawn,
    /// Dropping this stops the keeper's task. It is `None` until the store is asked for the lease.
    stop_keeping: Option<DropGuard>,
}

/// The state of the background task that renews a lease and keeps up its holder's presence.
struct LeaseKeeper {
    store: Arc<dyn LeaseStore>,
    claim: LeaseClaim,
    /// The holder's current obstacle, which renewals pass on to followers.
    obstacle: watch::Receiver<Reason>,
    /// This is `true` from the grant until the release. Only then is a lease that has vanished
    /// taken back.
    is_held: AtomicBool,
    /// The signal for a renewal at once, after the presence has been restored.
    is_present_again: Notify,
}

impl LeaseGuard {
    /// Returns a guard that has not asked for the lease yet. Followers are told of each change to
    /// `obstacle` while the lease is held.
    pub fn new(
        store: Arc<dyn LeaseStore>,
        spawn: Spawn,
        claim: LeaseClaim,
        obstacle: watch::Receiver<Reason>,
    ) -> Self {
        let (is_held, is_present_again) = Default::default();
        let keeper = Arc::new(LeaseKeeper { store, claim, obstacle, is_held, is_present_again });
        Self { keeper, spawn, stop_keeping: None }
    }

    /// Takes the lease if it is free, or is still at version `replacing` with its holder absent.
    /// Returns whether the lease was granted.
    pub async fn acquire(&mut self, replacing: Option<&LeaseVersion>) -> StoreResult<bool> {
        self.start_keeping().await?;
        let acquired = self.keeper.store.acquire(&self.keeper.claim, replacing).await?;
        self.keeper.is_held.store(acquired, Ordering::Relaxed);
        Ok(acquired)
    }

    /// Takes the lease if it is free, together with a token above `floor` if it has long been free.
    pub async fn acquire_and_begin(&mut self, floor: u64) -> StoreResult<Acquisition> {
        self.start_keeping().await?;
        let acquisition = self.keeper.store.acquire_and_begin(&self.keeper.claim, floor).await?;
        self.keeper.is_held.store(acquisition != Acquisition::Refused, Ordering::Relaxed);
        Ok(acquisition)
    }

    /// Shows this guard's presence, and spawns the task that keeps that up and renews the lease.
    async fn start_keeping(&mut self) -> StoreResult<()> {
        let presence = self.keeper.show_presence().await?;
        let (keeper, stop) = (self.keeper.clone(), CancellationToken::new());
        self.stop_keeping = Some(stop.clone().drop_guard());
        (self.spawn)(Box::pin(async move {
            tokio::select! {
                biased;
                () = stop.cancelled() => {}
                never = keeper.keep_present(presence) => match never {},
                never = keeper.keep_renewed() => match never {},
            }
        }));
        Ok(())
    }

    /// Returns the random name under which this guard owns the lease.
    pub fn owner(&self) -> &str {
        &self.keeper.claim.owner
    }

    /// Returns a fencing token above all earlier ones and above `floor`, or `None` if the lease is
    /// lost.
    pub async fn mint_token(&self, floor: u64) -> StoreResult<Option<u64>> {
        self.keeper.store.begin_attempt(&self.keeper.claim, floor).await
    }

    /// Frees the lease and sends `notice` to its followers. Returns `false` if this guard did not
    /// own the lease.
    pub async fn release(self, notice: Notice) -> StoreResult<bool> {
        if self.stop_keeping.is_none() {
            return Ok(false);
        }
        self.keeper.is_held.store(false, Ordering::Relaxed);
        self.keeper.store.release(&self.keeper.claim, notice).await
    }
}

impl LeaseKeeper {
    async fn show_presence(&self) -> StoreResult<Subscription> {
        let LeaseClaim { actor, owner, .. } = &self.claim;
        self.store.subscribe(actor, Channel::Presence(owner.clone())).await
    }

    /// Subscribes to the presence channel again whenever the store drops the subscription.
    async fn keep_present(&self, mut presence: Subscription) -> Infallible {
        loop {
            while presence.next().await.is_some() {}
            presence = loop {
                match self.show_presence().await {
                    Ok(presence) => break presence,
                    Err(_) => sleep(ms(timing::PRESENCE_RETRY)).await,
                }
            };
            self.is_present_again.notify_one();
        }
    }

    /// Renews the lease at each period, and at once when the obstacle changes or the presence
    /// returns.
    async fn keep_renewed(&self) -> Infallible {
        let (mut obstacle, mut renewals) = (self.obstacle.clone(), FuturesUnordered::new());
        let mut next_renewal = Instant::now() + renewal_period(self.claim.ttl);
        loop {
            tokio::select! {
                biased;
                Some(()) = renewals.next() => continue,
                () = self.is_present_again.notified() => {}
                Ok(()) = obstacle.changed() => {}
                () = sleep_until(next_renewal) => {}
            }
            next_renewal = Instant::now() + renewal_period(self.claim.ttl);
            if renewals.len() < MOST_RENEWALS_UNDER_WAY {
                renewals.push(self.renew(*obstacle.borrow_and_update()));
            }
        }
    }

    /// Renews the lease once, and takes it back if it has vanished. Losing the lease stops no call,
    /// and the next attempt finds the loss out for itself.
    async fn renew(&self, obstacle: Reason) {
        let actor = &self.claim.actor;
        let was_held = self.is_held.load(Ordering::Relaxed);
        let mut renewed = self.store.renew(&self.claim, obstacle).await;
        if renewed == Ok(false) && was_held && self.is_held.load(Ordering::Relaxed) {
            renewed = self.store.acquire(&self.claim, None).await;
            match renewed {
                Ok(true) => warn!(%actor, "took back a lease that had vanished"),
                Ok(false) => warn!(%actor, "lost the lease"),
                Err(_) => {}
            }
        }
        if let Err(error) = renewed {
            warn!(%actor, cause = error.0, "cannot renew the lease");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        lease::memory::MemoryStore,
        testing::{actor, ms},
    };

    fn claim(owner: &str) -> LeaseClaim {
        LeaseClaim::new(actor("a"), owner, ms(2000), &mut fastrand::Rng::new())
    }

    async fn hold(store: &Arc<MemoryStore>) -> (LeaseGuard, watch::Sender<Reason>) {
        let (obstacle, changes) = watch::channel(Reason::ResumeInProgress);
        let spawn: Spawn = Arc::new(|task| drop(tokio::spawn(task)));
        let mut guard = LeaseGuard::new(store.clone(), spawn, claim("holder"), changes);
        assert_eq!(guard.acquire(None).await, Ok(true));
        (guard, obstacle)
    }

    async fn holder(store: &MemoryStore) -> Option<String> {
        store.read(&actor("a")).await.unwrap().map(|lease| lease.node)
    }

    #[tokio::test(start_paused = true)]
    async fn it_renews_and_tells_followers_until_it_is_released() {
        let store = Arc::<MemoryStore>::default();
        let (guard, obstacle) = hold(&store).await;
        let mut notices = store.subscribe(&actor("a"), Channel::Notices).await.unwrap();
        sleep(ms(10_000)).await;
        obstacle.send_replace(Reason::ActorLocked);
        assert_eq!(notices.next().await, Some(Notice::Reason(Reason::ActorLocked)));
        assert!(store.read(&actor("a")).await.unwrap().unwrap().age >= ms(10_000));

        assert_eq!(guard.release(Notice::Done).await, Ok(true));
        sleep(ms(1000)).await;
        assert_eq!(holder(&store).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn it_takes_back_a_lease_that_vanished_but_not_one_that_another_has() {
        let store = Arc::<MemoryStore>::default();
        let (guard, _obstacle) = hold(&store).await;
        store.evict(&actor("a"));
        sleep(ms(600)).await;
        assert_eq!(holder(&store).await.as_deref(), Some("holder"));

        store.evict(&actor("a"));
        store.acquire(&claim("other"), None).await.unwrap();
        sleep(ms(600)).await;
        assert_eq!(guard.mint_token(0).await, Ok(None));
        assert_eq!(holder(&store).await.as_deref(), Some("other"));
    }

    #[tokio::test(start_paused = true)]
    async fn one_that_is_dropped_leaves_its_holder_absent() {
        let store = Arc::<MemoryStore>::default();
        drop(hold(&store).await);
        sleep(ms(1)).await;
        assert!(store.read(&actor("a")).await.unwrap().unwrap().holder_absent);
    }
}
