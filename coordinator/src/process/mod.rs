//! Processes on this machine.

mod detached;
pub mod keeper;
mod port;
pub mod tree;

use std::{os::unix::process::ExitStatusExt, process::ExitStatus};

pub use self::{detached::Detached, port::Port};

pub fn describe_exit(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(126), _) => "exited with status 126: a program is not executable".into(),
        (Some(127), _) => "exited with status 127: a program was not found".into(),
        (Some(code), _) => format!("exited with status {code}"),
        (None, signal) => format!("was killed by signal {}", signal.unwrap_or(0)),
    }
}
