//! The real `docker compose`, at work on a stack that has traffic.

use std::{cell::RefCell, collections::BTreeMap};

use rouse_proto::Reason;
use rouse_tests::{
    client::Reply,
    docker::{Project, docker, setting},
    run::{Folder, Run},
    wait::{ms, until},
};
use serde_json::Value;

use crate::{assert_answers, try_compose, until_noted};

/// Answers with the `RELEASE` of its image. It closes its port at TERM, and then lets the requests
/// that it has accepted end, so that any failure is Rouse's.
///
/// A connection that arrives between its last `accept` and the close is reset. So it closes the port
/// itself and does not leave that to its exit, and its timeouts fall between the test's requests.
const APP: &str = "import os, signal, socket
server = socket.create_server(('', 80))
server.settimeout(0.04)
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
while True:
    try:
        client, _ = server.accept()
    except TimeoutError:
        if not stops: continue
        server.close()
        break
    with client, client.makefile('rb') as lines:
        if any(line == b'\\r\\n' for line in lines):
            client.sendall(b'HTTP/1.1 200 OK\\r\\nconnection: close\\r\\n\\r\\n' + os.environ['RELEASE'].encode())
";

struct Stack {
    project: Project,
    folder: Folder,
    run: Run,
}

impl Stack {
    /// `services` is the body of the Compose file, in which `*app` stands for the app's keys.
    async fn start(services: &str) -> Self {
        let (project, folder) = (Project::start().await, Folder::default());
        folder.write("app.py", APP);
        folder.write(
            "compose.yaml",
            &format!(
                "x-app: &app
  image: ${{IMAGE}}
  command: [python3, /app.py]
  volumes: [./app.py:/app.py:ro]
  expose: [80]
services:
{services}"
            ),
        );
        let stack = Self { run: project.run("", &[]).await, project, folder };
        stack.release("1").await;
        stack.compose("up --detach").await;
        stack
    }

    /// Makes a new image, and has the Compose file name it.
    async fn release(&self, release: &str) {
        let (image, maker) =
            (self.project.container(&format!("r{release}")), self.project.container("maker"));
        docker(&[
            "create",
            "--name",
            &maker,
            "--env",
            &format!("RELEASE={release}"),
            &setting("PYTHON_IMAGE"),
            "sh",
        ])
        .await;
        docker(&["commit", &maker, &image]).await;
        docker(&["rm", &maker]).await;
        self.folder.write(".env", &format!("IMAGE={image}"));
    }

    async fn compose(&self, words: &str) -> String {
        try_compose(&self.project, &self.folder.path(""), words)
            .await
            .unwrap_or_else(|error| panic!("{words}: {error}"))
    }

    /// Runs Compose while requests come ten times a second, and returns their replies.
    async fn under_traffic(&self, words: &[&str]) -> Vec<Reply> {
        let sent = RefCell::new(Vec::new());
        let traffic = async {
            loop {
                sent.borrow_mut().push(self.run.get("app").start());
                tokio::time::sleep(ms(100)).await;
            }
        };
        let work = async {
            for words in words {
                self.compose(words).await;
            }
            // A request that was open when its container was paused waits for a later one to wake it.
            let sent_before = sent.borrow().len();
            until("more have been sent", async || sent.borrow().len() > sent_before + 3).await;
        };
        tokio::select! {
            () = work => {}
            () = traffic => {}
        }

        futures_util::future::try_join_all(sent.into_inner()).await.unwrap()
    }
}

