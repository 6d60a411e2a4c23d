//! A whole axum server under wrk.

use std::net::SocketAddr;
use std::process::Command;

use atomic_limiter::http::RateLimitLayer;
use axum::{Router, routing::get};
use tokio::runtime::Runtime;
use tower_governor::{GovernorLayer, governor::GovernorConfigBuilder};

use benches::harness::{Contender, Report};
use benches::peers::SLOW_BUCKET;

fn time_router<'a>(name: &'static str, runtime: &Runtime, router: Router) -> Contender<'a> {
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let service = router.into_make_service_with_connect_info::<SocketAddr>();
    runtime.spawn(axum::serve(listener, service).into_future());
    let round = move || {
        let output = Command::new("wrk").args(["-t1", "-c32", "-d1s", &url]).output();
        let text = String::from_utf8(output.expect("wrk must be installed").stdout).unwrap();
        assert!(!text.contains("Non-2xx"), "{text}");
        let rate = text.lines().find_map(|line| line.strip_prefix("Requests/sec:")).unwrap();
        1e9 / rate.trim().parse::<f64>().unwrap()
    };
    (name, Box::new(round))
}

pub fn time_server(report: &mut Report) {
    report.start_section("A whole server under wrk", "ns");
    // wrk has the other core.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let router = Router::new().route("/", get(async || "ok"));
    let ours = RateLimitLayer::per_ip(SLOW_BUCKET);
    let mut config = GovernorConfigBuilder::default();
    let rate = SLOW_BUCKET.get_rate();
    config.period(rate.period() / rate.count() as u32).burst_size(SLOW_BUCKET.get_burst() as u32);
    let theirs = GovernorLayer::new(config.use_headers().finish().unwrap());
    let contenders = vec![
        time_router("", &runtime, router.clone().layer(ours)),
        time_router("tower_governor", &runtime, router.clone().layer(theirs)),
        time_router("no layer", &runtime, router),
    ];
    report.add_rounds("Per IP, fields, 32 connections", 5, contenders);
}
