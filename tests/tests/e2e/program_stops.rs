//! The order in which a program's processes are stopped, and what stops or pauses them.

use std::fs;

use futures_util::future::join_all;
use rouse_tests::{
    ports::Port,
    run::{Folder, Run, cgroup_of, kill, process_state},
    wait::until,
};
use rustix::process::Signal;

use crate::run::under_load;

/// `./notes FILE WORD [COMMAND]` adds the word to the file at each TERM, and then runs the command.
const NOTES: &str = "trap \"echo $2 >>$1; $3\" TERM; touch $1.$2; while :; do sleep 0.05; done";

async fn wake_and_stop(run: &Run, actor: &str) -> String {
    run.get(actor).send().await.assert_served();
    run.command(&["sleep", actor]).await;
    assert!(run.starts(actor).into_iter().all(|pid| process_state(pid).is_none()), "{actor}");
    run.folder.read(actor).replace('\n', " ")
}

#[tokio::test]
async fn a_parent_hears_of_a_stop_before_its_children_and_none_hears_twice() {
    let folder = Folder::with(
        "defaults: { ready: 'exec:test -e {name}.child', stop_timeout: 60s }
actors:
  orderly: { command: ./parent }
  listed: { command: [./parent], ready: 'exec:test -e listed.child' }
  wrapped: { command: ./wrapper, stop_timeout: 2s }
  shell: { command: './notes shell child exit & python3 server.py shell; true' }",
    );
    folder.write_script("notes", NOTES);
    folder.write_script(
        "parent",
        "me=$ROUSE_ACTOR; trap 'sleep 0.5; echo saved >>$me; exit' TERM
         python3 server.py $me & ./notes $me child exit & wait",
    );
    folder.write_script(
        "wrapper",
        "trap 'echo wrapper >>wrapped' TERM
         python3 server.py wrapped & ./notes wrapped child & while :; do wait; done",
    );
    let run = folder.run(&[]).await;
    let heard =
        join_all(["orderly", "listed", "wrapped", "shell"].map(|actor| wake_and_stop(&run, actor)));
    assert_eq!(heard.await, ["saved child ", "saved child ", "wrapper child ", "child "]);
}

#[tokio::test]
async fn another_signal_or_a_command_stops_it_and_a_command_that_fails_or_hangs_is_no_obstacle() {
    let folder = Folder::with(
        "defaults: { command: ./traps server.py, stop_timeout: 60s }
actors:
  signal: { stop_signal: SIGUSR1 }
  command: { stop: 'test {pid} = $(cat {name}.top) && test ${PID} = $MAINPID && kill -USR1 ${pid}' }
  daemon: { command: './traps server.py & sleep 0.1', stop: [sh, -c, 'kill -USR1 {pid}'] }
  fails: { stop: echo no luck; false }
  missing: { stop: [no-such-program] }
  hangs: { stop: 'echo $$ >>hangs.starts; exec sleep 99', stop_timeout: 1s }",
    );
    folder.write_script(
        "traps",
        "me=$ROUSE_ACTOR; echo $$ >$me.top
         for signal in TERM USR1; do trap \"echo $signal >>$me; exit\" $signal; done
         python3 $1 $me & wait",
    );
    let run = folder.run(&[]).await;
    let actors = ["signal", "command", "daemon", "fails", "missing", "hangs"];
    let heard = join_all(actors.map(|actor| wake_and_stop(&run, actor))).await;
    assert_eq!(heard, ["USR1 ", "USR1 ", "USR1 ", "TERM ", "TERM ", ""]);
    let said = run.command(&["logs", "fails"]).await;
    assert!(said.contains("no luck\nrouse: the `stop` command exited with status 1"), "{said}");
    assert!(
        run.command(&["why", "hangs"]).await.contains("within `stop_timeout` (1s), and is killed")
    );
    assert!(run.command(&["logs", "missing"]).await.contains("cannot run the `stop` command"));
}

#[tokio::test]
async fn a_running_program_is_stopped_by_the_settings_as_they_are_now() {
    let file = "defaults: { stop_timeout: 100ms }
actors:
  same: { command: ./slow server.py }
  changed: { command: ./slow server.py }";
    let folder = Folder::with(file);
    folder.write_script(
        "slow",
        "for signal in TERM USR1; do trap \"sleep 1; echo $signal >>$ROUSE_ACTOR; exit\" $signal; done
         python3 $1 $ROUSE_ACTOR & wait",
    );
    let run = folder.run(&[]).await;
    join_all(["same", "changed"].map(|actor| run.get(actor).send())).await;
    let file = file.replace("100ms", "60s, stop_signal: USR1");
    run.folder.save(&file.replace("changed: { command: ./slow ", "changed: { command: ./slow ./"));
    run.process.logs(&["applied the file"]).await;
    let heard = join_all(["same", "changed"].map(async |actor| {
        run.command(&["sleep", actor]).await;
        run.folder.read(actor)
    }));
    assert_eq!(heard.await, ["USR1\n", "TERM\n"]);
}

#[tokio::test]
async fn what_a_crashed_program_leaves_gets_its_stop_timeout_before_the_next_start() {
    let folder = Folder::with(
        "actors:
  a:
    command: echo start >>a; ./notes a child 'sleep 2; echo saved >>a; exit' & exec python3 server.py a
    ready: exec:test -e a.child",
    );
    folder.write_script("notes", NOTES);
    let run = folder.run(&[]).await;
    run.get("a").send().await.assert_served();
    kill(run.starts("a")[0]);
    until("its child has heard", async || run.folder.read("a").contains("child")).await;
    run.get("a").send().await.assert_served();
    assert_eq!(run.folder.read("a"), "start\nchild\nsaved\nstart\n");
    run.until_printed(&["why", "a"], &["stopped by itself", "killed by signal 9"]).await;
}

