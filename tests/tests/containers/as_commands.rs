//! A program whose command is `docker run` or `docker start`.

use rouse_tests::{
    docker::{Project, SERVE, setting},
    ports::Port,
    run::Run,
};

use crate::assert_answers;

#[tokio::test]
async fn its_first_request_is_served_and_its_stop_command_ends_the_container() {
    let project = Project::start().await;
    // The shell is the container's first process, and ignores the TERM that `docker run` passes on.
    let run = Run::start(&format!(
        "actors:
  a:
    command: >
      docker run --name {name} --network {} --workdir /tmp --env NAME=a
      --publish 127.0.0.1:${{port}}:80 {} sh -c 'sleep 2; {SERVE}'
    stop: docker stop --timeout 1 {name}
    stop_timeout: 60s",
        project.name,
        setting("PYTHON_IMAGE"),
        name = project.container("a"),
    ))
    .await;
    assert_answers(&run, "a", "a").await;
    run.command(&["sleep", "a"]).await;
    assert_eq!(project.inspect("a", "State.Status").await, "exited");
}

#[tokio::test]
async fn a_command_that_starts_its_server_elsewhere_and_exits_runs_until_its_stop_command() {
    let (project, port) = (Project::start().await, Port::free());
    project.create("a", &[&format!("--publish={port}:80")], SERVE).await;
    let (name, number) = (project.container("a"), port.number());
    let file = format!(
        "actors: {{ a: {{ command: docker start {name}, stop: docker stop {name}, port: {number} }} }}"
    );
    let run = Run::start(&file).await;
    for _ in 0..2 {
        assert_answers(&run, "a", "a").await;
        assert_answers(&run, "a", "a").await;
        run.command(&["sleep", "a"]).await;
        assert_eq!(project.inspect("a", "State.Status").await, "exited");
    }
    assert!(!run.process.log().contains("stopped by itself"));
}
