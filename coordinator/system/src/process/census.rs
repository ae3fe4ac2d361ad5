//! This module narrows down which of the machine's processes can be one program's.
//!
//! Linux does not list a process's descendants, so `tree` has to ask every process for its parent.
//! If each of a thousand programs did that for all the others' processes, pausing them together would
//! take half a minute. A process's tag is far cheaper to ask for, and rules most of them out.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;
use rustix::process::Pid;

use super::{ProcessTag, tree};

/// Every process that was found in one pass over `/proc`, each with its tag if that could be read.
struct Census {
    began: Instant,
    processes: Vec<(Pid, Option<ProcessTag>)>,
}

/// The lock is held while a census is taken, so the threads that ask meanwhile share the next one.
static LAST: Mutex<Option<Arc<Census>>> = Mutex::new(None);

/// Returns the id of every process that exists now, except those of the state folder's other actors.
pub fn candidates(tag: ProcessTag) -> Vec<Pid> {
    let census = begun_after(Instant::now());
    let may_be_own =
        |other: &Option<ProcessTag>| !other.is_some_and(|other| tag.is_sibling_of(other));
    census.processes.iter().filter(|(_, other)| may_be_own(other)).map(|(pid, _)| *pid).collect()
}

fn begun_after(asked: Instant) -> Arc<Census> {
    let mut last = LAST.lock();
    last.take_if(|census| census.began <= asked);
    let take = || {
        let began = Instant::now();
        let processes = tree::all_ids().map(|pid| (pid, ProcessTag::ask_kernel(pid))).collect();
        Arc::new(Census { began, processes })
    };
    last.get_or_insert_with(take).clone()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::process::Command;

    use rustix::process::{Resource, Rlimit, prlimit};

    use super::*;

    #[test]
    fn only_the_processes_of_the_folders_other_actors_are_left_out() {
        let tag = |folder: &str, actor| ProcessTag::new(folder.as_ref(), actor);
        let own = tag("/one", "a");
        for (other, is_candidate) in [
            (None, true),
            (Some(own), true),
            (Some(tag("/two", "b")), true),
            (Some(tag("/one", "b")), false),
        ] {
            let mut child = Command::new("sleep").arg("60").spawn().unwrap();
            let pid = Pid::from_child(&child);
            let current = other.map(|tag| u64::from_str_radix(&tag.to_string(), 16).unwrap());
            prlimit(Some(pid), Resource::Locks, Rlimit { current, maximum: None }).unwrap();
            let is_found = candidates(own).contains(&pid);
            child.kill().and_then(|()| child.wait()).unwrap();
            assert_eq!(is_found, is_candidate, "{other:?}");
        }
    }
}
