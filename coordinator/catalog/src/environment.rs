//! This module works out where, as whom and with which variables an actor's commands run, from the
//! keys `dir`, `user`, `env` and `env_file`. The backends ask at each start, so that a changed file
//! or a new account needs no reload.

use std::{
    collections::BTreeMap,
    env, fs, io,
    path::{Path, PathBuf},
};

use rouse_proto::ActorId;
use rouse_system::{Account, Invocation};

use crate::{ActorSpec, Words, env_file, file::read_opened};

/// The largest file of variables, in bytes.
const LARGEST_ENV_FILE: u64 = 1 << 20;

/// Replaces a `~` at the start of a path with `home`, or with the home folder of Rouse's own user.
pub fn expand_home(path: &str, home: Option<&Path>) -> PathBuf {
    let rest = path.strip_prefix("~/").or((path == "~").then_some(""));
    let expanded =
        rest.and_then(|rest| Some(home.map(Path::to_owned).or_else(env::home_dir)?.join(rest)));
    expanded.map_or_else(|| path.into(), |path| path.components().collect())
}

/// Replaces the placeholder `{key}`, which may also be written `${key}`.
pub fn fill(text: &str, key: &str, value: &str) -> String {
    text.replace(&format!("${{{key}}}"), value).replace(&format!("{{{key}}}"), value)
}

impl ActorSpec {
    /// Returns the `user` key as it is written, if there is one.
    pub fn user(&self) -> Option<&str> {
        self.key(|keys| &keys.user).map(String::as_str)
    }

    /// Returns the account that the actor's commands run as, or `None` for Rouse's own. A client
    /// chooses a family member's name, so that name cannot select a system account or group.
    pub fn account_of(&self, actor: &ActorId) -> Result<Option<Account>, String> {
        let Some(written) = self.user() else { return Ok(None) };
        let account = Account::find(&fill(written, "name", actor.name()))?;
        let (user, group) = written.split_once(':').unwrap_or((written, ""));
        let selects_system = |part: &str, id| part.contains("{name}") && Account::is_system_id(id);
        if self.is_family
            && (selects_system(user, account.uid) || selects_system(group, account.gid))
        {
            return Err("a family's name may not select root or a system account".into());
        }
        Ok(Some(account))
    }

    /// Returns a path from the actor's keys, with `{name}` and `~` filled in. A relative one starts
    /// at `folder`.
    fn path_of(&self, actor: &ActorId, folder: &Path, written: &str) -> PathBuf {
        let account = written.starts_with('~').then(|| self.account_of(actor).ok()?).flatten();
        let home = account.as_ref().map(|account| account.home.as_path());
        folder.join(expand_home(&fill(written, "name", actor.name()), home))
    }

    /// Returns the folder that the actor's commands run in.
    pub fn dir_of(&self, actor: &ActorId) -> PathBuf {
        let dir = self.key(|keys| &keys.dir);
        dir.map_or_else(|| self.folder.to_path_buf(), |dir| self.path_of(actor, &self.folder, dir))
    }

    /// Returns the files of variables as they are written, in the order in which they are read.
    pub fn env_files(&self) -> &[String] {
        self.key(|keys| &keys.env_file).map(Words::all).unwrap_or_default()
    }

    /// Reads the actor's files of variables, of which a later one wins. Their values can refer to
    /// the variables in `own`, and to those that the actor inherits from Rouse.
    pub fn read_env_files(
        &self,
        actor: &ActorId,
        account: Option<&Account>,
        own: &BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, String>, String> {
        let outer = |name: &str| {
            let inherited =
                || env::var(name).ok().filter(|_| Invocation::inherits(account, name.as_ref()));
            own.get(name).cloned().or_else(inherited)
        };
        let mut variables = BTreeMap::new();
        for written in self.env_files() {
            let folder = self.folder.canonicalize().unwrap_or_else(|_| self.folder.to_path_buf());
            let path = self.path_of(actor, &folder, written);
            let file = open_plain_file(&path, account.is_some_and(|account| !account.is_current()));
            let text =
                read_opened(file, &path, LARGEST_ENV_FILE).map_err(|error| format!("{error:#}"))?;
            env_file::parse(&text, &outer, &mut variables)
                .map_err(|(line, fix)| format!("{}:{line}: {fix}", path.display()))?;
        }
        Ok(variables)
    }
}

/// Opens a regular file without waiting, as it would for a named pipe. Root reads the file on behalf
/// of another user, who could make it a link to a secret, so for such a user no link is followed.
fn open_plain_file(path: &Path, is_for_another: bool) -> io::Result<fs::File> {
    use rustix::fs::{CWD, Mode, OFlags, openat};
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
    let file = match is_for_another {
        false => openat(CWD, path, flags, Mode::empty())?,
        true => {
            let mut last = rustix::fs::open("/", flags, Mode::empty())?;
            for part in path.components() {
                last = openat(&last, part.as_os_str(), flags | OFlags::NOFOLLOW, Mode::empty())
                    .map_err(|error| match error {
                        rustix::io::Errno::LOOP => io::Error::other(
                            "with `user`, its path may have no symbolic link in it",
                        ),
                        error => error.into(),
                    })?;
            }
            last
        }
    };
    let file = fs::File::from(file);
    file.metadata()?.is_file().then_some(file).ok_or_else(|| io::Error::other("it is not a file"))
}
