//! This module turns a command line, with its folder, variables and user, into a process that can
//! be spawned. Keepers use it for programs, and the coordinator for `ready` and `busy` commands.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    path::PathBuf,
    process::{Command, Stdio},
};

use serde::{Deserialize, Serialize};

use super::{Account, keeper::HUGE_PAGES};

/// The variables that another user's command inherits from Rouse, beside those that start with
/// `LC_`. Any other may hold a secret of Rouse's user.
const SHARED_WITH_OTHER_USERS: [&str; 4] = ["PATH", "LANG", "LANGUAGE", "TZ"];

/// A program's command line and environment, with every placeholder filled in. It has no `Debug`,
/// so that the values of its variables cannot be logged.
#[derive(Clone, Serialize, Deserialize)]
pub struct Invocation {
    /// The program, followed by its arguments.
    pub words: Vec<String>,
    /// The program's working directory.
    pub dir: PathBuf,
    /// The variables that are added to those which the program inherits.
    pub env: BTreeMap<String, String>,
    /// The account to run as, or `None` for Rouse's own.
    pub account: Option<Account>,
}

impl Invocation {
    /// Returns the first word of the command line, or an empty string if there is none.
    pub fn program(&self) -> &str {
        self.words.first().map_or("", String::as_str)
    }

    /// Returns whether a command that runs as `account` gets Rouse's own value of a variable.
    pub fn inherits(account: Option<&Account>, name: &OsStr) -> bool {
        let starts_with = |start: &str| name.as_encoded_bytes().starts_with(start.as_bytes());
        match account.filter(|account| !account.is_current()) {
            Some(_) => starts_with("LC_") || SHARED_WITH_OTHER_USERS.iter().any(|own| name == *own),
            // The `ROUSE_*` variables may hold Rouse's own passwords.
            None => !starts_with("ROUSE_") && name != HUGE_PAGES,
        }
    }

    /// Returns the command that runs the program, with no standard input.
    pub fn command(&self) -> Command {
        let (mut command, account) = (Command::new(self.program()), self.account.as_ref());
        for (name, _) in std::env::vars_os().filter(|(name, _)| !Self::inherits(account, name)) {
            command.env_remove(name);
        }
        command.envs(account.into_iter().flat_map(Account::variables));
        match account.filter(|account| !account.is_current()) {
            Some(account) => switch_user(&mut command, account, self.dir.clone()),
            None => _ = command.current_dir(&self.dir),
        }
        command.args(self.words.iter().skip(1));
        command.env("PWD", &self.dir).envs(&self.env).stdin(Stdio::null());
        command
    }
}

/// Makes the command take on the account, and enter `dir` with that account's rights.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "the standard library has no stable way to set a child's groups")]
fn switch_user(command: &mut Command, account: &Account, dir: PathBuf) {
    use std::{
        ffi::CString,
        os::unix::{ffi::OsStringExt, process::CommandExt},
    };

    use rustix::thread::{Gid, Uid, set_thread_gid, set_thread_groups, set_thread_uid};

    let groups: Vec<_> = account.groups.iter().map(|id| Gid::from_raw(*id)).collect();
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    let dir = CString::new(dir.into_os_string().into_vec()).unwrap_or_default();
    let switch = move || {
        set_thread_groups(&groups)?;
        set_thread_gid(gid)?;
        set_thread_uid(uid)?;
        Ok(rustix::process::chdir(dir.as_c_str())?)
    };
    // SAFETY: The closure runs between fork and exec, where it makes only plain system calls. It
    // allocates nothing and takes no lock.
    unsafe { command.pre_exec(switch) };
}

/// Makes the command take on the account's user and group, with no further groups.
#[cfg(not(target_os = "linux"))]
fn switch_user(command: &mut Command, account: &Account, dir: PathBuf) {
    use std::os::unix::process::CommandExt;
    command.uid(account.uid).gid(account.gid).current_dir(dir);
}
