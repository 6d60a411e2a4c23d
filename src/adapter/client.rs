//! What the adapters for clients share: a request's cost, its limit, and what its response changes.

use std::sync::Arc;

use crate::RateLimiter;

/// Says how many permits a request of type `R` costs.
pub trait Cost<R> {
    /// Whether a permit may be a language model's token.
    const IS_WEIGHTED: bool = true;

    fn get_cost(&self, request: &R) -> u64;
}

/// One permit for each request.
#[derive(Clone, Copy, Debug)]
pub struct UnitCost;

impl<R> Cost<R> for UnitCost {
    const IS_WEIGHTED: bool = false;

    fn get_cost(&self, _: &R) -> u64 {
        1
    }
}

impl<R, F: Fn(&R) -> u64> Cost<R> for F {
    fn get_cost(&self, request: &R) -> u64 {
        self(request)
    }
}

/// Says which limit a request of type `R` is charged to.
pub trait SelectLimit<R> {
    type Limiter: RateLimiter + 'static;

    fn select_limit(&self, request: &R) -> Self::Limiter;
}

/// One limit for every request.
#[derive(Clone)]
pub struct SharedLimit(pub(super) Arc<dyn RateLimiter>);

impl<R> SelectLimit<R> for SharedLimit {
    type Limiter = Arc<dyn RateLimiter>;

    #[inline]
    fn select_limit(&self, _: &R) -> Self::Limiter {
        Arc::clone(&self.0)
    }
}

impl<R, L: RateLimiter + 'static, F: Fn(&R) -> L> SelectLimit<R> for F {
    type Limiter = L;

    fn select_limit(&self, request: &R) -> L {
        self(request)
    }
}

/// Applies a response to the limit that its request was charged to.
#[cfg(feature = "client")]
pub fn apply_feedback(
    limit: &dyn crate::limiter::limit::Limit,
    grant: &crate::Grant,
    feedback: super::ServerFeedback,
    is_weighted: bool,
) {
    use crate::limiter::limit::{apply_server_status, pause_grants};

    // The pause comes first, so that the status releases no waiter.
    if let Some(delay) = feedback.retry_after.filter(|delay| !delay.is_zero()) {
        pause_grants(limit, crate::outcome::to_nanos(delay));
    }
    // A limit whose unit is not named may count points, unless one request would exceed it.
    let may_count_cost = |status: &crate::ServerStatus| {
        !status.is_refilling && (status.limit == 0 || grant.get_permits() <= status.limit)
    };
    let status = match is_weighted {
        true => feedback.tokens.or(feedback.requests.filter(may_count_cost)),
        false => feedback.requests,
    };
    if let Some(status) = status {
        apply_server_status(limit, grant, status);
    }
}
