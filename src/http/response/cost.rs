//! What a response says of its request's cost and outcome.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A request's real cost. A handler puts it in the response's extensions, and each rule with
/// [`with_cost_settlement`](crate::http::Rule::with_cost_settlement) settles its charge at it.
///
/// ```
/// use atomic_limiter::http::ActualCost;
///
/// async fn complete_text() -> impl axum::response::IntoResponse {
///     (axum::Extension(ActualCost(512)), "the completion")
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActualCost(pub u64);

/// As [`ActualCost`], for a cost that is known only while the body is sent. The charge is settled at the
/// last cost that was set, when the body ends or is dropped. Clones share the cost.
///
/// ```
/// use atomic_limiter::http::StreamedCost;
/// use futures::StreamExt;
///
/// async fn stream_text() -> impl axum::response::IntoResponse {
///     let cost = StreamedCost::default();
///     let reporter = cost.clone();
///     let words = futures::stream::iter(["one ", "two"]).zip(futures::stream::iter(1..)).map(move |(word, count)| {
///         reporter.set_cost(count);
///         Ok::<_, std::io::Error>(word)
///     });
///     (axum::Extension(cost), axum::body::Body::from_stream(words))
/// }
/// ```
#[derive(Clone, Debug, Default)]
pub struct StreamedCost(Arc<AtomicU64>);

impl StreamedCost {
    /// Sets the whole cost so far.
    pub fn set_cost(&self, permits: u64) {
        // 0 stands for none. Whatever hands the body's frames on orders this before its end.
        self.0.store(permits.saturating_add(1), Relaxed);
    }

    pub(crate) fn get_cost(&self) -> Option<u64> {
        self.0.load(Relaxed).checked_sub(1)
    }
}

/// What is known of a response when its head is sent.
pub struct ResponseReport {
    /// `None` while a gRPC call's status is yet to come in the trailers.
    pub status: Option<u16>,
    pub cost: Option<ActualCost>,
    pub streamed_cost: Option<StreamedCost>,
}

impl ResponseReport {
    pub fn from_response<B>(response: &::http::Response<B>) -> Self {
        Self {
            status: find_status(response.status().as_u16(), |name| {
                Some(response.headers().get(name)?.as_bytes())
            }),
            cost: response.extensions().get().copied(),
            streamed_cost: response.extensions().get().cloned(),
        }
    }
}

pub fn is_grpc_type(content_type: &[u8]) -> bool {
    content_type.get(..16).is_some_and(|start| start.eq_ignore_ascii_case(b"application/grpc"))
}

/// The HTTP status that stands for a value of `grpc-status`.
pub fn convert_grpc_status(value: &[u8]) -> u16 {
    const STATUSES: [u16; 17] =
        [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];
    let code = str::from_utf8(value).ok().and_then(|text| text.trim().parse::<usize>().ok());
    code.and_then(|code| STATUSES.get(code)).copied().unwrap_or(500)
}

/// The status that counts for `charge_statuses`. `get_field` reads the response's headers.
pub fn find_status<'a>(
    status: u16,
    get_field: impl Fn(&'static str) -> Option<&'a [u8]>,
) -> Option<u16> {
    match get_field("content-type").filter(|kind| status == 200 && is_grpc_type(kind)) {
        Some(_) => get_field("grpc-status").map(convert_grpc_status),
        None => Some(status),
    }
}
