mod deployments;
mod differential;
mod faults;
mod fleet;
mod outages;
mod plans;
mod prefetch;
mod server;
mod stored_state;
mod waiting;

use atomic_limiter::redis::{RedisLimiter, RedisPolicy, Server};
use atomic_limiter::{AnyPolicy, LeakyBucket, Rate, SlidingWindow, SmoothWarmingUp, TokenBucket};
use server::{Node, wait_until};

use crate::http_sockets::{check_shared_cases, fetch_path, start_actix, start_axum};
use crate::support::millis;

fn create_hourly(burst: u64) -> TokenBucket {
    TokenBucket::new(Rate::per_hour(1)).with_burst(burst)
}

async fn count_granted<P: RedisPolicy>(
    limiter: &RedisLimiter<P>,
    key: &str,
    call_count: usize,
) -> usize {
    let mut granted_count = 0;
    for _ in 0..call_count {
        granted_count += usize::from(limiter.try_acquire(key).await.is_ok());
    }
    granted_count
}

fn create_rule_set(url: &str, settings: &str) -> atomic_limiter::http::RuleSet {
    let config =
        toml::from_str(&format!("redis='{url}'\nredis_timeout='20s'\n{settings}")).unwrap();
    atomic_limiter::http::RuleSet::from_config(config).unwrap()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_processes_get_exactly_the_limit() {
    if let Ok(url) = std::env::var("LIMITER_TEST_URL") {
        let server = Server::from_url(&url).unwrap().with_timeout(millis(20_000));
        let bucket =
            count_granted(&RedisLimiter::new(server.clone(), "n", create_hourly(700)), "k", 500)
                .await;
        let window = count_granted(
            &RedisLimiter::new(server, "n", SlidingWindow::new(Rate::per_hour(600))),
            "k",
            500,
        )
        .await;
        return println!("<{}>", bucket * 1_000 + window);
    }
    let node = Node::start_node("").await;
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command
        .args(["--ignored", "--nocapture", "two_processes_get_exactly"])
        .env("LIMITER_TEST_URL", node.get_url())
        .stdout(std::process::Stdio::piped());
    let outputs = [(); 2]
        .map(|()| command.spawn().unwrap())
        .map(|child| child.wait_with_output().unwrap().stdout);
    let counts = outputs.map(|output| {
        String::from_utf8(output).unwrap().split(['<', '>']).nth(1).unwrap().parse::<u64>().unwrap()
    });
    assert_eq!(counts[0] + counts[1], 700_600);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn refused_flood_stays_local_and_sees_reset() {
    let node = Node::start_node("").await;
    let [first, second] =
        [(); 2].map(|()| RedisLimiter::new(node.create_server(), "n", create_hourly(3)));
    assert_eq!(count_granted(&first, "k", 2_000).await, 3);
    assert!(node.count_script_calls() < 50);
    let voided = second.try_acquire("other").await.unwrap();
    assert!(second.reset("k").await && second.reset("other").await);
    wait_until("the reset", async || first.try_acquire("k").await.is_ok()).await;
    assert_eq!(count_granted(&second, "other", 9).await, 3);
    second.refund("other", voided).await;
    assert_eq!(second.available("other").await, 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn concurrent_calls_are_batched_and_exact() {
    let node = Node::start_node("").await;
    let limiter = RedisLimiter::new(
        Server::from_url(&node.get_url()).unwrap(),
        "n",
        (create_hourly(15_000), SlidingWindow::new(Rate::per_day(16_000))),
    );
    let calls = (0..20_000)
        .map(|_| limiter.clone())
        .map(|limiter| async move { limiter.try_acquire("k").await.is_ok() });
    let results = calls.collect::<tokio::task::JoinSet<_>>().join_all().await;
    assert_eq!(
        (results.iter().filter(|is_granted| **is_granted).count(), limiter.is_degraded()),
        (15_000, false)
    );
    assert!(
        (100..10_000).contains(&node.count_script_calls()),
        "{} calls",
        node.count_script_calls()
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn waiters_are_paced_and_cancel_is_refunded() {
    let node = Node::start_node("").await;
    let (paced, start) = (
        RedisLimiter::new(node.create_server(), "p", LeakyBucket::new(Rate::per_second(50))),
        std::time::Instant::now(),
    );
    let results = futures::future::join_all((0..5).map(|_| paced.acquire("k", 1))).await;
    assert!(results.iter().all(Result::is_ok) && start.elapsed() >= millis(79));
    let slow = RedisLimiter::new(node.create_server(), "s", create_hourly(5));
    slow.try_acquire_n("k", 2).await.unwrap();
    assert!(slow.acquire_timeout("k", 4, millis(60_000)).await.is_err());
    tokio::select! {
        _ = slow.acquire("k", 5) => panic!("the permits are two hours away"),
        () = async {
            wait_until("the reservation", async || slow.available("k").await == 0).await;
            assert_eq!(slow.acquire("k", 6).await.unwrap_err().retry_after(), None);
        } => {}
    }
    wait_until("the refund", async || slow.available("k").await == 3).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn settlement_and_set_policy_reach_waiter() {
    let node = Node::start_node("").await;
    let limiter = RedisLimiter::new(node.create_server(), "n", create_hourly(5));
    let grant = limiter.try_acquire_n("k", 5).await.unwrap();
    let wait_for_reservation = || {
        wait_until("the reservation", async || {
            limiter.select_key("k").get_status().await.reset_after.as_secs() > 5 * 3_600
        })
    };
    let settle = async {
        (wait_for_reservation().await, limiter.select_key("k").settle_grant(grant, 3).await)
    };
    assert!(
        tokio::time::timeout(millis(5_000), async {
            tokio::join!(limiter.acquire("k", 2), settle)
        })
        .await
        .unwrap()
        .0
        .is_ok()
    );
    let raise = async {
        (wait_for_reservation().await, limiter.set_policy(TokenBucket::new(Rate::per_second(50))))
    };
    assert!(
        tokio::time::timeout(millis(5_000), async { tokio::join!(limiter.acquire("k", 2), raise) })
            .await
            .unwrap()
            .0
            .is_ok()
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn default_change_keeps_supplied_policy_of_waiter() {
    let node = Node::start_node("").await;
    let limiter =
        RedisLimiter::new(node.create_server(), "n", TokenBucket::new(Rate::per_second(50)));
    let handle = limiter.select_key("k").with_policy(create_hourly(5));
    handle.try_acquire_n(5).await.unwrap();
    let is_reserved = async || handle.get_status().await.reset_after.as_secs() > 5 * 3_600;
    let change_default = async {
        wait_until("the reservation", is_reserved).await;
        limiter.set_policy(TokenBucket::new(Rate::per_second(100)));
        tokio::time::sleep(millis(300)).await;
    };
    tokio::select! {
        result = handle.acquire(2) => panic!("the waiter got {result:?} under the default"),
        () = change_default => {}
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn refund_at_end_of_pause_keeps_other_reservation() {
    let node = Node::start_node("").await;
    let handle = RedisLimiter::new(node.create_server(), "n", create_hourly(3)).select_key("k");
    let (hour, max_wait) = (millis(3_600_000), std::time::Duration::MAX);
    handle.pause_grants(10 * hour).await;
    handle.reserve(2, max_wait).await.unwrap();
    handle.refund(handle.reserve(1, max_wait).await.unwrap()).await;
    assert!(handle.get_status().await.reset_after > 11 * hour);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn pause_holds_for_other_clients() {
    let node = Node::start_node("").await;
    let [first, second] =
        [(); 2].map(|()| RedisLimiter::new(node.create_server(), "n", create_hourly(5)));
    first.select_key("k").pause_grants(millis(60_000)).await;
    assert!(second.try_acquire("k").await.unwrap_err().retry_after() > Some(millis(30_000)));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn both_frameworks_pass_shared_cases() {
    let (node, cluster) = (Node::start_node("").await, Node::start_cluster().await);
    let create_settings = |url: String| format!("redis='{url}'\nredis_timeout='20s'");
    check_shared_cases(&create_settings(node.get_url()), start_axum).await;
    check_shared_cases(
        &create_settings(cluster[0].get_url().replace("redis", "redis+cluster")),
        start_actix,
    )
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_charge_all_rules_or_none() {
    let (node, cluster) = (Node::start_node("").await, Node::start_cluster().await);
    for url in [node.get_url(), cluster[1].get_url()] {
        let rules = "rule=[{path='/**', rate='5/h'}, {path='/a', rate=['3/h', '9/day'], key='ip', policy='sliding-window'}]";
        let servers = [
            start_axum(create_rule_set(&url, rules)).await,
            start_actix(create_rule_set(&url, rules)).await,
        ];
        for (call, expected) in
            "/a200 /a200 /a200 /a429 /a429 /b200 /b200 /b429".split(' ').enumerate()
        {
            assert_eq!(
                fetch_path(servers[call % 2], &expected[..2]).await[9..12],
                expected[2..],
                "call {call} on {url}"
            );
        }
    }
    assert!(node.count_script_calls() <= 8, "one call for each request");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn concurrent_calls_on_one_key_decide_as_if_in_turn() {
    async fn check_policy<P: RedisPolicy>(node: &Node, policy: P) {
        let server = Server::from_url(&node.get_url()).unwrap().with_timeout(millis(20_000));
        let limiter = RedisLimiter::new(server, "runs", policy);
        let key = limiter.select_key("k");
        let acquire_each = async |costs: Vec<u64>| {
            futures::future::join_all(costs.into_iter().map(|cost| key.try_acquire_n(cost))).await
        };
        // The sum fits, and each grant can be settled by itself.
        let mut grants = acquire_each((0..30).map(|index| 1 + index % 3).collect()).await;
        assert!(grants.iter().all(Result::is_ok));
        assert_eq!(key.get_status().await.remaining, 40);
        key.settle_grant(grants.pop().unwrap().unwrap(), 0).await;
        assert_eq!(key.get_status().await.remaining, 43);
        // The sum does not fit: 14 calls of 3 pass, and then the call of 1 at the end.
        let results = acquire_each([vec![3; 20], vec![1]].concat()).await;
        let outcomes: Vec<_> = results.iter().map(Result::is_ok).collect();
        assert_eq!(outcomes, [vec![true; 14], vec![false; 6], vec![true]].concat());
        assert_eq!(key.get_status().await.remaining, 0);
        // The sum is more than an unused key can ever grant.
        for key in ["a", "b", "c"] {
            // The others gather while the first call is in flight.
            let first = format!("before {key}");
            let keys = std::iter::once(&*first).chain([key; 20]);
            let results =
                futures::future::join_all(keys.map(|key| limiter.try_acquire_n(key, 60))).await;
            assert_eq!(results[1..].iter().flatten().count(), 1, "{policy:?}");
        }
    }
    let node = Node::start_node("").await;
    check_policy(&node, create_hourly(100)).await;
    check_policy(&node, SlidingWindow::new(Rate::per_hour(100))).await;
    check_policy(&node, atomic_limiter::FixedWindow::new(Rate::new(100, millis(365 * 86_400_000))))
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn only_own_grants_since_reset_overrun() {
    let (node, rate) = (Node::start_node("").await, Rate::per_hour(20));
    for policy in [AnyPolicy::from(TokenBucket::new(rate)), SlidingWindow::new(rate).into()] {
        let limiter = RedisLimiter::new(node.create_server(), "reset", policy);
        let [ann, bob] = ["ann", "bob"].map(|key| limiter.select_owned_key(key));
        let stale = ann.try_acquire().await.unwrap();
        assert!(limiter.reset("ann").await);
        let own = ann.try_acquire().await.unwrap();
        ann.settle_grant(stale, 5).await;
        ann.settle_grant(bob.try_acquire_n(0).await.unwrap(), 5).await;
        assert_eq!(ann.available().await, 19, "{policy:?}");
        ann.settle_grant(own, 3).await;
        ann.settle_grant(ann.try_acquire_n(0).await.unwrap(), 5).await;
        assert_eq!(ann.available().await, 12, "{policy:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn any_policy_keeps_its_stored_kind() {
    let (node, rate) = (Node::start_node("").await, Rate::per_hour(20));
    let warming = AnyPolicy::from(SmoothWarmingUp::new(rate, millis(10)));
    assert!(RedisLimiter::try_new(node.create_server(), "any", warming).is_err());
    let limiter =
        RedisLimiter::new(node.create_server(), "any", AnyPolicy::from(TokenBucket::new(rate)));
    limiter.try_acquire_n("ann", 20).await.unwrap();
    for policy in [SlidingWindow::new(rate).into(), LeakyBucket::new(rate).into()] {
        assert!(limiter.select_key("ann").try_with_policy(policy).is_err());
        assert!(limiter.try_set_policy(policy).unwrap_err().to_string().contains("kind"));
    }
    limiter.set_policy(TokenBucket::new(Rate::per_hour(50)).into());
    assert_eq!(limiter.available("ann").await, 0);
}
