//! The lease store for a single replica, which the server uses when it has no Valkey, and which the
//! simulation uses too. It keeps the same rules as the Valkey store's `lease.lua`.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use lru::LruCache;
use parking_lot::{Mutex, MutexGuard};
use rouse_proto::{
    ActorId, Reason,
    timing::{LEASE_END_REMEMBERED_FOR, ms},
};
use tokio::{sync::mpsc, time::Instant};

use super::store::{
    Acquisition, Channel, Cursor, Lease, LeaseClaim, LeaseStore, LeaseVersion, NOTICE_BACKLOG,
    Notice, Purpose, StoreResult, Subscription,
};

const SCAN_BATCH: usize = 100;

/// A [`LeaseStore`] in this process's memory. Its operations never fail.
pub struct MemoryStore {
    state: Arc<Mutex<LeaseTable>>,
    started: Instant,
    started_unix: Duration,
}

#[derive(Default)]
struct LeaseTable {
    leases: BTreeMap<ActorId, StoredLease>,
    subscribers: BTreeMap<(ActorId, u64), (Channel, mpsc::Sender<Notice>)>,
    /// The counter that numbers subscriptions, leases and lease versions.
    serial: u64,
    last_token: u64,
    recent_ends: RecentEnds,
}

/// The time when each actor's last lease was given up, for as long as that has to be remembered.
struct RecentEnds(LruCache<ActorId, Instant>);

impl Default for RecentEnds {
    fn default() -> Self {
        Self(LruCache::unbounded())
    }
}

impl RecentEnds {
    fn note(&mut self, actor: &ActorId) {
        while self.0.peek_lru().is_some_and(|(_, ended)| !Self::is_recent(ended)) {
            self.0.pop_lru();
        }
        self.0.put(actor.clone(), Instant::now());
    }

    fn has(&self, actor: &ActorId) -> bool {
        self.0.peek(actor).is_some_and(Self::is_recent)
    }

    fn is_recent(ended: &Instant) -> bool {
        ended.elapsed() < ms(LEASE_END_REMEMBERED_FOR)
    }
}

struct StoredLease {
    owner: String,
    node: String,
    purpose: Purpose,
    /// The lease's position in a scan.
    number: u64,
    version: u64,
    token: u64,
    attempts: u32,
    obstacle: Reason,
    acquired: Instant,
    expires: Instant,
    /// Whether the holder was present when it last extended the lease. Only then can it count as
    /// absent.
    had_presence: bool,
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::starting_at(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }
}

impl MemoryStore {
    /// Returns an empty store whose clock starts at `unix_time`. Fencing tokens and the times in
    /// records come from that clock.
    pub fn starting_at(unix_time: Duration) -> Self {
        Self { state: Arc::default(), started: Instant::now(), started_unix: unix_time }
    }

    /// Drops a lease and tells nobody, as a Valkey that is full may do. Tests use this to inject
    /// that fault.
    pub fn evict(&self, actor: &ActorId) {
        self.state.lock().leases.remove(actor);
    }

    /// Locks the table, after removing this actor's lease if it has expired.
    fn state(&self, actor: &ActorId) -> MutexGuard<'_, LeaseTable> {
        let mut state = self.state.lock();
        if state.leases.get(actor).is_some_and(|lease| lease.expires <= Instant::now()) {
            state.leases.remove(actor);
        }
        state
    }

    /// Returns the owner of the actor's lease, and whether anybody is subscribed to its notices.
    pub(crate) fn owner_and_followers(&self, actor: &ActorId) -> (Option<String>, bool) {
        let state = self.state(actor);
        let has_followers = state.subscribers(actor).any(|(c, _)| *c == Channel::Notices);
        (state.leases.get(actor).map(|lease| lease.owner.clone()), has_followers)
    }

    /// Returns how long this store has existed, which is how long it has lost no data for.
    pub(crate) fn age(&self) -> Duration {
        self.started.elapsed()
    }

    /// Returns the store's time in Unix milliseconds.
    pub(crate) fn clock_millis(&self) -> u64 {
        self.clock_micros() / 1000
    }

    fn clock_micros(&self) -> u64 {
        (self.started_unix + self.started.elapsed()).as_micros() as u64
    }
}

impl LeaseTable {
    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn subscribers(
        &self,
        actor: &ActorId,
    ) -> impl Iterator<Item = &(Channel, mpsc::Sender<Notice>)> {
        self.subscribers.range((actor.clone(), 0)..=(actor.clone(), u64::MAX)).map(|(_, s)| s)
    }

    fn is_present(&self, actor: &ActorId, owner: &str) -> bool {
        self.subscribers(actor)
            .any(|(channel, _)| matches!(channel, Channel::Presence(o) if o == owner))
    }

    fn is_absent(&self, actor: &ActorId, lease: &StoredLease) -> bool {
        lease.had_presence && !self.is_present(actor, &lease.owner)
    }

    fn is_abandoned(&self, actor: &ActorId, version: &LeaseVersion) -> bool {
        let lease = self.leases.get(actor);
        lease.is_some_and(|lease| lease.version() == *version && self.is_absent(actor, lease))
    }

    fn publish(&self, actor: &ActorId, notice: Notice) {
        for (_, sender) in self.subscribers(actor).filter(|(c, _)| *c == Channel::Notices) {
            let _ = sender.try_send(notice);
        }
    }

