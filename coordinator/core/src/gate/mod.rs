//! The limits that stand between requests and a backend, so that Rouse never makes an overload
//! worse. docs/reference/overload.md describes them for operators.
//!
//! `share` divides each limit fairly between spaces. `pool` is a limit on calls under way, with a
//! `queue` for each share, and it serves lookups, resumes, suspends and probes alike. Each backend
//! also has a gate for its lookups (`gates`, `lookups`), which shares calls between requests
//! (`actor_lookups`) and has a `limit` that follows the backend's latency.

mod actor_lookups;
mod gates;
mod known_names;
mod limit;
mod lookups;
mod pool;
mod queue;
mod share;

pub(crate) use self::{
    gates::Gates,
    lookups::{LookupGate, LookupResult},
    share::Quota,
};
pub use self::{
    pool::{Permit, Pool, PoolUsage},
    queue::Priority,
    share::{Share, Spaces},
};
