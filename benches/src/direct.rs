//! One limiter, called directly.

use std::hint::black_box;
use std::time::Duration;

use atomic_limiter::*;
use governor::RateLimiter;

use benches::harness::{
    Contender, Report, keep_result, measure_latency, time_per_thread, time_shared,
};
use benches::peers::{EXHAUSTED_RATE, MutexBucket, MutexRing, UNREACHED_RATE, to_quota};

/// Dependent multiplications that take about 50 ns.
#[inline]
fn simulate_work() {
    thread_local!(static CARRIED: std::cell::Cell<u64> = const { std::cell::Cell::new(3) });
    CARRIED.set(black_box((0..31).fold(CARRIED.get(), |value, _| value.wrapping_mul(value) ^ 5)));
}

pub fn time_bucket(report: &mut Report) {
    report.start_section("Token bucket", "ns");
    let counter = &quanta::Clock::new();
    for (outcome, rate, expected) in
        [("granted", UNREACHED_RATE, true), ("refused", EXHAUSTED_RATE, false)]
    {
        let (ours, governor) =
            (&Limiter::new(TokenBucket::new(rate)), &RateLimiter::direct(to_quota(rate)));
        let mutex = &MutexBucket::new(rate);
        for threads in [1, 2, 8] {
            let mut contenders = vec![
                time_shared("", threads, expected, || keep_result(ours.try_acquire())),
                time_shared("governor", threads, expected, || keep_result(governor.check())),
                time_shared("mutex", threads, expected, || keep_result(mutex.try_acquire())),
            ];
            contenders.extend(
                (threads == 1)
                    .then(|| time_shared("bare quanta read", 1, true, || counter.raw() != 0)),
            );
            report.add_row(format!("Bucket {outcome}, {threads} thr."), contenders);
        }
    }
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
    let working = vec![
        time_shared("", 2, true, || (simulate_work(), keep_result(ours.try_acquire())).1),
        time_shared("governor", 2, true, || (simulate_work(), keep_result(governor.check())).1),
        time_shared("the work alone", 2, true, || (simulate_work(), true).1),
    ];
    report.add_row("Work between calls, 2 thr.", working);
    for (label, threads, calls, share, pause) in [
        ("p99.9 of a grant, 2 thr.", 2, 300_000, 0.999, 0),
        ("Median, calls 10 ms apart", 1, 7, 0.5, 10),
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
    let changed = &Limiter::new(TokenBucket::new(EXHAUSTED_RATE));
    changed.set_policy(TokenBucket::new(UNREACHED_RATE));
    for threads in [1, 2] {
        let contenders = vec![
            time_shared("", threads, true, || keep_result(changed.try_acquire())),
            time_shared("before it", threads, true, || keep_result(ours.try_acquire())),
        ];
        report.add_row(format!("After `set_policy`, {threads} thr."), contenders);
    }
}

pub fn time_window(report: &mut Report) {
    report.start_section("Sliding window", "ns");
    let rate = |count, nanos| Rate::new(count, Duration::from_nanos(nanos));
    let cases: [(Rate, u64, bool, &[usize]); 7] = [
        (rate(6, 1), 1, true, &[1, 2]),
        (rate(1_000, 1_000), 1, true, &[1, 2, 8]),
        (rate(50_000, 100_000), 1, true, &[1, 2, 8]),
        (rate(4_000_000, 10_000_000), 1, true, &[1, 2]),
        (rate(4_000_000, 1_000_000), 30, true, &[1]),
        (Rate::per_hour(1_000), 1, false, &[1, 2, 8]),
        (Rate::per_hour(4_000_000), 100_000, false, &[1]),
    ];
    for (rate, n, expected, thread_counts) in cases {
        let (ours, mutex) = (&Limiter::new(SlidingWindow::new(rate)), &MutexRing::new(rate));
        assert!(
            ours.try_acquire_n(rate.count()).is_ok()
                && mutex.try_acquire_n(rate.count() as usize).is_ok()
        );
        // Lets the permits that filled a short window expire.
        std::thread::sleep(Duration::from_millis(20));
        for &threads in thread_counts {
            let contenders = if n == 1 {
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
            let outcome = if expected { "granted" } else { "refused" };
            report.add_row(
                format!("Window of {}, {n} {outcome}, {threads} thr.", rate.count()),
                contenders,
            );
        }
    }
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
