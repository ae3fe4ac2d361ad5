//! This module finds the server that owns an actor's keys, and follows a cluster's redirects. The
//! store sends every command through it, and it keeps a [`Node`] for each server. A standalone
//! server is treated as a cluster whose one shard never moves.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::select_ok;
use parking_lot::Mutex;
use redis::{RedisResult, Value, cmd, from_redis_value_ref};
use rouse_core::lease::{StoreError, StoreResult};
use rouse_proto::ActorId;
use rouse_system::HostPort;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tracing::warn;

use super::{
    connection::ServerConnection,
    node::Node,
    replies::{REPLY_TIMEOUT, at},
    settings::ValkeySettings,
};

const SLOTS: u16 = 16_384;
const MOST_REDIRECTS: usize = 3;
/// How long a node that the slot map does not list is kept after the last redirect to it.
const UNLISTED_NODE_KEPT: Duration = Duration::from_secs(60);
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const LEAST_REFRESH_INTERVAL: Duration = Duration::from_millis(100);

struct Shard {
    slots: RangeInclusive<u16>,
    primary: HostPort,
    replicas: Vec<HostPort>,
}

/// The cluster's shards, or the reason why they are unknown. It is `None` until the first request
/// for them has ended.
type SlotMap = Option<StoreResult<Vec<Shard>>>;

/// The known servers, and the map that says which of them serves each slot.
pub struct Topology {
    settings: Arc<ValkeySettings>,
    nodes: Mutex<BTreeMap<HostPort, Arc<Node>>>,
    map: watch::Sender<SlotMap>,
    /// The signal that a command has failed, which makes the map be refreshed early.
    map_in_doubt: Arc<Notify>,
}

impl Topology {
    /// Starts connecting to the seed nodes. For a cluster, it also starts the task that refreshes
    /// the slot map for as long as the topology lives.
    pub fn start(settings: ValkeySettings) -> Arc<Self> {
        let whole = |primary| Shard { slots: 0..=SLOTS - 1, primary, replicas: Vec::new() };
        let seeds = settings.seeds.iter().cloned();
        let map = (!settings.cluster).then(|| Ok(seeds.map(whole).collect()));
        let this = Arc::new(Self {
            settings: Arc::new(settings),
            nodes: Mutex::default(),
            map: watch::Sender::new(map),
            map_in_doubt: Arc::default(),
        });
        for seed in &this.settings.seeds {
            this.node(seed);
        }
        if this.settings.cluster {
            tokio::spawn(keep_map_fresh(Arc::downgrade(&this), this.map_in_doubt.clone()));
        }
        this
    }

    /// Runs `operation` on the server that has the actor's keys, and again after a `MOVED` or `ASK`
    /// redirect. The operation's second argument says that `ASKING` must be sent first.
    pub async fn on_owner<T, F>(
        &self,
        actor: &ActorId,
        operation: impl Fn(Arc<ServerConnection>, bool) -> F,
    ) -> StoreResult<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let slot = crc16::State::<crc16::XMODEM>::calculate(actor.as_str().as_bytes()) % SLOTS;
        let owner = |shards: &[Shard]| {
            Some(shards.iter().find(|s| s.slots.contains(&slot))?.primary.clone())
        };
        let unowned = || StoreError(format!("no Valkey node serves slot {slot}"));
        let (mut peer, mut asking) = (self.read_map(owner).await?.ok_or_else(unowned)?, false);

