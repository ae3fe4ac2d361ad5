//! Who is stuck, and why: the page, the command and the metrics.

use rouse_tests::{browser::Browser, platform::Reply, stack::Stack, wait::until};
use serde_json::json;
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::{A, B, C, cli::run_rouse};

#[tokio::test]
async fn the_holder_and_a_follower_both_name_the_obstacle() {
    let stack = Stack::start().await;
    stack.platform.on_resume(A, Reply::Status(409, "backup\x1b[2J running"));
    let _calls = stack.hold_on_every_replica(A).await;
    stack.platform.until_resumes(A, 2).await;
    let holder = stack.holder(A).await.unwrap();

    for (index, replica) in stack.replicas.iter().enumerate() {
        let role = if index == holder { "holder" } else { "follower" };
        let series =
            format!("rouse_resumes_under_way{{role=\"{role}\",obstacle=\"actor_locked\"}}");
        replica.until_metric(&series, 1).await;

        let resume = replica.status().await["resumes"][0].clone();
        let expected =
            json!([A, format!("node-{holder}"), "actor_locked", replica.waiters().await]);
        assert_eq!(
            json!(["actor", "holder", "obstacle", "waiters"].map(|key| &resume[key])),
            expected
        );
        assert!(resume["attempts"].as_u64() >= Some(2) && resume["age_ms"].as_u64() > Some(0));

        let printed = run_rouse(&["status", "--admin", &replica.admin.to_string()]).await.stdout;
        let row = printed.lines().find(|line| line.starts_with(A)).unwrap();
        assert!(row.contains("actor_locked") && row.contains(&format!("node-{holder}")), "{row}");
        assert!(!printed.contains('\x1b'));
        assert!(!replica.admin("/metrics").send().await.text().contains(A));
    }
}

#[tokio::test]
async fn a_replica_with_no_waiters_lists_the_others_resumes_and_a_lost_store() {
    let mut stack = Stack::start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let _waiter = stack.replicas[0].wake(A, 20_000);
    stack.platform.until_resumes(A, 1).await;
    let resume = stack.replicas[1].status().await["resumes"][0].clone();
    assert_eq!((&resume["holder"], &resume["waiters"]), (&json!("node-0"), &json!(0)));

    stack.valkey.process.kill();
    until("it says so", async || stack.replicas[0].status().await["store"]["up"] == false).await;
    assert_eq!(stack.replicas[0].status().await["resumes"][0]["actor"], A);
}

#[tokio::test]
async fn stalled_status_readers_hold_up_no_request() {
    let stack = Stack::start().await;
    let mut readers = Vec::new();
    for replica in stack.replicas.iter().cycle().take(100) {
        let mut reader = TcpStream::connect(replica.admin.address).await.unwrap();
        reader.write_all(b"GET /status HTTP/1.1\r\nhost: slow\r\n").await.unwrap();
        readers.push(reader);
    }
    stack.get(A).hold(2000).send().await.assert_served_by(A);
    assert_eq!(stack.replicas[0].admin("/readyz").send().await.status, 200);
}

#[tokio::test]
async fn the_page_is_live_and_outside_text_stays_text() {
    let (mut stack, browser) = (Stack::start().await, Browser::start().await);
    stack.platform.on_resume(A, Reply::Status(409, "a snapshot is being written"));
    stack.platform.on_resume(B, Reply::Status(503, "no free workers"));
    stack.platform.on_resume(C, Reply::Stall);
    let hold = |(replica, actor): (usize, _)| stack.replicas[replica].wake(actor, 60_000);
    let mut waiters = [(0, A), (0, A), (0, A), (1, B)].map(hold).into_iter().collect::<Vec<_>>();
    stack.platform.until_resumes(A, 1).await;
    stack.platform.until_resumes(B, 10).await;
    waiters.extend([(1, A), (0, B), (0, C)].map(hold));

    for replica in stack.replicas.iter().rev() {
        browser.open(&format!("http://{}/", replica.admin)).await;
        for text in ["demo/a\tnode-0", "actor_locked", "demo/b\tnode-1", "no_capacity", C] {
            browser.until_shows(text).await;
        }
    }

    let markup = "<img src=x><script>document.title='run'</script>";
    stack.platform.on_resume(A, Reply::Status(409, markup));
    browser.until_shows(markup).await;
    assert_eq!(
        browser.evaluate("[document.images.length, document.title]").await,
        json!([0, "Rouse"])
    );
    let outside =
        "performance.getEntriesByType('resource').filter(r => !r.name.startsWith(location.origin))";
    assert_eq!(browser.evaluate(outside).await, json!([]));

    [A, B, C].iter().for_each(|actor| stack.platform.on_resume(actor, Reply::Normal));
    browser.until_shows("No wakes are under way").await;
    stack.replicas[0].process.kill();
    browser.until_shows("not answering").await;
    waiters.iter().for_each(|waiter| waiter.abort());
}
