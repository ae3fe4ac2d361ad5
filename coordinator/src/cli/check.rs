//! `rouse check`.

use std::path::PathBuf;

use serde_json::json;

use super::{
    envoy_config,
    sections::{Part, flag_with},
    serve,
    table::table,
};
use crate::{
    backend::command::missing_program,
    settings::{self, Listing, Name, Platform, Problem, Settings},
};

#[derive(clap::Args)]
pub struct Flags {
    #[arg(long, value_name = "FILE", default_value = "rouse.yaml")]
    config: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Print the file's JSON Schema, for editors
    #[arg(long, exclusive = true)]
    schema: bool,
}

impl Flags {
    pub fn run(self) -> anyhow::Result<String> {
        if self.schema {
            let mut schema = settings::schema();
            Part::ALL.into_iter().for_each(|part| schema["properties"][part.key()] = part.schema());
            return Ok(format!("{schema:#}\n"));
        }
        let (settings, given) =
            (Settings::load(&self.config)?, [flag_with("--config", &self.config)]);
        Part::Gateway.parse::<envoy_config::Flags>(&settings, &given)?.check()?;
        Part::Coordinator.parse::<serve::Flags>(&settings, &given)?.check(&settings)?;
        let warnings = warnings(&settings);
        let rows = settings.directory.listings().map(|Listing { name, spec, .. }| {
            let tcp = spec.tcp.map(|listen| format!("tcp://{listen}"));
            let hosts: Vec<_> = spec.hosts.iter().map(ToString::to_string).chain(tcp).collect();
            let runs = match &spec.platform {
                Platform::Command(words) => words.all().join(" "),
                Platform::Container(name) => format!("the container {name}"),
                Platform::Http(url) => url.to_string(),
                Platform::Usual => "the coordinator's backend".into(),
            };
            (name.to_string(), hosts, runs)
        });
        if self.json {
            let describe =
                |(actor, hosts, runs)| json!({"actor": actor, "hosts": hosts, "runs": runs});
            let actors: Vec<_> = rows.map(describe).collect();
            return Ok(format!("{}\n", json!({"actors": actors, "warnings": warnings})));
        }
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        let rows = rows.map(|(actor, hosts, runs)| [actor, hosts.join(", "), runs]);
        Ok(table(["ACTOR", "HOSTS", "RUNS"], rows))
    }
}

/// What will make a start fail, unless it is put right by then.
pub fn warnings(settings: &Settings) -> Vec<String> {
    const MOST: usize = 10;
    let warning = |Listing { key, name, spec }: &Listing| {
        let (Name::One(actor), Platform::Command(command)) = (name, &spec.platform) else {
            return None;
        };
        let dir = spec.dir_of(actor);
        let problem = match dir.is_dir() {
            true => {
                Problem::new(&["actors", key, "command"], missing_program(command, actor, spec)?)
            }
            false => {
                Problem::new(&["actors", key, "dir"], format!("{} is not a folder", dir.display()))
            }
        };
        Some(settings.source.explain(problem).to_string())
    };
    settings.directory.listings().filter_map(warning).take(MOST).collect()
}
