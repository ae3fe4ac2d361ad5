//! This module joins the `gateway` and `coordinator` sections of `rouse.yaml` to the typed config
//! of their commands, `rouse envoy-config` and `rouse serve`. `rouse run`, `rouse check` and the
//! reloader read or check the sections through it too.
//!
//! Each key becomes the default value of the flag with its name. A flag therefore wins over a
//! variable, and a variable over the file, and all three go through the same parser.

use std::ffi::OsString;

use anyhow::bail;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, ValueHint};
use rouse_catalog::{Problem, Section, Settings, Words, expand_home, unknown_key};
use rouse_gateway::GatewayConfig;
use serde_json::{Map, Value, json};

use super::serve::CoordinatorConfig;

/// The settings that others depend on, each with the settings that mean nothing without it. Clap's
/// own `requires` overlooks default values, and so would overlook the file.
const COMPANIONS: &[(&str, &[&str])] = &[
    ("backend_cert", &["backend_key"]),
    ("connect_listen", &["substrate_connect_port"]),
    ("coordinator_ca", &["coordinator_cert", "coordinator_server_name"]),
    ("coordinator_cert", &["coordinator_key"]),
    ("tls_cert", &["tls_client_ca", "tls_key"]),
    ("tls_client_ca", &["tls_client_uri"]),
    ("upstream_ca", &["upstream_cert", "upstream_uri_prefix"]),
    ("upstream_cert", &["upstream_key"]),
    ("valkey", &["valkey_ca", "valkey_cert", "valkey_server_name"]),
    ("valkey_cert", &["valkey_key"]),
];

/// A section of `rouse.yaml` whose keys are the flags of a command.
#[derive(Clone, Copy)]
pub enum ConfigSection {
    /// The `gateway` section, with the flags of `rouse envoy-config`.
    Gateway,
    /// The `coordinator` section, with the flags of `rouse serve`.
    Coordinator,
}

impl ConfigSection {
    /// Both sections, for code that checks or describes the whole file.
    pub const ALL: [Self; 2] = [Self::Gateway, Self::Coordinator];

    /// Returns the section's top-level key in the file.
    pub fn key(self) -> &'static str {
        match self {
            Self::Gateway => "gateway",
            Self::Coordinator => "coordinator",
        }
    }

    fn flags(self) -> Command {
        match self {
            Self::Gateway => GatewayConfig::augment_args(Command::new("envoy-config")),
            Self::Coordinator => CoordinatorConfig::augment_args(Command::new("serve")),
        }
    }

    /// Returns the keys and values that a file has in this section.
    pub fn section(self, settings: &Settings) -> &Section {
        match self {
            Self::Gateway => &settings.gateway,
            Self::Coordinator => &settings.coordinator,
        }
    }

    /// Makes the section's keys the defaults of a command's flags. Each value is checked by itself,
    /// so that an error can name its line.
    pub fn with_defaults(
        self,
        mut command: Command,
        settings: &Settings,
    ) -> anyhow::Result<Command> {
        for (key, value) in self.section(settings) {
            let explain = |fix| settings.source.explain(Problem::new(&[self.key(), key], fix));
            let values = checked_values(&command, key, value, settings).map_err(explain)?;
            if !values.is_empty() {
                command =
                    command.mut_arg(key, |arg| arg.default_values(values).hide_default_value(true));
            }
        }
        Ok(command)
    }

    /// Returns the typed config that the file and the variables give, with no flag.
    pub fn read<Config: clap::FromArgMatches>(self, settings: &Settings) -> anyhow::Result<Config> {
        let explain = |fix| settings.source.explain(Problem::new(&[self.key()], fix));
        let matches = self.with_defaults(self.flags(), settings)?.try_get_matches_from([""]);
        let matches = matches.map_err(|error| explain(summarize(&error)))?;
        check_companions(&matches).map_err(|error| explain(error.to_string()))?;
        Ok(Config::from_arg_matches(&matches)?)
    }

    /// Checks that each of the section's keys is known and has a valid value. A key's companion is
    /// not required here, since a flag may give it.
    pub fn check(self, settings: &Settings) -> anyhow::Result<()> {
        self.with_defaults(self.flags(), settings).map(drop)
    }

    /// Returns the section's JSON Schema, in which each key is described by its flag's help.
    pub fn schema(self) -> Value {
        let describe = |arg: &Arg| {
            let one = json!({"type": ["string", "number"]});
            let mut schema = match arg.get_action() {
                ArgAction::SetTrue => json!({"type": "boolean"}),
                ArgAction::Append => json!({"anyOf": [one, {"type": "array", "items": one}]}),
                _ => one,
            };
            schema["description"] = json!(arg.get_help().map(ToString::to_string));
            (arg.get_id().to_string(), schema)
        };
        let keys: Map<_, _> = keys(&self.flags()).map(describe).collect();
        json!({"type": ["object", "null"], "properties": keys, "additionalProperties": false})
    }
}

