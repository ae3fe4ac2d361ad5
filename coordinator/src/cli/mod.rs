//! The command line.

mod actors;
mod admin_client;
mod backend_flags;
mod coordinator_client;
mod doctor;
mod envoy_config;
mod serve;
mod sleep;
mod status;
mod store_flags;
mod table;
mod values;
mod wake;

use clap::{CommandFactory, Parser};

use crate::output::print;

/// Holds requests for sleeping actors in Envoy, wakes them, and puts idle ones to sleep.
#[derive(Parser)]
#[command(name = "rouse", version)]
enum Command {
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
    /// Wake an actor and print its address
    Wake(wake::Flags),
    /// Put an actor to sleep now, without failing a request
    Sleep(sleep::Flags),
    /// Check that Valkey and a backend do what Rouse needs
    Doctor(doctor::Flags),
    /// Print a completion script
    Completions { shell: clap_complete::Shell },
}

pub fn run() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Serve(flags) => block_on(flags.run()),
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

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(work);
    // A DNS lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}
