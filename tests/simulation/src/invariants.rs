//! What must be true of every history. The numbers are those in docs/architecture.md.

use std::fmt::{self, Debug};

use rouse_core::Outcome;
use rouse_proto::{ActorId, Reason, v1::Mode};

use crate::history::{
    Answer, FaultKind, HEALTHY_SPACE, History, LifeId, MISSING, RESUME_TIMEOUT, Request, Span,
    Story, Time, WakeCall,
};

/// The coordinator answers at most this long before a deadline.
const REPLY_MARGIN: Time = 101;
/// A few hops, and far less than a follower's poll.
const PUSH_TIME: Time = 30;
/// A lookup and a ready check, with the reply margin. A deadline that is nearer must win.
const LOOKUP_TIME: Time = 8;
/// How long a request that joins a flight may wait for the flight to look again.
const PROMPTED_LOOK: Time = 110;
/// For a fault's timeouts, late messages and backoff to run out.
pub const AFTERMATH: Time = 3000;
/// The most lookups that one replica may leave with a backend that has four threads.
const BACKLOG_PER_REPLICA: usize = 160;

#[derive(Debug)]
pub struct Violation {
    pub invariant: u8,
    what: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invariant {}: {}", self.invariant, self.what)
    }
}

pub type Verdict = Result<(), Violation>;

pub fn require(invariant: u8, holds: bool, what: &str, evidence: impl Debug) -> Verdict {
    if holds { Ok(()) } else { Err(Violation { invariant, what: format!("{what}: {evidence:?}") }) }
}

pub fn check(history: &History) -> Verdict {
    for call in &history.wake_calls {
        deadline_is_its_own(history, call)?;
        // The backend of that story answers within the replica, so there are no replies to compare.
        if !matches!(history.limits.story, Story::Room | Story::SharedNeeds) {
            route_is_current(history, call)?;
        }
    }
    for request in &history.requests {
        // With no promise to keep, Rouse has only the two answers that `route_is_current` asks for.
        let is_promised = !matches!(request.outcome, Some(Outcome::Route { cache_for, .. }) if cache_for.is_zero());
        let is_astray = request.served_by.as_ref().is_some_and(|actor| *actor != request.actor);
        require(6, !(is_astray && is_promised), "another actor got a request", request)?;
    }
    match history.limits.story {
        Story::Faults => check_faults(history)?,
        Story::Sleep => crate::sleep::check(history)?,
        Story::Room => crate::room::check(history)?,
        Story::SharedNeeds => crate::room::check_shared_needs(history)?,
        Story::Tunnels => crate::tunnels::check(history)?,
        Story::Pause | Story::ThreeTimesCapacity => overload_is_not_made_worse(history)?,
        Story::NameFlood | Story::HungSpace => the_healthy_tenant_does_not_notice(history)?,
    }
    let what = "waiters, flights, calls or leases were left";
    require(8, history.leftovers == 0, what, history.leftovers)
}

fn check_faults(history: &History) -> Verdict {
    for call in &history.wake_calls {
        running_actor_is_served(history, call)?;
        a_hold_of_zero_starts_a_resume(history, call)?;
    }
    for theft in &history.thefts {
        let invariant = if theft.operation == "release" { 2 } else { 5 };
        require(invariant, false, "a connected holder's lease was taken", theft)?;
    }
    one_resume_at_a_time(history)?;
    no_resume_is_repeated(history)?;
    for call in history.resume_calls.iter().filter(|call| call.cancelled) {
        let timed_out = call.span.end() - call.span.start() >= RESUME_TIMEOUT;
        let has_run = history.has_run(&call.actor, &call.span);
        require(3, timed_out || has_run, "a resume call was cancelled", call)?;
    }
    waiters_are_pushed(history)?;
    a_long_enough_hold_succeeds(history)
}

fn overload_is_not_made_worse(history: &History) -> Verdict {
    let (limits, requests) = (history.limits, history.requests.iter());
    let is_bounded = history.backlog.most <= BACKLOG_PER_REPLICA * limits.replicas;
    require(9, is_bounded, "the backend was buried", history.backlog)?;
    if limits.story == Story::Pause {
        let failed = requests.filter(|request| request.served_by.is_none()).count();
        return require(9, failed == 0, "requests were failed by a pause", failed);
    }
    let last_arrival = requests.clone().map(|request| *request.hold.start()).max().unwrap_or(0);
    let last_stretch = last_arrival - 2000..last_arrival;
    let served = requests.filter(|r| r.served_by.is_some() && last_stretch.contains(&r.ended));
    let (served, capacity) =
        (served.count(), limits.lookup_threads * 2000 / limits.lookup_time as usize);
    require(9, served * 10 >= capacity * 9, "work was wasted", (served, capacity))
}

