//! A replica's two ports, from start to drain.

mod access;
pub mod actors;
mod admin;
mod connections;
mod grpc;
pub mod status;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::future::{OptionFuture, join};
use rouse_core::{Coordinator, lease::reclaim::reclaim_dead_leases};
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use self::connections::ServerTls;
use crate::{fleet::Fleet, net::BearerToken, stores::Stores, telemetry::Metrics};

const BACKLOG: u32 = 4096;
/// For the last replies to reach Envoy. A frozen peer never finishes closing.
const CLOSING_TIME: Duration = Duration::from_secs(2);

pub struct Replica {
    pub node: String,
    pub coordinator: Arc<Coordinator>,
    /// With a config file.
    pub fleet: Option<Arc<Fleet>>,
    pub stores: Stores,
    pub metrics: Arc<Metrics>,
    /// A caller that sends this token may put actors to sleep.
    pub operator_token: Option<BearerToken>,
}

pub struct Listeners {
    grpc: TcpListener,
    admin: TcpListener,
    tls: Option<ServerTls>,
}

impl Listeners {
    pub fn bind(
        grpc: SocketAddr,
        admin: SocketAddr,
        tls: Option<ServerTls>,
    ) -> anyhow::Result<Self> {
        Ok(Self { grpc: bind("--listen", grpc)?, admin: bind("--admin-listen", admin)?, tls })
    }
}

fn bind(flag: &str, address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().with_context(|| {
        format!("{flag} {address}: cannot listen there; free it, or choose another")
    })
}

/// Returns after SIGTERM or SIGINT, once it has drained. A second signal cuts the drain short.
pub async fn run(
    replica: Arc<Replica>,
    listeners: Listeners,
    drain_timeout: Duration,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    info!(
        node = replica.node,
        listen = %listeners.grpc.local_addr()?,
        admin_listen = %listeners.admin.local_addr()?,
        store = replica.stores.kind,
        version = env!("CARGO_PKG_VERSION"),
        "serving"
    );

    let go_away = CancellationToken::new();
    let (routes, health) = grpc::routes(replica.clone()).await?;
    let grpc = tokio::spawn(connections::serve_grpc(
        listeners.grpc,
        listeners.tls,
        routes,
        go_away.clone(),
    ));
    tokio::spawn(connections::serve_http(listeners.admin, admin::routes(replica.clone())));
    let (store, metrics) = (replica.stores.leases.clone(), replica.metrics.clone());
    tokio::spawn(async move { reclaim_dead_leases(&*store, &*metrics).await });
    replica.coordinator.start_sweeping();

    stop_signal().await;
    info!("draining");
    grpc::report_draining(&health).await;
    go_away.cancel();
    let drain = async {
        replica.coordinator.drain().await;
        let _ = timeout(CLOSING_TIME, grpc).await;
    };
    // At once, since a resume call lasts for as long as its program is starting.
    let stop_programs = OptionFuture::from(replica.fleet.as_deref().map(Fleet::shut_down));
    tokio::select! {
        (drained, _) = join(timeout(drain_timeout, drain), stop_programs) => match drained {
            Ok(()) => info!("drained"),
            Err(_) => warn!(resumes = replica.coordinator.flights().len(), "--drain-timeout cut off the calls under way"),
        },
        () = stop_signal() => warn!("a second signal cut off the calls under way"),
    }
    Ok(())
}
