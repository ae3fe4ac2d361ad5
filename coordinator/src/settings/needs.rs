//! Whether what an actor needs can be had.

use std::collections::BTreeMap;

use super::{Directory, Listing, Name};

/// For one actor, with all that those need in turn.
const MOST_NEEDS: usize = 100;

impl Directory {
    /// The error says what to change.
    pub(super) fn check_needs(&self, listing: &Listing) -> Result<(), String> {
        let (mut all, mut unread) = (BTreeMap::from([(&listing.name, listing)]), vec![listing]);
        while let Some(next) = unread.pop() {
            for name in &next.spec.needs {
                if *name == listing.name {
                    return Err(format!("they go round in a circle, by way of `{}`", next.name));
                }
                let need = self.needed(name)?;
                if all.insert(name, need).is_none() {
                    unread.push(need);
                }
            }
            if all.len() > MOST_NEEDS + 1 {
                return Err(format!("it needs over {MOST_NEEDS} actors in all"));
            }
        }
        let groups = || all.values().filter_map(|one| one.spec.group.as_ref());
        let members = |name| groups().filter(|group| group.name == name).count();
        match groups().find(|group| members(group.name.clone()) > group.max_awake) {
            Some(group) => Err(format!("they cannot fit in the `max_awake` of `{}`", group.name)),
            None => Ok(()),
        }
    }

    fn needed(&self, name: &Name) -> Result<&Listing, String> {
        let found = match name {
            Name::One(actor) => self.find(actor).filter(|listing| {
                listing.spec.names.as_ref().is_none_or(|names| names.contains(actor))
            }),
            Name::Family { .. } => self.listings.get(name),
        };
        let need = found.ok_or_else(|| format!("there is no actor `{name}`"))?;
        let is_local = need.spec.platform.is_local();
        is_local.then_some(need).ok_or_else(|| format!("`{name}` is not a command or a container"))
    }
}
