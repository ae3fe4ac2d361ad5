//! This module accepts connections on a replica's two ports, and serves the routes of `grpc` and
//! `admin` on them.
//!
//! It takes the place of tonic's own server, which keeps its port open while it drains, so that
//! Envoy would connect again and wait on a replica that will never answer.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Duration,
};

use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rouse_system::{Descriptors, Rotating, Stream, describe};
use rustls::ServerConfig;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::service::Routes;
use tower::ServiceExt;
use tracing::warn;

use super::access::Peer;

/// The TLS config of the gRPC port, which is rebuilt when its files change.
pub type ServerTls = Rotating<Arc<ServerConfig>>;

/// The limit on one connection's open streams, and on its streams that were reset before they were
/// accepted. Each held request is a stream, and thousands of clients may leave at once. With
/// hyper's default limits, either case would harm the other waiters on the connection.
const MOST_STREAMS: u32 = 100_000;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a gRPC connection may stay open without making a call.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// The longest that an admin connection stays open, so that a stalled reader gives its slot back.
const ADMIN_CONNECTION_LIFE: Duration = Duration::from_secs(60);

/// The connections of one port that count against its limit: on the gRPC port those that have made
/// no call yet, and on the admin port all that are open. Past the limit the oldest is closed, so
/// that silent connections can keep nobody out.
struct PendingConnections {
    oldest_first: VecDeque<Weak<CancellationToken>>,
    limit: usize,
}

impl PendingConnections {
    fn new() -> Self {
        let limit = Descriptors::allowed().for_pending_connections();
        Self { oldest_first: VecDeque::new(), limit }
    }

    /// Counts a new connection until the returned token is dropped. The connection must close if
    /// the token is cancelled.
    fn admit(&mut self) -> Arc<CancellationToken> {
        self.oldest_first.retain(|slot| slot.strong_count() > 0);
        if self.oldest_first.len() >= self.limit
            && let Some(oldest) = self.oldest_first.pop_front().and_then(|slot| slot.upgrade())
        {
            oldest.cancel();
        }
        let slot = Arc::default();
        self.oldest_first.push_back(Arc::downgrade(&slot));
        slot
    }
}

/// Serves gRPC until `go_away` is cancelled, and then closes the port at once. Returns when every
/// connection has finished its calls and closed.
pub async fn serve_grpc(
    listener: TcpListener,
    tls: Option<ServerTls>,
    routes: Routes,
    go_away: CancellationToken,
) {
    let (connections, mut pending) = (TaskTracker::new(), PendingConnections::new());
    while let Some(tcp) = go_away.run_until_cancelled(accept(&listener)).await {
        let acceptor = tls.as_ref().map(|tls| TlsAcceptor::from(tls.get()));
        let (slot, has_called) = (pending.admit(), Arc::new(Notify::new()));
        let (routes, go_away) = (routes.clone(), go_away.clone());
        let serve = serve_grpc_connection(tcp, acceptor, routes, has_called.clone(), go_away);
        connections.spawn(async move {
            let mut serve = std::pin::pin!(serve);
            tokio::select! {
                biased;
                () = &mut serve => return,
                () = has_called.notified() => drop(slot),
                () = slot.cancelled() => return,
                () = sleep(FIRST_CALL_TIMEOUT) => return,
            }
            serve.await;
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

async fn serve_grpc_connection(
    tcp: TcpStream,
    tls: Option<TlsAcceptor>,
    routes: Routes,
    has_called: Arc<Notify>,
    go_away: CancellationToken,
) {
    let mut peer = Peer::of(&tcp);
    let stream: Stream = match tls {
        None => Box::new(tcp),
        Some(tls) => match timeout(HANDSHAKE_TIMEOUT, tls.accept(tcp)).await {
            Ok(Ok(stream)) => {
                peer.has_certificate = stream.get_ref().1.peer_certificates().is_some();
                Box::new(stream)
            }
            Ok(Err(error)) => {
                return warn!(cause = describe(error), "a TLS handshake on --listen failed");
            }
            Err(_) => return,
        },
    };
    // This token is cancelled when the connection closes. The handler of `Report` passes it to the
    // core, which learns from it that the reporting Envoy worker may have gone.
    let closed = CancellationToken::new();
    let _cancels_on_close = closed.clone().drop_guard();
    let routes = routes.map_request(move |mut request: http::Request<Incoming>| {
        has_called.notify_one();
        request.extensions_mut().insert(closed.clone());
        request.extensions_mut().insert(peer);
        request
    });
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

/// Serves the admin port over HTTP/1, with one request for each connection. It never returns.
pub async fn serve_http(listener: TcpListener, routes: axum::Router) {
    let mut pending = PendingConnections::new();
    loop {
        let (tcp, slot) = (accept(&listener).await, pending.admit());
        let peer = Peer::of(&tcp);
        let service = routes.clone().map_request(move |mut request: http::Request<Incoming>| {
            request.extensions_mut().insert(peer);
            request
        });
        let (io, service) = (TokioIo::new(tcp), TowerToHyperService::new(service));
        tokio::spawn(async move {
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HANDSHAKE_TIMEOUT)
                .keep_alive(false)
                .serve_connection(io, service);
            slot.run_until_cancelled(timeout(ADMIN_CONNECTION_LIFE, connection)).await;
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
