//! `apply_server_status`, under every policy and in both stores.

use std::sync::Arc;
use std::time::Duration;

use atomic_limiter::*;
use fastrand::Rng;
use smol::block_on;

use crate::support::{Task, create_limiter, millis, run_tasks};

const MINUTE: Duration = Duration::from_secs(60);

fn create_status(remaining: u64, reset_after: Duration) -> Status {
    Status { limit: 100, remaining, reset_after }
}

/// Each policy that has a burst of 5,000, as a limiter and as a key.
fn create_generous_limits() -> Vec<(AnyLimiter, ManualClock)> {
    fn add_limits<P: Policy>(limits: &mut Vec<(AnyLimiter, ManualClock)>, policy: P) {
        let (limiter, clock) = create_limiter(policy);
        limits.push((AnyLimiter::new(limiter), clock));
        let clock = ManualClock::new();
        let keyed = Arc::new(KeyedLimiter::with_clock(policy, clock.clone()));
        limits.push((AnyLimiter::new(keyed.select_owned_key(1)), clock));
    }
    let (mut limits, rate) = (Vec::new(), Rate::per_second(5_000));
    add_limits(&mut limits, TokenBucket::new(rate));
    add_limits(&mut limits, SlidingWindow::new(rate));
    add_limits(&mut limits, FixedWindow::new(rate));
    add_limits(&mut limits, AnyPolicy::from(SlidingWindow::new(rate)));
    add_limits(&mut limits, (TokenBucket::new(rate), SlidingWindow::new(rate)));
    limits
}

fn acquire_now(limit: &AnyLimiter, permits: u64) -> Grant {
    block_on(limit.try_acquire_n(permits)).unwrap()
}

#[test]
fn reset_ends_what_server_imposed() {
    let (limiter, clock) = create_limiter(TokenBucket::new(Rate::per_hour(5_000)));
    limiter.apply_server_status(&limiter.try_acquire().unwrap(), create_status(0, MINUTE));
    clock.advance(millis(59_000));
    assert_eq!(limiter.try_acquire().unwrap_err().retry_after(), Some(millis(1_000)));
    assert_eq!(try_acquire_all([(&limiter, 1)]).unwrap_err().retry_after(), Some(millis(1_000)));
    clock.advance(millis(2_000));
    assert_eq!(limiter.try_acquire_up_to(u64::MAX), 5_000);
}

#[test]
fn status_allows_for_later_grants_and_ignores_older_responses() {
    for (index, (limit, clock)) in create_generous_limits().into_iter().enumerate() {
        // The first round precedes the log of grants.
        for _ in 0..2 {
            let grants = [7, 2, 3, 4].map(|permits| acquire_now(&limit, permits));
            block_on(limit.apply_server_status(&grants[1], create_status(50, MINUTE)));
            assert_eq!(block_on(limit.available()), 43, "limit {index}");
            block_on(limit.apply_server_status(&grants[0], create_status(0, MINUTE)));
            assert_eq!(block_on(limit.available()), 43, "limit {index}");
            block_on(limit.apply_server_status(&grants[3], create_status(40, MINUTE)));
            // The policy has refilled, and the server has not.
            clock.advance(millis(59_999));
            acquire_now(&limit, 40);
            assert!(block_on(limit.try_acquire()).is_err(), "limit {index}");
            clock.advance(millis(1_001));
            assert_eq!(block_on(limit.available()), 5_000, "limit {index}");
        }
    }
}

#[test]
fn pacers_allow_for_later_grants() {
    let rate = Rate::per_second(10);
    let policies: [AnyPolicy; 3] = [
        LeakyBucket::new(rate).into(),
        SmoothBursty::new(rate).into(),
        SmoothWarmingUp::new(rate, millis(500)).into(),
    ];
    for policy in policies {
        let (limiter, clock) = create_limiter(policy);
        let grants = [1, 1, 2].map(|permits| limiter.reserve(permits, MINUTE).unwrap());
        limiter.apply_server_status(&grants[1], create_status(5, MINUTE));
        let poll_limiter =
            |_: &u32| (clock.advance(millis(1_000)), limiter.try_acquire().is_ok()).1;
        assert_eq!((0..50).filter(poll_limiter).count(), 3, "{policy:?}");
    }
}

