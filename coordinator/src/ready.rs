//! Whether a running actor takes requests yet.

use std::{fmt, net::SocketAddr, str::FromStr, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, header, uri::PathAndQuery};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};

const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

#[async_trait]
pub trait ReadyCheck: Send + Sync {
    /// The error says why it is not ready.
    async fn check(&self, address: SocketAddr) -> Result<(), String>;

    /// Whether an actor may accept connections and still not be ready.
    fn looks_past_connecting(&self) -> bool {
        false
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
    None,
    Tcp,
    Http(PathAndQuery),
}

impl FromStr for Probe {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let path =
            text.strip_prefix("http:").filter(|p| p.starts_with('/') && !p.starts_with("//"));
        match text {
            "none" => Ok(Self::None),
            "tcp" => Ok(Self::Tcp),
            _ => path
                .and_then(|path| path.parse().ok())
                .map(Self::Http)
                .ok_or("write tcp, none, or http: and a path, like http:/healthz"),
        }
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Tcp => f.write_str("tcp"),
            Self::Http(path) => write!(f, "http:{path}"),
        }
    }
}

#[async_trait]
impl ReadyCheck for Probe {
    fn looks_past_connecting(&self) -> bool {
        matches!(self, Self::Http(_))
    }

    async fn check(&self, address: SocketAddr) -> Result<(), String> {
        if *self == Self::None {
            return Ok(());
        }
        let probe = async {
            let stream = TcpStream::connect(address).await?;
            match self {
                Self::Http(path) => get(stream, address, path).await,
                _ => Ok(()),
            }
        };
        let result =
            timeout(PROBE_TIMEOUT, probe).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        result.map_err(|error| format!("--ready-check {self} failed at {address}: {error:#}"))
    }
}

async fn get(stream: TcpStream, address: SocketAddr, path: &PathAndQuery) -> anyhow::Result<()> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let request = Request::get(path.as_str())
        .header(header::HOST, address.to_string())
        .header(header::CONNECTION, "close")
        .body(Empty::<Bytes>::new())?;
    let _connection = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(connection));
    let status = sender.send_request(request).await?.status();
    anyhow::ensure!(status.is_success(), "it answered {status}");
    Ok(())
}
