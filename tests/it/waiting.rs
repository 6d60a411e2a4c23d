use std::collections::VecDeque;
use std::time::Duration;

use atomic_limiter::*;

use crate::support::{Task, create_limiter, for_each_policy, millis, run_tasks};

const TEN: Rate = Rate::per_second(10);

fn create_drained<P: Policy>(policy: P) -> (Limiter<P, ManualClock>, ManualClock) {
    let (limiter, clock) = create_limiter(policy);
    assert!(limiter.try_acquire_up_to(u64::MAX) > 0);
    (limiter, clock)
}

#[test]
fn waiters_are_granted_in_order_at_reservation_times() {
    fn check_policy<P: Policy>(policy: P) {
        let ((limiter, clock), (reference, _)) = (create_drained(policy), create_drained(policy));
        let weights = [3, 1, 10, 1, 2];
        let mut tasks = weights.map(|n| Task::spawn_task(limiter.acquire(n)));
        for (index, n) in weights.into_iter().enumerate() {
            let due = reference.reserve(n, Duration::MAX).unwrap().delay();
            clock.advance(due - Duration::from_nanos(clock.now_nanos()));
            assert!(run_tasks(&mut tasks) > index, "{policy:?}");
            assert_eq!(
                tasks[index].result.as_ref().unwrap().as_ref().unwrap().delay(),
                due,
                "{policy:?}"
            );
        }
    }
    for_each_policy!(TEN, check_policy);
}

#[test]
fn cancel_acquire_releases_permits() {
    fn check_policy<P: Policy>(policy: P) {
        let ((limiter, clock), (reference, _)) = (create_drained(policy), create_drained(policy));
        let [first, second, third] = [5, 5, 1].map(|n| Task::spawn_task(limiter.acquire(n)));
        drop((second, first));
        let mut left = [third];
        assert_eq!(run_tasks(&mut left), 0);
        clock.advance(reference.try_acquire().unwrap_err().retry_after().unwrap());
        assert_eq!(run_tasks(&mut left), 1, "{policy:?}");
    }
    for_each_policy!(TEN, check_policy);
    let (limiter, clock) = create_drained(TokenBucket::new(TEN));
    let overdue = Task::spawn_task(limiter.acquire(2));
    clock.advance(millis(700));
    drop(overdue);
    assert_eq!(limiter.available(), 7);
}

#[test]
fn cancelled_waiters_do_not_lower_the_rate() {
    let (limiter, clock) = create_drained(TokenBucket::new(TEN));
    let (mut tasks, mut served) = (VecDeque::new(), 0);
    for _ in 0..4_000 {
        tasks.push_back(Task::spawn_task(limiter.acquire(1)));
        clock.advance(millis(1));
        if tasks.len() > 1_000 {
            served += usize::from(tasks.pop_front().unwrap().result.is_some());
        }
        run_tasks(tasks.make_contiguous());
    }
    assert_eq!(served + run_tasks(tasks.make_contiguous()), 40);
}

#[test]
fn large_request_is_not_starved() {
    let (limiter, clock) = create_drained(TokenBucket::new(TEN));
    let mut tasks = vec![Task::spawn_task(limiter.acquire(10))];
    for _ in 0..10 {
        clock.advance(millis(100));
        assert!(limiter.try_acquire().is_err());
        tasks.push(Task::spawn_task(limiter.acquire(1)));
    }
    assert!(run_tasks(&mut tasks) == 1 && tasks[0].result.is_some());
}

#[test]
fn stall_releases_one_burst() {
    fn check_policy<P: Policy>(policy: P) {
        let ((limiter, clock), (idle, idle_clock)) =
            (create_drained(policy), create_limiter(policy));
        let mut tasks: Vec<_> = (0..50).map(|_| Task::spawn_task(limiter.acquire(1))).collect();
        [clock, idle_clock].iter().for_each(|clock| clock.advance(millis(60_000)));
        assert_eq!(run_tasks(&mut tasks) as u64, idle.available(), "{policy:?}");
    }
    for_each_policy!(TEN, check_policy);
}

