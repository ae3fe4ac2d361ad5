//! What each change does to a record. The store in `memory` calls [`apply`], and the Valkey store's
//! `record.lua` keeps the same rules.

use rouse_proto::timing::{self, Millis, millis};

use super::{Change, Drain, DrainKind, Observation, Phase, Record};
use crate::{config::Idle, state::RouteUse};

/// Returns for how many milliseconds a route may be cached, which is the least of the backend's
/// promise, a quarter of the idle time and a fixed cap.
pub fn route_life(promise: Millis, idle: Idle) -> Millis {
    let quarter_of_idle = idle.time().map_or(Millis::MAX, |idle| millis(idle) / 4);
    quarter_of_idle.min(promise).min(timing::LONGEST_ROUTE_LIFE)
}

/// What a store knows, beside the record, as it applies a change.
#[derive(Clone, Copy, Debug)]
pub struct StoreContext<'a> {
    /// The store's time, in Unix milliseconds.
    pub now: Millis,
    /// The owner of the actor's lease, or `None` if the lease is free.
    pub owner: Option<&'a str>,
    /// The store is known to have lost no data for this long.
    pub intact_for: Millis,
}

/// Applies a change to an actor's record, where `slot` is `None` for an actor that has no record.
/// Returns whether the change's conditions held.
pub fn apply(slot: &mut Option<Record>, change: &Change, context: StoreContext) -> bool {
    let StoreContext { now, owner, intact_for } = context;
    let new = Record { created_at: now, used_at: now, ..Record::default() };
    let was_asleep = slot.as_ref().is_none_or(|record| record.stopping_since.is_some());
    let was_brief = slot.as_ref().is_some_and(Record::is_brief);
    let record = match change {
        Change::Dismiss { .. } if slot.is_none() => return true,
        Change::Touch { seen, .. } | Change::Seen { seen } => {
            let unconfirmed_until =
                (intact_for < seen.longest_stop).then(|| now + seen.longest_stop - intact_for);
            let adopted = Record { adopted_until: now + seen.promise, unconfirmed_until, ..new };
            let record = slot.get_or_insert(adopted);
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
            (record.phase, record.brief_since) = (Phase::Awake, None);
        }
        Change::Tunnels { websocket, tcp } => {
            record.websocket_at = websocket.then_some(now).or(record.websocket_at);
            record.tcp_at = tcp.then_some(now).or(record.tcp_at);
        }
        Change::Dismiss { .. } => return was_asleep,
        Change::Seen { .. } if record.phase == Phase::Awake => {}
        Change::Seen { .. } => {
            // A resume that has not failed may have started the actor, which then gets its idle time.
            if record.stopping_since.is_none() || record.phase == Phase::Waking {
                note_use(record, now);
            }
            record.phase = Phase::Awake;
        }
        Change::Resume { token, .. } => {
            if record.stopping_since.is_none() {
                note_use(record, now);
            }
            // An actor that is only being confirmed has run all along, so its routes from before
            // the adoption may still be in use.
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
            if kind == DrainKind::Requested {
                record.routes_until = record.routes_until.max(record.adopted_until);
            }
            record.drain = Some(Drain { owner: asking.clone(), kind, since: now });
        }
        Change::Commit { owner: ref asking, token, is_released } => {
            let is_safe = record.quiet_at().is_some_and(|quiet| is_released || now >= quiet);
            if Some(&**asking) != owner || !is_safe {
                return false;
            }
            (record.drain, record.stopping_since, record.token) = (None, Some(now), token);
        }
        // If the record's token is at least as high, the commit is there or a resume has followed
        // it.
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
        Change::Forget { .. } => return slot.take().is_some(),
    }
    // The steps of a wake move `used_at`, and must not make a brief wake look like use.
    let is_brief = match *change {
        Change::Resume { is_brief, .. } => is_brief && (was_asleep || was_brief),
        Change::Resumed { .. } | Change::Seen { .. } => was_brief,
        _ => return true,
    };
    record.brief_since = is_brief.then_some(record.used_at);
    true
}

