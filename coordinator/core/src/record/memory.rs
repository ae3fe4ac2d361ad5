//! The record store for a single replica, which the server uses when it has no Valkey, and which
//! the simulation uses too. It applies each change with `rules`.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use rouse_proto::{
    ActorId,
    timing::{Millis, millis},
};

use super::{Change, Reading, Record, RecordStore, StoreContext, apply, dismissal};
use crate::lease::{Cursor, StoreResult, memory::MemoryStore};

const SCAN_BATCH: usize = 500;

/// A [`RecordStore`] in this process's memory. Its operations never fail.
pub struct MemoryRecords {
    leases: Arc<MemoryStore>,
    table: Mutex<RecordTable>,
}

/// The records, each with a number so that a scan can go on where it left off.
#[derive(Default)]
struct RecordTable {
    numbers: HashMap<ActorId, u64>,
    records: BTreeMap<u64, (ActorId, Record)>,
    last_number: u64,
    dismissals: HashMap<ActorId, Millis>,
}

impl MemoryRecords {
    /// Returns an empty store that takes its leases and its clock from `leases`.
    pub fn beside(leases: Arc<MemoryStore>) -> Self {
        Self { leases, table: Mutex::default() }
    }

    /// Runs `edit` on the actor's record and its dismissal as one atomic step. `edit` returns whether
    /// it applied.
    pub fn edit(
        &self,
        actor: &ActorId,
        edit: impl FnOnce(&mut Option<Record>, &mut Option<Millis>, StoreContext) -> bool,
    ) -> Reading {
        let RecordTable { numbers, records, last_number, dismissals } = &mut *self.table.lock();
        let (now, (owner, has_followers)) =
            (self.leases.clock_millis(), self.leases.owner_and_followers(actor));
        let number = numbers.remove(actor);
        let mut record = number.and_then(|number| Some(records.remove(&number)?.1));
        let intact_for = millis(self.leases.age());
        let context = StoreContext { now, owner: owner.as_deref(), intact_for };
        let mut dismissed = dismissals.remove(actor);
        let applied = edit(&mut record, &mut dismissed, context);
        dismissals.extend(dismissed.map(|window| (actor.clone(), window)));
        if let Some(record) = &record {
            let number = number.unwrap_or(*last_number + 1);
            *last_number = number.max(*last_number);
            numbers.insert(actor.clone(), number);
            records.insert(number, (actor.clone(), record.clone()));
        }
        Reading { applied, now, record, dismissed, is_leased: owner.is_some(), has_followers }
    }
}

#[async_trait]
impl RecordStore for MemoryRecords {
    async fn change(&self, actor: &ActorId, change: &Change) -> StoreResult<Reading> {
        Ok(self.edit(actor, |record, dismissed, context| {
            let applied = apply(record, change, context);
            if applied {
                *dismissed = dismissal(*dismissed, change, record.as_ref());
            }
            applied
        }))
    }

    async fn scan_records(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)> {
        let table = self.table.lock();
        let mut rest = table.records.range(cursor.position..);
        let actors = rest.by_ref().take(SCAN_BATCH).map(|(_, (actor, _))| actor.clone()).collect();
        Ok((actors, rest.next().map(|(&position, _)| Cursor { shard: 0, position })))
    }
}
