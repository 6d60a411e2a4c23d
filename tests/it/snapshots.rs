//! A restored limiter against the one that kept running.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use atomic_limiter::*;

use crate::support::{create_limiter, for_each_policy, millis};

/// Passes a snapshot through JSON, TOML and a binary format.
macro_rules! round_trip {
    ($snapshot:expr, $type:ty) => {{
        let snapshot: $type =
            serde_json::from_str(&serde_json::to_string(&$snapshot).unwrap()).unwrap();
        let snapshot: $type = toml::from_str(&toml::to_string(&snapshot).unwrap()).unwrap();
        postcard::from_bytes::<$type>(&postcard::to_allocvec(&snapshot).unwrap()).unwrap()
    }};
}

/// The clock of a process that starts at `clock`'s present time.
fn restart_clock(clock: &ManualClock) -> ManualClock {
    ManualClock::with_system_time(UNIX_EPOCH + clock.get_unix_time().unwrap())
}

fn list_policies(rate: Rate) -> [AnyPolicy; 6] {
    [
        TokenBucket::new(rate).into(),
        SlidingWindow::new(rate).into(),
        FixedWindow::new(rate).into(),
        LeakyBucket::new(rate).into(),
        SmoothBursty::new(rate).into(),
        SmoothWarmingUp::new(rate, Duration::from_secs(2)).into(),
    ]
}

macro_rules! run_random_operations {
    ($limit:expr, $clock:expr, $random:expr) => {
        for _ in 0..$random.usize(..12) {
            $clock.advance(millis([0, 0, 30, 400][$random.usize(..4)]));
            match ($random.u8(..12), $limit.reserve($random.u64(1..5), millis(1_500))) {
                (0, _) => $limit.pause_grants(millis($random.u64(..3_000))),
                (1..4, Ok(grant)) => $limit.settle_grant(grant, [0, 1, 25][$random.usize(..3)]),
                _ => {}
            }
        }
        // A snapshot does not keep the refusal that stops a warming-up limiter from cooling.
        $limit.reserve(1, Duration::MAX).unwrap();
        $clock.advance(millis([0, 150, 2_000][$random.usize(..3)]));
    };
}

/// Both get the same requests, which may fall due a rounding error apart.
macro_rules! assert_same_future {
    ($kept:expr, $restored:expr, $clocks:expr, $context:expr) => {
        for permits in [1, 3, 1, 4, 2, 4, 4] {
            assert_eq!($restored.available(), $kept.available(), "{}", $context);
            let [kept, restored] =
                [$kept.reserve(permits, Duration::MAX), $restored.reserve(permits, Duration::MAX)]
                    .map(|grant| grant.unwrap().delay());
            assert!(
                kept.abs_diff(restored) <= Duration::from_nanos(20),
                "{restored:?}, not {kept:?}: {}",
                $context
            );
            $clocks.iter().for_each(|clock| clock.advance(Duration::from_micros(70_001)));
        }
    };
}

fn choose_downtime(random: &mut fastrand::Rng) -> Duration {
    millis([0, 7, 450, 1_200, 5_000, 86_400_000 * 40][random.usize(..6)])
}

#[test]
fn restored_limiter_decides_as_if_it_had_kept_running() {
    fn check_policy<P: Policy>(policy: P) {
        for seed in 0..120 {
            let mut random = fastrand::Rng::with_seed(seed);
            let clock = ManualClock::with_system_time(UNIX_EPOCH + millis(random.u64(..1 << 40)));
            let (kept, kept_keys) = (
                Limiter::with_clock(policy, clock.clone()),
                KeyedLimiter::with_clock(policy, clock.clone()),
            );
            run_random_operations!(kept, clock, random);
            run_random_operations!(kept_keys.select_key(&7u8), clock, random);
            let snapshots = (
                round_trip!(kept.create_snapshot(), Snapshot),
                round_trip!(kept_keys.create_snapshot(), KeyedSnapshot<u8>),
            );
            clock.advance(choose_downtime(&mut random));
            let clocks = [restart_clock(&clock), clock];
            let (restored, keys) = (
                Limiter::with_clock(policy, clocks[0].clone()),
                KeyedLimiter::with_clock(policy, clocks[0].clone()),
            );
            // Neither a repeat nor a limiter's own snapshot charges anything twice.
            for _ in 0..=seed % 2 {
                restored.restore_snapshot(snapshots.0.clone()).unwrap();
                keys.restore_snapshot(snapshots.1.clone()).unwrap();
            }
            restored.restore_snapshot(restored.create_snapshot()).unwrap();
            keys.restore_snapshot(keys.create_snapshot()).unwrap();
            assert_same_future!(kept, restored, clocks, format!("{policy:?}, seed {seed}"));
            assert_same_future!(
                kept_keys.select_key(&7),
                keys.select_key(&7),
                clocks,
                format!("a key under {policy:?}, seed {seed}")
            );
        }
    }
    for_each_policy!(Rate::per_second(10), check_policy);
}