        for _ in 0..MOST_REDIRECTS {
            let connection = self.node(&peer).connection().await;
            let connection = connection.inspect_err(|_| self.map_in_doubt.notify_one())?;
            let error = match operation(connection.clone(), asking).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            self.map_in_doubt.notify_one();
            let redirect = error.redirect_node().filter(|_| self.settings.cluster);
            let Some((host, port)) = redirect.and_then(|(address, _)| address.rsplit_once(':'))
            else {
                return Err(connection.explain(&error));
            };
            peer =
                announced(host, port.parse().map_err(|_| connection.explain(&error))?, &connection);
            self.node(&peer).note_redirect();
            asking = error.code() == Some("ASK");
        }
        Err(StoreError(format!("Valkey's nodes disagree on who serves slot {slot}")))
    }

    /// Returns the connection to the primary with this index, in order of address, or `None` past
    /// the last primary.
    pub async fn shard(&self, index: usize) -> StoreResult<Option<Arc<ServerConnection>>> {
        match self.read_map(|shards| primaries(shards).into_iter().nth(index)).await? {
            Some(peer) => self.node(&peer).connection().await.map(Some),
            None => Ok(None),
        }
    }

    /// Fails with the reason unless every primary is connected and can store leases. It sends no
    /// command, and does not wait.
    pub fn health(&self) -> StoreResult<()> {
        self.current_map(primaries)?.iter().try_for_each(|peer| self.node(peer).current()?.health())
    }

    /// Calls `read` with the shards, after waiting for the first slot map if there is none yet.
    async fn read_map<T>(&self, read: impl FnOnce(&[Shard]) -> T) -> StoreResult<T> {
        if self.map.borrow().is_none() {
            let _ =
                timeout(2 * REPLY_TIMEOUT, self.map.subscribe().wait_for(Option::is_some)).await;
        }
        self.current_map(read)
    }

    fn current_map<T>(&self, read: impl FnOnce(&[Shard]) -> T) -> StoreResult<T> {
        match &*self.map.borrow() {
            Some(Ok(shards)) => Ok(read(shards)),
            Some(Err(error)) => Err(error.clone()),
            None => Err(StoreError("no Valkey node has answered yet".into())),
        }
    }

    /// Returns the node for an address, and starts one if the address is new.
    fn node(&self, peer: &HostPort) -> Arc<Node> {
        let start = || Node::start(self.settings.clone(), peer.clone());
        self.nodes.lock().entry(peer.clone()).or_insert_with(start).clone()
    }

    /// Asks the nodes for the slot map, 20 ms apart, and takes the first good answer. If none
    /// answers, the last good map stays in use.
    async fn refresh_map(&self) {
        let mut nodes: Vec<_> = self.nodes.lock().values().cloned().collect();
        // The order is random, so that a node that is cut off from the others is not the only one
        // ever heard.
        fastrand::shuffle(&mut nodes);
        let asked = nodes.into_iter().enumerate().map(|(turn, node)| {
            Box::pin(async move {
                sleep(Duration::from_millis(20) * turn as u32).await;
                ask_for_shards(&*node.connection().await?).await
            })
        });
        match select_ok(asked).await {
            Ok((shards, _)) => {
                let members = shards.iter().flat_map(|s| s.replicas.iter().chain([&s.primary]));
                let known: BTreeSet<_> = members.chain(&self.settings.seeds).collect();
                known.iter().for_each(|peer| drop(self.node(peer)));
                // The map does not list a node while its first slot is on the way to it.
                self.nodes.lock().retain(|peer, node| {
                    known.contains(peer) || node.was_redirected_to_within(UNLISTED_NODE_KEPT)
                });
                self.map.send_replace(Some(Ok(shards)));
            }
            Err(error) => {
                warn!(cause = error.0, "cannot read the cluster's slots");
                if self.current_map(|_| ()).is_err() {
                    self.map.send_replace(Some(Err(error)));
                }
            }
        }
    }
}

async fn keep_map_fresh(topology: Weak<Topology>, in_doubt: Arc<Notify>) {
    while let Some(topology) = topology.upgrade() {
        topology.refresh_map().await;
        drop(topology);
        sleep(LEAST_REFRESH_INTERVAL).await;
        let _ = timeout(REFRESH_INTERVAL, in_doubt.notified()).await;
    }
}

fn primaries(shards: &[Shard]) -> BTreeSet<HostPort> {
    shards.iter().map(|shard| shard.primary.clone()).collect()
}

/// Returns the address that a node has announced. A node that does not know its own host announces
/// an empty one, which stands for the host that was dialled.
fn announced(host: &str, port: u16, from: &ServerConnection) -> HostPort {
    let host = if host.is_empty() { &from.peer.host } else { host };
    HostPort { host: host.to_owned(), port }
}

async fn ask_for_shards(connection: &ServerConnection) -> StoreResult<Vec<Shard>> {
    let mut command = cmd("CLUSTER");
    command.arg("SLOTS");
    let rows: Vec<Value> =
        connection.query(command, false).await.map_err(|error| connection.explain(&error))?;
    let member = |value: &Value| {
        let [host, port, ..] = value.as_sequence()? else { return None };
        let host: Option<String> = from_redis_value_ref(host).ok()?;
        Some(announced(&host.unwrap_or_default(), from_redis_value_ref(port).ok()?, connection))
    };
    let shard = |row: &Value| {
        let [first, last, primary, replicas @ ..] = row.as_sequence()? else { return None };
        Some(Shard {
            slots: from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?,
            primary: member(primary)?,
            replicas: replicas.iter().filter_map(member).collect(),
        })
    };
    let shards: Vec<_> = rows.iter().filter_map(shard).collect();
    if shards.is_empty() {
        return Err(at(&connection.peer, "its cluster has no slots assigned"));
    }
    Ok(shards)
}
