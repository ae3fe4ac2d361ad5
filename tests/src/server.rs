//! An in-process HTTP server that can die as a process does.

use std::{convert::Infallible, net::SocketAddr, sync::Arc};

use axum::body::Body;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use hyper::{body::Incoming, rt::Executor, service::Service};
use hyper_util::{rt::TokioIo, server::conn::auto};
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::{
    net::{TcpSocket, TcpStream},
    task::JoinHandle,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{either::Either, sync::CancellationToken, task::TaskTracker};

/// Above any limit of the gateway's.
pub const MOST_HEADERS: usize = 4000;
pub const MOST_HEADER_BYTES: u32 = 1 << 20;

/// `None` closes the connection without an answer.
pub type Answer = Option<Response<Body>>;
type Handler = Arc<dyn Fn(Request<Body>) -> BoxFuture<'static, Answer> + Send + Sync>;
/// Read for each new connection, so that a test can rotate it.
pub type Tls = Arc<Mutex<Arc<ServerConfig>>>;

/// In each request's extensions.
#[derive(Clone, Debug)]
pub struct Peer {
    pub address: SocketAddr,
    pub certificate: Option<Vec<u8>>,
    pub server_name: Option<String>,
}

pub struct Server {
    accepting: Option<JoinHandle<()>>,
    shared: Shared,
}

#[derive(Clone)]
struct Shared {
    handler: Handler,
    tls: Option<Tls>,
    go_away: Arc<Mutex<CancellationToken>>,
    dead: CancellationToken,
    tasks: TaskTracker,
}

impl Server {
    pub fn start<F>(
        address: SocketAddr,
        tls: Option<Tls>,
        handler: impl Fn(Request<Body>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let listen = || {
            let socket = TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(4096)
        };
        let listener = listen().unwrap_or_else(|error| panic!("{address}: {error}"));
        let handler: Handler = Arc::new(move |request| Box::pin(handler(request)));
        let (go_away, dead, tasks) = Default::default();
        let shared = Shared { handler, tls, go_away, dead, tasks };
        let accepted = shared.clone();
        let accepting = tokio::spawn(async move {
            while let Ok((tcp, address)) = listener.accept().await {
                accepted.execute(accepted.clone().serve(tcp, address));
            }
        });
        Self { accepting: Some(accepting), shared }
    }

    /// Asks clients to finish with the connections that are open now.
    pub fn send_go_away(&self) {
        std::mem::take(&mut *self.shared.go_away.lock()).cancel();
    }

    /// Returns once the port and its connections are closed.
    pub async fn kill(mut self) {
        if let Some(accepting) = self.accepting.take() {
            accepting.abort();
            let _ = accepting.await;
        }
        self.shared.dead.cancel();
        self.shared.tasks.close();
        self.shared.tasks.wait().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.accepting.iter().for_each(JoinHandle::abort);
        self.shared.dead.cancel();
    }
}

impl<F: Future + Send + 'static> Executor<F> for Shared {
    fn execute(&self, task: F) {
        let dead = self.dead.clone();
        self.tasks.spawn(async move { drop(dead.run_until_cancelled(task).await) });
    }
}

impl Shared {
    async fn serve(self, tcp: TcpStream, address: SocketAddr) {
        let _ = tcp.set_nodelay(true);
        let go_away = self.go_away.lock().clone();
        let tls = self.tls.as_ref().map(|tls| TlsAcceptor::from(tls.lock().clone()));
        let (io, certificate, server_name) = match tls {
            None => (Either::Left(tcp), None, None),
            Some(tls) => {
                let Ok(stream) = tls.accept(tcp).await else { return };
                let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
                let certificate = chain.first().map(|leaf| leaf.to_vec());
                let server_name = stream.get_ref().1.server_name().map(str::to_owned);
                (Either::Right(stream), certificate, server_name)
            }
        };
        let (peer, hang_up) =
            (Peer { address, certificate, server_name }, CancellationToken::new());
        let service = Connection { handler: self.handler.clone(), peer, hang_up: hang_up.clone() };
        let mut builder = auto::Builder::new(self.clone());
        builder.http1().max_headers(MOST_HEADERS);
        builder.http2().max_concurrent_streams(None).max_header_list_size(MOST_HEADER_BYTES);
        let connection = builder.serve_connection_with_upgrades(TokioIo::new(io), service);
        let mut connection = std::pin::pin!(connection);
        let serve = async {
            if go_away.run_until_cancelled(&mut connection).await.is_none() {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        };
        hang_up.run_until_cancelled(serve).await;
    }
}

struct Connection {
    handler: Handler,
    peer: Peer,
    hang_up: CancellationToken,
}

impl Service<Request<Incoming>> for Connection {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        request.extensions_mut().insert(self.peer.clone());
        let (answer, hang_up) = ((self.handler)(request.map(Body::new)), self.hang_up.clone());
        Box::pin(async move {
            let Some(response) = answer.await else {
                hang_up.cancel();
                return std::future::pending().await;
            };
            Ok(response)
        })
    }
}

pub fn respond(status: u16, body: impl Into<Body>) -> Answer {
    Some(Response::builder().status(status).body(body.into()).expect("a valid status"))
}

/// Empty if it is missing.
pub fn header<'a>(headers: &'a http::HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
