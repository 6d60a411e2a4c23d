//! Holds the script to the in-process policies.

use std::collections::VecDeque;
use std::sync::OnceLock;
use std::time::Duration;

use atomic_limiter::redis::{RedisLimiter, RedisPolicy, Server};
use atomic_limiter::{
    Clock, Denied, FixedWindow, Grant, KeyedLimiter, LeakyBucket, ManualClock, Rate, SlidingWindow,
    SmoothBursty, TokenBucket,
};
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{Arg, Cmd, Pipeline, RedisFuture, Value};

use super::server::Node;

/// 2027-03-05, some days before daylight saving time starts in New York.
const START_SECONDS: u64 = 1_804_240_007;

const PRELUDE: &str =
    "local real = redis local redis = { pcall = real.pcall, call = function(name, ...)
  if name == 'TIME' then return { 0, ARGV[#ARGV] } end
  local reply = real.call(name, ...)
  if name == 'SET' or name == 'PEXPIRE' then real.call('PERSIST', (...)) end
  return reply end } ";

/// Runs the shipped script with `TIME` answered by a manual clock, and no expiry.
#[derive(Clone)]
struct ManualTimeConnection(MultiplexedConnection, ManualClock);

impl ConnectionLike for ManualTimeConnection {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        let words: Vec<_> = command
            .args_iter()
            .filter_map(|word| if let Arg::Simple(word) = word { Some(word) } else { None })
            .collect();
        static SCRIPT: OnceLock<redis::Script> = OnceLock::new();
        if words[0] == b"EVAL" {
            SCRIPT.get_or_init(|| {
                redis::Script::new(&[PRELUDE, str::from_utf8(words[1]).unwrap()].concat())
            });
        }
        let Some(script) = SCRIPT.get() else { return self.0.req_packed_command(command) };
        let key_count: usize = str::from_utf8(words[2]).unwrap().parse().unwrap();
        let (keys, arguments) = words[3..].split_at(key_count);
        let mut invocation = script.key(keys);
        invocation.arg(arguments).arg(START_SECONDS * 1_000_000 + self.1.now_nanos() / 1_000);
        Box::pin(async move { invocation.invoke_async(&mut self.0).await })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        _: &'a Pipeline,
        _: usize,
        _: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        unreachable!("the limiter sends no pipelines")
    }

    fn get_db(&self) -> i64 {
        0
    }
}

async fn create_manual_server(node: &Node) -> (Server, ManualClock) {
    let clock =
        ManualClock::with_system_time(std::time::UNIX_EPOCH + Duration::from_secs(START_SECONDS));
    let connection = node.create_client().get_multiplexed_async_connection().await.unwrap();
    let server = Server::from(ManualTimeConnection(connection, clock.clone()));
    (server.with_timeout(Duration::from_secs(20)), clock)
}

