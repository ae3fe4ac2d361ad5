//! The hidden command `rouse manual`, which makes the reference for flags and keys from the comments
//! on their fields. `make generate` keeps its Markdown in `docs/reference`, and `make install` has it
//! write the man pages.

use std::{collections::HashMap, path::PathBuf};

use anyhow::Context;
use clap::{Arg, Command};
use rouse_proto::filter_config::FilterConfig;
use serde_json::Value;

const NOTICE: &str = "<!-- `make generate` writes this page from the comments in the code. -->";
const FLAGS_INTRODUCTION: &str = "# Commands and flags

This page has what `rouse COMMAND --help` prints, for every command. A name in capitals beneath a flag \
is a variable that sets it too. [Settings](settings.md) says how to write values, and how the flags of \
`rouse serve` and `rouse envoy-config` can stand in `rouse.yaml`. [The glossary](../glossary.md) \
defines the terms.";
const KEYS_INTRODUCTION: &str = "# Keys

This page lists every key of an actor in `rouse.yaml`, and every key of the filter. \
[rouse.yaml](rouse-yaml.md) describes the file as a whole, and how keys work together. \
[The glossary](../glossary.md) defines the terms.";
const FILTER_INTRODUCTION: &str = "You need these only in [an Envoy config of your own](../own-envoy.md), \
where the filter's configuration is JSON. An unknown key is an error. \
[The filter](filter.md) says how the keys work together.";

/// The part of the manual that `rouse manual` is to make.
#[derive(clap::Subcommand)]
pub enum ManualPart {
    /// Print every command with its flags, in Markdown
    Flags,
    /// Print the keys of an actor and of the filter, in Markdown
    Keys,
    /// Write a man page for each command into a folder
    ManPages { folder: PathBuf },
}

impl ManualPart {
    /// Makes this part of the manual for `rouse`, which is the whole command line's parser. Returns
    /// the text to print.
    pub fn run(self, rouse: Command) -> anyhow::Result<String> {
        match self {
            Self::Flags => Ok(flags_page(rouse)),
            Self::Keys => Ok(keys_page()),
            Self::ManPages { folder } => {
                clap_mangen::generate_to(rouse.mut_subcommands(with_version), &folder)
                    .map(|()| String::new())
                    .with_context(|| format!("cannot write in {}", folder.display()))
            }
        }
    }
}

/// Gives a subcommand the version for its man page's footer, without giving it the flag `--version`.
fn with_version(command: Command) -> Command {
    command.version(env!("CARGO_PKG_VERSION")).disable_version_flag(true)
}

fn flags_page(rouse: Command) -> String {
    let mut rouse = rouse.disable_help_subcommand(true);
    rouse.build();
    let mut page = format!("{NOTICE}\n\n{FLAGS_INTRODUCTION}\n");
    // Several commands share groups of flags, each of which is described only where it first comes.
    let mut described = HashMap::new();
    for command in rouse.get_subcommands().filter(|command| !command.is_hide_set()) {
        let (name, mut rows, mut shared) = (command.get_name(), String::new(), Vec::new());
        for flag in
            command.get_arguments().filter(|flag| !flag.is_hide_set() && flag.get_id() != "help")
        {
            let row = flag_row(flag);
            match (*described.entry(row.clone()).or_insert(name), flag.get_long()) {
                (first, Some(long)) if first != name && command.get_arguments().count() > 10 => {
                    shared.push(format!("`--{long}`"));
                }
                _ => rows += &row,
            }
        }
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        page += &format!("\n## rouse {name}\n\n{}\n", sentence(&about));
        if !rows.is_empty() {
            page += &format!("\n| Flag | Default | Meaning |\n|---|---|---|\n{rows}");
        }
        if !shared.is_empty() {
            page += &format!(
                "\nIt takes these flags too, as described above: {}.\n",
                shared.join(", ")
            );
        }
    }
    page
}

