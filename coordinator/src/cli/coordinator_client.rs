//! Calling a replica's gRPC port.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail};
use hyper_util::client::legacy::Client;
use rouse_proto::v1::coordinator_client;
use tokio::time::timeout;
use tonic::{Code, Request, Response, Status, body::Body};

use super::values;
use crate::{
    net::{
        Connector, Dialer, FlagFile, HostPort,
        tls::{self, Identity},
    },
    output::printable,
    run::Record,
};

/// Beyond a call's own time, for connecting and for the reply. Only after that is the coordinator
/// to blame.
const TRAVEL_TIME: Duration = Duration::from_secs(2);

type Stub = coordinator_client::CoordinatorClient<Client<Connector, Body>>;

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
pub struct CoordinatorClient {
    /// Any replica's --listen [default: 127.0.0.1:7400]. A `rouse run` is found by itself
    #[arg(long, env = "ROUSE_COORDINATOR", value_name = "HOST:PORT")]
    coordinator: Option<HostPort>,
    #[command(flatten)]
    tls: CoordinatorTls,
}

impl CoordinatorClient {
    pub async fn call<In, Out>(
        &self,
        message: In,
        time: Duration,
        method: impl AsyncFnOnce(&mut Stub, Request<In>) -> Result<Response<Out>, Status>,
    ) -> anyhow::Result<Out> {
        let find =
            || Record::find(|run| run.grpc, ([127, 0, 0, 1], 7400).into()).map(HostPort::from);
        let peer = &self.coordinator.clone().map_or_else(find, Ok).context("--coordinator")?;
        let tls = self.tls.ca().map(|ca| tls::client(Some(ca), self.tls.identity(), Some(b"h2")));
        let dialer = Dialer {
            tls: tls.transpose()?.map(Arc::new),
            server_name: self.tls.coordinator_server_name.clone(),
        };
        let transport = dialer.http_client(peer.clone(), true);
        let mut stub = Stub::with_origin(transport, format!("http://{peer}").parse()?);

        let mut request = Request::new(message);
        request.set_timeout(time);
        match timeout(time + TRAVEL_TIME, method(&mut stub, request)).await {
            Ok(Ok(reply)) => Ok(reply.into_inner()),
            Ok(Err(status)) if status.code() == Code::Unimplemented => {
                Err(anyhow!("it is too old for this command"))
            }
            Ok(Err(status)) if status.code() == Code::PermissionDenied => {
                bail!("the coordinator at {peer} refused: {}", printable(status.message()))
            }
            Ok(Err(status)) => Err(anyhow!("{}", anyhow::Error::from(status).root_cause())),
            Err(_) => Err(anyhow!("no answer")),
        }
        .with_context(|| format!("cannot call the coordinator at {peer}; check --coordinator"))
    }
}
