//! This module renders the HTML that a browser is shown: the waiting page, and the page for a
//! refusal. [`crate::local_reply`] wraps them in responses.
//!
//! Nothing is escaped here. The only part of a request that gets into a page is its actor's id,
//! which has only letters, digits, hyphens and a slash.

use rouse_proto::{ActorId, Reason};

use crate::Millis;

const TEMPLATE: &str = include_str!("page.html");
const SCRIPT: &str = include_str!("waiting.js");

/// Returns the waiting page, with the script that reloads it once the actor is ready. `own` is the
/// HTML of the actor's own page, or empty for Rouse's.
pub fn waiting(actor: &ActorId, held: Millis, own: &str) -> String {
    let page = if own.is_empty() {
        let status = "This page will load by itself once it is ready.";
        fill(&format!("Starting {actor}"), status, &format!("{} s", held / 1000))
    } else {
        own.replace("{actor}", actor.as_str())
    };
    format!(
        "{page}<noscript><meta http-equiv=\"refresh\" content=\"1\"></noscript>\n\
         <script data-actor=\"{actor}\" data-held-ms=\"{held}\">\n{SCRIPT}</script>\n"
    )
}

/// Returns the page that explains a refusal, which names the actor if that is known.
pub fn refusal(reason: Reason, actor: Option<&ActorId>) -> String {
    let actor = actor.map_or("This address", ActorId::as_str);
    let title = match reason {
        Reason::InvalidActor | Reason::ActorNotFound => "Nothing is here".into(),
        Reason::ActorFailed => format!("{actor} failed to start"),
        Reason::ActorAsleep => format!("{actor} is asleep"),
        _ => format!("{actor} is not available"),
    };
    fill(&title, reason.text(), reason.name())
}

fn fill(title: &str, status: &str, detail: &str) -> String {
    TEMPLATE.replace("{title}", title).replace("{status}", status).replace("{detail}", detail)
}
