//! Saving and restoring a key table, through JSON.

use std::time::Instant;

use atomic_limiter::{FixedWindow, KeyedLimiter, Policy, Rate, SlidingWindow, TokenBucket};
use benches::harness::Report;

fn measure_millis<T>(operation: impl FnOnce() -> T) -> (T, f64) {
    let started_at = Instant::now();
    (operation(), started_at.elapsed().as_secs_f64() * 1e3)
}

pub fn time_snapshots(report: &mut Report) {
    report.start_section("Snapshots", "ms");
    let rate = Rate::per_day(100);
    time_policy(report, "buckets", TokenBucket::new(rate), 100_000);
    time_policy(report, "buckets", TokenBucket::new(rate), 1_000_000);
    time_policy(
        report,
        "fixed windows",
        FixedWindow::per_month(100).with_time_zone("Europe/Paris"),
        1_000_000,
    );
    time_policy(report, "sliding windows", SlidingWindow::new(rate), 1_000_000);
}

fn time_policy(report: &mut Report, label: &str, policy: impl Policy, key_count: u64) {
    let [saved, restored] = [(); 2].map(|()| KeyedLimiter::new(policy).with_max_keys(2_000_000));
    assert!((0..key_count).all(|key| saved.try_acquire(&key).is_ok()));
    let (snapshot, create_time) = measure_millis(|| saved.create_snapshot());
    let (bytes, write_time) = measure_millis(move || serde_json::to_vec(&snapshot).unwrap());
    let (snapshot, read_time) = measure_millis(|| serde_json::from_slice(&bytes).unwrap());
    let ((), restore_time) = measure_millis(|| restored.restore_snapshot(snapshot).unwrap());
    assert_eq!((restored.len() as u64, restored.available(&7)), (key_count, 99));
    report.add_figures(
        format!("Snapshot of {key_count} {label}"),
        &[("", create_time), ("writing its JSON", write_time)],
    );
    report.add_figures(
        format!("Restore of {key_count} {label}"),
        &[("", restore_time), ("reading its JSON", read_time)],
    );
}
