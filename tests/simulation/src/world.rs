//! What every part of one run shares: the clock, the dice and the history.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use rouse_proto::ActorId;
use tokio::time::Instant;

use crate::{
    StoryKind,
    history::{Fault, FaultKind, History, LifeId, Limits, Span, Time, ms},
};

/// A known mistake, put in on purpose to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Sabotage {
    /// A request that joins a resume inherits the first waiter's deadline
    SharedDeadline,
    /// A release frees the lease whoever owns it
    UncheckedRelease,
    /// A starting replica frees every lease that it finds
    BlindReclaim,
    /// A slow lookup is dropped and sent again, behind the gate's back
    UngatedRetries,
    /// A promise counts from when its reply arrives
    LapsedRoute,
    /// A route is handed out, and the record does not say so
    NoFence,
    /// A drain is committed whatever has happened since it began
    UncheckedCommit,
    /// An actor with no record is taken to have been idle for ever
    MissingIsIdle,
    /// Whoever takes over from a suspend trusts a lookup that finds the actor
    RouteToHalfStopped,
    /// An actor that runs with no record is served at once, however new the store is
    TrustingAdoption,
    /// A new holder trusts its first lookup, though another has held the lease since
    ForgottenHolder,
    /// A worker sends a request on a route that it has released
    UseReleasedRoute,
    /// A worker that has fallen silent is taken to have gone
    SilenceIsIdle,
    /// A gateway that does its own routing sends a request on as soon as its actor is ready
    NoProbes,
    /// An actor that is up takes no room
    UncountedActors,
    /// An actor in no group does not keep its needs awake
    UnseenDependents,
    /// A start keeps its room, although nobody waits for it
    StartsAreNeverEnded,
    /// A drain does not look for dependents that other replicas are starting
    UnseenSharedDependents,
    /// A client's ping does not wake a paused actor
    UnseenPings,
    /// A ping's route is taken to cover later pings, although it may not be cached
    LastingPingRoutes,
}

impl Sabotage {
    /// Returns the kind of story that can show this mistake.
    pub fn story_kind(self) -> StoryKind {
        use Sabotage::*;
        match self {
            UseReleasedRoute | SilenceIsIdle | UncountedActors | UnseenDependents
            | StartsAreNeverEnded => StoryKind::Room,
            NoProbes | NoFence | UncheckedCommit | MissingIsIdle | RouteToHalfStopped
            | TrustingAdoption => StoryKind::Sleep,
            UnseenSharedDependents => StoryKind::SharedNeeds,
            UnseenPings | LastingPingRoutes => StoryKind::Tunnels,
            UngatedRetries => StoryKind::Overload,
            SharedDeadline | UncheckedRelease | BlindReclaim | LapsedRoute | ForgottenHolder => {
                StoryKind::Faults
            }
        }
    }
}

pub struct World {
    pub limits: Limits,
    pub sabotage: Option<Sabotage>,
    pub started: Instant,
    /// The actors that have a schedule, each with the start of its open window if it has one.
    pub windows: Mutex<BTreeMap<ActorId, Option<Time>>>,
    rng: Mutex<fastrand::Rng>,
    history: Mutex<History>,
}

impl World {
    pub fn new(seed: u64, limits: Limits, sabotage: Option<Sabotage>) -> Arc<Self> {
        let history = Mutex::new(History { limits, ..History::default() });
        let rng = Mutex::new(fastrand::Rng::with_seed(seed));
        Arc::new(Self {
            limits,
            sabotage,
            started: Instant::now(),
            windows: Mutex::default(),
            rng,
            history,
        })
    }

    pub fn now(&self) -> Time {
        self.started.elapsed().as_millis() as Time
    }

    pub fn roll(&self, range: Span) -> u64 {
        self.rng.lock().u64(range)
    }

    /// The time that a message takes on a sound network.
    pub fn hop(&self) -> Duration {
        ms(self.roll(1..=2))
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock()
    }

    pub fn inflict(&self, kind: FaultKind, life: Option<LifeId>, time: Time) {
        let span = self.now()..=self.now() + time;
        self.history().faults.push(Fault { kind, life, span });
    }

    pub fn is_suffering(&self, life: LifeId, kind: FaultKind) -> bool {
        let (now, history) = (self.now(), self.history());
        let mut current = history.faults.iter().filter(|fault| fault.span.contains(&now));
        current.any(|fault| fault.kind == kind && fault.life.is_none_or(|id| id == life))
    }
}
