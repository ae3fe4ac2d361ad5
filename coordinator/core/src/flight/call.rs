//! Makes one resume call to the backend, with its timeout, span, metric and log line. `holder`
//! decides when to call.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use rouse_proto::{ActorId, timing::millis};
use tokio::time::{Instant, timeout};
use tracing::{Instrument, field, info, info_span, warn};

use crate::{
    backend::Failure, gate::Permit, log::LogKind, observer::Event, replica::ReplicaState,
    state::TimedRoute, trace::Trace,
};

/// A resume call under way. Dropping the future cuts the call off, which may throw away a half-done
/// restore.
pub type ResumeCall = BoxFuture<'static, Result<TimedRoute, Failure>>;

/// Returns a future that calls the backend's `resume`, and gives up `slot` when the call ends.
pub fn resume(
    replica: Arc<ReplicaState>,
    actor: ActorId,
    token: u64,
    slot: Permit,
    trace: &Trace,
) -> ResumeCall {
    let span = info_span!(parent: None, "resume", %actor, %token, reason = field::Empty);
    let trace = replica.deps.observer.enter(trace, &span);
    Box::pin(async move {
        let (asked, limit) = (Instant::now(), replica.config.policy(&actor).resume_timeout);
        let call = timeout(limit, replica.deps.backend.resume(&actor, token, &trace));
        let result = call.instrument(span.clone()).await.unwrap_or_else(|_| {
            Err(Failure::unavailable(format!("no answer within the resume timeout ({limit:?})")))
        });
        drop(slot);

        let (took, failure) = (asked.elapsed(), result.as_ref().err().map(Failure::reason));
        replica.deps.observer.record(Event::ResumeEnded { took, failure });
        let (took_ms, request_id) = (millis(took), trace.request_id());
        match &result {
            Ok(route) => {
                info!(name: LogKind::Routine.name(), %actor, address = %route.address, %token, took_ms, request_id, "resumed")
            }
            Err(failure) => {
                let (reason, cause) = (failure.reason(), &failure.cause);
                span.record("reason", reason.name());
                warn!(name: LogKind::WakeFailed.name(), %actor, %reason, cause, %token, took_ms, request_id, "resume failed");
            }
        }
        result.map(|route| TimedRoute::new(route, asked))
    })
}
