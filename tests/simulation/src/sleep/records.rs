//! The records as one replica reaches them, with the sabotages that concern them.

use async_trait::async_trait;
use rouse_core::{
    lease::{Cursor, StoreResult},
    record::{Change, MemoryRecords, Reading, Record, RecordStore},
};
use rouse_proto::ActorId;

use crate::{server::now, store::Link, world::Sabotage};

#[async_trait]
impl RecordStore for Link {
    async fn change(&self, actor: &ActorId, change: &Change) -> StoreResult<Reading> {
        let (actor, change) = (actor.clone(), change.clone());
        self.ask(move |server, link| apply(&server.records, &actor, &change, link.world.sabotage))
            .await
    }

    async fn scan_records(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)> {
        self.ask(move |server, _| now(server.records.scan_records(cursor))).await
    }
}

fn apply(
    records: &MemoryRecords,
    actor: &ActorId,
    change: &Change,
    sabotage: Option<Sabotage>,
) -> Reading {
    let before = now(records.change(actor, &Change::Read));
    let amend = |amend: &dyn Fn(&mut Record)| {
        records.edit(actor, |record, _, _| record.as_mut().map(amend).is_some())
    };
    if sabotage == Some(Sabotage::RouteToHalfStopped) && matches!(change, Change::Touch { .. }) {
        amend(&|record| record.stopping_since.take_if(|_| !before.is_leased).map_or((), drop));
    }
    let reading = now(records.change(actor, change));
    match (sabotage, change, before.record) {
        (Some(Sabotage::NoFence), Change::Touch { .. }, Some(before)) => {
            amend(&|record| *record = before.clone());
            reading
        }
        (Some(Sabotage::UncheckedCommit), &Change::Commit { token, .. }, _) => amend(&|record| {
            (record.drain, record.stopping_since, record.token) = (None, Some(reading.now), token);
        }),
        (Some(Sabotage::MissingIsIdle), Change::Seen { .. }, None) => {
            amend(&|record| (record.used_at, record.adopted_until) = (0, 0))
        }
        _ => reading,
    }
}
