//! This crate keeps leases, records and history in Valkey, so that replicas can share them.
//! [`ValkeyStore`] implements the core's store traits, and the `rouse` binary gives it to the core.
//!
//! The rules are in the Lua scripts. The rest finds the right server and stays connected to it:
//! `topology` maps an actor to a `node`, which keeps a `connection` open. The redis crate's
//! reconnecting clients will not do, because presence needs to know the moment that a subscription
//! is lost, and which server ran each script.

#![warn(missing_docs)]

mod connection;
mod node;
mod records;
mod replies;
mod script;
mod server_check;
mod settings;
mod subscriptions;
mod topology;

use std::sync::Arc;

use async_trait::async_trait;
use redis::cmd;
use rouse_core::lease::{
    Acquisition, Channel, Cursor, Lease, LeaseClaim, LeaseStore, LeaseVersion, Notice, Purpose,
    StoreResult, Subscription,
};
use rouse_proto::{ActorId, Reason, timing::ms};
use serde::Deserialize;

use self::{
    script::{KEY_START, Script, name_for},
    topology::Topology,
};
pub use self::{server_check::ServerInfo, settings::ValkeySettings};

static LEASE: Script = Script::new(include_str!("lease.lua"), &["lease"]);

/// The `purpose` that is stored in a lease which was taken for a suspend.
const SLEEP: &str = "sleep";
const KEYS_PER_SCAN: usize = 500;

/// The store of leases, records and history, on a standalone Valkey server or a cluster.
pub struct ValkeyStore {
    topology: Arc<Topology>,
}

/// The fields of a stored lease that readers use. Any may be missing from a value that Rouse did
/// not write.
#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredLease {
    node: Option<String>,
    token: String,
    since_ms: Option<u64>,
    attempts: u32,
    obstacle: String,
    purpose: String,
}

impl ValkeyStore {
    /// Returns a store that connects in the background, and keeps trying for as long as it lives.
    /// It must be called on a Tokio runtime.
    pub fn connect(settings: ValkeySettings) -> Self {
        Self { topology: Topology::start(settings) }
    }

    /// Returns each primary's reply to `INFO`, or the reason why it gave none. Fails if any primary
    /// cannot be reached.
    pub async fn servers(&self) -> StoreResult<Vec<Result<ServerInfo, String>>> {
        let mut servers = Vec::new();
        while let Some(connection) = self.topology.shard(servers.len()).await? {
            servers.push(connection.server.clone());
        }
        Ok(servers)
    }

    /// Runs an operation of `lease.lua` that takes the claim's owner and TTL before `rest`.
    async fn run_as_owner(
        &self,
        operation: &str,
        claim: &LeaseClaim,
        rest: &[&[u8]],
    ) -> StoreResult<u64> {
        let ttl = claim.ttl.as_millis().to_string();
        let first = [operation.as_bytes(), claim.owner.as_bytes(), ttl.as_bytes()];
        LEASE.run(&self.topology, &claim.actor, &[&first, rest].concat()).await
    }

    /// Scans one batch of keys, and returns the actors that have a key of this kind, with the
    /// cursor of the next batch. The primaries are scanned in turn, and the cursor is `None` past
    /// the last.
    async fn scan_keys(
        &self,
        kind: &str,
        cursor: Cursor,
    ) -> StoreResult<(Vec<ActorId>, Option<Cursor>)> {
        let Some(connection) = self.topology.shard(cursor.shard).await? else {
            return Ok((Vec::new(), None));
        };
        let (mut scan, end) = (cmd("SCAN"), format!("}}:{kind}"));
        scan.arg(cursor.position).arg("MATCH").arg(format!("{KEY_START}*{end}"));
        scan.arg("COUNT").arg(KEYS_PER_SCAN);
        let (position, keys): (u64, Vec<Vec<u8>>) =
            connection.query(scan, false).await.map_err(|error| connection.explain(&error))?;

        let actor = |key: &Vec<u8>| {
            str::from_utf8(key).ok()?.strip_prefix(KEY_START)?.strip_suffix(&end)?.parse().ok()
        };
        let next = Cursor { shard: cursor.shard + usize::from(position == 0), position };
        Ok((keys.iter().filter_map(actor).collect(), Some(next)))
    }
}

