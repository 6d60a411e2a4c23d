//! Buckets that read the clock once for a block of permits.

use std::time::Duration;

use atomic_limiter::*;

use crate::reference::bucket::check_bucket_history;
use crate::reference::coarse_clock::CoarseClock;
use crate::reference::operations::Choices;
use crate::support::{Task, millis, run_tasks};

const FAST: TokenBucket = TokenBucket::new(Rate::per_second(1_000_000));

/// A limiter that has made a few untimed grants, and has room for more.
fn open_block<P: Policy>(policy: P) -> (Limiter<P, CoarseClock>, CoarseClock) {
    let clock = CoarseClock::new();
    let limiter = Limiter::with_clock(policy, clock.clone());
    clock.manual.advance(millis(1_000));
    limiter.try_acquire().unwrap();
    clock.take_read_count();
    (0..9).for_each(|_| _ = limiter.try_acquire().unwrap());
    assert_eq!(clock.take_read_count(), 0, "{policy:?}");
    (limiter, clock)
}

#[test]
fn bucket_history_matches_exact_bucket() {
    let seed_count = std::env::var("SEED_COUNT").map_or(2_000, |text| text.parse().unwrap());
    for seed in 0..seed_count {
        let mut random = fastrand::Rng::with_seed(seed);
        let bytes: Vec<u8> = (0..1_500).map(|_| random.u8(..)).collect();
        let result = std::panic::catch_unwind(|| check_bucket_history(&mut Choices(&bytes)));
        assert!(result.is_ok(), "seed {seed}");
    }
}

#[test]
fn clock_is_read_once_for_each_block() {
    fn count_reads(policy: impl Policy, clock: CoarseClock) -> u64 {
        let limiter = Limiter::with_clock(policy, clock.clone());
        clock.manual.advance(millis(1_000));
        clock.take_read_count();
        (0..2_000).for_each(|_| _ = limiter.try_acquire().unwrap());
        clock.take_read_count()
    }
    let at_rate = |count| TokenBucket::new(Rate::per_second(count));
    assert_eq!(count_reads(FAST, CoarseClock::new()), 40);
    assert_eq!(count_reads(SmoothBursty::new(FAST.get_rate()), CoarseClock::new()), 40);
    assert_eq!(count_reads(FAST.with_burst(10_000), CoarseClock::new()), 200);
    assert_eq!(count_reads(at_rate(10_000_000_000), CoarseClock::new()), 1);
    assert_eq!(count_reads(FAST.with_burst(3_000), CoarseClock::new()), 2_000);
    assert_eq!(count_reads(at_rate(1_000).with_burst(1 << 30), CoarseClock::new()), 2_000);
    assert_eq!(count_reads(FAST, CoarseClock::default()), 2_000);
}

#[test]
fn long_run_rate_is_exact() {
    for count in [1_000_000, 1_234_567] {
        let (limiter, clock) =
            open_block(TokenBucket::new(Rate::per_second(count)).with_burst(20_000));
        let drain = || (0..).take_while(|_| limiter.try_acquire().is_ok()).count() as u64;
        assert_eq!(drain(), 19_990);
        let earned_count: u64 =
            (0..100).map(|_| (clock.manual.advance(millis(10)), drain()).1).sum();
        assert_eq!(earned_count, count);
    }
}

#[test]
fn whole_burst_passes_after_idle_time() {
    type Coarse = Limiter<TokenBucket, CoarseClock>;
    let requests: [fn(&Coarse) -> u64; 5] = [
        |limiter| {
            limiter
                .try_acquire_n(1_000_000)
                .inspect(|grant| assert!(grant.delay().is_zero()))
                .unwrap()
                .get_permits()
        },
        |limiter| limiter.try_acquire_up_to(u64::MAX),
        |limiter| try_acquire_all([(limiter, 1_000_000)]).unwrap()[0].get_permits(),
        |limiter| {
            limiter.acquire_blocking_timeout(1_000_000, Duration::ZERO).unwrap().get_permits()
        },
        |limiter| {
            limiter.set_policy(TokenBucket::new(Rate::per_day(1_000_000)));
            limiter.try_acquire_up_to(u64::MAX)
        },
    ];
    for (index, request) in requests.into_iter().enumerate() {
        let (limiter, clock) = open_block(FAST);
        clock.manual.advance(millis(5_000));
        assert_eq!(
            (limiter.available(), request(&limiter)),
            (1_000_000, 1_000_000),
            "request {index}"
        );
        // The nine untimed grants could have been made just now.
        assert_eq!(clock.now_nanos(), 6_000_009_000, "request {index}");
        assert!(limiter.try_acquire().is_err(), "request {index}");
    }
}

