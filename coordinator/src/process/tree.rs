//! Signals for all that a keeper has started. It is their reaper, so none can leave its tree.

use std::{collections::HashMap, fs};

use rustix::process::{Pid, Signal, kill_process};

pub fn descendants(root: Pid) -> Vec<Pid> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for (pid, parent) in fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(parentage)
    {
        children.entry(parent).or_default().push(pid);
    }
    let (mut found, mut next) = (vec![root], 0);
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found.split_off(1)
}

fn parentage(entry: fs::DirEntry) -> Option<(Pid, Pid)> {
    let pid = |text: &str| Pid::from_raw(text.parse().ok()?);
    let own = pid(entry.file_name().to_str()?)?;
    let stat = fs::read(entry.path().join("stat")).ok()?;
    // The program's name comes first, in brackets, and may hold anything.
    let after_name = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    Some((own, pid(after_name.split_whitespace().nth(1)?)?))
}

pub fn signal(processes: &[Pid], signal: Signal) {
    for pid in processes {
        let _ = kill_process(*pid, signal);
    }
}

/// Returns those that it froze. It looks again, since one may fork before its signal.
pub fn freeze(root: Pid) -> Vec<Pid> {
    let mut frozen = Vec::new();
    loop {
        let all = descendants(root);
        signal(&all, Signal::STOP);
        if all.iter().all(|pid| frozen.contains(pid)) {
            return all;
        }
        frozen = all;
    }
}
