//! Per-key limits.

use std::collections::VecDeque;
use std::hash::Hash;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use atomic_limiter::{
    Clock, DefaultClock, KeyedLimiter, Limiter, ManualClock, Rate, SlidingWindow, TokenBucket,
};
use dashmap::DashMap;
use governor::RateLimiter;

use benches::harness::{
    Contender, Report, keep_result, measure_latency, run_threads, time_per_thread,
};
use benches::peers::{
    EXHAUSTED_RATE, SLOW_BUCKET, UNREACHED_RATE, create_deep_bucket, create_governor, to_quota,
};

fn time_random_keys<'a, K: Sync>(
    name: &'static str,
    threads: usize,
    expected: bool,
    keys: &'a [K],
    call: impl Fn(&K) -> bool + Sync + Copy + 'a,
) -> Contender<'a> {
    let seed = std::sync::atomic::AtomicU64::new(1);
    time_per_thread(name, threads, expected, move |_| {
        let mut state = seed.fetch_add(0x9E37_79B9, std::sync::atomic::Ordering::Relaxed);
        move || {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1_442_695_040_888_963_407);
            call(&keys[(((state >> 32) * keys.len() as u64) >> 32) as usize])
        }
    })
}

/// Where the keys of a case come from.
#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    /// Keys recover at once, and return.
    Recovering,
    /// Keys stay limited throughout.
    Active,
    /// As `Recovering`, with a key's share falling as one over its rank.
    Zipf,
}

fn add_key_rows<K: Hash + Eq + Clone + Send + Sync + 'static>(
    report: &mut Report,
    kind: &str,
    cases: &[(u64, Traffic)],
    create_key: fn(u64) -> K,
) {
    for &(count, traffic) in cases {
        let (rate, suffix) = match traffic {
            Traffic::Recovering => (UNREACHED_RATE, ""),
            Traffic::Active => {
                (Rate::new(4_000_000_000, Duration::from_secs(4_000_000)), ", active")
            }
            Traffic::Zipf => (UNREACHED_RATE, ", Zipf"),
        };
        let mut keys: Vec<K> = (0..count).map(create_key).collect();
        let (ours, governor) = (
            &KeyedLimiter::new(TokenBucket::new(rate)).with_max_keys(20_000_000),
            &RateLimiter::keyed(to_quota(rate)),
        );
        let first_cost = if traffic == Traffic::Active {
            NonZeroU32::new(1_000_000)
        } else {
            NonZeroU32::new(1)
        }
        .unwrap();
        assert!(
            keys.iter().all(|key| governor.check_key_n(key, first_cost).is_ok())
                && keys.iter().all(|key| ours.try_acquire_n(key, first_cost.get().into()).is_ok())
        );
        if traffic == Traffic::Zipf {
            keys = (0..count)
                .map(|index| create_key((count as f64).powf(index as f64 / count as f64) as u64))
                .collect();
        }
        for threads in [1, 2] {
            let contenders = vec![
                time_random_keys("", threads, true, &keys, |key| {
                    keep_result(ours.try_acquire(key))
                }),
                time_random_keys("governor", threads, true, &keys, |key| {
                    keep_result(governor.check_key(key))
                }),
            ];
            report.add_row(format!("{count} {kind} keys{suffix}, {threads} thr."), contenders);
        }
    }
}

