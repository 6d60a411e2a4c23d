//! A server that answers slowly, in part, or on and off. One process must still keep the limit.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use atomic_limiter::redis::{RedisLimiter, RedisPolicy, Server};
use atomic_limiter::{AnyPolicy, FixedWindow, Rate, SlidingWindow, TokenBucket};
use fastrand::Rng;
use futures::future::join_all;
use tokio::time::sleep;

use super::server::{Node, Proxy, create_server, find_free_port, wait_until};
use super::{count_granted, create_hourly, create_rule_set};
use crate::http::Log;
use crate::support::millis;

const HOUR: std::time::Duration = std::time::Duration::from_secs(3_600);

fn create_timed_server(url: &str, timeout_millis: u64) -> Server {
    Server::from_url(url).unwrap().with_timeout(millis(timeout_millis))
}

/// Each kind of state, with `count` permits that do not return during a test.
fn list_policies(count: u64) -> [AnyPolicy; 3] {
    let rate = Rate::new(count, millis(9 * 365 * 86_400_000));
    [TokenBucket::new(rate).into(), SlidingWindow::new(rate).into(), FixedWindow::new(rate).into()]
}

/// Tries once in every 5 ms.
async fn count_granted_for(
    limiter: &RedisLimiter<impl RedisPolicy>,
    duration_millis: u64,
) -> usize {
    let (start, mut granted_count) = (Instant::now(), 0);
    while start.elapsed() < millis(duration_millis) {
        granted_count += count_granted(limiter, "k", 1).await;
        sleep(millis(5)).await;
    }
    granted_count
}

async fn inject_faults(node: &Node, proxy: &Proxy, rng: &mut Rng) {
    const COMMANDS: [&str; 7] = ["rpush", "set", "mget", "lindex", "lset", "time", "evalsha"];
    for _ in 0..12 {
        match rng.u8(..6) {
            0 => proxy.delay_millis.store(rng.u64(5..80), Relaxed),
            1 => proxy.drop_count.store(rng.u64(1..4), Relaxed),
            2 => _ = proxy.generation.fetch_add(1, Relaxed),
            3 => proxy.is_refusing.store(true, Relaxed),
            4 => {
                node.run_command(&format!("ACL SETUSER default -{}", rng.choice(COMMANDS).unwrap()))
            }
            _ => node.run_command("SCRIPT FLUSH"),
        }
        sleep(millis(rng.u64(10..150))).await;
        node.run_command::<()>("ACL SETUSER default +@all");
        proxy.delay_millis.store(0, Relaxed);
        proxy.is_refusing.store(false, Relaxed);
        sleep(millis(rng.u64(..300))).await;
    }
}

