//! The settings of a replica, and those that can differ from one actor to the next.
//!
//! The server fills a [`Config`] once, at its start. An actor's own settings can change at any
//! time, so the rest of the core asks [`Config::policy`] whenever it needs them.

use std::{sync::Arc, time::Duration};

use rouse_proto::{
    ActorId,
    timing::{Millis, millis},
};
use serde::{Deserialize, Serialize};

use crate::ready::ReadyCheck;

/// The settings of one coordinator replica.
#[derive(Clone)]
pub struct Config {
    /// The replica's name, which leases and history show to people. It need not be unique.
    pub node: String,
    /// Whether this replica is the only one that uses the store, and so sees every route and every
    /// report.
    pub is_only_replica: bool,
    /// How long a lease lasts unless it is renewed, and so how long a frozen holder can delay a
    /// wake.
    pub lease_ttl: Duration,
    /// The time after which a lookup is overdue, so that another may be sent beside it.
    pub lookup_timeout: Duration,
    /// The most requests that may wait on this replica, for all actors together.
    pub max_waiters: usize,
    /// The most resume calls that this replica has under way at once.
    pub max_concurrent_resumes: usize,
    /// The most suspend calls that this replica has under way at once.
    pub max_concurrent_suspends: usize,
    /// The most lookups under way at once to one backend, and also the most ready probes.
    pub max_concurrent_checks: usize,
    /// The policy of every actor that is not listed.
    pub defaults: Arc<Policy>,
    /// The actors that have settings of their own, or `None` if there is neither a configuration
    /// file nor a backend that discovers actors.
    pub listed: Option<Arc<dyn ListedActors>>,
}

/// The source of the actors that have settings of their own. The settings may change at any time,
/// and Rouse manages the sleep of all such actors.
pub trait ListedActors: Send + Sync {
    /// Returns the actor's policy, or `None` if the actor is not listed.
    fn policy(&self, actor: &ActorId) -> Option<Arc<Policy>>;

    /// Returns the actors that have to be ready before this one starts, without their own needs.
    fn needs(&self, actor: &ActorId) -> Vec<ActorId>;

    /// Returns the actors that need this one directly and that any replica may start. Local actors
    /// are left out, since this replica knows by itself which of those are up.
    fn shared_dependents(&self, need: &ActorId) -> Vec<ActorId>;

    /// Returns the group whose limit the actor counts against, if it has one.
    fn group(&self, actor: &ActorId) -> Option<Group>;

    /// Returns the actors that have the key `awake`, whether or not a window is open.
    fn scheduled(&self) -> Vec<ActorId>;

    /// Returns when the actor's newest open window began, in Unix milliseconds, or `None` if no
    /// window is open. A window that is always open began at 0.
    fn open_window(&self, actor: &ActorId) -> Option<Millis>;
}

/// Actors that share a limit on how many of them may be up at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// The group's name, or the name of the family.
    pub name: Arc<str>,
    /// The most members that may be up at once.
    pub max_awake: usize,
}

/// The settings that can differ from one actor to another.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// The name of the actor's backend. Actors with the same name here share one gate for lookups.
    pub backend: Arc<str>,
    /// Whether this replica itself starts and stops the actor, as it does a program or a container.
    /// Its backend then stops a failed start, and a suspend can end a start that is under way.
    pub is_local: bool,
    /// Whether only an operator may wake the actor, as `wake_on: never` asks.
    pub wakes_only_by_hand: bool,
    /// Whether the actor's open tunnels count as use only when data passes, as
    /// `quiet_connections: sleep` asks.
    pub sleeps_when_quiet: bool,
    /// Whether a sleep is known to close the actor's connections, as a stop does and a pause does
    /// not.
    pub sleep_closes_connections: bool,
    /// The check that a running actor has to pass, unless its route names another.
    pub ready_check: ReadyCheck,
    /// The time after which one resume call is cut off.
    pub resume_timeout: Duration,
    /// How long the actor may go unused, unless its route gives another time. `None` means that
    /// Rouse does not manage the actor's sleep, and keeps no record of it.
    pub idle: Option<Idle>,
    /// The time after which one suspend call is cut off.
    pub suspend_timeout: Duration,
    /// Whether a stop can go on at the backend, unseen by lookups, after its record has been lost.
    pub may_stop_unseen: bool,
    /// What a wake does while the lease store cannot be reached.
    pub on_store_loss: OnStoreLoss,
    /// The most requests that may wait for this actor on one replica.
    pub max_waiters: usize,
}

/// What a wake does while the lease store cannot be reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnStoreLoss {
    /// Requests for a sleeping actor keep waiting until the store is back.
    #[default]
    Wait,
    /// Each replica resumes the actor without a lease, so their calls may overlap.
    Proceed,
}

impl Config {
    /// Returns whether Rouse may manage the sleep of any actor, which is so if actors can be listed
    /// or the defaults have an idle time.
    pub fn manages_sleep(&self) -> bool {
        self.listed.is_some() || self.defaults.idle.is_some()
    }

    /// Returns the actors that have to be ready before this one starts, without their own needs.
    pub fn needs(&self, actor: &ActorId) -> Vec<ActorId> {
        self.listed.as_ref().map(|listed| listed.needs(actor)).unwrap_or_default()
    }

    /// Returns the actor, followed by all that it needs, directly or not.
    pub fn with_all_needs(&self, actor: &ActorId) -> Vec<ActorId> {
        closure(actor, |member| self.needs(member))
    }

    /// Returns the group whose limit the actor counts against, if it has one.
    pub fn group(&self, actor: &ActorId) -> Option<Group> {
        self.listed.as_ref()?.group(actor)
    }

    /// Returns when the actor's newest open `awake` window began, or `None` if none is open.
    pub fn open_window(&self, actor: &ActorId) -> Option<Millis> {
        self.listed.as_ref()?.open_window(actor)
    }

    /// Returns the actor's current policy, which is its own if it is listed and otherwise the
    /// defaults.
    pub fn policy(&self, actor: &ActorId) -> Arc<Policy> {
        let own = self.listed.as_ref().and_then(|listed| listed.policy(actor));
        own.unwrap_or_else(|| self.defaults.clone())
    }
}

/// Returns the actor, followed by every actor that `next` leads to in any number of steps.
pub(crate) fn closure(actor: &ActorId, next: impl Fn(&ActorId) -> Vec<ActorId>) -> Vec<ActorId> {
    let (mut all, mut done) = (vec![actor.clone()], 0);
    while let Some(more) = all.get(done).map(&next) {
        for other in more {
            all.extend((!all.contains(&other)).then_some(other));
        }
        done += 1;
    }
    all
}

/// How long an actor may go unused before it is put to sleep. The value is stored as milliseconds,
/// with 0 for `Never`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Millis", into = "Millis")]
pub enum Idle {
    /// The actor is never put to sleep for being idle, but it has a record and can be asked to
    /// sleep.
    Never,
    /// The actor is put to sleep once it has gone unused for this long.
    After(Duration),
}

impl Idle {
    /// The shortest idle time. A shorter number of milliseconds is raised to this.
    pub const SHORTEST: Duration = Duration::from_millis(rouse_proto::timing::SHORTEST_IDLE);
    const LONGEST: Duration = Duration::from_secs(365 * 86_400);

    /// Returns the idle time, or `None` for an actor that never sleeps for being idle.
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
