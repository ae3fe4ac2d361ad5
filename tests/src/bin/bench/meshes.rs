//! Cycles of sleep and wake under traffic, behind a control plane that tells of each endpoint late.

use futures_util::future::{join_all, try_join_all};
use rouse_tests::{
    mesh::{Mesh, MeshPlan, Shape},
    platform::Platform,
    samples::Samples,
    stack::start_replicas,
    valkey::Valkey,
    wait::{ms, until_some},
};
use tokio::time::{Instant, sleep};

const CYCLES: u64 = 50;
/// This many actors share the cycles, and go through them side by side.
const ACTORS: u64 = 10;

/// What one cycle came to.
struct Cycle {
    /// The time from when the endpoint was written until each request that had waited was answered.
    delays: Vec<f64>,
    sent: usize,
    failed: usize,
}

pub async fn measure() {
    println!(
        "\n| Shape | Cycles | Requests | Failed | From the endpoint to the response, p50 (ms) | p99 (ms) |\n|---|---|---|---|---|---|"
    );
    for shape in [Shape::Istio, Shape::EnvoyGateway] {
        let (platform, valkey) = (Platform::start(), Valkey::start(&[]).await);
        platform.script_all(|script| (script.route_ttl_ms, script.is_unguarded) = (60_000, true));
        let flags = ["--backend", &platform.url(), "--valkey", &valkey.url(), "--idle=2s"];
        let replicas = start_replicas(1, &flags).await;
        let actors: Vec<_> = (0..ACTORS).map(|number| format!("shop/n{number}")).collect();
        let mut plan = MeshPlan::from_chart(shape, replicas[0].listen.address).await;
        plan.workers = 2;
        let mesh = actors.iter().fold(plan, |plan, actor| plan.route(actor)).start().await;

        let own_cycles = async |(first, actor): (u64, &String)| {
            let mut cycles = Vec::new();
            for number in (first..CYCLES).step_by(ACTORS as usize) {
                let lag = 100 + number * 4900 / (CYCLES - 1);
                cycles.push(cycle(&platform, &mesh, actor, lag).await);
            }
            cycles
        };
        let (mut delays, mut sent, mut failed) = (Samples::default(), 0, 0);
        for one in join_all((0..).zip(&actors).map(own_cycles)).await.into_iter().flatten() {
            one.delays.into_iter().for_each(|delay| delays.add(delay));
            (sent, failed) = (sent + one.sent, failed + one.failed);
        }
        let (median, p99) = (delays.median(), delays.quantile(0.99));
        println!("| {shape:?} | {CYCLES} | {sent} | {failed} | {median:.0} | {p99:.0} |");
    }
}

/// Sends 20 requests a second from before the wake until half a second after the endpoint has come,
/// and then waits for the actor to sleep. Until it comes, the last cycle's endpoint is still listed.
async fn cycle(platform: &Platform, mesh: &Mesh, actor: &str, lag: u64) -> Cycle {
    let mut calls = Vec::new();
    let traffic = async {
        loop {
            calls.push((Instant::now(), mesh.get(actor).post(vec![b'x'; 1000]).start()));
            sleep(ms(50)).await;
        }
    };
    let control_plane = async {
        let host = until_some("it runs", async || platform.host(actor)).await;
        sleep(ms(lag)).await;
        let listed = Instant::now();
        mesh.endpoints.set(actor, &[host.address]);
        sleep(ms(500)).await;
        listed
    };
    let listed = tokio::select! { listed = control_plane => listed, never = traffic => never };
    let (starts, calls): (Vec<_>, Vec<_>) = calls.into_iter().unzip();
    let replies = try_join_all(calls).await.expect("every call gets a reply");
    let waiters = starts.into_iter().zip(&replies).filter(|(start, _)| *start < listed);
    let delays = waiters.map(|(start, reply)| (start + reply.took - listed).as_secs_f64() * 1000.0);
    platform.until_asleep(actor).await;
    let failed = replies.iter().filter(|reply| reply.status != 200).count();
    Cycle { delays: delays.collect(), sent: replies.len(), failed }
}
