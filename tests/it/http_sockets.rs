//! One set of cases for both frameworks, over real sockets.

use std::net::SocketAddr;

use actix_web::{App, HttpMessage, HttpRequest, HttpResponse, HttpServer, dev::Service};
use atomic_limiter::http::actix::RateLimitMiddleware;
use atomic_limiter::http::{
    ActualCost, Attributes, Config, Key, RateLimitLayer, Rule, RuleSet, RuleStatus,
};
use atomic_limiter::{Rate, SlidingWindow};
use axum::extract::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::{Channel, Server, server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

/// What an authentication layer attaches to a request whose query is `pro`.
#[derive(Clone)]
struct ProPlan;

/// The status is 401 if the query is `wrong`, and the body is the tightest rule's name.
fn create_reply(query: Option<&str>, status: Option<&RuleStatus>) -> (u16, &'static str) {
    (if query == Some("wrong") { 401 } else { 200 }, status.map_or("hello", |status| status.rule))
}

pub async fn start_axum(rules: RuleSet) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let handle = async |request: Request| {
        let (status, body) = create_reply(request.uri().query(), request.extensions().get());
        (http::StatusCode::from_u16(status).unwrap(), axum::Extension(ActualCost(1)), body)
    };
    let authenticate = async |mut request: Request| {
        if request.uri().query() == Some("pro") {
            request.extensions_mut().insert(ProPlan);
            request.extensions_mut().insert(Attributes::from_iter([("user", "ann")]));
        }
        request
    };
    let app = axum::Router::new()
        .fallback(handle)
        .layer(RateLimitLayer::from(rules))
        .layer(axum::middleware::map_request(authenticate));
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );
    address
}

pub async fn start_actix(rules: RuleSet) -> SocketAddr {
    let handle = async |request: HttpRequest| {
        let (status, body) = create_reply(request.uri().query(), request.extensions().get());
        let mut response = HttpResponse::with_body(status.try_into().unwrap(), body);
        response.extensions_mut().insert(ActualCost(1));
        response
    };
    let create_app = move || {
        let app = App::new().default_service(actix_web::web::to(handle));
        app.wrap(RateLimitMiddleware::new(rules.clone()).with_extension::<ProPlan>()).wrap_fn(
            |request, service| {
                if request.query_string() == "pro" {
                    request.extensions_mut().insert(ProPlan);
                    request.extensions_mut().insert(Attributes::from_iter([("user", "ann")]));
                }
                service.call(request)
            },
        )
    };
    let server =
        HttpServer::new(create_app).workers(2).disable_signals().bind("127.0.0.1:0").unwrap();
    let address = server.addrs()[0];
    tokio::spawn(server.run());
    address
}

/// `target` is a path, and perhaps a header line after a space.
pub async fn fetch_path(address: SocketAddr, target: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).await.unwrap(), String::new());
    let (path, header) = target.split_once(' ').unwrap_or((target, "Accept: */*"));
    stream
        .write_all(
            format!("GET {path} HTTP/1.1\r\nHost: x\r\n{header}\r\nConnection: close\r\n\r\n")
                .as_bytes(),
        )
        .await
        .unwrap();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

const SHARED_CONFIG: &str = r#"
trusted_proxies = ["127.0.0.1"]
exempt = ["/ip/free"]
rule = [
  { name = "ip", path = "/ip/**", rate = "2/h", key = "ip", policy = "sliding-window" },
  { name = "api", path = "/api", rate = ["2/m", "9/day"], key = "header:k", overrides = { big = "3/h", ops = "unlimited" } },
  { name = "login", path = "/login", rate = "2/h", key = "ip", charge_statuses = [401] },
  { name = "cost", path = "/cost", rate = "11/h", cost = 10, settle_cost = true },
  { name = "paced", path = "/paced", rate = "20/s", policy = "leaky-bucket", max_wait = "1m" },
  { name = "trial", path = "/trial", rate = "1/h", dry_run = true },
  { name = "user", path = "GET /user/{org}", rate = "1/h", key = ["attribute:user", "path:org"], match = { host = "X" }, block_for = "9h" },
  { name = "fields", path = "/fields", rate = "1/h", key = ["query:q", "cookie:c"], max_concurrent = 1 },
  { name = "closed", path = "/closed/**", exclude = "/closed/open", rate = "0/s" },
]
"#;

