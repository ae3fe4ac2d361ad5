//! This module starts, adopts and signals processes on this machine, and chooses ports for them.
//! The command backend uses it for actors' programs, and `rouse run` for Envoy and the coordinator.

mod account;
mod census;
mod detached;
pub mod freezer;
mod invocation;
pub mod keeper;
pub mod log_file;
mod port;
mod signal_name;
pub mod sockets;
mod tag;
pub mod tree;

use std::{os::unix::process::ExitStatusExt, process::ExitStatus};

pub use self::{
    account::Account, detached::Detached, invocation::Invocation, port::Port,
    signal_name::SignalName, tag::ProcessTag,
};

/// Says how a process ended, in words that follow its name, such as `exited with status 1`.
pub fn describe_exit(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(126), _) => "exited with status 126: a program is not executable".into(),
        (Some(127), _) => "exited with status 127: a program was not found".into(),
        (Some(code), _) => format!("exited with status {code}"),
        (None, signal) => format!("was killed by signal {}", signal.unwrap_or(0)),
    }
}
