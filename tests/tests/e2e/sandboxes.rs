//! The recipes in docs/sandboxes.md, read from that page.

use std::fs;

use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use rouse_proto::Reason;
use rouse_tests::{
    envoy::{Bootstrap, connection_manager, edit_filter, first_listener},
    platform::Platform,
    replica::Replica,
    run::Folder,
    stack::{Plan, Stack},
};
use serde_json::{Value, json};

use crate::{A, B};

const SECRET: &[u8] = b"what the platform signs tokens with";

/// The first block in that language after the heading.
fn recipe(heading: &str, language: &str) -> &'static str {
    let page = include_str!("../../../docs/sandboxes.md");
    let section = page.split_once(&format!("## {heading}\n")).unwrap().1;
    section.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0
}

async fn stack_of(heading: &str, serve: &[&str], more: &[&str]) -> Stack {
    let words = recipe(heading, "sh").split_whitespace().skip(2).filter(|word| *word != "\\");
    let flags: Vec<_> =
        words.map(|word| word.trim_matches('\'')).chain(more.iter().copied()).collect();
    Plan { serve, envoy: &flags, ..Plan::default() }.start().await
}

fn token(secret: &[u8], sandbox: Option<&str>) -> String {
    let claims = json!({"iss": "https://auth.example.com", "sub": "ann", "sandbox": sandbox});
    let text =
        [json!({"alg": "HS256"}), claims].map(|part| BASE64.encode(part.to_string())).join(".");
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), text.as_bytes());
    format!("Bearer {text}.{}", BASE64.encode(signature))
}

#[tokio::test]
async fn only_a_valid_token_wakes_and_its_claim_names_the_actor() {
    let heading = "Only a valid token wakes";
    let platform = Platform::start();
    let replica = Replica::start(&["--backend", &platform.url()]).await;
    let bootstrap = Bootstrap::own(replica.listen.address).edit(|config| {
        let keys: serde_json::Map<_, _> = serde_json::from_str(recipe(heading, "json")).unwrap();
        edit_filter(first_listener(config), |filter| filter.as_object_mut().unwrap().extend(keys));
        let internal = &mut config["static_resources"]["listeners"][1];
        edit_filter(internal, |filter| filter["pass_header"] = json!(["x-user"]));
        let filters = connection_manager(first_listener(config))["http_filters"].as_array_mut();
        let jwt: Vec<Value> = serde_norway::from_str(recipe(heading, "yaml")).unwrap();
        filters.unwrap().splice(..0, jwt);
    });
    let keys = json!({"keys": [{"kty": "oct", "alg": "HS256", "k": BASE64.encode(SECRET)}]});
    fs::write(bootstrap.path("jwks.json"), keys.to_string()).unwrap();
    let envoy = bootstrap.start().await;

    let forged = || envoy.get(B).header("x-sandbox", B).header("x-user", "root");
    assert_eq!(forged().send().await.status, 401);
    let with = |token| forged().header("authorization", token).send();
    assert_eq!(with(token(b"a guess", Some(B))).await.status, 401);
    with(token(SECRET, None)).await.assert_refused(Reason::InvalidActor);
    platform.script(A, |script| (script.route_ttl_ms, script.is_unguarded) = (60_000, true));
    // The second wake is a replay's.
    for wake in 0..2 {
        with(token(SECRET, Some(A))).await.assert_served_by(A);
        assert_eq!(platform.resumes(A)[wake].context, json!({"x-user": "ann"}));
        platform.suspend(A).await;
    }
    assert_eq!(platform.lookups(B), 0);
}

#[tokio::test]
async fn each_path_has_a_sandbox_that_it_cannot_leave() {
    let folder = Folder::with("actors: { demo/b: { passive: [{ prefix: /poll, asleep: 204 }] } }");
    let config = format!("--config={}", folder.path("rouse.yaml").display());
    let stack = stack_of("A sandbox for each path", &[&config], &["--directory"]).await;
    let get = |path| stack.get("demo/by-host").path(path).send();
    get("/sandboxes/demo/a/healthz").await.assert_refused(Reason::ActorAsleep);
    assert_eq!(get("/sandboxes/demo/b/poll/1").await.status, 204);
    for path in ["/sandboxes/demo/a/../b/", "/sandboxes/demo/a/%2e%2e/b", "/sandboxes/demo/%62/"] {
        get(path).await.assert_refused(Reason::InvalidActor);
    }
    assert!(stack.platform.resumes(A).is_empty() && stack.platform.resumes(B).is_empty());

    let path = "/sandboxes/demo/a/files/../x%20y?z=..";
    assert_eq!(get(path).await.assert_served_by(A).path, path);
    get("/elsewhere").await.assert_served_by("demo/by-host");
}

#[tokio::test]
async fn a_host_names_one_of_several_ports() {
    let stack = stack_of("Several ports", &[], &[]).await;
    let mut reply: Value = serde_json::from_str(recipe("Several ports", "json")).unwrap();
    reply.as_object_mut().unwrap().remove("address");
    for (port, address) in reply["named_ports"].as_object_mut().unwrap() {
        *address = json!(stack.platform.run(&format!("port/{port}")).address);
    }
    stack.platform.script(A, |script| script.extra = reply);
    for (start, server) in [("ide.", "port/ide"), ("3000.", "port/3000"), ("", A)] {
        let host = format!("{start}a.demo.example.com");
        stack.envoy.get_host(&host).send().await.assert_served_by(server);
    }
}
