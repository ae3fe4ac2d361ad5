//! `rouse wake`.

use std::time::{Duration, Instant};

use anyhow::bail;
use futures_util::{StreamExt, stream};
use rouse_proto::{
    Endpoint, Reason,
    v1::{Mode, Refusal, Route, WakeRequest, wake_response::Outcome},
};
use serde_json::json;

use super::{coordinator_client::CoordinatorClient, values};
use crate::output::print;

const AT_ONCE: usize = 64;
const NUDGE_TIME: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Flags {
    /// Each is space/name, or name alone, and may end in :PORT
    #[arg(required = true, value_name = "ACTOR")]
    actors: Vec<Endpoint>,
    /// Start the wakes, and do not wait for them
    #[arg(long)]
    no_wait: bool,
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
        let wakes = stream::iter(&self.actors).map(|actor| self.wake(actor)).buffered(AT_ONCE);
        let mut failures: Vec<_> = wakes.filter_map(async |result| result.err()).collect().await;
        let last = failures.pop();
        failures.iter().for_each(|error| eprintln!("error: {error:#}"));
        last.map_or(Ok(()), Err)
    }

    async fn wake(&self, endpoint: &Endpoint) -> anyhow::Result<()> {
        let (actor, started) = (endpoint.to_string(), Instant::now());
        // So short a hold may end before the wake has begun.
        let mut outcome = None;
        if self.no_wait || self.hold < NUDGE_TIME {
            outcome = self.call(endpoint, Mode::Nudge, self.hold.max(NUDGE_TIME)).await?;
        }
        let is_starting = |refusal: &Refusal| refusal.reason == Reason::ResumeInProgress.name();
        if outcome.as_ref().is_none_or(|o| matches!(o, Outcome::Refusal(r) if is_starting(r))) {
            if self.no_wait {
                let json = json!({"actor": actor, "started": true});
                return print(&if self.json {
                    format!("{json}\n")
                } else {
                    format!("{actor} is waking\n")
                });
            }
            outcome = self.call(endpoint, Mode::Wait, self.hold).await?;
        }
        let took_ms = started.elapsed().as_millis() as u64;

        match outcome {
            Some(Outcome::Route(route)) if endpoint.port.is_some() && route.port.is_empty() => {
                bail!("{actor}: this coordinator knows no named ports; upgrade it")
            }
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

    async fn call(
        &self,
        endpoint: &Endpoint,
        mode: Mode,
        hold: Duration,
    ) -> anyhow::Result<Option<Outcome>> {
        let request = WakeRequest {
            actor: endpoint.actor.to_string(),
            port: endpoint.port.as_ref().map(ToString::to_string).unwrap_or_default(),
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
