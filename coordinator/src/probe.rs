//! Runs ready checks.

use std::{net::SocketAddr, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, header};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use rouse_core::ready::{Prober, ReadyCheck};
use tokio::{net::TcpStream, time::timeout};

const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct NetworkProber;

#[async_trait]
impl Prober for NetworkProber {
    async fn probe(&self, check: &ReadyCheck, address: SocketAddr) -> Result<(), String> {
        let probe = async {
            match check {
                ReadyCheck::None => Ok(()),
                ReadyCheck::Tcp => Ok(TcpStream::connect(address).await.map(drop)?),
                ReadyCheck::Http(path) => {
                    get(TcpStream::connect(address).await?, address, path).await
                }
            }
        };
        let result =
            timeout(PROBE_TIMEOUT, probe).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        result.map_err(|error| format!("--ready-check {check} failed at {address}: {error:#}"))
    }
}

async fn get(stream: TcpStream, address: SocketAddr, path: &str) -> anyhow::Result<()> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let request = Request::get(path)
        .header(header::HOST, address.to_string())
        .header(header::CONNECTION, "close")
        .body(Empty::<Bytes>::new())?;
    let _connection = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(connection));
    let status = sender.send_request(request).await?.status();
    anyhow::ensure!(status.is_success(), "it answered {status}");
    Ok(())
}
