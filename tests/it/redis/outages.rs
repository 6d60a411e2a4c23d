//! Connections that close, fall silent or move, and what is granted meanwhile.

use std::sync::atomic::Ordering::Relaxed;

use atomic_limiter::redis::{Fallback, RedisLimiter, Server};
use atomic_limiter::{Rate, SlidingWindow, TokenBucket};

use super::server::{Node, Proxy, create_server, find_free_port, wait_until};
use super::{count_granted, create_hourly};
use crate::http::Log;
use crate::support::{HEAP, millis};

/// The ACL of `docs/redis.md`.
pub const ACL: &str = "~*atomic-limiter:* +eval +evalsha +time +mget +set +del +lindex +llen +lrange +lrem +lset +ltrim +rpush +pexpire +zrange +select +asking +cluster|slots";

fn create_clients(url: &str, burst: u64) -> [RedisLimiter<TokenBucket>; 3] {
    [(); 3].map(|()| {
        RedisLimiter::new(
            Server::from_url(url).unwrap().with_timeout(millis(1_000)),
            "n",
            create_hourly(burst),
        )
    })
}

async fn count_across_clients(
    clients: &[RedisLimiter<TokenBucket>],
    key: &str,
    call_count: usize,
) -> usize {
    futures::future::join_all(clients.iter().map(|client| count_granted(client, key, call_count)))
        .await
        .into_iter()
        .sum()
}

