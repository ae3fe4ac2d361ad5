//! This module decides when an actor's open tunnels count as use, and when one has to wake it. A
//! tunnel is a WebSocket or a TCP connection. `worker::tunnelling` feeds this table and makes its
//! calls, and the simulation runs this same file.
//!
//! Once a second the worker asks a coordinator how to treat each awake actor's tunnels, which is
//! called a review. Tunnels count as use until one says that they may be quiet. From then on only
//! their data counts. A client's bytes are never held, since a paused program's socket takes them.
//! They are sent on, and unless a route shows that the actor runs, a `Wake` is sent beside them.
//! Once the actor is asleep, its tunnels cause no call until something passes through one.

use std::collections::BTreeSet;

use rouse_proto::{
    ActorId, Backoff,
    timing::{Millis, TUNNEL_REVIEW, millis},
    v1::{Mode, TunnelKinds, TunnelRule},
};

use crate::{
    activity::{Activity, OpenStream},
    tables::HashMap,
};

const RETRIES: Backoff = Backoff::between_millis(20, 2000);
/// A `Wake` for a client that has gone is given up after this many failures, which take a minute.
const MOST_FAILURES_WITH_NO_TUNNEL: u32 = 36;
/// This many of the longest ids, each with its kinds, fit in the largest message that a coordinator
/// takes.
const ACTORS_PER_REVIEW: usize = 100;

/// What a tunnel carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TunnelKind {
    /// The tunnel is a WebSocket, over HTTP/1 or HTTP/2.
    WebSocket,
    /// The tunnel is a TCP connection or a `CONNECT`.
    Tcp,
}

/// The end of a tunnel that some bytes come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    /// The bytes go to the actor.
    Client,
    /// The bytes go to the client.
    Actor,
}

/// What has passed through a tunnel, from the least significant to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Traffic {
    /// No byte has passed through the tunnel.
    Nothing,
    /// A WebSocket's control frame has passed, or a client has ended its half of the tunnel. The
    /// actor has to run to answer, but that is no use of it.
    Control,
    /// Data has passed, which is use.
    Data,
}

/// The table of the actors that this worker has tunnels open to.
#[derive(Default)]
pub struct Tunnels {
    actors: HashMap<ActorId, ActorTunnels>,
    /// The actors that are not known to be asleep, and so are reviewed.
    reviewed: BTreeSet<ActorId>,
    next_review: Millis,
    /// The actors that may be owed a `Wake`, by the time of the next try.
    retries: BTreeSet<(Millis, ActorId)>,
    /// The number of times that a review has said to close an actor's tunnels.
    closings: u64,
}

/// The tunnels that the worker has open to one actor.
#[derive(Default)]
struct ActorTunnels {
    websockets: KindUse,
    tcp: KindUse,
    /// The number of tunnels whose traffic the filter cannot see. They always count as use.
    unwatched: u32,
    /// The stream that stands for all the tunnels in [`Activity`], while they count as use.
    stand_in: Option<OpenStream>,
    /// Whether the last review said that the tunnels may be quiet.
    is_quiet: bool,
    /// Whether any review has said so. The actor may then be asleep, whatever the rule is now.
    has_been_quiet: bool,
    /// The time when the last review that has been answered was sent.
    ruled: Millis,
    /// The time when a tunnel was last opened, or had any traffic.
    changed: Millis,
    /// A tunnel that was opened before this time has to be closed.
    close_before: Millis,
    /// The last route from a `Wake`. While it lasts, a client's bytes need no other.
    route: RouteProof,
    /// What clients have sent that no `Wake` has been sent for, and when the last of it passed.
    owed: Option<(Traffic, Millis)>,
    /// The earliest time for the next `Wake`, which is `Millis::MAX` while one is under way.
    next_wake: Millis,
    /// The number of `Wake` calls in a row that gave no route.
    failures: u32,
}

/// One kind of tunnel to one actor.
#[derive(Default)]
struct KindUse {
    open: u32,
    /// Until this time, reviews name this kind as in use, because data has lately passed.
    has_data_until: Millis,
}

/// A coordinator's word that the actor is not put to sleep for a while.
#[derive(Clone, Copy, Default)]
struct RouteProof {
    /// The time when the call that brought the route was sent.
    called: Millis,
    until: Millis,
}

/// One open tunnel. The owner must give it to [`Tunnels::end`] when its stream ends.
pub struct OpenTunnel {
    actor: ActorId,
    kind: TunnelKind,
    is_watched: bool,
    opened: Millis,
}

/// A `Wake` that the owner has to send at once. Its result goes to [`Tunnels::on_wake_answer`].
#[derive(Clone)]
pub struct TunnelWake {
    /// The actor to wake.
    pub actor: ActorId,
    /// The time that the call counts as sent.
    pub called: Millis,
    traffic: Traffic,
}

impl TunnelWake {
    /// Returns the call's mode, which says whether it counts as use.
    pub fn mode(&self) -> Mode {
        if self.traffic == Traffic::Data { Mode::TunnelData } else { Mode::TunnelControl }
    }
}

