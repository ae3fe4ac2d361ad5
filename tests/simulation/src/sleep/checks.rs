//! Guarantees 11 to 13, and the window in which an idle actor sleeps.

use rouse_proto::v1::Mode;

use crate::{
    history::{FaultKind, History, RESUME_TIMEOUT, Span, Stop, Time, Use},
    invariants::{AFTERMATH, Verdict, reaching_back, require},
};

/// How long after its idle time an actor may still be awake, if nothing is in the way.
const WINDOW: Time = 4000;
const COMMIT_TO_CALL: Time = 1100;

pub fn check(history: &History) -> Verdict {
    for stop in history.stops.iter().filter(|stop| !is_past_a_limit(history, stop)) {
        let is_its = |used: &&Use| used.actor == stop.actor;
        for used in history.uses.iter().filter(is_its) {
            let was_open =
                used.span.start() < stop.span.start() && stop.span.start() < used.span.end();
            require(11, !was_open || used.is_passive, "an actor in use was stopped", (used, stop))?;
            let is_excused = used.is_passive && !history.faults.is_empty();
            let came_late =
                stop.span.contains(used.span.start()) && stop.span.end() > used.span.start();
            require(
                12,
                !came_late || is_excused,
                "a request reached a stopping actor",
                (used, stop),
            )?;
        }
        is_within_the_window(history, stop)?;
    }
    racing_requests_are_served(history)?;
    none_is_left_awake(history)
}

/// The limit that docs/sleep.md states: the store forgot a commit, and no lookup showed the stop.
fn is_past_a_limit(history: &History, stop: &Stop) -> bool {
    let is_hidden = history.limits.stopping.is_still_found;
    let unseen = stop.called..=*if is_hidden { stop.span.end() } else { stop.span.start() };
    history.faults.iter().any(|fault| {
        fault.kind == FaultKind::StoreRestart
            && reaching_back(&unseen, COMMIT_TO_CALL).contains(fault.span.start())
    })
}

fn is_within_the_window(history: &History, stop: &Stop) -> Verdict {
    let (idle, began) = (history.limits.idle.unwrap_or_default(), *stop.span.start());
    if history
        .asked_sleeps
        .iter()
        .any(|(actor, span)| *actor == stop.actor && span.contains(&began))
    {
        return Ok(());
    }
    let run =
        history.runs.iter().rfind(|run| run.actor == stop.actor && *run.span.start() <= began);
    let started = run.map_or(0, |run| *run.span.start());
    let was_killed =
        |end| history.any_fault(&(end..=end), |kind, _| kind == FaultKind::WorkerKilled);
    let uses = history.uses.iter().filter(|used| used.actor == stop.actor && !used.is_passive);
    let ends = uses.map(|used| *used.span.end()).filter(|end| *end <= began && !was_killed(*end));
    let last_use = ends.fold(started, Time::max);
    let is_unheard =
        history.any_fault(&(last_use..=began), |kind, _| kind == FaultKind::WorkerKilled);
    require(13, began >= last_use + idle || is_unheard, "an actor slept early", (last_use, stop))?;

    let is_adopted = history.outside_starts.contains(&(stop.actor.clone(), started));
    let is_on_time = began <= last_use + idle + WINDOW || is_adopted || !history.faults.is_empty();
    require(13, is_on_time, "an actor slept late", (last_use, stop))
}

fn racing_requests_are_served(history: &History) -> Verdict {
    let limits = history.limits;
    let needed = limits.lease_ttl + AFTERMATH + 2 * limits.stopping.longest + 2 * RESUME_TIMEOUT;
    for request in history.requests.iter().filter(|request| request.mode == Mode::Wait) {
        let last_stretch: Span = reaching_back(&(request.ended..=request.ended), needed);
        let had_its_chance = !history.any_fault(&last_stretch, |_, _| true);
        let is_served = request.served_by.is_some();
        require(12, is_served || !had_its_chance, "a request had time and failed", request)?;
    }
    Ok(())
}

fn none_is_left_awake(history: &History) -> Verdict {
    let has_lost_records =
        history.any_fault(&(0..=Time::MAX), |kind, _| kind == FaultKind::StoreRestart);
    for run in history.runs.iter().filter(|run| run.is_going_on()) {
        let is_unknown =
            has_lost_records || history.outside_starts.iter().any(|(actor, _)| *actor == run.actor);
        require(13, is_unknown && !history.limits.has_list, "an actor was left awake", run)?;
    }
    Ok(())
}
