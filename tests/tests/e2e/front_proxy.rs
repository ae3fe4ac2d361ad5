//! Rouse behind the nginx config that the manual gives, and what the manual says Envoy rules out.

use http::Method;
use rouse_proto::FORWARDING_HEADERS;
use rouse_tests::{
    client::Call,
    guide::blocks_in,
    ports::Port,
    process::{Process, tool},
    run::Folder,
    stack::{Plan, Stack},
};

use crate::A;

#[tokio::test]
async fn the_manuals_nginx_snippet_keeps_the_port_carries_websockets_and_lets_nothing_be_forged() {
    let stack = Plan { envoy: &["--trusted-hops=1"], ..Plan::default() }.start().await;
    let manual = include_str!("../../../docs/behind-a-proxy.md");
    let snippet = blocks_in(manual, "nginx").next().unwrap();
    let (folder, port) = (Folder::default(), Port::free());
    let snippet = snippet.replace("rouse:8080", &stack.envoy.address.to_string());
    let scratch = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    folder.write(
        "nginx.conf",
        &format!(
            "user root root; daemon off; master_process off; pid pid; events {{}}
        http {{ access_log off; {scratch} server {{ listen {port}; {snippet} }} }}"
        ),
    );
    let mut nginx = tool("nginx");
    nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path(""));
    let mut nginx = Process::start(nginx);
    nginx.until_listening(&port).await;

    let host = format!("a.demo.localhost:{}", port.number());
    let forged = [&FORWARDING_HEADERS[..], &["x-forwarded-proto"]].concat();
    let call = forged
        .iter()
        .fold(Call::new(port.address, &host), |call, name| call.header(name, "203.0.113.9"));
    let echo = call.send().await.assert_served_by(A);
    assert_eq!(echo.authority, host);
    assert!(echo.headers.values().all(|value| !value.contains("203.0.113.9")), "{echo:?}");
    assert_eq!(Call::new(port.address, &host).websocket().send().await.text(), "ping");
    Call::new(port.address, &host).post(vec![0; 2 << 20]).send().await.assert_served_by(A);
}

#[tokio::test]
async fn options_for_the_whole_server_gets_the_bare_404_that_the_manual_lists() {
    let stack = Stack::start().await;
    let reply = stack.get(A).method(Method::OPTIONS).path("*").send().await;
    assert_eq!((reply.status, reply.header("x-rouse-reason")), (404, ""));
    assert_eq!(stack.platform.lookups(A), 0);
    assert!(include_str!("../../../docs/reference/requests.md").contains("`OPTIONS *`"));
}
