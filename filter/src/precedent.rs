//! Most requests differ from the last one to their host in nothing that admission goes by. They are
//! admitted as that one was, which takes far less than working it out again.

use std::sync::Arc;

use foldhash::HashMap;

use crate::{
    Millis,
    admit::{body_bytes, can_be_replayed, form, has_too_many_headers},
    cache::{Bookmark, Hit},
    config::Config,
    directory::{Entry, Question},
    headers::RequestHead,
    refusal::Form,
    request::Request,
};

/// They fit a table of 16,384, which is emptied when it is full.
const MOST_HOSTS: usize = 14_000;
/// The longest DNS name, with a dot and a port.
const LONGEST_AUTHORITY: usize = 260;

/// Only for routes with no metadata.
#[derive(Default)]
pub struct Precedents(HashMap<Box<[u8]>, Precedent>);

pub struct Precedent {
    request: Request,
    pub route: Bookmark,
    /// It stands only while the directory gives this answer.
    pub basis: Option<Box<(Question, Arc<Entry>)>>,
}

impl Precedents {
    pub fn find(&self, config: &Config, head: &RequestHead) -> Option<&Precedent> {
        let precedent = self.0.get(head.authority)?;
        let entry = precedent.basis.as_ref().map(|basis| &*basis.1);
        is_routine(config, head, entry).then_some(precedent)
    }

    pub fn note_route(&mut self, head: &RequestHead, request: &Request, hit: &Hit) {
        if let Some(Precedent { request: last, route, .. }) = self.0.get_mut(head.authority)
            && (&last.actor, &last.port) == (&request.actor, &request.port)
        {
            *route = hit.bookmark();
        }
    }

    /// Keeps the request, unless something other than its host has shaped it.
    pub fn note(
        &mut self,
        config: &Config,
        head: &RequestHead,
        request: &Request,
        basis: Option<(Question, Arc<Entry>)>,
    ) {
        let entry = basis.as_ref().map(|(_, entry)| &**entry);
        let goes_by_host = config.path_pattern.is_none()
            && config.no_wake_paths.is_empty()
            && entry.is_none_or(|it| it.passive.is_empty() && !it.wakes_only_on_navigation);
        if goes_by_host
            && head.authority.len() <= LONGEST_AUTHORITY
            && is_routine(config, head, entry)
        {
            if self.0.len() >= MOST_HOSTS {
                self.0.clear();
            }
            let precedent = Precedent {
                request: request.clone(),
                route: Bookmark::default(),
                basis: basis.map(Box::new),
            };
            self.0.insert(head.authority.into(), precedent);
        }
    }
}

impl Precedent {
    pub fn follow(&self, head: &RequestHead, time: Millis) -> Request {
        let last = &self.request;
        Request {
            actor: last.actor.clone(),
            port: last.port.clone(),
            arrived: time,
            deadline: time + (last.deadline - last.arrived),
            body_bytes: body_bytes(head),
            failed_address: None,
            ..*last
        }
    }
}

fn is_routine(config: &Config, head: &RequestHead, entry: Option<&Entry>) -> bool {
    [head.actor, head.hold, head.grpc_timeout, head.ticket].iter().all(Option::is_none)
        && !head.is_upgrade
        && form(config, head, entry.and_then(|entry| entry.waiting_page)) == Form::Json
        && can_be_replayed(head, config.buffer_bytes())
        && !has_too_many_headers(config, head)
}
