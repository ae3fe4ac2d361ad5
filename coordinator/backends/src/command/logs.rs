//! This module keeps track of what programs have written: the log files that keepers write, for
//! `rouse logs`, and the last lines of the programs that have ended, for `rouse why`.

use std::{fs, io, num::NonZeroUsize, path::PathBuf};

use lru::LruCache;
use parking_lot::Mutex;
use rouse_core::LogPart;
use rouse_proto::ActorId;
use rouse_system::log_file;

use super::{program::RecentOutput, table::file_name};

/// The number of ended programs whose output is kept. A client can invent any number of names in a
/// family, so without this limit the logs could fill the disk.
const REMEMBERED_PROGRAMS: NonZeroUsize = NonZeroUsize::new(500).unwrap();

/// The output of one state folder's programs.
pub struct Logs {
    folder: PathBuf,
    /// The last lines of each program that has ended, in the order in which they ended.
    ended: Mutex<LruCache<ActorId, RecentOutput>>,
}

impl Logs {
    /// Takes note of the logs that are in `folder` already.
    pub fn open(folder: PathBuf) -> Self {
        let describe = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let actor = name.strip_prefix('@')?.strip_suffix(".log")?.replace('.', "/");
            Some((entry.metadata().ok()?.modified().ok()?, actor.parse::<ActorId>().ok()?))
        };
        let mut found: Vec<_> =
            fs::read_dir(&folder).into_iter().flatten().flatten().filter_map(describe).collect();
        found.sort();
        // The folder has the logs of running programs too, so there may be more than the limit. All
        // are noted, and `note_end` deletes those that are too many.
        let capacity = REMEMBERED_PROGRAMS.max(found.len().try_into().unwrap_or(NonZeroUsize::MIN));
        let mut ended = LruCache::sparse(capacity);
        found.into_iter().for_each(|(_, actor)| _ = ended.put(actor, RecentOutput::default()));
        Self { folder, ended: Mutex::new(ended) }
    }

    /// Returns the path of the actor's log, which may not exist.
    pub fn path(&self, actor: &ActorId) -> PathBuf {
        self.folder.join(file_name(actor) + ".log")
    }

    /// Keeps the last lines of a program that has ended, and deletes the logs of those that ended
    /// longest ago, beyond the limit.
    pub fn note_end(
        &self,
        actor: &ActorId,
        lines: RecentOutput,
        is_running: impl Fn(&ActorId) -> bool,
    ) {
        let mut ended = self.ended.lock();
        ended.pop(actor);
        while ended.len() >= REMEMBERED_PROGRAMS.get()
            && let Some((oldest, _)) = ended.pop_lru()
        {
            if !is_running(&oldest) {
                log_file::remove(&self.path(&oldest));
            }
        }
        ended.put(actor.clone(), lines);
    }

    /// Returns the last lines of the actor's last run, if that is remembered.
    pub fn last_lines(&self, actor: &ActorId) -> Option<RecentOutput> {
        self.ended.lock().peek(actor).cloned()
    }

    /// Reads the last `lines` lines of the actor's log, or all that has come after `cursor`.
    pub fn read(&self, actor: &ActorId, lines: usize, cursor: Option<&str>) -> io::Result<LogPart> {
        let (bytes, end) = log_file::read(&self.path(actor), cursor)?;
        let last = bytes.split_inclusive(|byte| *byte == b'\n').rev();
        let size: usize =
            last.take(if cursor.is_some() { usize::MAX } else { lines }).map(<[u8]>::len).sum();
        Ok(LogPart { bytes: bytes[bytes.len() - size..].to_vec(), cursor: end })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_logs_of_the_last_programs_to_end_and_of_those_that_run_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let actors: Vec<ActorId> = (0..600).map(|n| format!("x/n{n}").parse().unwrap()).collect();
        for some in actors.chunks(300) {
            let logs = Logs::open(folder.path().into());
            for actor in some {
                fs::write(logs.path(actor), "one\ntwo\nthree").unwrap();
                logs.note_end(actor, RecentOutput::default(), |other| *other == actors[0]);
            }
        }
        let logs = Logs::open(folder.path().into());
        let kept = actors[1..].iter().filter(|actor| logs.path(actor).exists()).count();
        assert!((499..=500).contains(&kept) && logs.path(&actors[0]).exists(), "{kept}");
        assert_eq!(logs.read(&actors[599], 2, None).unwrap().bytes, b"two\nthree");
    }
}
