//! This module checks that an actor's `needs` can be met. The directory runs the check for the
//! file's actors and for discovered ones, and the core later starts the needs. It also checks that
//! the file's actors that are always awake have room, with their needs.

use std::collections::{BTreeMap, BTreeSet};

use rouse_proto::ActorId;

use super::{Awake, Directory, ListedName, Listing, Problem};

/// The most actors that one actor may need, directly or through its needs' own needs.
const MOST_NEEDS: usize = 100;

impl Directory {
    /// Checks the actor's direct and indirect needs. Each must be listed, none may lead back to the
    /// actor, and all must fit in their groups' `max_awake` at once. A program or a container can
    /// need only others of those. The error says what to change.
    pub(crate) fn check_needs(&self, listing: &Listing) -> Result<(), String> {
        let (mut all, mut unread) = (BTreeMap::from([(&listing.name, listing)]), vec![listing]);
        while let Some(next) = unread.pop() {
            for name in &next.spec.needs {
                if *name == listing.name {
                    return Err(format!(
                        "they go round in a circle, by way of `{}`; take one of them out",
                        next.name
                    ));
                }
                let need = self.needed(name, listing)?;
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

    /// Checks that the actors with `awake: always`, and all that they need, fit in their groups at
    /// once.
    pub(crate) fn check_always_awake_fit(&self) -> Result<(), Problem> {
        let (mut running, mut counts) = (BTreeSet::new(), BTreeMap::new());
        let always = self.actors().filter_map(|actor| Some((actor, self.find(actor)?)));
        for (actor, listing) in always.filter(|(_, one)| one.spec.awake() == Some(&Awake::Always)) {
            let mut unread = vec![actor.clone()];
            while let Some(next) = unread.pop() {
                let Some(spec) = self.spec(&next).filter(|_| running.insert(next.clone())) else {
                    continue;
                };
                unread.extend(spec.needs_of(&next));
                let Some(group) = &spec.group else { continue };
                let count: &mut usize = counts.entry(&group.name).or_default();
                *count += 1;
                if *count > group.max_awake {
                    let fix = format!(
                        "with `{next}`, more actors are always awake than fit in the `max_awake` of `{}`, which is {}; raise that, or keep fewer awake",
                        group.name, group.max_awake
                    );
                    return Err(Problem::new(&["actors", &listing.key, "awake"], fix));
                }
            }
        }
        Ok(())
    }

    /// Returns the listing that a name in `needs` refers to. For the name of a family's member,
    /// that is the family's listing.
    pub fn listing(&self, name: &ListedName) -> Option<&Listing> {
        match name {
            ListedName::One(actor) => {
                self.find(actor).filter(|listing| listing.spec.includes(actor))
            }
            ListedName::Family { .. } => self.listings.get(name),
        }
    }

    fn needed(&self, name: &ListedName, by: &Listing) -> Result<&Listing, String> {
        let need = self.listing(name).ok_or_else(|| {
            format!("there is no actor `{name}`; check the name, and that it is listed or labelled")
        })?;
        let is_fit = need.spec.platform.is_local() || !by.spec.platform.is_local();
        is_fit.then_some(need).ok_or_else(|| format!("`{name}` is not a command or a container"))
    }

    /// Returns the actors that need this one directly, other than programs and containers.
    pub fn remote_dependents(&self, need: &ActorId) -> Vec<ActorId> {
        let need = ListedName::One(need.clone());
        let dependent = |Listing { name, spec, .. }: &Listing| match name {
            ListedName::One(actor) if !spec.platform.is_local() && spec.needs.contains(&need) => {
                Some(actor.clone())
            }
            _ => None,
        };
        self.listings().filter_map(dependent).collect()
    }
}
