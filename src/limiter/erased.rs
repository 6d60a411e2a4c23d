//! The public traits through which adapters and joint requests accept any limit.

use std::sync::Arc;

#[cfg(doc)]
use super::Limiter;
use super::limit::Limit;
use crate::outcome::Grant;
use crate::wait::TimedStore;

/// No other crate can name or make one, so none can call or implement a method that takes it.
pub struct Seal(pub(crate) ());

/// A [`Limiter`] or a key's handle on any clock, or a reference, `Box` or `Arc` of one. It is what
/// [`try_acquire_all`](crate::try_acquire_all) and blocking I/O need. A key on Redis is one too, for
/// which they block the thread until the server replies. The trait is sealed.
///
/// ```
/// use atomic_limiter::{Limiter, Rate, SyncRateLimiter, TokenBucket, try_acquire_all};
///
/// fn is_allowed(limiter: &dyn SyncRateLimiter) -> bool {
///     try_acquire_all([(limiter, 1)]).is_ok()
/// }
///
/// assert!(is_allowed(&Limiter::new(TokenBucket::new(Rate::per_second(5)))));
/// ```
///
/// ```compile_fail
/// fn refund_again(limiter: &dyn atomic_limiter::SyncRateLimiter) {
///     limiter.as_limit(Default::default());
/// }
/// ```
pub trait SyncRateLimiter {
    #[doc(hidden)]
    fn as_limit(&self, _: Seal) -> &dyn Limit;
}

/// A [`SyncRateLimiter`] whose clock is a [`Timer`](crate::Timer), so that async code can wait for it, or an
/// [`AnyLimiter`](crate::AnyLimiter). It is what
/// [`acquire_all`](crate::acquire_all) and the [adapters](crate::adapter) need. The trait is sealed.
///
/// ```
/// use atomic_limiter::{Denied, RateLimiter, acquire_all};
/// use std::sync::Arc;
///
/// async fn wait_for_both(first: Arc<dyn RateLimiter>, second: &dyn RateLimiter) -> Result<(), Denied> {
///     acquire_all([(&first, 1), (second, 10)]).await.map(drop)
/// }
/// ```
#[diagnostic::on_unimplemented(
    note = "it must be a `Limiter` or a key's handle whose clock is a `Timer`; for the default clock, turn on the `tokio` feature"
)]
pub trait RateLimiter: SyncRateLimiter + Send + Sync {
    #[doc(hidden)]
    fn as_timed_store(&self, _: Seal) -> &dyn TimedStore;

    /// One virtual call, where `as_limit` would take three.
    #[doc(hidden)]
    fn try_bypass_queue(&self, permits: u64, _: Seal) -> Option<Grant>;
}

/// Spares a joint request a virtual call for each of its steps.
impl SyncRateLimiter for dyn Limit + '_ {
    #[inline(always)]
    fn as_limit(&self, _: Seal) -> &dyn Limit {
        self
    }
}

#[inline(always)]
pub fn get_limit(limiter: &(impl SyncRateLimiter + ?Sized)) -> &dyn Limit {
    limiter.as_limit(Seal(()))
}

pub fn get_timed_store(limiter: &(impl RateLimiter + ?Sized)) -> &dyn TimedStore {
    limiter.as_timed_store(Seal(()))
}

/// Implements both traits for a type that leads to another limiter.
macro_rules! forward_rate_limiter {
    ($([$($sync:tt)*] [$($timed:tt)*] $type:ty, |$this:ident| $inner:expr;)*) => {$(
        impl<$($sync)*> SyncRateLimiter for $type {
            #[inline(always)]
            fn as_limit(&$this, seal: Seal) -> &dyn Limit {
                $inner.as_limit(seal)
            }
        }

        impl<$($timed)*> RateLimiter for $type {
            fn as_timed_store(&$this, seal: Seal) -> &dyn TimedStore {
                $inner.as_timed_store(seal)
            }

            #[inline(always)]
            fn try_bypass_queue(&$this, permits: u64, seal: Seal) -> Option<$crate::Grant> {
                $inner.try_bypass_queue(permits, seal)
            }
        }
    )*};
}
pub(crate) use forward_rate_limiter;

