//! A wait for permits that a `poll` method can own.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use crate::RateLimiter;
use crate::algorithm::Request;
use crate::limiter::erased::{get_limit, get_timed_store};
use crate::limiter::waiting::try_bypass_queue;
use crate::outcome::{Denied, Grant, NEVER};
use crate::wait::BoxFuture;
use crate::wait::waiter::{poll_budget, wait_in_queue};

/// Dropping it while it waits costs no permit.
// The mutex is never locked. It only keeps the adapters `Sync`.
#[derive(Default)]
pub struct PermitWait<'a>(Option<std::sync::Mutex<BoxFuture<'a, Result<Grant, Denied>>>>);

impl<'a> PermitWait<'a> {
    /// `permits` counts only on the call that starts a wait.
    #[inline(always)]
    pub fn poll_grant<L: RateLimiter + ?Sized + 'a>(
        &mut self,
        limiter: &Arc<L>,
        permits: u64,
        context: &mut Context<'_>,
    ) -> Poll<Result<Grant, Denied>> {
        if self.0.is_none() {
            ready!(poll_budget(context));
            if let Some(grant) = try_bypass_queue(get_limit(limiter), Request::new(permits, 0)) {
                return Poll::Ready(Ok(grant));
            }
        }
        self.poll_queue(limiter, permits, context)
    }

    #[inline(never)]
    fn poll_queue<L: RateLimiter + ?Sized + 'a>(
        &mut self,
        limiter: &Arc<L>,
        permits: u64,
        context: &mut Context<'_>,
    ) -> Poll<Result<Grant, Denied>> {
        let future = self.0.get_or_insert_with(|| {
            let limiter = Arc::clone(limiter);
            let wait = async move {
                wait_in_queue(get_timed_store(&limiter), permits, NEVER, false)
                    .await
                    .map(|timed| timed.grant)
            };
            std::sync::Mutex::new(Box::pin(wait))
        });
        let result = ready!(
            future
                .get_mut()
                .unwrap_or_else(std::sync::PoisonError::into_inner)
                .as_mut()
                .poll(context)
        );
        self.0 = None;
        Poll::Ready(result)
    }

    /// Waits for one permit. While a leaky bucket's queue is full, it sleeps and tries again.
    #[cfg(feature = "futures")]
    #[inline]
    pub fn poll_single_permit<L: RateLimiter + 'a>(
        &mut self,
        limiter: &Arc<L>,
        context: &mut Context<'_>,
    ) -> Poll<()> {
        while let Err(denied) = ready!(self.poll_grant(limiter, 1, context)) {
            let limiter = Arc::clone(limiter);
            self.0 = Some(std::sync::Mutex::new(Box::pin(async move {
                let store = get_timed_store(&limiter);
                if denied == Denied::FOREVER {
                    std::future::pending::<()>().await;
                }
                store.sleep_until(store.read_time().saturating_add(denied.wait)).await;
                wait_in_queue(store, 1, NEVER, false).await.map(|timed| timed.grant)
            })));
        }
        Poll::Ready(())
    }
}
