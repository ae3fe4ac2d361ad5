//! The files that say where the coordinator of a `rouse run` listens. The supervisor writes one in
//! the state folder, from which the next run takes its ports, and one in the user's list of runs,
//! where commands such as `rouse ls` look for a coordinator.

use std::{
    env,
    fs::{self, File},
    io::Write,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::bail;
use rouse_system::{Digest, HostPort, state};
use serde::{Deserialize, Serialize};

const FILE: &str = "run.json";

/// The addresses of one run's coordinator, and the folder that the run belongs to.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunInfo {
    /// The folder of the run's `rouse.yaml`. A command that is run in or below it finds this run.
    pub home: PathBuf,
    /// The address at which this machine reaches the coordinator's gRPC port.
    pub grpc: SocketAddr,
    /// The address at which this machine reaches the coordinator's admin port.
    pub admin: SocketAddr,
    /// The file with the run's operator token. Only the list of runs has it, since the next run does
    /// not need it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_file: Option<PathBuf>,
}

/// A guard that removes the files of a published [`RunInfo`] when it is dropped.
pub struct PublishGuard {
    paths: Vec<PathBuf>,
    /// The run's entry in the list of runs. It stays locked for as long as the run lives, which
    /// tells it from an entry that a crash has left.
    _listed: Option<File>,
}

impl RunInfo {
    /// Returns what a run that did not end cleanly has left in the state folder, if anything.
    pub fn left_in(folder: &Path) -> Option<Self> {
        read(&folder.join(FILE))
    }

    /// Writes the addresses to the state folder, and to the user's list of runs if it can.
    pub(super) fn publish(&self, folder: &Path) -> anyhow::Result<PublishGuard> {
        let (text, mut paths) = (serde_json::to_vec(self)?, vec![folder.join(FILE)]);
        state::replace(&paths[0], serde_json::to_vec(&Self { token_file: None, ..self.clone() })?)?;
        let mut list = || {
            let path = runs()?.join(Digest::default().path(folder).name());
            state::make_private(&runs()?)?;
            let mut file = File::create(&path)?;
            file.lock()?;
            file.write_all(&text)?;
            paths.push(path);
            anyhow::Ok(file)
        };
        // A failure to list the run is ignored, since there may be no home folder. The other
        // commands then need `--admin` or `--coordinator`.
        Ok(PublishGuard { _listed: list().ok(), paths })
    }

    /// Returns the address that a command should call when no flag names one. `pick` chooses
    /// between a run's gRPC and admin addresses.
    ///
    /// The run whose folder is nearest at or above the current folder comes first. Without one,
    /// `default_port` on loopback is used if something listens there or no run is live, and otherwise the only live
    /// run. It is an error if several runs fit equally.
    pub fn find(pick: fn(&Self) -> SocketAddr, default_port: u16) -> anyhow::Result<HostPort> {
        let default = SocketAddr::from((Ipv4Addr::LOCALHOST, default_port));
        let mut runs = live_runs();
        let here = env::current_dir().unwrap_or_default();
        let homes = runs.iter().map(|run| run.home.clone()).filter(|home| here.starts_with(home));
        let default_listens =
            || TcpStream::connect_timeout(&default, Duration::from_secs(1)).is_ok();
        match homes.max() {
            Some(nearest) => runs.retain(|run| run.home == nearest),
            None if runs.is_empty() || default_listens() => return Ok(default.into()),
            None => {}
        }
        let [run] = &runs[..] else {
            let describe = |run: &Self| format!("{} for {}", pick(run), run.home.display());
            let all: Vec<_> = runs.iter().map(describe).collect();
            bail!(
                "several `rouse run` are going; go to one's folder, or give its address: {}",
                all.join(", ")
            );
        };
        Ok(pick(run).into())
    }

    /// Returns the file with the operator token of this user's run at an admin port, if there is
    /// such a run. A command therefore never sends a run's token to any other address.
    pub fn token_file_at(admin: &HostPort) -> Option<PathBuf> {
        live_runs().into_iter().find(|run| run.admin.to_string() == admin.to_string())?.token_file
    }
}

impl Drop for PublishGuard {
    fn drop(&mut self) {
        for path in &self.paths {
            let _ = fs::remove_file(path);
        }
    }
}

/// Returns the folder that holds one file for each of this user's runs.
fn runs() -> anyhow::Result<PathBuf> {
    Ok(state::home()?.join("runs"))
}

/// Returns this user's runs that are going now.
fn live_runs() -> Vec<RunInfo> {
    let entries = runs().ok().and_then(|runs| fs::read_dir(runs).ok()).into_iter().flatten();
    let is_live =
        |path: &PathBuf| File::open(path).is_ok_and(|file| file.try_lock_shared().is_err());
    let live = entries.flatten().map(|entry| entry.path()).filter(is_live);
    live.filter_map(|path| read(&path)).collect()
}

fn read(path: &Path) -> Option<RunInfo> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}
