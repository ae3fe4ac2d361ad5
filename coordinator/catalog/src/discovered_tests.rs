//! Labels with and without mistakes, merged into a file's directory.

use super::*;
use crate::{Settings, Source};

const FILE: &str = "
defaults: { idle: 5m }
actors:
  shop: { command: x, hosts: [shop.test, '*.shop.test'] }
  lab/{name}: { command: x, hosts: '{name}.labs.test' }
  rest: { command: x, hosts: '*' }";

fn found(actor: &str, labels: &[(&str, &str)]) -> Discovered {
    Discovered {
        actor: actor.parse().unwrap(),
        platform: Platform::Container(format!("id-of-{actor}")),
        prefix: "rouse.",
        labels: labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
        is_private: false,
        problem: None,
    }
}

fn discover(found: &[Discovered], allowed: &[&str]) -> Directory {
    discover_after(&Directory::default(), found, allowed)
}

fn discover_after(previous: &Directory, found: &[Discovered], allowed: &[&str]) -> Directory {
    let file = Settings::parse(Source::new(Path::new("rouse.yaml"), FILE.into()).unwrap()).unwrap();
    let allowed: Vec<_> = allowed.iter().map(|text| text.parse().unwrap()).collect();
    file.directory.with_discovered(found, &allowed, previous).0
}

fn spec(directory: &Directory, actor: &str) -> Arc<ActorSpec> {
    directory.spec(&actor.parse().unwrap()).unwrap().clone()
}

