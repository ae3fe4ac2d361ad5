//! The status page, as an operator uses it in a real browser.

use std::env;

use rouse_tests::{
    browser::{Browser, ENTER, ESCAPE, TAB},
    run::{Folder, Run},
    stack::Plan,
    wait::{until, until_some},
};
use serde_json::{Value, json};

use crate::{A, B};

const NAMES: &str = "[...document.querySelectorAll('#actors .name')].map(cell => cell.textContent)";
const FOCUS: &str = "document.activeElement.id || document.activeElement.textContent";

/// Opens the link that the run has printed, and waits until the page has taken its token.
pub async fn open_as_operator(run: &Run) -> Browser {
    let browser = Browser::start().await;
    browser.resize(1280, 800).await;
    sign_in(&browser, run).await;
    browser
}

/// Opens the link that a run has printed, and waits until the page's buttons work.
pub async fn sign_in(browser: &Browser, run: &Run) {
    let line = run.process.logs(&["/sign-in/"]).await;
    browser.open(line.rsplit(' ').next().unwrap()).await;
    browser.until_equal("document.getElementById('wake')?.ariaDisabled", json!("false")).await;
}

async fn choose(browser: &Browser, actor: &str) {
    let link = format!("a[href='#actor={actor}']");
    browser.until_equal(&format!("document.querySelector({link:?}) !== null"), json!(true)).await;
    browser.click(&link).await;
    browser.until_equal("document.getElementById('detail-title').textContent", json!(actor)).await;
}

#[tokio::test]
async fn the_page_says_what_keeps_each_actor_awake_and_its_links_lead_to_them() {
    let folder = Folder::with(
        "actors:
  api: { command: 'SERVER', needs: [db], idle: 10m }
  blog: { command: 'exit 1' }
  db: { command: 'SERVER', hosts: [] }
  lab/{name}: { command: 'SERVER', names: [ann, bo], sleep: pause }
  notes: { command: 'SERVER', idle: 5m }
  proxy: { command: 'SERVER', awake: always }
  wiki: { command: 'SERVER', hosts: [docs.localhost] }",
    );
    folder.write("index.html", "The program's own page");
    let run = folder.run(&[]).await;
    let browser = open_as_operator(&run).await;
    for actor in ["notes", "api", "blog", "lab/ann"] {
        run.get(actor).send().await;
    }
    run.command(&["sleep", "notes"]).await;
    for path in ["/", "/index.html", "/missing"] {
        run.get("notes").path(path).send().await;
    }

    let names = ["api", "blog", "db", "lab/ann", "lab/bo", "notes", "proxy", "wiki"];
    browser.until_equal(NAMES, json!(names)).await;
    for text in [
        "db\tawake\t“api” needs it",
        "“awake: always”",
        "sleeps in 10 min",
        "blog\tfailed\t",
        "wiki\tasleep\t\t100%",
    ] {
        browser.until_shows(text).await;
    }
    choose(&browser, "notes").await;
    for text in ["Woke in", "(GET /)", "(rouse sleep)", "GET /missing", "Asleep for"] {
        browser.until_shows(text).await;
    }
    let time = &run.why("notes").await["time_asleep"];
    assert!(
        (1..time["known_ms"].as_u64().unwrap()).contains(&time["asleep_ms"].as_u64().unwrap()),
        "{time}"
    );
    if env::var_os("UPDATE_SCREENSHOT").is_some() {
        browser.resize(1280, 740).await;
        browser.save_screenshot("docs/status.png").await;
    }

    browser.click("#show option[value=failed]").await;
    browser.until_equal(NAMES, json!(["blog"])).await;
    browser.click("#show option[value=not_asleep]").await;
    browser.until_equal(NAMES, json!(["api", "blog", "db", "lab/ann", "notes", "proxy"])).await;
    browser.click("#show option[value=all]").await;
    browser.until_equal(NAMES, json!(names)).await;

    let links = "[...document.querySelectorAll('#actors .link a')].map(link => link.hidden ? null : link.href)";
    let links = browser.evaluate(links).await;
    assert_eq!(
        [&links[2], &links[4], &links[7]],
        [&Value::Null, &json!(run.url("lab/bo")), &json!(run.url("docs"))]
    );
    browser.open(links[7].as_str().unwrap()).await;
    browser.until_shows("The program's own page").await;
    assert_eq!(run.starts("wiki").len(), 1);
}

