//! Leases for a single replica. It keeps the same rules as the Valkey store's `lease.lua`.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use parking_lot::{Mutex, MutexGuard};
use rouse_proto::{ActorId, Reason};
use tokio::{sync::mpsc, time::Instant};

use super::store::{
    Channel, Claim, Cursor, Lease, LeaseStore, NOTICE_BACKLOG, Notice, Purpose, StoreResult,
    Subscription, Version,
};

const SCAN_BATCH: usize = 100;

pub struct MemoryStore {
    state: Arc<Mutex<State>>,
    started: Instant,
    started_unix: Duration,
}

#[derive(Default)]
struct State {
    leases: BTreeMap<ActorId, Record>,
    subscribers: BTreeMap<(ActorId, u64), (Channel, mpsc::Sender<Notice>)>,
    /// Numbers subscriptions, leases and lease versions.
    serial: u64,
    last_token: u64,
}

struct Record {
    owner: String,
    node: String,
    purpose: Purpose,
    number: u64,
    version: u64,
    token: u64,
    attempts: u32,
    obstacle: Reason,
    acquired: Instant,
    expires: Instant,
    /// Only a presence that was there can go missing.
    had_presence: bool,
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::starting_at(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }
}

impl MemoryStore {
    /// `unix_time` sets the clock that tokens come from.
    pub fn starting_at(unix_time: Duration) -> Self {
        Self { state: Arc::default(), started: Instant::now(), started_unix: unix_time }
    }

    /// Drops a lease and tells nobody, as a Valkey that is full may.
    pub fn evict(&self, actor: &ActorId) {
        self.state.lock().leases.remove(actor);
    }

    /// The state, with this actor's lease gone if it has expired.
    fn state(&self, actor: &ActorId) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if state.leases.get(actor).is_some_and(|record| record.expires <= Instant::now()) {
            state.leases.remove(actor);
        }
        state
    }

    /// Who has the lease, and whether anybody follows it.
    pub(crate) fn party(&self, actor: &ActorId) -> (Option<String>, bool) {
        let state = self.state(actor);
        let has_followers = state.subscribers(actor).any(|(c, _)| *c == Channel::Notices);
        (state.leases.get(actor).map(|record| record.owner.clone()), has_followers)
    }

    pub(crate) fn age(&self) -> Duration {
        self.started.elapsed()
    }

    pub(crate) fn clock_millis(&self) -> u64 {
        self.clock_micros() / 1000
    }

    fn clock_micros(&self) -> u64 {
        (self.started_unix + self.started.elapsed()).as_micros() as u64
    }
}

impl State {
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

    fn is_absent(&self, actor: &ActorId, record: &Record) -> bool {
        record.had_presence && !self.is_present(actor, &record.owner)
    }

    fn is_abandoned(&self, actor: &ActorId, version: &Version) -> bool {
        let record = self.leases.get(actor);
        record.is_some_and(|record| record.version() == *version && self.is_absent(actor, record))
    }

    fn publish(&self, actor: &ActorId, notice: Notice) {
        for (_, sender) in self.subscribers(actor).filter(|(c, _)| *c == Channel::Notices) {
            let _ = sender.try_send(notice);
        }
    }

    /// Extends the lease, if the claim owns it.
    fn touch(&mut self, claim: &Claim) -> Option<&mut Record> {
        let (version, present) = (self.next_serial(), self.is_present(&claim.actor, &claim.owner));
        let record = self.leases.get_mut(&claim.actor).filter(|r| r.owner == claim.owner)?;
        record.version = version;
        record.had_presence = present;
        record.expires = Instant::now() + claim.ttl;
        Some(record)
    }
}

impl Record {
    fn version(&self) -> Version {
        Version(self.version.to_be_bytes().to_vec())
    }
}

struct Unsubscribe(Weak<Mutex<State>>, (ActorId, u64));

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

    async fn acquire(&self, claim: &Claim, replacing: Option<&Version>) -> StoreResult<bool> {
        let mut state = self.state(&claim.actor);
        let abandoned = replacing.is_some_and(|version| state.is_abandoned(&claim.actor, version));
        if abandoned || !state.leases.contains_key(&claim.actor) {
            let record = Record {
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
            state.leases.insert(claim.actor.clone(), record);
        }
        Ok(state.touch(claim).is_some())
    }

    async fn renew(&self, claim: &Claim, obstacle: Reason) -> StoreResult<bool> {
        let mut state = self.state(&claim.actor);
        let Some(record) = state.touch(claim) else { return Ok(false) };
        if std::mem::replace(&mut record.obstacle, obstacle) != obstacle {
            state.publish(&claim.actor, Notice::Reason(obstacle));
        }
        Ok(true)
    }

    async fn begin_attempt(&self, claim: &Claim, floor: u64) -> StoreResult<Option<u64>> {
        let mut state = self.state(&claim.actor);
        let least = self.clock_micros().max(floor.max(state.last_token) + 1);
        let Some(record) = state.touch(claim) else { return Ok(None) };
        record.attempts += 1;
        record.token = least;
        state.last_token = least;
        Ok(Some(least))
    }

    async fn release(&self, claim: &Claim, notice: Notice) -> StoreResult<bool> {
        let mut state = self.state(&claim.actor);
        let owned = state.touch(claim).is_some();
        if owned {
            state.leases.remove(&claim.actor);
            state.publish(&claim.actor, notice);
        }
        Ok(owned)
    }

    async fn reclaim(&self, actor: &ActorId, version: &Version) -> StoreResult<bool> {
        let mut state = self.state(actor);
        let abandoned = state.is_abandoned(actor, version);
        if abandoned {
            state.leases.remove(actor);
            state.publish(actor, Notice::Released);
        }
        Ok(abandoned)
    }

    async fn read(&self, actor: &ActorId) -> StoreResult<Option<Lease>> {
        let state = self.state(actor);
        Ok(state.leases.get(actor).map(|record| Lease {
            node: record.node.clone(),
            purpose: record.purpose,
            token: record.token,
            attempts: record.attempts,
            obstacle: record.obstacle,
            age: record.acquired.elapsed(),
            time_left: record.expires.saturating_duration_since(Instant::now()),
            holder_absent: state.is_absent(actor, record),
            version: record.version(),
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
