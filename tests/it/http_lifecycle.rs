//! Blocks, requests in flight, costs that come late, and what an operator sees.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use atomic_limiter::http::{Config, RateLimitLayer, ResponseBody, RuleSet, StreamedCost};
use atomic_limiter::{Limiter, Rate, TokenBucket};
use axum::body::Bytes;
use axum::response::IntoResponse;
use futures::executor::block_on;
use http::{HeaderMap, Response};
use http_body::{Body, Frame};
use tower::{Layer, ServiceExt, service_fn};

use crate::http::{create_layer, send_line, send_request};
use crate::http_fields::{check_statuses, parse_request};
use crate::support::millis;

struct Frames(Vec<Frame<Bytes>>);

impl Body for Frames {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.pop().map(Ok))
    }
}

/// The response has one frame of data, and then `grpc_status` in its trailers.
fn start_stream(
    layer: &RateLimitLayer,
    request: &str,
    head: &Response<()>,
    grpc_status: Option<u16>,
) -> Response<ResponseBody<Frames>> {
    let respond = |_| {
        let trailers = grpc_status
            .map(|status| HeaderMap::from_iter([("grpc-status".parse().unwrap(), status.into())]));
        let frames = trailers.map(Frame::trailers).into_iter().chain([Frame::data("a".into())]);
        std::future::ready(Ok::<_, Infallible>(head.clone().map(|()| Frames(frames.collect()))))
    };
    block_on(layer.layer(service_fn(respond)).oneshot(parse_request(request))).unwrap()
}

fn read_body(response: &mut Response<ResponseBody<Frames>>) {
    while block_on(std::future::poll_fn(|context| {
        Pin::new(response.body_mut()).poll_frame(context)
    }))
    .is_some()
    {}
}

fn get_remaining(rules: &RuleSet, key: &str) -> u64 {
    block_on(rules.get_key_status("a", key)).unwrap().remaining
}

#[test]
fn block_starts_at_first_refusal_and_is_not_extended() {
    for key in ["ip", "global"] {
        let config = format!(
            "rule=[{{path='/b', rate='1/10s'}}, {{name='a', path='/**', rate='2/s', key='{key}', block_for='5s'}}]"
        );
        let (layer, clock) = create_layer(&config);
        // The other rule has the longer wait, and this one refuses too.
        check_statuses(
            &layer,
            &[(200, "GET /b"), (429, "GET /b"), (200, "GET /a"), (429, "GET /b")],
        );
        layer.reload_config(toml::from_str(&config).unwrap()).unwrap();
        for expected in ["4", "3", "2", "1"] {
            clock.advance(millis(1_000));
            assert_eq!(send_line(&layer, "GET /a").headers()["retry-after"], expected, "{key}");
        }
        clock.advance(millis(1_000));
        check_statuses(&layer, &[(200, "GET /a"), (200, "GET /a")]);
        assert_eq!(send_line(&layer, "GET /a").headers()["retry-after"], "5");
    }
}

#[test]
fn later_rates_hold_while_their_tables_grow_on_other_threads() {
    for policy in ["token-bucket", "sliding-window"] {
        let (layer, _) = create_layer(&format!(
            "rule=[{{path='/**', key='query:k', policy='{policy}', rate=['3/h', '9/day'], overrides={{7=['2/h', '9/day']}}}}]"
        ));
        let count_granted = || {
            let lines = (0..2_000).flat_map(|key| std::iter::repeat_n(format!("GET /?k={key}"), 3));
            lines.filter(|line| send_line(&layer, line).status() == 200).count()
        };
        let counts = std::thread::scope(|scope| {
            [(); 3].map(|()| scope.spawn(count_granted)).map(|thread| thread.join().unwrap())
        });
        assert_eq!(counts.iter().sum::<usize>(), 3 * 2_000 - 1, "{policy}");
    }
}

#[test]
fn wait_within_max_wait_starts_no_block() {
    let (layer, clock) = create_layer(
        "rule=[{path='/**', rate='1/4s', max_wait='5s', block_for='1h'}, {path='/b', rate='1/2s'}]",
    );
    check_statuses(&layer, &[(200, "GET /b"), (429, "GET /b")]);
    clock.advance(millis(4_000));
    check_statuses(&layer, &[(200, "GET /a")]);
}

