//! Clusters, proxies, sentinels, credentials and forks.

use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use atomic_limiter::redis::{RedisLimiter, Server};
use atomic_limiter::{Rate, SlidingWindow};
use futures::future::join_all;

use super::server::{Node, create_server, find_free_port, wait_until};
use super::stored_state::{count_requests, count_requests_from};
use super::{count_granted, create_hourly, create_rule_set};
use crate::http::Log;

fn read_statistic(node: &Node, name: &str) -> u64 {
    let info: String = node.run_command("INFO stats");
    let line = info.lines().find_map(|line| line.strip_prefix(name));
    line.unwrap().trim_start_matches(':').parse().unwrap()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn migrating_slot_is_followed_without_fallback() {
    let nodes = Node::start_cluster().await;
    let limiters =
        [(); 2].map(|()| RedisLimiter::new(nodes[0].create_server(), "n", create_hourly(20)));
    assert_eq!(count_granted(&limiters[0], "old", 4).await, 4);
    nodes.iter().for_each(|node| node.run_command("CONFIG RESETSTAT"));
    for (index, key) in ["old", "new"].into_iter().enumerate() {
        let slot: u16 = nodes[0].run_command(&format!("CLUSTER KEYSLOT atomic-limiter:n:b:{key}"));
        let owner = [5_461, 10_923].partition_point(|first_slot| *first_slot <= slot);
        let (source, target) = (&nodes[owner], &nodes[(owner + 1) % 3]);
        let [source_id, target_id] =
            [source, target].map(|node| node.run_command::<String>("CLUSTER MYID"));
        target.run_command::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
        source.run_command::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
        let counts = join_all(limiters.iter().map(|limiter| count_granted(limiter, key, 30))).await;
        assert_eq!(counts[0] + counts[1], [16, 20][index], "{key}");
    }
    assert!(!limiters.iter().any(RedisLimiter::is_degraded));
    assert!(nodes.iter().all(|node| read_statistic(node, "total_connections_received") < 20));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn cluster_that_refuses_to_list_slots_is_shared() {
    let ((log, _guard), nodes) = (Log::capture_events(), Node::start_cluster().await);
    nodes.iter().for_each(|node| node.run_command("ACL SETUSER default -cluster|slots"));
    let limiters =
        [0, 1].map(|index| RedisLimiter::new(nodes[index].create_server(), "n", create_hourly(5)));
    for key in ["a", "b", "c", "d"] {
        assert_eq!(
            count_granted(&limiters[0], key, 9).await + count_granted(&limiters[1], key, 9).await,
            5
        );
    }
    assert!(log.get_text().contains("CLUSTER SLOTS") && !limiters[0].is_degraded());
}

#[tokio::test]
#[ignore = "needs redis-server and nutcracker"]
async fn sharding_proxy_keeps_one_state() {
    let (nodes, port) = (join_all([""; 4].map(Node::start_node)).await, find_free_port());
    let servers: String =
        nodes.iter().map(|node| format!("   - 127.0.0.1:{}:1\n", node.port)).collect();
    let path = format!("{}/nutcracker.yml", env!("CARGO_TARGET_TMPDIR"));
    let config = format!(
        "pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  distribution: modula\n  servers:\n{servers}"
    );
    std::fs::write(&path, config).unwrap();
    let arguments = ["-c", &path, "-a", "127.0.0.1", "-s", &find_free_port().to_string()];
    let mut proxy =
        Command::new("/usr/sbin/nutcracker").args(arguments).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the proxy", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok())
        .await;
    let mut granted_count = 0;
    for _ in 0..8 {
        let info = redis::IntoConnectionInfo::into_connection_info(("127.0.0.1", port)).unwrap();
        let settings = info.redis_settings().clone().set_skip_set_lib_name();
        let client = redis::Client::open(info.set_redis_settings(settings)).unwrap();
        let connection = client.get_multiplexed_async_connection().await.unwrap();
        granted_count +=
            count_granted(&RedisLimiter::new(connection, "n", create_hourly(5)), "k", 9).await;
    }
    proxy.kill().and_then(|()| proxy.wait()).unwrap();
    assert_eq!(granted_count, 5);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn planned_failover_moves_calls_to_new_primary() {
    let primary = Node::start_node("repl-diskless-sync-delay 0").await;
    let replica = Node::start_node(&format!("replicaof 127.0.0.1 {}", primary.port)).await;
    let has_info = |node: &Node, line| node.run_command::<String>("INFO").contains(line);
    wait_until("replication", async || has_info(&replica, "master_link_status:up")).await;
    let sentinel =
        Node::start_node(&format!("sentinel monitor main 127.0.0.1 {} 1", primary.port)).await;
    let url = format!("redis+sentinel://127.0.0.1:{}/main", sentinel.port);
    let limiter = RedisLimiter::new(create_server(&url), "n", create_hourly(100_000));
    limiter.check_connection().await.unwrap();
    let start_failover =
        || redis::cmd("SENTINEL").arg(&["FAILOVER", "main"]).exec(&mut sentinel.create_client());
    wait_until("the fail-over", async || start_failover().is_ok()).await;
    wait_until("a call on the new primary", async || {
        limiter.try_acquire("k").await.unwrap();
        replica.count_script_calls() > 0
    })
    .await;
    // The sentinel demotes it only some seconds later.
    assert!(has_info(&primary, "role:master") && !limiter.is_degraded());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn rotated_password_is_asked_for_again() {
    let (node, password) = (Node::start_node("").await, Arc::new(Mutex::new("")));
    let current = Arc::clone(&password);
    let get_credentials = move || {
        std::future::ready(Ok::<_, String>(("ann".into(), current.lock().unwrap().to_string())))
    };
    let server = Server::from_url_with_credentials(&node.get_url(), get_credentials).unwrap();
    let limiter = RedisLimiter::new(
        server.with_timeout(crate::support::millis(20_000)),
        "n",
        create_hourly(5),
    );
    for next in ["first", "second"] {
        node.run_command::<()>(&format!("ACL SETUSER ann on resetpass >{next} ~* +@all"));
        *password.lock().unwrap() = next;
        node.run_command::<()>("CLIENT KILL USER ann");
        assert!(limiter.try_acquire("k").await.is_ok() && !limiter.is_degraded());
        assert!(node.run_command::<String>("CLIENT LIST").contains("user=ann"));
    }
}

/// It runs in a process of its own, where no other test holds a lock during the fork.
#[cfg(unix)]
#[test]
#[ignore = "needs redis-server"]
fn forked_child_decides_on_redis() {
    if std::env::var("LIMITER_TEST_FORK").is_err() {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--ignored", "forked_child"]).env("LIMITER_TEST_FORK", "1");
        let output = command.output().unwrap();
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let node = runtime.block_on(Node::start_node(""));
    let limiter = RedisLimiter::new(node.create_server(), "n", create_hourly(9));
    let count_calls =
        |call_count| futures::executor::block_on(count_granted(&limiter, "k", call_count));
    assert_eq!(count_calls(2), 2);
    std::thread::sleep(crate::support::millis(100));
    let mut status = 0;
    // SAFETY: the other threads are idle, and the child exits without unwinding.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(30);
                libc::_exit(count_calls(3) as i32)
            }
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    assert_eq!((libc::WEXITSTATUS(status), count_calls(9)), (3, 4));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn many_rules_and_clients_fit_in_batches() {
    let node = Node::start_node("").await;
    let create_rule =
        |index| format!("{{name='r{index}', path='/**', key='ip', rate=['2/h', '3/day']}},");
    let rules = create_rule_set(
        &node.get_url(),
        &format!("rule=[{}]", (0..32).map(create_rule).collect::<String>()),
    );
    let counts = join_all((0..400).map(|client| count_requests_from(&rules, client, 1))).await;
    assert_eq!((counts.iter().sum::<usize>(), rules.is_degraded()), (400, false));
    assert_eq!(count_requests_from(&rules, 7, 3).await, 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn max_keys_bounds_what_process_adds() {
    let ((log, _guard), node) = (Log::capture_events(), Node::start_node("").await);
    let create_rules = |rate| {
        create_rule_set(
            &node.get_url(),
            &format!("rule=[{{name='n', path='/**', key='ip', rate='{rate}', max_keys=50}}]"),
        )
    };
    let (rules, other) = (create_rules("3/h"), create_rules("3/h"));
    assert_eq!(count_requests(&other, 2).await, 2);
    join_all((0..400).map(|client| count_requests_from(&rules, client, 1))).await;
    assert_eq!(node.run_command::<Vec<String>>("KEYS *:n:b:*").len(), 51);
    assert!(rules.is_degraded() && log.get_text().contains("max_keys"));
    // A key that exists is still shared, and a new one is limited in process.
    assert_eq!(
        (count_requests(&rules, 9).await, count_requests_from(&rules, 500, 9).await <= 3),
        (1, true)
    );

    node.run_command::<()>("FLUSHALL");
    let brief = create_rules("3/30ms");
    join_all((0..400).map(|client| count_requests_from(&brief, client, 1))).await;
    wait_until("room for a key", async || {
        count_requests(&brief, 1).await == 1 && !brief.is_degraded()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn window_of_any_count_keeps_short_list() {
    let node = Node::start_node("").await;
    let policy = SlidingWindow::new(Rate::per_hour(1 << 40));
    let limiter = RedisLimiter::new(node.create_server(), "n", policy);
    assert_eq!(count_granted(&limiter, "k", 1_500).await, 1_500);
    assert!((1_024..1_040).contains(&node.run_command::<u64>("LLEN atomic-limiter:n:w:k")));
    limiter.refund("k", limiter.try_acquire_n("k", 1 << 39).await.unwrap()).await;
    assert_eq!(limiter.available("k").await, (1 << 40) - 1_500);
}
