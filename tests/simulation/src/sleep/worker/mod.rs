//! One Envoy worker, with a route cache of its own and the filter's real account of what is in use.

mod tunnelling;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rouse_core::{Outcome, UseReport, Wake, WorkerCall};
use rouse_proto::{ActorId, timing::REPORT_TIMEOUT, v1::Mode};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::cluster;
use crate::{
    activity::{Activity, Batch, OpenStream, RouteOrigin},
    gateway::{Gateway, wake},
    history::{FaultKind, Request, Story, Time, Use, ms},
    replica::{Deployment, Replica},
    tunnel_table::Tunnels,
    use_counter::UseCounter,
    world::{Sabotage, World},
};

pub const HOLD: Time = 30_000;
const TICK: Duration = ms(25);

pub struct Worker {
    pub gateway: Arc<Gateway>,
    process: Mutex<Process>,
    stalled_until: Mutex<Instant>,
}

#[derive(Default)]
struct Process {
    id: u64,
    cache: BTreeMap<ActorId, CachedRoute>,
    activity: Activity,
    /// The counter that each actor's requests last used, with the call that brought its route.
    counters: BTreeMap<ActorId, (Time, Arc<UseCounter>)>,
    /// The last time at which each actor's cluster is known to have led to it.
    proofs: BTreeMap<ActorId, Time>,
    tunnels: Tunnels,
    is_reporting: bool,
    is_following_tunnels: bool,
    reports_sent: usize,
    killed: CancellationToken,
}

impl Process {
    /// Notes a request as the filter does: the first on a route in the table, and later ones in the
    /// route's counter for as long as that is open.
    fn note_sent(&mut self, actor: &ActorId, route: RouteOrigin, now: Time) -> Option<OpenStream> {
        let counter = self.counters.get(actor).filter(|(called, _)| *called == route.called);
        if let Some(stream) = counter.and_then(|(_, counter)| OpenStream::counted(counter)) {
            return Some(stream);
        }
        let counter = self.activity.counter(actor, route, now);
        self.counters.extend(counter.map(|counter| (actor.clone(), (route.called, counter))));
        self.activity.send(actor, false, route, now)
    }

    fn give_up_routes(&mut self, recalled: Vec<(ActorId, Time)>, now: Time) {
        for (actor, newest_call) in recalled {
            if self.activity.recall(&actor, newest_call, now) {
                self.cache.remove(&actor);
            }
        }
    }
}

#[derive(Clone, Copy)]
struct CachedRoute {
    address: SocketAddr,
    called: Time,
    woke: Option<Instant>,
    refresh_from: Instant,
    expires: Instant,
}

/// A request that has reached an actor.
struct Arrival {
    tenant: ActorId,
    /// A passive request has none.
    stream: Option<OpenStream>,
}

impl Worker {
    pub fn start(gateway: &Arc<Gateway>) -> Arc<Self> {
        let process =
            Process { id: gateway.deployment.world.roll(1..=u64::MAX), ..Process::default() };
        Arc::new(Self {
            gateway: gateway.clone(),
            process: Mutex::new(process),
            stalled_until: Mutex::new(Instant::now()),
        })
    }

    /// Ends the worker with all its streams. Another takes its place at once.
    pub fn kill(&self) {
        self.world().inflict(FaultKind::WorkerKilled, None, 0);
        let next = Process { id: self.world().roll(1..=u64::MAX), ..Process::default() };
        std::mem::replace(&mut *self.process.lock(), next).killed.cancel();
    }

    /// Freezes the worker. Its streams stay open, and it sends and reads nothing.
    pub fn stall(&self, time: Time) {
        self.world().inflict(FaultKind::WorkerStalled, None, time);
        *self.stalled_until.lock() = Instant::now() + ms(time);
    }

    async fn until_running(&self) {
        while Instant::now() < *self.stalled_until.lock() {
            sleep(TICK).await;
        }
    }

    fn world(&self) -> &World {
        &self.gateway.deployment.world
    }

