//! Where Rouse keeps its files for the user who runs it.

use std::{
    env,
    fs::{self, DirBuilder, File, TryLockError},
    hash::{BuildHasher, Hash},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};

pub fn home() -> anyhow::Result<PathBuf> {
    let named = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let usual = || env::home_dir().map(|home| home.join(".local/state"));
    Ok(named.or_else(usual).context("there is no home folder; give --state-dir")?.join("rouse"))
}

/// A short name that is the same each time.
pub fn digest(subject: impl Hash) -> String {
    format!("{:016x}", fnv::FnvBuildHasher::default().hash_one(subject))
}

/// One for each config.
pub fn folder_for(config: &Path) -> anyhow::Result<PathBuf> {
    let config = std::path::absolute(config)?;
    // Only the folder, since the file may be a link that moves.
    let folder = config.parent().map(Path::canonicalize).transpose()?.unwrap_or_default();
    Ok(home()?.join(digest((folder, config.file_name()))))
}

pub fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Makes the folder, and keeps any other Rouse out until the file is dropped.
pub fn occupy(folder: &Path) -> anyhow::Result<File> {
    let name = folder.display();
    let lock = make_private(folder).and_then(|()| File::create(folder.join("lock")));
    let lock = lock.with_context(|| format!("--state-dir: cannot write in {name}"))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("another Rouse is running with {name}; stop it, or give another --state-dir")
        }
        other => Ok(other.map(|()| lock)?),
    }
}

/// A crash leaves the old content or the new.
pub fn replace(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    let draft = path.with_extension("new");
    fs::write(&draft, content)?;
    fs::rename(draft, path)
}