#[test]
fn changed_policy_converts_as_under_set_policy() {
    let rates = [Rate::per_second(10), Rate::per_second(4), Rate::new(20, Duration::from_secs(5))];
    for seed in 0..2_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let [first, second] =
            [(); 2].map(|()| list_policies(rates[random.usize(..3)])[random.usize(..6)]);
        let (kept, clock) = create_limiter(first);
        run_random_operations!(kept, clock, random);
        let snapshot = kept.create_snapshot();
        clock.advance(choose_downtime(&mut random));
        kept.set_policy(second);
        let clocks = [restart_clock(&clock), clock];
        let restored = Limiter::with_clock(second, clocks[0].clone());
        restored.restore_snapshot(snapshot).unwrap();
        assert_same_future!(
            kept,
            restored,
            clocks,
            format!("{first:?} to {second:?}, seed {seed}")
        );
    }
}

#[test]
fn use_before_restore_is_added() {
    for policy in &list_policies(Rate::per_hour(10))[..3] {
        let (limiters, tables) = (
            [(); 2].map(|()| create_limiter(*policy).0),
            [(); 2].map(|()| KeyedLimiter::with_clock(*policy, ManualClock::new())),
        );
        for (index, permits) in [5, 3].into_iter().enumerate() {
            assert!(
                limiters[index].try_acquire_n(permits).is_ok()
                    && tables[index].try_acquire_n(&0, permits).is_ok()
            );
        }
        limiters[1].restore_snapshot(limiters[0].create_snapshot()).unwrap();
        tables[1].restore_snapshot(tables[0].create_snapshot()).unwrap();
        assert_eq!((limiters[1].available(), tables[1].available(&0)), (2, 2), "{policy:?}");
    }
}

#[test]
fn keys_keep_their_own_policies() {
    let [free, pro, special] = [10, 1_000, 3].map(|count| FixedWindow::new(Rate::per_day(count)));
    let users: KeyedLimiter<String, _, _> = KeyedLimiter::with_clock(free, ManualClock::new());
    users.select_key("ann").with_policy(pro).try_acquire_n(600).unwrap();
    users.select_key("bob").set_policy(special);
    let snapshot = round_trip!(users.create_snapshot(), KeyedSnapshot<String>);

    let restored: KeyedLimiter<String, _, _> = KeyedLimiter::with_clock(free, ManualClock::new());
    restored.refund("ann", restored.try_acquire("ann").unwrap());
    restored.restore_snapshot(snapshot.clone()).unwrap();
    assert_eq!(
        ["ann", "bob", "eve"].map(|user| restored.select_key(user).with_policy(pro).available()),
        [400, 3, 1_000]
    );

    let other: KeyedLimiter<String, _> = KeyedLimiter::new(TokenBucket::new(Rate::per_day(10)));
    assert!(
        other.restore_snapshot(snapshot).unwrap_err().to_string().contains("FixedWindow")
            && other.is_empty()
    );
}

