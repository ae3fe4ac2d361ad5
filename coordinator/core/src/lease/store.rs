//! The [`LeaseStore`] trait and the values that it takes and returns. `memory` and the
//! `rouse-valkey` crate implement the trait, and `guard`, `reclaim` and flights call it.

use std::{fmt, time::Duration};

use async_trait::async_trait;
use rouse_proto::{ActorId, Reason};
use tokio::sync::mpsc;

/// A subscription buffers this many notices for a slow follower. Any more are dropped, and the
/// follower's polling makes up for them.
pub const NOTICE_BACKLOG: usize = 8;

/// One try at holding an actor's lease, which identifies the holder in each call to the store.
#[derive(Clone, Debug)]
pub struct LeaseClaim {
    /// The actor whose lease is wanted.
    pub actor: ActorId,
    /// The name that the lease is owned under. It is random and never reused, so node ids need not
    /// be unique.
    pub owner: String,
    /// The name of the replica, for people.
    pub node: String,
    /// How long the lease lasts after each acquisition or renewal.
    pub ttl: Duration,
    /// What the holder will do under the lease.
    pub purpose: Purpose,
}

/// What a lease is held for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The holder is resuming the actor.
    Wake,
    /// The holder is draining or suspending the actor.
    Sleep,
}

impl LeaseClaim {
    /// Returns a claim for a wake, with a new random owner.
    pub fn new(actor: ActorId, node: &str, ttl: Duration, rng: &mut fastrand::Rng) -> Self {
        let owner = format!("{:032x}", rng.u128(..));
        Self { actor, owner, node: node.to_owned(), ttl, purpose: Purpose::Wake }
    }
}

/// Returns how often a lease with this TTL is renewed. Several renewals fit in one TTL, so that a
/// late one does not lose the lease.
pub fn renewal_period(ttl: Duration) -> Duration {
    ttl / 4
}

/// A lease as it was at the time of one read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    /// The name of the holder's replica, for people.
    pub node: String,
    /// What the holder is doing under the lease.
    pub purpose: Purpose,
    /// The last fencing token that was minted under the lease, or under one that it replaced. It is
    /// 0 if there is none.
    pub token: u64,
    /// How many tokens this holder has minted, as it does before each call to the backend.
    pub attempts: u32,
    /// What the holder is waiting on, which is the reason that followers give their own waiters.
    pub obstacle: Reason,
    /// How long ago the holder acquired the lease.
    pub age: Duration,
    /// How long the lease lasts if it is not renewed.
    pub time_left: Duration,
    /// Whether the holder has no presence on the server where it last had one, and so may be dead.
    pub holder_absent: bool,
    /// The version to name when replacing or reclaiming the lease.
    pub version: LeaseVersion,
}

/// An opaque value that changes whenever the holder writes to its lease. An unchanged version shows
/// that the holder has done nothing between two reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseVersion(pub Vec<u8>);

/// What has come of asking for a lease and its first token together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acquisition {
    /// Another claim has the lease.
    Refused,
    /// The claim has the lease. Another may have had it just before, and may have resumed the actor.
    Granted,
    /// The claim has the lease, which nobody had given up within `LEASE_END_REMEMBERED_FOR`. Its
    /// first attempt has begun, with this fencing token.
    GrantedWithToken(u64),
}

/// One of the publish-and-subscribe channels that belong to an actor's lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Channel {
    /// The channel on which the holder sends notices to its followers.
    Notices,
    /// The channel of the owner with this name. It carries no messages, and the owner's
    /// subscription to it shows that the owner is alive.
    Presence(String),
}

/// A message from a lease's holder to its followers. A notice never holds an address, because the
/// address could have passed to another actor by the time that it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The actor runs and has passed the ready check.
    Done,
    /// The lease is free, and the actor may still be asleep.
    Released,
    /// If the reason is transient, it is the holder's new obstacle. Otherwise the resume has failed
    /// for this reason.
    Reason(Reason),
}

