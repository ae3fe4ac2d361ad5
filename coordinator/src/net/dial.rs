//! Outgoing connections that notice a dead peer.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    pin::Pin,
    str::FromStr,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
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
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpStream, lookup_host},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::Rotating;

/// For each address of a host, with its TLS handshake. Above the second that a lost SYN costs.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// Breaks a silent connection within 5 s. Protocol pings would do too, but Go's gRPC server
/// closes connections that send them.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(1))
    .with_interval(Duration::from_secs(1))
    .with_retries(3);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Each costs about 30 kB.
const MOST_IDLE_CONNECTIONS: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HostPort {
    /// A DNS name, or an IP address with no brackets.
    pub host: String,
    pub port: u16,
}

impl HostPort {
    pub fn of_url(url: &url::Url, default_port: u16) -> Option<Self> {
        format!("{}:{}", url.host_str()?, url.port().unwrap_or(default_port)).parse().ok()
    }

    /// IPv4 first: `localhost` often also names `::1`, where nothing listens.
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
            // All digits is a mistyped address, which a resolver would read in its own way.
            let is_name = !name.bytes().all(|b| b.is_ascii_digit() || b == b'.');
            is_name.then_some(Self { host: host.to_owned(), port: port.parse().ok()? })
        };
        let parsed = text.parse::<SocketAddr>().ok().map(Self::from).or_else(named);
        parsed
            .filter(|parsed| parsed.port != 0)
            .ok_or("write HOST:PORT, with an IPv6 address in brackets")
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

#[derive(Clone, Default)]
pub struct Dialer {
    pub tls: Option<Arc<Rotating<Arc<ClientConfig>>>>,
    /// The name that the certificate must carry, if not the host's.
    pub server_name: Option<String>,
}

impl Dialer {
    pub async fn dial(&self, peer: &HostPort) -> io::Result<Stream> {
        let mut last_error = io::Error::other("the name has no address");
        for address in peer.resolve().await? {
            match timeout(CONNECT_TIMEOUT, self.connect(address, &peer.host)).await {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(error)) => last_error = error,
                Err(_) => {
                    last_error = io::Error::new(io::ErrorKind::TimedOut, "connecting timed out")
                }
            }
        }
        Err(last_error)
    }

    async fn connect(&self, address: SocketAddr, host: &str) -> io::Result<Stream> {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE)?;
        // Keepalives do not run while data is unacknowledged.
        #[cfg(target_os = "linux")]
        SockRef::from(&tcp).set_tcp_user_timeout(Some(Duration::from_secs(4)))?;

        let Some(tls) = &self.tls else { return Ok(Stream::new(tcp)) };
        let name = self.server_name.as_deref().unwrap_or(host).to_owned();
        let name = ServerName::try_from(name).map_err(io::Error::other)?;
        Ok(Stream::new(TlsConnector::from(tls.get()).connect(name, tcp).await?))
    }

    /// A pooling HTTP client whose every connection goes to `peer`.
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

trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

/// TCP, with or without TLS.
pub struct Stream(Box<dyn Io>);

impl Stream {
    pub fn new(io: impl AsyncRead + AsyncWrite + Send + Sync + Unpin + 'static) -> Self {
        Self(Box::new(io))
    }
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
