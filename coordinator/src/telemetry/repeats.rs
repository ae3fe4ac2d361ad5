//! A rate limit that keeps an outage from flooding the log. `logging` applies it to every log line,
//! but only warnings are limited.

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
/// The most actors for which one kind of warning with one reason is logged in one window.
const MOST_ACTORS: u32 = 100;
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// The fields by which two warnings count as the same.
#[derive(Clone, PartialEq, Eq, Hash)]
struct WarningKey {
    /// The place in the code that logs the warning.
    kind: Identifier,
    reason: String,
    /// The actor that the warning names, or `None` for the count over all actors.
    actor: Option<String>,
}

impl Visit for WarningKey {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        match field.name() {
            "actor" => self.actor = Some(format!("{value:?}")),
            "reason" => self.reason = format!("{value:?}"),
            _ => {}
        }
    }
}

/// A `tracing` filter that lets a warning through once in each window for each actor and reason.
pub struct RepeatFilter(Mutex<LruCache<WarningKey, (Instant, u32)>>);

impl Default for RepeatFilter {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED)))
    }
}

impl RepeatFilter {
    /// Counts a warning, and returns whether it is among the first `most` of its key's window.
    fn admit(&self, key: WarningKey, most: u32) -> bool {
        let mut seen = self.0.lock();
        let (since, count) = seen.get_or_insert_mut(key, || (Instant::now(), 0));
        if since.elapsed() >= WINDOW {
            (*since, *count) = (Instant::now(), 0);
        }
        *count = count.saturating_add(1);
        *count <= most
    }
}

impl<S> Filter<S> for RepeatFilter {
    fn enabled(&self, _: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        true
    }

    fn event_enabled(&self, event: &Event<'_>, _: &Context<'_, S>) -> bool {
        if *event.metadata().level() != Level::WARN {
            return true;
        }
        let kind = event.metadata().callsite();
        let mut key = WarningKey { kind, reason: String::new(), actor: Some(String::new()) };
        event.record(&mut key);
        let all_actors = WarningKey { actor: None, ..key.clone() };
        self.admit(key, 1) && self.admit(all_actors, MOST_ACTORS)
    }
}
