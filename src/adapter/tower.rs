use std::error::Error;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use tower_layer::Layer;
use tower_service::Service;

use super::permit::PermitWait;
use crate::RateLimiter;
use crate::wait::BoxFuture;

type BoxError = Box<dyn Error + Send + Sync>;

/// Says how many permits a request of type `R` costs.
pub trait Cost<R> {
    fn get_cost(&self, request: &R) -> u64;
}

/// One permit for each request.
#[derive(Clone, Copy, Debug)]
pub struct UnitCost;

impl<R> Cost<R> for UnitCost {
    fn get_cost(&self, _: &R) -> u64 {
        1
    }
}

impl<R, F: Fn(&R) -> u64> Cost<R> for F {
    fn get_cost(&self, request: &R) -> u64 {
        self(request)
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
pub struct ThrottleLayer<F = UnitCost> {
    limiter: Arc<dyn RateLimiter>,
    cost: F,
}

impl ThrottleLayer {
    /// Charges one permit for each request. [`ThrottleLayer`] has an example.
    pub fn new(limiter: impl RateLimiter + 'static) -> Self {
        Self { limiter: Arc::new(limiter), cost: UnitCost }
    }

    /// Sets how many permits a request costs. [`ThrottleLayer`] has an example.
    pub fn with_cost<R, F: Fn(&R) -> u64 + Clone>(self, cost: F) -> ThrottleLayer<F> {
        ThrottleLayer { limiter: self.limiter, cost }
    }
}

impl<F> fmt::Debug for ThrottleLayer<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThrottleLayer").finish_non_exhaustive()
    }
}

impl<S, F: Clone> Layer<S> for ThrottleLayer<F> {
    type Service = Throttle<S, F>;

    fn layer(&self, inner: S) -> Throttle<S, F> {
        Throttle { inner, layer: self.clone() }
    }
}

/// The service that a [`ThrottleLayer`] makes. See there for an example.
#[derive(Clone, Debug)]
pub struct Throttle<S, F = UnitCost> {
    inner: S,
    layer: ThrottleLayer<F>,
}

impl<S, F, R> Service<R> for Throttle<S, F>
where
    S: Service<R, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    F: Cost<R>,
    R: Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    /// The inner service is made ready after the wait, so that it holds no capacity during it.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: R) -> Self::Future {
        let permits = self.layer.cost.get_cost(&request);
        let (limiter, mut inner) = (Arc::clone(&self.layer.limiter), self.inner.clone());
        Box::pin(async move {
            if permits > 0 {
                let mut wait = PermitWait::default();
                poll_fn(|context| wait.poll_permits(&limiter, permits, context)).await?;
            }
            poll_fn(|context| inner.poll_ready(context)).await.map_err(Into::into)?;
            inner.call(request).await.map_err(Into::into)
        })
    }
}
