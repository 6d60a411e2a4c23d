use std::task::{Context, Poll};

use ::http::{Request, Response};
use tower_service::Service;

use super::{ResponseBody, ResponseFuture};
use crate::http::engine::rule_set::Progress;
use crate::http::{Decision, RequestHead, RuleSet};

/// The service that a [`RateLimitLayer`](super::RateLimitLayer) makes.
///
/// ```
/// use atomic_limiter::http::{RateLimit, RateLimitLayer};
/// use atomic_limiter::{Rate, TokenBucket};
/// use tower::Layer;
///
/// let layer = RateLimitLayer::new(TokenBucket::new(Rate::per_second(100)));
/// let service: RateLimit<axum::Router> = layer.layer(axum::Router::new());
/// ```
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) rules: RuleSet,
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, In>;

    #[inline]
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        let decision = match self.rules.start_decision(&RequestHead::from_request(&request)) {
            Progress::Decided(Decision::Granted(admission)) => {
                return ResponseFuture::forward_request(admission, &mut self.inner, request);
            }
            Progress::Decided(Decision::Refused(response)) => {
                ResponseFuture::from_response(response)
            }
            // The clone is made ready after the wait.
            Progress::Deferred(outcome) => ResponseFuture::from_deferred(
                self.rules.clone(),
                outcome,
                self.inner.clone(),
                request,
            ),
        };
        // `poll_ready` may have reserved capacity, which only dropping the ready service releases.
        self.inner = self.inner.clone();
        decision
    }
}