#[test]
fn unreachable_timeout_is_refused_at_once() {
    let (limiter, clock) = create_drained(TokenBucket::new(TEN));
    let asks = [(2, 200), (1, 299), (11, 9_000), (1, 300)];
    let mut tasks =
        asks.map(|(n, timeout)| Task::spawn_task(limiter.acquire_timeout(n, millis(timeout))));
    let advice = |task: &Task<'_>| {
        task.result.as_ref().map(|result| result.as_ref().unwrap_err().retry_after())
    };
    assert_eq!(tasks.each_ref().map(advice), [None, Some(Some(millis(300))), Some(None), None]);
    clock.advance(millis(300));
    assert_eq!(run_tasks(&mut tasks), 2);
    assert!(limiter.acquire_blocking_timeout(1, millis(99)).is_err());
}

#[test]
fn timeout_holds_when_rate_is_lowered() {
    let (limiter, clock) = create_drained(TokenBucket::new(TEN));
    let mut tasks = [
        Task::spawn_task(limiter.acquire(1)),
        Task::spawn_task(limiter.acquire_timeout(1, millis(500))),
    ];
    limiter.set_policy(TokenBucket::new(Rate::per_hour(1)));
    run_tasks(&mut tasks);
    clock.advance(millis(501));
    assert!(run_tasks(&mut tasks) == 0 && tasks[1].result.is_some());
}

#[test]
fn queued_waiters_get_the_new_rate() {
    let (limiter, clock) = create_drained(TokenBucket::new(Rate::per_hour(1)));
    let mut tasks = [1, 1, 1].map(|n| Task::spawn_task(limiter.acquire(n)));
    limiter.set_policy(TokenBucket::new(TEN));
    for served in 0..=3 {
        assert_eq!(run_tasks(&mut tasks), served);
        clock.advance(millis(100));
    }
}

#[test]
fn set_policy_keeps_unrefundable_reservation() {
    let (limiter, clock) = create_drained(LeakyBucket::new(TEN));
    let mut tasks = [Task::spawn_task(limiter.acquire_timeout(1, millis(150)))];
    assert!(limiter.reserve(1, Duration::MAX).is_ok());
    limiter.set_policy(LeakyBucket::new(TEN));
    run_tasks(&mut tasks);
    clock.advance(millis(100));
    assert_eq!(run_tasks(&mut tasks), 1);
}

#[test]
fn bounded_queue_refuses_overflow() {
    let (limiter, clock) = create_drained(LeakyBucket::new(TEN).with_queue(3));
    let tasks = [2, 2, 1, 1].map(|n| Task::spawn_task(limiter.acquire(n)));
    assert_eq!(tasks.each_ref().map(|task| task.result.is_some()), [false, true, false, true]);
    drop(tasks);
    assert!(
        limiter.reserve(3, Duration::MAX).is_ok() && limiter.reserve(1, Duration::MAX).is_err()
    );
    clock.advance(millis(400));
    assert!(limiter.try_acquire_n(50).is_ok());
}

#[test]
fn blocked_thread_follows_limiter_clock() {
    let (limiter, clock) = create_drained(TokenBucket::new(Rate::per_hour(1)));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| limiter.acquire_blocking(1).map(|_| clock.now_nanos()));
        while limiter.try_acquire().unwrap_err().retry_after() == Some(millis(3_600_000)) {
            std::thread::yield_now();
        }
        (0..2).for_each(|_| clock.advance(millis(1_800_000)));
        assert_eq!(waiter.join().unwrap(), Ok(3_600_000_000_000));
    });
}

