//! Pointing requests at their actors, and remembering where those are.

use std::sync::Arc;

use rouse_proto::{
    ActorId, Endpoint, PortName, Reason,
    v1::{Mode, WakeRequest},
};

use super::{counters::Count, state::Worker};
use crate::{
    Millis,
    cache::Target,
    config::{PoolKey, Routing},
    headers::{self, RequestHead},
    host::{Host, StreamId},
    refusal::Form,
    request::Request,
    ticket::Ticket,
    wait::Lent,
};

const LONGEST_REFRESH_QUEUE: usize = 4096;

impl<H: Host> Worker<H> {
    #[inline(never)]
    pub(super) fn cached_target(
        &mut self,
        request: &Request,
        head: &RequestHead,
        now: Millis,
    ) -> Option<Arc<Target>> {
        let mut shared = self.shared.lock();
        let (cache, endpoint) = (shared.cache.as_mut()?, request.endpoint());
        if let Some(failed) = &request.failed_address {
            cache.remove_address(&endpoint, failed);
            return None;
        }
        let hit = request.replayable.then(|| cache.get(&endpoint, now))??;
        // From the tick, since a call made for this request would end with it.
        if hit.wants_refresh && shared.refreshes.len() < LONGEST_REFRESH_QUEUE {
            shared.refreshes.push_back((endpoint, refresh(request, head)));
            self.counters.add(Count::Refresh);
        }
        drop(shared);
        self.precedents.note_route(&self.config, head, request, hit.bookmark);
        Some(hit.target)
    }

    /// Takes note of an address from a coordinator.
    pub(super) fn learn(
        &mut self,
        endpoint: &Endpoint,
        Lent { place, valid_until, is_managed }: Lent,
        now: Millis,
    ) -> Arc<Target> {
        let shared = &mut *self.shared.lock();
        let wake = shared.wakes.number(&endpoint.actor);
        let mut target = Target::new(&endpoint.actor, place, &self.config, wake);
        target.is_managed = is_managed;
        let target = Arc::new(target);
        if let Some(cache) = &mut shared.cache {
            cache.put(endpoint, target.clone(), valid_until, now, &mut self.rng);
        }
        target
    }

    pub(super) fn has_learned_since(&self, endpoint: &Endpoint, time: Millis) -> bool {
        self.shared
            .lock()
            .cache
            .as_ref()
            .is_some_and(|cache| cache.has_route_newer_than(endpoint, time))
    }

    pub(super) fn forget(&mut self, endpoint: &Endpoint) {
        if let Some(cache) = &mut self.shared.lock().cache {
            cache.remove(endpoint);
        }
    }

    /// Points the current request at its actor.
    pub(super) fn route(
        &mut self,
        stream: StreamId,
        request: &Request,
        target: &Target,
        now: Millis,
    ) -> Result<(), Reason> {
        self.note_sent(stream, request, target, now);
        if !self.config.actor_host_headers.is_empty() || !self.config.actor_id_headers.is_empty() {
            self.name_in_headers(&request.actor)?;
        }
        if self.config.routing == Routing::Existing {
            return Ok(());
        }
        self.host.set_request_header(headers::TICKET, &Ticket::write(request, &target.address));
        if self.config.pool_key == Some(PoolKey::FilterState) && target.wake > 0 {
            self.host.set_state("rouse.wake", itoa::Buffer::new().format(target.wake));
        }
        let is_usual = target.suits(&self.config) && !request.is_tunnel && request.client.is_none();
        let is_set = match is_usual {
            true => self.host.set_upstream(target),
            false => self.host.set_upstream(&self.adapt(target, request)),
        };
        if !is_set {
            self.warn(|_| "rouse cannot set the upstream address; use Envoy 1.37 or later".into());
            return Err(Reason::StaleRoute);
        }
        Ok(())
    }

    /// Returns the target as this config and this request need it.
    #[cold]
    fn adapt(&self, target: &Target, request: &Request) -> Target {
        let mut target = target.encoded_for(&request.actor, &self.config);
        if let Some(port) = self.config.connect_port.filter(|_| request.is_tunnel) {
            target = target.at_port(port);
        }
        match request.client {
            Some(client) => target.for_client(client, request.form == Form::Grpc),
            None => target,
        }
    }

    #[inline(never)]
    fn name_in_headers(&self, actor: &ActorId) -> Result<(), Reason> {
        for (name, pattern) in &self.config.actor_host_headers {
            self.host.set_request_header(name, &pattern.host(actor).ok_or(Reason::InvalidActor)?);
        }
        for name in &self.config.actor_id_headers {
            self.host.set_request_header(name, actor.as_str());
        }
        Ok(())
    }
}

#[cold]
fn refresh(request: &Request, head: &RequestHead) -> WakeRequest {
    WakeRequest {
        actor: request.actor.to_string(),
        port: request.port.as_ref().map(PortName::to_string).unwrap_or_default(),
        mode: Mode::NoWake.into(),
        host: head.own_host(),
        reports_use: true,
        ..WakeRequest::default()
    }
}
