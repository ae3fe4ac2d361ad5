//! From bytes to typed keys, with errors that say where and what to write.

use std::{collections::BTreeMap, fmt, fs, io::Read, path::Path};

use anyhow::{Context, ensure};
use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, Visitor},
};
use serde_path_to_error::{Segment, Track};
use serde_saphyr::{Error, MessageFormatter, Options, Spanned, UserMessageFormatter};

use super::{
    Problem, Source,
    keys::{Keys, Words},
};

pub const LARGEST_FILE: u64 = 16 << 20;

/// Flags, with `_` for `-`.
pub type Section = BTreeMap<String, Words>;

/// Rouse's settings.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "keys such as `actors:`")]
#[schemars(title = "rouse.yaml")]
pub struct File {
    /// Any flag of `rouse envoy-config`, with _ for -.
    pub gateway: Option<Section>,
    /// Any flag of `rouse serve`, with _ for -.
    pub coordinator: Option<Section>,
    /// Keys for every actor that does not have its own.
    pub defaults: Option<Keys>,
    /// Each under NAME or SPACE/NAME. With {name} as the name, it is a family.
    pub actors: Option<BTreeMap<String, Option<Keys>>>,
}

pub fn read_text(path: &Path, most: u64) -> anyhow::Result<String> {
    let (mut bytes, name) = (Vec::new(), path.display());
    fs::File::open(path)
        .and_then(|file| file.take(most + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= most, "{name} is over {}", size(most));
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed && !text.contains('\0'), "{name} is not UTF-8; save it as that");
    Ok(text.into_owned())
}

fn size(bytes: u64) -> String {
    if bytes >= 1 << 20 { format!("{} MiB", bytes >> 20) } else { format!("{} KiB", bytes >> 10) }
}

/// Enough for 10,000 actors that each use every key.
fn options() -> Options {
    let budget = serde_saphyr::budget! {
        max_events: 2_000_000,
        max_nodes: 1_000_000,
        max_depth: 16,
        max_merge_keys: 50_000,
        enforce_alias_anchor_ratio: false,
    };
    serde_saphyr::options! { budget: budget, with_snippet: false }
}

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

fn describe(error: &Error, line: &str) -> String {
    let said = UserMessageFormatter.format_message(error);
    match (error, bare_placeholder(line)) {
        (Error::SerdeUnknownField { field, expected, .. }, _) => unknown_key(field, expected),
        _ if error.budget_breach().is_some() => {
            format!("the file nests too deeply, or expands to too much ({said})")
        }
        (Error::Message { .. } | Error::DuplicateMappingKey { .. }, _) => said.into_owned(),
        // The line's spacing is at fault then, whatever placeholder it has.
        _ if said.contains("tabs") => said.into_owned(),
        _ if line.contains('\u{a0}') => "replace the no-break space with an ordinary one".into(),
        (_, Some(mark)) => format!("put quotes around the text with {mark} in it, like \"{mark}\""),
        (Error::Unexpected { expected, .. }, _) => format!("write {}", in_plain_words(expected)),
        _ if said.contains("u16") => "write a whole number from 1 to 65535".into(),
        _ if said.contains("u32") => "write a whole number, 1 or more".into(),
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

/// YAML reads a brace as the start of a map, and a star as an alias.
fn bare_placeholder(line: &str) -> Option<&'static str> {
    let outside_quotes = || line.split(['"', '\'']).step_by(2);
    ["{name}", "{port}", "{space}", "*."]
        .into_iter()
        .find(|mark| outside_quotes().any(|text| text.contains(mark)))
}

pub fn unknown_key(key: &str, known: &[impl AsRef<str>]) -> String {
    let likeness = |known: &&str| (strsim::jaro_winkler(&key.to_lowercase(), known) * 1e3) as u32;
    let nearest = known.iter().map(AsRef::as_ref).max_by_key(likeness).unwrap_or_default();
    format!("there is no key `{key}`; the nearest is `{nearest}`")
}

/// That of the last of these nested keys that is there.
pub fn line_of(text: &str, keys: &[String]) -> u64 {
    let mut line = 1;
    let _ = serde_saphyr::with_deserializer_from_str_with_options(text, options(), |yaml| {
        Search { keys, line: &mut line }.deserialize(yaml)
    });
    line
}

struct Search<'a> {
    keys: &'a [String],
    line: &'a mut u64,
}

impl<'de> DeserializeSeed<'de> for Search<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<(), D::Error> {
        yaml.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("keys")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Some((wanted, keys)) = self.keys.split_first() else { return Ok(()) };
        while let Some(key) = map.next_key::<Spanned<String>>()? {
            if key.value == *wanted {
                *self.line = key.referenced.line();
                return map.next_value_seed(Search { keys, line: self.line });
            }
            map.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}
