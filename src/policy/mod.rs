//! What is allowed: the public policy types, which validate an algorithm's parameters.

mod any;
mod fixed_window;
mod leaky_bucket;
#[cfg(feature = "serde")]
pub mod quota;
#[cfg(feature = "serde")]
mod serde;
mod sliding_window;
mod smooth_bursty;
mod smooth_warming_up;
mod token_bucket;

pub use any::AnyPolicy;
pub use fixed_window::FixedWindow;
pub use leaky_bucket::LeakyBucket;
pub use sliding_window::SlidingWindow;
pub use smooth_bursty::SmoothBursty;
pub use smooth_warming_up::SmoothWarmingUp;
pub use token_bucket::TokenBucket;

use crate::algorithm::gcra::Gcra;
use crate::store::{MemberStore, PolicyLayout, SinglePolicy};

/// What a limiter allows: [`TokenBucket`], [`SlidingWindow`], [`FixedWindow`], [`LeakyBucket`],
/// [`SmoothBursty`], [`SmoothWarmingUp`], [`AnyPolicy`], or a tuple of two to four of them. The trait is sealed.
///
/// A tuple grants only what all of its members grant, and a refusal reports the longest wait.
///
/// ```
/// use atomic_limiter::{Limiter, Rate, SlidingWindow, TokenBucket};
///
/// let limiter = Limiter::new((
///     TokenBucket::new(Rate::per_second(10)),
///     SlidingWindow::new(Rate::per_day(1_000)),
/// ));
/// assert_eq!(limiter.available(), 10);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a rate-limiting policy",
    note = "a `Rate` needs a policy around it, as in `TokenBucket::new(rate)` or `SlidingWindow::new(rate)`",
    note = "a tuple must be flat, with two to four policies"
)]
pub trait Policy:
    PolicyLayout + Copy + PartialEq + core::fmt::Debug + Send + Sync + 'static
{
}

/// A policy that [`Limiter::const_new`](crate::Limiter::const_new) accepts: [`TokenBucket`] or
/// [`LeakyBucket`].
///
/// ```
/// use atomic_limiter::{ConstPolicy, LeakyBucket, Limiter, Rate};
///
/// const fn create_limiter<P: ConstPolicy>(policy: P) -> Limiter<P> {
///     Limiter::const_new(policy)
/// }
///
/// static PINGS: Limiter<LeakyBucket> = create_limiter(LeakyBucket::new(Rate::per_second(1)));
/// ```
#[diagnostic::on_unimplemented(
    message = "a limiter with `{Self}` cannot be built at compile time",
    note = "use `static LIMITER: LazyLock<Limiter<_>> = LazyLock::new(|| Limiter::new(policy))`"
)]
pub trait ConstPolicy:
    Policy + SinglePolicy<Algorithm = Gcra> + PolicyLayout<Members = (MemberStore<Self>,)>
{
}

/// A policy that [`Limiter::set_policy`](crate::Limiter::set_policy) can change, which every
/// policy is.
///
/// ```
/// use atomic_limiter::{AdjustablePolicy, Limiter};
///
/// fn change_all<P: AdjustablePolicy>(limiters: &[Limiter<P>], policy: P) {
///     limiters.iter().for_each(|limiter| limiter.set_policy(policy));
/// }
/// ```
#[cfg(feature = "std")]
pub trait AdjustablePolicy: Policy {}

#[cfg(feature = "std")]
impl<P: Policy> AdjustablePolicy for P {}

#[cfg(any(feature = "redis", all(feature = "serde", feature = "std")))]
pub fn list_members<P: Policy>(policy: P) -> impl Iterator<Item = AnyPolicy> {
    (0..P::COUNT).map(move |index| AnyPolicy(policy.get_member_algorithm(index)))
}

/// Makes a policy of a tuple struct that holds an algorithm.
macro_rules! implement_policy {
    ($policy:ty: $algorithm:ty) => {
        impl $crate::policy::Policy for $policy {}

        impl $crate::store::SinglePolicy for $policy {
            type Algorithm = $algorithm;

            #[inline(always)]
            fn get_algorithm(&self) -> &$algorithm {
                &self.0
            }

            fn from_algorithm(algorithm: $crate::algorithm::any::AnyAlgorithm) -> Option<Self> {
                $crate::policy::AnyPolicy(algorithm).downcast_policy()
            }

            #[inline(always)]
            fn bind_member(self, get_wall_clock: impl FnOnce() -> $crate::clock::WallClock) -> Self {
                Self($crate::algorithm::Algorithm::bind_clock(self.0, get_wall_clock))
            }

            #[cfg(feature = "std")]
            #[inline(always)]
            fn with_cache<T>(
                operation: impl FnOnce(&$crate::store::ThreadCache<$crate::store::Generation<Self>>) -> T,
            ) -> Option<T> {
                use $crate::store::{Generation, ThreadCache};
                $crate::sync::thread_local!(static CACHE: ThreadCache<Generation<$policy>> = const { ThreadCache::new() });
                CACHE.try_with(operation).ok()
            }
        }
    };
}
use implement_policy;

macro_rules! implement_for_tuples {
    ($(($($P:ident),+)),+) => {$(
        impl<$($P: Policy + SinglePolicy),+> Policy for ($($P,)+) {}
    )+};
}
implement_for_tuples!((A, B), (A, B, C), (A, B, C, D));
