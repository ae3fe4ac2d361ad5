//! What happened in one run. Times are virtual milliseconds from its start.

use std::{net::SocketAddr, ops::RangeInclusive};

use rouse::wake::Outcome;
use rouse_proto::ActorId;

use super::Limits;

pub type Time = u64;
pub type Span = RangeInclusive<Time>;
/// One run of one replica's process.
pub type LifeId = usize;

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
    pub hold: Span,
    pub ended: Time,
    /// `None` if no replica answered.
    pub outcome: Option<Outcome>,
}

/// One call to one replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WakeCall {
    pub life: LifeId,
    pub actor: ActorId,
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
    pub runs: Vec<Run>,
    pub requests: Vec<Request>,
    pub wake_calls: Vec<WakeCall>,
    pub resume_calls: Vec<ResumeCall>,
    pub tokens: Vec<(ActorId, u64, Time)>,
    pub thefts: Vec<Theft>,
    /// Waiters, flights and leases that were left when all was over.
    pub leftovers: usize,
}
