//! How the file descriptors that a process may have are divided, so that no one use takes them all.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[derive(Clone, Copy)]
pub struct Descriptors(usize);

impl Descriptors {
    /// The hard limit. Both Rouse and Envoy raise their own limit to it.
    pub fn allowed() -> Self {
        let most = getrlimit(Resource::Nofile).maximum;
        Self(most.and_then(|most| most.try_into().ok()).unwrap_or(usize::MAX))
    }

    /// The usual soft limit is 1024.
    pub fn claim() -> Self {
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        Self::allowed()
    }

    pub fn for_resumes(self) -> usize {
        (self.0 / 2).max(1)
    }

    /// For lookups, and as many again for probes. Overdue lookups may take four times this.
    pub fn for_checks(self) -> usize {
        (self.0 / 16).clamp(2, 1024)
    }

    /// For each of a coordinator's ports: connections that have yet to be served.
    pub fn for_newcomers(self) -> usize {
        (self.0 / 16).clamp(2, 256)
    }

    /// In Envoy. The rest are for its connections to actors and coordinators.
    pub fn for_clients(self) -> usize {
        self.0 / 4 * 3
    }
}
