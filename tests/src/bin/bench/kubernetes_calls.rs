//! Calls between Services, each beside the same work without Rouse.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpStream},
    sync::atomic::Ordering::SeqCst,
    time::Duration,
};

use rouse_tests::{
    client::{Call, Reply},
    envoy::{Bootstrap, socket},
    kubernetes::{App, Chart, Namespace},
    process::resident_bytes,
    samples::Samples,
    wait::ms,
};
use serde_json::json;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use crate::variants::cluster;

const TIER_ROUNDS: usize = 5;
const LATENCY_ROUNDS: usize = 9;
const REQUESTS: usize = 2000;

pub async fn measure() {
    measure_tiers(&Namespace::start().await).await;
    measure_awake(&Namespace::start().await).await;
    measure_rollouts(&Namespace::start().await).await;
    println!(
        "\n| Intercepted Services | Until all have slices (s) | API calls for that | A restart (s) | API calls in it and the next 10 s | Coordinator (MB) | Envoy (MB) |\n|---|---|---|---|---|---|---|"
    );
    for count in [100, 1000] {
        measure_many(&Namespace::start().await, count).await;
    }
}

/// Each tier takes 2 s to listen, and has a probe with the default period.
async fn measure_tiers(space: &Namespace) {
    let tier = |name| {
        App::new(name)
            .seconds("DELAY", 2)
            .container("readinessProbe", json!({"httpGet": {"port": "web", "path": "/ready"}}))
    };
    let (front, api) =
        (tier("front").variable("CALLS", "api"), tier("api").variable("CALLS", "db:9000"));
    space.add([front, api.intercepted(), tier("db").intercepted()]).await;
    let by_hand = [
        tier("plain-db"),
        tier("plain-api").variable("CALLS", "plain-db:9000"),
        tier("plain-front").variable("CALLS", "plain-api"),
    ];
    space.add(by_hand.map(App::unlabelled)).await;
    let rouse = space.run_intercepting(&[space], 8).await;
    space.until_routed("db").await;
    let [mut plain, mut through, mut share] = std::array::from_fn(|_| Samples::default());
    for _ in 0..TIER_ROUNDS {
        let mut manual = Duration::ZERO;
        for name in ["plain-db", "plain-api", "plain-front"] {
            let address = space.service_address(name, 80).await;
            space.kubectl(&format!("scale deployment/{name} --replicas 1")).await;
            let started = Instant::now();
            // A connection that meets no endpoint may hang instead of being refused.
            while !matches!(tokio::time::timeout(ms(100), Call::get(address, "/").try_send()).await, Ok(Ok(reply)) if reply.status == 200)
            {
                sleep(ms(20)).await;
            }
            manual += started.elapsed();
        }
        space.kubectl("scale deployment plain-db plain-api plain-front --replicas 0").await;
        space.until_field("pods", "..metadata.name", "").await;

        let reply = rouse.run.get(&space.actor("front")).send().await;
        reply.assert_served();
        plain.add(manual.as_secs_f64());
        through.add(reply.took.as_secs_f64());
        share.add(reply.took.as_secs_f64() / manual.as_secs_f64());
        let actors = ["front", "api", "db"].map(|name| space.actor(name));
        futures_util::future::join_all(actors.iter().map(|actor| rouse.sleep(actor))).await;
        space.until_field("pods", "..metadata.name", "").await;
    }
    println!(
        "\n| Three tiers from zero | By hand (s) | Through Rouse (s) | Share |\n|---|---|---|---|"
    );
    println!(
        "| Until the front end answers | {} | {} | {} |",
        plain.median_and_range(1),
        through.median_and_range(1),
        share.median_and_range(2)
    );
}

/// Sends requests one after another on one connection. Returns their times, and each pod's count.
async fn one_client(address: SocketAddr) -> (Samples, BTreeMap<String, usize>) {
    let client = move || {
        let mut connection = BufReader::new(TcpStream::connect(address).expect("a connection"));
        let (mut times, mut pods) = (Samples::default(), BTreeMap::new());
        for _ in 0..REQUESTS {
            let (started, mut head) = (Instant::now(), String::new());
            connection
                .get_mut()
                .write_all(b"GET / HTTP/1.1\r\nhost: app\r\n\r\n")
                .expect("it is sent");
            while !head.ends_with("\r\n\r\n") {
                assert!(connection.read_line(&mut head).expect("a response") > 0);
            }
            times.add_millis(started.elapsed());
            let pod = head.lines().find_map(|line| line.strip_prefix("x-pod: ")).expect(&head);
            *pods.entry(pod.to_owned()).or_default() += 1;
        }
        (times, pods)
    };
    spawn_blocking(client).await.expect("every request is served")
}

