//! This module is the state machine of one held request. It decides when to call the coordinator,
//! and what each reply means. It does no I/O: each event returns a [`WaitStep`], which
//! `worker::holding` carries out.

use std::{cmp::Ordering, collections::BTreeMap, net::SocketAddr};

use prost::Message;
use rouse_proto::{
    Backoff, PortName, Reason,
    timing::millis,
    v1::{WakeRequest, WakeResponse, wake_response::Outcome},
};

use crate::{
    Millis,
    activity::RouteOrigin,
    cache::{self, ActorLocation, AddressTerms},
    local_reply::ReplyForm,
    obstacles::Obstacles,
    request::ActorRequest,
};

/// The pause before each replay. An address that passes the ready check and still turns the request
/// away is one that the backend has yet to correct. Each replay adds a hop inside Envoy, so there
/// are few, spread over a minute.
const REPLAY_DELAYS: [Millis; 14] =
    [0, 50, 200, 500, 1000, 1000, 2000, 2000, 3000, 4000, 6000, 8000, 12_000, 16_000];
/// The limit on all the copies of one body. Each replay keeps a copy, so a large body gets fewer
/// replays, but at least two.
const REPLAYED_BYTES: u64 = 2 << 20;
/// A request's last replay waits up to this long for an address other than the one that turned it
/// away.
const LONGEST_WAIT_FOR_A_MOVE: Millis = 5000;
const FIRST_BACKOFF: Millis = 20;
const LONGEST_BACKOFF: Millis = 200;
/// No call is made with less time than this. Envoy reads a timeout under 1 ms as none, and its
/// timers may fire within the millisecond.
const SHORTEST_CALL: Millis = 1;
/// A coordinator that has had less time than this is not to blame for giving no answer.
const FAIR_CHANCE: Millis = 100;

/// What the worker has to do next for a held request.
#[derive(Debug, PartialEq, Eq)]
pub enum WaitStep {
    /// The worker calls a coordinator, and passes the result to [`WakeWait::on_answer`].
    Call {
        /// The call's timeout, which is the rest of the request's hold.
        timeout: Millis,
    },
    /// The worker waits, and then calls [`WakeWait::on_time`].
    Pause {
        /// The time when the pause ends.
        until: Millis,
    },
    /// The worker sends the request on to its actor.
    Release {
        /// The route to send the request on.
        route: GrantedRoute,
        /// Whether two replies in a row gave this address, each after its promise had ended. The
        /// route is then used for this request only.
        is_late: bool,
    },
    /// The worker refuses the request for this reason.
    Refuse(Reason),
}

/// A route from a coordinator, with its times put on the worker's own clock.
#[derive(Debug, PartialEq, Eq)]
pub struct GrantedRoute {
    /// Where the actor is.
    pub location: ActorLocation,
    /// The time when the promise ends. A time that has passed means that the route is not cached.
    pub valid_until: Millis,
    /// The call that brought the route, and whether the route's use has to be reported.
    pub origin: RouteOrigin,
    /// Whether the coordinator expects the worker to release the route.
    pub is_recallable: bool,
    /// What the coordinator knows of the actor's last wake.
    pub last_wake: LastWake,
}

/// What a gateway that does its own routing needs to know, to probe an actor that has just woken.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct LastWake {
    /// How long ago the actor woke, if that was recent. It is 0 only if the call waited for the wake.
    pub age: Option<Millis>,
    /// The path of the actor's HTTP ready check, or empty.
    pub ready_path: String,
}

impl LastWake {
    /// Returns whether the call that brought this waited for the wake.
    pub fn was_waited_for(&self) -> bool {
        self.age == Some(0)
    }
}

/// A route as a coordinator's reply gives it. Its times count from when the call was sent.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct RouteReply {
    /// Where the actor is.
    pub location: ActorLocation,
    /// How long the route may be cached. With 0 it is for one request only.
    pub valid: Millis,
    /// How long the route may be used at all. It is 0, for no limit, unless Rouse manages the
    /// actor's sleep.
    pub usable: Millis,
    /// Whether the call waited for a resume.
    pub waited: bool,
    /// Whether the coordinator expects the worker to release the route.
    pub is_recallable: bool,
    /// What the coordinator knows of the actor's last wake.
    pub last_wake: LastWake,
}

impl RouteReply {
    /// Puts the route's times on the worker's clock, given when its call was sent.
    pub fn granted(self, called: Millis) -> GrantedRoute {
        let Self { location, valid, usable, is_recallable, last_wake, .. } = self;
        let origin = RouteOrigin { called, is_managed: usable > 0 };
        GrantedRoute {
            location,
            valid_until: called.saturating_add(valid),
            origin,
            is_recallable,
            last_wake,
        }
    }
}

/// The result of a `Wake` call.
#[derive(Debug, PartialEq, Eq)]
pub enum WakeReply {
    /// The actor is ready at this route.
    Route(RouteReply),
    /// The coordinator has refused the request.
    Refusal {
        /// The coordinator's reason, or `backend_unavailable` for one that this release does not
        /// know.
        reason: Reason,
        /// Whether the call waited for a resume.
        waited: bool,
        /// The HTML of the actor's own waiting page, or empty.
        waiting_page: String,
        /// Whether the request's host has come to name another actor.
        has_moved: bool,
    },
    /// The call failed in transport, had a reply that made no sense, or reached a draining replica.
    Lost,
}

