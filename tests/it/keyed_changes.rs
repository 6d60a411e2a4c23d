//! Changes of policy, evictions and refunds on one key, in the orders that could lose its debt.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::Duration;

use atomic_limiter::*;

use crate::support::hook_clock::{HookClock, SECOND, poll_once};

fn create_keyed<P: Policy>(
    policy: P,
    max_keys: usize,
) -> (HookClock, Arc<KeyedLimiter<u32, P, HookClock>>) {
    let clock = HookClock::default();
    (clock.clone(), Arc::new(KeyedLimiter::with_clock(policy, clock).with_max_keys(max_keys)))
}

#[test]
fn default_change_keeps_supplied_policy_of_waiter() {
    let (clock, limiter) = create_keyed(TokenBucket::new(Rate::per_second(1000)), 100);
    let handle = limiter.select_key(&1).with_policy(TokenBucket::new(Rate::per_hour(10)));
    handle.try_acquire_n(10).unwrap();
    let mut waiter = pin!(handle.acquire(10));
    assert!(poll_once(waiter.as_mut()).is_pending());
    limiter.set_policy(TokenBucket::new(Rate::per_second(2000)));
    clock.advance_nanos(SECOND);
    let result = poll_once(waiter.as_mut());
    assert!(result.is_pending(), "20 permits in 1 s under 10/h: {result:?}");
}

#[test]
fn keyed_refund_keeps_supplied_policy_of_waiter() {
    let (_, limiter) = create_keyed(TokenBucket::new(Rate::per_minute(10)), 100);
    let handle = limiter.select_key(&1).with_policy(TokenBucket::new(Rate::per_minute(1000)));
    let grant = handle.try_acquire_n(1).unwrap();
    handle.try_acquire_n(999).unwrap();
    let mut waiter = pin!(handle.acquire(500));
    assert!(poll_once(waiter.as_mut()).is_pending());
    limiter.refund(&1, grant);
    let result = poll_once(waiter.as_mut());
    assert!(result.is_pending(), "{result:?}");
}

#[test]
fn stale_refund_after_change_of_empty_shard_restores_nothing() {
    let (clock, limiter) = create_keyed(TokenBucket::new(Rate::per_second(10)), 100);
    let grant = limiter.try_acquire_n(&1, 10).unwrap();
    clock.advance_nanos(5 * SECOND);
    limiter.available(&2);
    assert_eq!(limiter.len(), 0);
    limiter.set_policy(TokenBucket::new(Rate::per_hour(10)));
    limiter.try_acquire_n(&1, 10).unwrap();
    limiter.refund(&1, grant);
    assert_eq!(limiter.available(&1), 0);
}

#[test]
fn stale_refund_on_new_entry_restores_nothing() {
    let (clock, limiter) = create_keyed(TokenBucket::new(Rate::per_second(10)), 100);
    let grant = limiter.try_acquire_n(&1, 10).unwrap();
    clock.advance_nanos(5 * SECOND);
    limiter.available(&2);
    assert_eq!(limiter.len(), 0);
    let handle = limiter.select_key(&1).with_policy(TokenBucket::new(Rate::per_hour(10)));
    handle.try_acquire_n(10).unwrap();
    handle.refund(grant);
    assert_eq!(handle.available(), 0);
}

#[test]
fn stale_refund_without_eviction_restores_nothing() {
    let (clock, limiter) = create_keyed(TokenBucket::new(Rate::per_second(10)), 100);
    let grant = limiter.try_acquire_n(&1, 10).unwrap();
    clock.advance_nanos(5 * SECOND);
    limiter.set_policy(TokenBucket::new(Rate::per_hour(10)));
    limiter.try_acquire_n(&1, 10).unwrap();
    limiter.refund(&1, grant);
    assert_eq!(limiter.available(&1), 0);
}

#[test]
fn stale_timestamp_keeps_overflow_debt() {
    let (clock, limiter) = create_keyed(TokenBucket::new(Rate::per_second(10)), 1);
    limiter.try_acquire(&1).unwrap();
    let (racing_clock, racing) = (clock.clone(), limiter.clone());
    clock.set_hook(0, move || {
        racing_clock.advance_nanos(SECOND * 9 / 10);
        racing.try_acquire_n(&1, 5).unwrap();
        racing.try_acquire_n(&2, 6).unwrap();
        assert_eq!(racing.overflow_count(), 1);
        racing.reset(&2);
    });
    let _ = limiter.try_acquire_up_to(&1, 1);
    let remaining = limiter.available(&1);
    assert!(remaining <= 5, "5 of 10 granted at this timestamp, and {remaining} remain");
}

