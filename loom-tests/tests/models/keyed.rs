//! The shipped key table: inserts, rebuilds, promotion and eviction, racing decisions on key 0.

use std::hash::{BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use under_loom::{KeyedLimiter, Policy, Rate, SlidingWindow, SmoothWarmingUp, TokenBucket};

use crate::harness::Op::{self, *};
use crate::harness::{
    Build, Fixture, PREEMPTION_BOUND, REFUSED, Subject, check_held, check_race, collect_racing,
};

const RESET: Op = Other(0);
/// A read of another key, which does its share of eviction.
const SWEEP: Op = Other(1);
/// Six more keys, which fill the first table.
const FILL: Op = Other(2);
/// One more key, which then makes the table grow.
const GROW: Op = Other(3);
const PAUSE: Op = Other(4);
const SET_POLICY: Op = Other(5);

fn build_keyed<P: Policy>(policy: P) -> impl Build {
    build_changing(policy, policy)
}

fn build_changing<P: Policy>(policy: P, next: P) -> impl Build {
    PREEMPTION_BOUND.set(Some(3));
    move |clock| {
        let limiter = KeyedLimiter::with_clock_and_hasher(
            policy,
            clock,
            BuildHasherDefault::<DefaultHasher>::new(),
        );
        let run_other = move |limiter: &KeyedLimiter<u64, P, _, _>, operation: u64| {
            match operation {
                0 => limiter.reset(&0),
                1 => return limiter.available(&1),
                2 => (1..7).for_each(|key| assert!(limiter.try_acquire(&key).is_ok())),
                3 => assert!(limiter.try_acquire(&7).is_ok()),
                4 => limiter.select_key(&0).pause_grants(Duration::from_secs(1)),
                _ => limiter.set_policy(next),
            }
            0
        };
        Box::new(Fixture(limiter, run_other)) as Box<dyn Subject>
    }
}

fn check_charges(build: impl Build) {
    check_race(build, &[Acquire(1), Advance(60_000)], &[&[Acquire(1)], &[SWEEP]]);
    check_race(build, &[Acquire(1), Advance(60_000)], &[&[Acquire(2)], &[SWEEP, Acquire(1)]]);
    check_race(build, &[Acquire(1)], &[&[Acquire(1)], &[RESET]]);
    check_race(build, &[], &[&[Acquire(2)], &[Acquire(1)]]);
}

#[test]
fn bucket_eviction_loses_no_charge() {
    check_charges(build_keyed(TokenBucket::new(Rate::per_second(2))));
}

#[test]
fn window_eviction_loses_no_charge() {
    check_charges(build_keyed(SlidingWindow::new(Rate::per_second(2))));
}

#[test]
fn warm_up_eviction_loses_no_charge() {
    check_charges(build_keyed(SmoothWarmingUp::new(Rate::per_second(2), Duration::from_secs(4))));
}

#[test]
fn tuple_eviction_errs_only_towards_refusing() {
    let pair =
        build_keyed((TokenBucket::new(Rate::per_second(3)), TokenBucket::new(Rate::per_second(2))));
    for outcome in collect_racing(pair, &[Acquire(1), Advance(60_000)], &[&[Acquire(1)], &[SWEEP]])
    {
        assert!(outcome[0][0] != REFUSED && outcome[2][0] == 1, "{outcome:?}");
    }
}

#[test]
fn growth_loses_no_charge_and_blocks_no_decision() {
    let bucket = build_keyed(TokenBucket::new(Rate::per_second(3)));
    check_race(bucket, &[Acquire(1), FILL], &[&[Acquire(1)], &[GROW]]);
    check_race(bucket, &[Acquire(1), FILL], &[&[Refund], &[GROW]]);
    check_held(bucket, &[Acquire(1), FILL], &[&[GROW], &[Acquire(1), Available, Acquire(2)]]);
    check_held(bucket, &[Acquire(1), FILL], &[&[Acquire(1)], &[GROW, Acquire(1)]]);
}

#[test]
fn promotion_loses_no_charge_and_blocks_no_decision() {
    let bucket = build_keyed(TokenBucket::new(Rate::per_second(3)));
    check_race(bucket, &[Acquire(2)], &[&[PAUSE], &[Acquire(1)]]);
    check_held(bucket, &[Acquire(2)], &[&[Acquire(1)], &[PAUSE, Reserve(1)]]);
    check_held(bucket, &[Acquire(2)], &[&[PAUSE], &[Acquire(1), Available]]);
}

#[test]
fn inline_settlement_loses_no_charge() {
    let bucket = build_keyed(TokenBucket::new(Rate::per_second(3)));
    check_race(bucket, &[Acquire(1)], &[&[Refund], &[Acquire(3)]]);
    check_held(bucket, &[Acquire(1)], &[&[Refund], &[Acquire(1), Available, Acquire(1)]]);
    // The refunded grant is not the newest, so the key gets a ledger.
    let (bucket, older) =
        (build_keyed(TokenBucket::new(Rate::per_second(5))), &[Acquire(2), UpTo(1)]);
    check_race(bucket, older, &[&[Refund], &[Acquire(3)]]);
    check_held(bucket, older, &[&[Refund], &[Acquire(1), Available, Acquire(2)]]);
    check_held(bucket, older, &[&[Acquire(1)], &[Refund, Acquire(2)]]);
}

#[test]
fn demotion_loses_no_charge_and_blocks_no_decision() {
    let bucket = build_keyed(TokenBucket::new(Rate::per_minute(4)));
    // The pause promotes the key, and has ended before the sweep.
    let promoted = &[Acquire(1), PAUSE, Advance(2_000)];
    check_race(bucket, promoted, &[&[Acquire(2)], &[SWEEP]]);
    check_race(bucket, promoted, &[&[Refund], &[SWEEP]]);
    check_race(bucket, promoted, &[&[PAUSE], &[SWEEP]]);
    check_held(bucket, promoted, &[&[SWEEP], &[Acquire(1), Acquire(2), Acquire(1)]]);
}

#[test]
fn set_policy_races_decision() {
    let build = build_changing(
        TokenBucket::new(Rate::per_second(3)),
        TokenBucket::new(Rate::per_second(1)),
    );
    check_race(build, &[Acquire(1)], &[&[Acquire(1)], &[SET_POLICY]]);
}

#[test]
fn window_growth_races_decision() {
    /// Six batches, which fill a key's first pool.
    const FULL: &[Op] = &[
        Acquire(1),
        Advance(1),
        Acquire(1),
        Advance(1),
        Acquire(1),
        Advance(1),
        Acquire(1),
        Advance(1),
        Acquire(1),
        Advance(1),
        Acquire(1),
        Advance(1),
    ];
    let window = build_keyed(SlidingWindow::new(Rate::per_second(9)));
    // Growing takes hundreds of steps.
    PREEMPTION_BOUND.set(Some(2));
    check_race(window, FULL, &[&[Acquire(2)], &[Acquire(1)]]);
    check_race(window, FULL, &[&[Acquire(2)], &[Refund]]);
    check_race(window, FULL, &[&[Acquire(2)], &[PAUSE]]);
}
