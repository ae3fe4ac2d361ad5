//! Containers, on the real Docker daemon. `make test-containers` makes their images.

mod as_commands;
mod compose;
mod example;
mod guide;
mod hazards;
mod labels;
mod needs;
mod outside;
mod readiness;
mod sleep;
mod stops;

use std::path::Path;

use rouse_tests::{docker::Project, process::tool, run::Run};

/// Runs the real Compose in a folder, and returns what it prints, or its error.
async fn try_compose(project: &Project, folder: &Path, words: &str) -> Result<String, String> {
    let mut command = tokio::process::Command::from(tool("docker-compose"));
    command.current_dir(folder).args(["--project-name", &project.name]);
    command.args(words.split(' ')).envs([("GATEWAY_PORT", "0"), ("IDLE", "2s")]);
    let output = command.output().await.unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

async fn assert_answers(run: &Run, actor: &str, container: &str) {
    let reply = run.get(actor).send().await;
    assert_eq!(reply.text().trim(), container, "{reply:?}");
}

async fn until_noted(run: &Run, actor: &str, words: &str) {
    let is_noted = async || {
        let listed = run.folder.finish(&["ls"]).await.stdout;
        listed.lines().any(|line| line.starts_with(&format!("{actor} ")) && line.contains(words))
    };
    rouse_tests::wait::until(&format!("ls says of {actor}: {words}"), is_noted).await;
}
