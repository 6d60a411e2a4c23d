use std::fmt;
use std::sync::Arc;

use http::Extensions;
use reqwest_middleware::reqwest::{Request, Response};
use reqwest_middleware::{Error, Middleware, Next};

use super::ServerFeedback;
use super::client::{Cost, SelectLimit, SharedLimit, UnitCost, apply_feedback};
use crate::RateLimiter;
use crate::limiter::erased::get_limit;
use crate::limiter::limit::follow_server;
use crate::limiter::waiting::acquire_erased;
use crate::outcome::NEVER;

/// A [reqwest-middleware](reqwest_middleware) that waits for each request's permits, and follows the server.
///
/// It applies each response's [`ServerFeedback`] to the limit. It does not retry: add it after a retry
/// middleware, so that each attempt waits. A request whose cost can never fit fails with
/// [`Denied`](crate::Denied) in [`Error::Middleware`].
///
/// ```
/// use atomic_limiter::{Limiter, Rate, SlidingWindow, adapter::ThrottleMiddleware};
///
/// let limiter = Limiter::new(SlidingWindow::new(Rate::per_hour(5_000)));
/// let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
///     .with(ThrottleMiddleware::new(limiter))
///     .build();
/// ```
#[derive(Clone)]
pub struct ThrottleMiddleware<F = UnitCost, L = SharedLimit> {
    limit: L,
    cost: F,
}

impl ThrottleMiddleware {
    /// Charges one permit for each request.
    pub fn new(limiter: impl RateLimiter + 'static) -> Self {
        Self { limit: SharedLimit(Arc::new(limiter)), cost: UnitCost }
    }

    /// Charges each request to the limit that `select_limit` returns, such as the key for its host.
    pub fn from_fn<L: RateLimiter + 'static, S: Fn(&Request) -> L>(
        select_limit: S,
    ) -> ThrottleMiddleware<UnitCost, S> {
        ThrottleMiddleware { limit: select_limit, cost: UnitCost }
    }
}

impl<L> ThrottleMiddleware<UnitCost, L> {
    /// Sets how many permits a request costs. The limit then follows the server's tokens, if it reports any.
    pub fn with_cost<F: Fn(&Request) -> u64>(self, cost: F) -> ThrottleMiddleware<F, L> {
        ThrottleMiddleware { limit: self.limit, cost }
    }
}

impl<F, L> fmt::Debug for ThrottleMiddleware<F, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThrottleMiddleware").finish_non_exhaustive()
    }
}

#[async_trait::async_trait]
impl<F, L> Middleware for ThrottleMiddleware<F, L>
where
    F: Cost<Request> + Send + Sync + 'static,
    L: SelectLimit<Request> + Send + Sync + 'static,
{
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        let limiter = self.limit.select_limit(&request);
        follow_server(get_limit(&limiter));
        let grant = acquire_erased(&limiter, self.cost.get_cost(&request), NEVER)
            .await
            .map_err(Error::middleware)?;
        let response = next.run(request, extensions).await?;
        let feedback = ServerFeedback::from_response(response.status(), response.headers());
        apply_feedback(get_limit(&limiter), &grant, feedback, F::IS_WEIGHTED);
        Ok(response)
    }
}
