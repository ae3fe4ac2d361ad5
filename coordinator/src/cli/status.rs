//! `rouse status`.

use std::fmt::Write;

use rouse_core::{Load, gate::Usage};

use super::{admin_client::AdminClient, table::table};
use crate::{
    output::printable,
    server::status::{Resume, Status},
};

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    admin: AdminClient,
    /// Print /status as it is
    #[arg(long)]
    json: bool,
}

impl Flags {
    pub async fn run(self) -> anyhow::Result<String> {
        let (status, json) = self.admin.get("/status").await?;
        Ok(if self.json { json } else { describe(&status)? })
    }
}

fn describe(status: &Status) -> Result<String, std::fmt::Error> {
    let Status { node, store, waiters, .. } = status;
    let state = if status.draining { "draining" } else { "serving" };
    let store_state = store.error.as_ref().map_or("up".into(), |error| format!("down ({error})"));
    let summary = format!("{node}: {state}; {} store {store_state}; {waiters} waiting", store.kind);
    let mut text = printable(&summary) + "\n";
    for (call, Usage { limit, under_way, queued }) in
        status.calls.into_iter().flat_map(Load::by_call)
    {
        writeln!(text, "{call}s: {under_way} of {limit} under way, {queued} queued")?;
    }
    if status.resumes.is_empty() {
        return Ok(text + "No resumes are under way.\n");
    }
    let heading = ["ACTOR", "HOLDER", "AGE", "ATTEMPTS", "OBSTACLE", "WAITERS", "CAUSE"];
    text += &table(heading, status.resumes.iter().map(row));
    if status.truncated {
        writeln!(text, "There are more than are listed.")?;
    }
    Ok(text)
}

fn row(resume: &Resume) -> [String; 7] {
    [
        resume.actor.to_string(),
        resume.holder.clone().unwrap_or("-".into()),
        format!("{:.1}s", resume.age_ms as f64 / 1000.0),
        resume.attempts.to_string(),
        resume.obstacle.clone(),
        resume.waiters.to_string(),
        resume.cause.clone().unwrap_or_default(),
    ]
}