#[tokio::test]
async fn the_buttons_wake_restart_and_stop_an_actor_by_keyboard_alone_and_its_output_is_live() {
    let run = Run::start(
        "actors:
  other: { command: 'SERVER' }
  worker: { command: 'SERVER', sleep: pause, busy: test -e job }",
    )
    .await;
    let browser = open_as_operator(&run).await;
    browser.press("/WORK").await;
    browser.until_equal(NAMES, json!(["worker"])).await;
    let press = async |label: &str| {
        until(&format!("Tab reaches {label}"), async || {
            browser.evaluate(FOCUS).await == label || {
                browser.press(TAB).await;
                false
            }
        })
        .await;
        browser.press(ENTER).await;
    };
    press("worker").await;
    press("wake").await;
    browser.until_shows("worker is awake.").await;
    run.get("worker").path("/just-now").send().await;
    browser.until_shows("GET /just-now").await;

    run.folder.write("job", "");
    press("restart").await;
    browser.until_shows("worker was not put to sleep").await;
    assert_eq!(run.starts("worker").len(), 1);
    press("force").await;
    browser.until_shows("worker has restarted.").await;
    assert_eq!(run.starts("worker").len(), 2, "a restart stops a program that sleeps by pausing");

    std::fs::remove_file(run.folder.path("job")).unwrap();
    browser.press(ESCAPE).await;
    browser.until_equal(FOCUS, json!("worker")).await;
    press("worker").await;
    press("sleep").await;
    browser.until_shows("worker is asleep.").await;
    run.until_paused("worker").await;
    browser.until_shows("(the status page)").await;
    assert_eq!(run.starts("other"), []);
}

#[tokio::test]
async fn ten_thousand_actors_are_paged_and_searched_and_fit_a_phone() {
    let long = "a".repeat(63);
    let actors: String =
        (0..10_000).map(|number| format!("  n{number:04}: {{ command: 'true' }}\n")).collect();
    let run =
        Run::start(&format!("actors:\n  {long}/{long}: {{ command: 'true' }}\n{actors}")).await;
    let browser = open_as_operator(&run).await;
    browser.until_shows("Showing 1 to 50 of 10,001").await;
    browser.click("#next").await;
    browser.until_shows("Showing 51 to 100 of 10,001").await;
    assert_eq!(
        browser.evaluate(&format!("[{NAMES}.length, {NAMES}[0]]")).await,
        json!([50, "n0049"])
    );
    browser.press("/n9999").await;
    browser.until_equal(NAMES, json!(["n9999"])).await;
    let last: Value = run.as_operator("/overview?offset=99999999").send().await.json();
    assert_eq!((&last["offset"], &last["actors"][0]["actor"]), (&json!(10_000), &json!("n9999")));
    assert_eq!(run.as_operator("/overview?offset=-1").send().await.status, 400);

    // Firefox's window cannot be as narrow as a phone, so the page's own width is set to that.
    browser.resize(500, 900).await;
    browser.open(&format!("http://{}/", run.admin())).await;
    browser.evaluate("document.body.style.width = '360px'").await;
    let overflowing = "[...document.querySelectorAll('body *')].filter(part => part.getBoundingClientRect().right > document.body.getBoundingClientRect().right + 1).length";
    browser.until_shows("Showing 1 to 50").await;
    assert_eq!(browser.evaluate(overflowing).await, 0);
    choose(&browser, &format!("{long}/{long}")).await;
    browser.click("#wake").await;
    browser.until_shows("did not wake: actor_failed").await;
    assert_eq!(browser.evaluate(overflowing).await, 0);
    browser.click("#close").await;
    browser.until_shows("Showing 1 to 50").await;
}

#[tokio::test]
async fn a_platforms_actors_are_listed_awake_and_asleep_with_the_gateways_own_links() {
    let serve = ["--idle=1h", "--actor-url=https://{name}.{space}.example.com"];
    let stack = Plan { serve: &serve, ..Plan::default() }.start().await;
    let replica = &stack.replicas[0];
    for actor in [A, B] {
        replica.wake(actor, 20_000).await.unwrap();
    }
    let coordinator = format!("--coordinator={}", replica.listen);
    assert!(crate::cli::run_rouse(&["sleep", "--force", B, &coordinator]).await.succeeded);
    // The other replica has had no part in either actor's life.
    let both = async || {
        let overview: Value = stack.replicas[1].admin("/overview").send().await.json();
        Some(overview).filter(|overview| overview["matches"] == 2)
    };
    let overview = until_some("it lists both", both).await;
    let rows =
        overview["actors"].as_array().unwrap().iter().map(|row| json!([row["state"], row["link"]]));
    assert_eq!(
        Value::from_iter(rows),
        json!([
            ["awake", "https://a.demo.example.com/"],
            ["asleep", "https://b.demo.example.com/"]
        ])
    );
}
