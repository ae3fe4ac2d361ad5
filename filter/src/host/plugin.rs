//! What the requests of one filter configuration share on one worker: calls under way, the
//! tick, the cache and the counters.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, VecDeque},
    num::NonZeroUsize,
    rc::{Rc, Weak},
    time::Duration,
};

use prost::Message;
use proxy_wasm::{
    hostcalls,
    types::{BufferType, LogLevel, MapType},
};
use rouse_proto::{
    ActorId, Reason, SERVICE,
    v1::{Mode, PeekRequest, PeekResponse, WakeRequest},
};

use super::{
    abi,
    counters::{Counter, Counters},
    held::Held,
};
use crate::{
    Millis,
    admit::Request,
    cache::{REFRESH_TIMEOUT, RouteCache, Target},
    config::{Config, Routing},
    headers,
    obstacles::{Obstacles, PEEK_TIMEOUT},
    refusal::Refusal,
    ticket::Ticket,
    wait::Answer,
    wire,
};

const TICK: Duration = Duration::from_millis(10);
const REFRESHES_PER_TICK: usize = 64;
const LONGEST_REFRESH_QUEUE: usize = 4096;
const WARNING_INTERVAL: Millis = 10_000;

thread_local! {
    /// By coordinator cluster. The internal listener must correct the outer one's routes.
    static CACHES: RefCell<BTreeMap<String, Weak<RefCell<RouteCache>>>> = RefCell::default();
}

pub enum Caller {
    Request(Rc<Held>),
    Refresh { actor: ActorId, called: Millis },
    Peek(ActorId),
}

pub struct Plugin {
    pub config: Config,
    pub rng: RefCell<fastrand::Rng>,
    pub calls: RefCell<BTreeMap<u32, Caller>>,
    /// By the time to wake, then by context id.
    pub sleepers: RefCell<BTreeMap<(Millis, u32), Rc<Held>>>,
    /// Unanswered calls, by the time to ask what they wait on.
    pub peeks: RefCell<BTreeMap<(Millis, u32), ActorId>>,
    pub obstacles: RefCell<Obstacles>,
    cache: Option<Rc<RefCell<RouteCache>>>,
    refresh_queue: RefCell<VecDeque<ActorId>>,
    counters: Counters,
    service: String,
    ticking: Cell<bool>,
    next_warning: Cell<Millis>,
}

impl Plugin {
    pub fn new(config: Config) -> Result<Self, String> {
        Ok(Self {
            service: wire::grpc_service(&config.coordinator)?,
            cache: shared_cache(&config),
            config,
            rng: RefCell::new(fastrand::Rng::with_seed(abi::random_seed())),
            calls: RefCell::default(),
            sleepers: RefCell::default(),
            peeks: RefCell::default(),
            obstacles: RefCell::default(),
            refresh_queue: RefCell::default(),
            counters: Counters::define(),
            ticking: Cell::new(false),
            next_warning: Cell::new(0),
        })
    }

    pub fn count(&self, counter: impl FnOnce(&Counters) -> &Counter) {
        counter(&self.counters).add_one();
        self.keep_ticking();
    }

    pub fn warn(&self, message: impl FnOnce() -> String) {
        let now = abi::now();
        if now >= self.next_warning.get() {
            self.next_warning.set(now + WARNING_INTERVAL);
            abi::log(LogLevel::Warn, &message());
        }
    }

    pub fn cached_target(&self, request: &Request, now: Millis) -> Option<Rc<Target>> {
        let mut cache = self.cache.as_ref()?.borrow_mut();
        if let Some(failed) = &request.failed_address {
            cache.remove_address(&request.actor, failed);
            return None;
        }
        let hit = cache.get(&request.actor, now).filter(|_| request.replayable)?;
        if hit.wants_refresh {
            // From the tick, since a call made for this request would end with it.
            let mut queue = self.refresh_queue.borrow_mut();
            if queue.len() < LONGEST_REFRESH_QUEUE {
                queue.push_back(request.actor.clone());
            }
        }
        Some(hit.target)
    }

    pub fn remember(&self, actor: &ActorId, target: Rc<Target>, valid_until: Millis, now: Millis) {
        if let Some(cache) = &self.cache {
            cache.borrow_mut().put(actor, target, valid_until, now, &mut self.rng.borrow_mut());
        }
    }

    pub fn forget(&self, actor: &ActorId) {
        if let Some(cache) = &self.cache {
            cache.borrow_mut().remove(actor);
        }
    }

    /// Points the current request at its actor.
    pub fn route(&self, request: &Request, target: &Target) -> Result<(), Reason> {
        let set_header = |name: &str, value: &str| {
            let _ = hostcalls::set_map_value(MapType::HttpRequestHeaders, name, Some(value));
        };
        for (name, pattern) in &self.config.actor_host_headers {
            set_header(name, &pattern.host(&request.actor).ok_or(Reason::InvalidActor)?);
        }
        if self.config.routing == Routing::Existing {
            return Ok(());
        }
        if self.config.replay.is_some() {
            set_header(headers::TICKET, &Ticket::write(request, &target.address));
        }
        for state in &target.filter_state {
            if hostcalls::call_foreign_function("set_envoy_filter_state", Some(state)).is_err() {
                self.warn(|| {
                    "rouse cannot set the upstream address; use Envoy 1.37 or later".into()
                });
                return Err(Reason::StaleRoute);
            }
        }
        Ok(())
    }

