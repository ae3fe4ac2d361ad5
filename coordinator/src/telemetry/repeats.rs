//! Keeps an outage from flooding the log. Only warnings are limited.

use std::{
    fmt::Debug,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use lru::LruCache;
use parking_lot::Mutex;
use tracing::{
    Event, Level, Metadata,
    callsite::Identifier,
    field::{Field, Visit},
};
use tracing_subscriber::layer::{Context, Filter};

const WINDOW: Duration = Duration::from_secs(10);
/// In one window, for one kind of warning and one reason, over all actors.
const MOST_ACTORS: u32 = 100;
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

#[derive(Clone, PartialEq, Eq, Hash)]
struct Subject {
    kind: Identifier,
    reason: String,
    /// `None` stands for all actors.
    actor: Option<String>,
}

impl Visit for Subject {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        match field.name() {
            "actor" => self.actor = Some(format!("{value:?}")),
            "reason" => self.reason = format!("{value:?}"),
            _ => {}
        }
    }
}

/// Lets a warning through once a window for each actor and reason.
pub struct Repeats(Mutex<LruCache<Subject, (Instant, u32)>>);

impl Default for Repeats {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED)))
    }
}

impl Repeats {
    fn admit(&self, subject: Subject, most: u32) -> bool {
        let mut seen = self.0.lock();
        let (since, count) = seen.get_or_insert_mut(subject, || (Instant::now(), 0));
        if since.elapsed() >= WINDOW {
            (*since, *count) = (Instant::now(), 0);
        }
        *count = count.saturating_add(1);
        *count <= most
    }
}

impl<S> Filter<S> for Repeats {
    fn enabled(&self, _: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        true
    }

    fn event_enabled(&self, event: &Event<'_>, _: &Context<'_, S>) -> bool {
        if *event.metadata().level() != Level::WARN {
            return true;
        }
        let kind = event.metadata().callsite();
        let mut subject = Subject { kind, reason: String::new(), actor: Some(String::new()) };
        event.record(&mut subject);
        let all_actors = Subject { actor: None, ..subject.clone() };
        self.admit(subject, 1) && self.admit(all_actors, MOST_ACTORS)
    }
}
