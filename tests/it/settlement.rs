use std::time::Duration;

use atomic_limiter::*;

use crate::support::{
    HEAP, Task, create_limiter, for_each_policy, is_fixed_window, millis, run_tasks,
};

/// Each task acquires 4,000 permits and later settles at 500. Returns the kept charges' times.
fn simulate_client<P: Policy>(
    policy: P,
    task_count: usize,
    mut get_duration: impl FnMut() -> u64,
) -> Vec<u64> {
    let (limiter, clock) = create_limiter(policy);
    let mut tasks: Vec<_> =
        (0..task_count).map(|_| Task::spawn_task(limiter.acquire(4_000))).collect();
    let (mut in_flight, mut times) = (Vec::new(), Vec::new());
    for now in (0..600_000).step_by(100) {
        for (_, grant) in in_flight.extract_if(.., |(ends_at, _)| *ends_at <= now) {
            limiter.settle_grant(grant, 500);
            tasks.push(Task::spawn_task(limiter.acquire(4_000)));
        }
        run_tasks(&mut tasks);
        for task in tasks.extract_if(.., |task| task.result.is_some()) {
            in_flight.push((now + get_duration(), task.result.unwrap().unwrap()));
            times.push(now);
        }
        clock.advance(millis(100));
    }
    times
}

#[test]
fn overestimating_client_uses_bucket_quota() {
    let (bucket, mut random) =
        (TokenBucket::new(Rate::per_minute(60_000)), fastrand::Rng::with_seed(1));
    let daily = TokenBucket::new(Rate::per_day(100_000_000));
    for (index, times) in [
        simulate_client(bucket, 20, || 5_000),
        simulate_client(bucket, 20, || random.u64(10..80) * 100),
        simulate_client(bucket, 200, || 3_000),
        simulate_client((bucket, daily), 20, || 5_000),
    ]
    .into_iter()
    .enumerate()
    {
        assert!(times.len() * 500 >= 590_000, "case {index} used {} permits", times.len() * 500);
        for (first, start) in times.iter().enumerate() {
            assert!(
                times[first..]
                    .iter()
                    .zip(1..)
                    .all(|(end, count)| count * 500 <= 60_000 + (end - start) + 100)
            );
        }
    }
}

#[test]
fn window_refunds_overlapping_grants() {
    let (limiter, clock) =
        create_limiter(SlidingWindow::new(Rate::new(20, Duration::from_secs(900))));
    for round in 0..50 {
        let mut grants: Vec<_> =
            (0..5).map(|_| (clock.advance(millis(70)), limiter.try_acquire().unwrap()).1).collect();
        grants.rotate_left(round % 5);
        grants.into_iter().for_each(|grant| limiter.refund(grant));
        assert_eq!(limiter.available(), 20);
    }
}

#[test]
fn window_refund_frees_own_entry_only() {
    let (limiter, clock) = create_limiter(SlidingWindow::new(Rate::per_second(3)));
    let [_, middle, _] =
        [(); 3].map(|()| (limiter.try_acquire().unwrap(), clock.advance(millis(100))).0);
    limiter.refund(middle);
    assert_eq!(
        [2, 3].map(|n| limiter.try_acquire_n(n).unwrap_err().retry_after()),
        [Some(millis(700)), Some(millis(900))]
    );
}

#[test]
fn refund_crosses_set_policy() {
    for (count, expected) in [(60_000, 60_000), (120_000, 60_000), (30_000, 30_000)] {
        let (limiter, _) = create_limiter(TokenBucket::new(Rate::per_minute(60_000)));
        let grant = limiter.try_acquire_n(4_000).unwrap();
        limiter.set_policy(TokenBucket::new(Rate::per_minute(count)));
        limiter.refund(grant);
        assert_eq!(limiter.available(), expected);
    }
}

