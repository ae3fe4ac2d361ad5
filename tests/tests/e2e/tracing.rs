//! Logs and traces.

use std::{fs, sync::Arc};

use http_body_util::BodyExt;
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest, trace::v1::Span,
};
use parking_lot::Mutex;
use prost::Message;
use rouse_proto::Reason;
use rouse_tests::{
    ateapi::grpc_response,
    platform::{Platform, Reply},
    ports::Port,
    process::rouse,
    replica::Replica,
    server::Server,
    stack::{Plan, Stack},
    wait::{ms, until_some},
};
use serde_json::Value;

use crate::{A, B};

const TRACE: &str = "11111111111111111111111111111111";
const PARENT: &str = "2222222222222222";

fn traceparent() -> String {
    format!("00-{TRACE}-{PARENT}-01")
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[tokio::test]
async fn request_ids_reach_the_log_and_the_backend() {
    let stack =
        Plan { replicas: 1, serve: &["--log-format=json"], ..Plan::default() }.start().await;
    let call = stack.get(A).header("x-request-id", "req-1").header("traceparent", traceparent());
    call.send().await.assert_served_by(A);

    let headers = stack.platform.resumes(A).remove(0).headers;
    assert_eq!(
        (&headers["x-request-id"], &headers["traceparent"]),
        (&"req-1".parse().unwrap(), &traceparent().parse().unwrap())
    );
    let line: Value =
        serde_json::from_str(&stack.replicas[0].process.logs(&["resumed"]).await).unwrap();
    assert_eq!((line["actor"].as_str(), line["request_id"].as_str()), (Some(A), Some("req-1")));
}

#[tokio::test]
async fn a_failure_that_repeats_is_logged_once() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Status(409, "first line\nsecond line"));
    let _held = stack.get(A).start();
    stack.platform.until_resumes(A, 6).await;
    stack.replicas[0].process.logs(&["resume failed", "first line", "second line"]).await;
    assert_eq!(stack.replicas[0].process.log().matches("resume failed").count(), 1);
}

#[tokio::test]
async fn the_access_log_has_the_actor_the_time_held_and_the_reason() {
    let stack = Plan { envoy: &["--access-log=access.log"], ..Plan::default() }.start().await;
    stack.platform.script(A, |script| script.resume_time = ms(100));
    stack.platform.on_resume(B, Reply::LOCKED);
    let served = stack.get(A).path("/page?token=s3cr3t").send().await;
    stack.get(B).hold(300).send().await.assert_refused(Reason::ActorLocked);

    let lines: Vec<Value> = until_some("both are logged", async || {
        let log = fs::read_to_string(stack.envoy.bootstrap.path("access.log")).ok()?;
        let lines: Vec<_> =
            log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        (lines.len() == 2).then_some(lines)
    })
    .await;
    let fields = |line: &Value| {
        ["actor", "held_ms", "reason", "path"].map(|key| line[key].as_str().map(str::to_owned))
    };
    let held = served.header("x-rouse-held-ms");
    assert_eq!(
        fields(&lines[0]),
        [Some(A), Some(held), None, Some("/page")].map(|f| f.map(str::to_owned))
    );
    assert_eq!((&lines[1]["actor"], &lines[1]["reason"]), (&B.into(), &"actor_locked".into()));
    let sent_id = stack.platform.resumes(A).remove(0).headers["x-request-id"].clone();
    assert_eq!(lines[0]["request_id"], sent_id.to_str().unwrap());
}

/// The spans that it gets, each with its resource as text.
type Spans = Arc<Mutex<Vec<(Span, String)>>>;

fn start_collector(port: &Port) -> (Server, Spans) {
    let spans = Spans::default();
    let received = spans.clone();
    let server = Server::start(port.address, None, move |request| {
        let received = received.clone();
        async move {
            let frame = request.into_body().collect().await.ok()?.to_bytes();
            for batch in ExportTraceServiceRequest::decode(&frame[5..]).ok()?.resource_spans {
                let resource = format!("{:?}", batch.resource);
                let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
                received.lock().extend(spans.map(|span| (span, resource.clone())));
            }
            grpc_response(Ok(Vec::new()))
        }
    });
    (server, spans)
}

#[tokio::test]
async fn otel_variables_say_where_traces_go_and_under_what_name() {
    let (port, platform, mut serve) = (Port::free(), Platform::start(), rouse("serve"));
    let (_collector, spans) = start_collector(&port);
    serve.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{port}"));
    serve.env("OTEL_SERVICE_NAME", "front-door").env("OTEL_BSP_SCHEDULE_DELAY", "100");
    let replica = Replica::start_as(serve, &["--backend", &platform.url()]).await;
    replica.wake(A, 5000).await.unwrap();
    let (_, resource) = until_some("a span comes", async || spans.lock().pop()).await;
    assert!(resource.contains("front-door"), "{resource}");
}

#[tokio::test]
async fn the_hold_the_lease_and_the_resume_are_exported_under_the_clients_trace() {
    let port = Port::free();
    let (_collector, spans) = start_collector(&port);
    let endpoint = format!("--otlp-endpoint=http://{port}");
    let stack = Plan { replicas: 1, serve: &[&endpoint], ..Plan::default() }.start().await;
    stack.get(A).header("traceparent", traceparent()).send().await.assert_served_by(A);

    let mut parent = PARENT.to_owned();
    for name in ["hold", "lease", "resume"] {
        let find = async || spans.lock().iter().find(|(span, _)| span.name == name).cloned();
        let (span, _) = until_some(&format!("{name} is exported"), find).await;
        assert_eq!((hex(&span.trace_id), hex(&span.parent_span_id)), (TRACE.into(), parent));
        parent = hex(&span.span_id);
    }
    assert_eq!(
        stack.platform.resumes(A)[0].headers["traceparent"],
        format!("00-{TRACE}-{parent}-01")
    );
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_no_request_and_no_drain() {
    let port = Port::free();
    let _collector = Server::start(port.address, None, |_| std::future::pending());
    let endpoint = format!("--otlp-endpoint=http://{port}");
    let mut stack: Stack =
        Plan { replicas: 1, serve: &[&endpoint], ..Plan::default() }.start().await;
    // More spans than the exporter's queue holds.
    for _ in 0..1500 {
        stack.get(A).hold(2000).send().await.assert_served_by(A);
    }
    stack.replicas[0].process.terminate();
    assert!(stack.replicas[0].process.exit().await.success());
}