#[cfg(feature = "tokio")]
#[tokio::test(start_paused = true)]
async fn millisecond_timer_does_not_lower_faster_rate() {
    let clock = TokioClock::new();
    let limiter =
        std::sync::Arc::new(Limiter::with_clock(LeakyBucket::new(Rate::per_second(10_000)), clock));
    let waiters =
        std::iter::repeat_n(limiter, 2_001).map(|limiter| async move { limiter.acquire(1).await });
    assert!(
        waiters.collect::<tokio::task::JoinSet<_>>().join_all().await.iter().all(Result::is_ok)
    );
    assert_eq!(clock.now_nanos() / 1_000_000, 200);
}

#[test]
fn custom_timer_serves_acquire() {
    struct Smol;

    impl Clock for Smol {
        fn now_nanos(&self) -> u64 {
            StdClock.now_nanos()
        }
    }

    impl Timer for Smol {
        async fn sleep_until(&self, deadline: u64) {
            smol::Timer::after(Duration::from_nanos(deadline.saturating_sub(self.now_nanos())))
                .await;
        }
    }

    let (limiter, start) =
        (Limiter::with_clock(LeakyBucket::new(Rate::per_second(100)), Smol), Smol.now_nanos());
    (0..4).for_each(|_| assert!(smol::block_on(limiter.acquire(1)).is_ok()));
    assert!(Smol.now_nanos() - start >= 30_000_000);
}

#[test]
fn unpolled_and_leaked_waiters_delay_others_by_own_permits() {
    let (limiter, clock) = create_drained(TokenBucket::new(TEN));
    let _unpolled = Task::spawn_task(limiter.acquire(1));
    std::mem::forget(Task::spawn_task(limiter.acquire(2)));
    let mut tasks = [Task::spawn_task(limiter.acquire(1))];
    clock.advance(millis(399));
    assert_eq!(run_tasks(&mut tasks), 0);
    clock.advance(millis(1));
    assert_eq!(run_tasks(&mut tasks), 1);
}

#[test]
fn leaked_waiters_on_window_are_not_charged_late() {
    let (limiter, clock) = create_drained(SlidingWindow::new(Rate::per_second(2)));
    (0..3).for_each(|_| std::mem::forget(Task::spawn_task(limiter.acquire(1))));
    let mut tasks = [Task::spawn_task(limiter.acquire(1))];
    for (step, granted_count) in [(1_999, 0), (1, 1)] {
        clock.advance(millis(step));
        assert_eq!(run_tasks(&mut tasks), granted_count);
    }
}

#[test]
fn stall_keeps_order_of_waiters() {
    let (limiter, clock) = create_drained(LeakyBucket::new(Rate::per_second(1)));
    let mut tasks = [1; 4].map(|n| Task::spawn_task(limiter.acquire(n)));
    clock.advance(millis(4_000));
    assert!(run_tasks(&mut tasks) == 1 && tasks[0].result.is_some());
}

#[test]
fn window_counts_waiter_from_its_release() {
    for (lateness, is_joint) in [(5, false), (500, false), (5, true), (500, true)] {
        let (limiter, clock) = create_limiter(SlidingWindow::new(Rate::per_second(25)));
        let mut times = Vec::new();
        while times.len() < 200 {
            let mut task = match is_joint {
                true => Task::spawn_task(async { acquire_all([(&limiter, 1)]).await.map(drop) }),
                false => Task::spawn_task(async { limiter.acquire(1).await.map(drop) }),
            };
            while task.result.is_none() {
                let wait = (times[times.len() - 25] + 1_000) - clock.now_nanos() / 1_000_000;
                clock.advance(millis(wait + if times.len() % 50 == 25 { lateness } else { 0 }));
                assert!(task.poll_if_woken());
            }
            times.push(clock.now_nanos() / 1_000_000);
        }
        assert!(times.windows(26).all(|times| times[25] - times[0] >= 1_000), "{times:?}");
    }
}

