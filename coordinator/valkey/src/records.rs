//! This module stores what sleep keeps in Valkey: each awake actor's record, and each actor's
//! history. It implements the core's `RecordStore` and `HistoryStore` by running `record.lua` and
//! `history.lua`.

use async_trait::async_trait;
use rouse_core::{
    history::{HistoryEntry, HistoryStore, KEPT_FOR, MOST_KEPT},
    lease::{Cursor, StoreError, StoreResult},
    record::{Change, Reading, RecordStore},
};
use rouse_proto::ActorId;

use super::{ValkeyStore, script::Script};

static RECORD: Script = Script::new(include_str!("record.lua"), &["awake", "lease", "dismissed"]);
static HISTORY: Script = Script::new(include_str!("history.lua"), &["history"]);

fn to_json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("it has only strings and numbers")
}

#[async_trait]
impl RecordStore for ValkeyStore {
    async fn change(&self, actor: &ActorId, change: &Change) -> StoreResult<Reading> {
        let (applied, now, json, dismissed, is_leased, followers): (
            _,
            _,
            Option<Vec<u8>>,
            _,
            _,
            u64,
        ) = RECORD.run(&self.topology, actor, &[&to_json(change)]).await?;
        let record = json.map(|json| serde_json::from_slice(&json)).transpose();
        let record = record
            .map_err(|error| StoreError(format!("the record of {actor} is not valid: {error}")))?;
        Ok(Reading { applied, now, record, dismissed, is_leased, has_followers: followers > 0 })
    }

    async fn scan_records(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)> {
        self.scan_keys("awake", cursor).await
    }
}

#[async_trait]
impl HistoryStore for ValkeyStore {
    async fn add(&self, actor: &ActorId, entry: &HistoryEntry) -> StoreResult<()> {
        let [most, ttl] = [MOST_KEPT.to_string(), KEPT_FOR.as_millis().to_string()];
        let arguments = [&to_json(entry), most.as_bytes(), ttl.as_bytes()];
        HISTORY.run(&self.topology, actor, &arguments).await
    }

    async fn history(&self, actor: &ActorId) -> StoreResult<Vec<HistoryEntry>> {
        let lines: Vec<Vec<u8>> = HISTORY.run(&self.topology, actor, &[]).await?;
        Ok(lines.iter().flat_map(|line| serde_json::from_slice(line)).collect())
    }

    async fn scan_histories(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)> {
        self.scan_keys("history", cursor).await
    }
}
