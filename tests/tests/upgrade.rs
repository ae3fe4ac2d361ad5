//! The last release beside this build, as in a rolling upgrade and a rollback.

use std::{env, fs, path::PathBuf, process::Command};

use Build::{New, Old};
use rouse_proto::Reason;
use rouse_tests::{
    client::Call,
    envoy::Bootstrap,
    platform::{Platform, Reply},
    ports::Port,
    process::{Process, filter_module, rouse, run},
    replica::Replica,
    run::{Folder, Run, process_state},
    valkey::Valkey,
    wait::{ms, until},
};
use serde_json::Value;

const A: &str = "demo/a";
const B: &str = "demo/b";

#[derive(Clone, Copy, Debug)]
enum Build {
    Old,
    New,
}

fn released(file: &str) -> PathBuf {
    PathBuf::from(env::var_os("RELEASE").expect("`make test-upgrade` sets RELEASE")).join(file)
}

impl Build {
    fn rouse(self, subcommand: &str) -> Command {
        let mut old = Command::new(released("rouse"));
        old.arg(subcommand);
        match self {
            Old => old,
            New => rouse(subcommand),
        }
    }

    fn module(self) -> PathBuf {
        match self {
            Old => released("rouse_filter.wasm"),
            New => filter_module(),
        }
    }

    async fn output(self, words: &[&str]) -> String {
        let mut command = self.rouse(words[0]);
        command.args(&words[1..]);
        let finished = run(command).await;
        assert!(finished.succeeded, "{self:?} {words:?}: {}{}", finished.stdout, finished.stderr);
        finished.stdout
    }
}

#[tokio::test]
async fn filters_configs_and_coordinators_of_either_build_work_together() {
    for (config, filter, coordinator) in
        [(Old, Old, New), (Old, New, Old), (New, New, Old), (Old, New, New)]
    {
        println!("config {config:?}, filter {filter:?}, coordinator {coordinator:?}");
        let platform = Platform::start();
        let replica =
            Replica::start_as(coordinator.rouse("serve"), &["--backend", &platform.url()]).await;
        let (command, peers) = (config.rouse("envoy-config"), [replica.listen.address]);
        let bootstrap = Bootstrap::generate_with(
            command,
            &filter.module(),
            &peers,
            &["--no-wake-path=/healthz"],
        )
        .await;
        let envoy = bootstrap.start().await;
        platform.script(A, |script| script.route_ttl_ms = 60_000);

        envoy.get(A).path("/healthz").send().await.assert_refused(Reason::ActorAsleep);
        assert!(envoy.get(A).send().await.held().is_some());
        envoy.get(A).send().await.assert_served_by(A);
        envoy.until_stat("wasmcustom.rouse.filter.requests.cached", 1).await;
        platform.vacate(A);
        envoy.get(A).named("replayed").post("once").send().await.assert_served_by(A);
        assert_eq!(platform.acts.on("replayed"), [A]);
        envoy.until_stat("wasmcustom.rouse.filter.replays", 1).await;
        platform.on_resume(B, Reply::LOCKED);
        envoy
            .get(B)
            .hold(1000)
            .send()
            .await
            .assert_refused(Reason::ActorLocked)
            .assert_ended_at(1000);
    }
}

#[tokio::test]
async fn either_build_follows_and_takes_over_the_others_lease_under_the_released_acl() {
    for (first, second) in [(Old, New), (New, Old)] {
        let (platform, valkey) = (Platform::start(), Valkey::start(&[]).await);
        let url = valkey.add_user(&fs::read_to_string(released("security.md")).unwrap(), &[]).await;
        let flags = ["--backend", &platform.url(), "--valkey", &url, "--lease-ttl=10s"];
        let mut holder = Replica::start_as(first.rouse("serve"), &flags).await;
        let follower = Replica::start_as(second.rouse("serve"), &flags).await;
        second.output(&["doctor", "--valkey", &url]).await;

        for (actor, resumes) in [(A, 1), (B, 2)] {
            platform.on_resume(actor, Reply::LOCKED);
            let holding = holder.wake(actor, 30_000);
            platform.until_resumes(actor, 1).await;
            let following = follower.wake(actor, 30_000);
            let series = r#"rouse_resumes_under_way{role="follower",obstacle="actor_locked"}"#;
            follower.until_metric(series, 1).await;
            if resumes == 2 {
                holding.abort();
                holder.process.kill();
            }
            platform.on_resume(actor, Reply::Normal);
            assert!(format!("{:?}", following.await.unwrap()).starts_with("Route"));
            assert!(platform.resumes(actor).is_sorted_by(|a, b| a.token < b.token));
            let takeovers = follower.metric("rouse_lease_takeovers_total{how=\"presence\"}").await;
            assert_eq!(takeovers, f64::from(resumes - 1), "{first:?} then {second:?}");
        }
        assert_eq!(valkey.ask::<Vec<redis::Value>>(&["ACL", "LOG"]).await, []);
    }
}

