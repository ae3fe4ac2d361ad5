//! The filter for one configuration on one of Envoy's threads. `Worker` is in `state`, and each
//! other file adds one of its jobs.

mod admitting;
mod answering;
mod asking;
mod counters;
mod events;
mod holding;
mod lingering;
mod passive_streams;
mod reporting;
mod requests;
mod routing;
mod shared;
mod state;
mod uploads;

pub use self::{
    requests::Flow,
    shared::{DEPLOYMENTS, Deployments, Lock, Shared},
    state::Worker,
};
