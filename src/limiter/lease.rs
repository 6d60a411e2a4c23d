//! Permits taken in batches.

use core::fmt;

use super::Limiter;
use super::access::StoreAccess;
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
    L: StoreAccess<Policy = P, Clock = C> = Limiter<P, C>,
> {
    limiter: &'a L,
    batch: u64,
    remaining: u64,
    grant: Grant,
}

impl<'a, P: Policy, C: Clock, L: StoreAccess<Policy = P, Clock = C>> Lease<'a, P, C, L> {
    pub(crate) fn new(limiter: &'a L, batch: u64) -> Self {
        // A batch above the limit would be asked for in vain at each refill.
        let batch = batch.min(limiter.get_quota().limit).max(1);
        Self { limiter, batch, remaining: 0, grant: Grant::EMPTY }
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
fn reserve_batch(limiter: &impl StoreAccess, batch: u64, last_batch: u64) -> Result<Grant, Denied> {
    if batch == 1 {
        return limiter.try_acquire_permits(1);
    }
    // While whole batches keep coming, skip reading what is left.
    if last_batch == batch
        && let Ok(grant) =
            limiter.reserve_permits(Request { is_divisible: true, ..Request::new(batch, 0) })
    {
        return Ok(grant);
    }
    match limiter.reserve_up_to(batch) {
        grant if grant.get_permits() > 0 => Ok(grant),
        _ => limiter.reserve_permits(Request::new(1, 0)),
    }
}

impl<P: Policy, C: Clock, L: StoreAccess<Policy = P, Clock = C>> Drop for Lease<'_, P, C, L> {
    #[inline]
    fn drop(&mut self) {
        if self.remaining > 0 {
            let grant = core::mem::replace(&mut self.grant, Grant::EMPTY);
            self.limiter.settle_permits(&grant, grant.get_permits() - self.remaining);
        }
    }
}

impl<P: Policy, C: Clock, L: StoreAccess<Policy = P, Clock = C>> fmt::Debug for Lease<'_, P, C, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("batch", &self.batch)
            .field("remaining", &self.remaining)
            .finish_non_exhaustive()
    }
}
