use core::fmt;

use super::{ConstPolicy, implement_policy};
use crate::algorithm::gcra::{BucketKind, Gcra};
use crate::error::unwrap_checked;
use crate::rate::Rate;

/// Spaces requests evenly, with no burst.
///
/// A request leaves when the outlet is free, whatever its size, and keeps the outlet busy for one
/// interval per permit.
///
/// ```
/// use atomic_limiter::{LeakyBucket, Limiter, ManualClock, Rate};
/// use std::time::Duration;
///
/// let policy = LeakyBucket::new(Rate::per_second(10)).with_queue(2);
/// assert_eq!(policy.get_rate().count(), 10);
/// let limiter = Limiter::with_clock(policy, ManualClock::new());
/// let wait = || limiter.reserve(1, Duration::MAX).ok().map(|grant| grant.delay().as_millis());
/// assert_eq!([wait(), wait(), wait(), wait()], [Some(0), Some(100), Some(200), None]);
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LeakyBucket(pub(super) Gcra);

impl LeakyBucket {
    /// A bucket whose queue has no bound. [`LeakyBucket`] has an example.
    pub const fn new(rate: Rate) -> Self {
        Self(unwrap_checked(Gcra::new(rate, BucketKind::Leaky { queue_capacity: u64::MAX })))
    }

    /// Bounds the permits that wait in the queue. A request that would overflow it is refused.
    /// [`LeakyBucket`] has an example.
    ///
    /// Permits drain one per interval, so a weighted request that has left still counts with
    /// those of its intervals that have not begun.
    #[must_use]
    pub const fn with_queue(mut self, permits: u64) -> Self {
        self.0.kind = BucketKind::Leaky { queue_capacity: permits };
        self
    }

    /// The rate that the policy was built with. [`LeakyBucket`] has an example.
    pub const fn get_rate(&self) -> Rate {
        self.0.rate
    }

    pub(super) fn get_queue(&self) -> Option<u64> {
        self.0.get_queue_capacity()
    }
}

implement_policy!(LeakyBucket: Gcra);

impl ConstPolicy for LeakyBucket {}

impl fmt::Debug for LeakyBucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LeakyBucket")
            .field("rate", &self.get_rate())
            .field("queue", &self.get_queue())
            .finish()
    }
}