    /// Extends the lease, if the claim owns it.
    fn extend(&mut self, claim: &LeaseClaim) -> Option<&mut StoredLease> {
        let (version, present) = (self.next_serial(), self.is_present(&claim.actor, &claim.owner));
        let lease = self.leases.get_mut(&claim.actor).filter(|r| r.owner == claim.owner)?;
        lease.version = version;
        lease.had_presence = present;
        lease.expires = Instant::now() + claim.ttl;
        Some(lease)
    }
}

impl StoredLease {
    fn version(&self) -> LeaseVersion {
        LeaseVersion(self.version.to_be_bytes().to_vec())
    }
}

/// A guard that removes a subscription when it is dropped.
struct Unsubscribe(Weak<Mutex<LeaseTable>>, (ActorId, u64));

impl Drop for Unsubscribe {
    fn drop(&mut self) {
        if let Some(state) = self.0.upgrade() {
            state.lock().subscribers.remove(&self.1);
        }
    }
}

#[async_trait]
impl LeaseStore for MemoryStore {
    async fn subscribe(&self, actor: &ActorId, channel: Channel) -> StoreResult<Subscription> {
        let (sender, notices) = mpsc::channel(NOTICE_BACKLOG);
        let mut state = self.state(actor);
        let key = (actor.clone(), state.next_serial());
        state.subscribers.insert(key.clone(), (channel, sender));
        Ok(Subscription::new(notices, Unsubscribe(Arc::downgrade(&self.state), key)))
    }

    async fn acquire(
        &self,
        claim: &LeaseClaim,
        replacing: Option<&LeaseVersion>,
    ) -> StoreResult<bool> {
        let mut state = self.state(&claim.actor);
        let abandoned = replacing.is_some_and(|version| state.is_abandoned(&claim.actor, version));
        if abandoned || !state.leases.contains_key(&claim.actor) {
            let lease = StoredLease {
                owner: claim.owner.clone(),
                node: claim.node.clone(),
                purpose: claim.purpose,
                number: state.next_serial(),
                version: 0,
                token: state.leases.get(&claim.actor).map_or(0, |replaced| replaced.token),
                attempts: 0,
                obstacle: Reason::ResumeInProgress,
                acquired: Instant::now(),
                expires: Instant::now(),
                had_presence: false,
            };
            state.leases.insert(claim.actor.clone(), lease);
        }
        Ok(state.extend(claim).is_some())
    }

    async fn acquire_and_begin(&self, claim: &LeaseClaim, floor: u64) -> StoreResult<Acquisition> {
        let was_held = self.state(&claim.actor).leases.contains_key(&claim.actor);
        if !self.acquire(claim, None).await? {
            return Ok(Acquisition::Refused);
        }
        if was_held
            || self.age() < ms(LEASE_END_REMEMBERED_FOR)
            || self.state.lock().recent_ends.has(&claim.actor)
        {
            return Ok(Acquisition::Granted);
        }
        Ok(self
            .begin_attempt(claim, floor)
            .await?
            .map_or(Acquisition::Refused, Acquisition::GrantedWithToken))
    }

    async fn renew(&self, claim: &LeaseClaim, obstacle: Reason) -> StoreResult<bool> {
        let mut state = self.state(&claim.actor);
        let Some(lease) = state.extend(claim) else { return Ok(false) };
        if std::mem::replace(&mut lease.obstacle, obstacle) != obstacle {
            state.publish(&claim.actor, Notice::Reason(obstacle));
        }
        Ok(true)
    }

    async fn begin_attempt(&self, claim: &LeaseClaim, floor: u64) -> StoreResult<Option<u64>> {
        let mut state = self.state(&claim.actor);
        let least = self.clock_micros().max(floor.max(state.last_token) + 1);
        let Some(lease) = state.extend(claim) else { return Ok(None) };
        lease.attempts += 1;
        lease.token = least;
        state.last_token = least;
        Ok(Some(least))
    }

    async fn release(&self, claim: &LeaseClaim, notice: Notice) -> StoreResult<bool> {
        let mut state = self.state(&claim.actor);
        let owned = state.extend(claim).is_some();
        if owned {
            state.leases.remove(&claim.actor);
            state.recent_ends.note(&claim.actor);
            state.publish(&claim.actor, notice);
        }
        Ok(owned)
    }

    async fn reclaim(&self, actor: &ActorId, version: &LeaseVersion) -> StoreResult<bool> {
        let mut state = self.state(actor);
        let abandoned = state.is_abandoned(actor, version);
        if abandoned {
            state.leases.remove(actor);
            state.recent_ends.note(actor);
            state.publish(actor, Notice::Released);
        }
        Ok(abandoned)
    }

    async fn read(&self, actor: &ActorId) -> StoreResult<Option<Lease>> {
        let state = self.state(actor);
        Ok(state.leases.get(actor).map(|lease| Lease {
            node: lease.node.clone(),
            purpose: lease.purpose,
            token: lease.token,
            attempts: lease.attempts,
            obstacle: lease.obstacle,
            age: lease.acquired.elapsed(),
            time_left: lease.expires.saturating_duration_since(Instant::now()),
            holder_absent: state.is_absent(actor, lease),
            version: lease.version(),
        }))
    }

    async fn scan(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)> {
        let state = self.state.lock();
        let mut rest: Vec<_> = state.leases.iter().map(|(actor, r)| (r.number, actor)).collect();
        rest.retain(|(number, _)| *number >= cursor.position);
        rest.sort_unstable();
        let next = rest.get(SCAN_BATCH).map(|&(position, _)| Cursor { shard: 0, position });
        Ok((rest.into_iter().take(SCAN_BATCH).map(|(_, actor)| actor.clone()).collect(), next))
    }

    fn health(&self) -> StoreResult<()> {
        Ok(())
    }
}