fn stored_purpose(claim: &LeaseClaim) -> &'static [u8] {
    if claim.purpose == Purpose::Sleep { SLEEP.as_bytes() } else { b"" }
}

#[async_trait]
impl LeaseStore for ValkeyStore {
    async fn subscribe(&self, actor: &ActorId, channel: Channel) -> StoreResult<Subscription> {
        let name = match channel {
            Channel::Notices => name_for(actor, "notices"),
            Channel::Presence(owner) => name_for(actor, &format!("presence:{owner}")),
        };
        self.topology
            .on_owner(actor, |connection, _| connection.subscriptions.clone().add(name.clone()))
            .await
    }

    async fn acquire(
        &self,
        claim: &LeaseClaim,
        replacing: Option<&LeaseVersion>,
    ) -> StoreResult<bool> {
        let replacing = replacing.map_or(&[][..], |version| &version.0);
        let rest = [claim.node.as_bytes(), replacing, stored_purpose(claim)];
        Ok(self.run_as_owner("acquire", claim, &rest).await? == 1)
    }

    async fn acquire_and_begin(&self, claim: &LeaseClaim, floor: u64) -> StoreResult<Acquisition> {
        let floor = floor.to_string();
        let rest = [claim.node.as_bytes(), floor.as_bytes(), stored_purpose(claim)];
        Ok(match self.run_as_owner("begin", claim, &rest).await? {
            0 => Acquisition::Refused,
            1 => Acquisition::Granted,
            token => Acquisition::GrantedWithToken(token),
        })
    }

    async fn renew(&self, claim: &LeaseClaim, obstacle: Reason) -> StoreResult<bool> {
        Ok(self.run_as_owner("renew", claim, &[obstacle.name().as_bytes()]).await? == 1)
    }

    async fn begin_attempt(&self, claim: &LeaseClaim, floor: u64) -> StoreResult<Option<u64>> {
        let token = self.run_as_owner("attempt", claim, &[floor.to_string().as_bytes()]).await?;
        Ok((token != 0).then_some(token))
    }

    async fn release(&self, claim: &LeaseClaim, notice: Notice) -> StoreResult<bool> {
        Ok(self.run_as_owner("release", claim, &[notice.to_string().as_bytes()]).await? == 1)
    }

    async fn reclaim(&self, actor: &ActorId, version: &LeaseVersion) -> StoreResult<bool> {
        LEASE.run(&self.topology, actor, &[b"reclaim", &version.0]).await
    }

    async fn read(&self, actor: &ActorId) -> StoreResult<Option<Lease>> {
        let reply: Option<(Vec<u8>, u64, bool, u64)> =
            LEASE.run(&self.topology, actor, &[b"read"]).await?;
        Ok(reply.map(|(raw, left_ms, holder_absent, now_ms)| {
            let stored: StoredLease = serde_json::from_slice(&raw).unwrap_or_default();
            let obstacle =
                Reason::from_name(&stored.obstacle).filter(|reason| reason.is_transient());
            Lease {
                node: stored.node.unwrap_or_else(|| "unknown".into()),
                purpose: if stored.purpose == SLEEP { Purpose::Sleep } else { Purpose::Wake },
                token: stored.token.parse::<i64>().map_or(0, |token| token.max(0) as u64),
                attempts: stored.attempts,
                obstacle: obstacle.unwrap_or(Reason::ResumeInProgress),
                age: ms(stored.since_ms.map_or(0, |since_ms| now_ms.saturating_sub(since_ms))),
                time_left: ms(left_ms),
                holder_absent,
                version: LeaseVersion(raw),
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
