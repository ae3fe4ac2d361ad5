//! This module defines [`Discovered`], which is what a `Discovery` reports for each actor, and
//! parses its labels into keys. Tenants and images write labels, so a label can set only the
//! harmless keys in `LABEL_KEYS`.

use std::collections::BTreeMap;

use rouse_core::ReadyCheck;
use rouse_proto::ActorId;
use serde_json::{Map, Value, json};

use super::{ActorKeys, Platform};

/// The keys that a label or an annotation may set. Tenants and images write those, so no label may
/// run a command or reach another actor. `ready` and `busy` are checked for that.
pub const LABEL_KEYS: [&str; 17] = [
    "hosts",
    "port",
    "ready",
    "start_timeout",
    "stop_timeout",
    "hold",
    "idle",
    "sleep",
    "quiet_connections",
    "busy",
    "busy_if",
    "awake",
    "wake_on",
    "passive",
    "needs",
    "group",
    "max_awake",
];

/// The longest value of a label, in bytes.
const LONGEST_LABEL: usize = 16 << 10;

/// An actor's labels or annotations, with the platform's prefix removed from each key.
pub type ActorLabels = BTreeMap<String, String>;

/// An actor that a platform has, and that no file lists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Discovered {
    /// The id that the actor asks for. The file or an earlier discovered actor may have taken it.
    pub actor: ActorId,
    /// What runs the actor, which is `Platform::Default` if the discovering backend runs it.
    pub platform: Platform,
    /// The prefix that each label's key has on the platform, such as `rouse.`. Messages show it.
    pub prefix: &'static str,
    /// The actor's labels, with the prefix removed from each key.
    pub labels: ActorLabels,
    /// Whether a gateway may lead to the actor only by the hosts in its `hosts` label.
    pub is_private: bool,
    /// The first mistake that has been found in the actor's setup, if there is one.
    pub problem: Option<String>,
}

impl Discovered {
    /// Splits a comma-separated list into its entries, which are trimmed and never empty.
    pub fn list(text: &str) -> impl Iterator<Item = &str> {
        text.split(',').map(str::trim).filter(|word| !word.is_empty())
    }

    /// Returns the same actor with only this one label, and with any other that it depends on.
    pub(crate) fn with_only(&self, key: &str, text: &str) -> Self {
        let (actor, platform) = (self.actor.clone(), self.platform.clone());
        let needed = match key {
            "max_awake" => self.labels.get_key_value("group"),
            "busy_if" => self.labels.get_key_value("busy"),
            _ => None,
        };
        let labels = needed.map(|(key, value)| (key.clone(), value.clone()));
        let labels = labels.into_iter().chain([(key.into(), text.into())]).collect();
        Self {
            actor,
            platform,
            prefix: self.prefix,
            labels,
            is_private: self.is_private,
            problem: None,
        }
    }

    /// Returns whether Rouse reads the label with this key. `group` and `max_awake` are read only
    /// for a container.
    pub fn reads(&self, key: &str) -> bool {
        let is_for_containers = ["group", "max_awake"].contains(&key);
        LABEL_KEYS.contains(&key) && (!is_for_containers || self.platform.is_local())
    }

    /// Parses the labels that Rouse reads into keys. The error names the first bad label.
    pub(crate) fn keys(&self) -> Result<ActorKeys, String> {
        let mut all = Map::new();
        if self.is_private {
            all.insert("hosts".into(), json!([]));
        }
        for (key, text) in self.labels.iter().filter(|(key, _)| self.reads(key)) {
            let explain = |fix: &dyn ToString| format!("{}{key}: {}", self.prefix, fix.to_string());
            let value = match (key.as_str(), text.trim()) {
                _ if text.len() > LONGEST_LABEL => return Err(explain(&"it is over 16 KiB")),
                ("hosts" | "needs", text) => json!(Self::list(text).collect::<Vec<_>>()),
                ("max_awake", _) if !self.labels.contains_key("group") => {
                    return Err(explain(&"give the containers that share it the same rouse.group"));
                }
                ("passive", text) => serde_json::from_str(text).map_err(|error| {
                    explain(&format!("write a list of rules as JSON ({error})"))
                })?,
                ("awake", text) if text != "always" => serde_json::from_str(text).map_err(|_| {
                    explain(&r#"write always, or JSON like [{"cron": "0 8 * * 1-5", "for": "10h"}]"#)
                })?,
                (_, text) => json!(text),
            };
            let alone: ActorKeys =
                serde_json::from_value(json!({key: value})).map_err(|fix| explain(&fix))?;
            if alone.has_busy_command() {
                return Err(explain(&"a label cannot run a command; write http:/PATH or none"));
            }
            if let Some(ReadyCheck::Exec(_)) = alone.ready.map(|ready| ready.0) {
                let fix = "a label cannot run a command; write tcp, http or http:/PATH";
                return Err(explain(&fix));
            }
            all.insert(key.clone(), value);
        }
        serde_json::from_value(Value::Object(all)).map_err(|error| error.to_string())
    }
}
