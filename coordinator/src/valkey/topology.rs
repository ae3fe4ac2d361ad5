//! Which server owns an actor's keys. A standalone server is a cluster whose one shard never moves.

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
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tracing::warn;

use super::{
    link::Link,
    node::Node,
    replies::{REPLY_TIMEOUT, at},
    settings::ValkeySettings,
};
use crate::net::HostPort;

const SLOTS: u16 = 16_384;
const MOST_REDIRECTS: usize = 3;
const UNLISTED_NODE_KEPT: Duration = Duration::from_secs(60);
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const LEAST_REFRESH_INTERVAL: Duration = Duration::from_millis(100);

struct Shard {
    slots: RangeInclusive<u16>,
    primary: HostPort,
    replicas: Vec<HostPort>,
}

/// `None` until the cluster has first been asked.
type SlotMap = Option<StoreResult<Vec<Shard>>>;

pub struct Topology {
    settings: Arc<ValkeySettings>,
    nodes: Mutex<BTreeMap<HostPort, Arc<Node>>>,
    map: watch::Sender<SlotMap>,
    map_in_doubt: Arc<Notify>,
}

impl Topology {
    pub fn start(settings: ValkeySettings) -> Arc<Self> {
        let whole = |primary: &HostPort| Shard {
            slots: 0..=SLOTS - 1,
            primary: primary.clone(),
            replicas: Vec::new(),
        };
        let map = (!settings.cluster).then(|| Ok(settings.seeds.iter().map(whole).collect()));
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

    /// Runs `operation` where the actor's keys are. Its flag says that ASKING must go first.
    pub async fn on_owner<T, F>(
        &self,
        actor: &ActorId,
        operation: impl Fn(Arc<Link>, bool) -> F,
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
            let link =
                self.node(&peer).link().await.inspect_err(|_| self.map_in_doubt.notify_one())?;
            let error = match operation(link.clone(), asking).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            self.map_in_doubt.notify_one();
            let redirect = error.redirect_node().filter(|_| self.settings.cluster);
            let Some((host, port)) = redirect.and_then(|(address, _)| address.rsplit_once(':'))
            else {
                return Err(link.explain(&error));
            };
            peer = announced(host, port.parse().map_err(|_| link.explain(&error))?, &link);
            self.node(&peer).note_redirect();
            asking = error.code() == Some("ASK");
        }
        Err(StoreError(format!("Valkey's nodes disagree on who serves slot {slot}")))
    }

    /// The link to the nth primary; `None` past the last.
    pub async fn shard(&self, index: usize) -> StoreResult<Option<Arc<Link>>> {
        match self.read_map(|shards| primaries(shards).into_iter().nth(index)).await? {
            Some(peer) => self.node(&peer).link().await.map(Some),
            None => Ok(None),
        }
    }

    pub fn health(&self) -> StoreResult<()> {
        self.current_map(primaries)?.iter().try_for_each(|peer| self.node(peer).current()?.health())
    }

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

    fn node(&self, peer: &HostPort) -> Arc<Node> {
        let mut nodes = self.nodes.lock();
        if let Some(node) = nodes.get(peer) {
            return node.clone();
        }
        nodes
            .entry(peer.clone())
            .or_insert(Node::start(self.settings.clone(), peer.clone()))
            .clone()
    }

    async fn refresh_map(&self) {
        let mut nodes: Vec<_> = self.nodes.lock().values().cloned().collect();
        // A node that is cut off from the others must not be the only one ever heard.
        fastrand::shuffle(&mut nodes);
        let asked = nodes.into_iter().enumerate().map(|(turn, node)| {
            Box::pin(async move {
                sleep(Duration::from_millis(20) * turn as u32).await;
                ask_for_shards(&*node.link().await?).await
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

fn primaries(shards: &[Shard]) -> Vec<HostPort> {
    let mut primaries: Vec<_> = shards.iter().map(|shard| shard.primary.clone()).collect();
    primaries.sort_unstable();
    primaries.dedup();
    primaries
}

/// A node that does not know its own address announces none, meaning the one that was dialled.
fn announced(host: &str, port: u16, from: &Link) -> HostPort {
    let host = if host.is_empty() { &from.peer.host } else { host };
    HostPort { host: host.to_owned(), port }
}

async fn ask_for_shards(link: &Link) -> StoreResult<Vec<Shard>> {
    let mut command = cmd("CLUSTER");
    command.arg("SLOTS");
    let rows: Vec<Value> =
        link.query(command, false).await.map_err(|error| link.explain(&error))?;
    let member = |value: &Value| {
        let [host, port, ..] = value.as_sequence()? else { return None };
        let host: Option<String> = from_redis_value_ref(host).ok()?;
        Some(announced(&host.unwrap_or_default(), from_redis_value_ref(port).ok()?, link))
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
        return Err(at(&link.peer, "its cluster has no slots assigned"));
    }
    Ok(shards)
}