forward_rate_limiter! {
    [L: SyncRateLimiter + ?Sized] [L: RateLimiter + ?Sized] &L, |self| **self;
    [L: SyncRateLimiter + ?Sized] [L: RateLimiter + ?Sized] Box<L>, |self| **self;
    [L: SyncRateLimiter + ?Sized] [L: RateLimiter + ?Sized] Arc<L>, |self| **self;
}

/// Implements the traits that follow from [`Limit`], for a type with a timeline and the method
/// `read_store`. `$queue_items` find its queue, and async waits need the `$timed` bounds.
macro_rules! implement_rate_limiter {
    ([$($generics:tt)*] $limiter:ty where [$($common:tt)*] timed [$($timed:tt)*] timeline: self$(.$field:ident)+; $($queue_items:item)*) => {
        const _: () = {
            use $crate::algorithm::{ReadyTime, Request};
            use $crate::limiter::{erased::Seal, limit::Limit};
            use $crate::store::{Adjustment, LockMode};
            use $crate::wait::*;

            impl<$($generics)*> QueueStore for $limiter where $($common)* {
                $($queue_items)*

                fn as_queue_store(&self) -> &dyn QueueStore {
                    self
                }

                fn read_time(&self) -> u64 {
                    self$(.$field)+.read_time()
                }

                fn park_until(&self, time: u64) {
                    self$(.$field)+.clock.park_until(self$(.$field)+.to_reading(time));
                }

                fn start_reservation(&self, request: Request) -> StartedReservation {
                    let decision = self.try_reserve(request);
                    StartedReservation::Ready(decision.map(|grant| TimedGrant { due: grant.due, grant }))
                }

                fn get_ready_time(&self, queued_permits: u64, permits: u64) -> (u64, ReadyTime) {
                    self.read_store(|store, time| store.get_ready_time(queued_permits, permits, time))
                }

                fn refund_grant(&self, grant: &$crate::Grant) -> bool {
                    self.adjust_limit(Adjustment::refund_whole(grant, LockMode::Wait))
                }

                fn get_pause_end(&self) -> u64 {
                    self.read_store(|store, _| Ok(store.get_pause_end()))
                }

                fn get_bursts(&self) -> [Option<$crate::algorithm::Burst>; $crate::store::MAX_MEMBERS] {
                    self.read_store(|store, time| store.get_bursts(time))
                }

                fn has_recovered(&self) -> bool {
                    self.get_quota().to_status().reset_after.is_zero()
                }
            }

            impl<$($generics)*> TimedStore for $limiter where $($common)* $($timed)* {
                fn sleep_until(&self, time: u64) -> BoxFuture<'_, ()> {
                    Box::pin(self$(.$field)+.clock.sleep_until(self$(.$field)+.to_reading(time)))
                }

                fn get_slack(&self) -> u64 {
                    $crate::outcome::to_nanos(self$(.$field)+.clock.slack())
                }
            }

            impl<$($generics)*> $crate::SyncRateLimiter for $limiter where $($common)* {
                #[inline(always)]
                fn as_limit(&self, _: Seal) -> &dyn Limit {
                    self
                }
            }

            impl<$($generics)*> $crate::RateLimiter for $limiter where $($common)* $($timed)* Self: Send {
                fn as_timed_store(&self, _: Seal) -> &dyn TimedStore {
                    self
                }

                #[inline(always)]
                fn try_bypass_queue(&self, permits: u64, _: Seal) -> Option<$crate::Grant> {
                    $crate::limiter::waiting::try_bypass_queue(self, Request::new(permits, 0))
                }
            }
        };
    };
}
pub(crate) use implement_rate_limiter;
