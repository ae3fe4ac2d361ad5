//! This module looks up the user and groups that a command is to run as. The catalog finds the
//! [`Account`] for an actor's `user` key, and an `Invocation` switches to it.

use std::{ffi::CString, io, path::PathBuf};

use nix::unistd::{Gid, Group, Uid, User};
use serde::{Deserialize, Serialize};

/// The lowest id that Linux distributions give to a person's account or group.
const FIRST_PERSONAL_ID: u32 = 1000;
/// The ids above that which belong to systemd's dynamic users and to `nobody`.
const HIGH_SYSTEM_IDS: std::ops::RangeInclusive<u32> = 61_184..=65_535;

/// A user of this machine, with the groups that a process of theirs has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// The user's name, or their id in digits if the machine has no entry for them.
    pub name: String,
    /// The id of the user.
    pub uid: u32,
    /// The id of the group that owns the files which the process creates.
    pub gid: u32,
    /// The ids of all the groups that the user is a member of.
    pub groups: Vec<u32>,
    /// The user's home folder.
    pub home: PathBuf,
    /// The user's login shell, which programs such as terminals start.
    pub shell: PathBuf,
}

impl Account {
    /// Looks up `USER` or `USER:GROUP`. Each part is a name or an id. A user id that has no entry
    /// is accepted only with a group, since it has no group of its own.
    pub fn find(text: &str) -> Result<Self, String> {
        let (name, group) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let gid = group.map(find_group).transpose()?;
        let id = parse_id(name);
        let user = id.map_or_else(|| User::from_name(name), |id| User::from_uid(Uid::from_raw(id)));
        let user = user.map_err(|error| format!("cannot look up the user `{name}`: {error}"))?;
        match (user, id, gid) {
            (Some(user), ..) => {
                let gid = gid.unwrap_or(user.gid.as_raw());
                let groups = groups_of(&user.name, gid)
                    .map_err(|error| format!("cannot look up the groups of `{name}`: {error}"))?;
                let (uid, home) = (user.uid.as_raw(), user.dir);
                Ok(Self { name: user.name, uid, gid, groups, home, shell: user.shell })
            }
            (None, Some(uid), Some(gid)) => {
                let (home, shell) = ("/".into(), "/bin/sh".into());
                Ok(Self { name: name.into(), uid, gid, groups: vec![gid], home, shell })
            }
            _ => Err(format!("there is no user `{name}` on this machine")),
        }
    }

    /// Returns the environment variables that tell a program whose it is.
    pub fn variables(&self) -> [(String, String); 4] {
        let [home, shell] =
            [&self.home, &self.shell].map(|path| path.to_string_lossy().into_owned());
        let all = [
            ("USER", self.name.clone()),
            ("LOGNAME", self.name.clone()),
            ("HOME", home),
            ("SHELL", shell),
        ];
        all.map(|(name, value)| (name.into(), value))
    }

    /// Returns whether a user's or a group's id is one that is kept for root and system services.
    pub fn is_system_id(id: u32) -> bool {
        id < FIRST_PERSONAL_ID || HIGH_SYSTEM_IDS.contains(&id)
    }

    /// Returns whether this process has the account's user and group already.
    pub fn is_current(&self) -> bool {
        (self.uid, self.gid) == (Uid::effective().as_raw(), Gid::effective().as_raw())
    }

    /// Fails unless this process may run a command as the account.
    pub fn check_is_usable(&self) -> Result<(), String> {
        let fix = || format!("Rouse has to run as root to run a command as `{}`", self.name);
        (Uid::effective().is_root() || self.is_current()).then_some(()).ok_or_else(fix)
    }
}

/// Parses an id. The largest number is left out, since to the kernel it means "do not change".
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id < u32::MAX)
}

fn find_group(name: &str) -> Result<u32, String> {
    let by_name = || Some(Group::from_name(name).ok()??.gid.as_raw());
    parse_id(name).or_else(by_name).ok_or(format!("there is no group `{name}` on this machine"))
}

#[cfg(target_os = "linux")]
fn groups_of(user: &str, gid: u32) -> io::Result<Vec<u32>> {
    let groups = nix::unistd::getgrouplist(&CString::new(user)?, Gid::from_raw(gid))?;
    Ok(groups.into_iter().map(Gid::as_raw).collect())
}

#[cfg(not(target_os = "linux"))]
fn groups_of(user: &str, gid: u32) -> io::Result<Vec<u32>> {
    Ok(CString::new(user).map(|_| vec![gid])?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_and_a_group_are_found_by_name_or_by_id() {
        let ids = |text| Account::find(text).map(|account| (account.uid, account.gid));
        assert_eq!([ids("root"), ids("0"), ids("root:0")], [Ok((0, 0)), Ok((0, 0)), Ok((0, 0))]);
        assert_eq!(ids("54321:54322"), Ok((54321, 54322)));
        for text in ["54321", "no-such-user", "root:no-such-group", "", "root:", "4294967295:1"] {
            assert!(ids(text).unwrap_err().starts_with("there is no"), "{text}");
        }
        assert_eq!([0, 999, 65534].map(Account::is_system_id), [true; 3]);
        assert_eq!([1000, 60_000, 1_000_000].map(Account::is_system_id), [false; 3]);
    }
}
