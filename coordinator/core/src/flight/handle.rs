//! The state that a flight's task shares with the requests that wait on it. Requests join and leave
//! a [`Flight`] here, and the task publishes its role, its obstacle and in the end its result.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rouse_proto::{ActorId, Endpoint, PortName, Reason, v1::Mode};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, oneshot, watch},
    time::Instant,
};

use crate::{
    gate::Share,
    room::Claimant,
    state::{Obstacle, TimedRoute},
};

/// How long a flight goes on trying to make the one attempt that a hold of 0 asks for.
const NUDGE_TIMEOUT: Duration = Duration::from_secs(15);

/// How a flight ended, as its waiters are told.
#[derive(Clone, Debug)]
pub enum FlightResult {
    /// The actor is ready at this route.
    Awake(TimedRoute),
    /// The wake failed for a reason that no retry can help.
    Failed(Reason),
    /// Nobody wants the flight any more, it was cancelled to make room, or this replica is shutting
    /// down.
    Dropped,
}

/// How a flight stands towards its actor's lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The flight resumes the actor itself.
    Holder,
    /// The flight waits for another flight or a drain, which has the lease.
    Follower,
    /// The flight neither holds nor follows the lease. It waits for something else, such as a
    /// lookup, a resume slot, the lease store or the ready check.
    Pending,
}

impl Role {
    /// Returns the name that metrics use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Holder => "holder",
            Self::Follower => "follower",
            Self::Pending => "pending",
        }
    }
}

/// What waits for a flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaiterKind {
    /// A request waits. Only for a request is room taken from an actor that is in use.
    Request,
    /// A request waits whose browser is shown the waiting page, and loads the real one only later.
    Browser,
    /// A dependent's flight or an `awake` window waits.
    Background,
    /// A tunnel's control frame waits. A wake that has no other kind of waiter is brief.
    ControlFrame,
}

/// What a flight can be stuck on besides the resume itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocker {
    /// The flight waits for a resume slot.
    Queue,
    /// The lease store is slow or failing.
    Store,
    /// A lookup is slow or failing.
    Lookup,
}

/// A snapshot of one actor's wake on this replica, for metrics and the status page.
#[derive(Clone, Debug)]
pub struct FlightStatus {
    /// The actor that is being woken.
    pub actor: ActorId,
    /// How the flight stands towards the lease.
    pub role: Role,
    /// The name of the replica that holds the lease, if the flight knows of one.
    pub holder: Option<String>,
    /// How long ago the flight began, or the wait if there is no flight.
    pub age: Duration,
    /// How many resume calls this flight has made.
    pub attempts: u32,
    /// The reason that a waiter would be given if its deadline passed.
    pub obstacle: Reason,
    /// The details of the obstacle for operators, if any are known.
    pub cause: Option<String>,
    /// How many requests wait for the actor on this replica.
    pub waiters: usize,
}

impl FlightStatus {
    /// Returns a status with the role `Pending`, no attempts and no waiters.
    pub(crate) fn pending(actor: ActorId, age: Duration, obstacle: Obstacle) -> Self {
        let (role, Obstacle { reason: obstacle, cause }) = (Role::Pending, obstacle);
        Self { actor, role, holder: None, age, attempts: 0, obstacle, cause, waiters: 0 }
    }
}

/// Whether a flight has a reason to go on.
pub enum FlightDemand {
    /// The flight should end.
    None,
    /// The flight has a waiter, or a resume call under way.
    Wanted,
    /// The flight has no waiter, but has been asked to keep going until this time.
    NudgedUntil(Instant),
}

/// The shared state of one wake, for one address of one actor.
pub struct Flight {
    pub actor: ActorId,
    /// The named port that has to become ready, or `None` for the actor's own address.
    pub port: Option<PortName>,
    /// The share that the flight and its resume calls count against.
    pub share: Share,
    /// The signal that the demand may have ended, because the last waiter has left, a call has
    /// ended or the flight was cancelled.
    pub may_be_idle: Notify,
    /// The signal that a request has joined without looking the actor up for itself.
    pub prompted: Notify,
    /// The reason of the current obstacle, which the lease passes on to followers.
    reason: watch::Sender<Reason>,
    started: Instant,
    state: Mutex<FlightState>,
}

