//! Plans, reloads and inspection give the same results in process and on Redis.

use atomic_limiter::http::{
    Admission, Config, Decision, Key, RateLimitLayer, RequestHead, Rule, RuleSet,
};
use atomic_limiter::{Policy, Rate, SlidingWindow, TokenBucket};
use http::{HeaderMap, Method, StatusCode};

use super::server::Node;
use crate::support::millis;

/// The config preambles for the two backends. Each call's state on Redis is apart.
fn list_backends(node: &Node) -> [String; 2] {
    let (url, prefix) = (node.get_url(), fastrand::u64(..));
    [String::new(), format!("redis='{url}'\nredis_timeout='10s'\nredis_prefix='{prefix}'\n")]
}

fn parse_config(backend: &str, settings: &str) -> Config {
    let rule = format!("name='api', path='/**', key='header:k', {settings}");
    toml::from_str(&format!("{backend}rule=[{{ {rule} }}]")).unwrap()
}

fn create_rules(backend: &str, settings: &str) -> RuleSet {
    RuleSet::from_config(parse_config(backend, settings)).unwrap()
}

fn create_selecting_rules(node: Option<&Node>, default: impl Policy, plan: impl Policy) -> RuleSet {
    let rule = Rule::new("/**", default).name("api").key(Key::header("k"));
    let mut builder =
        RateLimitLayer::builder().rule(rule.with_policy_selector(move |_| Some(plan)));
    if let Some(node) = node {
        builder = builder.redis(node.create_server());
    }
    builder.build_rule_set().unwrap()
}

async fn start_request(rules: &RuleSet, key: &str) -> Option<Admission> {
    let (uri, mut headers) = ("/".parse().unwrap(), HeaderMap::new());
    headers.insert("k", key.parse().unwrap());
    let request = RequestHead::new(&Method::GET, &uri, &headers, "192.0.2.1".parse().ok());
    match rules.decide_request(&request).await {
        Decision::Granted(admission) => Some(admission),
        Decision::Refused(_) => None,
    }
}

