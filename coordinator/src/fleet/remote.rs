//! The backends that are reached over the network.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rouse_core::backend::{Backend, Failure, Fault, Page};
use tokio::time::timeout;
use tracing::warn;
use url::Url;

use crate::settings::{Directory, Platform, Spec};

/// Under the core's own, so that one backend that hangs hides no other's actors.
const PAGE_TIMEOUT: Duration = Duration::from_secs(20);

pub type Connect = Box<dyn Fn(&Url) -> anyhow::Result<Arc<dyn Backend>> + Send + Sync>;

pub struct Remotes {
    usual: Option<Arc<dyn Backend>>,
    connect: Connect,
    connected: Mutex<HashMap<Url, Arc<dyn Backend>>>,
}

impl Remotes {
    pub fn new(usual: Option<Arc<dyn Backend>>, connect: Connect) -> Self {
        Self { usual, connect, connected: Mutex::default() }
    }

    /// For an actor with this spec, or with none.
    pub fn of(&self, spec: Option<&Spec>) -> Result<Arc<dyn Backend>, Failure> {
        self.at(spec.map_or(&Platform::Usual, |spec| &spec.platform))
    }

    fn at(&self, platform: &Platform) -> Result<Arc<dyn Backend>, Failure> {
        let Platform::Http(url) = platform else {
            let usual = self.usual.clone().filter(|_| *platform == Platform::Usual);
            return usual.ok_or_else(|| Failure::new(Fault::NotFound, "there is no such actor"));
        };
        let mut connected = self.connected.lock();
        if let Some(backend) = connected.get(url) {
            return Ok(backend.clone());
        }
        let backend =
            (self.connect)(url).map_err(|error| Failure::unavailable(format!("{error:#}")))?;
        Ok(connected.entry(url.clone()).or_insert(backend).clone())
    }

    /// The pages of one backend after another. The cursor is its number, and its own cursor.
    pub async fn list(&self, directory: &Directory, cursor: Option<&str>) -> Page {
        let urls: BTreeSet<_> = directory
            .listings()
            .filter_map(
                |one| if let Platform::Http(url) = &one.spec.platform { Some(url) } else { None },
            )
            .collect();
        self.connected.lock().retain(|url, _| urls.contains(url));
        let (number, own) = cursor.map_or(("0", None), |cursor| {
            cursor.split_once(':').map_or((cursor, None), |(number, own)| (number, Some(own)))
        });
        let number: usize = number.parse().unwrap_or(usize::MAX);
        let platform =
            urls.iter().nth(number).map_or(Platform::Usual, |url| Platform::Http((*url).clone()));
        let Ok(backend) = self.at(&platform) else { return Page::default() };
        let page = timeout(PAGE_TIMEOUT, backend.list(own)).await;
        let page = page.unwrap_or_else(|_| Err(Failure::unavailable("no answer")));
        let mut page = page
            .inspect_err(|failure| {
                warn!(cause = failure.cause, "cannot list a backend's running actors")
            })
            .unwrap_or_default()
            .unwrap_or_default();
        page.actors.retain(|actor| {
            directory.spec(actor).map_or(&Platform::Usual, |spec| &spec.platform) == &platform
        });
        let next = (number < urls.len()).then(|| (number + 1).to_string());
        Page { cursor: page.cursor.map(|own| format!("{number}:{own}")).or(next), ..page }
    }
}
