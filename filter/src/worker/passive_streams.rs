//! This module ends the passive streams of an actor that has been put to sleep. `reporting` notes
//! each such stream, and the worker's timers call `ListAsleep` while any is open.
//!
//! A passive stream keeps nothing awake, so its actor may sleep while it is open. A stop closes the
//! stream. A pause does not, and the client would wait on a frozen program for good.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use rouse_proto::{
    ActorId, Reason,
    v1::{ListAsleepRequest, ListAsleepResponse},
};

use super::state::{CallPurpose, Worker};
use crate::{
    Millis,
    host::{Host, StreamId},
    local_reply::{LocalReply, ReplyForm},
    request::ActorRequest,
};

/// The worker asks which actors are asleep this often, and only for streams that are at least this
/// old.
const REVIEW_INTERVAL: Millis = 1000;
const CALL_TIMEOUT: Millis = 2500;
/// This many of the longest ids fit in the largest message that a coordinator takes.
const ACTORS_PER_CALL: usize = 120;

/// The open passive requests to actors whose sleep Rouse manages.
#[derive(Default)]
pub(super) struct PassiveStreams {
    streams: BTreeMap<StreamId, PassiveStream>,
    next_review: Millis,
}

struct PassiveStream {
    actor: ActorId,
    sent: Millis,
    is_grpc: bool,
}

impl PassiveStreams {
    /// Starts tracking a passive request that is being sent on.
    #[cold]
    pub fn add(&mut self, stream: StreamId, request: &ActorRequest, now: Millis) {
        if self.streams.is_empty() {
            self.next_review = now + REVIEW_INTERVAL;
        }
        let (actor, is_grpc) = (request.actor.clone(), request.form == ReplyForm::Grpc);
        self.streams.insert(stream, PassiveStream { actor, sent: now, is_grpc });
    }

    /// Stops tracking a request that has ended, if it was tracked.
    pub fn remove(&mut self, stream: StreamId) {
        self.streams.remove(&stream);
    }

    /// Returns when the next review is due, and the stream that its calls are made through.
    pub fn next_review(&self) -> Option<(Millis, StreamId)> {
        self.streams.first_key_value().map(|(stream, _)| (self.next_review, *stream))
    }
}

impl<H: Host> Worker<H> {
    /// Asks a coordinator which actors are asleep, of those whose passive streams have been open
    /// for a while. It does nothing until the next review is due.
    pub(super) fn review_passive_streams(&mut self, now: Millis) {
        if self.passive.next_review().is_none_or(|(due, _)| now < due) {
            return;
        }
        self.passive.next_review = now + REVIEW_INTERVAL;
        let lasting =
            self.passive.streams.iter().filter(|(_, one)| one.sent + REVIEW_INTERVAL <= now);
        let Some((&oldest, _)) = lasting.clone().min_by_key(|(_, one)| one.sent) else { return };
        let actors: BTreeSet<_> = lasting.map(|(_, one)| one.actor.to_string()).collect();
        for batch in Vec::from_iter(actors).chunks(ACTORS_PER_CALL) {
            let message = ListAsleepRequest { actors: batch.to_vec() }.encode_to_vec();
            let purpose = CallPurpose::ListAsleep { stream: oldest, called: now };
            self.call("ListAsleep", &message, &[], CALL_TIMEOUT, purpose);
        }
    }

    /// Handles the reply to `ListAsleep`, and ends each stream that was sent before its actor went
    /// to sleep. Envoy resets a stream whose response has begun. Any other gets a 503 with no
    /// reason, since the actor may have acted.
    pub(super) fn end_streams_of_sleepers(&mut self, body: &[u8], called: Millis) {
        let asleep = ListAsleepResponse::decode(body).unwrap_or_default().asleep_for_ms;
        let is_stranded = |_: &StreamId, one: &mut PassiveStream| {
            let asleep_for = asleep.get(one.actor.as_str());
            asleep_for.is_some_and(|time| one.sent.saturating_add(*time) < called)
        };
        let stranded: Vec<_> = self.passive.streams.extract_if(.., is_stranded).collect();
        for (stream, PassiveStream { is_grpc, .. }) in stranded {
            if self.host.enter(stream) {
                self.uploads.forget(stream);
                let grpc_status = is_grpc.then_some(Reason::ActorAsleep.grpc_status());
                self.host
                    .refuse(&LocalReply { grpc_status, ..LocalReply::empty(503) }, "actor_slept");
            }
        }
    }
}
