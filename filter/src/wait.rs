//! One paused request: when to call the coordinator, and what its answers mean.

use std::{cmp::Ordering, collections::BTreeMap, net::SocketAddr};

use prost::Message;
use rouse_proto::{
    PortName, Reason,
    v1::{WakeRequest, WakeResponse, wake_response::Outcome},
};

use crate::{
    Millis,
    cache::{self, Place},
    obstacles::Obstacles,
    refusal::Form,
    request::Request,
};

/// The pause before each replay. An address that passes the ready check and still turns the
/// request away is one that the backend has yet to correct. Each replay adds a hop inside Envoy,
/// so there are few, spread over a minute.
const REPLAY_DELAYS: [Millis; 14] =
    [0, 50, 200, 500, 1000, 1000, 2000, 2000, 3000, 4000, 6000, 8000, 12_000, 16_000];
/// Each of those hops keeps a copy of the body, so a large one gets fewer, but at least two.
const REPLAYED_BYTES: u64 = 2 << 20;
/// How long a last replay waits for another address than the one that turned it away.
const LONGEST_WAIT_FOR_A_MOVE: Millis = 5000;
const FIRST_BACKOFF: Millis = 20;
const LONGEST_BACKOFF: Millis = 200;
/// Envoy reads a timeout under 1 ms as none, and its timers may fire within the millisecond.
const SHORTEST_CALL: Millis = 1;
/// A coordinator that has had less time than this is not to blame for giving no answer.
const FAIR_CHANCE: Millis = 100;

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Call {
        timeout: Millis,
    },
    /// Ask again at this time.
    Pause {
        until: Millis,
    },
    Release {
        route: Lent,
        /// Two answers in a row gave this address, each after its promise had ended.
        is_late: bool,
    },
    Refuse(Reason),
}

/// An address from a coordinator.
#[derive(Debug, PartialEq, Eq)]
pub struct Lent {
    pub place: Place,
    pub valid_until: Millis,
    pub is_managed: bool,
}

/// What a `Wake` call came back with.
#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    Route {
        place: Place,
        valid: Millis,
        /// 0 unless the actor is managed.
        usable: Millis,
        waited: bool,
    },
    Refusal {
        reason: Reason,
        waited: bool,
        waiting_page: String,
    },
    /// It failed in transport, made no sense, or reached a draining replica.
    Lost,
}

impl Answer {
    /// `port` is the one that was asked for.
    pub fn decode(bytes: &[u8], port: Option<&PortName>) -> Self {
        match WakeResponse::decode(bytes).ok().and_then(|response| response.outcome) {
            Some(Outcome::Route(route)) if route.port != port.map_or("", PortName::as_str) => {
                Self::Lost
            }
            Some(Outcome::Route(route)) if route.address.parse::<SocketAddr>().is_ok() => {
                Self::Route {
                    place: Place { address: route.address, identity: route.identity },
                    valid: route.valid_ms,
                    usable: route.usable_ms,
                    waited: route.waited,
                }
            }
            Some(Outcome::Refusal(refusal)) => Self::Refusal {
                reason: Reason::from_name(&refusal.reason).unwrap_or(Reason::BackendUnavailable),
                waited: refusal.waited,
                waiting_page: refusal.waiting_page,
            },
            _ => Self::Lost,
        }
    }
}

#[derive(Debug)]
pub struct Wait {
    pub request: Request,
    /// For the ready check.
    pub host: String,
    pub origin: String,
    pub context: BTreeMap<String, String>,
    /// The actor's own, if a refusal brought it.
    pub waiting_page: String,
    pub started: Millis,
    pub called: Millis,
    lost_calls: u32,
    /// The address in the last answer, if its promise had ended when it came.
    lapsed: Option<String>,
    /// What to blame for a call that ran out of time, if not the coordinator.
    obstacle: Option<Reason>,
}

