use core::fmt;

use super::{ConstPolicy, implement_policy};
use crate::algorithm::gcra::{BucketKind, Gcra};
use crate::error::{ConfigError, unwrap_checked};
use crate::rate::Rate;

/// Earns permits at a steady rate and stores up to a burst of them. It starts full.
///
/// In any span `t` it grants at most `burst + rate × t`. So "6 a second" can pass 11 in the first
/// second: use [`SlidingWindow`](crate::SlidingWindow) where that is too many.
///
/// ```
/// use atomic_limiter::{Limiter, Rate, TokenBucket};
///
/// let limiter = Limiter::new(TokenBucket::new(Rate::per_minute(100)).with_burst(20));
/// assert!(limiter.try_acquire_n(20).is_ok());
/// assert!(limiter.try_acquire_n(20).is_err());
/// let policy = limiter.get_policy();
/// assert_eq!((policy.get_rate().count(), policy.get_burst()), (100, 20));
/// assert!(policy.try_with_burst(0).is_err());
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TokenBucket(pub(super) Gcra);

impl TokenBucket {
    /// A bucket whose burst is the rate's count. [`TokenBucket`] has an example.
    #[inline]
    pub const fn new(rate: Rate) -> Self {
        Self(unwrap_checked(Gcra::new(rate, BucketKind::Token { burst: rate.count })))
    }

    /// Sets the most permits that can be stored, which is also the largest request.
    ///
    /// # Panics
    /// Where [`try_with_burst`](Self::try_with_burst) returns an error.
    #[must_use]
    #[track_caller]
    pub const fn with_burst(self, burst: u64) -> Self {
        Self(unwrap_checked(Gcra::new(self.0.rate, BucketKind::Token { burst })))
    }

    /// Sets the most permits that can be stored. [`TokenBucket`] has an example.
    ///
    /// # Errors
    /// If `burst` is 0, or too large to count. Any burst of up to 10<sup>18</sup> that refills
    /// within 100 million years is accepted.
    pub fn try_with_burst(self, burst: u64) -> Result<Self, ConfigError> {
        let checked = Gcra::new(self.0.rate, BucketKind::Token { burst });
        checked.map(Self).map_err(|cause| ConfigError::new(format_args!("burst of {burst}"), cause))
    }

    /// The rate that the policy was built with. [`TokenBucket`] has an example.
    pub const fn get_rate(&self) -> Rate {
        self.0.rate
    }

    /// The most permits that can be stored. [`TokenBucket`] has an example.
    pub fn get_burst(&self) -> u64 {
        self.0.get_max_permits()
    }
}

implement_policy!(TokenBucket: Gcra);

impl ConstPolicy for TokenBucket {}

impl fmt::Debug for TokenBucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenBucket")
            .field("rate", &self.get_rate())
            .field("burst", &self.get_burst())
            .finish()
    }
}
