//! The operator's token on the status page, and what other sites and actors can do to that page.

use base64::prelude::*;
use http::Method;
use rouse_tests::{
    browser::Browser,
    certs::Secrets,
    client::Call,
    ports::Port,
    process::{Process, rouse},
    replica::Replica,
    run::{Folder, Run, SERVER},
    wait::until,
};
use serde_json::json;

use crate::status_page::{open_as_operator, sign_in};

const TALKER: &str = "actors: { a: { command: 'echo password; SERVER' } }";

/// Returns the `authorization` header that a browser makes of a user name and a password.
fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

#[tokio::test]
async fn actions_and_output_need_the_token_even_on_loopback() {
    let run = Run::start(TALKER).await;
    run.get("a").path("/reset/secret").send().await;
    run.until_printed(&["why", "a"], &["password", "GET /reset/secret"]).await;
    let token = run.token();
    let (as_cookie, too_short) = (format!("token={token}"), format!("Bearer {}", &token[1..]));
    for (name, value) in [
        ("accept", "*/*"),
        ("cookie", &as_cookie),
        ("authorization", &too_short),
        ("authorization", "Bearer "),
        ("authorization", &basic(&token, "")),
    ] {
        let call = |path: &str| {
            Call::get(run.admin(), &format!("{path}?history&{as_cookie}")).header(name, value)
        };
        for action in ["wake", "sleep", "restart"] {
            assert_eq!(
                call(&format!("/actions/{action}/a")).method(Method::POST).send().await.status,
                401
            );
        }
        for path in ["/logs/a", "/actors/a", "/actors", "/overview", "/status"] {
            let shown = call(path).send().await.text();
            assert!(
                ["password", "/reset", &token].iter().all(|secret| !shown.contains(secret)),
                "{path}: {shown}"
            );
        }
    }
    assert_eq!(run.as_operator("/actions/sleep/a").send().await.status, 405);
    assert_eq!(
        run.as_operator("/actions/sleep/a/b/c").method(Method::POST).send().await.status,
        400
    );
    assert_eq!((run.why("a").await["state"].clone(), run.starts("a").len()), (json!("awake"), 1));
    assert_eq!(run.process.log().matches(&token).count(), 1, "only the link has the token");
}

#[tokio::test]
async fn a_coordinator_with_no_token_has_no_actions_and_shows_a_browser_no_output() {
    let folder = Folder::with(TALKER);
    let serve = folder.rouse(&["serve", "--config=rouse.yaml"]);
    let mut replica = Replica::start_as(serve, &[] as &[&str]).await;
    replica.wake("a", 20_000).await.unwrap();
    assert_eq!(replica.admin("/logs/a").send().await.status, 200);
    assert_eq!(
        replica.admin("/logs/a").header("sec-fetch-site", "same-origin").send().await.status,
        403
    );
    assert_eq!(
        Call::new(replica.admin.address, "rebound.example").path("/logs/a").send().await.status,
        403
    );
    let restart =
        replica.admin("/actions/restart/a").header("authorization", "Bearer ").method(Method::POST);
    assert_eq!(restart.send().await.status, 403);
    replica.process.shut_down();
}

