//! The log format `plain`, which is for a person who is watching and is the default of `rouse run`.
//! Each line starts with its actor's name, and says what happened in plain words. `logging`
//! installs the formatter, and an event's [`LogKind`] chooses the wording.

use std::{collections::BTreeMap, fmt};

use rouse_core::log::LogKind;
use rouse_proto::Reason;
use rouse_system::{printable, span, without_colours};
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    registry::LookupSpan,
};

/// The `tracing` formatter that writes each event as at most one line of plain words.
pub struct PlainFormatter;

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

impl<S, N> FormatEvent<S, N> for PlainFormatter
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let mut fields = Fields::default();
        event.record(&mut fields);
        match format_line(&fields, event.metadata()) {
            Some(line) => writeln!(out, "{}", printable(&line)),
            None => Ok(()),
        }
    }
}

/// Returns the line for an event, or `None` for an event that another line describes better.
fn format_line(Fields(fields): &Fields, event: &Metadata) -> Option<String> {
    let field = |name| fields.get(name).map(String::as_str);
    let after =
        |start: &str, name| field(name).map(|text| format!("{start}{text}")).unwrap_or_default();
    let (who, took) =
        (field("actor").unwrap_or("rouse"), field("took_ms").and_then(|ms| ms.parse().ok()));
    let message = field("message").unwrap_or_default();
    let story = match LogKind::of(event) {
        Some(LogKind::Routine) => return None,
        Some(LogKind::Output) => {
            return Some(format!("{who} | {}", without_colours(field("line")?)));
        }
        Some(LogKind::Woke) => format!("woke in {}{}", span(took?), after(" for ", "trigger")),
        Some(LogKind::Slept) => format!("went to sleep ({})", field("trigger")?),
        Some(LogKind::WakeFailed) => match field("reason").and_then(Reason::from_name) {
            Some(Reason::NoCapacity) => format!("waits for room{}", after(": ", "cause")),
            Some(Reason::ActorLocked) => format!("waits{}", after(": ", "cause")),
            _ => format!("failed to wake{}", after(": ", "cause")),
        },
        None if *event.level() > Level::INFO => format!("{message} {fields:?}"),
        None => format!("{message}{}{}", after(": ", "reason"), after(": ", "cause")),
    };
    Some(format!("{who}: {story}"))
}
