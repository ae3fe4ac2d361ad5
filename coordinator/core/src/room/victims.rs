//! Chooses which actors to put to sleep, so that the claims that wait can be granted. The task in
//! `flight::room` calls this module and carries out the evictions.
//!
//! An actor can sleep only after everything that needs it, so a victim is always chosen together
//! with its dependents. The choice that does the least harm comes first: see [`Idleness`].

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rouse_proto::{
    ActorId,
    timing::{self, ms},
};

use super::{ClaimEntry, Leaving, Occupancy, Room, RoomLedger};
use crate::config::{Group, closure};

/// How little an actor would be missed. A greater value makes a better victim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Idleness {
    /// The actor was used this recently, so its new requests would be held while open ones end.
    InUse(Duration),
    /// The actor is not ready, and no request waits for it. Its start would be ended.
    AbandonedStart,
    /// The actor has gone unused for this long.
    Idle(Duration),
}

/// An actor that is to be put to sleep to make room.
pub struct Eviction {
    pub victim: ActorId,
    /// The actor whose start waits for the room.
    pub room_for: ActorId,
    /// The mark that keeps the victim from being claimed until its sleep is over.
    pub leaving: Leaving,
}

/// What is known of the actors while victims are being chosen.
struct EvictionPlan<'a> {
    room: &'a Room,
    /// The actors that may be chosen.
    idleness: BTreeMap<ActorId, Idleness>,
    /// For each actor, the actors that need it and are up or starting.
    dependents: BTreeMap<ActorId, Vec<ActorId>>,
    /// The actors that would be up, if every choice so far were carried out.
    planned: Occupancy,
}

impl Room {
    /// Chooses victims for the waiting claims, in the order of their arrival, and marks each as
    /// leaving. `idleness` has the actors that are up and that no wake or sleep is under way for.
    pub fn choose_victims(
        self: &Arc<Self>,
        idleness: BTreeMap<ActorId, Idleness>,
    ) -> Vec<Eviction> {
        let ledger = &mut *self.ledger.lock();
        let mut plan = EvictionPlan::new(self, ledger, idleness);
        let waiting = ledger.claims.values().filter(|claim| !claim.is_granted());
        let waiting: Vec<_> =
            waiting.map(|claim| (claim.members.clone(), Urgency::of(claim))).collect();
        let (mut evictions, mut exhausted) = (Vec::new(), BTreeSet::new());
        for (members, urgency) in waiting {
            members.iter().for_each(|member| _ = plan.idleness.remove(member));
            let groups = members.iter().filter_map(|member| plan.planned.add(&self.config, member));
            for group in groups.collect::<Vec<_>>() {
                let least = urgency.least_idleness(&group);
                while plan.planned.is_over(&group)
                    && !exhausted.contains(&(group.name.clone(), least))
                {
                    let Some(victims) = plan.take_best(ledger, &group, least) else {
                        exhausted.insert((group.name.clone(), least));
                        break;
                    };
                    // Only an abandoned claim can be granted and have a victim among its members.
                    let is_theirs = |_: &u64, claim: &mut ClaimEntry| {
                        claim.is_granted() && victims.contains(&claim.members[0])
                    };
                    for (_, claim) in ledger.claims.extract_if(.., is_theirs) {
                        claim.claimant.cancel();
                    }
                    evictions.extend(victims.into_iter().map(|victim| Eviction {
                        leaving: self.mark_leaving(ledger, &victim),
                        room_for: members[0].clone(),
                        victim,
                    }));
                }
            }
        }
        evictions
    }

    /// Returns whether a granted claim's start may be ended, because no request has asked for it
    /// for a while, and no window does.
    fn is_abandoned(&self, claim: &ClaimEntry) -> bool {
        // A call that has not brought its actor up yet may still do so after it has been cut off.
        claim.claimant.unattended_for() >= Some(ms(timing::START_ABANDONED_AFTER))
            && (!claim.claimant.is_calling() || self.backend.is_up(&claim.members[0]))
            && self.config.open_window(&claim.members[0]).is_none()
    }
}