#[test]
fn racing_settlement_migrates_at_current_time() {
    /// Starts a refund at one reading of the clock in `set_policy`. False if there are fewer.
    fn race_at_reading<P: Policy>([policy, next]: [P; 2], reading_index: usize) -> bool {
        let (clock, limiter) = create_keyed(policy, 100);
        clock.advance_nanos(86_400 * SECOND);
        let foreign_grant = limiter.try_acquire(&2).unwrap();
        limiter.reset(&2);
        limiter.select_key(&1).charge_permits(10);
        clock.advance_nanos(60 * SECOND);
        let (racing, (thread_sender, thread_receiver)) = (limiter.clone(), mpsc::channel());
        clock.set_hook(reading_index, move || {
            let (sender, receiver) = mpsc::channel();
            let refund = move || (racing.refund(&1, foreign_grant), sender.send(()));
            thread_sender.send(std::thread::spawn(refund)).unwrap();
            // It times out if the refund waits for a lock that `set_policy` holds.
            let _ = receiver.recv_timeout(Duration::from_millis(20));
        });
        limiter.set_policy(next);
        // A hook that has not run holds the limiter, which holds the clock.
        clock.set_hook(0, || ());
        let Ok(thread) = thread_receiver.try_recv() else { return false };
        let _ = thread.join().unwrap();
        assert_eq!(limiter.available(&1), 0, "{policy:?} at reading {reading_index}");
        true
    }
    let buckets = [Rate::per_hour(10), Rate::per_minute(10)].map(TokenBucket::new);
    // A tuple's key is an entry, whose migration the refund can complete.
    let tuples = buckets.map(|bucket| (bucket, TokenBucket::new(Rate::per_hour(1_000))));
    assert!((0..).take_while(|index| race_at_reading(buckets, *index)).count() > 4);
    assert!((0..).take_while(|index| race_at_reading(tuples, *index)).count() > 4);
}

#[test]
fn stale_grant_of_supplied_policy_restores_nothing_under_default() {
    for (is_restored, idle_seconds) in [(false, 70), (true, 70), (false, 130), (true, 7_200)] {
        let (clock, limiter) = create_keyed(TokenBucket::new(Rate::per_minute(10)), 100);
        let plan = limiter.select_key(&1).with_policy(TokenBucket::new(Rate::per_second(1_000)));
        plan.try_acquire_n(900).unwrap();
        let grants = [10, 25].map(|permits| plan.try_acquire_n(permits).unwrap());
        if is_restored {
            limiter.try_acquire(&1).unwrap();
        }
        for seconds in [10, idle_seconds] {
            clock.advance_nanos(seconds * SECOND);
            limiter.available(&2);
        }
        assert_eq!(limiter.len(), 0);
        limiter.try_acquire_n(&1, 10).unwrap();
        grants.into_iter().for_each(|grant| limiter.refund(&1, grant));
        assert_eq!(limiter.available(&1), 0, "after {idle_seconds} s");
    }
}

#[test]
fn catch_up_does_not_refuse_idle_leaky_bucket() {
    let clock = HookClock::default();
    let limiter =
        Limiter::with_clock(LeakyBucket::new(Rate::per_second(1000)).with_queue(2), clock.clone());
    limiter.try_acquire().unwrap();
    let mut first = pin!(limiter.acquire(2));
    assert!(poll_once(first.as_mut()).is_pending());
    clock.advance_nanos(3_000_000);
    assert!(matches!(poll_once(first.as_mut()), Poll::Ready(Ok(_))));
    let result = poll_once(pin!(limiter.acquire(2)));
    let decision = limiter.try_acquire_n(2);
    assert!(
        matches!(result, Poll::Ready(Ok(_))),
        "acquire: {result:?}, try_acquire_n: {decision:?}"
    );
}

#[test]
fn default_change_keeps_overflow_debt() {
    let (clock, limiter) = create_keyed(SlidingWindow::new(Rate::per_second(10)), 1);
    limiter.try_acquire_n(&1, 10).unwrap();
    limiter.try_acquire_n(&2, 10).unwrap();
    limiter.set_policy(SlidingWindow::new(Rate::per_hour(10)));
    clock.advance_nanos(SECOND * 11 / 10);
    assert_eq!((limiter.available(&1), limiter.available(&2)), (0, 0));
}

#[test]
fn default_change_keeps_overflow_pause() {
    let (clock, limiter) = create_keyed(TokenBucket::new(Rate::per_minute(10)), 1);
    limiter.select_key(&2).pause_grants(Duration::from_secs(600));
    limiter.select_key(&1).pause_grants(Duration::from_secs(60));
    limiter.set_policy(TokenBucket::new(Rate::per_minute(100)));
    clock.advance_nanos(SECOND);
    assert!(limiter.try_acquire(&1).is_err(), "granted 1 s into a 60 s pause");
}

#[test]
fn clock_panic_in_default_change_keeps_table_usable() {
    let (clock, limiter) = create_keyed(TokenBucket::new(Rate::per_hour(10)), 100);
    limiter.try_acquire(&1).unwrap();
    clock.set_hook(1, || panic!("injected clock panic"));
    let change = || limiter.set_policy(TokenBucket::new(Rate::per_hour(20)));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(change)).is_err());
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(limiter.available(&2)));
    receiver.recv_timeout(Duration::from_secs(60)).expect("available() returns");
}

