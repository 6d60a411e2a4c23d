//! A token bucket for many cores.
//!
//! Each thread has a cache of permits that are already charged to a central bucket. The caches
//! hold at most `K` permits together, and the central burst is `burst - K`. In any span `t` the
//! central bucket grants at most `burst - K + rate × t`, and the caches add at most the `K` that
//! they held at its start. So the ceiling is exact.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::Limiter;
use super::thread_index::{MAX_THREAD_COUNT, claim_thread_index, get_thread_index};
use crate::clock::{Clock, DefaultClock};
use crate::outcome::Denied;
use crate::policy::TokenBucket;
use crate::sync::{AtomicU64, get_core_count};

/// The central burst loses this share, and as much again can lie unused in other threads' caches.
const CACHED_SHARE_DIVISOR: u64 = 40;

/// A larger batch would save nothing.
const MAX_BATCH: u64 = 1_024;

/// A token bucket whose grants usually need no atomic read-modify-write and no clock.
///
/// Choose it over [`Limiter`] when many threads share one limit with a burst in the thousands or
/// more. Its ceiling and long-run rate are exact. It gives up at most 5% of the burst: a caller
/// can be refused while other threads' caches hold permits, and the largest request is 97.5% of
/// the burst. It has no waiting and no settlement.
///
/// ```
/// use atomic_limiter::{Rate, ShardedLimiter, TokenBucket};
///
/// let limiter = ShardedLimiter::new(TokenBucket::new(Rate::per_second(1_000_000)));
/// std::thread::scope(|scope| {
///     scope.spawn(|| assert!(limiter.try_acquire().is_ok()));
///     scope.spawn(|| assert!(limiter.try_acquire_n(10).is_ok()));
/// });
/// ```
pub struct ShardedLimiter<C = DefaultClock> {
    central: Limiter<TokenBucket, C>,
    /// By thread index.
    caches: Box<[CachePadded<PermitCache>]>,
    /// The most permits in one cache.
    batch: u64,
    /// How many more caches may be put in use.
    unclaimed_cache_count: AtomicU64,
}

/// Only the thread that owns its index touches it, so every access is relaxed.
struct PermitCache {
    permits: AtomicU64,
    /// 1 once the cache counts towards the permits that the central burst has given up.
    is_claimed: AtomicU64,
}

impl ShardedLimiter {
    /// A limiter on the [`DefaultClock`].
    pub fn new(policy: TokenBucket) -> Self {
        Self::with_clock(policy, DefaultClock)
    }
}

impl<C: Clock> ShardedLimiter<C> {
    /// A limiter on the given clock. [`ManualClock`](crate::ManualClock) has an example for a [`Limiter`].
    pub fn with_clock(policy: TokenBucket, clock: C) -> Self {
        let cacheable_permits = policy.get_burst() / CACHED_SHARE_DIVISOR;
        let batch = (cacheable_permits / (2 * get_core_count() as u64)).clamp(1, MAX_BATCH);
        let index_count = (8 * get_core_count()).clamp(64, MAX_THREAD_COUNT);
        let cache_count = (cacheable_permits / batch).min(index_count as u64);
        let create_cache = |_| {
            CachePadded::new(PermitCache {
                permits: AtomicU64::new(0),
                is_claimed: AtomicU64::new(0),
            })
        };
        Self {
            central: Limiter::with_clock(
                policy.with_burst(policy.get_burst() - cache_count * batch),
                clock,
            ),
            caches: (0..if cache_count == 0 { 0 } else { index_count }).map(create_cache).collect(),
            batch,
            unclaimed_cache_count: AtomicU64::new(cache_count),
        }
    }

    /// Takes one permit. [`ShardedLimiter`] has an example.
    ///
    /// # Errors
    /// If neither this thread's cache nor the central bucket has one.
    #[inline(always)]
    pub fn try_acquire(&self) -> Result<(), Denied> {
        self.try_acquire_n(1)
    }

    /// Takes `n` permits, or none. [`ShardedLimiter`] has an example.
    ///
    /// # Errors
    /// If they are not there. `retry_after` is `None` if they never can be.
    #[inline(always)]
    pub fn try_acquire_n(&self, n: u64) -> Result<(), Denied> {
        if let Some(cache) = self.caches.get(get_thread_index())
            && let Some(permits) = cache.permits.load(Relaxed).checked_sub(n)
        {
            cache.permits.store(permits, Relaxed);
            return Ok(());
        }
        self.acquire_from_central_bucket(n)
    }

    #[inline(never)]
    fn acquire_from_central_bucket(&self, n: u64) -> Result<(), Denied> {
        let Some(cache) = self.caches.get(claim_thread_index()) else {
            return self.central.try_acquire_n(n).map(drop);
        };
        // The cache may have been left by a thread that has exited.
        let cached_permits = cache.permits.load(Relaxed);
        if let Some(permits) = cached_permits.checked_sub(n) {
            cache.permits.store(permits, Relaxed);
            return Ok(());
        }
        self.central.try_acquire_n(n - cached_permits)?;
        // Relaxed: a plain counter.
        let claim_cache = || {
            self.unclaimed_cache_count
                .fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1))
                .is_ok()
        };
        let is_claimed = cache.is_claimed.load(Relaxed) == 1 || claim_cache();
        cache.is_claimed.store(is_claimed.into(), Relaxed);
        let is_refilled = is_claimed && self.central.try_acquire_n(self.batch).is_ok();
        cache.permits.store(if is_refilled { self.batch } else { 0 }, Relaxed);
        Ok(())
    }
}

impl<C: Clock> fmt::Debug for ShardedLimiter<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedLimiter")
            .field("central", &self.central)
            .field("batch", &self.batch)
            .finish_non_exhaustive()
    }
}
