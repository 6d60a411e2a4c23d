//! A limiter of any type.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::erased::get_limit;
use super::erased::{RateLimiter, Seal, SyncRateLimiter, forward_rate_limiter};
use super::limit::{
    Limit, apply_server_status, charge_permits, pause_grants, reset_limit, settle_grant,
};
use super::waiting::acquire_erased;
use crate::outcome::{Denied, Grant, NEVER, ServerStatus, Status, to_nanos};
use crate::wait::TimedStore;

/// Returns the result of a method of the key on Redis, if the limiter is one.
macro_rules! return_if_remote {
    ($limiter:expr, |$key:ident| $call:expr) => {
        #[cfg(feature = "redis")]
        if let Some($key) = get_remote_key($limiter) {
            return Box::pin($call).await;
        }
    };
}

#[cfg(feature = "redis")]
fn get_remote_key(limiter: &AnyLimiter) -> Option<&crate::redis::backend::RemoteKey> {
    get_limit(limiter).as_remote_key()
}

/// A [`Limiter`](crate::Limiter), an owned key handle or a key on Redis, whatever its policy and clock: what a
/// library takes to accept any rate limiter. Clones share the limit.
///
/// Its methods are those of `Limiter`, all async so that they need not assume where the state is.
/// [`acquire_all`](crate::acquire_all) and the async [adapters](crate::adapter) accept it.
///
/// ```
/// use atomic_limiter::{AnyLimiter, Denied, Limiter, ManualClock, Rate, SlidingWindow};
///
/// async fn call_api(tokens: &AnyLimiter) -> Result<(), Denied> {
///     let estimate = tokens.acquire(4_000).await?;
///     tokens.settle_grant(estimate, 500).await;
///     Ok(())
/// }
///
/// let policy = SlidingWindow::new(Rate::per_minute(60_000));
/// let tokens = AnyLimiter::new(Limiter::with_clock(policy, ManualClock::new()));
/// smol::block_on(call_api(&tokens))?;
/// assert_eq!(smol::block_on(tokens.available()), 59_500);
/// # Ok::<(), Denied>(())
/// ```
#[derive(Clone)]
pub struct AnyLimiter(Arc<dyn RateLimiter>);

impl AnyLimiter {
    /// Wraps a limiter, a key's handle, or an `Arc` of one that the caller goes on using.
    pub fn new(limiter: impl RateLimiter + 'static) -> Self {
        Self(Arc::new(limiter))
    }

    /// Takes one permit.
    ///
    /// # Errors
    /// If there is none.
    pub async fn try_acquire(&self) -> Result<Grant, Denied> {
        self.try_acquire_n(1).await
    }

    /// Takes `n` permits, or none.
    ///
    /// # Errors
    /// As [`Limiter::try_acquire_n`](crate::Limiter::try_acquire_n).
    pub async fn try_acquire_n(&self, n: u64) -> Result<Grant, Denied> {
        let decision = get_limit(self).try_acquire_now(n, None);
        if decision.is_err() {
            return_if_remote!(self, |key| key.clone().reserve_permits(n, 0));
        }
        decision
    }

    /// Waits for `n` permits, in turn with the other waiters.
    ///
    /// # Errors
    /// As [`Limiter::acquire`](crate::Limiter::acquire).
    #[inline]
    pub fn acquire(&self, n: u64) -> impl Future<Output = Result<Grant, Denied>> + Send {
        acquire_erased(self, n, NEVER)
    }

    /// As [`acquire`](Self::acquire), within `timeout`.
    ///
    /// # Errors
    /// As [`Limiter::acquire_timeout`](crate::Limiter::acquire_timeout).
    #[inline]
    pub fn acquire_timeout(
        &self,
        n: u64,
        timeout: Duration,
    ) -> impl Future<Output = Result<Grant, Denied>> + Send {
        acquire_erased(self, n, to_nanos(timeout))
    }

    /// How many single requests would pass now. Takes nothing.
    pub async fn available(&self) -> u64 {
        self.get_status().await.remaining
    }

    /// How much of the limit is left. Takes nothing.
    pub async fn get_status(&self) -> Status {
        return_if_remote!(self, |key| async { key.load_quota().await.to_status() });
        get_limit(self).get_quota().to_status()
    }

    /// As [`Limiter::settle_grant`](crate::Limiter::settle_grant).
    pub async fn settle_grant(&self, grant: Grant, actual_permits: u64) {
        return_if_remote!(self, |key| key.settle_grant(&grant, actual_permits));
        settle_grant(get_limit(self), &grant, actual_permits);
    }

    /// [`settle_grant`](Self::settle_grant) at 0.
    pub async fn refund(&self, grant: Grant) {
        self.settle_grant(grant, 0).await;
    }

    /// As [`Limiter::charge_permits`](crate::Limiter::charge_permits).
    pub async fn charge_permits(&self, n: u64) {
        return_if_remote!(self, |key| key.settle_grant(&key.create_empty_grant(), n));
        charge_permits(get_limit(self), None, n);
    }

    /// As [`Limiter::pause_grants`](crate::Limiter::pause_grants).
    pub async fn pause_grants(&self, duration: Duration) {
        return_if_remote!(self, |key| key.pause_grants(to_nanos(duration)));
        pause_grants(get_limit(self), to_nanos(duration));
    }

    /// As [`Limiter::apply_server_status`](crate::Limiter::apply_server_status).
    pub async fn apply_server_status(&self, grant: &Grant, status: impl Into<ServerStatus>) {
        let status = status.into();
        return_if_remote!(self, |key| key.apply_server_status(grant, status));
        apply_server_status(get_limit(self), grant, status);
    }

    /// As [`Limiter::reset`](crate::Limiter::reset).
    pub async fn reset(&self) {
        return_if_remote!(self, |key| async { _ = key.reset_key().await });
        reset_limit(get_limit(self));
    }
}

forward_rate_limiter!([] [] AnyLimiter, |self| self.0;);

impl fmt::Debug for AnyLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AnyLimiter").finish_non_exhaustive()
    }
}