impl WakeReply {
    /// Decodes a `WakeResponse`. An empty or malformed one is `Lost`, and so is a route whose
    /// address is not `IP:port`.
    pub fn decode(bytes: &[u8]) -> Self {
        let is_address = |text: &str| text.parse::<SocketAddr>().is_ok();
        match WakeResponse::decode(bytes).ok().and_then(|response| response.outcome) {
            Some(Outcome::Route(route))
                if is_address(&route.address)
                    && route.other_addresses.iter().all(|other| is_address(other)) =>
            {
                let terms =
                    AddressTerms { is_sticky: route.is_sticky, speaks_http2: route.speaks_http2 };
                Self::Route(RouteReply {
                    location: ActorLocation {
                        address: route.address,
                        identity: route.identity,
                        other_addresses: route.other_addresses,
                        terms,
                    },
                    valid: route.valid_ms,
                    usable: route.usable_ms,
                    waited: route.waited,
                    is_recallable: route.is_recallable,
                    last_wake: LastWake {
                        age: if route.waited {
                            Some(0)
                        } else {
                            Some(route.woke_ms_ago).filter(|age| *age > 0)
                        },
                        ready_path: route.ready_path,
                    },
                })
            }
            Some(Outcome::Refusal(refusal)) => Self::Refusal {
                reason: Reason::from_name(&refusal.reason).unwrap_or(Reason::BackendUnavailable),
                waited: refusal.waited,
                waiting_page: refusal.waiting_page,
                has_moved: refusal.has_moved,
            },
            _ => Self::Lost,
        }
    }
}

/// The state of one request's wait for a route.
#[derive(Debug)]
pub struct WakeWait {
    /// The request that is waiting.
    pub request: ActorRequest,
    /// The host for the actor's ready check, or empty.
    pub host: String,
    /// A description of the request, like `GET /notes`, to show as the cause of a wake.
    pub origin: String,
    /// The headers that are passed to the backend if the request causes a resume.
    pub context: BTreeMap<String, String>,
    /// The HTML of the actor's own waiting page, if a refusal has brought one.
    pub waiting_page: String,
    /// The time when this wait began, which for a replay is later than the request's arrival.
    pub started: Millis,
    /// The time when the latest call was sent.
    pub called: Millis,
    lost_calls: u32,
    /// The address in the last reply that came too late to be used.
    lapsed: Option<String>,
    /// The reason to give for a call that ran out of time, if the coordinator is not to blame.
    obstacle: Option<Reason>,
}

impl WakeWait {
    /// Starts a wait, and returns it with its first step. A replay may have to pause first, and is
    /// refused if it has no tries or no time left. The caller fills in `host`, `origin` and
    /// `context`.
    pub fn start(request: ActorRequest, now: Millis) -> (Self, WaitStep) {
        let mut wait = Self {
            request,
            host: String::new(),
            origin: String::new(),
            context: BTreeMap::new(),
            waiting_page: String::new(),
            started: now,
            called: now,
            lost_calls: 0,
            lapsed: None,
            obstacle: None,
        };
        let step = match wait.request.replays.checked_sub(1) {
            None => wait.on_time(now),
            Some(_) if u64::from(wait.request.replays) > wait.most_replays() => {
                WaitStep::Refuse(Reason::StaleRoute)
            }
            Some(earlier) => match REPLAY_DELAYS.get(usize::from(earlier)) {
                Some(delay) if now + delay + SHORTEST_CALL >= wait.request.deadline => {
                    WaitStep::Refuse(Reason::StaleRoute)
                }
                Some(0) => wait.on_time(now),
                Some(delay) => WaitStep::Pause { until: now + delay },
                None => WaitStep::Refuse(Reason::StaleRoute),
            },
        };
        (wait, step)
    }

    /// Returns the encoded `WakeRequest` for the latest [`WaitStep::Call`]. `worker` is the number
    /// by which coordinators know the worker.
    pub fn message(&self, worker: u64) -> Vec<u8> {
        let ActorRequest { actor, port, mode, form, failed_address, replayable, .. } =
            &self.request;
        WakeRequest {
            actor: actor.as_str().to_owned(),
            mode: (*mode).into(),
            failed_address: failed_address.clone().unwrap_or_default(),
            unreplayable: !replayable,
            forget_failures: false,
            host: self.host.clone(),
            reports_use: true,
            worker,
            sent_ms: self.called,
            origin: self.origin.clone(),
            port: port.as_ref().map(PortName::to_string).unwrap_or_default(),
            context: self.context.clone(),
            shows_waiting_page: matches!(form, ReplyForm::WaitingPage | ReplyForm::Poll),
        }
        .encode_to_vec()
    }

