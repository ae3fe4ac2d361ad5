//! Reading a replica's admin port.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::{
    net::{Dialer, HostPort},
    output::printable,
    run::Record,
};

const TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_REPLY: usize = 16 << 20;

#[derive(clap::Args)]
pub struct AdminClient {
    /// Any replica's --admin-listen [default: 127.0.0.1:7401]. A `rouse run` is found by itself
    #[arg(long, env = "ROUSE_ADMIN", value_name = "HOST:PORT", value_parser = admin_address)]
    admin: Option<HostPort>,
}

impl AdminClient {
    /// The reply, and its text.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<(T, String)> {
        let find =
            || Record::find(|run| run.admin, ([127, 0, 0, 1], 7401).into()).map(HostPort::from);
        let admin = self.admin.clone().map_or_else(find, Ok).context("--admin")?;
        let fix = || format!("cannot read http://{admin}{path}; check --admin");
        let body = timeout(TIMEOUT, Self::fetch(&admin, path)).await;
        let body = body.unwrap_or_else(|_| Err(anyhow!("no answer"))).with_context(fix)?;
        Ok((serde_json::from_str(&body).with_context(fix)?, body + "\n"))
    }

    async fn fetch(admin: &HostPort, path: &str) -> anyhow::Result<String> {
        let client = Dialer::default().http_client::<Empty<Bytes>>(admin.clone(), false);
        let response = client.get(format!("http://{admin}{path}").parse()?).await?;
        let status = response.status();
        let body = Limited::new(response.into_body(), LARGEST_REPLY).collect().await;
        let body =
            String::from_utf8_lossy(&body.map_err(|error| anyhow!(error))?.to_bytes()).into_owned();
        ensure!(status.is_success(), "it answered {status} {:.200}", printable(&body));
        Ok(body)
    }
}

fn admin_address(text: &str) -> Result<HostPort, &'static str> {
    text.trim_start_matches("http://").trim_end_matches('/').parse()
}