async fn wait_for_recovery(clients: &[RedisLimiter<TokenBucket>]) {
    wait_until("recovery", async || clients.iter().all(|client| !client.is_degraded())).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn closed_connection_causes_no_fallback() {
    let ((log, _guard), node) = (Log::capture_events(), Node::start_node("timeout 1").await);
    let clients = create_clients(&node.get_url(), 30);
    assert_eq!(count_across_clients(&clients, "k", 3).await, 9);
    wait_until("the idle timeout", async || {
        node.run_command::<String>("CLIENT LIST").lines().count() == 1
    })
    .await;
    assert_eq!(count_across_clients(&clients, "k", 3).await, 9);
    node.run_command::<()>("CLIENT KILL TYPE normal");
    node.run_command::<()>("SCRIPT FLUSH");
    assert_eq!((count_across_clients(&clients, "k", 20).await, log.get_text().as_str()), (12, ""));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn blocked_runtime_causes_no_fallback() {
    let node = Node::start_node("").await;
    let config = redis::aio::ConnectionManagerConfig::new().set_response_timeout(None);
    let given = node.create_client().get_connection_manager_with_config(config).await.unwrap();
    for (server, key) in
        [(Server::from_url(&node.get_url()).unwrap(), "url"), (given.into(), "given")]
    {
        let limiter =
            RedisLimiter::new(server.with_fallback(Fallback::GrantAll), "n", create_hourly(1));
        assert!(limiter.try_acquire(key).await.is_ok());
        let (result, ()) = tokio::join!(biased; limiter.try_acquire(key), async { std::thread::sleep(millis(600)) });
        assert!(result.is_err() && !limiter.is_degraded(), "{key}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn resent_call_is_charged_once() {
    let node = Node::start_node("").await;
    let proxy = Proxy::start_proxy(&node).await;
    let limiter = RedisLimiter::new(
        create_server(&proxy.get_url()),
        "n",
        (create_hourly(6), SlidingWindow::new(Rate::per_hour(6))),
    );
    for remaining in (0..6).rev() {
        assert_eq!(limiter.available("k").await, remaining + 1);
        proxy.drop_count.store(1, Relaxed);
        assert!(limiter.try_acquire("k").await.is_ok() && !limiter.is_degraded());
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn slow_replies_cause_no_fallback_under_backlog() {
    let node = Node::start_node("").await;
    let proxy = Proxy::start_proxy(&node).await;
    proxy.delay_millis.store(100, Relaxed);
    let [limiter, ..] = create_clients(&proxy.get_url(), 1_500);
    // The backlog takes longer than the timeout, and no batch does.
    let results = futures::future::join_all((0..2_000).map(|_| limiter.try_acquire("k"))).await;
    assert_eq!((results.iter().flatten().count(), limiter.is_degraded()), (1_500, false));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn silent_connection_is_replaced() {
    let node = Node::start_node("").await;
    let proxy = Proxy::start_proxy(&node).await;
    let clients = create_clients(&proxy.get_url(), 10);
    assert_eq!(count_across_clients(&clients, "before", 9).await, 10);
    proxy.generation.fetch_add(1, Relaxed);
    assert_eq!(count_across_clients(&clients, "during", 1).await, 3);
    wait_for_recovery(&clients).await;
    assert_eq!(count_across_clients(&clients, "after", 9).await, 10);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn demoted_primary_is_replaced_without_fallback() {
    let (old, new) = (Node::start_node("").await, Node::start_node("").await);
    let proxy = Proxy::start_proxy(&old).await;
    let clients = create_clients(&proxy.get_url(), 10);
    assert_eq!(count_across_clients(&clients, "before", 9).await, 10);
    proxy.target_port.store(new.port, Relaxed);
    old.run_command::<()>(&format!("REPLICAOF 127.0.0.1 {}", new.port));
    assert_eq!(count_across_clients(&clients, "after", 9).await, 10);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn fallback_starts_from_last_state() {
    let ((log, _guard), mut node) = (Log::capture_events(), Node::start_node("").await);
    let server = node.create_server();
    let bucket = RedisLimiter::new(server.clone(), "n", TokenBucket::new(Rate::per_day(30)));
    let window = RedisLimiter::new(server.clone(), "n", SlidingWindow::new(Rate::per_day(30)));
    assert_eq!(
        [count_granted(&bucket, "k", 26).await, count_granted(&window, "k", 26).await],
        [26, 26]
    );
    node.kill_process();
    assert_eq!(
        [count_granted(&bucket, "k", 30).await, count_granted(&window, "k", 30).await],
        [4, 4]
    );
    for (fallback, expected) in [(Fallback::GrantAll, 20), (Fallback::RefuseAll, 0)] {
        assert_eq!(
            count_granted(
                &RedisLimiter::new(server.clone().with_fallback(fallback), "n", create_hourly(10)),
                "k",
                20
            )
            .await,
            expected
        );
    }
    let (start, grant) = (HEAP.get().1, window.try_acquire_n("settled", 30).await.unwrap());
    window.select_key("settled").settle_grant(grant, 1).await;
    assert_eq!(window.available("settled").await, 29);
    for key in 0..2_000 {
        assert!(window.try_acquire(&key.to_string()).await.is_ok());
    }
    assert!(HEAP.get().1 - start < 2_000 * 2_000 && server.is_degraded());
    node.restart_process().await;
    wait_until("recovery", async || !server.is_degraded()).await;
    assert_eq!(
        ["not answering", "answering again"].map(|event| log.get_text().matches(event).count()),
        [1, 1]
    );
    // A second outage starts from what Redis was told of the first.
    node.kill_process();
    assert_eq!([window.available("settled").await, bucket.available("k").await], [29, 0]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn failed_auth_recovers_after_first_runtime_ends() {
    let ((log, _guard), node) = (Log::capture_events(), Node::start_node("").await);
    let url = node.get_url().replace("//", "//ann:hunter2@") + "/2";
    let clients = create_clients(&url, 10);
    let first_calls = || {
        tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap()
            .block_on(count_across_clients(&clients[1..], "during", 20))
    };
    assert_eq!(std::thread::scope(|scope| scope.spawn(first_calls).join().unwrap()), 20);
    assert_eq!(count_across_clients(&clients[..1], "during", 20).await, 10);
    node.run_command::<()>(&format!("ACL SETUSER ann on >hunter2 {ACL}"));
    wait_for_recovery(&clients).await;
    assert_eq!(count_across_clients(&clients, "after", 9).await, 10);
    let window = RedisLimiter::new(create_server(&url), "n", SlidingWindow::new(Rate::per_hour(3)));
    let [_, grant, _] = [
        window.try_acquire("k").await,
        window.try_acquire("k").await,
        window.try_acquire("k").await,
    ];
    window.refund("k", grant.unwrap()).await;
    assert!(
        count_granted(&window, "k", 9).await == 1
            && window.reset("k").await
            && !window.is_degraded()
    );
    let config: atomic_limiter::http::Config = toml::from_str(&format!("redis='{url}'")).unwrap();
    let output = format!(
        "{} {config:?} {clients:?} {}",
        log.get_text(),
        Server::from_url("redis://:hunter2@host:port").unwrap_err()
    );
    assert!(output.contains("not answering") && !output.contains("hunter2"), "{output}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn sentinel_failover_keeps_limit() {
    let mut primary = Node::start_node("repl-diskless-sync-delay 0").await;
    let replica = Node::start_node(&format!("replicaof 127.0.0.1 {}", primary.port)).await;
    wait_until("replication", async || {
        replica.run_command::<String>("INFO replication").contains("master_link_status:up")
    })
    .await;
    let sentinel = Node::start_node(&format!("sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 500\nsentinel failover-timeout main 2000", primary.port)).await;
    let clients = create_clients(
        &format!(
            "redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main",
            find_free_port(),
            sentinel.port
        ),
        30,
    );
    assert_eq!(count_across_clients(&clients, "k", 4).await, 12);
    let read_state = |node: &Node| node.run_command::<Option<Vec<u8>>>("GET atomic-limiter:n:b:k");
    wait_until("the replica", async || {
        read_state(&replica) == read_state(&primary)
            && sentinel.run_command::<String>("INFO sentinel").contains("slaves=1")
    })
    .await;
    primary.kill_process();
    assert_eq!(count_across_clients(&clients, "during", 40).await, 90);
    wait_for_recovery(&clients).await;
    assert_eq!(count_across_clients(&clients, "k", 20).await, 18);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn cluster_node_loss_leaves_other_keys_exact() {
    let mut nodes = Node::start_cluster().await;
    let mut clients = create_clients(
        &format!("redis+cluster://127.0.0.1:{},127.0.0.1:{}", nodes[2].port, nodes[0].port),
        10,
    );
    let given = redis::cluster::ClusterClient::new([nodes[0].get_url()])
        .unwrap()
        .get_async_connection()
        .await
        .unwrap();
    clients[2] =
        RedisLimiter::new(Server::from(given).with_timeout(millis(1_000)), "n", create_hourly(10));
    for key in 0..30 {
        assert_eq!(count_across_clients(&clients, &format!("{{tag}}{key}"), 1).await, 3);
    }
    let list_keys = |node: &Node| {
        node.run_command::<Vec<String>>("KEYS *:n:b:*")
            .iter()
            .map(|key| key.replace("atomic-limiter:n:b:%7Btag%7D", "{tag}"))
            .collect::<Vec<_>>()
    };
    let [healthy_keys, lost_keys] = [&nodes[1], &nodes[2]].map(list_keys);
    assert!(healthy_keys.len() > 2 && lost_keys.len() > 2);
    nodes[2].kill_process();
    assert!(
        count_across_clients(&clients, &lost_keys[0], 20).await <= 27
            && clients.iter().all(RedisLimiter::is_degraded)
    );
    for key in healthy_keys {
        assert_eq!(count_across_clients(&clients, &key, 20).await, 7, "{key}");
    }
    nodes[2].restart_process().await;
    wait_for_recovery(&clients).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn tls_url_connects() {
    let directory = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"));
    let [key, certificate] =
        ["key.pem", "certificate.pem"].map(|name| directory.join(name).display().to_string());
    let arguments = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    assert!(
        std::process::Command::new("openssl")
            .args(arguments.split(' '))
            .args(["-keyout", &key, "-out", &certificate])
            .output()
            .unwrap()
            .status
            .success()
    );
    let port = find_free_port();
    let _node = Node::start_node(&format!(
        "tls-port {port}\ntls-cert-file {certificate}\ntls-key-file {key}\ntls-ca-cert-file {certificate}"
    ))
    .await;
    let url = format!("rediss://127.0.0.1:{port}?ca_file={certificate}");
    let clients = create_clients(&format!("{url}&cert_file={certificate}&key_file={key}"), 10);
    assert_eq!(count_across_clients(&clients, "k", 9).await, 10);
    assert!(create_clients(&url, 10)[0].check_connection().await.is_err());
    let [untrusting, ..] = create_clients(&format!("rediss://127.0.0.1:{port}"), 10);
    assert!(untrusting.try_acquire("k").await.is_ok() && untrusting.is_degraded());
    assert!(!untrusting.check_connection().await.unwrap_err().is_outage());
}
