//! What each change does to a record. The Valkey store's `record.lua` keeps the same rules.

use super::record::{
    Change, Drain, DrainKind, Idle, Millis, Phase, Record, Sighting, Usage, millis,
};

/// The request that asked for a route has this long to use it, even if it may not be cached.
pub const LEAST_REACH: Millis = 2000;
const LONGEST_LIFE: Millis = 30_000;
const UNREPORTED_USE: Millis = 3_600_000;

/// For how long a route may be cached.
pub fn route_life(promise: Millis, idle: Idle) -> Millis {
    idle.time().map_or(Millis::MAX, |idle| millis(idle) / 4).min(promise).min(LONGEST_LIFE)
}

/// What a store knows, beside the record, as it applies a change.
#[derive(Clone, Copy, Debug)]
pub struct Circumstances<'a> {
    pub now: Millis,
    /// The owner of the actor's lease.
    pub owner: Option<&'a str>,
    /// The store is known to have lost no data for this long.
    pub intact_for: Millis,
}

/// Returns whether the change applied.
pub fn apply(slot: &mut Option<Record>, change: &Change, circumstances: Circumstances) -> bool {
    let Circumstances { now, owner, intact_for } = circumstances;
    let new = Record { created_at: now, used_at: now, ..Record::default() };
    let record = match change {
        Change::Touch { seen, .. } | Change::Seen { seen } => {
            let unconfirmed_until =
                (intact_for < seen.longest_stop).then(|| now + seen.longest_stop - intact_for);
            let record = slot.get_or_insert(Record {
                adopted_until: now + seen.promise,
                unconfirmed_until,
                ..new
            });
            record.idle = seen.idle.or(record.idle);
            record
        }
        Change::StillStopping { owner: asking, .. } if Some(&**asking) == owner => {
            slot.get_or_insert(new)
        }
        Change::Resume { .. } => slot.get_or_insert(new),
        _ => match slot {
            Some(record) => record,
            None => return false,
        },
    };
    record.drain.take_if(|drain| Some(&*drain.owner) != owner);

    match *change {
        Change::Read => {}
        Change::Touch { .. } if record.stopping_since.is_some() => return false,
        Change::Touch { usage, seen, default_idle } => {
            touch(record, usage, seen, record.idle_or(default_idle), now)
        }
        Change::Report => {
            note_use(record, now);
            record.phase = Phase::Awake;
        }
        Change::Seen { .. } if record.phase == Phase::Awake => {}
        Change::Seen { .. } => {
            if record.stopping_since.is_none() {
                note_use(record, now);
            }
            record.phase = Phase::Awake;
        }
        Change::Resume { token } => {
            if record.stopping_since.is_none() {
                note_use(record, now);
            }
            // An actor that is only being confirmed has run all along, and so may its old routes.
            if !record.is_unconfirmed(now) {
                record.adopted_until = 0;
            }
            record.phase = Phase::Waking;
            record.token = token.max(record.token);
        }
        Change::Drain { owner: ref asking, kind, used_at } => {
            if Some(&**asking) != owner || (kind == DrainKind::Idle && used_at != record.used_at) {
                return false;
            }
            if kind == DrainKind::Forced {
                record.routes_until = record.routes_until.max(record.adopted_until);
            }
            record.drain = Some(Drain { owner: asking.clone(), kind, since: now });
        }
        Change::Commit { owner: ref asking, token } => {
            if Some(&**asking) != owner || record.quiet_at().is_none_or(|quiet| now < quiet) {
                return false;
            }
            (record.drain, record.stopping_since, record.token) = (None, Some(now), token);
        }
        // A token that is as high shows that the commit is there, or that a resume has followed it.
        Change::StillStopping { owner: ref asking, token } => {
            if Some(&**asking) != owner || token <= record.token {
                return false;
            }
            (record.drain, record.stopping_since, record.token) = (None, Some(now), token);
        }
        Change::Resumed { token }
        | Change::WakeFailed { token }
        | Change::PutOff { token, .. }
        | Change::Forget { token }
            if token != record.token =>
        {
            return false;
        }
        Change::Resumed { .. } => {
            if record.stopping_since.take().or(record.unconfirmed_until.take()).is_some() {
                (record.created_at, record.used_at) = (now, now);
            }
        }
        Change::WakeFailed { .. } => record.phase = Phase::Failed,
        Change::PutOff { time, is_running, failures, ref problem, .. } => {
            record.stopping_since.take_if(|_| is_running);
            (record.retry_at, record.failures) = (now + time, failures);
            record.problem = Some(problem.clone());
        }
        Change::Forget { .. } => *slot = None,
    }
    true
}

