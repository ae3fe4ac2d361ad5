//! The file's `gateway` and `coordinator`, as flags. A flag wins over a variable, and a variable
//! over the file.

use std::ffi::OsString;

use clap::{Arg, ArgAction, Command, ValueHint, error::ErrorKind, parser::ValueSource};
use serde_json::{Map, Value, json};

use crate::settings::{Problem, Section, Settings, Words, unknown_key};

/// A command that has a section.
#[derive(Clone, Copy)]
pub enum Part {
    Gateway,
    Coordinator,
}

impl Part {
    pub const ALL: [Self; 2] = [Self::Gateway, Self::Coordinator];

    pub fn key(self) -> &'static str {
        match self {
            Self::Gateway => "gateway",
            Self::Coordinator => "coordinator",
        }
    }

    pub fn command(self) -> Command {
        use clap::Args;
        let command = match self {
            Self::Gateway => super::envoy_config::Flags::augment_args(Command::new("envoy-config")),
            Self::Coordinator => super::serve::Flags::augment_args(Command::new("serve")),
        };
        command.no_binary_name(true)
    }

    pub fn section(self, settings: &Settings) -> &Section {
        match self {
            Self::Gateway => &settings.gateway,
            Self::Coordinator => &settings.coordinator,
        }
    }

    /// The flags that the file adds to those that are `given`.
    pub fn flags(self, settings: &Settings, given: &[OsString]) -> anyhow::Result<Vec<OsString>> {
        let command = self.command();
        let matches = command.clone().ignore_errors(true).try_get_matches_from(given).ok();
        let mut flags = Vec::new();
        for (key, value) in self.section(settings) {
            let explain = |fix| settings.source.explain(Problem::new(&[self.key(), key], fix));
            let own = as_flags(&command, key, value, settings).map_err(explain)?;
            let source = matches.as_ref().and_then(|matches| matches.value_source(key));
            if matches!(source, None | Some(ValueSource::DefaultValue)) {
                flags.extend(own);
            }
        }
        if matches!(self, Self::Gateway) {
            let listeners = settings.directory.tcp_listeners().into_iter();
            flags.extend(
                listeners.map(|(listen, actor)| flag_with("--tcp", format!("{listen}={actor}"))),
            );
        }
        Ok(flags)
    }

    /// `given`, and what the file adds.
    pub fn parse<F: clap::FromArgMatches>(
        self,
        settings: &Settings,
        given: &[OsString],
    ) -> anyhow::Result<F> {
        let all = [given, &self.flags(settings, given)?].concat();
        let flags =
            self.command().try_get_matches_from(all).and_then(|all| F::from_arg_matches(&all));
        flags.map_err(|error| settings.source.explain(Problem::new(&[self.key()], gist(&error))))
    }

    /// Each key by itself, since a flag may give what goes with it.
    pub fn check(self, settings: &Settings) -> anyhow::Result<()> {
        self.flags(settings, &[]).map(drop)
    }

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
        let keys: Map<_, _> = keys(&self.command()).map(describe).collect();
        json!({"type": ["object", "null"], "properties": keys, "additionalProperties": false})
    }
}

fn keys(command: &Command) -> impl Iterator<Item = &Arg> {
    let is_for_file = |arg: &&Arg| {
        !arg.is_hide_set() && !["config", "json", "parts"].contains(&arg.get_id().as_str())
    };
    command.get_arguments().filter(is_for_file)
}

fn as_flags(
    command: &Command,
    key: &str,
    value: &Words,
    settings: &Settings,
) -> Result<Vec<OsString>, String> {
    let Some(arg) = keys(command).find(|arg| arg.get_id() == key) else {
        return Err(unknown_key(key, &keys(command).map(Arg::get_id).collect::<Vec<_>>()));
    };
    let flag = format!("--{}", key.replace('_', "-"));
    let values = match (arg.get_action(), value) {
        (ArgAction::SetTrue, Words::One(word)) if word == "true" => return Ok(vec![flag.into()]),
        (ArgAction::SetTrue, Words::One(word)) if word == "false" => return Ok(Vec::new()),
        (ArgAction::SetTrue, _) => return Err("write true or false".into()),
        (ArgAction::Set, Words::List(_)) => return Err("write one value, and no list".into()),
        _ => value.all(),
    };
    let with_value = |value: &String| match arg.get_value_hint() {
        ValueHint::AnyPath => flag_with(&flag, settings.source.folder.join(value)),
        _ => flag_with(&flag, value),
    };
    let flags: Vec<_> = values.iter().map(with_value).collect();
    let alone =
        Command::new("").no_binary_name(true).args(command.get_arguments().map(without_variable));
    match alone.try_get_matches_from(&flags) {
        Err(error)
            if matches!(error.kind(), ErrorKind::ValueValidation | ErrorKind::InvalidValue) =>
        {
            Err(gist(&error))
        }
        _ => Ok(flags),
    }
}

/// So that a bad variable is not blamed on the file.
fn without_variable(arg: &Arg) -> Arg {
    arg.clone().env(None)
}

pub fn flag_with(flag: &str, value: impl AsRef<std::ffi::OsStr>) -> OsString {
    [flag.as_ref(), "=".as_ref(), value.as_ref()].into_iter().collect()
}

/// Without clap's advice on usage.
fn gist(error: &clap::Error) -> String {
    let text = error.to_string();
    let first_paragraph = text.split("\n\n").next().unwrap_or_default();
    first_paragraph.split_whitespace().skip(1).collect::<Vec<_>>().join(" ")
}
