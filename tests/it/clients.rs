//! Clients that follow a provider whose quota they share with a second consumer.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ::http::{Response, StatusCode};
use atomic_limiter::adapter::{ServerFeedback, ThrottleLayer, ThrottleMiddleware};
use atomic_limiter::*;
use fastrand::Rng;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};

use crate::support::millis;

const WORKER_COUNT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Window,
    Bucket,
    /// A bucket whose fields do not say so.
    UnnamedBucket,
}

/// A provider that allows `limit` calls in each period, written without the crate.
#[derive(Clone, Copy, Debug)]
struct Provider {
    kind: Kind,
    limit: f64,
    period: f64,
    remaining: f64,
    updated_at: f64,
    granted_count: u64,
    refused_count: u64,
    other_count: u64,
}

impl Provider {
    fn new(kind: Kind, limit: u32, period: u32) -> Self {
        let (limit, period) = (f64::from(limit), f64::from(period));
        Self {
            kind,
            limit,
            period,
            remaining: limit,
            updated_at: 0.0,
            granted_count: 0,
            refused_count: 0,
            other_count: 0,
        }
    }

    fn take_permit(&mut self, clock: &impl Clock) -> bool {
        let now = clock.now_nanos() as f64 / 1e9;
        let periods = match self.kind {
            Kind::Window => (now / self.period).floor() - (self.updated_at / self.period).floor(),
            _ => (now - self.updated_at) / self.period,
        };
        (self.remaining, self.updated_at) =
            ((self.remaining + periods * self.limit).min(self.limit), now);
        let is_granted = self.remaining >= 1.0;
        self.remaining -= f64::from(is_granted);
        is_granted
    }

    fn handle_request(&mut self, clock: &impl Clock) -> Response<String> {
        let is_granted = self.take_permit(clock);
        *if is_granted { &mut self.granted_count } else { &mut self.refused_count } += 1;
        let interval = self.period / self.limit;
        let (reset_after, retry_after) = match self.kind {
            Kind::Window => [self.period - self.updated_at % self.period; 2].into(),
            _ => ((self.limit - self.remaining) * interval, (1.0 - self.remaining) * interval),
        };
        let (suffix, reset) = match self.kind {
            Kind::Bucket => ("-requests", format!("{reset_after:.3}s")),
            _ => ("", reset_after.ceil().to_string()),
        };
        let response = Response::builder()
            .header(format!("x-ratelimit-limit{suffix}"), self.limit as u64)
            .header(format!("x-ratelimit-remaining{suffix}"), self.remaining as u64)
            .header(format!("x-ratelimit-reset{suffix}"), reset);
        let response = match is_granted {
            true => response,
            false => response.status(429).header("retry-after", retry_after.ceil() as u64),
        };
        response.body(String::new()).unwrap()
    }
}

fn create_generous() -> TokenBucket {
    TokenBucket::new(Rate::per_second(100_000))
}

/// Returns the percentages of calls that were refused, and of the quota left that was used.
async fn simulate_client(
    provider: Provider,
    other_share: f64,
    latency: u64,
    seed: u64,
) -> (f64, f64) {
    const PERIOD_COUNT: f64 = 20.0;
    let (clock, Provider { kind, limit, period, .. }) = (TokioClock::new(), provider);
    let (shared, mut tasks) =
        (Arc::new(Mutex::new((provider, Rng::with_seed(seed)))), tokio::task::JoinSet::new());
    let state = Arc::clone(&shared);
    let server = service_fn(move |()| {
        let state = Arc::clone(&state);
        async move {
            let delays = [(); 2]
                .map(|()| millis(state.lock().unwrap().1.u64(latency / 4..=latency * 3 / 4)));
            sleep(delays[0]).await;
            let response = state.lock().unwrap().0.handle_request(&clock);
            sleep(delays[1]).await;
            Ok::<_, Infallible>(response)
        }
    });
    let client = ThrottleLayer::new(Limiter::with_clock(create_generous(), clock))
        .with_server_feedback()
        .layer(server);
    for client in std::iter::repeat_n(client, WORKER_COUNT) {
        tasks.spawn(async move { while client.clone().oneshot(()).await.is_ok() {} });
    }
    // The second consumer's calls are a Poisson process.
    let (mut rng, mut time) = (Rng::with_seed(seed + 1), 0.0);
    while time < PERIOD_COUNT * period {
        time = (time - (1.0 - rng.f64()).ln() * period / limit / other_share)
            .min(PERIOD_COUNT * period);
        sleep(
            Duration::from_secs_f64(time).saturating_sub(Duration::from_nanos(clock.now_nanos())),
        )
        .await;
        let provider = &mut shared.lock().unwrap().0;
        provider.other_count += u64::from(provider.take_permit(&clock));
    }
    let provider = &mut shared.lock().unwrap().0;
    // What a bucket still holds has not been lost.
    let stored = f64::from(provider.take_permit(&clock)) + provider.remaining;
    let Provider { granted_count, refused_count, other_count, .. } = *provider;
    let quota = limit * PERIOD_COUNT + if kind == Kind::Window { 0.0 } else { limit - stored }
        - other_count as f64;
    (
        100.0 * refused_count as f64 / (granted_count + refused_count) as f64,
        100.0 * granted_count as f64 / quota,
    )
}

