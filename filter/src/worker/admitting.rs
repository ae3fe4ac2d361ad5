//! Gathering what a request's admission goes by: its route, its label's precedent and the directory.

use std::sync::Arc;

use super::{
    asking::{Inquiry, Verdict, inquire},
    requests::Start,
    state::Worker,
};
use crate::{
    Millis,
    admit::{Admission, Arrival},
    cache::Target,
    directory::Entry,
    headers::RequestHead,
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

    fn is_empty(&self) -> bool {
        self.0.as_ref().is_none_or(Pairs::is_empty) && self.1.is_empty()
    }
}

impl<H: Host> Worker<H> {
    pub(super) fn metadata(&self) -> Metadata<H::Pairs> {
        let inherited =
            self.config.virtual_host_metadata.then(|| self.host.virtual_host_metadata());
        Metadata(inherited, self.host.route_metadata())
    }

    /// This and `admit` leave `entry` as the directory's answer, if they have gone by one.
    pub(super) fn follow_precedent(
        &mut self,
        head: &RequestHead,
        headers: &H::Pairs,
        metadata: &Metadata<H::Pairs>,
        time: Millis,
        entry: &mut Option<Arc<Entry>>,
    ) -> Option<(Request, Option<Arc<Target>>)> {
        if !metadata.is_empty() || entry.is_some() {
            return None;
        }
        let precedent = self.precedents.find(&self.config, head, headers)?;
        if let Some((question, known)) = precedent.basis.as_deref() {
            let stands = self.shared.lock().directory.confirms(question, known, time);
            *entry = Some(stands.then(|| known.clone())?);
        }
        Some((precedent.follow(head, time), precedent.route.target(time)))
    }

    #[cold]
    pub(super) fn admit(
        &mut self,
        head: &RequestHead,
        headers: &H::Pairs,
        metadata: &Metadata<H::Pairs>,
        start: Start,
        entry: &mut Option<Arc<Entry>>,
    ) -> (Admission, Option<Inquiry>) {
        let route = match RouteMetadata::read(metadata.pairs()) {
            Ok(route) if route.enabled => route,
            Ok(_) => return (Admission::Pass, None),
            Err(bad) => {
                self.warn(|_| format!("bad rouse route metadata: {}", bad.message));
                return (Admission::Refuse(bad.reason), None);
            }
        };
        let config = self.config.clone();
        let arrival = Arrival { config: &config, route: &route, head, headers, time: start.time };
        let naming = match arrival.name() {
            Ok(naming) => naming,
            Err(reason) => return (Admission::Refuse(reason), None),
        };
        let admission = if config.directory {
            let given = entry.take().map(Verdict::Known);
            match given.unwrap_or_else(|| self.consult(&naming.question, start.time)) {
                Verdict::Known(known) => arrival.admit(&naming, entry.insert(known)),
                Verdict::Ask(kept) => return inquire(&arrival, naming, kept, start),
            }
        } else {
            let actor = naming.question.actor.clone();
            arrival.admit(&naming, &Entry { actor, ..Entry::default() })
        };
        if let Admission::Serve(request) = &admission
            && metadata.is_empty()
        {
            let basis = entry.clone().map(|entry| (naming.question, entry));
            self.precedents.note(&config, head, headers, request, basis);
        }
        (admission, None)
    }
}
