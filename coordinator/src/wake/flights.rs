//! The table of flights, and the waiters on each.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rouse_proto::{ActorId, Reason};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use super::{Settings, finder::Found};

/// How long a flight goes on trying to make the one attempt that a hold of 0 asks for.
const NUDGE_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug)]
pub enum Verdict {
    Running(Found),
    Failed(Reason),
    /// Nobody wants it any more, or this replica is draining.
    Dropped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Holder,
    Follower,
    /// Waiting for a resume slot, the lease store or the ready check.
    Pending,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Holder => "holder",
            Self::Follower => "follower",
            Self::Pending => "pending",
        }
    }
}

/// What a flight can be stuck on besides the resume itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocker {
    Queue,
    Store,
    Lookup,
}

#[derive(Clone, Debug)]
pub struct FlightStatus {
    pub actor: ActorId,
    pub role: Role,
    pub holder: Option<String>,
    pub age: Duration,
    pub attempts: u32,
    pub obstacle: Reason,
    pub cause: Option<String>,
    pub waiters: usize,
}

pub struct Flight {
    pub actor: ActorId,
    /// A waiter has left, or a call has ended.
    pub may_be_idle: Notify,
    pub obstacle_changed: Notify,
    started: Instant,
    state: Mutex<State>,
}

struct State {
    waiters: BTreeMap<u64, oneshot::Sender<Verdict>>,
    joined: u64,
    nudged_until: Option<Instant>,
    calling: bool,
    role: Role,
    holder: Option<String>,
    attempts: u32,
    obstacle: Obstacle,
    /// Named in place of the obstacle for as long as it lasts.
    blocked: Option<(Blocker, Obstacle)>,
}

struct Obstacle {
    reason: Reason,
    cause: Option<String>,
}

impl State {
    fn obstacle(&self) -> &Obstacle {
        self.blocked.as_ref().map_or(&self.obstacle, |(_, obstacle)| obstacle)
    }
}

impl Flight {
    fn new(actor: ActorId) -> Arc<Self> {
        let state = State {
            waiters: BTreeMap::new(),
            joined: 0,
            nudged_until: None,
            calling: false,
            role: Role::Pending,
            holder: None,
            attempts: 0,
            obstacle: Obstacle { reason: Reason::ResumeInProgress, cause: None },
            blocked: None,
        };
        Arc::new(Self {
            actor,
            may_be_idle: Notify::new(),
            obstacle_changed: Notify::new(),
            started: Instant::now(),
            state: Mutex::new(state),
        })
    }

    pub fn obstacle(&self) -> Reason {
        self.state.lock().obstacle().reason
    }

    pub fn set_obstacle(&self, reason: Reason, cause: Option<String>) {
        self.change_obstacle(|state| state.obstacle = Obstacle { reason, cause });
    }

    pub fn block(&self, blocker: Blocker, reason: Reason, cause: String) {
        let obstacle = Obstacle { reason, cause: Some(cause) };
        self.change_obstacle(|state| state.blocked = Some((blocker, obstacle)));
    }

    pub fn unblock(&self, blocker: Blocker) {
        self.change_obstacle(|state| drop(state.blocked.take_if(|(by, _)| *by == blocker)));
    }

    fn change_obstacle(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        let before = state.obstacle().reason;
        change(&mut state);
        if state.obstacle().reason != before {
            self.obstacle_changed.notify_one();
        }
    }

    pub fn set_role(&self, role: Role, holder: Option<&str>) {
        let mut state = self.state.lock();
        (state.role, state.holder) = (role, holder.map(str::to_owned));
    }

    /// Until the guard is dropped, the flight keeps its waiters and its lease, wanted or not.
    pub fn begin_call(&self) -> Calling<'_> {
        self.change_obstacle(|state| {
            state.blocked = None;
            state.calling = true;
            state.attempts += 1;
            state.nudged_until = None;
        });
        Calling(self)
    }

    fn status(&self) -> FlightStatus {
        let state = self.state.lock();
        FlightStatus {
            actor: self.actor.clone(),
            role: state.role,
            holder: state.holder.clone(),
            age: self.started.elapsed(),
            attempts: state.attempts,
            obstacle: state.obstacle().reason,
            cause: state.obstacle().cause.clone(),
            waiters: state.waiters.len(),
        }
    }
}

pub struct Calling<'a>(&'a Flight);

impl Drop for Calling<'_> {
    fn drop(&mut self) {
        self.0.state.lock().calling = false;
        self.0.may_be_idle.notify_one();
    }
}

/// A request's place on a flight. It leaves by being dropped.
pub struct Waiter {
    flight: Arc<Flight>,
    number: u64,
    verdict: oneshot::Receiver<Verdict>,
    all_waiters: Arc<AtomicUsize>,
}

impl Waiter {
    pub async fn verdict(&mut self) -> Verdict {
        (&mut self.verdict).await.unwrap_or(Verdict::Dropped)
    }

