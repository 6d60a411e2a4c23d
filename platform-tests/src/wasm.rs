//! Limiters on the default clock, for wasm32 under node. A failed assertion makes node exit with 1.

use std::time::Duration;

use atomic_limiter::*;

fn check_policy<P: Policy>(policy: P, expected_count: usize) {
    let (limiter, users) = (Limiter::new(policy), KeyedLimiter::<String, _>::new(policy));
    assert_eq!((0..9).filter(|_| limiter.try_acquire().is_ok()).count(), expected_count);
    for user in (0..2_000).map(|index| format!("user-{index}")) {
        assert_eq!((0..9).filter(|_| users.try_acquire(&user).is_ok()).count(), expected_count);
    }
    assert_eq!(users.len(), 2_000);
}

fn check_refill() {
    let start = DefaultClock.now_nanos();
    let limiter = Limiter::new(LeakyBucket::new(Rate::per_second(100)));
    for _ in 0..4 {
        while limiter.try_acquire().is_err() {
            assert!(DefaultClock.now_nanos() - start < 60_000_000_000, "no permit in a minute");
        }
    }
    assert!(DefaultClock.now_nanos() - start >= 30_000_000);
}

fn main() {
    let rate = Rate::per_hour(5);
    check_policy(TokenBucket::new(rate), 5);
    check_policy(SlidingWindow::new(rate), 5);
    check_policy(LeakyBucket::new(rate), 1);
    check_policy(SmoothBursty::new(rate), 1);
    check_policy(SmoothWarmingUp::new(rate, Duration::from_secs(1)), 1);
    check_policy((TokenBucket::new(rate), SlidingWindow::new(Rate::per_hour(3))), 3);
    check_refill();

    let sharded = ShardedLimiter::new(TokenBucket::new(rate));
    assert_eq!((0..9).filter(|_| sharded.try_acquire().is_ok()).count(), 5);
}
