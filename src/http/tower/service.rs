use std::task::{Context, Poll};

use ::http::{Request, Response};
use tower_service::Service;

use super::{ResponseBody, ResponseFuture};
use crate::http::engine::decision::Progress;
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
        match self.rules.start_decision(&RequestHead::from_request(&request)) {
            Progress::Decided(Ok(admission)) if admission.details.is_none() => {
                ResponseFuture::from_future(self.inner.call(request), admission)
            }
            progress => self.continue_request(progress, request),
        }
    }
}

impl<S: Clone> RateLimit<S> {
    #[inline(never)]
    fn continue_request<In>(
        &mut self,
        progress: Progress,
        request: Request<In>,
    ) -> ResponseFuture<S, In>
    where
        S: Service<Request<In>>,
    {
        let decision = match progress {
            Progress::Decided(outcome) => {
                self.rules.conclude_decision(outcome, &RequestHead::from_request(&request))
            }
            Progress::Deferred { outcome, may_queue } => {
                // `poll_ready` may have reserved capacity. A request keeps that while it asks Redis, but not in a queue.
                let clone = self.inner.clone();
                let ready = std::mem::replace(&mut self.inner, clone);
                let service = if may_queue { self.inner.clone() } else { ready };
                return ResponseFuture::from_deferred(
                    self.rules.clone(),
                    outcome,
                    service,
                    request,
                );
            }
        };
        match decision {
            Decision::Granted(admission) => {
                ResponseFuture::forward_request(admission, &mut self.inner, request)
            }
            Decision::Refused(response) => {
                // Only dropping the ready service releases its capacity.
                self.inner = self.inner.clone();
                ResponseFuture::from_response(response)
            }
        }
    }
}
