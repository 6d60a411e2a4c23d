//! A key's own policy under reads, sweeps and a full table, and what such keys take.

use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Barrier, mpsc};
use std::time::Duration;

use atomic_limiter::*;

use crate::support::{HEAP, create_limiter, millis};

const HOUR: Duration = Duration::from_secs(3_600);

fn create_bucket(per_minute: u64) -> TokenBucket {
    TokenBucket::new(Rate::per_minute(per_minute))
}

fn create_table<P: Policy>(policy: P) -> (KeyedLimiter<u64, P, ManualClock>, ManualClock) {
    let clock = ManualClock::new();
    (KeyedLimiter::with_clock(policy, clock.clone()), clock)
}

/// Each call sweeps a second's share of the shards.
fn sweep_table<P: Policy>(table: &KeyedLimiter<u64, P, ManualClock>, clock: &ManualClock) {
    for _ in 0..600 {
        clock.advance(millis(1_000));
        table.available(&u64::MAX);
    }
}

#[test]
fn every_request_without_policy_returns_key_to_default() {
    let ((table, _), (other, _)) =
        (create_table(create_bucket(60)), create_limiter(create_bucket(60)));
    table.select_key(&0).with_policy(create_bucket(6_000)).try_acquire().unwrap();
    assert_eq!(table.try_acquire_up_to(&0, 100), 60);

    let (table, clock) = create_table(create_bucket(60));
    for key in [1, 2] {
        table.select_key(&key).with_policy(create_bucket(2)).try_acquire_n(2).unwrap();
    }
    clock.advance(millis(29_000));
    let wait = table.try_acquire(&1).unwrap_err().retry_after();
    assert_eq!(
        try_acquire_all([(&table.select_key(&2) as &dyn SyncRateLimiter, 1), (&other, 1)])
            .unwrap_err()
            .retry_after(),
        wait
    );
}

#[test]
fn read_changes_nothing() {
    fn check_policies<P: Policy>(free: P, pro: P, expected: u64) {
        let (table, _) = create_table(free);
        table.select_key(&0).with_policy(pro).try_acquire().unwrap();
        assert_eq!(table.select_key(&0).with_policy(free).get_status().remaining, expected);
        assert_eq!(table.select_key(&0).with_policy(pro).available(), 5_999);
    }
    check_policies(create_bucket(60), create_bucket(6_000), 60);
    let [free, pro] = [60, 6_000].map(|count| SlidingWindow::new(Rate::per_minute(count)));
    check_policies(free, pro, 59);
}

#[test]
fn recovered_key_is_unknown_key() {
    let daily = TokenBucket::new(Rate::per_day(1_000));
    let (table, clock) = create_table(TokenBucket::new(Rate::per_second(5)));
    (0..3).for_each(|key| assert!(table.try_acquire(&key).is_ok()));
    clock.advance(millis(500));
    assert!(table.select_key(&0).with_policy(daily).try_acquire_n(500).is_ok());
    table.select_key(&1).set_policy(daily);
    table.set_policy(daily);
    assert_eq!([1, 2].map(|key| table.available(&key)), [1_000; 2]);
    table.select_key(&1).set_policy(TokenBucket::new(Rate::per_day(5_000)));
    assert_eq!(table.available(&1), 5_000);
}

#[test]
fn smaller_plan_does_not_refill_key() {
    let [free, pro] = [10, 1_000].map(|count| TokenBucket::new(Rate::per_hour(count)));
    for max_keys in [100, 1] {
        let (table, clock) = create_table(free);
        let table = table.with_max_keys(max_keys);
        table.select_key(&0).with_policy(pro).try_acquire_n(990).unwrap();
        assert!(table.try_acquire_n(&0, 11).is_err());
        table.select_key(&1).set_policy(pro);
        sweep_table(&table, &clock);
        // Ten minutes have earned 166.
        assert!(table.select_key(&0).with_policy(pro).available() <= 176);
        #[cfg(feature = "serde")]
        {
            let restored = KeyedLimiter::with_clock(free, clock.clone());
            restored.restore_snapshot(table.create_snapshot()).unwrap();
            assert!(restored.select_key(&0).with_policy(pro).available() <= 176);
        }
        clock.advance(HOUR);
        assert_eq!(table.select_key(&0).with_policy(pro).available(), 1_000);
    }
}

