//! This module defines the types of the values in `ActorKeys`. Each type checks its value as it is
//! deserialized, so that an error points at the right line of the file.
//!
//! A doc comment on a type that derives `JsonSchema` becomes a description in the schema, so the
//! wrapper types here have plain comments.

use std::{borrow::Cow, fmt, net::SocketAddr, num::NonZero, str::FromStr, time::Duration};

use rouse_core::{Idle, ReadyCheck};
use rouse_proto::v1::PassiveRule;
use rouse_system::SignalName;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};

use serde_saphyr::Spanned;

use crate::values;

/// The longest `hold`. Envoy closes a stream that has been quiet for an hour beyond `--max-hold`.
const LONGEST_HOLD: Duration = Duration::from_secs(3600);

/// How an actor is put to sleep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Sleep")]
pub enum SleepMode {
    /// End the actor's program or container. This is the default.
    #[default]
    Stop,
    /// Freeze the actor in memory.
    Pause,
}

/// Which requests wake an actor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WakeOn {
    /// Any request wakes the actor. This is the default.
    #[default]
    Request,
    /// Only a page load or a submitted form wakes the actor.
    Navigation,
    /// No request wakes the actor, which keeps it down for maintenance until `rouse wake`.
    Never,
}

/// What a WebSocket or a TCP connection means while no data passes through it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum QuietConnections {
    /// An open connection keeps the actor awake. This is the default.
    #[default]
    KeepAwake,
    /// An open connection keeps the actor awake only when data passes.
    Sleep,
}

/// Whose socket may listen on a program's port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Listener {
    /// One of the program's own processes, or a container engine's port forwarder. This is the
    /// default.
    #[default]
    Own,
    /// Any process. Rouse does not ask who listens.
    Any,
}

/// Declares a newtype that is written as a string, and is parsed and checked by `$parse`.
macro_rules! parsed {
    ($name:ident($inner:ty), $parse:expr) => {
        #[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
        #[serde(try_from = "String")]
        #[schemars(with = "String", inline)]
        pub struct $name(pub $inner);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                $parse(&text).map(Self).map_err(|fix| fix.to_string())
            }
        }
    };
}
pub(crate) use parsed;

parsed!(Time(Duration), values::duration);
parsed!(Listen(SocketAddr), values::listen_address);
parsed!(Hold(Duration), hold);
parsed!(IdleTime(Idle), values::idle);
parsed!(Ready(ReadyCheck), values::actor_ready_check);
parsed!(StopSignal(SignalName), SignalName::from_str);

/// Reads a port's number, with or without quotes.
pub fn port<'de, D: Deserializer<'de>>(yaml: D) -> Result<Option<NonZero<u16>>, D::Error> {
    number(yaml, "write a whole number from 1 to 65535")
}

/// Reads a number above zero, with or without quotes.
pub fn count<'de, D: Deserializer<'de>>(yaml: D) -> Result<Option<NonZero<u32>>, D::Error> {
    number(yaml, "write a whole number, 1 or more")
}

/// Reads a number that may be zero, with or without quotes.
pub fn count_or_zero<'de, D: Deserializer<'de>>(yaml: D) -> Result<Option<u32>, D::Error> {
    number(yaml, "write a whole number")
}

fn number<'de, D: Deserializer<'de>, T: FromStr>(
    yaml: D,
    fix: &str,
) -> Result<Option<T>, D::Error> {
    let parse = |words| match words {
        Words::One(text) => text.trim().parse().ok(),
        Words::List(_) => None,
    };
    let words = Option::<Words>::deserialize(yaml)?;
    words.map(|words| parse(words).ok_or_else(|| serde::de::Error::custom(fix))).transpose()
}

/// Reads a folder's path. YAML takes a lone `~` for no value, but here it means the home folder.
pub fn folder<'de, D: Deserializer<'de>>(yaml: D) -> Result<Option<String>, D::Error> {
    let path = Spanned::<Option<String>>::deserialize(yaml)?;
    Ok(path.value.or_else(|| (path.defined.span().len() == 1).then(|| "~".into())))
}

fn hold(text: &str) -> Result<Duration, String> {
    let time = values::duration_or_zero(text)?;
    (time <= LONGEST_HOLD).then_some(time).ok_or("write an hour or less".into())
}

// `Passive` is one checked rule of the `passive` key, in the form that is sent to the filter.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Rule")]
#[schemars(with = "Rule", inline)]
pub struct Passive(pub PassiveRule);

