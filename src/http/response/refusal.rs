//! The responses that a rule set makes itself.

use std::sync::Arc;
use std::time::Duration;

use ::http::header::{CONTENT_TYPE, RETRY_AFTER};
use ::http::{HeaderValue, Method, Response, StatusCode};
use bytes::Bytes;

use super::fields::format_number;
use crate::http::RequestHead;
use crate::outcome::to_nanos;
use crate::rate::SECOND;

/// A refused request, as [`Builder::on_refusal`](crate::http::Builder::on_refusal) sees it.
///
/// ```
/// let builder = atomic_limiter::http::RateLimitLayer::builder().on_refusal(|refusal| {
///     let body = format!("over the limit for {}", refusal.rule);
///     http::Response::builder().status(503).body(body).unwrap()
/// });
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Refusal<'a> {
    /// The request's head.
    pub request: &'a RequestHead<'a>,
    /// The name of the rule with the longest wait.
    pub rule: &'a str,
    /// `None` if the request costs more than the rule can ever grant.
    pub retry_after: Option<Duration>,
}

pub(crate) type Responder = Arc<dyn Fn(&Refusal<'_>) -> Response<Bytes> + Send + Sync>;

pub(crate) fn create_text_response(status: StatusCode, text: &'static str) -> Response<Bytes> {
    let mut response = Response::new(Bytes::from_static(text.as_bytes()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, const { HeaderValue::from_static("text/plain") });
    response
}

pub(crate) fn create_refusal_response(
    refusal: &Refusal<'_>,
    responder: Option<&Responder>,
) -> Response<Bytes> {
    let wait = refusal.retry_after.map(to_nanos);
    let is_grpc = |kind: &&HeaderValue| {
        // Other methods are not gRPC, and their 200 could be cached.
        refusal.request.method == Method::POST
            && kind
                .as_bytes()
                .get(..16)
                .is_some_and(|start| start.eq_ignore_ascii_case(b"application/grpc"))
    };
    let mut response = match (refusal.request.headers.get(CONTENT_TYPE).filter(is_grpc), responder)
    {
        // A gRPC client would report a bare 429 as UNAVAILABLE.
        (Some(kind), _) => {
            let mut response = Response::new(Bytes::new());
            let pushback = wait.map_or(HeaderValue::from_static("-1"), |wait| {
                format_number(wait.div_ceil(1_000_000).min(i32::MAX as u64))
            });
            let headers = response.headers_mut();
            headers.insert(CONTENT_TYPE, kind.clone());
            headers.insert("grpc-status", HeaderValue::from_static("8"));
            headers.insert("grpc-message", HeaderValue::from_static("rate limit reached"));
            headers.insert("grpc-retry-pushback-ms", pushback);
            response
        }
        (None, Some(responder)) => responder(refusal),
        (None, None) => create_text_response(StatusCode::TOO_MANY_REQUESTS, "Too many requests\n"),
    };
    if let Some(wait) = wait {
        response
            .headers_mut()
            .entry(RETRY_AFTER)
            .or_insert(format_number(wait.div_ceil(SECOND).max(1)));
    }
    response
}
