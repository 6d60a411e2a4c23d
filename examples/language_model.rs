//! A client of a language-model API: a request limit and a token limit, an estimate before each
//! call, the real cost after it, and a pause on a 429. The API is a local mock that enforces both
//! limits, and is overloaded once.
//!
//! `cargo run --example language_model --features tokio`

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use atomic_limiter::{Limiter, Rate, TokenBucket, acquire_all, try_acquire_all};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use hyper_util::client::legacy::{Client, connect::HttpConnector};

const ESTIMATED_TOKENS: u64 = 4_000;

struct Limits {
    requests: Limiter<TokenBucket>,
    tokens: Limiter<TokenBucket>,
}

impl Limits {
    fn new() -> Self {
        Self {
            requests: Limiter::new(TokenBucket::new(Rate::per_second(200))),
            tokens: Limiter::new(TokenBucket::new(Rate::per_second(60_000))),
        }
    }
}

async fn complete_prompt(
    limits: &Limits,
    client: &Client<HttpConnector, String>,
    url: &str,
) -> Result<u64, Box<dyn Error + Send + Sync>> {
    loop {
        let [_, estimate] =
            acquire_all([(&limits.requests, 1), (&limits.tokens, ESTIMATED_TOKENS)]).await?;
        let response = client.get(url.parse()?).await?;
        let read_number = |name| response.headers().get(name)?.to_str().ok()?.parse::<u64>().ok();
        let used_tokens = read_number("x-used-tokens").unwrap_or(0);
        if response.status() == StatusCode::TOO_MANY_REQUESTS {
            limits
                .requests
                .pause_grants(Duration::from_secs(read_number("retry-after").unwrap_or(1)));
        }
        limits.tokens.settle_grant(estimate, used_tokens);
        if response.status().is_success() {
            return Ok(used_tokens);
        }
    }
}

struct MockApi {
    limits: Limits,
    call_count: AtomicU64,
    over_limit_count: AtomicU64,
}

async fn handle_prompt(State(api): State<Arc<MockApi>>, Path(prompt): Path<u64>) -> Response {
    let used_tokens = 300 + prompt % 5 * 100;
    let is_over_limit =
        try_acquire_all([(&api.limits.requests, 1), (&api.limits.tokens, used_tokens)]).is_err();
    api.over_limit_count.fetch_add(is_over_limit.into(), Relaxed);
    if is_over_limit || api.call_count.fetch_add(1, Relaxed) == 50 {
        return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response();
    }
    tokio::time::sleep(Duration::from_millis(50)).await;
    [("x-used-tokens", used_tokens)].into_response()
}

async fn start_mock(api: Arc<MockApi>) -> std::io::Result<SocketAddr> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let app =
        axum::Router::new().route("/{prompt}", axum::routing::get(handle_prompt)).with_state(api);
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(address)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let api = Arc::new(MockApi {
        limits: Limits::new(),
        call_count: 0.into(),
        over_limit_count: 0.into(),
    });
    let (address, limits, start) =
        (start_mock(Arc::clone(&api)).await?, Limits::new(), Instant::now());
    let client = Client::builder(hyper_util::rt::TokioExecutor::new()).build_http();
    let urls: Vec<_> = (0..400).map(|prompt| format!("http://{address}/{prompt}")).collect();
    let used_tokens = futures::future::try_join_all(
        urls.iter().map(|url| complete_prompt(&limits, &client, url)),
    )
    .await?;
    println!("{} tokens in {:.1?}", used_tokens.iter().sum::<u64>(), start.elapsed());
    println!("calls over the provider's limits: {}", api.over_limit_count.load(Relaxed));
    Ok(())
}
