//! Leases and records in Valkey. The rules are in Lua; the rest finds the right server and stays
//! connected to it. The redis crate's reconnecting clients will not do, because presence needs
//! to know the moment that a subscription is lost, and which server ran each script.

mod fitness;
mod link;
mod node;
mod records;
mod replies;
mod script;
mod settings;
mod subscriptions;
mod topology;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use redis::{FromRedisValue, cmd};
use rouse_core::lease::{
    Channel, Claim, Cursor, Lease, LeaseStore, Notice, Purpose, StoreResult, Subscription, Version,
};
use rouse_proto::{ActorId, Reason};
use serde::Deserialize;

pub use self::{fitness::ServerInfo, settings::ValkeySettings};
use self::{
    script::{KEY_START, Script, name_for},
    topology::Topology,
};

static LEASE: Script = Script::new(include_str!("lease.lua"), &["lease"]);

const SLEEP: &str = "sleep";
const KEYS_PER_SCAN: usize = 500;

pub struct ValkeyStore {
    topology: Arc<Topology>,
}

/// The fields that readers use. Any may be missing from a value that Rouse did not write.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    node: Option<String>,
    token: String,
    since_ms: Option<u64>,
    attempts: u32,
    obstacle: String,
    purpose: String,
}

impl ValkeyStore {
    /// Connects in the background, and keeps trying for as long as the store lives.
    pub fn connect(settings: ValkeySettings) -> Self {
        Self { topology: Topology::start(settings) }
    }

    /// What each primary says of itself, or why it does not say.
    pub async fn servers(&self) -> StoreResult<Vec<Result<ServerInfo, String>>> {
        let mut servers = Vec::new();
        while let Some(link) = self.topology.shard(servers.len()).await? {
            servers.push(link.server.clone());
        }
        Ok(servers)
    }

    async fn run<T: FromRedisValue>(&self, actor: &ActorId, arguments: &[&[u8]]) -> StoreResult<T> {
        LEASE.run(&self.topology, actor, arguments).await
    }

    async fn run_as_owner(
        &self,
        operation: &str,
        claim: &Claim,
        rest: &[&[u8]],
    ) -> StoreResult<u64> {
        let ttl = claim.ttl.as_millis().to_string();
        let first = [operation.as_bytes(), claim.owner.as_bytes(), ttl.as_bytes()];
        self.run(&claim.actor, &[&first, rest].concat()).await
    }

    /// A batch of the actors that have a key of this kind.
    async fn scan_keys(
        &self,
        kind: &str,
        cursor: Cursor,
    ) -> StoreResult<(Vec<ActorId>, Option<Cursor>)> {
        let Some(link) = self.topology.shard(cursor.shard).await? else {
            return Ok((Vec::new(), None));
        };
        let (mut scan, end) = (cmd("SCAN"), format!("}}:{kind}"));
        scan.arg(cursor.position).arg("MATCH").arg(format!("{KEY_START}*{end}"));
        scan.arg("COUNT").arg(KEYS_PER_SCAN);
        let (position, keys): (u64, Vec<Vec<u8>>) =
            link.query(scan, false).await.map_err(|error| link.explain(&error))?;

        let actor = |key: &Vec<u8>| {
            str::from_utf8(key).ok()?.strip_prefix(KEY_START)?.strip_suffix(&end)?.parse().ok()
        };
        let next = Cursor { shard: cursor.shard + usize::from(position == 0), position };
        Ok((keys.iter().filter_map(actor).collect(), Some(next)))
    }
}

#[async_trait]
impl LeaseStore for ValkeyStore {
    async fn subscribe(&self, actor: &ActorId, channel: Channel) -> StoreResult<Subscription> {
        let name = match channel {
            Channel::Notices => name_for(actor, "notices"),
            Channel::Presence(owner) => name_for(actor, &format!("presence:{owner}")),
        };
        self.topology.on_owner(actor, |link, _| link.subscriptions.clone().add(name.clone())).await
    }

    async fn acquire(&self, claim: &Claim, replacing: Option<&Version>) -> StoreResult<bool> {
        let replacing = replacing.map_or(&[][..], |version| &version.0);
        let purpose = if claim.purpose == Purpose::Sleep { SLEEP } else { "" };
        let rest = [claim.node.as_bytes(), replacing, purpose.as_bytes()];
        Ok(self.run_as_owner("acquire", claim, &rest).await? == 1)
    }

    async fn renew(&self, claim: &Claim, obstacle: Reason) -> StoreResult<bool> {
        Ok(self.run_as_owner("renew", claim, &[obstacle.name().as_bytes()]).await? == 1)
    }

    async fn begin_attempt(&self, claim: &Claim, floor: u64) -> StoreResult<Option<u64>> {
        let token = self.run_as_owner("attempt", claim, &[floor.to_string().as_bytes()]).await?;
        Ok((token != 0).then_some(token))
    }

    async fn release(&self, claim: &Claim, notice: Notice) -> StoreResult<bool> {
        Ok(self.run_as_owner("release", claim, &[notice.to_string().as_bytes()]).await? == 1)
    }

    async fn reclaim(&self, actor: &ActorId, version: &Version) -> StoreResult<bool> {
        self.run(actor, &[b"reclaim", &version.0]).await
    }

    async fn read(&self, actor: &ActorId) -> StoreResult<Option<Lease>> {
        let reply: Option<(Vec<u8>, u64, bool, u64)> = self.run(actor, &[b"read"]).await?;
        Ok(reply.map(|(raw, left_ms, holder_absent, now_ms)| {
            let stored: Stored = serde_json::from_slice(&raw).unwrap_or_default();
            let obstacle =
                Reason::from_name(&stored.obstacle).filter(|reason| reason.is_transient());
            Lease {
                node: stored.node.unwrap_or_else(|| "unknown".into()),
                purpose: if stored.purpose == SLEEP { Purpose::Sleep } else { Purpose::Wake },
                token: stored.token.parse::<i64>().map_or(0, |token| token.max(0) as u64),
                attempts: stored.attempts,
                obstacle: obstacle.unwrap_or(Reason::ResumeInProgress),
                age: Duration::from_millis(
                    now_ms.saturating_sub(stored.since_ms.unwrap_or(now_ms)),
                ),
                time_left: Duration::from_millis(left_ms),
                holder_absent,
                version: Version(raw),
            }
        }))
    }

    async fn scan(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)> {
        self.scan_keys("lease", cursor).await
    }

    fn health(&self) -> StoreResult<()> {
        self.topology.health()
    }
}
