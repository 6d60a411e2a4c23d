//! `reset`, and the grants that a limit does not take for its own.

use std::time::Duration;

use atomic_limiter::*;

use crate::support::{Task, create_limiter, for_each_policy, is_fixed_window, millis, run_tasks};

/// A time since 1970, as a server sends it, mistaken for a delay.
const EPOCH_DELAY: Duration = Duration::from_secs(1_800_000_000);

/// Runs `$check` with two limits of `$policy`: limiters, keys of two tables, and keys of one.
macro_rules! for_each_store {
    ($policy:expr, |$limit:ident, $other:ident, $clock:ident| $check:block) => {{
        let $clock = ManualClock::new();
        let [$limit, $other] = &[(); 2].map(|()| Limiter::with_clock($policy, $clock.clone()));
        $check
        #[cfg(feature = "keyed")]
        for (other_index, other_key) in [(1, 1), (0, 2)] {
            let $clock = ManualClock::new();
            let tables = [(); 2].map(|()| std::sync::Arc::new(KeyedLimiter::with_clock($policy, $clock.clone())));
            let ($limit, $other) = (&tables[0].select_owned_key(1), &tables[other_index].select_owned_key(other_key));
            $check
        }
    }};
}

#[test]
fn reset_limit_is_as_good_as_new() {
    fn check_policy<P: Policy>(policy: P) {
        for_each_store!(policy, |limit, other, _clock| {
            limit.charge_permits(u64::MAX);
            limit.pause_grants(EPOCH_DELAY);
            limit.reset();
            for permits in [1, 3, 10, 2] {
                assert_eq!(limit.get_status(), other.get_status(), "{policy:?}");
                let [actual, expected] =
                    [limit, other].map(|limit| limit.reserve(permits, Duration::MAX));
                assert_eq!(actual.unwrap().delay(), expected.unwrap().delay(), "{policy:?}");
            }
        });
    }
    for_each_policy!(Rate::per_second(10), check_policy);
}

#[test]
fn reset_serves_waiters_at_once() {
    fn check_policy<P: Policy>(policy: P) {
        for_each_store!(policy, |limit, _other, _clock| {
            limit.charge_permits(50);
            let mut tasks = [Task::spawn_task(limit.acquire(1))];
            // A later reservation keeps a pacer's from being recalled.
            limit.reserve(1, Duration::MAX).unwrap();
            limit.pause_grants(Duration::from_secs(86_400));
            assert_eq!(run_tasks(&mut tasks), 0);
            limit.reset();
            assert_eq!(run_tasks(&mut tasks), 1, "{policy:?}");
        });
    }
    for_each_policy!(Rate::per_second(10), check_policy);
}

/// A cost whose charge shows in the status, three times over. A fixed window's stops at its count.
fn get_overrun<P: Policy>() -> u64 {
    if is_fixed_window::<P>() { 2 } else { 25 }
}

fn is_tighter(status: Status, other: Status) -> bool {
    status.remaining < other.remaining || status.reset_after > other.reset_after
}

#[test]
fn grant_from_before_reset_settles_nothing() {
    fn check_policy<P: Policy>(policy: P) {
        for (permits, actual_permits, idle_time) in
            [(1, 5, 0), (1, 0, 0), (0, 5, 0), (1, 5, 100_000)]
        {
            for_each_store!(policy, |limit, other, clock| {
                let grant = limit.try_acquire_n(permits).unwrap();
                // Long enough for a key to be evicted before its reset.
                clock.advance(millis(idle_time));
                other.available();
                limit.reset();
                let kept = limit.try_acquire().unwrap();
                let status = limit.get_status();
                limit.settle_grant(grant, actual_permits);
                assert_eq!(limit.get_status(), status, "{permits} at {actual_permits}: {policy:?}");
                limit.settle_grant(kept, get_overrun::<P>());
                assert!(is_tighter(limit.get_status(), status), "{policy:?}");
            });
        }
    }
    for_each_policy!(Rate::per_second(10), check_policy);
}

#[test]
fn empty_grant_settles_on_its_own_limit_only() {
    fn check_policy<P: Policy>(policy: P) {
        for is_known in [false, true] {
            for_each_store!(policy, |limit, other, _clock| {
                limit.reset();
                if is_known {
                    limit.try_acquire().unwrap();
                }
                let create_grants = || {
                    let [joint, _] = try_acquire_all([(limit, 0), (other, 0)]).unwrap();
                    [limit.try_acquire_n(0).unwrap(), limit.acquire_blocking(0).unwrap(), joint]
                };
                let status = other.get_status();
                create_grants().into_iter().for_each(|grant| other.settle_grant(grant, 5));
                assert_eq!(other.get_status(), status, "{policy:?}");
                for grant in create_grants() {
                    let status = limit.get_status();
                    limit.settle_grant(grant, get_overrun::<P>());
                    assert!(is_tighter(limit.get_status(), status), "{policy:?}");
                }
            });
        }
    }
    for_each_policy!(Rate::per_second(10), check_policy);
}

#[test]
fn statuses_follow_tuple_order() {
    let policy = (TokenBucket::new(Rate::per_second(10)), SlidingWindow::new(Rate::per_minute(7)));
    let create_status = |limit, remaining, reset_after| Status {
        limit,
        remaining,
        reset_after: millis(reset_after),
    };
    for_each_store!(policy, |limit, _other, _clock| {
        assert!(limit.iter_statuses().eq([create_status(10, 10, 0), create_status(7, 7, 0)]));
        limit.try_acquire_n(3).unwrap();
        assert!(limit.iter_statuses().eq([create_status(10, 7, 300), create_status(7, 4, 60_000)]));
        limit.pause_grants(millis(900));
        assert!(limit.iter_statuses().eq([create_status(10, 0, 900), create_status(7, 0, 60_000)]));
    });
    let (single, _) = create_limiter(policy.0);
    assert!(single.iter_statuses().eq([single.get_status()]));
}
