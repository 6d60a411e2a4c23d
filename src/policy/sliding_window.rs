use core::fmt;

use super::implement_policy;
use crate::algorithm::sliding_log::{MAX_COUNT, SlidingLog};
use crate::error::{Checked, ConfigError, unwrap_checked};
use crate::rate::Rate;

/// Never grants more than the rate's count in any span of its period.
///
/// It remembers every permit in a circular pool of timestamps: 8 bytes a permit, allocated once.
/// Timestamps are rounded up to a tick that divides a millisecond: 200 ns or less for counts up
/// to 1,000 and periods up to a year, and 1 ms at 4,000,000.
///
/// ```
/// use atomic_limiter::{Limiter, ManualClock, Rate, SlidingWindow};
/// use std::time::Duration;
///
/// let clock = ManualClock::new();
/// let limiter = Limiter::with_clock(SlidingWindow::new(Rate::per_second(6)), clock.clone());
/// assert_eq!(limiter.try_acquire_up_to(50), 6);
/// clock.advance(Duration::from_millis(999));
/// assert_eq!(limiter.available(), 0);
/// clock.advance(Duration::from_millis(1));
/// assert_eq!(limiter.available(), 6);
/// assert_eq!(limiter.get_policy().get_rate().count(), 6);
/// assert!(SlidingWindow::try_new(Rate::per_day(5_000_000)).is_err());
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SlidingWindow(pub(super) SlidingLog);

impl SlidingWindow {
    /// A window of the rate's period that holds its count.
    ///
    /// # Panics
    /// Where [`try_new`](Self::try_new) returns an error.
    #[track_caller]
    pub const fn new(rate: Rate) -> Self {
        unwrap_checked(Self::validate_parameters(rate))
    }

    /// A window of the rate's period that holds its count. [`SlidingWindow`] has an example.
    ///
    /// # Errors
    /// If the count is over 4,194,304, which takes 32 MiB.
    pub fn try_new(rate: Rate) -> Result<Self, ConfigError> {
        Self::validate_parameters(rate)
            .map_err(|cause| ConfigError::new(format_args!("sliding window of {rate}"), cause))
    }

    /// The rate that the policy was built with. [`SlidingWindow`] has an example.
    pub const fn get_rate(&self) -> Rate {
        self.0.rate
    }

    const fn validate_parameters(rate: Rate) -> Checked<Self> {
        if rate.count > MAX_COUNT {
            return Err(
                "the count is over a sliding window's limit of 4,194,304; a token bucket has none",
            );
        }
        Ok(Self(SlidingLog { rate }))
    }
}

implement_policy!(SlidingWindow: SlidingLog);

impl fmt::Debug for SlidingWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlidingWindow").field("rate", &self.get_rate()).finish()
    }
}
