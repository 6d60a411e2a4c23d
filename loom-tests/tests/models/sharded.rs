use std::rc::Rc;

use under_loom::{ManualClock, Rate, ShardedLimiter, TokenBucket};

/// A burst of 80 has two caches of one permit each.
fn create_limiter(burst: u64) -> Rc<ShardedLimiter<ManualClock>> {
    Rc::new(ShardedLimiter::with_clock(TokenBucket::new(Rate::per_hour(burst)), ManualClock::new()))
}

fn count_granted(limiter: &ShardedLimiter<ManualClock>, weights: &[u64]) -> u64 {
    weights.iter().filter(|weight| limiter.try_acquire_n(**weight).is_ok()).sum()
}

/// A thread may inherit the cache of one that has exited, with or without a join between them.
#[test]
fn racing_threads_use_each_cached_permit_once() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let limiter = create_limiter(80);
        let other = limiter.clone();
        let thread = loom::thread::spawn(move || count_granted(&other, &[74, 1, 1]));
        let granted = count_granted(&limiter, &[1, 1])
            + thread.join().unwrap()
            + count_granted(&limiter, &[1, 1, 1]);
        assert!((77..=78).contains(&granted), "{granted}");
    });
}

#[test]
fn burst_of_one_grants_once() {
    loom::model(|| {
        let limiter = create_limiter(1);
        let other = limiter.clone();
        let thread = loom::thread::spawn(move || count_granted(&other, &[1]));
        assert_eq!(count_granted(&limiter, &[1]) + thread.join().unwrap(), 1);
    });
}