#[test]
fn full_table_grants_no_key_more_after_restore() {
    for policy in &list_policies(Rate::per_hour(10))[..3] {
        for (saved_max_keys, restored_max_keys) in [(50, 1_000), (1_000, 50)] {
            let create_table = |max_keys| {
                KeyedLimiter::with_clock(*policy, ManualClock::new()).with_max_keys(max_keys)
            };
            let (saved, restored) = (create_table(saved_max_keys), create_table(restored_max_keys));
            let used: Vec<_> =
                (0..300u64).map(|key| saved.try_acquire_up_to(&key, 1 + key % 3)).collect();
            restored
                .restore_snapshot(round_trip!(saved.create_snapshot(), KeyedSnapshot<u64>))
                .unwrap();
            assert!(
                (0..300).all(|key| restored.available(&key) <= 10 - used[key as usize]),
                "{policy:?}"
            );
            assert!(
                saved_max_keys < 300 || (0..300).all(|key| restored.available(&key) >= 7),
                "{policy:?}"
            );
        }
    }
}

#[test]
fn evicted_debts_reach_no_more_new_keys_after_restore() {
    let policy = FixedWindow::new(Rate::per_day(5));
    let saved = KeyedLimiter::with_clock(policy, ManualClock::new()).with_max_keys(1_000);
    (0..1_100u64).for_each(|key| _ = saved.try_acquire_up_to(&key, 5));
    let (text, restored) = (
        serde_json::to_string(&saved.create_snapshot()).unwrap(),
        KeyedLimiter::with_clock(policy, ManualClock::new()),
    );
    restored.restore_snapshot(serde_json::from_str(&text).unwrap()).unwrap();
    assert!(
        saved.overflow_count() > 0
            && (0..3_000).all(|key| restored.available(&key) == saved.available(&key))
    );
    // These keys hash differently, so nothing tells which were evicted.
    let narrowed = KeyedLimiter::with_clock(policy, ManualClock::new());
    narrowed.restore_snapshot(serde_json::from_str(&text).unwrap()).unwrap();
    assert!((0..1_100u16).all(|key| narrowed.available(&key) == 0));
}

#[test]
fn key_that_has_recovered_starts_unused_under_new_policy() {
    let saved = KeyedLimiter::with_clock(FixedWindow::new(Rate::per_day(100)), ManualClock::new());
    saved.try_acquire(&0).unwrap();
    let restored = KeyedLimiter::with_clock(
        SlidingWindow::new(Rate::per_day(1_000)),
        ManualClock::with_system_time(UNIX_EPOCH + millis(86_400_000)),
    );
    restored.restore_snapshot(saved.create_snapshot()).unwrap();
    assert_eq!(restored.available(&0), 1_000);
}

#[test]
fn snapshot_beside_decisions_has_every_earlier_grant() {
    const COUNT: u64 = 20_000;
    let policy = SlidingWindow::new(Rate::new(COUNT, Duration::from_secs(3_600)));
    let ((limiter, clock), granted_count, is_done) =
        (create_limiter(policy), AtomicU64::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                clock.advance(millis(180));
                granted_count
                    .fetch_add(limiter.try_acquire_up_to(1), std::sync::atomic::Ordering::Release);
            }
        });
        let is_complete = (0..30).all(|_| {
            let (earlier_count, started_at) =
                (granted_count.load(std::sync::atomic::Ordering::Acquire), clock.now_nanos());
            let snapshot = limiter.create_snapshot();
            let restored_clock = restart_clock(&clock);
            let expired_count = (restored_clock.get_unix_time().unwrap().as_nanos() as u64
                - started_at)
                / 180_000_000
                + 2;
            let restored = Limiter::with_clock(policy, restored_clock);
            restored.restore_snapshot(snapshot).unwrap();
            COUNT - restored.available() + expired_count >= earlier_count.min(COUNT)
        });
        is_done.store(true, Relaxed);
        assert!(is_complete);
    });
}

#[test]
fn system_time_that_has_gone_back_grants_no_window_twice() {
    let (policy, create_clock) = (FixedWindow::new(Rate::per_hour(5)), |minutes: u64| {
        ManualClock::with_system_time(UNIX_EPOCH + millis(minutes * 60_000))
    });
    let [saved, restored] =
        [610, 590].map(|minutes| Limiter::with_clock(policy, create_clock(minutes)));
    saved.try_acquire_n(5).unwrap();
    restored.restore_snapshot(saved.create_snapshot()).unwrap();
    assert_eq!(restored.try_acquire().unwrap_err().retry_after(), Some(millis(70 * 60_000)));
}

