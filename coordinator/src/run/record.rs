//! Where a run's coordinator is, for the commands that look for it and for the next run.

use std::{
    env,
    fs::{self, File},
    io::Write,
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::bail;
use serde::{Deserialize, Serialize};

use crate::state;

const FILE: &str = "run.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// Its file's folder.
    pub home: PathBuf,
    pub grpc: SocketAddr,
    pub admin: SocketAddr,
}

/// Takes a record away again.
pub struct Published {
    paths: Vec<PathBuf>,
    /// Locked for as long as the run lives.
    _listed: Option<File>,
}

impl Record {
    /// By a run that did not end cleanly.
    pub fn left_in(folder: &Path) -> Option<Self> {
        read(&folder.join(FILE))
    }

    pub(super) fn publish(&self, folder: &Path) -> anyhow::Result<Published> {
        let (text, mut paths) = (serde_json::to_vec(self)?, vec![folder.join(FILE)]);
        state::replace(&paths[0], &text)?;
        let mut list = || {
            let path = runs()?.join(state::digest(folder));
            state::make_private(&runs()?)?;
            let mut file = File::create(&path)?;
            file.lock()?;
            file.write_all(&text)?;
            paths.push(path);
            anyhow::Ok(file)
        };
        // With no home folder, the other commands need their flags.
        Ok(Published { _listed: list().ok(), paths })
    }

    /// The run for this folder; else whatever answers at the usual address; else the only run.
    pub fn find(pick: fn(&Self) -> SocketAddr, usual: SocketAddr) -> anyhow::Result<SocketAddr> {
        let entries = runs().ok().and_then(|runs| fs::read_dir(runs).ok()).into_iter().flatten();
        let is_live =
            |path: &PathBuf| File::open(path).is_ok_and(|file| file.try_lock_shared().is_err());
        let live = entries.flatten().map(|entry| entry.path()).filter(is_live);
        let mut runs: Vec<_> = live.filter_map(|path| read(&path)).collect();
        let here = env::current_dir().unwrap_or_default();
        let homes = runs.iter().map(|run| run.home.clone()).filter(|home| here.starts_with(home));
        match homes.max() {
            Some(nearest) => runs.retain(|run| run.home == nearest),
            None if runs.is_empty() => return Ok(usual),
            None if TcpStream::connect_timeout(&usual, Duration::from_secs(1)).is_ok() => {
                return Ok(usual);
            }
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
        Ok(pick(run))
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        for path in &self.paths {
            let _ = fs::remove_file(path);
        }
    }
}

fn runs() -> anyhow::Result<PathBuf> {
    Ok(state::home()?.join("runs"))
}

fn read(path: &Path) -> Option<Record> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}
