//! What happened in one run. Times are virtual milliseconds from its start.

use std::{collections::BTreeMap, net::SocketAddr, ops::RangeInclusive, time::Duration};

use rouse_core::{Group, Outcome};
use rouse_proto::{ActorId, v1::Mode};

pub type Time = u64;
pub type Span = RangeInclusive<Time>;
/// One run of one replica's process.
pub type LifeId = usize;

/// Above the longest resume with the latest reply.
pub const RESUME_TIMEOUT: Time = 6000;
pub const SUSPEND_TIMEOUT: Time = 8000;
pub const HEALTHY_SPACE: &str = "healthy";
/// Its lookups are never answered.
pub const HUNG_SPACE: &str = "hung";
/// Names that start so do not exist.
pub const MISSING: &str = "missing";

pub const fn ms(millis: Time) -> Duration {
    Duration::from_millis(millis)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Story {
    /// A few actors, and faults of every kind.
    Faults,
    /// The backend, at half its capacity, stops for less than a hold.
    Pause,
    ThreeTimesCapacity,
    NameFlood,
    HungSpace,
    /// Rouse puts the actors to sleep, among faults of every kind.
    Sleep,
    /// One replica runs actors that need each other, in groups that are too small for them all.
    Room,
    /// Several replicas start and stop actors that need each other.
    SharedNeeds,
    /// Actors are paused with tunnels open to them.
    Tunnels,
}

impl Story {
    pub const OVERLOADS: [Self; 4] =
        [Self::Pause, Self::ThreeTimesCapacity, Self::NameFlood, Self::HungSpace];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub story: Story,
    pub replicas: usize,
    pub lease_ttl: Time,
    pub longest_resume: Time,
    pub route_ttl: Time,
    pub lookup_threads: usize,
    pub lookup_time: Time,
    /// Room for only a few waiters and one resume at a time.
    pub cramped: bool,
    /// Set if Rouse puts actors to sleep.
    pub idle: Option<Time>,
    pub stopping: Stopping,
    pub has_list: bool,
    /// The one replica keeps the store in its own memory, and loses it when it ends.
    pub is_lone: bool,
    /// Set if the gateway does its own routing, to how late its control plane tells of an endpoint.
    pub endpoint_lag: Option<Time>,
}

/// How a platform behaves once a stop has begun.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stopping {
    pub longest: Time,
    pub is_still_found: bool,
    /// Otherwise a resume waits for the end.
    pub refuses_resumes: bool,
    /// A stop whose caller has gone stalls until the call is repeated.
    pub needs_its_caller: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            story: Story::Faults,
            replicas: 2,
            lease_ttl: 2000,
            longest_resume: 10,
            route_ttl: 0,
            lookup_threads: 1000,
            lookup_time: 0,
            cramped: false,
            idle: None,
            stopping: Stopping::default(),
            has_list: false,
            is_lone: false,
            endpoint_lag: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    Crash,
    Drain,
    Freeze,
    /// Nothing passes between the replica and the store.
    CutOff,
    /// Its messages to and from the store may be late or lost.
    BadLink,
    /// Its connections to the store are closed, and open again at once.
    Reset,
    StoreRestart,
    /// The store drops every lease, and tells nobody.
    Eviction,
    BackendPause,
    /// The backend's replies may come seconds after they were true.
    LateReplies,
    LookupErrors,
    /// Resumes that start now do their work, and are never answered.
    HangingResumes,
    /// One of those, for as long as it may last.
    HungCall,
    /// No report gets through.
    LostReports,
    /// An Envoy worker ends, with all its streams.
    WorkerKilled,
    /// An Envoy worker is frozen, with its streams open.
    WorkerStalled,
    /// A running actor ends by itself.
    ActorCrash,
    /// Suspends are answered with "busy" or with an error, some after a long time.
    BalkySuspends,
}

