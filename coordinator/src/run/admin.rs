//! Calls to the admin interfaces of a run's own Envoy and coordinator.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, header::HOST};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpStream, UnixStream},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{envoy::Admin, net::Stream};

const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

pub async fn until_ready(admin: &Admin, path: &str) {
    while call(admin, Method::GET, path).await.is_none() {
        sleep(POLL).await;
    }
}

/// Returns whether one of Envoy's listeners has bound its port and then failed to listen on it.
pub async fn has_failed_to_listen(admin: &Admin) -> bool {
    is_any_above_zero(admin, "^listener_manager.listener_create_failure$").await
}

/// Closes Envoy's listeners, and returns once no request is open and every response is written.
pub async fn drain_envoy(admin: &Admin) {
    call(admin, Method::POST, "/drain_listeners").await;
    let open = "^http.(clients%7Ctcp).downstream_(rq_active%7Ccx_tx_bytes_buffered)$";
    while is_any_above_zero(admin, open).await {
        sleep(POLL).await;
    }
}

/// Reads those of Envoy's stats whose names match a regular expression.
async fn is_any_above_zero(admin: &Admin, names: &str) -> bool {
    let stats = call(admin, Method::GET, &format!("/stats?filter={names}")).await;
    String::from_utf8_lossy(&stats.unwrap_or_default()).lines().any(|line| !line.ends_with(": 0"))
}

/// The body of a 200.
async fn call(admin: &Admin, method: Method, path: &str) -> Option<Bytes> {
    let exchange = async {
        let stream = match admin {
            Admin::Port(address) => Stream::new(TcpStream::connect(address).await.ok()?),
            Admin::Socket(path) => Stream::new(UnixStream::connect(path).await.ok()?),
        };
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.ok()?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let request = Request::builder().method(method).uri(path).header(HOST, "localhost");
        let response = sender.send_request(request.body(Empty::<Bytes>::new()).ok()?).await.ok()?;
        let body = response.status().is_success().then(|| response.into_body())?;
        Some(body.collect().await.ok()?.to_bytes())
    };
    timeout(CALL_TIMEOUT, exchange).await.ok()?
}
