//! An actor's last wakes, sleeps and failures.

use std::{
    collections::VecDeque,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use lru::LruCache;
use parking_lot::Mutex;
use rouse_proto::ActorId;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::{lease::StoreResult, sleep::millis, state::Obstacle, wake::Trace};

pub const MOST_KEPT: usize = 10;
pub const KEPT_FOR: Duration = Duration::from_secs(86_400);
const REMEMBERED_ACTORS: NonZeroUsize = NonZeroUsize::new(5000).unwrap();
const RECENT_ACTORS: NonZeroUsize = NonZeroUsize::new(100).unwrap();
const STORE_PATIENCE: Duration = Duration::from_secs(1);
/// Every request for an actor may fail in its lookup. One in this time is kept.
const TROUBLE_INTERVAL: Duration = Duration::from_secs(10);
const STRANGER_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum What {
    Woke,
    WakeFailed,
    /// Every request left before the actor was ready.
    WakeAbandoned,
    Slept,
    KeptAwake,
    SleepFailed,
    /// It stopped by itself.
    Exited,
    /// From a later release.
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Happening {
    /// Unix time, by the replica's clock.
    pub at_ms: u64,
    pub what: What,
    pub node: String,
    /// How long the resume or suspend call took, and how much longer until the actor was ready.
    pub call_ms: Option<u64>,
    pub ready_ms: Option<u64>,
    /// A request, `idle`, or a command.
    pub trigger: Option<String>,
    pub request_id: Option<String>,
    pub reason: Option<String>,
    pub error: Option<String>,
}

impl Happening {
    pub fn now(what: What) -> Self {
        Self { at_ms: unix_millis(), what, ..Self::default() }
    }

    pub(crate) fn for_request(what: What, trace: &Trace, obstacle: Option<Obstacle>) -> Self {
        Self {
            trigger: trace.origin.as_deref().map(str::to_owned),
            request_id: trace.request_id().map(str::to_owned),
            reason: obstacle.as_ref().map(|obstacle| obstacle.reason.name().to_owned()),
            error: obstacle.and_then(|obstacle| obstacle.cause),
            ..Self::now(what)
        }
    }
}

pub fn unix_millis() -> u64 {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// It keeps the last `MOST_KEPT` of each actor, until `KEPT_FOR` after the last.
#[async_trait]
pub trait HistoryStore: Send + Sync {
    async fn add(&self, actor: &ActorId, happening: &Happening) -> StoreResult<()>;
    async fn history(&self, actor: &ActorId) -> StoreResult<Vec<Happening>>;
}

/// What cannot go to a store that all replicas share stays in memory.
pub(crate) struct History {
    node: String,
    shared: Option<Arc<dyn HistoryStore>>,
    own: Mutex<LruCache<ActorId, VecDeque<Happening>>>,
    troubles: Mutex<LruCache<ActorId, Instant>>,
    recent: Mutex<LruCache<ActorId, ()>>,
    last_stranger: Mutex<Option<Instant>>,
}

impl History {
    pub fn new(node: String, shared: Option<Arc<dyn HistoryStore>>) -> Self {
        let own = Mutex::new(LruCache::sparse(REMEMBERED_ACTORS));
        let troubles = Mutex::new(LruCache::sparse(REMEMBERED_ACTORS));
        let recent = Mutex::new(LruCache::sparse(RECENT_ACTORS));
        Self { node, shared, own, troubles, recent, last_stranger: Mutex::default() }
    }

    /// The last actors that this replica has added to.
    pub fn recent(&self) -> Vec<ActorId> {
        self.recent.lock().iter().map(|(actor, ())| actor.clone()).collect()
    }

    pub async fn add(&self, actor: &ActorId, mut happening: Happening) {
        happening.node.clone_from(&self.node);
        self.recent.lock().put(actor.clone(), ());
        if let Some(shared) = &self.shared
            && timeout(STORE_PATIENCE, shared.add(actor, &happening)).await == Ok(Ok(()))
        {
            return;
        }
        self.add_here(actor, happening);
    }

    /// For a name that any client may have made up, and that must not fill the store.
    pub fn add_here(&self, actor: &ActorId, happening: Happening) {
        self.recent.lock().put(actor.clone(), ());
        let mut own = self.own.lock();
        let kept = own.get_or_insert_mut_ref(actor, || VecDeque::with_capacity(1));
        if kept.len() == MOST_KEPT {
            kept.pop_front();
        }
        kept.push_back(Happening { node: self.node.clone(), ..happening });
    }

    pub fn has_room_for_trouble(&self, actor: &ActorId) -> bool {
        let mut troubles = self.troubles.lock();
        let has_room = troubles.peek(actor).is_none_or(|last| last.elapsed() >= TROUBLE_INTERVAL);
        if has_room {
            troubles.put(actor.clone(), Instant::now());
        }
        has_room
    }

    /// For a broken actor that has never been seen running. A backend may say that of any name.
    pub fn has_room_for_stranger(&self) -> bool {
        let mut last = self.last_stranger.lock();
        last.take_if(|last| last.elapsed() >= STRANGER_INTERVAL);
        last.is_none().then(|| *last = Some(Instant::now())).is_some()
    }

    /// Oldest first.
    pub async fn of(&self, actor: &ActorId) -> Vec<Happening> {
        let shared = async {
            timeout(STORE_PATIENCE, self.shared.as_ref()?.history(actor)).await.ok()?.ok()
        };
        let mut all = shared.await.unwrap_or_default();
        let own = self.own.lock().peek(actor).cloned().unwrap_or_default();
        // One that timed out may have reached the store after all.
        all.extend(own.into_iter().filter(|own| !all.contains(own)).collect::<Vec<_>>());
        let oldest = unix_millis().saturating_sub(millis(KEPT_FOR));
        all.retain(|happening| happening.at_ms >= oldest);
        all.sort_by_key(|happening| happening.at_ms);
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
            history.add(&a, Happening { call_ms, ..Happening::now(What::Woke) }).await;
        }
        history.add(&a, Happening { at_ms: 1, ..Happening::now(What::Slept) }).await;
        let kept: Vec<_> = history.of(&a).await.iter().flat_map(|one| one.call_ms).collect();
        assert_eq!(kept, (16..25).collect::<Vec<_>>());

        for number in 0..REMEMBERED_ACTORS.get() {
            history.add_here(&actor(&format!("n{number}")), Happening::now(What::Woke));
        }
        assert_eq!(history.of(&a).await, []);
    }
}
