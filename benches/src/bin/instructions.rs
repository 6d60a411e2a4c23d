//! Repeats one hot path for callgrind to count: `instructions [CASE CALL_COUNT]`. With no arguments
//! it lists the cases. `benches/budgets.py` runs it.

use std::future::{Ready, ready};
use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use atomic_limiter::http::{Builder, Headers, Key, RateLimitLayer, Rule};
use atomic_limiter::*;
use axum::http::{Request, Response};
use benches::harness::poll_once;
use benches::peers::{EXHAUSTED_RATE, FAST_BUCKET, SLOW_BUCKET, UNREACHED_RATE, to_quota};
use tower::{Layer, Service};

/// Advances 10 ns with each reading, so that every run takes the same branches.
#[derive(Default)]
struct SteppingClock(AtomicU64);

impl Clock for SteppingClock {
    #[inline]
    fn now_nanos(&self) -> u64 {
        let now = self.0.load(Relaxed) + 10;
        self.0.store(now, Relaxed);
        now
    }
}

impl Timer for SteppingClock {
    async fn sleep_until(&self, _: u64) {}
}

/// A [`SteppingClock`] that allows untimed grants.
#[derive(Default)]
struct CoarseClock(SteppingClock);

impl Clock for CoarseClock {
    #[inline]
    fn now_nanos(&self) -> u64 {
        self.0.now_nanos()
    }

    #[inline]
    fn get_resolution(&self) -> Duration {
        DefaultClock.get_resolution()
    }
}

impl Timer for CoarseClock {
    async fn sleep_until(&self, _: u64) {}
}

fn create_untimed<P: Policy>(policy: P) -> Limiter<P, CoarseClock> {
    Limiter::with_clock(policy, CoarseClock::default())
}

fn repeat_untimed<P: Policy>(call_count: u64, policy: P) {
    let limiter = create_untimed(policy);
    repeat_call(call_count, || black_box(&limiter).try_acquire());
}

#[inline(never)]
fn repeat_call<T>(call_count: u64, mut call: impl FnMut() -> T) {
    (0..call_count).for_each(|_| _ = black_box(&call()));
}

fn create_limiter<P: Policy>(policy: P) -> Limiter<P, SteppingClock> {
    Limiter::with_clock(policy, SteppingClock::default())
}

fn repeat_direct<P: Policy>(call_count: u64, policy: P) {
    let limiter = create_limiter(policy);
    repeat_call(call_count, || black_box(&limiter).try_acquire());
}

fn repeat_keyed<K: std::hash::Hash + Eq + Clone, P: Policy>(call_count: u64, policy: P, key: K) {
    let limiter = KeyedLimiter::with_clock(policy, SteppingClock::default());
    repeat_call(call_count, || black_box(&limiter).try_acquire::<K>(black_box(&key)));
}

fn repeat_http(call_count: u64, key: Key, headers: Headers) {
    repeat_rules(call_count, [Rule::new("/**", BUCKET).key(key)], headers);
}

fn repeat_rules<const N: usize>(call_count: u64, rules: [Rule; N], headers: Headers) {
    let builder = rules.into_iter().fold(RateLimitLayer::builder(), Builder::rule);
    repeat_requests(
        call_count,
        builder.headers(headers).clock(SteppingClock::default()).build().unwrap(),
    );
}

#[derive(Clone)]
struct EmptyService;

impl Service<Request<()>> for EmptyService {
    type Response = Response<()>;
    type Error = ();
    type Future = Ready<Result<Response<()>, ()>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), ()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<()>) -> Self::Future {
        ready(Ok(Response::new(())))
    }
}

fn repeat_requests(
    call_count: u64,
    layer: impl Layer<EmptyService, Service: Service<Request<()>>>,
) {
    let mut service = layer.layer(EmptyService);
    let peer = axum::extract::ConnectInfo(std::net::SocketAddr::from(([192, 0, 2, 1], 1)));
    let uri = axum::http::Uri::from_static("http://example.com/api/items?key=0123456789abcdef");
    repeat_call(call_count, || {
        poll_once(
            service.call(Request::builder().uri(uri.clone()).extension(peer).body(()).unwrap()),
        )
    });
}

