//! Permits that are charged ahead. Each `Server` stands for a process.

use std::time::{Duration, Instant, UNIX_EPOCH};

use atomic_limiter::http::RuleSet;
use atomic_limiter::redis::{RedisLimiter, RedisPolicy};
use atomic_limiter::*;
use futures::future::join_all;

use super::server::{Node, wait_until};
use super::stored_state::count_requests;
use super::{count_granted, create_hourly, create_rule_set};
use crate::support::millis;

const LIMIT: u64 = 4_000;

fn list_policies() -> [AnyPolicy; 2] {
    let rate = Rate::new(LIMIT, millis(9 * 365 * 86_400_000));
    [TokenBucket::new(rate).into(), FixedWindow::new(rate).into()]
}

fn create_pair<P: RedisPolicy>(node: &Node, policy: P) -> [RedisLimiter<P>; 2] {
    let create_limiter = || RedisLimiter::new(node.create_server(), "n", policy);
    [create_limiter().with_prefetch(), create_limiter()]
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn hot_key_is_decided_locally_and_returns_what_it_holds() {
    let node = Node::start_node("").await;
    for policy in list_policies() {
        let [hot, observer] = create_pair(&node, policy);
        node.run_command::<()>("CONFIG RESETSTAT");
        assert_eq!(count_granted(&hot, "k", 2_000).await, 2_000);
        assert!(node.count_script_calls() < 400, "{} calls", node.count_script_calls());
        hot.refund("k", hot.try_acquire("k").await.unwrap()).await;
        assert!(observer.available("k").await >= LIMIT - 2_000 - LIMIT / 20, "{policy:?}");
        wait_until("the refund", async || observer.available("k").await == LIMIT - 2_000).await;
    }
}

/// Otherwise a bucket would earn the permits back before they are spent.
#[tokio::test]
#[ignore = "needs redis-server"]
async fn permits_are_charged_as_of_end_of_their_hold() {
    let node = Node::start_node("").await;
    let [hot, observer] =
        create_pair(&node, TokenBucket::new(Rate::per_second(100_000)).with_burst(4_000_000));
    wait_until("a charge of most of a second", async || {
        count_granted(&hot, "k", 100).await;
        (3_800_000..3_950_000).contains(&observer.available("k").await)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn key_with_little_traffic_holds_nothing() {
    let node = Node::start_node("").await;
    let [quiet, observer] = create_pair(&node, create_hourly(LIMIT));
    assert_eq!(
        (count_granted(&quiet, "k", 20).await, observer.available("k").await),
        (20, LIMIT - 20)
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn processes_get_exactly_the_limit_whether_they_prefetch_or_not() {
    let node = Node::start_node("").await;
    for policy in list_policies() {
        let limiters = [create_pair(&node, policy), create_pair(&node, policy)].concat();
        let counts = join_all(
            limiters.iter().map(|limiter| count_granted(limiter, "k", 2 * LIMIT as usize)),
        )
        .await;
        assert_eq!(counts.iter().sum::<usize>() as u64, LIMIT, "{counts:?}, {policy:?}");
    }
}

/// Each grant's earliest and latest time since the epoch, in microseconds. Callers pause at random, so
/// that they hold permits while the limit recovers.
async fn collect_grants(policy: impl RedisPolicy, duration: Duration) -> Vec<[u64; 2]> {
    let node = &Node::start_node("").await;
    let (start, read_time) = (Instant::now(), || UNIX_EPOCH.elapsed().unwrap().as_micros() as u64);
    let run_process = async |(limiter, seed): (RedisLimiter<_>, u64)| {
        let (mut rng, mut grants) = (fastrand::Rng::with_seed(seed), Vec::new());
        while start.elapsed() < duration {
            for _ in 0..rng.u32(..400) {
                let earliest = read_time();
                if limiter.try_acquire("k").await.is_ok() {
                    grants.push([earliest, read_time()]);
                }
            }
            tokio::time::sleep(millis(rng.u64(..30))).await;
        }
        grants
    };
    let [[first, plain], [second, _]] = [(); 2].map(|()| create_pair(node, policy));
    join_all([first, second, plain].into_iter().zip(0..).map(run_process)).await.concat()
}

/// Asserts the ceiling, and returns whether the callers got the rate of 800 in `period` microseconds.
async fn check_bucket_spans(period: u64) -> bool {
    let rate = Rate::new(800, Duration::from_micros(period));
    let mut grants = collect_grants(TokenBucket::new(rate), rate.period() * 15 / 4).await;
    grants.sort_unstable_by_key(|[_, latest]| *latest);
    for [start, _] in grants.iter().step_by(3) {
        for ([_, latest], count) in grants.iter().filter(|[earliest, _]| earliest >= start).zip(1..)
        {
            assert!(
                count <= 801 + (latest - start) * 800 / period,
                "{count} in {} µs",
                latest - start
            );
        }
    }
    grants.len() > 2_000
}

/// As `check_bucket_spans`.
async fn check_fixed_windows(period: u64) -> bool {
    let rate = Rate::new(800, Duration::from_micros(period));
    let mut counts = std::collections::HashMap::<u64, u64>::new();
    for [earliest, latest] in collect_grants(FixedWindow::new(rate), rate.period() * 15 / 4).await {
        *counts.entry(latest / period).or_default() +=
            u64::from(earliest / period == latest / period);
    }
    assert!(counts.values().all(|count| *count <= 800), "{counts:?}");
    counts.values().any(|count| *count >= 700)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn ceiling_holds_in_every_span() {
    // On a busy machine, the callers ask often enough only for the slower rate.
    assert!(check_bucket_spans(400_000).await || check_bucket_spans(4_000_000).await);
    assert!(check_fixed_windows(400_000).await || check_fixed_windows(4_000_000).await);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn pause_debt_and_new_policy_stop_held_permits() {
    let node = Node::start_node("").await;
    let [hot, _] = create_pair(&node, create_hourly(100_000));
    assert_eq!(count_granted(&hot, "paused", 500).await, 500);
    hot.select_key("paused").pause_grants(millis(60_000)).await;
    assert_eq!(count_granted(&hot, "paused", 9).await + count_granted(&hot, "k", 500).await, 500);
    assert_eq!(count_granted(&hot, "charged", 500).await, 500);
    hot.select_key("charged").charge_permits(100_000).await;
    assert_eq!(count_granted(&hot, "charged", 9).await, 0);
    hot.set_policy(create_hourly(2));
    assert_eq!(count_granted(&hot, "k", 9).await, 2);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn rule_prefetches_and_charges_all_rates_or_none() {
    let node = Node::start_node("").await;
    let create_rules = || {
        let rules = "{name='a', path='/**', rate='5000/9000h', prefetch=true}, {name='b', path='/**', rate='2000/9000h', prefetch=true}";
        create_rule_set(&node.get_url(), &format!("rule=[{rules}]"))
    };
    assert_eq!(count_requests(&create_rules(), 2_500).await, 2_000);
    assert!(node.count_script_calls() < 800, "{} calls", node.count_script_calls());
    let observer = create_rules();
    wait_until("the refund", async || {
        observer.get_key_status("a", "").await.unwrap().remaining == 3_000
    })
    .await;
}

#[test]
fn other_policies_are_errors() {
    let (url, rate) = ("redis://127.0.0.1:1", Rate::per_second(1_000));
    for policy in [AnyPolicy::from(SlidingWindow::new(rate)), LeakyBucket::new(rate).into()] {
        let limiter = RedisLimiter::new(super::server::create_server(url), "n", policy);
        assert!(limiter.try_with_prefetch().unwrap_err().to_string().contains("fixed windows"));
    }
    for (preamble, expected) in
        [(format!("redis='{url}'"), "sliding window"), (String::new(), "`redis`")]
    {
        let config = format!(
            "{preamble}\nrule=[{{path='/**', rate='9/s', policy='sliding-window', prefetch=true}}]"
        );
        let message =
            RuleSet::from_config(toml::from_str(&config).unwrap()).unwrap_err().to_string();
        assert!(message.contains("prefetch") && message.contains(expected), "{message}");
    }
}
