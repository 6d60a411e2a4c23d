//! The responses that a rule set makes itself.

use std::sync::Arc;
use std::time::Duration;

use ::http::header::{CONTENT_TYPE, RETRY_AFTER};
use ::http::{HeaderValue, Method, Response, StatusCode};
use bytes::Bytes;

use super::cost::is_grpc_type;
use super::fields::format_number;
use crate::http::request::head::RequestHead;
use crate::outcome::to_nanos;
use crate::rate::{Rate, SECOND};

/// A refused request, as [`Builder::on_refusal`](crate::http::Builder::on_refusal) sees it.
///
/// ```
/// let builder = atomic_limiter::http::RateLimitLayer::builder().on_refusal(|refusal| {
///     let body = format!("over the limit for {}", refusal.rule);
///     http::Response::builder().status(503).body(body).unwrap()
/// });
/// ```
#[non_exhaustive]
pub struct Refusal<'a> {
    /// The request's head.
    pub request: &'a RequestHead<'a>,
    /// The name of the rule with the longest wait.
    pub rule: &'a str,
    /// The rate that refused. `None` under `max_concurrent`, and for a count of 0.
    pub rate: Option<Rate>,
    /// The key in the form that [`RuleSet::get_key_status`](crate::http::RuleSet::get_key_status) takes. It is
    /// empty for a global rule, and may be a secret of the client's.
    pub key: &'a str,
    /// `None` if the request costs more than the rule can ever grant, and for a count of 0.
    pub retry_after: Option<Duration>,
}

impl std::fmt::Debug for Refusal<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { request, rule, rate, retry_after, .. } = self;
        let mut output = f.debug_struct("Refusal");
        output.field("request", request).field("rule", rule).field("rate", rate);
        output.field("retry_after", retry_after).finish_non_exhaustive()
    }
}

pub type Responder = Arc<dyn Fn(&Refusal<'_>) -> Response<Bytes> + Send + Sync>;

fn create_text_response(status: StatusCode, text: &'static str) -> Response<Bytes> {
    let mut response = Response::new(Bytes::from_static(text.as_bytes()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, const { HeaderValue::from_static("text/plain") });
    response
}

/// A gRPC client would take a bare HTTP error for a broken reply. `None` if the request is not a gRPC call.
fn create_grpc_response(
    request: &RequestHead<'_>,
    code: &'static str,
    message: &'static str,
) -> Option<Response<Bytes>> {
    // Other methods are not gRPC, and their 200 could be cached.
    let kind = request
        .headers
        .get(CONTENT_TYPE)
        .filter(|kind| request.method == Method::POST && is_grpc_type(kind.as_bytes()))?;
    let mut response = Response::new(Bytes::new());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, kind.clone());
    headers.insert("grpc-status", HeaderValue::from_static(code));
    headers.insert("grpc-message", HeaderValue::from_static(message.trim_end()));
    Some(response)
}

pub fn create_error_response(
    request: &RequestHead<'_>,
    status: StatusCode,
    text: &'static str,
) -> Response<Bytes> {
    // INTERNAL, or INVALID_ARGUMENT.
    let code = if status.is_server_error() { "13" } else { "3" };
    create_grpc_response(request, code, text).unwrap_or_else(|| create_text_response(status, text))
}

fn create_default_response() -> Response<Bytes> {
    create_text_response(StatusCode::TOO_MANY_REQUESTS, "Too many requests\n")
}

fn add_retry_after(
    mut response: Response<Bytes>,
    retry_after: Option<Duration>,
) -> Response<Bytes> {
    if let Some(wait) = retry_after {
        response
            .headers_mut()
            .entry(RETRY_AFTER)
            .or_insert(format_number(to_nanos(wait).div_ceil(SECOND).max(1)));
    }
    response
}

pub fn create_refusal_response(
    refusal: &Refusal<'_>,
    responder: Option<&Responder>,
) -> Response<Bytes> {
    let response = match create_grpc_response(refusal.request, "8", "rate limit reached") {
        Some(mut response) => {
            let pushback = refusal.retry_after.map_or(HeaderValue::from_static("-1"), |wait| {
                format_number(to_nanos(wait).div_ceil(1_000_000).min(i32::MAX as u64))
            });
            response.headers_mut().insert("grpc-retry-pushback-ms", pushback);
            response
        }
        None => responder.map_or_else(create_default_response, |respond| respond(refusal)),
    };
    add_retry_after(response, refusal.retry_after)
}

/// A 429 with `Retry-After`, so that a handler can pass a refusal on with `?`.
///
/// ```
/// use atomic_limiter::{Denied, Limiter, Rate, TokenBucket};
///
/// static EXPORTS: Limiter<TokenBucket> = Limiter::const_new(TokenBucket::new(Rate::per_minute(5)));
///
/// async fn export_report() -> Result<&'static str, Denied> {
///     EXPORTS.try_acquire()?;
///     Ok("the report")
/// }
/// let app: axum::Router = axum::Router::new().route("/", axum::routing::get(export_report));
/// ```
#[cfg(feature = "axum")]
impl axum::response::IntoResponse for crate::Denied {
    fn into_response(self) -> axum::response::Response {
        add_retry_after(create_default_response(), self.retry_after()).map(Into::into)
    }
}
