use prost::Message;
use rouse_proto::v1::{Mode, PassiveRule, Refusal, ResolveResponse, wake_response::Outcome};

use super::{mock::Envoy, *};
use crate::{host::CoordinatorCluster, path::NormalizedPath};

fn gateway() -> Envoy {
    Envoy::with(json!({"directory": true}))
}

pub fn entry(version: u64, actor: &str) -> ResolveResponse {
    ResolveResponse { version, actor: actor.into(), ..ResolveResponse::default() }
}

#[track_caller]
pub fn resolve(envoy: &mut Envoy, answer: Option<ResolveResponse>) {
    let call = envoy.answer_at(0, answer.map(|answer| answer.encode_to_vec()));
    assert_eq!(call.method, "Resolve");
}

/// The actor and mode of the one call under way, which is then forgotten.
#[track_caller]
fn wake(envoy: &mut Envoy) -> (String, Mode) {
    let calls = std::mem::take(&mut envoy.record().calls);
    assert_eq!(calls.iter().map(|call| call.method).collect::<Vec<_>>(), ["Wake"]);
    (calls[0].message.actor.clone(), calls[0].message.mode())
}

fn visit(envoy: &mut Envoy, host: &str) -> u32 {
    envoy.request(&[(":authority", host)])
}

#[test]
fn one_answer_confirms_every_host_until_the_version_changes() {
    let mut envoy = gateway();
    for host in ["a", "b"] {
        visit(&mut envoy, host);
        resolve(&mut envoy, Some(entry(1, host)));
        assert_eq!(wake(&mut envoy).0, host);
    }
    for (version, b) in [(1, "b"), (2, "moved")] {
        envoy.pass(1000);
        visit(&mut envoy, "a");
        resolve(&mut envoy, Some(entry(version, "a")));
        wake(&mut envoy);
        visit(&mut envoy, "b");
        if version == 2 {
            resolve(&mut envoy, Some(entry(2, "moved")));
        }
        assert_eq!(wake(&mut envoy).0, b);
    }
}

#[test]
fn steady_traffic_never_waits_for_the_directory() {
    let mut envoy = gateway();
    visit(&mut envoy, "a");
    resolve(&mut envoy, Some(entry(1, "a")));
    let mut checks = 0;
    for _ in 0..40 {
        wake(&mut envoy);
        envoy.pass(100);
        if !envoy.record().calls.is_empty() {
            resolve(&mut envoy, Some(entry(1, "a")));
            checks += 1;
        }
        visit(&mut envoy, "a");
    }
    assert_eq!(checks, 8, "each 400 ms after the last was sent, at the next tick");
}

#[test]
fn answers_are_kept_while_no_coordinator_answers_and_a_new_host_waits_on_its_own_deadline() {
    let mut envoy = gateway();
    let first = visit(&mut envoy, "a");
    resolve(&mut envoy, Some(entry(1, "a")));
    wake(&mut envoy);
    envoy.end(first);
    envoy.pass(60_000);
    let second = visit(&mut envoy, "a");
    assert_eq!(envoy.record().calls[0].timeout, 250);
    resolve(&mut envoy, None);
    assert_eq!(wake(&mut envoy).0, "a");
    envoy.end(second);

    envoy.record().clusters_down = vec![CoordinatorCluster::Usual, CoordinatorCluster::Fallback];
    let new = envoy.request(&[(":authority", "b"), ("x-rouse-hold-ms", "3000")]);
    envoy.pass(2990);
    assert_eq!(envoy.stream(new).refusal, None);
    envoy.pass(10);
    assert_eq!(envoy.stream(new).refusal.unwrap(), "coordinator_unavailable");
}

#[test]
fn the_time_spent_asking_comes_out_of_the_actors_own_hold() {
    for (keys, hold) in [(json!({}), 60_000), (json!({"fit_max_hold": true}), 90_000)] {
        let mut keys = keys;
        keys["directory"] = json!(true);
        let mut envoy = Envoy::with(keys);
        visit(&mut envoy, "a");
        envoy.pass(100);
        resolve(&mut envoy, Some(ResolveResponse { hold_ms: Some(90_000), ..entry(1, "a") }));
        assert_eq!(envoy.record().calls[0].timeout, hold - 100);
    }
}

