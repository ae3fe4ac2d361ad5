//! `rouse ls` and `rouse why`.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use rouse_core::history::{Happening, What};
use rouse_proto::ActorId;
use serde_json::json;

use super::{admin_client::AdminClient, table::table};
use crate::{
    output::{printable, span, without_colours},
    server::actors::{Actor, Page, State},
};

#[derive(clap::Args)]
pub struct ListFlags {
    #[command(flatten)]
    admin: AdminClient,
    /// Print every page of /actors as one
    #[arg(long)]
    json: bool,
}

impl ListFlags {
    pub async fn run(self) -> anyhow::Result<String> {
        // A scan may bring an actor up twice.
        let (mut actors, mut path) = (BTreeMap::new(), "/actors".to_owned());
        let manages_sleep = loop {
            let (page, _) = self.admin.get::<Page>(&path).await?;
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
            true if manages_sleep => "No actor is awake or changing.\n".into(),
            true => "No actor is waking.\n".into(),
            false => table(["ACTOR", "STATE", "USE", "SLEEPS", "NOTE"], actors.values().map(row)),
        };
        if !manages_sleep {
            text += "Sleep is off (see --idle), so Rouse does not know which actors are awake.\n";
        }
        Ok(text)
    }
}

fn row(actor: &Actor) -> [String; 5] {
    let usage = match actor.unused_ms {
        Some(_) if actor.in_use => "in use".into(),
        Some(unused) => format!("idle {}", span(unused)),
        None => "-".into(),
    };
    let sleeps = match actor.sleeps_in_ms {
        Some(time) => format!("in {}", span(time)),
        None if actor.state == State::Awake => "never".into(),
        None => "-".into(),
    };
    let state = format!("{:?}", actor.state).to_lowercase();
    [actor.actor.to_string(), state, usage, sleeps, actor.note.clone().unwrap_or_default()]
}

#[derive(clap::Args)]
pub struct WhyFlags {
    /// space/name, or name alone
    actor: ActorId,
    #[command(flatten)]
    admin: AdminClient,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl WhyFlags {
    pub async fn run(self) -> anyhow::Result<String> {
        let (actor, json) = self.admin.get::<Actor>(&format!("/actors/{}", self.actor)).await?;
        if self.json {
            return Ok(json);
        }
        let [name, state, usage, sleeps, note] = row(&actor);
        let mut facts = vec![state];
        if actor.state == State::Awake {
            facts.extend([usage, format!("sleeps {sleeps}")]);
        }
        facts.extend(Some(note).filter(|note| !note.is_empty()));
        let summary = printable(&format!("{name}: {}", facts.join("; "))) + "\n";
        let story = match actor.history.unwrap_or_default().as_slice() {
            [] => summary + "Nothing has happened to it in the last day.\n",
            history => {
                let heading = ["WHEN", "WHAT", "CALL", "READY", "BY", "CAUSED BY", "ERROR"];
                summary + &table(heading, history.iter().map(line))
            }
        };
        Ok(match actor.output.unwrap_or_default().as_slice() {
            [] => story,
            lines => {
                let lines =
                    lines.iter().map(|line| format!("  {}\n", printable(&without_colours(line))));
                format!("{story}\nIts last output:\n{}", lines.collect::<String>())
            }
        })
    }
}

fn line(happening: &Happening) -> [String; 7] {
    let Happening { trigger, request_id, reason, error, .. } = happening;
    let at = SystemTime::UNIX_EPOCH + Duration::from_millis(happening.at_ms);
    let what = match happening.what {
        What::Woke => "woke",
        What::WakeFailed => "wake failed",
        What::WakeAbandoned => "not ready in time",
        What::Slept => "slept",
        What::KeptAwake => "kept awake",
        What::SleepFailed => "sleep failed",
        What::Exited => "stopped by itself",
        What::Other => "?",
    };
    let joined = |parts: [&Option<String>; 2], between| {
        parts.into_iter().flatten().cloned().collect::<Vec<_>>().join(between)
    };
    [
        humantime::format_rfc3339_seconds(at).to_string(),
        what.into(),
        happening.call_ms.map_or("-".into(), span),
        happening.ready_ms.map_or("-".into(), span),
        happening.node.clone(),
        joined([trigger, request_id], " id "),
        joined([reason, error], ": "),
    ]
}
