//! Credentials in files that are replaced while Rouse runs.

use std::{fmt, fs::File, io::Read, path::PathBuf};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tracing::{info, warn};

const LARGEST_FILE: u64 = 4 << 20;

/// A path, with the flag to name if something is wrong with it.
#[derive(Clone, Debug)]
pub struct FlagFile {
    pub flag: String,
    pub path: PathBuf,
}

impl FlagFile {
    pub fn given(flag: impl Into<String>, path: Option<&PathBuf>) -> Option<Self> {
        path.map(|path| Self { flag: flag.into(), path: path.clone() })
    }

    /// As UTF-8 with no byte order mark, however it was saved.
    pub fn read(&self) -> anyhow::Result<Vec<u8>> {
        Ok(encoding_rs::UTF_8.decode(&self.read_raw()?).0.as_bytes().to_vec())
    }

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

/// A value built from files, and built again when they change. While they are missing or
/// half-written, the last good value stands.
pub struct Rotating<T> {
    files: Vec<FlagFile>,
    build: Build<T>,
    current: Mutex<(Vec<Vec<u8>>, T)>,
}

impl<T: Clone> Rotating<T> {
    pub fn load(
        files: Vec<FlagFile>,
        build: impl Fn() -> anyhow::Result<T> + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        let current = Mutex::new((read_all(&files)?, build()?));
        Ok(Self { files, build: Box::new(build), current })
    }

    /// Reads the files each time: they are small, and a stale credential fails requests.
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
