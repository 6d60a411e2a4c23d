use std::time::Duration;

use atomic_limiter::*;

use crate::support::{create_limiter, millis};

fn replay_trace<'a, P: AdjustablePolicy>(
    rate: i64,
    policy: impl Fn(Rate) -> P,
    steps: impl Iterator<Item = &'a (&'a str, Vec<i64>)>,
) {
    let (per_second, micros) =
        (|count: i64| Rate::per_second(count as u64), |n: i64| Duration::from_micros(n as u64));
    let (limiter, clock) = create_limiter(policy(per_second(rate)));
    // Guava truncates each cost to whole microseconds.
    let mut allowed = micros(0);
    for (verb, numbers) in steps {
        match (*verb, &numbers[..]) {
            ("rate", &[rate]) => limiter.set_policy(policy(per_second(rate))),
            ("idle", &[idle]) => clock.advance(micros(idle)),
            ("take", &[n, timeout, -1]) => {
                assert!(limiter.reserve(n as u64, micros(timeout)).is_err())
            }
            ("take", &[n, timeout, wait]) => {
                let delay = limiter.reserve(n as u64, micros(timeout) + allowed).unwrap().delay();
                assert!(
                    delay.abs_diff(micros(wait)) <= allowed,
                    "{delay:?}, not {wait} µs: {limiter:?}"
                );
                allowed += micros(3);
            }
            _ => return,
        }
    }
}

#[test]
fn waits_match_guava_traces() {
    let parse = |line: &'static str| {
        let (verb, numbers) = line.split_once(' ').unwrap();
        (verb, numbers.split(' ').map(|number| number.parse().unwrap()).collect())
    };
    let steps: Vec<(&str, Vec<i64>)> =
        include_str!("data/guava.txt").lines().skip(1).map(parse).collect();
    assert!(steps.len() > 600);
    for (index, (verb, numbers)) in steps.iter().enumerate() {
        let rest = steps[index + 1..].iter();
        match (*verb, &numbers[..]) {
            ("bursty", &[rate]) => replay_trace(rate, SmoothBursty::new, rest),
            ("warming", &[rate, warm_up, factor]) => {
                let warm_up = Duration::from_micros(warm_up as u64);
                replay_trace(
                    rate,
                    |rate| SmoothWarmingUp::new(rate, warm_up).with_cold_factor(factor as f64),
                    rest,
                );
            }
            _ => {}
        }
    }
}

#[test]
fn tiny_warm_up_still_paces() {
    for warm_up in [0, 999] {
        let (limiter, clock) = create_limiter(SmoothWarmingUp::new(
            Rate::per_second(10),
            Duration::from_nanos(warm_up),
        ));
        clock.advance(millis(5_000));
        assert!(limiter.try_acquire().is_ok());
        assert_eq!(limiter.try_acquire().unwrap_err().retry_after().unwrap().as_millis(), 100);
    }
}

#[test]
fn refused_demand_is_not_idleness() {
    let (limiter, clock) =
        create_limiter(SmoothWarmingUp::new(Rate::per_second(100), millis(5_000)));
    let mut second = || {
        (0..90)
            .filter(|_| (limiter.try_acquire().is_ok(), clock.advance(millis(1_000) / 90)).0)
            .count()
    };
    let granted: Vec<_> = std::iter::repeat_with(&mut second).take(30).collect();
    assert!(granted[0] <= 34 && granted[29] == 90, "{granted:?}");
}

#[test]
fn max_stored_sets_idle_permits() {
    let (limiter, clock) =
        create_limiter(SmoothBursty::new(Rate::per_second(5)).with_max_stored(millis(3_000)));
    assert_eq!(limiter.available(), 1);
    clock.advance(millis(60_000));
    assert_eq!(limiter.available(), 16);
}
