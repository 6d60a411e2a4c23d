//! A key on Redis behind the interfaces of any limiter. Each `Server` stands for a process.

use std::io::Write;
use std::time::Instant;

use atomic_limiter::adapter::{ThrottleLayer, ThrottledIo, ThrottledStream};
use atomic_limiter::redis::{RedisLimiter, RedisPolicy};
use atomic_limiter::*;
use futures::StreamExt;
use futures::future::join_all;
use tower::{Layer, ServiceExt};

use super::create_hourly;
use super::server::{Node, wait_until};
use crate::support::millis;

fn create_limit(node: &Node, name: &str, policy: impl RedisPolicy) -> AnyLimiter {
    AnyLimiter::new(RedisLimiter::new(node.create_server(), name, policy).select_owned_key("k"))
}

fn list_generous_policies() -> [AnyPolicy; 3] {
    let rate = Rate::new(5_000, millis(365 * 86_400_000));
    [TokenBucket::new(rate).into(), SlidingWindow::new(rate).into(), FixedWindow::new(rate).into()]
}

fn create_status(remaining: u64, reset_millis: u64) -> Status {
    Status { limit: 100, remaining, reset_after: millis(reset_millis) }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn every_operation_of_any_limiter_reaches_other_process() {
    let node = Node::start_node("").await;
    let [own, other] = [(); 2].map(|()| create_limit(&node, "n", create_hourly(10)));
    let check_operations = async move {
        let grant = own.try_acquire_n(8).await.unwrap();
        assert!(other.try_acquire_n(3).await.unwrap_err().retry_after() > Some(millis(3_000_000)));
        own.settle_grant(grant, 2).await;
        own.charge_permits(3).await;
        own.acquire(1).await.unwrap();
        assert_eq!(other.available().await, 4);
        own.pause_grants(millis(60_000)).await;
        assert!(other.acquire_timeout(1, millis(1_000)).await.is_err());
        own.reset().await;
        assert_eq!(other.get_status().await.remaining, 10);
    };
    tokio::spawn(check_operations).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn joint_request_charges_slots_servers_and_local_limits_all_or_nothing() {
    let (node, cluster) = (Node::start_node("").await, Node::start_cluster().await);
    let keys = RedisLimiter::new(cluster[0].create_server(), "n", create_hourly(6));
    let ([first, second], single) =
        (["a", "b"].map(|key| keys.select_key(key)), create_limit(&node, "n", create_hourly(6)));
    let local = Limiter::new(create_hourly(6));
    let grants = acquire_all([(&first, 1), (&local, 1), (&second, 1), (&single, 2), (&first, 2)])
        .await
        .unwrap();
    assert_eq!(grants.each_ref().map(Grant::get_permits), [1, 1, 1, 2, 2]);
    for [a, b, c, d] in [[4, 1, 1, 1], [1, 6, 1, 1], [1, 1, 5, 1], [1, 1, 1, 6]] {
        let denied =
            try_acquire_all([(&first, a), (&second, b), (&single, c), (&local, d)]).unwrap_err();
        assert!(denied.retry_after() > Some(millis(3_000_000)));
    }
    assert_eq!(acquire_all([(&first, 1), (&single, 7)]).await.unwrap_err().retry_after(), None);
    let count_remaining = async || {
        [
            first.available().await,
            second.available().await,
            single.available().await,
            local.available(),
        ]
    };
    assert_eq!(count_remaining().await, [3, 5, 4, 5]);
    let [.., last] = grants;
    first.refund(last).await;
    try_acquire_all_iter([(&first, 1), (&second, 5)]).unwrap();
    assert_eq!(count_remaining().await, [4, 0, 4, 5]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_processes_share_requests_and_tokens() {
    let (node, period) = (Node::start_node("").await, millis(200));
    let start = Instant::now();
    let run_process = async |_| {
        let requests = create_limit(&node, "requests", SlidingWindow::new(Rate::new(8, period)));
        let tokens = create_limit(&node, "tokens", SlidingWindow::new(Rate::new(500, period)));
        let send_call = async |_| {
            let [_, estimate] = acquire_all([(&requests, 1), (&tokens, 150)]).await.unwrap();
            tokens.settle_grant(estimate, 100).await;
        };
        join_all((0..15).map(send_call)).await;
    };
    tokio::time::timeout(millis(30_000), join_all((0..2).map(run_process))).await.unwrap();
    assert!(start.elapsed() >= 5 * period, "{:?}", start.elapsed());
    println!("30 calls in {:?}", start.elapsed());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn adapters_keep_to_shared_limit() {
    let node = Node::start_node("").await;
    let limit = create_limit(&node, "n", TokenBucket::new(Rate::per_second(1_000)).with_burst(50));
    let (start, mut bytes) = (Instant::now(), Vec::new());
    assert_eq!(
        ThrottledStream::new(futures::stream::iter(0..150), limit.clone()).count().await,
        150
    );
    tokio::io::copy(&mut ThrottledIo::new(&[7; 200][..], &limit), &mut bytes).await.unwrap();
    tokio::io::copy(&mut &[7; 200][..], &mut ThrottledIo::new(&mut bytes, &limit)).await.unwrap();
    ThrottledIo::new(&mut bytes, &limit).write_all(&[7; 200]).unwrap();
    assert!(bytes == [7; 600] && start.elapsed() >= millis(700), "{:?}", start.elapsed());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn server_status_holds_for_every_process_until_its_reset() {
    let node = Node::start_node("").await;
    let check_policy = async |policy| {
        let [own, other, reader] = [(); 3].map(|()| create_limit(&node, "n", policy));
        // The first round precedes the log of grants.
        for _ in 0..2 {
            let mut grants = Vec::new();
            for (limit, permits) in [(&own, 7), (&own, 2), (&other, 3), (&own, 4)] {
                grants.push(limit.try_acquire_n(permits).await.unwrap());
            }
            own.apply_server_status(&grants[1], create_status(50, 60_000)).await;
            own.apply_server_status(&grants[0], create_status(0, 60_000)).await;
            assert_eq!(reader.available().await, 43, "{policy:?}");
            assert!(other.try_acquire_n(44).await.is_err(), "{policy:?}");
            other.settle_grant(other.try_acquire_n(20).await.unwrap(), 5).await;
            assert_eq!(own.available().await, 38, "{policy:?}");
            own.apply_server_status(&grants[3], create_status(43, 200)).await;
            other.acquire(100).await.unwrap();
            assert!(reader.available().await > 4_500, "{policy:?}");
        }
    };
    join_all(list_generous_policies().map(check_policy)).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn refilling_server_paces_fleet_until_reset() {
    let node = Node::start_node("").await;
    let [own, other] = [(); 2].map(|()| create_limit(&node, "n", create_hourly(5_000)));
    let status = ServerStatus {
        limit: 100,
        remaining: 0,
        reset_after: millis(1_000_000),
        is_refilling: true,
    };
    own.apply_server_status(&own.try_acquire().await.unwrap(), status).await;
    // One in 10 s, after a margin of 5.
    let wait = other.try_acquire().await.unwrap_err().retry_after().unwrap();
    assert!((50..=60).contains(&wait.as_secs()), "{wait:?}");
    other.reset().await;
    assert_eq!(own.available().await, 5_000);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn layers_of_two_processes_stop_at_providers_quota() {
    let node = Node::start_node("").await;
    let quota = std::sync::Arc::new(std::sync::atomic::AtomicI64::new(40));
    let get_quota = || quota.load(std::sync::atomic::Ordering::Relaxed);
    let (remaining, mut workers) = (quota.clone(), tokio::task::JoinSet::new());
    let provider = tower::service_fn(move |()| {
        let count = remaining.fetch_sub(1, std::sync::atomic::Ordering::Relaxed) - 1;
        async move {
            tokio::time::sleep(millis(20)).await;
            let response =
                ::http::Response::builder().header("x-ratelimit-remaining", count.max(0));
            response.header("x-ratelimit-reset", 600).body(())
        }
    });
    for _ in 0..2 {
        let layer = ThrottleLayer::new(create_limit(&node, "n", create_hourly(5_000)));
        for client in std::iter::repeat_n(layer.with_server_feedback().layer(provider.clone()), 4) {
            workers.spawn(async move { while client.clone().oneshot(()).await.is_ok() {} });
        }
    }
    wait_until("the quota to be used", async || get_quota() <= 4).await;
    tokio::time::sleep(millis(300)).await;
    // The first status cannot tell that its request has overtaken others.
    assert!((-4..=4).contains(&get_quota()), "{}", get_quota());
}
