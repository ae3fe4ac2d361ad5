//! Headless Firefox, through WebDriver.

use std::fs;

use http::Method;
use serde_json::{Value, json};

use crate::{
    client::Call,
    ports::Port,
    process::{Process, in_repository, tool},
    wait::until,
};

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";

pub struct Browser {
    session: String,
    port: Port,
    _closed: Port,
    _driver: Process,
    _firefox: Process,
    profile: tempfile::TempDir,
}

impl Browser {
    /// Firefox is this test's own child, so that it ends with the test whatever happens.
    pub async fn start() -> Self {
        let (port, marionette, profile) =
            (Port::free(), Port::free(), tempfile::tempdir().unwrap());
        // Its own background requests go to a closed port on loopback. Loopback is never proxied.
        let closed = Port::free();
        let preferences = json!({
            "marionette.port": marionette.number(),
            "network.proxy.type": 1,
            "network.proxy.http": "127.0.0.1", "network.proxy.http_port": closed.number(),
            "network.proxy.ssl": "127.0.0.1", "network.proxy.ssl_port": closed.number(),
        });
        let lines = preferences.as_object().unwrap().iter();
        let lines: String =
            lines.map(|(name, value)| format!("user_pref({name:?}, {value});\n")).collect();
        fs::write(profile.path().join("user.js"), lines).unwrap();
        let mut firefox = tool("firefox");
        firefox
            .args(["--headless", "--marionette", "--no-remote", "--profile"])
            .arg(profile.path());
        firefox.env("HOME", profile.path());
        let mut firefox = Process::start(firefox);
        firefox.until_listening(&marionette).await;

        let mut driver = tool("geckodriver");
        driver.args(["--connect-existing", "--marionette-port", &marionette.number().to_string()]);
        driver.args(["--port", &port.number().to_string()]);
        let mut driver = Process::start(driver);
        driver.until_listening(&port).await;
        let session = String::new();
        let mut browser =
            Self { session, port, _closed: closed, _driver: driver, _firefox: firefox, profile };
        let created = browser
            .post("", json!({"capabilities": {"alwaysMatch": {"acceptInsecureCerts": true}}}))
            .await;
        browser.session = format!("/{}", created["sessionId"].as_str().unwrap());
        browser
    }

    async fn send(&self, method: Method, path: &str, body: String) -> Value {
        let call = Call::get(self.port.address, &format!("/session{}{path}", self.session));
        let reply = call.post(body).method(method).send().await;
        assert_eq!(reply.status, 200, "{reply:?}");
        reply.json::<Value>()["value"].take()
    }

    pub async fn post(&self, path: &str, body: Value) -> Value {
        self.send(Method::POST, path, body.to_string()).await
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .await
    }

    /// Presses the key of each character. The constants of this module stand for other keys.
    pub async fn press(&self, keys: &str) {
        let press =
            |key: char| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        let presses: Vec<_> = keys.chars().flat_map(press).collect();
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": presses});
        self.post("/actions", json!({"actions": [keyboard]})).await;
    }

    /// Presses the key of each character, and then Enter.
    pub async fn type_line(&self, text: &str) {
        self.press(&format!("{text}{ENTER}")).await;
    }

    pub async fn open(&self, url: &str) {
        self.post("/url", json!({"url": url})).await;
    }

    /// Clicks the first element that a CSS selector matches, which has to be visible.
    pub async fn click(&self, selector: &str) {
        let found =
            self.post("/element", json!({"using": "css selector", "value": selector})).await;
        let id = found.as_object().and_then(|found| found.values().next()?.as_str()).unwrap();
        self.post(&format!("/element/{id}/click"), json!({})).await;
    }

    /// Waits until a JavaScript expression has this value.
    pub async fn until_equal(&self, expression: &str, value: Value) {
        until(&format!("{expression} is {value}"), async || {
            self.evaluate(expression).await == value
        })
        .await;
    }

    pub async fn resize(&self, width: u32, height: u32) {
        self.post("/window/rect", json!({"width": width, "height": height})).await;
    }

    pub async fn until_shows(&self, text: &str) {
        let shows = async || {
            self.evaluate("document.body?.innerText")
                .await
                .as_str()
                .is_some_and(|all| all.contains(text))
        };
        until(&format!("the page shows {text}"), shows).await;
    }

    /// Returns whether Firefox's database of visited pages, as it is on disk, has this text anywhere.
    pub fn history_has(&self, text: &str) -> bool {
        ["places.sqlite", "places.sqlite-wal"].iter().any(|name| {
            let bytes = fs::read(self.profile.path().join(name)).unwrap_or_default();
            String::from_utf8_lossy(&bytes).contains(text)
        })
    }

    pub async fn save_screenshot(&self, path: &str) {
        use base64::prelude::*;
        let image = self.send(Method::GET, "/screenshot", String::new()).await;
        fs::write(in_repository(path), BASE64_STANDARD.decode(image.as_str().unwrap()).unwrap())
            .unwrap();
    }
}
