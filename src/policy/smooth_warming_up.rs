use core::{fmt, time::Duration};

use super::implement_policy;
use crate::algorithm::warm_up::WarmUp;
use crate::error::{Checked, ConfigError, unwrap_checked};
use crate::outcome::to_nanos;
use crate::rate::{Rate, YEAR};

/// Guava's `RateLimiter.create(rate, warmupPeriod)`: it starts cold, and speeds up under load.
///
/// Over the warm-up period the interval falls from `cold factor × stable` to stable, and idleness
/// cools it again. The next caller pays, as with [`SmoothBursty`](crate::SmoothBursty).
///
/// Unlike in Guava, the short gap between a refusal and the next request is not idleness, so
/// callers of `try_acquire` warm it up too.
///
/// ```
/// use atomic_limiter::{Limiter, ManualClock, Rate, SmoothWarmingUp};
/// use std::time::Duration;
///
/// let policy = SmoothWarmingUp::new(Rate::per_second(2), Duration::from_secs(4));
/// let limiter = Limiter::with_clock(policy, ManualClock::new());
/// let due = || limiter.reserve(1, Duration::MAX).unwrap().delay().as_millis();
/// assert_eq!([due(), due(), due(), due(), due(), due()], [0, 1_375, 2_500, 3_375, 4_000, 4_500]);
/// ```
///
/// ```
/// use atomic_limiter::{Rate, SmoothWarmingUp};
///
/// let policy = SmoothWarmingUp::try_new(Rate::per_second(2), std::time::Duration::from_secs(4))?;
/// assert_eq!(policy.try_with_cold_factor(10.0)?.get_rate().count(), 2);
/// # Ok::<(), atomic_limiter::ConfigError>(())
/// ```
#[derive(Clone, Copy, PartialEq)]
pub struct SmoothWarmingUp(pub(super) WarmUp);

impl SmoothWarmingUp {
    /// A limiter with a cold factor of 3.
    ///
    /// # Panics
    /// Where [`try_new`](Self::try_new) returns an error.
    #[track_caller]
    pub const fn new(rate: Rate, warm_up: Duration) -> Self {
        unwrap_checked(Self::validate_parameters(rate, warm_up, 3.0))
    }

    /// A limiter with a cold factor of 3. [`SmoothWarmingUp`] has an example.
    ///
    /// # Errors
    /// If `warm_up` is longer than a year.
    pub fn try_new(rate: Rate, warm_up: Duration) -> Result<Self, ConfigError> {
        Self::validate_parameters(rate, warm_up, 3.0)
            .map_err(|cause| ConfigError::new(format_args!("warm-up of {warm_up:?}"), cause))
    }

    /// Sets how many times longer the interval is when cold.
    ///
    /// # Panics
    /// Where [`try_with_cold_factor`](Self::try_with_cold_factor) returns an error.
    #[must_use]
    #[track_caller]
    pub const fn with_cold_factor(self, factor: f64) -> Self {
        unwrap_checked(Self::validate_parameters(self.0.rate, self.get_warm_up(), factor))
    }

    /// Sets how many times longer the interval is when cold. [`SmoothWarmingUp`] has an example.
    ///
    /// # Errors
    /// If `factor` is not between 1 and 1,000,000.
    pub fn try_with_cold_factor(self, factor: f64) -> Result<Self, ConfigError> {
        Self::validate_parameters(self.0.rate, self.get_warm_up(), factor)
            .map_err(|cause| ConfigError::new(format_args!("cold factor of {factor}"), cause))
    }

    /// The rate that the policy was built with. [`SmoothWarmingUp`] has an example.
    pub const fn get_rate(&self) -> Rate {
        self.0.rate
    }

    pub(super) const fn get_warm_up(&self) -> Duration {
        Duration::from_nanos(self.0.max_warmth)
    }

    pub(super) const fn get_cold_factor(&self) -> f64 {
        self.0.cold_factor
    }

    const fn validate_parameters(rate: Rate, warm_up: Duration, cold_factor: f64) -> Checked<Self> {
        if to_nanos(warm_up) > YEAR {
            Err("the warm-up period is longer than the limit of a year")
        } else if cold_factor >= 1.0 && cold_factor <= 1e6 {
            Ok(Self(WarmUp::new(rate, to_nanos(warm_up), cold_factor)))
        } else {
            Err("the cold factor must be between 1 and 1,000,000")
        }
    }
}

implement_policy!(SmoothWarmingUp: WarmUp);

impl fmt::Debug for SmoothWarmingUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SmoothWarmingUp")
            .field("rate", &self.get_rate())
            .field("warm_up", &self.get_warm_up())
            .field("cold_factor", &self.get_cold_factor())
            .finish()
    }
}
