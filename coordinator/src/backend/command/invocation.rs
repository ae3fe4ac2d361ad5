//! An actor's commands, filled in. All that a request can put there is a DNS label.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, bail};
use rouse_proto::ActorId;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{process::Command, time::timeout};

use crate::{
    process::{describe_exit, keeper::Invocation},
    settings::{Spec, Words},
};

pub fn invocation(command: &Words, actor: &ActorId, spec: &Spec, port: u16) -> Invocation {
    let port = port.to_string();
    let fill = |text: &String| text.replace("{port}", &port).replace("{name}", actor.name());
    let words = match command {
        Words::One(line) => vec!["/bin/sh".into(), "-c".into(), fill(line)],
        Words::List(words) => words.iter().map(fill).collect(),
    };
    let own = spec.env.iter().map(|(name, value)| (name.clone(), fill(value)));
    let given = [("PORT".into(), port.clone()), ("ROUSE_ACTOR".into(), actor.to_string())];
    Invocation { words, dir: spec.dir_of(actor), env: own.chain(given).collect() }
}

/// What is wrong, if the first word of a command is plainly a program that is not there.
pub fn missing_program(command: &Words, actor: &ActorId, spec: &Spec) -> Option<String> {
    let Words::List(_) = command else { return None };
    let invocation = invocation(command, actor, spec, 0);
    let path = invocation.env.get("PATH").map(Into::into).or_else(|| std::env::var_os("PATH"));
    let program = invocation.program();
    which::which_in(program, path, &invocation.dir)
        .err()
        .map(|_| format!("cannot find the program `{program}`"))
}

/// Like `missing_program`, but it also looks at a shell command that starts with a plain path. Only
/// the shell could tell what any other first word stands for.
pub fn missing_executable(command: &Words, actor: &ActorId, spec: &Spec) -> Option<String> {
    let Words::One(line) = command else { return missing_program(command, actor, spec) };
    let first = line.split_whitespace().find(|word| *word != "exec")?;
    let is_plain = |letter: char| letter.is_alphanumeric() || "/._-".contains(letter);
    let is_path = first.contains('/') && first.replace("{name}", "").chars().all(is_plain);
    missing_program(&Words::List(vec![is_path.then(|| first.to_owned())?]), actor, spec)
}

/// Whether a command exits 0. It is an error if it cannot run, or takes too long.
pub async fn says_yes(invocation: &Invocation, limit: Duration) -> anyhow::Result<bool> {
    let mut command = Command::from(invocation.command());
    command.stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    let mut child =
        command.spawn().with_context(|| format!("cannot run `{}`", invocation.program()))?;
    let _group = child.id().and_then(|id| Pid::from_raw(id.cast_signed())).map(Group);
    let status = timeout(limit, child.wait()).await.ok();
    let status = status.with_context(|| format!("it took over {limit:?}"))??;
    match status.code() {
        Some(126 | 127) | None => bail!("it {}", describe_exit(status)),
        Some(code) => Ok(code == 0),
    }
}

/// Ends whatever a command leaves behind.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = kill_process_group(self.0, Signal::KILL);
    }
}
