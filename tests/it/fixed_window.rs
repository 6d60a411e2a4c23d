//! Fixed and calendar windows.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use atomic_limiter::{
    AnyPolicy, Clock, FixedWindow, Grant, KeyedLimiter, Limiter, ManualClock, Rate, SlidingWindow,
    TokenBucket,
};

use crate::support::{HEAP, Task, millis, run_tasks};

const HOUR: u64 = 3_600;

fn create_clock(unix_seconds: u64) -> ManualClock {
    ManualClock::with_system_time(UNIX_EPOCH + Duration::from_secs(unix_seconds))
}

/// Drives `$limit` beside a map from each window's index to its permits. Times are milliseconds.
macro_rules! compare_with_reference {
    ($seed:expr, $create_policy:expr, |$policy:ident, $clock:ident| $create:expr, |$owner:ident| $select:expr) => {{
        const PERIOD: u64 = 700;
        let (mut random, mut count) = (fastrand::Rng::with_seed($seed), 5);
        let create_policy =
            |count| $create_policy(FixedWindow::new(Rate::new(count, millis(PERIOD))));
        let (start, mut paused_until) = (random.u64(..2_000_000_000), 0);
        let clock = create_clock(start);
        let ($policy, $clock) = (create_policy(count), clock.clone());
        let $owner = $create;
        let (limit, mut used, mut open) =
            ($select, BTreeMap::<u64, u64>::new(), Vec::<(u64, Grant)>::new());
        for step in 0..400 {
            clock.advance(millis([0, 0, 0, 1, 100, 699, 700][random.usize(..7)]));
            let (now, context) = (
                start * 1_000 + clock.now_nanos() / 1_000_000,
                format!("seed {}, step {step}", $seed),
            );
            used.retain(|index, permits| *index >= now / PERIOD && *permits > 0);
            let (newest, newest_permits) = used
                .last_key_value()
                .map_or((now / PERIOD, 0), |(index, permits)| (*index, *permits));
            let is_open = newest == now / PERIOD && paused_until <= now;
            let reset_at =
                if newest_permits > 0 { (newest + 1) * PERIOD } else { now }.max(paused_until);
            let status = limit.get_status();
            assert_eq!(
                status.remaining,
                if is_open { count.saturating_sub(newest_permits) } else { 0 },
                "{context}"
            );
            assert_eq!(status.reset_after, millis(reset_at - now), "{context}");
            match random.u8(..20) {
                0 => {
                    count = random.u64(1..12);
                    $owner.set_policy(create_policy(count));
                }
                1 => {
                    let duration = random.u64(..2 * PERIOD);
                    limit.pause_grants(millis(duration));
                    paused_until = paused_until.max(now + duration);
                }
                2 => {
                    limit.charge_permits(2);
                    *used.entry(now / PERIOD).or_default() += 2;
                }
                3..=9 if !open.is_empty() => {
                    let (index, grant) = open.swap_remove(random.usize(..open.len()));
                    let (granted, actual) = (grant.get_permits(), [0, 0, 1, 9][random.usize(..4)]);
                    limit.settle_grant(grant, actual);
                    used.entry(index).and_modify(|permits| *permits = *permits + actual - granted);
                }
                _ => {
                    let (permits, max_wait) =
                        (random.u64(1..=count), [0, 0, 3 * PERIOD][random.usize(..3)]);
                    let due = ((newest + u64::from(newest_permits + permits > count)) * PERIOD)
                        .max(now)
                        .max(paused_until);
                    match limit.reserve(permits, millis(max_wait)) {
                        Ok(grant) => {
                            assert!(
                                grant.delay() == millis(due - now) && due - now <= max_wait,
                                "{context}"
                            );
                            *used.entry(due / PERIOD).or_default() += permits;
                            open.push((due / PERIOD, grant));
                        }
                        Err(denied) => assert!(
                            denied.retry_after() == Some(millis(due - now)) && due - now > max_wait,
                            "{context}"
                        ),
                    }
                }
            }
        }
    }};
}

