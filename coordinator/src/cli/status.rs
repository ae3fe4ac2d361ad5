//! The command `rouse status`. It reads `/status` from a replica's admin port through
//! [`AdminClient`], and shows that replica's load and the resumes under way on all replicas.

use std::fmt::Write;

use anyhow::Context;
use rouse_core::gate::PoolUsage;
use rouse_system::printable;

use super::{admin_client::AdminClient, operator_token::OperatorToken, table::table};
use crate::server::{
    sign_in,
    status::{ReplicaStatus, ResumeStatus},
};

/// The flags of `rouse status`.
#[derive(clap::Args)]
pub struct StatusFlags {
    #[command(flatten)]
    admin: AdminClient,
    /// Print /status as it is
    #[arg(long)]
    json: bool,
    /// Print a link to the status page that holds the operator's token
    #[arg(long, conflicts_with = "json")]
    link: bool,
    #[command(flatten)]
    token: OperatorToken,
}

impl StatusFlags {
    /// Asks a replica for its status, and returns the text to print.
    pub async fn run(self) -> anyhow::Result<String> {
        if self.link {
            let admin = self.admin.address()?;
            let token = self.token.load(Some(&admin))?.context(
                "no operator's token was found; run this as the user who runs Rouse (for the service, with `sudo -u rouse`), or give --operator-token-file",
            )?;
            return Ok(sign_in::link(&admin, &token.reveal()) + "\n");
        }
        let (status, json) = self.admin.get("/status", http::HeaderMap::new()).await?;
        Ok(if self.json { json } else { describe(&status)? })
    }
}

fn describe(status: &ReplicaStatus) -> Result<String, std::fmt::Error> {
    let ReplicaStatus { node, store, waiters, .. } = status;
    let state = if status.draining { "draining" } else { "serving" };
    let store_state = store.error.as_ref().map_or("up".into(), |error| format!("down ({error})"));
    let summary = format!("{node}: {state}; {} store {store_state}; {waiters} waiting", store.kind);
    let mut text = printable(&summary) + "\n";
    for (call, PoolUsage { limit, under_way, queued }) in status.calls.by_call() {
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

fn row(resume: &ResumeStatus) -> [String; 7] {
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