impl Wait {
    pub fn start(request: Request, now: Millis) -> (Self, Step) {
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
                Step::Refuse(Reason::StaleRoute)
            }
            Some(earlier) => match REPLAY_DELAYS.get(usize::from(earlier)) {
                Some(delay) if now + delay + SHORTEST_CALL >= wait.request.deadline => {
                    Step::Refuse(Reason::StaleRoute)
                }
                Some(0) => wait.on_time(now),
                Some(delay) => Step::Pause { until: now + delay },
                None => Step::Refuse(Reason::StaleRoute),
            },
        };
        (wait, step)
    }

    pub fn message(&self) -> Vec<u8> {
        WakeRequest {
            actor: self.request.actor.as_str().to_owned(),
            mode: self.request.mode.into(),
            failed_address: self.request.failed_address.clone().unwrap_or_default(),
            unreplayable: !self.request.replayable,
            forget_failures: false,
            host: self.host.clone(),
            reports_use: true,
            origin: self.origin.clone(),
            port: self.request.port.as_ref().map(PortName::to_string).unwrap_or_default(),
            context: self.context.clone(),
            shows_waiting_page: matches!(self.request.form, Form::WaitingPage | Form::Poll),
        }
        .encode_to_vec()
    }

    /// After a `Pause`.
    pub fn on_time(&mut self, now: Millis) -> Step {
        let timeout = self.request.deadline.saturating_sub(now);
        if timeout >= SHORTEST_CALL {
            self.called = now;
            Step::Call { timeout }
        } else if self.lost_calls > 0 {
            Step::Refuse(self.obstacle.unwrap_or(Reason::CoordinatorUnavailable))
        } else if self.request.replays > 0 || self.lapsed.is_some() {
            Step::Refuse(Reason::StaleRoute)
        } else {
            Step::Refuse(Reason::ResumeInProgress)
        }
    }

    pub fn on_answer(
        &mut self,
        answer: Answer,
        now: Millis,
        obstacles: &mut Obstacles,
        rng: &mut fastrand::Rng,
    ) -> Step {
        match answer {
            Answer::Route { place, valid, usable, waited } => {
                self.request.waited |= waited;
                let is_same =
                    !waited && self.request.failed_address.as_ref() == Some(&place.address);
                self.spare_copies(is_same, now)
                    .unwrap_or_else(|| self.on_route(place, valid, usable, now))
            }
            Answer::Refusal { reason, waited, waiting_page } => {
                self.waiting_page = waiting_page;
                self.request.waited |= waited;
                obstacles.note(&self.request.actor, reason, now);
                Step::Refuse(reason)
            }
            Answer::Lost => self.on_lost_call(now, obstacles, rng),
        }
    }

    fn most_replays(&self) -> u64 {
        (REPLAYED_BYTES / self.request.body_bytes.unwrap_or(0).max(1)).max(2)
    }

    /// `None` if the request may be sent on.
    fn spare_copies(&self, is_same_address: bool, now: Millis) -> Option<Step> {
        let Request { replays, deadline, .. } = self.request;
        let patience = (deadline.saturating_sub(self.started) / 2).min(LONGEST_WAIT_FOR_A_MOVE);
        match u64::from(replays).cmp(&self.most_replays()) {
            Ordering::Greater => Some(Step::Refuse(Reason::StaleRoute)),
            Ordering::Equal
                if is_same_address && now + LONGEST_BACKOFF < self.started + patience =>
            {
                Some(Step::Pause { until: now + LONGEST_BACKOFF })
            }
            Ordering::Equal | Ordering::Less => None,
        }
    }

    /// Once its promise has ended, an address may be another tenant's. Once it is no longer usable,
    /// the actor may be stopping, however many answers agree.
    fn on_route(&mut self, place: Place, valid: Millis, usable: Millis, now: Millis) -> Step {
        let is_over =
            |time| time > 0 && now >= self.called.saturating_add(cache::usable_part(time));
        let is_late = is_over(valid);
        if is_over(usable) || (is_late && self.lapsed.as_ref() != Some(&place.address)) {
            self.lapsed = Some(place.address);
            return self.on_time(now);
        }
        let valid_until = if is_late { 0 } else { self.called.saturating_add(valid) };
        Step::Release { route: Lent { place, valid_until, is_managed: usable > 0 }, is_late }
    }

    fn on_lost_call(
        &mut self,
        now: Millis,
        obstacles: &Obstacles,
        rng: &mut fastrand::Rng,
    ) -> Step {
        // The replica that died may have started the resume, and the next may find it done.
        self.request.waited |= now.saturating_sub(self.called) >= FIRST_BACKOFF;
        self.lost_calls = self.lost_calls.saturating_add(1);
        // Not only at the deadline itself: on a busy worker, Envoy's timer fires early.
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
        let backoff = (FIRST_BACKOFF << (self.lost_calls - 2).min(8)).min(LONGEST_BACKOFF);
        Step::Pause { until: self.request.deadline.min(now + rng.u64(backoff / 2..=backoff)) }
    }
}