#[test]
fn paused_key_that_is_unused_starts_unused_under_its_plan() {
    let (table, clock) = create_table(create_bucket(10));
    let on_plan = table.select_key(&0).with_policy(create_bucket(1_000));
    table.select_key(&0).pause_grants(millis(50));
    assert_eq!(on_plan.try_acquire().unwrap_err().retry_after(), Some(millis(50)));
    #[cfg(feature = "serde")]
    {
        let restored = KeyedLimiter::with_clock(create_bucket(10), clock.clone());
        restored.restore_snapshot(table.create_snapshot()).unwrap();
        assert_eq!(restored.select_key(&0).get_status(), on_plan.get_status());
    }
    clock.advance(millis(50));
    assert_eq!(on_plan.available(), 1_000);
}

#[test]
fn overrun_on_evicted_key_is_charged_under_policy_of_grant() {
    for is_swept in [false, true] {
        let (table, clock) = create_table(create_bucket(60));
        let grant = table.select_key(&0).with_policy(create_bucket(6_000)).try_acquire().unwrap();
        if is_swept {
            sweep_table(&table, &clock)
        } else {
            clock.advance(millis(500))
        }
        assert_eq!(table.is_empty(), is_swept);
        table.select_key(&0).settle_grant(grant, 2_001);
        assert_eq!(table.select_key(&0).with_policy(create_bucket(6_000)).available(), 4_000);
    }
}

#[test]
fn full_table_keeps_pauses_and_pinned_policies() {
    let create_window = |count| SlidingWindow::new(Rate::per_minute(count));
    let table = create_table(create_window(5)).0.with_max_keys(10);
    (0..100).for_each(|key| table.select_key(&key).pause_grants(HOUR));
    assert!(table.overflow_count() > 50);
    for key in 0..100 {
        assert_eq!(
            table
                .select_key(&key)
                .with_policy(create_window(500))
                .try_acquire()
                .unwrap_err()
                .retry_after(),
            Some(HOUR)
        );
    }

    let table = create_table(create_bucket(60)).0.with_max_keys(50);
    (0..50).for_each(|key| assert!(table.try_acquire_n(&key, 30).is_ok()));
    (100..160).for_each(|key| table.select_key(&key).set_policy(create_bucket(1)));
    (200..400).for_each(|key| _ = table.try_acquire(&key));
    assert!((100..160).all(|key| table.select_key(&key).get_policy() == create_bucket(1)));
}

#[test]
fn advice_for_inherited_debt_is_true() {
    let (table, clock) = create_table(create_bucket(60));
    let table = table.with_max_keys(1);
    for key in [0, 1] {
        table
            .select_key(&key)
            .with_policy(TokenBucket::new(Rate::per_hour(10)))
            .try_acquire_n(5 + key)
            .unwrap();
    }
    table.set_policy(create_bucket(70));
    let wait = table.try_acquire_n(&0, 70).unwrap_err().retry_after().unwrap();
    clock.advance(wait - millis(1));
    assert!(table.try_acquire_n(&0, 70).is_err());
    clock.advance(millis(1));
    assert!(table.try_acquire_n(&0, 70).is_ok());
}

#[test]
fn keys_on_plans_and_settled_keys_are_words() {
    const KEY_COUNT: u64 = 50_000;
    let create_daily = |count| TokenBucket::new(Rate::per_day(count));
    let (before, (table, clock)) = (HEAP.get().1, create_table(create_daily(100)));
    let measure_bytes = || (HEAP.get().1 - before) as u64 / KEY_COUNT;
    for key in 0..KEY_COUNT {
        let handle = table.select_key(&key).with_policy(create_daily(100_000 + key % 3));
        handle.settle_grant(handle.try_acquire_n(2_000).unwrap(), [1_000, 3_000][key as usize % 2]);
    }
    assert!(measure_bytes() <= 64, "{}", measure_bytes());
    // The refund of an older grant needs a ledger, until the grants around it are repaid.
    for key in 0..KEY_COUNT {
        let handle = table.select_key(&key).with_policy(create_daily(100_000 + key % 3));
        let [older, _] = [10, 10].map(|permits| handle.try_acquire_n(permits).unwrap());
        handle.refund(older);
        handle.try_acquire_n(90_000).unwrap();
    }
    assert!(measure_bytes() > 200);
    clock.advance(HOUR);
    let expected = table.available(&7);
    sweep_table(&table, &clock);
    assert!(measure_bytes() <= 64 && table.len() as u64 == KEY_COUNT, "{}", measure_bytes());
    assert!((694..=695).contains(&(table.available(&7) - expected)));
}

