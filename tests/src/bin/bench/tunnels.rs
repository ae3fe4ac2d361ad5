//! What it costs to watch WebSockets and TCP connections, and to wake an actor through one.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    time::Duration,
};

use futures_util::{SinkExt, StreamExt, future::join_all, stream};
use rouse_tests::{
    client::{connect_http2, sum_samples},
    platform::Platform,
    ports::Port,
    process::{Process, raise_file_limit},
    replica::Replica,
    run::Folder,
    samples::Samples,
    stack::{Plan, Stack, envoy_for},
    wait::ms,
};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};
use tokio_tungstenite::tungstenite::Message;

use crate::{
    programs::time_request,
    tcp::{CHUNK, transfer},
};

const ROUNDS: usize = 21;
const HOSTS: [(&str, &str); 2] = [("Wasm", "--filter=wasm"), ("Native", "--filter=native")];
const QUIET_ACTORS: usize = 1000;
const QUIET_CONNECTIONS: usize = 10_000;
const QUIET_SPELL: Duration = Duration::from_secs(30);

/// A bulk transfer's connection.
#[derive(Clone, Copy)]
enum Carrier {
    Tcp,
    WebSocket { frame_bytes: usize },
}

pub async fn measure() {
    println!("\n| Bulk data | Unwatched (MB/s) | Watched (MB/s) | Share |\n|---|---|---|---|");
    for host in HOSTS {
        measure_bulk(host).await;
    }
    println!("\n| To a paused program (ms) | A request | A keystroke's echo |\n|---|---|---|");
    for host in HOSTS {
        measure_keystroke(host).await;
    }
    println!(
        "\n| 10,000 quiet WebSockets | Calls in 30 s | Envoy (% of a core) | Coordinator | Envoy with none | Coordinator with none |\n|---|---|---|---|---|---|"
    );
    for host in HOSTS {
        measure_quiet(host).await;
    }
}