/// Returns the config of an Envoy that only passes requests on to one address.
fn plain_hop(to: SocketAddr) -> Bootstrap {
    let (mut bootstrap, api) = (Bootstrap::empty(), "type.googleapis.com/envoy.extensions.filters");
    let route = json!({"match": {"prefix": "/"}, "route": {"cluster": "app"}});
    let manager = json!({"name": "http", "typed_config": {
        "@type": format!("{api}.network.http_connection_manager.v3.HttpConnectionManager"),
        "stat_prefix": "plain", "generate_request_id": false,
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        "http_filters": [{"name": "router", "typed_config": {"@type": format!("{api}.http.router.v3.Router")}}],
    }});
    let listener = json!({"address": socket(bootstrap.listen.address), "filter_chains": [{"filters": [manager]}]});
    let resources = json!({"listeners": [listener], "clusters": [cluster("app", to, 1)]});
    bootstrap.yaml = json!({"admin": {"address": socket(bootstrap.admin.address)}, "static_resources": resources}).to_string();
    bootstrap
}

async fn measure_awake(space: &Namespace) {
    let ports = json!([{"name": "http", "port": 80, "targetPort": 8000}, {"name": "tcp", "port": 81, "targetPort": 8000}]);
    let app = App::envoy("app")
        .ports(ports)
        .container("readinessProbe", json!({"tcpSocket": {"port": 8000}, "periodSeconds": 1}))
        .replicas(1);
    let [_, plain] = App::envoy("plain")
        .unlabelled()
        .spec("selector", json!({"app": "app"}))
        .objects(&space.name);
    space.add([app.intercepted().key("callers", "*")]).await;
    space.apply([plain]).await;
    let _rouse = space.run_intercepting(&[space], 4).await;
    space.kubectl("rollout status deployment/app").await;
    let (http, hop) =
        (space.until_routed("app").await, plain_hop(space.pod_address("app").await).start().await);
    let ways = [hop.address, http, SocketAddr::new(http.ip(), 81)];
    let [mut medians, mut added]: [[Samples; 3]; 2] = Default::default();
    for _ in 0..LATENCY_ROUNDS {
        let mut plain = None;
        for (index, way) in ways.into_iter().enumerate() {
            let median = one_client(way).await.0.median();
            medians[index].add(median);
            added[index].add(median - *plain.get_or_insert(median));
        }
    }
    println!(
        "\n| A call to an awake Service | Median (ms) | More than a plain hop (ms) |\n|---|---|---|"
    );
    for (index, name) in
        ["Through a plain Envoy", "Intercepted, as HTTP", "Intercepted, as TCP"].iter().enumerate()
    {
        println!(
            "| {name} | {} | {} |",
            medians[index].median_and_range(3),
            added[index].median_and_range(3)
        );
    }

    space.kubectl("scale deployment/app --replicas 3").await;
    space.kubectl("rollout status deployment/app").await;
    sleep(ms(2000)).await;
    println!("\n| One client's {REQUESTS} requests, over 3 pods | Each pod's share |\n|---|---|");
    for (name, address) in [
        ("At the Service's own address", space.service_address("plain", 80).await),
        ("Through Rouse", http),
    ] {
        let shares = one_client(address)
            .await
            .1
            .into_values()
            .map(|count| format!("{:.0}%", 100.0 * count as f64 / REQUESTS as f64));
        println!("| {name} | {} |", shares.collect::<Vec<_>>().join(", "));
    }
}

