//! `max_wait` on several rules, with a wait queue in each replica.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use atomic_limiter::http::{Decision, RequestHead, RuleSet};
use atomic_limiter::redis::RedisLimiter;
use atomic_limiter::{Rate, SlidingWindow, TokenBucket, acquire_all};
use futures::future::join_all;
use http::{HeaderMap, Method};

use super::create_rule_set;
use super::server::{Node, Proxy, create_server};
use crate::support::millis;

const RULES: &str = "rule=[
    {name='a', path='/a/*', key='global', rate='40/s', policy='leaky-bucket', max_wait='1h'},
    {name='b', path='/*/b', key='global', rate='2/40ms', policy='sliding-window', max_wait='1h'},
]";

async fn send_request(rules: &RuleSet, path: &str) {
    let (uri, headers) = (path.parse().unwrap(), HeaderMap::new());
    let request = RequestHead::new(&Method::GET, &uri, &headers, None);
    assert!(matches!(rules.decide_request(&request).await, Decision::Granted(_)));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_serve_joint_waiters_within_both_rules() {
    let node = Node::start_node("").await;
    let (replicas, start) =
        ([(); 2].map(|()| create_rule_set(&node.get_url(), RULES)), Instant::now());
    let requests = join_all((0..41).map(|index| send_request(&replicas[index % 2], "/a/b")));
    tokio::time::timeout(millis(60_000), requests).await.unwrap();
    assert!(start.elapsed() >= millis(990), "{:?}", start.elapsed());
    println!("41 requests in {:?}", start.elapsed());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn other_replicas_waiters_do_not_starve_joint_waiter() {
    let node = Node::start_node("").await;
    let ([own, other], is_done) =
        ([(); 2].map(|()| create_rule_set(&node.get_url(), RULES)), AtomicBool::new(false));
    let saturate_rule = async |path| {
        while !is_done.load(Relaxed) {
            send_request(&other, path).await;
        }
    };
    let send_joint_requests = async {
        let start = Instant::now();
        for _ in 0..10 {
            send_request(&own, "/a/b").await;
        }
        is_done.store(true, Relaxed);
        println!("10 requests in {:?}", start.elapsed());
    };
    let others = join_all(["/a/x", "/x/b"].repeat(3).into_iter().map(&saturate_rule));
    tokio::time::timeout(millis(60_000), async { tokio::join!(others, send_joint_requests) })
        .await
        .unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn window_counts_stalled_waiter_from_its_release() {
    let node = Node::start_node("").await;
    let policy = SlidingWindow::new(Rate::new(1, millis(2_000)));
    let limiter = RedisLimiter::new(node.create_server(), "n", policy);
    limiter.try_acquire("k").await.unwrap();
    let mut waiter = Box::pin(limiter.acquire("k", 1));
    assert!(tokio::time::timeout(millis(500), &mut waiter).await.is_err());
    // The waiter is due at 2 s, and is not polled until 3 s.
    tokio::time::sleep(millis(2_500)).await;
    let resumed_at = Instant::now();
    waiter.await.unwrap();
    limiter.acquire("k", 1).await.unwrap();
    assert!(resumed_at.elapsed() >= millis(2_000), "{:?}", resumed_at.elapsed());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_waiters_get_rate_of_window() {
    let node = Node::start_node("").await;
    let policy = SlidingWindow::new(Rate::new(10, millis(500)));
    let start = Instant::now();
    let run_replica = async |_| {
        let limiter = RedisLimiter::new(node.create_server(), "n", policy);
        for _ in 0..20 {
            limiter.acquire("k", 1).await.unwrap();
        }
    };
    join_all((0..4).map(run_replica)).await;
    assert!(start.elapsed() >= millis(3_500), "{:?}", start.elapsed());
    println!("80 permits in {:?}", start.elapsed());
}

/// One round trip for each waiter would take 100 s.
#[tokio::test]
#[ignore = "needs redis-server"]
async fn waiters_are_not_limited_by_round_trip() {
    let node = Node::start_node("").await;
    let proxy = Proxy::start_proxy(&node).await;
    proxy.delay_millis.store(100, Relaxed);
    let limiter = RedisLimiter::new(
        create_server(&proxy.get_url()),
        "n",
        TokenBucket::new(Rate::per_second(500)),
    );
    let run_waiters = async |keys: [&str; 2]| {
        let ([first, second], start) = (keys.map(|key| limiter.select_key(key)), Instant::now());
        first.charge_permits(500).await;
        let wait_for_permit = async |_| match keys[1] {
            "" => first.acquire(1).await.map(drop),
            _ => acquire_all([(&first, 1), (&second, 1)]).await.map(drop),
        };
        assert!(join_all((0..1_000).map(wait_for_permit)).await.iter().all(Result::is_ok));
        assert!(start.elapsed() >= millis(2_000), "{:?}", start.elapsed());
        println!("{keys:?}: {:?}", start.elapsed());
    };
    for keys in [["single", ""], ["first", "second"]] {
        tokio::time::timeout(millis(30_000), run_waiters(keys)).await.unwrap();
    }
}
