//! The state folder of a `rouse run`. Envoy and the coordinator are restarted from the files in it,
//! so the supervisor makes the folder again if somebody deletes it.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
};

use rouse_system::state;

/// The file in the state folder that holds the settings which were last applied.
pub const LAST_GOOD_FILE: &str = "last-good.yaml";
/// The file in the state folder that holds the operator's token, unless the user gives another.
pub const TOKEN_FILE: &str = "operator-token";

/// A state folder that this process has locked.
pub struct StateFolder {
    /// The folder's absolute path.
    pub path: PathBuf,
    lock: File,
    /// The files that are written again if the folder is deleted, with their content.
    files: Vec<(PathBuf, Vec<u8>)>,
}

impl StateFolder {
    /// Wraps a folder and the lock that `state::occupy` has returned for it.
    pub fn new(path: PathBuf, lock: File) -> Self {
        Self { path, lock, files: Vec::new() }
    }

    /// Keeps a copy of the files that the run has written at its start, here and in `sds_folder`.
    /// Those that change later are left out, since an old copy would be wrong.
    pub fn remember_files(&mut self, sds_folder: &Path) {
        let is_fixed = |path: &PathBuf| {
            let is_of_kind = |kind: &str| path.extension().is_some_and(|own| own == kind);
            let is_config = ["yaml", "json", "wasm"].into_iter().any(is_of_kind);
            (is_config && !path.ends_with(LAST_GOOD_FILE)) || path.ends_with(TOKEN_FILE)
        };
        let folders =
            [&self.path, sds_folder].into_iter().filter(|one| one.starts_with(&self.path));
        let paths = folders.flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
        self.files = paths
            .filter(is_fixed)
            .filter_map(|path| Some((path.clone(), fs::read(path).ok()?)))
            .collect();
    }

    /// Makes the folder again if it has been deleted, enters it, and returns whether it had to.
    pub fn restore(&mut self) -> anyhow::Result<bool> {
        let was_deleted = state::reoccupy(&self.path, &mut self.lock)?;
        if was_deleted {
            env::set_current_dir(&self.path)?;
            for (path, content) in &self.files {
                path.parent().map(state::make_private).transpose()?;
                state::replace(path, content)?;
            }
        }
        Ok(was_deleted)
    }
}
