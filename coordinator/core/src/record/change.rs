//! The [`Record`] of an awake actor, the changes that can be made to it, and the [`RecordStore`]
//! that makes them. `rules` says exactly what each change does. Every time in a record is in Unix
//! milliseconds by the store's clock.

use async_trait::async_trait;
use rouse_proto::{
    ActorId,
    timing::{self, Millis, millis},
    v1::TunnelKinds,
};
use serde::{Deserialize, Serialize};

use crate::{
    backend::Route,
    config::{Idle, Policy},
    lease::{Cursor, StoreResult},
    state::RouteUse,
};

/// How far an actor's last wake has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// A resume has been called, and the actor has not been seen ready since.
    Waking,
    /// The last resume call failed, and its flight has ended.
    Failed,
    /// The actor has been seen running or in use. An unknown phase from a later release reads as
    /// this one.
    #[default]
    #[serde(other)]
    Awake,
}

/// Why an actor is being drained, which decides what the drain waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DrainKind {
    /// The actor's idle time has passed. Any use cancels the drain.
    Idle,
    /// The sleep was asked for, by a command or to make room. The drain holds new requests once the
    /// routes have run out, and waits for open requests.
    #[serde(rename = "forced")]
    Requested,
    /// The sleep was asked for with `--force`. The drain holds new requests as a requested one does,
    /// but does not wait for open requests.
    Abrupt,
}

/// The mark on a record that says that the actor is being drained. The mark lasts only while its
/// owner has the lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    /// The owner of the lease under which the drain runs.
    pub owner: String,
    /// The kind of drain, which decides whether use cancels it.
    pub kind: DrainKind,
    /// When the drain began.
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

/// What the store keeps about an actor from its wake or adoption until it is asleep. Times are in
/// Unix milliseconds by the store's clock.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// When the record was made, or when a resume last ruled out a stop. A lookup from before this
    /// time says nothing about the actor's present state.
    pub created_at: Millis,
    /// How far the actor's last wake has got.
    pub phase: Phase,
    /// The idle time that the backend gave for this actor, if it gave one.
    pub idle: Option<Idle>,
    /// When the actor was last known to be in use. Its idle time counts from here.
    pub used_at: Millis,
    /// The end of the last route that was handed out. No request may be sent on a route after this.
    pub routes_until: Millis,
    /// The latest end of any route that was handed out before Rouse adopted the actor. This is 0 if
    /// Rouse woke the actor itself.
    pub adopted_until: Millis,
    /// The `used_at` of an actor that only a control frame has woken. The wake is brief for as long
    /// as the two are equal, so any use ends that, even through a replica that lacks this field.
    pub brief_since: Option<Millis>,
    /// When a worker last said that a WebSocket is in use.
    pub websocket_at: Option<Millis>,
    /// When a worker last said that a TCP connection is in use.
    pub tcp_at: Option<Millis>,
    /// The fencing token of the last resume or suspend call.
    pub token: Token,
    /// The drain that is under way, if there is one.
    pub drain: Option<Drain>,
    /// When a suspend was committed. From then on the actor may be half stopped, until a resume
    /// returns or the suspend is known to have done nothing.
    pub stopping_since: Option<Millis>,
    /// Until when the actor may be in a stop that was forgotten. This is set if the record was made
    /// for a running actor soon after the store had lost its data, and a resume that returns clears
    /// it.
    pub unconfirmed_until: Option<Millis>,
    /// The earliest time for another suspend, after one that came to nothing.
    pub retry_at: Millis,
    /// How many suspends in a row have failed, which sets the backoff.
    pub failures: u32,
    /// Why the last suspend came to nothing, in words for operators.
    pub problem: Option<String>,
}

impl Record {
    /// Returns the idle time that the backend gave, or `default` if it gave none.
    pub fn idle_or(&self, default: Idle) -> Idle {
        self.idle.unwrap_or(default)
    }

