//! The command line.

mod actors;
mod admin_client;
mod backend_flags;
mod check;
mod coordinator_client;
mod doctor;
mod envoy_config;
mod run;
mod sections;
mod serve;
mod sleep;
mod status;
mod store_flags;
mod table;
mod wake;

use std::{ffi::OsString, fs, path::PathBuf};

use clap::{CommandFactory, Parser};

use self::sections::Part;
use crate::{
    output::print,
    process::keeper,
    settings::{Settings, Source},
    values,
};

/// Holds requests for sleeping actors in Envoy, wakes them, and puts idle ones to sleep.
#[derive(Parser)]
#[command(name = "rouse", version)]
enum Command {
    /// Run Envoy, a coordinator and your programs, from one command or one file
    Run(run::Flags),
    /// Validate a rouse.yaml, and list its actors
    Check(check::Flags),
    /// Run a coordinator
    Serve(serve::Flags),
    /// Print a complete Envoy bootstrap
    EnvoyConfig(envoy_config::Flags),
    /// List the resumes under way on all replicas
    Status(status::Flags),
    /// List the actors that are awake or changing
    Ls(actors::ListFlags),
    /// Show an actor's recent wakes, sleeps and failures
    Why(actors::WhyFlags),
    /// Wake actors and print their addresses
    Wake(wake::Flags),
    /// Put an actor to sleep now, without failing a request
    Sleep(sleep::Flags),
    /// Check that Valkey and a backend do what Rouse needs
    Doctor(doctor::Flags),
    /// Print a completion script
    Completions { shell: clap_complete::Shell },
    /// Be the parent of an actor's program
    #[command(hide = true)]
    Keep { folder: PathBuf },
}

pub fn run() -> anyhow::Result<()> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let settings = add_flags_from_file(&mut arguments)?;
    match Command::parse_from(arguments) {
        Command::Run(flags) => block_on(flags.run()),
        Command::Check(flags) => print(&flags.run()?),
        Command::Keep { folder } => keeper::run(&folder),
        Command::Serve(flags) => block_on(flags.run(settings)),
        Command::EnvoyConfig(flags) => print(&flags.render()?),
        Command::Status(flags) => print(&block_on(flags.run())?),
        Command::Ls(flags) => print(&block_on(flags.run())?),
        Command::Why(flags) => print(&block_on(flags.run())?),
        Command::Sleep(flags) => block_on(flags.run()),
        Command::Wake(flags) => block_on(flags.run()),
        Command::Doctor(flags) => block_on(flags.run()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "rouse", &mut script);
            print(&String::from_utf8(script)?)
        }
    }
}

/// For the commands that have a section in the file, if they are given one.
fn add_flags_from_file(arguments: &mut Vec<OsString>) -> anyhow::Result<Option<Settings>> {
    let (part, given) = match &arguments[..] {
        [_, name, given @ ..] if name == "serve" => (Part::Coordinator, given),
        [_, name, given @ ..] if name == "envoy-config" => (Part::Gateway, given),
        _ => return Ok(None),
    };
    let matches = part.command().ignore_errors(true).try_get_matches_from(given).ok();
    let path = |id| matches.as_ref()?.try_get_one::<PathBuf>(id).ok()?;
    let Some(file) = path("config") else { return Ok(None) };
    // The copy is what was in force, and the file is read again at once.
    let copy = path("last_good").and_then(|copy| fs::read_to_string(copy).ok());
    let copy = copy.and_then(|text| Source::new(file, text).and_then(Settings::parse).ok());
    let settings = copy.map_or_else(|| Settings::load(file), Ok)?;
    arguments.extend(part.flags(&settings, given)?);
    Ok(Some(settings))
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(work);
    // A DNS lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}
