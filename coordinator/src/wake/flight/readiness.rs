//! The gap between an actor running and the actor listening.

use rouse_proto::Reason;
use tokio::time::{Duration, Instant};
use tracing::warn;

use super::Context;
use crate::{
    backoff::Backoff,
    wake::{finder::Found, flights::Verdict},
};

/// Most actors need a moment, and that is not worth a log line.
const USUAL_START: Duration = Duration::from_secs(1);

impl Context {
    /// `None` if the actor is asleep. Each probe follows a fresh lookup, because the actor may
    /// move or stop meanwhile.
    pub(super) async fn await_ready(&self, mut skip_probe: bool) -> Option<Verdict> {
        let mut probes = Backoff::probes(self.coordinator.fork_rng());
        let mut retries = Backoff::retries(self.coordinator.fork_rng());
        let started = Instant::now();
        loop {
            match self.lookup().await {
                Ok(None) => return None,
                Ok(Some(found)) if skip_probe => return Some(Verdict::Running(found)),
                Ok(Some(found)) => match self.probe(&found).await {
                    Ok(()) => return Some(Verdict::Running(found)),
                    Err(cause) => {
                        if started.elapsed() > USUAL_START {
                            warn!(actor = %self.flight.actor, cause, "running but not ready");
                        }
                        probes.pause().await;
                    }
                },
                Err(failure) if failure.reason.is_transient() => retries.pause().await,
                Err(failure) => return Some(Verdict::Failed(failure.reason)),
            }
            skip_probe = false;
        }
    }

    pub(super) async fn probe(&self, found: &Found) -> Result<(), String> {
        let result = self.coordinator.finder.probe(&self.flight.actor, found.route.address).await;
        result.inspect_err(|cause| {
            self.flight.set_obstacle(Reason::ResumeInProgress, Some(cause.clone()))
        })
    }
}