/// Four workers share each limit. They use up one key after another, with some refunds.
async fn check_faults(seed: u64) {
    const LIMIT: u64 = 60;
    let node = Node::start_node("").await;
    let (proxy, is_done) = (Proxy::start_proxy(&node).await, AtomicBool::new(false));
    let (server, start) = (create_timed_server(&proxy.get_url(), 40), Instant::now());
    let run_workers = async |policy: AnyPolicy| {
        let limiter = RedisLimiter::new(server.clone(), "n", policy);
        let run_worker = async |worker| {
            let (mut rng, mut used) = (Rng::with_seed(seed * 4 + worker), [0; 8]);
            while !is_done.load(Relaxed) {
                let key = rng.usize(..=(start.elapsed().as_millis() as usize / 400).min(7));
                let handle = limiter.select_key(&[key as u8]);
                if let Ok(grant) = handle.try_acquire_n(rng.u64(1..4)).await {
                    let actual_permits = grant.get_permits() - u64::from(rng.u8(..4) == 0);
                    used[key] += actual_permits;
                    handle.settle_grant(grant, actual_permits).await;
                }
                sleep(millis(rng.u64(..20))).await;
            }
            used
        };
        let used_by_worker = join_all((0..4).map(run_worker)).await;
        wait_until("recovery", async || !server.is_degraded()).await;
        let (observer, mut total) = (RedisLimiter::new(node.create_server(), "n", policy), 0);
        for key in 0..8 {
            let used: u64 = used_by_worker.iter().map(|used| used[key]).sum();
            let remaining = observer.available(&[key as u8]).await;
            assert!(
                used + remaining <= LIMIT,
                "{used} + {remaining}: seed {seed}, key {key}, {policy:?}"
            );
            total += used;
        }
        assert!(total >= 2 * LIMIT, "{total} permits: seed {seed}, {policy:?}");
    };
    let run_faults = async {
        inject_faults(&node, &proxy, &mut Rng::with_seed(seed)).await;
        is_done.store(true, Relaxed);
    };
    tokio::join!(run_faults, join_all(list_policies(LIMIT).map(run_workers)));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_process_keeps_limit_through_random_faults() {
    let seed_count = std::env::var("SEED_COUNT").map_or(4, |count| count.parse().unwrap());
    for first_seed in (0..seed_count).step_by(4) {
        join_all((first_seed..first_seed + 4).map(check_faults)).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replies_after_timeout_do_not_restart_fallback() {
    let node = Node::start_node("").await;
    let proxy = Proxy::start_proxy(&node).await;
    proxy.delay_millis.store(80, Relaxed);
    let limiter =
        RedisLimiter::new(create_timed_server(&proxy.get_url(), 50), "n", create_hourly(5));
    assert_eq!((count_granted_for(&limiter, 1_200).await, limiter.is_degraded()), (5, true));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn forbidden_command_is_named_and_limit_holds() {
    for rules in ["-rpush", "-@list"] {
        let ((log, _guard), node) = (Log::capture_events(), Node::start_node("").await);
        node.run_command::<()>(&format!("ACL SETUSER default {rules}"));
        let limiter =
            RedisLimiter::new(node.create_server(), "n", SlidingWindow::new(Rate::per_hour(5)));
        assert_eq!((count_granted_for(&limiter, 600).await, limiter.is_degraded()), (5, true));
        let log = log.get_text();
        assert!(
            log.contains("ACL") && !log.contains("foreign") && log.lines().count() == 1,
            "{log}"
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn full_server_is_named_and_limit_holds() {
    let ((log, _guard), node) = (Log::capture_events(), Node::start_node("").await);
    let limiter = RedisLimiter::new(node.create_server(), "n", create_hourly(5));
    let mut granted_count = 0;
    for max_memory in [1, 0, 1] {
        node.run_command::<()>(&format!("CONFIG SET maxmemory {max_memory}"));
        granted_count += count_granted_for(&limiter, 300).await;
    }
    assert!(granted_count == 5 && log.get_text().contains("maxmemory"), "{granted_count}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn fallback_grants_of_every_process_are_charged_on_recovery() {
    let node = Node::start_node("").await;
    let proxy = Proxy::start_proxy(&node).await;
    let check_policy = async |policy| {
        let [first, second] =
            [(); 2].map(|()| RedisLimiter::new(create_server(&proxy.get_url()), "n", policy));
        assert_eq!(count_granted(&first, "full", 26).await, 26);
        wait_until("the outage", async || proxy.is_refusing.load(Relaxed)).await;
        assert_eq!(count_granted(&first, "full", 9).await, 4);
        assert_eq!(count_granted(&first, "k", 7).await + count_granted(&second, "k", 5).await, 12);
        first.refund("k", first.try_acquire_n("k", 9).await.unwrap()).await;
        second.select_key("paused").pause_grants(millis(600_000)).await;
        wait_until("recovery", async || !first.is_degraded() && !second.is_degraded()).await;
        let observer = RedisLimiter::new(node.create_server(), "n", policy);
        let counts = join_all(["full", "k", "paused"].map(|key| observer.available(key))).await;
        assert_eq!(
            (counts, count_granted(&first, "full", 9).await),
            (vec![0, 18, 0], 0),
            "{policy:?}"
        );
    };
    for policy in list_policies(30) {
        let run_outage = async {
            let observer = RedisLimiter::new(node.create_server(), "n", policy);
            wait_until("the first calls", async || observer.available("full").await == 4).await;
            for is_refusing in [true, false] {
                proxy.is_refusing.store(is_refusing, Relaxed);
                sleep(millis(300)).await;
            }
        };
        tokio::join!(check_policy(policy), run_outage);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn reservations_of_fallback_keep_their_due_times() {
    let node = Node::start_node("").await;
    let proxy = Proxy::start_proxy(&node).await;
    let key = RedisLimiter::new(create_server(&proxy.get_url()), "n", create_hourly(4));
    key.select_key("k").pause_grants(20 * HOUR).await;
    let mut due_hours = Vec::new();
    for is_refusing in [true, false] {
        proxy.is_refusing.store(is_refusing, Relaxed);
        wait_until("recovery", async || !key.is_degraded()).await;
        for _ in 0..4 {
            let delay = key.reserve("k", 1, 99 * HOUR).await.unwrap().delay();
            due_hours.push(delay.div_duration_f64(HOUR).round() as u64);
        }
    }
    assert_eq!(due_hours, [20, 20, 20, 20, 21, 22, 23, 24]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn report_without_reply_is_applied_once() {
    let node = Node::start_node("").await;
    let proxy = Proxy::start_proxy(&node).await;
    for policy in list_policies(100) {
        let limiter = RedisLimiter::new(create_timed_server(&proxy.get_url(), 1_000), "n", policy);
        proxy.is_refusing.store(true, Relaxed);
        assert_eq!(count_granted(&limiter, "k", 20).await, 20);
        proxy.is_refusing.store(false, Relaxed);
        limiter.check_connection().await.unwrap();
        proxy.generation.fetch_add(1, Relaxed);
        wait_until("recovery", async || !limiter.is_degraded()).await;
        assert_eq!(limiter.available("k").await, 80, "{policy:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn debt_is_restored_to_key_that_is_older_or_new() {
    let mut node = Node::start_node("").await;
    let create_limiters =
        || list_policies(30).map(|policy| RedisLimiter::new(node.create_server(), "n", policy));
    let (own, other) = (create_limiters(), create_limiters());
    let count_each = async |limiters: &[_; 3], key, call_count| {
        join_all(limiters.iter().map(|limiter| count_granted(limiter, key, call_count))).await
    };
    count_each(&own, "older", 5).await;
    node.run_command::<()>("SAVE");
    assert_eq!(
        [count_each(&own, "older", 20).await, count_each(&own, "new", 20).await],
        [[20; 3]; 2]
    );
    node.kill_process();
    node.restart_process().await;
    count_each(&other, "new", 1).await;
    assert_eq!(
        [count_each(&own, "older", 30).await, count_each(&own, "new", 30).await],
        [[5; 3], [10; 3]]
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn check_connection_tells_settings_from_outage() {
    let node = Node::start_node("").await;
    let policy = (create_hourly(5), SlidingWindow::new(Rate::per_hour(5)));
    let check_url = async |url: &str| {
        let rules =
            create_rule_set(url, "rule=[{path='/**', rate='5/h', policy='sliding-window'}]");
        let result = RedisLimiter::new(create_server(url), "n", policy).check_connection().await;
        let results = [result, rules.check_connection().await];
        let [first, second] = results.map(|result| result.err().map(|error| error.is_outage()));
        assert_eq!(first, second);
        first
    };
    let url = node.get_url().replace("//", "//ann:secret@");
    assert_eq!(check_url(&url).await, Some(false));
    node.run_command::<()>(&format!("ACL SETUSER ann on >secret {}", super::outages::ACL));
    assert_eq!(check_url(&url).await, None);
    for command in
        "evalsha time mget set lindex llen lrange lrem lset ltrim rpush pexpire".split(' ')
    {
        node.run_command::<()>(&format!("ACL SETUSER ann -{command}"));
        assert_eq!(check_url(&url).await, Some(false), "{command}");
        node.run_command::<()>(&format!("ACL SETUSER ann +{command}"));
    }
    assert_eq!(check_url(&format!("redis://127.0.0.1:{}", find_free_port())).await, Some(true));
    let cluster = Node::start_cluster().await;
    assert_eq!(check_url(&cluster[0].get_url()).await, None);
    cluster[2].run_command::<()>("ACL SETUSER default -rpush");
    assert_eq!(check_url(&cluster[0].get_url()).await, Some(false));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn batches_overlap_and_cancelled_calls_are_not_sent() {
    let node = Node::start_node("").await;
    let proxy = Proxy::start_proxy(&node).await;
    let limiter = RedisLimiter::new(create_server(&proxy.get_url()), "n", create_hourly(20_000));
    limiter.check_connection().await.unwrap();
    proxy.delay_millis.store(3_000, Relaxed);
    let spawn_call = |_| {
        let limiter = limiter.clone();
        async move { limiter.try_acquire("k").await }
    };
    let mut calls: tokio::task::JoinSet<_> = (0..12_000).map(spawn_call).collect();
    let observer = RedisLimiter::new(node.create_server(), "n", create_hourly(20_000));
    wait_until("several batches", async || observer.available("k").await < 19_700).await;
    assert!(calls.try_join_next().is_none());
    calls.shutdown().await;
    proxy.delay_millis.store(0, Relaxed);
    // At most 64 batches of 128 were in flight.
    assert!(limiter.available("k").await >= 20_000 - 8_192);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn slow_server_recovers_within_long_timeout() {
    let node = Node::start_node("").await;
    let proxy = Proxy::start_proxy(&node).await;
    let limiter =
        RedisLimiter::new(create_timed_server(&proxy.get_url(), 2_000), "n", create_hourly(5));
    proxy.is_refusing.store(true, Relaxed);
    assert!(limiter.try_acquire("k").await.is_ok() && limiter.is_degraded());
    proxy.delay_millis.store(900, Relaxed);
    proxy.is_refusing.store(false, Relaxed);
    wait_until("recovery", async || !limiter.is_degraded()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn remembered_refusal_yields_to_runtime() {
    let node = Node::start_node("").await;
    let limiter = RedisLimiter::new(node.create_server(), "n", create_hourly(1));
    assert_eq!(count_granted(&limiter, "k", 2).await, 1);
    let handle = limiter.select_key("k");
    assert!(futures::poll!(Box::pin(count_granted(&limiter, "k", 1_000))).is_pending());
    tokio::task::yield_now().await;
    let retry_handle = async {
        for _ in 0..1_000 {
            handle.try_acquire().await.unwrap_err();
        }
    };
    assert!(futures::poll!(Box::pin(retry_handle)).is_pending());
}

#[test]
fn unknown_url_option_is_error() {
    for url in [
        "redis://ann:secret@host?ssl=true",
        "redis://host?db=2",
        "unix:///a?tls=1",
        "rediss://host?cert_file=/dev/null",
    ] {
        let message = Server::from_url(url).unwrap_err().to_string();
        assert!(message.contains("key_file") && !message.contains("secret"), "{message}");
    }
    for url in ["redis://host?Protocol=resp3", "unix:///a?db=2&user=ann&pass=a", "redis://host/2?"]
    {
        assert!(Server::from_url(url).is_ok(), "{url}");
    }
}