/// Each request's target, and what its response must contain.
const SHARED_CASES: &[(&str, &[&str])] = &[
    ("/ip/a", &[" 200 ", r#"ratelimit: "ip";r=1;t=3600"#, "\r\n\r\nip"]),
    ("/%69p//b", &[" 200 "]),
    ("/ip/c", &[" 429 ", "retry-after: 3", r#"{"rule":"ip"}"#]),
    ("/ip/free", &[" 200 ", "hello"]),
    ("/ip/a X-Forwarded-For: 192.0.2.1", &[" 200 "]),
    ("/api k: small", &[r#"ratelimit-policy: "api";q=2;w=60"#]),
    ("/api k: small", &[" 200 "]),
    ("/api k: small", &[" 429 "]),
    ("/api k: big", &[r#"ratelimit-policy: "api";q=3;w=3600"#]),
    ("/api k: ops", &[" 200 ", "hello"]),
    ("/user/a?pro", &[" 200 "]),
    ("/user/a", &[" 200 "]),
    ("/user/%61?pro", &[" 429 ", "retry-after: 32400"]),
    ("/fields?q=1 Cookie: c=1", &[" 200 "]),
    ("/fields?q=1 Cookie: c=2", &[" 200 "]),
    ("/fields?q=%31 Cookie: a=2; c=1", &[" 429 ", "retry-after: 3"]),
    ("/closed/a", &[" 429 "]),
    ("/closed/open", &[" 200 "]),
    ("/login", &[" 200 "]),
    ("/login?wrong", &[" 401 "]),
    ("/login", &[" 200 "]),
    ("/login?wrong", &[" 401 "]),
    ("/login", &[" 429 "]),
    ("/cost", &[" 200 "]),
    ("/cost", &[" 200 "]),
    ("/cost", &[" 429 "]),
    ("/paced", &[" 200 "]),
    ("/paced", &[" 200 "]),
    ("/trial", &[" 200 "]),
    ("/trial", &[" 200 "]),
    ("/plan k: ann", &[r#""plan";q=1;"#]),
    ("/plan?pro k: ann", &[r#""plan";q=50;"#, ";r=48;"]),
];

/// `settings` go above the rules.
pub async fn check_shared_cases(settings: &str, start_server: impl AsyncFn(RuleSet) -> SocketAddr) {
    let parse_config =
        |text: &str| toml::from_str::<Config>(&format!("{settings}\n{text}")).unwrap();
    let [free, pro] = [1, 50].map(|count| SlidingWindow::new(Rate::per_hour(count)));
    let plan = Rule::new("/plan", free)
        .name("plan")
        .key(Key::header("k"))
        .with_policy_selector(move |request| request.extensions.get().map(|ProPlan| pro));
    let builder =
        parse_config(SHARED_CONFIG).into_builder().unwrap().rule(plan).with_status_extension();
    let respond = |refusal: &atomic_limiter::http::Refusal<'_>| {
        http::Response::builder()
            .status(429)
            .body(format!(r#"{{"rule":{:?}}}"#, refusal.rule))
            .unwrap()
    };
    let rules = builder.on_refusal(respond).build_rule_set().unwrap();
    let address = start_server(rules.clone()).await;
    for (target, expected) in SHARED_CASES {
        let response = fetch_path(address, target).await;
        assert!(expected.iter().all(|part| response.contains(part)), "{target}: {response}");
    }
    rules
        .reload_config(parse_config(
            &SHARED_CONFIG.replace(r#"/**", rate = "2/h""#, r#"/**", rate = "5/h""#),
        ))
        .unwrap();
    assert!(
        fetch_path(address, "/ip/a").await.contains(";r=2;")
            && fetch_path(address, "/plan k: ann").await.contains(" 429 ")
    );
    assert_eq!(rules.get_key_status("login", "127.0.0.1").await.unwrap().remaining, 0);
    assert!(
        rules.reset_key("login", "127.0.0.1").await
            && fetch_path(address, "/login").await.contains(" 200 ")
    );
}

#[tokio::test]
async fn axum_passes_shared_cases() {
    check_shared_cases("", start_axum).await;
}

#[tokio::test]
async fn actix_passes_shared_cases() {
    check_shared_cases("", start_actix).await;
}

#[tokio::test]
async fn grpc_client_sees_resource_exhausted() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint =
        Channel::from_shared(format!("http://{}", listener.local_addr().unwrap())).unwrap();
    let (_reporter, health) = tonic_health::server::health_reporter();
    let mut server =
        Server::builder().layer(RateLimitLayer::new(SlidingWindow::new(Rate::per_hour(1))));
    tokio::spawn(server.add_service(health).serve_with_incoming(TcpIncoming::from(listener)));
    let mut client = HealthClient::new(endpoint.connect().await.unwrap());
    assert!(client.check(HealthCheckRequest::default()).await.is_ok());
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::ResourceExhausted);
    assert!(status.metadata().contains_key("grpc-retry-pushback-ms"));
}
