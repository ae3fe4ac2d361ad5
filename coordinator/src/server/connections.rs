//! Accepts connections. tonic's own server keeps its port open while it drains, so Envoy would
//! connect again and wait on a replica that will never answer.

use std::{sync::Arc, time::Duration};

use hyper::server::conn::{http1, http2};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustls::ServerConfig;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::service::Routes;
use tracing::warn;

use crate::net::{Rotating, Stream, describe};

pub type ServerTls = Rotating<Arc<ServerConfig>>;

/// Each held request is a stream, and thousands of clients may leave at once. At hyper's
/// defaults either would cost the other waiters on the connection.
const MOST_STREAMS: u32 = 100_000;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const PING_INTERVAL: Duration = Duration::from_secs(10);
const MOST_ADMIN_CONNECTIONS: usize = 256;
/// So that a reader that has stalled gives its place back.
const ADMIN_CONNECTION_LIFE: Duration = Duration::from_secs(60);

/// Returns when `go_away` has been cancelled and every connection has closed.
pub async fn serve_grpc(
    listener: TcpListener,
    tls: Option<ServerTls>,
    routes: Routes,
    go_away: CancellationToken,
) {
    let connections = TaskTracker::new();
    while let Some(tcp) = go_away.run_until_cancelled(accept(&listener)).await {
        let acceptor = tls.as_ref().map(|tls| TlsAcceptor::from(tls.get()));
        connections.spawn(serve_grpc_connection(tcp, acceptor, routes.clone(), go_away.clone()));
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

async fn serve_grpc_connection(
    tcp: TcpStream,
    tls: Option<TlsAcceptor>,
    routes: Routes,
    go_away: CancellationToken,
) {
    let stream = match tls {
        None => Stream::new(tcp),
        Some(tls) => match timeout(HANDSHAKE_TIMEOUT, tls.accept(tcp)).await {
            Ok(Ok(stream)) => Stream::new(stream),
            Ok(Err(error)) => {
                return warn!(cause = describe(error), "a TLS handshake on --listen failed");
            }
            Err(_) => return,
        },
    };
    let mut connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .max_concurrent_streams(MOST_STREAMS)
        .max_pending_accept_reset_streams(MOST_STREAMS as usize)
        .max_local_error_reset_streams(None)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    if go_away.run_until_cancelled(&mut connection).await.is_none() {
        std::pin::Pin::new(&mut connection).graceful_shutdown();
        let _ = connection.await;
    }
}

pub async fn serve_http(listener: TcpListener, routes: axum::Router) {
    let places = Arc::new(Semaphore::new(MOST_ADMIN_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let io = TokioIo::new(accept(&listener).await);
        let service = TowerToHyperService::new(routes.clone());
        tokio::spawn(async move {
            let mut builder = http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(HANDSHAKE_TIMEOUT)
                .keep_alive(false);
            let _ = timeout(ADMIN_CONNECTION_LIFE, builder.serve_connection(io, service)).await;
            drop(place);
        });
    }
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((tcp, _)) => {
                let _ = tcp.set_nodelay(true);
                return tcp;
            }
            Err(error) => {
                warn!(cause = describe(error), "cannot accept a connection");
                // Usually there are no file descriptors left, and trying again at once would spin.
                sleep(Duration::from_millis(50)).await;
            }
        }
    }
}
