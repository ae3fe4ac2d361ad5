//! An HTTP client for a replica's admin port, which `rouse ls`, `why`, `logs` and `status` use.
//! Without `--admin`, it looks for a `rouse run` on this machine through [`RunInfo`].

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body_util::{BodyExt, Limited};
use rouse_system::{Dialer, HostPort, printable, send_once};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::run::RunInfo;

const TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_REPLY: usize = 16 << 20;

/// The flag that says which replica's admin port a command reads.
#[derive(clap::Args)]
pub struct AdminClient {
    /// Any replica's --admin-listen [default: 127.0.0.1:7401]. A `rouse run` is found by itself
    #[arg(long, env = "ROUSE_ADMIN", value_name = "HOST:PORT", value_parser = admin_address)]
    admin: Option<HostPort>,
}

impl AdminClient {
    /// Fetches `path`, and returns the reply both parsed and as JSON text that ends in a newline.
    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &str,
        headers: HeaderMap,
    ) -> anyhow::Result<(T, String)> {
        let admin = self.address()?;
        let response = fetch(&admin, path, headers).await?;
        let (status, body) = (response.status(), String::from_utf8_lossy(response.body()));
        let fix = || advice(&admin, path);
        ensure!(status.is_success(), "{}: it answered {status} {:.200}", fix(), printable(&body));
        Ok((serde_json::from_str(&body).with_context(fix)?, body.into_owned() + "\n"))
    }

    /// Returns the admin port that the flag names, or else that of a `rouse run`.
    pub fn address(&self) -> anyhow::Result<HostPort> {
        let find = || RunInfo::find(|run| run.admin, 7401);
        self.admin.clone().map_or_else(find, Ok).context("--admin")
    }
}

/// Fetches `path` from an admin port, and returns the response whatever its status.
pub async fn fetch(
    admin: &HostPort,
    path: &str,
    headers: HeaderMap,
) -> anyhow::Result<Response<Bytes>> {
    let exchange = async {
        let mut request = http::Request::get(path).header(http::header::HOST, admin.to_string());
        if let Some(own) = request.headers_mut() {
            own.extend(headers);
        }
        let (head, body) =
            send_once(Dialer::default().dial(admin).await?, request).await?.into_parts();
        let body = Limited::new(body, LARGEST_REPLY).collect().await;
        Ok(Response::from_parts(head, body.map_err(|error| anyhow!(error))?.to_bytes()))
    };
    let response = timeout(TIMEOUT, exchange).await.unwrap_or_else(|_| Err(anyhow!("no answer")));
    response.with_context(|| advice(admin, path))
}

fn advice(admin: &HostPort, path: &str) -> String {
    format!("cannot read http://{admin}{path}; if Rouse is running, check --admin")
}

/// Parses `--admin`, which may also be written as an `http://` URL.
fn admin_address(text: &str) -> Result<HostPort, &'static str> {
    text.trim_start_matches("http://").trim_end_matches('/').parse()
}
