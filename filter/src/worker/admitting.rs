//! Gathering what a request's admission goes by: its route, its label's precedent and the directory.

use std::sync::Arc;

use super::{
    asking::Verdict,
    requests::{Flow, Incoming, Start},
    state::Worker,
};
use crate::{
    admit::{Admission, Arrival},
    cache::Target,
    directory::Entry,
    host::{Host, Pairs},
    request::Request,
    route_metadata::RouteMetadata,
};

/// The virtual host's if that is wanted, and the route's.
pub(super) struct Metadata<P>(Option<P>, P);

impl<P: Pairs> Metadata<P> {
    fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.iter().flat_map(Pairs::pairs).chain(self.1.pairs())
    }

    pub fn is_empty(&self) -> bool {
        self.0.as_ref().is_none_or(Pairs::is_empty) && self.1.is_empty()
    }
}

impl<H: Host> Worker<H> {
    pub(super) fn metadata(&self) -> Metadata<H::Pairs> {
        let inherited =
            self.config.virtual_host_metadata.then(|| self.host.virtual_host_metadata());
        Metadata(inherited, self.host.route_metadata())
    }

    pub(super) fn follow_precedent(
        &self,
        incoming: &Incoming<H::Pairs>,
    ) -> Option<(Request, Option<Arc<Target>>)> {
        let Incoming { head, headers, start: Start { time, .. }, .. } = *incoming;
        let precedent = self.precedents.find(&self.config, head, headers)?;
        if let Some((question, entry)) = precedent.basis.as_deref()
            && !self.shared.lock().directory.confirms(question, entry, time)
        {
            return None;
        }
        Some((precedent.follow(head, time), precedent.route.target(time)))
    }

    /// `given` is the directory's answer, if the request has waited for one.
    #[cold]
    pub(super) fn admit(
        &mut self,
        incoming: &Incoming<H::Pairs>,
        metadata: &Metadata<H::Pairs>,
        given: Option<Arc<Entry>>,
    ) -> Flow {
        let Incoming { head, headers, start: Start { time, .. }, .. } = *incoming;
        let route = match RouteMetadata::read(metadata.pairs()) {
            Ok(route) if route.enabled => route,
            Ok(_) => return self.act_on(Admission::Pass, incoming, None),
            Err(bad) => {
                self.warn(|_| format!("bad rouse route metadata: {}", bad.message));
                return self.act_on(Admission::Refuse(bad.reason), incoming, None);
            }
        };
        let config = self.config.clone();
        let arrival = Arrival { config: &config, route: &route, head, headers, time };
        let naming = match arrival.name() {
            Ok(naming) => naming,
            Err(reason) => return self.act_on(Admission::Refuse(reason), incoming, None),
        };
        let entry = match given {
            None if config.directory => match self.consult(&naming.question, time) {
                Verdict::Known(entry) => Some(entry),
                Verdict::Ask(kept) => return self.inquire(incoming, &arrival, naming, kept),
            },
            given => given,
        };
        let own = Entry { actor: naming.question.actor.clone(), ..Entry::default() };
        let admission = arrival.admit(&naming, entry.as_deref().unwrap_or(&own));
        if let Admission::Serve(request) = &admission
            && metadata.is_empty()
        {
            let basis = entry.clone().map(|entry| (naming.question, entry));
            self.precedents.note(&config, head, headers, request, basis);
        }
        self.act_on(admission, incoming, entry.as_deref())
    }
}
