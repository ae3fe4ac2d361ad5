//! One resume call.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use rouse_proto::ActorId;
use tokio::time::{Instant, timeout};
use tracing::{Instrument, field, info, info_span, warn};

use crate::{
    backend::Failure, gate::Place, observer::Event, parts::Parts, sleep::millis, state::Found,
    wake::Trace,
};

/// Dropping it cuts the call off, which would throw away a half-done restore.
pub type ResumeCall = BoxFuture<'static, Result<Found, Failure>>;

pub fn resume(
    parts: Arc<Parts>,
    actor: ActorId,
    token: u64,
    slot: Place,
    trace: &Trace,
) -> ResumeCall {
    let span = info_span!(parent: None, "resume", %actor, %token, reason = field::Empty);
    let trace = parts.outside.observer.enter(trace, &span);
    Box::pin(async move {
        let (asked, limit) = (Instant::now(), parts.config.policy(&actor).resume_timeout);
        let call = timeout(limit, parts.outside.backend.resume(&actor, token, &trace));
        let result = call.instrument(span.clone()).await.unwrap_or_else(|_| {
            Err(Failure::unavailable(format!("no answer within the resume timeout ({limit:?})")))
        });
        drop(slot);

        let (took, failure) = (asked.elapsed(), result.as_ref().err().map(Failure::reason));
        parts.outside.observer.record(Event::ResumeEnded { took, failure });
        let (took_ms, request_id) = (millis(took), trace.request_id());
        match &result {
            Ok(route) => {
                info!(%actor, address = %route.address, %token, took_ms, request_id, "resumed")
            }
            Err(failure) => {
                let (reason, cause) = (failure.reason(), &failure.cause);
                span.record("reason", reason.name());
                warn!(%actor, %reason, cause, %token, took_ms, request_id, "resume failed");
            }
        }
        result.map(|route| Found::new(route, asked))
    })
}
