//! The time that a layer adds to a request.

use std::convert::Infallible;
use std::hint::black_box;
use std::net::SocketAddr;
use std::task::Poll;
use std::time::{Duration, Instant};

use atomic_limiter::http::{Headers, Key, RateLimitLayer, Rule, RuleSet};
use atomic_limiter::{
    LeakyBucket, Policy, Rate, SlidingWindow, SmoothBursty, SmoothWarmingUp, TokenBucket,
};
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{Request, Response};
use tower::{Layer, Service, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::GlobalKeyExtractor;

use benches::harness::poll_once;
use benches::harness::{Contender, Report, get_quantile};
use benches::peers::{EXHAUSTED_RATE, UNREACHED_RATE};

fn create_inner()
-> impl Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
+ Clone
+ Send
+ Sync {
    service_fn(|_: Request<Body>| std::future::ready(Ok(Response::new(Body::empty()))))
}

/// The requests in one timed slice, each from another client.
const SLICE_REQUEST_COUNT: u8 = 128;

fn time_slice(mut send_request: impl FnMut(u8)) -> f64 {
    let start = Instant::now();
    (0..SLICE_REQUEST_COUNT).for_each(&mut send_request);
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

fn time_requests<B>(
    service: &mut impl Service<Request<Body>, Response = Response<B>>,
) -> (f64, u8) {
    let mut granted_count = 0;
    let nanos = time_slice(|client| {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() =
            const { axum::http::uri::PathAndQuery::from_static("/api/r7/items/42") }.into();
        request.extensions_mut().insert(ConnectInfo(SocketAddr::from(([192, 0, 2, client], 1))));
        let result = poll_once(service.call(request));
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
    // Every client has been seen before the timing starts.
    time_requests(&mut limited);
    let time_limited = move || {
        let (nanos, granted_count) = time_requests(&mut limited);
        let expected_count = if granted { SLICE_REQUEST_COUNT } else { 0 };
        assert!(
            granted_count.abs_diff(expected_count) <= 1,
            "{name}: {granted_count} were granted"
        );
        nanos
    };
    time_difference(name, time_limited, move || time_requests(&mut inner).0)
}

pub fn time_http(report: &mut Report) {
    report.start_section("HTTP: time added to a request", "ns");
    for (outcome, rate, granted) in
        [("granted", UNREACHED_RATE, true), ("refused", EXHAUSTED_RATE, false)]
    {
        let ours = |name, key, headers| {
            let layer = RateLimitLayer::builder()
                .rule(Rule::new("/**", TokenBucket::new(rate)).key(key))
                .headers(headers);
            time_added(name, granted, |inner| layer.build().unwrap().layer(inner), create_inner())
        };
        let mut base = GovernorConfigBuilder::default();
        base.period(rate.period() / rate.count() as u32).burst_size(rate.count() as u32);
        macro_rules! theirs {
            ($config:expr) => {
                time_added(
                    "tower_governor",
                    granted,
                    |inner| GovernorLayer::new($config.finish().unwrap()).layer(inner),
                    create_inner(),
                )
            };
        }
        report.add_row(
            format!("Global, no fields, {outcome}"),
            vec![
                ours("", Key::global(), Headers::None),
                theirs!(base.key_extractor(GlobalKeyExtractor)),
            ],
        );
        report.add_row(
            format!("Per IP, no fields, {outcome}"),
            vec![ours("", Key::ip(), Headers::None), theirs!(base)],
        );
        report.add_row(
            format!("Per IP, fields, {outcome}"),
            vec![ours("", Key::ip(), Headers::Ietf), theirs!(base.use_headers())],
        );
    }
    for (shape, pattern) in [
        ("literal", "/api/r#/items/{id}"),
        ("regex", "/api/{name:r#}/items/*"),
        ("two matching", "/**/r#/**"),
    ] {
        let rules = |name, count: usize| {
            let paths = (0..count)
                .map(|index| pattern.replace('#', &((index + 7) % count.max(8)).to_string()));
            let paths = paths.chain((shape == "two matching").then(|| "/**".into()));
            let builder = paths.fold(RateLimitLayer::builder(), |builder, path| {
                builder.rule(Rule::new(path, TokenBucket::new(UNREACHED_RATE)))
            });
            time_added(name, true, |inner| builder.build().unwrap().layer(inner), create_inner())
        };
        report.add_row(
            format!("1,000 rules, {shape}"),
            vec![rules("", 1_000), rules("10 rules", 10), rules("1 rule", 1)],
        );
    }
    let time_overrides = |name, count: u32| {
        let policy = TokenBucket::new(UNREACHED_RATE);
        let addresses =
            (0..count).map(|index| std::net::Ipv4Addr::from_bits(0x0A00_0000 + index).to_string());
        let rule = addresses.fold(Rule::new("/**", policy).key(Key::ip()), |rule, address| {
            rule.with_override(address, policy)
        });
        time_added(
            name,
            true,
            |inner| RateLimitLayer::builder().rule(rule).build().unwrap().layer(inner),
            create_inner(),
        )
    };
    report.add_row(
        "10,000 overrides",
        vec![time_overrides("", 10_000), time_overrides("10 overrides", 10)],
    );

    let fastest = Rate::per_second(10_000_000_000);
    add_policy_rows(report, "TokenBucket", TokenBucket::new(UNREACHED_RATE));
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
    let plan = TokenBucket::new(UNREACHED_RATE);
    let rule = Rule::new("/**", TokenBucket::new(EXHAUSTED_RATE))
        .with_policy_selector(move |_| Some(plan));
    add_framework_rows(report, "A selected plan", rule);
}

fn add_policy_rows(report: &mut Report, name: &str, policy: impl Policy) {
    add_framework_rows(report, name, Rule::new("/**", policy));
}

/// Per IP, with fields. tower_governor's bucket is the peer on actix-web too.
fn add_framework_rows(report: &mut Report, name: &str, rule: Rule) {
    let layer = RateLimitLayer::builder().rule(rule.key(Key::ip())).build().unwrap();
    let time_peer = || {
        let mut config = GovernorConfigBuilder::default();
        config.per_nanosecond(1).burst_size(UNREACHED_RATE.count() as u32);
        let layer = GovernorLayer::new(config.use_headers().finish().unwrap());
        time_added("tower_governor", true, |inner| layer.layer(inner), create_inner())
    };
    let tower = time_added("", true, |inner| layer.layer(inner), create_inner());
    report.add_rounds(format!("{name}, tower"), 5, vec![tower, time_peer()]);
    report.add_rounds(
        format!("{name}, actix-web"),
        5,
        vec![time_actix((*layer).clone()), time_peer()],
    );
}

fn time_actix(rules: RuleSet) -> Contender<'static> {
    use actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform, fn_service};

    fn time_service<B>(
        service: &impl Service<ServiceRequest, Response = ServiceResponse<B>>,
    ) -> f64 {
        let create_request = |client: u8| {
            actix_web::test::TestRequest::with_uri("/api/r7/items/42")
                .peer_addr(([192, 0, 2, client], 1).into())
                .insert_header(("host", "example.com"))
                .to_srv_request()
        };
        let mut requests: Vec<_> = (0..SLICE_REQUEST_COUNT).map(create_request).collect();
        time_slice(|_| {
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
    time_difference("", move || time_service(&limited), move || time_service(&bare))
}
