//! What must be true of every history. The numbers are those in docs/architecture.md.

use std::fmt::{self, Debug};

use rouse::wake::Outcome;
use rouse_proto::{ActorId, Reason};

use super::history::{FaultKind, History, LifeId, Span, Time, WakeCall};

/// The coordinator answers at most this long before a deadline.
const REPLY_MARGIN: Time = 101;
/// A few hops, and far less than a follower's poll.
const PUSH_TIME: Time = 30;
/// A lookup and a ready check, with the reply margin. A deadline that is nearer must win.
const LOOKUP_TIME: Time = 8;
/// How long a flight may take to see for itself that its actor runs.
const WATCH_TIME: Time = 1100;
/// For a fault's timeouts, late messages and backoff to run out.
const AFTERMATH: Time = 3000;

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

type Verdict = Result<(), Violation>;

fn require(invariant: u8, holds: bool, what: &str, evidence: impl Debug) -> Verdict {
    if holds { Ok(()) } else { Err(Violation { invariant, what: format!("{what}: {evidence:?}") }) }
}

pub fn check(history: &History) -> Verdict {
    for call in &history.wake_calls {
        deadline_is_its_own(history, call)?;
        route_is_current(history, call)?;
        running_actor_is_served(history, call)?;
    }
    for theft in &history.thefts {
        let invariant = if theft.operation == "release" { 2 } else { 5 };
        require(invariant, false, "a connected holder's lease was taken", theft)?;
    }
    one_resume_at_a_time(history)?;
    for call in &history.resume_calls {
        require(3, !call.cancelled, "a resume call was cancelled", call)?;
    }
    waiters_are_pushed(history)?;
    a_long_enough_hold_succeeds(history)?;
    require(8, history.leftovers == 0, "waiters, flights or leases were left", history.leftovers)
}

fn overlap(a: &Span, b: &Span) -> bool {
    a.start() <= b.end() && b.start() <= a.end()
}

fn reaching_back(span: &Span, time: Time) -> Span {
    span.start().saturating_sub(time)..=*span.end()
}

impl History {
    fn any_fault(&self, span: &Span, counts: impl Fn(FaultKind, Option<LifeId>) -> bool) -> bool {
        self.faults.iter().any(|fault| overlap(&fault.span, span) && counts(fault.kind, fault.life))
    }

    /// Whether the replica's own process was out of order. A drain's end is not recorded.
    fn was_down(&self, life: LifeId, span: &Span) -> bool {
        let is = |wanted| move |kind, id| kind == wanted && id == Some(life);
        self.any_fault(span, is(FaultKind::Freeze))
            || self.any_fault(span, is(FaultKind::Crash))
            || self.any_fault(&(0..=*span.end()), is(FaultKind::Drain))
    }

    fn ran_throughout(&self, actor: &ActorId, span: &Span) -> bool {
        let covers = |run: &Span| run.start() <= span.start() && span.end() < run.end();
        self.runs.iter().any(|run| run.actor == *actor && covers(&run.span))
    }
}

fn deadline_is_its_own(history: &History, call: &WakeCall) -> Verdict {
    match call.outcome {
        Some(Outcome::Refused { reason, .. }) if reason != Reason::TooManyWaiters => {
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
    for request in history.requests.iter().filter(|_| !limits.cramped) {
        let served = matches!(request.outcome, Some(Outcome::Route { .. }));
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
                    kind != FaultKind::Drain && life.is_none_or(|life| life == first.life)
                });
            // A holder that sees its actor run lets go, even if its own call hangs.
            let has_run = history
                .runs
                .iter()
                .any(|run| run.actor == first.actor && overlap(&run.span, &between));
            require(2, lost_lease || has_run, "two resumes overlapped", (first, second))?;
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
    let Some(Outcome::Route { address, .. }) = call.outcome else { return Ok(()) };
    let run = history.runs.iter().find(|run| run.address == address);
    let is_current =
        run.is_some_and(|run| run.actor == call.actor && overlap(&run.span, &call.span));
    require(6, is_current, "a route was older than its request", (call, run))
}

fn running_actor_is_served(history: &History, call: &WakeCall) -> Verdict {
    let start = *call.span.start();
    let span = start.saturating_sub(WATCH_TIME)..=start + PUSH_TIME;
    if call.client_left
        || call.deadline < start + LOOKUP_TIME
        || history.was_down(call.life, &span)
        || !history.ran_throughout(&call.actor, &span)
    {
        return Ok(());
    }
    let served =
        matches!(call.outcome, Some(Outcome::Route { .. })) && call.span.end() <= span.end();
    require(7, served, "a running actor was not served at once", call)
}