fn the_healthy_tenant_does_not_notice(history: &History) -> Verdict {
    let is_healthy = |request: &&Request| {
        request.actor.space() == Some(HEALTHY_SPACE) && !request.actor.name().starts_with(MISSING)
    };
    let time =
        |r: &Request| if r.served_by.is_some() { r.ended - r.hold.start() } else { Time::MAX };
    let beside = history.requests.iter().filter(is_healthy).filter(|r| *r.hold.start() >= 1000);
    let mut times: Vec<_> = beside.map(time).collect();
    times.sort_unstable();
    let (alone, median) = (history.limits.lookup_time + 2, times[times.len() / 2]);
    let is_unharmed = median <= 2 * alone + 50 && !times.contains(&Time::MAX);
    require(10, is_unharmed, "a healthy tenant was slowed or failed", (median, times.last()))
}

pub fn overlap(a: &Span, b: &Span) -> bool {
    a.start() <= b.end() && b.start() <= a.end()
}

pub fn reaching_back(span: &Span, time: Time) -> Span {
    span.start().saturating_sub(time)..=*span.end()
}

impl History {
    pub fn any_fault(
        &self,
        span: &Span,
        counts: impl Fn(FaultKind, Option<LifeId>) -> bool,
    ) -> bool {
        self.faults.iter().any(|fault| overlap(&fault.span, span) && counts(fault.kind, fault.life))
    }

    /// Whether the replica's own process was out of order. A drain's end is not recorded.
    fn was_down(&self, life: LifeId, span: &Span) -> bool {
        let is = |wanted| move |kind, id| kind == wanted && id == Some(life);
        self.any_fault(span, is(FaultKind::Freeze))
            || self.any_fault(span, is(FaultKind::Crash))
            || self.any_fault(&(0..=*span.end()), is(FaultKind::Drain))
    }

    fn has_run(&self, actor: &ActorId, span: &Span) -> bool {
        self.runs.iter().any(|run| run.actor == *actor && overlap(&run.span, span))
    }

    fn ran_throughout(&self, actor: &ActorId, span: &Span) -> bool {
        let covers = |run: &Span| run.start() <= span.start() && span.end() < run.end();
        self.runs.iter().any(|run| run.actor == *actor && covers(&run.span))
    }
}

fn deadline_is_its_own(history: &History, call: &WakeCall) -> Verdict {
    match call.outcome {
        Some(Outcome::Refused { reason: Reason::ResumeInProgress, .. })
            if call.mode == Mode::Nudge =>
        {
            Ok(())
        }
        Some(Outcome::Refused { reason, .. }) if reason.is_transient() => {
            let is_due = call.span.end() + REPLY_MARGIN >= call.deadline;
            require(1, is_due, "a request was refused before its deadline", call)
        }
        None if !call.client_left && !history.was_down(call.life, &call.span) => {
            require(1, false, "a request got no answer by its deadline", call)
        }
        _ => Ok(()),
    }
}

fn a_long_enough_hold_succeeds(history: &History) -> Verdict {
    let limits = history.limits;
    for request in history.requests.iter().filter(|r| !limits.cramped && r.mode == Mode::Wait) {
        let served = request.served_by.is_some();
        // A dead holder's absence is seen at once. Past any other, it takes the TTL.
        let is_crash = |kind| matches!(kind, FaultKind::Crash | FaultKind::Drain);
        let needs_ttl = history
            .any_fault(&reaching_back(&request.hold, AFTERMATH + limits.lease_ttl), |kind, _| {
                !is_crash(kind)
            });
        let needed = 2 * limits.longest_resume
            + 600
            + if needs_ttl { limits.lease_ttl + AFTERMATH } else { 0 };
        let end = *request.hold.end();
        let last_stretch = end.saturating_sub(needed)..=end;
        let is_locked = |(actor, lock): &(ActorId, Span)| {
            *actor == request.actor && overlap(lock, &last_stretch)
        };
        let had_its_chance = end - request.hold.start() >= needed
            && !history.any_fault(&last_stretch, |_, _| true)
            && !history.locks.iter().any(is_locked)
            && !history
                .runs
                .iter()
                .any(|run| run.actor == request.actor && last_stretch.contains(run.span.end()));
        require(
            1,
            served || !had_its_chance,
            "a request had time enough and still failed",
            request,
        )?;
    }
    Ok(())
}

/// A holder that comes just after another has to find the actor running, and make no call.
fn no_resume_is_repeated(history: &History) -> Verdict {
    for first in history.resume_calls.iter().filter(|call| call.succeeded) {
        let later =
            history.resume_calls.iter().filter(|c| c.actor == first.actor && c.token > first.token);
        for second in later.filter(|second| second.span.start() >= first.span.end()) {
            let between = *first.span.end()..=*second.span.start();
            let is_excused = !history.ran_throughout(&first.actor, &between)
                || history.any_fault(&reaching_back(&between, AFTERMATH), |_, _| true);
            require(2, is_excused, "a running actor was resumed again", (first, second))?;
        }
    }
    Ok(())
}

