//! This module runs the worker of one thread for Envoy's hooks. After each job it sets the thread's
//! timer, and runs the actions that the worker has queued in `NativeHost`.

use std::{
    cell::{Cell, RefCell, RefMut},
    rc::Rc,
    sync::Arc,
};

use rouse_proto::filter_config::FilterConfig;

use super::{
    abi::EnvoyFilterHandle,
    host::{DeferredAction, NativeHost},
    packed_pairs::PackedPairs,
    plugin::Plugin,
    stream::NativeStream,
    timer::{self, Timer},
};
use crate::{host::StreamId, worker::Worker};

/// The worker for one configuration on one of Envoy's threads, with its host and its timer.
pub struct WorkerThread {
    /// The worker, which is borrowed for the length of each job.
    pub worker: RefCell<Worker<Rc<NativeHost>>>,
    /// The same host that the worker has.
    pub host: Rc<NativeHost>,
    /// The timer that tells this thread when `Worker::run_timers` has work.
    pub timers: Arc<Timer>,
    /// The request whose scheduler the timer notifies. Envoy lets a module reach this thread only
    /// through one of its requests.
    pub timer_stream: Cell<Option<StreamId>>,
}

impl WorkerThread {
    /// Makes the calling thread's worker for a plugin.
    pub fn new(plugin: &Arc<Plugin>, config: FilterConfig) -> Self {
        let host = Rc::new(NativeHost::new(plugin, &config.coordinator));
        let worker = Worker::new(host.clone(), config, plugin.shared.clone()).into();
        Self { worker, host, timers: Timer::new(None), timer_stream: None.into() }
    }

    /// Registers a new request, and gives it a `StreamId` that no open request has.
    pub fn open(self: Rc<Self>, envoy: EnvoyFilterHandle) -> Rc<NativeStream> {
        let mut streams = self.host.streams.borrow_mut();
        let id = streams.vacant_key() as StreamId;
        let stream = Rc::new(NativeStream::new(id, envoy, self.clone()));
        streams.insert(stream.clone());
        stream
    }

    /// Makes the background calls that are due. They can be sent only from Envoy's main thread.
    pub fn on_background_calls_due(&self) {
        self.work(None, Worker::run_background_calls);
    }

    /// Passes a call's result to the worker. `stream` is the request that the call was made
    /// through, or `None` for a background call. `headers` and `body` are the response's, and empty if
    /// there was none.
    pub fn on_answer(
        &self,
        stream: Option<&Rc<NativeStream>>,
        callout: u64,
        headers: &PackedPairs,
        body: &[u8],
    ) {
        let call = self.host.calls.borrow_mut().remove(&(stream.map(|one| one.id), callout));
        if let Some(call) = call {
            self.work(stream, |worker| match worker.is_probe(call) {
                true => worker.on_probe_answer(call, headers),
                false => worker.on_answer(call, message_in(body)),
            });
        }
    }

    /// Runs a job on the worker with `stream` as the current request, and then carries out what the
    /// worker has decided. Returns `None` if the worker is busy, which only a hook from inside a
    /// host call could find.
    pub fn work<T>(
        &self,
        stream: Option<&Rc<NativeStream>>,
        job: impl FnOnce(&mut Worker<Rc<NativeHost>>) -> T,
    ) -> Option<T> {
        let mut worker = self.worker.try_borrow_mut().ok()?;
        self.host.current.replace(stream.cloned());
        let result = job(&mut worker);
        self.settle(worker);
        Some(result)
    }

    /// Finishes a job: flushes the counts, releases the worker, sets the timer and runs the
    /// deferred actions.
    #[inline(never)]
    fn settle(&self, mut worker: RefMut<Worker<Rc<NativeHost>>>) {
        // The counts are flushed after each job, because metrics are reached through a request, and
        // there may be none later.
        worker.flush_counts();
        self.host.current.take();
        let next = worker.next_timer();
        drop(worker);

        self.timers.set(next.map(|(due, _)| due));
        if let (Some((_, id)), None) = (next, self.timer_stream.get()) {
            self.choose_timer_stream(id);
        }
        timer::wake_timer_thread();
        if !self.host.deferred.borrow().is_empty() {
            self.run_deferred();
        }
    }

    #[cold]
    fn choose_timer_stream(&self, preferred: StreamId) {
        let any = || self.host.streams.borrow().iter().next().map(|(_, any)| any.clone());
        if let Some(timer_stream) = self.host.stream(preferred).or_else(any) {
            self.timers.attach(timer_stream.envoy.scheduler());
            self.timer_stream.set(Some(timer_stream.id));
        }
    }

    /// Runs the actions that the worker has queued. Envoy carries each out at once, and calls
    /// further hooks meanwhile, so the worker must not be borrowed.
    #[cold]
    fn run_deferred(&self) {
        for (stream, action) in self.host.deferred.take() {
            match action {
                DeferredAction::Resume => stream.resume(),
                DeferredAction::Refuse(reply, details) => stream.refuse(reply, details),
                DeferredAction::ResumeResponse => stream.resume_response(),
            }
        }
    }
}

/// Returns the message in a gRPC response's body, or `None` unless the body is exactly one
/// uncompressed message. A coordinator sends a message only with success, so the trailers, which
/// Envoy drops, add nothing.
fn message_in(body: &[u8]) -> Option<&[u8]> {
    let (&[is_compressed, size @ ..], message) = body.split_first_chunk::<5>()?;
    (is_compressed == 0 && u32::from_be_bytes(size) as usize == message.len()).then_some(message)
}
