//! This module turns an actor's commands into something that can be run, for the command backend
//! and for the `ready` and `busy` checks.
//!
//! The only text that a request can put in a command is the actor's name, which is a DNS label and
//! so needs no quoting.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, bail};
use rouse_catalog::{ActorSpec, Words, expand_home, fill, unset_variable};
use rouse_proto::ActorId;
use rouse_system::{Account, Invocation, describe_exit};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{process::Command, time::timeout};

/// Returns one of the actor's commands as its settings spell it, with no account and no file of
/// variables read. `{port}` and `{name}` are filled in, and `PORT` and `ROUSE_ACTOR` are set.
pub fn as_written(command: &Words, actor: &ActorId, spec: &ActorSpec, port: u16) -> Invocation {
    let port = port.to_string();
    let filled = |text: &String| fill(&fill(text, "port", &port), "name", actor.name());
    let words = match command {
        Words::One(line) => vec!["/bin/sh".into(), "-c".into(), filled(line)],
        Words::List(words) => words.iter().map(filled).collect(),
    };
    let own = spec.env.iter().map(|(name, value)| (name.clone(), filled(value)));
    let given = [("PORT".into(), port.clone()), ("ROUSE_ACTOR".into(), actor.to_string())];
    Invocation { words, dir: spec.dir_of(actor), env: own.chain(given).collect(), account: None }
}

/// Returns one of the actor's commands, ready to run. It fails if the actor's user does not exist,
/// or a file of its variables cannot be read.
pub fn invocation(
    command: &Words,
    actor: &ActorId,
    spec: &ActorSpec,
    port: u16,
) -> Result<Invocation, String> {
    let mut invocation = as_written(command, actor, spec, port);
    let account = spec.account_of(actor)?;
    let home = account.as_ref().map(|account| account.home.as_path());
    for word in invocation.words.iter_mut().filter(|word| word.starts_with("~/")) {
        // The shell expands the `~` in a string by itself.
        if let Words::List(_) = command {
            *word = expand_home(word, home).to_string_lossy().into_owned();
        }
    }
    // A file of variables can refer to the account's own, such as `HOME`.
    let own = account.iter().flat_map(Account::variables);
    let known = own.chain(invocation.env.clone()).collect();
    let mut env = spec.read_env_files(actor, account.as_ref(), &known)?;
    env.append(&mut invocation.env);
    Ok(Invocation { env, account, ..invocation })
}

/// Returns a message if the command is a list whose first word is not a program that can be found.
/// A command that is one string is left to the shell, and gives `None`.
pub fn missing_program(command: &Words, actor: &ActorId, spec: &ActorSpec) -> Option<String> {
    let Words::List(_) = command else { return None };
    let invocation = invocation(command, actor, spec, 0).ok()?;
    let path = invocation.env.get("PATH").map(Into::into).or_else(|| std::env::var_os("PATH"));
    let program = invocation.program();
    let found = which::which_in(program, path, &invocation.dir);
    found.err().map(|_| format!("cannot find the program `{program}`"))
}

/// Returns a message if the command is a string with a `${…}` that nothing sets, such as a macro of
/// llama-swap. The shell would drop that without a word.
pub fn unset_macro(command: &Words, actor: &ActorId, spec: &ActorSpec) -> Option<String> {
    let Words::One(script) = command else { return None };
    let Invocation { words, env, account, .. } =
        script.contains("${").then(|| invocation(command, actor, spec, 0).ok())??;
    let is_set = |name: &str| {
        let is_inherited = std::env::var_os(name).is_some()
            && Invocation::inherits(account.as_ref(), name.as_ref());
        let is_usual =
            ["pid", "PID", "MAINPID", "HOME", "USER", "LOGNAME", "PWD", "PPID"].contains(&name);
        env.contains_key(name) || is_inherited || is_usual
    };
    let inner = unset_variable(words.last()?, is_set)?;
    Some(format!(
        "nothing sets `${{{inner:.60}}}`; write its value there, or {{name}} for the actor's name, or set a variable such as MODEL under `env` and write ${{MODEL}}"
    ))
}

/// Returns a message as `missing_program` does, but also for a shell command that starts with a
/// plain path. Only the shell could tell what any other first word stands for.
pub fn missing_executable(command: &Words, actor: &ActorId, spec: &ActorSpec) -> Option<String> {
    let Words::One(line) = command else { return missing_program(command, actor, spec) };
    let first = line.split_whitespace().find(|word| *word != "exec")?;
    let is_plain = |letter: char| letter.is_alphanumeric() || "/._-~".contains(letter);
    let is_path = first.contains('/')
        && (first.starts_with("~/") || !first.starts_with('~'))
        && first.replace("{name}", "").chars().all(is_plain);
    missing_program(&Words::List(vec![is_path.then(|| first.to_owned())?]), actor, spec)
}

/// Runs a command, and returns whether it exited with status 0. It is an error if the command
/// cannot run, is killed by a signal, or takes longer than `limit`.
pub async fn exits_zero(invocation: &Invocation, limit: Duration) -> anyhow::Result<bool> {
    let mut command = Command::from(invocation.command());
    command.stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    let mut child =
        command.spawn().with_context(|| format!("cannot run `{}`", invocation.program()))?;
    let _group = child.id().and_then(|id| Pid::from_raw(id.cast_signed())).map(ProcessGroupGuard);
    let status = timeout(limit, child.wait()).await.ok();
    let status = status.with_context(|| format!("it took over {limit:?}"))??;
    match status.code() {
        Some(126 | 127) | None => bail!("it {}", describe_exit(status)),
        Some(code) => Ok(code == 0),
    }
}

/// A guard that kills a process group when it is dropped, so that a command leaves nothing behind.
struct ProcessGroupGuard(Pid);

impl Drop for ProcessGroupGuard {
    fn drop(&mut self) {
        let _ = kill_process_group(self.0, Signal::KILL);
    }
}
