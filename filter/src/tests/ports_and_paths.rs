use rouse_proto::{
    PathPattern, Reason,
    v1::{Mode, Route, wake_response::Outcome},
};

use super::{mock::Envoy, *};
use crate::path::NormalizedPath;

fn named(keys: &Value, host: &str, path: &str) -> String {
    match admit(keys.clone(), &[(":authority", host), (":path", path)]) {
        Admission::Serve(request) => request.endpoint().to_string(),
        other => format!("{other:?}"),
    }
}

#[test]
fn a_path_wins_over_hosts_and_the_first_host_pattern_over_the_rest() {
    let keys = json!({
        "path_pattern": "/s/{space}/{name}/",
        "hosts": {"shop.test": "demo/shop"},
        "host_pattern": ["{port}.{name}.{space}.test", "{name}.{space}.{port}.test", "{name}.{space}.test"],
    });
    let refused = format!("{:?}", Admission::Refuse(Reason::InvalidActor));
    for (host, path, expected) in [
        ("shop.test", "/s/x/a", "x/a"),
        ("shop.test", "/s/x/a?q=/../..", "x/a"),
        ("shop.test", "/s/x/a/b/../c%20d", "x/a"),
        ("shop.test", "/s/x", "demo/shop"),
        ("shop.test", "/s/x/", "demo/shop"),
        ("shop.test", "/ss/x/a", "demo/shop"),
        ("IDE.a.x.test", "/", "x/a:ide"),
        ("a.x.test", "/", "x/a"),
        ("shop.test", "/s/x/%61", &refused),
        ("shop.test", "/s/../a", &refused),
        ("shop.test", "/s/x/a;b", &refused),
        ("shop.test", "/s/x/a/../b", &refused),
        ("shop.test", "/s/x/a/b/%2e%2E/..;/c", &refused),
        ("shop.test", "/s/x/a/..%2fb", &refused),
        ("shop.test", "/s/x/a/b%2fc/../..", &refused),
        ("shop.test", "/s/x/a//..\\b", &refused),
    ] {
        assert_eq!(named(&keys, host, path), expected, "{host} {path}");
    }
}

#[test]
fn however_a_server_reads_an_admitted_path_it_stays_under_its_actor() {
    let pieces = ["/", "/", "..", ".", "%2e", "%2F", "%5c", "\\", "a", "b", ";", "?", "%"];
    let pattern: PathPattern = "/s/{name}".parse().unwrap();
    for_all(prop::collection::vec(prop::sample::select(pieces.to_vec()), 0..10), |pieces| {
        let target = format!("/s/a{}", pieces.concat());
        let Some(Ok((endpoint, rest))) = pattern.endpoint(target.as_bytes()) else { return };
        let own = format!("/s/{endpoint}");
        assert_eq!([own.as_bytes(), rest].concat(), target.as_bytes());
        let decoded = target.replace("%2F", "/");
        for read in [&target, &decoded, &decoded.replace("%5c", "/").replace('\\', "/")] {
            assert!(
                NormalizedPath::normalized(read.as_bytes())
                    .is_under(&NormalizedPath::normalized(own.as_bytes())),
                "{target}"
            );
        }
    });
    for_all(bytes(), |target| drop(pattern.endpoint(&[b"/s/", &target[..]].concat())));
}

#[test]
fn a_bad_path_pattern_is_named() {
    for bad in
        ["s/{name}", "/s", "/{name}/{name}", "/s-{name}", "//{name}", "/../{name}", "/{id}/{name}"]
    {
        assert!(
            parse_config(json!({"path_pattern": bad})).unwrap_err().starts_with("path_pattern"),
            "{bad}"
        );
    }
}

#[test]
fn no_wake_paths_match_what_follows_the_pattern() {
    let keys = json!({"path_pattern": "/s/{name}", "no_wake_paths": ["/healthz", "/s/"]});
    let mode = |path| served(admit(keys.clone(), &[HOST, (":path", path)])).mode;
    assert_eq!(
        ["/s/a/healthz", "/s/a/x", "/s/healthz", "/healthz"].map(mode),
        [Mode::NoWake, Mode::Wait, Mode::Wait, Mode::NoWake]
    );
}

#[test]
fn each_port_has_its_own_route() {
    let patterns = ["{port}.{name}.test", "{name}.test"];
    let mut envoy = Envoy::with(json!({"host_pattern": patterns, "replay": {"listener": "outer"}}));
    let route = |address: &str, port: &str| {
        Some(Outcome::Route(Route {
            address: address.into(),
            port: port.into(),
            valid_ms: 9000,
            ..Route::default()
        }))
    };
    envoy.request(&[(":authority", "a.test")]);
    envoy.answer(route("10.0.0.1:80", ""));
    envoy.request(&[(":authority", "ide.a.test")]);
    assert_eq!(envoy.answer(route("10.0.0.1:81", "ide")).message.port, "ide");
    for (host, address) in [("a.test", "10.0.0.1:80"), ("ide.a.test", "10.0.0.1:81")] {
        let id = envoy.request(&[(":authority", host)]);
        assert_eq!(envoy.stream(id).upstream.unwrap().0, address);
    }
}

#[test]
fn a_header_that_does_not_fit_the_context_is_left_out_whole() {
    let mut envoy = Envoy::with(json!({"pass_header": ["X-Large", "x-user", "x-absent"]}));
    envoy.request(&[HOST, ("x-large", &"x".repeat(4090)), ("x-user", "ann"), ("x-other", "no")]);
    let record = envoy.record();
    assert_eq!(record.calls[0].message.context, [("x-user".into(), "ann".into())].into());
    assert!(record.warnings[0].contains("4 KiB"));
}
