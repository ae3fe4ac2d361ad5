//! This module caches the answers of the directory, the part of the coordinator that knows which
//! actor a host names and what that actor's settings are. `worker::resolving` makes the `Resolve`
//! calls that fill the cache.
//!
//! Every answer carries the version of all the settings, so one new answer confirms the others.
//! An answer about an intercepted call is the exception. It also rests on who has the caller's
//! address, so it is renewed by itself, and is never used once it is stale.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use rouse_proto::{
    ActorId,
    v1::{ResolveRequest, ResolveResponse},
};

use crate::{
    Millis,
    passive::PassiveMatcher,
    tables::{self, LruCache},
};

const MOST_ENTRIES: usize = 20_000;
/// While requests come, the version is checked this often, in the background.
const CHECK_INTERVAL: Millis = 400;
/// Cached answers are stale once no answer has confirmed them for this long.
const TRUSTED_FOR: Millis = 1000;

/// What the filter asks the directory about a request. It is also the key of the cached answer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ResolveQuery {
    /// The request's normalized host, or `None` if the actor is already settled by something else,
    /// such as a header or the filter's `hosts`.
    pub host: Option<String>,
    /// The actor that the filter's own configuration names, if it names one.
    pub actor: Option<ActorId>,
    /// The intercepted call that the request is, in which case the other fields are empty.
    pub call: Option<InterceptedCall>,
}

impl ResolveQuery {
    /// Returns the query as the message of a `Resolve` call.
    pub fn message(&self) -> ResolveRequest {
        ResolveRequest {
            host: self.host.clone(),
            actor: self.actor.as_ref().map(ActorId::to_string).unwrap_or_default(),
            intercept_port: self.call.map_or(0, |call| call.port.into()),
            caller: self.call.map(|call| call.caller.to_string()).unwrap_or_default(),
        }
    }
}

/// A call that a pod has made to a Service, and that Kubernetes has sent to this gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InterceptedCall {
    /// The gateway's own port, which stands for one port of one Service.
    pub port: u16,
    /// The address at the other end of the connection.
    pub caller: IpAddr,
}

impl InterceptedCall {
    /// Parses `PORT IP`, which is how a listener describes the call.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (port, caller) = str::from_utf8(text).ok()?.split_once(' ')?;
        Some(Self {
            port: port.parse().ok()?,
            caller: caller.parse::<IpAddr>().ok()?.to_canonical(),
        })
    }
}

/// The actor that a coordinator has named for a query, and that actor's own settings.
#[derive(Debug, Default, PartialEq)]
pub struct ResolvedActor {
    /// The actor, or `None` if the request names none.
    pub actor: Option<ActorId>,
    /// The actor's `passive` rules, made ready for matching.
    pub passive: Vec<PassiveMatcher>,
    /// The rest of the answer, from which every other setting is read.
    pub settings: ResolveResponse,
    /// The time when an answer about an intercepted call is due to be renewed. Any other answer has
    /// none, and goes by its version.
    pub renew_at: Option<Millis>,
}

impl From<ResolveResponse> for ResolvedActor {
    fn from(mut settings: ResolveResponse) -> Self {
        let passive =
            std::mem::take(&mut settings.passive).into_iter().map(PassiveMatcher::from).collect();
        Self { actor: settings.actor.parse().ok(), passive, settings, renew_at: None }
    }
}

/// What the cache has for a query.
#[derive(Debug)]
pub enum DirectoryLookup {
    /// No answer is cached, so the request has to wait for one.
    Miss,
    /// The answer may be out of date. The caller asks first, and uses this answer only if no new
    /// one comes soon.
    Stale(Arc<ResolvedActor>),
    /// The answer may be used at once, because it is current or no coordinator is answering.
    Fresh {
        /// The directory last gave this answer to the query.
        entry: Arc<ResolvedActor>,
        /// Whether the caller should repeat the query in the background, to check the version.
        wants_check: bool,
    },
}

/// The answer about one intercepted call.
struct CallAnswer {
    entry: Arc<ResolvedActor>,
    /// The time when the query was sent.
    asked: Millis,
    next_check: Millis,
}

/// What a worker needs to know, with no lock, to go on using an answer that it has kept.
#[derive(Default)]
pub struct DirectoryStamp {
    version: AtomicU64,
    /// The time up to which answers of that version are fresh, and no check is due.
    until: AtomicU64,
}

impl DirectoryStamp {
    /// Returns whether this answer is still fresh, and no check of it is due.
    pub fn confirms(&self, entry: &ResolvedActor, now: Millis) -> bool {
        // The time is read first and written last, so a new one is never paired with an old version.
        match entry.renew_at {
            Some(renew_at) => now < renew_at,
            None => {
                now < self.until.load(SeqCst) && entry.settings.version == self.version.load(SeqCst)
            }
        }
    }
}

