//! What the last release stored and promised, from fixtures that it wrote. Their README says how.

use std::{collections::BTreeMap, fs};

use regex::Regex;
use rouse_core::history::unix_millis;
use rouse_proto::Reason;
use rouse_tests::{
    envoy::Bootstrap,
    platform::{Platform, Reply},
    ports::Port,
    process::{Process, filter_module, in_repository, rouse, run},
    replica::Replica,
    run::{Folder, Run, kill, until_ended},
    valkey::Valkey,
    wait::until,
};
use serde_json::Value;

use crate::{A, B, C};

fn fixture(name: &str) -> String {
    fs::read_to_string(in_repository("tests/fixtures/release").join(name)).unwrap()
}

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[tokio::test]
async fn its_leases_records_and_history_are_followed_under_its_acl() {
    let (platform, valkey) = (Platform::start(), Valkey::start(&[]).await);
    let stored: BTreeMap<String, String> = serde_json::from_str(&fixture("valkey.json")).unwrap();
    // History is shown for only a day, so its entries are dated now.
    let (date, now) =
        (Regex::new(r#""at_ms":\d+"#).unwrap(), format!(r#""at_ms":{}"#, unix_millis()));
    for (key, value) in &stored {
        valkey.ask::<()>(&["SET", key, &date.replace_all(value, &now), "PX", "600000"]).await;
    }
    platform.remove_list();
    platform.run(A);
    platform.run(B);

    let url = valkey.add_user(&fixture("acl.txt"), &[]).await;
    let flags = ["--backend", &platform.url(), "--valkey", &url, "--idle=never"];
    let replica = Replica::start(&flags).await;
    let shown =
        async |actor| replica.admin(&format!("/actors/{actor}")).send().await.json::<Value>();
    for (actor, state) in [(A, "stopping"), (B, "awake"), (C, "waking")] {
        assert_eq!(shown(actor).await["state"], state, "{actor}");
    }
    let woke = &shown(B).await["history"][0];
    assert_eq!(
        [&woke["what"], &woke["node"], &woke["trigger"]],
        ["woke", "released", "rouse wake"]
    );

    // A request follows the released holder's lease, and takes over when that holder lets go.
    let held = replica.wake(C, 30_000);
    replica
        .until_metric(r#"rouse_resumes_under_way{role="follower",obstacle="actor_locked"}"#, 1)
        .await;
    for actor in [A, C] {
        valkey.ask::<()>(&["DEL", &format!("rouse:v1:{{{actor}}}:lease")]).await;
        valkey.ask::<()>(&["SPUBLISH", &format!("rouse:v1:{{{actor}}}:notices"), "released"]).await;
    }
    assert!(format!("{:?}", held.await.unwrap()).starts_with("Route"));
    // The mark of a stop outlives its lease, so the actor is resumed although it seems to run.
    assert!(format!("{:?}", replica.wake(A, 30_000).await.unwrap()).starts_with("Route"));
    assert_eq!(platform.resumes(A).len(), 1);
    assert_eq!(valkey.ask::<Vec<redis::Value>>(&["ACL", "LOG"]).await, []);
}

#[tokio::test]
async fn this_build_writes_every_field_of_its_leases_and_records() {
    let (platform, valkey) = (Platform::start(), Valkey::start(&[]).await);
    let replica =
        Replica::start(&["--backend", &platform.url(), "--valkey", &valkey.url(), "--idle=1h"])
            .await;
    platform.on_resume(C, Reply::LOCKED);
    let _held = replica.wake(C, 30_000);
    replica.wake(B, 30_000).await.unwrap();
    platform.until_resumes(C, 2).await;
    until("the history is stored", async || {
        valkey.ask(&["EXISTS", "rouse:v1:{demo/b}:history"]).await
    })
    .await;
    let released = json(&fixture("valkey.json"));
    for (key, text) in released.as_object().unwrap().iter().filter(|(key, _)| !key.contains(A)) {
        let own = json(&valkey.ask::<String>(&["GET", key]).await);
        for (field, value) in json(text.as_str().unwrap()).as_object().unwrap() {
            let is_alike = value.is_string() == own[field].is_string()
                && value.is_number() == own[field].is_number();
            assert!(
                is_alike || field == "trigger",
                "{key}: {field} is {}, and was {value}",
                own[field]
            );
        }
    }
}

#[tokio::test]
async fn programs_are_adopted_from_its_state_folder() {
    let run = Run::start(&fixture("state/rouse.yaml")).await;
    let keeper = |actor| run.folder.pids(&format!("state/actors/@{actor}/keeper.pid"));
    for actor in ["running", "paused"] {
        run.get(actor).send().await.assert_served();
    }
    assert!(run.folder.finish(&["sleep", "--force", "paused"]).await.succeeded);
    for actor in ["running", "paused"] {
        let (path, released) =
            (format!("state/actors/@{actor}/state.json"), fixture(&format!("state/{actor}.json")));
        let own = run.folder.read(&path);
        let released =
            released.replace(&json(&released)["port"].to_string(), &json(&own)["port"].to_string());
        assert_eq!(
            json(&own),
            json(&released),
            "the last release can adopt what this build writes"
        );
        run.folder.write(&path, &released);
    }
    let fields =
        |text: String| json(&text).as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    assert_eq!(fields(run.folder.read("state/run.json")), fields(fixture("state/run.json")));

    let (before, coordinator) = (["running", "paused"].map(keeper), run.child("coordinator"));
    kill(coordinator);
    until_ended(coordinator).await;
    for actor in ["running", "paused"] {
        run.get(actor).send().await.assert_served();
    }
    assert_eq!(["running", "paused"].map(keeper), before);
}

#[tokio::test]
async fn a_command_lines_state_folder_keeps_its_name() {
    let (folder, listen) = (Folder::default(), format!("--listen={}", Port::free()));
    let mut command =
        folder.rouse(&["run", &listen, "--", "python3", "-m", "http.server", "{port}"]);
    command.current_dir("/tmp");
    let mut process = Process::start(command);
    process.logs(&["Rouse is serving"]).await;
    let has_its_name = folder.path("home/.local/state/rouse/a14569eaebbd7563/run.json").exists();
    process.terminate();
    assert!(process.exit().await.success() && has_its_name);
}

#[tokio::test]
async fn its_envoy_config_serves_with_this_filter_and_no_metric_is_gone() {
    let platform = Platform::start();
    let (replica, empty) =
        (Replica::start(&["--backend", &platform.url()]).await, Bootstrap::empty());
    let yaml = fixture("envoy.yaml")
        .replace("value: 8080", &format!("value: {}", empty.listen.number()))
        .replace("value: 9901", &format!("value: {}", empty.admin.number()))
        .replace("value: 7400", &format!("value: {}", replica.listen.number()))
        .replace("/rouse_filter.wasm", &filter_module().to_string_lossy());
    let envoy = Bootstrap { yaml, ..empty }.start().await;
    platform.script(A, |script| script.route_ttl_ms = 60_000);
    envoy.get(A).path("/healthz").send().await.assert_refused(Reason::ActorAsleep);
    assert!(envoy.get(A).send().await.held().is_some());
    platform.vacate(A);
    envoy.get(A).post("once").send().await.assert_served_by(A);
    envoy.until_stat("wasmcustom.rouse.filter.replays", 1).await;

    let metrics = replica.admin("/metrics").send().await.text();
    for series in fixture("metrics.txt").lines() {
        assert!(metrics.contains(&format!("\n{series} ")), "{series}");
    }
}

#[tokio::test]
async fn each_of_its_flags_defaults_variables_and_make_targets_is_still_there() {
    let part = Regex::new(r"(?m)^\s+(?:-\w, )?(--[\w-]+)|\[(?:default|env): [^\]]*\]").unwrap();
    let mut lines = Vec::new();
    for name in ["serve", "envoy-config", "run", "status", "wake", "sleep", "doctor"] {
        let (mut command, mut flag) = (rouse(name), String::new());
        command.arg("--help").env_clear();
        for found in part.captures_iter(&run(command).await.stdout) {
            flag = found.get(1).map_or(flag, |own| own.as_str().into());
            let detail = if found.get(1).is_some() { "" } else { &found[0] };
            lines.push(format!("{name} {flag} {detail}").trim_end().to_owned());
        }
    }
    for line in fixture("flags.txt").lines() {
        assert!(lines.iter().any(|own| own == line), "{line}");
    }
    let makefile = fs::read_to_string(in_repository("Makefile")).unwrap();
    for target in fixture("make-targets.txt").lines() {
        assert!(makefile.contains(&format!("\n{target}")), "{target}");
    }
}
