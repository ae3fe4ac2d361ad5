//! `rouse wake`.

use std::time::{Duration, Instant};

use anyhow::bail;
use rouse_proto::{
    ActorId, Reason,
    v1::{Mode, Refusal, Route, WakeRequest, wake_response::Outcome},
};
use serde_json::json;

use super::{coordinator_client::CoordinatorClient, values};
use crate::output::print;

const NUDGE_TIME: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Flags {
    /// space/name, or name alone
    actor: ActorId,
    /// How long to wait
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = values::duration)]
    hold: Duration,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: CoordinatorClient,
}

impl Flags {
    pub async fn run(self) -> anyhow::Result<()> {
        let (actor, started) = (&self.actor, Instant::now());
        // So short a hold may end before the wake has begun.
        let mut outcome = None;
        if self.hold < NUDGE_TIME {
            outcome = self.call(Mode::Nudge, NUDGE_TIME).await?;
        }
        let is_starting = |refusal: &Refusal| refusal.reason == Reason::ResumeInProgress.name();
        if outcome.as_ref().is_none_or(|o| matches!(o, Outcome::Refusal(r) if is_starting(r))) {
            outcome = self.call(Mode::Wait, self.hold).await?;
        }
        let took_ms = started.elapsed().as_millis() as u64;

        match outcome {
            Some(Outcome::Route(Route { address, waited, .. })) => {
                print(&match (self.json, waited) {
                    (true, _) => format!(
                        "{}\n",
                        json!({"actor": actor, "address": address, "woken": waited, "took_ms": took_ms})
                    ),
                    (false, true) => format!("{actor} woke in {took_ms} ms at {address}\n"),
                    (false, false) => format!("{actor} is running at {address}\n"),
                })
            }
            Some(Outcome::Refusal(Refusal { reason, .. })) => {
                if self.json {
                    print(&format!(
                        "{}\n",
                        json!({"actor": actor, "reason": reason, "took_ms": took_ms})
                    ))?;
                }
                let text = Reason::from_name(&reason).map_or("", Reason::text);
                bail!("{actor}: {}. {text}", reason.escape_debug())
            }
            Some(Outcome::Draining(_)) | None => {
                bail!("the coordinator is draining; ask another")
            }
        }
    }

    async fn call(&self, mode: Mode, hold: Duration) -> anyhow::Result<Option<Outcome>> {
        let request = WakeRequest {
            actor: self.actor.to_string(),
            mode: mode.into(),
            forget_failures: true,
            // It sends the actor nothing, so there is nothing to report.
            reports_use: true,
            origin: "rouse wake".into(),
            ..Default::default()
        };
        Ok(self
            .client
            .call(request, hold, async |stub, request| stub.wake(request).await)
            .await?
            .outcome)
    }
}
