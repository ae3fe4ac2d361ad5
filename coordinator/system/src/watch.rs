//! This module notices that files have been saved. The coordinator watches `rouse.yaml` and its
//! waiting pages with it, and `rouse run` watches Envoy's certificates.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::sleep;

/// The interval at which the files are checked. Unlike notifications, polling also works with a
/// symbolic link that is swapped, a bind mount and a network file system.
const POLL: Duration = Duration::from_millis(200);
/// A file is read only once it has stayed the same for this long.
const SETTLING: Duration = Duration::from_millis(500);

/// A file's inode, size and change time, or `None` if the file cannot be found.
type Stamp = Option<(u64, u64, i64, i64)>;

/// A watch on one main file and any number of others, which polls their metadata.
pub struct Watcher {
    files: Vec<(PathBuf, Stamp)>,
}

impl Watcher {
    /// Starts watching the main file. If the file exists, one change is reported at the start,
    /// since it may have changed since the caller read it.
    pub fn new(path: &Path) -> Self {
        Self { files: vec![(path.to_owned(), None)] }
    }

    /// Watches `paths` beside the main file, in place of those from any earlier call.
    pub fn watch_too(&mut self, paths: &[PathBuf]) {
        self.files.truncate(1);
        self.files.extend(paths.iter().map(|path| (path.clone(), stamp(path))));
    }

    /// Waits until any of the files has been changed, created or removed.
    pub async fn until_changed(&mut self) {
        while !self.has_changed() {
            sleep(POLL).await;
        }
    }

    /// Waits until no file has changed for half a second, so that none is read half-written.
    pub async fn until_settled(&mut self) {
        self.has_changed();
        loop {
            sleep(SETTLING).await;
            if !self.has_changed() {
                return;
            }
        }
    }

    /// Returns whether any file has changed since the last call.
    fn has_changed(&mut self) -> bool {
        self.files.iter_mut().fold(false, |any, (path, last)| {
            let now = stamp(path);
            any | (std::mem::replace(last, now) != now)
        })
    }
}

fn stamp(path: &Path) -> Stamp {
    let file = fs::metadata(path).ok()?;
    Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}