struct FlightState {
    waiters: BTreeMap<u64, oneshot::Sender<FlightResult>>,
    last_number: u64,
    /// How many of the waiters are requests.
    requests: usize,
    /// Whether nothing but control frames has asked for the flight so far.
    is_brief: bool,
    /// Whether any waiter so far has been a browser.
    has_had_browser: bool,
    /// When a request last asked for the actor, or stopped waiting for it.
    last_request: Instant,
    is_cancelled: bool,
    nudged_until: Option<Instant>,
    /// Whether a resume call is under way.
    calling: bool,
    role: Role,
    holder: Option<String>,
    attempts: u32,
    obstacle: Obstacle,
    /// A blocker's obstacle, which is shown in place of `obstacle` for as long as it lasts.
    blocked: Option<(Blocker, Obstacle)>,
    last_look: Instant,
    is_prompted: bool,
    /// The number of the last waiter that is known to have come before the actor was awake.
    last_early_number: u64,
}

impl FlightState {
    fn obstacle(&self) -> &Obstacle {
        self.blocked.as_ref().map_or(&self.obstacle, |(_, obstacle)| obstacle)
    }
}

impl Flight {
    /// Returns a flight that has no waiters and no task yet.
    pub fn new(Endpoint { actor, port }: Endpoint, share: Share) -> Arc<Self> {
        let state = FlightState {
            waiters: BTreeMap::new(),
            last_number: 0,
            requests: 0,
            is_brief: true,
            has_had_browser: false,
            last_request: Instant::now(),
            is_cancelled: false,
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

    /// Returns the actor together with the port, which is the flight's key in the table.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint { actor: self.actor.clone(), port: self.port.clone() }
    }

    /// Returns whether nothing but control frames has asked for the flight so far.
    pub fn is_brief(&self) -> bool {
        self.state.lock().is_brief
    }

    /// Returns the mode in which the flight touches records. That counts as use of the actor, unless
    /// the flight is brief.
    pub fn mode(&self) -> Mode {
        if self.is_brief() { Mode::TunnelControl } else { Mode::Wait }
    }

    /// Adds a waiter, which leaves the flight again when it is dropped.
    pub fn add_waiter(self: &Arc<Self>, kind: WaiterKind) -> FlightWaiter {
        let (mut state, (sender, result)) = (self.state.lock(), oneshot::channel());
        let is_request = matches!(kind, WaiterKind::Request | WaiterKind::Browser);
        state.has_had_browser |= kind == WaiterKind::Browser;
        state.is_brief &= kind == WaiterKind::ControlFrame;
        state.last_number += 1;
        state.requests += usize::from(is_request);
        let number = state.last_number;
        state.waiters.insert(number, sender);
        FlightWaiter { flight: self.clone(), number, is_request, result }
    }

    /// Asks for one attempt without waiting for it.
    pub fn nudge(&self) {
        let mut state = self.state.lock();
        (state.last_request, state.is_brief) = (Instant::now(), false);
        drop(state);
        self.keep_going_for(NUDGE_TIMEOUT);
    }

    /// Keeps the flight going until its next resume call, or for this long, even with no waiter.
    pub fn keep_going_for(&self, time: Duration) {
        let mut state = self.state.lock();
        if !state.calling {
            state.nudged_until = state.nudged_until.max(Some(Instant::now() + time));
        }
    }

    /// Returns whether the flight should go on. A resume call under way keeps it going even with no
    /// waiter or during a shutdown, unless the flight has been cancelled.
    pub fn demand(&self, draining: bool) -> FlightDemand {
        let state = self.state.lock();
        match state.nudged_until {
            _ if state.is_cancelled => FlightDemand::None,
            _ if state.calling => FlightDemand::Wanted,
            _ if draining => FlightDemand::None,
            _ if !state.waiters.is_empty() => FlightDemand::Wanted,
            Some(until) if Instant::now() < until => FlightDemand::NudgedUntil(until),
            _ => FlightDemand::None,
        }
    }

    /// Sends the result to every waiter, and removes them all.
    pub fn announce(&self, result: FlightResult) {
        let waiters = std::mem::take(&mut self.state.lock().waiters);
        for waiter in waiters.into_values() {
            let _ = waiter.send(result.clone());
        }
    }

    /// Asks for a lookup soon, because the actor may be running although the flight has not heard
    /// so.
    pub fn prompt(&self) {
        if !std::mem::replace(&mut self.state.lock().is_prompted, true) {
            self.prompted.notify_one();
        }
    }

    /// Returns when the actor was last looked up, and whether a request has joined since.
    pub fn last_look(&self) -> (Instant, bool) {
        let state = self.state.lock();
        (state.last_look, state.is_prompted)
    }

    /// Notes that a lookup begins, which answers any prompt.
    pub fn note_look(&self) {
        let mut state = self.state.lock();
        (state.last_look, state.is_prompted) = (Instant::now(), false);
    }

    /// Notes that the actor was not awake yet, so the present waiters count as having waited for
    /// it.
    pub fn note_not_awake(&self) {
        let mut state = self.state.lock();
        state.last_early_number = state.last_number;
    }

    /// Returns what the flight is waiting on, with the cause.
    pub fn obstacle(&self) -> Obstacle {
        self.state.lock().obstacle().clone()
    }

    /// Returns how the flight stands towards the lease.
    pub fn role(&self) -> Role {
        self.state.lock().role
    }

    /// Returns the reason that a waiter would be given if its deadline passed.
    pub fn reason(&self) -> Reason {
        *self.reason.borrow()
    }

    /// Returns a receiver of the obstacle's reason. A reason other than the initial one counts as a
    /// change, so that a new lease passes it on at once.
    pub fn reason_changes(&self) -> watch::Receiver<Reason> {
        let mut changes = self.reason.subscribe();
        if self.reason() != Obstacle::STARTING.reason {
            changes.mark_changed();
        }
        changes
    }

    /// Sets what the wake is waiting on. A blocker's obstacle hides this one while it lasts.
    pub fn set_obstacle(&self, obstacle: Obstacle) {
        self.change_obstacle(|state| state.obstacle = obstacle);
    }

    /// Shows this obstacle in place of the wake's own, until the blocker is lifted or replaced.
    pub fn block(&self, blocker: Blocker, obstacle: Obstacle) {
        self.change_obstacle(|state| state.blocked = Some((blocker, obstacle)));
    }

    /// Lifts the blocker, unless another has replaced it.
    pub fn unblock(&self, blocker: Blocker) {
        self.change_obstacle(|state| drop(state.blocked.take_if(|(by, _)| *by == blocker)));
    }

    fn change_obstacle(&self, change: impl FnOnce(&mut FlightState)) {
        let mut state = self.state.lock();
        change(&mut state);
        let reason = state.obstacle().reason;
        self.reason.send_if_modified(|shown| std::mem::replace(shown, reason) != reason);
    }

    /// Sets the flight's role, and the name of the replica that holds the lease.
    pub fn set_role(&self, role: Role, holder: Option<&str>) {
        let mut state = self.state.lock();
        (state.role, state.holder) = (role, holder.map(str::to_owned));
    }

    /// Counts a resume call. Until the guard is dropped, the flight keeps its waiters and its
    /// lease, whether or not anybody wants the actor.
    pub fn begin_call(&self) -> ResumeCallGuard<'_> {
        self.change_obstacle(|state| {
            state.blocked = None;
            state.calling = true;
            state.attempts += 1;
            state.nudged_until = None;
        });
        ResumeCallGuard(self)
    }

