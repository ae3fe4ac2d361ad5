//! Connections that say nothing, or half of something, where descriptors are few.

use std::net::SocketAddr;

use rouse_tests::{
    client::Call,
    envoy::Bootstrap,
    platform::Platform,
    process::{filter_module, rouse_with_descriptors},
    replica::Replica,
    stack::envoy_for,
    wait::PATIENCE,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use crate::A;

async fn pile_up(address: SocketAddr, count: usize) -> Vec<TcpStream> {
    let mut connections = Vec::new();
    for start in ["", "GET / HTTP/1.1\r\nhost: a", "PRI * HT"].iter().cycle().take(count) {
        let mut tcp = TcpStream::connect(address).await.unwrap();
        // It may have been closed already.
        let _ = tcp.write_all(start.as_bytes()).await;
        connections.push(tcp);
    }
    connections
}

async fn assert_all_closed(connections: Vec<TcpStream>) {
    for mut tcp in connections {
        let _ = timeout(PATIENCE, tcp.read_to_end(&mut Vec::new())).await.expect("it is closed");
    }
}

#[tokio::test]
async fn on_a_coordinator_they_keep_out_no_probe_and_no_call_and_are_closed() {
    let platform = Platform::start();
    let replicas =
        [Replica::start_as(rouse_with_descriptors(1024, "serve"), &["--backend", &platform.url()])
            .await];
    let [replica] = &replicas;
    replica.process.logs(&["too few file descriptors", "lowered_to=512"]).await;
    let mut silent = pile_up(replica.admin.address, 1200).await;
    silent.extend(pile_up(replica.listen.address, 1200).await);

    let probe = replica.admin("/readyz").send().await;
    assert!(probe.status == 200 && probe.took.as_secs() < 4, "it waited for them: {probe:?}");
    envoy_for(&replicas, &[]).await.get(A).send().await.assert_served_by(A);
    assert_all_closed(silent).await;
}

#[tokio::test]
async fn on_the_gateway_they_keep_out_no_probe_and_are_closed() {
    let platform = Platform::start();
    let replica = Replica::start(&["--backend", &platform.url()]).await;
    let (command, peers) = (rouse_with_descriptors(1024, "envoy-config"), [replica.listen.address]);
    let envoy = Bootstrap::generate_with(command, &filter_module(), &peers, &[] as &[&str])
        .await
        .start()
        .await;
    let silent = pile_up(envoy.address, 1200).await;

    assert_eq!(Call::get(envoy.bootstrap.admin.address, "/ready").send().await.status, 200);
    assert_all_closed(silent).await;
    let turned_away =
        envoy.admin("/stats?filter=listener.127.*downstream_global_cx_overflow").await;
    assert!(turned_away.trim().ends_with(&format!(": {}", 1200 - 768)), "{turned_away}");
    envoy.get(A).send().await.assert_served_by(A);
}
