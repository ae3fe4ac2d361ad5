//! This module decides for how long a route to pods may be promised. A pod's address goes to another
//! pod soon after the first has gone, so a promise needs recent proof that the pod is still there.
//! There are three kinds of proof, and the cheapest comes first:
//!
//! 1. The watch of pods is current. While an actor is awake, a second watch of one second runs again
//!    and again. If it ends on time and shows nothing that the cache lacks, nothing has been missed.
//! 2. The API server has just listed the Service's pods.
//! 3. The API server cannot be reached, but the pod has accepted connections ever since it was last
//!    known to be there, with no gap that another pod could have started in.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api,
    api::{ListParams, PartialObjectMeta, WatchEvent, WatchParams},
};
use rouse_core::{Backend, Failure, ReadyCheck};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    KubernetesBackend,
    api::{ApiError, call_within},
    binding::Binding,
    cache::{Scope, Watched, covers},
    pod::PodInfo,
    serving::accepts,
    watches::version_of,
};

/// The longest promise. A pod that turns unready, or is told to end, gets requests for this long.
pub const ROUTE_TTL: Duration = Duration::from_millis(1500);
/// The length of the watch that proves the cache current. The API takes no shorter one.
const BEAT: Duration = Duration::from_secs(1);
/// The watch is late once its last proof is this old.
const LATE_AFTER: Duration = Duration::from_millis(1300);
/// A promise that has less than this left is not worth making while there is a way to a longer one.
const SHORTEST_PROMISE: Duration = Duration::from_millis(750);
/// The pause before the next look at a scope that has no actor awake, or whose proof has failed.
const IDLE_PAUSE: Duration = Duration::from_millis(500);

/// Lookups share a listing of a Service's pods, or its failure, for this long.
const LISTING_SHARED_FOR: Duration = Duration::from_millis(500);
const LISTING_TIMEOUT: Duration = Duration::from_secs(1);
/// A listing that follows a failed one gets only this long, so that it holds few requests up.
const REPEATED_LISTING_TIMEOUT: Duration = Duration::from_millis(200);

/// An accepted connection vouches for a pod for this long. Ending one pod and starting another takes
/// longer.
const VOUCHED_FOR: Duration = Duration::from_secs(1);
const VOUCH_INTERVAL: Duration = Duration::from_millis(300);
const VOUCHES_AT_ONCE: usize = 256;

/// The pods that a route may lead to, and for how long.
pub struct Promise {
    pub pods: Vec<Arc<PodInfo>>,
    pub until: Instant,
    /// Why the cache cannot be relied on, if the Service may have pods that serve and are left out.
    pub doubt: Option<Failure>,
}

/// When a Service's pods were last listed, and whether that showed a ready one.
pub type LastListing = Option<(Instant, Result<bool, ApiError>)>;

impl KubernetesBackend {
    /// Returns those of the pods that are sure to keep their addresses for a while.
    pub(super) async fn promise(&self, binding: &Binding, pods: &[Arc<PodInfo>]) -> Promise {
        let by_watch = self.promised_by_watch(&binding.service.namespace);
        if by_watch.is_some_and(|until| until > Instant::now() + SHORTEST_PROMISE) {
            return Promise::for_pods(pods, |_| by_watch, None);
        }
        match self.list_pods(binding).await {
            Ok(has_ready_pod) => {
                let doubt =
                    has_ready_pod.then(|| Failure::unavailable("the watch of its pods is behind"));
                Promise::for_pods(pods, |pod| pod.checks.lock().confirmed_until, doubt)
            }
            Err(error) => {
                let doubt = Some(Failure::unavailable(error.cause));
                Promise::for_pods(pods, |pod| pod.checks.lock().vouched_until, doubt)
            }
        }
    }

    /// Returns until when the watch vouches for a namespace's pods. The last proof may be up to a beat
    /// old, and a route that is made just before the next one still gets its whole time.
    fn promised_by_watch(&self, namespace: &str) -> Option<Instant> {
        Some(self.cache.borrow().watch(namespace, Watched::Pods)?.current_at? + BEAT + ROUTE_TTL)
    }

    /// Lists the Service's pods, and notes on each cached pod whether the listing confirms it. Returns
    /// whether any listed pod is ready.
    async fn list_pods(&self, binding: &Binding) -> Result<bool, ApiError> {
        let (service, mut last) = (&binding.service, binding.last_listing.lock().await);
        let limit = match &*last {
            Some((at, result)) if at.elapsed() < LISTING_SHARED_FOR => return result.clone(),
            Some((at, Err(_))) if at.elapsed() < 2 * ROUTE_TTL => REPEATED_LISTING_TIMEOUT,
            _ => LISTING_TIMEOUT,
        };
        let labels: Vec<_> =
            service.selector.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let api = Api::<core::Pod>::namespaced(self.client.clone(), &service.namespace);
        let (asked, selected) = (Instant::now(), ListParams::default().labels(&labels.join(",")));
        let result = call_within(limit, api.list(&selected)).await.map(|listed| {
            let listed: Vec<_> = listed.into_iter().map(PodInfo::from).collect();
            for pod in self.cache.borrow().pods_for(binding) {
                let is_confirmed = listed.iter().any(|now| pod.is_confirmed_by(now, service));
                pod.checks.lock().confirmed_until = is_confirmed.then_some(asked + ROUTE_TTL);
            }
            listed.iter().any(PodInfo::is_ready)
        });
        *last = Some((if result.is_ok() { asked } else { Instant::now() }, result.clone()));
        result
    }

