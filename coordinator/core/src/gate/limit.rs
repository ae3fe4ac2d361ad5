//! Works out how many lookups a backend should have at once. The gate in `lookups` passes each
//! answer to [`AdaptiveLimit`], and resizes its pool to the result.
//!
//! Calls beyond what a backend can work on together only queue at the backend, where they are not
//! shared fairly and cannot be taken back. Such a queue shows as latency, so the limit follows
//! latency.

use std::time::Duration;

use tokio::time::Instant;

/// The lowest limit, which is small because every replica sends that many calls.
const LEAST: usize = 2;
/// The limit before any latency has been measured.
const FIRST: usize = 32;
/// This much latency comes from scheduling and network jitter, and says nothing about a queue.
const NOISE: Duration = Duration::from_millis(5);
/// While calls queue, a review does not wait longer than this for more answers.
const LONGEST_WINDOW: Duration = Duration::from_millis(250);
/// High latency is taken as normal only for a call that was sent after the limit had been at its
/// lowest for this long. An earlier call may have waited behind those that any replica sent before
/// it cut its limit.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// A limit on concurrent lookups that grows while latency is low, and shrinks when latency rises.
pub struct AdaptiveLimit {
    limit: usize,
    most: usize,
    /// The limit at the last review that found latency acceptable.
    last_good_limit: usize,
    has_just_grown: bool,
    last_change: Instant,
    /// The latency with no queue, as far as it is known.
    base: Option<Duration>,
    /// The lowest that `base` has ever been.
    lowest_base: Duration,
    /// The limit never grows while lookups take longer than this.
    ceiling: Duration,
    /// When the limit was last reviewed, which is when `window` was opened.
    last_review: Instant,
    /// The average latency that the last review found.
    last_latency: Duration,
    window: LatencyWindow,
}

/// The answers to lookups that were sent since the limit was last reviewed.
#[derive(Default)]
struct LatencyWindow {
    answers: u32,
    total_latency: Duration,
    had_queue: bool,
    refusals: u32,
}

impl AdaptiveLimit {
    /// Returns a limit that never exceeds `most`, and does not grow while latency is above
    /// `ceiling`.
    pub fn new(ceiling: Duration, most: usize) -> Self {
        Self {
            limit: FIRST.min(most),
            most,
            last_good_limit: FIRST,
            has_just_grown: false,
            last_change: Instant::now(),
            base: None,
            lowest_base: ceiling,
            ceiling,
            last_review: Instant::now(),
            last_latency: Duration::ZERO,
            window: LatencyWindow::default(),
        }
    }

    /// Returns how many lookups may be under way at present.
    pub fn get(&self) -> usize {
        self.limit
    }

    /// Returns the highest average latency that does not cut the limit.
    pub fn tolerated_latency(&self) -> Duration {
        2 * self.base.unwrap_or_default() + 3 * NOISE
    }

    /// Takes in the answer to a lookup that was sent at `sent`, and returns the new limit if it has
    /// changed. `is_refusal` marks an answer that was an error, such as "not found".
    pub fn on_answer(
        &mut self,
        sent: Instant,
        had_to_queue: bool,
        is_refusal: bool,
    ) -> Option<usize> {
        if sent < self.last_review {
            return None;
        }
        self.window.answers += 1;
        self.window.refusals += u32::from(is_refusal);
        self.window.total_latency += sent.elapsed();
        self.window.had_queue |= had_to_queue;
        let latency = self.window.total_latency / self.window.answers;
        // The first answers of a window are its quickest, so a few can show a queue but cannot
        // rule one out.
        let is_urgent = self.window.had_queue
            && self.last_review.elapsed() >= LONGEST_WINDOW
            && latency > self.tolerated_latency();
        if !is_urgent && (self.window.answers as usize) < (self.limit / 2).clamp(8, 64) {
            return None;
        }
        let window = std::mem::take(&mut self.window);
        self.last_review = Instant::now();
        // A backend may turn a name down far faster than it can find one, so a window with refusals
        // sets no new low for the base latency.
        if window.refusals == 0 || self.base.is_none() {
            self.lowest_base = self.lowest_base.min(latency);
        }
        // Any window can take back a rise of the base, which another replica's queue may have
        // caused.
        self.base = Some(self.base.unwrap_or(self.ceiling).min(latency.max(self.lowest_base)));
        let limit = self.review(sent, latency, window.had_queue);
        let limit = limit.max(LEAST).min(self.most);
        (self.has_just_grown, self.last_latency) = (limit > self.limit, latency);
        if limit == self.limit {
            return None;
        }
        (self.limit, self.last_change) = (limit, Instant::now());
        Some(limit)
    }

