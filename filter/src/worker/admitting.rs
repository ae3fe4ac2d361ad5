//! This module gathers what a request's admission depends on: its route's metadata, the admission
//! cache and the directory's answer. `requests` calls it for each request from a client, and
//! [`crate::admit`] makes the decision.

use std::{rc::Rc, sync::Arc};

use super::{
    requests::{Flow, IncomingRequest, RequestStart},
    state::Worker,
};
use crate::{
    admit::{Admission, ArrivingRequest},
    directory::{DirectoryLookup, ResolvedActor},
    host::{Host, Pairs},
    request::ActorRequest,
    route_metadata::RouteMetadata,
    shortcuts::RouteShortcut,
};

/// A request's unparsed metadata: first its virtual host's, if routes inherit that, and then its
/// route's.
pub(super) struct Metadata<P>(Option<P>, P);

impl<P: Pairs> Metadata<P> {
    fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.iter().flat_map(Pairs::pairs).chain(self.1.pairs())
    }

    /// Returns whether neither the virtual host nor the route sets anything for Rouse.
    pub fn is_empty(&self) -> bool {
        self.0.as_ref().is_none_or(Pairs::is_empty) && self.1.is_empty()
    }
}

impl<H: Host> Worker<H> {
    /// Fetches the current request's metadata from Envoy.
    pub(super) fn metadata(&self) -> Metadata<H::Pairs> {
        let inherited =
            self.config.virtual_host_metadata.then(|| self.host.virtual_host_metadata());
        Metadata(inherited, self.host.route_metadata())
    }

    /// Admits a request from the admission cache, and also returns its route if the entry's
    /// shortcut still works. Returns `None` if the request needs a full admission.
    pub(super) fn admit_from_cache(
        &self,
        incoming: &IncomingRequest<H::Pairs>,
    ) -> Option<(ActorRequest, Option<Rc<RouteShortcut>>)> {
        let IncomingRequest { head, headers, start: RequestStart { time, .. }, .. } = *incoming;
        let cached = self.admissions.find(&self.config, head, headers)?;
        if let Some(entry) = &cached.directory_answer
            && !self.directory_stamp.confirms(entry, time)
        {
            return None;
        }
        let route = cached.route.as_ref().filter(|route| route.works(time));
        Some((cached.to_request(head, time), route.cloned()))
    }

    /// Runs a full admission, caches the result if it can, and acts on it. The request may first be
    /// held for the directory's answer. `given` is that answer, if the request has already waited
    /// for it.
    #[cold]
    pub(super) fn admit(
        &mut self,
        incoming: &IncomingRequest<H::Pairs>,
        metadata: &Metadata<H::Pairs>,
        given: Option<Arc<ResolvedActor>>,
    ) -> Flow {
        let IncomingRequest { head, headers, start: RequestStart { time, .. }, .. } = *incoming;
        let route = match RouteMetadata::read(metadata.pairs()) {
            Ok(route) if route.enabled => route,
            Ok(_) => return self.act_on(Admission::Pass, incoming, None),
            Err(bad) => {
                self.warn(|_| format!("bad rouse route metadata: {}", bad.message));
                return self.act_on(Admission::Refuse(bad.reason), incoming, None);
            }
        };
        let config = self.config.clone();
        let arrival = ArrivingRequest { config: &config, route: &route, head, headers, time };
        let naming = match arrival.name() {
            Ok(naming) => naming,
            Err(reason) => return self.act_on(Admission::Refuse(reason), incoming, None),
        };
        let entry = match given {
            None if config.directory => match self.consult_directory(&naming.query, time) {
                DirectoryLookup::Fresh { entry, .. } => Some(entry),
                DirectoryLookup::Stale(entry) => {
                    return self.hold_for_resolve(incoming, &arrival, naming, Some(entry));
                }
                DirectoryLookup::Miss => {
                    return self.hold_for_resolve(incoming, &arrival, naming, None);
                }
            },
            given => given,
        };
        let own = ResolvedActor { actor: naming.query.actor.clone(), ..ResolvedActor::default() };
        let admission = arrival.admit(&naming, entry.as_deref().unwrap_or(&own));
        if let Admission::Serve(request) = &admission
            && metadata.is_empty()
        {
            self.admissions.note(&config, head, headers, request, entry.clone());
        }
        self.act_on(admission, incoming, entry.as_deref())
    }
}