#[test]
fn refund_does_not_restore_permits_that_lower_burst_dropped() {
    let (limiter, _) = create_limiter(TokenBucket::new(Rate::per_minute(60)));
    let grant = limiter.try_acquire_n(4).unwrap();
    limiter.set_policy(TokenBucket::new(Rate::per_minute(30)));
    assert!(limiter.try_acquire_n(30).is_ok());
    limiter.refund(grant);
    assert_eq!(limiter.available(), 0);
}

#[test]
fn overrun_becomes_debt_above_burst() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, _) = create_limiter(policy);
        limiter.settle_grant(limiter.try_acquire().unwrap(), 100);
        let wait = limiter.try_acquire().unwrap_err().retry_after().unwrap();
        let expected = if is_fixed_window::<P>() { 1_000..=1_000 } else { 9_100..=11_000 };
        assert!(expected.contains(&wait.as_millis()), "{wait:?} under {policy:?}");
    }
    for_each_policy!(Rate::per_second(10), check_policy);
}

#[test]
fn unpayable_cost_is_refused_without_charge() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, _) = create_limiter(policy);
        let status = limiter.get_status();
        for n in [u64::MAX, 1 << 40] {
            assert_eq!(limiter.try_acquire_n(n).unwrap_err().retry_after(), None);
            assert_eq!(limiter.acquire_blocking(n).unwrap_err().retry_after(), None);
        }
        assert_eq!(limiter.get_status(), status);
        limiter.charge_permits(u64::MAX);
        assert_eq!(limiter.available(), 0);
    }
    for_each_policy!(Rate::per_second(10), check_policy);
}

#[test]
fn freed_permits_reach_waiters_at_once() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, clock) = create_limiter(policy);
        let [first, _] = [6, 4].map(|n| limiter.try_acquire_n(n).unwrap());
        let mut tasks = [2, 2, 2].map(|n| Task::spawn_task(limiter.acquire(n)));
        clock.advance(millis(1_000));
        limiter.settle_grant(first, 1);
        assert_eq!(run_tasks(&mut tasks), 2, "{policy:?}");
    }
    check_policy(TokenBucket::new(Rate::per_hour(10)));
    check_policy(SlidingWindow::new(Rate::per_hour(10)));
    check_policy((TokenBucket::new(Rate::per_minute(10)), SlidingWindow::new(Rate::per_hour(10))));
}

#[test]
fn freed_permits_reach_blocked_thread() {
    let (limiter, _) = create_limiter(TokenBucket::new(Rate::per_hour(1)));
    let grant = limiter.try_acquire().unwrap();
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| limiter.acquire_blocking(1));
        while limiter.get_status().reset_after.as_secs() == 3_600 {
            std::thread::yield_now();
        }
        limiter.refund(grant);
        assert!(waiter.join().unwrap().is_ok());
    });
}

#[test]
fn pause_holds_for_waiters_refunds_and_shorter_pauses() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, clock) = create_limiter(policy);
        let grant = limiter.try_acquire_n(10).unwrap();
        let mut tasks = [1, 1].map(|n| Task::spawn_task(limiter.acquire(n)));
        limiter.pause_grants(millis(30_000));
        limiter.refund(grant);
        limiter.pause_grants(millis(1));
        clock.advance(millis(29_999));
        assert_eq!((run_tasks(&mut tasks), limiter.available()), (0, 0), "{policy:?}");
        clock.advance(millis(1));
        assert!(run_tasks(&mut tasks) >= 1, "{policy:?}");
    }
    for_each_policy!(Rate::per_second(10), check_policy);
}

#[test]
fn window_keeps_history_across_set_policy() {
    let (limiter, clock) = create_limiter(SlidingWindow::new(Rate::per_hour(10)));
    assert!(limiter.try_acquire_n(7).is_ok());
    clock.advance(millis(5_000));
    for (rate, expected) in [
        (Rate::per_hour(20), 13),
        (Rate::per_hour(5), 0),
        (Rate::per_second(10), 10),
        (Rate::per_hour(10), 3),
    ] {
        limiter.set_policy(SlidingWindow::new(rate));
        assert_eq!((limiter.available(), limiter.get_policy().get_rate()), (expected, rate));
    }
}

