//! This crate knows which actors there are, and how each is set up.
//!
//! [`Settings`] reads `rouse.yaml`, and a [`Discovery`] yields the actors that a platform has. The
//! [`Catalog`] merges them into one [`Directory`], which maps a host to an actor and an actor to
//! its [`ActorSpec`]. The backends and the server read the catalog, and it knows nothing of them.

#![warn(missing_docs)]

mod actor;
mod awake;
mod busy;
mod catalog;
mod claims;
mod directory;
mod discovered;
mod env_file;
mod environment;
mod file;
mod hosts;
mod intercept_ports;
mod key_types;
mod labels;
mod needs;
mod resolve;
mod shell;
#[cfg(test)]
mod tests;
pub mod values;

use std::{
    path::{Path, PathBuf, absolute},
    sync::Arc,
};

use anyhow::anyhow;

pub use self::{
    actor::{ActorKeys, ActorSpec, DEFAULT_STOP_TIMEOUT, Platform, WaitingPage, local_policy},
    awake::{Awake, OpenSpan, clock_time},
    busy::{BusyCheck, HttpBusyCheck},
    catalog::{Catalog, Discovery, Remarks},
    claims::AllowedHosts,
    directory::{Directory, ListedName, Listing},
    environment::{expand_home, fill},
    file::{Section, unknown_key},
    intercept_ports::InterceptPorts,
    key_types::{Listener, QuietConnections, SleepMode, Words},
    labels::{Discovered, LABEL_KEYS},
    shell::unset_variable,
};
use self::{discovered::FileDefaults, resolve::WaitingPages};

/// Returns the settings file to read if no flag names one, which is `rouse.yaml` in the current
/// folder, or else `rouse.yml` if that exists.
pub fn default_file() -> &'static Path {
    let names = ["rouse.yaml", "rouse.yml"].map(Path::new);
    names.into_iter().find(|name| name.exists()).unwrap_or(names[0])
}

/// A mistake in the settings file: the nested keys that lead to it, and what to change.
/// [`Source::explain`] turns it into an error for the user.
#[derive(Debug)]
pub struct Problem {
    keys: Vec<String>,
    fix: String,
}

impl Problem {
    /// Creates a problem at the nested `keys`, outermost first, such as `["actors", "a", "port"]`.
    /// `fix` tells the user what to change.
    pub fn new(keys: &[&str], fix: impl ToString) -> Self {
        Self { keys: keys.iter().map(|key| key.to_string()).collect(), fix: fix.to_string() }
    }
}

/// The text of a settings file, and where it came from.
#[derive(Clone)]
pub struct Source {
    /// The file's path as the user gave it, which error messages show.
    pub path: PathBuf,
    /// The file's content, without any byte order mark if it was read from disk.
    pub text: String,
    /// The absolute path of the file's folder. Relative paths in the file start here.
    pub folder: PathBuf,
}

impl Source {
    /// Reads the file at `path`. The read fails if the file is over 16 MiB or is not UTF-8.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Self::new(path, file::read_text(path, file::LARGEST_FILE)?)
    }

    /// Treats `text` as the content of the file at `path`, which does not have to exist.
    pub fn new(path: &Path, text: String) -> anyhow::Result<Self> {
        let folder = absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
        Ok(Self { path: path.to_owned(), text, folder })
    }

    /// Turns a problem into an error that names the file, the line and the keys.
    pub fn explain(&self, problem: Problem) -> anyhow::Error {
        self.explain_at(file::line_of(&self.text, &problem.keys), problem)
    }

    fn explain_at(&self, line: u64, Problem { keys, fix }: Problem) -> anyhow::Error {
        let keys = if keys.is_empty() { String::new() } else { keys.join(".") + ": " };
        let message = format!("{}:{line}: {keys}{fix}", self.path.display());
        anyhow!(rouse_system::printable(&message))
    }
}

/// A `rouse.yaml` that has been parsed, and whose actors have been checked.
pub struct Settings {
    /// The file's text, which is kept so that a mistake that is found later can be given its line.
    pub source: Source,
    /// The `gateway` section. This crate does not check its keys.
    pub gateway: Section,
    /// The `coordinator` section. This crate does not check its keys.
    pub coordinator: Section,
    /// The file's actors, and the defaults that discovered actors get too.
    pub directory: Directory,
    /// The paths of the waiting pages that the file names, which were read along with it.
    pub pages: Vec<PathBuf>,
}

impl Settings {
    /// Reads and parses the file at `path`.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        Self::parse(Source::read(path)?)
    }

    /// Parses a file's text, checks its actors, and reads the waiting pages that they name. The
    /// error names the line of the first mistake.
    pub fn parse(source: Source) -> anyhow::Result<Self> {
        Self::parse_with(source, WaitingPages::default())
    }

    /// Parses a file that has been applied before, as a coordinator does when it is restarted. A
    /// waiting page that has gone since then affects only its own actors, which get the standard one.
    pub fn parse_again(source: Source) -> anyhow::Result<Self> {
        Self::parse_with(source, WaitingPages { may_be_missing: true, ..WaitingPages::default() })
    }

    fn parse_with(source: Source, pages: WaitingPages) -> anyhow::Result<Self> {
        let file = file::parse(&source)?;
        shell::check_folding(&file, &source).map_err(|problem| source.explain(problem))?;
        let keys = Arc::new(file.defaults.unwrap_or_default());
        let folder = source.folder.as_path().into();
        let mut defaults = FileDefaults { keys, folder, pages };
        let listings = resolve::resolve_all(file.actors.unwrap_or_default(), &mut defaults);
        let mut directory =
            listings.and_then(Directory::new).map_err(|problem| source.explain(problem))?;
        // The flag has done its work, and must not make two directories differ.
        defaults.pages.may_be_missing = false;
        directory.defaults = Arc::new(defaults);
        Ok(Self {
            gateway: file.gateway.unwrap_or_default(),
            coordinator: file.coordinator.unwrap_or_default(),
            pages: directory.defaults.pages.by_path.keys().cloned().collect(),
            directory,
            source,
        })
    }
}

/// Returns the JSON Schema of `rouse.yaml`, for editors. The schema leaves the keys of `gateway`
/// and `coordinator` open, and `rouse check --schema` fills those in.
pub fn schema() -> serde_json::Value {
    let generator = schemars::generate::SchemaSettings::draft07().into_generator();
    generator.into_root_schema_for::<file::File>().to_value()
}
