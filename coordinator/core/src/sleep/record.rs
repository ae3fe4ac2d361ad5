//! What the store keeps about an awake actor, and the changes that can be made to it.

use std::time::Duration;

use async_trait::async_trait;
use rouse_proto::ActorId;
use serde::{Deserialize, Serialize};

use crate::lease::{Cursor, StoreResult};

/// A time by the store's clock, or a span of it.
pub type Millis = u64;

/// How long after the last sign of use an actor is quiet: time for a report, and for its retries.
pub const QUIET: Millis = 2500;

/// How long an actor may go unused. It is stored as milliseconds, with 0 for never.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Millis", into = "Millis")]
pub enum Idle {
    Never,
    After(Duration),
}

impl Idle {
    pub const SHORTEST: Duration = Duration::from_secs(2);
    const LONGEST: Duration = Duration::from_secs(365 * 86_400);

    pub fn time(self) -> Option<Duration> {
        match self {
            Self::Never => None,
            Self::After(time) => Some(time),
        }
    }
}

impl From<Millis> for Idle {
    fn from(millis: Millis) -> Self {
        match millis {
            0 => Self::Never,
            _ => Self::After(Duration::from_millis(millis).clamp(Self::SHORTEST, Self::LONGEST)),
        }
    }
}

impl From<Idle> for Millis {
    fn from(idle: Idle) -> Self {
        idle.time().map_or(0, millis)
    }
}

pub fn millis(time: Duration) -> Millis {
    time.as_millis() as Millis
}

/// What a route is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Usage {
    /// It keeps nothing awake.
    Passive,
    Ordinary,
    /// The caller will not say for how long it uses the actor.
    Unreported,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// A resume has been called, and the actor has not been seen ready since.
    Waking,
    Failed,
    #[default]
    #[serde(other)]
    Awake,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DrainKind {
    /// Any use cancels it.
    Idle,
    /// It holds new requests once the routes have run out, and waits for open ones.
    Forced,
    /// The same, and it does not wait for open ones.
    Abrupt,
}

/// It lasts only while its owner has the lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    pub owner: String,
    pub kind: DrainKind,
    pub since: Millis,
}

/// A fencing token. It is stored as text, because Lua's JSON rounds large numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Token(pub u64);

impl TryFrom<String> for Token {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl From<Token> for String {
    fn from(token: Token) -> Self {
        token.0.to_string()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// A lookup from before this says nothing about the actor as it is now.
    pub created_at: Millis,
    pub phase: Phase,
    /// The backend's, if it gave one.
    pub idle: Option<Idle>,
    pub used_at: Millis,
    /// No request may be sent on a route after this.
    pub routes_until: Millis,
    /// The end of any route from before the record.
    pub adopted_until: Millis,
    pub unreported_until: Millis,
    /// That of the last call.
    pub token: Token,
    pub drain: Option<Drain>,
    /// From then on it may be half stopped.
    pub stopping_since: Option<Millis>,
    /// The record was made for a running actor soon after the store had lost its data. Until this
    /// time, the actor may be in a stop that was forgotten. A resume that returns rules that out.
    pub unconfirmed_until: Option<Millis>,
    /// The last suspend came to nothing: when to try again, how many have failed, and why.
    pub retry_at: Millis,
    pub failures: u32,
    pub problem: Option<String>,
}

impl Record {
    pub fn idle_or(&self, default: Idle) -> Idle {
        self.idle.unwrap_or(default)
    }

    /// When to begin a drain, if nothing changes.
    pub fn due_at(&self, default: Idle) -> Option<Millis> {
        if self.stopping_since.is_some_and(|since| self.used_at <= since) {
            return Some(self.retry_at);
        }
        let idle_at = self.used_at + millis(self.idle_or(default).time()?);
        Some(idle_at.max(self.adopted_until).max(self.unreported_until).max(self.retry_at))
    }

    /// When its drain may be committed, if nothing changes.
    pub fn quiet_at(&self) -> Option<Millis> {
        let drain = self.drain.as_ref()?;
        let used_at = match drain.kind {
            DrainKind::Abrupt => 0,
            DrainKind::Idle | DrainKind::Forced => self.used_at.max(self.unreported_until),
        };
        Some(drain.since.max(self.routes_until).max(used_at) + QUIET)
    }

    pub fn is_unconfirmed(&self, now: Millis) -> bool {
        self.unconfirmed_until.is_some_and(|until| now < until)
    }

    pub fn is_forced(&self) -> bool {
        self.drain.as_ref().is_some_and(|drain| drain.kind != DrainKind::Idle)
    }
}

/// What a lookup or a resume has just said of a running actor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Sighting {
    pub promise: Millis,
    pub idle: Option<Idle>,
    /// A stop that began before the store lost its data may go on for this long after the loss.
    pub longest_stop: Millis,
}

/// `rules` says what each does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "change", rename_all = "snake_case")]
pub enum Change {
    Read,
    /// A route is about to be handed out.
    Touch {
        usage: Usage,
        seen: Sighting,
        default_idle: Idle,
    },
    /// An Envoy has had it in use.
    Report,
    /// It runs, and if it was waking it is ready.
    Seen {
        seen: Sighting,
    },
    /// A resume is about to be called.
    Resume {
        token: Token,
    },
    Resumed {
        token: Token,
    },
    WakeFailed {
        token: Token,
    },
    /// An idle one begins only if `used_at` is still this.
    Drain {
        owner: String,
        kind: DrainKind,
        used_at: Millis,
    },
    /// A suspend is about to be called.
    Commit {
        owner: String,
        token: Token,
    },
    /// That call is still under way. If the store has lost the commit, this writes it again.
    StillStopping {
        owner: String,
        token: Token,
    },
    /// That call came to nothing. Only if `is_running` is the actor known to be whole.
    PutOff {
        token: Token,
        time: Millis,
        is_running: bool,
        failures: u32,
        problem: String,
    },
    /// It is asleep or gone, unless there has been a call since this one.
    Forget {
        token: Token,
    },
}

/// A record as a change left it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    pub applied: bool,
    pub now: Millis,
    pub record: Option<Record>,
    pub is_leased: bool,
    /// Some request waits for the lease's holder.
    pub has_followers: bool,
}

#[async_trait]
pub trait RecordStore: Send + Sync {
    /// Atomic, together with reading the actor's lease.
    async fn change(&self, actor: &ActorId, change: &Change) -> StoreResult<Reading>;

    /// A small batch of the actors that have a record, and where to go on.
    async fn scan_records(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)>;
}