/// Runs every operation on both, under any of `policies`.
async fn compare_policies<P: RedisPolicy>(node: &Node, policies: &[P], rate: Rate) {
    let (server, clock) = create_manual_server(node).await;
    let (mut policy, mut random) = (policies[0], fastrand::Rng::with_seed(9));
    let (local, remote) = (
        KeyedLimiter::with_clock(policy, clock.clone()),
        RedisLimiter::new(server.clone(), &format!("{policies:?}"), policy),
    );
    let to_micros = |result: &Result<Grant, Denied>| match result {
        Ok(grant) => Ok(grant.delay().as_nanos().div_ceil(1_000)),
        Err(denied) => Err(denied.retry_after().map(|wait| wait.as_nanos().div_ceil(1_000))),
    };
    let step = (rate.period().as_micros() as u64 / rate.count()).max(1);
    // In process, a grant records the bucket's level in 32 bits, which rounds a day's refunds down.
    // Each change of policy can add a microsecond.
    let mut rounding_micros = rate.period().as_micros() >> 29;
    let mut open = VecDeque::new();
    clock.advance(Duration::from_secs(10));
    for call in 0..500 {
        let (ours, theirs, context) = (
            local.select_key(&0).with_policy(policy),
            remote.select_key("k"),
            format!("{policy:?}, call {call}"),
        );
        clock.advance(Duration::from_micros(
            [1, 1, step, 1 + random.u64(..step * 6)][random.usize(..4)],
        ));
        // This also replaces a cached refusal, which is timed on the real clock.
        let (our_status, their_status) = (ours.get_status(), theirs.get_status().await);
        assert_eq!(
            (their_status.limit, their_status.remaining),
            (our_status.limit, our_status.remaining),
            "{context}"
        );
        assert!(
            their_status.reset_after.abs_diff(our_status.reset_after).as_micros()
                <= 2 + rounding_micros,
            "{their_status:?}, not {our_status:?}: {context}"
        );
        // In process, a tuple's grant records its bucket's level in 15 bits, too few to match in debt.
        let is_tuple_in_debt = context.starts_with('(') && our_status.reset_after > rate.period();
        let n = [1, 2, random.u64(..=rate.count() + 1)][random.usize(..3)];
        match random.u8(..24) {
            0 => (ours.charge_permits(n), theirs.charge_permits(n).await).1,
            1 => {
                (
                    ours.pause_grants(Duration::from_micros(step * 2)),
                    theirs.pause_grants(Duration::from_micros(step * 2)).await,
                )
                    .1
            }
            // An idle key may have been evicted, and would then start full under the new policy.
            2 if policies.len() > 1 && !our_status.reset_after.is_zero() => {
                policy = policies[random.usize(..policies.len())];
                local.select_key(&0).set_policy(policy);
                remote.set_policy(policy);
                rounding_micros += 1;
                // A pause of no length stores the conversion now.
                theirs.pause_grants(Duration::ZERO).await;
                open.clear();
            }
            3..=8 if !open.is_empty() && !is_tuple_in_debt => {
                let (our_grant, their_grant): (Grant, Grant) =
                    if random.bool() { open.pop_back() } else { open.pop_front() }.unwrap();
                let actual_permits = random.u64(..=our_grant.get_permits() + 1);
                ours.settle_grant(our_grant, actual_permits);
                theirs.settle_grant(their_grant, actual_permits).await;
            }
            _ => {
                let max_wait = Duration::from_micros([0, step * 4][random.usize(..2)]);
                let (our_result, their_result) =
                    (ours.reserve(n, max_wait), theirs.reserve(n, max_wait).await);
                // A conversion rounds to the script's resolution, which is coarser.
                match (to_micros(&their_result), to_micros(&our_result)) {
                    (Ok(theirs), Ok(ours)) | (Err(Some(theirs)), Err(Some(ours)))
                        if rounding_micros > 0 =>
                    {
                        assert!(
                            theirs.abs_diff(ours) <= 2 + rounding_micros,
                            "{theirs} µs, not {ours} µs: {context}"
                        )
                    }
                    (theirs, ours) => assert_eq!(theirs, ours, "{context}"),
                }
                open.extend(our_result.ok().zip(their_result.ok()));
            }
        }
    }
    assert!(!server.is_degraded());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn script_agrees_with_algorithms_to_the_microsecond() {
    let node = Node::start_node("").await;
    for rate in [Rate::per_second(3), Rate::per_second(7), Rate::per_minute(90), Rate::per_day(5)] {
        let doubled = Rate::new(2 * rate.count(), rate.period());
        compare_policies(&node, &[TokenBucket::new(rate)], rate).await;
        compare_policies(&node, &[LeakyBucket::new(rate).with_queue(3)], rate).await;
        compare_policies(&node, &[SlidingWindow::new(rate)], rate).await;
        compare_policies(&node, &[rate, doubled].map(TokenBucket::new), rate).await;
        compare_policies(&node, &[FixedWindow::new(rate)], rate).await;
        compare_policies(&node, &[rate, doubled].map(FixedWindow::new), rate).await;
    }
    let [fast, even, slow] = [600_000_000, 8, 4].map(Rate::per_second);
    compare_policies(&node, &[TokenBucket::new(fast)], fast).await;
    compare_policies(&node, &[even, slow].map(SmoothBursty::new), even).await;
    compare_policies(&node, &[even, slow].map(SlidingWindow::new), even).await;
    compare_policies(&node, &[(TokenBucket::new(slow), SlidingWindow::new(even))], even).await;
    compare_policies(&node, &[(FixedWindow::new(slow), SlidingWindow::new(even))], even).await;
    compare_policies(
        &node,
        &[slow, Rate::new(6, Duration::from_millis(1_300))].map(FixedWindow::new),
        slow,
    )
    .await;
    #[cfg(feature = "calendar")]
    {
        let daily = FixedWindow::new(Rate::per_day(9));
        let [new_york, tokyo] =
            ["America/New_York", "Asia/Tokyo"].map(|zone| daily.with_time_zone(zone));
        compare_policies(&node, &[new_york], daily.get_rate()).await;
        compare_policies(&node, &[new_york, tokyo, daily], daily.get_rate()).await;
        let monthly = FixedWindow::per_month(20).with_time_zone("Europe/Paris");
        compare_policies(&node, &[monthly], monthly.get_rate()).await;
    }
}

/// Settles one of several grants and reservations, with or without a change of policy before. Across
/// one, the two may differ by `tolerance` times the permits that were returned.
async fn compare_late_settlements<P: RedisPolicy>(node: &Node, policies: [P; 2], tolerance: f64) {
    let (server, clock) = create_manual_server(node).await;
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let local = KeyedLimiter::with_clock(policies[0], clock.clone());
        let remote = RedisLimiter::new(server.clone(), &format!("{policies:?}{seed}"), policies[0]);
        let (ours, theirs, mut grants) = (local.select_key(&0), remote.select_key("k"), Vec::new());
        for _ in 0..random.usize(2..9) {
            clock.advance(Duration::from_millis(random.u64(1..20)));
            let (n, max_wait) = (random.u64(10..40), Duration::from_secs(60));
            grants.push((
                ours.reserve(n, max_wait).unwrap(),
                theirs.reserve(n, max_wait).await.unwrap(),
            ));
        }
        let has_changed = random.bool();
        if has_changed {
            ours.set_policy(policies[1]);
            remote.set_policy(policies[1]);
            theirs.pause_grants(Duration::ZERO).await;
        }
        clock.advance(Duration::from_millis(random.u64(1..200)));
        let (our_grant, their_grant) = grants.swap_remove(random.usize(..grants.len()));
        let actual_permits = random.u64(..our_grant.get_permits());
        let returned = (our_grant.get_permits() - actual_permits) as f64;
        let bound = 1 + if has_changed { (tolerance * returned) as u64 } else { 0 };
        ours.settle_grant(our_grant, actual_permits);
        theirs.settle_grant(their_grant, actual_permits).await;
        for _ in 0..30 {
            let difference = ours.available().abs_diff(theirs.available().await);
            assert!(difference <= bound, "{difference}, not {bound}: seed {seed}, {policies:?}");
            clock.advance(Duration::from_millis(100));
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn settlement_across_change_or_beside_reservations_stays_within_bound() {
    let node = Node::start_node("").await;
    let [slow, fast] = [100, 170].map(Rate::per_second);
    let create_tuple = |rate| (TokenBucket::new(rate), SlidingWindow::new(Rate::per_second(150)));
    for rates in [[slow, fast], [fast, slow]] {
        compare_late_settlements(&node, rates.map(TokenBucket::new), 1.7).await;
        compare_late_settlements(&node, rates.map(SmoothBursty::new), 1.7).await;
        compare_late_settlements(&node, rates.map(create_tuple), 1.7).await;
        compare_late_settlements(&node, rates.map(SlidingWindow::new), 0.0).await;
        compare_late_settlements(&node, rates.map(FixedWindow::new), 0.0).await;
    }
}
