//! This module serves a replica's two ports, from its start to its drain. `rouse serve` builds the
//! [`ServerState`] and calls [`run`]. The gRPC port passes the filter's calls to the core, and the
//! admin port shows health, metrics and status over HTTP.

mod access;
mod actions;
pub mod actors;
mod admin;
mod connections;
mod grpc;
mod hints;
pub mod kept_awake;
pub mod links;
pub mod logs;
mod overview;
mod page;
pub mod sign_in;
pub mod status;
mod time_asleep;

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use futures_util::future::join;
use rouse_backends::Registry;
use rouse_catalog::Catalog;
use rouse_core::{Backend, Coordinator, lease::reclaim::reclaim_dead_leases, log::LogKind};
use rouse_system::BearerToken;
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use self::{connections::ServerTls, links::ActorUrl};
use crate::{stop_signals::StopSignals, stores::Stores, telemetry::Metrics};

const BACKLOG: u32 = 4096;
/// The time that the last replies get to reach Envoy after a drain. It is limited because a frozen
/// peer never finishes closing.
const CLOSING_TIME: Duration = Duration::from_secs(2);

/// The parts of a replica that the handlers of both ports share.
pub struct ServerState {
    /// The replica is shown to people under this name, which `--node-id` sets.
    pub node: String,
    pub coordinator: Arc<Coordinator>,
    pub catalog: Arc<Catalog>,
    /// The backend that the core calls. The admin port also asks it for problems and output.
    pub backend: Arc<dyn Backend>,
    /// The registry of backends, which can stop an actor that sleeps by pausing.
    pub registry: Arc<Registry>,
    /// Whether the programs that need others have been stopped, as `rouse run` asks with SIGUSR1.
    pub is_wound_down: AtomicBool,
    pub stores: Stores,
    pub metrics: Arc<Metrics>,
    /// The token from `--operator-token-file`. A caller that sends it may put actors to sleep, use
    /// the status page's buttons, and read output.
    pub operator_token: Option<BearerToken>,
    /// The form of the status page's links to actors.
    pub actor_url: ActorUrl,
}

/// A replica's two listening sockets, on which nothing is accepted until [`run`] is called.
pub struct Listeners {
    pub grpc: TcpListener,
    pub admin: TcpListener,
    /// The TLS settings, which apply to the gRPC port only.
    pub tls: Option<ServerTls>,
}

/// Listens on an address, or fails with an error that names the `flag` to change. With
/// `dual_stack`, `0.0.0.0` takes IPv6 too.
pub fn bind(flag: &str, given: SocketAddr, dual_stack: bool) -> anyhow::Result<TcpListener> {
    let address = if dual_stack { rouse_system::in_both_families(given) } else { given };
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        if address != given {
            rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
        }
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().with_context(|| {
        format!("{flag} {address}: cannot listen there; free it, or choose another")
    })
}

/// Starts the core's background tasks and serves both ports. Returns after SIGTERM or SIGINT, once
/// the replica has drained or `drain_timeout` has passed. A second signal cuts the drain short.
pub async fn run(
    server: Arc<ServerState>,
    listeners: Listeners,
    drain_timeout: Duration,
) -> anyhow::Result<()> {
    let mut stop_signals = StopSignals::catch()?;
    let (mut asked_to_wind_down, winding) = (signal(SignalKind::user_defined1())?, server.clone());
    tokio::spawn(async move {
        asked_to_wind_down.recv().await;
        winding.backend.wind_down().await;
        winding.is_wound_down.store(true, Ordering::Relaxed);
    });
    info!(name: LogKind::Routine.name(),
        node = server.node,
        listen = %listeners.grpc.local_addr()?,
        admin_listen = %listeners.admin.local_addr()?,
        store = server.stores.kind,
        version = env!("CARGO_PKG_VERSION"),
        "serving"
    );

    let go_away = CancellationToken::new();
    let (routes, health) = grpc::routes(server.clone()).await?;
    let Listeners { grpc, admin, tls } = listeners;
    let grpc = tokio::spawn(connections::serve_grpc(grpc, tls, routes, go_away.clone()));
    tokio::spawn(connections::serve_http(admin, admin::routes(server.clone())));
    let (store, metrics) = (server.stores.leases.clone(), server.metrics.clone());
    tokio::spawn(async move { reclaim_dead_leases(&*store, &*metrics).await });
    server.coordinator.start();

    stop_signals.next().await;
    info!(name: LogKind::Routine.name(), "draining");
    grpc::report_draining(&health).await;
    go_away.cancel();
    let drain = async {
        server.coordinator.drain().await;
        let _ = timeout(CLOSING_TIME, grpc).await;
    };
    // The programs are stopped during the drain and not after it, since a resume call lasts for as
    // long as its program is starting.
    let stop_programs = server.backend.shut_down();
    tokio::select! {
        (drained, _) = join(timeout(drain_timeout, drain), stop_programs) => match drained {
            Ok(()) => info!(name: LogKind::Routine.name(), "drained"),
            Err(_) => warn!(resumes = server.coordinator.flights().len(), "--drain-timeout cut off the calls under way"),
        },
        () = stop_signals.next() => warn!("a second signal cut off the calls under way"),
    }
    Ok(())
}
