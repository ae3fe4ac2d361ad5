//! This module keeps the native module's state for one request. The hooks in `abi` call a
//! `NativeStream`, which runs its thread's worker and returns what the hook has to tell Envoy.
//!
//! The native module gets a hook for each part of every body. Those hooks are answered here, from
//! the request's state alone, and only a tunnel's parts are shown to the worker.

use std::{cell::Cell, rc::Rc};

use super::{
    abi::{EnvoyFilterHandle, HeaderMapKind},
    host::NativeHost,
    packed_pairs::PackedPairs,
    worker_thread::WorkerThread,
};
use crate::{
    host::{Pairs, StreamId},
    local_reply::LocalReply,
    tunnels::Sender,
    worker::{Flow, Worker},
};

/// One request in the native module, from its first hook until Envoy destroys it.
pub struct NativeStream {
    /// The request's index in `NativeHost::streams`.
    pub id: StreamId,
    /// Envoy's side of the request.
    pub envoy: EnvoyFilterHandle,
    /// Whether the request's body has ended.
    pub has_whole_body: Cell<bool>,
    /// Whether any call to a coordinator has been made through this request.
    pub has_called: Cell<bool>,
    is_paused: Cell<bool>,
    delay: Cell<Delay>,
    /// The filter's own reply and its details, if that is what `Delay::Discarding` is keeping back.
    delayed_refusal: Cell<Option<Box<(LocalReply, String)>>>,
    worker_thread: Rc<WorkerThread>,
}

/// How far the delay of an early answer to an upload has got.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Delay {
    /// No answer is being delayed.
    #[default]
    None,
    /// The actor's response is passing through, and its end will be kept back.
    Armed,
    /// The answer is being kept back. Nobody wants the rest of the upload, so it is dropped.
    Discarding,
}

impl NativeStream {
    /// Makes the state for a request whose headers have not been seen yet.
    pub fn new(id: StreamId, envoy: EnvoyFilterHandle, worker_thread: Rc<WorkerThread>) -> Self {
        let (has_whole_body, has_called, is_paused, delay, delayed_refusal) = Default::default();
        Self {
            id,
            envoy,
            has_whole_body,
            has_called,
            is_paused,
            delay,
            delayed_refusal,
            worker_thread,
        }
    }

    /// Passes a new request to the worker. `is_whole` says that no body follows.
    pub fn on_request_headers(self: &Rc<Self>, is_whole: bool) -> Flow {
        let job = |worker: &mut Worker<_>| {
            self.panic_if_asked("request");
            worker.on_request_headers(self.id, is_whole)
        };
        let flow = self.worker_thread.work(Some(self), job).unwrap_or(Flow::Pause);
        self.is_paused.set(flow == Flow::Pause);
        self.on_request_body(is_whole)
    }

    /// Returns what to do with a part of the request's body. `Flow::Pause` means that Envoy buffers
    /// the part, and `Flow::Linger` that it drops the part.
    pub fn on_request_body(&self, is_last: bool) -> Flow {
        self.has_whole_body.set(is_last);
        match self.delay.get() {
            Delay::Discarding => Flow::Linger,
            _ if self.is_paused.get() => Flow::Pause,
            _ => Flow::Continue,
        }
    }

    /// Shows the worker a part of a body, if this request is a tunnel that the worker watches.
    pub fn watch(self: &Rc<Self>, sender: Sender, is_last: bool) {
        if self.worker_thread.worker.try_borrow().is_ok_and(|worker| worker.watches_body(self.id)) {
            let size = self.envoy.received_bytes(sender);
            let job =
                |worker: &mut Worker<_>| worker.on_tunnel_bytes(self.id, sender, size, is_last);
            self.worker_thread.work(Some(self), job);
        }
    }

    /// Passes the response's headers to the worker, if it is watching this request.
    pub fn on_response_headers(self: &Rc<Self>, is_last: bool) -> Flow {
        if !self.worker_thread.worker.try_borrow().is_ok_and(|worker| worker.is_watching(self.id)) {
            return Flow::Continue;
        }
        let job = |worker: &mut Worker<_>| {
            self.panic_if_asked("response");
            worker.on_response_headers(self.id)
        };
        match self.worker_thread.work(Some(self), job).unwrap_or(Flow::Continue) {
            Flow::Linger => {
                self.delay.set(Delay::Armed);
                self.on_response_body(is_last)
            }
            flow => flow,
        }
    }

