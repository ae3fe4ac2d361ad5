//! This module follows the requests that become tunnels, which are WebSockets and TCP connections.
//! It passes their traffic to [`crate::tunnels`], makes the calls that the table asks for, and closes
//! the tunnels that can no longer wake their actors.

use std::collections::BTreeMap;

use prost::Message;
use rouse_proto::{
    ActorId,
    timing::DATA_COVERS,
    v1::{Mode, ReviewTunnelsRequest, ReviewTunnelsResponse, TunnelRule, WakeRequest},
};

use super::{
    shared::SharedState,
    state::{CallPurpose, Worker},
};
use crate::{
    Millis,
    cache::usable_part,
    frames::FrameReader,
    headers::{RequestHead, ResponseHead},
    host::{CallId, Host, StreamId},
    local_reply::LocalReply,
    tunnels::{OpenTunnel, Sender, Traffic, TunnelKind, TunnelWake, WakeTerms},
    wait::{RouteReply, WakeReply},
};

/// The timeout of a tunnel's calls. A wake that takes longer goes on, and is asked for again.
const CALL_TIMEOUT: Millis = 5000;
/// While any actor is reviewed, the worker looks this often for tunnels that it has to close.
const CLOSING_INTERVAL: Millis = 250;

/// This worker's requests that ask for a tunnel or have become one.
#[derive(Default)]
pub(super) struct TunnelStreams {
    streams: BTreeMap<StreamId, TunnelStream>,
    /// The time of the next look for tunnels to close, or `None` while all their actors sleep.
    next_look: Option<Millis>,
    /// The shared table's count of closings at the last look.
    closings_seen: u64,
}

struct TunnelStream {
    kind: TunnelKind,
    /// The tunnel's part in the shared table, or `None` until the actor has accepted it.
    open: Option<OpenTunnel>,
    from_client: Direction,
    from_actor: Direction,
    /// The last `Wake` that was sent through this stream, which cannot outlive it.
    call: Option<CallId>,
}

/// One direction of a tunnel.
struct Direction {
    frames: FrameReader,
    /// Until this time, the data that was last noted stands for any more.
    noted_until: Millis,
}

impl TunnelStreams {
    /// Returns whether there is no tunnel, which spares other requests a search.
    pub fn is_empty(&self) -> bool {
        self.streams.is_empty()
    }

    /// Starts following a request that asks for an upgrade, if that is to a tunnel. A client may send
    /// bytes before the response, so the frames are read from here on.
    #[cold]
    pub fn expect(&mut self, stream: StreamId, head: &RequestHead) {
        let (kind, reader): (_, fn(Sender) -> FrameReader) = match head {
            _ if head.is_websocket => (TunnelKind::WebSocket, FrameReader::new),
            _ if head.is_tunnel() => (TunnelKind::Tcp, FrameReader::unframed),
            _ => return,
        };
        let [from_client, from_actor] = [Sender::Client, Sender::Actor]
            .map(|sender| Direction { frames: reader(sender), noted_until: 0 });
        let new = TunnelStream { kind, open: None, from_client, from_actor, call: None };
        self.streams.entry(stream).or_insert(new);
    }

    /// Returns when tunnels are next looked at, and a stream through which the host can tell of that.
    pub fn next_look(&self) -> Option<(Millis, StreamId)> {
        Some((self.next_look?, *self.streams.first_key_value()?.0))
    }
}

