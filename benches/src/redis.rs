//! Concurrent tasks on one connection to a `redis-server` that is started here, on loopback.

mod peers;
mod server;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use atomic_limiter::redis::{RedisLimiter, RedisPolicy, Server};
use atomic_limiter::{FixedWindow, Rate, SlidingWindow, TokenBucket};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use benches::harness::{Contender, Report, run_threads};
use benches::peers::{EXHAUSTED_RATE, UNREACHED_RATE};
use peers::Peer;
use server::ServerProcess;

#[derive(Clone, Copy)]
struct Load {
    task_count: usize,
    /// For each task.
    call_count: usize,
    key_count: usize,
    is_prefetched: bool,
}

const MANY_KEYS: Load =
    Load { task_count: 64, call_count: 100, key_count: 10_000, is_prefetched: false };
const ONE_KEY: Load = Load { key_count: 1, ..MANY_KEYS };

struct Bench<'a> {
    runtime: &'a Runtime,
    url: &'a str,
    /// Reads the nanoseconds that are measured.
    read_meter: &'a dyn Fn() -> f64,
}

impl Bench<'_> {
    /// `run_task` decides on each of its keys in turn.
    fn measure_calls<'a, F: Future<Output = ()> + Send + 'static>(
        &'a self,
        name: &'static str,
        Load { task_count, call_count, key_count, .. }: Load,
        run_task: impl Fn(Box<dyn Iterator<Item = Arc<str>> + Send>) -> F + 'a,
    ) -> Contender<'a> {
        let keys: Arc<[Arc<str>]> =
            (0..key_count).map(|index| format!("user-{index}").into()).collect();
        let next_index = Arc::new(AtomicUsize::new(0));
        let run_round = move || {
            let create_task = |_| {
                let (keys, next_index) = (keys.clone(), next_index.clone());
                let get_key = move |_| keys[next_index.fetch_add(1, Relaxed) % key_count].clone();
                run_task(Box::new((0..call_count).map(get_key)))
            };
            let start = (self.read_meter)();
            self.runtime.block_on(async {
                (0..task_count).map(create_task).collect::<JoinSet<_>>().join_all().await
            });
            ((self.read_meter)() - start) / (task_count * call_count) as f64
        };
        (name, Box::new(run_round))
    }

    fn create_limiter<P: RedisPolicy>(&self, policy: P) -> RedisLimiter<P> {
        static LIMITER_COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("n{}", LIMITER_COUNT.fetch_add(1, Relaxed));
        RedisLimiter::new(Server::from_url(self.url).unwrap(), &name, policy)
    }

    fn add_row(
        &self,
        report: &mut Report,
        label: &str,
        limiter: RedisLimiter<impl RedisPolicy>,
        load: Load,
        peers: &[Peer],
    ) {
        let is_granted = self.runtime.block_on(async {
            limiter.try_acquire("user-0").await.unwrap();
            limiter.try_acquire("user-0").await.is_ok()
        });
        // A decision in process is too short to time in so few calls.
        let own_load =
            Load { call_count: load.call_count * if load.is_prefetched { 20 } else { 1 }, ..load };
        let mut contenders = vec![self.measure_calls("", own_load, |keys| {
            let limiter = limiter.clone();
            async move {
                for key in keys {
                    assert_eq!(limiter.try_acquire(&*key).await.is_ok(), is_granted);
                }
            }
        })];
        for peer in peers {
            let client = self.runtime.block_on(peer.connect_client(self.url, label));
            contenders.push(self.measure_calls(peer.name, load, move |keys| {
                let mut client = client.clone();
                async move {
                    for key in keys {
                        assert!(client.decide_request(&key).await);
                    }
                }
            }));
        }
        report.add_rounds(label, 5, contenders);
        assert!(!limiter.is_degraded());
    }

    fn add_policy_rows(&self, report: &mut Report) {
        let (daily, each_minute) = (Rate::per_day(1_000), Rate::per_minute(1_000));
        let limiter = self.create_limiter(TokenBucket::new(UNREACHED_RATE));
        self.add_row(
            report,
            "Bucket, one key",
            limiter,
            ONE_KEY,
            &[Peer::create_bucket(UNREACHED_RATE), Peer::INCREMENT],
        );
        let limiter = self.create_limiter(TokenBucket::new(daily));
        self.add_row(
            report,
            "Bucket, 10,000 keys",
            limiter,
            MANY_KEYS,
            &[Peer::create_bucket(daily), Peer::INCREMENT],
        );
        let limiter = self.create_limiter(SlidingWindow::new(each_minute));
        self.add_row(
            report,
            "Sliding window, 10,000 keys",
            limiter,
            MANY_KEYS,
            &[Peer::create_sliding_window(each_minute)],
        );
        let limiter = self.create_limiter(FixedWindow::new(daily));
        self.add_row(
            report,
            "Fixed window, 10,000 keys",
            limiter,
            MANY_KEYS,
            &[Peer::create_fixed_window(daily)],
        );
    }

    /// The percentage of the rate that 4 clients get from one key, each on a thread of its own.
    fn measure_shared_rate(&self, count: u64) -> f64 {
        let policy = TokenBucket::new(Rate::per_second(count));
        let create_limiter =
            || RedisLimiter::new(Server::from_url(self.url).unwrap(), &format!("{count}"), policy);
        let observer = create_limiter();
        self.runtime.block_on(async {
            observer.reset("k").await;
            observer.try_acquire_n("k", count).await.unwrap();
        });
        let (start, duration) = (Instant::now(), Duration::from_secs(2));
        let granted_counts = run_threads(4, |_| {
            let (limiter, mut granted_count) = (create_limiter().with_prefetch(), 0);
            while start.elapsed() < duration {
                match futures::executor::block_on(limiter.try_acquire("k")) {
                    Ok(_) => granted_count += 1,
                    Err(denied) => std::thread::sleep(denied.retry_after().unwrap()),
                }
            }
            assert!(!limiter.is_degraded());
            granted_count
        });
        100.0 * granted_counts.iter().sum::<u64>() as f64 / (count as f64 * duration.as_secs_f64())
    }
}