#[tokio::test(start_paused = true)]
async fn workers_get_quota_left_with_few_refusals() {
    for kind in [Kind::Window, Kind::Bucket, Kind::UnnamedBucket] {
        // The workers alone could use from 1.3 to 100 times the quota.
        for (limit, period, latency) in
            [(25, 60, 200), (100, 2, 40), (300, 60, 2_400), (200, 1, 20)]
        {
            for other_share in [0.0, 0.1, 0.4] {
                let provider = Provider::new(kind, limit, period);
                let (refused, used) = simulate_client(provider, other_share, latency, 1).await;
                let context = format!(
                    "{kind:?} {limit}/{period}s, {latency} ms, others {other_share}: {refused:.2}% refused, {used:.1}% used"
                );
                println!("{context}");
                let max_refused = if kind != Kind::Window && other_share > 0.1 { 6.0 } else { 1.0 };
                assert!(refused <= max_refused && used >= 95.0, "{context}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn client_of_requests_and_tokens_follows_shared_bucket() {
    check_metered_client(200..1_800, 1_000).await;
    // One call is more than 5% of the bucket.
    check_metered_client(4_000..4_001, 4_000).await;
}

/// The manual's client: two windows, and an estimate of 4,000 tokens. Another consumer takes 10% of the tokens, at random times.
async fn check_metered_client(costs: std::ops::Range<u64>, other_cost: u64) {
    const TOKEN_LIMIT: f64 = 60_000.0;
    let clock = TokioClock::new();
    let create_window =
        |count| Limiter::with_clock(SlidingWindow::new(Rate::per_minute(count)), clock);
    let (requests, tokens) = (create_window(500), create_window(60_000));
    let (bucket, rng) = (Cell::new((TOKEN_LIMIT, 0.0)), RefCell::new(Rng::with_seed(1)));
    let take_tokens = |cost: f64| {
        let ((remaining, updated_at), now) = (bucket.get(), clock.now_nanos() as f64 / 1e9);
        let remaining = (remaining + (now - updated_at) * TOKEN_LIMIT / 60.0).min(TOKEN_LIMIT);
        bucket.set((if remaining >= cost { remaining - cost } else { remaining }, now));
        (remaining >= cost, bucket.get().0)
    };
    let [granted_count, refused_count, used_tokens] = [0u64; 3].map(Cell::new);
    let run_worker = async |_| {
        while clock.now_nanos() < 3_600_000_000_000 {
            let [_, estimate] = acquire_all([(&requests, 1), (&tokens, 4_000)]).await.unwrap();
            let [cost, latency] = [costs.clone(), 50..500].map(|range| rng.borrow_mut().u64(range));
            sleep(millis(latency)).await;
            let (is_granted, remaining) = take_tokens(cost as f64);
            let reset = (TOKEN_LIMIT - remaining) * 60.0 / TOKEN_LIMIT;
            let response = Response::builder()
                .status(if is_granted { 200 } else { 429 })
                .header("retry-after", 1)
                .header("x-ratelimit-limit-tokens", 60_000)
                .header("x-ratelimit-remaining-tokens", remaining as u64)
                .header("x-ratelimit-reset-tokens", format!("{reset:.3}s"));
            let response = response.body(if is_granted { cost } else { 0 }).unwrap();
            sleep(millis(latency)).await;
            let feedback = ServerFeedback::from_response(response.status(), response.headers());
            feedback.retry_after.into_iter().for_each(|delay| requests.pause_grants(delay));
            tokens.apply_server_status(&estimate, feedback.tokens.unwrap());
            tokens.settle_grant(estimate, *response.body());
            if is_granted { &granted_count } else { &refused_count }.update(|count| count + 1);
            used_tokens.update(|count| count + response.body());
        }
    };
    let run_other_consumer = async {
        while clock.now_nanos() < 3_600_000_000_000 {
            let interval = -(1.0 - rng.borrow_mut().f64()).ln() * 10.0 * other_cost as f64;
            sleep(millis(interval as u64)).await;
            take_tokens(other_cost as f64);
        }
    };
    tokio::join!(futures::future::join_all((0..WORKER_COUNT).map(run_worker)), run_other_consumer);
    let [granted_count, refused_count, used_tokens] =
        [granted_count, refused_count, used_tokens].map(Cell::into_inner);
    assert!(refused_count * 100 <= granted_count, "{refused_count} of {granted_count}");
    assert!(used_tokens >= 54_000 * 60 * 95 / 100, "{used_tokens} tokens");
}

async fn start_provider(provider: Provider, clock: ManualClock) -> (String, Arc<Mutex<Provider>>) {
    let (listener, provider) = (
        tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
        Arc::new(Mutex::new(provider)),
    );
    let (url, state) =
        (format!("http://{}/", listener.local_addr().unwrap()), Arc::clone(&provider));
    let app =
        axum::Router::new().fallback(async move || state.lock().unwrap().handle_request(&clock));
    tokio::spawn(axum::serve(listener, app).into_future());
    (url, provider)
}

fn create_client(middleware: impl reqwest_middleware::Middleware) -> ClientWithMiddleware {
    ClientBuilder::new(reqwest::Client::builder().no_proxy().build().unwrap())
        .with(middleware)
        .build()
}

/// Sends one request, and advances the clock for as long as the limit makes it wait.
async fn send_request(
    client: &ClientWithMiddleware,
    url: &str,
    limit: &AnyLimiter,
    clock: &ManualClock,
) -> StatusCode {
    let wait = limit.try_acquire().await;
    let mut response = std::pin::pin!(client.get(url).send());
    match wait {
        Ok(grant) => limit.refund(grant).await,
        Err(denied) => {
            assert!(futures::poll!(&mut response).is_pending());
            clock.advance(denied.retry_after().unwrap());
        }
    }
    response.await.unwrap().status()
}

#[tokio::test]
async fn reqwest_follows_window_and_bucket() {
    for (kind, expected_seconds) in [(Kind::Window, 180..181), (Kind::Bucket, 150..160)] {
        let clock = ManualClock::new();
        let (url, provider) = start_provider(Provider::new(kind, 40, 60), clock.clone()).await;
        let limit = AnyLimiter::new(Limiter::with_clock(create_generous(), clock.clone()));
        let client = create_client(ThrottleMiddleware::new(limit.clone()));
        (0..10).for_each(|_| assert!(provider.lock().unwrap().take_permit(&clock)));
        for _ in 0..130 {
            assert_eq!(send_request(&client, &url, &limit, &clock).await, 200, "{kind:?}");
        }
        assert!(
            expected_seconds.contains(&(clock.now_nanos() / 1_000_000_000)),
            "{kind:?}, {clock:?}"
        );
    }
}

#[tokio::test]
async fn refusal_pauses_only_its_own_host_and_is_not_retried() {
    let clock = ManualClock::new();
    let (closed_url, provider) =
        start_provider(Provider::new(Kind::Window, 1, 30), clock.clone()).await;
    let (open_url, _) = start_provider(Provider::new(Kind::Window, 9, 30), clock.clone()).await;
    assert!(provider.lock().unwrap().take_permit(&clock));
    let hosts = Arc::new(KeyedLimiter::with_clock(create_generous(), clock.clone()));
    let limits = Arc::clone(&hosts);
    let client = create_client(ThrottleMiddleware::from_fn(move |request| {
        limits.select_owned_key(request.url().to_string())
    }));
    assert_eq!(client.get(&closed_url).send().await.unwrap().status(), 429);
    assert_eq!(client.get(&open_url).send().await.unwrap().status(), 200);
    assert_eq!(hosts.try_acquire(&closed_url).unwrap_err().retry_after(), Some(millis(30_000)));
    assert_eq!((hosts.available(&open_url), provider.lock().unwrap().refused_count), (8, 1));
}

#[tokio::test]
async fn cost_follows_tokens_and_retry_after_pauses() {
    let limiter = Arc::new(Limiter::with_clock(create_generous(), ManualClock::new()));
    let server = service_fn(async |status: u16| {
        let response = Response::builder().status(status).header("retry-after", "7");
        let fields = [
            ("remaining-requests", "3"),
            ("reset-requests", "1s"),
            ("remaining-tokens", "900"),
            ("reset-tokens", "1s"),
        ];
        fields
            .into_iter()
            .fold(response, |response, (name, value)| {
                response.header(format!("x-ratelimit-{name}"), value)
            })
            .body(())
    });
    let client = ThrottleLayer::new(Arc::clone(&limiter))
        .with_server_feedback()
        .with_cost(|_: &u16| 100)
        .layer(server);
    client.clone().oneshot(200).await.unwrap();
    assert_eq!(limiter.available(), 900);
    client.oneshot(503).await.unwrap();
    assert_eq!(limiter.try_acquire().unwrap_err().retry_after(), Some(millis(7_000)));
}

#[tokio::test]
async fn count_of_requests_does_not_limit_tokens() {
    for (suffix, reset) in [("", "3600"), ("-requests", "1h")] {
        let limiter = Arc::new(Limiter::with_clock(create_generous(), ManualClock::new()));
        let server = service_fn(move |()| async move {
            let add_field = |response: ::http::response::Builder, (name, value)| {
                response.header(format!("x-ratelimit-{name}{suffix}"), value)
            };
            [("limit", "1000"), ("remaining", "999"), ("reset", reset)]
                .into_iter()
                .fold(Response::builder(), add_field)
                .body(())
        });
        let layer = ThrottleLayer::new(Arc::clone(&limiter)).with_cost(|(): &()| 2_000);
        layer.with_server_feedback().layer(server).oneshot(()).await.unwrap();
        assert_eq!(limiter.available(), 98_000);
    }
}
