//! A flight is the task that gets one actor awake for this replica's waiters.

mod call;
mod context;
mod follower;
mod holder;
mod ledger;
mod pilot;
mod readiness;
mod record;
mod table;

pub use self::record::{FlightStatus, Role};
pub(crate) use self::{
    pilot::launch,
    record::{Passenger, Verdict},
    table::Flights,
};
