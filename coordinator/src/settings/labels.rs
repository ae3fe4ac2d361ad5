//! The labels by which a discovered actor describes itself. Tenants and images write those, so they
//! can set only harmless keys.

use std::collections::BTreeMap;

use rouse_core::ready::ReadyCheck;
use rouse_proto::ActorId;
use serde_json::{Map, Value, json};

use super::{Platform, keys::Keys};

const LONGEST_LABEL: usize = 16 << 10;

/// Labels, with the platform's prefix removed from each key.
pub type Labels = BTreeMap<String, String>;

/// An actor that a platform has, and that no file lists.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Found {
    pub actor: ActorId,
    pub platform: Platform,
    /// What the key of each label starts with on the platform. Messages show it.
    pub prefix: &'static str,
    pub labels: Labels,
    /// The first mistake that has been found in it.
    pub problem: Option<String>,
}

impl Found {
    const KEYS: [&str; 11] = [
        "hosts",
        "port",
        "ready",
        "start_timeout",
        "stop_timeout",
        "hold",
        "idle",
        "sleep",
        "wake_on",
        "passive",
        "needs",
    ];

    pub fn list(text: &str) -> impl Iterator<Item = &str> {
        text.split(',').map(str::trim).filter(|word| !word.is_empty())
    }

    /// Returns the same actor with only this one label.
    pub(super) fn with_only(&self, key: &str, text: &str) -> Self {
        let (actor, platform) = (self.actor.clone(), self.platform.clone());
        Self {
            actor,
            platform,
            prefix: self.prefix,
            labels: [(key.into(), text.into())].into(),
            problem: None,
        }
    }

    pub fn reads(&self, key: &str) -> bool {
        Self::KEYS.contains(&key) && (key != "needs" || self.platform.is_local())
    }

    pub(super) fn keys(&self) -> Result<Keys, String> {
        let mut all = Map::new();
        for (key, text) in self.labels.iter().filter(|(key, _)| self.reads(key)) {
            let explain = |fix: &dyn ToString| format!("{}{key}: {}", self.prefix, fix.to_string());
            let value = match (key.as_str(), text.trim()) {
                _ if text.len() > LONGEST_LABEL => return Err(explain(&"it is over 16 KiB")),
                ("hosts" | "needs", text) => json!(Self::list(text).collect::<Vec<_>>()),
                ("port", text) => match text.parse::<u16>() {
                    Ok(port @ 1..) => json!(port),
                    _ => return Err(explain(&"write a whole number from 1 to 65535")),
                },
                ("passive", text) => serde_json::from_str(text).map_err(|error| {
                    explain(&format!("write a list of rules as JSON ({error})"))
                })?,
                (_, text) => json!(text),
            };
            let alone: Keys =
                serde_json::from_value(json!({key: value})).map_err(|fix| explain(&fix))?;
            if let Some(ReadyCheck::Exec(_)) = alone.ready.map(|ready| ready.0) {
                return Err(explain(
                    &"a label cannot run a command; write tcp, http or http:/PATH",
                ));
            }
            all.insert(key.clone(), value);
        }
        serde_json::from_value(Value::Object(all)).map_err(|error| error.to_string())
    }
}
