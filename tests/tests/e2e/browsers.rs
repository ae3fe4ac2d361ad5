//! What a browser is shown while an actor starts, and when it does not.

use rouse_proto::Reason;
use rouse_tests::{
    browser::Browser,
    platform::Reply,
    run::{Folder, Run},
    stack::Plan,
    wait::until,
};

use crate::{A, B};

const FILE: &str = "actors:
  notes:
    command: until [ -e go ]; do sleep 0.1; done; SERVER
  broken:
    command: until [ -e fail ]; do sleep 0.1; done; echo '<b>secret'; exit 1
  own:
    command: sleep 99
    waiting_page: own.html
  plain:
    command: exit 1
    waiting_page: false";

async fn start() -> Run {
    let folder = Folder::with(FILE);
    folder.write("own.html", "<h1>Warming {actor} up</h1>");
    folder.write("index.html", "The app itself");
    folder.run(&[]).await
}

#[tokio::test]
async fn the_page_turns_into_the_app_or_says_that_it_failed() {
    let (run, browser) = (start().await, Browser::start().await);
    let address = run.url("notes") + "?q=%3Cscript%3E#part";
    browser.open(&address).await;
    browser.until_shows("Starting notes").await;
    browser.until_shows("4 s").await;
    if std::env::var_os("UPDATE_SCREENSHOT").is_some() {
        browser.resize(1150, 360).await;
        browser.save_screenshot("docs/waiting.png").await;
    }
    run.folder.write("go", "");
    browser.until_shows("The app itself").await;
    assert_eq!(browser.evaluate("location.href").await, address);
    run.process.logs(&["notes | ", "GET /?q="]).await;
    assert_eq!(run.process.log().matches("GET /?q=").count(), 1, "the app sees one request");

    browser.open(&run.url("broken")).await;
    browser.until_shows("Starting broken").await;
    run.folder.write("fail", "");
    browser.until_shows("broken failed to start").await;
    for (actor, text) in
        [("broken", "failed to start"), ("own", "Warming own up"), ("other", "Nothing is here")]
    {
        browser.open(&run.url(actor)).await;
        browser.until_shows(text).await;
        assert!(!browser.evaluate("document.body.innerHTML").await.to_string().contains("secret"));
    }
}

#[tokio::test]
async fn only_a_page_load_gets_html() {
    let run = start().await;
    let load = |actor| run.get(actor).header("accept", "text/html");
    let page = load("notes").send().await;
    let headers = ["content-type", "cache-control", "x-rouse-reason"].map(|name| page.header(name));
    assert_eq!(
        (page.status, headers),
        (503, ["text/html; charset=utf-8", "no-store", "resume_in_progress"])
    );
    assert!(page.held().unwrap().as_millis() >= 2000 && !page.text().contains("://"));

    for call in
        [load("notes").post("x"), load("notes").header("sec-fetch-mode", "cors"), run.get("notes")]
    {
        let reply = call.hold(2500).send().await;
        assert_eq!(
            reply.assert_refused(Reason::ResumeInProgress).text(),
            Reason::ResumeInProgress.problem_json()
        );
    }
    assert_eq!(load("plain").send().await.text(), Reason::ActorFailed.problem_json());
}

#[tokio::test]
async fn a_replayed_page_load_gets_the_page_and_the_wake_goes_on_after_it() {
    let stack = Plan { envoy: &["--waiting-page"], ..Plan::default() }.start().await;
    stack.platform.script_all(|script| script.route_ttl_ms = 60_000);
    stack.get(A).send().await.assert_served();
    stack.platform.suspend(A).await;
    stack.platform.on_resume(A, Reply::LOCKED);
    let page = stack.get(A).header("sec-fetch-mode", "navigate").send().await;
    assert!(page.status == 503 && page.text().contains("Starting demo/a"), "{page:?}");
    stack.platform.on_resume(A, Reply::Normal);
    until("it has woken", async || stack.platform.host(A).is_some()).await;
}

#[tokio::test]
async fn only_the_scripts_of_a_named_origin_can_read_a_refusal() {
    let (site, browser) = (start().await, Browser::start().await);
    site.folder.write("go", "");
    site.get("notes").send().await.assert_served();
    let origin = format!("--cors-origin={}", site.url("notes"));
    let stack = Plan { envoy: &[&origin], ..Plan::default() }.start().await;
    stack.platform.script(B, |script| script.lookup = Reply::Status(404, ""));
    let target = format!("http://b.demo.localhost:{}/", stack.envoy.address.port());
    for (page, expected) in [("notes", "actor_not_found"), ("other", "blocked")] {
        browser.open(&site.url(page)).await;
        for options in ["{}", "{method: 'PUT', credentials: 'include', headers: {'x-own': '1'}}"] {
            let read = format!(
                "fetch('{target}', {options}).then(r => r.headers.get('x-rouse-reason'), () => 'blocked')"
            );
            assert_eq!(browser.evaluate(&read).await, expected, "{page} {options}");
        }
    }
}

#[tokio::test]
async fn a_form_that_a_browser_submits_is_held_and_served_under_wake_on_navigation() {
    let folder = Folder::with(
        "actors: { a: { command: 'sleep $(cat delay); exec node app.js', wake_on: navigation } }",
    );
    folder.write("delay", "0");
    folder.write(
        "app.js",
        "require('http').createServer(async (request, response) => {
          let body = '';
          for await (const chunk of request) body += chunk;
          response.setHeader('content-type', 'text/html');
          response.end(body || '<form method=post><input name=essay value=typed>Write</form>');
        }).listen(process.env.PORT, '127.0.0.1')",
    );
    let (run, browser) = (folder.run(&[]).await, Browser::start().await);
    browser.open(&run.url("a")).await;
    browser.until_shows("Write").await;
    assert!(run.folder.finish(&["sleep", "a"]).await.succeeded);
    assert_eq!(
        browser.evaluate("fetch('/', { method: 'POST' }).then(reply => reply.status)").await,
        503
    );
    // A page load would get the waiting page by then, which a form must not.
    run.folder.write("delay", "3");
    browser.evaluate("document.forms[0].submit()").await;
    browser.until_shows("essay=typed").await;
}