fn one_resume_at_a_time(history: &History) -> Verdict {
    for (index, (actor, token, _)) in history.tokens.iter().enumerate() {
        let earlier = history.tokens[..index].iter().rfind(|(other, ..)| other == actor);
        require(2, earlier.is_none_or(|(_, last, _)| last < token), "a token did not grow", token)?;
    }
    for first in &history.resume_calls {
        let minted = history
            .tokens
            .iter()
            .find(|(actor, token, _)| (actor, *token) == (&first.actor, first.token));
        require(2, minted.is_some(), "a call had no token from the store", first)?;
        let minted = minted.map_or(0, |(.., at)| *at);

        let later =
            history.resume_calls.iter().filter(|c| c.actor == first.actor && c.token > first.token);
        for second in later.filter(|second| second.span.start() < first.span.end()) {
            let between = minted..=*second.span.start();
            let lost_lease = history
                .any_fault(&reaching_back(&between, AFTERMATH), |kind, life| {
                    kind.can_cost_a_lease() && life.is_none_or(|life| life == first.life)
                });
            require(2, lost_lease, "two resumes overlapped", (first, second))?;
        }
    }
    Ok(())
}

fn waiters_are_pushed(history: &History) -> Verdict {
    for resume in
        history.resume_calls.iter().filter(|call| call.succeeded && !history.limits.cramped)
    {
        let (done, due) = (*resume.span.end(), resume.span.end() + PUSH_TIME);
        let is_calm =
            !history.any_fault(&(resume.span.start().saturating_sub(AFTERMATH)..=due), |_, _| true);
        if is_calm && history.ran_throughout(&resume.actor, &(done..=due)) {
            for call in history.wake_calls.iter().filter(|call| call.actor == resume.actor) {
                let slept_on = *call.span.start() <= done && *call.span.end() > due;
                require(4, !slept_on, "a waiter was not woken", (call, resume))?;
            }
        }
    }
    Ok(())
}

fn route_is_current(history: &History, call: &WakeCall) -> Verdict {
    let Some(Outcome::Route { address, cache_for, send_within, .. }) = call.outcome else {
        return Ok(());
    };
    let (ttl, start, end) = (history.limits.route_ttl, *call.span.start(), *call.span.end());
    let is_its = |answer: &&Answer| {
        (answer.life, &answer.actor, answer.address) == (call.life, &call.actor, address)
            && answer.came <= end
    };
    let mut answers = history.answers.iter().filter(is_its);
    if !cache_for.is_zero() {
        let valid_until = start + cache_for.as_millis() as Time;
        let is_in_time = end < valid_until || history.was_down(call.life, &call.span);
        let is_kept = is_in_time && answers.any(|answer| valid_until <= answer.made + ttl);
        return require(6, is_kept, "a route outlived its promise", call);
    }
    let is_confirmed = |answer: &Answer| {
        ttl == 0 || history.answers.iter().filter(is_its).any(|first| first.came <= answer.asked)
    };
    // A managed actor's route may be within its promise, and still not be for caching.
    let is_promised = |answer: &Answer| {
        send_within.is_some()
            && (end <= answer.made + ttl || history.was_down(call.life, &call.span))
    };
    let is_current = answers
        .any(|answer| is_promised(answer) || (answer.asked >= start && is_confirmed(answer)));
    require(6, is_current, "a route with no promise was old or unconfirmed", call)
}

/// Even if a resume call hangs, or the actor has only just been started from outside.
fn running_actor_is_served(history: &History, call: &WakeCall) -> Verdict {
    let start = *call.span.start();
    let is_new =
        !history.ran_throughout(&call.actor, &reaching_back(&(start..=start), PROMPTED_LOOK));
    let delay = if is_new { PROMPTED_LOOK } else { 0 };
    let span = start..=start + delay + PUSH_TIME;
    if call.client_left
        || call.deadline < start + 2 * delay + LOOKUP_TIME
        || history.was_down(call.life, &reaching_back(&span, PROMPTED_LOOK))
        || history.any_fault(&reaching_back(&span, AFTERMATH), |kind, _| kind.delays_lookups())
        || !history.ran_throughout(&call.actor, &(start.saturating_sub(1)..=*span.end()))
    {
        return Ok(());
    }
    let served =
        matches!(call.outcome, Some(Outcome::Route { .. })) && call.span.end() <= span.end();
    require(7, served, "a running actor was not served at once", call)
}

fn a_hold_of_zero_starts_a_resume(history: &History, call: &WakeCall) -> Verdict {
    let soon = *call.span.start()..=call.span.end() + 600;
    let is_nudge =
        call.mode == Mode::Nudge && matches!(call.outcome, Some(Outcome::Refused { .. }));
    let aftermath = AFTERMATH + history.limits.lease_ttl;
    if !is_nudge
        || history.limits.cramped
        || history.any_fault(&reaching_back(&soon, aftermath), |_, _| true)
    {
        return Ok(());
    }
    let was_tried =
        history.resume_calls.iter().any(|c| c.actor == call.actor && overlap(&c.span, &soon));
    require(1, was_tried || history.has_run(&call.actor, &soon), "a hold of 0 woke nothing", call)
}
