//! Each actor's last wakes, sleeps and failures, which `rouse why` shows.
//!
//! Flights, requests and `sleep` add the entries. They go to the [`HistoryStore`] that replicas
//! share if there is one, and otherwise stay in this replica's memory.

use std::{
    collections::VecDeque,
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use lru::LruCache;
use parking_lot::Mutex;
use rouse_proto::{ActorId, timing::millis};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::{
    lease::{Cursor, StoreResult},
    state::Obstacle,
    trace::Trace,
};

/// An actor's history keeps this many entries, and drops the oldest first.
pub const MOST_KEPT: usize = 10;
/// An entry is shown for this long after it was made.
pub const KEPT_FOR: Duration = Duration::from_secs(86_400);
const REMEMBERED_ACTORS: NonZeroUsize = NonZeroUsize::new(5000).unwrap();
const RECENT_ACTORS: NonZeroUsize = NonZeroUsize::new(100).unwrap();
/// However many people watch the status page, the shared store's names are scanned no more often.
const NAMES_FRESH_FOR: Duration = Duration::from_secs(5);
/// The shared store gets this long to answer, after which the history in memory is used.
const STORE_WAIT: Duration = Duration::from_secs(1);
/// Every request for an actor may fail in its lookup, so only one such failure is kept in this
/// time.
const FAILURE_INTERVAL: Duration = Duration::from_secs(10);
/// In this time the shared store gets only one entry for all the names that the backend has not
/// confirmed.
const UNKNOWN_NAME_INTERVAL: Duration = Duration::from_secs(1);

/// The kind of event that a history entry describes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HistoryKind {
    /// A resume was called, and the actor became ready.
    Woke,
    /// A lookup or a wake failed.
    WakeFailed,
    /// Every request left before the actor was ready.
    WakeAbandoned,
    /// The actor was put to sleep.
    Slept,
    /// A sleep was given up or the actor was busy, so the actor stayed awake.
    KeptAwake,
    /// A suspend was refused, or its outcome is unknown.
    SleepFailed,
    /// The actor stopped by itself.
    Exited,
    /// The entry was written by a later release, and has a kind that this release does not know.
    #[default]
    #[serde(other)]
    Other,
}

/// One event in an actor's history. Entries are stored as JSON, which other releases read too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HistoryEntry {
    /// When the event happened, in Unix milliseconds by the replica's clock.
    pub at_ms: u64,
    /// The kind of event.
    pub what: HistoryKind,
    /// The name of the replica that made the entry.
    pub node: String,
    /// How long the resume or suspend call took, in milliseconds, if one returned.
    pub call_ms: Option<u64>,
    /// How many milliseconds passed from the end of the resume call until the actor was ready.
    pub ready_ms: Option<u64>,
    /// What caused the event, such as a request, `idle` or a command.
    pub trigger: Option<String>,
    /// The `x-request-id` of the request that caused the event.
    pub request_id: Option<String>,
    /// The name of the reason that waiting requests were given, such as `actor_failed`.
    pub reason: Option<String>,
    /// What went wrong or kept the actor awake, in words for operators.
    pub error: Option<String>,
}

impl HistoryEntry {
    /// Returns an entry of this kind with the current time and no details.
    pub fn now(what: HistoryKind) -> Self {
        Self { at_ms: unix_millis(), what, ..Self::default() }
    }

    /// Returns an entry that names the request that caused it, and the obstacle if there was one.
    pub(crate) fn for_request(
        what: HistoryKind,
        trace: &Trace,
        obstacle: Option<Obstacle>,
    ) -> Self {
        Self {
            trigger: trace.origin.as_deref().map(str::to_owned),
            request_id: trace.request_id().map(str::to_owned),
            reason: obstacle.as_ref().map(|obstacle| obstacle.reason.name().to_owned()),
            error: obstacle.and_then(|obstacle| obstacle.cause),
            ..Self::now(what)
        }
    }
}

