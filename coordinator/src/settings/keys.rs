//! An actor's keys as they are written. The comments on them go into the JSON Schema.

use std::{borrow::Cow, collections::BTreeMap, fmt, net::SocketAddr, num::NonZero, time::Duration};

use rouse_core::{ready::ReadyCheck, sleep::Idle};
use rouse_proto::v1::PassiveRule;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};

use crate::values;

/// Envoy closes a stream that has been quiet for an hour beyond `--max-hold`.
const LONGEST_HOLD: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an actor's keys, such as `command:`")]
pub struct Keys {
    /// A string runs under `sh -c`, and a list as it is. {port} and {name} are filled in.
    pub command: Option<Words>,
    /// The name of a Docker container that exists already. {name} is filled in.
    pub container: Option<String>,
    /// The URL of an HTTP backend that runs it.
    pub backend: Option<String>,
    /// Exact names, patterns with {name}, "*.suffix" or "*". Default: NAME[.SPACE].localhost.
    pub hosts: Option<Words>,
    /// The port that it listens on. Default: a free one, or a container's only exposed one.
    pub port: Option<NonZero<u16>>,
    /// An address at which a TCP connection wakes it and is passed on. A change needs a restart.
    pub tcp: Option<Listen>,
    /// Where its commands run. Default: this file's folder.
    pub dir: Option<String>,
    /// Variables for its commands.
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub env: Option<BTreeMap<String, String>>,
    /// The names that a family has. Default: any.
    pub names: Option<Words>,
    /// tcp (the default), http, http:/PATH, none or exec:COMMAND.
    pub ready: Option<Ready>,
    /// How long it may take to become ready. Default: 5m.
    pub start_timeout: Option<Time>,
    /// After this, TERM becomes KILL. Default: 10s.
    pub stop_timeout: Option<Time>,
    /// How long a request waits for it. Default: 60s.
    pub hold: Option<Hold>,
    /// It sleeps after this long unused: 2s or more, or never. Default: 15m.
    pub idle: Option<IdleTime>,
    pub sleep: Option<Sleep>,
    /// A command. While it exits 0, the actor stays awake.
    pub busy: Option<Words>,
    /// Actors that are made ready first, and stay awake while this one is.
    pub needs: Option<Words>,
    /// How many of its family or group may be awake at once. Default: 100 for a family.
    pub max_awake: Option<NonZero<u32>>,
    /// Actors with the same group share max_awake.
    pub group: Option<String>,
    pub wake_on: Option<WakeOn>,
    /// Requests that neither wake it nor keep it awake.
    pub passive: Option<Vec<Passive>>,
    /// true (the default), false, or an HTML file.
    #[schemars(with = "Option<Scalar>")]
    pub waiting_page: Option<Words>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Sleep {
    /// End it. The default.
    #[default]
    Stop,
    /// Freeze it in memory.
    Pause,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WakeOn {
    /// Any request wakes it. The default.
    #[default]
    Request,
    /// Only a page load or a submitted form wakes the actor.
    Navigation,
}

/// Declares a value that is written as text.
macro_rules! parsed {
    ($name:ident($inner:ty), $parse:expr) => {
        #[derive(Clone, Debug, Deserialize, JsonSchema)]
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

parsed!(Time(Duration), values::duration);
parsed!(Listen(SocketAddr), values::listen_address);
parsed!(Hold(Duration), hold);
parsed!(IdleTime(Idle), values::idle);
parsed!(Ready(ReadyCheck), values::actor_ready_check);

fn hold(text: &str) -> Result<Duration, String> {
    let time = values::duration_or_zero(text)?;
    (time <= LONGEST_HOLD).then_some(time).ok_or("write an hour or less".into())
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Rule")]
#[schemars(with = "Rule", inline)]
pub struct Passive(pub PassiveRule);

/// All that is given must match.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a rule like `{ path: /healthz }`")]
struct Rule {
    method: Option<String>,
    /// Exactly this path.
    path: Option<String>,
    /// This path, or any beneath it.
    prefix: Option<String>,
    /// The name of a header that is there.
    header: Option<String>,
    /// Text in that header, in any case.
    contains: Option<String>,
    /// The status of the answer while the actor sleeps.
    asleep: Option<u16>,
}

impl TryFrom<Rule> for Passive {
    type Error = &'static str;

    fn try_from(rule: Rule) -> Result<Self, Self::Error> {
        let Rule { method, path, prefix, header, contains, asleep } = rule;
        let is_path = |path: &String| path.starts_with('/') && !path.contains(['?', '#']);
        let name = header.as_deref().map(rouse_proto::header_name);
        let fixes = [
            (
                [&method, &path, &prefix, &header].iter().all(|part| part.is_none()),
                "give the rule a method, path, prefix or header",
            ),
            (
                method.as_ref().is_some_and(|method| method.parse::<http::Method>().is_err()),
                "write one method, like GET",
            ),
            (!path.iter().chain(&prefix).all(is_path), "write a path like /healthz, with no query"),
            (name == Some(None), "write a header name other than host, like user-agent"),
            (contains.is_some() && header.is_none(), "`contains` needs a `header`"),
            (
                asleep.is_some_and(|status| !(200..600).contains(&status)),
                "write a status from 200 to 599 for `asleep`",
            ),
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
            asleep: asleep.unwrap_or(0).into(),
        }))
    }
}

/// One value, or a list of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Words {
    One(String),
    List(Vec<String>),
}

impl Words {
    pub fn all(&self) -> &[String] {
        match self {
            Self::One(word) => std::slice::from_ref(word),
            Self::List(words) => words,
        }
    }
}

// By hand, because `untagged` loses the line, and the text of a number in a list.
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
        std::iter::from_fn(|| list.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Words::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, _: A) -> Result<Words, A::Error> {
        Err(serde::de::Error::custom(
            "write a value or a list; put quotes around text that starts with {",
        ))
    }
}

#[derive(JsonSchema)]
#[schemars(inline, extend("type" = ["string", "number", "boolean"]))]
struct Scalar;

impl JsonSchema for Words {
    fn schema_name() -> Cow<'static, str> {
        "Words".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let one = generator.subschema_for::<Scalar>();
        json_schema!({"anyOf": [one, {"type": "array", "items": one}]})
    }
}
