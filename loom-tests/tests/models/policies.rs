use std::rc::Rc;
use std::time::Duration;

use under_loom::{
    FixedWindow, LeakyBucket, Limiter, ManualClock, Rate, SlidingWindow, SmoothBursty,
    SmoothWarmingUp, TokenBucket,
};

use crate::harness::Op::{self, *};
use crate::harness::{
    Build, Fixture, PREEMPTION_BOUND, REFUSED, Subject, build_direct, check_held, check_race,
    collect_racing, collect_sequential,
};

fn create_warming(rate: Rate) -> SmoothWarmingUp {
    SmoothWarmingUp::new(rate, Duration::from_secs(4))
}

macro_rules! for_each_policy {
    ($($name:ident: $policy:expr, $after_time_passes:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn racing_acquires() {
                check_race(build_direct($policy), &[Advance(1_000)], &[&[Acquire(1)], &[Acquire(1)]]);
                check_race(build_direct($policy), &[Acquire(1), Advance(1_000)], &[&[Acquire(2)], &[Acquire(1)]]);
                check_race(build_direct($policy), &[Advance(1_000)], &[&[UpTo(3)], &[Acquire(1)]]);
            }

            #[test]
            fn status_and_refusal_race_acquire() {
                check_race(build_direct($policy), &[Acquire(1), Advance(2_000)], &[&[Available], &[Acquire(1)]]);
                check_race(build_direct($policy), &[UpTo(9)], &[&[Acquire(1)], &[Reserve(1)]]);
            }

            #[test]
            fn reservations_and_refunds() {
                check_race(build_direct($policy), &[UpTo(9)], &[&[Reserve(1)], &[Reserve(2)]]);
                // A window's refund of a batch that has just been sealed is a migration.
                PREEMPTION_BOUND.set(stringify!($name).starts_with("ring").then_some(4));
                check_race(build_direct($policy), &[Acquire(1)], &[&[Refund], &[Reserve(1)]]);
            }

            #[test]
            fn racing_clock() {
                check_race(build_direct($policy), &[], &[&[Acquire(1)], &[Advance(5_000), $after_time_passes]]);
                check_held(build_direct($policy), &[], &[&[Acquire(1)], &[Advance(5_000), Acquire(1)]]);
            }

            #[test]
            fn three_threads() {
                check_race(build_direct($policy), &[], &[&[Acquire(1)], &[Acquire(1)], &[Available]]);
            }

            #[test]
            fn suspended_thread_blocks_and_misleads_nobody() {
                let setup = &[Acquire(1), Advance(2_000)];
                check_held(build_direct($policy), setup, &[&[Acquire(1)], &[Acquire(1), Available, Reserve(1), Refund]]);
                check_held(build_direct($policy), setup, &[&[Reserve(2)], &[Reserve(1), Reserve(2), Reserve(1)]]);
                check_held(build_direct($policy), setup, &[&[Available], &[Reserve(2), Reserve(1), Reserve(1)]]);
                check_held(build_direct($policy), &[Acquire(1)], &[&[Refund], &[Reserve(1), Available, Acquire(1)]]);
            }
        }
    )*};
}

for_each_policy! {
    token: TokenBucket::new(Rate::per_second(2)), Acquire(1);
    leaky: LeakyBucket::new(Rate::per_second(2)).with_queue(4), Acquire(1);
    bursty: SmoothBursty::new(Rate::per_second(2)), Acquire(1);
    // With a second grant here, the schedules are too many to finish.
    warming_up: create_warming(Rate::per_second(2)), Available;
    fixed: FixedWindow::new(Rate::per_second(2)), Acquire(1);
    ring_of_1: SlidingWindow::new(Rate::per_second(1)), Acquire(1);
    ring_of_2: SlidingWindow::new(Rate::per_second(2)), Acquire(1);
    ring_of_3: SlidingWindow::new(Rate::per_second(3)), Acquire(1);
}

#[test]
fn ring_wraps_under_race() {
    let ring = build_direct(SlidingWindow::new(Rate::per_second(3)));
    check_race(
        ring,
        &[Acquire(2), Advance(600), Acquire(1), Advance(400)],
        &[&[Acquire(1)], &[Acquire(2)]],
    );
    check_race(ring, &[Acquire(2), Advance(1_000)], &[&[Acquire(2)], &[Acquire(3)]]);
    let cycles: crate::harness::Scripts =
        &[&[Reserve(2)], &[Reserve(3), Reserve(2), Reserve(3), Reserve(1)]];
    check_held(ring, &[Acquire(2), Advance(1_000)], cycles);
    // The held call's write lands after its entry, one of 32, has been used again.
    static CYCLE: [Op; 66] = {
        let (mut ops, mut index) = ([Acquire(1); 66], 0);
        while index < ops.len() {
            (ops[index], index) = (Advance(400), index + 2);
        }
        ops
    };
    static SCRIPTS: [&[Op]; 2] = [&[Reserve(1)], &CYCLE];
    check_held(ring, &[Acquire(1), Advance(400)], &SCRIPTS);
}

