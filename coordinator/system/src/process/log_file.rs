//! This module keeps a program's output in files of a bounded size, and reads it back. A keeper
//! writes the files, and the command backend reads them for `rouse logs`.
//!
//! Output goes to one file until that is full. The file then takes the place of the one before it,
//! so an actor never has more than two.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use crate::state;

/// The size at which a file is full, in bytes.
const LARGEST_FILE: u64 = 1 << 20;

/// The writing end of one actor's log.
pub struct LogWriter {
    path: PathBuf,
    file: Option<File>,
}

impl LogWriter {
    /// Returns a writer that appends to the log at `path`. No file is made until there is output.
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: None }
    }

    /// Appends to the log. What cannot be written, as on a full disk, is dropped, and the next call
    /// tries again. A log that has been deleted is made again.
    pub fn append(&mut self, bytes: &[u8]) {
        self.file = self.open_with_room(bytes.len() as u64).ok();
        let _ = self.file.as_mut().map(|file| file.write_all(bytes));
    }

    fn open_with_room(&mut self, needed: u64) -> io::Result<File> {
        let exists = |file: &File| file.metadata().is_ok_and(|file| file.nlink() > 0);
        let file = self.file.take().filter(exists).map_or_else(|| self.open(), Ok)?;
        if file.metadata()?.len() + needed <= LARGEST_FILE {
            return Ok(file);
        }
        fs::rename(&self.path, older(&self.path))?;
        self.open()
    }

    fn open(&self) -> io::Result<File> {
        self.path.parent().map(state::make_private).transpose()?;
        File::options().create(true).append(true).mode(0o600).open(&self.path)
    }
}

fn older(path: &Path) -> PathBuf {
    path.with_added_extension("1")
}

/// Deletes the log at `path`.
pub fn remove(path: &Path) {
    let _ = [fs::remove_file(older(path)), fs::remove_file(path)];
}

/// Returns the output in the log at `path`, and a cursor for its end. With the cursor of an earlier
/// call, it returns only what has been added since. A log that does not exist is empty.
pub fn read(path: &Path, after: Option<&str>) -> io::Result<(Vec<u8>, String)> {
    // The newer file is opened first. If the log moves on in between, both are then the same file.
    let mut files = Vec::new();
    for path in [path, &older(path)] {
        match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            file => files.insert(0, file.and_then(|file| Ok((identity(&file)?, file)))?),
        }
    }
    files.dedup_by(|one, other| one.0 == other.0);
    let place = after.and_then(|cursor| {
        let (name, offset) = cursor.rsplit_once('-')?;
        Some((files.iter().position(|(own, _)| own == name)?, offset.parse().ok()?))
    });
    let (first, mut offset) = place.unwrap_or((0, 0));
    let (mut bytes, mut cursor) = (Vec::new(), String::new());
    for (name, file) in &mut files[first..] {
        file.seek(SeekFrom::Start(offset))?;
        let size = file.take(LARGEST_FILE).read_to_end(&mut bytes)?;
        (cursor, offset) = (format!("{name}-{}", offset + size as u64), 0);
    }
    Ok((bytes, cursor))
}

/// Returns a name that a file keeps when it is renamed. An inode's number alone would not do, since
/// the next file may get it.
fn identity(file: &File) -> io::Result<String> {
    let file = file.metadata()?;
    let born = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Ok(format!("{}.{}", file.ino(), born.unwrap_or_default().as_nanos()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follower_gets_every_byte_once_while_the_files_stay_small_and_private() {
        let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let path = folder.path().join("logs/a.log");
        let (mut writer, mut written, mut seen) = (LogWriter::new(path.clone()), vec![], vec![]);
        let mut cursor = read(&path, None).unwrap().1;
        for round in 0..60 {
            for _ in 0..rng.usize(..120) {
                let chunk = vec![rng.u8(..); rng.usize(1..4096)];
                writer.append(&chunk);
                written.extend(chunk);
            }
            let new;
            (new, cursor) = read(&path, Some(&cursor)).unwrap();
            seen.extend(new);
            if round == 20 {
                fs::remove_dir_all(folder.path().join("logs")).unwrap();
            }
        }
        assert!(seen == written && written.len() as u64 > 4 * LARGEST_FILE);
        assert!(written.ends_with(&read(&path, None).unwrap().0));
        let files: Vec<_> = fs::read_dir(folder.path().join("logs")).unwrap().flatten().collect();
        assert_eq!(files.len(), 2);
        for file in files.iter().map(|entry| entry.metadata().unwrap()) {
            assert!(file.len() <= LARGEST_FILE && file.mode() & 0o077 == 0);
        }
    }
}
