use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;

use atomic_limiter::*;

use crate::support::{
    HEAP, SettableClock, Task, create_limiter, for_each_policy, millis, run_tasks,
};

fn create_keyed<P: Policy>(
    policy: P,
    max_keys: usize,
) -> (KeyedLimiter<u64, P, ManualClock>, ManualClock) {
    let clock = ManualClock::new();
    (KeyedLimiter::with_clock(policy, clock.clone()).with_max_keys(max_keys), clock)
}

#[test]
fn each_key_matches_long_idle_limiter() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, clock) = create_keyed(policy, 100);
        let references: Vec<_> =
            (0..6).map(|_| Limiter::with_clock(policy, clock.clone())).collect();
        let mut random = fastrand::Rng::with_seed(7);
        clock.advance(millis(60_000));
        assert_eq!((limiter.available(&0), limiter.len()), (references[0].available(), 0));
        for _ in 0..5_000 {
            clock.advance(millis(if random.u8(..) < 8 { 4_000 } else { random.u64(..60) }));
            let (key, n, max_wait) =
                (random.u64(..6), random.u64(..4), millis(random.u64(..2) * 500));
            let reference = &references[key as usize];
            assert_eq!(limiter.available(&key), reference.available(), "{policy:?}");
            let [own, references] =
                [limiter.reserve(&key, n, max_wait), reference.reserve(n, max_wait)];
            assert_eq!(
                own.map(|grant| grant.delay()),
                references.map(|grant| grant.delay()),
                "{policy:?}"
            );
        }
    }
    for_each_policy!(Rate::per_second(5), check_policy);
}

#[test]
fn known_key_allocates_nothing() {
    let limiter: KeyedLimiter<String, _, _> =
        KeyedLimiter::with_clock(TokenBucket::new(Rate::per_second(50)), ManualClock::new());
    assert!(limiter.try_acquire("ann").is_ok());
    let before = HEAP.get().0;
    assert_eq!((0..100).filter(|_| limiter.try_acquire("ann").is_ok()).count(), 49);
    assert_eq!(HEAP.get().0, before);
}

#[test]
fn idle_keys_are_freed_at_one_call_a_second() {
    const KEY_COUNT: u64 = 1_000_000;
    let (clock, start) = (ManualClock::new(), HEAP.get().1);
    let limiter = KeyedLimiter::with_clock(TokenBucket::new(Rate::per_second(10)), clock.clone());
    assert!((0..KEY_COUNT).all(|key| limiter.try_acquire(&key).is_ok()));
    let flooded_bytes = HEAP.get().1 - start;
    assert!(flooded_bytes <= 40 * KEY_COUNT as isize, "{flooded_bytes} bytes");
    // Each call evicts one of the 128 shards at most.
    for _ in 0..180 {
        clock.advance(millis(1_000));
        let previous_length = limiter.len();
        assert!(limiter.try_acquire(&0).is_ok() && limiter.len() + 8_500 >= previous_length);
    }
    assert_eq!(limiter.len(), 1);
    assert!(HEAP.get().1 - start < flooded_bytes / 100, "{} bytes", HEAP.get().1 - start);
}

#[test]
fn full_table_lets_no_key_exceed_its_limit() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, clock) = create_keyed(policy, 4);
        let (references, mut random) = (
            (0..40).map(|_| create_limiter(policy)).collect::<Vec<_>>(),
            fastrand::Rng::with_seed(3),
        );
        for step in 0..4_000 {
            let pause = millis(if step == 0 { 60_000 } else { random.u64(..40) });
            references
                .iter()
                .map(|(_, clock)| clock)
                .chain([&clock])
                .for_each(|clock| clock.advance(pause));
            let key = random.u64(..8) + step / 500 * 4;
            // Refusals would keep a warming limiter warmer than its reference, so look first.
            if limiter.available(&key) > 0 && limiter.try_acquire(&key).is_ok() {
                assert!(
                    references[key as usize].0.try_acquire().is_ok(),
                    "{policy:?}, step {step}"
                );
            }
            assert!(limiter.len() <= 4);
        }
        assert!(limiter.overflow_count() > 0);
    }
    for_each_policy!(Rate::per_second(5), check_policy);
}

#[test]
fn reset_clears_one_key_and_voids_its_grants() {
    let (limiter, _) = create_keyed(TokenBucket::new(Rate::per_hour(5)), 10);
    let [first, second] = [1, 2].map(|key| limiter.try_acquire_n(&key, 5).unwrap());
    limiter.reset(&1);
    assert_eq!((limiter.len(), limiter.available(&2)), (1, 0));
    let own = limiter.try_acquire_n(&1, 5).unwrap();
    [first, second].into_iter().for_each(|grant| limiter.refund(&1, grant));
    assert_eq!(limiter.available(&1), 0);
    limiter.refund(&1, own);
    assert_eq!(limiter.available(&1), 5);
}

