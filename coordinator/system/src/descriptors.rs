//! This module divides the file descriptors that a process may have, so that no one use takes them
//! all. `rouse serve` takes its limits on calls and connections from here, and the gateway crate
//! takes Envoy's limit on clients.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The number of file descriptors that a process may have open.
#[derive(Clone, Copy)]
pub struct Descriptors(usize);

impl Descriptors {
    /// Returns this process's hard limit. Both Rouse and Envoy raise their soft limit to it.
    pub fn allowed() -> Self {
        let most = getrlimit(Resource::Nofile).maximum;
        Self(most.and_then(|most| most.try_into().ok()).unwrap_or(usize::MAX))
    }

    /// Raises this process's soft limit, which is often only 1024, to the hard limit, and returns
    /// the hard limit. A failure to raise it is ignored.
    pub fn claim() -> Self {
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        Self::allowed()
    }

    /// Returns how many resume calls may be under way at once, which is half of the descriptors.
    pub fn for_resumes(self) -> usize {
        (self.0 / 2).max(1)
    }

    /// Returns how many lookups may be under way at once. As many again are allowed for ready
    /// probes, and overdue lookups may take four times this number.
    pub fn for_checks(self) -> usize {
        (self.0 / 16).clamp(2, 1024)
    }

    /// Returns how many connections that have yet to be served each of a coordinator's ports may
    /// keep open.
    pub fn for_pending_connections(self) -> usize {
        (self.0 / 16).clamp(2, 256)
    }

    /// Returns how many client connections Envoy may accept, which is three quarters of the
    /// descriptors. The rest are for its connections to actors and coordinators.
    pub fn for_clients(self) -> usize {
        self.0 / 4 * 3
    }
}