#[test]
fn block_outlasts_reload_and_change_of_plan_until_reset() {
    for (key, settings) in [
        ("global", "rate=['2/2m', '10/h']"),
        ("ip", "rate=['2/s', '100/day']"),
        ("ip", "rate='1/m', overrides={'192.0.2.1'='9/day'}"),
    ] {
        let format_config =
            |settings| format!("rule=[{{name='a', path='/**', key='{key}', {settings}}}]");
        let (layer, clock) = create_layer(&format_config("rate=['1/m', '10/h'], block_for='1h'"));
        let reload = |settings| {
            layer.reload_config(toml::from_str(&format_config(settings)).unwrap()).unwrap()
        };
        check_statuses(&layer, &[(200, "GET /"), (429, "GET /")]);
        clock.advance(millis(600_000));
        reload(settings);
        assert_eq!(send_line(&layer, "GET /").headers()["retry-after"], "3000", "{settings}");
        block_on(layer.reset_key("a", "192.0.2.1"));
        reload("rate=['1/7s', '9/7m']");
        check_statuses(&layer, &[(200, "GET /")]);
    }
}

#[test]
fn request_is_in_flight_until_its_body_ends_or_is_dropped() {
    let config = "rule=[{name='a', path='/**', rate='9/h'}, {name='b', path='/**', key='header:k', max_concurrent=2, overrides={ops='unlimited'}}]";
    let (layer, _) = create_layer(config);
    let start = |key| start_stream(&layer, &format!("GET / | k: {key}"), &Response::new(()), None);
    let [mut first, second] = ["ann"; 2].map(start);
    layer.reload_config(toml::from_str(config).unwrap()).unwrap();
    assert_eq!((start("ann").status().as_u16(), get_remaining(&layer, "")), (429, 7));
    assert!(
        ["bob", "ops", "ops", "ops"].map(start).iter().all(|response| response.status() == 200)
    );
    read_body(&mut first);
    drop(second);
    assert_eq!(["ann"; 3].map(start).map(|response| response.status()), [200, 200, 429]);
    // A refusal by the rate leaves nothing in flight.
    assert_eq!(["cy"; 2].map(start).map(|response| response.status()), [200, 429]);
    block_on(layer.reset_key("a", ""));
    assert_eq!(["cy"; 2].map(start).map(|response| response.status()), [200; 2]);
    assert!(layer.counts().map(|counts| (counts.granted, counts.refused)).eq([(11, 1), (8, 2)]));
}

#[test]
fn streamed_cost_is_settled_when_body_ends_or_is_dropped() {
    let (layer, _) =
        create_layer("rule=[{name='a', path='/**', rate='5000/h', cost=10, settle_cost=true}]");
    for (cost, is_read, expected) in
        [(Some(1_200), true, 3_800), (Some(0), false, 3_800), (None, true, 3_790)]
    {
        let (reporter, before) = (StreamedCost::default(), get_remaining(&layer, ""));
        let head = Response::builder().extension(reporter.clone()).body(()).unwrap();
        let mut response = start_stream(&layer, "GET /", &head, None);
        cost.into_iter().for_each(|cost| reporter.set_cost(cost));
        assert_eq!(get_remaining(&layer, ""), before - 10);
        if is_read {
            read_body(&mut response)
        } else {
            drop(response)
        }
        assert_eq!(get_remaining(&layer, ""), expected);
    }
}

#[test]
fn grpc_status_counts_from_head_or_trailers() {
    for (in_head, in_trailers, is_charged) in [
        (Some(16), None, true),
        (Some(5), None, false),
        (None, Some(16), true),
        (None, Some(0), false),
        (None, None, true),
    ] {
        let (layer, _) =
            create_layer("rule=[{name='a', path='/**', rate='5/h', charge_statuses=[401]}]");
        let head = Response::builder().header("content-type", "application/grpc+proto");
        let head =
            in_head.into_iter().fold(head, |head, status: u16| head.header("grpc-status", status));
        read_body(&mut start_stream(&layer, "POST /", &head.body(()).unwrap(), in_trailers));
        assert_eq!(
            get_remaining(&layer, ""),
            5 - u64::from(is_charged),
            "{in_head:?}, {in_trailers:?}"
        );
    }
}

#[test]
fn refusal_has_its_rate_and_key() {
    let config: Config =
        toml::from_str("rule=[{path='/{org}', key=['header:k', 'path:org'], rate=['9/s', '1/h']}]")
            .unwrap();
    let builder = config.into_builder().unwrap().on_refusal(|refusal| {
        let response = Response::builder().status(429).header("key", refusal.key);
        response.header("period", refusal.rate.unwrap().period().as_secs()).body("").unwrap()
    });
    let layer = builder.build().unwrap();
    check_statuses(&layer, &[(200, "GET /acme | k: ann")]);
    let response = send_request(&layer, parse_request("GET /%61cme | k: new | k: ann"));
    assert!(response.headers()["key"] == "ann|acme" && response.headers()["period"] == "3600");

    let limiter = Limiter::new(TokenBucket::new(Rate::per_minute(1)));
    let response =
        limiter.try_acquire().and_then(|_| limiter.try_acquire()).unwrap_err().into_response();
    assert!(response.status() == 429 && response.headers()["retry-after"] == "60");
}

