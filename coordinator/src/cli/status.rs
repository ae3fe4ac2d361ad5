//! `rouse status`.

use std::{fmt::Write, time::Duration};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use rouse_core::{Load, gate::Usage};
use tokio::time::timeout;

use crate::{
    net::{Dialer, HostPort},
    server::status::{Resume, Status},
};

const TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_REPLY: usize = 16 << 20;

#[derive(clap::Args)]
pub struct Flags {
    /// Any replica's --admin-listen
    #[arg(long, env = "ROUSE_ADMIN", value_name = "HOST:PORT", default_value = "127.0.0.1:7401", value_parser = admin_address)]
    admin: HostPort,
    /// Print /status as it is
    #[arg(long)]
    json: bool,
}

impl Flags {
    pub async fn run(self) -> anyhow::Result<String> {
        let fix = || format!("cannot read http://{}/status; check --admin", self.admin);
        let body = timeout(TIMEOUT, self.fetch())
            .await
            .unwrap_or_else(|_| Err(anyhow!("no answer")))
            .with_context(fix)?;
        let status: Status = serde_json::from_slice(&body).with_context(fix)?;
        Ok(if self.json {
            format!("{}\n", String::from_utf8_lossy(&body))
        } else {
            describe(&status)?
        })
    }

    async fn fetch(&self) -> anyhow::Result<Bytes> {
        let client = Dialer::default().http_client::<Empty<Bytes>>(self.admin.clone(), false);
        let response = client.get(format!("http://{}/status", self.admin).parse()?).await?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        let body = Limited::new(response.into_body(), LARGEST_REPLY).collect().await;
        Ok(body.map_err(|error| anyhow!(error))?.to_bytes())
    }
}

fn admin_address(text: &str) -> Result<HostPort, &'static str> {
    text.trim_start_matches("http://").trim_end_matches('/').parse()
}

fn describe(status: &Status) -> Result<String, std::fmt::Error> {
    let Status { node, store, waiters, .. } = status;
    let state = if status.draining { "draining" } else { "serving" };
    let store_state = store.error.as_ref().map_or("up".into(), |error| format!("down ({error})"));
    let summary = format!("{node}: {state}; {} store {store_state}; {waiters} waiting", store.kind);
    let mut text = printable(&summary) + "\n";
    if let Some(Load { lookups, resumes }) = status.calls {
        for (call, Usage { limit, under_way, queued }) in
            [("lookups", lookups), ("resumes", resumes)]
        {
            writeln!(text, "{call}: {under_way} of {limit} under way, {queued} queued")?;
        }
    }
    if status.resumes.is_empty() {
        return Ok(text + "No resumes are under way.\n");
    }

    let heading =
        ["ACTOR", "HOLDER", "AGE", "ATTEMPTS", "OBSTACLE", "WAITERS", "CAUSE"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(status.resumes.iter().map(row)).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; 7] = std::array::from_fn(width);
    for row in &rows {
        let line: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        writeln!(text, "{}", line.trim_end())?;
    }
    if status.truncated {
        writeln!(text, "There are more than are listed.")?;
    }
    Ok(text)
}

fn row(resume: &Resume) -> [String; 7] {
    [
        resume.actor.to_string(),
        printable(resume.holder.as_deref().unwrap_or("-")),
        format!("{:.1}s", resume.age_ms as f64 / 1000.0),
        resume.attempts.to_string(),
        printable(&resume.obstacle),
        resume.waiters.to_string(),
        printable(resume.cause.as_deref().unwrap_or_default()),
    ]
}

/// A backend's text must not drive the terminal.
fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}
