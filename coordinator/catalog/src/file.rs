//! This module reads `rouse.yaml` into typed keys for `Settings`. It rewrites the YAML parser's
//! errors so that each says where the mistake is and what to write instead.

use std::{
    collections::BTreeMap,
    fmt, fs,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, ensure};
use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, Visitor},
};
use serde_path_to_error::{Segment, Track};
use serde_saphyr::{Error, MessageFormatter, Options, Spanned, UserMessageFormatter};

use super::{Problem, Source, actor::ActorKeys, key_types::Words};

/// The largest settings file, in bytes.
pub const LARGEST_FILE: u64 = 16 << 20;

/// The `gateway` or `coordinator` section of the file: the values of flags, by each flag's name
/// with `_` for `-`.
pub type Section = BTreeMap<String, Words>;

/// Rouse's settings.
#[derive(Default, JsonSchema)]
#[schemars(title = "rouse.yaml", deny_unknown_fields, extend("patternProperties" = {"^x-": {}}))]
pub struct File {
    /// Any flag of `rouse envoy-config`, with _ for -.
    pub gateway: Option<Section>,
    /// Any flag of `rouse serve`, with _ for -.
    pub coordinator: Option<Section>,
    /// Keys for every actor that does not have its own.
    pub defaults: Option<ActorKeys>,
    /// The actors, each under NAME or SPACE/NAME. An entry with {name} as its name is a family.
    pub actors: Option<BTreeMap<String, Option<ActorKeys>>>,
}

// `Deserialize` is implemented by hand, to pass over the keys that start with `x-`. They hold
// anchors for the rest of the file.
impl<'de> Deserialize<'de> for File {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        yaml.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for File {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("keys such as `actors:`")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        const KEYS: &[&str] = &["gateway", "coordinator", "defaults", "actors"];
        while let Some(key) = map.next_key::<String>()? {
            match key.as_str() {
                "gateway" => self.gateway = map.next_value()?,
                "coordinator" => self.coordinator = map.next_value()?,
                "defaults" => self.defaults = map.next_value()?,
                "actors" => self.actors = map.next_value()?,
                _ if key.starts_with("x-") => _ = map.next_value::<IgnoredAny>()?,
                _ => return Err(serde::de::Error::unknown_field(&key, KEYS)),
            }
        }
        Ok(self)
    }
}

/// Reads a UTF-8 file of at most `most` bytes, and drops any byte order mark.
pub fn read_text(path: &Path, most: u64) -> anyhow::Result<String> {
    read_opened(fs::File::open(path), path, most)
}

/// Reads a file as [`read_text`] does, for a caller that has opened `path` in its own way.
pub fn read_opened(file: io::Result<fs::File>, path: &Path, most: u64) -> anyhow::Result<String> {
    let (mut bytes, name) = (Vec::new(), path.display());
    file.and_then(|file| file.take(most + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= most, "{name} is over {}", size(most));
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed && !text.contains('\0'), "{name} is not UTF-8; save it as that");
    Ok(text.into_owned())
}

fn size(bytes: u64) -> String {
    if bytes >= 1 << 20 { format!("{} MiB", bytes >> 20) } else { format!("{} KiB", bytes >> 10) }
}

/// Returns the parser's options. Their limits leave room for 10,000 actors that each use every key.
pub fn options() -> Options {
    let budget = serde_saphyr::budget! {
        max_events: 2_000_000,
        max_nodes: 1_000_000,
        max_depth: 16,
        max_merge_keys: 50_000,
        enforce_alias_anchor_ratio: false,
    };
    serde_saphyr::options! { budget: budget, with_snippet: false }
}

/// Parses the file's text into keys, without checking the keys against each other.
pub fn parse(source: &Source) -> anyhow::Result<File> {
    let mut track = Track::new();
    let parsed =
        serde_saphyr::with_deserializer_from_str_with_options(&source.text, options(), |yaml| {
            Option::<File>::deserialize(serde_path_to_error::Deserializer::new(yaml, &mut track))
        });
    let error = match parsed {
        Ok(Some(file)) => return Ok(file),
        Ok(None) => {
            let problem = Problem::new(&[], "it is empty; the least is `actors: {}`");
            return Err(source.explain_at(1, problem));
        }
        Err(error) => error,
    };
    let key = |segment: &Segment| match segment {
        Segment::Map { key } => Some(key.clone()),
        _ => None,
    };
    let keys: Vec<_> = track.path().iter().filter_map(key).collect();
    let line = error.location().map_or_else(|| line_of(&source.text, &keys), |at| at.line());
    let written = source.text.lines().nth(line.saturating_sub(1) as usize).unwrap_or_default();
    Err(source.explain_at(line, Problem { keys, fix: describe(error.original_error(), written) }))
}

