//! What the listeners of one deployment share on a thread: the internal one must correct the outer
//! one's routes and counts, and both keep bodies. It outlives a change of the filter's config.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    num::NonZeroUsize,
    rc::{Rc, Weak},
};

use crate::{
    activity::Activity,
    budget::Ledger,
    cache::{RouteCache, Wakes},
    config::Config,
    directory::Directory,
};

type Deployment = (String, Option<String>, usize);

thread_local! {
    static ALL: RefCell<BTreeMap<Deployment, Weak<RefCell<Shared>>>> = RefCell::default();
}

pub struct Shared {
    pub cache: Option<RouteCache>,
    pub wakes: Wakes,
    pub ledger: Ledger,
    pub activity: Activity,
    pub directory: Directory,
}

impl Shared {
    pub fn find(config: &Config) -> Rc<RefCell<Self>> {
        let capacity = config.replay.as_ref().map_or(0, |replay| replay.cached_routes);
        let coordinator = &config.coordinator;
        let key = (coordinator.cluster.clone(), coordinator.authority.clone(), capacity);
        ALL.with_borrow_mut(|all| {
            all.retain(|_, shared| shared.strong_count() > 0);
            let slot = all.entry(key).or_default();
            let shared = slot.upgrade().unwrap_or_else(|| {
                let cache = NonZeroUsize::new(capacity).map(RouteCache::new);
                Rc::new(RefCell::new(Self {
                    cache,
                    wakes: Wakes::default(),
                    ledger: Ledger::default(),
                    activity: Activity::default(),
                    directory: Directory::default(),
                }))
            });
            *slot = Rc::downgrade(&shared);
            shared
        })
    }
}