async fn count_granted(rules: &RuleSet, key: &str) -> usize {
    let mut granted_count = 0;
    for _ in 0..25 {
        granted_count += usize::from(start_request(rules, key).await.is_some());
    }
    granted_count
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn edited_rate_list_keeps_longest_rate_state() {
    let node = Node::start_node("").await;
    for policy in ["token-bucket", "sliding-window"] {
        for backend in list_backends(&node) {
            let settings = |rates| format!("policy='{policy}', rate={rates}");
            let rules = create_rules(&backend, &settings("'5/day'"));
            assert_eq!(count_granted(&rules, "a").await, 5);
            for rates in ["['100/10ms', '5/day']", "['5/day', '100/10ms']", "'5/day'"] {
                rules.reload_config(parse_config(&backend, &settings(rates))).unwrap();
                tokio::time::sleep(millis(20)).await;
                assert_eq!(count_granted(&rules, "a").await, 0, "{policy} {rates} {backend}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn added_rate_starts_unused_and_others_keep_their_state() {
    let node = Node::start_node("").await;
    for policy in ["token-bucket", "sliding-window", "fixed-window"] {
        for backend in list_backends(&node) {
            let settings = |rates| format!("policy='{policy}', rate={rates}");
            let rules = create_rules(&backend, &settings("'10/1000h'"));
            start_request(&rules, "a").await.unwrap();
            for (rates, key, expected) in [
                ("['10/1000h', '20/9000h']", "a", 9),
                ("['10/1000h', '20/9000h']", "b", 10),
                ("['40/100h', '20/9000h']", "a", 11),
                ("['40/100h', '99/50000h', '20/9000h']", "b", 10),
                ("'40/100h'", "a", 25),
                ("'40/100h'", "a", 4),
            ] {
                rules.reload_config(parse_config(&backend, &settings(rates))).unwrap();
                assert_eq!(
                    count_granted(&rules, key).await,
                    expected,
                    "{policy} {rates} {backend}"
                );
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn rate_of_override_follows_its_period() {
    let node = Node::start_node("").await;
    for policy in ["token-bucket", "sliding-window", "fixed-window"] {
        for backend in list_backends(&node) {
            let settings = |[a, b]: [&str; 2]| {
                format!("policy='{policy}', rate='99/h', overrides={{ a={a}, b={b} }}")
            };
            let rules = create_rules(&backend, &settings(["'10/9000h'", "'90/9000h'"]));
            let count_both =
                async || [count_granted(&rules, "a").await, count_granted(&rules, "b").await];
            assert_eq!(count_both().await, [10, 25]);
            for (plans, expected) in [
                (["['10/9000h', '90/1000h']", "['90/9000h', '10/1000h']"], [0, 10]),
                (["'10/9000h'", "'10/1000h'"], [0, 0]),
            ] {
                rules.reload_config(parse_config(&backend, &settings(plans))).unwrap();
                assert_eq!(count_both().await, expected, "{policy} {plans:?} {backend}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn rate_added_in_rolling_deploy_holds_on_new_replicas() {
    let node = Node::start_node("").await;
    let [_, backend] = list_backends(&node);
    let [old, new] = ["'9/20ms'", "['9/20ms', '5/day']"]
        .map(|rates| create_rules(&backend, &format!("policy='sliding-window', rate={rates}")));
    let mut granted_count = 0;
    for _ in 0..13 {
        start_request(&old, "a").await.unwrap();
        granted_count += usize::from(start_request(&new, "a").await.is_some());
        tokio::time::sleep(millis(25)).await;
    }
    assert_eq!(granted_count, 5);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn reload_of_timeout_keeps_state_during_outage() {
    let mut node = Node::start_node("").await;
    let [_, backend] = list_backends(&node);
    let rules = create_rules(&backend, "rate='5/h'");
    start_request(&rules, "a").await.unwrap();
    node.kill_process();
    assert_eq!(count_granted(&rules, "a").await, 4);
    rules.reload_config(parse_config(&backend.replace("10s", "9s"), "rate='5/h'")).unwrap();
    assert_eq!(count_granted(&rules, "a").await, 0);
    rules
        .reload_config(parse_config(&(backend + "redis_fallback='grant-all'\n"), "rate='5/h'"))
        .unwrap();
    assert_eq!(count_granted(&rules, "a").await, 25);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn override_applies_to_address_and_after_reset() {
    let node = Node::start_node("").await;
    for backend in list_backends(&node) {
        let rules =
            create_rules(&backend, "rate='2/h', overrides={ pro='20/h', '192.0.2.1'='7/h' }");
        for (key, expected) in [("free", 2), ("pro", 20), ("", 7)] {
            assert_eq!(count_granted(&rules, key).await, expected, "{key} {backend}");
        }
        assert!(rules.reset_key("api", "pro").await);
        assert_eq!(count_granted(&rules, "pro").await, 20, "{backend}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn inspection_leaves_selected_plan_unchanged() {
    let node = Node::start_node("").await;
    let (fast, slow) = (Rate::new(10, millis(20)), Rate::per_hour(10));
    for node in [None, Some(&node)] {
        let windows =
            create_selecting_rules(node, SlidingWindow::new(fast), SlidingWindow::new(slow));
        let slow_bucket = TokenBucket::new(Rate::per_day(1_000));
        let buckets =
            create_selecting_rules(node, slow_bucket, TokenBucket::new(Rate::new(10, millis(200))));
        assert_eq!(count_granted(&windows, "a").await, 10);
        start_request(&buckets, "a").await.unwrap();
        buckets.get_key_status("api", "a").await.unwrap();
        // Past the expiry of the bucket's key, and of the window's cached refusal.
        tokio::time::sleep(millis(1_100)).await;
        windows.get_key_status("api", "a").await.unwrap();
        assert_eq!(count_granted(&windows, "a").await, 0);
        assert!(count_granted(&buckets, "a").await >= 10);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn inspection_covers_every_rate_of_selected_plan() {
    let node = Node::start_node("").await;
    let [daily, hourly] = [Rate::per_day(100), Rate::per_hour(3)].map(TokenBucket::new);
    let local = create_selecting_rules(None, daily, (daily, hourly));
    assert_eq!(count_granted(&local, "a").await, 3);
    assert_eq!(local.get_key_status("api", "a").await.unwrap().remaining, 0);

    let [first, second] =
        [(); 2].map(|()| create_selecting_rules(Some(&node), daily, (daily, hourly)));
    assert_eq!(count_granted(&first, "a").await, 3);
    assert!(second.reset_key("api", "a").await);
    assert_eq!(count_granted(&second, "a").await, 3);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn settlement_after_reload_keeps_new_rate() {
    let node = Node::start_node("").await;
    for policy in ["token-bucket", "sliding-window"] {
        for backend in list_backends(&node) {
            let settings =
                |rate| format!("policy='{policy}', rate='{rate}', charge_statuses=[401]");
            let rules = create_rules(&backend, &settings("10/20ms"));
            let admission = start_request(&rules, "a").await.unwrap();
            rules.reload_config(parse_config(&backend, &settings("5/h"))).unwrap();
            assert!(count_granted(&rules, "a").await >= 4);
            tokio::time::sleep(millis(30)).await;
            admission.finish_response(StatusCode::OK, None, &mut HeaderMap::new()).await;
            tokio::time::sleep(millis(30)).await;
            assert!(count_granted(&rules, "a").await <= 1, "{policy} {backend}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn queued_requests_get_reloaded_rate() {
    let node = Node::start_node("").await;
    for backend in list_backends(&node) {
        let settings = |rate| format!("rate='{rate}', burst=1, max_wait='5h'");
        let rules = create_rules(&backend, &settings("1/h"));
        start_request(&rules, "a").await.unwrap();
        let requests = futures::future::join_all([(); 3].map(|()| start_request(&rules, "a")));
        let reload = async {
            tokio::time::sleep(millis(200)).await;
            rules.reload_config(parse_config(&backend, &settings("100/s"))).unwrap();
        };
        let finished =
            tokio::time::timeout(millis(20_000), async { tokio::join!(requests, reload) });
        assert!(finished.await.unwrap().0.iter().all(Option::is_some), "{backend}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn refund_without_policy_keeps_supplied_policy() {
    let node = Node::start_node("").await;
    let default = TokenBucket::new(Rate::per_second(1_000));
    let limiter = atomic_limiter::redis::RedisLimiter::new(node.create_server(), "n", default);
    let handle = limiter.select_key("a").with_policy(TokenBucket::new(Rate::per_hour(10)));
    let grant = handle.try_acquire_n(2).await.unwrap();
    handle.try_acquire_n(8).await.unwrap();
    limiter.refund("a", grant).await;
    tokio::time::sleep(millis(30)).await;
    assert!((1..=2).contains(&handle.available().await));
}

#[cfg(feature = "calendar")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn quota_beside_bucket_holds_and_resets() {
    let node = Node::start_node("").await;
    for backend in list_backends(&node) {
        let rules = create_rules(
            &backend,
            "rate=['100/s', { rate='7/month', time_zone='Pacific/Chatham' }]",
        );
        assert_eq!(
            [count_granted(&rules, "a").await, count_granted(&rules, "b").await],
            [7, 7],
            "{backend}"
        );
        assert_eq!(rules.get_key_status("api", "a").await.unwrap().remaining, 0);
        assert!(rules.reset_key("api", "a").await);
        assert_eq!(
            [count_granted(&rules, "a").await, count_granted(&rules, "b").await],
            [7, 0],
            "{backend}"
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn larger_count_does_not_forgive_overrun_of_large_window() {
    const COUNT: u64 = 150_000_000_000;
    let node = Node::start_node("").await;
    let create_policy = |count| SlidingWindow::new(Rate::per_hour(count));
    let limiter = atomic_limiter::redis::RedisLimiter::new(
        node.create_server(),
        "tokens",
        create_policy(COUNT),
    );
    let key = limiter.select_key("k");
    key.settle_grant(key.try_acquire_n(COUNT).await.unwrap(), 5 * COUNT).await;
    limiter.set_policy(create_policy(4 * COUNT));
    let wait = key.try_acquire().await.unwrap_err().retry_after().unwrap();
    assert_eq!(wait.as_secs().div_ceil(3_600), 4);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn operator_lists_reads_and_blocks_keys() {
    let node = Node::start_node("").await;
    crate::http_lifecycle::check_operations(&list_backends(&node)[1]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn block_holds_on_other_replica_and_is_not_extended() {
    let node = Node::start_node("").await;
    let [_, backend] = list_backends(&node);
    let [own, other] = ["1h", "9h"]
        .map(|time| create_rules(&backend, &format!("rate='2/50ms', block_for='{time}'")));
    futures::future::join_all([(); 9].map(|()| start_request(&own, "a"))).await;
    tokio::time::sleep(millis(200)).await;
    assert_eq!(count_granted(&other, "a").await, 0);
    assert_eq!(
        other.get_key_status("api", "a").await.unwrap().reset_after.as_secs().div_ceil(3_600),
        1
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn block_applies_to_unused_plan_and_to_listed_digest() {
    let node = Node::start_node("").await;
    let [own, plan] = [Rate::per_minute(2), Rate::per_hour(9)].map(TokenBucket::new);
    for node in [None, Some(&node)] {
        let rules = create_selecting_rules(node, own, plan);
        assert!(rules.block_key("api", "a", millis(600_000)).await);
        assert_eq!([count_granted(&rules, "a").await, count_granted(&rules, "b").await], [0, 9]);
    }
    for backend in list_backends(&node) {
        let rules = create_rules(&backend, "rate='2/m', overrides={vip=['5/h', '9/day']}");
        start_request(&rules, "vip").await.unwrap();
        let (digest, _) = rules.list_limited_keys("api").unwrap().remove(0);
        assert_eq!(rules.get_key_status("api", &digest).await.unwrap().remaining, 4, "{backend}");
        assert!(rules.block_key("api", &digest, millis(600_000)).await);
        assert_eq!(count_granted(&rules, "vip").await, 0, "{backend}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn first_request_after_reset_is_refunded() {
    let node = Node::start_node("").await;
    for backend in list_backends(&node) {
        let rules = create_rules(&backend, "rate='1/h', charge_statuses=[401]");
        start_request(&rules, "a").await.unwrap();
        assert!(rules.reset_key("api", "a").await);
        let admission = start_request(&rules, "a").await.unwrap();
        admission.finish_response(StatusCode::OK, None, &mut HeaderMap::new()).await;
        assert_eq!(count_granted(&rules, "a").await, 1, "{backend}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn remembered_refusal_advises_longest_known_wait() {
    let node = Node::start_node("").await;
    let config = format!(
        "{}rule=[{{path='/**', rate='1/m'}}, {{path='/b', rate='1/h'}}]",
        list_backends(&node)[1]
    );
    let layer = RateLimitLayer::from_config(toml::from_str(&config).unwrap()).unwrap();
    let mut minutes = Vec::new();
    for line in ["GET /b", "GET /a", "GET /b"] {
        let response = crate::http::start_request(&layer, crate::http_fields::parse_request(line))
            .await
            .unwrap();
        let seconds = response
            .headers()
            .get("retry-after")
            .map(|value| value.to_str().unwrap().parse::<u64>().unwrap());
        minutes.extend(seconds.map(|seconds| (seconds + 30) / 60));
    }
    assert_eq!(minutes, [1, 60]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn outer_load_shedding_sees_inner_capacity() {
    use tower::{Service, ServiceBuilder, ServiceExt};

    let node = Node::start_node("").await;
    for backend in list_backends(&node) {
        let layer = RateLimitLayer::from(create_rules(&backend, "rate='999/h'"));
        let handler =
            tower::service_fn(async |_| Ok::<_, tower::BoxError>(http::Response::new(())));
        let service =
            ServiceBuilder::new().load_shed().layer(layer).concurrency_limit(2).service(handler);
        let mut responses = Vec::new();
        for mut service in std::iter::repeat_n(service, 100) {
            responses.push(
                service.ready().await.unwrap().call(crate::http_fields::parse_request("GET /")),
            );
        }
        assert_eq!(
            futures::future::join_all(responses).await.iter().flatten().count(),
            2,
            "{backend}"
        );
    }
}
