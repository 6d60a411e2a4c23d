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

fn create_windows(
    count: u64,
    period: u64,
    clock: &ManualClock,
) -> [Limiter<SlidingWindow, ManualClock>; 2] {
    [(); 2].map(|()| {
        Limiter::with_clock(SlidingWindow::new(Rate::new(count, millis(period))), clock.clone())
    })
}

/// Runs `worker_count` loops for `duration` ms, and returns each one's waits in ms.
fn run_workers<'a>(
    worker_count: usize,
    clock: &ManualClock,
    duration: u64,
    mut spawn_call: impl FnMut(usize) -> Task<'a>,
    mut run_pollers: impl FnMut(),
) -> Vec<Vec<u64>> {
    let mut tasks: Vec<_> = (0..worker_count).map(&mut spawn_call).collect();
    let (mut waits, mut start_times) = (vec![Vec::new(); worker_count], vec![0; worker_count]);
    for now in 0..duration {
        run_pollers();
        while run_tasks(&mut tasks) > 0 {
            for (index, task) in
                tasks.iter_mut().enumerate().filter(|(_, task)| task.result.is_some())
            {
                waits[index].push(now - std::mem::replace(&mut start_times[index], now));
                *task = spawn_call(index);
            }
        }
        clock.advance(millis(1));
    }
    waits
}

#[test]
fn workers_on_two_windows_get_the_rate() {
    let clock = ManualClock::new();
    let [first, second] = create_windows(2, 20, &clock);
    let waits = run_workers(8, &clock, 1_000, |_| spawn_joint([(&first, 1), (&second, 1)]), || {});
    assert_eq!(waits.iter().map(Vec::len).sum::<usize>(), 100);
}

#[test]
fn staggered_costs_on_two_windows_are_served_in_order() {
    let clock = ManualClock::new();
    let [first, second] = create_windows(2, 1_000, &clock);
    let mut tasks = Vec::new();
    for (start, first_cost, second_cost) in
        [(0, 1, 2), (100, 1, 1), (300, 2, 1), (301, 2, 2), (400, 1, 2)]
    {
        clock.advance(millis(start) - std::time::Duration::from_nanos(clock.now_nanos()));
        tasks.push(spawn_joint([(&first, first_cost), (&second, second_cost)]));
    }
    let times = record_grant_times(&mut tasks, &clock, 100, 5_000);
    assert_eq!(times, [0, 600, 1_600, 2_600, 3_600].map(Some));
}

#[test]
fn caller_of_two_saturated_limits_is_served_in_turn() {
    for has_pollers in [false, true] {
        let clock = ManualClock::new();
        let limits = [10, 12].map(|count| {
            Limiter::with_clock(LeakyBucket::new(Rate::per_second(count)), clock.clone())
        });
        let spawn_call = |index: usize| match index {
            0 => spawn_joint([(&limits[0], 1), (&limits[1], 1)]),
            _ => spawn_joint([(&limits[index % 2], 1)]),
        };
        let run_pollers = || {
            limits
                .iter()
                .filter(|_| has_pollers)
                .for_each(|limit| _ = try_acquire_all([(limit, 1)]))
        };
        let waits =
            run_workers(if has_pollers { 1 } else { 9 }, &clock, 10_000, spawn_call, run_pollers);
        assert!(waits[0].len() >= 16 && waits[0].iter().all(|wait| *wait <= 600), "{:?}", waits[0]);
    }
}

#[test]
fn later_waiter_passes_only_if_due_time_holds() {
    let (tokens, clock) = create_limiter(SlidingWindow::new(Rate::per_minute(100)));
    let host = Limiter::with_clock(LeakyBucket::new(Rate::new(1, millis(5_000))), clock.clone());
    host.try_acquire().unwrap();
    let mut tasks = vec![spawn_joint([(&tokens, 90), (&host, 1)])];
    tasks.extend([10, 1].map(|cost| Task::spawn_task(tokens.acquire(cost))));
    let times = record_grant_times(&mut tasks, &clock, 1_000, 70_000);
    assert_eq!(times[..2], [Some(5_000), Some(0)]);
    assert!(times[2] >= Some(60_000));
}

#[test]
fn pause_of_one_limit_holds_up_nobody_on_the_other() {
    let (global, clock) = create_limiter(LeakyBucket::new(Rate::per_second(10)));
    let host = Limiter::with_clock(TokenBucket::new(Rate::per_second(1_000)), clock.clone());
    let mut tasks: Vec<_> = (0..50).map(|_| spawn_joint([(&global, 1), (&host, 1)])).collect();
    host.pause_grants(millis(60_000));
    record_grant_times(&mut tasks, &clock, 100, 500);
    assert_eq!(run_tasks(&mut tasks), 1);
    assert!(matches!(Task::spawn_task(global.acquire_timeout(1, millis(0))).result, Some(Ok(_))));
    record_grant_times(&mut tasks, &clock, 100, 65_000);
    assert_eq!(run_tasks(&mut tasks), 50);
}