/// Keys with a plan, a settlement or a window, each beside a peer that does the same job.
fn add_paid_key_rows(report: &mut Report, keys: &[u64]) {
    let plans = [1_000, 2_000, 5_000].map(create_deep_bucket);
    let select_plan = |key: &u64| plans[*key as usize % 3];
    let (ours, governors) = (&KeyedLimiter::new(TokenBucket::new(EXHAUSTED_RATE)), &DashMap::new());
    for key in keys {
        assert!(
            ours.select_key(key).with_policy(select_plan(key)).try_acquire_n(1_000_000).is_ok()
        );
        governors.insert(*key, create_governor(select_plan(key)));
    }
    let contenders = vec![
        time_random_keys("", 1, true, keys, |key| {
            keep_result(ours.select_key(key).with_policy(select_plan(key)).try_acquire())
        }),
        time_random_keys("a `DashMap` of governors", 1, true, keys, |key| {
            governors.get(key).is_some_and(|limiter| keep_result(limiter.check()))
        }),
    ];
    report.add_row("10000 u64 keys, `with_policy` on three plans, 1 thr.", contenders);

    let [plain, newest, older] = &[(); 3].map(|()| KeyedLimiter::new(SLOW_BUCKET));
    for key in keys {
        let [_, grant, older_grant] =
            [plain, newest, older].map(|table| table.try_acquire_n(key, 1_000_000).unwrap());
        newest.select_key(key).settle_grant(grant, 900_000);
        older.try_acquire(key).unwrap();
        older.select_key(key).settle_grant(older_grant, 900_000);
    }
    for (label, settled) in [("newest grant", newest), ("older grant", older)] {
        let contenders = vec![
            time_random_keys("", 1, true, keys, |key| keep_result(settled.try_acquire(key))),
            time_random_keys("plain keys", 1, true, keys, |key| {
                keep_result(plain.try_acquire(key))
            }),
        ];
        report
            .add_row(format!("10000 u64 keys, each with its {label} settled, 1 thr."), contenders);
    }

    // About 20 requests of each key are live.
    let rate = Rate::new(1_000, Duration::from_millis(20));
    let (windows, queues) =
        (&KeyedLimiter::new(SlidingWindow::new(rate)), &DashMap::<u64, VecDeque<u64>>::new());
    let check_queue = move |key: &u64| {
        let (mut queue, now) = (queues.entry(*key).or_default(), DefaultClock.now_nanos());
        while queue.front().is_some_and(|expires_at| *expires_at <= now) {
            queue.pop_front();
        }
        (queue.len() < rate.count() as usize)
            .then(|| queue.push_back(now + rate.period().as_nanos() as u64))
            .is_some()
    };
    assert!(
        keys.iter()
            .all(|key| (0..20).all(|_| windows.try_acquire(key).is_ok() && check_queue(key)))
    );
    let contenders = vec![
        time_random_keys("", 1, true, keys, |key| keep_result(windows.try_acquire(key))),
        time_random_keys("a `DashMap` of `VecDeque`s", 1, true, keys, check_queue),
    ];
    report.add_row("10000 u64 keys, windows that have grown, 1 thr.", contenders);
}

pub fn time_keys(report: &mut Report) {
    use Traffic::{Active, Recovering, Zipf};
    report.start_section("Keys", "ns");
    let cases = [
        (1, Recovering),
        (10_000, Recovering),
        (10_000, Active),
        (1_000_000, Recovering),
        (1_000_000, Active),
        (1_000_000, Zipf),
        (10_000_000, Recovering),
    ];
    add_key_rows(report, "u64", &cases, |index| index);
    add_key_rows(report, "IpAddr", &[(10_000, Recovering)], |index| {
        IpAddr::from((index as u32 * 2_654).to_be_bytes())
    });
    add_key_rows(report, "String", &[(10_000, Recovering), (1_000_000, Recovering)], |index| {
        format!("user-{index}@example.com")
    });

    let (keys, plan): (Vec<u64>, _) = ((0..10_000).collect(), TokenBucket::new(UNREACHED_RATE));
    add_paid_key_rows(report, &keys);

    const KEY_COUNT: u64 = 1_000_000;
    let time_fill = |threads: u64, call: &(dyn Fn(u64) -> bool + Sync)| {
        let start = Instant::now();
        run_threads(threads as usize, |thread| {
            assert!((0..KEY_COUNT / threads).all(|index| call(index * threads + thread)))
        });
        start.elapsed().as_nanos() as f64 / KEY_COUNT as f64
    };
    for threads in [1, 2] {
        let fill_ours = || {
            let limiter = KeyedLimiter::new(TokenBucket::new(EXHAUSTED_RATE));
            time_fill(threads, &|key| keep_result(limiter.try_acquire(&key)))
        };
        let fill_governor = || {
            let limiter = RateLimiter::keyed(to_quota(EXHAUSTED_RATE));
            time_fill(threads, &|key| keep_result(limiter.check_key(&key)))
        };
        report.add_rounds(
            format!("First calls on 1000000 keys, {threads} thr."),
            3,
            vec![("", Box::new(fill_ours)), ("governor", Box::new(fill_governor))],
        );
    }

    // The clock jumps, so that every key is due for eviction while 1,000 of them are still in use.
    let offset = &AtomicU64::new(0);
    let (idle, governor) = (
        &KeyedLimiter::with_clock(plan, OffsetClock(offset)),
        &RateLimiter::keyed(to_quota(UNREACHED_RATE)),
    );
    time_fill(1, &|key| idle.try_acquire(&key).is_ok() && governor.check_key(&key).is_ok());
    offset.store(60_000_000_000, Relaxed);
    let contenders = vec![
        time_random_keys("", 1, true, &keys[..1_000], |key| keep_result(idle.try_acquire(key))),
        time_random_keys("governor", 1, true, &keys[..1_000], |key| {
            keep_result(governor.check_key(key))
        }),
    ];
    report.add_row("While 1000000 idle keys are evicted, 1 thr.", contenders);
    let slowest = measure_latency(1, 200, 1.0, Duration::ZERO, |_| {
        (offset.fetch_add(1_000_000_000, Relaxed), idle.try_acquire(&0).is_ok()).1
    });
    report.add_figures("Slowest of 200 calls that each evict a shard", &[("", slowest)]);
}

