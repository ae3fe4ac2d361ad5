//! Noticing that the file has been saved.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::sleep;

/// By polling, which also sees a link that is swapped, a bind mount and a network file system.
const POLL: Duration = Duration::from_millis(200);
/// A file is read only once it has stayed the same for this long.
const SETTLING: Duration = Duration::from_millis(500);

type Stamp = Option<(u64, u64, i64, i64)>;

pub struct Watcher {
    files: Vec<(PathBuf, Stamp)>,
}

impl Watcher {
    /// It reports one change at the start, since the file may have changed since it was read.
    pub fn new(path: &Path) -> Self {
        Self { files: vec![(path.to_owned(), None)] }
    }

    /// Beside the first file, in place of any others.
    pub fn watch_too(&mut self, paths: &[PathBuf]) {
        self.files.truncate(1);
        self.files.extend(paths.iter().map(|path| (path.clone(), stamp(path))));
    }

    pub async fn until_changed(&mut self) {
        while !self.has_changed() {
            sleep(POLL).await;
        }
    }

    pub async fn until_settled(&mut self) {
        self.has_changed();
        loop {
            sleep(SETTLING).await;
            if !self.has_changed() {
                return;
            }
        }
    }

    /// Since it was last asked.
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
