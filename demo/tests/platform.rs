//! The platform keeps the backend API, which people read it to learn.

use std::{net::SocketAddr, process::Stdio};

use anyhow::{Context, Result};
use http::{Request, header::HOST};
use rouse_demo::{
    client::{self, Reply},
    deployment::{Answer, until},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    net::TcpStream,
    process::{Child, ChildStdout, Command},
};

struct Platform {
    address: SocketAddr,
    process: Child,
    log: Lines<BufReader<ChildStdout>>,
}

impl Platform {
    async fn start(idle_time: &str) -> Result<Self> {
        let mut process = Command::new(env!("CARGO_BIN_EXE_rouse-demo"))
            .args(["platform", "--listen=127.0.0.1:0", "--wake-time=0s", "--idle-time", idle_time])
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut log = BufReader::new(process.stdout.take().context("no output")?).lines();
        let greeting = log.next_line().await?.context("it exited")?;
        let address = greeting.split_once("http://").context("no address")?.1.parse()?;
        Ok(Self { address, process, log })
    }

    async fn resume(&self, actor: &str, token: &str) -> Result<Reply> {
        let call = json!({"actor": actor, "fencing_token": token});
        client::post(self.address, "/resume", &call).await
    }

    async fn wake_a(&self, token: &str) -> Result<SocketAddr> {
        let route: Value = self.resume("demo/a", token).await?.json()?;
        Ok(route["address"].as_str().context("no address")?.parse()?)
    }
}

async fn visit(address: SocketAddr, name: &str) -> Result<Reply> {
    let request = Request::get("/").header(HOST, format!("{name}.demo.localhost"));
    client::send(address, request.body(String::new())?).await
}

fn is_stale(reply: &Reply) -> bool {
    reply.status == 421 && reply.header("x-rouse-stale").is_some()
}

#[tokio::test]
async fn an_actor_does_not_act_on_another_actors_request() -> Result<()> {
    let platform = Platform::start("1m").await?;
    let address = platform.wake_a("1").await?;
    assert!(is_stale(&visit(address, "b").await?));
    assert_eq!(visit(address, "a").await?.json::<Answer>()?.count, 1);
    Ok(())
}

#[tokio::test]
async fn a_sleeping_actor_turns_cached_routes_away_and_keeps_its_count() -> Result<()> {
    let mut platform = Platform::start("2s").await?;
    let old_address = platform.wake_a("1").await?;
    assert_eq!(visit(old_address, "a").await?.json::<Answer>()?.count, 1);
    while !platform.log.next_line().await?.context("it exited")?.contains("fell asleep") {}

    assert!(is_stale(&visit(old_address, "a").await?));
    let new_address = platform.wake_a("2").await?;
    assert_eq!(visit(new_address, "a").await?.json::<Answer>()?.count, 2);
    Ok(())
}

#[tokio::test]
async fn resume_is_idempotent_and_refuses_bad_calls() -> Result<()> {
    let platform = Platform::start("1m").await?;
    assert_eq!(platform.wake_a("9").await?, platform.wake_a("10").await?);
    assert_eq!(platform.resume("demo/a", "9").await?.status, 409);
    assert_eq!(platform.resume("demo/a", "ten").await?.status, 400);
    assert_eq!(platform.resume("other/a", "11").await?.status, 404);
    Ok(())
}

#[tokio::test]
async fn actors_exit_when_the_platform_is_killed() -> Result<()> {
    let mut platform = Platform::start("5m").await?;
    let address = platform.wake_a("1").await?;
    platform.process.kill().await?;
    until("the actor is gone", async || Ok(TcpStream::connect(address).await.err().map(drop))).await
}
