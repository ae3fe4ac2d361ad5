//! Guarantees 18 to 20, and guarantees 11 and 12 for the sleeps that make room.

use rouse_core::Outcome;
use rouse_proto::{
    Reason,
    timing::{QUIET, REPORT_PERIOD},
    v1::Mode,
};

use super::HOLD;
use crate::{
    history::{FaultKind, History, Stop, Time, Uptime, Use},
    invariants::{Verdict, overlap, require},
};

pub fn check(history: &History) -> Verdict {
    for uptime in &history.uptimes {
        no_limit_is_passed(history, uptime)?;
        no_need_is_asleep_under_it(history, uptime)?;
    }
    for stop in &history.stops {
        no_open_request_is_cut(history, stop)?;
    }
    every_request_gets_its_turn(history)
}

pub fn check_shared_needs(history: &History) -> Verdict {
    for uptime in &history.uptimes {
        no_need_is_asleep_under_it(history, uptime)?;
        require(13, *uptime.span.end() < Time::MAX, "an actor never went to sleep", uptime)?;
    }
    every_request_gets_its_turn(history)
}

fn is_up_at(uptime: &Uptime, time: Time) -> bool {
    *uptime.span.start() <= time && time < *uptime.span.end()
}

fn no_limit_is_passed(history: &History, uptime: &Uptime) -> Verdict {
    let groups = &history.layout.groups;
    let Some(group) = groups.get(&uptime.actor) else { return Ok(()) };
    let is_beside = |other: &&Uptime| {
        groups.get(&other.actor) == Some(group) && is_up_at(other, *uptime.span.start())
    };
    let count = history.uptimes.iter().filter(is_beside).count();
    require(18, count <= group.max_awake, "a group was over its limit", (uptime, group))
}

fn no_need_is_asleep_under_it(history: &History, uptime: &Uptime) -> Verdict {
    let started = *uptime.span.start();
    for need in history.layout.needs.get(&uptime.actor).into_iter().flatten() {
        let was_ready =
            history.runs.iter().any(|run| run.actor == *need && run.span.contains(&started));
        let has_crashed = history
            .runs
            .iter()
            .rfind(|run| run.actor == *need && *run.span.start() <= started)
            .is_some_and(|run| {
                history.any_fault(&(*run.span.end()..=*run.span.end()), |kind, _| {
                    kind == FaultKind::ActorCrash
                })
            });
        require(
            19,
            was_ready || has_crashed,
            "an actor was started before its need",
            (uptime, need),
        )?;
        for own in history.uptimes.iter().filter(|own| own.actor == *need) {
            let is_cut = own.suspended.is_some_and(|time| is_up_at(uptime, time));
            require(19, !is_cut, "a need was put to sleep under its dependent", (own, uptime))?;
        }
    }
    Ok(())
}

fn no_open_request_is_cut(history: &History, stop: &Stop) -> Verdict {
    let run = history
        .runs
        .iter()
        .rfind(|run| run.actor == stop.actor && *run.span.start() <= stop.called);
    // A stream to an earlier run has ended with that run, whatever its worker believes.
    let is_its = |used: &&Use| {
        used.actor == stop.actor && run.is_some_and(|run| run.span.start() <= used.span.start())
    };
    for used in history
        .uses
        .iter()
        .filter(is_its)
        .filter(|used| !used.is_passive && !went_unheard(history, used, stop))
    {
        let was_open = *used.span.start() < stop.called && stop.called < *used.span.end();
        require(11, !was_open, "an actor in use was stopped", (used, stop))?;
        let came_late =
            stop.span.contains(used.span.start()) && used.span.start() < stop.span.end();
        require(12, !came_late, "a request reached a stopping actor", (used, stop))?;
    }
    Ok(())
}

/// A limit that docs/reference/sleep.md states: a worker stalled before this replica had heard of the stream,
/// and stayed silent for as long as the time fence waits.
fn went_unheard(history: &History, used: &Use, stop: &Stop) -> bool {
    let stalls = || history.faults.iter().filter(|fault| fault.kind == FaultKind::WorkerStalled);
    let mut restarts = history.faults.iter().filter(|fault| fault.kind == FaultKind::Crash);
    let restart = restarts.rfind(|fault| *fault.span.start() <= stop.called);
    let first_chance = restart.map_or(0, |fault| *fault.span.end()).max(*used.span.start());
    let unreported = first_chance..=first_chance + REPORT_PERIOD + 50;
    let last_stretch = stop.called.saturating_sub(QUIET / 2)..=stop.called;
    stalls().any(|stall| overlap(&stall.span, &unreported))
        && stalls().any(|stall| overlap(&stall.span, &last_stretch))
}

/// A deadlock, or an actor that is passed over again and again, shows as a request that is not served.
fn every_request_gets_its_turn(history: &History) -> Verdict {
    for request in
        history.requests.iter().filter(|one| one.mode == Mode::Wait && one.served_by.is_none())
    {
        let is_excused = match request.outcome {
            Some(Outcome::Refused { reason: Reason::TooManyWaiters, .. }) => history.limits.cramped,
            Some(Outcome::Refused { reason, .. }) if !reason.is_transient() => false,
            _ if request.hold.end() - request.hold.start() < HOLD => true,
            _ => history.any_fault(&(request.ended..=request.ended), |kind, _| {
                kind == FaultKind::WorkerKilled
            }),
        };
        require(20, is_excused, "a request never got its turn", request)?;
    }
    Ok(())
}