#[test]
fn set_policy_memory_is_bounded() {
    let create_policy = |count| {
        (TokenBucket::new(Rate::per_hour(count)), SlidingWindow::new(Rate::per_hour(count)))
    };
    let (limiter, _) = create_limiter(create_policy(10));
    assert!(limiter.try_acquire_n(7).is_ok());
    let change_policies = || {
        (10..1_000)
            .for_each(|count| _ = (limiter.set_policy(create_policy(count)), limiter.available()));
        HEAP.get().1
    };
    assert_eq!(change_policies(), change_policies());
    assert_eq!(limiter.available(), 3);
}

#[test]
fn racing_settlements_and_changes_keep_exact_count() {
    fn check_policies<P: Policy>(policies: [P; 2]) {
        let (limiter, _) = create_limiter(policies[0]);
        let settle_in_loop =
            || (0..500).for_each(|_| limiter.settle_grant(limiter.try_acquire_n(3).unwrap(), 1));
        std::thread::scope(|scope| {
            (0..8).for_each(|_| drop(scope.spawn(settle_in_loop)));
        });
        assert_eq!(limiter.available(), 6_000);
        std::thread::scope(|scope| {
            (0..4).for_each(|_| {
                drop(scope.spawn(|| assert!((0..1_000).all(|_| limiter.try_acquire().is_ok()))))
            });
            (0..200).for_each(|round| limiter.set_policy(policies[round % 2]));
        });
        assert_eq!(limiter.available(), 2_000);
    }
    check_policies([Rate::per_hour(10_000), Rate::per_day(10_000)].map(TokenBucket::new));
    check_policies([Rate::per_hour(10_000), Rate::per_day(10_000)].map(SlidingWindow::new));
}

#[test]
fn window_refunds_beside_overrun_and_reservation() {
    let (limiter, clock) = create_limiter(SlidingWindow::new(Rate::per_minute(1_000)));
    let [first, second] = [600, 400].map(|permits| {
        clock.advance(millis(1_000));
        limiter.try_acquire_n(permits).unwrap()
    });
    limiter.settle_grant(second, 450);
    limiter.settle_grant(first, 100);
    assert_eq!(limiter.available(), 1_000 - 100 - 450);

    let (limiter, clock) = create_limiter(SlidingWindow::new(Rate::per_minute(100)));
    limiter.try_acquire_n(10).unwrap();
    clock.advance(millis(1_000));
    let second = limiter.try_acquire_n(90).unwrap();
    let reservation = limiter.reserve(5, Duration::MAX).unwrap();
    limiter.refund(second);
    assert_eq!(limiter.try_acquire_up_to(100), 100 - 10 - 5);
    limiter.refund(reservation);
    assert_eq!(limiter.available(), 5);
    clock.advance(millis(59_000));
    assert_eq!(limiter.available(), 15);
}

#[test]
fn tuple_refunds_bucket_with_short_refill_time() {
    let bucket = TokenBucket::new(Rate::per_second(2_000_000)).with_burst(28);
    let (limiter, _) = create_limiter((bucket, SlidingWindow::new(Rate::per_second(100))));
    limiter.try_acquire_n(20).unwrap();
    limiter.refund(limiter.try_acquire_n(8).unwrap());
    assert_eq!(limiter.available(), 8);
}

#[test]
fn refund_crosses_slow_policy_between_fast_ones() {
    let [fast, slow] =
        [6_000, 6].map(|count| TokenBucket::new(Rate::per_minute(count)).with_burst(10));
    let (limiter, clock) = create_limiter(fast);
    let grant = limiter.try_acquire_n(8).unwrap();
    limiter.set_policy(slow);
    clock.advance(millis(3_000));
    limiter.set_policy(fast);
    limiter.settle_grant(grant, 5);
    assert_eq!(limiter.available(), 5);
}

