//! This module asks an Envoy program for its version, and decides what Rouse may do with that
//! version. `rouse run` checks its Envoy here before starting it, and `config` checks the local
//! one.

use std::{
    fmt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::ensure;

/// A version's major, minor and patch numbers.
type Numbers = [u32; 3];

/// The first release of each minor version that is safe to serve with. Every release of a later
/// minor version is safe.
const OLDEST_SAFE: [Numbers; 3] = [[1, 37, 6], [1, 38, 4], [1, 39, 1]];
const OLDEST_FOR_NATIVE: Numbers = [1, 38, 0];
const OLDEST_THAT_POLLS: Numbers = [1, 40, 0];

/// An Envoy program, with the version that it has reported.
pub struct EnvoyVersion {
    program: PathBuf,
    numbers: Numbers,
}

impl EnvoyVersion {
    /// Runs the program with `--version`. Returns `None` if it is missing, or does not answer as
    /// Envoy does.
    pub fn ask(program: &Path) -> Option<Self> {
        let output = Command::new(program).arg("--version").output().ok()?;
        let numbers = parse(&String::from_utf8_lossy(&output.stdout))?;
        Some(Self { program: program.to_owned(), numbers })
    }

    /// Refuses a release that has a known vulnerability in the features that Rouse's config uses.
    pub fn check_is_safe(&self) -> anyhow::Result<()> {
        ensure!(
            is_safe(self.numbers),
            "Rouse needs Envoy 1.37.6, 1.38.4, 1.39.1 or a later patch of those, or 1.40 or later, and {self}. \
             Earlier releases can pass one client's bytes to another (CVE-2026-73548), and use freed memory in HTTP/2 (CVE-2026-73513). \
             Upgrade it, or name another with --envoy"
        );
        Ok(())
    }

    /// Refuses an Envoy that is too old to load the native module. By itself, such an Envoy would
    /// only complain of a field that it does not know.
    pub fn check_loads_native(&self) -> anyhow::Result<()> {
        ensure!(
            self.numbers >= OLDEST_FOR_NATIVE,
            "--filter native needs Envoy 1.38 or later, and {self}; upgrade it, or use --filter wasm"
        );
        Ok(())
    }

    /// Returns whether this Envoy can poll a certificate's files for changes.
    pub fn can_poll_files(&self) -> bool {
        self.numbers >= OLDEST_THAT_POLLS
    }
}

impl fmt::Display for EnvoyVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.numbers;
        write!(f, "`{}` is {major}.{minor}.{patch}", self.program.display())
    }
}

/// Reads a line like `envoy  version: COMMIT/1.37.0/Clean/RELEASE/BoringSSL`. A build between
/// releases has a suffix, as in `1.41.0-dev`.
fn parse(printed: &str) -> Option<Numbers> {
    let version = printed.rsplit('/').nth(3)?.split(['-', '+']).next()?;
    let numbers: Result<Vec<u32>, _> = version.split('.').map(str::parse).collect();
    numbers.ok()?.try_into().ok()
}

fn is_safe(version: Numbers) -> bool {
    let mut oldest = OLDEST_SAFE.into_iter();
    oldest.find(|oldest| version[..2] <= oldest[..2]).is_none_or(|oldest| version >= oldest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_minor_version_is_safe_from_its_own_patch_on() {
        let check = |version: &str| {
            let line =
                format!("\n/opt/bin/envoy  version: 0a1b/{version}/Clean/RELEASE/BoringSSL\n");
            is_safe(parse(&line).unwrap())
        };
        for version in ["1.36.9", "1.37.0", "1.37.5", "1.38.3", "1.39.0", "1.39.0-dev"] {
            assert!(!check(version), "{version}");
        }
        for version in ["1.37.6", "1.37.10", "1.38.4", "1.39.1", "1.40.0", "1.41.0-dev", "2.0.0"] {
            assert!(check(version), "{version}");
        }
    }
}