    /// Answers the current request.
    pub fn refuse(&self, reason: Reason, is_grpc: bool, held: Option<Millis>) {
        if let Some(counter) = self.counters.refused(reason) {
            counter.add_one();
            self.keep_ticking();
        }
        abi::send_refusal(&Refusal::new(reason, is_grpc, held), reason.name());
    }

    /// `None` if Envoy turned the call down at once: no such cluster, or no healthy host in it.
    pub fn call(
        &self,
        method: &str,
        message: &[u8],
        metadata: Vec<(&str, &[u8])>,
        timeout: Millis,
        caller: Caller,
    ) -> Option<u32> {
        let timeout = Duration::from_millis(timeout);
        let token = hostcalls::dispatch_grpc_call(
            &self.service,
            SERVICE,
            method,
            metadata,
            Some(message),
            timeout,
        );
        let Ok(token) = token else {
            let cluster = &self.config.coordinator.cluster;
            self.warn(|| format!("rouse has no coordinator: cluster `{cluster}` is unknown, full or has no healthy host"));
            return None;
        };
        self.calls.borrow_mut().insert(token, caller);
        Some(token)
    }

    pub fn on_answer(&self, token: u32, status: u32, size: usize) {
        let Some(caller) = self.calls.borrow_mut().remove(&token) else { return };
        let body =
            (status == 0).then(|| hostcalls::get_buffer(BufferType::GrpcReceiveBuffer, 0, size));
        let body = body.and_then(|body| body.ok().flatten());
        if body.is_some() {
            self.obstacles.borrow_mut().note_answer(abi::now());
        }
        let body = body.unwrap_or_default();
        match (caller, Answer::decode(&body)) {
            (Caller::Peek(actor), _) => {
                let response = PeekResponse::decode(&*body).unwrap_or_default();
                if let Some(reason) = Reason::from_name(&response.reason) {
                    self.obstacles.borrow_mut().note(&actor, reason, abi::now());
                }
            }
            (Caller::Request(held), answer) => held.on_answer(self, answer),
            (Caller::Refresh { actor, called }, Answer::Route { address, valid, .. }) => {
                let target = Rc::new(Target::new(&actor, address));
                self.remember(&actor, target, called.saturating_add(valid), abi::now());
            }
            (Caller::Refresh { actor, .. }, Answer::Refusal { reason, .. })
                if !reason.is_transient() =>
            {
                self.forget(&actor);
            }
            // The route stays until its promise ends.
            (Caller::Refresh { .. }, _) => {}
        }
    }

    /// The tick runs only while there is work, so an idle worker stays asleep.
    pub fn keep_ticking(&self) {
        if !self.ticking.replace(true) {
            let _ = hostcalls::set_tick_period(TICK);
        }
    }

    pub fn on_tick(&self) {
        let now = abi::now();
        self.send_refreshes(now);
        self.send_peeks(now);
        let counted = self.counters.flush();
        if !counted
            && self.peeks.borrow().is_empty()
            && self.sleepers.borrow().is_empty()
            && self.refresh_queue.borrow().is_empty()
        {
            self.ticking.set(false);
            let _ = hostcalls::set_tick_period(Duration::ZERO);
            return;
        }

        let later = self.sleepers.borrow_mut().split_off(&(now + 1, 0));
        for held in self.sleepers.replace(later).into_values() {
            held.on_time(self);
        }
    }

    fn send_peeks(&self, now: Millis) {
        let mut sent = 0;
        while sent < REFRESHES_PER_TICK {
            let mut peeks = self.peeks.borrow_mut();
            let Some(due) = peeks.first_entry().filter(|first| first.key().0 <= now) else {
                return;
            };
            let actor = due.remove();
            drop(peeks);
            if self.obstacles.borrow_mut().should_peek(&actor, now) {
                let message = PeekRequest { actor: actor.as_str().to_owned() }.encode_to_vec();
                self.call("Peek", &message, Vec::new(), PEEK_TIMEOUT, Caller::Peek(actor));
                sent += 1;
            }
        }
    }

    fn send_refreshes(&self, now: Millis) {
        for _ in 0..REFRESHES_PER_TICK {
            let Some(actor) = self.refresh_queue.borrow_mut().pop_front() else { return };
            let message = WakeRequest {
                actor: actor.as_str().to_owned(),
                mode: Mode::NoWake.into(),
                ..WakeRequest::default()
            };
            let caller = Caller::Refresh { actor, called: now };
            self.call("Wake", &message.encode_to_vec(), Vec::new(), REFRESH_TIMEOUT, caller);
            self.count(|counters| &counters.refreshes);
        }
    }
}

fn shared_cache(config: &Config) -> Option<Rc<RefCell<RouteCache>>> {
    let capacity = NonZeroUsize::new(config.replay.as_ref()?.cached_routes)?;
    CACHES.with_borrow_mut(|caches| {
        caches.retain(|_, cache| cache.strong_count() > 0);
        let slot = caches.entry(format!("{capacity} {}", config.coordinator.cluster)).or_default();
        let cache =
            slot.upgrade().unwrap_or_else(|| Rc::new(RefCell::new(RouteCache::new(capacity))));
        *slot = Rc::downgrade(&cache);
        Some(cache)
    })
}
