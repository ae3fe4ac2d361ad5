//! Telling coordinators which actors are in use, so that none of those is put to sleep.

use prost::Message;
use rouse_proto::{
    ActorId,
    v1::{Mode, ReportRequest, ReportResponse},
};

use super::state::{Caller, Worker};
use crate::{
    Millis,
    activity::Batch,
    cache::Target,
    host::{Host, StreamId},
    request::Request,
};

const REPORT_TIMEOUT: Millis = 2500;

impl<H: Host> Worker<H> {
    #[cold]
    pub(super) fn note_replay(&mut self, stream: StreamId, request: &Request, now: Millis) {
        if request.mode != Mode::NoWake {
            let presence = self.shared.lock().activity.begin_replay(&request.actor, now);
            self.present.insert(stream, presence);
        }
    }

    pub(super) fn note_sent(
        &mut self,
        stream: StreamId,
        request: &Request,
        target: &Target,
        now: Millis,
    ) {
        if request.mode != Mode::NoWake {
            let (actor, is_replay) = (&request.actor, request.replays > 0);
            let presence =
                self.shared.lock().activity.send(actor, is_replay, target.is_managed, now);
            self.present.insert(stream, presence);
            self.keep_ticking();
        } else if target.is_managed {
            self.passive.add(stream, request, now);
            self.keep_ticking();
        }
    }

    pub(super) fn note_end(&mut self, stream: StreamId) {
        if let Some(presence) = self.present.remove(&stream) {
            self.shared.lock().activity.end(&presence);
        } else {
            self.passive.remove(stream);
        }
    }

    pub(super) fn send_reports(&mut self, now: Millis) {
        let batches = self.shared.lock().activity.reports(now);
        for batch in batches {
            let actors = batch.actors.iter().map(ActorId::to_string).collect();
            let message = ReportRequest { actors }.encode_to_vec();
            self.call("Report", &message, &[], REPORT_TIMEOUT, Caller::Report(batch));
        }
    }

    pub(super) fn on_report_answer(&mut self, batch: &Batch, body: &[u8], now: Millis) {
        let activity = &mut self.shared.lock().activity;
        match ReportResponse::decode(body).is_ok_and(|response| response.stored) {
            true => activity.note_stored(batch),
            false => activity.note_lost(batch, now),
        }
    }
}
