//! Policies that are chosen at run time.

use std::time::Duration;

use atomic_limiter::*;

use crate::support::{create_limiter, millis};

fn list_policies(rate: Rate) -> [AnyPolicy; 5] {
    [
        TokenBucket::new(rate).into(),
        SlidingWindow::new(rate).into(),
        LeakyBucket::new(rate).into(),
        SmoothBursty::new(rate).with_max_stored(rate.period()).into(),
        SmoothWarmingUp::new(rate, rate.period()).into(),
    ]
}

#[test]
fn decisions_equal_those_of_own_type() {
    fn check_policy<P: Policy + Into<AnyPolicy>>(policy: P) {
        let (typed, clock) = create_limiter(policy);
        let any = Limiter::with_clock(policy.into(), clock.clone());
        assert_eq!(format!("{:?}", any.get_policy()), format!("{policy:?}"));
        let (mut random, mut grants) = (fastrand::Rng::with_seed(1), Vec::new());
        for _ in 0..2_000 {
            clock.advance(millis(random.u64(..400)));
            let (permits, max_wait) = (random.u64(..6), millis(random.u64(..2) * 700));
            let (expected, actual) =
                (typed.reserve(permits, max_wait), any.reserve(permits, max_wait));
            assert_eq!(format!("{actual:?}"), format!("{expected:?}"), "{policy:?}");
            grants.extend(expected.ok().zip(actual.ok()));
            if random.bool() && !grants.is_empty() {
                let (expected, actual) =
                    grants.remove(grants.len() - 1 - random.usize(..grants.len().min(3)));
                let actual_permits = random.u64(..5);
                typed.settle_grant(expected, actual_permits);
                any.settle_grant(actual, actual_permits);
            }
            assert_eq!(any.get_status(), typed.get_status(), "{policy:?}");
        }
    }
    let rate = Rate::per_second(10);
    check_policy(TokenBucket::new(rate));
    check_policy(SlidingWindow::new(rate));
    check_policy(LeakyBucket::new(rate).with_queue(4));
    check_policy(SmoothBursty::new(rate));
    check_policy(SmoothWarmingUp::new(rate, millis(2_000)));
}

/// What the tests below need of a limiter, and of a key under each way to change its policy.
struct Subject {
    set_policy: Box<dyn Fn(AnyPolicy)>,
    limiter: Box<dyn SyncRateLimiter>,
    get_status: Box<dyn Fn() -> Status>,
    settle_grant: Box<dyn Fn(Grant, u64)>,
}

fn create_subjects(policy: AnyPolicy, clock: &ManualClock) -> Vec<Subject> {
    macro_rules! create_subject {
        ($limiter:ident, $changed:ident) => {
            Subject {
                set_policy: Box::new(move |policy| $changed.set_policy(policy)),
                limiter: Box::new($limiter),
                get_status: Box::new(move || $limiter.get_status()),
                settle_grant: Box::new(move |grant, permits| $limiter.settle_grant(grant, permits)),
            }
        };
    }
    let direct = &*Box::leak(Box::new(Limiter::with_clock(policy, clock.clone())));
    #[cfg(feature = "keyed")]
    let keyed_subjects = {
        let [tables, others] = [(); 2]
            .map(|()| &*Box::leak(Box::new(KeyedLimiter::with_clock(policy, clock.clone()))));
        let (key, pinned_key) = (tables.select_key(&1), others.select_key(&1));
        [create_subject!(key, tables), create_subject!(pinned_key, pinned_key)]
    };
    #[cfg(not(feature = "keyed"))]
    let keyed_subjects = [];
    [create_subject!(direct, direct)].into_iter().chain(keyed_subjects).collect()
}

#[test]
fn changing_kind_keeps_permits_left_and_creates_none() {
    let policies = [3, 10, 200].map(|count| list_policies(Rate::per_minute(count)));
    for seed in 0..150 {
        let (mut random, clock) = (fastrand::Rng::with_seed(seed), ManualClock::new());
        let mut kind = random.usize(..5);
        for subject in create_subjects(policies[1][kind], &clock) {
            (subject.set_policy)(policies[1][kind]);
            for _ in 0..12 {
                clock.advance(millis(random.u64(..2) * random.u64(..40_000)));
                // One grant at least, since a key that has recovered starts afresh.
                (0..random.u64(1..12)).for_each(|_| _ = try_acquire_all([(&subject.limiter, 1)]));
                let before = (subject.get_status)();
                kind = (kind + random.usize(1..5)) % 5;
                let policy = policies[random.usize(..3)][kind];
                (subject.set_policy)(policy);
                let after = (subject.get_status)();
                let expected = before.remaining.min(after.limit);
                assert_eq!(after.remaining, expected, "seed {seed}: {before:?} under {policy:?}");
            }
        }
    }
}

#[test]
fn converted_window_expires_used_permits_last() {
    let (limiter, clock) = create_limiter(AnyPolicy::from(TokenBucket::new(Rate::per_minute(10))));
    limiter.try_acquire_n(6).unwrap();
    limiter.set_policy(SlidingWindow::new(Rate::per_minute(60)).into());
    let available_counts = [0, 10_000, 40_000, 9_999, 1].map(|step| {
        clock.advance(millis(step));
        limiter.available()
    });
    assert_eq!(available_counts, [4, 14, 54, 54, 60]);
}

