//! The Compose file at the top of the repository, on locally built base images.

use std::{net::SocketAddr, process::Command};

use anyhow::Result;
use rouse_demo::deployment::{Answer, Deployment, NODES};
use rouse_partition_tests::{REPOSITORY, docker, run, setting};

const PORT_VARIABLES: [&str; 5] =
    ["GATEWAY_PORT", "ENVOY_ADMIN_PORT", "STATUS_A_PORT", "STATUS_B_PORT", "PLATFORM_PORT"];

fn compose(arguments: &[&str]) -> Result<String> {
    run(Command::new(format!("{REPOSITORY}/.tools/bin/docker-compose"))
        .args(["--project-name", &setting("TEST_NAME")?])
        .args(["--file=compose.yaml", "--file=tests/partition/compose.test.yaml"])
        .args(arguments)
        .envs(PORT_VARIABLES.map(|name| (name, "0"))))
}

fn published(service: &str, port: &str) -> Result<SocketAddr> {
    let address: SocketAddr = compose(&["port", service, port])?.parse()?;
    assert!(address.ip().is_loopback(), "{service} is published on {address}");
    Ok(address)
}

#[tokio::test]
async fn killing_the_lease_holders_container_costs_no_request() -> Result<()> {
    let result = wake_then_kill_the_holder().await;
    if result.is_err() {
        eprintln!("{}", compose(&["logs", "--tail=30"])?);
    }
    compose(&["down", "--volumes"])?;
    result
}

async fn wake_then_kill_the_holder() -> Result<()> {
    compose(&["--profile=monitoring", "config", "--quiet"])?;
    compose(&["up", "--build", "--wait", "--wait-timeout=120"])?;
    for container in compose(&["ps", "--quiet"])?.lines() {
        assert_eq!(docker(&["inspect", "--format={{.Config.User}}", container])?, "65532:65532");
    }
    let demo = Deployment {
        gateway: published("envoy", "8080")?,
        envoy_admin: published("envoy", "9901")?,
        coordinator_admins: [published(NODES[0], "7401")?, published(NODES[1], "7401")?],
        platform: published("platform", "7500")?,
    };
    demo.until_healthy(NODES.len()).await?;

    let cold = demo.visit("alice", None).await?;
    assert_eq!(cold.json::<Answer>()?.actor, "demo/alice");
    assert!(cold.header("x-rouse-held-ms").is_some());

    let herd = demo.send_herd("slow-bob", 20);
    let holder = demo.until_held(&herd).await?;
    let status = compose(&["exec", "-T", NODES[1 - holder], "rouse", "status"])?;
    assert!(status.contains(NODES[holder]), "{status}");
    compose(&["kill", NODES[holder]])?;
    herd.all_served().await?;
    demo.takeover("slow-bob").await?;
    demo.send_herd("carol", 20).all_served().await
}