/// The other keys share its shard, and so its sequence numbers.
#[test]
fn key_settles_grants_in_any_order_as_limiter_does() {
    fn check_policy<P: Policy>(create_policy: fn(Rate) -> P, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (table, clock) = create_table(create_policy(Rate::per_hour(2_000)));
        let table = table.with_max_keys(200);
        let limiter = Limiter::with_clock(table.get_policy(), clock.clone());
        // A key that has recovered would restart under a new default. Without that backlog, the
        // bound on a refund matters.
        let has_changes = seed.is_multiple_of(2);
        let backlog = if has_changes { 500 } else { 0 };
        assert!(table.try_acquire_n(&0, backlog).is_ok() && limiter.try_acquire_n(backlog).is_ok());
        let mut open = Vec::new();
        for step in 1..600 {
            clock.advance(millis(random.u64(..3) * if has_changes { 400 } else { 3_000 }));
            match random.u8(..200) {
                0 if has_changes => {
                    let policy = create_policy(Rate::per_hour(random.u64(2..4) * 1_000));
                    (table.set_policy(policy), limiter.set_policy(policy)).0
                }
                1..20 => {
                    let [older, _] =
                        [2, 2].map(|permits| table.try_acquire_n(&step, permits).unwrap());
                    table.refund(&step, older);
                }
                20..90 if !open.is_empty() => {
                    let (grant, expected) =
                        open.remove(random.usize(open.len().saturating_sub(5)..open.len()));
                    let actual_permits = random.u64(..6);
                    table.select_key(&0).settle_grant(grant, actual_permits);
                    limiter.settle_grant(expected, actual_permits);
                }
                _ => {
                    open.extend(table.try_acquire_n(&0, 4).ok().zip(limiter.try_acquire_n(4).ok()))
                }
            }
            assert_eq!(
                table.select_key(&0).get_status(),
                limiter.get_status(),
                "seed {seed}, step {step}"
            );
        }
    }
    for seed in 0..40 {
        check_policy(TokenBucket::new, seed);
        check_policy(SlidingWindow::new, seed);
    }
}

#[test]
fn window_that_grows_keeps_its_policy_and_grants_and_frees_its_old_pools() {
    let create_window = |count| SlidingWindow::new(Rate::per_hour(count));
    let (table, clock) = create_table(create_window(1));
    let handle = table.select_key(&0);
    handle.set_policy(create_window(5_000));
    let (first, before) = (handle.try_acquire_n(1_000).unwrap(), HEAP.get().1);
    for _ in 0..4_000 {
        clock.advance(millis(1));
        handle.try_acquire().unwrap();
        // A pool of 4,096 batches, and its credits.
        assert!(HEAP.get().1 - before < 70_000, "{}", HEAP.get().1 - before);
    }
    assert_eq!((handle.available(), table.len()), (0, 1));
    handle.refund(first);
    assert_eq!(handle.with_policy(create_window(2)).available(), 1_000);
}

#[test]
fn every_key_can_have_another_policy() {
    let (table, _) = create_table(create_bucket(1));
    let select_key = |key| table.select_key(key).with_policy(create_bucket(2 + key));
    let keys: Vec<u64> = (0..100_000).collect();
    assert!(keys.iter().all(|key| select_key(key).try_acquire().is_ok()));
    assert!(keys.iter().all(|key| select_key(key).available() == 1 + key));
}

#[test]
fn budget_holds_under_every_operation() {
    const MAX_BYTES: usize = 1 << 20;
    fn check_policy<P: Policy>(create_policy: fn(Rate) -> P) {
        let (before, (table, clock)) =
            (HEAP.get().1, create_table(create_policy(Rate::per_hour(100))));
        let (table, mut random) = (table.with_max_bytes(MAX_BYTES), fastrand::Rng::with_seed(3));
        for step in 0..65_000u64 {
            let key = if random.bool() { step } else { step.saturating_sub(random.u64(..200)) };
            let handle = table.select_key(&key);
            clock.advance(Duration::from_micros(50));
            match (step >= 50_000, random.u16(..2_000)) {
                (true, 0) => table.set_policy(create_policy(Rate::per_hour(random.u64(100..200)))),
                (true, 1..20) => handle.pause_grants(millis(50)),
                (true, 20..200) => {
                    _ = handle
                        .with_policy(create_policy(Rate::per_hour(random.u64(100..900))))
                        .try_acquire()
                }
                (true, 200..600) => [(); 8]
                    .map(|()| (clock.advance(millis(1)), handle.try_acquire()).1)
                    .into_iter()
                    .flatten()
                    .take(2)
                    .for_each(|grant| handle.refund(grant)),
                _ => _ = handle.try_acquire(),
            }
            let bytes = (HEAP.get().1 - before) as usize;
            assert!(
                bytes <= MAX_BYTES + MAX_BYTES / 100,
                "{bytes} at step {step} under {:?}",
                table.get_policy()
            );
        }
        assert!(table.overflow_count() > 0);
    }
    check_policy(TokenBucket::new);
    check_policy(SlidingWindow::new);
    check_policy(|rate| (TokenBucket::new(rate), SlidingWindow::new(rate)));
}

