//! Stops that would destroy something, and containers that must not be killed.

use rouse_tests::docker::{Project, SERVE, docker, setting};

use crate::{assert_answers, until_noted};

#[tokio::test]
async fn a_stop_that_would_empty_a_tmpfs_or_cut_off_a_neighbour_is_refused() {
    let project = Project::start().await;
    project.enable("data", &["--mount=type=tmpfs,target=/var/lib/data"], SERVE).await;
    project.enable("vpn", &[], SERVE).await;
    project.enable("scratch", &["--tmpfs=/run"], SERVE).await;
    project.enable("willing", &["--tmpfs=/data", "--label=rouse.sleep=stop"], SERVE).await;
    project.command("start", "vpn").await;
    let (name, network) =
        (project.container("guest"), format!("container:{}", project.container("vpn")));
    docker(&[
        "run",
        "--detach",
        "--name",
        &name,
        "--network",
        &network,
        &setting("PYTHON_IMAGE"),
        "sleep",
        "600",
    ])
    .await;
    let run = project.run("", &["--idle=2s"]).await;
    for name in ["data", "vpn", "scratch", "willing"] {
        assert_answers(&run, name, name).await;
    }
    for name in ["scratch", "willing"] {
        project.until_status(name, "exited").await;
    }
    for (name, cause) in [("data", "tmpfs at /var/lib/data"), ("vpn", "shares its namespace")] {
        until_noted(&run, name, cause).await;
        assert!(!run.folder.finish(&["sleep", "--force", name]).await.succeeded);
        assert_eq!(project.inspect(name, "State.Status").await, "running");
    }
    project.command("kill", "guest").await;
    project.until_status("vpn", "exited").await;
}

#[tokio::test]
async fn a_container_that_must_never_be_killed_is_waited_for_unless_rouse_is_told_otherwise() {
    let project = Project::start().await;
    // It takes longer to end than the usual limit of 10 s.
    let slow = format!("trap 'sleep 12; exit 0' INT; ({SERVE}) & wait");
    project.enable("patient", &["--stop-timeout=-1"], &slow).await;
    project.enable("limited", &["--stop-timeout=-1", "--label=rouse.stop_timeout=1s"], &slow).await;
    let run = project.run("", &[]).await;
    let exit_code = async |name| {
        assert_answers(&run, name, name).await;
        assert!(run.folder.finish(&["sleep", name]).await.succeeded);
        project.inspect(name, "State.ExitCode").await
    };
    assert_eq!(
        tokio::join!(exit_code("patient"), exit_code("limited")),
        ("0".into(), "137".into())
    );
}
