//! The `rouse` binary, which holds the command line, the servers, and the wiring between the other
//! crates.
//!
//! `cli` parses the arguments and runs a subcommand. `server` serves a coordinator's two ports,
//! `run` supervises Envoy and a coordinator for `rouse run`, and `doctor` checks a deployment.

mod cli;
mod doctor;
mod reload;
mod run;
mod server;
mod stop_signals;
mod stores;
mod telemetry;

use std::process::ExitCode;

// Unlike glibc's allocator, mimalloc hands memory back to the system after a burst of waiters.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
