use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use atomic_limiter::*;

use crate::support::{
    HEAP, SettableClock, create_limiter, for_each_policy, is_fixed_window, millis,
};

const YEAR: Duration = Duration::from_secs(365 * 86_400);

#[test]
fn every_decision_matches_exact_arithmetic() {
    for seed in 0..5_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let bytes: Vec<u8> = (0..900).map(|_| random.u8(..)).collect();
        assert!(
            std::panic::catch_unwind(|| crate::reference::operations::check_operations(&bytes))
                .is_ok(),
            "seed {seed}"
        );
    }
}

fn list_awkward_rates() -> impl Iterator<Item = Rate> {
    let counts = [
        13,
        80_000,
        600_000,
        70_000_000,
        600_000_000,
        1_250_000_000,
        9_999_999_967,
        10_000_000_000,
    ];
    counts.into_iter().map(Rate::per_second).chain([Rate::new(1, YEAR), Rate::per_day(999_983)])
}

#[test]
fn period_earns_exactly_its_count_for_25_years() {
    for (rate, age) in list_awkward_rates()
        .flat_map(|rate| [(rate, millis(0)), (rate, YEAR * 24 + Duration::from_nanos(7))])
    {
        let (limiter, clock) = create_limiter(TokenBucket::new(rate).with_burst(rate.count() * 2));
        clock.advance(age);
        assert_eq!(limiter.try_acquire_up_to(u64::MAX), rate.count() * 2);
        let earned = (0..1_000).map(|_| {
            clock.advance(rate.period() / 1_000);
            limiter.try_acquire_up_to(u64::MAX)
        });
        assert_eq!(earned.sum::<u64>(), rate.count(), "{rate} after {age:?}");
    }
}

#[test]
fn pacers_do_not_drift_in_25_years_of_debt() {
    fn check_policy(policy: impl Policy, rate: Rate) {
        let (limiter, clock) = create_limiter(policy);
        let periods = (YEAR.as_nanos() / rate.period().as_nanos()) as u64;
        for year in 0..=25 {
            clock.advance(limiter.reserve(periods * rate.count(), Duration::MAX).unwrap().delay());
            assert!(
                Duration::from_nanos(clock.now_nanos()).abs_diff(YEAR * year) < millis(1),
                "{policy:?}, year {year}"
            );
        }
    }
    for rate in list_awkward_rates() {
        check_policy(LeakyBucket::new(rate), rate);
        check_policy(SmoothBursty::new(rate), rate);
        check_policy(SmoothWarmingUp::new(rate, Duration::from_nanos(999)), rate);
    }
}

#[test]
fn window_keeps_whole_milliseconds_exact_at_any_size_and_age() {
    for count in [1, 6, 1_000, 65_537, 4_000_000] {
        let (limiter, clock) = create_limiter(SlidingWindow::new(Rate::per_second(count)));
        clock.advance(YEAR * 25);
        for _lap in 0..3 {
            assert!(limiter.try_acquire_n(count / 3).is_ok());
            clock.advance(millis(1));
            assert_eq!(limiter.try_acquire_up_to(u64::MAX), count - count / 3);
            clock.advance(millis(999));
            assert_eq!(limiter.available(), count / 3);
            assert_eq!(limiter.try_acquire_n(count).unwrap_err().retry_after(), Some(millis(1)));
            clock.advance(millis(1));
        }
    }
}

#[test]
fn idle_window_grants_exactly_its_count() {
    let (limiter, clock) = create_limiter(SlidingWindow::new(Rate::per_second(6)));
    let granted =
        (0..1_000).filter(|_| (limiter.try_acquire().is_ok(), clock.advance(millis(1))).0);
    assert_eq!(granted.count(), 6);
}

#[test]
fn idleness_stores_no_more_than_the_burst() {
    let (limiter, clock) = create_limiter(TokenBucket::new(Rate::per_second(5)));
    assert_eq!(limiter.try_acquire_up_to(9), 5);
    clock.advance(millis(2_000));
    assert_eq!(limiter.try_acquire_up_to(9), 5);
}

#[test]
fn oversized_request_has_no_retry_after() {
    let (limiter, _) = create_limiter(TokenBucket::new(Rate::per_hour(10)).with_burst(3));
    for n in [4, 51_240_957, 1 << 63, u64::MAX] {
        assert_eq!(limiter.acquire_blocking(n).unwrap_err().retry_after(), None);
    }
    assert_eq!(limiter.available(), 3);
}