#[test]
fn status_never_loosens_policy_and_needs_own_grant() {
    let (limiter, _) = create_limiter(SlidingWindow::new(Rate::per_hour(10)));
    let (grant, foreign) =
        (limiter.try_acquire_n(4).unwrap(), create_limiter(limiter.get_policy()).0.try_acquire());
    limiter.apply_server_status(&grant, create_status(u64::MAX, Duration::MAX));
    limiter.apply_server_status(&foreign.unwrap(), create_status(0, MINUTE));
    assert_eq!(limiter.available(), 6);
    limiter.apply_server_status(&grant, create_status(0, Duration::MAX));
    assert_eq!(limiter.try_acquire().unwrap_err().retry_after(), Some(24 * 60 * MINUTE));
    limiter.reset();
    limiter.apply_server_status(&grant, create_status(0, MINUTE));
    assert_eq!(limiter.try_acquire_up_to(20), 10);
}

#[test]
fn only_settlements_of_later_grants_change_what_is_left() {
    for (limit, _) in create_generous_limits() {
        let first = acquire_now(&limit, 20);
        block_on(limit.apply_server_status(&first, create_status(50, MINUTE)));
        let [second, third] = [20, 20].map(|permits| acquire_now(&limit, permits));
        block_on(limit.settle_grant(first, 1));
        block_on(limit.settle_grant(second, 5));
        block_on(limit.settle_grant(third, 22));
        block_on(limit.charge_permits(3));
        assert_eq!(block_on(limit.available()), 20);
    }
}

#[test]
fn refilling_server_is_not_waited_for_until_full() {
    for (limit, clock) in create_generous_limits() {
        let status =
            ServerStatus { limit: 360, remaining: 0, reset_after: 6 * MINUTE, is_refilling: true };
        block_on(limit.apply_server_status(&acquire_now(&limit, 1), status));
        let poll_limit =
            |_: &u32| (clock.advance(millis(500)), block_on(limit.try_acquire()).is_ok()).1;
        // One a second, after a margin of 18.
        assert_eq!((0..1_000).filter(poll_limit).count(), 500 - 18);
    }
}

#[test]
fn waiters_take_only_servers_limit_at_its_reset() {
    for (limit, clock) in create_generous_limits() {
        block_on(limit.apply_server_status(&acquire_now(&limit, 1), create_status(2, MINUTE)));
        let mut tasks: Vec<_> = (0..300).map(|_| Task::spawn_task(limit.acquire(1))).collect();
        assert_eq!(run_tasks(&mut tasks), 2);
        clock.advance(MINUTE);
        assert_eq!(run_tasks(&mut tasks), 102);
        let newest = tasks[101].result.as_ref().unwrap().as_ref().unwrap();
        block_on(limit.apply_server_status(newest, create_status(30, MINUTE)));
        assert_eq!(run_tasks(&mut tasks), 132);
    }
}

#[test]
fn key_keeps_status_through_sweeps_and_growth() {
    let clock = ManualClock::new();
    let hosts =
        KeyedLimiter::with_clock(SlidingWindow::new(Rate::per_second(5_000)), clock.clone());
    let host = hosts.select_key(&0);
    host.apply_server_status(&host.try_acquire().unwrap(), create_status(700, 60 * MINUTE));
    let mut granted_count = 0;
    for step in 1..2_000 {
        clock.advance(if step % 200 == 0 { 5 * MINUTE } else { millis(1) });
        hosts.try_acquire(&step).unwrap();
        granted_count += u32::from(host.try_acquire().is_ok());
    }
    assert_eq!(granted_count, 700);
    clock.advance(120 * MINUTE);
    (0..1_000).for_each(|_| (clock.advance(MINUTE), _ = hosts.available(&1)).0);
    assert_eq!(hosts.len(), 0);
}