    /// Returns the step for when a pause has ended or another call is needed. That is a call if the
    /// hold has time left, and otherwise a refusal.
    pub fn on_time(&mut self, now: Millis) -> WaitStep {
        let timeout = self.request.deadline.saturating_sub(now);
        if timeout >= SHORTEST_CALL {
            self.called = now;
            WaitStep::Call { timeout }
        } else if self.lost_calls > 0 {
            WaitStep::Refuse(self.obstacle.unwrap_or(Reason::CoordinatorUnavailable))
        } else if self.request.replays > 0 || self.lapsed.is_some() {
            WaitStep::Refuse(Reason::StaleRoute)
        } else {
            WaitStep::Refuse(Reason::ResumeInProgress)
        }
    }

    /// Returns the step that follows from a call's result. The reason in a refusal is also noted in
    /// `obstacles`.
    pub fn on_answer(
        &mut self,
        answer: WakeReply,
        now: Millis,
        obstacles: &mut Obstacles,
        rng: &mut fastrand::Rng,
    ) -> WaitStep {
        match answer {
            WakeReply::Route(route) => {
                self.request.waited |= route.waited;
                let is_same = !route.waited
                    && route.location.other_addresses.is_empty()
                    && self.request.failed_address.as_ref() == Some(&route.location.address);
                self.limit_replays(is_same, now).unwrap_or_else(|| self.on_route(route, now))
            }
            WakeReply::Refusal { reason, waited, waiting_page, .. } => {
                self.waiting_page = waiting_page;
                self.request.waited |= waited;
                obstacles.note(&self.request.actor, reason, now);
                WaitStep::Refuse(reason)
            }
            WakeReply::Lost => self.on_lost_call(now, obstacles, rng),
        }
    }

    fn most_replays(&self) -> u64 {
        (REPLAYED_BYTES / self.request.body_bytes.unwrap_or(0).max(1)).max(2)
    }

    /// Keeps a request within the replays that its body allows. Returns a refusal if it is past
    /// them, a pause if its last replay would go to the same address again, and `None` if it may be
    /// sent on.
    fn limit_replays(&self, is_same_address: bool, now: Millis) -> Option<WaitStep> {
        let ActorRequest { replays, deadline, .. } = self.request;
        let patience = (deadline.saturating_sub(self.started) / 2).min(LONGEST_WAIT_FOR_A_MOVE);
        match u64::from(replays).cmp(&self.most_replays()) {
            Ordering::Greater => Some(WaitStep::Refuse(Reason::StaleRoute)),
            Ordering::Equal
                if is_same_address && now + LONGEST_BACKOFF < self.started + patience =>
            {
                Some(WaitStep::Pause { until: now + LONGEST_BACKOFF })
            }
            Ordering::Equal | Ordering::Less => None,
        }
    }

    /// Releases the request on a route, or asks again if the route came too late. Once its promise
    /// has ended, an address may be another tenant's, so it is used only if two replies in a row
    /// agree. Once its usable time has ended, the actor may be stopping, however many replies
    /// agree.
    fn on_route(&mut self, route: RouteReply, now: Millis) -> WaitStep {
        let is_over =
            |time| time > 0 && now >= self.called.saturating_add(cache::usable_part(time));
        let is_late = is_over(route.valid);
        if is_over(route.usable) || (is_late && !route.location.includes(self.lapsed.as_deref())) {
            self.lapsed = Some(route.location.address);
            return self.on_time(now);
        }
        let mut route = route.granted(self.called);
        // Of a late route's addresses, only the one that both replies have given may be used.
        if let Some(agreed) = self.lapsed.clone().filter(|_| is_late) {
            (route.location.address, route.location.other_addresses) = (agreed, Vec::new());
        }
        let valid_until = if is_late { 0 } else { route.valid_until };
        WaitStep::Release { route: GrantedRoute { valid_until, ..route }, is_late }
    }

    /// Repeats a lost call, at once the first time and then with backoff, until the deadline.
    fn on_lost_call(
        &mut self,
        now: Millis,
        obstacles: &Obstacles,
        rng: &mut fastrand::Rng,
    ) -> WaitStep {
        // The replica that died may have started the resume, and the next may find it done.
        self.request.waited |= now.saturating_sub(self.called) >= FIRST_BACKOFF;
        self.lost_calls = self.lost_calls.saturating_add(1);
        // The obstacle is chosen shortly before the deadline as well as at it, because on a busy
        // worker Envoy's timer fires early.
        if now + FAIR_CHANCE >= self.request.deadline && self.obstacle.is_none() {
            let was_rushed = self.lost_calls == 1
                && now > self.called
                && self.called + FAIR_CHANCE > self.request.deadline;
            let known = obstacles.best_known(&self.request.actor, self.called, now);
            self.obstacle = known.or(was_rushed.then_some(Reason::ResumeInProgress));
        }
        if now + SHORTEST_CALL >= self.request.deadline {
            return self.on_time(self.request.deadline);
        }
        if self.lost_calls == 1 {
            return self.on_time(now);
        }
        let pause = Backoff::between_millis(FIRST_BACKOFF, LONGEST_BACKOFF)
            .jittered(self.lost_calls - 2, rng);
        WaitStep::Pause { until: self.request.deadline.min(now + millis(pause)) }
    }
}
