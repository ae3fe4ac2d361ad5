//! A client for a replica's gRPC port, which `rouse wake` and `rouse sleep` use. Without
//! `--coordinator`, it looks for a `rouse run` on this machine through [`RunInfo`].

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail};
use hyper_util::client::legacy::Client;
use rouse_gateway::CoordinatorTls;
use rouse_proto::v1::coordinator_client;
use rouse_system::{Connector, Dialer, HostPort, printable, tls};
use tokio::time::timeout;
use tonic::{Code, Request, Response, Status, body::Body};

use crate::run::RunInfo;

/// The time allowed beyond a call's own deadline, for connecting and for the reply to arrive. Only
/// after this time does the client report that the coordinator gave no answer.
const TRAVEL_TIME: Duration = Duration::from_secs(2);

type Stub = coordinator_client::CoordinatorClient<Client<Connector, Body>>;

/// The flags that say which replica a command calls, and with which TLS settings.
#[derive(clap::Args)]
pub struct CoordinatorClient {
    /// Any replica's --listen [default: 127.0.0.1:7400]. A `rouse run` is found by itself
    #[arg(long, env = "ROUSE_COORDINATOR", value_name = "HOST:PORT")]
    coordinator: Option<HostPort>,
    #[command(flatten)]
    tls: CoordinatorTls,
}

impl CoordinatorClient {
    /// Connects to the replica, and makes one call by passing `message` to `method`. `time` is sent
    /// as the call's gRPC deadline. A failure becomes an error that names the replica's address.
    pub async fn call<In, Out>(
        &self,
        message: In,
        time: Duration,
        method: impl AsyncFnOnce(&mut Stub, Request<In>) -> Result<Response<Out>, Status>,
    ) -> anyhow::Result<Out> {
        let find = || RunInfo::find(|run| run.grpc, 7400);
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
            Ok(Err(status)) if status.code() == Code::PermissionDenied => {
                bail!("the coordinator at {peer} refused: {}", printable(status.message()))
            }
            Ok(Err(status)) => Err(anyhow!("{}", anyhow::Error::from(status).root_cause())),
            Err(_) => Err(anyhow!("no answer")),
        }
        .with_context(|| {
            format!(
                "cannot call the coordinator at {peer}; if Rouse is running, check --coordinator"
            )
        })
    }
}
