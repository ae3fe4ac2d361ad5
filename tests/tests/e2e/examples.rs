//! Each of `examples/`, with the real program.

use std::process::Stdio;

use futures_util::{SinkExt, StreamExt};
use rouse_proto::Reason;
use rouse_tests::{
    browser::Browser,
    ports::Port,
    process::{self, in_repository},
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
async fn a_running_cell_keeps_a_users_lab_awake_and_its_kernel_outlives_a_pause() {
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
    let mut execute = async |code: &str, awaited: &str| {
        let request = json!({
            "channel": "shell", "parent_header": {}, "metadata": {}, "content": {"code": code, "silent": false},
            "header": {"msg_id": awaited, "msg_type": "execute_request", "session": "s", "username": "", "version": "5.3"},
        });
        socket.send(Message::text(request.to_string())).await.unwrap();
        let mut next = async || timeout(PATIENCE, socket.next()).await.unwrap().unwrap().unwrap();
        while !next().await.to_string().contains(&format!(r#""msg_type": "{awaited}""#)) {}
    };
    let code = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.1)\nword = 'kept'";
    execute(code, "execute_input").await;

    run.process.logs(&["lab/ann: kept awake", "says so"]).await;
    run.folder.write("labs/ann/go", "");
    run.until_state("lab/ann", "asleep").await;
    execute("open('done', 'w').write(word)", "execute_result").await;
    assert_eq!(run.folder.read("labs/ann/done"), "kept");
}

#[tokio::test]
async fn a_terminal_in_a_browser_is_paused_and_wakes_at_the_next_keystroke() {
    let (run, browser) = (start("web-terminal").await, Browser::start().await);
    run.folder.write("login", "ann:s3cr3t\n");
    assert_eq!(run.get("terminal").send().await.status, 401);
    // With this renderer, the terminal's text is in the page.
    let url = run.url("terminal").replace("://", "://ann:s3cr3t@") + "?rendererType=dom";
    browser.open(&url).await;
    let has_prompt = "/[#$]/.test(document.querySelector('.xterm-rows')?.innerText)";
    until("it has a prompt", async || browser.evaluate(has_prompt).await == true).await;
    browser.type_line("word=kept; echo $word-$((6 * 7))").await;
    browser.until_shows("kept-42").await;

    run.until_state("terminal", "asleep").await;
    let wakes = run.wakes("terminal");
    browser.type_line("echo $word-$((7 * 7))").await;
    browser.until_shows("kept-49").await;
    until("the wake is logged", async || run.wakes("terminal") > wakes).await;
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

#[tokio::test]
async fn two_language_models_take_turns_in_one_slot() {
    let folder = Folder::of_example("llama-cpp").await;
    std::fs::create_dir(folder.path("models")).unwrap();
    let mut make = std::process::Command::new("python3");
    make.arg(in_repository("tests/fixtures/programs/tiny_model.py"))
        .args(["models/chat.gguf", "models/code.gguf"]);
    let made = process::run(folder.as_typed_here(make)).await;
    assert!(made.succeeded, "{}", made.stderr);
    let run = folder.run(&[]).await;
    let complete = async |model: &str| {
        let prompt = json!({"prompt": "Hello", "max_tokens": 4, "grammar": "root ::= [a-z]{9}"});
        let reply = run.get(model).path("/v1/completions").post(prompt.to_string()).send().await;
        reply.assert_served();
        let answer: Value = reply.json();
        assert_eq!(
            (&answer["model"], &answer["usage"]["completion_tokens"]),
            (&model.into(), &4.into())
        );
    };
    complete("chat").await;
    complete("code").await;
    run.get("chat").path("/health").send().await.assert_refused(Reason::ActorAsleep);
    tokio::join!(complete("chat"), complete("code"));
    let listed = run.command(&["ls"]).await;
    assert_eq!(listed.matches("asleep").count(), 1, "{listed}");
}

#[tokio::test]
async fn the_database_starts_and_is_migrated_before_its_app_and_keeps_its_data() {
    let (folder, port) = (Folder::of_example("migration").await, Port::free());
    folder.save(&folder.read("rouse.yaml").replace("15433", &port.number().to_string()));
    folder.write("secrets.env", "PGPASSWORD='s3cr3t $ign'\n");
    let run = folder.run_as_ordinary_user(&[]).await;
    for round in [0, 2] {
        for visit in [1, 2] {
            assert_eq!(
                run.get("app").send().await.text(),
                format!("Visit number {}\n", round + visit)
            );
        }
        for actor in ["app", "migrate", "db"] {
            run.command(&["sleep", actor]).await;
        }
    }
    assert_eq!(run.command(&["logs", "migrate"]).await.matches("CREATE TABLE").count(), 2);
    assert_eq!(
        run.command(&["logs", "db"]).await.matches("received fast shutdown request").count(),
        2
    );
    assert!(!run.process.log().contains("s3cr3t"));
}
