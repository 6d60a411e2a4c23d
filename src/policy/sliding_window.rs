use core::fmt;

use super::implement_policy;
use crate::algorithm::sliding_log::{MAX_COUNT, SlidingLog};
use crate::error::{Checked, ConfigError, unwrap_checked};
use crate::rate::Rate;

/// Never grants more than the rate's count in any span of its period.
///
/// It remembers its grants in a circular pool of timestamps, with one entry for each tick in which it
/// granted anything, whatever the cost. Timestamps are rounded up to that tick: 200 ns or less for counts
/// up to 1,000 and periods up to a year, a divisor of a millisecond up to 4,194,304, and at most a
/// thousandth of the period above that.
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
/// assert!(SlidingWindow::try_new(Rate::per_day(2_000_000_000_000)).is_err());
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
    /// If the count is over 2⁴⁰, which is about 1.1 × 10¹².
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
                "the count is over a sliding window's limit of 1,099,511,627,776; a token bucket has none",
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