/// The directory's answers to recent queries, and how recently their version was confirmed.
pub struct DirectoryCache {
    /// Each query's answer, with the version that the answer carried.
    entries: LruCache<ResolveQuery, (u64, Arc<ResolvedActor>)>,
    calls: LruCache<InterceptedCall, CallAnswer>,
    version: u64,
    /// The time when the latest query that has been answered was sent.
    confirmed: Millis,
    next_check: Millis,
    /// Whether a query has gone unanswered since `confirmed`. While this is set, old answers are
    /// used with no wait.
    is_unreachable: bool,
    /// The summary of the fields above, which each worker has a handle to.
    pub stamp: Arc<DirectoryStamp>,
}

impl Default for DirectoryCache {
    fn default() -> Self {
        let (entries, calls) = (tables::unbounded(), tables::unbounded());
        let (version, confirmed, next_check, is_unreachable, stamp) = Default::default();
        Self { entries, calls, version, confirmed, next_check, is_unreachable, stamp }
    }
}

impl DirectoryCache {
    /// Looks a query up. At most one caller in each `CHECK_INTERVAL` is asked to check the version.
    pub fn find(&mut self, query: &ResolveQuery, now: Millis) -> DirectoryLookup {
        if let Some(call) = &query.call {
            return self.find_call(call, now);
        }
        let Some((version, entry)) = self.entries.get(query) else { return DirectoryLookup::Miss };
        let is_current = *version == self.version && now < self.confirmed + TRUSTED_FOR;
        if !is_current && !self.is_unreachable {
            return DirectoryLookup::Stale(entry.clone());
        }
        let (entry, wants_check) = (entry.clone(), now >= self.next_check);
        if wants_check {
            self.next_check = now + CHECK_INTERVAL;
            self.renew_stamp();
        }
        DirectoryLookup::Fresh { entry, wants_check }
    }

    fn find_call(&mut self, call: &InterceptedCall, now: Millis) -> DirectoryLookup {
        let answer = self.calls.get_mut(call).filter(|answer| now < answer.asked + TRUSTED_FOR);
        let Some(answer) = answer else { return DirectoryLookup::Miss };
        let wants_check = now >= answer.next_check;
        if wants_check {
            answer.next_check = now + CHECK_INTERVAL;
        }
        DirectoryLookup::Fresh { entry: answer.entry.clone(), wants_check }
    }

    fn renew_stamp(&self) {
        let trusted_until =
            if self.is_unreachable { Millis::MAX } else { self.confirmed + TRUSTED_FOR };
        self.stamp.version.store(self.version, SeqCst);
        self.stamp.until.store(self.next_check.min(trusted_until), SeqCst);
    }

    /// Makes every cached answer stale, because a coordinator has shown that one is out of date.
    pub fn distrust(&mut self) {
        (self.version, self.is_unreachable) = (0, false);
        self.renew_stamp();
    }

    /// Stores the answer to a query that was sent at the time `asked`, and returns the new entry.
    /// An answer with version 0 stands for a failed call, and gives `None`.
    pub fn learn(
        &mut self,
        query: &ResolveQuery,
        answer: ResolveResponse,
        asked: Millis,
    ) -> Option<Arc<ResolvedActor>> {
        let version = answer.version;
        if let Some(call) = query.call {
            return (version > 0).then(|| self.learn_call(call, answer, asked));
        }
        if version == 0 {
            self.is_unreachable |= asked >= self.confirmed;
            return None;
        }
        self.is_unreachable = false;
        if asked >= self.confirmed {
            (self.version, self.confirmed) = (version, asked);
            self.next_check = self.next_check.max(asked + CHECK_INTERVAL);
        }
        self.renew_stamp();
        let entry = Arc::new(ResolvedActor::from(answer));
        self.entries.put(query.clone(), (version, entry.clone()));
        // An answer that names no actor is put first in line for eviction, so that made-up hosts
        // push each other out, and not the real ones.
        if self.entries.len() > MOST_ENTRIES {
            self.entries.pop_lru();
        }
        if entry.actor.is_none() {
            self.entries.demote(query);
        }
        Some(entry)
    }

    fn learn_call(
        &mut self,
        call: InterceptedCall,
        answer: ResolveResponse,
        asked: Millis,
    ) -> Arc<ResolvedActor> {
        let next_check = asked + CHECK_INTERVAL;
        let entry = Arc::new(ResolvedActor { renew_at: Some(next_check), ..answer.into() });
        if self.calls.peek(&call).is_none_or(|last| last.asked <= asked) {
            self.calls.put(call, CallAnswer { entry: entry.clone(), asked, next_check });
        }
        let is_stale = |(_, oldest): (_, &CallAnswer)| oldest.asked + TRUSTED_FOR < asked;
        if self.calls.len() > MOST_ENTRIES || self.calls.peek_lru().is_some_and(is_stale) {
            self.calls.pop_lru();
        }
        entry
    }
}
