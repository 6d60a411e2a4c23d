//! Far more threads than cores, on the real clock. Only ceilings are asserted, never speed.

use std::cell::Cell;

use atomic_limiter::*;

use crate::support::{create_limiter, millis};

/// The default clock, noting the earliest and latest time that it has told this thread. A grant's
/// time lies between those of its call, so the checks need no allowance for cores that disagree.
struct RecordingClock;

thread_local!(static READINGS: Cell<Option<(u64, u64)>> = const { Cell::new(None) });

impl Clock for RecordingClock {
    fn now_nanos(&self) -> u64 {
        let now = DefaultClock.now_nanos();
        let (earliest, latest) = READINGS.get().unwrap_or((now, now));
        READINGS.set(Some((earliest.min(now), latest.max(now))));
        now
    }
}

/// Checks that every run of grants fits in the time from its earliest start to its latest end.
fn check_ceiling<P: Policy>(policy: P, most_in: impl Fn(u64) -> u64) {
    let limiter = Limiter::with_clock(policy, RecordingClock);
    let stop_at = DefaultClock.now_nanos() + 300_000_000;
    let acquire_in_loop = |weight: u64| {
        let mut grants = Vec::new();
        loop {
            let granted = limiter.try_acquire_n(weight).is_ok();
            let (start, end) = READINGS.take().expect("a decision reads the clock");
            if granted {
                grants.push((end, start, weight));
            }
            if end >= stop_at {
                return grants;
            }
        }
    };
    let mut grants: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..64).map(|thread| scope.spawn(move || acquire_in_loop(1 + thread % 3))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    grants.sort_unstable();
    assert!(!grants.is_empty());
    for &(_, from, _) in &grants {
        let mut total = 0;
        for (to, _, weight) in grants.iter().filter(|(_, start, _)| *start >= from) {
            total += weight;
            assert!(total <= most_in(to - from), "{total} in {} ns under {policy:?}", to - from);
        }
    }
}

#[test]
fn racing_threads_stay_within_ceiling() {
    let rate = Rate::new(40, millis(10));
    check_ceiling(TokenBucket::new(rate), |span| 40 + span / 250_000);
    check_ceiling(SlidingWindow::new(rate), |span| 40 * (1 + span / 10_000_000));
    check_ceiling(LeakyBucket::new(rate), |span| 3 + span / 250_000);
    check_ceiling(SmoothWarmingUp::new(rate, millis(50)), |span| 3 + span / 250_000);
    check_ceiling((TokenBucket::new(rate).with_burst(90), SlidingWindow::new(rate)), |span| {
        40 * (1 + span / 10_000_000)
    });
    check_ceiling(TokenBucket::new(Rate::per_second(10)).with_burst(1), |span| {
        1 + span / 100_000_000
    });
}

#[test]
fn contention_causes_no_refusal() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, clock) = create_limiter(policy);
        let take_all = || {
            (0..1_000)
                .for_each(|_| (assert!(limiter.try_acquire().is_ok()), clock.advance(millis(1))).0)
        };
        std::thread::scope(|scope| (0..64).for_each(|_| drop(scope.spawn(take_all))));
        assert_eq!(limiter.available(), 0);
    }
    check_policy(TokenBucket::new(Rate::per_day(1)).with_burst(64_000));
    check_policy(SlidingWindow::new(Rate::per_day(64_000)));
}
