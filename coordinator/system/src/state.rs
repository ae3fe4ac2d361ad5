//! This module finds, locks and writes the folders in which Rouse keeps its files for the user who
//! runs it. `rouse run` and the command backend keep there what lets a later process take over.

use std::{
    env,
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};

use crate::digest::Digest;

/// Returns the folder that holds all of this user's Rouse state, which is `$XDG_STATE_HOME/rouse`
/// or else `~/.local/state/rouse`. It may not exist yet.
pub fn home() -> anyhow::Result<PathBuf> {
    let named = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let default = || env::home_dir().map(|home| home.join(".local/state"));
    Ok(named.or_else(default).context("there is no home folder; give --state-dir")?.join("rouse"))
}

/// Returns the default state folder for a config file. Each file has its own, named after a hash of
/// its path.
pub fn folder_for(config: &Path) -> anyhow::Result<PathBuf> {
    let config = std::path::absolute(config)?;
    // Only the folder is made canonical, since the file may be a symbolic link whose target
    // changes.
    let folder = config.parent().map(Path::canonicalize).transpose()?.unwrap_or_default();
    Ok(home()?.join(Digest::default().path(&folder).optional_file_name(config.file_name()).name()))
}

/// Creates a folder and any missing parents, which only this user may enter. A folder that exists
/// keeps its permissions.
pub fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Creates a state folder and locks it, which keeps any other Rouse out until the returned file is
/// dropped. Fails at once if another process has the lock.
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

/// Makes and locks the folder again if it has been deleted since `lock` came from [`occupy`].
/// Returns whether it had to.
pub fn reoccupy(folder: &Path, lock: &mut File) -> anyhow::Result<bool> {
    let is_deleted = lock.metadata()?.nlink() == 0;
    if is_deleted {
        *lock = occupy(folder)?;
    }
    Ok(is_deleted)
}

/// Writes a file by renaming a temporary one over it, so that a crash of the process leaves either
/// the old content or the new. Only this user may read the file.
pub fn replace(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(content.as_ref())?;
    fs::rename(draft, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_folder_has_the_name_that_the_last_release_gave_it() {
        assert!(
            folder_for("/tmp/rouse.yaml".as_ref()).unwrap().ends_with("rouse/b49646a4357917de")
        );
    }
}
