//! Keeps actors running during their `awake` windows.
//!
//! Each second, [`follow_windows`] asks which windows are open, and gives each such actor a task
//! that looks it up and wakes it. Nothing is worked out ahead, so a clock that is stepped, or a
//! changed schedule, counts from the next second. Every replica does this, and the actor's lease
//! keeps them to one resume. `sleep` and `flight::room` ask [`is_kept_awake`] before they choose an
//! actor.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rouse_proto::{ActorId, timing::Millis};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::DropGuard;

use crate::{
    cooldown::COOLDOWN,
    flight::{self, Flights, WaiterKind},
    gate::{Pool, Priority},
    lease::StoreResult,
    record::{Change, Observation, Reading},
    replica::ReplicaState,
    state::ActorState,
    trace::Trace,
};

const TICK: Duration = Duration::from_secs(1);
/// An actor in an open window is looked up this often, since not every backend tells of an exit.
const LOOK_INTERVAL: Duration = Duration::from_secs(10);
/// Windows may use one in this many of the replica's resume slots, which leaves the rest to requests.
const SLOTS_PER_WINDOW_SLOT: usize = 8;
/// A wake gives its slot up after this long, so that a few slow starts do not hold up the others.
const SLOT_KEPT: Duration = Duration::from_secs(30);
/// A wake that comes this long after the last one starts the backoff afresh.
const STABLE_AFTER: Duration = Duration::from_secs(60);

/// Returns whether a window keeps the actor awake: one is open, and no operator has put the actor to
/// sleep since it opened.
pub fn is_kept_awake(replica: &ReplicaState, actor: &ActorId, reading: &Reading) -> bool {
    // Each of the two is a window's start, and `None` is less than any time.
    replica.config.open_window(actor) > reading.dismissed
}

/// Writes down that an operator has put the actor to sleep, if one of its windows is open.
pub async fn dismiss(replica: &ReplicaState, actor: &ActorId) -> StoreResult<()> {
    let Some(window) = replica.config.open_window(actor) else { return Ok(()) };
    replica.records.change(actor, &Change::Dismiss { window }).await.map(drop)
}

/// Runs a [`WindowTask`] for each actor for as long as it has an open window. Returns when the
/// replica begins to shut down.
pub async fn follow_windows(replica: Arc<ReplicaState>, flights: Arc<Flights>) {
    let slots = Pool::new((replica.config.max_concurrent_resumes / SLOTS_PER_WINDOW_SLOT).max(1));
    let start_task = |actor: &ActorId| {
        let (actor, ended) = (actor.clone(), replica.draining.child_token());
        let (flights, slots) = (flights.clone(), slots.clone());
        let task = WindowTask { replica: replica.clone(), flights, slots, actor };
        let task = ended.clone().run_until_cancelled_owned(task.run());
        (replica.deps.spawn)(Box::pin(async move { _ = task.await }));
        ended.drop_guard()
    };
    let mut tasks = BTreeMap::<ActorId, DropGuard>::new();
    while !replica.draining.is_cancelled() {
        let mut closed = std::mem::take(&mut tasks);
        for actor in replica.config.listed.iter().flat_map(|listed| listed.scheduled()) {
            if replica.config.open_window(&actor).is_some() {
                let task = closed.remove(&actor).unwrap_or_else(|| start_task(&actor));
                tasks.insert(actor, task);
            }
        }
        // The idle check of an actor in a window was put off, and is due now that the window has closed.
        closed.into_keys().for_each(|actor| replica.records.schedule().end_pause(&actor));
        sleep(TICK).await;
    }
}

/// The task that keeps one actor running while it has an open window.
struct WindowTask {
    replica: Arc<ReplicaState>,
    flights: Arc<Flights>,
    /// The limit on the wakes that windows have under way on this replica.
    slots: Pool,
    actor: ActorId,
}

/// What one look at an actor in an open window has found.
enum Finding {
    /// The actor runs, an operator has put it to sleep, or its lookup has failed. The next regular
    /// look is soon enough.
    Settled,
    /// The actor has to be woken from this state.
    Down(Box<ActorState>),
    /// A wake or a sleep is under way, or the store has failed.
    Unclear,
}

