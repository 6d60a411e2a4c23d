use core::{fmt, time::Duration};

use super::implement_policy;
use crate::algorithm::gcra::{BucketKind, Gcra};
use crate::error::{Checked, ConfigError, unwrap_checked};
use crate::outcome::to_nanos;
use crate::rate::{Rate, YEAR};

/// Guava's `RateLimiter.create(rate)`: it starts empty, stores up to one second of permits, and
/// lets the next caller pay.
///
/// A request passes once the earlier ones are paid off, whatever its own size.
///
/// ```
/// use atomic_limiter::{Limiter, ManualClock, Rate, SmoothBursty};
/// use std::time::Duration;
///
/// let limiter = Limiter::with_clock(SmoothBursty::new(Rate::per_second(5)), ManualClock::new());
/// assert!(limiter.try_acquire_n(100).is_ok());
/// assert_eq!(limiter.try_acquire().unwrap_err().retry_after(), Some(Duration::from_secs(20)));
/// ```
///
/// ```
/// use atomic_limiter::{Rate, SmoothBursty};
///
/// let policy = SmoothBursty::new(Rate::per_second(5)).try_with_max_stored(std::time::Duration::from_secs(10))?;
/// assert_eq!(policy.get_rate().count(), 5);
/// # Ok::<(), atomic_limiter::ConfigError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SmoothBursty(pub(super) Gcra);

impl SmoothBursty {
    /// A limiter that stores up to one second of permits. [`SmoothBursty`] has an example.
    pub const fn new(rate: Rate) -> Self {
        unwrap_checked(Self::validate_parameters(rate, Duration::from_secs(1)))
    }

    /// Sets how much idle time is stored as permits: Guava's `maxBurstSeconds`.
    ///
    /// # Panics
    /// Where [`try_with_max_stored`](Self::try_with_max_stored) returns an error.
    #[must_use]
    #[track_caller]
    pub const fn with_max_stored(self, idle_time: Duration) -> Self {
        unwrap_checked(Self::validate_parameters(self.0.rate, idle_time))
    }

    /// Sets how much idle time is stored as permits. [`SmoothBursty`] has an example.
    ///
    /// # Errors
    /// If that is more than a year.
    pub fn try_with_max_stored(self, idle_time: Duration) -> Result<Self, ConfigError> {
        Self::validate_parameters(self.0.rate, idle_time)
            .map_err(|cause| ConfigError::new(format_args!("stored time of {idle_time:?}"), cause))
    }

    /// The rate that the policy was built with. [`SmoothBursty`] has an example.
    pub const fn get_rate(&self) -> Rate {
        self.0.rate
    }

    pub(super) fn get_max_stored(&self) -> Duration {
        let BucketKind::Bursty { max_stored } = self.0.kind else { return Duration::ZERO };
        Duration::from_nanos(max_stored)
    }

    const fn validate_parameters(rate: Rate, max_stored: Duration) -> Checked<Self> {
        match to_nanos(max_stored) {
            max_stored @ ..=YEAR => {
                Ok(Self(unwrap_checked(Gcra::new(rate, BucketKind::Bursty { max_stored }))))
            }
            _ => Err("the stored time is longer than the limit of a year"),
        }
    }
}

implement_policy!(SmoothBursty: Gcra);

impl fmt::Debug for SmoothBursty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SmoothBursty")
            .field("rate", &self.get_rate())
            .field("max_stored", &self.get_max_stored())
            .finish()
    }
}