/// Sends twenty requests a second to each address while the work goes on, and says how many failed.
async fn failures_during(addresses: [SocketAddr; 3], work: impl Future<Output = ()>) -> String {
    let mut calls: [Vec<_>; 3] = Default::default();
    let load = async {
        loop {
            for (calls, address) in calls.iter_mut().zip(addresses) {
                calls.push(tokio::spawn(tokio::time::timeout(
                    ms(20_000),
                    Call::get(address, "/").try_send(),
                )));
            }
            sleep(ms(50)).await;
        }
    };
    tokio::select! { biased; () = load => {}, () = work => {} }
    let mut cells = Vec::new();
    for calls in calls {
        let results = futures_util::future::join_all(calls).await;
        let served =
            results.iter().filter(|one| matches!(one, Ok(Ok(Ok(Reply { status: 200, .. })))));
        cells.push(format!("{} of {}", results.len() - served.count(), results.len()));
    }
    cells.join(" | ")
}

async fn measure_rollouts(home: &Namespace) {
    let apps = home.neighbour().await;
    let chart = Chart::install(home, &apps).await;
    chart.follow("helm upgrade rouse deploy/helm/rouse --namespace rouse --reuse-values --set intercept.enabled=true --wait").await;
    let [_, plain] =
        App::new("plain").unlabelled().spec("selector", json!({"app": "app"})).objects(&apps.name);
    let app = App::new("app").probed_every(1).seconds("LINGER", 2).replicas(2);
    apps.add([app.intercepted().key("callers", "*")]).await;
    apps.apply([plain]).await;
    apps.kubectl("rollout status deployment/app").await;
    let (tcp, plain) = (apps.until_routed("app").await, apps.until_routed("plain").await);
    let addresses = [SocketAddr::new(plain.ip(), 80), SocketAddr::new(tcp.ip(), 80), tcp];
    println!(
        "\n| Failed requests in a rolling update of | Without Rouse | Intercepted, as HTTP | Intercepted, as TCP |\n|---|---|---|---|"
    );
    let workload = async {
        let old = apps.kubectl("get pods --output name").await.replace('\n', " ");
        apps.kubectl("rollout restart deployment/app").await;
        apps.kubectl(&format!("wait --for delete --timeout 90s {old}")).await;
    };
    println!("| The workload | {} |", failures_during(addresses, workload).await);
    for part in ["gateway", "coordinator"] {
        let (name, restart) =
            (format!("rouse-{part}"), "kubectl rollout restart --namespace rouse");
        let restart = format!("{restart} deployment/{name}");
        println!(
            "| The {part}s | {} |",
            failures_during(addresses, chart.roll(&name, &restart)).await
        );
    }
    home.kubectl("delete deployments --all --cascade=foreground --wait=false").await;
}

async fn measure_many(space: &Namespace, count: u16) {
    let port = json!([{"name": "http", "port": 80}]);
    space
        .add(
            (0..count)
                .map(|number| App::new(&format!("n{number}")).ports(port.clone()).intercepted()),
        )
        .await;
    // The cluster's own controllers are busy with the new objects for a while.
    let slices = async |manager: &str| {
        let own = format!(
            "get endpointslices -l endpointslice.kubernetes.io/managed-by={manager} --output name"
        );
        space.kubectl(&own).await.lines().count()
    };
    while slices("endpointslice-controller.k8s.io").await < count.into() {
        sleep(ms(2000)).await;
    }
    let started = Instant::now();
    let rouse = space.run_intercepting(&[space], 2 * count).await;
    while slices("rouse").await < count.into() {
        sleep(ms(200)).await;
    }
    let (first, first_calls) = (started.elapsed(), rouse.tap.calls.load(SeqCst));

    let (started, old) = (Instant::now(), rouse.run.child("coordinator"));
    rustix::process::kill_process(old, rustix::process::Signal::KILL).expect("it is ours");
    let last = format!("/actors/{}", space.actor(&format!("n{}", count - 1)));
    while rouse.run.child("coordinator") == old
        || Call::get(rouse.run.admin(), &last).try_send().await.is_err()
    {
        sleep(ms(10)).await;
    }
    let restart = started.elapsed();
    sleep(ms(10_000)).await;
    let calls = rouse.tap.calls.load(SeqCst) - first_calls;
    let [own, envoy] =
        ["coordinator", "envoy"].map(|name| resident_bytes(rouse.run.child(name)) as f64 / 1e6);
    println!(
        "| {count} | {:.1} | {first_calls} | {:.1} | {calls} | {own:.0} | {envoy:.0} |",
        first.as_secs_f64(),
        restart.as_secs_f64()
    );
}
