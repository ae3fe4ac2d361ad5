//! The manual's guide to containers.

use rouse_tests::{
    docker::{Project, setting},
    guide::Reader,
    ports::Port,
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