    pub fn obstacle(&self) -> Reason {
        self.flight.obstacle()
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.all_waiters.fetch_sub(1, Ordering::Relaxed);
        let mut state = self.flight.state.lock();
        if state.waiters.remove(&self.number).is_some() && state.waiters.is_empty() {
            self.flight.may_be_idle.notify_one();
        }
    }
}

pub enum Demand {
    /// It has been taken out of the table.
    Closed,
    Wanted,
    NudgedUntil(Instant),
}

/// The table is always locked before a flight, so nobody joins one that is closing.
pub struct Flights {
    table: Mutex<HashMap<ActorId, Arc<Flight>>>,
    waiters: Arc<AtomicUsize>,
    max_waiters: usize,
    max_waiters_per_actor: usize,
    /// Nudges start flights that have no waiters, so flights need a bound of their own.
    max_flights: usize,
}

impl Flights {
    pub fn new(settings: &Settings) -> Self {
        Self {
            table: Mutex::default(),
            waiters: Arc::default(),
            max_waiters: settings.max_waiters,
            max_waiters_per_actor: settings.max_waiters_per_actor,
            max_flights: settings.max_waiters + settings.max_concurrent_resumes,
        }
    }

    pub fn waiters(&self) -> usize {
        self.waiters.load(Ordering::Relaxed)
    }

    pub fn len(&self) -> usize {
        self.table.lock().len()
    }

    pub fn contains(&self, actor: &ActorId) -> bool {
        self.table.lock().contains_key(actor)
    }

    pub fn statuses(&self) -> Vec<FlightStatus> {
        let flights: Vec<_> = self.table.lock().values().cloned().collect();
        flights.iter().map(|flight| flight.status()).collect()
    }

    /// Not one that waits for a slot or the store: it would not hear that its actor runs.
    pub fn join_existing(&self, actor: &ActorId) -> Option<Waiter> {
        let table = self.table.lock();
        let flight = table.get(actor)?;
        let is_deaf =
            matches!(flight.state.lock().blocked, Some((Blocker::Queue | Blocker::Store, _)));
        if is_deaf { None } else { self.add_waiter(flight) }
    }

    /// `None` at a limit. A new flight is given to `launch`.
    pub fn join(&self, actor: &ActorId, launch: impl FnOnce(Arc<Flight>)) -> Option<Waiter> {
        self.enter(actor, launch, |flight| self.add_waiter(flight))
    }

    /// Asks for one attempt without waiting for it. `false` at a limit.
    pub fn nudge(&self, actor: &ActorId, launch: impl FnOnce(Arc<Flight>)) -> bool {
        let nudge = |flight: &Arc<Flight>| {
            let mut state = flight.state.lock();
            if !state.calling {
                state.nudged_until = Some(Instant::now() + NUDGE_PATIENCE);
            }
            Some(())
        };
        self.enter(actor, launch, nudge).is_some()
    }

    fn enter<T>(
        &self,
        actor: &ActorId,
        launch: impl FnOnce(Arc<Flight>),
        take_part: impl FnOnce(&Arc<Flight>) -> Option<T>,
    ) -> Option<T> {
        let mut table = self.table.lock();
        if let Some(flight) = table.get(actor) {
            return take_part(flight);
        }
        if table.len() >= self.max_flights {
            return None;
        }
        let flight = Flight::new(actor.clone());
        let part = take_part(&flight)?;
        table.insert(actor.clone(), flight.clone());
        drop(table);
        launch(flight);
        Some(part)
    }

    fn add_waiter(&self, flight: &Arc<Flight>) -> Option<Waiter> {
        let mut state = flight.state.lock();
        if self.waiters() >= self.max_waiters || state.waiters.len() >= self.max_waiters_per_actor {
            return None;
        }
        self.waiters.fetch_add(1, Ordering::Relaxed);
        state.joined += 1;
        let (number, (sender, verdict)) = (state.joined, oneshot::channel());
        state.waiters.insert(number, sender);
        Some(Waiter { flight: flight.clone(), number, verdict, all_waiters: self.waiters.clone() })
    }

    /// Closes a flight that has no call under way, if nobody wants it or the replica is draining.
    pub fn close_if_idle(&self, flight: &Flight, draining: bool) -> Demand {
        let mut table = self.table.lock();
        let state = flight.state.lock();
        if state.calling || (!draining && !state.waiters.is_empty()) {
            return Demand::Wanted;
        }
        match state.nudged_until {
            Some(until) if !draining && Instant::now() < until => Demand::NudgedUntil(until),
            _ => {
                table.remove(&flight.actor);
                Demand::Closed
            }
        }
    }

    /// Closes the flight, unless it is closed already, and wakes its waiters.
    pub fn finish(&self, flight: &Arc<Flight>, verdict: Verdict) {
        let mut table = self.table.lock();
        if table.get(&flight.actor).is_some_and(|open| Arc::ptr_eq(open, flight)) {
            table.remove(&flight.actor);
        }
        drop(table);
        let waiters = std::mem::take(&mut flight.state.lock().waiters);
        for waiter in waiters.into_values() {
            let _ = waiter.send(verdict);
        }
    }
}
