//! `rouse wake`.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use rouse_proto::{
    ActorId, Reason,
    v1::{WakeRequest, coordinator_client::CoordinatorClient, wake_response::Outcome},
};
use tokio::time::timeout;

use super::values;
use crate::net::{
    Dialer, FlagFile, HostPort,
    tls::{self, Identity},
};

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
    #[command(flatten)]
    tls: CoordinatorTls,
}

impl Flags {
    pub async fn run(self) -> anyhow::Result<String> {
        let (actor, peer, started) = (&self.actor, &self.coordinator, Instant::now());
        let tls = self.tls.ca().map(|ca| tls::client(Some(ca), self.tls.identity(), Some(b"h2")));
        let dialer = Dialer {
            tls: tls.transpose()?.map(Arc::new),
            server_name: self.tls.coordinator_server_name,
        };
        let transport = dialer.http_client(peer.clone(), true);
        let mut client =
            CoordinatorClient::with_origin(transport, format!("http://{peer}").parse()?);

        let mut request =
            tonic::Request::new(WakeRequest { actor: actor.to_string(), ..Default::default() });
        request.set_timeout(self.hold);
        let reply =
            timeout(self.hold, client.wake(request)).await.map_err(|_| anyhow!("no answer"));
        let reply = reply
            .and_then(|reply| {
                reply.map_err(|status| anyhow!("{}", anyhow::Error::from(status).root_cause()))
            })
            .with_context(|| {
                format!("cannot call the coordinator at {peer}; check --coordinator")
            })?;

        match reply.into_inner().outcome {
            Some(Outcome::Route(route)) if route.waited => Ok(format!(
                "{actor} woke in {} ms at {}\n",
                started.elapsed().as_millis(),
                route.address
            )),
            Some(Outcome::Route(route)) => Ok(format!("{actor} is running at {}\n", route.address)),
            Some(Outcome::Refusal(refusal)) => {
                let text = Reason::from_name(&refusal.reason).map_or("", Reason::text);
                bail!("{actor}: {}. {text}", refusal.reason.escape_debug())
            }
            Some(Outcome::Draining(_)) | None => {
                bail!("the coordinator at {peer} is draining; ask another")
            }
        }
    }
}