#[test]
fn whole_burst_passes_on_default_clock() {
    static LIMITER: Limiter<TokenBucket> = Limiter::const_new(FAST.with_burst(20_000));
    for _ in 0..3 {
        (0..10).for_each(|_| _ = LIMITER.try_acquire().unwrap());
        while LIMITER.available() < 20_000 {
            std::thread::sleep(millis(1));
        }
        assert_eq!(LIMITER.try_acquire_n(20_000).unwrap().delay(), Duration::ZERO);
        std::thread::sleep(LIMITER.get_status().reset_after);
    }
}

#[test]
fn pause_and_new_policy_apply_to_next_call() {
    let (limiter, clock) = open_block(FAST);
    limiter.pause_grants(millis(30));
    assert_eq!(limiter.try_acquire().unwrap_err().retry_after(), Some(millis(30)));
    assert!(try_acquire_all([(&limiter, 1)]).is_err());
    clock.manual.advance(millis(30));
    clock.take_read_count();
    (0..10).for_each(|_| _ = limiter.try_acquire().unwrap());
    assert_eq!(clock.take_read_count(), 1, "blocks resume after the pause");

    limiter.set_policy(TokenBucket::new(Rate::per_hour(1)));
    assert_eq!([(); 2].map(|()| limiter.try_acquire().is_ok()), [true, false]);
}

#[test]
fn untimed_grants_settle() {
    let (limiter, _) = open_block(FAST);
    let [older, newer] = [5, 7].map(|permits| limiter.try_acquire_n(permits).unwrap());
    assert_eq!(limiter.available(), 999_978);
    limiter.refund(older);
    limiter.settle_grant(newer, 2);
    assert_eq!(limiter.available(), 999_988);

    let (limiter, _) = open_block(FAST);
    let grant = limiter.try_acquire_n(5).unwrap();
    limiter.set_policy(TokenBucket::new(Rate::per_day(1_000_000)));
    limiter.refund(grant);
    assert_eq!(limiter.available(), 999_990);
}

#[test]
fn joint_waiter_charges_open_block_when_due() {
    let (fast, clock) = open_block(FAST);
    let slow = Limiter::with_clock(LeakyBucket::new(Rate::per_second(1)), clock.clone());
    slow.try_acquire().unwrap();
    assert!(try_acquire_all([(&fast, 1), (&slow, 1)]).is_err());
    assert_eq!(fast.available(), 999_990);
    let waiting = async { acquire_all([(&fast, 1), (&slow, 1)]).await.map(|[grant, _]| grant) };
    let mut tasks = [Task::spawn_task(waiting)];
    assert_eq!(run_tasks(&mut tasks), 0);
    clock.manual.advance(millis(1_000));
    assert_eq!(run_tasks(&mut tasks), 1);
}

/// Each thread's grants lie between its two timestamps, so the span from the first to the last bounds them.
#[test]
fn threads_keep_ceiling_on_default_clock() {
    let limiter = Limiter::new(FAST.with_burst(50_000));
    let started_at = DefaultClock.now_nanos();
    let run_thread = || {
        let keeps_grant = |index: &u64| match limiter.try_acquire() {
            Ok(grant) if index.is_multiple_of(997) => (limiter.refund(grant), false).1,
            result => result.is_ok(),
        };
        (0..100_000).filter(keeps_grant).count() as u64
    };
    let grant_count: u64 = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(run_thread)).map(|thread| thread.join().unwrap()).iter().sum()
    });
    let earned_count = (DefaultClock.now_nanos() - started_at) / 1_000 + 1;
    assert!((49_000..=50_000 + earned_count).contains(&grant_count), "{grant_count}");
}
