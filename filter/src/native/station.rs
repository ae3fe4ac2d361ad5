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
    stream::Stream,
};
use crate::{config::Config, host::StreamId, worker::Worker};

pub struct Station {
    pub worker: RefCell<Worker<Rc<NativeHost>>>,
    pub host: Rc<NativeHost>,
    /// Envoy can ring this thread only through one of its requests, which is the `ringer`.
    pub timers: Arc<Alarm>,
    pub ringer: Cell<Option<StreamId>>,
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
        let stream = Rc::new(Stream::new(id, envoy, self.clone()));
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
    pub fn work<T>(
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
            match act {
                Act::Resume => stream.resume(),
                Act::Refuse(refusal, details) => stream.refuse(refusal, details),
                Act::ResumeResponse => stream.resume_response(),
            }
        }
    }
}

/// A coordinator sends a message only with success, so the trailers, which Envoy drops, add nothing.
fn message_in(body: &[u8]) -> Option<&[u8]> {
    let (&[is_compressed, size @ ..], message) = body.split_first_chunk::<5>()?;
    (is_compressed == 0 && u32::from_be_bytes(size) as usize == message.len()).then_some(message)
}
