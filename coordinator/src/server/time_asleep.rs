//! The share of time that an actor has spent asleep, which the status page shows. It is worked out
//! from the actor's history, so it is the same on every replica and costs a wake nothing.

use rouse_core::history::{HistoryEntry, HistoryKind, KEPT_FOR, MOST_KEPT};
use rouse_proto::timing::{Millis, millis};
use serde::{Deserialize, Serialize};

/// How long an actor has been asleep, out of the time that its history covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeAsleep {
    pub asleep_ms: Millis,
    /// The time for which the actor's state is known, whether asleep or awake.
    pub known_ms: Millis,
}

impl TimeAsleep {
    /// Adds up the spans between the wakes and sleeps in a history. `complete_since` is the time
    /// since which nothing is missing from a history that is not full.
    ///
    /// A span whose two ends disagree is left out. That happens when something else has started or
    /// stopped the actor, at a time that Rouse does not know.
    pub fn of(
        history: &[HistoryEntry],
        complete_since: Millis,
        now: Millis,
        is_asleep: bool,
    ) -> Self {
        let oldest = history.first().map_or(now, |entry| entry.at_ms);
        let start = if history.len() < MOST_KEPT { oldest.min(complete_since) } else { oldest };
        // Each end of a span is a time, and whether the actor was asleep just before it.
        let ends = history.iter().filter_map(|entry| match entry.what {
            HistoryKind::Woke => {
                let took = entry.call_ms.unwrap_or(0).saturating_add(entry.ready_ms.unwrap_or(0));
                Some((entry.at_ms.saturating_sub(took), true))
            }
            HistoryKind::Slept | HistoryKind::Exited => Some((entry.at_ms, false)),
            _ => None,
        });
        let mut from = start.max(now.saturating_sub(millis(KEPT_FOR)));
        let (mut total, mut began_asleep) = (Self::default(), None);
        for (end, ended_asleep) in ends.chain([(now, is_asleep)]) {
            if began_asleep.is_none_or(|began_asleep| began_asleep == ended_asleep) {
                let span = end.saturating_sub(from);
                total.known_ms += span;
                total.asleep_ms += if ended_asleep { span } else { 0 };
            }
            (from, began_asleep) = (from.max(end), Some(!ended_asleep));
        }
        total
    }
}

#[cfg(test)]
mod tests {
    use HistoryKind::{KeptAwake, Slept, WakeFailed, Woke};

    use super::*;

    fn share(events: &[(Millis, HistoryKind)], is_asleep: bool) -> (Millis, Millis) {
        let entry = |&(at_ms, what)| HistoryEntry {
            at_ms,
            what,
            call_ms: Some(10),
            ..HistoryEntry::default()
        };
        let history: Vec<_> = events.iter().map(entry).collect();
        let total = TimeAsleep::of(&history, 1000, 2000, is_asleep);
        (total.asleep_ms, total.known_ms)
    }

    #[test]
    fn a_start_counts_as_awake_and_other_events_change_nothing() {
        assert_eq!(share(&[], true), (1000, 1000));
        assert_eq!(share(&[(1500, KeptAwake)], false), (0, 1000));
        assert_eq!(share(&[(1100, WakeFailed), (1210, Woke), (1500, Slept)], true), (700, 1000));
        assert_eq!(share(&[(500, Slept), (1510, Woke)], false), (1000, 1500));
    }

    #[test]
    fn time_that_the_history_does_not_account_for_is_left_out() {
        assert_eq!(share(&[(1200, Slept), (1900, Slept)], true), (100, 300));
        assert_eq!(share(&[(1200, Slept)], false), (0, 200));
        assert_eq!(share(&[(1600, KeptAwake); MOST_KEPT], false), (0, 400));
        let day = millis(KEPT_FOR);
        assert_eq!(
            TimeAsleep::of(&[], 0, 3 * day, true),
            TimeAsleep { asleep_ms: day, known_ms: day }
        );
    }
}
