use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use atomic_limiter::http::{Builder, Key, RateLimitLayer, ResponseBody, Rule};
use atomic_limiter::{ManualClock, Rate, TokenBucket};
use axum::extract::ConnectInfo;
use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};

use crate::support::{HEAP, millis};

pub type TestResponse = Response<ResponseBody<()>>;

pub fn create_layer(config: &str) -> (RateLimitLayer, ManualClock) {
    let (config, clock) =
        (toml::from_str::<atomic_limiter::http::Config>(config).unwrap(), ManualClock::new());
    (config.into_builder().unwrap().clock(clock.clone()).build().unwrap(), clock)
}

/// A request such as `GET /a`, from `peer`.
pub fn create_request(line: &str, peer: &str, headers: &[(&str, &str)]) -> Request<()> {
    let (method, path) = line.split_once(' ').unwrap();
    let start = Request::builder()
        .method(method)
        .uri(path)
        .extension(ConnectInfo(SocketAddr::new(peer.parse().unwrap(), 1)));
    headers
        .iter()
        .fold(start, |request, (name, value)| request.header(*name, value.as_bytes()))
        .body(())
        .unwrap()
}

pub fn start_request(
    layer: &RateLimitLayer,
    request: Request<()>,
) -> impl Future<Output = Result<TestResponse, Infallible>> + use<> {
    layer.layer(service_fn(|_| std::future::ready(Ok(Response::new(()))))).oneshot(request)
}

pub fn poll_once<T>(
    future: std::pin::Pin<&mut impl Future<Output = Result<T, Infallible>>>,
) -> Option<T> {
    match future.poll(&mut std::task::Context::from_waker(std::task::Waker::noop())) {
        std::task::Poll::Ready(Ok(result)) => Some(result),
        _ => None,
    }
}

pub fn send_request(layer: &RateLimitLayer, request: Request<()>) -> TestResponse {
    poll_once(std::pin::pin!(start_request(layer, request))).unwrap()
}

pub fn send_line(layer: &RateLimitLayer, line: &str) -> TestResponse {
    send_request(layer, create_request(line, "192.0.2.1", &[]))
}

