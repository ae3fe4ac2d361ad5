//! Writes down what a wake does, in the actor's history and, if the actor is managed, in its
//! record. `holder` calls this module before and after each resume call, and when the flight ends.

use std::time::Duration;

use rouse_proto::{
    Reason,
    timing::{self, millis},
};
use tokio::time::Instant;
use tracing::info;

use super::{
    context::FlightContext,
    handle::{FlightResult, Role},
};
use crate::{
    backend::Failure,
    history::{HistoryEntry, HistoryKind},
    lease::StoreResult,
    log::LogKind,
    observer::Event,
    record::{Change, Observation, Token},
    state::Obstacle,
};

/// What the actor's record says just before a resume call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PriorState {
    /// No suspend of the actor can be unfinished.
    Clear,
    /// The actor runs, and the store may have forgotten a suspend of it.
    Unconfirmed,
    /// A suspend was committed, and its outcome is unknown.
    HalfStopped {
        /// Whether the actor has gone unused for long enough that the suspend could safely be
        /// repeated.
        is_quiet: bool,
    },
}

/// The last resume call of a flight.
pub struct ResumeAttempt {
    pub token: u64,
    pub started: Instant,
    /// How long the call took, or `None` while it is under way.
    pub took: Option<Duration>,
    pub failure: Option<Failure>,
}

/// Writes to the record that a resume is about to be called, so that no actor runs unrecorded.
/// Raises `last_token` to the record's token.
pub async fn record_resume_call(
    cx: &FlightContext,
    last_token: &mut u64,
) -> StoreResult<PriorState> {
    if cx.policy().idle.is_none() {
        return Ok(PriorState::Clear);
    }
    let change = Change::Resume { token: Token(*last_token), is_brief: cx.flight.is_brief() };
    let reading = cx.replica.records.change(&cx.flight.actor, &change).await?;
    let Some(record) = reading.record else { return Ok(PriorState::Clear) };
    *last_token = record.token.0;
    let is_quiet = reading.now >= record.used_at + timing::QUIET;
    Ok(match record.stopping_since {
        Some(_) => PriorState::HalfStopped { is_quiet },
        None if record.is_unconfirmed(reading.now) => PriorState::Unconfirmed,
        None => PriorState::Clear,
    })
}

/// Writes to the record that the actor is neither half stopped nor unconfirmed.
pub async fn record_resumed(cx: &FlightContext, token: u64) {
    let resumed = Change::Resumed { token: Token(token) };
    let _ = cx.store(cx.replica.records.change(&cx.flight.actor, &resumed)).await;
}

/// Writes the result of a flight that has ended to the record, the history, the log and the
/// metrics.
pub async fn record_result(
    cx: &FlightContext,
    result: &FlightResult,
    attempt: Option<&ResumeAttempt>,
    role: Role,
) {
    let (replica, actor) = (&cx.replica, &cx.flight.actor);
    let last_failure = attempt.and_then(|attempt| attempt.failure.as_ref());
    // A flight that fails because of a need has made no call, so the cause comes from its obstacle.
    let own = cx.flight.obstacle();
    let own_cause = own.cause.clone().filter(|_| !own.reason.is_transient());
    let (what, obstacle) = match result {
        FlightResult::Awake(_) if attempt.is_some() => (HistoryKind::Woke, None),
        // A follower writes nothing, because the holder writes down its own result.
        FlightResult::Failed(_) | FlightResult::Dropped if role == Role::Follower => return,
        FlightResult::Failed(reason) => {
            let cause = last_failure.map(|failure| failure.cause.clone()).or(own_cause);
            (HistoryKind::WakeFailed, Some(Obstacle { reason: *reason, cause }))
        }
        FlightResult::Dropped if !replica.draining.is_cancelled() => {
            (HistoryKind::WakeAbandoned, Some(own))
        }
        FlightResult::Awake(_) | FlightResult::Dropped => return,
    };
    let mut entry = HistoryEntry::for_request(what, &cx.trace, obstacle);
    let is_missing = matches!(result, FlightResult::Failed(Reason::ActorNotFound));
    if let Some(&ResumeAttempt { token, started, took, .. }) = attempt {
        let (token, whole) = (Token(token), started.elapsed());
        entry.call_ms = took.map(millis);
        let change = match result {
            FlightResult::Awake(found) => {
                entry.ready_ms = took.map(|took| millis(whole.saturating_sub(took)));
                replica.deps.observer.record(Event::Ready { took: whole });
                info!(name: LogKind::Woke.name(), %actor, took_ms = millis(whole), request_id = entry.request_id, trigger = entry.trigger, "ready");
                Some(Change::Seen { seen: Observation::of(&found.route, &cx.policy()) })
            }
            _ if is_missing => Some(Change::Forget { token }),
            _ => last_failure.map(|_| Change::WakeFailed { token }),
        };
        if let Some(change) = change.filter(|_| cx.policy().idle.is_some()) {
            let _ = replica.records.change(actor, &change).await;
        }
    }
    match is_missing {
        true => replica.history.add_here(actor, entry),
        false => replica.history.add(actor, entry).await,
    }
}