    /// Returns the next limit, given when the last window's last call was sent, and the window's
    /// average latency.
    ///
    /// The limit grows only until a queue just begins, takes back its own overshoot, and tolerates
    /// a longer queue than it would make. Otherwise replicas that disagree about the base latency
    /// would squeeze each other out, and drive the base up without end.
    fn review(&mut self, sent: Instant, latency: Duration, had_queue: bool) -> usize {
        let base = self.base.unwrap_or(latency);
        let room = (base.mul_f64(1.2) + NOISE).div_duration_f64(latency);
        let times = |factor: f64| (self.limit as f64 * factor).ceil() as usize;
        if latency > self.tolerated_latency() {
            // Latency that is still falling shows a queue that is still draining.
            let is_falling = latency < self.last_latency.mul_f64(0.9);
            if self.limit > LEAST || is_falling || sent < self.last_change + DRAIN_TIME {
                return times(room).min(self.limit - 1);
            }
            // With so few calls for so long, there is no queue: the backend has become slower.
            self.base = Some(latency.min(self.ceiling));
            return self.last_good_limit;
        }
        if room < 1.0 && self.has_just_grown {
            return times(room);
        }
        self.last_good_limit = self.limit;
        if room < 1.0 || latency > self.ceiling {
            self.limit
        } else if !had_queue {
            // The limit returns towards its first value, at which a few calls that hang leave room
            // for the rest.
            times(2.0).min(FIRST).max(self.limit)
        } else if latency <= base.mul_f64(1.1) {
            times(4.0)
        } else {
            times(room.min(2.0))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    const MOST: usize = 1024;

    /// Keeps the limit full for some round trips, at a backend with so many threads.
    async fn saturate(limit: &mut AdaptiveLimit, threads: usize, service_ms: u64, trips: usize) {
        for _ in 0..trips {
            let (calls, sent) = (limit.get(), Instant::now());
            tokio::time::advance(ms(service_ms * calls.max(threads) as u64 / threads as u64)).await;
            (0..calls).for_each(|_| _ = limit.on_answer(sent, true, false));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn it_settles_a_little_above_what_the_backend_can_work_on() {
        for threads in [4, 20, 200] {
            let mut limit = AdaptiveLimit::new(ms(2000), MOST);
            let sent = Instant::now();
            tokio::time::advance(ms(20)).await;
            (0..16).for_each(|_| _ = limit.on_answer(sent, false, false));
            assert_eq!(limit.get(), FIRST, "it grows only when it is in the way");
            saturate(&mut limit, threads, 20, 5).await;
            for _ in 0..50 {
                saturate(&mut limit, threads, 20, 1).await;
                assert!((threads..=3 * threads).contains(&limit.get()), "{}", limit.get());
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_backend_that_becomes_slow_but_has_room_soon_gets_many_calls_again() {
        let mut limit = AdaptiveLimit::new(ms(2000), MOST);
        saturate(&mut limit, 10, 1, 20).await;
        saturate(&mut limit, 10_000, 1500, 6).await;
        assert!(limit.get() >= 500, "{}", limit.get());
    }

    #[tokio::test(start_paused = true)]
    async fn replicas_that_start_during_an_overload_do_not_drive_the_queue_up_without_end() {
        let mut limits = vec![AdaptiveLimit::new(ms(2000), MOST)];
        let (threads, service_ms, mut totals) = (40, 20, Vec::new());
        for trip in 1..3000 {
            let (calls, sent) =
                (limits.iter().map(AdaptiveLimit::get).sum::<usize>(), Instant::now());
            tokio::time::advance(ms(service_ms * calls.max(threads) as u64 / threads as u64)).await;
            for limit in &mut limits {
                (0..limit.get()).for_each(|_| _ = limit.on_answer(sent, true, false));
            }
            if trip % 200 == 0 && limits.len() < 3 {
                limits.push(AdaptiveLimit::new(ms(2000), MOST));
            }
            totals.push(calls);
        }
        let [earlier, later] = [500..1000, 1000..2999].map(|trips| totals[trips].iter().max());
        assert!(later <= earlier && later < Some(&MOST), "{earlier:?} {later:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn the_backlog_from_a_stall_is_not_taken_for_a_slower_backend() {
        let mut limit = AdaptiveLimit::new(ms(2000), MOST);
        saturate(&mut limit, 4, 20, 10).await;
        saturate(&mut limit, 10_000, 13_000, 1).await;
        saturate(&mut limit, 10_000, 1600, 1).await;
        saturate(&mut limit, 10_000, 500, 1).await;
        assert_eq!((limit.get(), limit.base), (LEAST, Some(limit.lowest_base)));
    }

    #[tokio::test(start_paused = true)]
    async fn quick_refusals_do_not_make_real_lookups_look_slow() {
        let mut limit = AdaptiveLimit::new(ms(2000), MOST);
        saturate(&mut limit, 100, 50, 10).await;
        let sent = Instant::now();
        tokio::time::advance(ms(1)).await;
        (0..100).for_each(|_| _ = limit.on_answer(sent, false, true));
        saturate(&mut limit, 100, 50, 1).await;
        assert!(limit.get() >= 100, "{}", limit.get());
    }

    #[tokio::test(start_paused = true)]
    async fn it_does_not_grow_while_lookups_are_overdue() {
        let mut limit = AdaptiveLimit::new(ms(2000), MOST);
        saturate(&mut limit, 10_000, 2500, 20).await;
        assert_eq!(limit.get(), FIRST);
    }
}
