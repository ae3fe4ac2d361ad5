//! `rouse sleep`.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::bail;
use http::{HeaderMap, header::AUTHORIZATION};
use rouse_core::sleep::Slept;
use rouse_proto::{
    ActorId,
    v1::{SleepRequest, SleepResponse},
};
use serde_json::json;

use super::coordinator_client::CoordinatorClient;
use crate::{
    net::{BearerToken, FlagFile},
    output::{print, printable},
};

/// Above the longest drain and the default --suspend-timeout.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Flags {
    /// space/name, or name alone
    actor: ActorId,
    /// Do not wait for open requests, which may then be cut
    #[arg(long)]
    force: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// The coordinator's operator token, for a call from another machine
    #[arg(long, env = "ROUSE_OPERATOR_TOKEN_FILE", value_name = "FILE")]
    operator_token_file: Option<PathBuf>,
    #[command(flatten)]
    client: CoordinatorClient,
}

impl Flags {
    pub async fn run(self) -> anyhow::Result<()> {
        let (actor, started) = (&self.actor, Instant::now());
        let request = SleepRequest { actor: actor.to_string(), force: self.force };
        let token = FlagFile::given("--operator-token-file", self.operator_token_file.as_ref());
        let token = token.map(BearerToken::load).transpose()?;
        let headers: HeaderMap =
            token.map(|token| (AUTHORIZATION, token.header())).into_iter().collect();
        let call = self.client.call(request, PATIENCE, async |stub, mut request| {
            request.metadata_mut().as_mut().extend(headers);
            stub.sleep(request).await
        });
        let SleepResponse { outcome, cause } = call.await?;
        let took_ms = started.elapsed().as_millis() as u64;
        if self.json {
            let cause = Some(&cause).filter(|cause| !cause.is_empty());
            let result =
                json!({"actor": actor, "outcome": outcome, "cause": cause, "took_ms": took_ms});
            print(&format!("{result}\n"))?;
        }
        let text =
            match [Slept::Now, Slept::Already].into_iter().find(|slept| slept.name() == outcome) {
                Some(Slept::Now) => format!("{actor} went to sleep in {took_ms} ms\n"),
                Some(Slept::Already) => format!("{actor} is asleep already\n"),
                None => bail!("{actor} was not put to sleep: {}", printable(&cause)),
            };
        if self.json { Ok(()) } else { print(&text) }
    }
}