const WINDOW: SlidingWindow = SlidingWindow::new(Rate::new(1_000, Duration::from_micros(1)));
const BUCKET: TokenBucket = FAST_BUCKET;

type Case = (&'static str, fn(u64));

const CASES: &[Case] = &[
    ("token-granted", |count| repeat_direct(count, BUCKET)),
    ("token-refused", |count| repeat_direct(count, TokenBucket::new(EXHAUSTED_RATE))),
    ("untimed-granted", |count| repeat_untimed(count, BUCKET)),
    ("untimed-short-blocks", |count| {
        repeat_untimed(count, TokenBucket::new(Rate::per_second(1_000_000)))
    }),
    ("untimed-slow-rate", |count| repeat_untimed(count, SLOW_BUCKET)),
    ("untimed-any-policy", |count| repeat_untimed(count, AnyPolicy::from(BUCKET))),
    ("untimed-changed", |count| {
        let limiter = create_untimed(BUCKET.with_burst(1 << 30));
        limiter.set_policy(BUCKET);
        repeat_call(count, || black_box(&limiter).try_acquire());
    }),
    ("untimed-acquire", |count| {
        let limiter = create_untimed(BUCKET);
        repeat_call(count, || poll_once(black_box(&limiter).acquire(1)));
    }),
    ("untimed-all", |count| {
        let [first, second] = [BUCKET; 2].map(create_untimed);
        repeat_call(count, || try_acquire_all([(black_box(&first), 1), (black_box(&second), 1)]));
    }),
    ("untimed-acquire-all", |count| {
        let [first, second] = [BUCKET; 2].map(create_untimed);
        repeat_call(count, || {
            poll_once(acquire_all([(black_box(&first), 1), (black_box(&second), 1)]))
        });
    }),
    ("leaky-granted", |count| repeat_direct(count, LeakyBucket::new(UNREACHED_RATE))),
    ("leaky-refused", |count| repeat_direct(count, LeakyBucket::new(EXHAUSTED_RATE))),
    ("bursty-granted", |count| repeat_direct(count, SmoothBursty::new(UNREACHED_RATE))),
    ("bursty-refused", |count| repeat_direct(count, SmoothBursty::new(EXHAUSTED_RATE))),
    ("window-granted", |count| repeat_direct(count, WINDOW)),
    ("window-refused", |count| repeat_direct(count, SlidingWindow::new(EXHAUSTED_RATE))),
    ("fixed-granted", |count| repeat_direct(count, FixedWindow::new(Rate::per_day(1 << 40)))),
    ("fixed-refused", |count| repeat_direct(count, FixedWindow::new(Rate::per_day(1)))),
    ("fixed-zone-granted", |count| {
        repeat_direct(count, FixedWindow::per_month(1 << 40).with_time_zone("Europe/Paris"))
    }),
    ("warm-up-granted", |count| {
        repeat_direct(count, SmoothWarmingUp::new(UNREACHED_RATE, Duration::from_secs(1)))
    }),
    ("warm-up-cold-granted", |count| {
        let rate = Rate::per_second(10_000_000_000);
        repeat_direct(count, SmoothWarmingUp::new(rate, Duration::from_secs(1)))
    }),
    ("warm-up-refused", |count| {
        repeat_direct(count, SmoothWarmingUp::new(EXHAUSTED_RATE, Duration::from_secs(1)))
    }),
    ("warm-up-reserved", |count| {
        let rate = Rate::per_second(1_000_000);
        let limiter = create_limiter(SmoothWarmingUp::new(rate, Duration::from_secs(1)));
        repeat_call(count, || black_box(&limiter).reserve(1, Duration::MAX));
    }),
    ("token-reserved", |count| {
        let limiter = create_limiter(TokenBucket::new(Rate::per_second(1_000)));
        repeat_call(count, || black_box(&limiter).reserve(1, Duration::MAX));
    }),
    ("tuple-granted", |count| repeat_direct(count, (BUCKET, BUCKET))),
    ("tuple-refused", |count| repeat_direct(count, (BUCKET, TokenBucket::new(EXHAUSTED_RATE)))),
    ("changed-granted", |count| {
        let limiter = create_limiter(TokenBucket::new(EXHAUSTED_RATE));
        limiter.set_policy(BUCKET);
        repeat_call(count, || black_box(&limiter).try_acquire());
    }),
    ("sharded-granted", |count| {
        let limiter = ShardedLimiter::with_clock(BUCKET, SteppingClock::default());
        repeat_call(count, || black_box(&limiter).try_acquire());
    }),
    ("acquire-granted", |count| {
        let limiter = create_limiter(BUCKET);
        repeat_call(count, || poll_once(black_box(&limiter).acquire(1)));
    }),
    ("all-granted", |count| {
        let [first, second] = [BUCKET; 2].map(create_limiter);
        repeat_call(count, || try_acquire_all([(black_box(&first), 1), (black_box(&second), 1)]));
    }),
    ("key-u64-granted", |count| repeat_keyed(count, BUCKET, 7u64)),
    ("key-u64-refused", |count| repeat_keyed(count, TokenBucket::new(EXHAUSTED_RATE), 7u64)),
    ("key-string-granted", |count| repeat_keyed(count, BUCKET, "ann@example.com".to_owned())),
    ("key-window-granted", |count| repeat_keyed(count, WINDOW, 7u64)),
    ("key-policy-granted", |count| {
        let limiter =
            KeyedLimiter::with_clock(TokenBucket::new(EXHAUSTED_RATE), SteppingClock::default());
        repeat_call(count, || {
            black_box(&limiter).select_key(&7u64).with_policy(*black_box(&BUCKET)).try_acquire()
        });
    }),
    ("throttle-layer", |count| {
        let echo = tower::service_fn(|()| std::future::ready(Ok::<_, std::io::Error>(())));
        let mut service = adapter::ThrottleLayer::new(create_limiter(BUCKET)).layer(echo);
        repeat_call(count, || poll_once(service.call(())));
    }),
    ("http-ip", |count| repeat_http(count, Key::ip(), Headers::None)),
    ("http-none", |count| repeat_requests(count, tower::layer::util::Identity::new())),
    ("http-plan", |count| {
        let rule = Rule::new("/**", TokenBucket::new(EXHAUSTED_RATE)).key(Key::ip());
        repeat_rules(count, [rule.with_policy_selector(|_| Some(BUCKET))], Headers::None)
    }),
    ("http-two-rules", |count| {
        let rules = [Key::global(), Key::ip()].map(|key| Rule::new("/**", BUCKET).key(key));
        repeat_rules(count, rules, Headers::Ietf)
    }),
    ("http-two-fields", |count| {
        repeat_http(count, Key::fields(["host", "query:key"]), Headers::None)
    }),
    ("http-window", |count| {
        repeat_rules(count, [Rule::new("/**", WINDOW).key(Key::ip())], Headers::None)
    }),
    ("http-global", |count| repeat_http(count, Key::global(), Headers::None)),
    ("http-ip-fields", |count| repeat_http(count, Key::ip(), Headers::Ietf)),
    // These two read the real clock, so they vary a little.
    ("default-clock-granted", |count| {
        let limiter = Limiter::new(BUCKET);
        repeat_call(count, || black_box(&limiter).try_acquire());
    }),
    ("governor-granted", |count| {
        let limiter = governor::RateLimiter::direct(to_quota(UNREACHED_RATE));
        repeat_call(count, || black_box(&limiter).check());
    }),
];

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [name, call_count] => CASES.iter().find(|case| case.0 == name).expect("a listed case").1(
            call_count.parse().expect("a count of calls"),
        ),
        _ => CASES.iter().for_each(|(name, _)| println!("{name}")),
    }
}
