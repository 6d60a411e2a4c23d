//! One limiter, called directly.

use std::hint::black_box;
use std::time::Duration;

use arc_swap::ArcSwap;
use atomic_limiter::*;
use governor::RateLimiter;

use benches::harness::{
    Contender, Report, keep_result, measure_latency, time_per_thread, time_shared,
};
use benches::peers::{
    EXHAUSTED_RATE, FAST_BUCKET, MutexBucket, MutexLog, MutexRing, SLOW_BUCKET, UNREACHED_RATE,
    create_deep_bucket, create_governor, to_quota,
};

/// Dependent multiplications that take about 50 ns.
#[inline]
fn simulate_work() {
    thread_local!(static CARRIED: std::cell::Cell<u64> = const { std::cell::Cell::new(3) });
    CARRIED.set(black_box((0..31).fold(CARRIED.get(), |value, _| value.wrapping_mul(value) ^ 5)));
}

fn add_decision_rows(report: &mut Report) {
    let counter = &quanta::Clock::new();
    let cases: [(&str, TokenBucket, bool, &[usize]); 5] = [
        ("Granted at 10⁹/s", FAST_BUCKET, true, &[1, 2, 8]),
        ("Granted at 10⁶/s", create_deep_bucket(1_000_000), true, &[1, 2]),
        ("Granted at 200,000/s", create_deep_bucket(200_000), true, &[1]),
        ("Granted at 1,000/s", SLOW_BUCKET, true, &[1, 2, 8]),
        ("Refused", TokenBucket::new(EXHAUSTED_RATE), false, &[1, 2, 8]),
    ];
    for (label, policy, expected, thread_counts) in cases {
        let (ours, governor, mutex) =
            (&Limiter::new(policy), &create_governor(policy), &MutexBucket::new(policy));
        for &threads in thread_counts {
            let mut contenders = vec![
                time_shared("", threads, expected, || keep_result(ours.try_acquire())),
                time_shared("governor", threads, expected, || keep_result(governor.check())),
                time_shared("mutex", threads, expected, || keep_result(mutex.try_acquire())),
            ];
            if threads == 1 && !expected {
                contenders.push(time_shared("bare quanta read", 1, true, || counter.raw() != 0));
            }
            report.add_row(format!("{label}, {threads} thr."), contenders);
        }
    }
}

/// The rows that differ between a rate with untimed grants and one without.
fn add_rate_rows(report: &mut Report, rate: &str, policy: TokenBucket) {
    let (ours, governor) = (&Limiter::new(policy), &create_governor(policy));
    let working = vec![
        time_shared("", 2, true, || (simulate_work(), keep_result(ours.try_acquire())).1),
        time_shared("governor", 2, true, || (simulate_work(), keep_result(governor.check())).1),
        time_shared("the work alone", 2, true, || (simulate_work(), true).1),
    ];
    report.add_row(format!("Work between calls at {rate}, 2 thr."), working);
    for (label, threads, calls, share, pause) in [
        (format!("p99.9 of a grant at {rate}, 2 thr."), 2, 300_000, 0.999, 0),
        (format!("Median at {rate}, calls 10 ms apart"), 1, 7, 0.5, 10),
    ] {
        let pause = Duration::from_millis(pause);
        let own = move || {
            measure_latency(threads, calls, share, pause, |_| keep_result(ours.try_acquire()))
        };
        let theirs = move || {
            measure_latency(threads, calls, share, pause, |_| keep_result(governor.check()))
        };
        let mut contenders: Vec<Contender<'_>> =
            vec![("", Box::new(own)), ("governor", Box::new(theirs))];
        if !pause.is_zero() {
            let read = |_| (std::hint::black_box(std::time::Instant::now()), true).1;
            let bare = move || measure_latency(threads, calls, share, pause, read);
            contenders.push(("bare OS clock read", Box::new(bare)));
        }
        report.add_row(label, contenders);
    }
    let changed = &Limiter::new(policy.with_burst(2 * policy.get_burst()));
    changed.set_policy(policy);
    let swappable = &ArcSwap::from_pointee(create_governor(policy));
    let contenders = vec![
        time_shared("", 1, true, || keep_result(changed.try_acquire())),
        time_shared("governor in an `ArcSwap`", 1, true, || keep_result(swappable.load().check())),
    ];
    report.add_row(format!("After `set_policy` at {rate}, 1 thr."), contenders);
    let any = &Limiter::new(AnyPolicy::from(policy));
    let contenders = vec![
        time_shared("", 1, true, || keep_result(any.try_acquire())),
        time_shared("its own type", 1, true, || keep_result(ours.try_acquire())),
    ];
    report.add_row(format!("`AnyPolicy` at {rate}, 1 thr."), contenders);
}

pub fn time_bucket(report: &mut Report) {
    report.start_section("Token bucket", "ns");
    add_decision_rows(report);
    add_rate_rows(report, "10⁹/s", FAST_BUCKET);
    add_rate_rows(report, "1,000/s", SLOW_BUCKET);
    let (ours, governor) = (
        &Limiter::new(TokenBucket::new(UNREACHED_RATE)),
        &RateLimiter::direct(to_quota(UNREACHED_RATE)),
    );
    let sharded = &ShardedLimiter::new(TokenBucket::new(UNREACHED_RATE));
    for threads in [1, 2] {
        let contenders = vec![
            time_shared("", threads, true, || keep_result(sharded.try_acquire())),
            time_shared("governor", threads, true, || keep_result(governor.check())),
        ];
        report.add_row(format!("Sharded, {threads} thr."), contenders);
    }
    let contenders = vec![
        time_shared("", 2, true, || (simulate_work(), keep_result(sharded.try_acquire())).1),
        time_shared("governor", 2, true, || (simulate_work(), keep_result(governor.check())).1),
    ];
    report.add_row("Sharded, work between calls, 2 thr.", contenders);
    for threads in [1, 2] {
        let leased = time_per_thread("", threads, true, |_| {
            let mut lease = ours.lease(64);
            move || lease.try_acquire().is_ok()
        });
        report.add_row(
            format!("Lease of 64, {threads} thr."),
            vec![leased, time_shared("governor", threads, true, || keep_result(governor.check()))],
        );
    }
    let creating = vec![
        time_shared("", 1, true, || {
            (black_box(&Limiter::new(TokenBucket::new(black_box(UNREACHED_RATE)))), true).1
        }),
        time_shared("governor", 1, true, || {
            (black_box(&RateLimiter::direct(to_quota(black_box(UNREACHED_RATE)))), true).1
        }),
    ];
    report.add_row("Creating a bucket", creating);
}

