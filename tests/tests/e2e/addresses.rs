//! The ways in which a backend may write an address.

use std::{fs, process::Command};

use rouse_proto::Reason;
use rouse_tests::{
    certs::Secrets,
    host::{Guard, Host},
    platform::{Platform, Reply},
    ports::Port,
    process::run,
    replica::{Replica, rouse_with_hosts},
    stack::{Stack, envoy_for},
};
use serde_json::json;

use crate::{A, B};

fn run_at(platform: &Platform, actor: &str, host: &str) {
    let address = format!("{host}:{}", platform.run(actor).address.port());
    let reply = Reply::Body(json!({"address": address, "unknown": []}).to_string());
    platform.script(actor, |script| script.lookup = reply);
}

#[tokio::test]
async fn a_host_name_and_ipv4_written_as_ipv6_are_served() {
    let stack = Stack::start().await;
    for (actor, host) in [(A, "localhost"), (B, "[::ffff:127.0.0.1]")] {
        run_at(&stack.platform, actor, host);
        stack.get(actor).send().await.assert_served_by(actor);
    }
}

#[tokio::test]
async fn of_a_names_addresses_the_one_that_listens_is_used() {
    let (platform, files) = (Platform::start(), Secrets::default());
    let hosts =
        "127.0.0.3 many.test\n127.0.0.2 many.test\n127.0.0.1 many.test\n127.0.0.4 many.test\n";
    let replicas = [Replica::start_as(
        rouse_with_hosts("serve", hosts, &files),
        &["--backend", &platform.url()],
    )
    .await];
    let envoy = envoy_for(&replicas, &[]).await;
    for last_byte in 1..=4 {
        let (actor, port) = (format!("demo/n{last_byte}"), Port::free());
        let address = ([127, 0, 0, last_byte], port.number()).into();
        let host = Host::new(address, Guard::None, Default::default(), None);
        host.set_tenant(Some(&actor));
        host.listen();
        let reply = json!({"address": format!("many.test:{}", port.number())}).to_string();
        platform.script(&actor, |script| script.lookup = Reply::Body(reply));
        envoy.get(&actor).send().await.assert_served_by(&actor);
    }
}

#[tokio::test]
async fn names_that_hang_take_one_thread_each_and_cost_no_other_actor() {
    let (platform, files) = (Platform::start(), Secrets::default());
    // The resolver reads this file for any name with no dot that /etc/hosts lacks, and blocks.
    let pipe = files.put("aliases", "") + ".fifo";
    let mut make_pipe = Command::new("mkfifo");
    make_pipe.arg(&pipe);
    assert!(run(make_pipe).await.succeeded);
    let mut serve = rouse_with_hosts("serve", "127.0.0.1 healthy.test\n", &files);
    serve.env("HOSTALIASES", pipe);
    let replicas = [Replica::start_as(serve, &["--backend", &platform.url()]).await];
    let (envoy, pid) = (envoy_for(&replicas, &[]).await, replicas[0].process.pid());
    let threads = || fs::read_dir(format!("/proc/{pid}/task")).unwrap().count();
    let threads_before = threads();

    let slow: Vec<_> = (0..20).map(|number| format!("demo/slow{number}")).collect();
    slow.iter().for_each(|actor| run_at(&platform, actor, &actor[5..]));
    run_at(&platform, A, "healthy.test");
    let stuck = slow.iter().cycle().take(100).map(|actor| envoy.get(actor).hold(4000).start());
    let stuck: Vec<_> = stuck.collect();
    replicas[0].process.logs(&["cannot resolve slow", "no answer yet"]).await;
    for _ in 0..50 {
        envoy.get(A).hold(2000).send().await.assert_served_by(A);
    }
    for call in stuck {
        call.await.unwrap().assert_refused(Reason::BackendUnavailable);
    }
    assert!((20..=25).contains(&(threads() - threads_before)), "{}", threads() - threads_before);
}
