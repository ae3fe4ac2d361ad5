//! A program's start: what it waits for, whose port it is, jobs, and the file's forms.

use std::net::TcpListener;

use rouse_proto::Reason;
use rouse_tests::{
    ports::Port,
    run::{Folder, Run, kill, process_state, until_ended},
    wait::until,
};

use crate::run::under_load;

#[tokio::test]
async fn a_stuck_start_says_why_and_ends_when_the_file_is_mended_or_it_is_told_to_sleep() {
    let wrong = Port::free().number();
    let file = format!(
        "actors:
  a: {{ command: PORT={wrong} python3 server.py a }}
  app: {{ command: python3 server.py app, needs: [deaf] }}
  deaf: {{ command: 'echo $$ >>deaf.starts; exec sleep 999' }}
  sick: {{ command: python3 server.py sick, ready: 'exec:false' }}"
    );
    let run = Run::start(&file).await;
    let held = ["a", "sick"].map(|actor| run.get(actor).start());
    run.command(&["wake", "--no-wait", "app"]).await;
    let (listens, fix) = (format!("listen at 127.0.0.1:{wrong}"), format!("`port: {wrong}`"));
    run.until_printed(&["why", "a"], &["waking", "has been starting for", &listens, &fix]).await;
    run.until_printed(&["why", "app"], &["it waits for `deaf`"]).await;
    run.until_printed(&["why", "deaf"], &["none of its processes listens", "ready: exit"]).await;
    run.until_printed(&["why", "sick"], &["`ready` command did not exit 0"]).await;

    assert!(run.folder.finish(&["sleep", "deaf"]).await.stderr.contains("`app` needs it"));
    for actor in ["app", "deaf"] {
        run.command(&["sleep", actor]).await;
        run.until_state(actor, "asleep").await;
    }
    assert_eq!(run.starts("deaf").into_iter().map(process_state).collect::<Vec<_>>(), [None]);

    // A request that waits is held through the restart and the change, and is then served.
    run.command(&["sleep", "a"]).await;
    until("it has been started again", async || run.starts("a").len() == 2).await;
    run.folder
        .save(&file.replace(&format!("PORT={wrong} "), "").replace("exec:false", "exec:true"));
    for request in held {
        request.await.unwrap().assert_served();
    }
    assert_eq!(["a", "sick"].map(|actor| run.starts(actor).len()), [3, 1]);
}

#[tokio::test]
async fn a_stranger_on_the_port_gets_no_request_unless_any_listener_will_do() {
    let [own, any, later] = [Port::free(), Port::free(), Port::free()];
    let run = Run::start(&format!(
        "defaults: {{ command: 'touch {{name}}.began; exec sleep 99' }}
actors:
  own: {{ port: {} }}
  any: {{ port: {}, listener: any }}
  later: {{ port: {}, command: 'sleep 99 & python3 server.py later; wait' }}",
        own.number(),
        any.number(),
        later.number()
    ))
    .await;
    let take = async |actor: &str, port: &Port| {
        until("it has begun", async || run.folder.path(format!("{actor}.began")).exists()).await;
        TcpListener::bind(port.address).unwrap()
    };
    let (reply, _stranger) = tokio::join!(run.get("own").send(), take("own", &own));
    reply.assert_refused(Reason::ActorFailed);
    run.until_printed(
        &["why", "own"],
        &[&format!("(process {})", std::process::id()), "`listener: any`"],
    )
    .await;
    let (woken, _stranger) = tokio::join!(run.command(&["wake", "any"]), take("any", &any));
    assert!(woken.contains(&any.to_string()));

    run.command(&["wake", "later"]).await;
    kill(run.starts("later")[0]);
    until_ended(run.starts("later")[0]).await;
    let _stranger = TcpListener::bind(later.address).unwrap();
    run.get("later").send().await.assert_refused(Reason::ActorFailed);
}

#[tokio::test]
async fn a_server_that_dies_under_its_wrapper_is_restarted_unless_the_wrapper_does_that() {
    let run = Run::start(
        "actors:
  dead: { command: 'echo $$ >>dead.wrappers; sleep 99 & python3 server.py dead; wait', start_timeout: 5s }
  loops: { command: 'echo $$ >>loops.wrappers; while :; do python3 server.py loops; sleep 1; done' }",
    )
    .await;
    let wrappers = async |actor: &str| {
        run.get(actor).send().await.assert_served();
        kill(run.starts(actor)[0]);
        until_ended(run.starts(actor)[0]).await;
        run.get(actor).send().await.assert_served();
        run.folder.pids(&format!("{actor}.wrappers")).len()
    };
    assert_eq!(tokio::join!(wrappers("dead"), wrappers("loops")), (2, 1));
    run.until_printed(&["why", "dead"], &["stopped listening"]).await;
}

