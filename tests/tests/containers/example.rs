//! `examples/compose`, with Rouse in a container.

use rouse_tests::{
    client::Call,
    docker::{Project, docker},
    process::in_repository,
    wait::until,
};

use crate::try_compose;

async fn compose(project: &Project, words: &str) -> String {
    try_compose(project, &in_repository("examples/compose"), words).await.unwrap()
}

#[tokio::test]
async fn the_app_and_its_database_sleep_and_wake() {
    let project = Project::start().await;
    compose(&project, "up --build --detach").await;
    let gateway = compose(&project, "port rouse 8080").await.parse().unwrap();
    until("it serves", async || compose(&project, "logs rouse").await.contains("is serving")).await;
    for visit in 1..=2 {
        project.until_status("db-1", "exited").await;
        assert_eq!(project.inspect("app-1", "State.Status").await, "exited");
        let reply = Call::new(gateway, "app.localhost").send().await;
        assert_eq!(reply.text(), format!("Visit number {visit}\n"));
    }
    let listed = docker(&["exec", &project.container("rouse-1"), "rouse", "ls"]).await;
    assert!(listed.contains("db-1") && listed.contains("awake"), "{listed}");
    compose(&project, "down --volumes").await;
}
