//! This module tells scratch space from data, among the volumes that a stop empties. The Docker and
//! Kubernetes hazard checks use it, so that a temporary folder does not keep an actor awake.

use std::path::Path;

/// The folders beneath which, by convention, nothing has to outlive its program.
const SCRATCH_PATHS: [&str; 5] = ["/run", "/var/run", "/var/lock", "/var/log", "/dev/shm"];
/// The names that mark a folder as scratch space, wherever it is. `log` is not among them, since
/// outside `/var` databases and queues keep their data under that name.
const SCRATCH_NAMES: [&str; 5] = ["tmp", "temp", "scratch", "cache", ".cache"];

/// Returns whether a mount point is one like `/tmp`, `/var/run/app` or `/home/app/.cache`.
pub fn is_scratch(path: &str) -> bool {
    SCRATCH_PATHS.iter().any(|scratch| Path::new(path).starts_with(scratch))
        || path.split('/').any(|name| SCRATCH_NAMES.contains(&name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_conventional_name_makes_scratch_space() {
        for path in ["/tmp", "/run/", "/var/run/app", "/var/log/nginx", "/home/app/.cache"] {
            assert!(is_scratch(path), "{path}");
        }
        for path in ["/data", "/var/lib/kafka-logs", "/raft/log", "/srv/run", "/runs", "/tmp-db"] {
            assert!(!is_scratch(path), "{path}");
        }
    }
}
