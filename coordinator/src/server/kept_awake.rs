//! The words that say what keeps an actor awake: which kind of connection, another actor that needs
//! it, or a window. `actors` puts them in each actor's note, beside what its `busy` check has said.

use jiff::Timestamp;
use rouse_catalog::{Awake, OpenSpan, clock_time};
use rouse_core::record::Reading;
use rouse_proto::{
    ActorId,
    timing::{self, Millis},
    v1::TunnelKinds,
};

use super::{
    ServerState,
    actors::{ActorSummary, SummaryState},
};

/// Adds to an awake actor's note what keeps it awake, and moves its time of sleep past any window.
pub fn explain_awake(server: &ServerState, summary: &mut ActorSummary, reading: &Reading) {
    let Some(record) = &reading.record else { return };
    let tunnels = record.tunnels_in_use(reading.now);
    let usage = match tunnels {
        _ if record.is_brief() => Some("it is awake only to answer a connection's ping or close"),
        _ if !summary.in_use => None,
        TunnelKinds { websocket: true, tcp: true } => {
            Some("a WebSocket and a TCP connection use it")
        }
        TunnelKinds { websocket: true, .. } => Some("a WebSocket uses it"),
        TunnelKinds { tcp: true, .. } => Some("a TCP connection uses it"),
        TunnelKinds { .. } => Some("HTTP requests or streams use it"),
    };
    summary.add_remark(usage.map(str::to_owned));

    let dependent = server.coordinator.needed_by(&summary.actor);
    let need = dependent.map(|dependent| format!("`{dependent}` needs it"));
    let is_said = |need: &String| summary.note.as_ref().is_some_and(|note| note.contains(need));
    summary.add_remark(need.filter(|need| !is_said(need)));

    let now = Timestamp::now();
    let Some(awake) = schedule_of(server, &summary.actor) else { return };
    if awake.opened(now).is_none() || record.is_brief() {
        return;
    }
    let (remark, left) = match awake.next_span(now) {
        None => ("it has `awake: always`".into(), None),
        Some(OpenSpan { end: None, .. }) => {
            ("its `awake` windows overlap with no end in sight".into(), None)
        }
        Some(OpenSpan { end: Some(end), .. }) => {
            let left = Millis::try_from(now.duration_until(end.timestamp()).as_millis()).ok();
            (format!("its `awake` window lasts until {}", clock_time(&end)), left)
        }
    };
    summary.add_remark(Some(remark));
    let later = |(idle, window): (Millis, Millis)| idle.max(window + timing::QUIET);
    summary.sleeps_in_ms = summary.sleeps_in_ms.zip(left).map(later);
}

/// Adds to a sleeping actor's note when its next window opens, or why an open one leaves it asleep.
pub fn explain_asleep(server: &ServerState, summary: &mut ActorSummary, dismissed: Option<Millis>) {
    let awake =
        schedule_of(server, &summary.actor).filter(|_| summary.state == SummaryState::Asleep);
    let (Some(awake), now) = (awake, Timestamp::now()) else { return };
    let remark = match awake.opened(now).map(|opened| opened.as_millisecond().unsigned_abs()) {
        None => awake.next_span(now).map(|span| format!("its next `awake` window is {span}")),
        opened if opened <= dismissed => {
            Some("`rouse sleep` has overridden `awake` until a wake or a new window".into())
        }
        Some(_) => Some("its `awake` window is open, so it is about to be woken".into()),
    };
    summary.add_remark(remark);
}

/// Returns when the actor is kept awake, if it has such a key.
pub fn schedule_of(server: &ServerState, actor: &ActorId) -> Option<Awake> {
    server.catalog.spec(actor).filter(|spec| spec.includes(actor))?.awake().cloned()
}