impl<H: Host> Worker<H> {
    /// Handles the response to a request that may have asked for a tunnel. If the actor has accepted,
    /// the request stops counting as use by itself, and the table of tunnels decides that.
    pub(super) fn open_tunnel(&mut self, stream: StreamId, actor: &ActorId, head: &ResponseHead) {
        let Some(mut tunnel) = self.tunnels.streams.remove(&stream) else { return };
        let is_accepted = match tunnel.kind {
            TunnelKind::WebSocket => head.is_switching_protocols,
            TunnelKind::Tcp => head.is_success,
        };
        // A passive request has no open stream, and stays passive.
        let Some(request) = is_accepted.then(|| self.open_streams.remove(&stream)).flatten() else {
            return;
        };
        let now = self.host.now();
        self.keep_ticking();
        let SharedState { tunnels, activity, .. } = &mut *self.shared.lock();
        // A replayed tunnel passes the outer listener too, which follows it.
        if !self.config.is_internal() {
            tunnel.open =
                Some(tunnels.open(actor, tunnel.kind, self.watches_tunnels, activity, now));
            self.tunnels.streams.insert(stream, tunnel);
            self.tunnels.next_look.get_or_insert(now + CLOSING_INTERVAL);
        }
        activity.end(&request);
    }

    /// Returns whether the host has to pass the stream's bodies to [`Self::on_tunnel_bytes`].
    pub fn watches_body(&self, stream: StreamId) -> bool {
        self.watches_tunnels && self.tunnels.streams.contains_key(&stream)
    }

    /// Handles the next `size` bytes of the current stream, which always go on unchanged. `is_last`
    /// says that the sender has ended its half of the tunnel.
    #[inline(never)]
    pub fn on_tunnel_bytes(
        &mut self,
        stream: StreamId,
        sender: Sender,
        size: usize,
        is_last: bool,
    ) {
        let Some(tunnel) = self.tunnels.streams.get_mut(&stream) else { return };
        let answers_close = sender == Sender::Client && tunnel.from_actor.frames.has_closed();
        let direction = match sender {
            Sender::Client => &mut tunnel.from_client,
            Sender::Actor => &mut tunnel.from_actor,
        };
        let fetch = |offset, length| self.host.body_part(sender, offset, length);
        let end =
            if is_last && sender == Sender::Client { Traffic::Control } else { Traffic::Nothing };
        let traffic = direction.frames.read(size, fetch).max(end);
        // A server that is being stopped closes its WebSockets, and the replies must not start it again.
        let Some(open) =
            tunnel.open.as_ref().filter(|_| traffic != Traffic::Nothing && !answers_close)
        else {
            return;
        };
        let now = self.host.now();
        if traffic == Traffic::Data {
            if now < direction.noted_until {
                return;
            }
            direction.noted_until = now + DATA_COVERS;
        }
        let wake = {
            let SharedState { tunnels, activity, .. } = &mut *self.shared.lock();
            tunnels.note(open, sender, traffic, activity, now)
        };
        self.tunnels.next_look.get_or_insert(now + CLOSING_INTERVAL);
        self.keep_ticking();
        // This call does not wait for the tick, since a person may be waiting for an echo.
        if let Some(call) = wake.and_then(|wake| self.send_tunnel_wake(wake, Some(stream)))
            && let Some(tunnel) = self.tunnels.streams.get_mut(&stream)
        {
            tunnel.call = Some(call);
        }
    }

    /// Notes that a stream has ended, if it was a tunnel. Its `Wake` is handed to the background,
    /// since the actor has yet to read what the client sent.
    #[cold]
    pub(super) fn end_tunnel(&mut self, stream: StreamId) {
        let Some(TunnelStream { open: Some(open), call, .. }) =
            self.tunnels.streams.remove(&stream)
        else {
            return;
        };
        let now = self.host.now();
        if let Some(call) = call
            && let Some(CallPurpose::TunnelWake(_, wake)) = self.calls.remove(&call)
        {
            self.host.cancel_call(call);
            self.on_tunnel_wake_answer(&wake, &[], now);
        }
        let SharedState { tunnels, activity, .. } = &mut *self.shared.lock();
        tunnels.end(&open, activity, now);
    }