#[test]
fn allowance_never_outlasts_room() {
    let ring = build_direct(SlidingWindow::new(Rate::per_second(8)));
    // The cursor has gone round, so that the window fills in the middle of its range.
    let cases = [
        (&[Acquire(3), Advance(1_000), Acquire(6), Acquire(1)], 1),
        (&[Acquire(3), Advance(1_000), Acquire(7), Acquire(1)], 0),
    ];
    for (setup, room) in cases {
        for outcome in collect_racing(ring, setup, &[&[Acquire(1), Acquire(1)], &[Acquire(1)]]) {
            assert_eq!(
                outcome[..2].concat().iter().filter(|delay| **delay != REFUSED).count(),
                room,
                "{outcome:?}"
            );
        }
    }
    // The last grant of each set-up stores an allowance of one permit, or would if there were room.
    for setup in
        [&[Acquire(6), Acquire(1)][..], &[Acquire(7), Acquire(1)], &[Acquire(1), Acquire(1)]]
    {
        check_race(ring, setup, &[&[Acquire(1)], &[Acquire(1)]]);
        check_race(ring, setup, &[&[Acquire(1)], &[Reserve(6)]]);
        check_held(
            ring,
            setup,
            &[&[Acquire(1)], &[UpTo(8), Advance(1_000), Acquire(7), Acquire(1), Acquire(1)]],
        );
    }
}

#[test]
fn compact_warm_up_word_expands_under_race() {
    let warming = build_direct(create_warming(Rate::per_second(2)));
    let compact = &[Advance(1_000), Acquire(1)];
    check_race(warming, compact, &[&[Reserve(1)], &[Reserve(2)]]);
    check_race(warming, compact, &[&[Refund], &[Reserve(1)]]);
    // The held call's expansion lands after a later period has been expanded.
    let later_period: crate::harness::Scripts =
        &[&[Reserve(1)], &[Advance(60_000), Acquire(1), Reserve(1)]];
    check_held(warming, compact, later_period);
}

fn build_changing<P: under_loom::AdjustablePolicy + From<PerSecond>>() -> impl Build {
    |time| {
        let change = |limiter: &Limiter<P, _>, count: u64| -> u64 {
            limiter.set_policy(PerSecond(count).into());
            0
        };
        Box::new(Fixture(Limiter::with_clock(P::from(PerSecond(2)), time), change))
            as Box<dyn Subject>
    }
}

struct PerSecond(u64);

impl From<PerSecond> for TokenBucket {
    fn from(PerSecond(count): PerSecond) -> Self {
        Self::new(Rate::per_second(count))
    }
}

impl From<PerSecond> for SmoothWarmingUp {
    fn from(PerSecond(count): PerSecond) -> Self {
        create_warming(Rate::per_second(count))
    }
}

impl From<PerSecond> for SlidingWindow {
    fn from(PerSecond(count): PerSecond) -> Self {
        Self::new(Rate::per_second(count))
    }
}

#[test]
fn no_decision_mixes_two_policies() {
    fn check_changes(build: impl Build) {
        PREEMPTION_BOUND.set(Some(4));
        check_race(build, &[], &[&[Reserve(2)], &[Other(1)]]);
        check_race(build, &[Other(4)], &[&[Reserve(2)], &[Other(1)]]);
        check_race(build, &[Acquire(1)], &[&[Refund], &[Other(4)]]);
        check_held(
            build,
            &[Other(4)],
            &[&[Reserve(2)], &[Other(5), Other(10), Other(4), Other(2)]],
        );
        check_held(build, &[Other(4)], &[&[Available], &[Other(1), Other(8)]]);
        check_held(build, &[Other(4)], &[&[Other(1)], &[Acquire(1), Available, Reserve(1)]]);
    }
    check_changes(build_changing::<TokenBucket>());
    check_changes(build_changing::<SmoothWarmingUp>());
    check_changes(build_changing::<SlidingWindow>());
}

#[test]
fn window_refund_in_place_races_decisions() {
    PREEMPTION_BOUND.set(Some(3));
    let ring = build_direct(SlidingWindow::new(Rate::per_second(3)));
    // The refunded grant is not the newest. The first has no earlier entry in its segment.
    for setup in [
        &[Acquire(1), Advance(100), UpTo(1)][..],
        &[UpTo(1), Advance(500), Acquire(1), Advance(600), UpTo(1)],
    ] {
        check_held(ring, setup, &[&[Refund], &[Acquire(1), Available, Reserve(1)]]);
        check_race(ring, setup, &[&[Refund], &[Acquire(2)]]);
    }
    // The held call has sealed a batch, which is written and refunded while the word is restored.
    let setup = &[UpTo(1), Advance(100), Acquire(1), Advance(100)];
    check_held(ring, setup, &[&[Acquire(1)], &[Acquire(1), Refund, Refund]]);
}

