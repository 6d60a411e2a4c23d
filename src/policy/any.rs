use core::fmt;

use super::{
    FixedWindow, LeakyBucket, SlidingWindow, SmoothBursty, SmoothWarmingUp, TokenBucket,
    implement_policy,
};
use crate::algorithm::any::AnyAlgorithm;
use crate::algorithm::gcra::BucketKind;
use crate::rate::Rate;

/// Any one policy, chosen at run time. It is made with `From`, or read with serde from a table
/// whose `policy` names the kind.
///
/// `set_policy` can change its kind. The limit then keeps the permits that it has left, up to the
/// new limit, and earns the rest at the new rate. Grants from before are not refunded.
///
/// ```
/// use atomic_limiter::{AnyPolicy, Limiter, ManualClock, Rate, SlidingWindow, TokenBucket};
///
/// let rate = Rate::per_hour(10);
/// let limiter = Limiter::with_clock(AnyPolicy::from(TokenBucket::new(rate)), ManualClock::new());
/// limiter.try_acquire_n(7)?;
/// limiter.set_policy(SlidingWindow::new(rate).into());
/// assert_eq!((limiter.available(), limiter.get_policy().get_rate()), (3, rate));
/// # Ok::<(), atomic_limiter::Denied>(())
/// ```
#[derive(Clone, Copy, PartialEq)]
pub struct AnyPolicy(pub(crate) AnyAlgorithm);

/// An [`AnyPolicy`] by its own type.
pub(super) enum TypedPolicy {
    TokenBucket(TokenBucket),
    SlidingWindow(SlidingWindow),
    FixedWindow(FixedWindow),
    LeakyBucket(LeakyBucket),
    SmoothBursty(SmoothBursty),
    SmoothWarmingUp(SmoothWarmingUp),
}

impl AnyPolicy {
    /// The rate that the policy was built with.
    pub const fn get_rate(&self) -> Rate {
        self.0.get_rate()
    }

    pub(super) fn to_typed(self) -> TypedPolicy {
        match self.0 {
            AnyAlgorithm::Gcra(gcra) => match gcra.kind {
                BucketKind::Token { .. } => TypedPolicy::TokenBucket(TokenBucket(gcra)),
                BucketKind::Leaky { .. } => TypedPolicy::LeakyBucket(LeakyBucket(gcra)),
                BucketKind::Bursty { .. } => TypedPolicy::SmoothBursty(SmoothBursty(gcra)),
            },
            AnyAlgorithm::SlidingLog(log) => TypedPolicy::SlidingWindow(SlidingWindow(log)),
            AnyAlgorithm::FixedWindow(counter) => TypedPolicy::FixedWindow(FixedWindow(counter)),
            AnyAlgorithm::WarmUp(warm_up) => TypedPolicy::SmoothWarmingUp(SmoothWarmingUp(warm_up)),
        }
    }
}

implement_policy!(AnyPolicy: AnyAlgorithm);

macro_rules! implement_conversions {
    ($($policy:ident),+) => {
        $(impl From<$policy> for AnyPolicy {
            fn from(policy: $policy) -> Self {
                Self(policy.0.into())
            }
        })+

        impl AnyPolicy {
            /// The policy as its own type, or as an `AnyPolicy`.
            pub(super) fn downcast_policy<T: Copy + 'static>(self) -> Option<T> {
                let downcast = |policy: &dyn core::any::Any| policy.downcast_ref().copied();
                downcast(&self).or(match self.to_typed() {
                    $(TypedPolicy::$policy(policy) => downcast(&policy),)+
                })
            }
        }

        impl fmt::Debug for AnyPolicy {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.to_typed() {
                    $(TypedPolicy::$policy(policy) => policy.fmt(f),)+
                }
            }
        }
    };
}
implement_conversions!(
    TokenBucket,
    SlidingWindow,
    FixedWindow,
    LeakyBucket,
    SmoothBursty,
    SmoothWarmingUp
);
