//! The command line. `main` calls [`run()`], which parses the arguments and runs one subcommand.
//! Each subcommand has a module here that defines its flags and calls the rest of Rouse.

mod actors;
mod admin_client;
mod check;
mod coordinator_client;
mod doctor;
mod envoy_config;
mod logs;
mod manual;
mod operator_token;
mod release;
mod run;
mod sections;
mod serve;
mod sleep;
mod status;
mod store_flags;
mod table;
mod wake;

use std::{fs, path::PathBuf};

use clap::{CommandFactory, FromArgMatches, Parser};
use rouse_catalog::{Settings, Source};
use rouse_system::{keeper, print};
use tokio::runtime::Builder;

use self::sections::{ConfigSection, check_companions};

/// What `rouse --help` and the man page say after the list of commands.
const FIRST_STEPS: &str = "\
An actor is anything that Rouse puts to sleep and wakes, such as a program or a container. To start with one, run this and open http://127.0.0.1:8080/:

  rouse run --idle 10s -- rouse-demo hello

The packages install the manual as share/doc/rouse/README.md, under /usr or /usr/local.";

/// The commands that people try from habit, each with what to do instead. The parser would suggest the
/// nearest spelling, which for `reload` is the harmful `release`.
const NOT_COMMANDS: [(&str, &str); 3] = [
    ("start", "`rouse run` starts Rouse, and `rouse wake ACTOR` starts an actor"),
    ("stop", "`rouse sleep ACTOR` stops an actor, and Ctrl-C or SIGTERM stops Rouse"),
    ("reload", "Rouse applies its file each time that you save it, and at SIGHUP"),
];

/// Puts idle programs and services to sleep, and wakes them when a request comes.
#[derive(Parser)]
#[command(name = "rouse", version, after_help = FIRST_STEPS)]
enum Command {
    /// Run Envoy, a coordinator and your programs, from one command or one file
    Run(run::RunFlags),
    /// Validate a rouse.yaml, and list its actors
    Check(check::CheckFlags),
    /// Run one coordinator, which wakes actors for Envoy and puts idle ones to sleep
    Serve(Box<serve::CoordinatorConfig>),
    /// Print a complete config for an Envoy that runs Rouse's filter
    EnvoyConfig(Box<envoy_config::EnvoyConfigFlags>),
    /// List the wakes under way on all replicas, or print a link to the status page
    Status(status::StatusFlags),
    /// List the actors, and what each is doing
    Ls(actors::ListFlags),
    /// Show an actor's recent wakes, sleeps and failures
    Why(actors::WhyFlags),
    /// Print a program's or a container's output
    Logs(logs::LogsFlags),
    /// Wake actors and print their addresses
    Wake(wake::WakeFlags),
    /// Put an actor to sleep now, without failing a request
    Sleep(sleep::SleepFlags),
    /// Stop an actor and start it again, without failing a request
    Restart(sleep::RestartFlags),
    /// Check that Valkey and a backend do what Rouse needs
    Doctor(doctor::DoctorFlags),
    /// Before removing Rouse from Kubernetes: scale up what sleeps, and delete what Rouse stored
    Release(release::ReleaseFlags),
    /// Print a completion script
    Completions {
        /// The shell that the script is for
        shell: clap_complete::Shell,
    },
    /// Print a generated page of the manual, or write the man pages
    #[command(subcommand, hide = true)]
    Manual(manual::ManualPart),
}

/// Parses the process's arguments, and runs the subcommand that they name to its end.
pub fn run() -> anyhow::Result<()> {
    // `rouse keep FOLDER` is the parent of an actor's program. It runs at every start of one, which
    // building the parser would delay.
    if let [_, command, folder] = &std::env::args_os().collect::<Vec<_>>()[..]
        && command == "keep"
    {
        return keeper::run(folder.as_ref());
    }
    let typed = std::env::args_os().nth(1).unwrap_or_default();
    if let Some((name, advice)) = NOT_COMMANDS.iter().find(|(name, _)| typed == *name) {
        anyhow::bail!("there is no `rouse {name}`; {advice}");
    }
    let (command, settings) = command_with_file()?;
    let matches = command.get_matches();
    matches.subcommand().map_or(Ok(()), |(_, flags)| check_companions(flags))?;
    match Command::from_arg_matches(&matches)? {
        Command::Run(flags) => block_on(flags.run()),
        Command::Check(flags) => print(&flags.run()?),
        Command::Serve(flags) => block_on_threads(flags.threads(), flags.run(settings)),
        Command::EnvoyConfig(flags) => print(&flags.run(settings)?),
        Command::Status(flags) => print(&block_on(flags.run())?),
        Command::Ls(flags) => print(&block_on(flags.run())?),
        Command::Why(flags) => print(&block_on(flags.run())?),
        Command::Sleep(flags) => block_on(flags.run()),
        Command::Restart(flags) => block_on(flags.run()),
        Command::Logs(flags) => block_on(flags.run()),
        Command::Wake(flags) => block_on(flags.run()),
        Command::Doctor(flags) => block_on(flags.run()),
        Command::Release(flags) => print(&block_on(flags.run())?),
        Command::Manual(part) => print(&part.run(Command::command())?),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "rouse", &mut script);
            print(&String::from_utf8(script)?)
        }
    }
}

/// Returns the command line's parser. If the command is given a `rouse.yaml` that has a section for
/// it, the parser has that section as its defaults, and the file is returned too.
fn command_with_file() -> anyhow::Result<(clap::Command, Option<Settings>)> {
    let (command, arguments) = (Command::command(), std::env::args_os().skip(1));
    let (name, section) = match std::env::args_os().nth(1) {
        Some(name) if name == "serve" => ("serve", ConfigSection::Coordinator),
        Some(name) if name == "envoy-config" => ("envoy-config", ConfigSection::Gateway),
        _ => return Ok((command, None)),
    };
    let own = command.find_subcommand(name).cloned().unwrap_or_default();
    let flags = own.clone().ignore_errors(true).try_get_matches_from(arguments).unwrap_or_default();
    let path = |id| flags.try_get_one::<PathBuf>(id).ok()?;
    let Some(file) = path("config") else { return Ok((command, None)) };
    // The last good copy holds the settings that were in force, so it wins over the file. The
    // reloader reads the file itself as soon as the coordinator has started.
    let copy = path("last_good").and_then(|copy| fs::read_to_string(copy).ok());
    let copy = copy.and_then(|text| Source::new(file, text).and_then(Settings::parse_again).ok());
    let is_restart = matches!(flags.try_get_one("restarted"), Ok(Some(true)));
    let parse = if is_restart { Settings::parse_again } else { Settings::parse };
    let settings = copy.map_or_else(|| parse(Source::read(file)?), Ok)?;
    let own = section.with_defaults(own, &settings)?;
    Ok((command.mut_subcommand(name, |_| own), Some(settings)))
}

/// Runs an async subcommand on a Tokio runtime of its own, with a thread for each core.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    block_on_threads(None, work)
}

/// Runs an async subcommand on this many threads, or else on one for each core.
fn block_on_threads<T>(
    threads: Option<usize>,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let mut builder = match threads {
        Some(1) => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    threads.inspect(|threads| _ = builder.worker_threads(*threads));
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(work);
    // A DNS lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}