/// Returns the actor's dismissal after a change that has applied, given the one before it and the
/// record as the change has left it. Any wake that is not brief ends a dismissal.
pub fn dismissal(
    before: Option<Millis>,
    change: &Change,
    record: Option<&Record>,
) -> Option<Millis> {
    let is_awake = |record: &Record| record.stopping_since.is_none() && !record.is_brief();
    match change {
        Change::Dismiss { window } => Some(*window),
        Change::Resume { .. } | Change::Seen { .. } if record.is_some_and(is_awake) => None,
        _ => before,
    }
}

/// Extends `routes_until` to cover a new route, unless a drain stands. A passive route does not
/// count as use, and never reaches past the time when the actor falls idle.
fn touch(record: &mut Record, usage: RouteUse, seen: Observation, idle: Idle, now: Millis) {
    let mut until = now + route_life(seen.promise, idle).max(timing::SHORTEST_ROUTE_USE);
    if usage != RouteUse::Ordinary {
        until = record.idle_at(idle).map_or(until, |idle_at| until.min(idle_at));
    } else if !record.is_requested() {
        note_use(record, now);
        record.brief_since = None;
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
    use crate::record::Token;

    const IDLE: Millis = 20_000;
    const SEEN: Observation = Observation { promise: 60_000, idle: None, longest_stop: 0 };
    const TOKEN: Token = Token(7);

    fn resume(token: Token) -> Change {
        Change::Resume { token, is_brief: false }
    }

    /// An actor that was woken at time 0, with its lease held by "holder" throughout.
    struct Actor(Option<Record>);

    impl Actor {
        fn woken() -> Self {
            let mut actor = Self(None);
            actor.at(0, resume(Token(1)));
            actor.at(0, Change::Seen { seen: SEEN });
            actor
        }

        fn at(&mut self, now: Millis, change: Change) -> bool {
            self.under(Some("holder"), now, change)
        }

        /// Applies a change in a store that was started, empty, at time 0.
        fn under(&mut self, owner: Option<&str>, now: Millis, change: Change) -> bool {
            apply(&mut self.0, &change, StoreContext { now, owner, intact_for: now })
        }

        fn touch(&mut self, now: Millis, usage: RouteUse) -> bool {
            self.at(now, Change::Touch { usage, seen: SEEN, default_idle: IDLE.into() })
        }

        fn drain(&mut self, now: Millis, kind: DrainKind) -> bool {
            self.at(now, Change::Drain { owner: "holder".into(), kind, used_at: 0 })
        }

        fn commit(&mut self, now: Millis) -> bool {
            self.at(
                now,
                Change::Commit { owner: "holder".into(), token: TOKEN, is_released: false },
            )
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
            assert!(actor.touch(now, RouteUse::Passive));
            assert_eq!((actor.record().routes_until, actor.due()), (routes_until, Some(IDLE)));
        }
    }

    #[test]
    fn any_use_cancels_an_idle_drain_and_nothing_else_does() {
        let cancels = |change: fn(&mut Actor) -> bool| {
            let mut actor = Actor::woken();
            assert!(actor.drain(IDLE, DrainKind::Idle) && change(&mut actor));
            assert!(!actor.commit(IDLE + timing::QUIET - 1));
            !actor.commit(IDLE + timing::QUIET)
        };
        assert!(cancels(|actor| actor.touch(IDLE, RouteUse::Ordinary)));
        assert!(cancels(|actor| actor.at(IDLE, Change::Report)));
        assert!(cancels(|actor| actor.under(None, IDLE, Change::Read)), "a lost lease");
        assert!(!cancels(|actor| actor.touch(IDLE, RouteUse::Passive)));
        assert!(!cancels(|actor| actor.at(IDLE, Change::Seen { seen: SEEN })));
    }

    #[test]
    fn a_forced_drain_extends_no_route_and_only_an_abrupt_one_ignores_use() {
        for (kind, quiet_at) in [(DrainKind::Requested, 9000), (DrainKind::Abrupt, 5000)] {
            let mut actor = Actor::woken();
            actor.touch(0, RouteUse::Ordinary);
            assert!(actor.drain(1000, kind));
            actor.touch(4000, RouteUse::Ordinary);
            actor.at(9000, Change::Report);
            assert_eq!(actor.record().routes_until, 5000);
            assert_eq!(actor.record().quiet_at(), Some(quiet_at + timing::QUIET));
        }
    }

    #[test]
    fn stopping_outlives_the_lease_and_ends_only_with_the_last_call() {
        let mut actor = Actor::woken();
        assert!(actor.drain(IDLE, DrainKind::Idle) && actor.commit(IDLE + timing::QUIET));
        actor.under(None, 30_000, Change::Seen { seen: SEEN });
        actor.at(30_000, resume(Token(8)));
        assert!(!actor.at(30_000, Change::Forget { token: TOKEN }), "a late 200 from the suspend");
        assert!(!actor.at(30_000, Change::Resumed { token: Token(1) }));
        assert!(!actor.touch(30_000, RouteUse::Ordinary));
        assert_eq!(actor.due(), Some(0));

        assert!(actor.at(31_000, Change::Resumed { token: Token(8) }));
        assert!(actor.touch(31_000, RouteUse::Ordinary));
        assert_eq!(actor.record().created_at, 31_000);
    }

    #[test]
    fn an_actor_adopted_by_a_young_store_is_unconfirmed_until_a_resume_or_the_longest_stop() {
        let adopted_at = |now| {
            let mut actor = Actor(None);
            actor.at(now, Change::Seen { seen: Observation { longest_stop: 8000, ..SEEN } });
            actor
        };
        assert_eq!(adopted_at(8000).record().unconfirmed_until, None);
        let mut actor = adopted_at(3000);
        assert!(actor.record().is_unconfirmed(7999) && !actor.record().is_unconfirmed(8000));
        actor.at(3000, resume(TOKEN));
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
        actor.at(3000, resume(Token(8)));
        actor.at(3000, Change::Resumed { token: Token(8) });
        assert!(!actor.at(4000, again()) && actor.record().stopping_since.is_none());
    }

    #[test]
    fn a_brief_wake_is_due_at_once_and_gives_no_route_until_something_uses_the_actor() {
        let briefly_woken = || {
            let mut actor = Actor(None);
            actor.at(0, Change::Resume { token: TOKEN, is_brief: true });
            actor.at(300, Change::Seen { seen: SEEN });
            actor.touch(400, RouteUse::Control);
            assert_eq!((actor.due(), actor.record().routes_until), (Some(300), 300));
            actor
        };
        let touch =
            Change::Touch { usage: RouteUse::Ordinary, seen: SEEN, default_idle: IDLE.into() };
        for change in [touch, Change::Report, resume(TOKEN)] {
            let mut actor = briefly_woken();
            actor.at(300, change);
            assert_eq!(actor.due(), Some(300 + IDLE));
        }
        let mut in_use = Actor::woken();
        in_use.at(100, Change::Resume { token: TOKEN, is_brief: true });
        assert_eq!(in_use.due(), Some(100 + IDLE));
    }

    #[test]
    fn what_rouse_cannot_see_keeps_an_actor_awake() {
        let mut actor = Actor(None);
        assert!(!actor.at(0, Change::Report) && actor.0.is_none());
        actor.touch(1000, RouteUse::Passive);
        assert_eq!(actor.due(), Some(1000 + SEEN.promise));

        actor.at(3000, Change::Seen { seen: Observation { idle: Some(0.into()), ..SEEN } });
        actor.touch(4000, RouteUse::Ordinary);
        assert_eq!(actor.due(), None);
    }
}
