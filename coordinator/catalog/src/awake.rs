//! This module parses the key `awake`, and works out when its windows are open.
//!
//! Each answer comes from the time that is asked about, and nothing is remembered, so a clock that
//! is stepped needs no care. The core's `windows` module acts on the answers.

use std::{borrow::Cow, fmt, time::Duration};

use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};
use jiff::{Timestamp, ZonedDateTime, tz::TimeZone};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};

use crate::key_types::parsed;

const MOST_WINDOWS: usize = 32;
const LONGEST_WINDOW: Duration = Duration::from_secs(366 * 86_400);
/// The end of a run of overlapping windows is followed through this many of them.
const MOST_OVERLAPS: usize = 100;
const FORMS: &str =
    r#"write always, or a list like [{cron: "0 8 * * 1-5", for: 10h, zone: Europe/Berlin}]"#;

/// When an actor is kept awake with no request.
#[derive(Clone, Debug, PartialEq)]
pub enum Awake {
    /// The actor is kept awake all the time.
    Always,
    /// The actor is kept awake while any of these windows is open. The list may be empty.
    Windows(Vec<Window>),
}

/// A span of time that recurs.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = r#"a window like {cron: "0 8 * * 1-5", for: 10h}"#)]
pub struct Window {
    /// When the window opens, as cron's five fields: minute, hour, day, month and weekday.
    cron: Opening,
    /// How long the window stays open, like 10h.
    #[serde(rename = "for")]
    length: Length,
    /// The time zone that `cron` is read in, like Europe/Berlin. Default: UTC.
    zone: Option<Zone>,
}

parsed!(Opening(Cron), opening);
parsed!(Length(Duration), length);
parsed!(Zone(TimeZone), zone);

fn opening(text: &str) -> Result<Cron, String> {
    let example = r#"write minute, hour, day, month and weekday, like "0 8 * * 1-5""#;
    match text.split_whitespace().count() {
        _ if text.trim() == "@reboot" => return Err("for @reboot, write `awake: always`".into()),
        _ if text.contains("TZ=") => {
            return Err("write the time zone under `zone`, and not in `cron`".into());
        }
        1 if text.contains('@') => {}
        5 => {}
        count => return Err(format!("`{text:.100}` has {count} fields, and not 5; {example}")),
    }
    let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).build();
    let cron = parser.parse(text).map_err(|error| {
        let error = error.to_string();
        let rule = if error.contains("Range") {
            " (a range goes upwards, so 22-6 is 22-23,0-6)"
        } else {
            ""
        };
        format!("`{text:.100}`: {}{rule}; {example}", error.trim_end_matches('.'))
    })?;
    let ever =
        cron.find_next_occurrence(&Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC), true);
    ever.map(|_| cron).map_err(|_| format!("`{text:.100}` never comes; {example}"))
}

fn length(text: &str) -> Result<Duration, &'static str> {
    let is_fit = |time: &Duration| (Duration::from_secs(1)..=LONGEST_WINDOW).contains(time);
    match humantime::parse_duration(text).ok().filter(is_fit) {
        Some(_) if text.contains('M') => Err("M means months; write m for minutes, like 30m"),
        time => time.ok_or("write a time from a second to a year, like 30m, 10h or 5d"),
    }
}

fn zone(text: &str) -> Result<TimeZone, String> {
    let found = TimeZone::get(text).ok().filter(|zone| !zone.is_unknown());
    found.ok_or_else(|| {
        format!("`{text:.100}` is no time zone; write a name like Europe/Berlin or UTC")
    })
}

/// One span of time in which an actor is kept awake, in the zone of the window that opens it.
#[derive(Clone, Debug, PartialEq)]
pub struct OpenSpan {
    /// When the window opens.
    pub start: ZonedDateTime,
    /// When no window is open any more, or `None` if the windows overlap for as far as was looked.
    pub end: Option<ZonedDateTime>,
}

impl Window {
    fn in_zone(&self, time: Timestamp) -> ZonedDateTime {
        time.to_zoned_datetime(self.zone.as_ref().map_or(TimeZone::UTC, |zone| zone.0.clone()))
    }