#[test]
fn evicted_key_gains_nothing_from_clock_step_back() {
    let clock = SettableClock::default();
    let limiter = KeyedLimiter::with_clock(TokenBucket::new(Rate::per_second(5)), &clock);
    assert_eq!(limiter.try_acquire_up_to(&1, 9), 5);
    clock.0.store(9_000_000_000, Relaxed);
    assert_eq!((limiter.available(&2), limiter.len()), (5, 0));
    clock.0.store(0, Relaxed);
    assert!(limiter.try_acquire_up_to(&1, 9) == 0 && limiter.try_acquire(&1).is_err());
}

#[test]
fn evicted_key_keeps_overflow_debt() {
    let clock = SettableClock::default();
    let limiter =
        KeyedLimiter::with_clock(TokenBucket::new(Rate::per_second(5)), &clock).with_max_keys(1);
    assert!(limiter.try_acquire_n(&0, 3).is_ok() && limiter.try_acquire_n(&1, 4).is_ok());
    assert_eq!((limiter.len(), limiter.overflow_count(), limiter.available(&0)), (1, 1, 2));
    clock.0.store(9_000_000_000, Relaxed);
    assert_eq!(limiter.available(&0), 5);
    clock.0.store(0, Relaxed);
    assert!(limiter.available(&0) <= 2);
}

#[test]
fn panicking_key_takes_no_slot() {
    #[derive(Hash, PartialEq, Eq)]
    struct Key(bool);
    impl Clone for Key {
        fn clone(&self) -> Self {
            assert!(self.0, "this key cannot be cloned");
            Self(true)
        }
    }

    let limiter = KeyedLimiter::new(TokenBucket::new(Rate::per_hour(5))).with_max_keys(1);
    assert!(catch_unwind(AssertUnwindSafe(|| limiter.try_acquire(&Key(false)))).is_err());
    assert!(limiter.is_empty() && limiter.try_acquire(&Key(true)).is_ok());
    assert_eq!((limiter.len(), limiter.overflow_count()), (1, 0));
}

#[test]
fn new_key_replaces_recovered_key_in_small_table() {
    let (limiter, clock) = create_keyed(TokenBucket::new(Rate::per_second(100)), 8);
    for key in 0..300 {
        clock.advance(millis(10));
        // Only one key in eight recovers, and too soon for a pass to have evicted it.
        assert!(limiter.try_acquire(&key).is_ok());
        (1_000..1_007).for_each(|busy| _ = limiter.try_acquire_up_to(&busy, 100));
    }
    assert_eq!((limiter.len(), limiter.overflow_count()), (8, 0));
}

#[test]
fn racing_floods_stay_under_max_keys() {
    let (limiter, _) = create_keyed(TokenBucket::new(Rate::per_hour(5)), 1_000);
    assert!((0..2_000).all(|key| limiter.try_acquire_n(&key, 6).is_err()) && limiter.is_empty());
    let limiter = &limiter;
    let flood = move |thread: u64| {
        (0..1_000).filter(|key| limiter.try_acquire(&(key * 8 + thread)).is_ok()).count() as u64
    };
    let counts = std::thread::scope(|scope| {
        [0, 1, 2, 3, 4, 5, 6, 7]
            .map(|thread| scope.spawn(move || flood(thread)))
            .map(|thread| thread.join().unwrap())
    });
    assert!((850..=1_000).contains(&limiter.len()));
    assert_eq!(limiter.len() as u64 + limiter.overflow_count(), counts.iter().sum::<u64>());
}

#[test]
fn flood_stays_within_max_bytes() {
    const MAX_BYTES: usize = 2 << 20;
    fn check_keys<P: Policy>(policy: P, key_length: usize, permits: u64) {
        let start = HEAP.get().1;
        let limiter: KeyedLimiter<String, _, _> =
            KeyedLimiter::with_clock(policy, ManualClock::new()).with_max_bytes(MAX_BYTES);
        let mut peak_bytes = 0;
        for key in (0..60_000).take_while(|_| limiter.overflow_count() < 500) {
            let _ = limiter.try_acquire_up_to(&format!("{key:key_length$}"), permits);
            peak_bytes = peak_bytes.max((HEAP.get().1 - start) as usize);
        }
        assert!(
            (MAX_BYTES / 2..=MAX_BYTES).contains(&peak_bytes),
            "{peak_bytes} bytes under {policy:?}"
        );
    }
    fn check_policy<P: Policy>(policy: P) {
        check_keys(policy, 1_000, 1);
    }
    for_each_policy!(Rate::per_second(100), check_policy);
    check_keys(TokenBucket::new(Rate::per_second(100)), 8, 1);
    check_keys(SlidingWindow::new(Rate::per_hour(100_000)), 8, 300);
}