#[test]
fn every_store_agrees_with_reference() {
    let add_loose_members = |policy| {
        let loose = FixedWindow::new(Rate::new(1_000, Duration::from_micros(10)));
        (loose, policy, loose, loose)
    };
    for seed in 0..150 {
        compare_with_reference!(
            seed,
            |policy| policy,
            |policy, clock| Limiter::with_clock(policy, clock),
            |limiter| &limiter
        );
        compare_with_reference!(
            seed,
            AnyPolicy::from,
            |policy, clock| Limiter::with_clock(policy, clock),
            |limiter| &limiter
        );
        compare_with_reference!(
            seed,
            |policy| policy,
            |policy, clock| KeyedLimiter::with_clock(policy, clock),
            |keys| keys.select_key(&0)
        );
        compare_with_reference!(
            seed,
            AnyPolicy::from,
            |policy, clock| KeyedLimiter::with_clock(policy, clock),
            |keys| keys.select_key(&0)
        );
    }
    let clock = create_clock(59);
    let limiter = Limiter::with_clock(
        add_loose_members(FixedWindow::new(Rate::per_minute(5))),
        clock.clone(),
    );
    let [early, late] = [2, 3].map(|permits| limiter.try_acquire_n(permits).unwrap());
    limiter.refund(early);
    assert_eq!(limiter.available(), 2);
    clock.advance(millis(1_000));
    limiter.try_acquire_n(4).unwrap();
    limiter.refund(late);
    assert_eq!(limiter.available(), 1);
}

#[test]
fn waiters_are_served_at_boundary_in_order() {
    let clock = create_clock(50);
    let limiter = Limiter::with_clock(FixedWindow::new(Rate::per_minute(3)), clock.clone());
    let mut tasks: Vec<_> = (0..8).map(|_| Task::spawn_task(limiter.acquire(1))).collect();
    for (elapsed, expected) in [(9_999, 3), (1, 6), (59_999, 6), (1, 8)] {
        clock.advance(millis(elapsed));
        assert_eq!(run_tasks(&mut tasks), expected);
        assert!(tasks[..expected].iter().all(|task| task.result.is_some()));
    }
    assert_eq!(limiter.available(), 1);
}

#[test]
fn change_of_period_or_algorithm_creates_no_permits() {
    let (clock, rate) = (create_clock(10 * HOUR + 30), Rate::per_hour(10));
    let create_fixed = |rate| AnyPolicy::from(FixedWindow::new(rate));
    let policies = [
        create_fixed(rate),
        create_fixed(Rate::per_day(10)),
        TokenBucket::new(rate).into(),
        SlidingWindow::new(rate).into(),
    ];
    for (first, second) in
        policies.iter().flat_map(|first| policies.iter().map(move |second| (*first, *second)))
    {
        let (limiter, keys) = (
            Limiter::with_clock(first, clock.clone()),
            KeyedLimiter::with_clock(first, clock.clone()),
        );
        assert!(limiter.try_acquire_n(7).is_ok() && keys.try_acquire_n(&0, 7).is_ok());
        limiter.set_policy(second);
        keys.set_policy(second);
        assert_eq!(
            (limiter.available(), keys.available(&0), keys.available(&1)),
            (3, 3, 10),
            "{first:?} to {second:?}"
        );
    }
}

#[test]
fn key_takes_memory_of_bucket() {
    let measure_bytes = |policy: AnyPolicy| {
        let (before, keys) = (HEAP.get().1, KeyedLimiter::with_clock(policy, ManualClock::new()));
        (0..20_000u64).for_each(|key| assert!(keys.try_acquire(&key).is_ok()));
        HEAP.get().1 - before
    };
    let rate = Rate::per_day(5);
    assert!(
        measure_bytes(FixedWindow::new(rate).into())
            < measure_bytes(TokenBucket::new(rate).into()) * 11 / 10
    );
}

#[test]
fn default_clock_follows_system_time() {
    let read_remainder = || HOUR - UNIX_EPOCH.elapsed().unwrap().as_secs() % HOUR;
    let (before, limiter) = (read_remainder(), Limiter::new(FixedWindow::new(Rate::per_hour(1))));
    let wait = std::iter::repeat_with(|| limiter.try_acquire())
        .find_map(Result::err)
        .unwrap()
        .retry_after()
        .unwrap();
    let after = read_remainder();
    assert!(after > before || (after - 1..=before).contains(&wait.as_secs()), "{wait:?}");
}

