//! A window's migrations, beside reservations, overruns and requests with an older timestamp.

use std::sync::Arc;
use std::time::Duration;

use atomic_limiter::*;

use crate::support::hook_clock::{HookClock, SECOND};

fn create_window(count: u64, seconds: u64) -> SlidingWindow {
    SlidingWindow::new(format!("{count}/{seconds}s").parse().unwrap())
}

fn create_clock() -> HookClock {
    let clock = HookClock::default();
    clock.advance_nanos(100_000 * SECOND);
    clock
}

#[test]
fn stale_tuple_commit_after_migration_keeps_ceiling() {
    let (clock, bucket) = (create_clock(), TokenBucket::new(Rate::per_second(1000)));
    let limiter = Arc::new(Limiter::with_clock((create_window(2, 1), bucket), clock.clone()));
    let (racer, racer_clock) = (limiter.clone(), clock.clone());
    clock.set_hook(0, move || {
        racer.try_acquire_n(2).unwrap();
        racer_clock.advance_nanos(SECOND);
        racer.set_policy((create_window(1, 1), bucket));
    });
    limiter.reserve(1, Duration::from_nanos(1)).unwrap();
    assert!(limiter.try_acquire().is_err(), "2 grants at t = 1 s with count 1");
}

#[cfg(feature = "keyed")]
#[test]
fn stale_key_commit_after_settlement_keeps_ceiling() {
    let clock = create_clock();
    let limiter =
        Arc::new(KeyedLimiter::<u32, _, _>::with_clock(create_window(4, 1), clock.clone()));
    let handle = limiter.select_key(&1);
    handle.try_acquire_n(2).unwrap();
    clock.advance_nanos(SECOND / 2);
    let estimate = handle.try_acquire().unwrap();
    clock.advance_nanos(SECOND / 10);
    handle.try_acquire().unwrap();
    // The window is full until t = 1 s. The call reads t = 0.7 s and returns at t = 1 s.
    clock.advance_nanos(SECOND / 10);
    let (racer, racer_clock) = (limiter.clone(), clock.clone());
    clock.set_hook(0, move || {
        racer_clock.advance_nanos(3 * SECOND / 10);
        racer.select_key(&1).refund(estimate);
    });
    try_acquire_all([(&handle, 3)]).unwrap();
    clock.advance_nanos(7 * SECOND / 10);
    assert_eq!(handle.available(), 1, "3 permits granted at t = 1 s are live at t = 1.7 s");
}

#[test]
fn stale_commit_does_not_reuse_expiry_of_refunded_batch() {
    let clock = create_clock();
    let limiter = Arc::new(Limiter::with_clock(create_window(4, 1), clock.clone()));
    let grant = limiter.try_acquire_n(4).unwrap();
    let (racer, racer_clock) = (limiter.clone(), clock.clone());
    clock.set_hook(0, move || {
        racer.refund(racer.reserve(1, Duration::MAX).unwrap());
        racer_clock.advance_nanos(SECOND / 10);
        racer.refund(grant);
    });
    try_acquire_all([(&limiter, 4)]).unwrap();
    assert_eq!(limiter.reserve(1, Duration::MAX).unwrap().delay(), Duration::from_secs(1));
    assert_eq!(limiter.available(), 0);
}

#[test]
fn refund_of_reservation_after_longer_period_keeps_ceiling() {
    let clock = create_clock();
    let limiter = Limiter::with_clock(create_window(10, 1), clock.clone());
    limiter.try_acquire_n(10).unwrap();
    let reservation = limiter.reserve(10, Duration::MAX).unwrap();
    limiter.set_policy(create_window(10, 60));
    limiter.refund(reservation);
    clock.advance_nanos(SECOND);
    assert_eq!(limiter.available(), 0);
}