struct OffsetClock<'a>(&'a AtomicU64);

impl Clock for OffsetClock<'_> {
    #[inline]
    fn now_nanos(&self) -> u64 {
        DefaultClock.now_nanos() + self.0.load(Relaxed)
    }
}

/// What glibc's allocator has handed out, with its own overhead.
fn measure_heap() -> f64 {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only reads the allocator's counters.
    return unsafe { libc::mallinfo2().uordblks + libc::mallinfo2().hblkhd } as f64;
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    f64::NAN
}

pub fn measure_memory(report: &mut Report) {
    report.start_section("Keys: memory and floods", "as stated");
    for count in [600_000, 1_000_000, 1_900_000] {
        let start = measure_heap();
        let ours = KeyedLimiter::new(TokenBucket::new(EXHAUSTED_RATE));
        assert!((0..count).all(|key: u64| ours.try_acquire(&key).is_ok()));
        let (middle, governor) = (measure_heap(), RateLimiter::keyed(to_quota(EXHAUSTED_RATE)));
        assert!((0..count).all(|key| governor.check_key(&key).is_ok()));
        let [own, theirs] =
            [middle - start, measure_heap() - middle].map(|bytes| bytes / count as f64);
        report.add_figures(
            format!("{count} u64 keys, bytes each"),
            &[("", own), ("governor", theirs)],
        );
    }
    let (start, plans) = (measure_heap(), KeyedLimiter::new(TokenBucket::new(EXHAUSTED_RATE)));
    let select_plan = |key: u64| TokenBucket::new(Rate::per_hour(2 + key % 3));
    assert!(
        (0..1_000_000).all(|key| plans
            .select_key(&key)
            .with_policy(select_plan(key))
            .try_acquire()
            .is_ok())
    );
    report.add_figures(
        "1000000 u64 keys on three plans, bytes each",
        &[("", (measure_heap() - start) / 1e6)],
    );
    let (start, clock) = (measure_heap(), ManualClock::new());
    let _direct = Limiter::new(SlidingWindow::new(Rate::per_minute(150_000_000)));
    let middle = measure_heap();
    report.add_figures("A window of 150 million a minute, KiB", &[("", (middle - start) / 1024.0)]);
    let windows = KeyedLimiter::with_clock(SlidingWindow::new(Rate::per_minute(250_000)), &clock);
    for _ in 0..20 {
        clock.advance(Duration::from_secs(1));
        assert!((0..1_000u64).all(|key| windows.try_acquire_n(&key, 5_000).is_ok()));
    }
    let kibibytes = (measure_heap() - middle) / 1024.0;
    report.add_figures(
        "1,000 windows of 250,000 a minute, 20 requests each, KiB",
        &[("", kibibytes)],
    );
    for (label, max_keys) in [("100,000 keys", Some(100_000)), ("default budget", None)] {
        let (start, limiter) =
            (measure_heap(), KeyedLimiter::new(TokenBucket::new(Rate::per_hour(1_000))));
        let limiter = max_keys.into_iter().fold(limiter, KeyedLimiter::with_max_keys);
        let mut worst_latency = 0f64;
        for part in 0..4 {
            let call = |index| keep_result(limiter.try_acquire(&(part << 32 | index)));
            worst_latency =
                worst_latency.max(measure_latency(2, 2_500_000, 0.999, Duration::ZERO, call));
            if part % 2 == 1 {
                report.add_figures(
                    format!("Flood, {label}: MB after {}M keys", 5 * part + 5),
                    &[("", (measure_heap() - start) / 1e6)],
                );
            }
        }
        report.add_figures(
            format!("Flood, {label}: p99.9 on 2 thr., µs"),
            &[("", worst_latency / 1e3)],
        );
    }
}
