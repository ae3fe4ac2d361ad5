//! Most requests differ from the last one with their label in nothing that admission goes by. They
//! are admitted as that one was, which takes far less than working it out again.

use std::sync::Arc;

use crate::{
    Millis,
    admit::{body_bytes, can_be_replayed, form, has_too_many_headers, is_no_wake_path},
    cache::Bookmark,
    config::Config,
    directory::{Entry, Question},
    headers::RequestHead,
    host::Pairs,
    naming::{Label, Source},
    passive,
    refusal::Form,
    request::Request,
    tables::HashMap,
};

/// They fit a table of 16,384, which is emptied when it is full.
const MOST_LABELS: usize = 14_000;
/// The longest DNS name, with a dot and a port.
const LONGEST_LABEL: usize = 260;

/// Only for routes with no metadata.
#[derive(Default)]
pub struct Precedents(HashMap<Box<[u8]>, Precedent>);

pub struct Precedent {
    source: Source,
    request: Request,
    pub route: Bookmark,
    /// It stands only while the directory gives this answer.
    pub basis: Option<Box<(Question, Arc<Entry>)>>,
}

impl Precedents {
    pub fn find(
        &self,
        config: &Config,
        head: &RequestHead,
        headers: &impl Pairs,
    ) -> Option<&Precedent> {
        let label = Label::find(config, head).ok()?;
        let precedent = self.0.get(label.text).filter(|known| known.source == label.source)?;
        let entry = precedent.basis.as_ref().map(|basis| &*basis.1);
        is_routine(config, head, headers, label.path, entry).then_some(precedent)
    }

    pub fn note_route(
        &mut self,
        config: &Config,
        head: &RequestHead,
        request: &Request,
        bookmark: Bookmark,
    ) {
        if let Ok(label) = Label::find(config, head)
            && let Some(Precedent { request: last, route, .. }) = self.0.get_mut(label.text)
            && (&last.actor, &last.port) == (&request.actor, &request.port)
        {
            *route = bookmark;
        }
    }

    /// Keeps the request, unless something other than its label has shaped it.
    pub fn note(
        &mut self,
        config: &Config,
        head: &RequestHead,
        headers: &impl Pairs,
        request: &Request,
        basis: Option<(Question, Arc<Entry>)>,
    ) {
        let entry = basis.as_ref().map(|(_, entry)| &**entry);
        if let Ok(Label { source, text, path }) = Label::find(config, head)
            && text.len() <= LONGEST_LABEL
            && entry.is_none_or(|entry| !entry.wakes_only_on_navigation)
            && is_routine(config, head, headers, path, entry)
        {
            if self.0.len() >= MOST_LABELS {
                self.0.clear();
            }
            let (request, route) = (request.clone(), Bookmark::default());
            let precedent = Precedent { source, request, route, basis: basis.map(Box::new) };
            self.0.insert(text.into(), precedent);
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

fn is_routine(
    config: &Config,
    head: &RequestHead,
    headers: &impl Pairs,
    path: &[u8],
    entry: Option<&Entry>,
) -> bool {
    let rules = entry.map_or(&[][..], |entry| &entry.passive);
    [head.hold, head.grpc_timeout, head.ticket].iter().all(Option::is_none)
        && !head.is_upgrade
        && form(config, head, entry.and_then(|entry| entry.waiting_page)) == Form::Json
        && can_be_replayed(head, config.buffer_bytes())
        && !has_too_many_headers(config, head)
        && !is_no_wake_path(config, path)
        && (rules.is_empty() || passive::first_match(rules, head.method, path, headers).is_none())
}