/// Turns a parser's error into advice. `line` is the text of the line that the error points at.
fn describe(error: &Error, line: &str) -> String {
    let said = UserMessageFormatter.format_message(error);
    match (error, bare_placeholder(line)) {
        (Error::SerdeUnknownField { field, expected, .. }, _) => unknown_key(field, expected),
        _ if error.budget_breach().is_some() => {
            format!("the file nests too deeply, or expands to too much ({said})")
        }
        (Error::Message { .. } | Error::DuplicateMappingKey { .. }, _) => said.into_owned(),
        // If the error is about tabs, the line's spacing is at fault, whatever placeholder it has.
        _ if said.contains("tabs") => said.into_owned(),
        _ if line.contains('\u{a0}') => "replace the no-break space with an ordinary one".into(),
        (_, Some(mark)) => format!("put quotes around the text with {mark} in it, like \"{mark}\""),
        (Error::Unexpected { expected, .. }, _) => format!("write {}", in_plain_words(expected)),
        _ if line.trim_start().starts_with('-') && !line.trim_start().starts_with("- ") => {
            format!("{said}; {}", crate::shell::FOLDED_FORM)
        }
        _ => said.into_owned(),
    }
}

fn in_plain_words(event: &str) -> &str {
    match event {
        _ if event.contains("mapping") => "keys with their values here, like `key: value`",
        _ if event.contains("sequence") => "a list here, like `[a, b]`",
        _ if event.contains("scalar") => "one value here, and no list or keys",
        _ => event,
    }
}

/// Returns a placeholder or wildcard that the line has outside quotes. Such text needs quotes,
/// since YAML reads a brace as the start of a map, and a star as an alias.
fn bare_placeholder(line: &str) -> Option<&'static str> {
    let outside_quotes = || line.split(['"', '\'']).step_by(2);
    ["{name}", "{port}", "{pid}", "{space}", "*.", "*/", "* *"]
        .into_iter()
        .find(|mark| outside_quotes().any(|text| text.contains(mark)))
}

/// Keys of llama-swap, process-compose, Compose and Kubernetes' CronJob, each with the key that does
/// its work here.
const FOREIGN_KEYS: [(&str, &str); 18] = [
    ("models", "actors"),
    ("processes", "actors"),
    ("services", "actors"),
    ("cmd", "command"),
    ("cmdStop", "stop"),
    ("shutdown", "stop"),
    ("stop_grace_period", "stop_timeout"),
    ("ttl", "idle"),
    ("proxy", "port"),
    ("aliases", "hosts"),
    ("checkEndpoint", "ready"),
    ("readiness_probe", "ready"),
    ("depends_on", "needs"),
    ("environment", "env"),
    ("working_dir", "dir"),
    ("schedule", "cron"),
    ("timezone", "zone"),
    ("timeZone", "zone"),
];

/// Returns the message for an unknown key, which suggests the most similar of the `known` keys.
pub fn unknown_key(key: &str, known: &[impl AsRef<str>]) -> String {
    let is_known = |own: &str| known.iter().any(|known| known.as_ref() == own);
    if let Some((_, own)) = FOREIGN_KEYS.iter().find(|(other, own)| *other == key && is_known(own))
    {
        return format!("there is no key `{key}`; Rouse's key for that is `{own}`");
    }
    let likeness = |known: &&str| (strsim::jaro_winkler(&key.to_lowercase(), known) * 1e3) as u32;
    let nearest = known.iter().map(AsRef::as_ref).max_by_key(likeness).unwrap_or_default();
    format!("there is no key `{key}`; the nearest is `{nearest}`")
}

/// Returns the line number of the innermost of these nested keys that the text has, or 1 if it has
/// none of them.
pub fn line_of(text: &str, keys: &[String]) -> u64 {
    let mut line = 1;
    let _ = serde_saphyr::with_deserializer_from_str_with_options(text, options(), |yaml| {
        LineSearch { keys, line: &mut line }.deserialize(yaml)
    });
    line
}

/// A visitor that follows nested keys down a document, and writes the line of each one that it
/// finds to `line`.
struct LineSearch<'a> {
    keys: &'a [String],
    line: &'a mut u64,
}

impl<'de> DeserializeSeed<'de> for LineSearch<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<(), D::Error> {
        yaml.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for LineSearch<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("keys")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Some((wanted, keys)) = self.keys.split_first() else { return Ok(()) };
        while let Some(key) = map.next_key::<Spanned<String>>()? {
            if key.value == *wanted {
                *self.line = key.referenced.line();
                return map.next_value_seed(LineSearch { keys, line: self.line });
            }
            map.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}
