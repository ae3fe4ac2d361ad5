//! This module calls the admin interfaces of the Envoy and the coordinator that `rouse run` has
//! started. The supervisor uses it to wait until both are ready, and to drain Envoy at the end.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, header::HOST};
use http_body_util::BodyExt;
use rouse_gateway::AdminAddress;
use rouse_system::{Stream, send_once};
use tokio::{
    net::{TcpStream, UnixStream},
    time::{sleep, timeout},
};

const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

/// Returns whether `path` answers with success.
pub async fn is_ready(admin: &AdminAddress, path: &str) -> bool {
    call(admin, Method::GET, path).await.is_some()
}

/// Polls `path` until it answers with success. There is no time limit.
pub async fn until_ready(admin: &AdminAddress, path: &str) {
    while !is_ready(admin, path).await {
        sleep(POLL).await;
    }
}

/// Polls `path` for as long as it answers with success.
pub async fn while_ready(admin: &AdminAddress, path: &str) {
    while is_ready(admin, path).await {
        sleep(POLL).await;
    }
}

/// Returns whether one of Envoy's listeners has bound its port and then failed to listen on it.
pub async fn has_failed_to_listen(admin: &AdminAddress) -> bool {
    is_any_above_zero(admin, "^listener_manager.listener_create_failure$").await
}

/// Closes Envoy's listeners, and returns once no request is open and every response is written.
pub async fn drain_envoy(admin: &AdminAddress) {
    call(admin, Method::POST, "/drain_listeners").await;
    let open = "^http.(clients%7Ctcp).downstream_(rq_active%7Ccx_tx_bytes_buffered)$";
    while is_any_above_zero(admin, open).await {
        sleep(POLL).await;
    }
}

/// Returns whether any of Envoy's stats whose names match the regular expression `names` is above
/// zero. Returns `false` if Envoy does not answer.
async fn is_any_above_zero(admin: &AdminAddress, names: &str) -> bool {
    let stats = call(admin, Method::GET, &format!("/stats?filter={names}")).await;
    String::from_utf8_lossy(&stats.unwrap_or_default()).lines().any(|line| !line.ends_with(": 0"))
}

/// Makes one HTTP request, and returns the body of a 2xx response. Returns `None` for any other
/// status, a failure or a timeout.
async fn call(admin: &AdminAddress, method: Method, path: &str) -> Option<Bytes> {
    let exchange = async {
        let stream: Stream = match admin {
            AdminAddress::Port(address) => Box::new(TcpStream::connect(address).await.ok()?),
            AdminAddress::Socket(path) => Box::new(UnixStream::connect(path).await.ok()?),
        };
        let request = Request::builder().method(method).uri(path).header(HOST, "localhost");
        let response = send_once(stream, request).await.ok()?;
        let body = response.status().is_success().then(|| response.into_body())?;
        Some(body.collect().await.ok()?.to_bytes())
    };
    timeout(CALL_TIMEOUT, exchange).await.ok()?
}