#[test]
fn a_client_that_allows_no_time_does_not_make_old_answers_good() {
    let mut envoy = gateway();
    visit(&mut envoy, "a");
    resolve(&mut envoy, Some(entry(1, "a")));
    wake(&mut envoy);
    envoy.pass(2000);
    envoy.record().calls.clear();
    envoy.request(&[
        (":authority", "other"),
        ("grpc-timeout", "30m"),
        ("content-type", "application/grpc"),
    ]);
    envoy.pass(30);
    resolve(&mut envoy, None);
    envoy.record().calls.clear();
    visit(&mut envoy, "a");
    resolve(&mut envoy, Some(entry(2, "b")));
    assert_eq!(wake(&mut envoy).0, "b");
}

#[test]
fn all_of_a_passive_rule_must_match_and_only_page_loads_wake_on_navigation() {
    let rule = PassiveRule::default;
    let passive = vec![
        PassiveRule { method: "GET".into(), path: "/healthz".into(), ..rule() },
        PassiveRule { prefix: "/static/".into(), ..rule() },
        PassiveRule { header: "user-agent".into(), contains: "bot".into(), ..rule() },
    ];
    let mut envoy = gateway();
    visit(&mut envoy, "a");
    let answer = ResolveResponse { passive, wakes_only_on_navigation: true, ..entry(1, "a") };
    resolve(&mut envoy, Some(answer));
    wake(&mut envoy);
    let (plain, navigate) = (("accept", "*/*"), ("sec-fetch-mode", "navigate"));
    for (method, path, header, mode) in [
        ("GET", "/healthz?full", navigate, Mode::NoWake),
        ("GET", "//x/../%68ealthz", plain, Mode::NoWake),
        ("HEAD", "/healthz", plain, Mode::IfAwake),
        ("GET", "/healthz/", plain, Mode::IfAwake),
        ("GET", "/static", plain, Mode::NoWake),
        ("GET", "/statically", plain, Mode::IfAwake),
        ("GET", "/static/%2e%2E/admin", navigate, Mode::Wait),
        ("GET", "/static%2Fa", plain, Mode::IfAwake),
        ("GET", "/", ("user-agent", "A GoogleBOT/2"), Mode::NoWake),
        ("GET", "/", ("accept", "text/html,*/*"), Mode::Wait),
        ("DELETE", "/", navigate, Mode::IfAwake),
    ] {
        envoy.request(&[(":authority", "a"), (":method", method), (":path", path), header]);
        assert_eq!(wake(&mut envoy).1, mode, "{method} {path}");
    }
}

#[test]
fn no_spelling_of_a_path_changes_what_it_is_under() {
    let words = || prop::collection::vec(prop::sample::select(&["a", "ab", "b"][..]), 0..4);
    let detours =
        prop::collection::vec(prop::sample::select(&["/", "//", "/./", "/x/%2E./"][..]), 4);
    for_all((words(), words(), detours, any::<bool>()), |(path, prefix, detours, escapes)| {
        let spelled: String = path.iter().zip(detours).flat_map(|(word, by)| [by, word]).collect();
        let spelled = if escapes { spelled.replace('a', "%61") } else { spelled };
        let read = |text: &str| NormalizedPath::normalized(text.as_bytes());
        let plain = |words: &[&str]| read(&format!("/{}", words.join("/")));
        assert_eq!(read(&format!("/{spelled}?/b/..")), plain(&path));
        assert_eq!(read(&spelled).is_under(&plain(&prefix)), path.starts_with(&prefix));
    });
}

#[test]
fn a_request_whose_actor_was_renamed_is_admitted_once_more_within_its_own_hold() {
    let moved = || {
        let refusal =
            Refusal { reason: "actor_not_found".into(), has_moved: true, ..Refusal::default() };
        Some(Outcome::Refusal(refusal))
    };
    let mut envoy = gateway();
    let stream = envoy.request(&[(":authority", "a"), ("x-rouse-hold-ms", "3000")]);
    resolve(&mut envoy, Some(entry(1, "old")));
    envoy.pass(300);
    assert_eq!(envoy.answer(moved()).message.actor, "old");
    resolve(&mut envoy, Some(entry(2, "new")));
    assert_eq!(envoy.record().calls[0].timeout, 2700);
    assert_eq!(envoy.answer(moved()).message.actor, "new");
    assert_eq!(envoy.stream(stream).refusal.unwrap(), "actor_not_found");
}
