use std::cell::Cell;
use std::error::Error;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tower_layer::Layer;
use tower_service::Service;

use super::client::{Cost, SelectLimit, SharedLimit, UnitCost};
use crate::limiter::erased::{Seal, get_timed_store};
use crate::outcome::NEVER;
use crate::wait::waiter::{PermitWait, wait_for_grant};
use crate::{Grant, RateLimiter};

type BoxError = Box<dyn Error + Send + Sync>;

/// Says what a response of type `R` changes.
pub trait Feedback<R> {
    /// What it needs of a request's grant.
    type Receipt: Send + 'static;

    fn prepare_request(_limiter: &impl RateLimiter) {}

    fn keep_grant(grant: Grant) -> Self::Receipt;

    fn apply_response(_limiter: &impl RateLimiter, _: Self::Receipt, _: &R, _is_weighted: bool) {}
}

/// Responses change nothing.
#[derive(Clone, Copy, Debug)]
pub struct NoFeedback;

impl<R> Feedback<R> for NoFeedback {
    type Receipt = ();

    #[inline(always)]
    fn keep_grant(_: Grant) {}
}

/// The limit follows the fields of HTTP responses.
#[cfg(feature = "client")]
#[derive(Clone, Copy, Debug)]
pub struct HttpFeedback;

#[cfg(feature = "client")]
impl<B> Feedback<http::Response<B>> for HttpFeedback {
    type Receipt = Grant;

    fn keep_grant(grant: Grant) -> Grant {
        grant
    }

    fn prepare_request(limiter: &impl RateLimiter) {
        crate::limiter::limit::follow_server(crate::limiter::erased::get_limit(limiter));
    }

    fn apply_response(
        limiter: &impl RateLimiter,
        grant: Grant,
        response: &http::Response<B>,
        is_weighted: bool,
    ) {
        let feedback = super::ServerFeedback::from_response(response.status(), response.headers());
        super::client::apply_feedback(
            crate::limiter::erased::get_limit(limiter),
            &grant,
            feedback,
            is_weighted,
        );
    }
}

/// A tower layer for clients: each request waits for its permits. Clones share one limit.
///
/// A request whose cost can never fit fails with a boxed [`Denied`](crate::Denied).
///
/// ```
/// use atomic_limiter::{Limiter, Rate, TokenBucket, adapter::ThrottleLayer};
/// use tower::{Layer, ServiceExt, service_fn};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// let limiter = Limiter::new(TokenBucket::new(Rate::per_second(1_000)));
/// let layer = ThrottleLayer::new(limiter).with_cost(|text: &String| text.len() as u64);
/// let client = layer.layer(service_fn(async |text: String| Ok::<_, std::io::Error>(text.len())));
/// assert_eq!(client.oneshot("hello".to_owned()).await?, 5);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct ThrottleLayer<F = UnitCost, L = SharedLimit, B = NoFeedback> {
    limit: L,
    cost: F,
    feedback: B,
}

impl ThrottleLayer {
    /// Charges one permit for each request.
    pub fn new(limiter: impl RateLimiter + 'static) -> Self {
        Self { limit: SharedLimit(Arc::new(limiter)), cost: UnitCost, feedback: NoFeedback }
    }

    /// Charges each request to the limit that `select_limit` returns, such as the key for its host.
    pub fn from_fn<R, L: RateLimiter + 'static, S: Fn(&R) -> L + Clone>(
        select_limit: S,
    ) -> ThrottleLayer<UnitCost, S> {
        ThrottleLayer { limit: select_limit, cost: UnitCost, feedback: NoFeedback }
    }
}

impl<L, B> ThrottleLayer<UnitCost, L, B> {
    /// Sets how many permits a request costs. With server feedback, the limit then follows the server's
    /// tokens, if it reports any.
    pub fn with_cost<R, F: Fn(&R) -> u64 + Clone>(self, cost: F) -> ThrottleLayer<F, L, B> {
        ThrottleLayer { limit: self.limit, cost, feedback: self.feedback }
    }
}

#[cfg(feature = "client")]
impl<F, L> ThrottleLayer<F, L> {
    /// Applies each response's [`ServerFeedback`](super::ServerFeedback) to the limit. The service must
    /// return an [`http::Response`]. It does not retry.
    pub fn with_server_feedback(self) -> ThrottleLayer<F, L, HttpFeedback> {
        ThrottleLayer { limit: self.limit, cost: self.cost, feedback: HttpFeedback }
    }
}

