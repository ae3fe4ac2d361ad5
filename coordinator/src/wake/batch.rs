//! Shares one call among callers that ask the same question, but only among those that were
//! already waiting when it was sent: an older answer may no longer be true.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    hash::Hash,
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot},
    time::{Instant, sleep_until},
};

use super::Spawn;
use crate::telemetry::Trace;

/// How long later callers wait behind a call before the next is sent beside it.
const PATIENCE: Duration = Duration::from_millis(250);
const MOST_CALLS: usize = 1024;

type Call<K, V> = Box<dyn Fn(K, Trace) -> BoxFuture<'static, V> + Send + Sync>;

pub struct Batcher<K, V> {
    call: Call<K, V>,
    lanes: Mutex<HashMap<K, Lane<V>>>,
    permits: Arc<Semaphore>,
    spawn: Spawn,
}

/// The callers for one key, numbered in order of arrival.
struct Lane<V> {
    callers: VecDeque<(u64, oneshot::Sender<V>)>,
    arrived: u64,
    asked_for: u64,
    trace: Trace,
    has_new_caller: Arc<Notify>,
}

impl<K, V> Batcher<K, V>
where
    K: Clone + Eq + Hash + Send + Sync + 'static,
    V: Clone + Send + 'static,
{
    pub fn new(spawn: Spawn, call: Call<K, V>) -> Arc<Self> {
        let permits = Arc::new(Semaphore::new(MOST_CALLS));
        Arc::new(Self { call, lanes: Mutex::default(), permits, spawn })
    }

    pub async fn ask(self: &Arc<Self>, key: &K, trace: &Trace) -> V {
        match self.enter(key, trace).await {
            Ok(answer) => answer,
            // Only when the runtime is shutting down.
            Err(_) => std::future::pending().await,
        }
    }

    fn enter(self: &Arc<Self>, key: &K, trace: &Trace) -> oneshot::Receiver<V> {
        let (sender, answer) = oneshot::channel();
        let mut lanes = self.lanes.lock();
        let lane = match lanes.entry(key.clone()) {
            Entry::Occupied(lane) => lane.into_mut(),
            Entry::Vacant(vacant) => {
                let has_new_caller = Arc::new(Notify::new());
                (self.spawn)(Box::pin(self.clone().run_lane(key.clone(), has_new_caller.clone())));
                let (callers, trace) = (VecDeque::new(), trace.clone());
                vacant.insert(Lane { callers, arrived: 0, asked_for: 0, trace, has_new_caller })
            }
        };
        if lane.arrived == lane.asked_for {
            lane.trace = trace.clone();
            lane.has_new_caller.notify_one();
        }
        if lane.callers.len() == lane.callers.capacity() {
            lane.callers.retain(|(_, caller)| !caller.is_closed());
        }
        lane.arrived += 1;
        lane.callers.push_back((lane.arrived, sender));
        answer
    }

    async fn run_lane(self: Arc<Self>, key: K, has_new_caller: Arc<Notify>) {
        let mut calls = FuturesUnordered::new();
        let mut last_sent = Instant::now();
        loop {
            let is_idle = calls.is_empty();
            let next_turn = async {
                if !is_idle {
                    sleep_until(last_sent + PATIENCE).await;
                }
                while !self.has_unasked(&key) {
                    has_new_caller.notified().await;
                }
                self.permits.clone().acquire_owned().await
            };
            tokio::select! {
                biased;
                Some((asked_for, answer)) = calls.next() => self.deliver(&key, asked_for, &answer),
                Ok(permit) = next_turn => {
                    calls.extend(self.send(&key, permit));
                    last_sent = Instant::now();
                }
            }
            if self.close_if_empty(&key) {
                return;
            }
        }
    }

    fn has_unasked(&self, key: &K) -> bool {
        self.lanes.lock().get(key).is_some_and(|lane| lane.arrived > lane.asked_for)
    }

    /// `None` if every caller has left.
    fn send(
        &self,
        key: &K,
        permit: OwnedSemaphorePermit,
    ) -> Option<impl Future<Output = (u64, V)> + use<K, V>> {
        let mut lanes = self.lanes.lock();
        let lane = lanes.get_mut(key)?;
        lane.asked_for = lane.arrived;
        lane.callers.retain(|(_, caller)| !caller.is_closed());
        lane.callers.front()?;
        let (asked_for, trace) = (lane.asked_for, lane.trace.clone());
        drop(lanes);

        let call = (self.call)(key.clone(), trace);
        Some(async move {
            let answer = call.await;
            drop(permit);
            (asked_for, answer)
        })
    }

    /// Also to callers whose own, earlier call is still out.
    fn deliver(&self, key: &K, asked_for: u64, answer: &V) {
        let mut lanes = self.lanes.lock();
        let Some(lane) = lanes.get_mut(key) else { return };
        let count = lane.callers.partition_point(|(number, _)| *number <= asked_for);
        for (_, caller) in lane.callers.drain(..count) {
            let _ = caller.send(answer.clone());
        }
    }

    fn close_if_empty(&self, key: &K) -> bool {
        let mut lanes = self.lanes.lock();
        let is_empty = lanes.get(key).is_none_or(|lane| lane.callers.is_empty());
        if is_empty {
            lanes.remove(key);
        }
        is_empty
    }
}