#[test]
fn polls_for_each_joint_waiter_do_not_grow_with_their_number() {
    for waiter_count in [200, 2_000] {
        let (requests, clock) =
            create_limiter(TokenBucket::new(Rate::per_second(100)).with_burst(1));
        let tokens = Limiter::with_clock(
            TokenBucket::new(Rate::per_second(1_000)).with_burst(20),
            clock.clone(),
        );
        // Each limit is the bottleneck for every other waiter.
        let spawn_call = |index| spawn_joint([(&requests, 1), (&tokens, 1 + index % 2 * 19)]);
        let (mut tasks, mut poll_count): (Vec<_>, u64) =
            ((0..waiter_count).map(spawn_call).collect(), 0);
        while !tasks.is_empty() {
            let count = tasks.iter_mut().map(|task| u64::from(task.poll_if_woken())).sum::<u64>();
            tasks.retain(|task| task.result.is_none());
            poll_count += count;
            clock.advance(millis(if count == 0 { 5 } else { 0 }));
        }
        assert!(poll_count <= 10 * waiter_count, "{poll_count} polls for {waiter_count}");
    }
}

#[test]
fn leaked_joint_waiters_do_not_block_others() {
    let clock = ManualClock::new();
    let [first, second] = create_windows(1, 1_000, &clock);
    (0..4).for_each(|_| std::mem::forget(spawn_joint([(&first, 1), (&second, 1)])));
    let mut tasks = [spawn_joint([(&second, 1), (&first, 1)]), Task::spawn_task(first.acquire(1))];
    let times = record_grant_times(&mut tasks, &clock, 10, 7_000);
    assert!(times.iter().all(|time| time.is_some_and(|time| time <= 5_200)), "{times:?}");
}

#[test]
fn settlement_reaches_joint_waiter_at_once() {
    let clock = ManualClock::new();
    let [requests, tokens] = create_windows(100, 60_000, &clock);
    let estimate = tokens.try_acquire_n(100).unwrap();
    let mut tasks = [50, 40, 30].map(|cost| spawn_joint([(&requests, 1), (&tokens, cost)]));
    tokens.settle_grant(estimate, 10);
    assert_eq!((run_tasks(&mut tasks), requests.available()), (2, 98));
}

#[test]
fn joint_waiter_gets_rate_on_late_timer() {
    for (count, step) in [(5_000, 1_000), (100, 15_600)] {
        let clock = ManualClock::new();
        let limits = [count, count * 11 / 10].map(|count| {
            Limiter::with_clock(LeakyBucket::new(Rate::per_second(count)), clock.clone())
        });
        let spawn_call = || [spawn_joint([(&limits[0], 1), (&limits[1], 1)])];
        let (mut tasks, mut granted_count) = (spawn_call(), 0);
        while clock.now_nanos() < 3 * SECOND {
            clock.advance(std::time::Duration::from_micros(step));
            while run_tasks(&mut tasks) == 1 {
                (tasks, granted_count) = (spawn_call(), granted_count + 1);
            }
        }
        assert!(
            (297 * count..=301 * count).contains(&(100 * granted_count)),
            "{granted_count} at {count}/s"
        );
    }
}

#[test]
fn claim_holds_up_nobody_after_the_waiter_that_would_delay_it() {
    for has_new_policy in [false, true] {
        let (tokens, clock) = create_limiter(TokenBucket::new(Rate::per_minute(10_000)));
        let host =
            Limiter::with_clock(LeakyBucket::new(Rate::new(1, millis(20_000))), clock.clone());
        host.try_acquire().unwrap();
        let mut tasks = vec![spawn_joint([(&tokens, 5_000), (&host, 1)])];
        assert!(matches!(
            Task::spawn_task(tokens.acquire_timeout(9_000, millis(1_000))).result,
            Some(Err(_))
        ));
        tasks.extend([9_000, 1].map(|cost| Task::spawn_task(tokens.acquire(cost))));
        assert_eq!(run_tasks(&mut tasks), 0);
        match has_new_policy {
            true => tokens.set_policy(TokenBucket::new(Rate::per_second(10_000))),
            false => drop(tasks.remove(1)),
        }
        assert_eq!(run_tasks(&mut tasks), tasks.len() - 1);
        assert_eq!(record_grant_times(&mut tasks, &clock, 1_000, 21_000)[0], Some(20_000));
    }
}

#[test]
fn joint_waiter_that_is_always_polled_late_is_served() {
    let clock = ManualClock::new();
    let [first, second] = create_windows(1, 100, &clock);
    let mut others = [1; 3].map(|n| Task::spawn_task(first.acquire(n)));
    let mut late = spawn_joint([(&first, 1), (&second, 1)]);
    for step in 0..2_000 {
        clock.advance(millis(10));
        run_tasks(&mut others);
        others
            .iter_mut()
            .filter(|task| task.result.is_some())
            .for_each(|task| *task = Task::spawn_task(first.acquire(1)));
        if step % 97 == 0 {
            late.poll_if_woken();
        }
    }
    assert!(matches!(late.result, Some(Ok(_))));
}
