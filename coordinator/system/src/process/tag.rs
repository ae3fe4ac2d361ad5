//! This module marks a program's processes, so that they can be found after their keeper has been
//! killed or their state folder has been deleted.
//!
//! The mark is the soft value of `RLIMIT_LOCKS`, a limit that Linux has not enforced since 2.4.
//! Every child inherits it. Unlike an environment variable, it outlasts a daemon that rewrites its
//! title, and unlike a session or a process group, it is not reused and cannot be left by accident.

use std::{collections::BTreeSet, fs, os::unix::fs::MetadataExt, path::Path};

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::{
    census,
    tree::{self, Process},
};
use crate::Digest;

/// The number of a tag's low bits that stand for the actor. The 28 above them stand for the state
/// folder, and the next is always set, so that no limit which somebody means is taken for a tag.
const ACTOR_BITS: u32 = 34;

/// The mark that the processes of one actor in one state folder have, and its keeper too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessTag(u64);

impl ProcessTag {
    /// Returns the tag for an actor's processes, which is the same for every Rouse that uses the
    /// folder. A container can have a folder at the same path, so its namespace and root count too.
    pub fn new(state_folder: &Path, actor: &str) -> Self {
        let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        let device = fs::metadata("/").map_or(0, |root| root.dev());
        let folder =
            Digest::default().path(state_folder).path(&namespace).bytes(&device.to_le_bytes());
        // The digest's low bits are the poorly mixed ones, so its halves are folded together.
        let fold = |digest: Digest, bits: u32| {
            let number = digest.number();
            (number ^ (number >> 32)) % (1 << bits)
        };
        let actor = Digest::default().text(actor);
        Self(1 << 62 | fold(folder, 28) << ACTOR_BITS | fold(actor, ACTOR_BITS))
    }

    /// Marks this process and all that it starts from now on. That fails silently where the hard
    /// limit has been lowered, and the processes can then be found only through their keeper.
    pub(super) fn mark_this_process(self) {
        #[cfg(target_os = "linux")]
        {
            use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
            let limit = Rlimit { current: Some(self.0), ..getrlimit(Resource::Locks) };
            let _ = setrlimit(Resource::Locks, limit);
        }
    }

    fn of(pid: Pid) -> Option<Self> {
        let limits = fs::read_to_string(tree::proc_path(pid, "limits")).ok()?;
        let (_, values) = limits.split_once("Max file locks")?;
        values.split_whitespace().next()?.parse().ok().map(Self)
    }

    /// Reads a process's tag with one system call. Unlike a look in `/proc`, that fails for another
    /// user's process unless Rouse is root.
    #[cfg(target_os = "linux")]
    #[allow(unsafe_code, reason = "rustix can read another process's limit only by setting it")]
    pub(super) fn ask_kernel(pid: Pid) -> Option<Self> {
        use nix::libc::{RLIMIT_LOCKS, prlimit64, rlimit64};

        let mut limit = rlimit64 { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: With no new limit, the call changes nothing, and writes only to `limit`.
        let status =
            unsafe { prlimit64(pid.as_raw_pid(), RLIMIT_LOCKS, std::ptr::null(), &mut limit) };
        (status == 0).then_some(Self(limit.rlim_cur))
    }

    /// Other systems run no programs, so no process has a tag there.
    #[cfg(not(target_os = "linux"))]
    pub(super) fn ask_kernel(_: Pid) -> Option<Self> {
        None
    }

    /// Returns whether the other tag is that of another actor in the same state folder.
    pub(super) fn is_sibling_of(self, other: Self) -> bool {
        self != other && self.0 >> ACTOR_BITS == other.0 >> ACTOR_BITS
    }

    /// Returns the processes that have this tag, and those below them, parents first.
    pub fn processes(self) -> Vec<Process> {
        tree::trees(census::candidates(self), |process| Self::of(process.pid) == Some(self))
    }

    /// Returns the tags of the actors in a state folder that have a process.
    pub fn in_use(state_folder: &Path) -> BTreeSet<Self> {
        let folder = Self::new(state_folder, "").0 >> ACTOR_BITS;
        let own_tag = |pid| {
            Self::of(pid)
                .filter(|tag| tag.0 >> ACTOR_BITS == folder && Process::read(pid).is_some())
        };
        tree::all_ids().filter_map(own_tag).collect()
    }
}

/// The default tag belongs to no actor.
impl Default for ProcessTag {
    fn default() -> Self {
        Self(1 << 62)
    }
}

impl std::fmt::Display for ProcessTag {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:x}", self.0)
    }
}
