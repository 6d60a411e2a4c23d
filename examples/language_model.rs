//! A client of a language-model API: a request limit and a token limit, an estimate before each
//! call, and the real cost and the provider's own counts after it. The API is a local mock. Its
//! limits are lower than the client thinks, and it is overloaded once.
//!
//! `cargo run --example language_model --features client,tokio`

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use atomic_limiter::adapter::ServerFeedback;
use atomic_limiter::{Limiter, Rate, TokenBucket, acquire_all, try_acquire_all};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse, Response};
use futures::{StreamExt, TryStreamExt};

type BoxError = Box<dyn Error + Send + Sync>;

const ESTIMATED_TOKENS: u64 = 1_000;
const WORKER_COUNT: usize = 16;

struct Limits {
    requests: Limiter<TokenBucket>,
    tokens: Limiter<TokenBucket>,
}

impl Limits {
    fn new(request_count: u64, token_count: u64) -> Self {
        let create_limiter = |count| Limiter::new(TokenBucket::new(Rate::per_second(count)));
        Self { requests: create_limiter(request_count), tokens: create_limiter(token_count) }
    }
}

async fn complete_prompt(
    limits: &Limits,
    client: &reqwest::Client,
    url: String,
) -> Result<u64, BoxError> {
    let Limits { requests, tokens } = limits;
    loop {
        let [call, estimate] = acquire_all([(requests, 1), (tokens, ESTIMATED_TOKENS)]).await?;
        let response = client.get(&url).send().await?;
        let feedback = ServerFeedback::from_response(response.status(), response.headers());
        if let Some(delay) = feedback.retry_after {
            requests.pause_grants(delay);
            tokens.refund(estimate);
            continue;
        }
        if let Some(status) = feedback.requests {
            requests.apply_server_status(&call, status);
        }
        if let Some(status) = feedback.tokens {
            tokens.apply_server_status(&estimate, status);
        }
        let used_tokens = response.error_for_status()?.text().await?.parse()?;
        tokens.settle_grant(estimate, used_tokens);
        return Ok(used_tokens);
    }
}

struct MockApi {
    limits: Limits,
    call_count: AtomicU64,
    over_limit_count: AtomicU64,
}

async fn handle_prompt(State(api): State<Arc<MockApi>>, Path(prompt): Path<u64>) -> Response {
    let (Limits { requests, tokens }, used_tokens) = (&api.limits, 300 + prompt % 5 * 100);
    let is_over_limit = try_acquire_all([(requests, 1), (tokens, used_tokens)]).is_err();
    api.over_limit_count.fetch_add(is_over_limit.into(), Relaxed);
    if is_over_limit || api.call_count.fetch_add(1, Relaxed) == 50 {
        return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response();
    }
    let fields = [("requests", requests), ("tokens", tokens)].map(|(unit, limiter)| {
        let status = limiter.get_status();
        [
            (format!("x-ratelimit-limit-{unit}"), status.limit.to_string()),
            (format!("x-ratelimit-remaining-{unit}"), status.remaining.to_string()),
            (
                format!("x-ratelimit-reset-{unit}"),
                format!("{}ms", status.reset_after.as_millis() + 1),
            ),
        ]
    });
    tokio::time::sleep(Duration::from_millis(50)).await;
    (AppendHeaders(fields.concat()), used_tokens.to_string()).into_response()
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
async fn main() -> Result<(), BoxError> {
    let api = Arc::new(MockApi {
        limits: Limits::new(200, 60_000),
        call_count: 0.into(),
        over_limit_count: 0.into(),
    });
    let (address, start) = (start_mock(Arc::clone(&api)).await?, Instant::now());
    let (limits, client) =
        (Limits::new(1_000, 500_000), reqwest::Client::builder().no_proxy().build()?);
    let used_tokens: Vec<u64> = futures::stream::iter(0..500)
        .map(|prompt| complete_prompt(&limits, &client, format!("http://{address}/{prompt}")))
        .buffer_unordered(WORKER_COUNT)
        .try_collect()
        .await?;
    println!("{} tokens in {:.1?}", used_tokens.iter().sum::<u64>(), start.elapsed());
    println!("calls over the provider's limits: {}", api.over_limit_count.load(Relaxed));
    Ok(())
}
