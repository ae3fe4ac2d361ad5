//! This module points requests at their actors, and keeps the route cache in [`crate::cache`] up to
//! date. `requests` uses it for cached routes, and `holding` and `events` for the routes that
//! coordinators send.

use std::{rc::Rc, sync::Arc};

use rouse_proto::{
    ActorId, Endpoint, PortName, Reason,
    filter_config::{PoolKey, Routing},
    v1::{Mode, WakeRequest},
};

use super::{counters::CounterKind, state::Worker};
use crate::{
    Millis,
    cache::{CacheHit, RouteTarget},
    headers::{self, RequestHead},
    host::Host,
    local_reply::ReplyForm,
    replay_header::ReplayHeader,
    request::ActorRequest,
    shortcuts::RouteShortcut,
    spread,
    wait::GrantedRoute,
};

const LONGEST_REFRESH_QUEUE: usize = 4096;

impl<H: Host> Worker<H> {
    /// Returns the request's cached route, and queues a refresh of it if one is due. Under `address`
    /// routing, a request that cannot be replayed gets `None`. So does a replay, which also removes
    /// the route that failed it.
    #[inline(never)]
    pub(super) fn cached_route(
        &mut self,
        request: &ActorRequest,
        head: &RequestHead,
        now: Millis,
    ) -> Option<Rc<RouteShortcut>> {
        let endpoint = request.endpoint();
        if let Some(failed) = &request.failed_address {
            self.shared.lock().cache.as_mut()?.remove_address(&endpoint, failed);
            return None;
        }
        let may_use = request.replayable
            || (self.config.routing == Routing::Existing && request.form != ReplyForm::Poll);
        let route = match may_use.then(|| self.shortcuts.routes.get(&endpoint))? {
            Some(route) if route.works(now) => route.clone(),
            _ => self.search_cache(endpoint, request, head, now)?,
        };
        self.admissions.note_route(&self.config, head, request, &route);
        Some(route)
    }

    /// Looks for a route in the shared cache, and makes a shortcut to it for later requests.
    #[cold]
    fn search_cache(
        &mut self,
        endpoint: Endpoint,
        request: &ActorRequest,
        head: &RequestHead,
        now: Millis,
    ) -> Option<Rc<RouteShortcut>> {
        let shared = &mut *self.shared.lock();
        let CacheHit { target, wants_refresh, life } =
            shared.cache.as_mut()?.get(&endpoint, now)?;
        // The refresh is sent from the tick, since a call made for this request would end with it.
        if wants_refresh && shared.refreshes.len() < LONGEST_REFRESH_QUEUE {
            shared.refreshes.push_back((endpoint.clone(), refresh(request, head)));
            self.counters.add(CounterKind::Refresh);
        }
        let new_counter = || shared.activity.counter(&endpoint.actor, target.origin, now);
        let counter = life.lasts(now).then(new_counter).flatten();
        let route = Rc::new(RouteShortcut { target, life, counter });
        self.shortcuts.routes.put(endpoint, route.clone());
        Some(route)
    }

    /// Queues a `Wake` that stands in for a request: it counts as use, and starts a resume if the
    /// request may, but waits for none.
    pub(super) fn wake_in_background(&self, request: &ActorRequest) {
        let mode = if request.mode == Mode::Wait { Mode::Nudge } else { request.mode };
        let message =
            WakeRequest { mode: mode.into(), ..refresh(request, &RequestHead::default()) };
        let refreshes = &mut self.shared.lock().refreshes;
        if refreshes.len() < LONGEST_REFRESH_QUEUE {
            refreshes.push_back((request.endpoint(), message));
        }
    }

    /// Takes in a route from a coordinator, and returns its target. The route is cached unless it
    /// has already been released or its promise is over. With no replay to fall back on, `existing`
    /// routing caches only that an actor is awake whose sleep Rouse manages.
    pub(super) fn learn(
        &mut self,
        endpoint: &Endpoint,
        GrantedRoute { location, valid_until, origin, is_recallable, last_wake }: GrantedRoute,
        now: Millis,
    ) -> Arc<RouteTarget> {
        if is_recallable {
            self.keep_ticking();
        }
        let (shared, actor) = (&mut *self.shared.lock(), &endpoint.actor);
        let mut target =
            RouteTarget::new(actor, location, &self.config, shared.wakes.number(actor));
        target.origin = origin;
        let is_existing = self.config.routing == Routing::Existing;
        if !is_existing {
            let shards = self.config.replay.as_ref().map_or(0, |replay| replay.address_shards);
            target.place = shared.addresses.place(&target.address, shards, now);
            for other in &mut target.others {
                other.place = shared.addresses.place(&other.address, shards, now);
            }
        }
        target.woke = last_wake.age.filter(|_| is_existing).map(|age| now.saturating_sub(age));
        let valid_until = if is_existing && !origin.is_managed { 0 } else { valid_until };
        let (target, is_released) =
            (Arc::new(target), shared.activity.is_released(actor, origin.called));
        if is_recallable {
            let held_until = if is_released { now } else { valid_until };
            shared.activity.hold_route(actor, origin.called, held_until, now);
        }
        if let Some(cache) = shared.cache.as_mut().filter(|_| !is_released) {
            cache.put(endpoint, target.clone(), valid_until, now, &mut self.rng);
        }
        target
    }

