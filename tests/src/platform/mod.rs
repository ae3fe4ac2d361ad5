//! A scripted platform behind the HTTP backend API. It keeps a record of every call.

mod stops;

use std::{
    collections::HashMap, convert::Infallible, future::pending, net::SocketAddr, sync::Arc,
    time::Duration,
};

use axum::body::Body;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    capacity::Capacity,
    host::{Acts, Guard, Host},
    ports::{Port, until_closed},
    server::{Answer, Peer, Server, Tls, respond},
    wait::until,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Reply {
    #[default]
    Normal,
    Status(u16, &'static str),
    /// A status with one header.
    With(u16, &'static str, &'static str),
    /// A status whose body never ends.
    Endless(u16),
    /// A 200 with this body.
    Body(String),
    /// The same, after this long.
    Late(Duration, String),
    /// Waits for the script to say something else.
    Stall,
    /// Never answers, whatever the script says later.
    Silence,
}

impl Reply {
    pub const LOCKED: Self = Self::Status(409, "locked");
}

#[derive(Clone, Debug, Default)]
pub struct Script {
    pub lookup: Reply,
    pub resume: Reply,
    pub lookup_time: Duration,
    pub resume_time: Duration,
    /// From the end of a resume until the actor listens.
    pub listen_delay: Duration,
    /// Above zero, hosts keep the promise by turning other actors' requests away.
    pub route_ttl_ms: u64,
    /// Hosts know nothing of 421, and keep the promise only by closing.
    pub is_unguarded: bool,
    pub suspend: Reply,
    /// Meanwhile the actor answers every request with a 500.
    pub stop_time: Duration,
    /// Lookups answer null once a stop has begun, as the API asks.
    pub tells_of_stops: bool,
    pub idle_ms: Option<u64>,
    /// More fields for a reply that has an address.
    pub extra: Value,
}

#[derive(Clone, Debug)]
pub struct ResumeCall {
    pub token: u64,
    pub context: Value,
    pub headers: HeaderMap,
    pub peer: Peer,
    pub started: Instant,
    /// When it was answered, or its caller hung up.
    pub ended: Option<Instant>,
    pub answered: bool,
}

#[derive(Default)]
struct Actor {
    script: Option<Script>,
    host: Option<Arc<Host>>,
    lookups: usize,
    resumes: Vec<ResumeCall>,
    suspend_tokens: Vec<u64>,
    /// When each began.
    stops: Vec<Instant>,
    is_stopping: bool,
}

#[derive(Default)]
struct State {
    default_script: Script,
    /// For actors whose id starts so.
    group_scripts: Vec<(String, Script)>,
    capacity: Option<Arc<Capacity>>,
    actors: HashMap<String, Actor>,
    hosts: Vec<(Port, Arc<Host>)>,
    vacant_hosts: Vec<Arc<Host>>,
    host_tls: Option<Tls>,
    tls: Option<Tls>,
    has_no_list: bool,
    stops_under_way: usize,
    most_stops_at_once: usize,
}

pub struct Platform {
    pub port: Port,
    pub acts: Acts,
    state: Mutex<State>,
    script_changed: watch::Sender<()>,
    server: Mutex<Option<Server>>,
}

impl Platform {
    pub fn start() -> Arc<Self> {
        Self::with_tls(None, None)
    }

    pub fn with_tls(tls: Option<Tls>, host_tls: Option<Tls>) -> Arc<Self> {
        let platform = Arc::new(Self {
            port: Port::free(),
            acts: Acts::default(),
            state: Mutex::new(State { tls, host_tls, ..State::default() }),
            script_changed: watch::Sender::new(()),
            server: Mutex::default(),
        });
        platform.listen();
        platform
    }

    pub fn url(&self) -> String {
        let scheme = if self.state.lock().tls.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.port)
    }

    pub fn listen(self: &Arc<Self>) {
        let (weak, tls) = (Arc::downgrade(self), self.state.lock().tls.clone());
        *self.server.lock() = Some(Server::start(self.port.address, tls, move |request| {
            let platform = weak.upgrade();
            async move { platform?.answer(request).await }
        }));
    }

    /// Breaks the calls under way. Its actors go on running.
    pub async fn kill(&self) {
        let server = self.server.lock().take();
        server.expect("it runs").kill().await;
    }

    /// For every actor that has no script of its own.
    pub fn script_all(&self, change: impl FnOnce(&mut Script)) {
        change(&mut self.state.lock().default_script);
        self.script_changed.send_replace(());
    }

    /// For the actors whose id starts with `prefix`.
    pub fn script_group(&self, prefix: &str, change: impl FnOnce(&mut Script)) {
        let mut script = self.script_of(prefix);
        change(&mut script);
        self.state.lock().group_scripts.push((prefix.to_owned(), script));
        self.script_changed.send_replace(());
    }

    /// From now on, every call takes one of these threads for this long.
    pub fn limit_capacity(&self, threads: usize, call_time: Duration) -> Arc<Capacity> {
        self.state.lock().capacity.insert(Capacity::new(threads, call_time)).clone()
    }

    pub fn script(&self, actor: &str, change: impl FnOnce(&mut Script)) {
        let mut script = self.script_of(actor);
        change(&mut script);
        self.with(actor, |actor| actor.script = Some(script));
        self.script_changed.send_replace(());
    }

    pub fn on_resume(&self, actor: &str, reply: Reply) {
        self.script(actor, |script| script.resume = reply);
    }

    pub fn lookups(&self, actor: &str) -> usize {
        self.with(actor, |actor| actor.lookups)
    }

    pub fn resumes(&self, actor: &str) -> Vec<ResumeCall> {
        self.with(actor, |actor| actor.resumes.clone())
    }

    pub async fn until_resumes(&self, actor: &str, count: usize) {
        let what = format!("{actor} has had {count} resume calls");
        until(&what, async || self.with(actor, |actor| actor.resumes.len() >= count)).await;
    }

    pub fn host(&self, actor: &str) -> Option<Arc<Host>> {
        self.with(actor, |actor| actor.host.clone())
    }

    /// Starts the actor without Rouse, at the address vacated last if there is one.
    pub fn run(&self, actor: &str) -> Arc<Host> {
        let script = self.script_of(actor);
        let mut state = self.state.lock();
        if let Some(host) = &state.actors.entry(actor.to_owned()).or_default().host {
            return host.clone();
        }
        let host = state.vacant_hosts.pop().unwrap_or_else(|| {
            let is_guarded = script.route_ttl_ms > 0 && !script.is_unguarded;
            let guard = if is_guarded { Guard::Rouse } else { Guard::None };
            let port = Port::free();
            let host = Host::new(port.address, guard, self.acts.clone(), state.host_tls.clone());
            state.hosts.push((port, host.clone()));
            host
        });
        host.set_tenant(Some(actor));
        state.actors.entry(actor.to_owned()).or_default().host = Some(host.clone());
        if script.listen_delay.is_zero() {
            host.listen();
        } else {
            let host = host.clone();
            tokio::spawn(async move {
                sleep(script.listen_delay).await;
                host.listen();
            });
        }
        host
    }

    /// Has lookups say that the actor runs there, with a promise of a minute if `is_cached`.
    pub fn place(&self, actor: &str, address: SocketAddr, is_cached: bool) {
        let route = json!({"address": address, "route_ttl_ms": if is_cached { 60_000 } else { 0 }});
        self.script(actor, |script| script.lookup = Reply::Body(route.to_string()));
    }

    /// Starts many actors on one host, which answers for them all as `shared/host`.
    pub fn run_together(&self, actors: impl Iterator<Item = String>) {
        let host = self.run("shared/host");
        actors.for_each(|actor| self.with(&actor, |actor| actor.host = Some(host.clone())));
    }

    /// Puts the actor to sleep, and closes its address for good. It returns once Envoy has noticed,
    /// since a request that Envoy sends on a connection that is closing cannot be replayed. The
    /// test must have closed its WebSockets to the actor.
    pub async fn suspend(&self, actor: &str) {
        let host = self.with(actor, |actor| actor.host.take()).expect("it runs");
        host.close().await;
        until_closed(host.address).await;
    }

    /// Puts the actor to sleep. Its address keeps its connections, and goes to the next actor.
    pub fn vacate(&self, actor: &str) {
        let mut state = self.state.lock();
        if let Some(host) = state.actors.get_mut(actor).and_then(|actor| actor.host.take()) {
            host.set_tenant(None);
            state.vacant_hosts.push(host);
        }
    }

    fn with<T>(&self, actor: &str, read: impl FnOnce(&mut Actor) -> T) -> T {
        read(self.state.lock().actors.entry(actor.to_owned()).or_default())
    }

    fn script_of(&self, actor: &str) -> Script {
        let own = self.with(actor, |actor| actor.script.clone());
        own.unwrap_or_else(|| {
            let state = self.state.lock();
            let group = state.group_scripts.iter().rfind(|(prefix, _)| actor.starts_with(prefix));
            group.map_or(&state.default_script, |(_, script)| script).clone()
        })
    }

    async fn answer(self: Arc<Self>, request: Request<Body>) -> Answer {
        let (head, body) = request.into_parts();
        let body: Value = serde_json::from_slice(&body.collect().await.ok()?.to_bytes()).ok()?;
        if head.uri.path() == "/list" {
            return self.list(body["cursor"].as_str());
        }
        let actor = body["actor"].as_str()?;
        let capacity = self.state.lock().capacity.clone();
        if let Some(capacity) = capacity {
            capacity.work().await;
        }
        if head.uri.path() == "/lookup" {
            self.with(actor, |actor| actor.lookups += 1);
            if let time = self.script_of(actor).lookup_time
                && !time.is_zero()
            {
                sleep(time).await;
            }
            let refusal = self.scripted(actor, |script| script.lookup).await;
            let is_hidden =
                self.script_of(actor).tells_of_stops && self.with(actor, |a| a.is_stopping);
            return refusal.or_else(|| self.route(actor, self.host(actor).filter(|_| !is_hidden)));
        }

        let token = body["fencing_token"].as_str()?.parse().ok()?;
        if head.uri.path() == "/suspend" {
            return self.answer_suspend(actor, token).await;
        }
        let call = ResumeCall {
            token,
            context: body["context"].clone(),
            peer: head.extensions.get::<Peer>()?.clone(),
            headers: head.headers,
            started: Instant::now(),
            ended: None,
            answered: false,
        };
        let index = self.with(actor, |actor| {
            actor.resumes.push(call);
            actor.resumes.len() - 1
        });
        let _under_way = CallUnderWay { platform: &self, actor, index };
        let mut answer = self.scripted(actor, |script| script.resume).await;
        if answer.is_none() {
            sleep(self.script_of(actor).resume_time).await;
            self.until_stop_ends(actor).await;
            answer = self.route(actor, Some(self.run(actor)));
        }
        self.with(actor, |actor| actor.resumes[index].answered = true);
        answer
    }

    /// `None` to go on as normal.
    async fn scripted(&self, actor: &str, pick: fn(Script) -> Reply) -> Answer {
        let mut changes = self.script_changed.subscribe();
        loop {
            match pick(self.script_of(actor)) {
                Reply::Normal => return None,
                Reply::Status(status, text) => return respond(status, text),
                Reply::With(status, name, value) => {
                    return Response::builder()
                        .status(status)
                        .header(name, value)
                        .body(Body::empty())
                        .ok();
                }
                Reply::Endless(status) => {
                    let start = stream::iter([Ok::<_, Infallible>("it goes on")]);
                    return respond(status, Body::from_stream(start.chain(stream::pending())));
                }
                Reply::Body(body) => return respond(200, body),
                Reply::Late(delay, body) => {
                    sleep(delay).await;
                    return respond(200, body);
                }
                Reply::Stall => changes.changed().await.ok()?,
                Reply::Silence => pending().await,
            }
        }
    }

    fn route(&self, actor: &str, host: Option<Arc<Host>>) -> Answer {
        let (address, script) = (host.map(|host| host.address), self.script_of(actor));
        let mut route = json!({"address": address, "route_ttl_ms": script.route_ttl_ms, "idle_ms": script.idle_ms});
        route.as_object_mut()?.extend(script.extra.as_object().cloned().unwrap_or_default());
        respond(200, route.to_string())
    }
}

struct CallUnderWay<'a> {
    platform: &'a Platform,
    actor: &'a str,
    index: usize,
}

impl Drop for CallUnderWay<'_> {
    fn drop(&mut self) {
        let now = Some(Instant::now());
        self.platform.with(self.actor, |actor| actor.resumes[self.index].ended = now);
    }
}
