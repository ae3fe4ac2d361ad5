//! This module runs the ready checks that go over the network, which are a TCP connection or an
//! HTTP GET. `ActorProber` calls it, and the Kubernetes backend uses [`get`] for pods' own probes.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{anyhow, bail, ensure};
use http::{Request, StatusCode, header};
use rouse_core::ReadyCheck;
use rouse_system::{send_once, sockets};
use rustix::process::Pid;
use tokio::{io::AsyncReadExt, net::TcpStream, task::spawn_blocking, time::timeout};

/// How long one connection attempt may take. The time is short, because the kernel resends a lost
/// SYN ever more slowly, and a new attempt does better.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a connection to a forwarded port must stay open. A container engine's forwarder takes
/// less time than this to find that nothing listens behind it.
const FORWARDER_TIME: Duration = Duration::from_millis(100);

/// Checks that a program listens behind a port that a container engine forwards, by seeing that the
/// forwarder does not close a new connection at once. `forwarder` is its process, if that is known.
pub async fn stays_open(address: SocketAddr, forwarder: Option<Pid>) -> Result<(), String> {
    let mut tcp = connect(address).await.map_err(|error| format!("{address}: {error}"))?;
    let mut first_byte = async |limit| timeout(limit, tcp.read_u8()).await.ok();
    let mut read = first_byte(FORWARDER_TIME).await;
    // Until the container has its network, the forwarder's own connection hangs and ours stays open.
    if let (None, Some(pid)) = (&read, forwarder) {
        if spawn_blocking(move || sockets::is_connecting(pid)).await.unwrap_or(true) {
            return Err(format!("nothing answers behind its published port, {address}"));
        }
        read = first_byte(FORWARDER_TIME / 4).await;
    }
    read.transpose()
        .map(drop)
        .map_err(|_| format!("nothing listens behind its published port, {address}"))
}

/// Runs a TCP or HTTP check once, within `limit` in all. It knows nothing of an actor's settings.
pub async fn over_network(
    check: &ReadyCheck,
    address: SocketAddr,
    hosts: &[Arc<str>],
    limit: Duration,
) -> Result<(), String> {
    let result = timeout(limit, run(check, address, hosts)).await;
    let result = result.unwrap_or_else(|_| Err(anyhow!("no answer within --ready-timeout")));
    result.map_err(|error| format!("the ready check `{check}` failed at {address}: {error:#}"))
}

async fn run(check: &ReadyCheck, address: SocketAddr, hosts: &[Arc<str>]) -> anyhow::Result<()> {
    let (path, is_ready): (_, fn(StatusCode) -> bool) = match check {
        ReadyCheck::None => return Ok(()),
        ReadyCheck::Exec(_) | ReadyCheck::Exit => bail!("only a listed actor can have one"),
        ReadyCheck::Tcp => return connect(address).await.map(drop),
        ReadyCheck::HttpAnswer => ("/", |status| !(502..=504).contains(&status.as_u16())),
        ReadyCheck::Http(path) => (path.as_str(), |status| status.is_success()),
    };
    let mut status = get(address, path, &[("host", &address.to_string())]).await?;
    // Many frameworks turn down a host that they do not know, so after a 4xx the check is repeated
    // with each of the actor's possible hosts.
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

/// Sends an HTTP/1.1 GET on a new connection, and returns the status. The caller supplies the
/// `host` header, and bounds the wait for the response.
pub async fn get(
    address: SocketAddr,
    path: &str,
    headers: &[(&str, &str)],
) -> anyhow::Result<StatusCode> {
    let request = Request::get(path).header(header::CONNECTION, "close");
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    Ok(send_once(connect(address).await?, request).await?.status())
}