pub fn time_window(report: &mut Report) {
    report.start_section("Sliding window", "ns");
    let rate = |count, nanos| Rate::new(count, Duration::from_nanos(nanos));
    let cases: [(Rate, u64, bool, &[usize]); 7] = [
        (rate(6, 1), 1, true, &[1, 2]),
        (rate(1_000, 1_000), 1, true, &[1, 2, 8]),
        (rate(50_000, 100_000), 1, true, &[1, 2, 8]),
        (rate(4_000_000, 10_000_000), 1, true, &[1, 2]),
        (rate(4_000_000, 1_000_000), 20, true, &[1]),
        (Rate::per_hour(1_000), 1, false, &[1, 2, 8]),
        (Rate::per_hour(4_000_000), 100_000, false, &[1]),
    ];
    for (rate, n, expected, thread_counts) in cases {
        let (ours, mutex) = (&Limiter::new(SlidingWindow::new(rate)), &MutexRing::new(rate));
        let log = &MutexLog::new(rate);
        assert!(
            ours.try_acquire_n(rate.count()).is_ok()
                && log.try_acquire_n(rate.count()).is_ok()
                && mutex.try_acquire_n(rate.count() as usize).is_ok()
        );
        // Lets the permits that filled a short window expire.
        std::thread::sleep(Duration::from_millis(20));
        for &threads in thread_counts {
            let mut contenders = if n == 1 {
                vec![
                    time_shared("", threads, expected, || keep_result(ours.try_acquire())),
                    time_shared("mutex", threads, expected, || keep_result(mutex.try_acquire_n(1))),
                ]
            } else {
                vec![
                    time_shared("", threads, expected, move || keep_result(ours.try_acquire_n(n))),
                    time_shared("mutex", threads, expected, move || {
                        keep_result(mutex.try_acquire_n(n as usize))
                    }),
                ]
            };
            contenders.push(time_shared("log", threads, expected, move || {
                keep_result(log.try_acquire_n(n))
            }));
            let outcome = if expected { "granted" } else { "refused" };
            report.add_row(
                format!("Window of {}, {n} {outcome}, {threads} thr.", rate.count()),
                contenders,
            );
        }
    }
    let policy = SlidingWindow::new(rate(50_000, 100_000));
    let (any, typed) = (&Limiter::new(AnyPolicy::from(policy)), &Limiter::new(policy));
    let contenders = vec![
        time_shared("", 1, true, || keep_result(any.try_acquire())),
        time_shared("its own type", 1, true, || keep_result(typed.try_acquire())),
    ];
    report.add_row("`AnyPolicy`, window of 50000, 1 thr.", contenders);
    let changed = &Limiter::new(SlidingWindow::new(EXHAUSTED_RATE));
    changed.set_policy(policy);
    let contenders = vec![
        time_shared("", 1, true, || keep_result(changed.try_acquire())),
        time_shared("a new one", 1, true, || keep_result(typed.try_acquire())),
    ];
    report.add_row("After `set_policy`, window of 50000, 1 thr.", contenders);
    let rate = rate(4_000_000, 400_000);
    let (ours, mutex, pause) =
        (Limiter::new(SlidingWindow::new(rate)), MutexRing::new(rate), Duration::from_micros(600));
    let own = || measure_latency(1, 21, 0.5, pause, |_| keep_result(ours.try_acquire_n(100_000)));
    let theirs =
        || measure_latency(1, 21, 0.5, pause, |_| keep_result(mutex.try_acquire_n(100_000)));
    report.add_row(
        "Window of 4000000, 100000 granted, a tick apart",
        vec![("", Box::new(own)), ("mutex", Box::new(theirs))],
    );
}

pub fn time_fixed_window(report: &mut Report) {
    report.start_section("Fixed window", "ns");
    for (outcome, count, bucket_policy) in
        [("granted", 1 << 40, SLOW_BUCKET), ("refused", 1, TokenBucket::new(EXHAUSTED_RATE))]
    {
        let (daily, expected) = (FixedWindow::new(Rate::per_day(count)), count > 1);
        let (bucket, governor) = (&Limiter::new(bucket_policy), &create_governor(bucket_policy));
        for (zone, policy) in
            [("UTC", daily), ("a time zone", daily.with_time_zone("Europe/Paris"))]
        {
            let ours = &Limiter::new(policy);
            let contenders = vec![
                time_shared("", 1, expected, || keep_result(ours.try_acquire())),
                time_shared("a bucket at a slow rate", 1, expected, || {
                    keep_result(bucket.try_acquire())
                }),
                time_shared("governor", 1, expected, || keep_result(governor.check())),
            ];
            report.add_row(format!("A day in {zone}, {outcome}, 1 thr."), contenders);
        }
    }
}
