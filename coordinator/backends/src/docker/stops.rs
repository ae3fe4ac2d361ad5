//! This module knows which containers are being stopped or replaced, so that `DockerBackend` sends
//! them no request and does not start them too soon.
//!
//! A container reads as running until it has exited, and a stop goes on in the daemon after its
//! caller has died. Only Docker's events show such a stop, and tell it from a crash.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bollard::models::EventMessage;
use rouse_system::SignalName;

use super::{Container, ContainerState, Daemon};

/// A container that has been stopped from outside is not started for this long. Compose removes a
/// container just after it has stopped it, and fails if it runs again by then.
const HOLD_AFTER_STOP: Duration = Duration::from_secs(2);
/// Requests wait this long for a container that has been removed, in case it is being replaced.
pub const HOLD_AFTER_REMOVAL: Duration = Duration::from_secs(10);
/// A stop from outside is believed for at most this long, since a container may ignore its signal.
const LONGEST_OUTSIDE_STOP: Duration = Duration::from_secs(300);

/// What has lately been done to the daemon's containers.
#[derive(Default)]
pub struct RecentChanges {
    by_id: HashMap<String, Changes>,
    /// The containers that have been removed within `HOLD_AFTER_REMOVAL`, each with the time.
    removed: Vec<(Arc<Container>, SystemTime)>,
}

#[derive(Default)]
struct Changes {
    /// When the container was made, if it has not been started yet.
    created: Option<SystemTime>,
    /// When the container last got each signal since its start.
    signals: Vec<(SignalName, SystemTime)>,
    /// When the container exited, if it has since its start.
    died: Option<SystemTime>,
    /// The `started` of the last run that Rouse itself has stopped, and when it began that stop.
    own_stop: Option<(String, SystemTime)>,
}

impl Changes {
    /// Returns when Rouse began to stop the container's last run, if it has.
    fn own_stop_began(&self, container: &Container) -> Option<SystemTime> {
        self.own_stop.as_ref().filter(|(run, _)| *run == container.started).map(|(_, at)| *at)
    }

    /// Returns when the container's last run was told to stop, if it was. Any other signal, such as
    /// HUP, is meant to make the container do something and go on.
    fn stop_signalled(&self, container: &Container) -> Option<SystemTime> {
        let is_stop =
            |(signal, _): &&(_, _)| [container.stop_signal, SignalName::KILL].contains(signal);
        self.signals.iter().rfind(is_stop).map(|(_, at)| *at)
    }
}

fn is_within(time: SystemTime, limit: Duration) -> bool {
    time.elapsed().unwrap_or_default() < limit
}

impl RecentChanges {
    /// Takes note of one of the daemon's events about the container with this id.
    pub fn note_event(&mut self, id: &str, event: &EventMessage) {
        let at = UNIX_EPOCH + Duration::from_nanos(event.time_nano.unwrap_or(0).unsigned_abs());
        // A time in the future comes from a daemon whose clock is ahead.
        let (at, changes) = (at.min(SystemTime::now()), self.by_id.entry(id.into()).or_default());
        let signal = || event.actor.as_ref()?.attributes.as_ref()?.get("signal")?.parse().ok();
        match event.action.as_deref().unwrap_or_default() {
            "create" => changes.created = Some(at),
            "start" => {
                *changes = Changes { own_stop: changes.own_stop.take(), ..Changes::default() }
            }
            "die" => changes.died = Some(at),
            "kill" if let Some(signal) = signal() => {
                changes.signals.retain(|(other, _)| *other != signal);
                changes.signals.push((signal, at));
            }
            _ => {}
        }
    }

    /// Takes note that the daemon has no container with this id. `old` is what the cache had.
    pub fn note_removal(&mut self, id: &str, old: Option<Arc<Container>>) {
        self.by_id.remove(id);
        self.removed.retain(|(_, at)| is_within(*at, HOLD_AFTER_REMOVAL));
        self.removed.extend(old.map(|old| (old, SystemTime::now())));
    }

    /// Takes note that Rouse has begun to stop a container, or with `false` that it has failed to.
    pub fn note_own_stop(&mut self, container: &Container, has_begun: bool) {
        let own_stop = has_begun.then(|| (container.started.clone(), SystemTime::now()));
        self.by_id.entry(container.id.clone()).or_default().own_stop = own_stop;
    }

