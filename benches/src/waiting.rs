//! Calls that may wait.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use atomic_limiter::{LeakyBucket, Limiter, Rate, TokenBucket, acquire_all};
use governor::RateLimiter;

use benches::harness::Report;
use benches::peers::to_quota;

fn read_cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The percentage of the rate that `task_count` tasks got in a second, and the processor's
/// microseconds for each.
fn run_waiters<F: Future<Output = ()> + Send + 'static>(
    task_count: u32,
    burst: u32,
    mut create_task: impl FnMut() -> F,
) -> [f64; 2] {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (start, cpu_time) = (Instant::now(), read_cpu_time());
    runtime.block_on(async {
        (0..task_count + burst)
            .map(|_| create_task())
            .collect::<tokio::task::JoinSet<_>>()
            .join_all()
            .await
    });
    [
        100.0 / start.elapsed().as_secs_f64(),
        (read_cpu_time() - cpu_time).as_secs_f64() * 1e6 / f64::from(task_count),
    ]
}

pub fn time_waiting(report: &mut Report) {
    report.start_section("Waiting", "as stated");
    for (task_count, burst) in [(10_000, 100), (100_000, 100)] {
        let rate = Rate::per_second(task_count.into());
        let limiter = Arc::new(Limiter::new(TokenBucket::new(rate).with_burst(burst.into())));
        let ours = run_waiters(task_count, burst, || {
            let limiter = limiter.clone();
            async move { assert!(limiter.acquire(1).await.is_ok()) }
        });
        let limiters = Arc::new([(); 2].map(|()| Limiter::new(limiter.get_policy())));
        let joint = run_waiters(task_count, burst, || {
            let limiters = limiters.clone();
            async move { assert!(acquire_all([(&limiters[0], 1), (&limiters[1], 1)]).await.is_ok()) }
        });
        let mut indices = 0_u32..;
        let start = std::cell::LazyCell::new(tokio::time::Instant::now);
        let timers = run_waiters(task_count, burst, || {
            let delay = rate.period() * indices.next().unwrap().saturating_sub(burst) / task_count;
            let deadline = *start + delay;
            async move { tokio::time::sleep_until(deadline).await }
        });
        let create_governor =
            || RateLimiter::direct(to_quota(rate).allow_burst(NonZeroU32::new(burst).unwrap()));
        for (name, ours, limit_count) in [("waiters", ours, 1), ("waiters on two limits", joint, 2)]
        {
            let governors: Arc<[_]> = (0..limit_count).map(|_| create_governor()).collect();
            let theirs = (task_count == 10_000).then(|| {
                run_waiters(task_count, burst, || {
                    let governors = governors.clone();
                    async move {
                        for governor in &*governors {
                            governor.until_ready().await;
                        }
                    }
                })
            });
            for (index, unit) in ["% of the rate", "µs of CPU each"].into_iter().enumerate() {
                let figures: Vec<_> = [("", ours[index])]
                    .into_iter()
                    .chain(theirs.map(|theirs| ("governor", theirs[index])))
                    .chain((index == 1).then_some(("bare tokio timers", timers[1])))
                    .collect();
                report.add_figures(format!("{task_count} {name} served in 1 s, {unit}"), &figures);
            }
        }
    }
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for (count, interface) in [10, 2_000, 100_000]
        .into_iter()
        .flat_map(|count| [(count, "acquire"), (count, "acquire_blocking")])
    {
        let (limiter, start) =
            (Limiter::new(LeakyBucket::new(Rate::per_second(count))), Instant::now());
        runtime.block_on(async {
            for _ in 0..=count / 2 {
                assert!(
                    if interface == "acquire" {
                        limiter.acquire(1).await
                    } else {
                        limiter.acquire_blocking(1)
                    }
                    .is_ok()
                );
            }
        });
        report.add_figures(
            format!("`{interface}` in a loop at {count}/s, % of the rate"),
            &[("", 50.0 / start.elapsed().as_secs_f64())],
        );
    }
}