pub fn time_redis(report: &mut Report) {
    let Some(server) = ServerProcess::start_server() else {
        return eprintln!("Redis skipped: redis-server is not installed.");
    };
    // The server has the other core.
    let runtime = &tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (url, start) = (&server.get_url(), Instant::now());
    report.start_section("Redis, the server's CPU time for a decision", "ns");
    Bench { runtime, url, read_meter: &|| server.read_cpu_nanos() }.add_policy_rows(report);

    report.start_section("Redis, the client's time for a decision", "ns");
    let bench = Bench { runtime, url, read_meter: &|| start.elapsed().as_nanos() as f64 };
    bench.add_policy_rows(report);
    let limiter = bench.create_limiter(TokenBucket::new(EXHAUSTED_RATE));
    bench.add_row(report, "A refused key", limiter, ONE_KEY, &[Peer::INCREMENT]);
    let limiter = bench.create_limiter(TokenBucket::new(UNREACHED_RATE)).with_prefetch();
    bench.add_row(
        report,
        "One key, prefetching",
        limiter,
        Load { is_prefetched: true, ..ONE_KEY },
        &[Peer::INCREMENT],
    );
    let distant = Bench { url: &server.start_proxy(Duration::from_millis(10)), ..bench };
    let limiter = distant.create_limiter(TokenBucket::new(Rate::per_day(1_000)));
    let load = Load { task_count: 1_000, call_count: 10, ..MANY_KEYS };
    distant.add_row(
        report,
        "1,000 tasks at a round trip of 10 ms",
        limiter,
        load,
        &[Peer::INCREMENT],
    );

    report.start_section("Redis, one key that 4 clients prefetch and saturate", "% of the rate");
    for count in [10_000, 1_000_000] {
        report.add_figures(
            format!("A bucket of {count}/s"),
            &[("", bench.measure_shared_rate(count))],
        );
    }
}