/// The terms of the route that a [`TunnelWake`] has brought. Its times count from the call.
#[derive(Clone, Copy)]
pub struct WakeTerms {
    /// How long the route may be cached.
    pub valid: Millis,
    /// How long the request that asked may use the route.
    pub usable: Millis,
    /// Whether the coordinator expects the worker to release the route.
    pub is_recallable: bool,
}

impl ActorTunnels {
    fn of_kind(&mut self, kind: TunnelKind) -> &mut KindUse {
        match kind {
            TunnelKind::WebSocket => &mut self.websockets,
            TunnelKind::Tcp => &mut self.tcp,
        }
    }

    fn is_empty(&self) -> bool {
        self.websockets.open + self.tcp.open == 0
    }

    /// Opens or ends the stand-in, so that the tunnels count as use exactly when they have to.
    fn settle(&mut self, actor: &ActorId, activity: &mut Activity, now: Millis) {
        if !self.is_empty() && (self.unwatched > 0 || !self.is_quiet) {
            self.stand_in.get_or_insert_with(|| activity.send_unrouted(actor, now));
        } else if let Some(stream) = self.stand_in.take() {
            activity.end(&stream);
        }
    }

    fn is_proven_at(&self, time: Millis, actor: &ActorId, activity: &Activity) -> bool {
        time < self.route.until && !activity.is_released(actor, self.route.called)
    }

    fn owe(&mut self, traffic: Traffic, time: Millis) {
        let (most, last) = self.owed.unwrap_or((traffic, time));
        self.owed = Some((most.max(traffic), last.max(time)));
    }

    /// Returns the `Wake` that is owed, unless another is under way or has only just failed.
    fn take_wake(&mut self, actor: &ActorId, now: Millis) -> Option<TunnelWake> {
        let (traffic, _) = self.owed.take_if(|_| now >= self.next_wake)?;
        self.next_wake = Millis::MAX;
        Some(TunnelWake { actor: actor.clone(), called: now, traffic })
    }
}

impl Tunnels {
    /// Notes a request that has become a tunnel. The caller ends the request's own stream afterwards.
    pub fn open(
        &mut self,
        actor: &ActorId,
        kind: TunnelKind,
        is_watched: bool,
        activity: &mut Activity,
        now: Millis,
    ) -> OpenTunnel {
        let entry = self.actors.entry(actor.clone()).or_default();
        entry.of_kind(kind).open += 1;
        entry.unwatched += u32::from(!is_watched);
        entry.changed = now;
        entry.settle(actor, activity, now);
        self.reviewed.insert(actor.clone());
        OpenTunnel { actor: actor.clone(), kind, is_watched, opened: now }
    }

    /// Notes that a tunnel has ended.
    pub fn end(&mut self, tunnel: &OpenTunnel, activity: &mut Activity, now: Millis) {
        let OpenTunnel { actor, kind, is_watched, .. } = tunnel;
        let Some(entry) = self.actors.get_mut(actor) else { return };
        entry.of_kind(*kind).open -= 1;
        entry.unwatched -= u32::from(!is_watched);
        entry.settle(actor, activity, now);
        self.forget_if_done(actor);
    }

    /// Notes what has just passed through a tunnel, and returns a `Wake` if that calls for one.
    pub fn note(
        &mut self,
        tunnel: &OpenTunnel,
        sender: Sender,
        traffic: Traffic,
        activity: &mut Activity,
        now: Millis,
    ) -> Option<TunnelWake> {
        let OpenTunnel { actor, kind, .. } = tunnel;
        let entry = self.actors.get_mut(actor).filter(|entry| entry.has_been_quiet)?;
        entry.changed = now;
        if !self.reviewed.contains(actor) {
            self.reviewed.insert(actor.clone());
        }
        if traffic == Traffic::Data {
            entry.of_kind(*kind).has_data_until = now + TUNNEL_REVIEW;
            activity.note_data(actor, now);
        }
        if sender == Sender::Actor || entry.is_proven_at(now, actor, activity) {
            return None;
        }
        entry.owe(traffic, now);
        entry.take_wake(actor, now)
    }