    /// Returns a snapshot of the flight. The caller fills in `waiters`, which is left at 0.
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

impl Claimant for Flight {
    fn unattended_for(&self) -> Option<Duration> {
        let state = self.state.lock();
        (state.requests == 0).then(|| state.last_request.elapsed())
    }

    fn has_had_browser(&self) -> bool {
        self.state.lock().has_had_browser
    }

    fn is_calling(&self) -> bool {
        self.state.lock().calling
    }

    fn cancel(&self) {
        self.state.lock().is_cancelled = true;
        self.may_be_idle.notify_one();
    }
}

/// A guard that marks a flight's resume call as under way until it is dropped.
pub struct ResumeCallGuard<'a>(&'a Flight);

impl Drop for ResumeCallGuard<'_> {
    fn drop(&mut self) {
        self.0.state.lock().calling = false;
        self.0.may_be_idle.notify_one();
    }
}

/// A place among those that wait for a flight's result. Dropping it leaves the flight.
pub struct FlightWaiter {
    flight: Arc<Flight>,
    number: u64,
    is_request: bool,
    result: oneshot::Receiver<FlightResult>,
}

impl FlightWaiter {
    /// Waits for the flight to end. The future may be dropped, and the method called again.
    pub async fn result(&mut self) -> FlightResult {
        (&mut self.result).await.unwrap_or(FlightResult::Dropped)
    }

    /// Returns the reason to give if the waiter's deadline passes.
    pub fn obstacle(&self) -> Reason {
        self.flight.reason()
    }

    /// Returns whether the waiter has waited for a wake. The answer is `false` if the actor may
    /// have been awake when the waiter came.
    pub fn has_waited(&self) -> bool {
        self.number <= self.flight.state.lock().last_early_number
    }
}

impl Drop for FlightWaiter {
    fn drop(&mut self) {
        let mut state = self.flight.state.lock();
        if self.is_request {
            (state.requests, state.last_request) = (state.requests - 1, Instant::now());
        }
        if state.waiters.remove(&self.number).is_some() && state.waiters.is_empty() {
            self.flight.may_be_idle.notify_one();
        }
    }
}