#[tokio::test]
async fn up_restart_and_pause_fail_no_request_and_after_down_the_host_is_gone() {
    let stack = Stack::start(
        "  db: { <<: *app, labels: { rouse.enabled: true, rouse.hosts: '' } }
  app:
    <<: *app
    depends_on: [db]
    labels: { rouse.enabled: true, rouse.hosts: app.localhost, rouse.needs: db }",
    )
    .await;
    let (run, app) = (&stack.run, stack.project.container("app-1"));
    until("it is found", async || run.get("app").send().await.status == 200).await;
    stack.release("2").await;
    stack.under_traffic(&["up --detach"]).await.iter().for_each(Reply::assert_served);
    assert_answers(run, "app", "2").await;
    for words in ["restart", "pause"] {
        stack.under_traffic(&[words]).await.iter().for_each(Reply::assert_served);
        assert_answers(run, "app", "2").await;
    }

    run.command(&["sleep", &app]).await;
    stack.release("3").await;
    stack.under_traffic(&["up --detach"]).await.iter().for_each(Reply::assert_served);
    assert_answers(run, "app", "3").await;
    stack.under_traffic(&["down", "up --detach"]).await.iter().for_each(Reply::assert_served);

    for reply in stack.under_traffic(&["down"]).await {
        assert!([200, 404].contains(&reply.status), "{reply:?}");
    }
    until("its host is gone", async || {
        run.get("app").send().await.header("x-rouse-reason") == Reason::InvalidActor.name()
    })
    .await;
    assert_eq!(stack.compose("ps --all --quiet").await, "");
    run.process.logs(&[&app, "has been removed", "prune"]).await;
}

#[tokio::test]
async fn a_scaled_or_paused_service_is_served_and_ls_says_what_compose_will_find() {
    let stack = Stack::start(
        "  app: { <<: *app, labels: { rouse.enabled: true, rouse.name: app, rouse.sleep: pause } }",
    )
    .await;
    let run = &stack.run;
    until("it is found", async || run.get("app").send().await.status == 200).await;
    stack.under_traffic(&["up --detach --scale app=2"]).await.iter().for_each(Reply::assert_served);
    until_noted(run, &stack.project.container("app-2"), "scale it back to 1").await;
    stack.under_traffic(&["up --detach --scale app=1"]).await.iter().for_each(Reply::assert_served);

    run.command(&["sleep", "--force", "app"]).await;
    until_noted(run, "app", "docker compose unpause").await;
    assert!(!run.command(&["ls"]).await.contains("scale"));
    stack.compose("unpause").await;
    stack.compose("up --detach").await;
    assert_answers(run, "app", "1").await;
}

#[tokio::test]
async fn an_env_file_gives_a_program_the_variables_that_it_gives_a_container() {
    let folder = Folder::with(
        "actors: { a: { command: [python3, -c, 'import json, os; print(json.dumps(dict(os.environ)))'], ready: exit, env_file: [vars.env, more.env] } }",
    );
    folder
        .write("compose.yaml", "services: { a: { image: none, env_file: [vars.env, more.env] } }");
    folder.write("more.env", "\u{feff}V_PLAIN=later\r\nV_ACROSS=${V_SPACES}\r\n");
    folder.write(
        "vars.env",
        r#"# A comment
V_PLAIN=value
V_SPACES=  two words here  # A comment
V_HASH=a#b
export V_EXPORTED=1
V_AROUND = x
V_YAML: like yaml
V_EMPTY=
V_UNSET
V_EQUALS=a=b:c
V_SINGLE='$V_PLAIN \n "it\'s" # kept' # A comment
V_DOUBLE="$V_PLAIN\t\"a\"\n\\ \$V_PLAIN \q"
V_LINES="one
two"
V_BARE=a\nb it's "so"
V_DOLLARS=$$V_PLAIN $ 5$ $1
V_DEFAULTS=${V_NONE:-a b}|${V_EMPTY:-c}|${V_EMPTY-d}|${V_NONE-${V_PLAIN}}
V_OTHERS=${V_PLAIN:+e}|${V_EMPTY:+f}|${V_EMPTY+g}|${V_PLAIN:?h}|$V_NONE.
V_UNICODE=é ☃
"#,
    );
    let ours = |all: &Value| -> BTreeMap<_, _> {
        let set = all.as_object().unwrap().iter().filter(|(name, _)| name.starts_with("V_"));
        set.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.to_owned()))).collect()
    };
    let config =
        try_compose(&Project::start().await, &folder.path(""), "config --format=json").await;
    // Compose prints a file that it could read again, in which each dollar sign is doubled.
    let config: Value = serde_json::from_str(&config.unwrap().replace("$$", "$")).unwrap();
    let run = folder.run(&[]).await;
    run.command(&["wake", "a"]).await;
    let own: Value =
        serde_json::from_str(&run.until_printed(&["logs", "a"], &["}"]).await).unwrap();
    assert_eq!(ours(&own), ours(&config["services"]["a"]["environment"]));
    assert_eq!(ours(&own).len(), 17);
}
