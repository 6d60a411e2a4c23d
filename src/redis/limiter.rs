use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::backend::{RedisBackend, RemoteKey};
use super::handle::{RedisKeyHandle, convert_policy};
use super::keys::KeyNaming;
use super::{ConnectionError, Server};
use crate::error::ConfigError;
use crate::outcome::{Denied, Grant, to_nanos};
use crate::policy::{
    AnyPolicy, FixedWindow, LeakyBucket, Policy, SlidingWindow, SmoothBursty, TokenBucket,
};
use crate::store::SinglePolicy;
use crate::sync::lock_mutex;
use crate::wait::waiter::poll_budget;

/// A policy that Redis can hold: [`TokenBucket`], [`LeakyBucket`], [`SlidingWindow`],
/// [`FixedWindow`], [`SmoothBursty`], an [`AnyPolicy`] that is one of these, or a tuple of them.
///
/// ```
/// use atomic_limiter::redis::{RedisLimiter, RedisPolicy};
///
/// async fn is_allowed<P: RedisPolicy>(limiter: &RedisLimiter<P>, user: &str) -> bool {
///     limiter.try_acquire(user).await.is_ok()
/// }
/// ```
pub trait RedisPolicy: Policy {}

impl RedisPolicy for AnyPolicy {}
impl RedisPolicy for TokenBucket {}
impl RedisPolicy for LeakyBucket {}
impl RedisPolicy for SlidingWindow {}
impl RedisPolicy for FixedWindow {}
impl RedisPolicy for SmoothBursty {}

macro_rules! implement_for_tuples {
    ($(($($P:ident),+)),+) => {$(
        impl<$($P: RedisPolicy + SinglePolicy),+> RedisPolicy for ($($P,)+) {}
    )+};
}
implement_for_tuples!((A, B), (A, B, C), (A, B, C, D));

/// A limit per key, shared by every process that uses the same server and name.
///
/// It has [`KeyedLimiter`](crate::KeyedLimiter)'s methods, as async calls. None of them
/// fails when Redis does: the server's [`Fallback`](super::Fallback) decides instead.
///
/// ```no_run
/// use atomic_limiter::redis::RedisLimiter;
/// use atomic_limiter::{Rate, TokenBucket};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let connection = redis::Client::open("redis://127.0.0.1")?.get_connection_manager().await?;
/// let users = RedisLimiter::new(connection, "uploads", TokenBucket::new(Rate::per_minute(60)));
/// users.try_acquire("ann").await?;
/// println!("{} left under {:?}", users.available("ann").await, users.get_policy());
/// if users.is_degraded() || !users.reset("ann").await {
///     eprintln!("Redis is not answering");
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisLimiter<P> {
    backend: Arc<RedisBackend>,
    policy: Arc<Mutex<P>>,
}

impl<P: RedisPolicy> RedisLimiter<P> {
    /// A limiter on a [`Server`], or on one of the `redis` crate's async connections.
    ///
    /// # Panics
    /// Where [`try_new`](Self::try_new) returns an error.
    #[track_caller]
    pub fn new(connection: impl Into<Server>, name: &str, policy: P) -> Self {
        Self::try_new(connection, name, policy).unwrap_or_else(|error| panic!("{error}"))
    }

    /// A limiter on a [`Server`], or on one of the `redis` crate's async connections.
    ///
    /// # Errors
    /// If the policy warms up, its burst takes over 50 years to refill, or its count is too large
    /// for Lua's numbers, which no count up to 10<sup>12</sup> is.
    pub fn try_new(
        connection: impl Into<Server>,
        name: &str,
        policy: P,
    ) -> Result<Self, ConfigError> {
        let naming = KeyNaming { name: name.into(), suffix: String::new(), legacy_name: None };
        let backend = RedisBackend::new(
            connection.into(),
            &naming,
            convert_policy(policy, None)?,
            Arc::default(),
        );
        Ok(Self { backend, policy: Arc::new(Mutex::new(policy)) })
    }

    /// Charges a hot key's permits ahead, and spends them with no round trip. It applies to this limiter's
    /// clones too. The [module's page](super#prefetching) has an example.
    ///
    /// # Panics
    /// Where [`try_with_prefetch`](Self::try_with_prefetch) returns an error.
    #[must_use]
    #[track_caller]
    pub fn with_prefetch(self) -> Self {
        self.try_with_prefetch().unwrap_or_else(|error| panic!("{error}"))
    }

    /// As [`with_prefetch`](Self::with_prefetch).
    ///
    /// # Errors
    /// If the policy is or has a sliding window or a leaky bucket.
    pub fn try_with_prefetch(self) -> Result<Self, ConfigError> {
        let checked = self.backend.default_policy.load().check_prefetch();
        checked
            .map_err(|cause| ConfigError::new(format_args!("{:?}", self.get_policy()), cause))?;
        self.backend.prefetches.store(true, Relaxed);
        Ok(self)
    }

    /// One key as a limit of its own. [`RedisKeyHandle`] has an example.
    pub fn select_key(&self, key: &(impl AsRef<[u8]> + ?Sized)) -> RedisKeyHandle<P> {
        let base = self.backend.create_base_key(key.as_ref())[..].into();
        RedisKeyHandle { key: RemoteKey::new(&self.backend, base), policy_type: PhantomData }
    }

    /// As [`select_key`](Self::select_key), whose handle borrows nothing either.
    pub fn select_owned_key(&self, key: impl AsRef<[u8]>) -> RedisKeyHandle<P> {
        self.select_key(&key)
    }