#[test]
fn window_with_reservation_keeps_permits_left() {
    let [token, window, ..] = list_policies(Rate::per_hour(10));
    let (limiter, _) = create_limiter(window);
    let grant = limiter.try_acquire_n(10).unwrap();
    limiter.reserve(1, Duration::MAX).unwrap();
    limiter.refund(grant);
    limiter.set_policy(token);
    assert_eq!(limiter.available(), 9);
}

#[test]
fn debt_keeps_its_due_time_across_kinds() {
    let policies = list_policies(Rate::per_second(10));
    for (previous, next) in
        policies.into_iter().flat_map(|previous| policies.map(|next| (previous, next)))
    {
        let clock = ManualClock::new();
        for subject in create_subjects(previous, &clock) {
            let [grant] = try_acquire_all([(&subject.limiter, 1)]).unwrap();
            (subject.settle_grant)(grant, 1_000);
            (subject.set_policy)(next);
            let wait = try_acquire_all([(&subject.limiter, 1)]).unwrap_err().retry_after().unwrap();
            assert!((98..=101).contains(&wait.as_secs()), "{wait:?} from {previous:?} to {next:?}");
        }
    }
}

#[test]
fn grant_of_other_kind_is_not_refunded_but_its_overrun_is_charged() {
    let [token, window, ..] = list_policies(Rate::per_hour(10));
    for policies in [[token, window, window], [window, token, token], [token, window, token]] {
        for subject in create_subjects(policies[0], &ManualClock::new()) {
            let [first, second] =
                try_acquire_all([(&subject.limiter, 3), (&subject.limiter, 2)]).unwrap();
            policies.into_iter().for_each(&subject.set_policy);
            (subject.settle_grant)(first, 0);
            (subject.settle_grant)(second, 3);
            assert_eq!((subject.get_status)().remaining, 4, "{policies:?}");
            let [third] = try_acquire_all([(&subject.limiter, 4)]).unwrap();
            (subject.settle_grant)(third, 1);
            assert_eq!((subject.get_status)().remaining, 3, "{policies:?}");
        }
    }
}

#[cfg(feature = "keyed")]
#[test]
fn default_that_becomes_window_stays_within_budget() {
    let [token, window, ..] = list_policies(Rate::per_hour(100));
    let heap_bytes = crate::support::HEAP.get().1;
    let limiter = KeyedLimiter::with_clock(token, ManualClock::new()).with_max_bytes(1 << 20);
    (0..10_000u64).for_each(|key| _ = limiter.try_acquire_n(&key, 40).unwrap());
    limiter.set_policy(window);
    assert!(crate::support::HEAP.get().1 - heap_bytes < 1_200_000);
    assert!((0..10_000).all(|key| limiter.available(&key) <= 60));
}

#[cfg(feature = "serde")]
#[test]
fn serde_reads_kind_from_policy_field() {
    let rate = Rate::per_minute(60);
    for policy in
        list_policies(rate).into_iter().chain([LeakyBucket::new(rate).with_queue(3).into()])
    {
        assert_eq!(toml::from_str(&toml::to_string(&policy).unwrap()), Ok(policy));
    }
    let read = |text: &str| toml::from_str::<AnyPolicy>(text);
    assert_eq!(read("rate = '60/min'\nburst = 5"), Ok(TokenBucket::new(rate).with_burst(5).into()));
    for name in ["sliding-window", "SlidingWindow", " Sliding_window ", "sliding window"] {
        assert_eq!(
            read(&format!("policy = '{name}'\nrate = '60/min'")),
            Ok(SlidingWindow::new(rate).into())
        );
    }
    let warming = SmoothWarmingUp::new(rate, Duration::from_secs(4));
    assert_eq!(
        read("rate = '60/min'\npolicy = 'smooth-warming-up'\nwarm_up = '4s'"),
        Ok(warming.into())
    );
    for (text, expected) in [
        (
            "policy = 'window'\nrate = '1/s'",
            "`policy`: \"window\" is none of token-bucket, sliding-window",
        ),
        ("policy = 'sliding-window'\nrate = '1/s'\nburst = 2", "`burst`: a sliding-window has no"),
        ("policy = 'smooth-warming-up'\nrate = '1/s'", "`warm_up`"),
        ("policy = 3\nrate = '1/s'", "`policy`"),
        ("rate = '1/s'\nbrust = 2", "`brust`"),
        ("policy = 'token-bucket'", "`rate`"),
    ] {
        let error = read(text).unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
}

#[cfg(feature = "serde")]
#[test]
fn status_round_trips_through_serde() {
    let status = Status { limit: 10, remaining: 3, reset_after: millis(1_500) };
    assert_eq!(toml::from_str(&toml::to_string(&status).unwrap()), Ok(status));
}

#[test]
fn alternating_fixed_window_and_pacer_creates_no_permits() {
    let rate = Rate::per_second(10);
    let policies: [AnyPolicy; 2] = [FixedWindow::new(rate).into(), LeakyBucket::new(rate).into()];
    let (limiter, clock) = create_limiter(policies[0]);
    let is_granted = |step: &usize| {
        clock.advance(millis(2));
        limiter.set_policy(policies[step % 2]);
        limiter.try_acquire().is_ok()
    };
    assert!((0..499).filter(is_granted).count() <= 20);
}