/// How much harm a claim may do in order to get its room.
#[derive(Clone, Copy)]
enum Urgency {
    /// No request waits for the claim's actor.
    Unattended,
    /// A request waits, and another actor may yet fall idle by itself.
    Patient,
    /// A request has waited for long enough.
    Pressing,
}

impl Urgency {
    fn of(claim: &ClaimEntry) -> Self {
        match claim.claimant.unattended_for() {
            Some(_) => Self::Unattended,
            None if claim.since.elapsed() < ms(timing::WAIT_FOR_IDLE) => Self::Patient,
            None => Self::Pressing,
        }
    }

    /// Returns the least idleness that a victim in this group may have. Patience is for finding a
    /// better victim, and a group with room for one has no other.
    fn least_idleness(self, group: &Group) -> Idleness {
        match self {
            Self::Unattended => Idleness::Idle(Duration::ZERO),
            Self::Patient if group.max_awake > 1 => Idleness::AbandonedStart,
            Self::Patient | Self::Pressing => Idleness::InUse(Duration::ZERO),
        }
    }
}

impl<'a> EvictionPlan<'a> {
    fn new(room: &'a Room, ledger: &RoomLedger, mut idleness: BTreeMap<ActorId, Idleness>) -> Self {
        let mut present: BTreeSet<_> = room.backend.actors_up().into_iter().collect();
        let granted = ledger.claims.values().filter(|claim| claim.is_granted());
        let (abandoned, wanted): (Vec<_>, Vec<_>) =
            granted.partition(|claim| room.is_abandoned(claim));
        for claim in abandoned {
            idleness.insert(claim.members[0].clone(), Idleness::AbandonedStart);
            let not_started =
                claim.members.iter().filter(|member| present.insert((*member).clone()));
            idleness.extend(not_started.map(|member| (member.clone(), Idleness::AbandonedStart)));
        }
        for member in wanted.iter().flat_map(|claim| &claim.members) {
            idleness.remove(member);
            present.insert(member.clone());
        }
        idleness.retain(|actor, _| !ledger.spared.contains_key(actor));
        present.retain(|actor| !ledger.leaving.contains_key(actor));
        let mut dependents = BTreeMap::<_, Vec<_>>::new();
        for actor in &present {
            for need in room.config.needs(actor) {
                dependents.entry(need).or_default().push(actor.clone());
            }
        }
        Self { room, idleness, dependents, planned: Occupancy::of(&room.config, &present) }
    }

    /// Takes the group's best victim out of the plan, and returns it with all its dependents.
    fn take_best(
        &mut self,
        ledger: &RoomLedger,
        group: &Group,
        least: Idleness,
    ) -> Option<Vec<ActorId>> {
        let is_staying = |actor: &&ActorId| !ledger.leaving.contains_key(*actor);
        let rate = |actor: &ActorId| {
            let victims = closure(actor, |need| {
                let dependents = self.dependents.get(need).into_iter().flatten();
                dependents.filter(is_staying).cloned().collect()
            });
            // `None` sorts first, so one victim that may not be chosen rules out the whole set.
            let worst = victims.iter().map(|victim| self.idleness.get(victim)).min()??;
            Some((*worst, Reverse(victims.len()), victims))
        };
        let (idleness, _, victims) =
            self.planned.members(group).filter(is_staying).filter_map(rate).max()?;
        // Only one actor of a group is drained while in use, since that holds its requests.
        let is_in_group =
            |actor| self.room.config.group(actor).is_some_and(|own| own.name == group.name);
        if idleness < least
            || (idleness < Idleness::AbandonedStart && ledger.leaving.keys().any(is_in_group))
        {
            return None;
        }
        for members in self.planned.0.values_mut() {
            victims.iter().for_each(|victim| _ = members.remove(victim));
        }
        Some(victims)
    }
}