    /// Sends the reviews and the repeated `Wake` calls that are due.
    pub(super) fn send_tunnel_calls(&mut self, now: Millis) {
        let reviews = self.shared.lock().tunnels.reviews(now);
        for review in reviews {
            let actors = review.into_iter().map(|(actor, kinds)| (actor.to_string(), kinds));
            let message = ReviewTunnelsRequest { actors: actors.collect() }.encode_to_vec();
            let purpose = CallPurpose::ReviewTunnels { called: now };
            self.call("ReviewTunnels", &message, &[], CALL_TIMEOUT, purpose);
        }
        while let Some(wake) = { self.shared.lock().tunnels.next_due_wake(now) } {
            self.send_tunnel_wake(wake, None);
        }
    }

    fn send_tunnel_wake(&mut self, wake: TunnelWake, stream: Option<StreamId>) -> Option<CallId> {
        let origin = match wake.mode() {
            Mode::TunnelData => "data on an open connection",
            _ => "a ping or a close on an open connection",
        };
        let message = WakeRequest {
            actor: wake.actor.to_string(),
            mode: wake.mode().into(),
            origin: origin.into(),
            reports_use: true,
            worker: self.id,
            sent_ms: wake.called,
            ..WakeRequest::default()
        };
        let purpose = CallPurpose::TunnelWake(stream, wake.clone());
        let call = self.call("Wake", &message.encode_to_vec(), &[], CALL_TIMEOUT, purpose);
        if call.is_none() {
            self.on_tunnel_wake_answer(&wake, &[], wake.called);
        }
        call
    }

    /// Handles the reply to a tunnel's `Wake`. An empty `body` stands for a failed call.
    pub(super) fn on_tunnel_wake_answer(&mut self, wake: &TunnelWake, body: &[u8], now: Millis) {
        let terms = match WakeReply::decode(body) {
            WakeReply::Route(RouteReply { valid, usable, is_recallable, .. }) => {
                let [valid, usable] = [valid, usable].map(usable_part);
                Some(WakeTerms { valid, usable, is_recallable })
            }
            WakeReply::Refusal { .. } | WakeReply::Lost => None,
        };
        self.keep_ticking();
        let SharedState { tunnels, activity, .. } = &mut *self.shared.lock();
        tunnels.on_wake_answer(wake, terms, activity, now);
    }

    /// Handles the reply to a review. A rule that this release does not know counts as `KeepAwake`.
    pub(super) fn on_tunnel_rules(&mut self, body: &[u8], called: Millis, now: Millis) {
        self.keep_ticking();
        let SharedState { tunnels, activity, .. } = &mut *self.shared.lock();
        for (actor, rule) in ReviewTunnelsResponse::decode(body).unwrap_or_default().rules {
            if let Ok(actor) = actor.parse() {
                let rule = TunnelRule::try_from(rule).unwrap_or_default();
                tunnels.on_rule(&actor, rule, called, activity, now);
            }
        }
    }

    /// Closes the tunnels that a review has said to close. In the native module another thread gets
    /// that review, so each worker has to look for itself.
    pub(super) fn close_tunnels(&mut self, now: Millis) {
        if self.tunnels.next_look.is_none_or(|due| now < due) {
            return;
        }
        let mut due = Vec::new();
        {
            let (table, own) = (&self.shared.lock().tunnels, &mut self.tunnels);
            own.next_look = table.next_call().map(|_| now + CLOSING_INTERVAL);
            if std::mem::replace(&mut own.closings_seen, table.closings()) != table.closings() {
                let has_to_close = |one: &TunnelStream| {
                    one.open.as_ref().is_some_and(|open| table.has_to_close(open))
                };
                due.extend(
                    own.streams.iter().filter(|(_, one)| has_to_close(one)).map(|(id, _)| *id),
                );
            }
        }
        for stream in due {
            self.end_tunnel(stream);
            // The response has begun, so Envoy resets the stream in place of this reply.
            if self.host.enter(stream) {
                self.host.refuse(&LocalReply::empty(503), "actor_slept");
            }
        }
    }
}
