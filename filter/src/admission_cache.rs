//! This module caches the result of admission by a request's raw name, which is the host, header or
//! start of the path that names its actor.
//!
//! Most requests differ from the last one with their raw name in nothing that admission depends on.
//! `worker::admitting` admits those as the last one was, which costs far less than running
//! [`crate::admit`] again.

use std::{rc::Rc, sync::Arc};

use rouse_proto::filter_config::FilterConfig;

use crate::{
    Millis,
    admit::{body_bytes, can_be_replayed, form, has_too_many_headers, is_no_wake_path},
    directory::ResolvedActor,
    headers::RequestHead,
    host::Pairs,
    local_reply::ReplyForm,
    naming::{NameSource, RawName},
    passive,
    request::ActorRequest,
    shortcuts::RouteShortcut,
    tables::HashMap,
};

/// This many raw names fit a hash table of 16,384 slots. The cache is emptied when it is full.
const MOST_NAMES: usize = 14_000;
/// The length of the longest raw name that is cached, which is the longest DNS name with a dot and a
/// port.
const LONGEST_NAME: usize = 260;

/// The last admitted request for each raw name. The caller must use the cache only for Envoy routes
/// that have no metadata.
#[derive(Default)]
pub struct AdmissionCache(HashMap<Box<[u8]>, AdmissionEntry>);

/// The admission that is cached for one raw name.
pub struct AdmissionEntry {
    source: NameSource,
    request: ActorRequest,
    /// A shortcut to the actor's entry in the route cache, which may be missing or out of date.
    pub route: Option<Rc<RouteShortcut>>,
    /// The directory's answer that the admission was based on, or `None` if the directory is off.
    /// The entry is valid only while the directory still gives this answer.
    pub directory_answer: Option<Arc<ResolvedActor>>,
}

impl AdmissionCache {
    /// Returns the entry for a request's raw name, unless something else in the request could change
    /// its admission. The caller still has to confirm the entry's `directory_answer`.
    pub fn find(
        &self,
        config: &FilterConfig,
        head: &RequestHead,
        headers: &impl Pairs,
    ) -> Option<&AdmissionEntry> {
        let name = RawName::find(config, head).ok()?;
        let cached = self.0.get(name.text).filter(|known| known.source == name.source)?;
        let entry = cached.directory_answer.as_deref();
        is_cacheable(config, head, headers, name.path, entry).then_some(cached)
    }

    /// Stores a shortcut to the request's route, if the entry for its raw name is for the same actor
    /// and port.
    pub fn note_route(
        &mut self,
        config: &FilterConfig,
        head: &RequestHead,
        request: &ActorRequest,
        shortcut: &Rc<RouteShortcut>,
    ) {
        if let Ok(name) = RawName::find(config, head)
            && let Some(AdmissionEntry { request: last, route, .. }) = self.0.get_mut(name.text)
            && (&last.actor, &last.port) == (&request.actor, &request.port)
        {
            *route = Some(shortcut.clone());
        }
    }

    /// Caches an admitted request, unless something other than its raw name has shaped its admission.
    pub fn note(
        &mut self,
        config: &FilterConfig,
        head: &RequestHead,
        headers: &impl Pairs,
        request: &ActorRequest,
        directory_answer: Option<Arc<ResolvedActor>>,
    ) {
        let entry = directory_answer.as_deref();
        if let Ok(RawName { source, text, path }) = RawName::find(config, head)
            && text.len() <= LONGEST_NAME
            && entry.is_none_or(|entry| !entry.settings.wakes_only_on_navigation)
            && is_cacheable(config, head, headers, path, entry)
        {
            if self.0.len() >= MOST_NAMES {
                self.0.clear();
            }
            let request = request.clone();
            let cached = AdmissionEntry { source, request, route: None, directory_answer };
            self.0.insert(text.into(), cached);
        }
    }
}

impl AdmissionEntry {
    /// Returns the admission of a new request that arrived at `time`. It is the cached request,
    /// with its own deadline and body size.
    pub fn to_request(&self, head: &RequestHead, time: Millis) -> ActorRequest {
        let last = &self.request;
        ActorRequest {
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

/// Returns whether a request's raw name alone decides its admission. This has to test everything else
/// that [`crate::admit::ArrivingRequest::admit`] depends on.
fn is_cacheable(
    config: &FilterConfig,
    head: &RequestHead,
    headers: &impl Pairs,
    path: &[u8],
    entry: Option<&ResolvedActor>,
) -> bool {
    let rules = entry.map_or(&[][..], |entry| &entry.passive);
    [head.hold, head.grpc_timeout, head.replay_header].iter().all(Option::is_none)
        && !head.is_upgrade
        && !head.is_probe
        && form(config, head, entry.and_then(|entry| entry.settings.waiting_page))
            == ReplyForm::Json
        && can_be_replayed(head, config.buffer_bytes())
        && !has_too_many_headers(config, head)
        && !is_no_wake_path(config, path)
        && (rules.is_empty() || passive::first_match(rules, head.method, path, headers).is_none())
}
