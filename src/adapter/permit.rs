//! An adapter's waits, which share its limiter.

use std::sync::Arc;
use std::task::{Context, Poll};

use crate::RateLimiter;
use crate::algorithm::Request;
use crate::limiter::erased::{get_limit, get_timed_store};
use crate::limiter::waiting::try_bypass_queue;
use crate::outcome::{Denied, Grant, NEVER};
pub use crate::wait::waiter::PermitWait;
use crate::wait::waiter::wait_for_grant;

impl<'a> PermitWait<'a> {
    #[inline(always)]
    fn poll_permits<L: RateLimiter + ?Sized + 'a>(
        &mut self,
        limiter: &Arc<L>,
        permits: u64,
        context: &mut Context<'_>,
    ) -> Poll<Result<Grant, Denied>> {
        self.poll_grant(
            context,
            #[inline(always)]
            || try_bypass_queue(get_limit(limiter), Request::new(permits, 0)),
            || {
                let limiter = Arc::clone(limiter);
                Box::pin(
                    async move { wait_for_grant(get_timed_store(&limiter), permits, NEVER).await },
                )
            },
        )
    }

    /// Waits for one permit. While a leaky bucket's queue is full, it sleeps and tries again.
    #[inline]
    pub fn poll_single_permit<L: RateLimiter + 'a>(
        &mut self,
        limiter: &Arc<L>,
        context: &mut Context<'_>,
    ) -> Poll<()> {
        while let Err(denied) = std::task::ready!(self.poll_permits(limiter, 1, context)) {
            // A reset can reopen a limiter that is closed for ever.
            let wait = if denied == Denied::FOREVER { crate::rate::SECOND } else { denied.wait };
            let limiter = Arc::clone(limiter);
            self.0 = Some(std::sync::Mutex::new(Box::pin(async move {
                let store = get_timed_store(&limiter);
                store.sleep_until(store.read_time().saturating_add(wait)).await;
                wait_for_grant(store, 1, NEVER).await
            })));
        }
        Poll::Ready(())
    }
}
