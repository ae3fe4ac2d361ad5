use super::*;

#[test]
fn the_least_config_has_the_documented_defaults() {
    let config = parse_config(json!({})).unwrap();
    assert_eq!((config.hold(), config.max_hold.0), (15_000, 60_000));
    assert_eq!(config.host_pattern, ["{name}.{space}.localhost".parse().unwrap()]);
    assert!(config.replay.is_none());
}

#[test]
fn a_low_max_hold_caps_the_default_hold() {
    assert_eq!(served(admit(json!({"max_hold": "2s"}), &[HOST])).deadline, NOW + 2000);
}

#[test]
fn an_error_names_the_key_and_the_fix() {
    for (keys, words) in [
        (json!({"holds": "1s"}), ["holds", "expected one of"]),
        (json!({"hold": 15}), ["hold", "\"15s\""]),
        (json!({"hold": "15"}), ["hold", "\"15s\""]),
        (json!({"hold": "2m"}), ["hold", "raise max_hold"]),
        (json!({"max_hold": "0s"}), ["max_hold", "above zero"]),
        (json!({"routing": "dns"}), ["routing", "existing"]),
        (json!({"actor": "a/b/c"}), ["actor", "space/name"]),
        (json!({"actor_header": "x y"}), ["actor_header", "x-actor"]),
        (json!({"hosts": {"10.0.0.1": "a"}}), ["hosts", "DNS name"]),
        (json!({"hosts": {"A.test": "a", "a.test": "b"}}), ["hosts", "keep one"]),
        (json!({"host_pattern": "x.test"}), ["host_pattern", "{name}"]),
        (json!({"no_wake_paths": ["x"]}), ["no_wake_paths", "start with /"]),
        (json!({"coordinator": "rouse"}), ["coordinator", "{\"cluster\""]),
        (json!({"coordinator": {"cluster": ""}}), ["coordinator.cluster", "\"rouse\""]),
        (json!({"coordinator": {"cluster": "x".repeat(200)}}), ["coordinator", "shorten"]),
        (json!({"routing": "existing", "replay": {"listener": "outer"}}), ["replay", "remove"]),
    ] {
        let error = parse_config(keys).unwrap_err();
        assert!(words.iter().all(|word| error.contains(word)), "{words:?}: {error}");
    }
    assert!(wire::parse_config(b"{}").unwrap_err().contains("coordinator"));
    assert!(wire::parse_config(b" \n").unwrap_err().contains("empty"));
}

#[test]
fn a_byte_order_mark_is_no_error() {
    assert!(
        wire::parse_config(b"\xef\xbb\xbf{\"coordinator\": {\"cluster\": \"rouse\"}}\r\n").is_ok()
    );
}

#[test]
fn route_metadata_takes_booleans_or_their_names() {
    let read = |key: &str, value: &[u8]| RouteMetadata::read([(key.as_bytes(), value)].into_iter());
    assert_eq!(read("wake", &[0]).unwrap().wake, Some(false));
    assert!(!read("enabled", b"false").unwrap().enabled);
    assert_eq!(read("hold", b"250ms").unwrap().hold, Some(250));
    for (key, value) in [("wake", "no"), ("hold", "5"), ("actor", ""), ("actors", "a")] {
        assert!(read(key, value.as_bytes()).is_err(), "{key}");
    }
}