#[tokio::test]
async fn a_job_runs_once_and_first_until_it_has_slept_and_one_that_fails_fails_what_needs_it() {
    let run = Run::start(
        "actors:
  migrate: { command: 'sleep 0.5; echo job >>order', ready: exit, stop: echo undo >>order }
  app: { command: 'echo app >>order; exec python3 server.py app', needs: [migrate] }
  broken: { command: 'echo no such table; exit 3', ready: exit }
  doomed: { command: python3 server.py doomed, needs: [broken] }
  watch: { command: 'python3 server.py watch & cat; kill $!', needs: [worker] }
  worker: { command: 'sleep 0.3; sleep 99 & echo $! >>worker.starts', ready: none, hosts: [] }",
    )
    .await;
    run.get("app").send().await.assert_served();
    kill(run.child("coordinator"));
    run.get("watch").send().await.assert_served();
    let keeper = run.keeper("migrate").unwrap();
    kill(keeper);
    until("the job has a new keeper", async || {
        run.keeper("migrate").is_some_and(|now| now != keeper)
    })
    .await;
    run.command(&["restart", "app"]).await;
    assert_eq!(run.why("migrate").await["state"], "awake");
    for actor in ["app", "migrate"] {
        run.command(&["sleep", actor]).await;
    }
    run.get("app").send().await.assert_served();
    assert_eq!(run.folder.read("order").replace('\n', " "), "job app app undo job app ");

    run.get("migrate").send().await.assert_refused(Reason::InvalidActor);
    run.get("doomed").send().await.assert_refused(Reason::ActorFailed);
    run.until_printed(&["why", "broken"], &["status 3", "no such table"]).await;
    assert_eq!(run.starts("doomed"), []);
    let workers = run.starts("worker");
    assert!(workers.len() == 1 && process_state(workers[0]).is_some(), "a worker may fork");
}

#[tokio::test]
async fn a_rename_under_load_fails_no_request_and_starts_no_second_copy() {
    let port = Port::free();
    let file = |round| {
        format!(
            "actors:
  fixed{round}: {{ command: python3 server.py fixed, hosts: fixed.localhost, port: {} }}
  free{round}: {{ command: python3 server.py free {round}, hosts: free.localhost }}",
            port.number()
        )
    };
    let run = Run::start(&file(0)).await;
    let renames = async {
        for round in 1..=3 {
            until("both run", async || {
                ["fixed", "free"].map(|one| run.starts(one).len()) == [round; 2]
            })
            .await;
            if round < 3 {
                run.folder.save(&file(round));
            }
        }
        run.until_state("fixed2", "awake").await;
    };
    under_load(&run, "fixed", under_load(&run, "free", renames)).await;
    assert_eq!([run.folder.read("fixed.twice"), run.folder.read("free.twice")], ["", ""]);
}

#[tokio::test]
async fn the_file_is_read_as_people_write_it() {
    let (folder, port) = (Folder::default(), Port::free());
    folder.write(
        "rouse.yml",
        &format!(
            "x-common: &common
  idle: 5 min
  dir: ~
  env_file: [~/first.env, second.env]
actors:
  a:
    <<: *common
    command: [~/serve, '${{port}}', '${{name}}']
    env: {{ OWN: from env }}
    port: \"{}\"
    group: g
    max_awake: '2'",
            port.number()
        ),
    );
    folder.write_script(
        "home/serve",
        "echo \"$2|$OWN|$BOTH|$URL|$LEAK\" >index.html; exec python3 -m http.server $1",
    );
    folder.write("home/first.env", "\u{feff}OWN=from file\r\nBOTH=first\r\nHOST=db # Note\r\n");
    folder.write("second.env", "BOTH='second one'\nURL=${HOST}:$PORT\nLEAK=${ROUSE_SECRET:-none}");
    let run = folder.run(&[]).await;
    assert!(run.command(&["check"]).await.contains("a.localhost"));
    let expected = format!("a|from env|second one|db:{}|none\n", port.number());
    assert_eq!(run.get("a").send().await.text(), expected);
    assert!(run.folder.path("home/index.html").exists());

    run.command(&["sleep", "a"]).await;
    run.folder.write("second.env", "A=1\nTOKEN=\"hunter2");
    run.get("a").send().await.assert_refused(Reason::ActorFailed);
    let why = run.until_printed(&["why", "a"], &["second.env:2: the value has no closing"]).await;
    assert!(!(why + &run.process.log()).contains("hunter2"));
}

#[tokio::test]
async fn check_names_an_unknown_user_or_signal_and_a_bad_env_file_by_its_line() {
    for (key, is_refused, said) in [
        ("user: no-such-user", true, "actors.a.user: there is no user `no-such-user`"),
        ("user: root:no-such-group", true, "there is no group `no-such-group`"),
        ("stop_signal: TREM", true, "actors.a.stop_signal: there is no signal `TREM`"),
        ("env_file: missing.env", true, "actors.a.env_file: cannot read"),
        ("env_file: [bad.env]", true, "bad.env:2: write NAME=value"),
        ("env_file: .", true, "it is not a file"),
        ("hold: 5M", true, "M means months"),
        ("stop: kill {pid}: now", true, "quotes"),
        ("cmdStop: x", true, "Rouse's key for that is `stop`"),
        ("stop: docker stop ${MODEL_ID}", false, "nothing sets `${MODEL_ID}`"),
    ] {
        let folder = Folder::with(&format!("actors:\n  a:\n    command: x\n    {key}\n"));
        folder.write("bad.env", "A=1\nmy hunter2\n");
        let checked = folder.finish(&["check"]).await;
        let has_all = checked.stderr.contains("rouse.yaml:4: ") && checked.stderr.contains(said);
        assert!(checked.succeeded != is_refused && has_all, "{key}: {}", checked.stderr);
        assert!(!checked.stderr.contains("hunter2"));
    }
    let family = Folder::with(
        "defaults:\n  env_file: gone.env\nactors:\n  x/{name}: { command: x, user: '{name}' }",
    );
    assert!(family.finish(&["check"]).await.stderr.contains("rouse.yaml:2: defaults.env_file"));
}
