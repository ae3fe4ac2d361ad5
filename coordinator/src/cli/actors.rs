//! The commands `rouse ls` and `rouse why`. Both read `/actors` from a replica's admin port through
//! [`AdminClient`], and print the reply for a terminal or as JSON.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use http::HeaderMap;
use rouse_core::{
    StartProgress,
    history::{HistoryEntry, HistoryKind},
};
use rouse_proto::ActorId;
use rouse_system::{printable, span, without_colours};
use serde_json::json;

use super::{admin_client::AdminClient, operator_token::OperatorToken, table::table};
use crate::server::actors::{ActorPage, ActorSummary, SummaryState};

/// The flags of `rouse ls`, which lists the actors and what each is doing.
#[derive(clap::Args)]
pub struct ListFlags {
    #[command(flatten)]
    admin: AdminClient,
    /// Print every page of /actors as one
    #[arg(long)]
    json: bool,
}

impl ListFlags {
    /// Reads every page of `/actors`, and returns the text to print.
    pub async fn run(self) -> anyhow::Result<String> {
        // A scan of the store may return an actor twice, so the actors are collected by name.
        let (mut actors, mut path) = (BTreeMap::new(), "/actors".to_owned());
        let manages_sleep = loop {
            let (page, _) = self.admin.get::<ActorPage>(&path, HeaderMap::new()).await?;
            for actor in page.actors {
                actors.entry(actor.actor.clone()).or_insert(actor);
            }
            let Some(cursor) = page.cursor else { break page.manages_sleep };
            path = format!("/actors?cursor={cursor}");
        };
        if self.json {
            return Ok(format!("{}\n", json!({"actors": actors.values().collect::<Vec<_>>()})));
        }
        let mut text = match actors.is_empty() {
            true if manages_sleep => {
                "No actor is awake or changing, and no file, label or annotation names any.\n"
                    .into()
            }
            true => "No actor is waking.\n".into(),
            false => table(["ACTOR", "STATE", "USE", "SLEEPS", "NOTE"], actors.values().map(row)),
        };
        if !manages_sleep {
            text += "Sleep is off (see --idle), so Rouse does not know which actors are awake.\n";
        }
        Ok(text)
    }
}

/// Returns an actor's cells under the headings ACTOR, STATE, USE, SLEEPS and NOTE.
fn row(actor: &ActorSummary) -> [String; 5] {
    let usage = match actor.unused_ms {
        Some(_) if actor.in_use => "in use".into(),
        Some(unused) => format!("idle {}", span(unused)),
        None => "-".into(),
    };
    let sleeps = match actor.sleeps_in_ms {
        Some(time) => format!("in {}", span(time)),
        None if actor.state == SummaryState::Awake => "never".into(),
        None => "-".into(),
    };
    let state = format!("{:?}", actor.state).to_lowercase();
    [actor.actor.to_string(), state, usage, sleeps, actor.note.clone().unwrap_or_default()]
}

/// The flags of `rouse why`, which shows one actor's state, history and last output.
#[derive(clap::Args)]
pub struct WhyFlags {
    /// The actor to show: space/name, or name alone
    actor: ActorId,
    #[command(flatten)]
    admin: AdminClient,
    #[command(flatten)]
    token: OperatorToken,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl WhyFlags {
    /// Asks a replica about the actor, and returns the text to print.
    pub async fn run(self) -> anyhow::Result<String> {
        let headers = self.token.headers(Some(&self.admin.address()?))?;
        let (actor, json) =
            self.admin.get::<ActorSummary>(&format!("/actors/{}", self.actor), headers).await?;
        if self.json {
            return Ok(json);
        }
        let [name, state, usage, sleeps, note] = row(&actor);
        let mut facts = vec![state];
        if actor.state == SummaryState::Awake {
            facts.extend([usage, format!("sleeps {sleeps}")]);
        }
        facts.extend(Some(note).filter(|note| !note.is_empty()));
        let mut summary = printable(&format!("{name}: {}", facts.join("; "))) + "\n";
        if let Some(StartProgress { waited_ms, obstacle, fix }) = &actor.start {
            summary += &format!(
                "It has been starting for {}: {}\n",
                span(*waited_ms),
                printable(obstacle)
            );
            summary.extend(fix.iter().map(|fix| format!("Likely fix: {}\n", printable(fix))));
        }
        let mut text = match actor.history.unwrap_or_default().as_slice() {
            [] if actor.start.is_some() => summary,
            [] => summary + "Nothing has happened to it in the last day.\n",
            history => {
                let heading = ["WHEN", "WHAT", "CALL", "READY", "BY", "CAUSED BY", "ERROR"];
                summary + &table(heading, history.iter().map(line))
            }
        };
        if let Some(lines) = actor.output.filter(|lines| !lines.is_empty()) {
            text += "\nIts last output:\n";
            for line in lines {
                text += &format!("  {}\n", printable(&without_colours(&line)));
            }
        }
        Ok(text)
    }
}

/// Returns the cells of one row in the table of an actor's history.
fn line(entry: &HistoryEntry) -> [String; 7] {
    let HistoryEntry { trigger, request_id, reason, error, .. } = entry;
    let at = SystemTime::UNIX_EPOCH + Duration::from_millis(entry.at_ms);
    let what = match entry.what {
        HistoryKind::Woke => "woke",
        HistoryKind::WakeFailed => "wake failed",
        HistoryKind::WakeAbandoned => "not ready in time",
        HistoryKind::Slept => "slept",
        HistoryKind::KeptAwake => "kept awake",
        HistoryKind::SleepFailed => "sleep failed",
        HistoryKind::Exited => "stopped by itself",
        HistoryKind::Other => "?",
    };
    let joined = |parts: [&Option<String>; 2], between| {
        parts.into_iter().flatten().cloned().collect::<Vec<_>>().join(between)
    };
    [
        humantime::format_rfc3339_seconds(at).to_string(),
        what.into(),
        entry.call_ms.map_or("-".into(), span),
        entry.ready_ms.map_or("-".into(), span),
        entry.node.clone(),
        joined([trigger, request_id], " id "),
        joined([reason, error], ": "),
    ]
}