    /// Returns the containers that have been removed within `limit`, the latest first.
    pub fn removed_within(&self, limit: Duration) -> Vec<Arc<Container>> {
        let recent = self.removed.iter().rev().filter(|(_, at)| is_within(*at, limit));
        recent.map(|(container, _)| container.clone()).collect()
    }

    /// Returns whether a stop of the container is under way, or one from outside has only just ended.
    fn is_stopping(&self, container: &Container, stop_timeout: Duration) -> bool {
        let Some(changes) = self.by_id.get(&container.id) else { return false };
        let limit = stop_timeout.saturating_add(HOLD_AFTER_STOP);
        if let Some(at) = changes.own_stop_began(container) {
            return container.state == ContainerState::Running && is_within(at, limit);
        }
        changes.stop_signalled(container).is_some_and(|at| match changes.died {
            Some(died) => is_within(died, HOLD_AFTER_STOP),
            None => is_within(at, limit.min(LONGEST_OUTSIDE_STOP)),
        })
    }

    fn is_new(&self, container: &Container) -> bool {
        let created = self.by_id.get(&container.id).and_then(|changes| changes.created);
        created.is_some_and(|at| is_within(at, HOLD_AFTER_REMOVAL))
    }
}

impl Daemon {
    /// Returns why the container must be neither served nor started just now, if there is a reason.
    pub fn reason_to_wait(
        &self,
        container: &Container,
        stop_timeout: Duration,
    ) -> Option<&'static str> {
        if self.recent.lock().is_stopping(container, stop_timeout) {
            return Some("its container is being stopped, or has just been");
        }
        let is_namesake = |other: &Arc<Container>| other.lasting_name() == container.lasting_name();
        let all = (container.state == ContainerState::Stopped).then(|| self.containers())?;
        let recent = self.recent.lock();
        let mut replacements =
            all.iter().filter(|one| one.lasting_name() != one.name && is_namesake(one));
        // Whoever has replaced a container is about to start the new one, in an order of their own.
        let has_replaced = recent.is_new(container)
            && recent.removed_within(HOLD_AFTER_STOP).iter().any(is_namesake);
        (has_replaced || replacements.any(|one| recent.is_new(one)))
            .then_some("its container is being replaced")
    }

    /// Returns whether the container's last run was told to stop, by Rouse or from outside.
    pub fn was_signalled(&self, container: &Container) -> bool {
        let when = |changes: &Changes| {
            changes.own_stop_began(container).or(changes.stop_signalled(container))
        };
        self.recent.lock().by_id.get(&container.id).and_then(when).is_some()
    }

    /// Returns the containers that have been removed so recently that they may yet be replaced.
    pub fn just_removed(&self) -> Vec<Arc<Container>> {
        self.recent.lock().removed_within(HOLD_AFTER_REMOVAL)
    }
}

#[cfg(test)]
mod tests {
    use bollard::models::EventActor;

    use super::*;

    /// Each event is an action or a signal's number, and how many seconds ago it came.
    fn is_stopping(state: ContainerState, events: &[(&str, u64)]) -> bool {
        let mut recent = RecentChanges::default();
        for (what, ago) in events {
            let at = SystemTime::now() - Duration::from_secs(*ago);
            let attributes = Some([("signal".into(), what.to_string())].into());
            let event = EventMessage {
                action: Some(if what.parse::<u8>().is_ok() { "kill" } else { what }.to_string()),
                actor: Some(EventActor { id: None, attributes }),
                time_nano: Some(at.duration_since(UNIX_EPOCH).unwrap().as_nanos() as i64),
                ..EventMessage::default()
            };
            recent.note_event("", &event);
        }
        recent.is_stopping(&Container { state, ..Container::default() }, Duration::from_secs(10))
    }

    #[test]
    fn a_stop_is_told_from_a_crash_a_reload_and_a_signal_that_was_ignored() {
        use ContainerState::{Running, Stopped};
        assert!(is_stopping(Running, &[("15", 5), ("1", 1)]));
        assert!(is_stopping(Stopped, &[("15", 11), ("9", 1), ("die", 1)]));
        assert!(!is_stopping(Stopped, &[("15", 4), ("die", 3)]));
        assert!(!is_stopping(Stopped, &[("1", 1), ("die", 0)]));
        assert!(!is_stopping(Running, &[("1", 0)]));
        assert!(!is_stopping(Running, &[("15", 13)]));
        assert!(!is_stopping(Running, &[("15", 1), ("die", 1), ("start", 0)]));
    }
}
