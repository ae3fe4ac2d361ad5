//! An Envoy cluster whose control plane learns of each endpoint late, and the probes that wait for it.

use rouse_proto::{ActorId, timing::REPORT_PERIOD};
use tokio::time::sleep;

use crate::{
    history::{Time, ms},
    probe_series::{ProbeSeries, ProbeStep},
    world::World,
};

/// Returns whether a request that the actor's cluster is given now would reach it. Until the control
/// plane has told of the present run, the cluster has no endpoint, or a dead one.
pub fn leads_to(world: &World, actor: &ActorId) -> bool {
    let (now, lag) = (world.now(), world.limits.endpoint_lag.unwrap_or_default());
    let history = world.history();
    let mut runs = history.runs.iter().filter(|run| run.actor == *actor && run.is_going_on());
    runs.any(|run| run.span.start() + lag <= now)
}

/// Probes until the cluster leads to the actor, and returns the time of the proof. `keep_awake` is
/// called as often as the filter counts a waiter as use.
pub async fn probe(world: &World, actor: &ActorId, keep_awake: impl Fn()) -> Time {
    let (mut series, mut next_use) = (ProbeSeries::new(world.now()), world.now() + REPORT_PERIOD);
    loop {
        if world.now() >= next_use {
            next_use = world.now() + REPORT_PERIOD;
            keep_awake();
        }
        series.send(world.now());
        let has_passed = leads_to(world, actor);
        sleep(world.hop()).await;
        match series.on_end(has_passed, 1, world.now()) {
            ProbeStep::Proven(time) => return time,
            ProbeStep::Again(due) => sleep(ms(due - world.now())).await,
        }
    }
}
