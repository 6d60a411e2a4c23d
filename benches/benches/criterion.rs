//! One thread's cost of a decision, for tracking it from change to change.

use std::time::Duration;

use atomic_limiter::{Limiter, Rate, SlidingWindow, TokenBucket};
use benches::peers::{
    EXHAUSTED_RATE, FAST_BUCKET, MutexBucket, MutexRing, SLOW_BUCKET, create_governor,
};
use criterion::{Criterion, criterion_group, criterion_main};

fn decisions(criterion: &mut Criterion) {
    let unreached_window = Rate::new(1_000, Duration::from_micros(1));
    for (name, policy, window) in [
        ("granted, fast bucket", FAST_BUCKET, unreached_window),
        ("granted, slow bucket", SLOW_BUCKET, unreached_window),
        ("refused", TokenBucket::new(EXHAUSTED_RATE), EXHAUSTED_RATE),
    ] {
        let mut group = criterion.benchmark_group(name);
        let (bucket, mutex_bucket) = (Limiter::new(policy), MutexBucket::new(policy));
        let (ring, mutex_ring) = (Limiter::new(SlidingWindow::new(window)), MutexRing::new(window));
        let governor = create_governor(policy);
        group.bench_function("bucket", |bencher| bencher.iter(|| bucket.try_acquire()));
        group.bench_function("mutex bucket", |bencher| bencher.iter(|| mutex_bucket.try_acquire()));
        group.bench_function("governor", |bencher| bencher.iter(|| governor.check()));
        group.bench_function("window", |bencher| bencher.iter(|| ring.try_acquire()));
        group.bench_function("mutex ring", |bencher| bencher.iter(|| mutex_ring.try_acquire_n(1)));
        group.finish();
    }
}

criterion_group!(all, decisions);
criterion_main!(all);
