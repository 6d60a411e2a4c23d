//! Limiters whose type, or whose number, is known only at run time.

use std::sync::Arc;

use atomic_limiter::adapter::{ThrottleLayer, ThrottledIo, ThrottledStream};
use atomic_limiter::*;
use futures::{StreamExt, stream};
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;
use tower::{Layer, ServiceExt};

use crate::support::millis;

/// A limiter, a shared one and two kinds of key, each of 10 a second.
fn create_limiters() -> [AnyLimiter; 4] {
    let (rate, clock) = (Rate::per_second(10), TokioClock::new());
    let keys = Arc::new(KeyedLimiter::with_clock(TokenBucket::new(rate), clock));
    let plans = Arc::new(KeyedLimiter::with_clock(TokenBucket::new(Rate::per_hour(1)), clock));
    [
        AnyLimiter::new(Limiter::with_clock(TokenBucket::new(rate), clock)),
        AnyLimiter::new(Arc::new(Limiter::with_clock(
            AnyPolicy::from(TokenBucket::new(rate)),
            clock,
        ))),
        AnyLimiter::new(keys.select_owned_key("ann".to_owned())),
        AnyLimiter::new(plans.select_owned_key(7).with_policy(TokenBucket::new(rate))),
    ]
}

#[tokio::test(start_paused = true)]
async fn every_operation_reaches_limit() {
    for limiter in create_limiters() {
        let check_operations = async move {
            let (start, clone) = (Instant::now(), limiter.clone());
            let grant = limiter.try_acquire_n(8).await.unwrap();
            assert!(clone.try_acquire_n(3).await.is_err());
            clone.settle_grant(grant, 2).await;
            limiter.refund(limiter.try_acquire().await.unwrap()).await;
            limiter.charge_permits(7).await;
            assert_eq!(
                limiter.get_status().await,
                Status { limit: 10, remaining: 1, reset_after: millis(900) }
            );
            assert!(limiter.acquire_timeout(3, millis(199)).await.is_err());
            assert_eq!(limiter.acquire(3).await.unwrap().delay(), millis(200));
            limiter.pause_grants(millis(5_000)).await;
            limiter.acquire(1).await.unwrap();
            assert_eq!(start.elapsed(), millis(5_200));
            limiter.reset().await;
            assert_eq!(limiter.available().await, 10);
        };
        tokio::spawn(check_operations).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn adapters_accept_it() {
    let echo = tower::service_fn(async |number: u64| Ok::<_, std::io::Error>(number));
    for limiter in create_limiters() {
        let start = Instant::now();
        assert_eq!(ThrottledStream::new(stream::iter(0..12), limiter.clone()).count().await, 12);
        assert_eq!(ThrottleLayer::new(limiter.clone()).layer(echo).oneshot(7).await.unwrap(), 7);
        ThrottledIo::new(Vec::new(), &limiter).write_all(&[0; 20]).await.unwrap();
        assert_eq!(start.elapsed(), millis(2_300));
    }
}

#[tokio::test(start_paused = true)]
async fn layer_accepts_owned_key() {
    let hosts = Arc::new(KeyedLimiter::with_clock(
        LeakyBucket::new(Rate::per_second(1)),
        TokioClock::new(),
    ));
    let layer = ThrottleLayer::new(hosts.select_owned_key("example.com".to_owned()));
    let (start, echo) = (Instant::now(), tower::service_fn(async |()| Ok::<_, std::io::Error>(())));
    hosts.try_acquire("example.com").unwrap();
    layer.layer(echo).oneshot(()).await.unwrap();
    assert_eq!(start.elapsed(), millis(1_000));
}

#[tokio::test(start_paused = true)]
async fn joint_request_waits_for_slowest_and_sums_clones() {
    let ([first, _, key, plan], start) = (create_limiters(), Instant::now());
    let typed = Limiter::with_clock(SlidingWindow::new(Rate::per_second(5)), TokioClock::new());
    key.charge_permits(10).await;
    let grants =
        acquire_all([(&first, 1), (&key, 2), (&typed, 5), (&key.clone(), 3)]).await.unwrap();
    assert_eq!(
        (grants.map(|grant| grant.get_permits()), start.elapsed()),
        ([1, 2, 5, 3], millis(500))
    );

    let requests = vec![(plan.clone(), 4), (key, 1), (first, 0), (plan.clone(), 5)];
    let grants = tokio::spawn(acquire_all_iter(requests)).await.unwrap().unwrap();
    assert!(grants.iter().map(Grant::get_permits).eq([4, 1, 0, 5]));
    assert_eq!((start.elapsed(), plan.available().await), (millis(600), 1));
    assert_eq!(acquire_all_iter([(&plan, 6), (&plan, 5)]).await.unwrap_err().retry_after(), None);
    assert_eq!(acquire_all_iter(Vec::<(AnyLimiter, u64)>::new()).await, Ok(Vec::new()));
}

#[test]
fn run_time_count_is_charged_all_or_nothing() {
    // Duplicates are found in pairs, and by hash.
    for key_count in [3, 5_000] {
        let limiter =
            KeyedLimiter::with_clock(TokenBucket::new(Rate::per_hour(5)), ManualClock::new());
        let keys: Vec<u32> = (0..key_count).chain([0, 2]).collect();
        let acquire = |permits| {
            try_acquire_all_iter(keys.iter().map(|key| (limiter.select_key(key), permits)))
        };
        let grants = acquire(2).unwrap();
        assert!(grants.len() == keys.len() && grants.iter().all(|grant| grant.get_permits() == 2));
        assert_eq!(acquire(1).unwrap_err().retry_after(), Some(millis(720_000)));
        assert_eq!([0, 1, 2].map(|key| limiter.available(&key)), [1, 3, 1]);
        keys.iter().zip(grants).rev().for_each(|(key, grant)| limiter.refund(key, grant));
        assert!(keys.iter().all(|key| limiter.available(key) == 5));
    }
}