/// The server is a counter that only this client uses, so its reports are exact.
#[test]
fn client_uses_exactly_each_window_whatever_the_order_of_responses() {
    for seed in 0..10 {
        for (index, (limit, clock)) in create_generous_limits().into_iter().enumerate() {
            let (mut rng, mut in_flight) = (Rng::with_seed(seed), Vec::new());
            let first = acquire_now(&limit, 1);
            block_on(limit.apply_server_status(&first, create_status(99, MINUTE)));
            let mut remaining = 99u64;
            for step in 1..600 {
                clock.advance(millis(100));
                let permits = rng.u64(1..5);
                match block_on(limit.try_acquire_n(permits)) {
                    Ok(grant) => {
                        remaining =
                            remaining.checked_sub(permits).expect("the server has the permits");
                        in_flight.push((grant, remaining));
                    }
                    Err(_) => {
                        assert!(permits > remaining, "seed {seed}, limit {index}, step {step}")
                    }
                }
                if !in_flight.is_empty() && rng.u8(..3) == 0 {
                    let (grant, remaining) = in_flight.swap_remove(rng.usize(..in_flight.len()));
                    let status = create_status(remaining, MINUTE - millis(100 * step));
                    block_on(limit.apply_server_status(&grant, status));
                }
            }
            assert_eq!(remaining, 0);
        }
    }
}

#[test]
fn requests_out_of_order_are_not_another_consumer() {
    for (limit, clock) in create_generous_limits() {
        block_on(limit.apply_server_status(&acquire_now(&limit, 1), create_status(50, MINUTE)));
        let grants = [1; 20].map(|permits| acquire_now(&limit, permits));
        clock.advance(millis(200));
        // They reach the server in this order, and are answered in it.
        for (position, index) in (1..20).step_by(2).chain((0..20).step_by(2)).enumerate() {
            block_on(
                limit.apply_server_status(
                    &grants[index],
                    create_status(49 - position as u64, MINUTE),
                ),
            );
        }
        assert_eq!(block_on(limit.available()), 30);
    }
}

#[test]
fn later_status_releases_waiter_under_every_policy() {
    fn check_policy<P: Policy>(policy: P) {
        let (limiter, clock) = create_limiter(policy);
        let grants = [1, 1].map(|permits| limiter.reserve(permits, MINUTE).unwrap());
        clock.advance(millis(2_000));
        limiter.apply_server_status(&grants[0], create_status(0, 60 * MINUTE));
        let mut tasks = [Task::spawn_task(limiter.acquire(1))];
        limiter.apply_server_status(&grants[1], create_status(99, 60 * MINUTE));
        assert_eq!(run_tasks(&mut tasks), 1, "{policy:?}");
    }
    crate::support::for_each_policy!(Rate::per_second(10), check_policy);
}

#[test]
fn first_status_is_not_used_up_by_idle_time_or_refunded_grants() {
    let (limiter, clock) = create_limiter(TokenBucket::new(Rate::per_second(100_000)));
    let first = limiter.try_acquire().unwrap();
    clock.advance(millis(100));
    let second = limiter.try_acquire_n(4_000).unwrap();
    limiter.apply_server_status(&first, create_status(4_999, 60 * MINUTE));
    assert_eq!(limiter.available(), 999 - 64);
    limiter.refund(second);
    assert_eq!(limiter.available(), 4_999 - 64);
}

#[test]
fn status_counts_later_charges_but_no_reservation_past_its_reset() {
    let (limiter, _) = create_limiter(TokenBucket::new(Rate::per_hour(5_000)));
    limiter.apply_server_status(&limiter.try_acquire().unwrap(), create_status(30, MINUTE));
    let grant = limiter.try_acquire().unwrap();
    limiter.charge_permits(9);
    let reservation = limiter.reserve(50, 2 * MINUTE).unwrap();
    limiter.apply_server_status(&grant, create_status(29, MINUTE));
    assert_eq!((reservation.delay(), limiter.available()), (MINUTE, 20));
}