impl<F, L, B> fmt::Debug for ThrottleLayer<F, L, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThrottleLayer").finish_non_exhaustive()
    }
}

impl<S, F: Clone, L: Clone, B: Clone> Layer<S> for ThrottleLayer<F, L, B> {
    type Service = Throttle<S, F, L, B>;

    fn layer(&self, inner: S) -> Self::Service {
        Throttle { inner, layer: self.clone() }
    }
}

/// The service that a [`ThrottleLayer`] makes.
#[derive(Clone)]
pub struct Throttle<S, F = UnitCost, L = SharedLimit, B = NoFeedback> {
    inner: S,
    layer: ThrottleLayer<F, L, B>,
}

impl<S: fmt::Debug, F, L, B> fmt::Debug for Throttle<S, F, L, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Throttle").field("inner", &self.inner).finish_non_exhaustive()
    }
}

impl<S, F, L, B, R> Service<R> for Throttle<S, F, L, B>
where
    S: Service<R, Error: Into<BoxError>> + Clone,
    F: Cost<R>,
    L: SelectLimit<R>,
    B: Feedback<S::Response>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ThrottleFuture<S, R, L::Limiter, B>;

    /// The inner service is made ready after the wait, so that it holds no capacity during it.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: R) -> Self::Future {
        ThrottleFuture {
            permits: self.layer.cost.get_cost(&request),
            is_weighted: F::IS_WEIGHTED,
            limiter: Some(self.layer.limit.select_limit(&request)),
            wait: PermitWait(None),
            receipt: None,
            inner: self.inner.clone(),
            request: Some(request),
            response: None,
        }
    }
}

pin_project_lite::pin_project! {
    /// The future of a [`Throttle`]. It allocates only if the request must wait.
    pub struct ThrottleFuture<S, R, L, B>
    where
        S: Service<R>,
        B: Feedback<S::Response>,
    {
        permits: u64,
        is_weighted: bool,
        // `wait` owns it while the request is queued.
        limiter: Option<L>,
        wait: PermitWait<'static, (L, B::Receipt)>,
        receipt: Option<B::Receipt>,
        inner: S,
        request: Option<R>,
        #[pin]
        response: Option<S::Future>,
    }
}

impl<S, R, L, B> Future for ThrottleFuture<S, R, L, B>
where
    S: Service<R, Error: Into<BoxError>>,
    L: RateLimiter + 'static,
    B: Feedback<S::Response>,
{
    type Output = Result<S::Response, BoxError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        const FINISHED: &str = "a `ThrottleFuture` was polled after it finished";
        let mut this = self.project();
        if this.receipt.is_none() {
            let (permits, limiter) = (*this.permits, Cell::from_mut(this.limiter));
            let try_bypass_queue = || {
                let owned = limiter.take().expect(FINISHED);
                B::prepare_request(&owned);
                match owned.try_bypass_queue(permits, Seal(())) {
                    Some(grant) => return Some((owned, B::keep_grant(grant))),
                    None => limiter.set(Some(owned)),
                }
                None
            };
            let (limiter, receipt) =
                ready!(this.wait.poll_grant(context, try_bypass_queue, || {
                    let limiter = limiter.take().expect(FINISHED);
                    Box::pin(async move {
                        let grant =
                            wait_for_grant(get_timed_store(&limiter), permits, NEVER).await?;
                        Ok((limiter, B::keep_grant(grant)))
                    })
                }))?;
            (*this.limiter, *this.receipt) = (Some(limiter), Some(receipt));
        }
        if this.response.is_none() {
            ready!(this.inner.poll_ready(context)).map_err(Into::into)?;
            this.response.set(Some(this.inner.call(this.request.take().expect(FINISHED))));
        }
        let response = this.response.as_pin_mut().expect(FINISHED);
        let response = ready!(response.poll(context)).map_err(Into::into)?;
        let (limiter, receipt) = this.limiter.take().zip(this.receipt.take()).expect(FINISHED);
        B::apply_response(&limiter, receipt, &response, *this.is_weighted);
        Poll::Ready(Ok(response))
    }
}
