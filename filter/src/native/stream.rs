//! One request, and what its hooks have to tell Envoy.

use std::{cell::Cell, rc::Rc};

use super::{
    abi::{Filter, Headers},
    host::NativeHost,
    station::Station,
};
use crate::{
    host::{Pairs, StreamId},
    refusal::Refusal,
    worker::{Flow, Worker},
};

pub struct Stream {
    pub id: StreamId,
    pub envoy: Filter,
    pub has_whole_body: Cell<bool>,
    pub has_called: Cell<bool>,
    is_paused: Cell<bool>,
    delay: Cell<Delay>,
    /// The filter's own answer and its details, while `delay` is `Delay::Discarding`.
    delayed_refusal: Cell<Option<Box<(Refusal, String)>>>,
    station: Rc<Station>,
}

/// How far the delay of an early answer to an upload has got.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Delay {
    #[default]
    None,
    /// The actor's response is passing through, and its end will be kept back.
    Armed,
    /// The answer is being kept back. Nobody wants the rest of the upload, so it is dropped.
    Discarding,
}

impl Stream {
    pub fn new(id: StreamId, envoy: Filter, station: Rc<Station>) -> Self {
        let (has_whole_body, has_called, is_paused, delay, delayed_refusal) = Default::default();
        Self { id, envoy, has_whole_body, has_called, is_paused, delay, delayed_refusal, station }
    }

    pub fn on_request_headers(self: &Rc<Self>, is_whole: bool) -> Flow {
        let job = |worker: &mut Worker<_>| {
            self.panic_if_asked("request");
            worker.on_request_headers(self.id, is_whole)
        };
        let flow = self.station.work(Some(self), job).unwrap_or(Flow::Pause);
        self.is_paused.set(flow == Flow::Pause);
        self.on_request_body(is_whole)
    }

    pub fn on_request_body(&self, is_last: bool) -> Flow {
        self.has_whole_body.set(is_last);
        match self.delay.get() {
            Delay::Discarding => Flow::Linger,
            _ if self.is_paused.get() => Flow::Pause,
            _ => Flow::Continue,
        }
    }

    pub fn on_response_headers(self: &Rc<Self>, is_last: bool) -> Flow {
        if !self.station.worker.try_borrow().is_ok_and(|worker| worker.is_watching(self.id)) {
            return Flow::Continue;
        }
        let job = |worker: &mut Worker<_>| {
            self.panic_if_asked("response");
            worker.on_response_headers(self.id)
        };
        match self.station.work(Some(self), job).unwrap_or(Flow::Continue) {
            Flow::Linger => {
                self.delay.set(Delay::Armed);
                self.on_response_body(is_last)
            }
            flow => flow,
        }
    }

    /// Keeps back only the end of a response. Until then the actor may still be reading the upload.
    pub fn on_response_body(&self, is_last: bool) -> Flow {
        if is_last && self.delay.get() == Delay::Armed {
            self.delay.set(Delay::Discarding);
            return Flow::Linger;
        }
        Flow::Continue
    }

    pub fn on_answer(self: &Rc<Self>, callout: u64, body: &[u8]) {
        self.station.on_answer(Some(self), callout, body);
    }

    pub fn on_timers_due(self: &Rc<Self>) {
        self.station.timers.hear();
        self.station.work(Some(self), Worker::run_timers);
    }

    /// Fails the request that the worker was busy with, which may be another one.
    pub fn on_panic(self: &Rc<Self>) {
        let stream = self.station.host.current.take().unwrap_or_else(|| self.clone());
        // The worker has not set its timers, nor carried out what it decided for other requests.
        self.station.work(None, |_| {});
        stream.envoy.refuse_after_panic();
    }

    pub fn on_end(self: &Rc<Self>) {
        let Station { host, timers, ringer, .. } = &*self.station;
        host.streams.borrow_mut().try_remove(self.id as usize);
        if ringer.get() == Some(self.id) {
            timers.attach(None);
            ringer.set(None);
        }
        self.station.work(Some(self), |worker| {
            worker.on_stream_end(self.id);
            if self.has_called.get() {
                self.fail_calls(worker);
            }
        });
    }

    pub fn resume(&self) {
        self.is_paused.set(false);
        self.envoy.resume();
    }

    /// Envoy does not show a module its own answers, so one that has to linger is sent later.
    pub fn refuse(self: &Rc<Self>, refusal: Refusal, details: String) {
        self.is_paused.set(true);
        if self.station.work(Some(self), |worker| worker.linger(self.id)) == Some(true) {
            self.delay.set(Delay::Discarding);
            self.delayed_refusal.set(Some(Box::new((refusal, details))));
        } else {
            self.envoy.refuse(&refusal, &details);
        }
    }

    pub fn resume_response(&self) {
        match (self.delay.take(), self.delayed_refusal.take()) {
            (_, Some(answer)) => self.envoy.refuse(&answer.0, &answer.1),
            (Delay::Discarding, None) => self.envoy.resume_response(),
            (Delay::Armed | Delay::None, None) => {}
        }
    }

    /// Tells the worker that the request's calls have failed. Envoy cancels them without a word.
    #[cold]
    fn fail_calls(&self, worker: &mut Worker<Rc<NativeHost>>) {
        let own = (Some(self.id), 0)..=(Some(self.id), u64::MAX);
        let calls = &self.station.host.calls;
        let calls: Vec<_> = calls.borrow_mut().extract_if(own, |_, _| true).collect();
        calls.into_iter().for_each(|(_, call)| worker.on_answer(call, None));
    }

    /// Panics if the request's header `x-panic-in` names this hook. Only a build for tests does.
    fn panic_if_asked(&self, hook: &str) {
        if cfg!(feature = "panic-on-request") {
            let headers = self.envoy.headers(Headers::Request);
            let asks = (&b"x-panic-in"[..], hook.as_bytes());
            assert!(headers.pairs().all(|pair| pair != asks), "the request asked for a panic");
        }
    }
}
