//! This module reads credentials from files that may be replaced while Rouse runs. The TLS configs
//! in `tls` and the bearer tokens in `token` are built on it.

use std::{fmt, fs::File, io::Read, path::PathBuf};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tracing::{info, warn};

const LARGEST_FILE: u64 = 4 << 20;

/// The path of a credential's file, with the flag to name if something is wrong with it. It is
/// displayed as `FLAG PATH`.
#[derive(Clone, Debug)]
pub struct FlagFile {
    /// The flag or setting that gave the path, such as `--tls-cert`.
    pub flag: String,
    /// The path as the user gave it.
    pub path: PathBuf,
}

impl FlagFile {
    /// Returns the file that an optional flag names, or `None` if the flag was not given.
    pub fn given(flag: impl Into<String>, path: Option<&PathBuf>) -> Option<Self> {
        path.map(|path| Self { flag: flag.into(), path: path.clone() })
    }

    /// Reads the file as UTF-8 with no byte order mark, even if it was saved with one or as UTF-16.
    pub fn read(&self) -> anyhow::Result<Vec<u8>> {
        Ok(encoding_rs::UTF_8.decode(&self.read_raw()?).0.as_bytes().to_vec())
    }

    /// Reads the file's bytes unchanged. A file above 4 MiB is an error.
    pub fn read_raw(&self) -> anyhow::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(&self.path)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
            .with_context(|| format!("{self}: cannot read it"))?;
        ensure!(bytes.len() as u64 <= LARGEST_FILE, "{self}: too large to be a credential");
        Ok(bytes)
    }
}

impl fmt::Display for FlagFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.flag, self.path.display())
    }
}

type Build<T> = Box<dyn Fn() -> anyhow::Result<T> + Send + Sync>;

/// A value that is built from files, and built again when they change. While they are missing or
/// half-written, the last good value stays in use.
pub struct Rotating<T> {
    files: Vec<FlagFile>,
    build: Build<T>,
    /// The contents of the files when the value was last built, and that value.
    current: Mutex<(Vec<Vec<u8>>, T)>,
}

impl<T: Clone> Rotating<T> {
    /// Builds the first value, and fails if a file cannot be read or `build` fails. `build` reads
    /// the files itself, and is called again whenever the content of one of `files` has changed.
    pub fn load(
        files: Vec<FlagFile>,
        build: impl Fn() -> anyhow::Result<T> + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        let current = Mutex::new((read_all(&files)?, build()?));
        Ok(Self { files, build: Box::new(build), current })
    }

    /// Returns the value, after rebuilding it if a file has changed. Every call reads the files,
    /// since they are small and a stale credential fails requests.
    pub fn get(&self) -> T {
        if let Err(error) = self.refresh() {
            warn!(cause = format!("{error:#}"), "keeping the last good credentials");
        }
        self.current.lock().1.clone()
    }

    fn refresh(&self) -> anyhow::Result<()> {
        let contents = read_all(&self.files)?;
        let mut current = self.current.lock();
        if current.0 != contents {
            *current = (contents, (self.build)()?);
            let flags: Vec<_> = self.files.iter().map(|file| file.flag.as_str()).collect();
            info!(flags = flags.join(" "), "loaded new credentials");
        }
        Ok(())
    }
}

fn read_all(files: &[FlagFile]) -> anyhow::Result<Vec<Vec<u8>>> {
    files.iter().map(FlagFile::read_raw).collect()
}
