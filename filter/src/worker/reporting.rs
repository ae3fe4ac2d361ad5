//! This module tells coordinators which actors are in use, so that none of those is put to sleep.
//! It notes each request's start and end in [`crate::activity`], sends that table's reports, and
//! acts on the recalls that come back.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use rouse_proto::{
    ActorId, timing,
    v1::{AwaitRecallRequest, AwaitRecallResponse, Mode, ReportRequest, ReportResponse},
};

use super::{
    shared::SharedState,
    state::{CallPurpose, Worker},
};
use crate::{
    Millis,
    activity::{Batch, OpenStream},
    cache::RouteTarget,
    host::{Host, StreamId},
    request::ActorRequest,
    use_counter::UseCounter,
};

impl<H: Host> Worker<H> {
    /// Notes a replay that has arrived, so that its outer request does not count as open while the
    /// replay is held. A passive request never counts, and is left out.
    #[cold]
    pub(super) fn note_replay(&mut self, stream: StreamId, request: &ActorRequest, now: Millis) {
        if request.mode != Mode::NoWake {
            let open_stream = self.shared.lock().activity.begin_replay(&request.actor, now);
            self.open_streams.insert(stream, open_stream);
        }
    }

    /// Notes a request that is about to go on, as a use of its actor or as a passive stream.
    /// Returns `false` if its route has been released, in which case the request has to ask for
    /// another. `counter` is that of the route's shortcut, if the request has come by one.
    pub(super) fn note_sent(
        &mut self,
        stream: StreamId,
        request: &ActorRequest,
        target: &RouteTarget,
        counter: Option<&Arc<UseCounter>>,
        now: Millis,
    ) -> bool {
        if request.mode != Mode::NoWake {
            let (actor, is_replay) = (&request.actor, request.replays > 0);
            let counted = counter.filter(|_| !is_replay).and_then(OpenStream::counted);
            let sent = counted
                .or_else(|| self.shared.lock().activity.send(actor, is_replay, target.origin, now));
            let Some(open_stream) = sent else { return false };
            self.open_streams.insert(stream, open_stream);
            self.keep_ticking();
        } else if target.origin.is_managed {
            self.passive.add(stream, request, now);
            self.keep_ticking();
        }
        true
    }

    /// Notes that a request has ended, whether or not it was sent on.
    pub(super) fn note_end(&mut self, stream: StreamId) {
        match self.open_streams.remove(&stream) {
            Some(OpenStream::Counted(counter)) => {
                if counter.end() {
                    self.shared.lock().activity.report_at_once();
                }
            }
            Some(listed) => self.shared.lock().activity.end(&listed),
            None => {
                if self.passed.destinations.remove(&stream).is_none() {
                    self.passive.remove(stream);
                }
            }
        }
    }

    /// Sends a `Report` call for each batch that is due, and an `AwaitRecall` if one is needed.
    pub(super) fn send_reports(&mut self, now: Millis) {
        let batches = self.shared.lock().activity.reports(now);
        for batch in batches {
            let actors = batch.actors.iter().map(ActorId::to_string).collect();
            let released =
                batch.released.iter().map(|(actor, call)| (actor.to_string(), *call)).collect();
            let message = ReportRequest { actors, worker: self.id, released }.encode_to_vec();
            self.call("Report", &message, &[], timing::REPORT_TIMEOUT, CallPurpose::Report(batch));
        }
        if self.shared.lock().activity.begin_recall_wait(now) {
            let message = AwaitRecallRequest { worker: self.id }.encode_to_vec();
            let purpose = CallPurpose::AwaitRecall { called: now };
            self.call("AwaitRecall", &message, &[], timing::REPORT_TIMEOUT, purpose);
        }
    }

    /// Handles the reply to a report, and drops the cached routes that it recalls. An empty `body`
    /// stands for a failed call, whose batch counts as not stored.
    pub(super) fn on_report_answer(&mut self, batch: &Batch, body: &[u8], now: Millis) {
        let ReportResponse { stored, recalled } = ReportResponse::decode(body).unwrap_or_default();
        match stored {
            true => self.shared.lock().activity.note_stored(batch),
            false => self.shared.lock().activity.note_lost(batch, now),
        }
        self.give_up_routes(recalled, now);
    }

    /// Handles the reply to the `AwaitRecall` that was sent at the time `called`. An empty `body`
    /// stands for a call that has failed, or has brought nothing.
    pub(super) fn on_recall(&mut self, body: &[u8], called: Millis, now: Millis) {
        let AwaitRecallResponse { recalled } =
            AwaitRecallResponse::decode(body).unwrap_or_default();
        self.shared.lock().activity.end_recall_wait(called, !recalled.is_empty());
        self.give_up_routes(recalled, now);
    }

    /// Drops the routes that a coordinator has recalled, each given with the newest call that it
    /// answers.
    fn give_up_routes(&mut self, recalled: BTreeMap<String, Millis>, now: Millis) {
        if recalled.is_empty() {
            return;
        }
        self.keep_ticking();
        let SharedState { activity, cache, .. } = &mut *self.shared.lock();
        for (actor, newest_call) in recalled {
            if let Ok(actor) = actor.parse()
                && activity.recall(&actor, newest_call, now)
                && let Some(cache) = cache
            {
                cache.remove_actor(&actor);
            }
        }
    }
}
