//! This module is the filter for one configuration on one of Envoy's threads. A host passes Envoy's
//! callbacks to a [`Worker`], which gets its decisions from the crate's other modules and carries
//! them out through [`crate::host::Host`].
//!
//! `Worker` is defined in `state`, and most other files add one of its jobs. A request comes in at
//! `requests`, and is admitted in `admitting`. If its route is cached, `routing` sends it on at
//! once. Otherwise `holding` keeps it paused until `events` brings a coordinator's answer, which
//! `shared_calls` may pass to other requests too. A request that becomes a WebSocket or a TCP
//! connection is then followed by `tunnelling`.
//!
//! Three files serve only gateways that do their own routing. `sorting` passes the requests that are
//! for no actor, `probing` waits for a cluster after a wake, and `failing_open` passes requests
//! while Rouse is at fault.

mod admitting;
mod body_budget;
mod counters;
mod events;
mod failing_open;
mod holding;
mod lingering_close;
mod passive_streams;
mod probing;
mod replying;
mod reporting;
mod requests;
mod resolving;
mod routing;
mod shared;
mod shared_calls;
mod sorting;
mod state;
mod tunnelling;

#[cfg(test)]
pub use self::shared::LOCKS_TAKEN;
pub use self::{
    requests::Flow,
    shared::{DEPLOYMENTS, Deployments, Lock, SharedState},
    state::Worker,
};
