//! Records for a single replica.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use rouse_proto::ActorId;

use super::{
    record::{Change, Reading, Record, RecordStore, millis},
    rules::{Circumstances, apply},
};
use crate::lease::{Cursor, StoreResult, memory::MemoryStore};

const SCAN_BATCH: usize = 500;

pub struct MemoryRecords {
    leases: Arc<MemoryStore>,
    table: Mutex<Table>,
}

/// Records are numbered, so that a scan can go on where it left off.
#[derive(Default)]
struct Table {
    numbers: HashMap<ActorId, u64>,
    records: BTreeMap<u64, (ActorId, Record)>,
    last_number: u64,
}

impl MemoryRecords {
    pub fn beside(leases: Arc<MemoryStore>) -> Self {
        Self { leases, table: Mutex::default() }
    }

    /// Runs `change` on the actor's record. It returns whether it applied.
    pub fn edit(
        &self,
        actor: &ActorId,
        change: impl FnOnce(&mut Option<Record>, Circumstances) -> bool,
    ) -> Reading {
        let Table { numbers, records, last_number } = &mut *self.table.lock();
        let (now, (owner, has_followers)) = (self.leases.clock_millis(), self.leases.party(actor));
        let number = numbers.remove(actor);
        let mut record = number.and_then(|number| Some(records.remove(&number)?.1));
        let intact_for = millis(self.leases.age());
        let applied =
            change(&mut record, Circumstances { now, owner: owner.as_deref(), intact_for });
        if let Some(record) = &record {
            let number = number.unwrap_or(*last_number + 1);
            *last_number = number.max(*last_number);
            numbers.insert(actor.clone(), number);
            records.insert(number, (actor.clone(), record.clone()));
        }
        Reading { applied, now, record, is_leased: owner.is_some(), has_followers }
    }
}

#[async_trait]
impl RecordStore for MemoryRecords {
    async fn change(&self, actor: &ActorId, change: &Change) -> StoreResult<Reading> {
        Ok(self.edit(actor, |record, circumstances| apply(record, change, circumstances)))
    }

    async fn scan_records(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)> {
        let table = self.table.lock();
        let mut rest = table.records.range(cursor.position..);
        let actors = rest.by_ref().take(SCAN_BATCH).map(|(_, (actor, _))| actor.clone()).collect();
        Ok((actors, rest.next().map(|(&position, _)| Cursor { shard: 0, position })))
    }
}
