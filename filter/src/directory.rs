//! What coordinators have said about the hosts in use. Every answer carries the version of all the
//! settings, so one answer confirms the others.

use std::sync::Arc;

use rouse_proto::{
    ActorId,
    v1::{ResolveRequest, ResolveResponse},
};

use crate::{
    Millis,
    passive::Rule,
    tables::{self, LruCache},
};

const MOST_ENTRIES: usize = 20_000;
/// While requests come, the version is checked this often, beside them.
const CHECK_INTERVAL: Millis = 400;
/// With no answer for longer, a request waits for one.
const TRUSTED_FOR: Millis = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Question {
    /// `None` if something else named the actor.
    pub host: Option<String>,
    /// What the filter's own configuration makes of the request.
    pub actor: Option<ActorId>,
}

impl Question {
    pub fn message(&self) -> ResolveRequest {
        let actor = self.actor.as_ref().map(ActorId::to_string).unwrap_or_default();
        ResolveRequest { host: self.host.clone(), actor }
    }
}

/// An actor, and its own settings.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub actor: Option<ActorId>,
    pub hold: Option<Millis>,
    pub waiting_page: Option<bool>,
    pub wakes_only_on_navigation: bool,
    pub passive: Vec<Rule>,
}

impl From<ResolveResponse> for Entry {
    fn from(answer: ResolveResponse) -> Self {
        Self {
            actor: answer.actor.parse().ok(),
            hold: answer.hold_ms,
            waiting_page: answer.waiting_page,
            wakes_only_on_navigation: answer.wakes_only_on_navigation,
            passive: answer.passive.into_iter().map(Rule::from).collect(),
        }
    }
}

#[derive(Debug)]
pub enum Knowledge {
    None,
    /// Ask first, and use this if no answer comes soon.
    Doubtful(Arc<Entry>),
    Good {
        entry: Arc<Entry>,
        wants_check: bool,
    },
}

pub struct Directory {
    entries: LruCache<Question, (u64, Arc<Entry>)>,
    version: u64,
    /// When the latest question that has been answered was sent.
    confirmed: Millis,
    next_check: Millis,
    /// A question has gone unanswered since then, so no request should wait for another.
    is_unreachable: bool,
}

impl Default for Directory {
    fn default() -> Self {
        let entries = tables::unbounded();
        Self { entries, version: 0, confirmed: 0, next_check: 0, is_unreachable: false }
    }
}

impl Directory {
    pub fn find(&mut self, question: &Question, now: Millis) -> Knowledge {
        let Some((version, entry)) = self.entries.get(question) else { return Knowledge::None };
        let is_current = *version == self.version && now < self.confirmed + TRUSTED_FOR;
        if !is_current && !self.is_unreachable {
            return Knowledge::Doubtful(entry.clone());
        }
        let wants_check = now >= self.next_check;
        if wants_check {
            self.next_check = now + CHECK_INTERVAL;
        }
        Knowledge::Good { entry: entry.clone(), wants_check }
    }

    /// Whether `find` would give that same entry, and want nothing done.
    pub fn confirms(&mut self, question: &Question, entry: &Arc<Entry>, now: Millis) -> bool {
        now < self.next_check
            && matches!(self.find(question, now), Knowledge::Good { entry: found, .. } if Arc::ptr_eq(&found, entry))
    }

    /// `None` if that is no answer.
    pub fn learn(
        &mut self,
        question: &Question,
        answer: ResolveResponse,
        asked: Millis,
    ) -> Option<Arc<Entry>> {
        let version = answer.version;
        if version == 0 {
            self.is_unreachable |= asked >= self.confirmed;
            return None;
        }
        self.is_unreachable = false;
        if asked >= self.confirmed {
            (self.version, self.confirmed) = (version, asked);
            self.next_check = self.next_check.max(asked + CHECK_INTERVAL);
        }
        let entry = Arc::new(Entry::from(answer));
        self.entries.put(question.clone(), (version, entry.clone()));
        // So that invented hosts push each other out, and not the real ones.
        if self.entries.len() > MOST_ENTRIES {
            self.entries.pop_lru();
        }
        if entry.actor.is_none() {
            self.entries.demote(question);
        }
        Some(entry)
    }
}
