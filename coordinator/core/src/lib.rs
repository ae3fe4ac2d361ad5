//! The coordinator's core: one call to [`Coordinator::wake`] for each held request, and one flight
//! for each actor that has to be resumed, and one drain for each that is idle. It sees the world
//! only through the traits in [`Surroundings`], so the simulation runs it unchanged.

pub mod backend;
pub mod backoff;
pub mod config;
pub mod gate;
pub mod history;
pub mod lease;
pub mod observer;
pub mod ready;
pub mod sleep;

mod coordinator;
mod finder;
mod flight;
mod parts;
mod request;
mod setbacks;
mod state;
mod surroundings;
mod waiters;
mod wake;

pub use self::{
    coordinator::{Coordinator, Load},
    flight::{FlightStatus, Role},
    surroundings::{Spawn, Surroundings},
    wake::{Outcome, RequestContext, Trace, Wake},
};

#[cfg(test)]
mod testing {
    pub const fn ms(millis: u64) -> std::time::Duration {
        std::time::Duration::from_millis(millis)
    }

    pub fn actor(id: &str) -> rouse_proto::ActorId {
        id.parse().unwrap()
    }
}
