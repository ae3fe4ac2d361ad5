//! What the container tests share. `scripts/test-in-docker` makes their base images and runs them.

use std::process::Command;

use anyhow::{Context, Result, ensure};

pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// A variable that `scripts/test-in-docker` sets.
pub fn setting(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| {
        format!("{name} is not set; use `make test-partition` or `make test-compose`")
    })
}

/// Runs a program from the top of the repository, and returns what it prints.
pub fn run(command: &mut Command) -> Result<String> {
    let output = command.current_dir(REPOSITORY).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    let [printed, errors] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    ensure!(output.status.success(), "{command:?} failed:\n{printed}{errors}");
    Ok(printed.trim().to_owned())
}

pub fn docker(arguments: &[&str]) -> Result<String> {
    run(Command::new("docker").args(arguments))
}
