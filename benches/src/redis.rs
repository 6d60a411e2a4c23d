//! 64 tasks on one connection to a `redis-server` that is started here, on loopback.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use atomic_limiter::redis::{RedisLimiter, RedisPolicy, Server};
use atomic_limiter::{LeakyBucket, Rate, SlidingWindow, SmoothBursty, TokenBucket};
use tokio::runtime::Runtime;

use benches::harness::{Contender, Report};
use benches::peers::{EXHAUSTED_RATE, UNREACHED_RATE};

struct ServerProcess(Child);

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn time_tasks<'a, F>(
    name: &'static str,
    runtime: &'a Runtime,
    task: impl Fn() -> F + 'a,
) -> Contender<'a>
where
    F: Future<Output = ()> + Send + 'static,
{
    let round = move || {
        let start = Instant::now();
        runtime.block_on(async {
            (0..64).map(|_| task()).collect::<tokio::task::JoinSet<_>>().join_all().await
        });
        start.elapsed().as_nanos() as f64 / f64::from(64 * CALLS)
    };
    (name, Box::new(round))
}

const CALLS: u32 = 150;

fn add_redis_row<P: RedisPolicy>(
    report: &mut Report,
    (runtime, url): (&Runtime, &str),
    label: &str,
    policy: P,
    key_count: u32,
    expected: bool,
) {
    let connection =
        runtime.block_on(redis::Client::open(url).unwrap().get_connection_manager()).unwrap();
    let limiter = RedisLimiter::new(Server::from_url(url).unwrap(), label, policy);
    let keys: Arc<Vec<_>> = Arc::new((0..key_count).map(|index| format!("user-{index}")).collect());
    assert!(runtime.block_on(limiter.try_acquire(&keys[0])).is_ok());
    let next_index = Arc::new(AtomicUsize::new(0));
    let ours = time_tasks("", runtime, || {
        let (limiter, keys, next_index) = (limiter.clone(), keys.clone(), next_index.clone());
        async move {
            for _ in 0..CALLS {
                assert_eq!(
                    limiter
                        .try_acquire(&keys[next_index.fetch_add(1, Relaxed) % keys.len()])
                        .await
                        .is_ok(),
                    expected
                );
            }
        }
    });
    let script = Arc::new(redis::Script::new("return redis.call('INCR', KEYS[1])"));
    let increments = time_tasks("INCR script", runtime, || {
        let (mut connection, script, keys, next_index) =
            (connection.clone(), script.clone(), keys.clone(), next_index.clone());
        async move {
            for _ in 0..CALLS {
                script
                    .key(&keys[next_index.fetch_add(1, Relaxed) % keys.len()])
                    .invoke_async::<u64>(&mut connection)
                    .await
                    .unwrap();
            }
        }
    });
    report.add_row(label, vec![ours, increments]);
    assert!(!limiter.is_degraded());
}

pub fn time_redis(report: &mut Report) {
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .and_then(|listener| listener.local_addr())
        .unwrap()
        .port();
    let mut command = Command::new("redis-server");
    command
        .args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()])
        .stdout(Stdio::null());
    let Ok(_running) = command.spawn().map(ServerProcess) else {
        return eprintln!("Redis skipped: redis-server is not installed.");
    };
    std::thread::sleep(Duration::from_millis(500));
    // The server has the other core.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let target = (&runtime, &*format!("redis://127.0.0.1:{port}"));
    report.start_section("Redis", "ns");
    add_redis_row(report, target, "Bucket, one key", TokenBucket::new(UNREACHED_RATE), 1, true);
    add_redis_row(
        report,
        target,
        "Bucket, 10,000 keys",
        TokenBucket::new(Rate::per_day(1_000)),
        10_000,
        true,
    );
    add_redis_row(
        report,
        target,
        "Window, 10,000 keys",
        SlidingWindow::new(Rate::per_minute(1_000)),
        10_000,
        true,
    );
    let fastest = Rate::per_second(1_000_000);
    add_redis_row(
        report,
        target,
        "LeakyBucket, 10,000 keys",
        LeakyBucket::new(fastest),
        10_000,
        true,
    );
    add_redis_row(
        report,
        target,
        "SmoothBursty, 10,000 keys",
        SmoothBursty::new(fastest),
        10_000,
        true,
    );
    add_redis_row(report, target, "A refused key", TokenBucket::new(EXHAUSTED_RATE), 1, false);
}