#[test]
fn longer_period_then_higher_count_keeps_ceiling() {
    let limiter = Limiter::with_clock(create_window(10, 1), create_clock());
    limiter.try_acquire_n(10).unwrap();
    limiter.reserve(10, Duration::MAX).unwrap();
    limiter.set_policy(create_window(10, 60));
    limiter.set_policy(create_window(20, 60));
    assert_eq!(limiter.available(), 0);
}

#[test]
fn longer_period_within_tick_keeps_free_permits() {
    let clock = create_clock();
    let limiter = Limiter::with_clock(create_window(1000, 1), clock.clone());
    clock.advance_nanos(1);
    limiter.try_acquire_n(1000).unwrap();
    limiter.set_policy(create_window(60_000, 60));
    clock.advance_nanos(30 * SECOND);
    assert_eq!(limiter.available(), 59_000);
}

#[test]
fn longer_period_with_overrun_keeps_free_permits() {
    let clock = create_clock();
    let limiter = Limiter::with_clock(create_window(10, 1), clock.clone());
    limiter.charge_permits(11);
    limiter.set_policy(create_window(1000, 60));
    clock.advance_nanos(30 * SECOND);
    assert_eq!(limiter.available(), 989);
}

fn count_available_after_deferred_refund(clock: HookClock) -> u64 {
    let limiter = Limiter::with_clock(create_window(10, 3600), clock.clone());
    limiter.pause_grants(Duration::from_secs(10));
    let first = limiter.reserve(5, Duration::MAX).unwrap();
    limiter.pause_grants(Duration::from_secs(20));
    limiter.reserve(5, Duration::MAX).unwrap();
    limiter.refund(first);
    clock.advance_nanos(30 * SECOND);
    limiter.available()
}

#[test]
fn refund_in_first_period_restores_permits() {
    assert_eq!(count_available_after_deferred_refund(create_clock()), 5, "control");
    assert_eq!(count_available_after_deferred_refund(HookClock::default()), 5, "clock starts at 0");
}

#[test]
fn larger_count_does_not_forgive_overrun() {
    let clock = create_clock();
    let limiter = Limiter::with_clock(create_window(10, 1), clock.clone());
    limiter.charge_permits(1_000);
    limiter.set_policy(create_window(11, 1));
    clock.advance_nanos(98 * SECOND);
    assert_eq!((limiter.available(), limiter.try_acquire().is_ok()), (0, false));
    clock.advance_nanos(SECOND);
    assert_eq!(limiter.available(), 1);
}

#[test]
fn expired_grant_stays_refunded_under_longer_period() {
    let clock = create_clock();
    let limiter = Limiter::with_clock(create_window(10, 1), clock.clone());
    let grant = limiter.try_acquire_n(10).unwrap();
    clock.advance_nanos(2 * SECOND);
    limiter.refund(grant);
    limiter.set_policy(create_window(10, 60));
    assert_eq!(limiter.available(), 10);
}

#[test]
fn distant_reservation_does_not_close_fast_window() {
    let limiter = Limiter::with_clock(create_window(1, 365 * 86_400), create_clock());
    limiter.try_acquire().unwrap();
    let reservation = limiter.reserve(1, Duration::MAX).unwrap();
    limiter.set_policy(create_window(1_000_000_000, 1));
    limiter.refund(reservation);
    assert_eq!(limiter.try_acquire_up_to(u64::MAX), 1_000_000_000 - 1);
}

#[test]
fn overrun_beyond_range_of_word_is_charged_in_full() {
    let (clock, duration) = (create_clock(), Duration::from_secs(100 * 86_400));
    let limiter = Limiter::with_clock(create_window(1_000_000_000, 1), clock.clone());
    limiter.charge_permits(1_000_000_000 * duration.as_secs());
    assert_eq!(limiter.try_acquire().unwrap_err().retry_after(), Some(duration));

    let limiter = Limiter::with_clock(create_window(2, 1), clock);
    limiter.charge_permits(u64::MAX);
    limiter.set_policy(create_window(4, 1));
    assert_eq!(limiter.reserve(1, Duration::MAX).unwrap_err().retry_after(), None);
}
