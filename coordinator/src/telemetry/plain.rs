//! Log lines for a person who is watching: each under its actor's name, in plain words.

use std::{collections::BTreeMap, fmt};

use tracing::{
    Event, Level, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    registry::LookupSpan,
};

use crate::output::{printable, span, without_colours};

pub struct Plain;

#[derive(Default)]
struct Fields(BTreeMap<&'static str, String>);

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name(), value.to_owned());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0.insert(field.name(), format!("{value:?}"));
    }
}

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let mut fields = Fields::default();
        event.record(&mut fields);
        match tell(&fields, *event.metadata().level()) {
            Some(line) => writeln!(out, "{}", printable(&line)),
            None => Ok(()),
        }
    }
}

/// `None` for what another line tells better.
fn tell(Fields(fields): &Fields, level: Level) -> Option<String> {
    let field = |name| fields.get(name).map(String::as_str);
    let after =
        |start: &str, name| field(name).map(|text| format!("{start}{text}")).unwrap_or_default();
    let (who, took) =
        (field("actor").unwrap_or("rouse"), field("took_ms").and_then(|ms| ms.parse().ok()));
    let story = match field("message").unwrap_or_default() {
        "serving" | "resumed" | "draining" | "drained" => return None,
        "output" => return Some(format!("{who} | {}", without_colours(field("line")?))),
        "ready" => format!("woke in {}{}", span(took?), after(" for ", "trigger")),
        "asleep" => format!("went to sleep ({})", field("trigger")?),
        "resume failed" if field("reason") == Some("no_capacity") => {
            format!("waits for room{}", after(": ", "cause"))
        }
        "resume failed" => format!("failed to wake{}", after(": ", "cause")),
        message if level > Level::INFO => format!("{message} {fields:?}"),
        message => format!("{message}{}{}", after(": ", "reason"), after(": ", "cause")),
    };
    Some(format!("{who}: {story}"))
}
