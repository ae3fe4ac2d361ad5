//! The dashboard and the alerts, against a real Prometheus.

use std::{collections::BTreeSet, fs};

use rouse_proto::Reason;
use rouse_tests::{
    client::Call,
    platform::Reply,
    ports::Port,
    process::{Process, in_repository, tool},
    stack::Plan,
    wait::{ms, until},
};
use serde_json::{Value, json};

use crate::{A, B};

const ALERTS: &str = "deploy/prometheus/alerts.yaml";

fn queries_in(value: &Value) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(queries_in).collect(),
        Value::Object(fields) => match fields.get("expr").and_then(Value::as_str) {
            Some(query) => vec![query.replace("$__rate_interval", "1m")],
            None => fields.values().flat_map(queries_in).collect(),
        },
        _ => Vec::new(),
    }
}

fn queries_in_file(path: &str) -> Vec<String> {
    let text = fs::read_to_string(in_repository(path)).unwrap();
    let queries = queries_in(&serde_norway::from_str(&text).unwrap());
    assert!(!queries.is_empty(), "{path}");
    queries
}

/// Each series selector, with its label matchers.
fn selectors(query: &str) -> Vec<String> {
    let selector = regex::Regex::new(r"\b((rouse|envoy)_\w+|up\b)(\{[^}]*\})?").unwrap();
    let grouping = regex::Regex::new(r"\b(by|on|without|ignoring)\s*\([^)]*\)").unwrap();
    let query = grouping.replace_all(query, "");
    selector.find_iter(&query).map(|found| found.as_str().to_owned()).collect()
}

#[tokio::test]
async fn every_query_parses_and_finds_its_series() {
    let stack = Plan { serve: &["--idle=10m"], ..Plan::default() }.start().await;
    let (port, folder) = (Port::free(), tempfile::tempdir().unwrap());
    let mut config: Value =
        serde_norway::from_str(include_str!("../../../deploy/prometheus/prometheus.yaml")).unwrap();
    config["global"] = json!({"scrape_interval": "200ms", "scrape_timeout": "200ms"});
    config["rule_files"] = json!([in_repository(ALERTS)]);
    for job in config["scrape_configs"].as_array_mut().unwrap() {
        let targets = match job["job_name"].as_str().unwrap() {
            "rouse" => stack.replicas.iter().map(|replica| replica.admin.to_string()).collect(),
            _ => vec![stack.envoy.bootstrap.admin.to_string()],
        };
        job.as_object_mut().unwrap().retain(|key, _| !key.ends_with("_sd_configs"));
        job["static_configs"] = json!([{"targets": targets}]);
    }
    fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
    let mut prometheus = tool("prometheus");
    prometheus.current_dir(folder.path()).arg(format!("--web.listen-address={port}"));
    let mut prometheus = Process::start(prometheus);
    prometheus.until_ready(&port, "/-/ready").await;

    stack.platform.script(A, |script| script.resume_time = ms(50));
    stack.platform.on_resume(B, Reply::LOCKED);
    let _stuck = stack.get(B).hold(60_000).start();
    stack.get(A).send().await.assert_served_by(A);
    stack.get(B).hold(300).send().await.assert_refused(Reason::ActorLocked);

    let series = async |query: &str| {
        let form = url::form_urlencoded::Serializer::new(String::new())
            .append_pair("query", query)
            .finish();
        let reply = Call::get(port.address, &format!("/api/v1/query?{form}")).send().await;
        assert_eq!(reply.status, 200, "{query}: {reply:?}");
        reply.json::<Value>()["data"]["result"].as_array().unwrap().len()
    };
    let (panels, alerts) = (queries_in_file("deploy/grafana/rouse.json"), queries_in_file(ALERTS));
    // An alert's whole query finds nothing while all is well, so each part is looked for.
    let parts: BTreeSet<_> =
        panels.iter().chain(&alerts).flat_map(|query| selectors(query)).collect();
    for query in parts.iter().chain(&panels) {
        until(&format!("{query} finds a series"), async || series(query).await > 0).await;
    }
    for query in &alerts {
        assert!(!selectors(query).is_empty(), "{query}");
        series(query).await;
    }
    for name in [
        "wakes_total",
        "hold_seconds_count",
        "waiters",
        "resume_seconds_count",
        "lease_takeovers_total",
        "store_up",
    ] {
        assert!(series(&format!("rouse_{name}")).await > 0, "{name}");
    }
}

#[test]
fn every_alert_leads_to_a_heading_in_the_runbook() {
    let (alerts, runbook) = (
        fs::read_to_string(in_repository(ALERTS)).unwrap(),
        include_str!("../../../docs/runbook.md"),
    );
    let anchors: Vec<_> = runbook
        .lines()
        .filter_map(|line| line.strip_prefix("## "))
        .map(|h| h.to_lowercase().replace(' ', "-"))
        .collect();
    let link = regex::Regex::new(r"runbook\.md#([\w-]+)").unwrap();
    let linked: Vec<_> = link.captures_iter(&alerts).map(|found| found[1].to_owned()).collect();
    assert!(
        !linked.is_empty() && linked.iter().all(|anchor| anchors.contains(anchor)),
        "{linked:?}"
    );
}