#[test]
fn window_memory_follows_use() {
    let start = HEAP.get().1;
    let limiter =
        KeyedLimiter::with_clock(SlidingWindow::new(Rate::per_hour(100_000)), ManualClock::new());
    assert!((0..10).all(|_| (0..5_000).all(|user| limiter.try_acquire_n(&user, 100).is_ok())));
    assert_eq!((limiter.overflow_count(), limiter.available(&0)), (0, 99_000));
    assert!(HEAP.get().1 - start < 100 << 20);
}

#[test]
fn full_table_serves_new_keys_after_flood() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, clock) = create_keyed(policy, 10_000);
        assert_eq!(limiter.try_acquire_up_to(&u64::MAX, 9), 5);
        (0..30_000).for_each(|key| _ = (limiter.try_acquire(&key), clock.advance(millis(1))));
        let granted_count = (30_000..32_000).filter(|key| limiter.try_acquire(key).is_ok()).count();
        assert!(
            granted_count >= 1_980 && limiter.available(&u64::MAX) == 0,
            "{granted_count} under {policy:?}"
        );
    }
    check_policy(TokenBucket::new(Rate::per_hour(5)));
    check_policy(SlidingWindow::new(Rate::per_hour(5)));
}

#[test]
fn huge_cost_in_full_table_blocks_no_other_key() {
    for max_keys in [1, 500] {
        let (limiter, clock) = create_keyed(LeakyBucket::new(Rate::per_second(1)), max_keys);
        (0..600).for_each(|key| _ = limiter.try_acquire(&key));
        assert!((600..).any(|key| limiter.try_acquire_n(&key, 100_000_000).is_ok()));
        (1_000..3_000).for_each(|key| _ = limiter.try_acquire(&key));
        clock.advance(millis(2_000));
        assert!((3_000..6_000).all(|key| limiter.available(&key) == 1));
    }
}

#[test]
fn table_matches_plain_map() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let bytes: Vec<u8> = (0..20_000).map(|_| random.u8(..)).collect();
        assert!(
            catch_unwind(|| crate::reference::keys::check_table(&bytes)).is_ok(),
            "seed {seed}"
        );
    }
}

#[test]
fn refunds_on_one_key_do_not_affect_another() {
    let (limiter, clock) = create_keyed(TokenBucket::new(Rate::per_second(1)).with_burst(10), 10);
    let [first, _, _, last] =
        [(0, 5), (0, 5), (1, 4), (1, 3)].map(|(key, n)| limiter.try_acquire_n(&key, n).unwrap());
    limiter.refund(&0, first);
    clock.advance(millis(2_000));
    limiter.refund(&1, last);
    assert_eq!(limiter.available(&1), 8);
}

#[test]
fn open_grants_settle_after_growth_and_eviction() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, clock) = create_keyed(policy, 100_000);
        let [lowered, raised] = [0, 1].map(|key| limiter.try_acquire_n(&key, 4).unwrap());
        (2..20_000).for_each(|key| _ = limiter.try_acquire(&key));
        limiter.select_key(&0).settle_grant(lowered, 1);
        assert_eq!(limiter.available(&0), 9);
        while !limiter.is_empty() {
            clock.advance(millis(60_000));
            limiter.available(&0);
        }
        limiter.select_key(&1).settle_grant(raised, 7);
        assert_eq!(limiter.available(&1), 7);
    }
    check_policy(TokenBucket::new(Rate::per_minute(10)));
    check_policy(SlidingWindow::new(Rate::per_minute(10)));
}

#[test]
fn supplied_policy_migrates_key_state() {
    let [free, pro] = [10, 1_000].map(|count| TokenBucket::new(Rate::per_second(count)));
    let (limiter, clock) = create_keyed(free, 10);
    assert!(limiter.try_acquire_n(&0, 7).is_ok());
    assert_eq!(limiter.select_key(&0).with_policy(pro).available(), 3);
    assert!(limiter.select_key(&0).with_policy(pro).try_acquire_n(4).is_err());
    clock.advance(millis(100));
    assert_eq!((limiter.select_key(&0).get_policy(), limiter.available(&0)), (pro, 103));
    assert!(limiter.try_acquire(&0).is_ok());
    assert_eq!((limiter.select_key(&0).get_policy(), limiter.available(&0)), (free, 9));
}