#[test]
fn bad_snapshot_is_error_that_names_cause() {
    let keys =
        KeyedLimiter::with_clock(SlidingWindow::new(Rate::per_hour(500)), ManualClock::new());
    (0..3u8).for_each(|key| assert!(keys.try_acquire_n(&key, 123).is_ok()));
    let text = toml::to_string(&keys.create_snapshot()).unwrap();
    assert!(
        (0..text.trim_end().len())
            .all(|length| toml::from_str::<KeyedSnapshot<u8>>(&text[..length]).is_err())
    );
    for (original, replacement, cause) in [
        ("format_version = 1", "format_version = 2", "reads version 1"),
        ("/keyed", "/limiter", "must be \"atomic-limiter/keyed\""),
        ("secs = 0", "secs = 7", "checksum"),
        (", 123]", ", 12]", "checksum"),
        ("sliding-window", "token-bucket", "does not suit"),
        (&text, "name = 'other'", "`format`"),
    ] {
        let error =
            toml::from_str::<KeyedSnapshot<u8>>(&text.replace(original, replacement)).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
    let bucket = TokenBucket::new(Rate::per_hour(5));
    let (pair, single) = (Limiter::new((bucket, bucket)), Limiter::new(bucket));
    pair.try_acquire().unwrap();
    assert!(single.restore_snapshot(pair.create_snapshot()).is_err() && single.available() == 5);
}

#[test]
fn version_1_opens() {
    let rate = Rate::per_hour(10);
    let policy = (
        TokenBucket::new(rate),
        SlidingWindow::new(rate),
        FixedWindow::new(rate),
        SmoothWarmingUp::new(rate, Duration::from_secs(3_600)),
    );
    let limiter = Limiter::with_clock(
        policy,
        ManualClock::with_system_time(UNIX_EPOCH + millis(1_800_000_720_000)),
    );
    limiter
        .restore_snapshot(
            serde_json::from_str(include_str!("data/snapshot-1-limiter.json")).unwrap(),
        )
        .unwrap();
    let statuses: Vec<_> = limiter
        .iter_statuses()
        .map(|status| (status.remaining, status.reset_after.as_secs()))
        .collect();
    assert_eq!(statuses, [(8, 720), (6, 2_880), (6, 2_880), (0, 380)]);
}

#[cfg(feature = "axum")]
#[test]
fn rule_set_restores_clients_without_their_header_values() {
    use atomic_limiter::http::RuleSetSnapshot;

    use crate::http::{create_layer, create_request, send_request};

    const CONFIG: &str = "rule = [
        { name='api', path='/api', rate=['9/s', { rate='5/day', policy='fixed-window' }], key='header:k', overrides={ secret-pro=['99/s', '8/day', '20/h'] } },
        { path='/ip', rate='4/h', key='ip', policy='sliding-window', match_headers={ t='secret-token' } },
        { path='/all', rate='6/h' }]";
    let count_granted = |layer: &_, request_count| {
        [("/api", "secret-free"), ("/api", "secret-pro"), ("/ip", ""), ("/all", "")].map(
            |(path, key)| {
                let send = |_: &_| {
                    send_request(
                        layer,
                        create_request(
                            &format!("GET {path}"),
                            "::1",
                            &[("k", key), ("t", "secret-token")],
                        ),
                    )
                    .status()
                        == 200
                };
                (0..request_count).filter(send).count()
            },
        )
    };
    let (layer, _) = create_layer(CONFIG);
    assert_eq!(count_granted(&layer, 3), [3; 4]);
    assert!(!serde_json::to_string(&layer.create_snapshot()).unwrap().contains("secret"));
    let stored = serde_json::from_str(include_str!("data/snapshot-1-rule-set.json")).unwrap();
    for snapshot in [round_trip!(layer.create_snapshot(), RuleSetSnapshot), stored] {
        let (restored, _) = create_layer(CONFIG);
        restored.restore_snapshot(snapshot).unwrap();
        assert_eq!(count_granted(&restored, 20), [2, 5, 1, 3]);
    }
}