#[test]
fn eviction_during_tuple_overrun_charges_once() {
    let policy = (TokenBucket::new(Rate::per_hour(100)), TokenBucket::new(Rate::per_hour(1000)));
    let (clock, limiter) = create_keyed(policy, 1);
    limiter.try_acquire(&1).unwrap();
    let racing = limiter.clone();
    // Read 2 is the second member's `started_at`.
    clock.set_hook(2, move || _ = racing.try_acquire_n(&2, 90).unwrap());
    limiter.select_key(&1).charge_permits(30);
    assert_eq!(limiter.available(&1), 69);
}

#[test]
fn read_with_supplied_policy_keeps_pinned_policy() {
    let (_, limiter) = create_keyed(TokenBucket::new(Rate::per_hour(1000)), 100);
    let pinned = TokenBucket::new(Rate::per_hour(1));
    limiter.select_key(&1).set_policy(pinned);
    limiter.select_key(&1).with_policy(TokenBucket::new(Rate::per_hour(5))).available();
    let _ = limiter.try_acquire(&1);
    assert_eq!(limiter.select_key(&1).get_policy().get_rate(), pinned.get_rate());
}

#[test]
fn suspended_default_change_does_not_block_decision() {
    let (clock, limiter) = create_keyed(SlidingWindow::new(Rate::per_hour(10)), 100);
    limiter.try_acquire(&1).unwrap();
    let (racing, (result_sender, result_receiver)) = (limiter.clone(), mpsc::channel());
    // Reading 1 follows the publication of the shard's new table.
    clock.set_hook(1, move || {
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || sender.send(racing.try_acquire(&1).is_ok()));
        result_sender.send(receiver.recv_timeout(Duration::from_secs(60))).unwrap();
    });
    limiter.set_policy(SlidingWindow::new(Rate::per_hour(20)));
    assert_eq!(result_receiver.recv().unwrap(), Ok(true));
}

fn create_buckets() -> [TokenBucket; 3] {
    [6, 60, 6_000].map(|count| TokenBucket::new(Rate::per_minute(count)).with_burst(10))
}

#[test]
fn stale_grant_is_not_read_under_slower_earlier_default() {
    let [slow, medium, fast] = create_buckets();
    let (clock, limiter) = create_keyed(slow, 100);
    let grant = limiter.select_key(&1).with_policy(fast).try_acquire_n(8).unwrap();
    clock.advance_nanos(3 * SECOND);
    limiter.set_policy(fast);
    limiter.available(&2);
    assert_eq!(limiter.len(), 0);
    limiter.set_policy(medium);
    limiter.try_acquire_n(&1, 10).unwrap();
    clock.advance_nanos(3 * SECOND);
    assert_eq!(limiter.available(&1), 3);
    limiter.refund(&1, grant);
    assert_eq!(limiter.available(&1), 3);
}

#[test]
fn stale_grant_is_not_read_under_default_from_before_its_entry() {
    let [_, medium, fast] = create_buckets();
    let (clock, limiter) = create_keyed(fast, 100);
    limiter.select_key(&1).with_policy(medium).try_acquire().unwrap();
    limiter.set_policy(medium);
    clock.advance_nanos(SECOND / 20);
    let grant = limiter.try_acquire(&1).unwrap();
    clock.advance_nanos(4 * SECOND);
    limiter.available(&2);
    assert_eq!(limiter.len(), 0);
    limiter.try_acquire_n(&1, 10).unwrap();
    limiter.refund(&1, grant);
    assert_eq!(limiter.available(&1), 0);
}

#[test]
fn evicted_key_recovers_at_new_default_rate() {
    let create_policies =
        |rate| [AnyPolicy::from(TokenBucket::new(rate)), SlidingWindow::new(rate).into()];
    for slow in create_policies(Rate::per_day(10)) {
        for (fast, is_paused) in create_policies(Rate::per_second(10))
            .into_iter()
            .flat_map(|fast| [(fast, false), (fast, true)])
        {
            let (clock, limiter) = create_keyed(slow, 1);
            limiter.try_acquire_n(&0, 10).unwrap();
            if is_paused {
                limiter.select_key(&0).pause_grants(Duration::from_secs(60));
            }
            limiter.select_key(&1).charge_permits(11);
            assert_eq!(limiter.overflow_count(), 1);
            limiter.set_policy(fast);
            assert_eq!(limiter.available(&0), 0, "{slow:?} to {fast:?}");
            clock.advance_nanos(SECOND);
            assert_eq!(
                limiter.available(&0),
                if is_paused { 0 } else { 10 },
                "{slow:?} to {fast:?}"
            );
        }
    }
}