#[test]
fn limits_are_errors() {
    assert!(FixedWindow::try_new(Rate::per_second(500_000_000)).is_ok());
    for rate in [Rate::per_second(2_000_000_000), Rate::new(1, Duration::from_nanos(1))] {
        assert!(FixedWindow::try_new(rate).unwrap_err().to_string().contains("too fast"));
    }
    assert!(
        FixedWindow::try_per_month(1_000_000_000_000_000).is_ok()
            && FixedWindow::try_per_month(0).is_err()
    );
    let unknown = FixedWindow::per_month(1).try_with_time_zone("Europe/Atlantis").unwrap_err();
    assert!(unknown.to_string().contains("Europe/Atlantis"));
    assert!(FixedWindow::new(Rate::per_hour(1)).try_with_time_zone("UTC").is_err());
}

#[test]
fn calendar_windows_have_their_true_lengths() {
    let [daily, weekly] =
        [1, 7].map(|days| FixedWindow::new(Rate::new(2, Duration::from_secs(days * 24 * HOUR))));
    let monthly = FixedWindow::per_month(2);
    // Each start is in Unix seconds, and each length in minutes.
    let cases: [(FixedWindow, &str, u64, &[u64]); 9] = [
        (daily, "America/New_York", 1_772_859_600, &[1_440, 1_380, 1_440]),
        (daily, " america/new york ", 1_793_419_200, &[1_440, 1_500, 1_440]),
        // Midnight is skipped on 2018-11-04, and repeated on 2024-11-03.
        (daily, "America/Sao_Paulo", 1_541_214_000, &[1_440, 1_380, 1_440]),
        (daily, "America/Havana", 1_730_520_000, &[1_440, 1_500, 1_440]),
        (daily, "Australia/Lord_Howe", 1_728_048_600, &[1_440, 1_410, 1_440]),
        // There was no 2011-12-30.
        (daily, "Pacific/Apia", 1_325_152_800, &[1_440, 1_440, 1_440]),
        (weekly, "Europe/Paris", 1_774_220_400, &[10_020, 10_080]),
        (monthly, "UTC", 1_830_297_600, &[44_640, 41_760, 44_640, 43_200]),
        (monthly, "America/Los_Angeles", 28_800, &[44_640, 40_320]),
    ];
    for (policy, zone, start, lengths) in cases {
        let clock = create_clock(start - 1);
        let limiter = Limiter::with_clock(policy.with_time_zone(zone), clock.clone());
        for length in [1]
            .into_iter()
            .chain(lengths.iter().map(|minutes| minutes * 60))
            .map(Duration::from_secs)
        {
            assert_eq!(
                (limiter.try_acquire_up_to(9), limiter.get_status().reset_after),
                (2, length),
                "{zone}"
            );
            clock.advance(length - Duration::from_nanos(1));
            assert_eq!(
                limiter.try_acquire().unwrap_err().retry_after(),
                Some(Duration::from_nanos(1)),
                "{zone}"
            );
            clock.advance(Duration::from_nanos(1));
        }
    }
}

#[test]
fn settings_round_trip_through_serde() {
    let paris = FixedWindow::per_month(1_000).with_time_zone("Europe/Paris");
    for (text, expected) in [
        ("policy = 'Fixed Window'\nrate = '5/min'", FixedWindow::new(Rate::per_minute(5))),
        ("rate = '1000000000000000/month'", FixedWindow::per_month(1_000_000_000_000_000)),
        ("rate = '1k per Month '", FixedWindow::per_month(1_000)),
        ("rate = '1000/1mo'\ntime_zone = 'europe/paris'", paris),
    ] {
        assert_eq!(toml::from_str::<AnyPolicy>(text).unwrap(), expected.into());
        assert_eq!(
            toml::from_str::<AnyPolicy>(&toml::to_string(&AnyPolicy::from(expected)).unwrap())
                .unwrap(),
            expected.into()
        );
        assert_eq!(
            toml::from_str::<FixedWindow>(&toml::to_string(&expected).unwrap()).unwrap(),
            expected
        );
    }
    for (text, cause) in [
        ("policy = 'sliding-window'\nrate = '5/month'", "months differ"),
        ("rate = '5/3 months'", "months differ"),
        ("rate = '5/day'\ntime_zone = 'UTC'", "no such setting"),
        ("rate = '5/month'\ntime_zone = 'Paris'", "\"Paris\""),
    ] {
        let error = toml::from_str::<AnyPolicy>(text).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
