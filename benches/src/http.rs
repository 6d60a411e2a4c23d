//! The time that a layer adds to a request.

use std::convert::Infallible;
use std::hint::black_box;
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::task::Poll;
use std::time::{Duration, Instant};

use atomic_limiter::http::{Builder, Headers, Key, RateLimitLayer, Rule, RuleSet};
use atomic_limiter::{
    LeakyBucket, Policy, Rate, SlidingWindow, SmoothBursty, SmoothWarmingUp, TokenBucket,
};
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{HeaderName, HeaderValue, Request, Response, header::HOST};
use tower::{Layer, Service, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::GlobalKeyExtractor;

use benches::harness::poll_once;
use benches::harness::{Contender, Report, get_quantile};
use benches::peers::{EXHAUSTED_RATE, SLOW_BUCKET, create_deep_bucket};

fn create_inner()
-> impl Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
+ Clone
+ Send
+ Sync {
    service_fn(|_: Request<Body>| std::future::ready(Ok(Response::new(Body::empty()))))
}

/// The requests in one timed slice, each from another client.
const SLICE_REQUEST_COUNT: u8 = 128;
const CLIENT_COUNT: u32 = 4_096;

/// Each client in turn, in a scattered order.
fn cycle_clients() -> impl Iterator<Item = u32> {
    (0..CLIENT_COUNT).map(|index| index * 1_531 % CLIENT_COUNT).cycle()
}

fn create_address(client: u32) -> SocketAddr {
    (std::net::Ipv4Addr::from_bits(0xC612_0000 + client * 29), 1).into()
}

static API_KEYS: LazyLock<Vec<String>> =
    LazyLock::new(|| (0..CLIENT_COUNT).map(|client| format!("key-{client:020}")).collect());

fn get_api_key(client: u32) -> &'static str {
    &API_KEYS[client as usize]
}

macro_rules! create_peer_layer {
    ($policy:expr $(, $setting:ident($($argument:expr)?))*) => {{
        let (rate, burst) = ($policy.get_rate(), $policy.get_burst());
        let mut base = GovernorConfigBuilder::default();
        base.period(rate.period() / rate.count() as u32).burst_size(burst as u32);
        GovernorLayer::new(base$(.$setting($($argument)?))*.finish().unwrap())
    }};
}

fn create_layer(rules: impl IntoIterator<Item = Rule>, headers: Headers) -> RateLimitLayer {
    rules
        .into_iter()
        .fold(RateLimitLayer::builder(), Builder::rule)
        .headers(headers)
        .build()
        .unwrap()
}

fn time_slice(mut send_request: impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..SLICE_REQUEST_COUNT).for_each(|_| send_request());
    start.elapsed().as_nanos() as f64 / f64::from(SLICE_REQUEST_COUNT)
}

/// The median difference between slices with and without the layer. They alternate, so that a
/// change in the host's speed cancels out.
fn time_difference<'a>(
    name: &'static str,
    mut time_limited: impl FnMut() -> f64 + 'a,
    mut time_bare: impl FnMut() -> f64 + 'a,
) -> Contender<'a> {
    (
        name,
        Box::new(move || {
            get_quantile((0..41).map(|_| time_limited() - time_bare()).collect(), 0.5)
        }),
    )
}

fn create_request(client: u32) -> Request<Body> {
    let mut request = Request::new(Body::empty());
    *request.uri_mut() =
        const { axum::http::uri::PathAndQuery::from_static("/api/r7/items/42") }.into();
    request.extensions_mut().insert(ConnectInfo(create_address(client)));
    request.headers_mut().insert(HOST, HeaderValue::from_static("example.com"));
    let name = const { HeaderName::from_static("x-api-key") };
    request.headers_mut().insert(name, HeaderValue::from_static(get_api_key(client)));
    request
}

fn time_requests<B>(
    service: &mut impl Service<Request<Body>, Response = Response<B>>,
    clients: &mut impl Iterator<Item = u32>,
) -> (f64, u8) {
    let mut granted_count = 0;
    let nanos = time_slice(|| {
        let result = poll_once(service.call(create_request(clients.next().unwrap())));
        granted_count += u8::from(
            matches!(black_box(&result), Poll::Ready(Ok(response)) if response.status() == 200),
        );
    });
    (nanos, granted_count)
}

