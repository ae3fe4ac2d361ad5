//! This module has the one exponential backoff that the filter and the coordinator use for every
//! kind of retry.

use std::time::Duration;

/// A pause that doubles with each failure in a row, up to a bound. The caller counts the failures.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// The backoff for a call that requests wait on. Its bound is low, so that they are served soon
    /// after the obstacle has gone.
    pub const CALLS: Self = Self::between_millis(25, 250);

    /// Makes a backoff whose pauses grow from `first` to `longest`.
    pub const fn between_millis(first: u64, longest: u64) -> Self {
        Self { first: Duration::from_millis(first), longest: Duration::from_millis(longest) }
    }

    /// Returns the pause that follows a failure, given how many came in a row before it.
    pub fn pause(self, earlier_failures: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(earlier_failures)).min(self.longest)
    }

    /// Returns a random time between half of [`Self::pause`] and all of it, so that callers who
    /// failed together do not retry together. The caller brings the generator, so a seeded run
    /// repeats.
    pub fn jittered(self, earlier_failures: u32, rng: &mut fastrand::Rng) -> Duration {
        self.pause(earlier_failures).mul_f64(0.5 + rng.f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_bound_however_many_failures_there_are() {
        let pauses = [0, 1, 3, 4, u32::MAX].map(|count| Backoff::CALLS.pause(count).as_millis());
        assert_eq!(pauses, [25, 50, 200, 250, 250]);
    }
}
