//! Guarantees 11 to 13, and the window in which an idle actor sleeps.

use rouse_proto::{ActorId, v1::Mode};

use crate::{
    history::{
        Fault, FaultKind, History, RESUME_TIMEOUT, Request, SUSPEND_TIMEOUT, Span, Stop, Time, Use,
    },
    invariants::{AFTERMATH, Verdict, reaching_back, require},
};

/// How long after its idle time an actor may still be awake, if nothing is in the way.
const WINDOW: Time = 4000;
const COMMIT_TO_CALL: Time = 1100;
const STORE_PATIENCE: Time = 2000;
/// From a lookup until its route is used.
const TRAVEL: Time = 100;

pub fn check(history: &History) -> Verdict {
    for stop in history.stops.iter().filter(|stop| !is_past_a_limit(history, stop)) {
        let is_its = |used: &&Use| used.actor == stop.actor;
        let uses = history.uses.iter().filter(is_its);
        for used in uses.filter(|used| !may_be_unfenced(history, used, stop)) {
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

/// A limit that docs/reference/sleep.md states: the store was lost, and the stop outlasted `--suspend-timeout`
/// from then on, which is for how long Rouse doubts an actor that has no record.
fn is_past_a_limit(history: &History, stop: &Stop) -> bool {
    let since_commit = reaching_back(&(stop.called..=*stop.span.end()), COMMIT_TO_CALL);
    history.faults.iter().any(|fault| {
        fault.kind == FaultKind::StoreRestart
            && since_commit.contains(fault.span.start())
            && fault.span.start() + SUSPEND_TIMEOUT <= *stop.span.end()
    })
}

/// Another limit: a replica has given up on the store, and no lookup showed the stop yet.
fn may_be_unfenced(history: &History, used: &Use, stop: &Stop) -> bool {
    let sent = *used.span.start();
    let is_hidden = history.limits.stopping.is_still_found || sent <= stop.span.start() + TRAVEL;
    let is_cut = |fault: &&Fault| {
        matches!(fault.kind, FaultKind::CutOff | FaultKind::BadLink | FaultKind::StoreRestart)
    };
    let cuts: Vec<_> = history.faults.iter().filter(is_cut).collect();
    let is_long_cut = |last: &&Fault| {
        // A replica that has given up tries only briefly for a while, so close cuts are one to it.
        let is_same_replica =
            |other: &&&Fault| other.life.zip(last.life).is_none_or(|(one, own)| one == own);
        let began =
            cuts.iter().rev().filter(is_same_replica).fold(*last.span.start(), |began, other| {
                let is_close =
                    (*other.span.start()..=other.span.end() + STORE_PATIENCE).contains(&began);
                let was_long = other.span.start() + STORE_PATIENCE <= *other.span.end();
                if other.span.contains(&began) || (is_close && was_long) {
                    *other.span.start()
                } else {
                    began
                }
            });
        (began + STORE_PATIENCE..=last.span.end() + TRAVEL).contains(&sent)
    };
    is_hidden && cuts.iter().any(is_long_cut)
}

/// And another: only a repeated suspend would end this stop, and the store has forgotten it.
fn is_stranded(history: &History, actor: &ActorId) -> bool {
    history.stops.iter().any(|stop| {
        let is_lost = |kind, _| kind == FaultKind::StoreRestart;
        let since_commit = reaching_back(&(stop.called..=Time::MAX), COMMIT_TO_CALL);
        stop.actor == *actor
            && *stop.span.end() == Time::MAX
            && history.any_fault(&since_commit, is_lost)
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
    let uses = uses.filter(|used| !may_be_unfenced(history, used, stop));
    let ends = uses.map(|used| *used.span.end()).filter(|end| *end <= began && !was_killed(*end));
    let last_use = ends.fold(started, Time::max);
    let is_unheard =
        history.any_fault(&(last_use..=began), |kind, _| kind == FaultKind::WorkerKilled);
    let is_adopted = history.outside_starts.contains(&(stop.actor.clone(), started));
    // A suspend whose outcome is unknown is repeated, whoever has started the actor since.
    let previous = history
        .stops
        .iter()
        .rfind(|other| other.actor == stop.actor && *other.span.end() <= started);
    let is_repeat =
        is_adopted && previous.is_some_and(|other| history.any_fault(&other.span, |_, _| true));
    let may_be_early = is_unheard || is_repeat;
    require(
        13,
        began >= last_use + idle || may_be_early,
        "an actor slept early",
        (last_use, stop),
    )?;

    let is_on_time = began <= last_use + idle + WINDOW || is_adopted || !history.faults.is_empty();
    require(13, is_on_time, "an actor slept late", (last_use, stop))
}

fn racing_requests_are_served(history: &History) -> Verdict {
    let limits = history.limits;
    let needed = limits.lease_ttl + AFTERMATH + 2 * limits.stopping.longest + 2 * RESUME_TIMEOUT;
    for request in history.requests.iter().filter(|request| request.mode == Mode::Wait) {
        let last_stretch: Span = reaching_back(&(request.ended..=request.ended), needed);
        let had_its_chance =
            !history.any_fault(&last_stretch, |_, _| true) && !is_stranded(history, &request.actor);
        let is_served = request.served_by.is_some();
        let had_its_chance = had_its_chance && !met_an_unseen_start(history, request);
        require(12, is_served || !had_its_chance, "a request had time and failed", request)?;
    }
    Ok(())
}

/// A limit that docs/meshes.md states: the endpoint of an actor that Rouse did not wake was late.
fn met_an_unseen_start(history: &History, request: &Request) -> bool {
    let Some(lag) = history.limits.endpoint_lag else { return false };
    let lately = reaching_back(&(request.ended..=request.ended), lag);
    let is_late =
        |(actor, time): &(ActorId, Time)| *actor == request.actor && lately.contains(time);
    history.outside_starts.iter().any(is_late)
}

fn none_is_left_awake(history: &History) -> Verdict {
    let has_lost_records =
        history.any_fault(&(0..=Time::MAX), |kind, _| kind == FaultKind::StoreRestart);
    for run in
        history.runs.iter().filter(|run| run.is_going_on() && !is_stranded(history, &run.actor))
    {
        let is_unknown =
            has_lost_records || history.outside_starts.iter().any(|(actor, _)| *actor == run.actor);
        require(13, is_unknown && !history.limits.has_list, "an actor was left awake", run)?;
    }
    Ok(())
}