/// A rule for passive requests. A request must match every part that is given.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a rule like `{ path: /healthz }`")]
struct Rule {
    /// The request's method, like GET.
    method: Option<String>,
    /// The request's exact path.
    path: Option<String>,
    /// A path that the request's path is, or is beneath.
    prefix: Option<String>,
    /// The name of a header that the request has.
    header: Option<String>,
    /// Text that the value of `header` contains, in upper or lower case.
    contains: Option<String>,
    /// The status of the answer while the actor sleeps.
    #[serde(default, deserialize_with = "count_or_zero")]
    #[schemars(with = "Option<Number>")]
    asleep: Option<u32>,
}

impl TryFrom<Rule> for Passive {
    type Error = &'static str;

    fn try_from(rule: Rule) -> Result<Self, Self::Error> {
        let Rule { method, path, prefix, header, contains, asleep } = rule;
        let is_path = |path: &String| path.starts_with('/') && !path.contains(['?', '#']);
        let name = header.as_deref().map(rouse_proto::header_name);
        let is_empty = [&method, &path, &prefix, &header].iter().all(|part| part.is_none());
        let is_bad_method = method.as_ref().is_some_and(|one| one.parse::<http::Method>().is_err());
        let is_bad_status = asleep.is_some_and(|status| !(200..600).contains(&status));
        let fixes = [
            (is_empty, "give the rule a method, path, prefix or header"),
            (is_bad_method, "write one method, like GET"),
            (!path.iter().chain(&prefix).all(is_path), "write a path like /healthz, with no query"),
            (name == Some(None), "write a header name other than host, like user-agent"),
            (contains.is_some() && header.is_none(), "`contains` needs a `header`"),
            (is_bad_status, "write a status from 200 to 599 for `asleep`"),
        ];
        if let Some((_, fix)) = fixes.into_iter().find(|(is_wrong, _)| *is_wrong) {
            return Err(fix);
        }
        Ok(Self(PassiveRule {
            method: method.unwrap_or_default().to_ascii_uppercase(),
            path: path.unwrap_or_default(),
            prefix: prefix.unwrap_or_default(),
            header: name.flatten().unwrap_or_default(),
            contains: contains.unwrap_or_default(),
            asleep: asleep.unwrap_or(0),
        }))
    }
}

/// A key's value that may be written as one scalar or as a list. Numbers and booleans become text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Words {
    /// A single scalar. As a command, it runs under `sh -c`.
    One(String),
    /// A list. As a command, it is a program and its arguments, which run with no shell.
    List(Vec<String>),
}

impl Words {
    /// Returns the values as a slice, which has one element for a single scalar.
    pub fn all(&self) -> &[String] {
        match self {
            Self::One(word) => std::slice::from_ref(word),
            Self::List(words) => words,
        }
    }
}

// `Deserialize` is implemented by hand, because serde's `untagged` loses the line of an error, and
// the text of a number in a list.
impl<'de> Deserialize<'de> for Words {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        yaml.deserialize_any(WordsVisitor)
    }
}

struct WordsVisitor;

macro_rules! visit_as_text {
    ($($method:ident($kind:ty)),*) => {
        $(fn $method<E>(self, value: $kind) -> Result<Words, E> {
            Ok(Words::One(value.to_string()))
        })*
    };
}

impl<'de> Visitor<'de> for WordsVisitor {
    type Value = Words;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value or a list")
    }

    visit_as_text!(
        visit_str(&str),
        visit_bool(bool),
        visit_u64(u64),
        visit_i64(i64),
        visit_f64(f64)
    );

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Words, A::Error> {
        let words = std::iter::from_fn(|| list.next_element().transpose());
        words.collect::<Result<_, _>>().map(Words::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, _: A) -> Result<Words, A::Error> {
        let fix = "write a value or a list; put quotes around text that starts with {";
        Err(serde::de::Error::custom(fix))
    }
}

// `Scalar` exists only for the schema, where it stands for a string, a number or a boolean.
#[derive(JsonSchema)]
#[schemars(inline, extend("type" = ["string", "number", "boolean"]))]
pub struct Scalar;

// `Number` exists only for the schema, where it stands for a whole number with or without quotes.
#[derive(JsonSchema)]
#[schemars(inline, extend("type" = ["integer", "string"], "minimum" = 0, "pattern" = "^[0-9]+$"))]
pub struct Number;

impl JsonSchema for Words {
    fn schema_name() -> Cow<'static, str> {
        "Words".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let one = generator.subschema_for::<Scalar>();
        json_schema!({"anyOf": [one, {"type": "array", "items": one}]})
    }
}
