use under_loom::{FixedWindow, KeyedLimiter, Limiter, Policy, Rate, SlidingWindow, TokenBucket};

use crate::harness::Op::*;
use crate::harness::{Build, Fixture, ModelClock, PREEMPTION_BOUND, Subject, check_race};

const RATE: Rate = Rate::per_second(3);

/// `Other(0)` returns what a snapshot has left. `Other(n)` restores one with `n` permits used.
fn build_saving<P: Policy>(policy: P) -> impl Build {
    move |time: ModelClock| {
        let (limiter, create_other) = (Limiter::with_clock(policy, time.clone()), move || {
            Limiter::with_clock(policy, time.clone())
        });
        Box::new(Fixture(limiter, move |limiter: &Limiter<P, _>, permits: u64| {
            let other = create_other();
            let (source, target) = if permits == 0 { (limiter, &other) } else { (&other, limiter) };
            other.try_acquire_n(permits).unwrap();
            target.restore_snapshot(source.create_snapshot()).unwrap();
            other.available()
        })) as Box<dyn Subject>
    }
}

#[test]
fn restore_loses_no_racing_grant() {
    fn check_policy<P: Policy>(policy: P) {
        PREEMPTION_BOUND.set(Some(3));
        check_race(build_saving(policy), &[Acquire(1)], &[&[Other(1)], &[Acquire(2)]]);
        check_race(build_saving(policy), &[Acquire(1)], &[&[Other(0)], &[Acquire(1)]]);
        let build_keyed = move |time: ModelClock| {
            let [keys, other] = [(); 2].map(|()| KeyedLimiter::with_clock(policy, time.clone()));
            other.try_acquire(&0).unwrap();
            let snapshot = other.create_snapshot();
            let restore = move |keys: &KeyedLimiter<u64, P, _>, _: u64| {
                u64::from(keys.restore_snapshot(snapshot.clone()).is_ok())
            };
            Box::new(Fixture(keys, restore)) as Box<dyn Subject>
        };
        check_race(build_keyed, &[Acquire(1)], &[&[Other(1)], &[Acquire(2)]]);
    }
    check_policy(TokenBucket::new(RATE));
    check_policy(FixedWindow::new(RATE));
    check_policy(SlidingWindow::new(RATE));
}

/// The held copy resumes after its first entry, one of 32, has been used again.
#[test]
fn window_copy_drops_overwritten_batches() {
    for step in 0.. {
        let is_held = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
        let sink = is_held.clone();
        let mut model = loom::model::Builder::new();
        model.max_branches = 50_000;
        model.check(move || {
            let clock = under_loom::ManualClock::new();
            let [limiter, restored] = [(); 2].map(|()| {
                std::rc::Rc::new(Limiter::with_clock(SlidingWindow::new(RATE), clock.clone()))
            });
            let writer = limiter.clone();
            let grant_permits = move |request_count| {
                for _ in 0..request_count {
                    clock.advance(std::time::Duration::from_millis(600));
                    writer.try_acquire().unwrap();
                }
            };
            grant_permits(3);
            if let Some(snapshot) =
                loom::hold_before(step, move || grant_permits(31), || limiter.create_snapshot())
            {
                sink.store(true, std::sync::atomic::Ordering::Relaxed);
                restored.restore_snapshot(snapshot).unwrap();
                // It has the state from before the writer's grants, which has expired, or from after.
                assert!([3, 1].contains(&restored.available()), "step {step}");
            }
        });
        if !is_held.load(std::sync::atomic::Ordering::Relaxed) {
            return assert!(step > 0, "the call took no step");
        }
    }
}
