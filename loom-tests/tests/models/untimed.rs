//! Buckets that read the clock once for a block of permits.

use std::rc::Rc;
use std::time::Duration;

use under_loom::{Clock, Grant, Limiter, ManualClock, Rate, TokenBucket};

use crate::harness::Op::*;
use crate::harness::{Fixture, ModelClock, PREEMPTION_BOUND, Subject, check_held, check_race};

const BURST: u64 = 4_000;

/// A block has room for three untimed grants.
const POLICY: TokenBucket = TokenBucket::new(Rate::per_second(100_000)).with_burst(BURST);

/// A call that blocks moves the time itself.
#[derive(Clone, Default)]
struct CoarseClock(ManualClock);

impl Clock for CoarseClock {
    fn now_nanos(&self) -> u64 {
        self.0.now_nanos()
    }

    fn get_resolution(&self) -> Duration {
        Duration::from_micros(50)
    }

    fn block_until(&self, deadline: u64) {
        self.0.advance(Duration::from_nanos(deadline.saturating_sub(self.now_nanos())));
    }
}

type Bucket = Limiter<TokenBucket, CoarseClock>;

/// `Other(0)` pauses, and any other number sets that burst.
fn build_bucket(mut time: ModelClock) -> Box<dyn Subject> {
    time.resolution = Duration::from_micros(50);
    let change = |limiter: &Limiter<TokenBucket, _>, burst: u64| -> u64 {
        match burst {
            0 => limiter.pause_grants(Duration::from_secs(1)),
            _ => limiter.set_policy(POLICY.with_burst(burst)),
        }
        0
    };
    Box::new(Fixture(Limiter::with_clock(POLICY, time), change))
}

#[test]
fn untimed_grants_match_sequential_order() {
    // Opening a block, inside one, and at its end.
    check_race(build_bucket, &[], &[&[Acquire(1)], &[Acquire(1)]]);
    check_race(build_bucket, &[Acquire(1)], &[&[Acquire(1)], &[Acquire(2)]]);
    check_race(build_bucket, &[Acquire(1), Acquire(2)], &[&[Acquire(1)], &[Acquire(1)]]);
    check_race(build_bucket, &[Acquire(1)], &[&[Acquire(1)], &[Acquire(BURST - 1)]]);
    check_held(
        build_bucket,
        &[Acquire(1)],
        &[&[Acquire(1)], &[Acquire(2), Acquire(1), Acquire(1)]],
    );
}

#[test]
fn untimed_grant_races_refund_pause_and_change() {
    PREEMPTION_BOUND.set(Some(3));
    check_race(build_bucket, &[Acquire(1), Acquire(1)], &[&[Refund], &[Acquire(1)]]);
    check_race(build_bucket, &[Acquire(1)], &[&[Acquire(1)], &[Other(1)]]);
    check_held(
        build_bucket,
        &[Acquire(1)],
        &[&[Acquire(1)], &[Other(9_000), Acquire(1), Acquire(1)]],
    );
    // The held call opens its block after the pause has begun.
    for step in 0..30 {
        loom::model(move || {
            let limiter = Rc::new(Bucket::with_clock(POLICY, CoarseClock::default()));
            let other = limiter.clone();
            let pause = move || other.pause_grants(Duration::from_secs(1));
            if loom::hold_before(step, pause, || limiter.try_acquire()).is_some() {
                assert!(limiter.try_acquire().is_err(), "step {step}");
            }
        });
    }
}

/// Holds a timed request before each of its steps. Meanwhile `prepare` runs, a second passes, and
/// a permit is granted, without a clock if a block has room. The burst must still cover that permit.
/// With a `gap`, the request takes that many more steps after `prepare`.
fn check_suspended_request(
    grant_count: usize,
    gap: Option<usize>,
    prepare: fn(&Bucket, Option<Grant>),
) {
    for step in 0..40 {
        loom::model(move || {
            let clock = CoarseClock::default();
            let limiter = Rc::new(Bucket::with_clock(POLICY, clock.clone()));
            let last_grant =
                (0..grant_count).fold(None, |last, _| limiter.try_acquire().ok().or(last));
            let (other, time) = (limiter.clone(), clock.clone());
            let racing_calls = move || {
                prepare(&other, last_grant);
                let grant_later = move || {
                    time.0.advance(Duration::from_secs(1));
                    other.try_acquire().unwrap();
                };
                match gap {
                    Some(step_count) => loom::hold_again(step_count, grant_later),
                    None => grant_later(),
                }
            };
            if loom::hold_before(step, racing_calls, || limiter.try_acquire_n(10).unwrap())
                .is_some()
            {
                let permits = 1 + limiter.try_acquire_up_to(BURST);
                let earned_permits = (clock.now_nanos() - 1_000_000_000) / 10_000;
                assert!(permits <= BURST + earned_permits, "step {step}: {permits} permits");
            }
        });
    }
}

#[test]
fn refund_does_not_let_block_word_recur() {
    check_suspended_request(3, None, |limiter, grant| limiter.refund(grant.unwrap()));
}

#[test]
fn retry_times_block_with_new_timestamp() {
    for gap in (0..10).map(Some).chain([None]) {
        check_suspended_request(0, gap, |limiter, _| _ = limiter.try_acquire().unwrap());
    }
}

#[test]
fn racing_untimed_grants_are_all_charged() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let clock = CoarseClock::default();
        let limiter = Rc::new(Bucket::with_clock(POLICY, clock.clone()));
        limiter.try_acquire().unwrap();
        clock.0.advance(Duration::from_secs(1));
        let other = limiter.clone();
        let thread =
            loom::thread::spawn(move || (0..2).for_each(|_| _ = other.try_acquire().unwrap()));
        limiter.try_acquire_n(10).unwrap();
        thread.join().unwrap();
        let permits = 12 + limiter.try_acquire_up_to(BURST);
        assert_eq!(permits, BURST + (clock.now_nanos() - 1_000_000_000) / 10_000);
    });
}