fn flag_row(flag: &Arg) -> String {
    let help =
        flag.get_long_help().or(flag.get_help()).map(ToString::to_string).unwrap_or_default();
    // A default that clap does not know is written in the help, in the form that clap would use.
    let in_help = help
        .split_once("[default: ")
        .and_then(|(before, rest)| Some((before, rest.split_once(']')?)));
    let (help, default) = match (in_help, flag.get_default_values()) {
        (Some((before, (default, after))), _) => {
            (format!("{}{after}", before.trim_end()), markdown(default))
        }
        (None, [value]) if flag.get_action().takes_values() => {
            (help.clone(), format!("`{}`", value.display()))
        }
        (None, _) => (help.clone(), String::new()),
    };
    let mut sentences: Vec<_> = help.split("\n\n").map(sentence).collect();
    if flag.get_action().takes_values() {
        let values = flag.get_possible_values();
        sentences.extend(
            values
                .iter()
                .map(|value| choice(value.get_name(), value.get_help().map(ToString::to_string))),
        );
    }
    let short = flag.get_short().map(|short| format!("`-{short}`, ")).unwrap_or_default();
    let variable =
        flag.get_env().map(|name| format!("<br>`{}`", name.display())).unwrap_or_default();
    format!("| {short}`{flag}`{variable} | {default} | {} |\n", sentences.join(" "))
}

fn keys_page() -> String {
    let (file, filter) = (rouse_catalog::schema(), schemars::schema_for!(FilterConfig).to_value());
    let (in_file, in_filter) = (&file["definitions"], &filter["$defs"]);
    let sections = [
        format!("{NOTICE}\n\n{KEYS_INTRODUCTION}\n"),
        format!("## An actor's keys\n\n{}", key_table(&in_file["Keys"], &file)),
        format!("### A rule in `passive`\n\n{}", key_table(&in_file["Rule"], &file)),
        format!("### A window in `awake`\n\n{}", key_table(&in_file["Window"], &file)),
        format!("## The filter's keys\n\n{FILTER_INTRODUCTION}\n\n{}", key_table(&filter, &filter)),
        format!(
            "### Under `coordinator`\n\n{}",
            key_table(&in_filter["CoordinatorClusters"], &filter)
        ),
        format!("### Under `replay`\n\n{}", key_table(&in_filter["Replay"], &filter)),
    ];
    sections.join("\n")
}

/// Returns a table of an object's keys. `schema` is the whole JSON Schema that `object` is a part of.
fn key_table(object: &Value, schema: &Value) -> String {
    let mut table = String::from("| Key | Default | Meaning |\n|---|---|---|\n");
    for (name, key) in object["properties"].as_object().into_iter().flatten() {
        let is_required =
            object["required"].as_array().is_some_and(|all| all.contains(&name.as_str().into()));
        let description = key["description"].as_str().unwrap_or_default().replace('\n', " ");
        let (meaning, default) = match (description.rsplit_once("Default: "), &key["default"]) {
            (Some((meaning, default)), _) => (meaning, markdown(default.trim_end_matches('.'))),
            (None, Value::Null) if is_required => (&*description, "required".into()),
            (None, Value::Null) => (&*description, String::new()),
            (None, value) => (&*description, format!("`{value}`")),
        };
        let reference =
            key["$ref"].as_str().or(key["anyOf"][0]["$ref"].as_str()).unwrap_or_default();
        let choices = schema.pointer(&format!("{}/oneOf", reference.trim_start_matches('#')));
        let choices = choices.and_then(Value::as_array).into_iter().flatten().map(|one| {
            choice(
                one["const"].as_str().unwrap_or_default(),
                one["description"].as_str().map(str::to_owned),
            )
        });
        let sentences: Vec<_> = [sentence(meaning)].into_iter().chain(choices).collect();
        table += &format!("| `{name}` | {default} | {} |\n", sentences.join(" "));
    }
    table
}

/// Returns the line of a table's cell that describes one of a setting's values.
fn choice(name: &str, meaning: Option<String>) -> String {
    format!(
        "<br>`{name}`{}",
        meaning.map(|text| format!(": {}", sentence(&text))).unwrap_or_default()
    )
}

/// Returns a text in Markdown, with a full stop at its end.
fn sentence(text: &str) -> String {
    format!("{}.", markdown(text.trim().trim_end_matches('.')))
}

/// Returns a text on one line that is fit for a table's cell, with each flag in it marked as code.
fn markdown(text: &str) -> String {
    let word = |word: &str| {
        let flag = word.trim_end_matches(|letter: char| !letter.is_ascii_alphanumeric());
        match word.starts_with("--") && !flag.is_empty() && !flag.contains('\'') {
            true => format!("`{flag}`{}", &word[flag.len()..]),
            false => word.replace('*', "\\*").replace('<', "\\<"),
        }
    };
    // The parts at odd places are between backticks, and so are code already.
    let text = text.replace('\n', " ").replace('|', "\\|");
    let parts = text.split('`').enumerate().map(|(place, part)| match place % 2 {
        0 => part.split(' ').map(word).collect::<Vec<_>>().join(" "),
        _ => format!("`{part}`"),
    });
    parts.collect()
}
