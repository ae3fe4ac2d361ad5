//! Decides which actors may be up, under `max_awake` and `needs`.
//!
//! A flight makes one [`RoomClaim`] for its actor and all of that actor's needs. The claim is
//! granted whole or not at all, so no start ever holds some room while it waits for more, and
//! starts cannot deadlock. `victims` chooses what to put to sleep for the claims that wait. Nothing
//! here does any I/O: `flight::room` acts on these decisions, and `sleep::drain` asks here before
//! it commits.

mod victims;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rouse_proto::{
    ActorId,
    timing::{self, ms},
};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

pub use self::victims::{Eviction, Idleness};
use crate::{
    backend::Backend,
    config::{Config, Group},
};

/// The flight behind a claim, as far as making room has to know it.
pub trait Claimant: Send + Sync {
    /// Returns for how long no request has asked for the actor, or `None` while one waits.
    fn unattended_for(&self) -> Option<Duration>;

    /// Returns whether a browser on the waiting page has asked for the actor.
    fn has_had_browser(&self) -> bool;

    /// Returns whether a resume call is under way.
    fn is_calling(&self) -> bool;

    /// Ends the flight, and cuts off its resume call.
    fn cancel(&self);
}

/// The claims of one replica, and the actors that are on their way to sleep.
pub struct Room {
    config: Arc<Config>,
    backend: Arc<dyn Backend>,
    ledger: Mutex<RoomLedger>,
    /// The signal that tells the task that grants claims of a change.
    pub changed: Notify,
}

#[derive(Default)]
struct RoomLedger {
    /// The claims by their number, which follows the order of arrival.
    claims: BTreeMap<u64, ClaimEntry>,
    last_number: u64,
    /// The actors that are being put to sleep, each with the number of its [`Leaving`] guards.
    leaving: BTreeMap<ActorId, usize>,
    /// The actors that are not chosen to make room, each until the given time.
    spared: BTreeMap<ActorId, Instant>,
    has_granting_task: bool,
}

struct ClaimEntry {
    /// The flight's own actor comes first, and then all that it needs, directly or not.
    members: Vec<ActorId>,
    /// The time when the claim was made, or when it was granted once that has happened.
    since: Instant,
    claimant: Arc<dyn Claimant>,
    state: watch::Sender<ClaimState>,
}

/// Where a claim stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimState {
    /// The claim is new, or one of its members is still being put to sleep.
    Pending,
    /// The claim waits for room in this group.
    Full(Group),
    /// The members have their room, and none of them is put to sleep for another actor.
    Granted,
}

impl ClaimEntry {
    fn is_granted(&self) -> bool {
        *self.state.borrow() == ClaimState::Granted
    }
}

/// A set of actors, counted by group.
#[derive(Clone, Default)]
struct Occupancy(BTreeMap<Arc<str>, BTreeSet<ActorId>>);

impl Occupancy {
    fn of<'a>(config: &Config, actors: impl IntoIterator<Item = &'a ActorId>) -> Self {
        let mut all = Self::default();
        actors.into_iter().for_each(|actor| _ = all.add(config, actor));
        all
    }

    /// Adds the actor, and returns its group if it takes a place there that it did not have.
    fn add(&mut self, config: &Config, actor: &ActorId) -> Option<Group> {
        let group = config.group(actor)?;
        self.0.entry(group.name.clone()).or_default().insert(actor.clone()).then_some(group)
    }

    fn members(&self, group: &Group) -> impl Iterator<Item = &ActorId> {
        self.0.get(&group.name).into_iter().flatten()
    }

    fn has(&self, group: &Group, actor: &ActorId) -> bool {
        self.0.get(&group.name).is_some_and(|members| members.contains(actor))
    }

    fn is_over(&self, group: &Group) -> bool {
        self.0.get(&group.name).is_some_and(|members| members.len() > group.max_awake)
    }
}

impl Room {
    /// Returns a room with no claims, which asks `backend` which actors are up.
    pub fn new(config: Arc<Config>, backend: Arc<dyn Backend>) -> Arc<Self> {
        Arc::new(Self { config, backend, ledger: Mutex::default(), changed: Notify::new() })
    }

    /// Queues a claim for the actor and all its needs. The second value is `true` if the caller has
    /// to start the task that calls [`Self::grant`], since none is running.
    pub fn claim(
        self: &Arc<Self>,
        actor: &ActorId,
        claimant: Arc<dyn Claimant>,
    ) -> (RoomClaim, bool) {
        let members = self.config.with_all_needs(actor);
        let (sender, state) = watch::channel(ClaimState::Pending);
        let mut ledger = self.ledger.lock();
        ledger.last_number += 1;
        let number = ledger.last_number;
        let entry = ClaimEntry { members, since: Instant::now(), claimant, state: sender };
        ledger.claims.insert(number, entry);
        self.changed.notify_one();
        let has_task = std::mem::replace(&mut ledger.has_granting_task, true);
        (RoomClaim { room: self.clone(), number, state }, !has_task)
    }