#[test]
fn changes_of_default_leave_room_for_keys_and_are_freed() {
    const MAX_BYTES: usize = 256 << 10;
    let create_hourly = |count| TokenBucket::new(Rate::per_hour(count));
    let (before, (table, clock)) = (HEAP.get().1, create_table(create_hourly(100)));
    let (table, measure_bytes) =
        (table.with_max_bytes(MAX_BYTES), || (HEAP.get().1 - before) as usize);
    for count in 101..140 {
        assert!((0..2_000).all(|key| table.try_acquire(&key).is_ok()));
        table.set_policy(create_hourly(count));
        assert!(measure_bytes() <= MAX_BYTES && table.overflow_count() == 0, "{count}");
    }
    clock.advance(2 * HOUR);
    sweep_table(&table, &clock);
    assert!(measure_bytes() < MAX_BYTES / 8, "{}", measure_bytes());
}

/// Runs a hook the next time that it is hashed or cloned.
#[derive(PartialEq, Eq)]
struct HookKey(u64);

/// How many calls to skip first, and what to run.
type Hook = (u32, Box<dyn FnOnce()>);

thread_local!(static HOOK: std::cell::Cell<Option<Hook>> = const { std::cell::Cell::new(None) });

fn run_hook() {
    match HOOK.take() {
        Some((0, hook)) => hook(),
        Some((skipped_count, hook)) => HOOK.set(Some((skipped_count - 1, hook))),
        None => {}
    }
}

impl Hash for HookKey {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        run_hook();
        self.0.hash(hasher);
    }
}

impl Clone for HookKey {
    fn clone(&self) -> Self {
        run_hook();
        Self(self.0)
    }
}

#[test]
fn panic_in_hash_during_reset_leaves_key_usable() {
    for skipped_count in 0..5 {
        let table = KeyedLimiter::with_clock(create_bucket(5), ManualClock::new());
        table.try_acquire(&HookKey(0)).unwrap();
        HOOK.set(Some((skipped_count, Box::new(|| panic!("the key's hash")))));
        let _ = catch_unwind(AssertUnwindSafe(|| table.reset(&HookKey(0))));
        HOOK.set(None);
        assert!((4..=5).contains(&table.try_acquire_up_to(&HookKey(0), 9)));
    }
}

#[test]
fn known_key_and_rollback_do_not_wait_for_lock_of_shard() {
    let (clock, barrier) =
        (crate::support::hook_clock::HookClock::default(), std::sync::Arc::new(Barrier::new(2)));
    let table = KeyedLimiter::with_clock(create_bucket(60), ManualClock::new()).with_max_keys(10);
    let (other, is_held) =
        (std::sync::Arc::new(create_limiter(create_bucket(1)).0), AtomicBool::new(true));
    table.try_acquire(&HookKey(0)).unwrap();
    std::thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel::<()>();
        let holder_barrier = barrier.clone();
        scope.spawn(|| {
            // The clone of a new key runs under the lock of the only shard.
            let hold_lock = move || {
                (holder_barrier.wait(), receiver.recv_timeout(Duration::from_secs(20)))
                    .1
                    .unwrap_or(())
            };
            HOOK.set(Some((1, Box::new(hold_lock))));
            table.try_acquire(&HookKey(1)).unwrap();
            is_held.store(false, Relaxed);
        });
        barrier.wait();
        // The other limiter is emptied between its probe and its charge.
        let (racer, last) = (other.clone(), Limiter::with_clock(create_bucket(1), clock.clone()));
        clock.set_hook(0, move || _ = racer.try_acquire());
        let key = table.select_key(&HookKey(0));
        assert!(
            try_acquire_all([(&key as &dyn SyncRateLimiter, 1), (&*other, 1), (&last, 1)]).is_err()
        );
        assert!(key.try_acquire().is_ok() && key.available() == 57 && is_held.load(Relaxed));
        drop(sender);
    });
}

#[test]
fn keys_with_own_policies_agree_with_reference() {
    for seed in 0..600 {
        let mut random = fastrand::Rng::with_seed(seed);
        let bytes: Vec<u8> = (0..[150, 900][seed as usize % 2]).map(|_| random.u8(..)).collect();
        let check = || {
            crate::reference::plans::check_plans(&mut crate::reference::operations::Choices(&bytes))
        };
        assert!(catch_unwind(check).is_ok(), "seed {seed}");
    }
}
