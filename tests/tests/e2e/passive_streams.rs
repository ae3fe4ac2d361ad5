//! Passive streams that are open when their actor is paused.

use rouse_tests::{
    run::{Folder, process_state},
    wait::until,
};

/// It streams for good at `/events`, and never answers at `/poll`.
const PROGRAM: &str = "require('http').createServer((request, response) => {
  if (request.url == '/events') setInterval(() => response.write('data: x\\n\\n'), 100);
  else if (request.url != '/poll') response.end(String(process.pid));
  console.log('got', request.url);
}).listen(process.env.PORT, '127.0.0.1')";

#[tokio::test]
async fn they_last_while_it_is_awake_and_end_once_it_is_paused() {
    let folder = Folder::with(
        "actors:
          a:
            command: [node, app.js]
            sleep: pause
            idle: 3s
            passive: [{ path: /events }, { path: /poll }]",
    );
    folder.write("app.js", PROGRAM);
    let run = folder.run(&[]).await;
    let pid = rustix::process::Pid::from_raw(run.get("a").send().await.text().parse().unwrap());
    // The second round shows that an earlier sleep ends no stream that came after it.
    for _ in 0..2 {
        run.get("a").send().await.assert_served();
        let [events, poll] =
            ["/events", "/poll"].map(|path| tokio::spawn(run.get("a").path(path).try_send()));
        until("it is paused", async || {
            let has_ended = events.is_finished() || poll.is_finished();
            let is_paused = process_state(pid.unwrap()) == Some('T');
            assert!(is_paused || !has_ended, "a stream ended while its actor ran");
            is_paused
        })
        .await;
        until("both have ended", async || events.is_finished() && poll.is_finished()).await;
        assert!(events.await.unwrap().is_err(), "a stream that is cut must not look whole");
        let poll = poll.await.unwrap().unwrap();
        assert_eq!((poll.status, poll.header("x-rouse-reason")), (503, ""));
    }
}
