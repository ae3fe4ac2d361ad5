//! A stand-in for Agent Substrate: replicas of `ateapi` over one store, and a finite pool of
//! workers. It encodes its replies field by field, and shares no definition with the adapter.

mod sleep;
mod wire;

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use axum::body::Body;
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use tokio::time::{Instant, sleep};
use tonic::Code;

pub use self::wire::grpc_response;
use self::wire::{ActorRequest, nested, number};
use crate::{
    certs::DEFAULT_URI,
    host::{Acts, Guard, Host},
    ports::Port,
    server::{Answer, Server, Tls, header},
    wait::ms,
};

/// A version of Substrate's API. It is printed as `--substrate-api` takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    V2026_07,
    V2026_08,
    V1,
}

impl Api {
    pub fn workers_check_identity(self) -> bool {
        self != Self::V2026_07
    }
}

impl std::fmt::Display for Api {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["2026-07", "2026-08", "v1"][*self as usize])
    }
}

pub const REPLICAS: u8 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    Resuming = 1,
    Running = 2,
    Suspending = 3,
    #[default]
    Suspended = 4,
    Crashed = 7,
}

#[derive(Default)]
pub struct Actor {
    pub state: State,
    pub worker: Option<usize>,
    pub locked_until: Option<Instant>,
    pub resume_calls: usize,
    pub cancelled_restores: usize,
    /// What `ResumeActor` answers instead of resuming.
    pub refusal: Option<Code>,
    pub crash_message: String,
    /// The mode of each call.
    pub suspend_calls: Vec<i32>,
}

#[derive(Default)]
pub struct Store {
    pub actors: BTreeMap<String, Actor>,
    pub restore_time: Duration,
    pub suspend_time: Duration,
    /// On v1, what the caller has beside the router's own role.
    pub is_global_viewer: bool,
    pub editor_in: Vec<String>,
    pub pages_listed: usize,
    /// With none, no token is needed.
    pub tokens: Vec<String>,
    pub last_token: String,
    /// It takes calls and never answers.
    pub frozen_replica: Option<u8>,
    pub calls_by_replica: [usize; REPLICAS as usize],
}

pub struct Ateapi {
    pub port: Port,
    pub worker_port: Port,
    pub connect_port: Port,
    pub workers: Vec<Arc<Host>>,
    pub acts: Acts,
    api: Api,
    lock_ttl: Duration,
    tls: Tls,
    store: Mutex<Store>,
    replicas: Mutex<HashMap<u8, Server>>,
    _tunnel_servers: Vec<Server>,
}

/// Each replica and each worker has a loopback address of its own.
pub fn replica_ip(replica: u8) -> IpAddr {
    Ipv4Addr::new(127, 0, 0, 1 + replica).into()
}

impl Ateapi {
    pub fn start(
        api: Api,
        workers: u8,
        lock_ttl: Duration,
        tls: Tls,
        worker_tls: Tls,
    ) -> Arc<Self> {
        let (worker_port, acts) = (Port::free(), Acts::default());
        let (guard, worker_tls) = match api {
            Api::V2026_07 => (Guard::None, None),
            Api::V2026_08 => (Guard::Substrate, Some(worker_tls)),
            Api::V1 => (Guard::SubstrateV1, Some(worker_tls)),
        };
        let worker = |index: u8| {
            let address = SocketAddr::from(([127, 0, 1, 1 + index], worker_port.number()));
            let host = Host::new(address, guard, acts.clone(), worker_tls.clone());
            host.listen();
            host
        };
        let (workers, connect_port): (Vec<_>, _) =
            ((0..workers).map(worker).collect(), Port::free());
        let _tunnel_servers =
            workers.iter().map(|host| host.listen_for_tunnels(connect_port.number())).collect();
        let (port, store, replicas) = (Port::free(), Mutex::default(), Mutex::default());
        let this = Arc::new(Self {
            port,
            worker_port,
            connect_port,
            _tunnel_servers,
            workers,
            acts,
            api,
            lock_ttl,
            tls,
            store,
            replicas,
        });
        (0..REPLICAS).for_each(|replica| this.start_replica(replica));
        this
    }

    pub fn start_replica(self: &Arc<Self>, replica: u8) {
        let (weak, address) = (Arc::downgrade(self), (replica_ip(replica), self.port.number()));
        let server = Server::start(address.into(), Some(self.tls.clone()), move |request| {
            let this = weak.upgrade();
            async move { this?.answer(replica, request).await }
        });
        self.replicas.lock().insert(replica, server);
    }

    /// The locks that it holds stay until they expire.
    pub async fn crash_replica(&self, replica: u8) {
        let server = self.replicas.lock().remove(&replica);
        server.expect("it runs").kill().await;
    }

    /// As `ateapi` does when a connection reaches its greatest age.
    pub fn close_connections(&self) {
        self.replicas.lock().values().for_each(Server::send_go_away);
    }

