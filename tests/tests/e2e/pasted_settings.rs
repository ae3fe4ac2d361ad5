//! Settings as people paste and save them.

use rouse_tests::{
    certs::{Authority, Secrets},
    platform::Platform,
    ports::Port,
    process::{filter_module, rouse},
    replica::Replica,
    stack::Plan,
    valkey::Valkey,
    wait::until,
};

use crate::{
    A,
    cli::{assert_stops, run_rouse},
    doctor::assert_finds,
};

/// With a byte order mark and CRLF, in UTF-8 and in UTF-16.
fn as_windows_saves(text: &str) -> [Vec<u8>; 2] {
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    [text.into_bytes(), utf16]
}

#[tokio::test]
async fn a_valkey_url_logs_in_or_says_what_is_wrong_with_it() {
    let valkey = Valkey::start(&["--requirepass", "s3cr3t%zz"]).await;
    for login in [":s3cr3t%25zz", ":s3cr3t%zz", "s3cr3t%zz", "default:s3cr3t%25zz"] {
        let url = format!(" redis://{login}@{}/0\r", valkey.port);
        let finished = run_rouse(&["doctor", "--valkey", &url]).await;
        assert!(finished.succeeded, "{login}: {}{}", finished.stdout, finished.stderr);
    }
    assert_finds(&["--valkey", &format!("redis://:s3cr3t%41@{}", valkey.port)], &["%25"]).await;
    for (url, named) in [
        (format!("rediss://:s3cr3t@{}/0?ssl_cert_reqs=none", valkey.port), "no query"),
        (format!("redis://:s3cr3t%ff@{}", valkey.port), "percent-encode any of / ? # @ , %"),
    ] {
        assert_stops(&["doctor", "--valkey", &url], &["--valkey", named]).await;
    }
}

#[tokio::test]
async fn credentials_saved_on_windows_work_or_are_named() {
    let (authority, files) = (Authority::default(), Secrets::default());
    let platform = Platform::with_tls(Some(authority.issue().server_tls(&[])), None);
    let (url, module) = (platform.url(), filter_module().display().to_string());
    for (ca, token) in
        as_windows_saves(&authority.pem()).into_iter().zip(as_windows_saves("token\n"))
    {
        let (ca, token) = (files.put_bytes("ca", &ca), files.put_bytes("token", &token));
        let flags = ["--backend", &url, "--backend-ca", &ca, "--backend-token-file", &token];
        let finished = run_rouse(&[&["doctor", "--actor", A], &flags[..]].concat()).await;
        assert!(finished.succeeded, "{}{}", finished.stdout, finished.stderr);
        assert_eq!(platform.resumes(A).last().unwrap().headers["authorization"], "Bearer token");

        let words = ["envoy-config", "--wasm", &module, "--upstream-ca", &ca];
        assert_stops(&words, &["--upstream-ca", "byte order mark"]).await;
    }
    let token = files.put("token", "Bearer s3cr3t");
    let words = ["doctor", "--backend", &url, "--backend-token-file", &token];
    assert_stops(&words, &["--backend-token-file", "without `Bearer`"]).await;
}

#[tokio::test]
async fn otel_variables_that_cannot_be_followed_are_named() {
    let (platform, nobody) = (Platform::start(), format!("http://{}", Port::free()));
    for (endpoint, variable, value) in [
        ("https://127.0.0.1:1", "OTEL_EXPORTER_OTLP_ENDPOINT", "https://127.0.0.1:1"),
        (&nobody, "OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"),
    ] {
        let mut serve = rouse("serve");
        serve.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint).env(variable, value);
        let replica = Replica::start_as(serve, &["--backend", &platform.url()]).await;
        replica.process.logs(&["traces are not exported", "OTEL_EXPORTER_OTLP_"]).await;
    }
}

#[tokio::test]
async fn the_least_max_memory_is_enough_to_serve() {
    let module = filter_module().display().to_string();
    assert_stops(
        &["envoy-config", "--wasm", &module, "--max-memory=16MiB"],
        &["--max-memory", "40MiB"],
    )
    .await;
    let stack =
        Plan { envoy: &["--max-memory=40MiB"], envoy_workers: 2, ..Plan::default() }.start().await;
    let pressure = "overload.envoy.resource_monitors.fixed_heap.pressure";
    until("the heap is measured", async || stack.envoy.stat(pressure).await > 0).await;
    stack.get(A).send().await.assert_served_by(A);
}
