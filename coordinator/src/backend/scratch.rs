//! Telling scratch space from data, among the volumes that a stop empties.

/// By convention, nothing beneath a folder of one of these names has to outlive its program.
const SCRATCH_FOLDERS: [&str; 11] =
    ["tmp", "temp", "scratch", "run", "shm", "lock", "sockets", "cache", "caches", "log", "logs"];

/// Returns whether a mount point is one like `/tmp`, `/var/run/app` or `/home/app/.cache`.
pub fn is_scratch(path: &str) -> bool {
    path.split(['/', '.', '-', '_']).any(|word| SCRATCH_FOLDERS.contains(&word))
}