    pub fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock()
    }

    /// Creates it, suspended, if it does not exist.
    pub fn actor<T>(&self, id: &str, change: impl FnOnce(&mut Actor) -> T) -> T {
        change(self.store().actors.entry(id.to_owned()).or_default())
    }

    pub fn suspend(&self, id: &str) {
        self.actor(id, |actor| {
            actor.state = State::Suspended;
            self.workers[actor.worker.take().expect("it has a worker")].set_tenant(None);
        });
    }

    async fn answer(&self, replica: u8, request: Request<Body>) -> Answer {
        if self.store().frozen_replica == Some(replica) {
            return std::future::pending().await;
        }
        let (head, body) = request.into_parts();
        let frame = body.collect().await.ok()?.to_bytes();
        let request = ActorRequest::decode(frame.get(5..)?).ok()?;
        let service =
            if self.api == Api::V1 { "/substrate.ateapi.v1.Control/" } else { "/ateapi.Control/" };
        grpc_response(match head.uri.path().strip_prefix(service) {
            Some(method) => self.serve(replica, method, &head.headers, request).await,
            None => Err(Code::Unimplemented),
        })
    }

    async fn serve(
        &self,
        replica: u8,
        method: &str,
        headers: &HeaderMap,
        request: ActorRequest,
    ) -> Result<Vec<u8>, Code> {
        let (reference, options) =
            (request.actor.unwrap_or_default(), request.options.unwrap_or_default());
        self.admit(replica, headers, method, &reference.atespace)?;
        let (id, is_v1) =
            (format!("{}/{}", reference.atespace, reference.name), self.api == Api::V1);
        match method {
            "ListActors" if is_v1 => Ok(self.list(&options)),
            _ if !self.store().actors.contains_key(&id) => Err(Code::NotFound),
            "GetActor" => Ok(self.encode(&id)),
            "ResumeActor" => self.resume(replica, &id).await.map(|()| nested(1, self.encode(&id))),
            "SuspendActor" if is_v1 => self
                .snapshot(replica, &id, options.number)
                .await
                .map(|()| nested(1, self.encode(&id))),
            _ => Err(Code::Unimplemented),
        }
    }

    fn admit(
        &self,
        replica: u8,
        headers: &HeaderMap,
        method: &str,
        atespace: &str,
    ) -> Result<(), Code> {
        let token = header(headers, "authorization").trim_start_matches("Bearer ").to_owned();
        let mut store = self.store();
        store.calls_by_replica[usize::from(replica)] += 1;
        if !store.tokens.is_empty() && !store.tokens.contains(&token) {
            return Err(Code::Unauthenticated);
        }
        store.last_token = token;
        let is_editor = store.editor_in.iter().any(|own| own == atespace);
        let is_allowed = match method {
            "GetActor" => store.is_global_viewer || is_editor,
            "SuspendActor" => is_editor,
            _ => true,
        };
        if is_allowed || self.api != Api::V1 { Ok(()) } else { Err(Code::PermissionDenied) }
    }

    async fn resume(&self, replica: u8, id: &str) -> Result<(), Code> {
        if self.api == Api::V1 && self.actor(id, |actor| actor.state == State::Running) {
            return Ok(());
        }
        let worker = self.lock_and_assign(id)?;
        let mut restore = Restore { ateapi: self, replica, id, finished: false };
        let started = Instant::now();
        while started.elapsed() < self.store().restore_time {
            self.actor(id, |actor| actor.locked_until = Some(Instant::now() + self.lock_ttl));
            sleep(ms(10)).await;
        }
        self.workers[worker].set_tenant(Some(id));
        self.actor(id, |actor| actor.state = State::Running);
        restore.finished = true;
        Ok(())
    }

    fn lock_and_assign(&self, id: &str) -> Result<usize, Code> {
        let mut store = self.store();
        let is_free = |worker: &usize| store.actors.values().all(|a| a.worker != Some(*worker));
        let free = (0..self.workers.len()).find(is_free);
        let actor = store.actors.get_mut(id).ok_or(Code::NotFound)?;
        actor.resume_calls += 1;
        if actor.locked_until.is_some_and(|until| Instant::now() < until) {
            return Err(Code::Aborted);
        }
        actor.refusal.map_or(Ok(()), Err)?;
        let pool_is_full = match self.api {
            Api::V2026_07 => Code::FailedPrecondition,
            Api::V2026_08 | Api::V1 => Code::ResourceExhausted,
        };
        if matches!(actor.state, State::Suspending | State::Crashed) {
            return Err(Code::FailedPrecondition);
        }
        let worker = actor.worker.or(free).ok_or(pool_is_full)?;
        if actor.state != State::Running {
            actor.state = State::Resuming;
        }
        actor.worker = Some(worker);
        actor.locked_until = Some(Instant::now() + self.lock_ttl);
        Ok(worker)
    }

    fn encode(&self, id: &str) -> Vec<u8> {
        let (state, worker) = self.actor(id, |actor| (actor.state, actor.worker));
        let ip = worker.map(|worker| self.workers[worker].address.ip().to_string());
        let ip = ip.unwrap_or_default().into_bytes();
        let (atespace, name) = id.split_once('/').expect("an atespace");
        let metadata = nested(1, [nested(1, atespace.into()), nested(2, name.into())].concat());
        let fields = match self.api {
            Api::V2026_07 => [number(4, state as i32), nested(7, ip)].concat(),
            Api::V2026_08 => {
                nested(7, [number(1, state as i32), nested(2, nested(5, ip))].concat())
            }
            Api::V1 => {
                let ips = [nested(5, ip), nested(5, "::1".into())].concat();
                let worker = nested(2, [ips, nested(10, DEFAULT_URI.into())].concat());
                let crash = nested(
                    4,
                    nested(1, self.actor(id, |actor| actor.crash_message.clone().into())),
                );
                let state = number(1, if state == State::Crashed { 5 } else { state as i32 });
                let label =
                    nested(6, [nested(1, "note".into()), nested(2, vec![b'x'; 63])].concat());
                [nested(5, [state, worker, crash].concat()), label].concat()
            }
        };
        [metadata, fields].concat()
    }
}

/// Releases the lock when a restore ends or is cancelled, but not when its replica has crashed.
struct Restore<'a> {
    ateapi: &'a Ateapi,
    replica: u8,
    id: &'a str,
    finished: bool,
}

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        if self.finished || self.ateapi.replicas.lock().contains_key(&self.replica) {
            self.ateapi.actor(self.id, |actor| {
                actor.locked_until = None;
                actor.cancelled_restores += usize::from(!self.finished);
            });
        }
    }
}