#[tokio::test]
async fn each_run_has_a_new_token_and_prints_none_into_the_journal() {
    let (folder, listen) = (Folder::with(TALKER), format!("--listen={}", Port::free()));
    let mut tokens = Vec::new();
    for stream in ["0:0", "$(stat -L -c %d:%i /proc/$$/fd/1)"] {
        let mut command = folder.as_typed_here(std::process::Command::new("sh"));
        command.args([
            "-c",
            &format!(r#"JOURNAL_STREAM={stream} exec "$0" run --state-dir=state {listen}"#),
        ]);
        command.arg(rouse("run").get_program());
        let mut process = Process::start(command);
        process.logs(&["its status at"]).await;
        let (token, link) = (
            folder.read("state/operator-token"),
            folder.finish(&["status", "--link"]).await.stdout,
        );
        process.shut_down();
        assert!(token.len() == 32 && link.starts_with(&format!("http://{token}@")), "{link}");
        assert_eq!(process.log().contains(&token), stream == "0:0", "{}", process.log());
        tokens.push(token);
    }
    assert_ne!(tokens[0], tokens[1]);
}

#[tokio::test]
async fn a_token_of_the_users_own_is_not_printed_and_can_be_typed_or_linked() {
    let (files, token) = (Secrets::default(), "s3cr3t +&#%41:@/\"é");
    let flag =
        format!("--operator-token-file={}", files.put("token", &format!("\u{feff}{token}\r\n")));
    let run = Folder::with(TALKER).run(&[&flag]).await;
    run.get("a").send().await.assert_served();
    let browser = Browser::start().await;
    browser.open(&format!("http://{}/#actor=a", run.admin())).await;
    browser.until_shows("need the operator's token").await;
    for (typed, shown) in [("wrong", "That token is wrong"), (token, "password")] {
        browser.click("#token").await;
        browser.type_line(typed).await;
        browser.until_shows(shown).await;
    }

    browser.evaluate("sessionStorage.clear()").await;
    browser.post("/refresh", json!({})).await;
    browser.until_shows("need the operator's token").await;
    browser.click("#token").await;
    let link = run.command(&["status", "--link"]).await;
    browser.type_line(link.trim()).await;
    browser.until_shows("password").await;

    browser.evaluate("sessionStorage.clear()").await;
    browser.open(link.trim()).await;
    browser.until_equal("document.getElementById('wake')?.ariaDisabled", json!("false")).await;
    assert!(!run.process.log().contains("s3cr3t"));
}

#[tokio::test]
async fn a_new_runs_link_works_in_the_same_browser_and_its_history_has_neither_token() {
    let (browser, admin) = (Browser::start().await, Port::free());
    let mut tokens = Vec::new();
    for _ in 0..2 {
        let file = format!("coordinator: {{ admin_listen: '{admin}' }}\n{TALKER}");
        let mut run = Run::start(&file).await;
        sign_in(&browser, &run).await;
        tokens.push(run.token());
        run.process.shut_down();
    }

    // Firefox writes visits in order, so the links' visits are on disk once this one is.
    browser.open(&format!("http://{admin}/#the-last-visit")).await;
    until("the history is written", async || browser.history_has("#the-last-visit")).await;
    assert!(!tokens.iter().any(|token| browser.history_has(token)));
}

#[tokio::test]
async fn the_sign_in_page_has_only_the_user_name_that_was_sent_and_has_it_as_text() {
    let run = Run::start(TALKER).await;
    let call = || Call::get(run.admin(), "/sign-in/");
    let unasked = call().send().await;
    assert!(unasked.status == 401 && unasked.text().contains(r#"data-token="""#), "{unasked:?}");
    for (credentials, kept) in [
        (basic(r#""><b>"#, ""), "%22%3E%3Cb%3E"),
        (basic("ann", "a proxy's password"), ""),
        ("Basic !".into(), ""),
    ] {
        let page = call().header("authorization", &credentials).send().await.text();
        assert!(page.contains(&format!(r#"data-token="{kept}">"#)), "{page}");
    }
}

#[tokio::test]
async fn the_token_leaves_the_address_and_an_actors_page_and_output_can_do_nothing() {
    let markup = "<img src=x onerror=document.title='run'><script>document.title='run'</script>";
    let folder = Folder::default();
    folder.write("markup", &format!("\x1b[31m{markup}\n"));
    folder.write("index.html", "The actor's page");
    folder.save(&format!("actors: {{ a: {{ command: 'cat markup; {SERVER}' }} }}"));
    let run = folder.run(&[]).await;
    let (browser, page) = (open_as_operator(&run).await, format!("http://{}/", run.admin()));
    assert_eq!(browser.evaluate("[location.href, document.cookie]").await, json!([page, ""]));

    run.get("a").path("/&lt;b&gt;").send().await;
    browser.open(&format!("{page}#actor=a")).await;
    browser.until_shows("(GET /&lt;b&gt;)").await;
    browser
        .until_equal("document.getElementById('output').textContent.split('\\n')[0]", json!(markup))
        .await;
    assert_eq!(
        browser.evaluate("[document.querySelectorAll('img').length, document.title]").await,
        json!([0, "Rouse"])
    );
    let fetched =
        browser.evaluate("performance.getEntriesByType('resource').map(one => one.name)").await;
    let is_harmless = |url: &str| url.starts_with(&page) && !url.contains(&run.token());
    assert!(
        fetched.as_array().unwrap().iter().all(|url| is_harmless(url.as_str().unwrap())),
        "{fetched}"
    );
    browser.post("/back", json!({})).await;
    assert_eq!(browser.evaluate("location.href").await, page);

    // The same tab, which has the token, now goes to the actor's own page.
    browser.evaluate(&format!("location.href = {:?}", run.url("a"))).await;
    browser.until_shows("The actor's page").await;
    let tries = format!(
        "(async () => {{
          const read = (path, options) => fetch('{page}' + path, options).then(reply => reply.text(), () => '');
          const frame = Object.assign(document.createElement('iframe'), {{ name: 'frame' }});
          const form = Object.assign(document.createElement('form'), {{ method: 'post', target: 'frame', action: '{page}actions/restart/a' }});
          document.body.append(frame, form);
          form.submit();
          return [document.referrer, sessionStorage.length, await read('logs/a'), await read('actors/a'),
            await read('actions/restart/a', {{ method: 'POST', mode: 'no-cors', credentials: 'include' }}),
            await read('actions/sleep/a', {{ method: 'POST', headers: {{ authorization: 'Bearer guess' }} }})];
        }})()"
    );
    assert_eq!(browser.evaluate(&tries).await, json!(["", 0, "", "", "", ""]));
    let policy = run.as_operator("/").send().await;
    assert!(policy.header("content-security-policy").contains("frame-ancestors 'none'"));
    let history = run.why("a").await["history"].to_string();
    assert!(run.starts("a").len() == 1 && !history.contains("status page"), "{history}");
}
