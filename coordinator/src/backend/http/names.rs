//! Turns the host names that a backend gives into addresses. The system's resolver takes a thread
//! for each name and cannot be stopped, so a slow name must cost its own actor and no other.

use std::{net::SocketAddr, num::NonZeroUsize, time::Duration};

use futures_util::future::select_ok;
use lru::LruCache;
use parking_lot::Mutex;
use rouse_core::{
    backend::Failure,
    gate::{Pool, Spaces, Turn},
};
use rouse_proto::ActorId;
use tokio::{
    net::TcpStream,
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};

use crate::net::{HostPort, describe};

const MOST_THREADS: usize = 128;
const REMEMBERED_NAMES: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// The caller has a place at the gate, so it waits no longer. A retry gets the answer.
const PATIENCE: Duration = Duration::from_millis(250);
const ADDRESS_KEPT: Duration = Duration::from_secs(1);
/// Long enough for the retry of a caller that could not wait.
const SLOW_ADDRESS_KEPT: Duration = Duration::from_secs(5);
/// Short: DNS often learns of a new actor a little late.
const FAILURE_KEPT: Duration = Duration::from_millis(100);
const LONGEST_QUEUE_TIME: Duration = Duration::from_secs(5);
const HEAD_START: Duration = Duration::from_millis(10);
const LONGEST_RACE: Duration = Duration::from_millis(150);
const MOST_NAMES_PER_ACTOR: usize = 16;
const MOST_ADDRESSES: usize = 8;

/// With the time until which it may be used again.
type Answer = (Result<SocketAddr, String>, Instant);

#[derive(Clone)]
struct Resolution {
    started: Instant,
    answer: watch::Receiver<Option<Answer>>,
}

pub struct Names {
    spaces: Spaces,
    threads: Pool,
    resolutions: Mutex<LruCache<HostPort, Resolution>>,
    last_names: Mutex<LruCache<ActorId, Vec<HostPort>>>,
}

impl Default for Names {
    fn default() -> Self {
        let resolutions = Mutex::new(LruCache::sparse(REMEMBERED_NAMES));
        let last_names = Mutex::new(LruCache::sparse(REMEMBERED_NAMES));
        Self {
            spaces: Spaces::default(),
            threads: Pool::new(MOST_THREADS),
            resolutions,
            last_names,
        }
    }
}

impl Names {
    pub async fn address(&self, actor: &ActorId, peer: &HostPort) -> Result<SocketAddr, Failure> {
        if let Ok(ip) = peer.host.parse() {
            return Ok(canonical(SocketAddr::new(ip, peer.port)));
        }
        self.note_name(actor, peer);
        let Resolution { started, mut answer } = self.resolution(actor, peer);
        let _ = timeout_at(started + PATIENCE, answer.wait_for(Option::is_some)).await;
        let result =
            answer.borrow().clone().map_or(Err("no answer yet".into()), |(found, _)| found);
        result.map_err(|cause| Failure::unavailable(format!("cannot resolve {peer}: {cause}")))
    }

    /// For an actor that is asleep: its name may lead elsewhere when it next runs.
    pub fn forget(&self, actor: &ActorId) {
        let Some(peers) = self.last_names.lock().pop(actor) else { return };
        let mut resolutions = self.resolutions.lock();
        for peer in peers {
            if resolutions.peek(&peer).is_some_and(|last| last.answer.borrow().is_some()) {
                resolutions.pop(&peer);
            }
        }
    }

    fn note_name(&self, actor: &ActorId, peer: &HostPort) {
        let mut all = self.last_names.lock();
        let names = all.get_or_insert_mut_ref(actor, Vec::new);
        names.retain(|other| other != peer);
        names.insert(0, peer.clone());
        names.truncate(MOST_NAMES_PER_ACTOR);
    }

    fn resolution(&self, actor: &ActorId, peer: &HostPort) -> Resolution {
        let mut resolutions = self.resolutions.lock();
        let mut turn = Turn::FirstTry;
        if let Some(last) = resolutions.get(peer) {
            match &*last.answer.borrow() {
                None => return last.clone(),
                Some((_, until)) if Instant::now() < *until => {
                    return last.clone();
                }
                Some((Err(_), _)) => turn = Turn::Again,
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

async fn resolve(peer: &HostPort) -> Answer {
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
        (Ok(_), took) if took < PATIENCE => ADDRESS_KEPT,
        (Ok(_), _) => SLOW_ADDRESS_KEPT,
        (Err(_), took) => took.clamp(FAILURE_KEPT, ADDRESS_KEPT),
    };
    (result, Instant::now() + kept)
}

/// Envoy takes one address, and a program may listen on only some of its name's.
async fn first_listening(addresses: &[SocketAddr]) -> Option<SocketAddr> {
    let tries = addresses.iter().take(MOST_ADDRESSES).zip(0..).map(|(address, order)| {
        Box::pin(async move {
            sleep(HEAD_START * order).await;
            TcpStream::connect(address).await.map(|_| *address)
        })
    });
    Some(timeout(LONGEST_RACE, select_ok(tries)).await.ok()?.ok()?.0)
}

/// Envoy cannot connect to an IPv4 address that is written as IPv6.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