#[test]
fn nested_layers_have_distinct_identifiers() {
    let [inner, outer] =
        [5, 9].map(|count| RateLimitLayer::new(TokenBucket::new(Rate::per_minute(count))));
    let service =
        outer.layer(inner.layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(())))));
    let response = block_on(service.oneshot(parse_request("GET /"))).unwrap();
    let list_lines = |name| response.headers().get_all(name).into_iter().collect::<Vec<_>>();
    assert_eq!(
        list_lines("ratelimit-policy"),
        [r#""default";q=5;w=60"#, r#""default #2";q=9;w=60"#]
    );
    assert_eq!(list_lines("ratelimit"), [r#""default";r=4;t=48"#, r#""default #2";r=8;t=54"#]);
}

/// `preamble` chooses where the state is.
pub async fn check_operations(preamble: &str) {
    let rules = "rule=[
        {name='a', path='/a', key='attribute:user', rate=['2/h', '9/day'], block_for='10h'},
        {name='b', path='/b', key='header:k', rate='5/h'},
    ]";
    let layer = RateLimitLayer::from_config(toml::from_str(&format!("{preamble}{rules}")).unwrap())
        .unwrap();
    let send =
        async |request| crate::http::start_request(&layer, parse_request(request)).await.unwrap();
    let list_keys = |rule| {
        let keys = layer.list_limited_keys(rule).unwrap().into_iter();
        keys.map(|(key, status)| (key, status.remaining)).collect::<Vec<_>>()
    };
    for (request, expected) in [
        ("GET /a | @user: ann", 200),
        ("GET /a | @user: ann", 200),
        ("GET /a", 200),
        ("GET /b | k: secret", 200),
    ] {
        assert_eq!(send(request).await.status(), expected);
    }
    for _ in 0..3 {
        let seconds =
            send("GET /a | @user: ann").await.headers()["retry-after"].to_str().unwrap().parse();
        assert!((35_900..=36_001).contains(&seconds.unwrap_or(0)));
    }
    assert_eq!(list_keys("a"), [("ann".into(), 0), ("192.0.2.1".into(), 1)]);
    let statuses = layer.get_rate_statuses("a", "192.0.2.1").await.unwrap();
    assert!(
        statuses.iter().map(|(rate, status)| (rate.count(), status.remaining)).eq([(2, 1), (9, 8)])
    );
    assert!(layer.reset_key("a", "ann").await && send("GET /a | @user: ann").await.status() == 200);

    let [(label, 4)] = &list_keys("b")[..] else { panic!("{:?}", list_keys("b")) };
    assert!(label.starts_with('#') && layer.block_key("b", label, millis(60_000)).await);
    assert!(
        layer.block_key("b", "new", millis(60_000)).await
            && !layer.block_key("c", "new", millis(1)).await
    );
    for (request, expected) in
        [("GET /b | k: secret", 429), ("GET /b | k: new", 429), ("GET /b | k: other", 200)]
    {
        assert_eq!(send(request).await.status(), expected, "{request}");
    }
}

#[tokio::test]
async fn operator_lists_reads_and_blocks_keys() {
    check_operations("").await;
}

#[test]
fn cors_layer_outside_answers_preflights_and_marks_refusals() {
    use tower::{Layer, ServiceExt};

    let (layer, _) = create_layer("rule = [{ path = '/**', rate = '1/h' }]");
    let app = axum::Router::<()>::new().fallback(async || "hello").layer(layer);
    let app = tower_http::cors::CorsLayer::permissive().layer(app);
    for (line, expected_status) in
        [("OPTIONS /", 200), ("GET /", 200), ("GET /", 429), ("OPTIONS /", 200)]
    {
        let request =
            crate::http::create_request(line, "::1", &[("origin", "https://example.com")])
                .map(|()| String::new());
        let response = futures::executor::block_on(app.clone().oneshot(request)).unwrap();
        assert_eq!(response.status(), expected_status);
        assert_eq!(response.headers()["access-control-allow-origin"], "*");
    }
}
