//! Guarantee 21, and the times at which an actor with quiet tunnels sleeps.

use rouse_proto::{
    ActorId,
    timing::{QUIET, TUNNEL_REVIEW},
};

use crate::{
    history::{FaultKind, History, Message, RESUME_TIMEOUT, Run, Time, TunnelLog},
    invariants::{AFTERMATH, Verdict, require},
};

/// Hops, a tick and a ready check take no longer than this together.
const SLACK: Time = 700;
/// An actor that only a ping has woken sleeps again within this time.
const LONGEST_BRIEF_RUN: Time = 5000;

pub fn check(history: &History) -> Verdict {
    let is_calm = history.faults.is_empty() && history.asked_sleeps.is_empty();
    for tunnel in &history.tunnels {
        every_message_is_answered_in_order(history, tunnel)?;
        if is_calm {
            data_keeps_the_actor_awake(history, tunnel)?;
        }
    }
    for run in &history.runs {
        require(13, !run.is_going_on(), "quiet tunnels kept an actor awake", run)?;
        if is_calm {
            a_ping_wakes_only_briefly(history, run)?;
        }
    }
    sleeping_actors_cause_no_calls(history)
}

fn every_message_is_answered_in_order(history: &History, tunnel: &TunnelLog) -> Verdict {
    let (limits, actor) = (history.limits, &tunnel.actor);
    let answered: Vec<_> = tunnel.answered.iter().map(|(message, _)| *message).collect();
    require(21, tunnel.sent.starts_with(&answered), "messages were reordered", tunnel)?;
    for (index, message) in tunnel.sent.iter().enumerate() {
        if is_past_a_limit(history, actor, message) {
            continue;
        }
        let answer = tunnel.answered.get(index).map(|(_, time)| *time);
        require(
            21,
            answer.is_some(),
            "a client waits for an actor that nobody wakes",
            (actor, message),
        )?;
        let span = message.sent..=answer.unwrap_or_default();
        let aftermath = limits.lease_ttl + AFTERMATH + 2 * RESUME_TIMEOUT;
        let is_excused =
            history.any_fault(&(message.sent.saturating_sub(aftermath)..=*span.end()), |_, _| true);
        let is_prompt =
            *span.end() <= message.sent + limits.stopping.longest + limits.longest_resume + SLACK;
        require(21, is_prompt || is_excused, "a message waited too long", (actor, span))?;
    }
    Ok(())
}

/// Returns whether the message falls under a limit that docs/reference/sleep.md states. The store was lost or
/// out of reach as the actor was being paused, so no record could show that to the message's `Wake`.
fn is_past_a_limit(history: &History, actor: &ActorId, message: &Message) -> bool {
    let hides_a_pause =
        |kind, _| matches!(kind, FaultKind::CutOff | FaultKind::BadLink | FaultKind::StoreRestart);
    history.stops.iter().filter(|stop| stop.actor == *actor).any(|stop| {
        let pause = stop.called.saturating_sub(SLACK)..=*stop.span.end();
        pause.contains(&message.sent)
            && history.any_fault(&(*pause.start()..=message.sent + AFTERMATH), hides_a_pause)
    })
}

fn data_keeps_the_actor_awake(history: &History, tunnel: &TunnelLog) -> Verdict {
    let idle = history.limits.idle.unwrap_or_default();
    for stop in history.stops.iter().filter(|stop| stop.actor == tunnel.actor) {
        // Data that is later than this has raced the commit, and wakes the actor again.
        let is_recent = |message: &&Message| {
            message.is_data && (message.sent + QUIET..message.sent + idle).contains(&stop.called)
        };
        let recent = tunnel.sent.iter().find(is_recent);
        require(11, recent.is_none(), "an actor slept soon after data had passed", (recent, stop))?;
    }
    Ok(())
}

fn a_ping_wakes_only_briefly(history: &History, run: &Run) -> Verdict {
    let tunnels = || history.tunnels.iter().filter(|tunnel| tunnel.actor == run.actor);
    let was_opened = tunnels().any(|tunnel| run.span.contains(&tunnel.opened));
    // Data that races a pause wakes the actor again, even if the actor has just answered it.
    let lead = history.limits.stopping.longest + history.limits.longest_resume + SLACK;
    let could_wake = run.span.start().saturating_sub(lead)..=*run.span.end();
    let mut messages = tunnels().flat_map(|tunnel| &tunnel.sent);
    let had_data = messages.any(|message| message.is_data && could_wake.contains(&message.sent));
    let is_brief = run.span.end() - run.span.start() <= LONGEST_BRIEF_RUN;
    require(21, is_brief || was_opened || had_data, "pings kept an actor awake", run)
}

fn sleeping_actors_cause_no_calls(history: &History) -> Verdict {
    for (actor, time) in &history.tunnel_calls {
        let ends = history.runs.iter().filter(|run| run.actor == *actor).map(|run| *run.span.end());
        let fault_ends = history.faults.iter().map(|fault| fault.span.end() + 2 * RESUME_TIMEOUT);
        let settled = ends.chain(fault_ends).max().unwrap_or_default() + history.limits.lease_ttl;
        let is_needed = *time <= settled + 2 * TUNNEL_REVIEW + SLACK;
        require(21, is_needed, "a sleeping actor's tunnels caused a call", (actor, time))?;
    }
    Ok(())
}
