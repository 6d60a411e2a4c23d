//! Saving and restoring a key table, through JSON.

use std::time::Instant;

use atomic_limiter::{AnyPolicy, FixedWindow, KeyedLimiter, Rate, SlidingWindow, TokenBucket};
use benches::harness::Report;

pub fn time_snapshots(report: &mut Report) {
    report.start_section("Snapshots, to and from JSON", "ms");
    let rate = Rate::per_day(100);
    let cases: [(&str, AnyPolicy, u64); 4] = [
        ("buckets", TokenBucket::new(rate).into(), 100_000),
        ("buckets", TokenBucket::new(rate).into(), 1_000_000),
        (
            "fixed windows",
            FixedWindow::per_month(100).with_time_zone("Europe/Paris").into(),
            1_000_000,
        ),
        ("sliding windows", SlidingWindow::new(rate).into(), 1_000_000),
    ];
    for (label, policy, key_count) in cases {
        let [saved, restored] =
            [(); 2].map(|()| KeyedLimiter::new(policy).with_max_keys(2_000_000));
        assert!((0..key_count).all(|key| saved.try_acquire(&key).is_ok()));
        let started_at = Instant::now();
        let bytes = serde_json::to_vec(&saved.create_snapshot()).unwrap();
        let save_time = started_at.elapsed();
        restored.restore_snapshot(serde_json::from_slice(&bytes).unwrap()).unwrap();
        let restore_time = started_at.elapsed() - save_time;
        assert_eq!((restored.len() as u64, restored.available(&7)), (key_count, 99));
        for (operation, time) in [("Saving", save_time), ("Restoring", restore_time)] {
            report.add_figures(
                format!("{operation} {key_count} {label}"),
                &[("", time.as_secs_f64() * 1e3)],
            );
        }
    }
}