#[test]
fn waiters_proceed_one_by_one_after_pause() {
    for is_joint in [false, true] {
        let (limiter, clock) = create_limiter(TokenBucket::new(Rate::per_second(1_000_000)));
        let other = Limiter::with_clock(TokenBucket::new(Rate::per_second(1_000)), clock.clone());
        limiter.pause_grants(millis(8_000));
        let spawn_call = |_| match is_joint {
            true => Task::spawn_task(async {
                acquire_all([(&other, 1), (&limiter, 1)]).await.map(|[grant, _]| grant)
            }),
            false => Task::spawn_task(limiter.acquire(1)),
        };
        let mut tasks: Vec<_> = (0..100).map(spawn_call).collect();
        clock.advance(millis(7_990));
        let counts: Vec<_> =
            (0..102).map(|_| (clock.advance(millis(10)), run_tasks(&mut tasks)).1).collect();
        assert_eq!((counts[0], counts[101]), (1, 100));
        assert!((40..60).contains(&counts[50]), "{counts:?}");
    }
}

/// Wakes only at multiples of its tick, and moves time itself. Each reading takes 50 ns.
struct CoarseClock {
    now: std::sync::atomic::AtomicU64,
    tick: u64,
}

impl Clock for CoarseClock {
    fn now_nanos(&self) -> u64 {
        self.now.fetch_add(50, std::sync::atomic::Ordering::Relaxed)
    }

    fn block_until(&self, deadline: u64) {
        self.now
            .fetch_max(deadline.next_multiple_of(self.tick), std::sync::atomic::Ordering::Relaxed);
    }
}

impl Timer for CoarseClock {
    async fn sleep_until(&self, deadline: u64) {
        self.block_until(deadline);
    }
}

#[test]
fn looping_caller_gets_rate_on_coarse_timer() {
    fn check_policy<P: Policy>(policy: P, count: u64) {
        for (tick, is_blocking) in [(1_000_000, false), (15_600_000, false), (15_600_000, true)] {
            let clock = CoarseClock { now: 0.into(), tick };
            let limiter = Limiter::with_clock(policy, &clock);
            for _ in 0..=2 * count {
                assert!(
                    if is_blocking {
                        limiter.acquire_blocking(1)
                    } else {
                        smol::block_on(limiter.acquire(1))
                    }
                    .is_ok()
                );
            }
            assert!(
                (2_000..2_060).contains(&(clock.now_nanos() / 1_000_000)),
                "{} ns under {policy:?}, tick {tick}",
                clock.now_nanos()
            );
        }
    }
    for count in [10, 100, 2_000, 100_000] {
        check_policy(LeakyBucket::new(Rate::per_second(count)), count);
    }
    check_policy(TokenBucket::new(Rate::per_second(5_000)).with_burst(1), 5_000);
}

#[test]
fn many_waiters_get_rate_on_coarse_timer() {
    let (limiter, clock) = create_limiter(LeakyBucket::new(Rate::per_second(1_000)));
    let mut tasks: Vec<_> = (0..1_000).map(|_| Task::spawn_task(limiter.acquire(1))).collect();
    while run_tasks(&mut tasks) < 1_000 {
        clock.advance(Duration::from_micros(15_600));
    }
    assert!((999..=1_030).contains(&(clock.now_nanos() / 1_000_000)), "{} ns", clock.now_nanos());
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn acquire_without_wait_yields_to_runtime() {
    let (limiter, _) = create_limiter(TokenBucket::new(Rate::per_second(100_000)));
    let other_task = tokio::spawn(async {});
    while !other_task.is_finished() {
        limiter
            .acquire_timeout(1, Duration::ZERO)
            .await
            .expect("the other task runs before the burst is spent");
    }
}

#[cfg(feature = "tokio")]
#[tokio::test(start_paused = true)]
async fn default_clock_does_not_spin_under_paused_time() {
    let (limiter, start) =
        (Limiter::new(LeakyBucket::new(Rate::per_second(5))), tokio::time::Instant::now());
    assert!(limiter.acquire(1).await.is_ok() && limiter.acquire(1).await.is_ok());
    assert!(start.elapsed() < millis(1_000), "{:?}", start.elapsed());
}
