//! Windows at the sizes of real quotas: their memory and settlements follow requests, not permits.

use std::collections::VecDeque;
use std::time::Duration;

use atomic_limiter::*;

use crate::support::{HEAP, create_limiter, millis};

const DAY: Duration = Duration::from_secs(86_400);

/// Calls of 4,000 tokens settle at 500, with 500 in flight.
#[test]
fn metered_client_uses_its_quota_and_allocates_nothing() {
    for count in [4_000_000, 10_000_000, 150_000_000] {
        let (limiter, clock) = create_limiter(SlidingWindow::new(Rate::per_minute(count)));
        let (mut in_flight, mut settled_count) = (VecDeque::with_capacity(501), 0);
        let allocation_count = HEAP.get().0;
        while let Ok(grant) = limiter.try_acquire_n(4_000) {
            in_flight.push_back(grant);
            if in_flight.len() > 500 {
                limiter.settle_grant(in_flight.pop_front().unwrap(), 500);
                settled_count += 1;
            }
            clock.advance(Duration::from_micros(190));
        }
        assert_eq!(settled_count, (count - 501 * 4_000) / 500 + 1, "{count} a minute");
        assert_eq!(HEAP.get().0, allocation_count, "{count} a minute");
    }
}

#[test]
fn largest_counts_are_exact_in_under_a_mebibyte() {
    for rate in
        [Rate::per_minute(150_000_000), Rate::per_day(1_000_000_000_000), Rate::per_day(1 << 40)]
    {
        let bytes = HEAP.get().1;
        let (limiter, clock) = create_limiter(SlidingWindow::new(rate));
        assert!(HEAP.get().1 - bytes < 1 << 20, "{rate}");
        clock.advance(Duration::from_nanos(1));
        limiter.try_acquire_n(rate.count() - 1).unwrap();
        assert_eq!(limiter.try_acquire_up_to(u64::MAX), 1);
        let wait = limiter.try_acquire().unwrap_err().retry_after().unwrap();
        assert!((rate.period()..=rate.period() + rate.period() / 1_000).contains(&wait), "{rate}");
        clock.advance(wait);
        assert_eq!(limiter.available(), rate.count());
    }
}

/// Its word holds three days of expiries, so its origin has to move.
#[test]
fn fastest_window_keeps_its_ceiling_for_25_years() {
    let rate = Rate::per_second(10_000_000_000);
    let (limiter, clock) = create_limiter(SlidingWindow::new(rate));
    for step in (0..500).map(|index| if index < 480 { DAY / 8 } else { DAY * 450 }) {
        limiter.try_acquire_n(rate.count() - 5).unwrap();
        clock.advance(millis(999));
        assert_eq!(limiter.try_acquire_up_to(100), 5);
        assert_eq!(limiter.reserve(7, Duration::MAX).unwrap().delay(), millis(1));
        clock.advance(step);
        assert_eq!(limiter.available(), rate.count());
    }
}

#[test]
fn full_refunds_out_of_order_make_no_decision_allocate() {
    let (limiter, clock) = create_limiter(SlidingWindow::new(Rate::per_hour(5)));
    let mut older = limiter.try_acquire().unwrap();
    limiter.try_acquire().unwrap();
    for _ in 0..1_000 {
        clock.advance(millis(1));
        let allocation_count = HEAP.get().0;
        let newer = limiter.try_acquire().unwrap();
        assert_eq!(HEAP.get().0, allocation_count);
        clock.advance(millis(1));
        limiter.refund(std::mem::replace(&mut older, newer));
        assert_eq!(limiter.available(), 3);
    }
}

#[test]
fn reservations_beyond_the_pool_are_all_refunded() {
    let (limiter, _) = create_limiter(SlidingWindow::new(Rate::per_second(2)));
    let grants: Vec<_> = (0..200).map(|_| limiter.reserve(1, Duration::MAX).unwrap()).collect();
    assert_eq!(grants[199].delay(), Duration::from_secs(99));
    grants.into_iter().for_each(|grant| limiter.refund(grant));
    assert_eq!(
        limiter.get_status(),
        Status { limit: 2, remaining: 2, reset_after: Duration::ZERO }
    );
}

#[cfg(feature = "keyed")]
#[test]
fn keys_with_large_quotas_take_memory_by_request() {
    for (rate, permits, call_count) in
        [(Rate::per_minute(250_000), 5_000, 20), (Rate::new(100_000, 30 * DAY), 9_000, 10)]
    {
        let (clock, bytes) = (ManualClock::new(), HEAP.get().1);
        let limiter = KeyedLimiter::with_clock(SlidingWindow::new(rate), clock.clone());
        for _ in 0..call_count {
            clock.advance(Duration::from_secs(1));
            assert!(
                (0..1_000u64).all(|key| limiter.try_acquire_n(&key, permits).is_ok()),
                "{rate}"
            );
        }
        assert_eq!(limiter.available(&7), rate.count() - permits * call_count);
        assert!(HEAP.get().1 - bytes < 2 << 20, "{rate}: {} bytes", HEAP.get().1 - bytes);
    }
}

/// Grants share a search of the pool under the reservation's expiry, which later comes again with the same cursor.
#[test]
fn refunded_batch_leaves_no_room_behind() {
    for refunded_permits in 1..=3 {
        let (limiter, clock) = create_limiter(SlidingWindow::new(Rate::per_second(8)));
        let acquire_later = |permits| {
            clock.advance(millis(1));
            limiter.try_acquire_n(permits).unwrap()
        };
        let first = limiter.try_acquire_n(8).unwrap();
        clock.advance(millis(1));
        let reservation = limiter.reserve(1, Duration::MAX).unwrap();
        limiter.refund(first);
        [acquire_later(1), acquire_later(1), reservation]
            .into_iter()
            .for_each(|grant| limiter.refund(grant));
        let grant = acquire_later(refunded_permits);
        acquire_later(5);
        limiter.refund(grant);
        clock.advance(millis(994));
        acquire_later(3);
        assert!(limiter.try_acquire().is_err(), "{refunded_permits}");
    }
}