async fn measure_bulk((host, filter): (&'static str, &str)) {
    let (platform, server) = (Platform::start(), TcpListener::bind("127.0.0.1:0").expect("a port"));
    platform.place("demo/bulk", server.local_addr().expect("its address"), true);
    let flags = ["--backend", &platform.url(), "--ready-check=none", "--idle=1h"];
    let replicas = [Replica::start(&[&flags[..], &["--quiet-connections=sleep"]].concat()).await];
    let mut gateways = Vec::new();
    for watch in [&[][..], &["--watch-tunnels"]] {
        let port = Port::free();
        let tcp = format!("--tcp={port}=demo/bulk");
        gateways.push((envoy_for(&replicas, &[&[filter, &tcp], watch].concat()).await, port));
    }
    let ways = [0, 1].map(|at| (gateways[at].0.address, gateways[at].1.address));
    let print_rows = move || {
        for (name, carrier) in [
            ("TCP", Carrier::Tcp),
            ("WebSocket, 32 kB frames", Carrier::WebSocket { frame_bytes: 1 << 15 }),
            ("WebSocket, 256 B frames", Carrier::WebSocket { frame_bytes: 1 << 8 }),
        ] {
            let ends = ways.map(|(http, tcp)| {
                let is_tcp = matches!(carrier, Carrier::Tcp);
                carrier.open(
                    TcpStream::connect(if is_tcp { tcp } else { http }).expect("Envoy"),
                    &server,
                )
            });
            // By then a review has told the filter to follow the data.
            std::thread::sleep(ms(2000));
            print_bulk(&format!("{host}, {name}"), carrier, &ends);
        }
    };
    spawn_blocking(print_rows).await.expect("every transfer ends");
}

/// Each round sends data to the actor and then from it. `ends` has the unwatched tunnel first.
fn print_bulk(name: &str, carrier: Carrier, ends: &[(TcpStream, TcpStream); 2]) {
    let (upload, download) = (carrier.chunk(true), carrier.chunk(false));
    let [mut unwatched, mut watched, mut share] = std::array::from_fn(|_| Samples::default());
    for _ in 0..ROUNDS {
        let rates = ends.each_ref().map(|(client, actor)| {
            2.0 / (1.0 / transfer(client, actor, &upload)
                + 1.0 / transfer(actor, client, &download))
        });
        unwatched.add(rates[0]);
        watched.add(rates[1]);
        share.add(rates[1] / rates[0]);
    }
    let share = share.median_and_range(2);
    println!("| {name} | {:.0} | {:.0} | {share} |", unwatched.median(), watched.median());
}

impl Carrier {
    /// Returns the client's end and the actor's, once any handshake is over.
    fn open(self, mut client: TcpStream, server: &TcpListener) -> (TcpStream, TcpStream) {
        if let Self::Tcp = self {
            return (client, server.accept().expect("it is passed on").0);
        }
        let upgrade = "connection: upgrade\r\nupgrade: websocket\r\n\r\n";
        let read_head = |tcp: &TcpStream| {
            BufReader::new(tcp).lines().find(|line| line.as_ref().is_ok_and(String::is_empty));
        };
        write!(client, "GET / HTTP/1.1\r\nhost: bulk.demo.localhost\r\n{upgrade}")
            .expect("it is sent");
        let mut actor = server.accept().expect("it is passed on").0;
        read_head(&actor);
        write!(actor, "HTTP/1.1 101 Switching Protocols\r\n{upgrade}").expect("it is sent");
        read_head(&client);
        (client, actor)
    }

    /// Returns a chunk of bytes, which for a WebSocket are whole binary frames.
    fn chunk(self, is_masked: bool) -> Vec<u8> {
        let Self::WebSocket { frame_bytes } = self else { return vec![1; CHUNK] };
        let (mask_bit, header_bytes) = if is_masked { (0x80, 8) } else { (0, 4) };
        let length = u16::try_from(frame_bytes - header_bytes).expect("a short frame");
        let mut frame = [[0x82, mask_bit | 126], length.to_be_bytes()].concat();
        frame.resize(frame_bytes, 1);
        frame.repeat(CHUNK / frame_bytes)
    }
}

async fn measure_keystroke((host, filter): (&str, &str)) {
    let keys =
        "command: 'exec python3 echo.py {name}', sleep: pause, quiet_connections: sleep, idle: 2s";
    let run = Folder::with(&format!("actors: {{ '{{name}}': {{ {keys} }} }}")).run(&[filter]).await;
    let open = async |round| {
        run.get(&format!("asked{round}")).send().await.assert_served();
        run.get(&format!("typed{round}")).websocket().open_websocket().await
    };
    let sockets = join_all((0..ROUNDS).map(open)).await;
    for actor in (0..ROUNDS).flat_map(|round| [format!("asked{round}"), format!("typed{round}")]) {
        run.until_paused(&actor).await;
    }
    let [mut requests, mut echoes] = std::array::from_fn(|_| Samples::default());
    for (round, mut socket) in sockets.into_iter().enumerate() {
        sleep(ms(50)).await;
        requests.add_millis(time_request(&run, &format!("asked{round}")).await);
        sleep(ms(50)).await;
        let typed = Instant::now();
        socket.send(Message::text("k")).await.expect("it is sent");
        assert_eq!(socket.next().await.and_then(Result::ok), Some(Message::text("k")));
        echoes.add_millis(typed.elapsed());
    }
    println!("| {host} | {} | {} |", requests.median_and_range(1), echoes.median_and_range(1));
}

/// The scripted platform's actors share one server, so their connections outlive their sleep.
async fn measure_quiet((host, filter): (&str, &str)) {
    raise_file_limit();
    let (serve, envoy) =
        (&["--idle=10s", "--quiet-connections=sleep"], &[filter, "--watch-tunnels"]);
    let stack = Plan { replicas: 1, serve, envoy, ..Plan::default() }.start().await;
    let [envoy_alone, coordinator_alone] = cpu_shares(&stack).await;
    let actor = |number| format!("quiet/n{}", number % QUIET_ACTORS);
    stack.platform.run_together((0..QUIET_ACTORS).map(actor));
    let http2 = connect_http2(stack.envoy.address).await;
    let open = |number| stack.get(&actor(number)).websocket().over(&http2).open_websocket();
    let _sockets: Vec<_> =
        stream::iter(0..QUIET_CONNECTIONS).map(open).buffered(64).collect().await;
    for number in 0..QUIET_ACTORS {
        stack.platform.until_asleep(&actor(number)).await;
    }
    sleep(ms(5000)).await;

    let stat = async |name| sum_samples(&stack.envoy.admin("/stats").await, name).expect("a count");
    let calls_before = stat("cluster.rouse.upstream_rq_total").await;
    let [envoy, coordinator] = cpu_shares(&stack).await;
    let calls = stat("cluster.rouse.upstream_rq_total").await - calls_before;
    println!(
        "| {host} | {calls} | {envoy:.2} | {coordinator:.2} | {envoy_alone:.2} | {coordinator_alone:.2} |"
    );
    assert_eq!(stat("http.clients.downstream_rq_active").await, QUIET_CONNECTIONS as f64);
}

/// Returns the percentage of a core that Envoy and the coordinator each take over the next spell.
async fn cpu_shares(stack: &Stack) -> [f64; 2] {
    let used = || [&stack.envoy.process, &stack.replicas[0].process].map(Process::cpu_time);
    let before = used();
    sleep(QUIET_SPELL).await;
    let after = used();
    [0, 1].map(|at| (after[at] - before[at]).div_duration_f64(QUIET_SPELL) * 100.0)
}