#[test]
fn racing_policies_create_no_permits() {
    fn check_policies<P: Policy>(policies: [P; 2], max_granted: usize) {
        let (limiter, _) = create_keyed(policies[0], 10);
        assert!(limiter.try_acquire(&0).is_ok());
        let acquire = |policy| {
            (0..300)
                .filter(|_| limiter.select_key(&0).with_policy(policy).try_acquire().is_ok())
                .count()
        };
        let counts = std::thread::scope(|scope| {
            [0, 1, 0, 1]
                .map(|index| scope.spawn(move || acquire(policies[index])))
                .map(|thread| thread.join().unwrap())
        });
        assert_eq!(counts.iter().sum::<usize>(), max_granted);
    }
    check_policies([100, 400].map(|count| TokenBucket::new(Rate::per_hour(count))), 99);
    check_policies([100, 400].map(|count| SlidingWindow::new(Rate::per_hour(count))), 399);
}

#[test]
fn each_key_holds_distinct_policy() {
    let (limiter, _) = create_keyed(TokenBucket::new(Rate::per_hour(1)), 100_000);
    for key in 0..100_000 {
        assert!(
            limiter
                .select_key(&key)
                .with_policy(TokenBucket::new(Rate::per_hour(key + 1)))
                .try_acquire()
                .is_ok()
        );
    }
    assert!((0..100_000).all(|key| limiter.available(&key) == key));
}

#[test]
fn set_policy_keeps_key_state_and_pinned_policies() {
    fn check_policies<P: Policy>([old, new, pinned]: [P; 3], expected: u64) {
        let (limiter, clock) = create_keyed(old, 1_000);
        let [_, grant, _] = [0, 1, 2].map(|key| limiter.try_acquire_n(&key, 7).unwrap());
        limiter.select_key(&2).set_policy(pinned);
        limiter.set_policy(new);
        limiter.refund(&1, grant);
        assert_eq!([0, 1, 3].map(|key| limiter.available(&key)), [expected, expected + 7, 20]);
        let mut limited: Vec<_> = limiter
            .iter_limited_keys()
            .map(|(key, status)| (key, status.limit))
            .filter(|(key, _)| *key != 1)
            .collect();
        limited.sort_unstable();
        assert_eq!(limited, [(0, 20), (2, 30)]);
        (0..9).for_each(|_| _ = (clock.advance(millis(9_000_000)), limiter.available(&0)));
        assert_eq!((limiter.len(), limiter.try_acquire_up_to(&2, 99)), (1, 30));
    }
    check_policies([10, 20, 30].map(|count| TokenBucket::new(Rate::per_hour(count))), 3);
    check_policies([10, 20, 30].map(|count| SlidingWindow::new(Rate::per_hour(count))), 13);
}

#[test]
fn racing_growth_and_set_policy_lose_no_charge() {
    let policies = [1, 2].map(|count| TokenBucket::new(Rate::per_hour(count)).with_burst(3));
    let (limiter, _) = create_keyed(policies[0], 1 << 16);
    let acquire = || (0..20_000).filter(|call| limiter.try_acquire(&(call / 2)).is_ok()).count();
    let counts = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(acquire));
        (0..20).for_each(|round| limiter.set_policy(policies[round % 2]));
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(counts.iter().sum::<usize>(), 30_000);
}

#[test]
fn racing_eviction_loses_no_charge() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, clock) = create_keyed(policy, 64);
        for round in 0..150 {
            // Every entry is now due for eviction, which races the round's first calls.
            clock.advance(millis(60_000));
            let (limiter, barrier) = (&limiter, &std::sync::Barrier::new(4));
            let take = move |thread: u64| {
                barrier.wait();
                (0..128)
                    .filter(|call| limiter.try_acquire(&((call + thread * 16) % 64)).is_ok())
                    .count()
            };
            let granted = std::thread::scope(|scope| {
                [0, 1, 2, 3]
                    .map(|thread| scope.spawn(move || take(thread)))
                    .map(|thread| thread.join().unwrap())
            });
            assert_eq!(granted.iter().sum::<usize>(), 64 * 3, "round {round}");
        }
    }
    check_policy(TokenBucket::new(Rate::per_second(3)));
    check_policy(SlidingWindow::new(Rate::per_second(3)));
}

#[test]
fn waiters_delay_no_other_key_and_leak_nothing() {
    let (limiter, clock) = create_keyed(LeakyBucket::new(Rate::per_second(10)), 10);
    let mut tasks = [&1, &1, &1, &2, &2].map(|key| Task::spawn_task(limiter.acquire(key, 1)));
    assert_eq!(run_tasks(&mut tasks), 2);
    clock.advance(millis(100));
    assert_eq!(run_tasks(&mut tasks), 4);
    drop(tasks);
    let before = HEAP.get().1;
    (0..1_000).for_each(|_| drop(Task::spawn_task(limiter.acquire(&1, 1))));
    assert!(HEAP.get().1 - before < 1_000);
    clock.advance(millis(9_000));
    assert_eq!((limiter.available(&3), limiter.len()), (1, 0));
}
