//! The records that this replica knows of, with a timer for when each is next worth a look.
//! `client` updates the schedule from every reply of the store, and `sleep::sweep` acts on the
//! timers.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use rouse_proto::{ActorId, timing::Millis, v1::TunnelKinds};
use tokio::time::Instant;

use super::{Phase, Reading};
use crate::config::Idle;

/// A record that is not due is still looked at this often, because its actor may have stopped by
/// itself.
pub const REVIEW: Duration = Duration::from_secs(600);
const MOST_ACTORS: usize = 1_000_000;

/// This replica's view of the awake actors, ordered by when each has to be checked for idleness.
#[derive(Default)]
pub struct Schedule {
    entries: HashMap<ActorId, ScheduleEntry>,
    timers: BTreeSet<(Instant, ActorId)>,
}

/// What this replica last heard about one actor's record.
pub struct ScheduleEntry {
    /// The record's `created_at`, and a time on this replica's clock that is no earlier.
    created: Option<(Millis, Instant)>,
    /// When the record was last read, by the store's clock, so that a reply that was overtaken
    /// changes nothing.
    read_at: Millis,
    /// When the actor last came up in a reading, a scan or the backend's list.
    pub heard: Instant,
    is_awake: bool,
    /// Whether the last reading showed a committed suspend.
    pub is_stopping: bool,
    /// Whether the actor is only said to run, by a report or the backend's list, and may have no
    /// record.
    is_unverified: bool,
    /// When the last report that was stored was sent.
    pub reported: Option<Instant>,
    /// When a review of the actor's tunnels last read the record, and which kinds it stored.
    pub tunnels_stored: Option<(Instant, TunnelKinds)>,
    /// When the actor falls idle or has to be reviewed.
    due: Instant,
    /// The end of the pause that the last check asked for.
    not_before: Instant,
    /// The entry's key in `timers`, or `None` while the actor is being checked.
    timer: Option<Instant>,
}

impl Schedule {
    /// Returns the actor's entry, or `None` if this replica knows of no record for it.
    pub fn get(&mut self, actor: &ActorId) -> Option<&mut ScheduleEntry> {
        self.entries.get_mut(actor)
    }

    /// Returns every actor in the schedule, including those that are unverified.
    pub fn actors(&self) -> Vec<ActorId> {
        self.entries.keys().cloned().collect()
    }

    /// Returns how many actors are awake and not stopping, by their last readings.
    pub fn awake(&self) -> usize {
        self.entries.values().filter(|entry| entry.is_awake).count()
    }

    /// Updates the actor's entry from a reading, and returns a time by which the record had been
    /// created.
    pub fn note(&mut self, actor: &ActorId, reading: &Reading, idle: Idle) -> Instant {
        let now = Instant::now();
        let is_news = self.entries.get(actor).is_none_or(|entry| entry.read_at <= reading.now);
        let Some(record) = &reading.record else {
            if is_news && self.entries.get(actor).is_some_and(|entry| !entry.is_unverified) {
                self.remove(actor);
            }
            return now;
        };
        // The store rounds both of its times down, so the age may be up to a millisecond less than
        // their difference.
        let age = Duration::from_millis(reading.now.saturating_sub(record.created_at + 1));
        let mut created = now.checked_sub(age).unwrap_or(now);
        let wait = record.due_at(idle).map(|due| due.saturating_sub(reading.now));
        let due = now + wait.map_or(REVIEW, Duration::from_millis).min(REVIEW);
        let Some(entry) = self.enter(actor, due) else { return created };
        if let Some((_, known)) = entry.created.filter(|(at, _)| *at == record.created_at) {
            created = created.min(known);
        }
        if is_news {
            (entry.created, entry.read_at) = (Some((record.created_at, created)), reading.now);
            entry.is_stopping = record.stopping_since.is_some();
            entry.is_awake = record.phase == Phase::Awake && !entry.is_stopping;
            entry.due = due;
            // A timer is only ever moved earlier here. Letting an early one fire saves work for
            // each report.
            if entry.timer.is_some_and(|timer| due.max(entry.not_before) < timer) {
                self.set_timer(actor);
            }
        }
        created
    }

    /// Notes that a scan has found a record for the actor. An actor that is new here is due at
    /// once.
    pub fn note_scanned(&mut self, actor: &ActorId) {
        self.enter(actor, Instant::now());
    }

    /// Notes that the actor is said to run. An actor that is new here is due at once, so that it
    /// can be adopted.
    pub fn note_unverified(&mut self, actor: &ActorId) {
        if !self.entries.contains_key(actor)
            && let Some(entry) = self.enter(actor, Instant::now())
        {
            entry.is_unverified = true;
        }
    }

