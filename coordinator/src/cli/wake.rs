//! The command `rouse wake`, which wakes actors and prints their addresses. It makes the same
//! `Wake` call as the filter, through [`CoordinatorClient`].

use std::time::{Duration, Instant};

use anyhow::bail;
use futures_util::{StreamExt, stream};
use rouse_catalog::values;
use rouse_proto::{
    ActorId, Endpoint, Reason,
    v1::{Mode, Refusal, Route, WakeRequest, wake_response::Outcome},
};
use rouse_system::print;
use serde_json::{Value, json};

use super::coordinator_client::CoordinatorClient;

/// The most actors that are woken concurrently.
const AT_ONCE: usize = 64;
/// The shortest hold of a nudge, which is a `Wake` call that only starts the wake.
const NUDGE_TIME: Duration = Duration::from_secs(1);

/// The flags of `rouse wake`.
#[derive(clap::Args)]
pub struct WakeFlags {
    /// The actors to wake; each is space/name, or name alone, and may end in :PORT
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

impl WakeFlags {
    /// Returns the flags that wake one actor and wait for it.
    pub fn for_one(actor: ActorId, hold: Duration, json: bool, client: CoordinatorClient) -> Self {
        Self { actors: vec![actor.into()], no_wait: false, hold, json, client }
    }
    /// Wakes every actor, and prints each outcome. One actor's failure does not stop the others,
    /// but makes the command fail.
    pub async fn run(self) -> anyhow::Result<()> {
        let wakes = stream::iter(&self.actors).map(|actor| self.wake(actor)).buffered(AT_ONCE);
        let mut failures: Vec<_> = wakes.filter_map(async |result| result.err()).collect().await;
        let last = failures.pop();
        failures.iter().for_each(|error| eprintln!("error: {error:#}"));
        last.map_or(Ok(()), Err)
    }

    async fn wake(&self, endpoint: &Endpoint) -> anyhow::Result<()> {
        let (actor, started) = (endpoint.to_string(), Instant::now());
        // A hold below `NUDGE_TIME` may end before the wake has begun, so a nudge goes first.
        let mut outcome = None;
        if self.no_wait || self.hold < NUDGE_TIME {
            outcome = self.call(endpoint, Mode::Nudge, self.hold.max(NUDGE_TIME)).await?;
        }
        let is_starting = |refusal: &Refusal| refusal.reason == Reason::ResumeInProgress.name();
        if outcome.as_ref().is_none_or(|o| matches!(o, Outcome::Refusal(r) if is_starting(r))) {
            if self.no_wait {
                let json = json!({"actor": actor, "started": true});
                return self.print_outcome(json, &format!("{actor} is waking\n"));
            }
            outcome = self.call(endpoint, Mode::Wait, self.hold).await?;
        }
        let took_ms = started.elapsed().as_millis() as u64;

        match outcome {
            Some(Outcome::Route(Route { address, waited, .. })) => {
                let json = json!({"actor": actor, "address": address, "woken": waited, "took_ms": took_ms});
                let text = match waited {
                    true => format!("{actor} woke in {took_ms} ms at {address}\n"),
                    false => format!("{actor} is running at {address}\n"),
                };
                self.print_outcome(json, &text)
            }
            Some(Outcome::Refusal(Refusal { reason, .. })) => {
                if self.json {
                    let json = json!({"actor": actor, "reason": reason, "took_ms": took_ms});
                    print(&format!("{json}\n"))?;
                }
                let text = Reason::from_name(&reason).map_or("", Reason::text);
                bail!("{actor}: {}. {text}", reason.escape_debug())
            }
            Some(Outcome::Draining(_)) | None => {
                bail!("the coordinator is draining; ask another")
            }
        }
    }

    fn print_outcome(&self, json: Value, text: &str) -> anyhow::Result<()> {
        if self.json { print(&format!("{json}\n")) } else { print(text) }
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

            reports_use: true,
            origin: "rouse wake".into(),
            ..Default::default()
        };
        let call = self.client.call(request, hold, async |stub, request| stub.wake(request).await);
        Ok(call.await?.outcome)
    }
}
