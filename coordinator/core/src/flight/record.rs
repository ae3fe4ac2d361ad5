//! What a flight's task and the requests that wait on it know of each other.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rouse_proto::{ActorId, Endpoint, PortName, Reason};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, oneshot, watch},
    time::Instant,
};

use crate::{
    gate::Share,
    state::{Found, Obstacle},
};

/// How long a flight goes on trying to make the one attempt that a hold of 0 asks for.
const NUDGE_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub enum Verdict {
    Awake(Found),
    Failed(Reason),
    /// Nobody wants it any more, or this replica is draining.
    Dropped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Holder,
    Follower,
    /// Waiting for a lookup, a resume slot, the lease store or the ready check.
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

impl FlightStatus {
    pub(crate) fn pending(actor: ActorId, age: Duration, obstacle: Obstacle) -> Self {
        let (role, Obstacle { reason: obstacle, cause }) = (Role::Pending, obstacle);
        Self { actor, role, holder: None, age, attempts: 0, obstacle, cause, waiters: 0 }
    }
}

pub enum Demand {
    None,
    Wanted,
    NudgedUntil(Instant),
}

pub struct Flight {
    pub actor: ActorId,
    pub port: Option<PortName>,
    pub share: Share,
    /// A passenger has left, or a call has ended.
    pub may_be_idle: Notify,
    /// A request has joined without looking for itself.
    pub prompted: Notify,
    /// The reason of the obstacle, for the lease to pass on.
    reason: watch::Sender<Reason>,
    started: Instant,
    state: Mutex<State>,
}

struct State {
    passengers: BTreeMap<u64, oneshot::Sender<Verdict>>,
    last_number: u64,
    nudged_until: Option<Instant>,
    calling: bool,
    role: Role,
    holder: Option<String>,
    attempts: u32,
    obstacle: Obstacle,
    /// Named in place of the obstacle for as long as it lasts.
    blocked: Option<(Blocker, Obstacle)>,
    last_look: Instant,
    is_prompted: bool,
    /// The last passenger that is known to have come before the actor was awake.
    last_early_number: u64,
}

impl State {
    fn obstacle(&self) -> &Obstacle {
        self.blocked.as_ref().map_or(&self.obstacle, |(_, obstacle)| obstacle)
    }
}

impl Flight {
    pub fn new(Endpoint { actor, port }: Endpoint, share: Share) -> Arc<Self> {
        let state = State {
            passengers: BTreeMap::new(),
            last_number: 0,
            nudged_until: None,
            calling: false,
            role: Role::Pending,
            holder: None,
            attempts: 0,
            obstacle: Obstacle::STARTING,
            blocked: None,
            last_look: Instant::now(),
            is_prompted: false,
            last_early_number: 0,
        };
        Arc::new(Self {
            actor,
            port,
            share,
            may_be_idle: Notify::new(),
            prompted: Notify::new(),
            reason: watch::Sender::new(Obstacle::STARTING.reason),
            started: Instant::now(),
            state: Mutex::new(state),
        })
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint { actor: self.actor.clone(), port: self.port.clone() }
    }

    pub fn board(self: &Arc<Self>) -> Passenger {
        let (mut state, (sender, verdict)) = (self.state.lock(), oneshot::channel());
        state.last_number += 1;
        let number = state.last_number;
        state.passengers.insert(number, sender);
        Passenger { flight: self.clone(), number, verdict }
    }

    /// Asks for one attempt without waiting for it.
    pub fn nudge(&self) {
        let mut state = self.state.lock();
        if !state.calling {
            state.nudged_until = Some(Instant::now() + NUDGE_PATIENCE);
        }
    }

    /// A call under way goes on, wanted or not.
    pub fn demand(&self, draining: bool) -> Demand {
        let state = self.state.lock();
        match state.nudged_until {
            _ if state.calling => Demand::Wanted,
            _ if draining => Demand::None,
            _ if !state.passengers.is_empty() => Demand::Wanted,
            Some(until) if Instant::now() < until => Demand::NudgedUntil(until),
            _ => Demand::None,
        }
    }

    pub fn announce(&self, verdict: Verdict) {
        let passengers = std::mem::take(&mut self.state.lock().passengers);
        for passenger in passengers.into_values() {
            let _ = passenger.send(verdict.clone());
        }
    }

    /// Asks for a look soon: the actor may be running although the flight has not heard so.
    pub fn prompt(&self) {
        if !std::mem::replace(&mut self.state.lock().is_prompted, true) {
            self.prompted.notify_one();
        }
    }

    /// When the actor was last looked up, and whether a request has joined since.
    pub fn last_look(&self) -> (Instant, bool) {
        let state = self.state.lock();
        (state.last_look, state.is_prompted)
    }

    pub fn note_look(&self) {
        let mut state = self.state.lock();
        (state.last_look, state.is_prompted) = (Instant::now(), false);
    }

    /// Those on board have had to wait for the actor.
    pub fn note_not_awake(&self) {
        let mut state = self.state.lock();
        state.last_early_number = state.last_number;
    }

    pub fn obstacle(&self) -> Obstacle {
        self.state.lock().obstacle().clone()
    }

    pub fn role(&self) -> Role {
        self.state.lock().role
    }

    pub fn reason(&self) -> Reason {
        *self.reason.borrow()
    }

    pub fn reason_changes(&self) -> watch::Receiver<Reason> {
        let mut changes = self.reason.subscribe();
        if self.reason() != Obstacle::STARTING.reason {
            changes.mark_changed();
        }
        changes
    }

    pub fn set_obstacle(&self, obstacle: Obstacle) {
        self.change_obstacle(|state| state.obstacle = obstacle);
    }

    pub fn block(&self, blocker: Blocker, obstacle: Obstacle) {
        self.change_obstacle(|state| state.blocked = Some((blocker, obstacle)));
    }

    pub fn unblock(&self, blocker: Blocker) {
        self.change_obstacle(|state| drop(state.blocked.take_if(|(by, _)| *by == blocker)));
    }

    fn change_obstacle(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let reason = state.obstacle().reason;
        self.reason.send_if_modified(|shown| std::mem::replace(shown, reason) != reason);
    }

    pub fn set_role(&self, role: Role, holder: Option<&str>) {
        let mut state = self.state.lock();
        (state.role, state.holder) = (role, holder.map(str::to_owned));
    }

    /// Until the guard is dropped, the flight keeps its passengers and its lease, wanted or not.
    pub fn begin_call(&self) -> Calling<'_> {
        self.change_obstacle(|state| {
            state.blocked = None;
            state.calling = true;
            state.attempts += 1;
            state.nudged_until = None;
        });
        Calling(self)
    }

    pub fn status(&self) -> FlightStatus {
        let state = self.state.lock();
        let (actor, age) = (self.actor.clone(), self.started.elapsed());
        FlightStatus {
            role: state.role,
            holder: state.holder.clone(),
            attempts: state.attempts,
            ..FlightStatus::pending(actor, age, state.obstacle().clone())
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

/// A request that waits for a flight's verdict. It leaves by being dropped.
pub struct Passenger {
    flight: Arc<Flight>,
    number: u64,
    verdict: oneshot::Receiver<Verdict>,
}

impl Passenger {
    pub async fn verdict(&mut self) -> Verdict {
        (&mut self.verdict).await.unwrap_or(Verdict::Dropped)
    }

    pub fn obstacle(&self) -> Reason {
        self.flight.reason()
    }

    /// `false` if the actor may have been awake when it came.
    pub fn has_waited(&self) -> bool {
        self.number <= self.flight.state.lock().last_early_number
    }
}

impl Drop for Passenger {
    fn drop(&mut self) {
        let mut state = self.flight.state.lock();
        if state.passengers.remove(&self.number).is_some() && state.passengers.is_empty() {
            self.flight.may_be_idle.notify_one();
        }
    }
}