#[test]
fn window_migration_races_decisions() {
    PREEMPTION_BOUND.set(Some(3));
    // The grant's batch is sealed in its own tick, so its refund migrates the pool.
    let (ring, setup) = (build_changing::<SlidingWindow>(), &[Acquire(1), Other(3)]);
    check_held(ring, setup, &[&[Refund], &[Acquire(1), Available, Reserve(1)]]);
    check_race(ring, setup, &[&[Refund], &[Acquire(3)]]);
}

#[test]
fn racing_refunds_and_grant_match_sequential_order() {
    let bucket = build_direct(TokenBucket::new(Rate::per_second(1)).with_burst(5));
    PREEMPTION_BOUND.set(Some(3));
    check_race(bucket, &[Acquire(2)], &[&[Refund], &[Acquire(3), Refund], &[Acquire(2)]]);
}

#[test]
fn tuple_errs_only_towards_refusing() {
    let pair = build_direct((
        TokenBucket::new(Rate::per_second(3)),
        SlidingWindow::new(Rate::per_second(2)),
    ));
    let scripts: crate::harness::Scripts = &[&[Acquire(2)], &[Acquire(1)]];
    let outcomes = collect_racing(pair, &[], scripts);
    assert!(outcomes.is_superset(&collect_sequential(pair, &[], scripts)));
    for outcome in outcomes {
        let granted = 2 * u64::from(outcome[0][0] != REFUSED) + u64::from(outcome[1][0] != REFUSED);
        assert!(granted > 0, "{outcome:?}");
        assert_eq!(granted + outcome[2][0], 2, "only grants are charged: {outcome:?}");
    }
}

type Bucket = Rc<Limiter<TokenBucket, ManualClock>>;

/// Runs `model` for each step of a call, on a bucket of 5 that earns 1 a second.
fn for_each_step(model: fn(usize, Bucket, ManualClock)) {
    for step in 0..10 {
        loom::model(move || {
            let clock = ManualClock::new();
            let policy = TokenBucket::new(Rate::per_second(1)).with_burst(5);
            model(step, Rc::new(Limiter::with_clock(policy, clock.clone())), clock);
        });
    }
}

/// The loser of a race reads the clock before it loads the word, which may then be from its future.
#[test]
fn retry_is_not_refused_on_early_timestamp() {
    for_each_step(|step, limiter, clock| {
        let other = limiter.clone();
        let win_race = move || {
            other.try_acquire().unwrap();
            // The retry loads the sequence, the pause and the word.
            loom::hold_again(2, move || {
                clock.advance(Duration::from_secs(60));
                other.try_acquire().unwrap();
            });
        };
        let result = loom::hold_before(step, win_race, || limiter.try_acquire());
        assert!(result.is_none_or(|result| result.is_ok()), "step {step}");
    });
}

/// Another refund and a later grant could bring the word back to the value that a refund has loaded.
#[test]
fn recurring_word_does_not_inflate_refund() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let (clock, policy) =
            (ManualClock::new(), TokenBucket::new(Rate::per_second(1)).with_burst(5));
        let limiter = Rc::new(Limiter::with_clock(policy, clock.clone()));
        let [older, newer] = [2, 3].map(|n| limiter.try_acquire_n(n).unwrap());
        let other = limiter.clone();
        let thread = loom::thread::spawn(move || {
            clock.advance(Duration::from_secs(1));
            other.refund(older);
            clock.advance(Duration::from_secs(2));
            other.try_acquire().unwrap();
            assert!(other.available() <= 4);
        });
        limiter.refund(newer);
        thread.join().unwrap();
        assert!(limiter.available() <= 4);
    });
}

/// Wherever it is held, a refund out of order comes wholly before or after the grants that pass it.
#[test]
fn suspended_refund_is_ordered_with_grants() {
    for_each_step(|step, limiter, clock| {
        let [older, _newer] = [3, 2].map(|n| limiter.try_acquire_n(n).unwrap());
        let other = limiter.clone();
        let racing_calls = move || {
            let _ = other.try_acquire_up_to(5);
            clock.advance(Duration::from_secs(3));
            assert_eq!(other.try_acquire_up_to(5), 3);
        };
        if loom::hold_before(step, racing_calls, || limiter.refund(older)).is_some() {
            let wait = limiter.try_acquire().unwrap_err().retry_after();
            assert_eq!(wait, Some(Duration::from_secs(1)), "step {step}");
        }
    });
}

#[test]
fn racing_first_calls_agree_on_a_static_limiters_identity() {
    let build = |time| {
        let limiter = Limiter::const_with_clock(TokenBucket::new(Rate::per_second(2)), time);
        Box::new(Fixture(limiter, |_: &Limiter<TokenBucket, _>, _: u64| 0u64)) as Box<dyn Subject>
    };
    check_race(build, &[], &[&[Acquire(1), Refund], &[Acquire(1)]]);
}
