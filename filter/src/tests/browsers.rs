use rouse_proto::v1::{self, wake_response::Outcome};

use super::{mock::Envoy, *};

const GET: (&str, &str) = (":method", "GET");
const NAVIGATE: (&str, &str) = ("sec-fetch-mode", "navigate");

fn refusal(reason: &str, page: &str) -> Option<Outcome> {
    let (reason, waiting_page) = (reason.into(), page.into());
    Some(Outcome::Refusal(v1::Refusal { reason, waited: true, waiting_page, has_moved: false }))
}

#[test]
fn only_a_page_load_gets_html_and_only_with_the_page_on() {
    let html = ("accept", "text/html");
    for (is_on, headers, is_page) in [
        (true, &[GET, NAVIGATE][..], true),
        (true, &[GET, html], true),
        (false, &[GET, NAVIGATE], false),
        (true, &[GET, html, ("sec-fetch-mode", "cors")], false),
        (true, &[(":method", "POST"), NAVIGATE, html], false),
        (true, &[GET, html, ("upgrade", "websocket")], false),
    ] {
        for reason in ["no_capacity", "actor_failed"] {
            let mut envoy = Envoy::with(json!({"waiting_page": is_on}));
            let id = envoy.request(&[headers, &[HOST]].concat());
            let call = envoy.answer(refusal(reason, ""));
            assert_eq!(call.timeout, if is_page { 2080 } else { 15_000 });
            let (_, answer, body) = envoy.stream(id).answer.unwrap();
            assert_eq!(answer["content-type"].starts_with("text/html"), is_page, "{headers:?}");
            let waits = is_page && reason == "no_capacity";
            assert_eq!(answer["x-rouse-reason"], if waits { "resume_in_progress" } else { reason });
            assert_eq!(body.contains("<script"), waits);
        }
    }
}

#[test]
fn an_actors_own_page_gets_the_script_whose_requests_never_reach_the_actor() {
    let mut envoy = Envoy::with(json!({"waiting_page": true}));
    let load = envoy.request(&[HOST, GET, NAVIGATE]);
    envoy.answer(refusal("resume_in_progress", "<p>{actor} is coming"));
    let (status, _, body) = envoy.stream(load).answer.unwrap();
    assert!(status == 503 && body.starts_with("<p>demo/a is coming<noscript>"), "{body}");

    let poll = envoy.request(&[HOST, GET, ("x-rouse-wait", "1")]);
    let route = v1::Route { address: "10.0.0.1:80".into(), ..v1::Route::default() };
    envoy.answer(Some(Outcome::Route(route)));
    let poll = envoy.stream(poll);
    assert_eq!((poll.answer.unwrap().0, poll.upstream), (204, None));
}

#[test]
fn only_a_listed_origin_may_read_a_refusal_and_only_a_named_one_passes_a_preflight() {
    let preflight = [(":method", "OPTIONS"), ("access-control-request-method", "PUT")];
    for (listed, origin, allowed, preflight_status) in [
        ("HTTPS://App.example:443/", "https://app.example", Some("https://app.example"), 204),
        ("https://app.example", "https://app.example.evil", None, 404),
        ("*", "https://any.example", Some("*"), 404),
    ] {
        let mut envoy = Envoy::with(json!({"cors_origin": [listed]}));
        for (headers, expected) in [(&[GET][..], 404), (&preflight, preflight_status)] {
            let id = envoy.request(&[headers, &[("origin", origin)]].concat());
            let (status, answer, _) = envoy.stream(id).answer.unwrap();
            let given = answer.get("access-control-allow-origin").map(String::as_str);
            assert_eq!((status, given), (expected, allowed));
        }
    }
    assert!(parse_config(json!({"cors_origin": ["https://a.example/path"]})).is_err());
}
