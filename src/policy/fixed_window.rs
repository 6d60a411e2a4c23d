use core::fmt;

use super::implement_policy;
use crate::algorithm::fixed_window::WindowCounter;
#[cfg(feature = "calendar")]
use crate::algorithm::schedule::calendar::{Calendar, CalendarUnit};
use crate::error::{ConfigError, unwrap_checked};
use crate::rate::Rate;

/// Grants a count in each window of its period, and resets at the boundary: a quota.
///
/// Windows are aligned to the Unix epoch, so a day starts at midnight UTC. It passes twice its count
/// around a boundary: use [`SlidingWindow`](crate::SlidingWindow) where that is too many. A refund or
/// an overrun applies to its grant's window alone.
///
/// ```
/// use atomic_limiter::{FixedWindow, Limiter, ManualClock, Rate};
/// use std::time::{Duration, SystemTime};
///
/// let clock = ManualClock::with_system_time(SystemTime::UNIX_EPOCH + Duration::from_secs(45));
/// let limiter = Limiter::with_clock(FixedWindow::new(Rate::per_minute(100)), clock.clone());
/// limiter.try_acquire_n(100)?;
/// assert_eq!(limiter.try_acquire().unwrap_err().retry_after(), Some(Duration::from_secs(15)));
/// clock.advance(Duration::from_secs(15));
/// assert_eq!(limiter.available(), limiter.get_policy().get_rate().count());
/// # Ok::<(), atomic_limiter::Denied>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FixedWindow(pub(super) WindowCounter);

impl FixedWindow {
    /// Windows of the rate's period that each hold its count.
    ///
    /// # Panics
    /// Where [`try_new`](Self::try_new) returns an error.
    #[track_caller]
    pub const fn new(rate: Rate) -> Self {
        Self(unwrap_checked(WindowCounter::new(rate)))
    }

    /// Windows of the rate's period that each hold its count.
    ///
    /// # Errors
    /// If the rate is too fast. Any up to 500,000,000 a second is accepted.
    pub fn try_new(rate: Rate) -> Result<Self, ConfigError> {
        WindowCounter::new(rate)
            .map(Self)
            .map_err(|cause| ConfigError::new(format_args!("fixed window of {rate}"), cause))
    }

    /// The rate that the policy was built with. A month counts as 30 days.
    pub const fn get_rate(&self) -> Rate {
        self.0.rate
    }

    /// Whether the windows are calendar months, and the name of their time zone, if they have one.
    pub(super) fn describe_calendar(&self) -> (bool, Option<&'static str>) {
        #[cfg(feature = "calendar")]
        if let Some(calendar) = self.0.schedule.calendar {
            return (calendar.unit == CalendarUnit::Month, Some(calendar.get_zone_name()));
        }
        (false, None)
    }
}

#[cfg(feature = "calendar")]
impl FixedWindow {
    /// `count` permits in each calendar month, in UTC.
    ///
    /// # Panics
    /// Where [`try_per_month`](Self::try_per_month) returns an error.
    #[track_caller]
    pub fn per_month(count: u64) -> Self {
        Self::try_per_month(count).unwrap_or_else(|error| panic!("{error}"))
    }

    /// `count` permits in each calendar month, in UTC.
    ///
    /// # Errors
    /// If `count` is 0, or too large. Any up to 10¹⁵ is accepted.
    pub fn try_per_month(count: u64) -> Result<Self, ConfigError> {
        let rate = Rate::try_new(count, core::time::Duration::from_nanos(30 * crate::rate::DAY))?;
        Self::try_new(rate)?.set_calendar("UTC", CalendarUnit::Month)
    }

    /// Makes the windows the days, weeks or months of a time zone, by its IANA name. A week then
    /// starts on Monday. Each holds the whole count, however long it is.
    ///
    /// ```
    /// use atomic_limiter::{FixedWindow, Rate};
    ///
    /// let daily = FixedWindow::new(Rate::per_day(1_000)).with_time_zone("America/New_York");
    /// let monthly = FixedWindow::per_month(100_000).with_time_zone("europe/paris");
    /// assert_eq!(monthly.get_time_zone(), Some("Europe/Paris"));
    /// assert!(daily.try_with_time_zone("Mars/Olympus").is_err());
    /// ```
    ///
    /// # Panics
    /// Where [`try_with_time_zone`](Self::try_with_time_zone) returns an error.
    #[must_use]
    #[track_caller]
    pub fn with_time_zone(self, name: &str) -> Self {
        self.try_with_time_zone(name).unwrap_or_else(|error| panic!("{error}"))
    }

    /// As [`with_time_zone`](Self::with_time_zone).
    ///
    /// # Errors
    /// If there is no such zone, or the period is not one day, week or month.
    pub fn try_with_time_zone(self, name: &str) -> Result<Self, ConfigError> {
        let unit = match (self.0.schedule.calendar, self.get_rate().period) {
            (Some(calendar), _) => calendar.unit,
            (None, crate::rate::DAY) => CalendarUnit::Day,
            (None, period) if period == 7 * crate::rate::DAY => CalendarUnit::Week,
            (None, _) => {
                let value =
                    format_args!("time zone for a fixed window of {}", self.get_rate()).to_string();
                return Err(ConfigError::new(
                    value,
                    "the period must be one day, one week or one month",
                ));
            }
        };
        self.set_calendar(name, unit)
    }

    /// The name of the time zone, unless the windows are multiples of the period.
    pub fn get_time_zone(&self) -> Option<&'static str> {
        self.describe_calendar().1
    }

    fn set_calendar(mut self, zone_name: &str, unit: CalendarUnit) -> Result<Self, ConfigError> {
        self.0.schedule.calendar =
            Some(Calendar::open_calendar(zone_name, unit).ok_or_else(|| {
                ConfigError::new(
                    format_args!("time zone {:?}", crate::rate::text::get_excerpt(zone_name)),
                    "it is not in the IANA database; a name looks like \"America/New_York\"",
                )
            })?);
        Ok(self)
    }
}

implement_policy!(FixedWindow: WindowCounter);

impl fmt::Debug for FixedWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ((is_monthly, time_zone), mut fields) =
            (self.describe_calendar(), f.debug_struct("FixedWindow"));
        match is_monthly {
            true => fields.field("per_month", &self.get_rate().count),
            false => fields.field("rate", &self.get_rate()),
        };
        time_zone.inspect(|name| _ = fields.field("time_zone", name));
        fields.finish()
    }
}