#[tokio::test]
async fn gunicorn_finishes_the_job_that_a_worker_has_in_progress() {
    let folder = Folder::with(
        "actors:
  web:
    command: gunicorn --workers 2 --bind 127.0.0.1:{port} app:app
    stop_timeout: 60s",
    );
    // The job runs in a process of its own, which a signal to the whole tree would end.
    folder.write(
        "app.py",
        "import subprocess
def app(environ, start_response):
    job = subprocess.run('touch began; until [ -e go ]; do sleep 0.1; done', shell=True)
    start_response('200 OK', [])
    return [b'status %d' % job.returncode]",
    );
    let run = folder.run(&[]).await;
    let job = run.get("web").start();
    until("the job has begun", async || run.folder.path("began").exists()).await;
    let finish = async {
        run.process.logs(&["web | ", "Handling signal: term"]).await;
        run.folder.write("go", "");
    };
    tokio::join!(run.command(&["sleep", "--force", "web"]), finish);
    assert_eq!(job.await.unwrap().text(), "status 0");
}

#[tokio::test]
async fn at_a_shutdown_an_app_can_write_to_its_need_through_the_gateway_to_the_last() {
    let port = Port::free();
    let folder = Folder::with(&format!(
        "actors:
  db: {{ command: python3 server.py db, tcp: '{port}' }}
  app: {{ command: ./app, needs: [db], env: {{ DB: '{port}' }} }}"
    ));
    folder.write_script(
        "app",
        "trap 'sleep 1; curl -s $DB >by-tcp; curl -s -H Host:db.localhost $(cat gateway) >by-host; exit' TERM
         python3 server.py app & wait",
    );
    let mut run = folder.run(&[]).await;
    run.folder.write("gateway", &run.listen.to_string());
    let open = run.get("app").path("/wait/1").start();
    until("the request is open", async || run.folder.path("app.waits").exists()).await;
    run.process.signal(Signal::INT);
    open.await.unwrap().assert_served();
    assert!(run.process.exit().await.success());
    assert_eq!(
        [run.folder.pids("by-tcp"), run.folder.pids("by-host")],
        [run.starts("db"), run.starts("db")]
    );
    assert_eq!(process_state(run.starts("db")[0]), None);
}

#[tokio::test]
async fn a_restart_under_load_fails_no_request_and_gives_a_new_process_even_to_one_that_pauses() {
    let folder = Folder::with(
        "defaults: { command: 'echo $WORD; exec python3 server.py {name}', env_file: .env }
actors: { stops: {}, pauses: { sleep: pause } }",
    );
    folder.write(".env", "WORD=old");
    let run = folder.run(&[]).await;
    join_all(["stops", "pauses"].map(|actor| run.get(actor).send())).await;
    run.folder.write(".env", "WORD=new");
    for actor in ["stops", "pauses"] {
        under_load(&run, actor, run.command(&["restart", actor])).await;
        run.command(&["sleep", actor]).await;
        assert!(run.command(&["restart", actor]).await.contains("woke in"));
        let states: Vec<_> =
            run.starts(actor).into_iter().map(|pid| process_state(pid).is_some()).collect();
        assert_eq!(states, [false, false, true], "{actor}");
        assert!(run.command(&["logs", actor]).await.contains("new\n"));
    }
    fs::remove_file(run.folder.path(".env")).unwrap();
    for actor in ["stops", "pauses"] {
        let refused = run.folder.finish(&["restart", actor]).await;
        assert!(!refused.succeeded && refused.stderr.contains(".env"), "{}", refused.stderr);
        assert_eq!(run.get(actor).send().await.text(), run.starts(actor)[2].to_string());
    }
}

#[tokio::test]
async fn a_shell_with_job_control_does_not_notice_a_pause() {
    let folder = Folder::with(
        "actors: { a: { command: 'python3 jobs.py & exec python3 server.py a', sleep: pause, ready: 'exec:test -e waits' } }",
    );
    // It waits for its job as a shell does, and notes whatever it is told of that.
    folder.write(
        "jobs.py",
        "import os, signal
job = os.spawnlp(os.P_NOWAIT, 'sleep', 'sleep', '99')
open('waits', 'w').write(str(job))
while True:
    _, status = os.waitpid(job, os.WUNTRACED | os.WCONTINUED)
    with open('seen', 'a') as seen: seen.write('stopped ' if os.WIFSTOPPED(status) else 'other ')",
    );
    let run = folder.run(&[]).await;
    let own = cgroup_of(run.process.pid());
    let may_freeze = own
        .as_ref()
        .is_some_and(|own| rustix::fs::access(own, rustix::fs::Access::WRITE_OK).is_ok());
    let mut cgroup = None;
    for _ in 0..3 {
        run.get("a").send().await.assert_served();
        run.command(&["sleep", "a"]).await;
        let job = run.folder.pids("waits")[0];
        until("the job is frozen", async || process_state(job) == Some('T')).await;
        cgroup = cgroup_of(job);
    }
    run.get("a").send().await.assert_served();
    let seen = run.folder.read("seen");
    assert!(!may_freeze || (seen.is_empty() && cgroup != own), "{seen}");
    run.command(&["sleep", "a"]).await;
    drop(run);
    assert!(!may_freeze || !cgroup.unwrap().exists(), "its cgroup is removed");
}