    /// Returns whether the actor is awake only to answer a control frame.
    pub fn is_brief(&self) -> bool {
        self.brief_since == Some(self.used_at)
    }

    /// Returns when the actor falls idle if nothing uses it, or `None` if it never does.
    pub fn idle_at(&self, default: Idle) -> Option<Millis> {
        match self.is_brief() {
            true => Some(self.used_at),
            false => Some(self.used_at + millis(self.idle_or(default).time()?)),
        }
    }

    /// Returns the kinds of tunnel that a worker has lately said to be in use.
    pub fn tunnels_in_use(&self, now: Millis) -> TunnelKinds {
        let is_recent =
            |at: Option<Millis>| at.is_some_and(|at| now < at + 2 * timing::TUNNEL_REVIEW);
        TunnelKinds { websocket: is_recent(self.websocket_at), tcp: is_recent(self.tcp_at) }
    }

    /// Returns when a drain should begin if nothing changes, or `None` if the actor never sleeps
    /// for being idle. A suspend that was left unfinished is due at its next retry.
    pub fn due_at(&self, default: Idle) -> Option<Millis> {
        if self.stopping_since.is_some_and(|since| self.used_at <= since) {
            return Some(self.retry_at);
        }
        Some(self.idle_at(default)?.max(self.adopted_until).max(self.retry_at))
    }

    /// Returns when the drain may be committed if nothing changes, or `None` if there is no drain.
    pub fn quiet_at(&self) -> Option<Millis> {
        let drain = self.drain.as_ref()?;
        let used_at = match drain.kind {
            DrainKind::Abrupt => 0,
            DrainKind::Idle | DrainKind::Requested => self.used_at,
        };
        Some(drain.since.max(self.routes_until).max(used_at) + timing::QUIET)
    }

    /// Returns whether the actor may still be in a stop that the store has forgotten.
    pub fn is_unconfirmed(&self, now: Millis) -> bool {
        self.unconfirmed_until.is_some_and(|until| now < until)
    }

    /// Returns whether a sleep that was asked for is under way, with or without `--force`. Use does
    /// not cancel such a drain.
    pub fn is_requested(&self) -> bool {
        self.drain.as_ref().is_some_and(|drain| drain.kind != DrainKind::Idle)
    }
}

/// What a lookup or a resume has just said of a running actor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Observation {
    /// The length of the route's promise, in milliseconds.
    pub promise: Millis,
    /// The idle time that the backend gave, if it gave one.
    pub idle: Option<Idle>,
    /// A stop that began before the store lost its data may go on for this long after the loss.
    pub longest_stop: Millis,
}

impl Observation {
    /// Describes a route that the backend has just given for an actor with this policy.
    pub fn of(route: &Route, policy: &Policy) -> Self {
        let longest_stop = if policy.may_stop_unseen { millis(policy.suspend_timeout) } else { 0 };
        Self { promise: millis(route.ttl), idle: route.idle, longest_stop }
    }
}

