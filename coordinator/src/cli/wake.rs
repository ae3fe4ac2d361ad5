//! `rouse wake`.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use rouse_proto::{
    ActorId, Reason,
    v1::{
        Mode, Refusal, Route, WakeRequest, coordinator_client::CoordinatorClient,
        wake_response::Outcome,
    },
};
use serde_json::json;
use tokio::time::timeout;

use super::values;
use crate::{
    net::{
        Dialer, FlagFile, HostPort,
        tls::{self, Identity},
    },
    output::print,
};

const NUDGE_TIME: Duration = Duration::from_secs(1);
/// Beyond the hold, for connecting and for the reply. Only after that is the coordinator to blame.
const TRAVEL_TIME: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(next_help_heading = "TLS")]
pub struct CoordinatorTls {
    /// Use TLS to the coordinator, and trust these CA certificates
    #[arg(long, value_name = "FILE")]
    coordinator_ca: Option<PathBuf>,
    /// Certificate chain shown to the coordinator
    #[arg(long, value_name = "FILE", requires = "coordinator_ca")]
    coordinator_cert: Option<PathBuf>,
    /// Its key [default: in the certificate's file]
    #[arg(long, value_name = "FILE", requires = "coordinator_cert")]
    coordinator_key: Option<PathBuf>,
    /// Name in the coordinator's certificate [default: its host]
    #[arg(long, value_name = "NAME", requires = "coordinator_ca", value_parser = values::server_name)]
    pub coordinator_server_name: Option<String>,
}

impl CoordinatorTls {
    pub fn ca(&self) -> Option<FlagFile> {
        FlagFile::given("--coordinator-ca", self.coordinator_ca.as_ref())
    }

    pub fn identity(&self) -> Option<Identity> {
        Identity::given(
            FlagFile::given("--coordinator-cert", self.coordinator_cert.as_ref()),
            FlagFile::given("--coordinator-key", self.coordinator_key.as_ref()),
        )
    }
}

#[derive(clap::Args)]
pub struct Flags {
    /// space/name, or name alone
    actor: ActorId,
    /// Any replica's --listen
    #[arg(
        long,
        env = "ROUSE_COORDINATOR",
        value_name = "HOST:PORT",
        default_value = "127.0.0.1:7400"
    )]
    coordinator: HostPort,
    /// How long to wait
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = values::duration)]
    hold: Duration,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    tls: CoordinatorTls,
}

impl Flags {
    pub async fn run(self) -> anyhow::Result<()> {
        let (actor, peer, started) = (&self.actor, &self.coordinator, Instant::now());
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
                bail!("the coordinator at {peer} is draining; ask another")
            }
        }
    }

    async fn call(&self, mode: Mode, hold: Duration) -> anyhow::Result<Option<Outcome>> {
        let peer = &self.coordinator;
        let tls = self.tls.ca().map(|ca| tls::client(Some(ca), self.tls.identity(), Some(b"h2")));
        let dialer = Dialer {
            tls: tls.transpose()?.map(Arc::new),
            server_name: self.tls.coordinator_server_name.clone(),
        };
        let transport = dialer.http_client(peer.clone(), true);
        let mut client =
            CoordinatorClient::with_origin(transport, format!("http://{peer}").parse()?);

        let mut request = tonic::Request::new(WakeRequest {
            actor: self.actor.to_string(),
            mode: mode.into(),
            forget_failures: true,
            ..Default::default()
        });
        request.set_timeout(hold);
        let reply = timeout(hold + TRAVEL_TIME, client.wake(request)).await;
        let reply = reply
            .map_err(|_| anyhow!("no answer"))
            .and_then(|reply| {
                reply.map_err(|status| anyhow!("{}", anyhow::Error::from(status).root_cause()))
            })
            .with_context(|| {
                format!("cannot call the coordinator at {peer}; check --coordinator")
            })?;
        Ok(reply.into_inner().outcome)
    }
}
