//! Containers, on the real Docker daemon. `make test-containers` makes their images.

mod example;
mod hazards;
mod labels;
mod needs;
mod outside;
mod readiness;
mod sleep;

use rouse_tests::run::Run;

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