impl Notice {
    /// Reads a notice in the form that `Display` writes. An unknown message, as from a later
    /// release, reads as `Released`, which makes the follower look for itself.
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

/// A subscription to a [`Channel`]. Dropping it unsubscribes.
pub struct Subscription {
    notices: mpsc::Receiver<Notice>,
    _guard: Box<dyn Send + Sync>,
}

impl Subscription {
    /// Returns a subscription that reads from `notices`. The store supplies a `guard` that
    /// unsubscribes when it is dropped, and closes `notices` if it loses the subscription.
    pub fn new(notices: mpsc::Receiver<Notice>, guard: impl Send + Sync + 'static) -> Self {
        Self { notices, _guard: Box::new(guard) }
    }

    /// Waits for the next notice. Returns `None` once the store has lost the subscription.
    pub async fn next(&mut self) -> Option<Notice> {
        self.notices.recv().await
    }
}

/// The failure of a store operation, which may have taken effect all the same. The text never holds
/// a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);

/// The result of an operation on the store of leases, records or history.
pub type StoreResult<T> = Result<T, StoreError>;

/// A position in a scan over all leases or all records. The default is the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// The index of the server that is being scanned, in a store that has several.
    pub shard: usize,
    /// The position on that server, which only the store interprets.
    pub position: u64,
}

/// The store that holds at most one lease for each actor, and carries notices between replicas.
///
/// Each operation is atomic. Apart from the two that acquire, an operation that takes a claim acts
/// only while that claim owns the lease.
#[async_trait]
pub trait LeaseStore: Send + Sync {
    /// Subscribes to one of the actor's channels, and returns once the subscription is in effect.
    async fn subscribe(&self, actor: &ActorId, channel: Channel) -> StoreResult<Subscription>;

    /// Takes the lease if it is free, or is still at version `replacing` with its holder absent.
    /// Returns whether the claim owns the lease afterwards.
    async fn acquire(
        &self,
        claim: &LeaseClaim,
        replacing: Option<&LeaseVersion>,
    ) -> StoreResult<bool>;

    /// Takes the lease if it is free. If it has been free for a while, this also does what
    /// [`Self::begin_attempt`] does, which saves most wakes a request.
    async fn acquire_and_begin(&self, claim: &LeaseClaim, floor: u64) -> StoreResult<Acquisition>;

    /// Extends the lease, and tells followers if the obstacle has changed. Returns `false` if the
    /// lease is lost.
    async fn renew(&self, claim: &LeaseClaim, obstacle: Reason) -> StoreResult<bool>;

    /// Counts an attempt, and mints a fencing token above the lease's last token and above `floor`.
    /// Returns `None` if the lease is lost.
    async fn begin_attempt(&self, claim: &LeaseClaim, floor: u64) -> StoreResult<Option<u64>>;

    /// Frees the lease and sends `notice` to its followers. Returns `false` if the lease was lost
    /// already.
    async fn release(&self, claim: &LeaseClaim, notice: Notice) -> StoreResult<bool>;

    /// Frees a lease that is still at `version` with its holder absent, and tells its followers.
    /// Returns whether the lease was freed.
    async fn reclaim(&self, actor: &ActorId, version: &LeaseVersion) -> StoreResult<bool>;

    /// Returns the actor's lease, or `None` if nobody holds it.
    async fn read(&self, actor: &ActorId) -> StoreResult<Option<Lease>>;

    /// Returns a small batch of the actors that have a lease, and the cursor for the next batch,
    /// which is `None` at the end. An actor may come up twice.
    async fn scan(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)>;

    /// Returns an error if the store is known to be unusable. This does no I/O.
    fn health(&self) -> StoreResult<()>;
}

/// Returns the leases in one batch of a scan, and the cursor for the next batch. A lease that has
/// gone since the scan is left out.
pub async fn read_batch(
    store: &dyn LeaseStore,
    cursor: Cursor,
) -> StoreResult<(Vec<(ActorId, Lease)>, Option<Cursor>)> {
    let (actors, next) = store.scan(cursor).await?;
    let leases = futures_util::future::try_join_all(actors.iter().map(|a| store.read(a))).await?;
    let held = actors.into_iter().zip(leases).filter_map(|(actor, lease)| Some((actor, lease?)));
    Ok((held.collect(), next))
}