/// Returns the system clock's time in milliseconds since the Unix epoch.
pub fn unix_millis() -> u64 {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// A store of histories that all replicas share. It keeps each actor's last [`MOST_KEPT`] entries,
/// until [`KEPT_FOR`] after the last one was added.
#[async_trait]
pub trait HistoryStore: Send + Sync {
    /// Appends an entry to the actor's history, and drops the oldest beyond the limit.
    async fn add(&self, actor: &ActorId, entry: &HistoryEntry) -> StoreResult<()>;
    /// Returns the entries that are kept for the actor, which are none for an unknown actor.
    async fn history(&self, actor: &ActorId) -> StoreResult<Vec<HistoryEntry>>;
    /// Returns a batch of the actors that have a history, and the cursor for the next batch.
    async fn scan_histories(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)>;
}

/// This replica's access to histories. An entry that cannot go to the shared store stays in memory.
pub(crate) struct History {
    node: String,
    shared: Option<Arc<dyn HistoryStore>>,
    /// The entries that are kept in memory only.
    own: Mutex<LruCache<ActorId, VecDeque<HistoryEntry>>>,
    /// When each actor last had an entry for a failure outside a flight.
    last_failures: Mutex<LruCache<ActorId, Instant>>,
    recent: Mutex<LruCache<ActorId, ()>>,
    /// The actors that had a history in the shared store at its last scan, and when that scan ended.
    stored_actors: tokio::sync::Mutex<Option<(Instant, Vec<ActorId>)>>,
    /// The time, in Unix milliseconds, since which no actor's history has been dropped from memory.
    complete_since: AtomicU64,
    /// When the shared store last got an entry for a name that the backend has not confirmed.
    last_unknown_name: Mutex<Option<Instant>>,
}

impl History {
    /// Returns an empty history, which marks each new entry with the replica's name, `node`.
    pub fn new(node: String, shared: Option<Arc<dyn HistoryStore>>) -> Self {
        Self {
            node,
            shared,
            own: Mutex::new(LruCache::sparse(REMEMBERED_ACTORS)),
            last_failures: Mutex::new(LruCache::sparse(REMEMBERED_ACTORS)),
            recent: Mutex::new(LruCache::sparse(RECENT_ACTORS)),
            stored_actors: tokio::sync::Mutex::default(),
            complete_since: unix_millis().into(),
            last_unknown_name: Mutex::default(),
        }
    }

    /// Returns the actors that have a history in the shared store, and those that have slept or exited
    /// by the one in memory. A client can invent any number of names that only fail, so those in
    /// memory are left out.
    pub async fn actors(&self) -> Vec<ActorId> {
        let mut stored = self.stored_actors.lock().await;
        if stored.as_ref().is_none_or(|(at, _)| at.elapsed() >= NAMES_FRESH_FOR) {
            let found = self.scan_store().await;
            *stored = Some((Instant::now(), found));
        }
        let is_stop =
            |entry: &HistoryEntry| matches!(entry.what, HistoryKind::Slept | HistoryKind::Exited);
        let own = self.own.lock();
        let stopped =
            own.iter().filter(|(_, entries)| entries.iter().any(is_stop)).map(|(actor, _)| actor);
        stored.iter().flat_map(|(_, actors)| actors).chain(stopped).cloned().collect()
    }

    /// Returns as many of the shared store's actors as it lists within `STORE_WAIT`.
    async fn scan_store(&self) -> Vec<ActorId> {
        let (mut found, mut next) = (Vec::new(), Some(Cursor::default()));
        let scan = async {
            while let Some((shared, cursor)) = self.shared.as_ref().zip(next) {
                let batch;
                (batch, next) = shared.scan_histories(cursor).await.unwrap_or_default();
                found.extend(batch);
            }
        };
        let _ = timeout(STORE_WAIT, scan).await;
        found
    }

    /// Returns the time since which an empty history means that nothing has happened.
    pub fn complete_since(&self) -> u64 {
        self.complete_since.load(Ordering::Relaxed)
    }

    /// Returns the actors for which this replica has most recently added an entry.
    pub fn recent(&self) -> Vec<ActorId> {
        self.recent.lock().iter().map(|(actor, ())| actor.clone()).collect()
    }

    /// Adds an entry to the shared store, or keeps it in memory if that store is missing, slow or
    /// failing.
    pub async fn add(&self, actor: &ActorId, mut entry: HistoryEntry) {
        entry.node.clone_from(&self.node);
        self.recent.lock().put(actor.clone(), ());
        if let Some(shared) = &self.shared
            && timeout(STORE_WAIT, shared.add(actor, &entry)).await == Ok(Ok(()))
        {
            return;
        }
        self.add_here(actor, entry);
    }

    /// Adds an entry in memory only. This is for names that any client may have made up, and that
    /// must not fill the store.
    pub fn add_here(&self, actor: &ActorId, entry: HistoryEntry) {
        self.recent.lock().put(actor.clone(), ());
        let mut own = self.own.lock();
        if own.len() == REMEMBERED_ACTORS.get()
            && !own.contains(actor)
            && let Some(dropped) = own.peek_lru().and_then(|(_, entries)| entries.back())
        {
            self.complete_since.fetch_max(dropped.at_ms, Ordering::Relaxed);
        }
        let kept = own.get_or_insert_mut_ref(actor, || VecDeque::with_capacity(1));
        if kept.len() == MOST_KEPT {
            kept.pop_front();
        }
        kept.push_back(HistoryEntry { node: self.node.clone(), ..entry });
    }

    /// Returns whether a failure outside a flight may get an entry, and if so counts it against the
    /// actor's rate limit.
    pub fn allow_failure_entry(&self, actor: &ActorId) -> bool {
        let mut last_failures = self.last_failures.lock();
        let is_allowed =
            last_failures.peek(actor).is_none_or(|last| last.elapsed() >= FAILURE_INTERVAL);
        if is_allowed {
            last_failures.put(actor.clone(), Instant::now());
        }
        is_allowed
    }

    /// Returns whether the shared store may get an entry for a broken actor whose name the backend
    /// has never confirmed, and if so counts it. All such names share one rate limit, because a
    /// backend may call any name broken.
    pub fn allow_unknown_name_entry(&self) -> bool {
        let mut last = self.last_unknown_name.lock();
        last.take_if(|last| last.elapsed() >= UNKNOWN_NAME_INTERVAL);
        last.is_none().then(|| *last = Some(Instant::now())).is_some()
    }

    /// Returns the actor's entries from the shared store and from memory together, oldest first.
    pub async fn of(&self, actor: &ActorId) -> Vec<HistoryEntry> {
        let shared =
            async { timeout(STORE_WAIT, self.shared.as_ref()?.history(actor)).await.ok()?.ok() };
        let mut all = shared.await.unwrap_or_default();
        let own = self.own.lock().peek(actor).cloned().unwrap_or_default();
        // An entry whose write timed out may have reached the store after all.
        all.extend(own.into_iter().filter(|own| !all.contains(own)).collect::<Vec<_>>());
        let oldest = unix_millis().saturating_sub(millis(KEPT_FOR));
        all.retain(|entry| entry.at_ms >= oldest);
        all.sort_by_key(|entry| entry.at_ms);
        all.split_off(all.len().saturating_sub(MOST_KEPT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::actor;

    #[tokio::test]
    async fn it_keeps_the_last_few_of_a_day_for_a_bounded_number_of_actors() {
        let (history, a) = (History::new("here".into(), None), actor("a"));
        for call_ms in (0..25).map(Some) {
            history.add(&a, HistoryEntry { call_ms, ..HistoryEntry::now(HistoryKind::Woke) }).await;
        }
        history.add(&a, HistoryEntry { at_ms: 1, ..HistoryEntry::now(HistoryKind::Slept) }).await;
        let kept: Vec<_> = history.of(&a).await.iter().flat_map(|one| one.call_ms).collect();
        assert_eq!(kept, (16..25).collect::<Vec<_>>());
        history.add_here(&actor("invented"), HistoryEntry::now(HistoryKind::WakeFailed));
        assert_eq!(history.actors().await, std::slice::from_ref(&a));

        for number in 0..REMEMBERED_ACTORS.get() {
            history.add_here(&actor(&format!("n{number}")), HistoryEntry::now(HistoryKind::Woke));
        }
        assert_eq!(history.of(&a).await, []);
    }

    #[test]
    fn it_is_complete_only_since_the_last_entry_that_it_has_dropped() {
        let history = History::new("here".into(), None);
        let started = history.complete_since();
        for number in 1..=REMEMBERED_ACTORS.get() as u64 + 2 {
            let entry = HistoryEntry { at_ms: started + number, ..HistoryEntry::default() };
            history.add_here(&actor(&format!("n{number}")), entry);
        }
        assert_eq!(history.complete_since(), started + 2);
    }
}
