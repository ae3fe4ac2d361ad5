//! Mixed cold and warm load with the cache on, while actors sleep and move and parts fail.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use rouse_tests::{
    client::{Call, connect_http2},
    envoy::Envoy,
    host::{Echo, hash},
    platform::{Platform, ResumeCall},
    replica::Replica,
    stack::{Plan, Stack},
    valkey::Valkey,
    wait::ms,
};
use tokio::{
    task::JoinSet,
    time::{Instant, interval, sleep},
};

/// These get half of the requests.
const BUSY_ACTORS: usize = 10;
const REQUEST_GAP: Duration = ms(5);
const CHANGE_GAP: Duration = ms(50);
/// How long after a fault a lease may still be lost to it.
const AFTERMATH: Duration = ms(1000);

/// For an adoption, a sweep and the last backoff.
const TIME_TO_SLEEP: Duration = Duration::from_secs(60);

/// Who puts actors to sleep.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sleeper {
    Rouse,
    Platform,
}

impl Sleeper {
    fn actors(self) -> usize {
        if self == Self::Rouse { 600 } else { 200 }
    }

    fn pick_actor(self, rng: &mut fastrand::Rng) -> String {
        let among = if rng.bool() { BUSY_ACTORS } else { self.actors() };
        actor(rng.usize(..among))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Freeze,
    Restart,
    ValkeyRestart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Finding {
    Failed,
    Cut,
    LeftAwake,
    Misrouted,
    ActedOnTwice,
    TokenOutOfOrder,
    OverlapWithNoFault,
}

type Findings = Vec<(Finding, String)>;
type Faults = Vec<(Fault, Range<Instant>)>;

fn actor(number: usize) -> String {
    format!("soak/n{number}")
}

/// Returns how many things went wrong.
pub async fn run(sleeper: Sleeper, duration: Duration, rng: &mut fastrand::Rng) -> usize {
    let (is_managed, actors) = (sleeper == Sleeper::Rouse, (0..sleeper.actors()).map(actor));
    let serve: &[_] = if is_managed { &["--idle=2s"] } else { &[] };
    let Stack { envoy, mut replicas, mut valkey, platform } =
        Plan { replicas: 3, serve, envoy_workers: 2, ..Plan::default() }.start().await;
    for actor in actors.clone() {
        let (resume_time, stop_time) = (ms(rng.u64(10..800)), ms(rng.u64(10..800)));
        platform.script(&actor, |script| {
            (script.route_ttl_ms, script.resume_time) = (3000, resume_time);
            (script.is_unguarded, script.stop_time) = (is_managed, stop_time);
            script.tells_of_stops = true;
        });
    }

    let end = Instant::now() + duration;
    let ((requests, mut findings), changes, faults) = tokio::join!(
        send_requests(sleeper, &envoy, &platform, end, rng.fork()),
        suspend_and_move(sleeper, &platform, end, rng.fork()),
        inflict_faults(&mut replicas, &mut valkey, end, rng.fork()),
    );
    let sleeps: usize = actors.clone().map(|actor| platform.stops(&actor).len()).sum();
    let awake = || actors.clone().filter(|actor| is_managed && platform.host(actor).is_some());
    while awake().next().is_some() && end.elapsed() < TIME_TO_SLEEP {
        sleep(ms(100)).await;
    }
    findings.extend(awake().map(|actor| (Finding::LeftAwake, actor)));
    let mut resumes = 0;
    for actor in actors {
        let calls = platform.resumes(&actor);
        resumes += calls.len();
        findings.extend(check_resumes(&actor, &calls, &faults));
    }

    let mut fault_counts = BTreeMap::<_, usize>::new();
    faults.iter().for_each(|(fault, _)| *fault_counts.entry(fault).or_default() += 1);
    let cached = envoy.stat("wasmcustom.rouse.filter.requests.cached").await;
    let replays = envoy.stat("wasmcustom.rouse.filter.replays").await;
    println!(
        "\nSleep by {sleeper:?}, for {}: faults {fault_counts:?}",
        humantime::format_duration(duration)
    );
    println!("{requests} requests, {cached} from the cache, {replays} replays");
    println!(
        "{sleeps} sleeps by Rouse, {changes} suspends and moves by the platform, {resumes} resume calls"
    );
    use Finding::*;
    for kind in
        [Failed, Cut, Misrouted, ActedOnTwice, TokenOutOfOrder, OverlapWithNoFault, LeftAwake]
    {
        let found: Vec<_> = findings.iter().filter(|(finding, _)| *finding == kind).collect();
        println!("{kind:?}: {}", found.len());
        found.iter().take(5).for_each(|(_, detail)| println!("  {detail}"));
    }
    findings.len()
}

async fn send_requests(
    sleeper: Sleeper,
    envoy: &Envoy,
    platform: &Arc<Platform>,
    end: Instant,
    mut rng: fastrand::Rng,
) -> (usize, Findings) {
    let http2 = connect_http2(envoy.address).await;
    let (mut ticks, mut calls, mut sent, mut findings) =
        (interval(REQUEST_GAP), JoinSet::new(), 0, Vec::new());
    while ticks.tick().await < end {
        let actor = sleeper.pick_actor(&mut rng);
        let body = vec![rng.u8(..); [0, 100, 50_000][rng.usize(..3)]];
        let call = if rng.bool() { envoy.get(&actor) } else { envoy.get(&actor).over(&http2) };
        if sleeper == Sleeper::Rouse && rng.u8(..100) == 0 {
            calls.spawn(check_stream(call, actor, rng.usize(1..15)));
        } else {
            calls.spawn(check_request(call, actor, sent.to_string(), body, platform.clone()));
        }
        sent += 1;
        while let Some(finished) = calls.try_join_next() {
            findings.extend(finished.expect("no check panics"));
        }
    }
    findings.extend(calls.join_all().await.into_iter().flatten());
    (sent, findings)
}

async fn check_stream(call: Call, actor: String, seconds: usize) -> Option<(Finding, String)> {
    let reply = call.path(&format!("/events/{seconds}/1000")).try_send().await;
    let finding = match &reply {
        Ok(reply) if reply.text().matches("data:").count() == seconds => return None,
        Ok(reply) if reply.status != 200 => Finding::Failed,
        _ => Finding::Cut,
    };
    Some((finding, format!("a stream from {actor}: {reply:?}")))
}

async fn check_request(
    call: Call,
    actor: String,
    id: String,
    body: Vec<u8>,
    platform: Arc<Platform>,
) -> Option<(Finding, String)> {
    let body_hash = hash(&body);
    let call = if body.is_empty() { call } else { call.post(body) };
    let reply = call.named(&id).try_send().await;
    let echo =
        reply.as_ref().ok().and_then(|reply| serde_json::from_slice::<Echo>(&reply.body).ok());
    let acts = platform.acts.take(&id);
    let finding = if acts.iter().chain(echo.iter().map(|echo| &echo.actor)).any(|by| *by != actor) {
        Finding::Misrouted
    } else if acts.len() > 1 {
        Finding::ActedOnTwice
    } else if echo.is_none_or(|echo| echo.body_hash != body_hash) {
        Finding::Failed
    } else {
        return None;
    };
    Some((finding, format!("{actor}, acted on by {acts:?}: {reply:?}")))
}

async fn suspend_and_move(
    sleeper: Sleeper,
    platform: &Platform,
    end: Instant,
    mut rng: fastrand::Rng,
) -> usize {
    let (mut ticks, mut changes) = (interval(CHANGE_GAP), 0);
    while sleeper == Sleeper::Platform && ticks.tick().await < end {
        let pair = [sleeper.pick_actor(&mut rng), actor(rng.usize(..sleeper.actors()))];
        let running: Vec<_> = pair.iter().filter(|actor| platform.host(actor).is_some()).collect();
        running.iter().for_each(|actor| platform.vacate(actor));
        changes += running.len();
        // Started again in the same order, the two have each other's address.
        if rng.bool() {
            running.iter().for_each(|actor| drop(platform.run(actor)));
        }
    }
    changes
}

async fn inflict_faults(
    replicas: &mut [Replica],
    valkey: &mut Valkey,
    end: Instant,
    mut rng: fastrand::Rng,
) -> Faults {
    let mut faults = Vec::new();
    while Instant::now() < end {
        sleep(ms(rng.u64(1500..4000))).await;
        let fault =
            [Fault::Kill, Fault::Freeze, Fault::Restart, Fault::ValkeyRestart][rng.usize(..4)];
        let (replica, started) = (&mut replicas[rng.usize(..replicas.len())], Instant::now());
        let outage = sleep(ms(rng.u64(100..4000)));
        match fault {
            Fault::Kill => {
                replica.process.kill();
                outage.await;
                replica.restart().await;
            }
            Fault::Freeze => {
                replica.process.freeze();
                outage.await;
                replica.process.thaw();
            }
            Fault::Restart => replica.drain_and_restart().await,
            Fault::ValkeyRestart => {
                valkey.process.kill();
                outage.await;
                valkey.restart().await;
            }
        }
        faults.push((fault, started..Instant::now() + AFTERMATH));
    }
    faults
}

/// `calls` are in the order in which the platform got them.
fn check_resumes(actor: &str, calls: &[ResumeCall], faults: &Faults) -> Findings {
    let during = |call: &ResumeCall, kinds: &[Fault]| {
        faults.iter().any(|(fault, span)| kinds.contains(fault) && span.contains(&call.started))
    };
    let mut findings = Vec::new();
    for (earlier, later) in calls.iter().zip(calls.iter().skip(1)) {
        let detail = || format!("{actor}: token {} and then {}", earlier.token, later.token);
        // A holder that thaws may send the call that it was about to. Its low token fences it.
        if later.token == earlier.token
            || (later.token < earlier.token && !during(later, &[Fault::Freeze]))
        {
            findings.push((Finding::TokenOutOfOrder, detail()));
        }
        let overlaps = earlier.ended.is_none_or(|ended| later.started < ended);
        if overlaps && !during(later, &[Fault::Freeze, Fault::ValkeyRestart]) {
            findings.push((Finding::OverlapWithNoFault, detail()));
        }
    }
    findings
}
