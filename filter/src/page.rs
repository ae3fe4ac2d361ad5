//! What a browser is shown. Nothing from a request gets in but its actor's id, which has only
//! letters, digits, hyphens and a slash.

use rouse_proto::{ActorId, Reason};

use crate::Millis;

const TEMPLATE: &str = include_str!("page.html");
const SCRIPT: &str = include_str!("waiting.js");

/// `own` is the actor's own page, or empty.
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
