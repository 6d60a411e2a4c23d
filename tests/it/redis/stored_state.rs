//! Key names, expiry, changed rates, and the formats that earlier releases wrote.

use std::net::Ipv4Addr;

use atomic_limiter::http::{Decision, RequestHead, RuleSet};
use atomic_limiter::redis::RedisLimiter;
use atomic_limiter::{Rate, SlidingWindow, TokenBucket};

use super::server::{Node, wait_until};
use super::{count_granted, create_hourly, create_rule_set};
use crate::http::Log;
use crate::support::millis;

pub async fn count_requests(rules: &RuleSet, max_count: usize) -> usize {
    count_requests_from(rules, Ipv4Addr::new(192, 0, 2, 1).to_bits(), max_count).await
}

pub async fn count_requests_from(rules: &RuleSet, address: u32, max_count: usize) -> usize {
    let (uri, headers, mut granted_count) = ("/a".parse().unwrap(), http::HeaderMap::new(), 0);
    for _ in 0..max_count {
        let decision = rules
            .decide_request(&RequestHead::new(
                &http::Method::GET,
                &uri,
                &headers,
                Some(Ipv4Addr::from_bits(address).into()),
            ))
            .await;
        granted_count += usize::from(matches!(decision, Decision::Granted(_)));
    }
    granted_count
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn names_keys_and_prefixes_stay_apart() {
    let node = Node::start_node("").await;
    for (prefix, name, key) in [("", "a:b:c", "d"), ("", "a", "c:b:d"), ("billing", "a", "c:b:d")] {
        assert_eq!(
            count_granted(
                &RedisLimiter::new(
                    node.create_server().with_prefix(prefix),
                    name,
                    create_hourly(1)
                ),
                key,
                2
            )
            .await,
            1
        );
    }
    assert!(node.run_command::<bool>("EXISTS billing:atomic-limiter:a:b:c%3Ab%3Ad"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn foreign_key_is_left_alone() {
    let node = Node::start_node("").await;
    for command in [
        "SET atomic-limiter:n:b:text a",
        "SADD atomic-limiter:n:b:set a",
        "SET atomic-limiter:n:w:text a",
        "RPUSH atomic-limiter:n:w:list a",
    ] {
        node.run_command::<()>(command);
    }
    let bucket = RedisLimiter::new(node.create_server(), "n", create_hourly(3));
    let window =
        RedisLimiter::new(node.create_server(), "n", SlidingWindow::new(Rate::per_hour(3)));
    assert_eq!(
        [count_granted(&bucket, "text", 9).await, count_granted(&bucket, "set", 9).await],
        [3, 3]
    );
    assert_eq!(
        [count_granted(&window, "text", 9).await, count_granted(&window, "list", 9).await],
        [3, 3]
    );
    assert!(window.is_degraded() && node.run_command::<u64>("SCARD atomic-limiter:n:b:set") == 1);
    assert_eq!(node.run_command::<Vec<String>>("LRANGE atomic-limiter:n:w:list 0 -1"), ["a"]);
    // Each of the fallback's reports is rejected, however often it is sent.
    for _ in 0..5 {
        tokio::time::sleep(crate::support::millis(100)).await;
        assert_eq!(count_granted(&bucket, "set", 1).await, 0);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn keys_expire_after_recovery_and_not_before() {
    let (node, brief) = (Node::start_node("").await, Rate::new(1, millis(100)));
    assert!(
        RedisLimiter::new(
            node.create_server(),
            "brief",
            (TokenBucket::new(brief), SlidingWindow::new(brief))
        )
        .try_acquire("k")
        .await
        .is_ok()
    );
    wait_until("expiry", async || node.run_command::<Vec<String>>("KEYS *brief*").is_empty()).await;
    let limiter =
        RedisLimiter::new(node.create_server(), "n", SlidingWindow::new(Rate::per_hour(900)));
    for _ in 0..100 {
        assert_eq!(count_granted(&limiter, "k", 9).await, 9);
        let newest: Vec<u8> = node.run_command("LINDEX atomic-limiter:n:w:k -1");
        let due = f64::from_le_bytes(newest[1..9].try_into().unwrap());
        assert!(node.run_command::<f64>("PEXPIRETIME atomic-limiter:n:w:k") * 1e3 >= due + 3.6e9);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn changed_rate_keeps_permits_during_deploy() {
    let node = Node::start_node("").await;
    let [daily, hourly, larger] = [Rate::per_day(100), Rate::per_hour(100), Rate::per_hour(200)]
        .map(|rate| RedisLimiter::new(node.create_server(), "n", TokenBucket::new(rate)));
    assert_eq!((count_granted(&daily, "k", 10).await, hourly.available("k").await), (10, 90));
    let mut granted_count = 0;
    for limiter in [&daily, &larger].repeat(30) {
        granted_count += count_granted(limiter, "k", 2).await;
    }
    assert_eq!(granted_count, 90);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn evicted_key_is_restored_and_reported() {
    let ((log, _guard), node) = (Log::capture_events(), Node::start_node("").await);
    let limiter = RedisLimiter::new(
        node.create_server(),
        "n",
        (create_hourly(5), SlidingWindow::new(Rate::per_hour(4))),
    );
    assert_eq!(count_granted(&limiter, "k", 3).await, 3);
    node.run_command::<()>("FLUSHALL");
    assert_eq!(count_granted(&limiter, "k", 9).await, 1);
    node.run_command::<()>("FLUSHALL");
    assert_eq!(limiter.available("k").await, 0);
    assert_eq!(log.get_text().matches("maxmemory-policy").count(), 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn unnamed_rules_neither_share_nor_inherit_state() {
    let node = Node::start_node("").await;
    let create_rules = |rules: &str| create_rule_set(&node.get_url(), &format!("rule=[{rules}]"));
    assert_eq!(count_requests(&create_rules("{path='/**', rate='5/h'}"), 3).await, 3);
    assert_eq!(count_requests(&create_rules("{path='/**', rate='7/h'}"), 9).await, 7);
    assert_eq!(
        count_requests(
            &create_rules("{path='/**', rate='3/h'}, {path='**', rate='5 per hour'}"),
            9
        )
        .await,
        2
    );
    assert_eq!(count_requests(&create_rules("{path='/**', rate='3/h'}"), 9).await, 1);
    assert_eq!(
        count_requests(
            &create_rule_set(
                &node.get_url(),
                "redis_prefix='other'\nrule=[{path='/**', rate='5/h'}]"
            ),
            9
        )
        .await,
        5
    );
}

fn pack_format_1(numbers: &[f64]) -> Vec<u8> {
    [1].into_iter().chain(numbers.iter().flat_map(|number| number.to_le_bytes())).collect()
}

/// Stores a bucket that is full in two hours, and a window with three permits, under `name`.
fn store_format_1(connection: &mut impl redis::ConnectionLike, now: f64, name: &str, key: &str) {
    redis::cmd("SET")
        .arg(format!("atomic-limiter:{name}:b:{key}"))
        .arg(pack_format_1(&[now + 7.2e9, 0.0, 1.0, 0.0, now]))
        .exec(connection)
        .unwrap();
    for (first, past_last, expires_at) in [(4.0, 6.0, now + 1e9), (6.0, 7.0, now + 2e9)] {
        let member = pack_format_1(&[first, past_last, expires_at]);
        redis::cmd("ZADD")
            .arg(format!("atomic-limiter:{name}:w:{key}"))
            .arg(expires_at)
            .arg(member)
            .exec(connection)
            .unwrap();
    }
}

/// The bytes of format 1, which every later release must read.
#[tokio::test]
#[ignore = "needs redis-server"]
async fn format_1_opens_whole() {
    let node = Node::start_node("").await;
    store_format_1(
        &mut node.create_client(),
        node.run_command::<Vec<f64>>("TIME")[0] * 1e6,
        "n",
        "k",
    );
    assert_eq!(
        count_granted(&RedisLimiter::new(node.create_server(), "n", create_hourly(5)), "k", 9)
            .await,
        3
    );
    let window =
        RedisLimiter::new(node.create_server(), "n", SlidingWindow::new(Rate::per_hour(5)));
    assert_eq!(count_granted(&window, "k", 9).await, 2);
    for (permits, expected_seconds) in [(2, 1_000), (3, 2_000)] {
        let wait =
            window.try_acquire_n("k", permits).await.unwrap_err().retry_after().unwrap().as_secs();
        assert!((expected_seconds - 30..=expected_seconds).contains(&wait), "{wait}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn format_1_rules_open_under_their_old_names() {
    let (node, cluster) = (Node::start_node("").await, Node::start_cluster().await);
    let now = node.run_command::<Vec<f64>>("TIME")[0] * 1e6;
    let mut cluster_connection = redis::cluster::ClusterClient::new([cluster[0].get_url()])
        .unwrap()
        .get_connection()
        .unwrap();
    for (name, key) in [("/%2A%2A", "all"), ("/%2A%2A%20%232", "ip-192.0.2.1"), ("login", "all")] {
        store_format_1(&mut node.create_client(), now, name, key);
        store_format_1(&mut cluster_connection, now, name, key);
    }
    for url in [node.get_url(), cluster[0].get_url()] {
        let rules = create_rule_set(
            &url,
            "rule=[{path='/**', rate='1/h', burst=9}, {path='/**', rate='5/h', key='ip', policy='sliding-window'}, {name='login', path='/**', rate='1/h', burst=8}]",
        );
        assert_eq!(count_requests(&rules, 9).await, 2, "{url}");
        assert_eq!(rules.get_key_status("/**", "").await.unwrap().remaining, 5);
        assert_eq!(rules.get_key_status("login", "").await.unwrap().remaining, 4);
    }
}

/// Release 0.2 kept a batch for every microsecond with a grant.
#[tokio::test]
#[ignore = "needs redis-server"]
async fn long_list_of_format_2_is_read_in_bounded_steps() {
    let node = Node::start_node("").await;
    // 60,000 batches of one permit, of which half expired 10 minutes ago.
    let fill = "local now = redis.call('TIME')[1] * 1e6 local first = now - 4.2e9
        for index = 1, 60000 do
          local due = index <= 30000 and first + index or now - 6e8 + index * 1e4
          redis.call('RPUSH', KEYS[1], struct.pack('<Bddddddd', 2, due, 1, index, first + 1, 0, first, due + 3.6e9))
        end";
    let key = "atomic-limiter:n:w:k";
    redis::cmd("EVAL").arg(fill).arg(1).arg(key).exec(&mut node.create_client()).unwrap();
    node.run_command::<()>("CONFIG RESETSTAT");
    let limiter =
        RedisLimiter::new(node.create_server(), "n", SlidingWindow::new(Rate::per_hour(60_000)));
    assert_eq!(limiter.available("k").await, 30_000);
    let wait = limiter.try_acquire_n("k", 50_000).await.unwrap_err().retry_after().unwrap();
    assert!((3_480..=3_500).contains(&wait.as_secs()), "{wait:?}");
    limiter.try_acquire_n("k", 29_000).await.unwrap();
    let stats: String = node.run_command("INFO commandstats");
    let range_count =
        stats.split("cmdstat_lrange:calls=").nth(1).unwrap().split(',').next().unwrap();
    assert!(range_count.parse::<u64>().unwrap() < 150, "{stats}");
    let results = futures::future::join_all((0..1_100).map(|_| limiter.try_acquire("k"))).await;
    assert_eq!((results.iter().flatten().count(), limiter.is_degraded()), (1_000, false));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn large_set_of_format_1_keeps_its_permits() {
    let node = Node::start_node("").await;
    let fill = "local now = redis.call('TIME')[1] * 1e6
        for index = 1, 20000 do
          redis.call('ZADD', KEYS[1], index, struct.pack('<Bddd', 1, 2 * index, 2 * index + 2, now + 1e9 + index * 1e4))
        end";
    redis::cmd("EVAL")
        .arg(fill)
        .arg(1)
        .arg("atomic-limiter:n:w:k")
        .exec(&mut node.create_client())
        .unwrap();
    let limiter =
        RedisLimiter::new(node.create_server(), "n", SlidingWindow::new(Rate::per_hour(50_000)));
    assert_eq!(limiter.available("k").await, 10_000);
    let wait = limiter.try_acquire_n("k", 30_000).await.unwrap_err().retry_after().unwrap();
    assert!((1_080..=1_103).contains(&wait.as_secs()), "{wait:?}");
}

fn pack_format_2(numbers: &[f64]) -> Vec<u8> {
    [&[2], &pack_format_1(numbers)[1..]].concat()
}

/// Release 0.2 kept the rates of a list under their positions, from the longest period down.
#[tokio::test]
#[ignore = "needs redis-server"]
async fn format_2_rates_open_from_their_positions() {
    let node = Node::start_node("").await;
    let now = node.run_command::<Vec<f64>>("TIME")[0] * 1e6;
    // For 20/day and 10/h: the period, and the permits that are used.
    for (policy, used_permits) in ["token-bucket", "sliding-window"]
        .into_iter()
        .flat_map(|policy| [(policy, [17.0, 1.0]), (policy, [1.0, 7.0])])
    {
        node.run_command::<()>("FLUSHALL");
        let rates = [
            ("atomic-limiter:n:_:all", 20.0, 8.64e10),
            ("{atomic-limiter:n:_:all}:r1", 10.0, 3.6e9),
        ];
        for ((key, count, period), used) in rates.into_iter().zip(used_permits) {
            let (interval, end) = (period / count, now + period);
            let (command, letter, value) = match policy {
                "token-bucket" => {
                    ("SET", "b", &[now, used * interval, 1.0, interval, period, 0.0, now, end][..])
                }
                _ => ("RPUSH", "w", &[now, used, used, now, 0.0, now, end][..]),
            };
            redis::cmd(command)
                .arg(key.replace('_', letter))
                .arg(pack_format_2(value))
                .exec(&mut node.create_client())
                .unwrap();
        }
        let create_rules = |rates| {
            create_rule_set(
                &node.get_url(),
                &format!("rule=[{{name='n', path='/**', policy='{policy}', rate={rates}}}]"),
            )
        };
        assert_eq!(count_requests(&create_rules("['10/h', '20/day']"), 1).await, 1);
        assert_eq!(
            count_requests(&create_rules("['10/h', '20/day', '4/1000h']"), 9).await,
            2,
            "{policy}"
        );
    }
}
