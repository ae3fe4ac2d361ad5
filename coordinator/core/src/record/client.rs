//! This replica's access to the records. The fence, flights and `sleep` make all their changes
//! through [`RecordClient`], so every reply also updates the replica's schedule and its view of the
//! store's health.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use parking_lot::{Mutex, MutexGuard};
use rouse_proto::{
    ActorId,
    timing::{self, ms},
};
use tokio::time::{Instant, timeout};

use super::{Change, Reading, RecordStore, schedule::Schedule};
use crate::{
    config::{Config, Idle},
    lease::{Cursor, StoreError, StoreResult},
};

const REPORTS_AT_ONCE: usize = 128;
/// After a gap in the reports, an actor is kept awake for its idle time, but for no longer than
/// this.
const LONGEST_OUTAGE_GRACE: Duration = Duration::from_secs(60);

/// A wrapper of the record store that bounds the time of each operation and learns from each reply.
pub struct RecordClient {
    store: Arc<dyn RecordStore>,
    pub(super) config: Arc<Config>,
    schedule: Mutex<Schedule>,
    /// The last time at which reports may have gone unheard.
    last_report_gap: Mutex<Instant>,
    /// Whether a touch has waited for the store in vain, and the store has answered nothing since.
    is_silent: Mutex<bool>,
}

impl RecordClient {
    /// Returns a client with an empty schedule. Its start counts as a gap in the reports.
    pub fn new(store: Arc<dyn RecordStore>, config: Arc<Config>) -> Self {
        let (schedule, is_silent) = Default::default();
        Self { store, config, schedule, last_report_gap: Mutex::new(Instant::now()), is_silent }
    }

    /// Applies a change to the actor's record. Fails if the store does not answer in time.
    pub async fn change(&self, actor: &ActorId, change: &Change) -> StoreResult<Reading> {
        Ok(self.change_and_date(actor, change).await?.0)
    }

    /// Applies a change as [`Self::change`] does, and also returns a time on this replica's clock
    /// by which the record had been created.
    pub(crate) async fn change_and_date(
        &self,
        actor: &ActorId,
        change: &Change,
    ) -> StoreResult<(Reading, Instant)> {
        let reading = self.ask(self.store.change(actor, change)).await?;
        let idle = self.config.policy(actor).idle.unwrap_or(Idle::Never);
        let created = self.schedule().note(actor, &reading, idle);
        Ok((reading, created))
    }

    /// Returns a batch of the actors that have a record, and the cursor for the next batch.
    pub async fn scan(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)> {
        self.ask(self.store.scan_records(cursor)).await
    }

    async fn ask<T>(&self, operation: impl Future<Output = StoreResult<T>>) -> StoreResult<T> {
        let result = timeout(ms(timing::STORE_TIMEOUT), operation).await;
        let result = result.unwrap_or_else(|_| Err(StoreError("no answer".into())));
        match result {
            Ok(_) => *self.is_silent.lock() = false,
            Err(_) => self.note_report_gap(),
        }
        result
    }

    /// Notes in their records that these actors are in use. Returns whether all of the reports were
    /// stored.
    pub async fn report(&self, actors: Vec<ActorId>) -> bool {
        let stored = stream::iter(actors).map(|actor| self.report_one(actor));
        stored.buffer_unordered(REPORTS_AT_ONCE).fold(true, async |all, one| all && one).await
    }

    /// Stores one actor's report, unless a recent one covers it. An actor that turns out to have no
    /// record is scheduled for a lookup, so that it can be adopted.
    async fn report_one(&self, actor: ActorId) -> bool {
        let (sent, last) = (Instant::now(), self.schedule().get(&actor).and_then(|e| e.reported));
        let is_managed = self.config.policy(&actor).idle.is_some();
        if !is_managed || last.is_some_and(|last| sent < last + ms(timing::REPORT_COVERS)) {
            return true;
        }
        let Ok(reading) = self.change(&actor, &Change::Report).await else { return false };
        let mut schedule = self.schedule();
        match schedule.get(&actor) {
            Some(entry) if reading.applied => entry.reported = Some(sent),
            _ => schedule.note_unverified(&actor),
        }
        true
    }

    /// Locks and returns the schedule. The guard must not be held across an `await`.
    pub(crate) fn schedule(&self) -> MutexGuard<'_, Schedule> {
        self.schedule.lock()
    }

    /// Notes that reports may have gone unheard until this moment, which delays idle drains.
    pub(crate) fn note_report_gap(&self) {
        *self.last_report_gap.lock() = Instant::now();
    }

    /// Returns for how much longer the records may be missing some use of an actor with this idle
    /// time. No idle drain may begin meanwhile.
    pub(crate) fn grace_after_outage(&self, idle: Idle) -> Duration {
        let time = idle.time().map_or(Duration::ZERO, |idle| idle.min(LONGEST_OUTAGE_GRACE));
        time.saturating_sub(self.time_since_report_gap())
    }

    /// Returns how long ago reports may last have gone unheard.
    pub(crate) fn time_since_report_gap(&self) -> Duration {
        self.last_report_gap.lock().elapsed()
    }

    /// Returns whether a touch has waited for the store in vain, and the store has answered nothing
    /// since.
    pub(crate) fn is_silent(&self) -> bool {
        *self.is_silent.lock()
    }

    /// Notes that a touch has waited for the store in vain, so that later touches wait only
    /// briefly.
    pub(crate) fn note_silence(&self) {
        *self.is_silent.lock() = true;
    }
}
