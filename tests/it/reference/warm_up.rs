//! Guava's warm-up formulas on stored permits, with nothing rounded to a nanosecond.

use std::time::Duration;

use atomic_limiter::{Clock, Limiter, ManualClock, Rate, SmoothWarmingUp};

use super::operations::Choices;

/// Times are nanoseconds.
struct ReferenceWarmUp {
    interval: f64,
    warm_up: f64,
    cold_factor: f64,
    free_at: f64,
    stored: f64,
    was_refused: bool,
}

impl ReferenceWarmUp {
    fn get_threshold(&self) -> f64 {
        self.warm_up / (2.0 * self.interval)
    }

    fn get_max_stored(&self) -> f64 {
        self.get_threshold() + 2.0 * self.warm_up / (self.interval * (1.0 + self.cold_factor))
    }

    /// The price of all permits up to `stored`, above the stable interval.
    fn get_surcharge(&self, stored: f64) -> f64 {
        let slope = self.interval * (self.cold_factor - 1.0)
            / (self.get_max_stored() - self.get_threshold());
        slope * (stored - self.get_threshold()).max(0.0).powi(2) / 2.0
    }

    fn is_idle(&self, now: f64) -> bool {
        now - self.free_at > if self.was_refused { self.interval * self.cold_factor } else { 0.0 }
    }

    fn reserve_permits(&mut self, permits: f64, now: f64) {
        self.free_at = self.free_at.max(now);
        let remaining = (self.stored - permits).max(0.0);
        self.free_at += permits * self.interval + self.get_surcharge(self.stored)
            - self.get_surcharge(remaining);
        (self.stored, self.was_refused) = (remaining, false);
    }
}

pub fn check_warm_up(choices: &mut Choices<'_>) {
    let (count, warm_up) = (
        choices.choose_from(&[1, 3, 7, 100, 9_000]),
        choices.choose_from(&[50, 1_000, 30_000]) * 1_000_000,
    );
    let cold_factor = choices.choose_from(&[1, 2, 3, 10]) as f64;
    let create_policy = |count| {
        SmoothWarmingUp::new(Rate::per_second(count), Duration::from_nanos(warm_up))
            .with_cold_factor(cold_factor)
    };
    let clock = ManualClock::new();
    let limiter = Limiter::with_clock(create_policy(count), clock.clone());
    let mut reference = ReferenceWarmUp {
        interval: 1e9 / count as f64,
        warm_up: warm_up as f64,
        cold_factor,
        free_at: 0.0,
        stored: 0.0,
        was_refused: false,
    };
    reference.stored = reference.get_max_stored();
    // The limiter rounds warmth to a nanosecond once in each busy period.
    let mut tolerance = 2.0;
    while !choices.0.is_empty() {
        let intervals = choices.choose_from(&[0, 0, 3, 11, 47, 311]) as f64 / 7.3;
        clock.advance(Duration::from_nanos((intervals * reference.interval) as u64));
        let (now, permits) = (clock.now_nanos() as f64, choices.choose_from(&[1, 1, 2, 9]));
        let expected_wait = (reference.free_at - now).max(0.0);
        // A gap feeds an error in the cost back into the warmth, which can multiply it each time.
        // So the warmth after a gap is checked, and then copied.
        if reference.is_idle(now) {
            let warmth = limiter.get_status().reset_after.as_nanos() as f64;
            let stored_per_nanosecond = reference.get_max_stored() / reference.warm_up;
            let cold_at =
                reference.free_at + reference.warm_up - reference.stored / stored_per_nanosecond;
            assert!(
                (warmth - (cold_at - now).max(0.0)).abs() <= tolerance,
                "warmth {warmth}: {limiter:?}"
            );
            reference.free_at = now;
            reference.stored = reference.get_max_stored() - warmth * stored_per_nanosecond;
        }
        let result = limiter
            .reserve(permits, [Duration::ZERO, Duration::MAX][choices.choose_below(2) as usize]);
        let wait = result
            .as_ref()
            .map_or_else(|denied| denied.retry_after().unwrap(), |grant| grant.delay());
        assert!(
            (wait.as_nanos() as f64 - expected_wait).abs() <= tolerance,
            "{wait:?}, not {expected_wait} ns: {limiter:?}"
        );
        if result.is_err() {
            reference.was_refused = true;
            continue;
        }
        reference.reserve_permits(permits as f64, now);
        tolerance += cold_factor;
        if choices.choose_below(16) == 0 {
            let (count, share) =
                (choices.choose_from(&[2, 50]), reference.stored / reference.get_max_stored());
            limiter.set_policy(create_policy(count));
            reference.interval = 1e9 / count as f64;
            reference.stored = share * reference.get_max_stored();
        }
    }
}