/// One atomic operation on an actor's record. [`apply`](super::apply) says exactly what each does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "change", rename_all = "snake_case")]
pub enum Change {
    /// Reads the record. Like every change, this also removes a drain whose owner has lost the
    /// lease.
    Read,
    /// Notes that a route is about to be handed out, and adopts an actor that has no record. The
    /// change does not apply while the actor is stopping.
    Touch {
        /// Whether the route counts as use of the actor.
        usage: RouteUse,
        /// What the backend has just said of the actor.
        seen: Observation,
        /// The policy's idle time, for a record that has none of its own.
        default_idle: Idle,
    },
    /// Notes that an Envoy has had the actor in use.
    Report,
    /// Notes which kinds of tunnel an Envoy has in use. This is only for people to see.
    Tunnels {
        /// Whether a WebSocket is in use.
        websocket: bool,
        /// Whether a TCP connection is in use.
        tcp: bool,
    },
    /// Notes that the actor runs, and is ready if it was waking. This adopts an actor that has no
    /// record.
    Seen {
        /// What the backend has just said of the actor.
        seen: Observation,
    },
    /// Notes that a resume is about to be called, and makes a record if there is none.
    Resume {
        /// The token of the resume call.
        token: Token,
        /// Whether nothing but a control frame has asked for the wake.
        is_brief: bool,
    },
    /// Notes that a resume has returned, so the actor is neither half stopped nor unconfirmed.
    Resumed {
        /// The token of the resume call. The change applies only if it is the record's token.
        token: Token,
    },
    /// Notes that a wake has ended after a failed resume call.
    WakeFailed {
        /// The token of the resume call. The change applies only if it is the record's token.
        token: Token,
    },
    /// This change marks the record as draining, which is the first step of a sleep.
    Drain {
        /// The caller's name as a lease owner. The change applies only if it has the lease.
        owner: String,
        /// The kind of drain to begin.
        kind: DrainKind,
        /// The last use that the caller knows of. An idle drain begins only if the record's
        /// `used_at` is still this.
        used_at: Millis,
    },
    /// Ends a drain and marks the actor as stopping, just before a suspend is called. The change
    /// applies only if the drain still stands and the actor is quiet.
    Commit {
        /// The caller's name as a lease owner. The change applies only if it has the lease.
        owner: String,
        /// The token of the suspend call.
        token: Token,
        /// Whether every worker has released its routes, so that the actor need not be quiet yet.
        is_released: bool,
    },
    /// Notes that the suspend call is still under way. If the store has lost the commit, this
    /// writes it again.
    StillStopping {
        /// The caller's name as a lease owner. The change applies only if it has the lease.
        owner: String,
        /// The token of the suspend call.
        token: Token,
    },
    /// Notes that a suspend came to nothing, and sets when to try again.
    PutOff {
        /// The token of the last call. The change applies only if it is the record's token.
        token: Token,
        /// How long to wait before the next try, in milliseconds.
        time: Millis,
        /// Whether the actor is known to be untouched. Only then does it stop counting as half
        /// stopped.
        is_running: bool,
        /// The new count of suspends that have failed in a row.
        failures: u32,
        /// Why the suspend came to nothing, in words for operators.
        problem: String,
    },
    /// Notes that an operator has put the actor to sleep during an `awake` window, which then does
    /// not wake it. The change applies only if the actor is asleep or stopping.
    Dismiss {
        /// When the newest open window began.
        window: Millis,
    },
    /// Removes the record of an actor that is asleep or gone.
    Forget {
        /// The token of the last call that the caller knows of. If there has been a later call, the
        /// record stays.
        token: Token,
    },
}

/// The store's reply to a [`Change`], with the record as the change left it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    /// Whether the change's conditions held, so that it took effect.
    pub applied: bool,
    /// The store's time, which the record's times can be compared with.
    pub now: Millis,
    /// The record, or `None` if the actor has none.
    pub record: Option<Record>,
    /// The start of the last `awake` window in which an operator put the actor to sleep, unless it
    /// has been woken since. This is kept beside the record, and outlasts it.
    pub dismissed: Option<Millis>,
    /// Whether anybody holds the actor's lease, as during a wake or a sleep.
    pub is_leased: bool,
    /// Whether any flight follows the lease, which means that a request waits for its holder.
    pub has_followers: bool,
}

/// The store of awake actors' records, which all replicas share.
#[async_trait]
pub trait RecordStore: Send + Sync {
    /// Applies a change to the actor's record by the rules of [`apply`](super::apply). The change
    /// and the reading of the actor's lease are one atomic step.
    async fn change(&self, actor: &ActorId, change: &Change) -> StoreResult<Reading>;

    /// Returns a small batch of the actors that have a record, and the cursor for the next batch,
    /// which is `None` at the end.
    async fn scan_records(&self, cursor: Cursor) -> StoreResult<(Vec<ActorId>, Option<Cursor>)>;
}