    /// The default policy. [`RedisLimiter`] has an example.
    pub fn get_policy(&self) -> P {
        *lock_mutex(&self.policy)
    }

    /// Changes the default policy of this limiter and its clones. Each key's state is converted on
    /// its next call, as under [`Limiter::set_policy`](crate::Limiter::set_policy).
    ///
    /// # Panics
    /// Where [`try_set_policy`](Self::try_set_policy) returns an error.
    #[track_caller]
    pub fn set_policy(&self, policy: P) {
        self.try_set_policy(policy).unwrap_or_else(|error| panic!("{error}"));
    }

    /// As [`set_policy`](Self::set_policy).
    ///
    /// # Errors
    /// As [`try_new`](Self::try_new), or if an [`AnyPolicy`] changes its kind.
    pub fn try_set_policy(&self, policy: P) -> Result<(), ConfigError> {
        let converted = convert_policy(policy, Some(&self.backend.default_policy.load()))?;
        let mut current = lock_mutex(&self.policy);
        *current = policy;
        self.backend.replace_default_policy(converted);
        Ok(())
    }

    /// Takes one permit for `key`. [`RedisLimiter`] has an example.
    ///
    /// # Errors
    /// If there is none.
    pub async fn try_acquire(&self, key: &(impl AsRef<[u8]> + ?Sized)) -> Result<Grant, Denied> {
        self.try_acquire_n(key, 1).await
    }

    /// Takes `n` permits for `key`, or none.
    ///
    /// # Errors
    /// As [`Limiter::try_acquire_n`](crate::Limiter::try_acquire_n).
    pub async fn try_acquire_n(
        &self,
        key: &(impl AsRef<[u8]> + ?Sized),
        n: u64,
    ) -> Result<Grant, Denied> {
        self.reserve(key, n, Duration::ZERO).await
    }

    /// How many single requests would pass for `key` now. Takes nothing.
    /// [`RedisLimiter`] has an example.
    pub async fn available(&self, key: &(impl AsRef<[u8]> + ?Sized)) -> u64 {
        self.select_key(key).available().await
    }

    /// Reserves `n` permits for `key` that fall due within `max_wait`.
    ///
    /// # Errors
    /// As [`Limiter::reserve`](crate::Limiter::reserve).
    pub async fn reserve(
        &self,
        key: &(impl AsRef<[u8]> + ?Sized),
        n: u64,
        max_wait: Duration,
    ) -> Result<Grant, Denied> {
        poll_fn(poll_budget).await;
        let (base, max_wait) = (self.backend.create_base_key(key.as_ref()), to_nanos(max_wait));
        let decision =
            self.backend.decide_locally(&base, &self.backend.default_policy.load(), n, max_wait);
        match decision {
            Some(decision) => decision,
            None => {
                RemoteKey::new(&self.backend, base[..].into()).reserve_permits(n, max_wait).await
            }
        }
    }

    /// Waits for `n` permits for `key`, in turn with this process's other waiters.
    ///
    /// # Errors
    /// As [`Limiter::acquire`](crate::Limiter::acquire).
    pub async fn acquire(
        &self,
        key: &(impl AsRef<[u8]> + ?Sized),
        n: u64,
    ) -> Result<Grant, Denied> {
        self.acquire_timeout(key, n, Duration::MAX).await
    }

    /// As [`acquire`](Self::acquire), within `timeout`.
    ///
    /// # Errors
    /// As [`Limiter::acquire_timeout`](crate::Limiter::acquire_timeout).
    pub async fn acquire_timeout(
        &self,
        key: &(impl AsRef<[u8]> + ?Sized),
        n: u64,
        timeout: Duration,
    ) -> Result<Grant, Denied> {
        self.select_key(key).acquire_timeout(n, timeout).await
    }

    /// Returns permits, as [`KeyedLimiter::refund`](crate::KeyedLimiter::refund) does.
    pub async fn refund(&self, key: &(impl AsRef<[u8]> + ?Sized), grant: Grant) {
        self.select_key(key).refund(grant).await;
    }

    /// Forgets `key`, and returns whether Redis confirmed it. Other processes see it within a second.
    /// [`RedisLimiter`] has an example.
    pub async fn reset(&self, key: &(impl AsRef<[u8]> + ?Sized)) -> bool {
        self.select_key(key).key.reset_key().await
    }

    /// As [`Server::is_degraded`]. [`RedisLimiter`] has an example.
    pub fn is_degraded(&self) -> bool {
        self.backend.router.is_degraded()
    }

    /// Runs real decisions on every node, on keys of its own. Call it at startup, since a wrong password
    /// would otherwise leave each process on the fallback.
    ///
    /// ```no_run
    /// use atomic_limiter::redis::{RedisLimiter, Server};
    /// use atomic_limiter::{Rate, TokenBucket};
    ///
    /// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
    /// let server = Server::from_url("redis://127.0.0.1")?;
    /// let users = RedisLimiter::new(server, "api", TokenBucket::new(Rate::per_minute(60)));
    /// match users.check_connection().await {
    ///     Err(error) if error.is_outage() => eprintln!("starting on the fallback: {error}"),
    ///     result => result?,
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// With the cause, if any of them fails.
    pub async fn check_connection(&self) -> Result<(), ConnectionError> {
        self.backend.check_connection().await
    }
}

impl<P: fmt::Debug> fmt::Debug for RedisLimiter<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisLimiter")
            .field("policy", &*lock_mutex(&self.policy))
            .finish_non_exhaustive()
    }
}
