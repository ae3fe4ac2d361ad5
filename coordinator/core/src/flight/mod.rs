//! A flight is the background task that gets one actor awake for all of this replica's waiters.
//!
//! `request` joins a flight through `table`, and waits on the state in `handle`. `task` runs the
//! steps: taking `room`, waking the actor's `needs`, resuming the actor as the lease's `holder`
//! (with `call`) or waiting as a `follower`, and waiting for `readiness`. `recording` writes down
//! the result, and `context` has what all the steps share.

mod call;
mod context;
mod follower;
mod handle;
mod holder;
mod needs;
mod readiness;
mod recording;
mod room;
mod table;
mod task;

pub use self::handle::{FlightStatus, Role};
pub(crate) use self::{
    handle::{FlightResult, FlightWaiter, WaiterKind},
    needs::{has_need_in_maintenance, restore_needs},
    room::cancel_start,
    table::Flights,
    task::launch,
};
