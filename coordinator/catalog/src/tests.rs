use std::collections::BTreeMap;

use super::*;

pub fn parse(text: &str) -> anyhow::Result<Settings> {
    Settings::parse(Source::new(Path::new("rouse.yaml"), text.into())?)
}

fn actor_at(settings: &Settings, host: &str, guess: Option<&str>) -> String {
    settings.directory.resolve(Some(host), guess.map(|guess| guess.parse().unwrap())).actor
}

#[test]
fn a_mistake_gives_its_line_its_keys_and_a_fix() {
    let mut wrong = Vec::new();
    for (key, expected) in [
        ("comand: x", "actors.b.comand: there is no key `comand`; the nearest is `command`"),
        ("idle: 1s", "actors.b.idle: is too short"),
        ("idle: 15", "actors.b.idle: write a time"),
        ("idle: [1m]", "actors.b.idle: write one value"),
        ("hold: 2h", "actors.b.hold: write an hour or less"),
        ("port: http", "actors.b.port: write a whole number"),
        ("port: 0", "actors.b.port: write a whole number"),
        ("port: 70000", "actors.b.port: write a whole number"),
        ("port: 4000", "actors.b.port: `a` has it too"),
        ("sleep: freeze", "actors.b.sleep: unknown variant `freeze`, expected `stop` or `pause`"),
        ("ready: ping", "actors.b.ready: write tcp"),
        ("env: [A=1]", "actors.b.env: write keys"),
        ("dir: {name}", "quotes"),
        ("busy: {name}", "quotes"),
        ("busy: [x, {port}]", "quotes"),
        ("busy: [x, --port={port}]", "quotes"),
        ("hosts: [{name}.example.com]", "quotes"),
        ("hosts: [*.example.com]", "quotes"),
        ("hosts: [a.localhost]", "actors.b.hosts: `a` has a.localhost too"),
        ("hosts: ['http://b']", "actors.b.hosts: `http://b`: write a name"),
        ("hosts: ['b:8080']", "with no scheme or port"),
        ("names: [x]", "actors.b.names: only a family"),
        ("max_awake: 1", "actors.b.max_awake: give the actors that share it the same `group`"),
        ("max_paused: 1", "actors.b.max_paused: give the actors that share it the same `group`"),
        ("group: g", "actors.b.group: give one"),
        ("backend: http://x", "actors.b.backend: keep only one"),
        ("container: x", "actors.b.container: keep only one"),
        ("needs: [c]", "actors.b.needs: there is no actor `c`"),
        ("needs: [b]", "actors.b.needs: they go round in a circle"),
        ("needs: ['x/{name}']", "actors.b.needs: only a family"),
        ("passive: [{ pth: /x }]", "the nearest is `path`"),
        ("passive: [{ contains: x }]", "actors.b.passive: give the rule"),
        ("passive: /healthz", "actors.b.passive: write a list"),
        ("waiting_page: missing.html", "actors.b.waiting_page: cannot read"),
        ("stop_signal: TREM", "actors.b.stop_signal: there is no signal `TREM`"),
        ("listener: all", "actors.b.listener: unknown variant"),
        ("ready: exit\n    hosts: b.test", "actors.b.ready: a job has exited"),
        ("command: y", "duplicate"),
    ] {
        let text = format!(
            "actors:\n  a: {{ command: x, port: 4000 }}\n  b:\n    command: x\n    {key}\n"
        );
        let said = parse(&text).err().map(|error| error.to_string()).unwrap_or_default();
        if !said.starts_with("rouse.yaml:5: ") || !said.contains(expected) {
            wrong.push(format!("{key} -> {said}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_mistake_in_the_files_shape_is_named() {
    let laughs: String = (1..10)
        .map(|n| format!("  a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(", ")))
        .collect();
    let wide = vec!["x"; 20_000].join(", ");
    let copies: String = (0..200).map(|n| format!("  a{n}: {{ command: *wide }}\n")).collect();
    let mut wrong = Vec::new();
    for (text, expected) in [
        ("".into(), "it is empty"),
        ("# nothing\n".into(), "it is empty"),
        ("actor: {}".into(), "the nearest is `actors`"),
        ("actors:\n\ta: {}".into(), "tab"),
        ("actors:\n  a:\n\tcommand: x {port}".into(), "tabs"),
        ("actors:\n  a:\n    command:\u{a0}x {port}".into(), "no-break space"),
        ("actors:\n  {name}:\n    command: x".into(), "quotes"),
        ("actors:\n  a_b: {}".into(), "rouse.yaml:2: actors.a_b: write NAME"),
        ("actors:\n  x/{name}: {}\n  x/{name}: {}".into(), "duplicate"),
        ("actors:\n  A: {}\n  a: {}".into(), "the same name"),
        ("actors:\n  x/{name}: { hosts: x.test }".into(), "needs {name}"),
        ("actors: { a: { container: a/b } }".into(), "a container's name"),
        ("actors: { 'x/{name}': { container: x } }".into(), "put {name} in it"),
        ("actors: { a: { container: x }, b: { container: x } }".into(), "`a` has it too"),
        ("actors: { a: { command: x, needs: b }, b: {} }".into(), "not a command or a container"),
        ("defaults: { command: x }\nactors: { a: { needs: b }, b: { needs: c }, c: { needs: b } }".into(), "b.needs: they go round"),
        ("defaults: { command: x, group: g, max_awake: 1 }\nactors: { a: { needs: b }, b: {} }".into(), "cannot fit"),
        (format!("gateway:\n  a: {}", "[".repeat(100_000)), "rouse.yaml:2"),
        (format!("gateway:\n  a0: &a0 x\n{laughs}"), "rouse.yaml:"),
        (format!("actors:\n  b: {{ command: &wide [{wide}] }}\n{copies}"), "expands to too much"),
    ] {
        let said = parse(&text).err().map(|error| error.to_string()).unwrap_or_default();
        if !said.contains(expected) {
            wrong.push(format!("{text:.40} -> {said}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_file_gives_the_same_however_it_was_saved_or_says_why_not() {
    let text =
        "actors:\n  a:\n    command: |\n      echo é\n      x\n    env: { V: 1.10, B: no }\n";
    let folder = tempfile::tempdir().unwrap();
    let load = |bytes: &[u8]| {
        let path = folder.path().join("rouse.yaml");
        std::fs::write(&path, bytes).unwrap();
        Settings::load(&path).map(|all| all.directory.spec(&"a".parse().unwrap()).unwrap().clone())
    };
    let clean = load(text.as_bytes()).unwrap();
    assert_eq!([&clean.env["V"], &clean.env["B"]], ["1.10", "no"]);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [windows.as_bytes(), &utf16, format!("---\n{}", text.trim_end()).as_bytes()] {
        assert_eq!(load(saved).unwrap(), clean);
    }
    let latin1: Vec<u8> = text.chars().map(|c| c as u8).collect();
    for (bytes, cause) in
        [(&latin1[..], "UTF-8"), (&utf16[2..], "UTF-8"), (&[b'#'; 17 << 20], "16 MiB")]
    {
        assert!(load(bytes).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn defaults_fill_in_what_fits_and_a_group_takes_its_least_limit() {
    let text = "
defaults: { idle: 5m, env: { A: a, B: b }, sleep: pause, hosts: '{name}.test' }
actors:
  a: { command: x, env: { B: own }, group: g, max_awake: 3, idle: never }
  b: { command: x, group: g, max_awake: 2, max_paused: 0 }
  c: { backend: 'http://127.0.0.1:1' }
  lab/{name}: { command: x, hosts: '{name}.{space}.test', names: [Ann] }
";
    let settings = parse(text).unwrap();
    let spec = |id: &str| settings.directory.spec(&id.parse().unwrap()).unwrap();
    let limits = ["a", "b", "c", "lab/ann"].map(|id| Some(spec(id).group.as_ref()?.max_awake));
    assert_eq!(limits, [Some(2), Some(2), None, Some(100)]);
    assert_eq!(["a", "lab/ann"].map(|id| spec(id).max_paused), [Some(0), None]);
    assert_eq!(spec("a").env.values().collect::<Vec<_>>(), ["a", "own"]);
    assert_eq!(
        (spec("a").own_idle(), spec("b").key(|keys| &keys.idle).unwrap().0),
        (Some(0.into()), 300_000.into())
    );
    let named: Vec<_> = settings.directory.actors().map(|actor| actor.as_str()).collect();
    assert_eq!(named, ["a", "b", "c", "lab/ann"]);
    assert_eq!(
        ["c.test", "bo.lab.test"].map(|host| actor_at(&settings, host, None)),
        ["c", "lab/bo"]
    );
}

#[test]
fn no_pattern_leads_to_an_actor_that_has_its_own_hosts() {
    let settings =
        parse("actors: { x/db: { hosts: [] }, x/app: {}, 'y/{name}': {}, y/db: { hosts: [] } }")
            .unwrap();
    assert_eq!(
        ["db", "app"].map(|name| actor_at(&settings, &format!("{name}.y.localhost"), None)),
        ["", "y/app"]
    );
    let found = ["x/db", "x/app", "x/other"].map(|id| actor_at(&settings, "any.test", Some(id)));
    assert_eq!(found, ["", "x/app", "x/other"]);
    assert_eq!(settings.directory.resolve(None, "x/db".parse().ok()).hold_ms, Some(60_000));
}

/// The host table's answers are compared with those of a search through every claim.
#[test]
fn a_host_goes_to_the_most_exact_claim_and_the_version_follows_the_content() {
    let mut rng = fastrand::Rng::with_seed(1);
    let name = |rng: &mut fastrand::Rng| {
        (0..rng.usize(1..4))
            .map(|_| ["a", "b", "x-a"][rng.usize(..3)])
            .collect::<Vec<_>>()
            .join(".")
    };
    let mut versions = BTreeMap::new();
    for _ in 0..300 {
        let claims: BTreeMap<String, usize> = (0..rng.usize(..8))
            .map(|number| {
                let start = ["", "", "*.", "{name}.", "x-{name}.", "a.{name}."][rng.usize(..6)];
                (
                    if rng.u8(..12) == 0 { "*".into() } else { start.to_owned() + &name(&mut rng) },
                    number,
                )
            })
            .collect();
        let line = |(claim, n): (&String, &usize)| {
            let family = if claim.contains('{') { "/{name}" } else { "" };
            format!("'n{n}{family}': {{ hosts: '{claim}' }}")
        };
        let text =
            format!("actors: {{ {} }}", claims.iter().map(line).collect::<Vec<_>>().join(", "));
        let settings = parse(&text).unwrap();
        let version = settings.directory.resolve(None, None).version;
        assert_eq!(*versions.entry(version).or_insert(text.clone()), text);

        for host in (0..30).map(|_| name(&mut rng)).chain([String::new()]) {
            let rank = |(claim, n): (&String, &usize)| match claim.split_once("{name}") {
                Some((before, after)) => {
                    let name = host.strip_prefix(before)?.strip_suffix(after)?;
                    let rank = (2, after.len(), before.len());
                    (!name.is_empty() && !name.contains('.'))
                        .then(|| (rank, format!("n{n}/{name}")))
                }
                None => match claim.strip_prefix('*') {
                    Some(end) => host.ends_with(end).then(|| ((1, end.len(), 0), format!("n{n}"))),
                    None => (*claim == host).then(|| ((3, 0, 0), format!("n{n}"))),
                },
            };
            let expected = claims.iter().filter_map(rank).max().unwrap_or_default().1;
            assert_eq!(actor_at(&settings, &host, None), expected, "{host} in {text}");
        }
    }
}
