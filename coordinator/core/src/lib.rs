//! The coordinator's core, which decides when to wake an actor and when to put it to sleep. The
//! server makes one [`Coordinator`] and calls [`Coordinator::wake`] for each held request. The core
//! reaches the platform, the store and the network only through the traits in [`Dependencies`], so
//! the simulation runs it unchanged. docs/architecture.md describes the protocols.
//!
//! # The path of a request
//!
//! 1. `request` takes a [`Wake`] to its [`Outcome`] within the request's own deadline, and
//!    `waiters` counts and limits the requests that wait.
//! 2. The request looks its actor up. The lookup passes [`gate`], which protects the platform from
//!    overload, and then reaches the [`Backend`].
//! 3. If the actor runs, [`record`] writes down that a route is about to be handed out, and
//!    `probes` runs the ready check where `ready` says that one is needed. The request then has
//!    its route.
//! 4. Otherwise the request joins a `flight`, which is the one task that wakes the actor for all of
//!    this replica's requests. The flight claims `room` under `max_awake`, wakes the actors that
//!    its own actor needs, takes the actor's [`lease`] and calls resume. If another replica has the
//!    lease, the flight waits for that replica's result.
//!
//! # The path of a sleep
//!
//! 1. Envoy's workers report which actors are in use, and [`record`] keeps the time of each actor's
//!    last use in the store.
//! 2. [`sleep`] notices that an actor's idle time has passed. It takes the [`lease`] and drains the
//!    actor, which means waiting until no route can still be in use. `recall` can shorten the drain
//!    of a sleep that was asked for.
//! 3. [`sleep`] commits the stop in the record, and then calls the [`Backend`] to suspend the
//!    actor.
//!
//! `tunnels` tells workers whether an open WebSocket or TCP connection keeps its actor awake, and
//! `windows` wakes the actors whose `awake` windows are open.
//!
//! A gateway that does its own routing also asks `presence` whether an actor exists and runs.
//!
//! Both paths share the state in `replica`, read their settings from [`Config`], and tell what
//! happened to [`history`], [`observer`] and [`log`].

#![warn(missing_docs)]

pub mod gate;
pub mod history;
pub mod lease;
pub mod log;
pub mod observer;
pub mod record;
pub mod sleep;

mod backend;
mod config;
mod cooldown;
mod coordinator;
mod dependencies;
mod flight;
mod presence;
mod probes;
mod ready;
mod recall;
mod replica;
mod request;
mod room;
mod spawn;
mod state;
mod trace;
mod tunnels;
mod waiters;
mod wake;
mod windows;

pub use self::{
    backend::{
        AddressPool, Backend, BackendEvent, Failure, Fault, LogPart, NamedPorts, Page, Retry,
        Route, StartProgress, SuspendError,
    },
    config::{Config, Group, Idle, ListedActors, OnStoreLoss, Policy},
    coordinator::{Coordinator, Load},
    dependencies::Dependencies,
    flight::{FlightStatus, Role},
    ready::{NotReady, Prober, ReadyCheck, wait_until_ready},
    recall::{UseReport, WorkerCall},
    spawn::Spawn,
    state::RouteUse,
    trace::{RequestContext, Trace},
    wake::{Outcome, Wake},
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
