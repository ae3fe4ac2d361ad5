//! Passes Envoy's hooks on one thread to its worker, and then carries out what that has decided.

use std::{
    cell::{Cell, RefCell, RefMut},
    rc::Rc,
    sync::Arc,
};

use super::{
    abi::Filter,
    alarm::{self, Alarm},
    host::{Act, NativeHost},
    plugin::Plugin,
};
use crate::{
    config::Config,
    host::StreamId,
    refusal::Refusal,
    worker::{Flow, Worker},
};

pub struct Station {
    worker: RefCell<Worker<Rc<NativeHost>>>,
    host: Rc<NativeHost>,
    /// Envoy can ring this thread only through one of its requests, which is the `ringer`.
    timers: Arc<Alarm>,
    ringer: Cell<Option<StreamId>>,
}

pub struct Stream {
    pub id: StreamId,
    pub envoy: Filter,
    pub is_paused: Cell<bool>,
    pub has_whole_body: Cell<bool>,
    pub has_called: Cell<bool>,
    station: Rc<Station>,
}

impl Station {
    pub fn new(plugin: &Arc<Plugin>, config: Config) -> Self {
        let host = Rc::new(NativeHost::new(plugin, &config.coordinator));
        let worker = Worker::new(host.clone(), config, plugin.shared.clone()).into();
        Self { worker, host, timers: Alarm::new(None), ringer: None.into() }
    }

    pub fn open(self: Rc<Self>, envoy: Filter) -> Rc<Stream> {
        let mut streams = self.host.streams.borrow_mut();
        let id = streams.vacant_key() as StreamId;
        let [is_paused, has_whole_body, has_called] = Default::default();
        let station = self.clone();
        let stream = Rc::new(Stream { id, envoy, is_paused, has_whole_body, has_called, station });
        streams.insert(stream.clone());
        stream
    }

    pub fn on_errands_due(&self) {
        self.work(None, Worker::run_errands);
    }

    /// `body` is a gRPC response's, and empty if there was none.
    pub fn on_answer(&self, stream: Option<&Rc<Stream>>, callout: u64, body: &[u8]) {
        let call = self.host.calls.borrow_mut().remove(&(stream.map(|one| one.id), callout));
        if let Some(call) = call {
            self.work(stream, |worker| worker.on_answer(call, message_in(body)));
        }
    }

    /// `None` if the worker is busy, which only a hook from inside a host call could find.
    fn work<T>(
        &self,
        stream: Option<&Rc<Stream>>,
        job: impl FnOnce(&mut Worker<Rc<NativeHost>>) -> T,
    ) -> Option<T> {
        let mut worker = self.worker.try_borrow_mut().ok()?;
        self.host.current.replace(stream.cloned());
        let result = job(&mut worker);
        self.settle(worker);
        Some(result)
    }

    #[inline(never)]
    fn settle(&self, mut worker: RefMut<Worker<Rc<NativeHost>>>) {
        // Metrics are reached through a request, and there may be none later.
        worker.flush_counts();
        self.host.current.take();
        let next = worker.next_timer();
        drop(worker);

        self.timers.set(next.map(|(due, _)| due));
        if let (Some((_, id)), None) = (next, self.ringer.get()) {
            self.choose_ringer(id);
        }
        alarm::keep_watch();
        if !self.host.put_off.borrow().is_empty() {
            self.carry_out();
        }
    }

    #[cold]
    fn choose_ringer(&self, preferred: StreamId) {
        let any = || self.host.streams.borrow().iter().next().map(|(_, any)| any.clone());
        if let Some(ringer) = self.host.stream(preferred).or_else(any) {
            self.timers.attach(ringer.envoy.scheduler());
            self.ringer.set(Some(ringer.id));
        }
    }

    /// Envoy carries these out at once, and calls further hooks meanwhile.
    #[cold]
    fn carry_out(&self) {
        for (stream, act) in self.host.put_off.take() {
            stream.is_paused.set(!matches!(act, Act::Resume));
            match act {
                Act::Resume => stream.envoy.resume(),
                Act::Refuse(refusal, details) => stream.envoy.refuse(&refusal, &details),
            }
        }
    }
}

impl Stream {
    pub fn on_request_headers(self: &Rc<Self>, is_whole: bool) -> Flow {
        let job = |worker: &mut Worker<_>| worker.on_request_headers(self.id, is_whole);
        let flow = self.station.work(Some(self), job).unwrap_or(Flow::Pause);
        self.is_paused.set(flow == Flow::Pause);
        self.on_request_body(is_whole)
    }

    pub fn on_request_body(&self, is_last: bool) -> Flow {
        self.has_whole_body.set(is_last);
        if self.is_paused.get() { Flow::Pause } else { Flow::Continue }
    }

    pub fn on_response_headers(self: &Rc<Self>) -> Flow {
        if !self.station.worker.try_borrow().is_ok_and(|worker| worker.is_watching(self.id)) {
            return Flow::Continue;
        }
        let job = |worker: &mut Worker<_>| worker.on_response_headers(self.id);
        self.station.work(Some(self), job).unwrap_or(Flow::Continue)
    }

    pub fn on_answer(self: &Rc<Self>, callout: u64, body: &[u8]) {
        self.station.on_answer(Some(self), callout, body);
    }

    pub fn on_timers_due(self: &Rc<Self>) {
        self.station.timers.hear();
        self.station.work(Some(self), Worker::run_timers);
    }

    /// Fails the request that the worker was busy with, which may be another.
    pub fn on_panic(self: &Rc<Self>) {
        const INTERNAL: u8 = 13;
        let stream = self.station.host.current.take().unwrap_or_else(|| self.clone());
        let refusal = Refusal { grpc_status: Some(INTERNAL), ..Refusal::empty(500) };
        stream.envoy.refuse(&refusal, "rouse_panicked");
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

    /// Envoy cancels them without a word.
    #[cold]
    fn fail_calls(&self, worker: &mut Worker<Rc<NativeHost>>) {
        let own = (Some(self.id), 0)..=(Some(self.id), u64::MAX);
        let calls = &self.station.host.calls;
        let calls: Vec<_> = calls.borrow_mut().extract_if(own, |_, _| true).collect();
        calls.into_iter().for_each(|(_, call)| worker.on_answer(call, None));
    }
}

/// A coordinator sends a message only with success, so the trailers, which Envoy drops, add nothing.
fn message_in(body: &[u8]) -> Option<&[u8]> {
    let (&[is_compressed, size @ ..], message) = body.split_first_chunk::<5>()?;
    (is_compressed == 0 && u32::from_be_bytes(size) as usize == message.len()).then_some(message)
}