#[tokio::test]
async fn either_builds_commands_work_with_the_others_coordinator() {
    let platform = Platform::start();
    for (server, client) in [(Old, New), (New, Old)] {
        let replica =
            Replica::start_as(server.rouse("serve"), &["--backend", &platform.url()]).await;
        let woke = client.output(&["wake", A, &format!("--coordinator={}", replica.listen)]).await;
        assert!(woke.contains(&platform.host(A).unwrap().address.to_string()));
        let status = client.output(&["status", &format!("--admin={}", replica.admin)]).await;
        assert!(status.contains("serving"), "{status}");
    }
}

#[tokio::test]
async fn either_build_keeps_to_the_others_sleep_records_under_the_released_acl() {
    let pair = async |first: Build, second: Build| {
        let (platform, valkey) = (Platform::start(), Valkey::start(&[]).await);
        platform.remove_list();
        platform.script_all(|script| (script.route_ttl_ms, script.stop_time) = (1000, ms(3000)));
        let url = valkey.add_user(&fs::read_to_string(released("security.md")).unwrap(), &[]).await;
        let flags = ["--backend", &platform.url(), "--valkey", &url, "--idle=2s"];
        let mut sleeper = Replica::start_as(first.rouse("serve"), &flags).await;
        let gateway_for = async |build: Build, replica: &Replica| {
            let (command, peers) = (build.rouse("envoy-config"), [replica.listen.address]);
            Bootstrap::generate_with(command, &build.module(), &peers, &[""; 0]).await.start().await
        };

        // The first build hears of a stream from the other's filter, and stops only the idle actor.
        let envoy = gateway_for(second, &sleeper).await;
        platform.run(B);
        let stream = envoy.get(B).path("/events/1000/100").start();
        envoy.get(A).send().await.assert_served_by(A);
        let successor =
            Replica::start_as(second.rouse("serve"), &[&flags[..4], &["--idle=1h"]].concat()).await;
        let other_envoy = gateway_for(first, &successor).await;
        until("the stop has begun", async || !platform.stops(A).is_empty()).await;
        assert!(!stream.is_finished() && platform.suspend_calls(B) == 0);

        // It dies in mid-stop. The other finds its mark, its record of the stream, and its history.
        sleeper.process.kill();
        other_envoy.get(A).send().await.assert_served_by(A);
        let admin = format!("--admin={}", successor.admin);
        let has_both =
            async || first.output(&["why", A, &admin]).await.matches("woke").count() == 2;
        until("the history has both wakes", has_both).await;
        assert_eq!(
            successor.admin(&format!("/actors/{B}")).send().await.json::<Value>()["state"],
            "awake"
        );
        drop(stream);
        first.output(&["sleep", B, &format!("--coordinator={}", successor.listen)]).await;
        assert!(platform.host(B).is_none());
        assert_eq!(valkey.ask::<Vec<redis::Value>>(&["ACL", "LOG"]).await, []);
    };
    tokio::join!(pair(Old, New), pair(New, Old));
}

#[tokio::test]
async fn either_build_takes_over_the_others_state_folder_with_its_programs() {
    for (first, second) in [(Old, New), (New, Old)] {
        let file =
            "defaults: { command: 'SERVER' }\nactors: { running: {}, paused: { sleep: pause } }";
        let (folder, listen) = (Folder::with(file), Port::free());
        let start = |build: Build, folder: &Folder| {
            let mut command = build.rouse("run");
            command.args(["--state-dir=state", &format!("--listen={listen}")]);
            Process::start(folder.as_typed_here(command))
        };
        let mut earlier = Run { process: start(first, &folder), listen: Port::free(), folder };
        earlier.until_serving(1).await;
        let get = |actor| Call::new(listen.address, &format!("{actor}.localhost")).send();
        for actor in ["running", "paused"] {
            get(actor).await.assert_served();
        }
        assert!(earlier.folder.finish(&["sleep", "paused"]).await.succeeded);
        // The release cannot thaw a cgroup, so a rollback must leave it no paused program.
        if matches!(second, Old) {
            get("paused").await.assert_served();
        }

        earlier.process.kill();
        earlier.process = start(second, &earlier.folder);
        let mut later = earlier;
        later.until_serving(1).await;
        for actor in ["running", "paused"] {
            get(actor).await.assert_served();
            assert_eq!(later.starts(actor).len(), 1, "{first:?} then {second:?}: {actor}");
        }
        later.process.terminate();
        assert!(later.process.exit().await.success());
        for actor in ["running", "paused"] {
            assert_eq!(process_state(later.starts(actor)[0]), None);
        }
    }
}