#[test]
fn refund_at_end_of_pause_keeps_other_reservation() {
    let (limiter, clock) = create_limiter(TokenBucket::new(Rate::per_second(1)).with_burst(3));
    limiter.pause_grants(millis(60_000));
    limiter.settle_grant(limiter.reserve(3, Duration::MAX).unwrap(), 2);
    limiter.refund(limiter.reserve(1, Duration::MAX).unwrap());
    clock.advance(millis(60_000));
    assert_eq!(limiter.available(), 1);
}

#[test]
fn refund_respects_due_time_of_settled_reservation() {
    let (limiter, clock) = create_limiter(TokenBucket::new(Rate::per_second(1)).with_burst(3));
    limiter.try_acquire_n(3).unwrap();
    let [older, newer] = [1, 3].map(|permits| limiter.reserve(permits, Duration::MAX).unwrap());
    assert_eq!(newer.delay(), millis(4_000));
    limiter.settle_grant(newer, 2);
    limiter.refund(older);
    clock.advance(millis(4_001));
    assert_eq!(limiter.available(), 1);
}

#[test]
fn refund_restores_part_of_grant_that_is_not_repaid() {
    for (elapsed, expected) in [(0, 10_000), (1_000, 10_000), (5_000, 11_000)] {
        let (limiter, clock) = create_limiter(TokenBucket::new(Rate::per_minute(60_000)));
        let [first, _] = [4_000, 50_000].map(|permits| limiter.try_acquire_n(permits).unwrap());
        clock.advance(millis(elapsed));
        limiter.refund(first);
        assert_eq!(limiter.available(), expected, "after {elapsed} ms");
    }
}

#[test]
fn settlements_after_lower_burst_keep_ceiling() {
    // The two grants are reservations, or are due at once.
    for first_time in [2_000, 3_000] {
        let policy = TokenBucket::new(Rate::per_second(1));
        let (limiter, clock) = create_limiter(policy.with_burst(6));
        let reserve = |permits| limiter.reserve(permits, Duration::MAX).unwrap();
        reserve(6);
        let [first, second] = [(first_time, 3), (1_000, 1)].map(|(step, permits)| {
            clock.advance(millis(step));
            reserve(permits)
        });
        clock.advance(millis(93));
        limiter.set_policy(policy);
        limiter.settle_grant(first, 1);
        let third = reserve(1);
        limiter.refund(second);
        assert_eq!(reserve(1).delay(), third.delay() + millis(1_000), "first at {first_time} ms");
    }
}

#[test]
fn refund_after_slower_policy_shortens_debt_by_its_old_time() {
    let (limiter, _) = create_limiter(TokenBucket::new(Rate::per_second(10)));
    let grant = limiter.try_acquire_n(10).unwrap();
    limiter.charge_permits(10);
    limiter.set_policy(TokenBucket::new(Rate::per_second(1)).with_burst(10));
    limiter.refund(grant);
    assert_eq!((limiter.available(), limiter.get_status().reset_after.as_millis()), (0, 10_000));
}

#[test]
fn rounded_due_time_does_not_make_reservation_newest() {
    let (limiter, clock) = create_limiter(TokenBucket::new(Rate::per_second(7)).with_burst(3));
    let advance = |nanos| clock.advance(Duration::from_nanos(nanos));
    advance(142_857_142);
    let [older, reservation] =
        [3, 2].map(|permits| limiter.reserve(permits, Duration::MAX).unwrap());
    advance(142_857_142);
    limiter.refund(older);
    advance(285_714_284);
    limiter.try_acquire().unwrap();
    limiter.refund(reservation);
    advance(1_000);
    assert_eq!(limiter.available(), 2);
}

#[test]
fn refund_of_older_grant_that_waited_is_exact() {
    let (limiter, clock) = create_limiter(TokenBucket::new(Rate::per_second(1)).with_burst(20));
    limiter.pause_grants(Duration::from_secs(1));
    let grant = limiter.reserve(1, Duration::MAX).unwrap();
    clock.advance(grant.delay());
    limiter.try_acquire().unwrap();
    limiter.refund(grant);
    assert_eq!(limiter.available(), 19);
}
