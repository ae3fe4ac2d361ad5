//! This module opens outgoing TCP and TLS connections that notice a dead peer. The backends, the
//! Valkey store and the command line's clients connect through a [`Dialer`], either directly or
//! with the HTTP client that it builds.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    str::FromStr,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::{
    client::legacy::{
        Client,
        connect::{Connected, Connection},
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use rustls::{ClientConfig, pki_types::ServerName};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, lookup_host},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::Rotating;

/// The time allowed for connecting to each address of a host, including the TLS handshake. It is
/// longer than the second that a lost SYN costs.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// TCP keepalive settings that break the connection to a silent peer within 5 s. HTTP/2 pings would
/// do that too, but Go's gRPC server closes connections that send them.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(1))
    .with_interval(Duration::from_secs(1))
    .with_retries(3);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// The most idle connections that an HTTP client keeps in its pool. Each costs about 30 kB.
const MOST_IDLE_CONNECTIONS: usize = 128;

/// The address of a peer whose host may be a DNS name. It is written as `HOST:PORT`, with an IPv6
/// address in brackets.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HostPort {
    /// A DNS name, or an IP address with no brackets.
    pub host: String,
    /// The TCP port. Parsing refuses 0.
    pub port: u16,
}

impl HostPort {
    /// Returns a URL's host and port, with `default_port` if it names none. Returns `None` if the
    /// URL has no valid host, or the port is 0.
    pub fn of_url(url: &url::Url, default_port: u16) -> Option<Self> {
        format!("{}:{}", url.host_str()?, url.port().unwrap_or(default_port)).parse().ok()
    }

    /// Looks the host up, and returns its addresses with the IPv4 ones first. That order matters
    /// because `localhost` often also names `::1`, where nothing listens.
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let mut addresses: Vec<_> = lookup_host((self.host.as_str(), self.port)).await?.collect();
        addresses.sort_by_key(SocketAddr::is_ipv6);
        Ok(addresses)
    }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl FromStr for HostPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = || {
            let (host, port) = text.rsplit_once(':')?;
            let name = rouse_proto::normalize_host(text.as_bytes())?;
            // A name of only digits and dots is a mistyped IP address, which a resolver would read
            // in its own way.
            let is_name = !name.bytes().all(|b| b.is_ascii_digit() || b == b'.');
            is_name.then_some(Self { host: host.to_owned(), port: port.parse().ok()? })
        };
        let parsed = text.parse::<SocketAddr>().ok().map(Self::from).or_else(named);
        let valid = parsed.filter(|parsed| parsed.port != 0);
        valid.ok_or("write HOST:PORT, with an IPv6 address in brackets")
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, self.port).fmt(f),
            Err(_) => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// The settings with which outgoing connections are opened. The default is plain TCP.
#[derive(Clone, Default)]
pub struct Dialer {
    /// The TLS config, whose files are checked for each new connection, or `None` for plain TCP.
    pub tls: Option<Arc<Rotating<Arc<ClientConfig>>>>,
    /// The name that the peer's certificate must carry, or `None` for the host that is dialled.
    pub server_name: Option<String>,
}

impl Dialer {
    /// Connects to the first of the peer's addresses that works, trying them one at a time. If none
    /// works, it returns the last one's error.
    pub async fn dial(&self, peer: &HostPort) -> io::Result<Stream> {
        let mut last_error = io::Error::other("the name has no address");
        for address in peer.resolve().await? {
            last_error = match timeout(CONNECT_TIMEOUT, self.connect(address, &peer.host)).await {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(error)) => error,
                Err(_) => io::Error::new(io::ErrorKind::TimedOut, "connecting timed out"),
            };
        }
        Err(last_error)
    }

    async fn connect(&self, address: SocketAddr, host: &str) -> io::Result<Stream> {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE)?;
        // Keepalives are not sent while data is unacknowledged, so this timeout covers that case.
        #[cfg(target_os = "linux")]
        SockRef::from(&tcp).set_tcp_user_timeout(Some(Duration::from_secs(4)))?;

        let Some(tls) = &self.tls else { return Ok(Box::new(tcp)) };
        let name = self.server_name.as_deref().unwrap_or(host).to_owned();
        let name = ServerName::try_from(name).map_err(io::Error::other)?;
        Ok(Box::new(TlsConnector::from(tls.get()).connect(name, tcp).await?))
    }

    /// Returns a pooling HTTP client whose every connection goes to `peer`, whatever a request's
    /// URI says. It speaks only HTTP/2 if `http2` is set, and HTTP/1 otherwise.
    pub fn http_client<B>(&self, peer: HostPort, http2: bool) -> Client<Connector, B>
    where
        B: hyper::body::Body + Send,
        B::Data: Send,
    {
        Client::builder(TokioExecutor::new())
            .http2_only(http2)
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MOST_IDLE_CONNECTIONS)
            .build(Connector(Arc::new((self.clone(), peer))))
    }
}

/// The hyper connector behind [`Dialer::http_client`], which dials one fixed peer.
#[derive(Clone)]
pub struct Connector(Arc<(Dialer, HostPort)>);

impl tower::Service<http::Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: http::Uri) -> Self::Future {
        let target = self.0.clone();
        Box::pin(async move { target.0.dial(&target.1).await.map(TokioIo::new) })
    }
}

/// Sends one HTTP/1.1 request with no body over `stream`, and returns the response. The connection
/// closes once the response, or this future, has been dropped.
pub async fn send_once(
    stream: impl Io + 'static,
    request: http::request::Builder,
) -> anyhow::Result<http::Response<Incoming>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request.body(String::new())?).await?)
}

/// Sends one HTTP/2 request with no body over `stream`, as [`send_once`] does in HTTP/1.1. The
/// request's URI needs a scheme and an authority.
pub async fn send_once_in_http2(
    stream: impl Io + 'static,
    request: http::request::Builder,
) -> anyhow::Result<http::Response<Incoming>> {
    let (mut sender, connection) =
        http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request.body(String::new())?).await?)
}

/// A byte stream that any task can read and write, such as a TCP or TLS connection.
pub trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

/// A connection of any kind, such as TCP with or without TLS, behind one type.
pub type Stream = Box<dyn Io>;

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}
