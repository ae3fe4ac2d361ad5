//! The records that this replica knows of, and when each is next worth a look.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use rouse_proto::ActorId;
use tokio::time::Instant;

use super::record::{Idle, Millis, Phase, Reading};

/// A record that is not due is still looked at this often: its actor may have stopped by itself.
pub const REVIEW: Duration = Duration::from_secs(600);
const MOST_ACTORS: usize = 1_000_000;

#[derive(Default)]
pub struct Schedule {
    entries: HashMap<ActorId, Entry>,
    timers: BTreeSet<(Instant, ActorId)>,
}

pub struct Entry {
    /// The record's `created_at`, and a time here that is no earlier.
    created: Option<(Millis, Instant)>,
    /// By the store's clock, so that a reply that was overtaken changes nothing.
    read_at: Millis,
    /// When it was last read, scanned or listed.
    heard: Instant,
    is_awake: bool,
    pub is_stopping: bool,
    /// It is said to run, and may have no record.
    is_rumoured: bool,
    /// When the last report that was stored was sent.
    pub reported: Option<Instant>,
    due: Instant,
    not_before: Instant,
    /// `None` while it is being attended to.
    timer: Option<Instant>,
}

impl Entry {
    pub fn heard(&self) -> Instant {
        self.heard
    }
}

impl Schedule {
    pub fn get(&mut self, actor: &ActorId) -> Option<&mut Entry> {
        self.entries.get_mut(actor)
    }

    pub fn actors(&self) -> Vec<ActorId> {
        self.entries.keys().cloned().collect()
    }

    pub fn awake(&self) -> usize {
        self.entries.values().filter(|entry| entry.is_awake).count()
    }

    /// Returns a time by which the record had been created.
    pub fn note(&mut self, actor: &ActorId, reading: &Reading, idle: Idle) -> Instant {
        let now = Instant::now();
        let is_news = self.entries.get(actor).is_none_or(|entry| entry.read_at <= reading.now);
        let Some(record) = &reading.record else {
            if is_news && self.entries.get(actor).is_some_and(|entry| !entry.is_rumoured) {
                self.remove(actor);
            }
            return now;
        };
        // Both times are rounded down.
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
            // A later time can wait for the timer that is set, which saves work for each report.
            if entry.timer.is_some_and(|timer| due.max(entry.not_before) < timer) {
                self.set_timer(actor);
            }
        }
        created
    }

    /// For an actor that has a record.
    pub fn note_scanned(&mut self, actor: &ActorId) {
        self.enter(actor, Instant::now());
    }

    /// For an actor that is said to run.
    pub fn note_rumour(&mut self, actor: &ActorId) {
        if !self.entries.contains_key(actor)
            && let Some(entry) = self.enter(actor, Instant::now())
        {
            entry.is_rumoured = true;
        }
    }

    /// After a whole scan that began then.
    pub fn forget_unheard_since(&mut self, time: Instant) {
        let timers = &mut self.timers;
        self.entries.retain(|actor, entry| match entry.timer {
            Some(timer) if entry.heard < time && !entry.is_rumoured => {
                !timers.remove(&(timer, actor.clone()))
            }
            _ => true,
        });
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(time, _)| *time)
    }

    /// An actor to attend to, and whether it was only rumoured. Call `put_back` afterwards.
    pub fn take_due(&mut self) -> Option<(ActorId, bool)> {
        self.next_timer().filter(|time| *time <= Instant::now())?;
        let (_, actor) = self.timers.pop_first()?;
        let entry = self.entries.get_mut(&actor)?;
        entry.timer = None;
        Some((actor, entry.is_rumoured))
    }

    pub fn put_back(&mut self, actor: &ActorId, pause: Duration) {
        let Some(entry) = self.entries.get_mut(actor) else { return };
        if std::mem::take(&mut entry.is_rumoured) && entry.created.is_none() {
            return self.remove(actor);
        }
        entry.not_before = Instant::now() + pause;
        self.set_timer(actor);
    }

    fn enter(&mut self, actor: &ActorId, due: Instant) -> Option<&mut Entry> {
        let now = Instant::now();
        if !self.entries.contains_key(actor) && self.entries.len() < MOST_ACTORS {
            let entry = Entry {
                created: None,
                read_at: 0,
                heard: now,
                is_awake: false,
                is_stopping: false,
                is_rumoured: false,
                reported: None,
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
        sleep::Record,
        testing::{actor, ms},
    };

    fn reading(now: Millis, used_at: Option<Millis>) -> Reading {
        let record = used_at.map(|used_at| Record { used_at, ..Record::default() });
        Reading { applied: true, now, record, is_leased: false, has_followers: false }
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
    async fn what_a_scan_misses_and_a_false_rumour_leave_nothing_behind() {
        let (mut schedule, a, b) = (Schedule::default(), actor("a"), actor("b"));
        schedule.note(&a, &reading(0, Some(0)), Idle::Never);
        schedule.note_rumour(&b);
        advance(ms(1)).await;
        schedule.forget_unheard_since(Instant::now());
        assert_eq!(schedule.take_due(), Some((b.clone(), true)));
        schedule.put_back(&b, ms(0));
        assert!(schedule.entries.is_empty() && schedule.timers.is_empty());
    }
}