    /// Removes the actors whose records have gone, after a whole scan that began at `time`. Actors
    /// that are unverified or being checked stay.
    pub fn forget_unheard_since(&mut self, time: Instant) {
        let timers = &mut self.timers;
        self.entries.retain(|actor, entry| match entry.timer {
            Some(timer) if entry.heard < time && !entry.is_unverified => {
                !timers.remove(&(timer, actor.clone()))
            }
            _ => true,
        });
    }

    /// Returns when the next actor is due, or `None` if no timer is set.
    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(time, _)| *time)
    }

    /// Returns an actor that is due, and whether it is unverified. The actor has no timer until
    /// [`Self::put_back`] is called for it.
    pub fn take_due(&mut self) -> Option<(ActorId, bool)> {
        self.next_timer().filter(|time| *time <= Instant::now())?;
        let (_, actor) = self.timers.pop_first()?;
        let entry = self.entries.get_mut(&actor)?;
        entry.timer = None;
        Some((actor, entry.is_unverified))
    }

    /// Sets the timer of an actor that has been checked, to no sooner than `pause` from now. An
    /// unverified actor that got no record is removed.
    pub fn put_back(&mut self, actor: &ActorId, pause: Duration) {
        let Some(entry) = self.entries.get_mut(actor) else { return };
        if std::mem::take(&mut entry.is_unverified) && entry.created.is_none() {
            return self.remove(actor);
        }
        entry.not_before = Instant::now() + pause;
        self.set_timer(actor);
    }

    /// Ends the pause that the actor's last check asked for, because its cause has gone.
    pub fn end_pause(&mut self, actor: &ActorId) {
        if self.entries.get(actor).is_some_and(|entry| entry.timer.is_some()) {
            self.put_back(actor, Duration::ZERO);
        }
    }

    fn enter(&mut self, actor: &ActorId, due: Instant) -> Option<&mut ScheduleEntry> {
        let now = Instant::now();
        if !self.entries.contains_key(actor) && self.entries.len() < MOST_ACTORS {
            let entry = ScheduleEntry {
                created: None,
                read_at: 0,
                heard: now,
                is_awake: false,
                is_stopping: false,
                is_unverified: false,
                reported: None,
                tunnels_stored: None,
                due,
                not_before: now,
                timer: None,
            };
            self.entries.insert(actor.clone(), entry);
            self.set_timer(actor);
        }
        let entry = self.entries.get_mut(actor)?;
        entry.heard = now;
        Some(entry)
    }

    fn set_timer(&mut self, actor: &ActorId) {
        let Some(entry) = self.entries.get_mut(actor) else { return };
        let time = entry.due.max(entry.not_before);
        if let Some(old) = entry.timer.replace(time) {
            self.timers.remove(&(old, actor.clone()));
        }
        self.timers.insert((time, actor.clone()));
    }

    fn remove(&mut self, actor: &ActorId) {
        if let Some(timer) = self.entries.remove(actor).and_then(|entry| entry.timer) {
            self.timers.remove(&(timer, actor.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::{
        record::Record,
        testing::{actor, ms},
    };

    fn reading(now: Millis, used_at: Option<Millis>) -> Reading {
        let record = used_at.map(|used_at| Record { used_at, ..Record::default() });
        Reading {
            applied: true,
            now,
            record,
            dismissed: None,
            is_leased: false,
            has_followers: false,
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_actor_comes_up_once_when_it_is_due_and_not_again_before_its_pause_ends() {
        let (mut schedule, a, start) = (Schedule::default(), actor("a"), Instant::now());
        schedule.note(&a, &reading(1000, Some(0)), 5000.into());
        assert_eq!((schedule.take_due(), schedule.awake()), (None, 1));
        advance(ms(4000)).await;
        assert_eq!(schedule.take_due(), Some((a.clone(), false)));
        schedule.note(&a, &reading(5000, Some(0)), 5000.into());
        assert_eq!(schedule.next_timer(), None);

        schedule.put_back(&a, ms(3000));
        schedule.note(&a, &reading(5000, Some(0)), 5000.into());
        assert_eq!(schedule.next_timer(), Some(start + ms(7000)));
        schedule.note(&a, &reading(4999, None), 5000.into());
        assert_eq!(schedule.awake(), 1, "that reply was overtaken");
        schedule.note(&a, &reading(5001, None), 5000.into());
        assert_eq!((schedule.next_timer(), schedule.awake()), (None, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn what_a_scan_misses_and_an_unverified_actor_with_no_record_leave_nothing_behind() {
        let (mut schedule, a, b) = (Schedule::default(), actor("a"), actor("b"));
        schedule.note(&a, &reading(0, Some(0)), Idle::Never);
        schedule.note_unverified(&b);
        advance(ms(1)).await;
        schedule.forget_unheard_since(Instant::now());
        assert_eq!(schedule.take_due(), Some((b.clone(), true)));
        schedule.put_back(&b, ms(0));
        assert!(schedule.entries.is_empty() && schedule.timers.is_empty());
    }
}
