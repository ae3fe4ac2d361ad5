//! Runs ready checks.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{anyhow, bail, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, StatusCode, header};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use rouse_core::ready::{Prober, ReadyCheck};
use rouse_proto::ActorId;
use tokio::{net::TcpStream, time::timeout};

/// Short, because a lost SYN is sent again ever more slowly, and a new try does better.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct NetworkProber {
    /// For one probe.
    pub timeout: Duration,
}

#[async_trait]
impl Prober for NetworkProber {
    async fn probe(
        &self,
        _: &ActorId,
        check: &ReadyCheck,
        address: SocketAddr,
        hosts: &[Arc<str>],
    ) -> Result<(), String> {
        let result = timeout(self.timeout, run(check, address, hosts)).await;
        let result = result.unwrap_or_else(|_| Err(anyhow!("no answer within --ready-timeout")));
        result.map_err(|error| format!("--ready-check {check} failed at {address}: {error:#}"))
    }
}

async fn run(check: &ReadyCheck, address: SocketAddr, hosts: &[Arc<str>]) -> anyhow::Result<()> {
    let (path, is_ready): (_, fn(StatusCode) -> bool) = match check {
        ReadyCheck::None => return Ok(()),
        ReadyCheck::Exec(_) => bail!("only a listed actor can have one"),
        ReadyCheck::Tcp => return connect(address).await.map(drop),
        ReadyCheck::HttpAnswer => ("/", |status| !(502..=504).contains(&status.as_u16())),
        ReadyCheck::Http(path) => (path.as_str(), |status| status.is_success()),
    };
    let mut status = get(address, path, &[("host", &address.to_string())]).await?;
    // Many frameworks turn down a host that they do not know.
    let mut hosts = hosts.iter();
    while status.is_client_error()
        && let Some(host) = hosts.next()
    {
        status = get(address, path, &[("host", host)]).await?;
    }
    ensure!(is_ready(status), "it answered {status}");
    Ok(())
}

async fn connect(address: SocketAddr) -> anyhow::Result<TcpStream> {
    Ok(timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??)
}

pub async fn get(
    address: SocketAddr,
    path: &str,
    headers: &[(&str, &str)],
) -> anyhow::Result<StatusCode> {
    let io = TokioIo::new(connect(address).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(io).await?;
    let request = Request::get(path).header(header::CONNECTION, "close");
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let request = request.body(Empty::<Bytes>::new())?;
    let _connection = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(connection));
    Ok(sender.send_request(request).await?.status())
}