#[test]
fn refusal_rounds_retry_after_up_and_describes_tightest_rule() {
    let (layer, clock) = create_layer(
        "rule = [{path='/**', rate='0.5/s', burst=9}, {path='a', rate='1/250ms', name='é\"x'}]",
    );
    let granted = send_line(&layer, "GET /a");
    assert_eq!(granted.headers()["ratelimit-policy"], r#""%C3%A9\"x";q=4;w=1"#);
    assert_eq!(granted.headers()["ratelimit"], r#""%C3%A9\"x";r=0;t=1"#);
    clock.advance(millis(50));
    for _ in 0..20 {
        let refused = send_line(&layer, "GET /a");
        assert!(refused.status() == 429 && refused.headers()["retry-after"] == "1");
    }
    let other = send_line(&layer, "GET /b");
    assert_eq!(other.headers()["ratelimit-policy"], r#""/**";q=1;w=2"#);
    assert_eq!(
        other.headers()["ratelimit"],
        r#""/**";r=7;t=14"#,
        "refusals were charged to no rule"
    );
    assert_eq!(
        layer.counts().map(|counts| (counts.granted, counts.refused)).collect::<Vec<_>>(),
        [(2, 0), (1, 20)]
    );
}

#[test]
fn refusal_describes_exhausted_tuple_member() {
    let policy = (TokenBucket::new(Rate::per_second(9)), TokenBucket::new(Rate::per_hour(1)));
    for others in [0, 1] {
        let rules = [Rule::new("/**", policy).name("pair"), Rule::new("/a", policy.0)];
        let builder = RateLimitLayer::builder().clock(ManualClock::new());
        let layer =
            rules.into_iter().take(1 + others).fold(builder, Builder::rule).build().unwrap();
        for status in [200, 429] {
            let response = send_line(&layer, "GET /a");
            assert_eq!(response.status(), status);
            assert_eq!(response.headers()["ratelimit-policy"], r#""pair-2";q=1;w=3600"#);
        }
    }
}

#[test]
fn every_regex_that_fits_a_segment_applies() {
    let paths = [r"/{id:\d+}", r"/{name:\w+}", "/4?", r"/{id:\d}", "/{any:é|4|42}"];
    let rules = paths.map(|path| format!("{{path='{path}', rate='9/s'}}")).join(", ");
    let (layer, _) = create_layer(&format!("rule=[{rules}]"));
    ["GET /42", "GET /%C3%A9"].into_iter().for_each(|line| _ = send_line(&layer, line));
    assert_eq!(layer.counts().map(|counts| counts.granted).collect::<Vec<_>>(), [1, 2, 1, 0, 2]);
}

#[test]
fn grant_without_fields_allocates_nothing() {
    let response = send_line(
        &create_layer("headers='X-RateLimit'\nrule=[{path='/**', rate='20/s'}]").0,
        "GET /",
    );
    let fields = ["limit", "remaining", "reset"]
        .map(|name| response.headers()[format!("x-ratelimit-{name}")].clone());
    assert_eq!(fields, ["20", "19", "1"]);
    let (layer, _) = create_layer(
        "headers='none'\nrule=[{path='/**', rate='9/s', max_wait='1s'}, {path='/a/*', rate='9/s'}]",
    );
    // The first request registers the metrics.
    send_line(&layer, "GET /a/b");
    let (request, before) = (create_request("GET /a/b", "::1", &[]), HEAP.get().0);
    assert!(send_request(&layer, request).headers().is_empty());
    assert_eq!(HEAP.get().0, before);
}

#[test]
fn equivalent_addresses_share_one_key() {
    type From<'a> = (&'a str, &'a [(&'a str, &'a str)]);
    let same = |settings: &str, key: &str, first: From<'_>, second: From<'_>| {
        let (layer, _) =
            create_layer(&format!("{settings}\nrule=[{{path='/**', rate='1/h', key='{key}'}}]"));
        assert_eq!(send_request(&layer, create_request("GET /", first.0, first.1)).status(), 200);
        send_request(&layer, create_request("GET /", second.0, second.1)).status() == 429
    };
    let (client, proxies, xff) =
        (("192.0.2.1", &[][..]), "trusted_proxies=['10.0.0.0/8']", "x-forwarded-for");
    assert!(same("", "ip", client, ("192.0.2.1", &[(xff, "192.0.2.9")])));
    assert!(same("", "ip", client, ("::ffff:192.0.2.1", &[])));
    assert!(!same("", "ip", ("::ffff:192.0.2.1", &[]), ("::ffff:192.0.2.2", &[])));
    assert!(same("", "IP", ("2001:db8:0:1::1", &[]), ("2001:db8:0:ff::2", &[])));
    assert!(!same("ipv6_prefix=64", "ip", ("2001:db8:0:1::1", &[]), ("2001:db8:0:ff::2", &[])));
    assert!(same(
        proxies,
        "ip",
        client,
        ("::ffff:10.0.0.1", &[(xff, "jünk, 192.0.2.9"), (xff, "192.0.2.1:80, 10.1.1.1")])
    ));
    assert!(!same(
        proxies,
        "ip",
        client,
        ("10.0.0.1", &[(xff, "192.0.2.1, unknown"), ("forwarded", "for=192.0.2.1")])
    ));
    let standard = format!("{proxies}\nforwarded_header='Forwarded'");
    assert!(same(
        &standard,
        "ip",
        ("2001:db8::1", &[]),
        ("10.0.0.1", &[("forwarded", "for=x, proto=h;For=\"[2001:db8::1]:1\"")])
    ));
    let forwarded = |value| same(&standard, "ip", client, ("10.0.0.1", &[("forwarded", value)]));
    assert!(forwarded(r#"for=192.0.2.1;host="a,for=198.51.100.1""#));
    assert!(forwarded(r#"host="a\";for=198.51.100.1;b=\\";for=192.0.2.1"#));
    assert!(forwarded(r#"for="198.51.100.1, for=192.0.2.1"#));
    assert!(!same("", "ip", ("64:ff9b::192.0.2.1", &[]), ("64:ff9b::192.0.2.2", &[])));
    assert!(!same("", "ip", ("2001:0:1:2::3fff:fdfe", &[]), ("2001:0:1:2::3fff:fdfd", &[])));
    let with_port = ("10.0.0.1", &[(xff, "2001:db8:1:2:3:4:5:6:51234")][..]);
    assert!(same(proxies, "ip", ("2001:db8:1:2::1", &[]), with_port));
    for value in ["bearer t", "BEARER  t"] {
        let [first, second] = ["Bearer t", value].map(|value| [("authorization", value)]);
        assert!(same("", "header:authorization", ("::1", &first), ("::1", &second)));
    }
    let key = "Header: X-Api-Key";
    assert!(same("", key, ("::1", &[("x-api-key", "k")]), ("192.0.2.2", &[("x-api-key", "k")])));
    assert!(!same("", key, client, ("192.0.2.1", &[("x-api-key", "192.0.2.1")])));
    assert!(same("", key, client, client) && !same("", key, client, ("192.0.2.2", &[])));
}

#[test]
fn missing_peer_returns_500() {
    let layer = RateLimitLayer::per_ip(TokenBucket::new(Rate::per_second(1)));
    assert_eq!(send_request(&layer, Request::new(())).status(), 500);
}

#[test]
fn get_rule_covers_head() {
    let (layer, _) =
        create_layer("rule=[{path='a', rate='1/h', methods=[' get'], policy='Sliding_Window'}]");
    assert_eq!(
        ["HEAD /a", "POST /a", "GET /a"].map(|line| send_line(&layer, line).status()),
        [200, 200, 429]
    );
}

#[test]
fn max_wait_delays_and_refunds_dropped_request() {
    let (layer, clock) =
        create_layer("rule=[{path='/**', rate='10/s', policy='leaky-bucket', max_wait='150 ms'}]");
    assert_eq!(send_line(&layer, "GET /").status(), 200);
    let waiting = || Box::pin(start_request(&layer, create_request("GET /", "::1", &[])));
    assert!(poll_once(waiting().as_mut()).is_none());
    let mut second = waiting();
    assert!(poll_once(second.as_mut()).is_none());
    assert_eq!(send_line(&layer, "GET /").status(), 429);
    clock.advance(millis(100));
    assert_eq!(poll_once(second.as_mut()).unwrap().status(), 200);
}

#[test]
fn closures_choose_the_key_the_cost_and_the_refusal() {
    let rule = Rule::new("/**", TokenBucket::new(Rate::per_hour(5)))
        .key(Key::custom(|request| request.uri.query().map(Into::into)))
        .cost(|request| request.uri.path().len() as u64);
    let refuse = |refusal: &atomic_limiter::http::Refusal<'_>| {
        Response::builder().status(503).body(refusal.rule.to_owned()).unwrap()
    };
    let layer = RateLimitLayer::builder().rule(rule).on_refusal(refuse).build().unwrap();
    let results = ["GET /abc?x", "GET /a?x", "GET /a?y", "GET /too-large?z"]
        .map(|line| send_line(&layer, line));
    let seen = results
        .map(|result| (result.status().as_u16(), result.headers().contains_key("retry-after")));
    assert_eq!(seen, [(200, false), (503, true), (200, false), (503, false)]);
}

#[derive(Clone, Default)]
pub struct Log(pub Arc<Mutex<String>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Log {
    pub fn get_text(&self) -> String {
        self.0.lock().unwrap().clone()
    }

    /// Collects this thread's events until the guard is dropped.
    pub fn capture_events() -> (Self, impl Drop) {
        // With one subscriber only, tracing would cache other threads' lack of interest.
        let _ = tracing::subscriber::set_global_default(
            tracing_subscriber::fmt().with_writer(std::io::sink).finish(),
        );
        let log = Self::default();
        let writer = log.clone();
        (
            log,
            tracing::subscriber::set_default(
                tracing_subscriber::fmt()
                    .with_ansi(false)
                    .with_writer(move || writer.clone())
                    .finish(),
            ),
        )
    }
}

#[test]
fn dry_run_logs_rule_and_path_but_no_key() {
    let (log, _guard) = Log::capture_events();
    let (layer, _) =
        create_layer("rule=[{path='/**', name='trial', rate='1/h', key='header:k', dry_run=true}]");
    (0..2).for_each(|_| {
        assert_eq!(
            send_request(&layer, create_request("GET /a?q", "::1", &[("k", "secret")])).status(),
            200
        )
    });
    let log = log.0.lock().unwrap();
    assert!(
        log.lines().count() == 1
            && log.contains(r#"rule="trial" path="/a""#)
            && !log.contains("secret"),
        "{log}"
    );
}

#[test]
fn config_error_names_rule_and_cause() {
    let cases = [
        ("path='/b', rate='1/s', brust=2", "unknown field `brust`"),
        ("path='/b', rate=['0/s', '5/m']", "count is 0"),
        ("path='/b/{id', rate='1/s'", "not closed"),
        ("path='/b/{id:(}', rate='1/s'", "regex"),
        (r"path='/b/{id:\bx}', rate='1/s'", "word boundary"),
        ("path='/b/{id:(x{999}){999}}', rate='1/s'", "limit"),
        ("path='/b/:id', rate='1/s'", "{id}"),
        ("path='/b', rate='1/s', policy='sliding-window', burst=2", "no burst"),
        ("path='/b', rate='1/s', methods=['GTE']", "GTE"),
        ("path='/b', rate='1/s', key='cookie'", "cookie"),
        ("path='/b', rate='1/s', max_wait='500'", "unit is missing"),
        ("name='/b', path='^/api/.*', rate='1/s'", "write \"/api/**\""),
        ("path='/b/[0-9]+', rate='1/s'", "write \"/b/{name:[0-9]+}\""),
        ("path='/b?q=1', rate='1/s'", "no query"),
        ("name='/b', path='GTE /b', rate='1/s'", "GTE"),
        ("path='/b'", "rate is missing"),
        ("path='/b', rate=['1/s', '9/m'], burst=2", "which of the rates"),
        ("path='/b', rate='1/s', cost=2", "never grants more than 1"),
        ("path='/b', rate='1/s', cost=-1", "cost must be"),
        ("path='/b', rate='1/s', dry_run='maybe'", "true or false"),
        ("path='/b', rate='1/s', charge_statuses=[4010]", "4010"),
        ("path='/b', rate='1/s', charge_statuses=[]", "empty"),
        ("path='/b', rate='1/s', overrides={a='2/s'}", "need a key"),
        ("path='/b', rate='1/s', key='ip', overrides={ann='2/s'}", "address"),
        ("path='/b', rate='1/s', key='ip', overrides={192.0.2.1='2/s'}", "needs quotes"),
        ("path='/b', rate='1/s', key='header:k', overrides={ann='infinite'}", "\"unlimited\""),
        ("path='/b', rate='1/s', match_headers='x'", "must be a table"),
    ];
    for (fields, cause) in cases {
        let parsed = toml::from_str(&format!("rule=[{{path='/a', rate='1/s'}}, {{{fields}}}]"));
        let message = parsed.map_or_else(
            |error| error.to_string(),
            |config| RateLimitLayer::from_config(config).unwrap_err().to_string(),
        );
        assert!(message.contains("rule 2 (\"/b") && message.contains(cause), "{message}");
    }
}
