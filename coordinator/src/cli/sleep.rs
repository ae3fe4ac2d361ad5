//! The commands `rouse sleep`, which asks a replica to put an actor to sleep without waiting for it
//! to be idle, and `rouse restart`, which then wakes it. Both make the `Sleep` call through
//! [`CoordinatorClient`].

use std::time::{Duration, Instant};

use anyhow::bail;
use rouse_catalog::values;
use rouse_core::{observer::SuspendOutcome, sleep::Slept};
use rouse_proto::{
    ActorId,
    v1::{SleepRequest, SleepResponse},
};
use rouse_system::{print, printable};
use serde_json::json;

use super::{
    coordinator_client::CoordinatorClient, operator_token::OperatorToken, wake::WakeFlags,
};

/// The deadline of the call. It is longer than the longest drain and the default
/// `--suspend-timeout`.
const CALL_TIMEOUT: Duration = Duration::from_secs(600);

/// The flags of `rouse sleep`.
#[derive(clap::Args)]
pub struct SleepFlags {
    /// The actor to put to sleep: space/name, or name alone
    actor: ActorId,
    /// Go ahead even if it is busy or needed, and do not wait for open requests, which may be cut
    ///
    /// A stop that would destroy data is still refused.
    #[arg(long)]
    force: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    token: OperatorToken,
    #[command(flatten)]
    client: CoordinatorClient,
}

/// The flags of `rouse restart`.
#[derive(clap::Args)]
#[command(mut_arg("actor", |actor| actor.help("The actor to restart: space/name, or name alone")))]
pub struct RestartFlags {
    /// How long to wait for it to be ready again
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = values::duration)]
    hold: Duration,
    #[command(flatten)]
    sleep: SleepFlags,
}

impl SleepFlags {
    /// Makes the call and prints its outcome. Fails unless the actor went to sleep or was asleep
    /// already.
    pub async fn run(self) -> anyhow::Result<()> {
        let (actor, started) = (&self.actor, Instant::now());
        let response = self.call(false).await?;
        let took_ms = self.print_json(&response, started)?;
        match slept(&response) {
            None => bail!("{actor} was not put to sleep: {}", self.explain(&response)),
            Some(_) if self.json => Ok(()),
            Some(Slept::Now) => print(&format!("{actor} went to sleep in {took_ms} ms\n")),
            Some(Slept::Already) => print(&format!("{actor} is asleep already\n")),
        }
    }

    /// Returns why the call has done nothing, and whether `--force` would help.
    fn explain(&self, response: &SleepResponse) -> String {
        let is_busy = response.outcome == SuspendOutcome::Busy.name() && !self.force;
        let hint = if is_busy { "; --force goes ahead unless its backend refuses" } else { "" };
        format!("{}{hint}", printable(&response.cause))
    }

    /// Makes the `Sleep` call. With `stop`, an actor that sleeps by pausing is stopped.
    async fn call(&self, stop: bool) -> anyhow::Result<SleepResponse> {
        let request = SleepRequest { actor: self.actor.to_string(), force: self.force, stop };
        let headers = self.token.headers(None)?;
        let call = self.client.call(request, CALL_TIMEOUT, async |stub, mut request| {
            request.metadata_mut().as_mut().extend(headers);
            stub.sleep(request).await
        });
        call.await
    }

    /// Prints the outcome if `--json` is given, and returns how many milliseconds the call took.
    fn print_json(
        &self,
        SleepResponse { outcome, cause }: &SleepResponse,
        started: Instant,
    ) -> anyhow::Result<u64> {
        let took_ms = started.elapsed().as_millis() as u64;
        if self.json {
            let cause = Some(cause).filter(|cause| !cause.is_empty());
            let result = json!({"actor": self.actor, "outcome": outcome, "cause": cause, "took_ms": took_ms});
            print(&format!("{result}\n"))?;
        }
        Ok(took_ms)
    }
}

impl RestartFlags {
    /// Stops the actor, and then wakes it as `rouse wake` does.
    pub async fn run(self) -> anyhow::Result<()> {
        let (flags, started) = (self.sleep, Instant::now());
        let response = flags.call(true).await?;
        if slept(&response).is_none() {
            flags.print_json(&response, started)?;
            bail!("{} was not restarted: {}", flags.actor, flags.explain(&response));
        }
        WakeFlags::for_one(flags.actor, self.hold, flags.json, flags.client).run().await
    }
}

fn slept(response: &SleepResponse) -> Option<Slept> {
    [Slept::Now, Slept::Already].into_iter().find(|slept| slept.name() == response.outcome)
}