    /// Returns the start and the end of the window's newest span that includes `time`.
    fn span_at(&self, time: Timestamp) -> Option<(ZonedDateTime, Timestamp)> {
        let start = self.cron.0.find_previous_occurrence(&self.in_zone(time), true).ok()?;
        let end = start.timestamp().checked_add(self.length.0).ok()?;
        (time < end).then_some((start, end))
    }
}

impl Awake {
    /// Returns whether there is any time at which the actor is kept awake.
    pub fn is_ever(&self) -> bool {
        !matches!(self, Self::Windows(windows) if windows.is_empty())
    }

    fn windows(&self) -> &[Window] {
        match self {
            Self::Always => &[],
            Self::Windows(windows) => windows,
        }
    }

    /// Returns when the newest of the windows that are open at `time` began, or `None` if none is
    /// open. For `always`, that is the Unix epoch.
    pub fn opened(&self, time: Timestamp) -> Option<Timestamp> {
        let starts = self.windows().iter().filter_map(|one| Some(one.span_at(time)?.0.timestamp()));
        starts.max().or((*self == Self::Always).then_some(Timestamp::UNIX_EPOCH))
    }

    /// Returns the span that is open at `time`, or else the next one. `always` has none.
    pub fn next_span(&self, time: Timestamp) -> Option<OpenSpan> {
        let open = self.windows().iter().filter_map(|one| Some(one.span_at(time)?.0)).min();
        let next = |one: &Window| one.cron.0.find_next_occurrence(&one.in_zone(time), false).ok();
        let start = open.or_else(|| self.windows().iter().filter_map(next).min())?;
        let mut end = time.max(start.timestamp());
        for _ in 0..MOST_OVERLAPS {
            match self.windows().iter().filter_map(|one| Some(one.span_at(end)?.1)).max() {
                Some(later) => end = later,
                None => {
                    let end = Some(end.to_zoned_datetime(start.time_zone().clone()));
                    return Some(OpenSpan { start, end });
                }
            }
        }
        Some(OpenSpan { start, end: None })
    }
}

/// Formats a time for people, like `Mon 2027-01-04 08:00 CET`.
pub fn clock_time(time: &ZonedDateTime) -> String {
    let format = if time.second() == 0 { "%a %F %H:%M %Z" } else { "%a %F %T %Z" };
    time.strftime(format).to_string()
}

impl fmt::Display for OpenSpan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.end {
            Some(end) => write!(f, "{} to {}", clock_time(&self.start), clock_time(end)),
            None => write!(f, "{}, with no end in sight", clock_time(&self.start)),
        }
    }
}

// `Deserialize` is implemented by hand, because serde's `untagged` loses the cause of an error.
impl<'de> Deserialize<'de> for Awake {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        yaml.deserialize_any(AwakeVisitor)
    }
}

struct AwakeVisitor;

impl<'de> Visitor<'de> for AwakeVisitor {
    type Value = Awake;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("always, or a list of windows")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Awake, E> {
        (text == "always").then_some(Awake::Always).ok_or_else(|| E::custom(FORMS))
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<Awake, E> {
        Err(E::custom(FORMS))
    }

    fn visit_map<A: MapAccess<'de>>(self, _: A) -> Result<Awake, A::Error> {
        Err(A::Error::custom(FORMS))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Awake, A::Error> {
        let windows = std::iter::from_fn(|| list.next_element().transpose());
        let windows: Vec<_> = windows.take(MOST_WINDOWS + 1).collect::<Result<_, _>>()?;
        match windows.len() {
            ..=MOST_WINDOWS => Ok(Awake::Windows(windows)),
            _ => Err(A::Error::custom(format!("write at most {MOST_WINDOWS} windows"))),
        }
    }
}

impl JsonSchema for Awake {
    fn schema_name() -> Cow<'static, str> {
        "Awake".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let window = generator.subschema_for::<Window>();
        json_schema!({"anyOf": [{"const": "always"}, {"type": "array", "items": window}]})
    }
}

#[cfg(test)]
#[path = "awake_tests.rs"]
mod tests;