impl WindowTask {
    async fn run(self) {
        let (mut wakes_in_a_row, mut last_wake) = (0, Instant::now());
        loop {
            let window = self.replica.config.open_window(&self.actor);
            match self.look().await {
                Finding::Settled => self.until_worth_a_look(window).await,
                Finding::Unclear => sleep(TICK).await,
                Finding::Down(_) => {
                    // An actor that exits as soon as it is ready backs off like one that fails to start.
                    if last_wake.elapsed() > STABLE_AFTER {
                        wakes_in_a_row = 0;
                    }
                    Box::pin(self.wake()).await;
                    last_wake = Instant::now();
                    sleep(COOLDOWN.pause(wakes_in_a_row)).await;
                    wakes_in_a_row = wakes_in_a_row.saturating_add(1);
                }
            }
        }
    }

    /// Returns when the next regular look is due, or sooner if another window than `window` has
    /// opened, or the backend shows that the actor or a need has gone down.
    async fn until_worth_a_look(&self, window: Option<Millis>) {
        let (ReplicaState { config, deps, .. }, actor) = (&*self.replica, &self.actor);
        let all = config.with_all_needs(actor);
        let count_up = || all.iter().filter(|one| deps.backend.is_up(one)).count();
        let (began, were_up) = (Instant::now(), count_up());
        loop {
            sleep(TICK).await;
            let has_gone_down = count_up() < were_up;
            if has_gone_down
                || began.elapsed() >= LOOK_INTERVAL
                || config.open_window(actor) > window
            {
                return;
            }
        }
    }

    /// Looks the actor up, and brings its record up to date if it runs, which does not count as use.
    /// A need that has crashed under it is woken again.
    async fn look(&self) -> Finding {
        let (replica, actor) = (&self.replica, &self.actor);
        let Ok(found) = replica.look_up(actor, Priority::Again, None, &Trace::default()).await
        else {
            return Finding::Settled;
        };
        // The record is read after the lookup, since an operator's sleep writes its dismissal before
        // the actor stops.
        let reading = match replica.records.change(actor, &Change::Read).await {
            Ok(reading) if !reading.is_leased && !replica.room.is_leaving(actor) => reading,
            _ => return Finding::Unclear,
        };
        let is_wanted = is_kept_awake(replica, actor, &reading);
        let is_half_stopped = reading.record.is_some_and(|record| record.stopping_since.is_some());
        match found {
            _ if is_half_stopped && is_wanted => Finding::Down(ActorState::Stopping.into()),
            None if is_wanted => Finding::Down(ActorState::Asleep.into()),
            Some(found) if !is_half_stopped => {
                let seen = Observation::of(&found.route, &replica.config.policy(actor));
                let _ = replica.records.change(actor, &Change::Seen { seen }).await;
                if is_wanted {
                    let all = replica.config.with_all_needs(actor);
                    all.iter().for_each(|one| flight::restore_needs(replica, &self.flights, one));
                }
                Finding::Settled
            }
            _ => Finding::Settled,
        }
    }

    /// Waits for a turn behind the requests, and then wakes the actor if that is still called for.
    async fn wake(&self) {
        let (replica, actor) = (&self.replica, &self.actor);
        let share = replica.spaces.share(actor);
        let slot = self.slots.take(share, Priority::FirstTry).await;
        // The flight takes a resume slot of its own. This one only waits until no request is queued.
        drop(replica.resume_slots.take(share, Priority::Again).await);
        let Finding::Down(state) = self.look().await else { return };
        if replica.cooldowns.recent_failure(actor).is_some()
            || flight::has_need_in_maintenance(replica, actor)
        {
            return;
        }
        let mut trace = Trace::default();
        trace.origin = Some("its `awake` window".into());
        let launch = |flight| flight::launch(replica, &self.flights, flight, *state, None, &trace);
        let joined =
            self.flights.join(&actor.clone().into(), share, WaiterKind::Background, launch);
        let Some(mut waiter) = joined else { return };
        if timeout(SLOT_KEPT, waiter.result()).await.is_err() {
            drop(slot);
            waiter.result().await;
        }
    }
}
