//! This replica's way to the records. Every reply also updates its schedule, and its opinion of
//! the store.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use parking_lot::{Mutex, MutexGuard};
use rouse_proto::ActorId;
use tokio::time::{Instant, timeout};

use super::{
    record::{Change, Idle, Reading, RecordStore},
    schedule::Schedule,
};
use crate::{
    config::{Config, Policy},
    lease::{Cursor, StoreError, StoreResult},
};

/// A slow store may be serving another replica's suspend, so it gets this long whatever the hurry.
pub const STORE_PATIENCE: Duration = Duration::from_secs(2);
/// A report stands for any that come within this time.
const REPORT_COVERS: Duration = Duration::from_millis(250);
const REPORTS_AT_ONCE: usize = 128;
const LONGEST_WARINESS: Duration = Duration::from_secs(60);

pub struct Records {
    store: Arc<dyn RecordStore>,
    config: Arc<Config>,
    schedule: Mutex<Schedule>,
    /// When reports may last have gone unheard.
    last_blind: Mutex<Instant>,
    is_silent: Mutex<bool>,
}

impl Records {
    pub fn new(store: Arc<dyn RecordStore>, config: Arc<Config>) -> Self {
        let (schedule, is_silent) = Default::default();
        Self { store, config, schedule, last_blind: Mutex::new(Instant::now()), is_silent }
    }

    pub async fn change(&self, actor: &ActorId, change: &Change) -> StoreResult<Reading> {
        Ok(self.change_and_date(actor, change).await?.0)
    }

    /// Also returns a time by which the record had been created.
    pub(super) async fn change_and_date(
        &self,
        actor: &ActorId,
        change: &Change,
    ) -> StoreResult<(Reading, Instant)> {
        let reading = self.ask(self.store.change(actor, change)).await?;
        let idle = self.config.policy(actor).idle.unwrap_or(Idle::Never);
        let created = self.schedule().note(actor, &reading, idle);
        Ok((reading, created))
    }

    pub async fn scan(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)> {
        self.ask(self.store.scan_records(cursor)).await
    }

    async fn ask<T>(&self, operation: impl Future<Output = StoreResult<T>>) -> StoreResult<T> {
        let result = timeout(STORE_PATIENCE, operation).await;
        let result = result.unwrap_or_else(|_| Err(StoreError("no answer".into())));
        match result {
            Ok(_) => *self.is_silent.lock() = false,
            Err(_) => self.note_blind(),
        }
        result
    }

    /// Whether all were stored.
    pub async fn report(&self, actors: Vec<ActorId>) -> bool {
        let stored = stream::iter(actors).map(|actor| self.report_one(actor));
        stored.buffer_unordered(REPORTS_AT_ONCE).fold(true, async |all, one| all && one).await
    }

    async fn report_one(&self, actor: ActorId) -> bool {
        let (sent, last) = (Instant::now(), self.schedule().get(&actor).and_then(|e| e.reported));
        let is_managed = self.config.policy(&actor).idle.is_some();
        if !is_managed || last.is_some_and(|last| sent < last + REPORT_COVERS) {
            return true;
        }
        let Ok(reading) = self.change(&actor, &Change::Report).await else { return false };
        let mut schedule = self.schedule();
        match schedule.get(&actor) {
            Some(entry) if reading.applied => entry.reported = Some(sent),
            _ => schedule.note_rumour(&actor),
        }
        true
    }

    pub(super) fn policy(&self, actor: &ActorId) -> Arc<Policy> {
        self.config.policy(actor)
    }

    pub fn actors(&self) -> Vec<ActorId> {
        self.schedule().actors()
    }

    pub fn awake(&self) -> usize {
        self.schedule().awake()
    }

    pub(super) fn schedule(&self) -> MutexGuard<'_, Schedule> {
        self.schedule.lock()
    }

    pub(super) fn note_blind(&self) {
        *self.last_blind.lock() = Instant::now();
    }

    /// For how much longer the records may be missing some use of an actor with this idle time.
    pub(super) fn wariness(&self, idle: Idle) -> Duration {
        let time = idle.time().map_or(Duration::ZERO, |idle| idle.min(LONGEST_WARINESS));
        time.saturating_sub(self.last_blind.lock().elapsed())
    }

    /// A touch has waited for the store in vain, and it has answered nothing since.
    pub(super) fn is_silent(&self) -> bool {
        *self.is_silent.lock()
    }

    pub(super) fn note_silence(&self) {
        *self.is_silent.lock() = true;
    }
}
