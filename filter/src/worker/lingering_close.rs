//! This module delays an early answer to an upload, as web servers do with a "lingering close".
//! `requests` notes each upload and starts the delay, and the worker's timers end it.
//!
//! Envoy closes a connection whose response ends before its request does. A close with unread data
//! is a reset, so a client that writes its whole body before it reads would never see the answer.
//! Envoy's own remedy, `delayed_close_timeout`, has to be off, because it also cuts slow downloads.

use std::collections::BTreeMap;

use super::state::{Timers, Worker, pop_due};
use crate::{
    Millis,
    headers::{RequestHead, ResponseHead},
    host::{Host, Pairs, StreamId},
};

/// A body this small fits in any socket's buffer, so writing it never blocks or fails.
const SMALL_BODY: u64 = 16 << 10;
const LONGEST_LINGER: Millis = 1000;
const CHECK_INTERVAL: Millis = 10;

/// The open requests whose bodies are large, or have no stated length.
#[derive(Default)]
pub(super) struct LingeringUploads {
    /// Each open upload, with the time when the delay of its answer ends, if a delay has begun.
    streams: BTreeMap<StreamId, Option<Millis>>,
    /// The times at which to check whether each delayed upload has finished.
    pub checks: Timers,
}

impl LingeringUploads {
    /// Notes a request that has a body, if an early answer to it would need a delay. A gRPC client
    /// reads while it writes, and a client that expects a 100 Continue sends no body after a
    /// refusal, so neither needs one.
    #[inline(never)]
    pub fn note(&mut self, stream: StreamId, head: &RequestHead) {
        let is_small = head.content_length.is_some_and(|bytes| bytes <= SMALL_BODY);
        if !is_small && !head.is_grpc && !head.expects_continue {
            self.streams.insert(stream, None);
        }
    }

    /// Returns whether the request is an upload whose answer may need a delay, or is being delayed.
    pub fn contains(&self, stream: StreamId) -> bool {
        self.streams.contains_key(&stream)
    }

    /// Stops tracking an upload, so that no delay is started for its answer.
    pub fn forget(&mut self, stream: StreamId) {
        self.streams.remove(&stream);
    }
}

impl<H: Host> Worker<H> {
    /// Starts the delay if the current request's response needs one, and returns whether it did. A
    /// success is never delayed, since it may be the start of a two-way stream.
    pub(super) fn answers_upload_early(&mut self, stream: StreamId) -> bool {
        self.uploads.contains(stream)
            && !ResponseHead::read(self.host.response_headers().pairs()).is_success
            && self.linger(stream)
    }

    /// Starts delaying the answer to the current request, if its upload is unfinished. Returns
    /// whether a delay has begun, in which case the worker later calls `Host::resume_response`.
    #[cold]
    pub fn linger(&mut self, stream: StreamId) -> bool {
        let Some(until @ None) = self.uploads.streams.get_mut(&stream) else { return false };
        if self.host.body_progress().is_complete {
            return false;
        }
        let now = self.host.now();
        *until = Some(now + LONGEST_LINGER);
        self.uploads.checks.insert((now + CHECK_INTERVAL, stream));
        self.keep_ticking();
        true
    }

    /// Ends the delay of each answer whose upload has finished, or whose time is up.
    pub(super) fn check_lingering(&mut self, now: Millis) {
        while let Some(stream) = pop_due(&mut self.uploads.checks, now) {
            let Some(&Some(until)) = self.uploads.streams.get(&stream) else { continue };
            if !self.host.enter(stream) {
                continue;
            }
            if now < until && !self.host.body_progress().is_complete {
                self.uploads.checks.insert((now + CHECK_INTERVAL, stream));
            } else {
                self.uploads.forget(stream);
                self.host.resume_response();
            }
        }
    }
}