#[test]
fn no_clock_or_argument_opens_a_limiter() {
    fn check_policy<P: Policy>(policy: P) {
        for start in [5_000_000_000, 1_800_000_000_000_000_000] {
            let clock = SettableClock(start.into());
            let limiter = Limiter::with_clock(policy, &clock);
            assert!(limiter.try_acquire_up_to(u64::MAX) > 0);
            assert!(limiter.try_acquire_n(0).is_ok());
            for back in [start, start - 1, start - 4_000_000_000, 0] {
                clock.0.store(back, Relaxed);
                assert!(limiter.try_acquire().is_err() && limiter.available() == 0, "{policy:?}");
            }
            clock.0.store(start + 10_000_000_000, Relaxed);
            assert!(limiter.try_acquire().is_ok(), "{policy:?}");
            clock.0.store(u64::MAX, Relaxed);
            assert!((0..50).filter(|_| limiter.reserve(1, Duration::MAX).is_ok()).count() <= 6);
            assert_eq!(limiter.try_acquire_up_to(u64::MAX), 0);
        }
        let (limiter, clock) = create_limiter(policy);
        if limiter.try_acquire_n(u64::MAX).is_ok() {
            clock.advance(YEAR * 25);
            assert!(limiter.reserve(u64::MAX, Duration::MAX).is_err(), "{policy:?}");
        }
    }
    for_each_policy!(Rate::per_second(5), check_policy);
}

#[test]
fn decisions_allocate_nothing() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, clock) = create_limiter(policy);
        let before = HEAP.get().0;
        for _ in 0..100 {
            clock.advance(millis(70));
            limiter.reserve(2, millis(100)).into_iter().for_each(|grant| limiter.refund(grant));
            let _ = (limiter.try_acquire(), limiter.available(), limiter.lease(4).try_acquire());
        }
        clock.advance(millis(9_000));
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        assert!(std::pin::pin!(limiter.acquire(1)).poll(&mut context).is_ready());
        // The first reservation for a later window allocates the ledger.
        assert_eq!(HEAP.get().0, before + u64::from(is_fixed_window::<P>()), "{policy:?}");
    }
    for_each_policy!(Rate::per_second(5), check_policy);
}

#[test]
fn window_allocates_for_its_count_or_its_ticks() {
    for (rate, entry_count) in
        [(Rate::per_second(900), 1 << 10), (Rate::per_second(4_000_000), 1 << 10)]
    {
        let (clock, before) = (ManualClock::new(), HEAP.get().1);
        let _limiter = Limiter::with_clock(SlidingWindow::new(rate), &clock);
        assert_eq!(HEAP.get().1 - before, 16 * entry_count + 512, "{rate}");
    }
}

#[test]
fn refund_ignores_foreign_grant() {
    fn check_policy<P: Policy>(policy: P) {
        let ((first, _), (second, _)) = (create_limiter(policy), create_limiter(policy));
        let (available, own) = (first.available(), first.try_acquire().unwrap());
        first.refund(second.try_acquire().unwrap());
        assert_eq!(first.available(), available - 1, "{policy:?}");
        first.refund(own);
        assert_eq!(first.available(), available, "{policy:?}");
    }
    for_each_policy!(Rate::per_second(5), check_policy);
}

#[test]
fn leases_take_what_is_left_and_return_the_rest() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, _) = create_limiter(policy);
        let (mut first, mut second) = (limiter.lease(64), limiter.lease(64));
        assert!(first.try_acquire().is_ok() && second.try_acquire().is_ok());
        assert_eq!(limiter.available(), 0);
        drop(first);
        assert_eq!(limiter.available(), 63);
        assert_eq!((0..200).filter(|_| second.try_acquire().is_ok()).count(), 98);
        assert!(second.try_acquire().unwrap_err().retry_after().is_some());
    }
    check_policy(TokenBucket::new(Rate::per_second(100)));
    check_policy(SlidingWindow::new(Rate::per_second(100)));
}

#[test]
fn refusals_do_not_drain_a_daily_quota() {
    let (limiter, clock) = create_limiter((
        TokenBucket::new(Rate::per_day(1_000)),
        SlidingWindow::new(Rate::per_second(10)),
    ));
    let granted =
        (0..80_000).filter(|_| (limiter.try_acquire().is_ok(), clock.advance(millis(1))).0);
    assert_eq!(granted.count(), 800);
}

#[test]
fn alternating_policies_create_no_permits() {
    let [slow, fast] = [Rate::per_hour(13), Rate::per_second(999_983)].map(TokenBucket::new);
    let (limiter, _) = create_limiter(slow);
    let grant = limiter.try_acquire_n(13).unwrap();
    (0..1_000).for_each(|round| limiter.set_policy([fast, slow][round % 2]));
    limiter.refund(grant);
    assert_eq!(limiter.available(), 0);
}

#[test]
fn default_clock_tracks_system_clock() {
    let (start, mut last) = (Instant::now(), 0);
    while start.elapsed() < millis(300) {
        let (before, now, after) =
            (StdClock.now_nanos(), DefaultClock.now_nanos(), StdClock.now_nanos());
        assert!(before <= now + 50_000 && now <= after + 50_000 && last <= now + 50_000);
        last = now;
    }
}
