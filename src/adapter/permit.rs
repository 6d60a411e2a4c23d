//! An adapter's waits, which share its limiter.

use std::sync::Arc;
use std::task::{Context, Poll};

use crate::RateLimiter;
use crate::limiter::erased::{Seal, get_timed_store};
use crate::outcome::{Denied, Grant, NEVER};
use crate::wait::TimedStore;
pub use crate::wait::waiter::PermitWait;
use crate::wait::waiter::wait_for_grant;

impl<'a> PermitWait<'a> {
    /// Waits for one permit. While a leaky bucket's queue is full, it sleeps and tries again.
    #[inline]
    pub fn poll_single_permit<L: RateLimiter + 'a>(
        &mut self,
        limiter: &Arc<L>,
        context: &mut Context<'_>,
    ) -> Poll<()> {
        self.poll_grant(
            context,
            #[inline(always)]
            || limiter.try_bypass_queue(1, Seal(())),
            || {
                let limiter = Arc::clone(limiter);
                Box::pin(async move { Ok(wait_until_granted(get_timed_store(&limiter)).await) })
            },
        )
        .map(drop)
    }
}

async fn wait_until_granted(store: &dyn TimedStore) -> Grant {
    loop {
        let wait = match wait_for_grant(store, 1, NEVER).await {
            Ok(grant) => return grant,
            // A reset can reopen a limiter that is closed for ever.
            Err(Denied::FOREVER) => crate::rate::SECOND,
            Err(denied) => denied.wait,
        };
        store.sleep_until(store.read_time().saturating_add(wait)).await;
    }
}