    /// Returns whether the endpoint's cached route was stored after `time`.
    pub(super) fn has_learned_since(&self, endpoint: &Endpoint, time: Millis) -> bool {
        let shared = self.shared.lock();
        shared.cache.as_ref().is_some_and(|cache| cache.has_route_newer_than(endpoint, time))
    }

    /// Removes the endpoint's route from the cache.
    pub(super) fn forget(&mut self, endpoint: &Endpoint) {
        if let Some(cache) = &mut self.shared.lock().cache {
            cache.remove(endpoint);
        }
    }

    /// Points the current request at its actor, by setting its headers and filter state. The caller
    /// still has to let the request go on, or refuse it with the reason in the error.
    pub(super) fn route(
        &mut self,
        request: &ActorRequest,
        target: &RouteTarget,
    ) -> Result<(), Reason> {
        if !self.config.actor_host_headers.is_empty() || !self.config.actor_id_headers.is_empty() {
            self.name_in_headers(&request.actor)?;
        }
        if self.config.routing == Routing::Existing {
            return Ok(());
        }
        if target.terms.speaks_http2 {
            self.host.set_request_header(headers::USE_HTTP2, "true");
        }
        let speaks_http2 = target.terms.speaks_http2;
        let target = match target.others.is_empty() {
            true => target,
            false => self.choose(target, request),
        };
        if target.place.shard > 0 {
            self.name_shard(target.place.shard);
        }
        self.host
            .set_request_header(headers::REPLAY, &ReplayHeader::write(request, &target.address));
        if self.config.pool_key == Some(PoolKey::FilterState) && target.wake > 0 {
            self.host.set_state("rouse.wake", itoa::Buffer::new().format(target.wake));
        }
        let is_usual = target.suits(&self.config) && !request.is_tunnel && request.client.is_none();
        let is_set = match is_usual {
            true => self.host.set_upstream(target),
            false => self.host.set_upstream(&self.adapt(target, request, speaks_http2)),
        };
        if !is_set {
            self.warn(|_| "rouse cannot set the upstream address; use Envoy 1.37 or later".into());
            return Err(Reason::StaleRoute);
        }
        Ok(())
    }

    /// Sets the header by which Envoy chooses the cluster that has the request's address.
    #[cold]
    fn name_shard(&self, shard: u8) {
        self.host.set_request_header(headers::SHARD, itoa::Buffer::new().format(shard));
    }

    #[inline(never)]
    fn choose<'a>(&mut self, route: &'a RouteTarget, request: &ActorRequest) -> &'a RouteTarget {
        let client_ip = || {
            let address = self.host.client_address();
            address
                .rsplit_once(':')
                .map_or(&*address, |(ip, _)| ip)
                .trim_matches(['[', ']'])
                .to_owned()
        };
        spread::choose(route, request, client_ip, &mut self.rng)
    }

    /// Returns the target as this config and this request need it.
    #[cold]
    fn adapt(
        &self,
        target: &RouteTarget,
        request: &ActorRequest,
        speaks_http2: bool,
    ) -> RouteTarget {
        let mut target = target.encoded_for(&request.actor, &self.config);
        if let Some(port) = self.config.connect_port.filter(|_| request.is_tunnel) {
            target = target.at_port(port);
        }
        match request.client {
            Some(client) => {
                target.for_client(client, speaks_http2 || request.form == ReplyForm::Grpc)
            }
            None => target,
        }
    }

    /// Overwrites the current request's headers that are configured to name its actor.
    #[inline(never)]
    pub(super) fn name_in_headers(&self, actor: &ActorId) -> Result<(), Reason> {
        for (name, pattern) in &self.config.actor_host_headers {
            self.host.set_request_header(name, &pattern.host(actor).ok_or(Reason::InvalidActor)?);
        }
        for name in &self.config.actor_id_headers {
            self.host.set_request_header(name, actor.as_str());
        }
        Ok(())
    }
}

/// Returns the message that refreshes a request's route, which never wakes the actor. The sender
/// fills in `worker` and `sent_ms`.
#[cold]
fn refresh(request: &ActorRequest, head: &RequestHead) -> WakeRequest {
    WakeRequest {
        actor: request.actor.to_string(),
        port: request.port.as_ref().map(PortName::to_string).unwrap_or_default(),
        mode: Mode::NoWake.into(),
        host: head.own_host(),
        reports_use: true,
        ..WakeRequest::default()
    }
}