fn time_added<'a, L, S, B>(
    name: &'static str,
    granted: bool,
    layer: impl FnOnce(L) -> S,
    mut inner: L,
) -> Contender<'a>
where
    L: Service<Request<Body>, Response = Response<Body>> + Clone + 'a,
    S: Service<Request<Body>, Response = Response<B>> + 'a,
{
    let mut limited = layer(inner.clone());
    let (mut clients, mut bare_clients) = (cycle_clients(), cycle_clients());
    // Every client has been seen before the timing starts.
    for _ in 0..CLIENT_COUNT / u32::from(SLICE_REQUEST_COUNT) {
        time_requests(&mut limited, &mut clients);
    }
    let time_limited = move || {
        let (nanos, granted_count) = time_requests(&mut limited, &mut clients);
        let expected_count = if granted { SLICE_REQUEST_COUNT } else { 0 };
        assert!(
            granted_count.abs_diff(expected_count) <= 1,
            "{name}: {granted_count} were granted"
        );
        nanos
    };
    time_difference(name, time_limited, move || time_requests(&mut inner, &mut bare_clients).0)
}

fn time_rules<const N: usize>(name: &'static str, rules: [Rule; N]) -> Contender<'static> {
    time_added(name, true, |inner| create_layer(rules, Headers::Ietf).layer(inner), create_inner())
}

pub fn time_http(report: &mut Report) {
    report.start_section("HTTP: time added to a request", "ns");
    for (outcome, policy, granted) in
        [("granted", SLOW_BUCKET, true), ("refused", TokenBucket::new(EXHAUSTED_RATE), false)]
    {
        let ours = |key, headers| {
            let layer = create_layer([Rule::new("/**", policy).key(key)], headers);
            time_added("", granted, |inner| layer.layer(inner), create_inner())
        };
        macro_rules! theirs {
            ($($settings:tt)*) => {
                time_added(
                    "tower_governor",
                    granted,
                    |inner| create_peer_layer!(policy $($settings)*).layer(inner),
                    create_inner(),
                )
            };
        }
        report.add_row(
            format!("Global, no fields, {outcome}"),
            vec![ours(Key::global(), Headers::None), theirs!(, key_extractor(GlobalKeyExtractor))],
        );
        report.add_row(
            format!("Per IP, no fields, {outcome}"),
            vec![ours(Key::ip(), Headers::None), theirs!()],
        );
        report.add_row(
            format!("Per IP, fields, {outcome}"),
            vec![ours(Key::ip(), Headers::Ietf), theirs!(, use_headers())],
        );
    }
    let create_rule = |key| Rule::new("/**", SLOW_BUCKET).key(key);
    let both = || [Key::global(), Key::ip()].map(create_rule);
    let ours = |inner| create_layer(both(), Headers::None).layer(inner);
    let theirs = |inner| {
        let per_ip = create_peer_layer!(SLOW_BUCKET).layer(inner);
        create_peer_layer!(SLOW_BUCKET, key_extractor(GlobalKeyExtractor)).layer(per_ip)
    };
    report.add_row(
        "Global and per IP, no fields",
        vec![
            time_added("", true, ours, create_inner()),
            time_added("two tower_governor layers", true, theirs, create_inner()),
        ],
    );
    let theirs = |inner| {
        let per_ip = create_peer_layer!(SLOW_BUCKET, use_headers()).layer(inner);
        create_peer_layer!(SLOW_BUCKET, key_extractor(GlobalKeyExtractor)).layer(per_ip)
    };
    report.add_row(
        "Global and per IP, fields",
        vec![
            time_rules("", both()),
            time_added("two tower_governor layers", true, theirs, create_inner()),
        ],
    );
    let plan = create_deep_bucket(2_000);
    report.add_row(
        "A selected plan, fields",
        vec![
            time_rules("", [create_rule(Key::ip()).with_policy_selector(move |_| Some(plan))]),
            time_rules("a plain rule per IP", [create_rule(Key::ip())]),
        ],
    );
    report.add_row(
        "A key of host and header, fields",
        vec![
            time_rules("", [create_rule(Key::fields(["host", "header:x-api-key"]))]),
            time_rules("the header alone", [create_rule(Key::header("x-api-key"))]),
            time_rules("a plain rule per IP", [create_rule(Key::ip())]),
        ],
    );
    for (shape, pattern) in [
        ("literal", "/api/r#/items/{id}"),
        ("regex", "/api/{name:r#}/items/*"),
        ("two matching", "/**/r#/**"),
    ] {
        let rules = |name, count: usize| {
            let paths = (0..count)
                .map(|index| pattern.replace('#', &((index + 7) % count.max(8)).to_string()));
            let paths = paths.chain((shape == "two matching").then(|| "/**".into()));
            let layer = create_layer(paths.map(|path| Rule::new(path, SLOW_BUCKET)), Headers::Ietf);
            time_added(name, true, |inner| layer.layer(inner), create_inner())
        };
        report.add_row(
            format!("1,000 rules, {shape}"),
            vec![rules("", 1_000), rules("10 rules", 10), rules("1 rule", 1)],
        );
    }
    let time_overrides = |name, count: u32| {
        let addresses =
            (0..count).map(|index| std::net::Ipv4Addr::from_bits(0x0A00_0000 + index).to_string());
        let add_override = |rule: Rule, address| rule.with_override(address, plan);
        time_rules(name, [addresses.fold(create_rule(Key::ip()), add_override)])
    };
    report.add_row(
        "10,000 overrides",
        vec![time_overrides("", 10_000), time_overrides("10 overrides", 10)],
    );

    let fastest = Rate::per_second(10_000_000_000);
    add_policy_rows(report, "TokenBucket", SLOW_BUCKET);
    add_policy_rows(
        report,
        "SlidingWindow",
        SlidingWindow::new(Rate::new(1_000, Duration::from_millis(10))),
    );
    add_policy_rows(report, "LeakyBucket", LeakyBucket::new(fastest));
    add_policy_rows(report, "SmoothBursty", SmoothBursty::new(fastest));
    add_policy_rows(
        report,
        "SmoothWarmingUp",
        SmoothWarmingUp::new(fastest, Duration::from_secs(1)),
    );
}

/// Per IP, with fields. The peer's policy is always a bucket.
fn add_policy_rows(report: &mut Report, name: &str, policy: impl Policy) {
    let layer = create_layer([Rule::new("/**", policy).key(Key::ip())], Headers::Ietf);
    let time_tower = |name| time_added(name, true, |inner| layer.layer(inner), create_inner());
    let theirs = |inner| create_peer_layer!(SLOW_BUCKET, use_headers()).layer(inner);
    let peer = time_added("tower_governor", true, theirs, create_inner());
    report.add_rounds(format!("{name}, tower"), 5, vec![time_tower(""), peer]);
    report.add_rounds(
        format!("{name}, actix-web"),
        5,
        vec![time_actix((*layer).clone()), time_tower("on tower")],
    );
}

fn time_actix(rules: RuleSet) -> Contender<'static> {
    use actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform, fn_service};

    fn time_service<B>(
        service: &impl Service<ServiceRequest, Response = ServiceResponse<B>>,
        clients: &mut impl Iterator<Item = u32>,
    ) -> f64 {
        let create_request = |client| {
            actix_web::test::TestRequest::with_uri("/api/r7/items/42")
                .peer_addr(create_address(client))
                .insert_header(("x-api-key", get_api_key(client)))
                .insert_header(("host", "example.com"))
                .to_srv_request()
        };
        let mut requests: Vec<_> =
            clients.take(SLICE_REQUEST_COUNT.into()).map(create_request).collect();
        time_slice(|| {
            let result = poll_once(service.call(requests.pop().unwrap()));
            assert!(matches!(result, Poll::Ready(Ok(response)) if response.status() == 200));
        })
    }
    let inner = fn_service(|request: ServiceRequest| {
        std::future::ready(Ok::<_, actix_web::Error>(
            request.into_response(actix_web::HttpResponse::Ok().finish()),
        ))
    });
    let middleware = atomic_limiter::http::actix::RateLimitMiddleware::new(rules);
    let bare = futures::executor::block_on(actix_web::dev::ServiceFactory::new_service(&inner, ()))
        .unwrap();
    let limited = middleware.new_transform(bare.clone()).into_inner().unwrap();
    let (mut clients, mut bare_clients) = (cycle_clients(), cycle_clients());
    time_difference(
        "",
        move || time_service(&limited, &mut clients),
        move || time_service(&bare, &mut bare_clients),
    )
}