#[test]
fn a_bad_label_is_named_takes_nothing_from_another_and_opens_no_host() {
    let older = found("old", &[("hosts", " old.test , *.old.test,")]);
    for (key, value, cause) in [
        ("idle", "1s", "too short"),
        ("port", "http", "whole number"),
        ("sleep", "freeze", "`stop` or `pause`"),
        ("ready", "exec:touch x", "cannot run a command"),
        ("busy", "touch x", "cannot run a command"),
        ("busy", "http://other.test/busy", "http:/"),
        ("busy_if", "working", "it needs `busy`"),
        ("quiet_connections", "close", "keep_awake"),
        ("awake", "0 8 * * *", "JSON like"),
        ("awake", r#"[{"cron": "0 8 * * *", "for": "1h", "zone": "Berlin"}]"#, "Europe/Berlin"),
        ("passive", "/healthz", "as JSON"),
        ("passive", r#"[{"pth": "/"}]"#, "pth"),
        ("needs", "nobody", "no actor `nobody`"),
        ("needs", "new", "circle"),
        ("hosts", &"a.test,".repeat(3000), "16 KiB"),
        ("hosts", "http://x", "no scheme"),
        ("hosts", "free.test,*", "only the file"),
        ("hosts", "free.test,SHOP.test.", "`shop` has it"),
        ("hosts", "a.shop.test", "`shop` has it"),
        ("hosts", "*.a.shop.test", "`shop` has it"),
        ("hosts", "ann.labs.test", "`lab/{name}` has it"),
        ("hosts", "shop.localhost", "`shop` has it"),
        ("hosts", "younger.localhost", "`younger` has it"),
        ("hosts", "old.test", "`old` has it"),
        ("hosts", "www.old.test", "`old` has it"),
        ("hosts", "*.test", "`old` has it"),
        ("needs", "shop", "`shop` is the file's"),
        ("needs", "lab/ann", "`lab/ann` is the file's"),
    ] {
        let all =
            discover(&[older.clone(), found("new", &[(key, value)]), found("younger", &[])], &[]);
        let problem = spec(&all, "new").problem.clone().unwrap_or_default();
        assert!(
            problem.starts_with(&format!("rouse.{key}: ")) && problem.contains(cause),
            "{value:.40}: {problem}"
        );
        let hosts =
            ["www.old.test", "younger.localhost", "a.shop.test", "free.test", "new.localhost"];
        let free = if value.contains("free.test") { "new" } else { "rest" };
        let default = if key == "hosts" { "rest" } else { "new" };
        assert_eq!(
            hosts.map(|host| all.resolve(Some(host), None).actor),
            ["old", "younger", "shop", free, default],
            "{value:.40}"
        );
    }
}

#[test]
fn an_actor_that_fails_for_another_cause_keeps_its_hosts() {
    let claim = ("hosts", "mine.test");
    let all = discover(&[found("a", &[claim, ("idle", "soon")]), found("b", &[claim])], &[]);
    assert_eq!(all.resolve(Some("mine.test"), None).actor, "a");
    assert!(spec(&all, "a").problem.as_ref().unwrap().starts_with("rouse.idle"));
    let has_lost = |actor: &str| all.has_lost_a_claim(&actor.parse().unwrap());
    assert_eq!(["a", "b"].map(has_lost), [false, true]);
}

#[test]
fn a_bad_label_gives_way_to_its_last_good_value_and_the_others_still_count() {
    let good = discover(&[found("a", &[("hold", "7s"), ("hosts", "a.test")])], &[]);
    let slip = [found("a", &[("hold", "7"), ("hosts", "http://b.test"), ("idle", "1h")])];
    let after = discover_after(&discover_after(&good, &slip, &[]), &slip, &[]);
    let answer = after.resolve(Some("a.test"), None);
    assert_eq!((answer.actor.as_str(), answer.hold_ms), ("a", Some(7000)));
    assert_eq!(spec(&after, "a").own_idle(), Some(3_600_000.into()));
    assert!(spec(&after, "a").problem.is_some());

    let fresh = discover(&slip, &[]);
    assert_eq!(spec(&fresh, "a").for_filter().hold_ms, Some(60_000));
    assert_eq!(fresh.resolve(Some("a.elsewhere"), "a".parse().ok()).actor, "rest");
    assert_ne!(version(&fresh), version(&after));
}

#[test]
fn an_actor_that_is_refused_new_hosts_keeps_its_old_ones_from_a_waiting_rival() {
    let (owner, rival) =
        (found("a", &[("hosts", "mine.test")]), found("b", &[("hosts", "mine.test")]));
    let mut all = discover(&[owner, rival.clone()], &[]);
    for _ in 0..3 {
        all = discover_after(&all, &[rival.clone(), found("a", &[("hosts", "shop.test")])], &[]);
        assert_eq!(
            ["mine.test", "shop.test"].map(|host| all.resolve(Some(host), None).actor),
            ["a", "shop"]
        );
        assert!(["a", "b"].iter().all(|actor| spec(&all, actor).problem.is_some()));
    }
}

#[test]
fn a_host_that_the_gateways_pattern_gives_to_an_actor_stays_its_own() {
    let all = discover(&[found("s/a", &[("hosts", "*.s.test")]), found("s/b", &[])], &[]);
    for (name, actor) in [("b", "s/b"), ("c", "s/a")] {
        let guess = format!("s/{name}").parse().ok();
        assert_eq!(all.resolve(Some(&format!("{name}.s.test")), guess).actor, actor);
    }
}

#[test]
fn only_harmless_keys_are_read_and_the_file_keeps_its_names() {
    let labels = ["command", "stop", "container", "backend", "tcp", "waiting_page", "dir"]
        .map(|key| (key, "x"));
    let all = discover(&[found("a", &labels), found("shop", &[]), found("lab/ann", &[])], &[]);
    assert_eq!(spec(&all, "a"), spec(&discover(&[found("a", &[])], &[]), "a"));
    assert_eq!(spec(&all, "a").key(|keys| &keys.idle).unwrap().0, 300_000.into());
    assert!(spec(&all, "shop").command().is_some() && spec(&all, "lab/ann").command().is_some());
    assert_eq!(all.actor_in("id-of-shop"), None);
}

#[test]
fn allowed_hosts_keep_each_space_to_its_own() {
    for (host, is_allowed) in [
        ("red.apps.test", true),
        ("*.x.red.apps.test", true),
        ("a.red.localhost", true),
        ("x.blue.apps.test", false),
        ("tired.apps.test", false),
        ("*.apps.test", false),
    ] {
        let all = discover(&[found("red/a", &[("hosts", host)])], &["{space}.apps.test"]);
        assert_eq!(spec(&all, "red/a").problem.is_none(), is_allowed, "{host}");
    }
}

fn version(directory: &Directory) -> u64 {
    directory.resolve(None, None).version
}

#[test]
fn the_version_does_not_depend_on_the_order_in_which_actors_were_found() {
    let [a, b, slow] =
        [found("a", &[("hosts", "a.test")]), found("b", &[]), found("b", &[("hold", "9s")])];
    let versions = [[a.clone(), b.clone()], [b, a.clone()], [a, slow]]
        .map(|all| version(&discover(&all, &[])));
    assert!(versions[0] == versions[1] && versions[0] != versions[2]);
}
