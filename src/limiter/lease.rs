//! Permits taken in batches.

use core::fmt;
use core::marker::PhantomData;

use super::Limiter;
use super::limit::{Limit, reserve_up_to, settle_grant};
use crate::algorithm::Request;
use crate::clock::Clock;
use crate::outcome::{Denied, Grant};
use crate::policy::Policy;

/// A per-thread handle that takes permits in batches, and hands them out with no atomic operation
/// and no clock read.
///
/// The price is exactness. Permits are charged when the batch is taken and used later, so use can
/// run ahead of the ceiling by the permits held in leases, and one thread can be refused while
/// another holds some. Dropping a lease [refunds](Limiter::refund) what is left.
///
/// ```
/// use atomic_limiter::{Limiter, Rate, TokenBucket};
///
/// let limiter = Limiter::new(TokenBucket::new(Rate::per_hour(100)));
/// let mut lease = limiter.lease(64);
/// assert!(lease.try_acquire().is_ok());
/// assert_eq!(limiter.available(), 36);
/// drop(lease);
/// assert_eq!(limiter.available(), 99);
/// ```
pub struct Lease<
    'a,
    P: Policy,
    #[cfg(feature = "std")] C: Clock = crate::DefaultClock,
    #[cfg(not(feature = "std"))] C: Clock,
    L: Limit = Limiter<P, C>,
> {
    limiter: &'a L,
    batch: u64,
    remaining: u64,
    grant: Grant,
    limiter_type: PhantomData<fn() -> (P, C)>,
}

impl<'a, P: Policy, C: Clock, L: Limit> Lease<'a, P, C, L> {
    pub(crate) fn new(limiter: &'a L, batch: u64) -> Self {
        // A batch above the limit would be asked for in vain at each refill.
        let batch = batch.min(limiter.get_quota().limit).max(1);
        Self { limiter, batch, remaining: 0, grant: Grant::EMPTY, limiter_type: PhantomData }
    }

    /// Takes one permit. [`Lease`] has an example.
    ///
    /// # Errors
    /// If neither the lease nor the limiter has one.
    #[inline]
    pub fn try_acquire(&mut self) -> Result<(), Denied> {
        if self.remaining == 0 {
            self.grant = reserve_batch(self.limiter, self.batch, self.grant.get_permits())?;
            self.remaining = self.grant.get_permits();
        }
        self.remaining -= 1;
        Ok(())
    }
}

// Not a method, so that the lease's count can stay in a register.
#[cold]
fn reserve_batch(limiter: &impl Limit, batch: u64, last_batch: u64) -> Result<Grant, Denied> {
    if batch == 1 {
        return limiter.try_acquire_now(1, None);
    }
    // While whole batches keep coming, skip reading what is left.
    if last_batch == batch
        && let Ok(grant) = limiter.try_reserve(Request::divisible(batch))
    {
        return Ok(grant);
    }
    reserve_up_to(limiter, batch).map_or_else(|| limiter.try_reserve(Request::new(1, 0)), Ok)
}

impl<P: Policy, C: Clock, L: Limit> Drop for Lease<'_, P, C, L> {
    #[inline]
    fn drop(&mut self) {
        if self.remaining > 0 {
            let grant = core::mem::replace(&mut self.grant, Grant::EMPTY);
            settle_grant(self.limiter, &grant, grant.get_permits() - self.remaining);
        }
    }
}

impl<P: Policy, C: Clock, L: Limit> fmt::Debug for Lease<'_, P, C, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("batch", &self.batch)
            .field("remaining", &self.remaining)
            .finish_non_exhaustive()
    }
}