    /// Takes in the result of a `Wake`, which is `None` unless it has brought a route. A call that
    /// has failed is made again for as long as a tunnel is open, since a client may be waiting. That
    /// goes on for a while after the last has closed, since the actor has yet to read its bytes.
    pub fn on_wake_answer(
        &mut self,
        wake: &TunnelWake,
        terms: Option<WakeTerms>,
        activity: &mut Activity,
        now: Millis,
    ) {
        let &TunnelWake { ref actor, called, traffic } = wake;
        // Data is reported as use, which holds off a sleep for as long as its route is usable. Control
        // frames are not reported, so only a route that may be cached covers the ones that follow.
        let life =
            |terms: WakeTerms| if traffic == Traffic::Data { terms.usable } else { terms.valid };
        let route = terms.map(|terms| RouteProof { called, until: called + life(terms) });
        if let Some(RouteProof { until, .. }) =
            route.filter(|_| terms.is_some_and(|terms| terms.is_recallable))
        {
            let until = if activity.is_released(actor, called) { now } else { until };
            activity.hold_route(actor, called, until, now);
        }
        let Some(entry) = self.actors.get_mut(actor) else { return };
        entry.changed = now;
        if let Some(route) = route {
            (entry.route, entry.failures, entry.next_wake) = (route, 0, now);
            if entry.owed.is_some_and(|(_, last)| entry.is_proven_at(last, actor, activity)) {
                entry.owed = None;
            }
        } else {
            // The tunnels that an older call was for have been closed, and want no wake.
            if called >= entry.close_before {
                entry.owe(traffic, called);
            }
            entry.next_wake = now + millis(RETRIES.pause(entry.failures));
            entry.failures = entry.failures.saturating_add(1);
        }
        if entry.owed.is_some() {
            self.retries.insert((entry.next_wake, actor.clone()));
        }
        self.forget_if_done(actor);
    }

    /// Returns the next `Wake` that has had to wait and is now due.
    pub fn next_due_wake(&mut self, now: Millis) -> Option<TunnelWake> {
        while self.retries.first().is_some_and(|(due, _)| *due <= now) {
            let (_, actor) = self.retries.pop_first()?;
            let wake = self.actors.get_mut(&actor).and_then(|entry| entry.take_wake(&actor, now));
            if wake.is_some() {
                return wake;
            }
        }
        None
    }

    /// Returns the content of each review that is due: the actors, with their kinds that are in use.
    pub fn reviews(&mut self, now: Millis) -> Vec<Vec<(ActorId, TunnelKinds)>> {
        if self.reviewed.is_empty() || now < self.next_review {
            return Vec::new();
        }
        self.next_review = now + TUNNEL_REVIEW;
        let describe = |actor: &ActorId| {
            let ActorTunnels { websockets, tcp, stand_in, .. } = self.actors.get(actor)?;
            let is_in_use = |kind: &KindUse| {
                kind.open > 0 && (stand_in.is_some() || now <= kind.has_data_until)
            };
            let kinds = TunnelKinds { websocket: is_in_use(websockets), tcp: is_in_use(tcp) };
            Some((actor.clone(), kinds))
        };
        let all: Vec<_> = self.reviewed.iter().filter_map(describe).collect();
        all.chunks(ACTORS_PER_REVIEW).map(<[_]>::to_vec).collect()
    }

    /// Takes in an actor's rule, from a review that was sent at the time `asked`.
    pub fn on_rule(
        &mut self,
        actor: &ActorId,
        rule: TunnelRule,
        asked: Millis,
        activity: &mut Activity,
        now: Millis,
    ) {
        let Some(entry) = self.actors.get_mut(actor).filter(|entry| entry.ruled <= asked) else {
            return;
        };
        let is_quiet = rule != TunnelRule::KeepAwake;
        // Data may have been passing until now, and has not been noted.
        if is_quiet && !entry.is_quiet {
            activity.note_data(actor, now);
        }
        (entry.ruled, entry.is_quiet) = (asked, is_quiet);
        entry.has_been_quiet |= is_quiet;
        entry.settle(actor, activity, now);
        if rule == TunnelRule::Close {
            (entry.close_before, entry.owed) = (asked, None);
            self.closings += 1;
        }
        let is_settled = entry.changed < asked && entry.owed.is_none() && entry.next_wake <= now;
        if matches!(rule, TunnelRule::Asleep | TunnelRule::Close)
            && is_settled
            && entry.unwatched == 0
        {
            self.reviewed.remove(actor);
        }
        self.forget_if_done(actor);
    }

    /// Returns a number that changes whenever further tunnels may have to be closed.
    pub fn closings(&self) -> u64 {
        self.closings
    }

    /// Returns whether a review has said to close this tunnel.
    pub fn has_to_close(&self, tunnel: &OpenTunnel) -> bool {
        let entry = self.actors.get(&tunnel.actor);
        tunnel.is_watched && entry.is_some_and(|entry| tunnel.opened < entry.close_before)
    }

    /// Returns when a review or a `Wake` is next due, or `None` if every actor is asleep.
    pub fn next_call(&self) -> Option<Millis> {
        let review = (!self.reviewed.is_empty()).then_some(self.next_review);
        review.into_iter().chain(self.retries.first().map(|(due, _)| *due)).min()
    }

    /// Removes an actor that has no tunnel left, unless a `Wake` is under way or is still owed.
    fn forget_if_done(&mut self, actor: &ActorId) {
        let is_done = |entry: &ActorTunnels| {
            let is_owed = entry.owed.is_some() && entry.failures < MOST_FAILURES_WITH_NO_TUNNEL;
            entry.is_empty() && entry.next_wake != Millis::MAX && !is_owed
        };
        if self.actors.get(actor).is_some_and(is_done) {
            self.actors.remove(actor);
            self.reviewed.remove(actor);
        }
    }
}
