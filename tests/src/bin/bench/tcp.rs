//! Bulk transfer through `--tcp`, beside a plain `tcp_proxy` in the same Envoy.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
    time::Instant,
};

use rouse_tests::{
    envoy::socket, platform::Platform, ports::Port, replica::Replica, samples::Samples,
    stack::bootstrap_for,
};
use serde_json::json;
use tokio::task::spawn_blocking;

use crate::variants::cluster;

const ROUNDS: usize = 15;
pub const CHUNK: usize = 1 << 20;
const CHUNKS: usize = 256;

pub async fn measure() {
    let (platform, server) = (Platform::start(), TcpListener::bind("127.0.0.1:0").expect("a port"));
    let actor = server.local_addr().expect("its address");
    platform.place("bulk", actor, true);
    let replica = Replica::start(&["--backend", &platform.url(), "--ready-check=none"]).await;
    let (plain, rouse) = (Port::free(), Port::free());
    let bootstrap =
        bootstrap_for(std::slice::from_ref(&replica), &[&format!("--tcp={rouse}=bulk")]).await;
    let bootstrap = bootstrap.edit(|config| {
        let kind = "type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy";
        let proxy = json!({"name": "tcp", "typed_config": {"@type": kind, "stat_prefix": "plain", "cluster": "plain"}});
        let listener = json!({"address": socket(plain.address), "filter_chains": [{"filters": [proxy]}]});
        for (list, item) in [("listeners", listener), ("clusters", cluster("plain", actor, 1))] {
            config["static_resources"][list].as_array_mut().expect("a list").push(item);
        }
    });
    let _envoy = bootstrap.start().await;
    let ways = [plain.address, rouse.address];
    spawn_blocking(move || print_table(&server, ways)).await.expect("every transfer ends");
}

fn print_table(server: &TcpListener, ways: [SocketAddr; 2]) {
    println!(
        "\n| Bulk TCP | Plain `tcp_proxy` (MB/s) | `--tcp` (MB/s) | Share |\n|---|---|---|---|"
    );
    for (name, is_upload) in [("To the actor", true), ("From it", false)] {
        let [mut plain, mut rouse, mut share] = std::array::from_fn(|_| Samples::default());
        for _ in 0..ROUNDS {
            let rates = ways.map(|way| {
                let client = TcpStream::connect(way).expect("a connection");
                let actor = server.accept().expect("it is passed on").0;
                let (from, to) = if is_upload { (client, actor) } else { (actor, client) };
                transfer(&from, &to, &vec![1; CHUNK])
            });
            plain.add(rates[0]);
            rouse.add(rates[1]);
            share.add(rates[1] / rates[0]);
        }
        println!(
            "| {name} | {:.0} | {:.0} | {} |",
            plain.median(),
            rouse.median(),
            share.median_and_range(2)
        );
    }
}

/// Sends a chunk many times over, and returns the rate in MB a second.
pub fn transfer(mut from: &TcpStream, mut to: &TcpStream, chunk: &[u8]) -> f64 {
    let (mut received, started) = (vec![0; CHUNK], Instant::now());
    thread::scope(|scope| {
        scope.spawn(|| (0..CHUNKS).for_each(|_| from.write_all(chunk).expect("it is sent")));
        (0..CHUNKS).for_each(|_| to.read_exact(&mut received).expect("it arrives"));
    });
    (CHUNK * CHUNKS) as f64 / 1e6 / started.elapsed().as_secs_f64()
}
