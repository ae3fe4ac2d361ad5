//! One HTTP request on a connection of its own, as `curl` makes it.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::{
    HeaderMap, Request, StatusCode,
    header::{CONTENT_TYPE, HOST},
};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{net::TcpStream, time::timeout};

/// Above the longest hold.
const TIMEOUT: Duration = Duration::from_secs(70);

#[derive(Debug)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: String,
    pub took: Duration,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// An error unless the status is 200.
    pub fn json<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        ensure!(self.status == StatusCode::OK, "the answer was {}: {}", self.status, self.body);
        Ok(serde_json::from_str(&self.body)?)
    }
}

pub async fn get(server: SocketAddr, path: &str) -> anyhow::Result<Reply> {
    send(server, Request::get(path).header(HOST, server.to_string()).body(String::new())?).await
}

pub async fn post(server: SocketAddr, path: &str, body: &Value) -> anyhow::Result<Reply> {
    let request = Request::post(path).header(HOST, server.to_string());
    send(server, request.header(CONTENT_TYPE, "application/json").body(body.to_string())?).await
}

pub async fn send(server: SocketAddr, request: Request<String>) -> anyhow::Result<Reply> {
    let started = Instant::now();
    let exchange = async {
        let stream = TokioIo::new(TcpStream::connect(server).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection);
        let (head, body) =
            sender.send_request(request.map(Full::<Bytes>::from)).await?.into_parts();
        let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned();
        Ok(Reply { status: head.status, headers: head.headers, body, took: started.elapsed() })
    };
    let reply: anyhow::Result<_> =
        timeout(TIMEOUT, exchange).await.unwrap_or_else(|e| Err(e.into()));
    reply.with_context(|| format!("no answer from {server}"))
}
