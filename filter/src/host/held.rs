//! Carries out the steps of a paused request.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use proxy_wasm::{hostcalls, types::MapType};
use rouse_proto::Reason;

use super::{
    abi,
    plugin::{Caller, Plugin},
};
use crate::{
    Millis,
    admit::Request,
    cache::Target,
    headers::{self, RequestHead},
    hold,
    obstacles::peek_time,
    wait::{Answer, Step, Wait},
};

#[derive(Clone, Copy)]
pub enum State {
    Calling {
        token: u32,
        peek_at: Millis,
    },
    Sleeping {
        until: Millis,
    },
    /// `held` is set if it waited for a resume.
    Released {
        held: Option<Millis>,
    },
    Refused,
}

pub struct Held {
    context: u32,
    is_grpc: bool,
    trace: Vec<(&'static str, Vec<u8>)>,
    wait: RefCell<Wait>,
    state: Cell<State>,
}

impl Held {
    pub fn start(
        plugin: &Plugin,
        context: u32,
        head: &RequestHead,
        request: Request,
        now: Millis,
    ) -> Rc<Self> {
        let (wait, step) = Wait::start(request, now);
        let held = Rc::new(Self {
            context,
            is_grpc: head.is_grpc,
            trace: head.trace_metadata(),
            wait: RefCell::new(wait),
            state: Cell::new(State::Refused),
        });
        held.take_step(plugin, step, now);
        held
    }

    pub fn state(&self) -> State {
        self.state.get()
    }

    pub fn on_answer(self: &Rc<Self>, plugin: &Plugin, answer: Answer) {
        if let State::Calling { peek_at, .. } = self.state.get() {
            plugin.peeks.borrow_mut().remove(&(peek_at, self.context));
        }
        if hostcalls::set_effective_context(self.context).is_ok() {
            let now = abi::now();
            self.take_step(plugin, self.step_after(plugin, answer, now), now);
        }
    }

    pub fn on_time(self: &Rc<Self>, plugin: &Plugin) {
        if hostcalls::set_effective_context(self.context).is_ok() {
            let now = abi::now();
            let step = self.wait.borrow_mut().on_time(now);
            self.take_step(plugin, step, now);
        }
    }

    pub fn on_request_end(&self, plugin: &Plugin) {
        match self.state.get() {
            State::Calling { token, peek_at } => {
                plugin.peeks.borrow_mut().remove(&(peek_at, self.context));
                plugin.calls.borrow_mut().remove(&token);
                abi::cancel_call(token);
            }
            State::Sleeping { until } => {
                plugin.sleepers.borrow_mut().remove(&(until, self.context));
            }
            State::Released { .. } | State::Refused => return,
        }
        plugin.count(|counters| &counters.abandoned);
    }

    fn step_after(&self, plugin: &Plugin, answer: Answer, now: Millis) -> Step {
        if answer == Answer::Lost {
            plugin.count(|counters| &counters.lost_calls);
        }
        self.wait.borrow_mut().on_answer(
            answer,
            now,
            &mut plugin.obstacles.borrow_mut(),
            &mut plugin.rng.borrow_mut(),
        )
    }

    fn take_step(self: &Rc<Self>, plugin: &Plugin, mut step: Step, now: Millis) {
        let state = loop {
            step = match step {
                Step::Call { timeout } => match self.call(plugin, timeout) {
                    Some(token) => {
                        let (peek_at, actor) =
                            (peek_time(now, timeout), self.wait.borrow().request.actor.clone());
                        plugin.peeks.borrow_mut().insert((peek_at, self.context), actor);
                        plugin.keep_ticking();
                        break State::Calling { token, peek_at };
                    }
                    None => self.step_after(plugin, Answer::Lost, now),
                },
                Step::Sleep { until } => {
                    plugin.sleepers.borrow_mut().insert((until, self.context), self.clone());
                    plugin.keep_ticking();
                    break State::Sleeping { until };
                }
                Step::Release { address, valid_until, is_late } => {
                    if is_late {
                        plugin.warn(|| "rouse gets routes after their promise has ended, and uses them uncached; raise route_ttl_ms".into());
                    }
                    match self.release(plugin, address, valid_until, now) {
                        Ok(()) => break State::Released { held: self.time_held(now) },
                        Err(reason) => Step::Refuse(reason),
                    }
                }
                Step::Refuse(reason) => {
                    plugin.refuse(reason, self.is_grpc, self.time_held(now));
                    break State::Refused;
                }
            };
        };
        self.state.set(state);
    }

    fn call(self: &Rc<Self>, plugin: &Plugin, timeout: Millis) -> Option<u32> {
        let metadata = self.trace.iter().map(|(name, value)| (*name, value.as_slice())).collect();
        let message = self.wait.borrow().message();
        plugin.call("Wake", &message, metadata, timeout, Caller::Request(self.clone()))
    }

    fn release(
        &self,
        plugin: &Plugin,
        address: String,
        valid_until: Millis,
        now: Millis,
    ) -> Result<(), Reason> {
        let request = &self.wait.borrow().request;
        let target = Rc::new(Target::new(&request.actor, address));
        plugin.route(request, &target)?;
        plugin.remember(&request.actor, target, valid_until, now);
        if let Some(deadline) = request.grpc_deadline {
            let rest = hold::format_grpc_timeout(deadline.saturating_sub(now));
            let _ = hostcalls::set_map_value(
                MapType::HttpRequestHeaders,
                headers::GRPC_TIMEOUT,
                Some(&rest),
            );
        }
        if request.replays == 0 {
            plugin.count(
                |counters| if request.waited { &counters.woken } else { &counters.looked_up },
            );
        }
        let _ = hostcalls::resume_http_request();
        Ok(())
    }

    fn time_held(&self, now: Millis) -> Option<Millis> {
        let request = &self.wait.borrow().request;
        request.waited.then(|| now.saturating_sub(request.arrived))
    }

    pub fn forget_route(&self, plugin: &Plugin) {
        plugin.forget(&self.wait.borrow().request.actor);
    }
}
