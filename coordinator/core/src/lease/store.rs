//! What a lease store does, and the values that it deals in.

use std::{fmt, time::Duration};

use async_trait::async_trait;
use rouse_proto::{ActorId, Reason};
use tokio::sync::mpsc;

/// How long a holder must stay absent, with its lease unrenewed, before it is passed.
/// A live holder whose connection broke is back well within it.
pub const ABSENCE_GRACE: Duration = Duration::from_millis(100);

/// Notices that a slow follower may have waiting. Its polling covers any beyond.
pub const NOTICE_BACKLOG: usize = 8;

/// One bid for a lease. The owner is random and never reused, so node ids need not be unique.
#[derive(Clone, Debug)]
pub struct Claim {
    pub actor: ActorId,
    pub owner: String,
    pub node: String,
    pub ttl: Duration,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Wake,
    Sleep,
}

impl Claim {
    pub fn new(actor: ActorId, node: &str, ttl: Duration, rng: &mut fastrand::Rng) -> Self {
        let owner = format!("{:032x}", rng.u128(..));
        Self { actor, owner, node: node.to_owned(), ttl, purpose: Purpose::Wake }
    }
}

pub fn renewal_period(ttl: Duration) -> Duration {
    ttl / 4
}

/// A lease as it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub node: String,
    pub purpose: Purpose,
    pub token: u64,
    pub attempts: u32,
    pub obstacle: Reason,
    pub age: Duration,
    pub time_left: Duration,
    /// The holder has no presence on the server where it last had one.
    pub holder_absent: bool,
    pub version: Version,
}

/// Changes whenever the holder touches its lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version(pub Vec<u8>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Channel {
    /// What the holder tells its followers.
    Notices,
    /// Carries nothing. That this owner is subscribed shows that it is alive.
    Presence(String),
}

/// Never an address: it could have changed hands by the time that it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The actor runs and has passed the ready check.
    Done,
    /// The lease is free, and the actor may still be asleep.
    Released,
    /// An obstacle if the reason is transient; otherwise the resume has failed.
    Reason(Reason),
}

impl Notice {
    /// A message from a later release reads as `Released`, which makes the follower look for itself.
    pub fn parse(message: &str) -> Self {
        match message {
            "done" => Self::Done,
            other => Reason::from_name(other).map_or(Self::Released, Self::Reason),
        }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Done => "done",
            Self::Released => "released",
            Self::Reason(reason) => reason.name(),
        })
    }
}

/// Dropping it unsubscribes.
pub struct Subscription {
    notices: mpsc::Receiver<Notice>,
    _guard: Box<dyn Send + Sync>,
}

impl Subscription {
    pub fn new(notices: mpsc::Receiver<Notice>, guard: impl Send + Sync + 'static) -> Self {
        Self { notices, _guard: Box::new(guard) }
    }

    /// `None` once the store has lost the subscription.
    pub async fn next(&mut self) -> Option<Notice> {
        self.notices.recv().await
    }
}

/// The operation may have taken effect all the same. Never holds a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);

pub type StoreResult<T> = Result<T, StoreError>;

/// A place in a walk over all leases. The default is the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub shard: usize,
    pub position: u64,
}

/// Each operation is atomic. Those that take a claim act only while it owns the lease.
#[async_trait]
pub trait LeaseStore: Send + Sync {
    async fn subscribe(&self, actor: &ActorId, channel: Channel) -> StoreResult<Subscription>;

    /// Takes the lease if it is free, or is still at version `replacing` with its holder absent.
    async fn acquire(&self, claim: &Claim, replacing: Option<&Version>) -> StoreResult<bool>;

    /// Extends the lease, and tells followers if the obstacle has changed. `false` if it is lost.
    async fn renew(&self, claim: &Claim, obstacle: Reason) -> StoreResult<bool>;

    /// Mints a fencing token above the lease's last and above `floor`. `None` if it is lost.
    async fn begin_attempt(&self, claim: &Claim, floor: u64) -> StoreResult<Option<u64>>;

    async fn release(&self, claim: &Claim, notice: Notice) -> StoreResult<bool>;

    /// Frees a lease that is still at `version` with its holder absent.
    async fn reclaim(&self, actor: &ActorId, version: &Version) -> StoreResult<bool>;

    async fn read(&self, actor: &ActorId) -> StoreResult<Option<Lease>>;

    /// A small batch of leased actors, and where to go on. An actor may come up twice.
    async fn scan(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)>;

    /// Why the store is known to be unusable, if it is. Does no I/O.
    fn health(&self) -> StoreResult<()>;
}

/// The leases in one batch of a scan.
pub async fn read_batch(
    store: &dyn LeaseStore,
    cursor: Cursor,
) -> StoreResult<(Vec<(ActorId, Lease)>, Option<Cursor>)> {
    let (actors, next) = store.scan(cursor).await?;
    let leases = futures_util::future::try_join_all(actors.iter().map(|a| store.read(a))).await?;
    let held = actors.into_iter().zip(leases).filter_map(|(actor, lease)| Some((actor, lease?)));
    Ok((held.collect(), next))
}
