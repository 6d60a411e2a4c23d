use atomic_limiter::*;

use crate::support::hook_clock::{HookClock, SECOND, poll_once};
use crate::support::{Task, create_limiter, millis, run_tasks};

fn spawn_joint<'a, const N: usize>(requests: [(&'a dyn RateLimiter, u64); N]) -> Task<'a> {
    Task::spawn_task(async move {
        acquire_all(requests).await.map(|grants| grants.into_iter().next().unwrap())
    })
}

/// When each task was granted, in milliseconds.
fn record_grant_times(
    tasks: &mut [Task<'_>],
    clock: &ManualClock,
    step: u64,
    end: u64,
) -> Vec<Option<u64>> {
    let mut times = vec![None; tasks.len()];
    for now in (0..=end).step_by(step as usize) {
        run_tasks(tasks);
        times
            .iter_mut()
            .zip(&*tasks)
            .filter(|(_, task)| matches!(task.result, Some(Ok(_))))
            .for_each(|(time, _)| _ = time.get_or_insert(now));
        clock.advance(millis(step));
    }
    times
}

#[test]
fn refusal_charges_nothing_and_advises_longest_wait() {
    let ((bucket, _), (window, _)) = (
        create_limiter(TokenBucket::new(Rate::per_second(10))),
        create_limiter(SlidingWindow::new(Rate::per_minute(10))),
    );
    let [_, grant] = try_acquire_all([(&bucket, 8), (&window, 6)]).unwrap();
    assert_eq!(
        try_acquire_all([(&bucket, 3), (&window, 5)]).unwrap_err().retry_after(),
        Some(millis(60_000))
    );
    assert_eq!(try_acquire_all([(&bucket, 1), (&window, 11)]).unwrap_err().retry_after(), None);
    window.settle_grant(grant, 1);
    assert_eq!((bucket.available(), window.available()), (2, 9));
}

#[test]
fn repeated_member_is_charged_sum() {
    let (limiter, clock) = create_limiter(TokenBucket::new(Rate::per_second(10)));
    assert_eq!(try_acquire_all([(&limiter, 6), (&limiter, 6)]).unwrap_err().retry_after(), None);
    let [first, _] = try_acquire_all([(&limiter, 4), (&limiter, 5)]).unwrap();
    limiter.refund(first);
    assert_eq!(limiter.available(), 5);
    assert_eq!(
        record_grant_times(&mut [spawn_joint([(&limiter, 4), (&limiter, 4)])], &clock, 100, 500),
        [Some(300)]
    );
}

#[test]
fn racing_orders_neither_deadlock_nor_overdraw() {
    let ((large, _), (small, _)) = (
        create_limiter(TokenBucket::new(Rate::per_hour(9_000))),
        create_limiter(SlidingWindow::new(Rate::per_hour(2_000))),
    );
    let acquire = |[first, second]: [&dyn SyncRateLimiter; 2]| {
        (0..1_000).filter(|_| try_acquire_all([(first, 1), (second, 1)]).is_ok()).count()
    };
    let (large, small) = (&large, &small);
    let counts = std::thread::scope(|scope| {
        [true, false, true, false]
            .map(|is_reversed| {
                scope.spawn(move || {
                    acquire(if is_reversed { [small, large] } else { [large, small] })
                })
            })
            .map(|thread| thread.join().unwrap())
    });
    assert_eq!(
        (counts.iter().sum::<usize>(), large.available(), small.available()),
        (2_000, 7_000, 0)
    );
}

#[test]
fn cancel_leaves_no_charge() {
    let ((global, _), (host, _)) = (
        create_limiter(TokenBucket::new(Rate::per_second(10))),
        create_limiter(LeakyBucket::new(Rate::per_second(1))),
    );
    assert!(host.try_acquire().is_ok());
    drop(spawn_joint([(&global, 3), (&host, 1)]));
    assert_eq!((global.available(), host.get_status().reset_after), (10, millis(1_000)));
}

#[test]
fn host_limit_holds_behind_congested_global_limit() {
    let (global, clock) = create_limiter(LeakyBucket::new(Rate::per_second(1)));
    let host = Limiter::with_clock(LeakyBucket::new(Rate::new(1, millis(5_000))), clock.clone());
    let mut tasks: Vec<_> = (0..25).map(|_| Task::spawn_task(global.acquire(1))).collect();
    tasks.extend((0..3).map(|_| spawn_joint([(&host, 1), (&global, 1)])));
    let mut times = record_grant_times(&mut tasks, &clock, 100, 40_000).split_off(25);
    times.sort_unstable();
    assert_eq!(times, [Some(25_000), Some(30_000), Some(35_000)]);
}

#[cfg(feature = "keyed")]
#[test]
fn slow_host_delays_no_other_host() {
    let (global, clock) = create_limiter(LeakyBucket::new(Rate::per_second(10)));
    let hosts =
        KeyedLimiter::with_clock(LeakyBucket::new(Rate::new(1, millis(5_000))), clock.clone());
    let keys: Vec<u32> = [0; 50].into_iter().chain(1..=10).collect();
    let handles: Vec<_> = keys.iter().map(|key| hosts.select_key(key)).collect();
    let mut tasks: Vec<_> =
        handles.iter().map(|host| spawn_joint([(&global, 1), (host, 1)])).collect();
    let times = record_grant_times(&mut tasks, &clock, 100, 10_000);
    assert_eq!(times[50..], (1..=10).map(|index| Some(index * 100)).collect::<Vec<_>>());
    assert_eq!(times[..50].iter().flatten().collect::<Vec<_>>(), [&0, &5_000, &10_000]);
}

#[test]
fn two_saturated_limits_serve_joint_waiters_at_slower_rate() {
    let (first, clock) = create_limiter(LeakyBucket::new(Rate::per_second(10)));
    let second =
        Limiter::with_clock(TokenBucket::new(Rate::per_second(100)).with_burst(20), clock.clone());
    let mut tasks: Vec<_> =
        (0..60).map(|index| spawn_joint([(&first, 1), (&second, 5 + index % 3 * 5)])).collect();
    let times = record_grant_times(&mut tasks, &clock, 10, 7_500);
    assert!(times.iter().all(Option::is_some), "{times:?}");
}

#[test]
fn single_waiters_do_not_starve_joint_waiter() {
    let (first, clock) = create_limiter(LeakyBucket::new(Rate::per_second(10)));
    let second = Limiter::with_clock(LeakyBucket::new(Rate::per_second(7)), clock.clone());
    let spawn_single = |index: usize| Task::spawn_task([&first, &second][index % 2].acquire(1));
    let mut tasks: Vec<_> =
        (0..6).map(spawn_single).chain([spawn_joint([(&first, 1), (&second, 1)])]).collect();
    for _ in 0..3_000 {
        clock.advance(millis(1));
        run_tasks(&mut tasks);
        for (index, task) in
            tasks[..6].iter_mut().enumerate().filter(|(_, task)| task.result.is_some())
        {
            *task = spawn_single(index);
        }
    }
    assert!(matches!(tasks[6].result, Some(Ok(_))));
}

#[test]
fn try_acquire_all_records_warm_up_refusal() {
    let count_grants = |is_joint: bool| {
        let clock = HookClock::default();
        let policy = SmoothWarmingUp::new(Rate::per_second(100), std::time::Duration::from_secs(1));
        let limiter = Limiter::with_clock(policy, clock.clone());
        (0..1000)
            .filter(|_| {
                clock.advance_nanos(21_000_000);
                if is_joint {
                    try_acquire_all([(&limiter, 1)]).is_ok()
                } else {
                    limiter.try_acquire().is_ok()
                }
            })
            .count()
    };
    assert_eq!(count_grants(true), count_grants(false));
}

#[test]
fn acquire_all_ignores_paused_limit_with_zero_cost() {
    let clock = HookClock::default();
    let create_limiter =
        || Limiter::with_clock(SlidingWindow::new(Rate::per_second(1)), clock.clone());
    let (first, second, unused) = (create_limiter(), create_limiter(), create_limiter());
    unused.pause_grants(std::time::Duration::from_secs(3600));
    let limiters = [&first, &first, &second, &second];
    let mut waiters = limiters.map(|limiter| Box::pin(limiter.acquire(1)));
    let mut joint = std::pin::pin!(acquire_all([(&first, 1), (&second, 1), (&unused, 0)]));
    for _ in 0..600 {
        for (waiter, limiter) in waiters.iter_mut().zip(limiters) {
            while poll_once(waiter.as_mut()).is_ready() {
                *waiter = Box::pin(limiter.acquire(1));
            }
        }
        if let std::task::Poll::Ready(result) = poll_once(joint.as_mut()) {
            result.unwrap();
            return;
        }
        clock.advance_nanos(SECOND / 10);
    }
    panic!("acquire_all is pending after 60 s");
}