impl FaultKind {
    pub fn can_cost_a_lease(self) -> bool {
        use FaultKind::{BadLink, Crash, CutOff, Eviction, Freeze, Reset, StoreRestart};
        matches!(self, Crash | Freeze | CutOff | BadLink | Reset | StoreRestart | Eviction)
    }

    pub fn delays_lookups(self) -> bool {
        matches!(self, Self::BackendPause | Self::LateReplies | Self::LookupErrors)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub kind: FaultKind,
    /// `None` if it affects them all.
    pub life: Option<LifeId>,
    pub span: Span,
}

/// A client's request, across all the replicas that it tried.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub actor: ActorId,
    pub mode: Mode,
    pub hold: Span,
    pub ended: Time,
    /// `None` if no replica answered.
    pub outcome: Option<Outcome>,
    /// Whoever was at the address.
    pub served_by: Option<ActorId>,
}

/// One call to one replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WakeCall {
    pub life: LifeId,
    pub actor: ActorId,
    pub mode: Mode,
    pub span: Span,
    pub deadline: Time,
    pub client_left: bool,
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResumeCall {
    pub life: LifeId,
    pub actor: ActorId,
    pub token: u64,
    pub span: Span,
    pub succeeded: bool,
    /// By a replica that was still alive.
    pub cancelled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub actor: ActorId,
    pub address: SocketAddr,
    pub span: Span,
}

impl Run {
    pub fn is_going_on(&self) -> bool {
        *self.span.end() == Time::MAX
    }
}

/// What the actors need, and which limits they count against.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub needs: BTreeMap<ActorId, Vec<ActorId>>,
    pub groups: BTreeMap<ActorId, Group>,
}

/// The time for which an actor took up room, from its start until nothing of it was left.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uptime {
    pub actor: ActorId,
    pub span: Span,
    /// When Rouse told it to stop, if it did.
    pub suspended: Option<Time>,
}

/// From when a request was sent to an actor until its stream ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Use {
    pub actor: ActorId,
    pub span: Span,
    pub is_passive: bool,
}

/// What a client sent through one tunnel, and when the actor answered each message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TunnelLog {
    pub actor: ActorId,
    pub opened: Time,
    pub sent: Vec<Message>,
    pub answered: Vec<(Message, Time)>,
}

/// Data or a ping from a client. No two messages in a tunnel are sent at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub sent: Time,
    pub is_data: bool,
}

/// While an actor was half stopped. It took connections, and served none to the end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stop {
    pub actor: ActorId,
    pub span: Span,
    pub called: Time,
}

/// An address that the backend gave a replica. It was true when it was made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub life: LifeId,
    pub actor: ActorId,
    pub address: SocketAddr,
    pub asked: Time,
    pub made: Time,
    pub came: Time,
}

/// Lookups that the backend has taken and not finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    pub now: usize,
    pub most: usize,
}

/// A lease that another replica ended while its holder was connected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Theft {
    pub actor: ActorId,
    pub at: Time,
    pub operation: &'static str,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub limits: Limits,
    pub faults: Vec<Fault>,
    pub locks: Vec<(ActorId, Span)>,
    pub layout: Layout,
    pub uptimes: Vec<Uptime>,
    pub runs: Vec<Run>,
    pub requests: Vec<Request>,
    pub wake_calls: Vec<WakeCall>,
    pub resume_calls: Vec<ResumeCall>,
    pub answers: Vec<Answer>,
    pub backlog: Backlog,
    pub tokens: Vec<(ActorId, u64, Time)>,
    pub thefts: Vec<Theft>,
    pub uses: Vec<Use>,
    pub stops: Vec<Stop>,
    pub tunnels: Vec<TunnelLog>,
    /// The time of each call that an open tunnel caused.
    pub tunnel_calls: Vec<(ActorId, Time)>,
    /// By `rouse sleep`.
    pub asked_sleeps: Vec<(ActorId, Span)>,
    pub outside_starts: Vec<(ActorId, Time)>,
    /// Waiters, flights, calls and leases that were left when all was over.
    pub leftovers: usize,
}
