//! This module holds the current [`Directory`], and builds a new one when the file is saved or a
//! [`Discovery`] reports a change. The backends and the server read it through the [`Catalog`].

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use parking_lot::Mutex;
use rouse_proto::ActorId;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::{ActorSpec, AllowedHosts, Directory, Discovered};

/// Notes for `rouse ls`, each under the id that its subject has, or would have as an actor.
pub type Remarks = BTreeMap<ActorId, String>;

/// A source of actors that no file lists, such as labelled containers or Services.
#[async_trait]
pub trait Discovery: Send {
    /// Returns all of the source's current actors. If two of them claim the same host or name, the
    /// earlier in the list gets it.
    fn actors(&mut self) -> Vec<Discovered>;

    /// Returns what the source has to tell operators beyond its actors' mistakes, such as a label
    /// that nearly matches one of Rouse's. A remark may be about something that is no actor.
    fn remarks(&mut self) -> Remarks {
        Remarks::new()
    }

    /// Returns once the actors may have changed.
    async fn changed(&mut self);

    /// Shows the source the directory that has its actors merged in, so that it can tell its own
    /// users of mistakes. The catalog calls this after each call to `actors`.
    fn settled(&mut self, _directory: &Directory) {}
}

/// The current [`Directory`], and the sources that it is made from.
pub struct Catalog {
    sources: Mutex<Sources>,
    allowed_hosts: Vec<AllowedHosts>,
    current: watch::Sender<Arc<Directory>>,
}

struct Sources {
    file: Arc<Directory>,
    /// The actors that each discovery last reported, in the order of the calls to `follow`.
    discovered: Vec<Vec<Discovered>>,
    /// The remarks that each discovery last made, by the same index.
    remarks: BTreeMap<usize, Remarks>,
}

impl Catalog {
    /// Creates a catalog that has only the file's actors. `allowed_hosts` limits the hosts that
    /// discovered actors may claim, and an empty list sets no limit.
    pub fn new(file: Directory, allowed_hosts: Vec<AllowedHosts>) -> Arc<Self> {
        let file = Arc::new(file);
        let sources = Mutex::new(Sources {
            file: file.clone(),
            discovered: Vec::new(),
            remarks: BTreeMap::new(),
        });
        Arc::new(Self { sources, allowed_hosts, current: watch::Sender::new(file) })
    }

    /// Returns a snapshot of the current directory.
    pub fn directory(&self) -> Arc<Directory> {
        self.current.borrow().clone()
    }

    /// Returns the file's own actors, without the discovered ones.
    pub fn file(&self) -> Arc<Directory> {
        self.sources.lock().file.clone()
    }

    /// Returns the settings of an actor or of its family, if it is listed.
    pub fn spec(&self, actor: &ActorId) -> Option<Arc<ActorSpec>> {
        self.current.borrow().spec(actor).cloned()
    }

    /// Returns the remarks of all the discoveries.
    pub fn remarks(&self) -> Remarks {
        self.sources.lock().remarks.values().flat_map(Remarks::clone).collect()
    }

    /// Returns a receiver that is told of each new directory.
    pub fn changes(&self) -> watch::Receiver<Arc<Directory>> {
        self.current.subscribe()
    }

    /// Replaces the file's actors and defaults, and merges the discovered actors in again.
    pub fn set_file(&self, file: Directory) {
        let mut sources = self.sources.lock();
        sources.file = Arc::new(file);
        self.publish(&sources);
    }

    /// Adds a discovery's actors before returning, and spawns a task that keeps them current.
    pub fn follow(self: &Arc<Self>, mut discovery: Box<dyn Discovery>) {
        let index = {
            let discovered = &mut self.sources.lock().discovered;
            discovered.push(Vec::new());
            discovered.len() - 1
        };
        self.refresh(index, &mut *discovery);
        let this = self.clone();
        tokio::spawn(async move {
            loop {
                discovery.changed().await;
                this.refresh(index, &mut *discovery);
            }
        });
    }

    /// Reads one discovery's actors, and publishes a new directory if they have changed.
    fn refresh(&self, index: usize, discovery: &mut dyn Discovery) {
        let (actors, remarks) = (discovery.actors(), discovery.remarks());
        let mut sources = self.sources.lock();
        sources.remarks.insert(index, remarks);
        if sources.discovered[index] != actors {
            sources.discovered[index] = actors;
            self.publish(&sources);
        }
        drop(sources);
        discovery.settled(&self.directory());
    }

    fn publish(&self, Sources { file, discovered, .. }: &Sources) {
        let (old, all) = (self.directory(), || discovered.iter().flatten());
        let (new, left_out) = file.with_discovered(all(), &self.allowed_hosts, &old);
        for Discovered { actor, .. } in left_out {
            warn!(%actor, "left out a second actor of this name");
        }
        let new = Arc::new(new);
        self.current.send_replace(new.clone());
        all()
            .filter(|one| old.spec(&one.actor) != new.spec(&one.actor))
            .for_each(|one| log_discovered(one, &new));
    }
}

/// Logs an actor that is new or has changed, with its mistake and any label that is ignored.
fn log_discovered(found: &Discovered, directory: &Directory) {
    let Discovered { actor, prefix, labels, .. } = found;
    let Some(spec) = directory.spec(actor) else { return };
    match (&spec.problem, spec.hosts.first()) {
        (Some(cause), _) => {
            warn!(%actor, cause, "has a mistake, so it is neither woken nor put to sleep")
        }
        (None, Some(host)) => info!(%actor, cause = %host, "found"),
        (None, None) => info!(%actor, "found"),
    }
    for key in labels.keys().filter(|key| !found.reads(key)) {
        warn!(%actor, cause = format!("{prefix}{key:.100}"), "ignoring a label that Rouse does not read");
    }
}
