//! Each of `examples/`, with the real program.

use std::process::Stdio;

use futures_util::{SinkExt, StreamExt};
use rouse_proto::Reason;
use rouse_tests::{
    run::{Folder, Run, program_path},
    wait::{PATIENCE, until},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    process::Command,
    time::timeout,
};
use tokio_tungstenite::{client_async, tungstenite::Message};

async fn start(example: &str) -> Run {
    Folder::of_example(example).await.run(&["--idle=2s"]).await
}

#[tokio::test]
async fn the_static_site_sleeps_under_a_monitor() {
    let run = start("static-site").await;
    assert!(run.get("site").send().await.text().contains("asleep a moment ago"));
    until("it sleeps", async || {
        let health = run.get("site").path("/healthz").send().await;
        health.assert_served();
        health.header("x-rouse-reason") == "actor_asleep"
    })
    .await;
}

#[tokio::test]
async fn gunicorn_sleeps_and_wakes() {
    let run = start("gunicorn").await;
    for _ in 0..2 {
        let reply = run.get("web").post("a body").send().await;
        assert!(reply.held().is_some() && reply.text() == "Hello from gunicorn\n", "{reply:?}");
        run.until_state("web", "asleep").await;
    }
}

#[tokio::test]
async fn a_running_cell_keeps_a_users_lab_awake() {
    let run = start("jupyter").await;
    run.folder.write("labs/ann/.token", "for-ann\n");
    let api = |path| run.get("lab/ann").path(path).header("authorization", "token for-ann");
    api("/api/kernels").send().await.assert_refused(Reason::ActorAsleep);
    run.get("lab/bo")
        .header("sec-fetch-mode", "navigate")
        .send()
        .await
        .assert_refused(Reason::ActorNotFound);
    let load = async || api("/lab").header("sec-fetch-mode", "navigate").send().await.status == 200;
    until("the lab loads", load).await;
    assert_eq!(run.get("lab/ann").path("/api/kernels").send().await.status, 403);

    let kernel: Value = api("/api/kernels").post("{}").send().await.json();
    let url = format!(
        "{}api/kernels/{}/channels?token=for-ann",
        run.url("lab/ann"),
        kernel["id"].as_str().unwrap()
    );
    let tcp = TcpStream::connect(run.listen.address).await.unwrap();
    let (mut socket, _) = client_async(url.replace("http:", "ws:"), tcp).await.unwrap();
    let code = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.1)\nopen('done', 'w').close()";
    let execute = json!({
        "channel": "shell", "parent_header": {}, "metadata": {}, "content": {"code": code, "silent": false},
        "header": {"msg_id": "1", "msg_type": "execute_request", "session": "s", "username": "", "version": "5.3"},
    });
    socket.send(Message::text(execute.to_string())).await.unwrap();
    let mut next = async || timeout(PATIENCE, socket.next()).await.unwrap().unwrap().unwrap();
    while !next().await.to_string().contains("execute_input") {}
    drop(socket);

    run.process.logs(&["lab/ann: kept awake", "says so"]).await;
    run.folder.write("labs/ann/go", "");
    run.until_state("lab/ann", "asleep").await;
    assert!(run.folder.path("labs/ann/done").exists());
}

#[tokio::test]
async fn each_tenants_mcp_session_outlives_a_pause() {
    let run = start("mcp").await;
    let session = async |tenant: &str| {
        let mut client = Command::new("python3");
        client
            .args(["client.py", tenant, &run.listen.number().to_string()])
            .current_dir(run.folder.path(""));
        client
            .env("PATH", program_path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        let mut client = client.spawn().unwrap();
        let mut answers = BufReader::new(client.stdout.take().unwrap()).lines();
        for count in 1..=2 {
            client.stdin.as_mut().unwrap().write_all(b"\n").await.unwrap();
            let answer =
                timeout(2 * PATIENCE, answers.next_line()).await.unwrap().unwrap().unwrap();
            assert!(answer.contains(&format!("mcp/{tenant}: {count}")), "{answer}");
            run.until_state(&format!("mcp/{tenant}"), "asleep").await;
        }
    };
    tokio::join!(session("acme"), session("globex"));
}