    pub async fn request(self: Arc<Self>, actor: ActorId, is_passive: bool, length: Time) {
        self.request_within(actor, is_passive, length, HOLD).await;
    }

    pub async fn request_within(
        self: Arc<Self>,
        actor: ActorId,
        is_passive: bool,
        length: Time,
        hold: Time,
    ) {
        self.until_running().await;
        let (world, killed) = (self.world(), self.process.lock().killed.clone());
        let (mode, arrived) = (if is_passive { Mode::NoWake } else { Mode::Wait }, world.now());
        let wake = wake(actor.clone(), mode, Instant::now() + ms(hold));
        let routed = async {
            match world.limits.endpoint_lag {
                Some(_) => self.route_by_cluster(Wake { unreplayable: true, ..wake }).await,
                None => self.route(wake).await,
            }
        };
        // A request must not go on in the instant of a kill, or the next process would count it as open.
        let (outcome, arrival) = tokio::select! {
            biased;
            () = killed.cancelled() => (None, None),
            routed = routed => routed,
        };
        let (hold, ended) = (arrived..=arrived + hold, world.now());
        let served_by = arrival.as_ref().map(|arrival| arrival.tenant.clone());
        world.history().requests.push(Request {
            actor: actor.clone(),
            mode,
            hold,
            ended,
            outcome,
            served_by,
        });
        let Some(Arrival { stream, .. }) = arrival else { return };
        let lasts = async {
            sleep(ms(length)).await;
            self.until_running().await;
        };
        if killed.run_until_cancelled(lasts).await.is_some() {
            stream.inspect(|stream| self.process.lock().activity.end(stream));
        }
        world.history().uses.push(Use { actor, span: ended..=world.now(), is_passive });
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.process.lock().killed.clone().run_until_cancelled_owned(task));
    }

    async fn route(self: &Arc<Self>, mut wake: Wake) -> (Option<Outcome>, Option<Arrival>) {
        let mut answer = self.cached(&wake.actor);
        while Instant::now() < wake.deadline {
            match answer {
                Some((Outcome::Route { address, .. }, called)) => {
                    match self.gateway.deployment.platform.tenant(address) {
                        Some(tenant) => {
                            if let Some(arrival) = self.send(&wake, called, tenant) {
                                return (answer.map(|(outcome, _)| outcome), Some(arrival));
                            }
                            sleep(ms(1)).await;
                        }
                        None => {
                            self.process.lock().cache.remove(&wake.actor);
                            wake.failed_address = Some(address);
                        }
                    }
                }
                Some((Outcome::Refused { .. }, _)) => break,
                Some((Outcome::Draining, _)) | None => {}
            }
            answer = self.call(wake.clone()).await;
        }
        (answer.map(|(outcome, _)| outcome), None)
    }

    /// Routes as under `routing: existing`, where a request has one try, through its actor's cluster.
    async fn route_by_cluster(self: &Arc<Self>, wake: Wake) -> (Option<Outcome>, Option<Arrival>) {
        let (world, actor, mut answer) = (self.world(), &wake.actor, self.cached(&wake.actor));
        while Instant::now() < wake.deadline {
            match answer {
                Some((Outcome::Route { since_wake, waited, .. }, called)) => {
                    let age = if waited { Some(Duration::ZERO) } else { since_wake };
                    if self.needs_proof(actor, age) {
                        self.await_proof(&wake).await;
                    } else if !cluster::leads_to(world, actor) {
                        self.process.lock().cache.remove(actor);
                        break;
                    } else if let Some(arrival) = self.send(&wake, called, actor.clone()) {
                        return (answer.map(|(outcome, _)| outcome), Some(arrival));
                    } else {
                        sleep(ms(1)).await;
                    }
                }
                Some((Outcome::Refused { .. }, _)) => break,
                Some((Outcome::Draining, _)) | None => {}
            }
            answer = self.call(wake.clone()).await;
        }
        (answer.map(|(outcome, _)| outcome), None)
    }

    fn needs_proof(&self, actor: &ActorId, since_wake: Option<Duration>) -> bool {
        let proven = self.process.lock().proofs.get(actor).copied();
        let woke = since_wake.map(|age| self.world().now().saturating_sub(age.as_millis() as Time));
        woke > proven && self.world().sabotage != Some(Sabotage::NoProbes)
    }

    async fn await_proof(self: &Arc<Self>, waiter: &Wake) {
        let keep_awake = || {
            if waiter.mode != Mode::NoWake {
                let this = self.clone();
                let nudge = wake(waiter.actor.clone(), Mode::Nudge, Instant::now() + ms(5000));
                self.spawn(async move { _ = this.call(nudge).await });
            }
        };
        let probes = cluster::probe(self.world(), &waiter.actor, keep_awake);
        if let Ok(time) = timeout_at(waiter.deadline, probes).await {
            self.process.lock().proofs.insert(waiter.actor.clone(), time);
        }
    }

    /// Returns `None` if the route has been released.
    fn send(self: &Arc<Self>, wake: &Wake, called: Time, tenant: ActorId) -> Option<Arrival> {
        if wake.mode == Mode::NoWake {
            return Some(Arrival { tenant, stream: None });
        }
        let (now, ignores_releases) =
            (self.world().now(), self.world().sabotage == Some(Sabotage::UseReleasedRoute));
        let origin = RouteOrigin {
            called: if ignores_releases { Time::MAX } else { called },
            is_managed: true,
        };
        let stream = self.process.lock().note_sent(&wake.actor, origin, now)?;
        self.start_reporting();
        Some(Arrival { tenant, stream: Some(stream) })
    }

    /// Returns a route, and when the call that brought it was sent.
    fn cached(self: &Arc<Self>, actor: &ActorId) -> Option<(Outcome, Time)> {
        let CachedRoute { address, called, woke, refresh_from, expires } =
            *self.process.lock().cache.get(actor)?;
        let cache_for = Some(expires - Instant::now()).filter(|cache_for| !cache_for.is_zero())?;
        if Instant::now() >= refresh_from {
            let this = self.clone();
            let refresh = wake(actor.clone(), Mode::NoWake, Instant::now() + ms(2000));
            self.spawn(async move { _ = this.call(refresh).await });
        }
        Some((
            Outcome::Route {
                address,
                pool: None,
                identity: None,
                cache_for,
                send_within: None,
                is_recallable: false,
                waited: false,
                since_wake: woke.map(|woke| woke.elapsed()),
                ready_path: None,
            },
            called,
        ))
    }

    async fn call(self: &Arc<Self>, mut wake: Wake) -> Option<(Outcome, Time)> {
        let Some(replica) = self.gateway.deployment.pick_replica() else {
            sleep(ms(50)).await;
            self.until_running().await;
            return None;
        };
        let (actor, asked, called) = (wake.actor.clone(), Instant::now(), self.world().now());
        wake.caller = WorkerCall { worker: self.process.lock().id, sent: called };
        let leaves = wake.deadline + ms(1);
        let outcome = self.gateway.call(&replica, wake, leaves).await;
        // In this story a reply can be overtaken by a recall, which takes another way.
        if self.world().limits.story == Story::Room && self.world().roll(0..=9) == 0 {
            sleep(ms(self.world().roll(0..=800))).await;
        }
        self.until_running().await;
        if let Some(Outcome::Route {
            address,
            cache_for,
            send_within,
            is_recallable,
            since_wake,
            ..
        }) = outcome
        {
            if send_within.is_some_and(|send_within| asked.elapsed() >= send_within)
                || (!cache_for.is_zero() && asked.elapsed() >= cache_for)
            {
                return None;
            }
            let route = CachedRoute {
                address,
                called,
                woke: since_wake.map(|age| Instant::now() - age),
                refresh_from: asked + cache_for / 2,
                expires: asked + cache_for,
            };
            self.learn(&actor, route, is_recallable);
        }
        Some((outcome?, called))
    }

    fn learn(self: &Arc<Self>, actor: &ActorId, route: CachedRoute, is_recallable: bool) {
        let (world, mut process) = (self.world(), self.process.lock());
        let is_released = process.activity.is_released(actor, route.called);
        if is_recallable {
            let until = if is_released {
                0
            } else {
                (route.expires - world.started).as_millis() as Time + 1
            };
            process.activity.hold_route(actor, route.called, until, world.now());
        }
        if !is_released {
            process.cache.insert(actor.clone(), route);
        }
        drop(process);
        self.start_reporting();
    }

    fn start_reporting(self: &Arc<Self>) {
        if !std::mem::replace(&mut self.process.lock().is_reporting, true) {
            self.spawn(self.clone().keep_reporting());
        }
    }

    async fn keep_reporting(self: Arc<Self>) {
        while self.process.lock().activity.next_report().is_some() {
            sleep(TICK).await;
            self.until_running().await;
            let batches = self.process.lock().activity.reports(self.world().now());
            batches.into_iter().for_each(|batch| self.spawn(self.clone().report(batch)));
            if self.process.lock().activity.begin_recall_wait(self.world().now()) {
                self.spawn(self.clone().await_recall());
            }
        }
        self.process.lock().is_reporting = false;
    }

    async fn report(self: Arc<Self>, batch: Batch) {
        let reply = timeout(ms(REPORT_TIMEOUT), self.deliver(&batch)).await;
        self.until_running().await;
        let ((is_stored, recalled), now) =
            (reply.ok().flatten().unwrap_or_default(), self.world().now());
        let mut process = self.process.lock();
        match is_stored {
            true => process.activity.note_stored(&batch),
            false => process.activity.note_lost(&batch, now),
        }
        process.give_up_routes(recalled, now);
        drop(process);
        self.start_reporting();
    }

    /// Keeps a call open for a recall. One reply in five is lost.
    async fn await_recall(self: Arc<Self>) {
        let (world, worker) = (self.world(), self.process.lock().id);
        let (called, (sender, reply)) = (world.now(), oneshot::channel());
        sleep(world.hop()).await;
        if let Some(Replica { life, coordinator }) = self.gateway.deployment.pick_replica() {
            life.spawn(async move { _ = sender.send(coordinator.await_recall(worker).await) });
        }
        let reply = timeout(ms(REPORT_TIMEOUT), reply).await.ok().and_then(Result::ok);
        let recalled = reply.filter(|_| world.roll(0..=4) > 0).unwrap_or_default();
        sleep(world.hop()).await;
        self.until_running().await;
        let mut process = self.process.lock();
        process.activity.end_recall_wait(called, !recalled.is_empty());
        process.give_up_routes(recalled, world.now());
        drop(process);
        self.start_reporting();
    }

    /// Sends each report to the next replica in turn.
    async fn deliver(&self, batch: &Batch) -> Option<(bool, Vec<(ActorId, Time)>)> {
        let deployment @ Deployment { world, .. } = &self.gateway.deployment;
        let (mut used, released) = (batch.actors.clone(), batch.released.clone());
        // They come in a hash table's order, which no seed decides.
        used.sort();
        sleep(world.hop()).await;
        let replicas = deployment.living_replicas();
        let (turn, worker, mut connection) = {
            let process = &mut *self.process.lock();
            process.reports_sent += 1;
            (process.reports_sent - 1, process.id, process.killed.clone())
        };
        let Replica { life, coordinator } = replicas[turn.checked_rem(replicas.len())?].clone();
        if world.is_suffering(life.id, FaultKind::LostReports) {
            return None;
        }
        if world.sabotage == Some(Sabotage::SilenceIsIdle) {
            connection = CancellationToken::new();
            connection.cancel();
        }
        let (sender, reply) = oneshot::channel();
        let report = UseReport { worker, connection, used, released };
        life.spawn(async move { _ = sender.send(coordinator.report(report).await) });
        reply.await.ok()
    }
}
