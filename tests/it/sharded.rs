use atomic_limiter::*;

use crate::support::millis;

fn drain_limiter(limiter: &ShardedLimiter<ManualClock>) -> u64 {
    (0..).take_while(|_| limiter.try_acquire().is_ok()).count() as u64
}

#[test]
fn burst_loses_at_most_five_percent_with_idle_threads() {
    for burst in [1, 2, 39, 40, 1_000, 100_000] {
        let limiter =
            ShardedLimiter::with_clock(TokenBucket::new(Rate::per_hour(burst)), ManualClock::new());
        let (started, drained) = (std::sync::Barrier::new(81), std::sync::Barrier::new(81));
        let granted_count = std::thread::scope(|scope| {
            let threads = [(); 80].map(|()| {
                scope.spawn(|| {
                    (u64::from(limiter.try_acquire().is_ok()), started.wait(), drained.wait()).0
                })
            });
            started.wait();
            let drained_count = drain_limiter(&limiter);
            drained.wait();
            drained_count + threads.into_iter().map(|thread| thread.join().unwrap()).sum::<u64>()
        });
        assert!(
            granted_count <= burst && granted_count * 100 >= burst * 95,
            "{granted_count} of {burst}"
        );
    }
}

#[test]
fn cached_permits_count_against_burst() {
    let clock = ManualClock::new();
    let limiter =
        ShardedLimiter::with_clock(TokenBucket::new(Rate::per_second(10_000)), clock.clone());
    assert!(limiter.try_acquire().is_ok());
    clock.advance(millis(60_000));
    assert!((9_750..=10_000).contains(&drain_limiter(&limiter)));
}

#[test]
fn short_lived_threads_keep_long_run_rate() {
    let clock = ManualClock::new();
    let limiter = ShardedLimiter::with_clock(
        TokenBucket::new(Rate::per_second(1_000)).with_burst(4_000),
        clock.clone(),
    );
    drain_limiter(&limiter);
    let mut granted_count = 0;
    for _ in 0..500 {
        clock.advance(millis(100));
        granted_count += std::thread::scope(|scope| {
            u64::from(scope.spawn(|| limiter.try_acquire().is_ok()).join().unwrap())
        });
        granted_count += drain_limiter(&limiter);
    }
    assert!((49_900..=50_000).contains(&granted_count), "{granted_count}");
}