    /// Grants every claim that fits, with room kept for all that wait ahead of it. Returns whether
    /// any still waits. If none does, the caller's task has to end.
    pub fn grant(&self) -> bool {
        let (config, ledger) = (&*self.config, &mut *self.ledger.lock());
        ledger.spared.retain(|_, until| Instant::now() < *until);
        let (granted, mut waiting): (Vec<_>, Vec<_>) =
            ledger.claims.values_mut().partition(|claim| claim.is_granted());
        let up = self.backend.actors_up();
        let reserved = granted.iter().flat_map(|claim| &claim.members);
        let mut taken =
            Occupancy::of(config, up.iter().chain(reserved).chain(ledger.leaving.keys()));
        let mut wanted = taken.clone();
        for ClaimEntry { members, since, state, .. } in &mut waiting {
            members.iter().for_each(|member| _ = wanted.add(config, member));
            let full = members.iter().find_map(|member| {
                let group = config.group(member)?;
                (!taken.has(&group, member) && wanted.is_over(&group)).then_some(group)
            });
            let is_leaving = members.iter().any(|member| ledger.leaving.contains_key(member));
            let next = match full {
                Some(group) => ClaimState::Full(group),
                None if is_leaving => ClaimState::Pending,
                None => {
                    members.iter().for_each(|member| _ = taken.add(config, member));
                    *since = Instant::now();
                    ClaimState::Granted
                }
            };
            state.send_if_modified(|state| std::mem::replace(state, next.clone()) != next);
        }
        ledger.has_granting_task = waiting.iter().any(|claim| !claim.is_granted());
        ledger.has_granting_task
    }

    /// Returns an actor that is up or starting and that needs this one, if there is one.
    pub fn needed_by(&self, need: &ActorId) -> Option<ActorId> {
        self.find_dependent(&self.ledger.lock(), need)
    }

    fn find_dependent(&self, ledger: &RoomLedger, need: &ActorId) -> Option<ActorId> {
        let mut granted = ledger.claims.values().filter(|claim| claim.is_granted());
        let starting = granted.find(|claim| claim.members[1..].contains(need));
        let needs_it = |actor: &ActorId| self.config.needs(actor).contains(need);
        let find_up = || self.backend.actors_up().into_iter().find(needs_it);
        starting.map(|claim| claim.members[0].clone()).or_else(find_up)
    }

    /// Marks an actor whose suspend is about to be committed. With `heeds_dependents`, it fails
    /// with an actor that needs this one, if there is any. The check and the mark are one step, so
    /// no dependent can start in between.
    pub fn begin_stop(
        self: &Arc<Self>,
        actor: &ActorId,
        heeds_dependents: bool,
    ) -> Result<Leaving, ActorId> {
        let mut ledger = self.ledger.lock();
        match heeds_dependents.then(|| self.find_dependent(&ledger, actor)).flatten() {
            Some(dependent) => Err(dependent),
            None => Ok(self.mark_leaving(&mut ledger, actor)),
        }
    }

    fn mark_leaving(self: &Arc<Self>, ledger: &mut RoomLedger, actor: &ActorId) -> Leaving {
        *ledger.leaving.entry(actor.clone()).or_default() += 1;
        Leaving { room: self.clone(), actor: actor.clone() }
    }

    /// Returns whether the actor is on its way to sleep.
    pub fn is_leaving(&self, actor: &ActorId) -> bool {
        self.ledger.lock().leaving.contains_key(actor)
    }

    /// Returns whether an actor that needs this one is on its way to sleep.
    pub fn has_leaving_dependent(&self, need: &ActorId) -> bool {
        self.ledger.lock().leaving.keys().any(|actor| self.config.needs(actor).contains(need))
    }

    /// Returns when the next actor that has been spared may be chosen again.
    pub fn next_end_of_sparing(&self) -> Option<Instant> {
        self.ledger.lock().spared.values().min().copied()
    }

    /// Keeps the actor from being chosen to make room for this long.
    pub fn spare(&self, actor: &ActorId, time: Duration) {
        self.ledger.lock().spared.insert(actor.clone(), Instant::now() + time);
    }
}

/// A flight's claim on room. Dropping it gives the room up, except to the members that are up by
/// then.
pub struct RoomClaim {
    room: Arc<Room>,
    number: u64,
    /// Where the claim stands, which changes as [`Room::grant`] reviews it.
    pub state: watch::Receiver<ClaimState>,
}

impl Drop for RoomClaim {
    fn drop(&mut self) {
        let mut ledger = self.room.ledger.lock();
        let claim = ledger.claims.remove(&self.number);
        // The requests that have waited for this start get their turn before the next claim's.
        if let Some(claim) = claim.filter(ClaimEntry::is_granted) {
            let longest = ms(timing::LONGEST_TURN);
            let turn = match claim.claimant.has_had_browser() {
                true => longest,
                false => claim.since.elapsed().clamp(ms(timing::SHORTEST_TURN), longest),
            };
            let turn_ends = Instant::now() + turn;
            ledger.spared.insert(claim.members[0].clone(), turn_ends);
        }
        self.room.changed.notify_one();
    }
}

/// The mark of an actor that is being put to sleep. No claim that includes the actor is granted
/// until the mark is dropped, so the room that it frees goes to whoever asked first.
pub struct Leaving {
    room: Arc<Room>,
    actor: ActorId,
}

impl Drop for Leaving {
    fn drop(&mut self) {
        let leaving = &mut self.room.ledger.lock().leaving;
        match leaving.get_mut(&self.actor) {
            Some(guards @ 2..) => *guards -= 1,
            _ => _ = leaving.remove(&self.actor),
        }
        self.room.changed.notify_one();
    }
}
