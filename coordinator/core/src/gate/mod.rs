//! What stands between requests and a backend: limits that are shared fairly between spaces, and
//! for lookups a limit that follows what the backend gets done.

mod lane;
mod limit;
mod lookups;
mod names;
mod pool;
mod queue;
mod share;

pub(crate) use self::{
    lookups::{Lookup, Lookups},
    share::Quota,
};
pub use self::{
    pool::{Place, Pool, Usage},
    queue::Turn,
    share::{Share, Spaces},
};
