//! This module turns the host names in an HTTP backend's replies into addresses, and caches them
//! briefly.
//!
//! The system's resolver takes a thread for each name and cannot be stopped. So the threads are
//! limited and shared between spaces, and a slow name delays its own actor and no other.

use std::{net::SocketAddr, num::NonZeroUsize, time::Duration};

use futures_util::future::select_ok;
use lru::LruCache;
use parking_lot::Mutex;
use rouse_core::{
    Failure,
    gate::{Pool, Priority, Spaces},
};
use rouse_proto::ActorId;
use rouse_system::{HostPort, describe};
use tokio::{
    net::TcpStream,
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};

/// The most names that are resolved at once.
const MOST_THREADS: usize = 128;
const REMEMBERED_NAMES: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// How long after a resolution has begun its callers stop waiting. The time is short, because a
/// caller holds a place at the gate. The resolution goes on, and a retry gets its answer.
const CALLER_TIMEOUT: Duration = Duration::from_millis(250);
/// How long an address is cached.
const ADDRESS_TTL: Duration = Duration::from_secs(1);
/// How long an address is cached if it took longer than `CALLER_TIMEOUT` to resolve. The time is
/// long enough for the retry of a caller that could not wait.
const SLOW_ADDRESS_TTL: Duration = Duration::from_secs(5);
/// The least time for which a failure is cached. It is short, because DNS often learns of a new
/// actor a little late.
const FAILURE_TTL: Duration = Duration::from_millis(100);
/// How long a name may wait for a thread.
const LONGEST_QUEUE_TIME: Duration = Duration::from_secs(5);
/// The delay between the connection attempts to one address of a name and the next.
const HEAD_START: Duration = Duration::from_millis(10);
/// How long the connection attempts may take in all, before the first address is used anyway.
const LONGEST_RACE: Duration = Duration::from_millis(150);
const MOST_NAMES_PER_ACTOR: usize = 16;
/// The most addresses of one name that are tried.
const MOST_ADDRESSES: usize = 8;

/// The result of resolving a name, and the time until which it may be used again.
type DnsAnswer = (Result<SocketAddr, String>, Instant);

/// One attempt to resolve a name, which all callers share. Its answer is `None` until it ends.
#[derive(Clone)]
struct Resolution {
    started: Instant,
    answer: watch::Receiver<Option<DnsAnswer>>,
}

/// A caching DNS resolver that shares a limited number of threads fairly between spaces.
pub struct HostResolver {
    spaces: Spaces,
    threads: Pool,
    resolutions: Mutex<LruCache<HostPort, Resolution>>,
    /// The names that each actor has recently had, newest first, for `forget`.
    last_names: Mutex<LruCache<ActorId, Vec<HostPort>>>,
}

impl Default for HostResolver {
    fn default() -> Self {
        Self {
            spaces: Spaces::default(),
            threads: Pool::new(MOST_THREADS),
            resolutions: Mutex::new(LruCache::sparse(REMEMBERED_NAMES)),
            last_names: Mutex::new(LruCache::sparse(REMEMBERED_NAMES)),
        }
    }
}

impl HostResolver {
    /// Returns the address of `peer`, which may be an IP address or a name. A name that is not
    /// resolved within `CALLER_TIMEOUT` gives a failure that the core retries.
    pub async fn address(&self, actor: &ActorId, peer: &HostPort) -> Result<SocketAddr, Failure> {
        if let Ok(ip) = peer.host.parse() {
            return Ok(canonical(SocketAddr::new(ip, peer.port)));
        }
        self.remember_name(actor, peer);
        let Resolution { started, mut answer } = self.resolution(actor, peer);
        let _ = timeout_at(started + CALLER_TIMEOUT, answer.wait_for(Option::is_some)).await;
        let result =
            answer.borrow().clone().map_or(Err("no answer yet".into()), |(found, _)| found);
        result.map_err(|cause| Failure::unavailable(format!("cannot resolve {peer}: {cause}")))
    }

    /// Drops the cached answers for an actor that is asleep, since its name may lead elsewhere when
    /// it next runs.
    pub fn forget(&self, actor: &ActorId) {
        let Some(peers) = self.last_names.lock().pop(actor) else { return };
        let mut resolutions = self.resolutions.lock();
        for peer in peers {
            if resolutions.peek(&peer).is_some_and(|last| last.answer.borrow().is_some()) {
                resolutions.pop(&peer);
            }
        }
    }

    fn remember_name(&self, actor: &ActorId, peer: &HostPort) {
        let mut all = self.last_names.lock();
        let names = all.get_or_insert_mut_ref(actor, Vec::new);
        names.retain(|other| other != peer);
        names.insert(0, peer.clone());
        names.truncate(MOST_NAMES_PER_ACTOR);
    }

    /// Returns the resolution of `peer` that is under way or still fresh, or else starts one.
    fn resolution(&self, actor: &ActorId, peer: &HostPort) -> Resolution {
        let mut resolutions = self.resolutions.lock();
        let mut turn = Priority::FirstTry;
        if let Some(last) = resolutions.get(peer) {
            match &*last.answer.borrow() {
                None => return last.clone(),
                Some((_, until)) if Instant::now() < *until => return last.clone(),
                Some((Err(_), _)) => turn = Priority::Again,
                Some((Ok(_), _)) => {}
            }
        }

        self.spaces.confirm(actor);
        let (sender, answer) = watch::channel(None);
        let resolution = Resolution { started: Instant::now(), answer };
        let mut thread = self.threads.enter(self.spaces.share(actor), turn, resolution.started);
        resolutions.put(peer.clone(), resolution.clone());
        let peer = peer.clone();
        tokio::spawn(async move {
            let answer = match timeout(LONGEST_QUEUE_TIME, thread.until_granted()).await {
                Ok(()) => resolve(&peer).await,
                Err(_) => (Err("too many other names are slow".into()), Instant::now()),
            };
            sender.send_replace(Some(answer));
        });
        resolution
    }
}

async fn resolve(peer: &HostPort) -> DnsAnswer {
    let started = Instant::now();
    let result = match peer.resolve().await.map_err(describe).as_deref() {
        Ok([only]) => Ok(canonical(*only)),
        Ok(several @ [first, ..]) => {
            Ok(canonical(first_listening(several).await.unwrap_or(*first)))
        }
        Ok([]) => Err("it has no address".to_owned()),
        Err(cause) => Err(cause.clone()),
    };
    let kept = match (&result, started.elapsed()) {
        (Ok(_), took) if took < CALLER_TIMEOUT => ADDRESS_TTL,
        (Ok(_), _) => SLOW_ADDRESS_TTL,
        (Err(_), took) => took.clamp(FAILURE_TTL, ADDRESS_TTL),
    };
    (result, Instant::now() + kept)
}

/// Returns the first of the addresses to accept a connection. Envoy takes one address, and a
/// program may listen on only some of those that its name has.
async fn first_listening(addresses: &[SocketAddr]) -> Option<SocketAddr> {
    let tries = addresses.iter().take(MOST_ADDRESSES).zip(0..).map(|(address, order)| {
        Box::pin(async move {
            sleep(HEAD_START * order).await;
            TcpStream::connect(address).await.map(|_| *address)
        })
    });
    Some(timeout(LONGEST_RACE, select_ok(tries)).await.ok()?.ok()?.0)
}

/// Rewrites an IPv4-mapped IPv6 address as IPv4, since Envoy cannot connect to the mapped form.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
