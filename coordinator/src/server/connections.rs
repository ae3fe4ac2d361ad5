//! Accepts connections. tonic's own server keeps its port open while it drains, so Envoy would
//! connect again and wait on a replica that will never answer.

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
use crate::{
    descriptors::Descriptors,
    net::{Rotating, Stream, describe},
};

pub type ServerTls = Rotating<Arc<ServerConfig>>;

/// Each held request is a stream, and thousands of clients may leave at once. At hyper's
/// defaults either would cost the other waiters on the connection.
const MOST_STREAMS: u32 = 100_000;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// So that a reader that has stalled gives its place back.
const ADMIN_CONNECTION_LIFE: Duration = Duration::from_secs(60);

/// Connections that have made no request yet, or on the admin port have not ended. Past a limit the
/// oldest is closed, so that silent ones can keep nobody out.
struct Newcomers {
    oldest_first: VecDeque<Weak<CancellationToken>>,
    limit: usize,
}

impl Newcomers {
    fn new() -> Self {
        Self { oldest_first: VecDeque::new(), limit: Descriptors::allowed().for_newcomers() }
    }

    /// The connection counts until this is dropped, and must close if it is cancelled.
    fn admit(&mut self) -> Arc<CancellationToken> {
        self.oldest_first.retain(|newcomer| newcomer.strong_count() > 0);
        if self.oldest_first.len() >= self.limit {
            self.oldest_first
                .pop_front()
                .and_then(|oldest| oldest.upgrade())
                .inspect(|oldest| oldest.cancel());
        }
        let newcomer = Arc::default();
        self.oldest_first.push_back(Arc::downgrade(&newcomer));
        newcomer
    }
}

/// Returns when `go_away` has been cancelled and every connection has closed.
pub async fn serve_grpc(
    listener: TcpListener,
    tls: Option<ServerTls>,
    routes: Routes,
    go_away: CancellationToken,
) {
    let (connections, mut newcomers) = (TaskTracker::new(), Newcomers::new());
    while let Some(tcp) = go_away.run_until_cancelled(accept(&listener)).await {
        let acceptor = tls.as_ref().map(|tls| TlsAcceptor::from(tls.get()));
        let (newcomer, has_called) = (newcomers.admit(), Arc::new(Notify::new()));
        let serve = serve_grpc_connection(
            tcp,
            acceptor,
            routes.clone(),
            has_called.clone(),
            go_away.clone(),
        );
        connections.spawn(async move {
            let mut serve = std::pin::pin!(serve);
            tokio::select! {
                biased;
                () = &mut serve => return,
                () = has_called.notified() => drop(newcomer),
                () = newcomer.cancelled() => return,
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
    let stream = match tls {
        None => Stream::new(tcp),
        Some(tls) => match timeout(HANDSHAKE_TIMEOUT, tls.accept(tcp)).await {
            Ok(Ok(stream)) => {
                peer.has_certificate = stream.get_ref().1.peer_certificates().is_some();
                Stream::new(stream)
            }
            Ok(Err(error)) => {
                return warn!(cause = describe(error), "a TLS handshake on --listen failed");
            }
            Err(_) => return,
        },
    };
    let routes = routes.map_request(move |mut request: http::Request<Incoming>| {
        has_called.notify_one();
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

pub async fn serve_http(listener: TcpListener, routes: axum::Router) {
    let mut newcomers = Newcomers::new();
    loop {
        let (tcp, newcomer) = (accept(&listener).await, newcomers.admit());
        let peer = Peer::of(&tcp);
        let service = routes.clone().map_request(move |mut request: http::Request<Incoming>| {
            request.extensions_mut().insert(peer);
            request
        });
        let (io, service) = (TokioIo::new(tcp), TowerToHyperService::new(service));
        tokio::spawn(async move {
            let mut builder = http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(HANDSHAKE_TIMEOUT)
                .keep_alive(false);
            let serve = timeout(ADMIN_CONNECTION_LIFE, builder.serve_connection(io, service));
            newcomer.run_until_cancelled(serve).await;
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
