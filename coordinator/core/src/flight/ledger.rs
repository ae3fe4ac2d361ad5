//! What a wake writes down: in the actor's record if it is managed, and in its history.

use std::time::Duration;

use rouse_proto::Reason;
use tokio::time::Instant;
use tracing::info;

use super::{
    context::Context,
    record::{Role, Verdict},
};
use crate::{
    backend::Failure,
    history::{Happening, What},
    lease::StoreResult,
    observer::Event,
    sleep::{Change, QUIET, Token, millis},
    state::Obstacle,
};

/// What a resume call may find.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ground {
    Clear,
    /// The actor runs, and the store may have forgotten a suspend of it.
    Unconfirmed,
    /// A suspend's outcome is unknown.
    HalfStopped {
        is_quiet: bool,
    },
}

/// The last resume call of a flight.
pub struct Attempt {
    pub token: u64,
    pub started: Instant,
    /// `None` while it is under way.
    pub took: Option<Duration>,
    pub failure: Option<Failure>,
}

/// Before the call, so that no actor runs unrecorded. Raises `last_token` to the record's.
pub async fn announce(cx: &Context, last_token: &mut u64) -> StoreResult<Ground> {
    if cx.policy().idle.is_none() {
        return Ok(Ground::Clear);
    }
    let change = Change::Resume { token: Token(*last_token) };
    let reading = cx.parts.records.change(&cx.flight.actor, &change).await?;
    let Some(record) = reading.record else { return Ok(Ground::Clear) };
    *last_token = record.token.0;
    let is_quiet = reading.now >= record.used_at + QUIET;
    Ok(match record.stopping_since {
        Some(_) => Ground::HalfStopped { is_quiet },
        None if record.is_unconfirmed(reading.now) => Ground::Unconfirmed,
        None => Ground::Clear,
    })
}

/// Writes down that the actor is no longer to be taken for half stopped.
pub async fn note_resumed(cx: &Context, token: u64) {
    let resumed = Change::Resumed { token: Token(token) };
    let _ = cx.store(cx.parts.records.change(&cx.flight.actor, &resumed)).await;
}

pub async fn conclude(cx: &Context, verdict: &Verdict, attempt: Option<&Attempt>, role: Role) {
    let (parts, actor) = (&cx.parts, &cx.flight.actor);
    let last_failure = attempt.and_then(|attempt| attempt.failure.as_ref());
    let (what, obstacle) = match verdict {
        Verdict::Awake(_) if attempt.is_some() => (What::Woke, None),
        // The holder tells of its own.
        Verdict::Failed(_) | Verdict::Dropped if role == Role::Follower => return,
        Verdict::Failed(reason) => (
            What::WakeFailed,
            Some(Obstacle { reason: *reason, cause: last_failure.map(|f| f.cause.clone()) }),
        ),
        Verdict::Dropped if !parts.draining.is_cancelled() => {
            (What::WakeAbandoned, Some(cx.flight.obstacle()))
        }
        Verdict::Awake(_) | Verdict::Dropped => return,
    };
    let mut happening = Happening::for_request(what, &cx.trace, obstacle);
    let is_missing = matches!(verdict, Verdict::Failed(Reason::ActorNotFound));
    if let Some(&Attempt { token, started, took, .. }) = attempt {
        let (token, whole) = (Token(token), started.elapsed());
        happening.call_ms = took.map(millis);
        let change = match verdict {
            Verdict::Awake(found) => {
                happening.ready_ms = took.map(|took| millis(whole.saturating_sub(took)));
                parts.outside.observer.record(Event::Ready { took: whole });
                info!(%actor, took_ms = millis(whole), request_id = happening.request_id, trigger = happening.trigger, "ready");
                Some(Change::Seen { seen: found.route.sighting(&cx.policy()) })
            }
            _ if is_missing => Some(Change::Forget { token }),
            _ => last_failure.map(|_| Change::WakeFailed { token }),
        };
        if let Some(change) = change.filter(|_| cx.policy().idle.is_some()) {
            let _ = parts.records.change(actor, &change).await;
        }
    }
    match is_missing {
        true => parts.history.add_here(actor, happening),
        false => parts.history.add(actor, happening).await,
    }
}
