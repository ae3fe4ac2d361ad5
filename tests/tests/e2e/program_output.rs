//! `rouse logs`, for programs.

use std::{fs, os::unix::fs::MetadataExt};

use rouse_tests::{
    client::Call,
    process::Process,
    run::{Run, kill},
    wait::until,
};

#[tokio::test]
async fn logs_outlast_sleeps_and_crashes_and_cannot_drive_the_terminal() {
    let run = Run::start(
        r"actors:
  a:
    command: |
      printf 'one\033[31m red\033]0;title\007\r\n\033]52;never ended\ntwo\t\302\233x\377\b\n'
      exec python3 server.py a
  quiet: { command: 'SERVER' }",
    )
    .await;
    assert_eq!(run.command(&["logs", "quiet"]).await, "");
    let follower = Process::start(run.folder.rouse(&["logs", "a", "-f"]));
    run.command(&["wake", "a"]).await;
    let shown = run.until_printed(&["logs", "a"], &["two"]).await;
    assert_eq!(shown, "one red\n\ntwo\t x\u{fffd}\n");
    assert!(
        run.command(&["logs", "a", "--raw"])
            .await
            .starts_with("one\x1b[31m red\x1b]0;title\x07\r\n")
    );

    run.command(&["restart", "a"]).await;
    kill(run.child("coordinator"));
    run.get("a").path("/last").send().await.assert_served();
    follower.logs(&["/last"]).await;
    assert_eq!(follower.log(), run.command(&["logs", "a"]).await);
    assert_eq!(follower.log().matches("one red").count(), 2);
    run.command(&["sleep", "--force", "a"]).await;
    let last = run.command(&["logs", "a", "-n", "1"]).await;
    assert!(last.lines().count() == 1 && last.contains("/last"), "{last}");

    assert!(run.folder.finish(&["logs", "nobody"]).await.stderr.contains("no such actor"));
    assert_eq!(Call::new(run.admin(), "rebound.example").path("/logs/a").send().await.status, 403);
    assert_eq!(run.as_operator("/logs/a?lines=some").send().await.status, 400);
}

#[tokio::test]
async fn a_program_that_writes_without_end_has_two_small_private_files() {
    let run = Run::start(
        "coordinator: { log_level: warn }
actors: { a: { command: 'seq -f %0190.0f 40000; touch done; exec yes', ready: none } }",
    )
    .await;
    let follower = Process::start(run.folder.rouse(&["logs", "a", "--follow"]));
    run.command(&["wake", "a"]).await;
    until("it has written 7 MB", async || run.folder.path("done").exists()).await;
    follower.logs(&["040000"]).await;
    run.command(&["sleep", "a"]).await;
    let files: Vec<_> = fs::read_dir(run.folder.path("state/logs")).unwrap().flatten().collect();
    assert_eq!(files.len(), 2);
    for file in files.iter().map(|entry| entry.metadata().unwrap()) {
        assert!(file.len() <= 1 << 20 && file.mode() & 0o777 == 0o600);
    }
}
