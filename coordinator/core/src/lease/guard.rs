//! One bid for a lease, and all that keeps it once it is granted.

use std::{
    convert::Infallible,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use rouse_proto::Reason;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::store::{
    Channel, Claim, LeaseStore, Notice, StoreResult, Subscription, Version, renewal_period,
};
use crate::surroundings::Spawn;

/// Well within the grace that followers give an absent holder.
const PRESENCE_RETRY: Duration = Duration::from_millis(25);
/// Renewals do not wait for each other's replies, or a slow store would let the lease run out.
const MOST_RENEWALS_UNDER_WAY: usize = 16;

/// Make it before asking for the lease, and release it even if the asking failed: the lease may
/// have been granted unheard. One that is only dropped leaves a lease with no presence, which the
/// next follower passes.
pub struct LeaseGuard {
    keeper: Arc<Keeper>,
    spawn: Spawn,
    stop_keeping: Option<DropGuard>,
}

struct Keeper {
    store: Arc<dyn LeaseStore>,
    claim: Claim,
    /// Passed on to followers.
    obstacle: watch::Receiver<Reason>,
    /// From the grant until the release. Only then is a lease that has vanished taken back.
    is_held: AtomicBool,
    is_present_again: Notify,
}

impl LeaseGuard {
    pub fn new(
        store: Arc<dyn LeaseStore>,
        spawn: Spawn,
        claim: Claim,
        obstacle: watch::Receiver<Reason>,
    ) -> Self {
        let (is_held, is_present_again) = Default::default();
        let keeper = Arc::new(Keeper { store, claim, obstacle, is_held, is_present_again });
        Self { keeper, spawn, stop_keeping: None }
    }

    /// Takes the lease if it is free, or is still at version `replacing` with its holder absent.
    pub async fn acquire(&mut self, replacing: Option<&Version>) -> StoreResult<bool> {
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
        let acquired = self.keeper.store.acquire(&self.keeper.claim, replacing).await?;
        self.keeper.is_held.store(acquired, Ordering::Relaxed);
        Ok(acquired)
    }

    pub fn owner(&self) -> &str {
        &self.keeper.claim.owner
    }

    /// A fencing token above all earlier ones and above `floor`. `None` if the lease is lost.
    pub async fn mint_token(&self, floor: u64) -> StoreResult<Option<u64>> {
        self.keeper.store.begin_attempt(&self.keeper.claim, floor).await
    }

    pub async fn release(self, notice: Notice) -> StoreResult<bool> {
        if self.stop_keeping.is_none() {
            return Ok(false);
        }
        self.keeper.is_held.store(false, Ordering::Relaxed);
        self.keeper.store.release(&self.keeper.claim, notice).await
    }
}

impl Keeper {
    async fn show_presence(&self) -> StoreResult<Subscription> {
        let Claim { actor, owner, .. } = &self.claim;
        self.store.subscribe(actor, Channel::Presence(owner.clone())).await
    }

    async fn keep_present(&self, mut presence: Subscription) -> Infallible {
        loop {
            while presence.next().await.is_some() {}
            presence = loop {
                match self.show_presence().await {
                    Ok(presence) => break presence,
                    Err(_) => sleep(PRESENCE_RETRY).await,
                }
            };
            self.is_present_again.notify_one();
        }
    }

    async fn keep_renewed(&self) -> Infallible {
        let (mut obstacle, mut renewals) = (self.obstacle.clone(), FuturesUnordered::new());
        let mut next_renewal = Instant::now() + renewal_period(self.claim.ttl);
        loop {
            let obstacle_changed = async {
                if obstacle.changed().await.is_err() {
                    pending().await
                }
            };
            tokio::select! {
                biased;
                Some(()) = renewals.next() => continue,
                () = self.is_present_again.notified() => {}
                () = obstacle_changed => {}
                () = sleep_until(next_renewal) => {}
            }
            next_renewal = Instant::now() + renewal_period(self.claim.ttl);
            if renewals.len() < MOST_RENEWALS_UNDER_WAY {
                renewals.push(self.renew(*obstacle.borrow_and_update()));
            }
        }
    }

    /// A lost lease stops no call: the next attempt finds that out for itself.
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

    fn claim(owner: &str) -> Claim {
        Claim::new(actor("a"), owner, ms(2000), &mut fastrand::Rng::new())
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
