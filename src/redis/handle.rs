use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use super::RedisPolicy;
use super::backend::RemoteKey;
use super::policy::RemotePolicy;
use crate::error::ConfigError;
use crate::limiter::erased::{RateLimiter, Seal, SyncRateLimiter, forward_rate_limiter};
use crate::limiter::limit::Limit;
use crate::limiter::waiting::acquire_erased;
use crate::outcome::{Denied, Grant, ServerStatus, Status, to_nanos};
use crate::wait::TimedStore;

/// One key of a [`RedisLimiter`](super::RedisLimiter), with the methods of a
/// [`Limiter`](crate::Limiter) as async calls. [`AnyLimiter`](crate::AnyLimiter),
/// [`acquire_all`](crate::acquire_all) and the [adapters](crate::adapter) accept it.
///
/// ```no_run
/// use atomic_limiter::redis::{RedisLimiter, Server};
/// use atomic_limiter::{Rate, TokenBucket};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let server = Server::from_url("redis://127.0.0.1")?;
/// let tokens = RedisLimiter::new(server, "tokens", TokenBucket::new(Rate::per_minute(60_000)));
/// let provider = tokens.select_key("provider");
/// let grant = provider.acquire(4_000).await?;
/// provider.settle_grant(grant, 500).await;
/// provider.refund(provider.try_acquire().await?).await;
/// assert!(provider.available().await <= 60_000);
/// println!("{} tokens left", provider.get_status().await.remaining);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisKeyHandle<P> {
    pub(super) key: RemoteKey,
    pub(super) policy_type: PhantomData<P>,
}

/// `current` is the policy that it would replace.
pub(super) fn convert_policy<P: RedisPolicy>(
    policy: P,
    current: Option<&RemotePolicy>,
) -> Result<std::sync::Arc<RemotePolicy>, ConfigError> {
    let converted = RemotePolicy::with_keys(policy, Default::default()).and_then(|converted| {
        match current.is_none_or(|current| current.has_same_kinds(&converted)) {
            true => Ok(converted),
            false => Err("on Redis, a limiter cannot change to another kind of policy"),
        }
    });
    converted.map_err(|cause| ConfigError::new(format_args!("{policy:?}"), cause))
}

impl<P: RedisPolicy> RedisKeyHandle<P> {
    /// As [`KeyHandle::with_policy`](crate::KeyHandle::with_policy). The stored state is converted
    /// to the policy of each call that changes it, so settle and pause with the same policy.
    ///
    /// # Panics
    /// Where [`try_with_policy`](Self::try_with_policy) returns an error.
    #[must_use]
    #[track_caller]
    pub fn with_policy(self, policy: P) -> Self {
        self.try_with_policy(policy).unwrap_or_else(|error| panic!("{error}"))
    }

    /// As [`with_policy`](Self::with_policy).
    ///
    /// # Errors
    /// As [`RedisLimiter::try_set_policy`](super::RedisLimiter::try_set_policy).
    pub fn try_with_policy(mut self, policy: P) -> Result<Self, ConfigError> {
        self.key.supplied_policy =
            Some(convert_policy(policy, Some(&self.key.backend.default_policy.load()))?);
        Ok(self)
    }

    /// Takes one permit. [`RedisKeyHandle`] has an example.
    ///
    /// # Errors
    /// If there is none.
    pub async fn try_acquire(&self) -> Result<Grant, Denied> {
        self.key.clone().reserve_permits(1, 0).await
    }

    /// Takes `n` permits, or none.
    ///
    /// # Errors
    /// As [`Limiter::try_acquire_n`](crate::Limiter::try_acquire_n).
    pub async fn try_acquire_n(&self, n: u64) -> Result<Grant, Denied> {
        self.key.clone().reserve_permits(n, 0).await
    }

    /// Reserves `n` permits that fall due within `max_wait`.
    ///
    /// # Errors
    /// As [`Limiter::reserve`](crate::Limiter::reserve).
    pub async fn reserve(&self, n: u64, max_wait: Duration) -> Result<Grant, Denied> {
        self.key.clone().reserve_permits(n, to_nanos(max_wait)).await
    }

    /// Waits for `n` permits, in turn with this process's other waiters.
    ///
    /// # Errors
    /// As [`Limiter::acquire`](crate::Limiter::acquire).
    pub async fn acquire(&self, n: u64) -> Result<Grant, Denied> {
        self.acquire_timeout(n, Duration::MAX).await
    }

    /// As [`acquire`](Self::acquire), within `timeout`.
    ///
    /// # Errors
    /// As [`Limiter::acquire_timeout`](crate::Limiter::acquire_timeout).
    pub async fn acquire_timeout(&self, n: u64, timeout: Duration) -> Result<Grant, Denied> {
        acquire_erased(&self.key, n, to_nanos(timeout)).await
    }

    /// How many single requests would pass now. Takes nothing. [`RedisKeyHandle`] has an example.
    pub async fn available(&self) -> u64 {
        self.key.load_quota().await.remaining
    }

    /// How much of the limit is left. Takes nothing. [`RedisKeyHandle`] has an example.
    pub async fn get_status(&self) -> Status {
        self.key.load_quota().await.to_status()
    }

    /// As [`Limiter::settle_grant`](crate::Limiter::settle_grant).
    pub async fn settle_grant(&self, grant: Grant, actual_permits: u64) {
        self.key.settle_grant(&grant, actual_permits).await;
    }

    /// [`settle_grant`](Self::settle_grant) at 0.
    pub async fn refund(&self, grant: Grant) {
        self.settle_grant(grant, 0).await;
    }

    /// As [`Limiter::charge_permits`](crate::Limiter::charge_permits).
    pub async fn charge_permits(&self, n: u64) {
        self.settle_grant(self.key.create_empty_grant(), n).await;
    }

    /// As [`Limiter::pause_grants`](crate::Limiter::pause_grants), for every process. A reservation
    /// that another process's first waiter already holds keeps its time.
    pub async fn pause_grants(&self, duration: Duration) {
        self.key.pause_grants(to_nanos(duration)).await;
    }

    /// As [`Limiter::apply_server_status`](crate::Limiter::apply_server_status), for every process.
    pub async fn apply_server_status(&self, grant: &Grant, status: impl Into<ServerStatus>) {
        self.key.apply_server_status(grant, status.into()).await;
    }
}

forward_rate_limiter!([P] [P: RedisPolicy] RedisKeyHandle<P>, |self| self.key;);

// The key is left out, since it may be a secret.
impl<P> fmt::Debug for RedisKeyHandle<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisKeyHandle").finish_non_exhaustive()
    }
}