    /// Returns what to do with a part of the response. A delay keeps back only the response's end,
    /// since until then the actor may still be reading the upload.
    pub fn on_response_body(&self, is_last: bool) -> Flow {
        if is_last && self.delay.get() == Delay::Armed {
            self.delay.set(Delay::Discarding);
            return Flow::Linger;
        }
        Flow::Continue
    }

    /// Passes the worker the response to a call that was made through this request.
    pub fn on_answer(self: &Rc<Self>, callout: u64, headers: &PackedPairs, body: &[u8]) {
        self.worker_thread.on_answer(Some(self), callout, headers, body);
    }

    /// Runs the timers of all the thread's requests. The timer's notification has only come through
    /// this one.
    pub fn on_timers_due(self: &Rc<Self>) {
        self.worker_thread.timers.acknowledge();
        self.worker_thread.work(Some(self), Worker::run_timers);
    }

    /// Recovers from a panic in one of this request's hooks. It fails the request that the worker
    /// was busy with, which may be another one.
    pub fn on_panic(self: &Rc<Self>) {
        let stream = self.worker_thread.host.current.take().unwrap_or_else(|| self.clone());
        // The panic came before the timer was set and the actions for other requests were run. An
        // empty job does both.
        self.worker_thread.work(None, |_| {});
        stream.envoy.refuse_after_panic();
    }

    /// Tells the worker that the request has ended. If the thread's timer was attached to this
    /// request, it moves to another when there is timed work.
    pub fn on_end(self: &Rc<Self>) {
        let WorkerThread { host, timers, timer_stream, .. } = &*self.worker_thread;
        host.streams.borrow_mut().try_remove(self.id as usize);
        if timer_stream.get() == Some(self.id) {
            timers.attach(None);
            timer_stream.set(None);
        }
        self.worker_thread.work(Some(self), |worker| {
            worker.on_stream_end(self.id);
            if self.has_called.get() {
                self.fail_calls(worker);
            }
        });
    }

    /// Lets the paused request go on. The worker must not be running, since Envoy calls further
    /// hooks meanwhile.
    pub fn resume(&self) {
        self.is_paused.set(false);
        self.envoy.resume();
    }

    /// Sends the filter's own reply, or keeps it for later if the upload needs a lingering close.
    /// Envoy does not show a module its own replies, so they cannot be delayed in the response's
    /// hooks.
    pub fn refuse(self: &Rc<Self>, reply: LocalReply, details: String) {
        self.is_paused.set(true);
        if self.worker_thread.work(Some(self), |worker| worker.linger(self.id)) == Some(true) {
            self.delay.set(Delay::Discarding);
            self.delayed_refusal.set(Some(Box::new((reply, details))));
        } else {
            self.envoy.refuse(&reply, &details);
        }
    }

    /// Ends the delay of an early answer, and sends whatever was kept back.
    pub fn resume_response(&self) {
        match (self.delay.take(), self.delayed_refusal.take()) {
            (_, Some(answer)) => self.envoy.refuse(&answer.0, &answer.1),
            (Delay::Discarding, None) => self.envoy.resume_response(),
            (Delay::Armed | Delay::None, None) => {}
        }
    }

    /// Tells the worker that the request's calls have failed. Envoy cancels them when the request
    /// ends, and calls no hook for that.
    #[cold]
    fn fail_calls(&self, worker: &mut Worker<Rc<NativeHost>>) {
        let own = (Some(self.id), 0)..=(Some(self.id), u64::MAX);
        let calls = &self.worker_thread.host.calls;
        let calls: Vec<_> = calls.borrow_mut().extract_if(own, |_, _| true).collect();
        calls.into_iter().for_each(|(_, call)| worker.on_answer(call, None));
    }

    /// Panics if the request's header `x-panic-in` names this hook. Only a build for tests does.
    fn panic_if_asked(&self, hook: &str) {
        if cfg!(feature = "panic-on-request") {
            let headers = self.envoy.headers(HeaderMapKind::Request);
            let asks = (&b"x-panic-in"[..], hook.as_bytes());
            assert!(headers.pairs().all(|pair| pair != asks), "the request asked for a panic");
        }
    }
}