    /// Keeps the proof of one scope's pods fresh, for as long as an actor there is awake.
    pub(super) async fn keep_proving(self: Arc<Self>, scope: Scope) {
        loop {
            if !self.awake_in(&scope, 1).is_empty() {
                let prove = async {
                    while !matches!(
                        timeout(3 * BEAT, self.prove_current(&scope)).await,
                        Ok(Some(()))
                    ) {
                        sleep(IDLE_PAUSE).await;
                    }
                };
                tokio::select! { () = prove => {}, _ = self.vouch_once_late(&scope) => {} }
            } else {
                sleep(IDLE_PAUSE).await;
            }
        }
    }

    /// Returns the bindings of the actors that are up in a scope, up to a number.
    fn awake_in(&self, scope: &Scope, most: usize) -> Vec<Arc<Binding>> {
        let is_here = |binding: &&Arc<Binding>| covers(scope, &binding.service.namespace);
        let all: Vec<_> =
            self.bindings.read().values().flatten().filter(is_here).cloned().collect();
        all.into_iter().filter(|binding| self.is_up(&binding.actor)).take(most).collect()
    }

    /// Runs one short watch from the cache's version, and notes that the cache is current if it is.
    async fn prove_current(&self, scope: &Scope) -> Option<()> {
        let (id, began) = ((scope.clone(), Watched::Pods), Instant::now());
        let mut version = self
            .cache
            .borrow()
            .watches
            .get(&id)
            .filter(|state| state.outage.is_none())?
            .version
            .clone();
        let api = self.api_in::<PartialObjectMeta<core::Pod>>(scope);
        let params = WatchParams::default().timeout(BEAT.as_secs() as u32);
        let mut events = pin!(api.watch(&params, &version).await.ok()?);
        while let Some(event) = events.try_next().await.ok()? {
            match event {
                WatchEvent::Added(pod) | WatchEvent::Modified(pod) | WatchEvent::Deleted(pod) => {
                    version = version_of(&pod)
                }
                WatchEvent::Bookmark(_) => {}
                WatchEvent::Error(_) => return None,
            }
        }
        // A watch that has ended early was cut off, and may have left something out.
        (began.elapsed() >= BEAT).then_some(())?;
        // Versions are decimal numbers that grow, so the longer one is the later.
        let is_reached = |own: &String| (own.len(), own) >= (version.len(), &version);
        self.cache
            .subscribe()
            .wait_for(|cache| is_reached(&cache.watches[&id].version))
            .await
            .ok()?;
        self.cache.send_if_modified(|cache| {
            cache.watches.entry(id).or_default().current_at = Some(began + BEAT);
            false
        });
        Some(())
    }

    /// Waits until the scope's proof is late, and from then on vouches for the pods of each Service
    /// that has no address of its own to fall back on.
    async fn vouch_once_late(&self, scope: &Scope) -> Infallible {
        let current_at = self
            .cache
            .borrow()
            .watches
            .get(&(scope.clone(), Watched::Pods))
            .and_then(|state| state.current_at);
        sleep_until(current_at.map_or_else(Instant::now, |at| at + LATE_AFTER)).await;
        loop {
            let (began, mut vouches) = (Instant::now(), Vec::new());
            for binding in self.awake_in(scope, usize::MAX) {
                if binding.service.ip.is_none() && binding.ready_check != ReadyCheck::None {
                    let by_watch = self.promised_by_watch(&binding.service.namespace);
                    let pods = self.cache.borrow().pods_for(&binding);
                    vouches
                        .extend(pods.into_iter().map(|pod| vouch(binding.clone(), pod, by_watch)));
                }
            }
            stream::iter(vouches).buffer_unordered(VOUCHES_AT_ONCE).collect::<()>().await;
            sleep_until(began + VOUCH_INTERVAL).await;
        }
    }
}

/// Extends the proof that a pod has its address, if that proof has not run out and the pod accepts.
async fn vouch(binding: Arc<Binding>, pod: Arc<PodInfo>, by_watch: Option<Instant>) {
    let (began, known_until) = {
        let checks = pod.checks.lock();
        (Instant::now(), checks.vouched_until.max(checks.confirmed_until).max(by_watch))
    };
    let Some(address) = binding.address_of(&pod).filter(|_| !pod.is_terminating) else { return };
    if known_until.is_some_and(|until| began < until) && accepts(address).await {
        pod.checks.lock().vouched_until = Some(began + VOUCHED_FOR);
    }
}

impl Promise {
    /// Returns the promise for those of the pods whose proof, which `until` gives, has not run out.
    fn for_pods(
        pods: &[Arc<PodInfo>],
        until: impl Fn(&PodInfo) -> Option<Instant>,
        doubt: Option<Failure>,
    ) -> Self {
        let now = Instant::now();
        let mut promise = Self { pods: Vec::new(), until: now + ROUTE_TTL, doubt };
        for pod in pods {
            if let Some(until) = until(pod).filter(|until| *until > now + SHORTEST_PROMISE / 4) {
                promise.pods.push(pod.clone());
                promise.until = promise.until.min(until);
            }
        }
        promise
    }
}
