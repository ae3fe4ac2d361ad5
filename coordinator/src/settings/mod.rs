//! `rouse.yaml`.

mod claims;
mod directory;
mod discovered;
mod file;
mod hosts;
mod keys;
mod labels;
mod needs;
mod spec;
#[cfg(test)]
mod tests;
mod watch;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf, absolute},
};

use anyhow::anyhow;

pub use self::{
    claims::AllowedHosts,
    directory::{Directory, Listing, Name},
    file::{Section, unknown_key},
    keys::{Sleep, Words},
    labels::Found,
    spec::{DEFAULT_STOP_TIMEOUT, Group, Platform, Spec, WaitingPage},
    watch::Watcher,
};
use self::{discovered::Defaults, spec::Pages};

/// Something wrong, under these keys.
#[derive(Debug)]
pub struct Problem {
    keys: Vec<String>,
    fix: String,
}

impl Problem {
    pub fn new(keys: &[&str], fix: impl ToString) -> Self {
        Self { keys: keys.iter().map(|key| key.to_string()).collect(), fix: fix.to_string() }
    }
}

/// A file's text, and where it came from.
#[derive(Clone)]
pub struct Source {
    pub path: PathBuf,
    pub text: String,
    /// Relative paths start here.
    pub folder: PathBuf,
}

impl Source {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Self::new(path, file::read_text(path, file::LARGEST_FILE)?)
    }

    pub fn new(path: &Path, text: String) -> anyhow::Result<Self> {
        let folder = absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
        Ok(Self { path: path.to_owned(), text, folder })
    }

    /// Names the file, the line and the keys.
    pub fn explain(&self, problem: Problem) -> anyhow::Error {
        self.explain_at(file::line_of(&self.text, &problem.keys), problem)
    }

    fn explain_at(&self, line: u64, Problem { keys, fix }: Problem) -> anyhow::Error {
        let keys = if keys.is_empty() { String::new() } else { keys.join(".") + ": " };
        let message = format!("{}:{line}: {keys}{fix}", self.path.display());
        anyhow!(crate::output::printable(&message))
    }
}

pub struct Settings {
    pub source: Source,
    pub gateway: Section,
    pub coordinator: Section,
    pub directory: Directory,
    /// The other files that it was made from.
    pub pages: Vec<PathBuf>,
}

impl Settings {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        Self::parse(Source::read(path)?)
    }

    pub fn parse(source: Source) -> anyhow::Result<Self> {
        let file = file::parse(&source)?;
        let (defaults, mut pages) = (file.defaults.unwrap_or_default(), Pages::new());
        let actors = file.actors.unwrap_or_default().into_iter();
        let actors: BTreeMap<_, _> =
            actors.map(|(name, keys)| (name, keys.unwrap_or_default())).collect();
        let listings = spec::resolve_all(&actors, &defaults, &source.folder, &mut pages);
        let directory = listings
            .and_then(|listings| Directory::new(listings, (&source.text, &pages)))
            .map_err(|problem| source.explain(problem))?;
        let (folder, own_pages) = (source.folder.as_path().into(), pages.clone());
        let directory =
            directory.with_defaults(Defaults { keys: defaults, folder, pages: own_pages });
        Ok(Self {
            gateway: file.gateway.unwrap_or_default(),
            coordinator: file.coordinator.unwrap_or_default(),
            directory,
            pages: pages.into_keys().collect(),
            source,
        })
    }
}

/// For editors. It says nothing yet of the keys in `gateway` and `coordinator`.
pub fn schema() -> serde_json::Value {
    let generator = schemars::generate::SchemaSettings::draft07().into_generator();
    generator.into_root_schema_for::<file::File>().to_value()
}