fn touch(record: &mut Record, usage: Usage, seen: Sighting, idle: Idle, now: Millis) {
    if usage == Usage::Unreported {
        record.unreported_until = now + UNREPORTED_USE;
    }
    let mut until = now + route_life(seen.promise, idle).max(LEAST_REACH);
    if usage == Usage::Passive {
        until = idle.time().map_or(until, |idle| until.min(record.used_at + millis(idle)));
    } else if !record.is_forced() {
        note_use(record, now);
    }
    if record.drain.is_none() {
        record.routes_until = record.routes_until.max(until);
    }
}

fn note_use(record: &mut Record, now: Millis) {
    record.used_at = now;
    record.drain.take_if(|drain| drain.kind == DrainKind::Idle);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sleep::{QUIET, Token};

    const IDLE: Millis = 20_000;
    const SEEN: Sighting = Sighting { promise: 60_000, idle: None, longest_stop: 0 };
    const TOKEN: Token = Token(7);

    /// Woken at 0, with its lease held by "holder" throughout.
    struct Actor(Option<Record>);

    impl Actor {
        fn woken() -> Self {
            let mut actor = Self(None);
            actor.at(0, Change::Resume { token: Token(1) });
            actor.at(0, Change::Seen { seen: SEEN });
            actor
        }

        fn at(&mut self, now: Millis, change: Change) -> bool {
            self.under(Some("holder"), now, change)
        }

        /// The store was started, empty, at 0.
        fn under(&mut self, owner: Option<&str>, now: Millis, change: Change) -> bool {
            apply(&mut self.0, &change, Circumstances { now, owner, intact_for: now })
        }

        fn touch(&mut self, now: Millis, usage: Usage) -> bool {
            self.at(now, Change::Touch { usage, seen: SEEN, default_idle: IDLE.into() })
        }

        fn drain(&mut self, now: Millis, kind: DrainKind) -> bool {
            self.at(now, Change::Drain { owner: "holder".into(), kind, used_at: 0 })
        }

        fn commit(&mut self, now: Millis) -> bool {
            self.at(now, Change::Commit { owner: "holder".into(), token: TOKEN })
        }

        fn record(&self) -> &Record {
            self.0.as_ref().unwrap()
        }

        fn due(&self) -> Option<Millis> {
            self.record().due_at(IDLE.into())
        }
    }

    #[test]
    fn a_passive_route_never_reaches_past_the_time_when_idle_is_due() {
        let mut actor = Actor::woken();
        for (now, routes_until) in [(1000, 6000), (18_000, IDLE), (30_000, IDLE)] {
            assert!(actor.touch(now, Usage::Passive));
            assert_eq!((actor.record().routes_until, actor.due()), (routes_until, Some(IDLE)));
        }
    }

    #[test]
    fn any_use_cancels_an_idle_drain_and_nothing_else_does() {
        let cancels = |change: fn(&mut Actor) -> bool| {
            let mut actor = Actor::woken();
            assert!(actor.drain(IDLE, DrainKind::Idle) && change(&mut actor));
            assert!(!actor.commit(IDLE + QUIET - 1));
            !actor.commit(IDLE + QUIET)
        };
        assert!(cancels(|actor| actor.touch(IDLE, Usage::Ordinary)));
        assert!(cancels(|actor| actor.at(IDLE, Change::Report)));
        assert!(cancels(|actor| actor.under(None, IDLE, Change::Read)), "a lost lease");
        assert!(!cancels(|actor| actor.touch(IDLE, Usage::Passive)));
        assert!(!cancels(|actor| actor.at(IDLE, Change::Seen { seen: SEEN })));
    }

    #[test]
    fn a_forced_drain_extends_no_route_and_only_an_abrupt_one_ignores_use() {
        for (kind, quiet_at) in [(DrainKind::Forced, 9000), (DrainKind::Abrupt, 5000)] {
            let mut actor = Actor::woken();
            actor.touch(0, Usage::Ordinary);
            assert!(actor.drain(1000, kind));
            actor.touch(4000, Usage::Ordinary);
            actor.at(9000, Change::Report);
            assert_eq!(actor.record().routes_until, 5000);
            assert_eq!(actor.record().quiet_at(), Some(quiet_at + QUIET));
        }
    }

    #[test]
    fn stopping_outlives_the_lease_and_ends_only_with_the_last_call() {
        let mut actor = Actor::woken();
        assert!(actor.drain(IDLE, DrainKind::Idle) && actor.commit(IDLE + QUIET));
        actor.under(None, 30_000, Change::Seen { seen: SEEN });
        actor.at(30_000, Change::Resume { token: Token(8) });
        assert!(!actor.at(30_000, Change::Forget { token: TOKEN }), "a late 200 from the suspend");
        assert!(!actor.at(30_000, Change::Resumed { token: Token(1) }));
        assert!(!actor.touch(30_000, Usage::Ordinary));
        assert_eq!(actor.due(), Some(0));

        assert!(actor.at(31_000, Change::Resumed { token: Token(8) }));
        assert!(actor.touch(31_000, Usage::Ordinary));
        assert_eq!(actor.record().created_at, 31_000);
    }

    #[test]
    fn an_actor_adopted_by_a_young_store_is_unconfirmed_until_a_resume_or_the_longest_stop() {
        let adopted_at = |now| {
            let mut actor = Actor(None);
            actor.at(now, Change::Seen { seen: Sighting { longest_stop: 8000, ..SEEN } });
            actor
        };
        assert_eq!(adopted_at(8000).record().unconfirmed_until, None);
        let mut actor = adopted_at(3000);
        assert!(actor.record().is_unconfirmed(7999) && !actor.record().is_unconfirmed(8000));
        actor.at(3000, Change::Resume { token: TOKEN });
        assert!(actor.record().is_unconfirmed(3000));
        assert!(actor.at(4000, Change::Resumed { token: TOKEN }));
        assert!(!actor.record().is_unconfirmed(4000));
        assert_eq!(actor.record().adopted_until, 3000 + SEEN.promise);
    }

    #[test]
    fn a_lost_commit_is_written_again_only_under_the_lease_and_before_any_resume() {
        let again = || Change::StillStopping { owner: "holder".into(), token: TOKEN };
        let mut actor = Actor(None);
        assert!(!actor.under(None, 1000, again()) && actor.0.is_none());
        assert!(actor.at(1000, again()) && !actor.at(2000, again()));
        assert_eq!(actor.record().stopping_since, Some(1000));
        actor.at(3000, Change::Resume { token: Token(8) });
        actor.at(3000, Change::Resumed { token: Token(8) });
        assert!(!actor.at(4000, again()) && actor.record().stopping_since.is_none());
    }

    #[test]
    fn what_rouse_cannot_see_keeps_an_actor_awake() {
        let mut actor = Actor(None);
        assert!(!actor.at(0, Change::Report) && actor.0.is_none());
        actor.touch(1000, Usage::Passive);
        assert_eq!(actor.due(), Some(1000 + SEEN.promise));
        actor.touch(2000, Usage::Unreported);
        assert_eq!(actor.due(), Some(2000 + UNREPORTED_USE));
        actor.at(3000, Change::Seen { seen: Sighting { idle: Some(0.into()), ..SEEN } });
        actor.touch(4000, Usage::Ordinary);
        assert_eq!(actor.due(), None);
    }
}
