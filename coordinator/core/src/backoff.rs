use std::time::Duration;

/// Doubling pauses with jitter. The caller brings the generator, so a seeded run repeats exactly.
pub struct Backoff {
    next: Duration,
    longest: Duration,
    rng: fastrand::Rng,
}

impl Backoff {
    /// For a call that failed. Capped low, so that waiters go soon after an obstacle does.
    pub fn retries(rng: fastrand::Rng) -> Self {
        Self { next: Duration::from_millis(25), longest: Duration::from_millis(250), rng }
    }

    /// For an actor that is about to listen.
    pub fn probes(rng: fastrand::Rng) -> Self {
        Self { next: Duration::from_millis(5), longest: Duration::from_millis(100), rng }
    }

    pub fn next_pause(&mut self) -> Duration {
        let pause = self.next.mul_f64(0.5 + self.rng.f64() / 2.0);
        self.next = (self.next * 2).min(self.longest);
        pause
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }
}
