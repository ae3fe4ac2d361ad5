//! The manual's guide to containers, and what somebody who strays from it is told.

use rouse_tests::{
    docker::{Project, setting},
    guide::Reader,
    ports::Port,
    wait::until,
};

#[tokio::test]
async fn the_guide_to_containers_works() {
    let (project, listen) = (Project::start().await, Port::free());
    let guide = include_str!("../../../docs/docker.md")
        .replace("blog", &project.name)
        .replace("python:3.13-slim", &setting("PYTHON_IMAGE"))
        .replace("valkey/valkey:9.1", &setting("VALKEY_IMAGE"))
        .replace("docker compose", "docker-compose")
        .replace("idle: 10s", "idle: 2s")
        .replace(":8080", &format!(":{}", listen.number()))
        .replace("$ rouse run", &format!("$ rouse run --listen {listen}"));
    let mut reader = Reader::default();
    reader.follow(&guide).await;
    reader.follow("```console\n$ docker-compose down\n```").await;
}

#[tokio::test]
async fn an_empty_project_is_named_and_a_container_that_runs_is_never_called_asleep() {
    let project = Project::start().await;
    let run = project.run("", &[]).await;
    run.process.logs(&["no container", &project.name, "rouse.enabled=true"]).await;
    project.enable("deaf", &["--label", "rouse.port=81"], "sleep 600").await;
    project.command("start", "deaf").await;
    until("it is known to run", async || {
        let why = run.why("deaf").await;
        why["state"] == "waking"
            || why["note"].as_str().is_some_and(|note| note.contains("has been started"))
    })
    .await;
}