/// Returns those of a command's flags that may be written as keys in the file.
fn keys(command: &Command) -> impl Iterator<Item = &Arg> {
    let is_for_file = |arg: &&Arg| {
        !arg.is_hide_set() && !["config", "json", "parts"].contains(&arg.get_id().as_str())
    };
    command.get_arguments().filter(is_for_file)
}

/// Refuses a setting that is given without the one that it belongs to.
pub fn check_companions(matches: &ArgMatches) -> anyhow::Result<()> {
    let is_given = |id: &&str| matches.ids().any(|given| given == id);
    for (needed, companions) in COMPANIONS.iter().filter(|(needed, _)| !is_given(needed)) {
        if let Some(given) = companions.iter().copied().find(is_given) {
            bail!(format!("--{given} needs --{needed}").replace('_', "-"));
        }
    }
    Ok(())
}

/// Returns a key's values once its flag's parser has accepted each of them. A relative path is
/// taken from the file's folder.
fn checked_values(
    command: &Command,
    key: &str,
    value: &Words,
    settings: &Settings,
) -> Result<Vec<OsString>, String> {
    let Some(arg) = keys(command).find(|arg| arg.get_id() == key) else {
        return Err(unknown_key(key, &keys(command).map(Arg::get_id).collect::<Vec<_>>()));
    };
    match (arg.get_action(), value) {
        (ArgAction::SetTrue, Words::One(word)) if word == "true" || word == "false" => {
            return Ok(vec![word.into()]);
        }
        (ArgAction::SetTrue, _) => return Err("write true or false".into()),
        (ArgAction::Set, Words::List(_)) => return Err("write one value, and no list".into()),
        _ => {}
    }
    // The flag is tried without its variable, so that a bad variable is not blamed on the file.
    let mut alone = Command::new("").no_binary_name(true).arg(arg.clone().env(None));
    let check = |text: &String| {
        let value = match arg.get_value_hint() {
            ValueHint::AnyPath => settings.source.folder.join(expand_home(text, None)).into(),
            _ => OsString::from(text),
        };
        let flag = flag_with(&format!("--{}", key.replace('_', "-")), &value);
        alone.try_get_matches_from_mut([flag]).map(|_| value).map_err(|error| summarize(&error))
    };
    value.all().iter().map(check).collect()
}

/// Joins a flag and its value into the single argument `FLAG=VALUE`.
pub fn flag_with(flag: &str, value: impl AsRef<std::ffi::OsStr>) -> OsString {
    [flag.as_ref(), "=".as_ref(), value.as_ref()].into_iter().collect()
}

/// Returns clap's error message on one line, without its `error:` prefix and its advice on usage.
fn summarize(error: &clap::Error) -> String {
    let text = error.to_string();
    let first_paragraph = text.split("\n\n").next().unwrap_or_default();
    first_paragraph.split_whitespace().skip(1).collect::<Vec<_>>().join(" ")
}
