//! A count of permits per period.

pub(crate) mod text;

use core::{fmt, str::FromStr, time::Duration};

use crate::error::{Checked, ConfigError, unwrap_checked};
use crate::outcome::to_nanos;

pub(crate) const SECOND: u64 = 1_000_000_000;
pub(crate) const DAY: u64 = 86_400 * SECOND;
pub(crate) const YEAR: u64 = 365 * DAY;

/// A count of permits per period, such as 100 a second.
///
/// The period is part of the meaning: `60/min` allows a burst of 60 by default, and `1/s` a burst
/// of one. A rate is at most 10<sup>10</sup> a second, and its period at most 10 years.
///
/// ```
/// use atomic_limiter::Rate;
/// use std::time::Duration;
///
/// assert_eq!("100/s".parse(), Ok(Rate::per_second(100)));
/// assert_eq!("6000 per Minute".parse(), Ok(Rate::per_minute(6000)));
/// assert_eq!("10 MiB/s".parse(), Ok(Rate::per_second(10 << 20)));
/// assert_eq!("0.5/s".parse(), Ok(Rate::new(1, Duration::from_secs(2))));
/// assert_eq!(Rate::new(5, Duration::from_secs(600)).to_string(), "5/10m");
/// assert_eq!((Rate::per_hour(5).count(), Rate::per_day(5).period().as_secs()), (5, 86_400));
/// assert!(Rate::try_new(0, Duration::from_secs(1)).is_err());
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rate {
    pub(crate) count: u64,
    /// In nanoseconds.
    pub(crate) period: u64,
}

impl Rate {
    /// `count` permits per `period`.
    ///
    /// # Panics
    /// Where [`try_new`](Self::try_new) returns an error.
    #[track_caller]
    pub const fn new(count: u64, period: Duration) -> Self {
        unwrap_checked(Self::validate_parameters(count, to_nanos(period)))
    }

    /// `count` permits per `period`. [`Rate`] has an example.
    ///
    /// # Errors
    /// If either is 0, the period is over 10 years, or the rate is over 10<sup>10</sup> a second.
    pub fn try_new(count: u64, period: Duration) -> Result<Self, ConfigError> {
        Self::validate_parameters(count, to_nanos(period)).map_err(|cause| {
            ConfigError::new(format_args!("rate of {count} per {period:?}"), cause)
        })
    }

    /// `count` permits a second. Panics as [`new`](Self::new) does.
    #[track_caller]
    pub const fn per_second(count: u64) -> Self {
        Self::new(count, Duration::from_secs(1))
    }

    /// `count` permits a minute. Panics as [`new`](Self::new) does.
    #[track_caller]
    pub const fn per_minute(count: u64) -> Self {
        Self::new(count, Duration::from_secs(60))
    }

    /// `count` permits an hour. Panics as [`new`](Self::new) does.
    #[track_caller]
    pub const fn per_hour(count: u64) -> Self {
        Self::new(count, Duration::from_secs(3_600))
    }

    /// `count` permits in 24 hours. Panics as [`new`](Self::new) does.
    #[track_caller]
    pub const fn per_day(count: u64) -> Self {
        Self::new(count, Duration::from_secs(86_400))
    }

    /// The permits in one period. [`Rate`] has an example.
    pub const fn count(&self) -> u64 {
        self.count
    }

    /// The time in which [`count`](Self::count) permits are earned.
    pub const fn period(&self) -> Duration {
        Duration::from_nanos(self.period)
    }

    const fn validate_parameters(count: u64, period: u64) -> Checked<Self> {
        if count == 0 {
            Err("the count is 0, and must be at least 1")
        } else if period == 0 {
            Err("the period is 0, and must be at least 1 ns")
        } else if period > 10 * YEAR + 3 * 86_400 * SECOND {
            Err("the period is longer than the limit of 10 years")
        } else if count > period * 10 {
            Err("the count makes the rate faster than the limit of 10,000,000,000 a second")
        } else if count > 500_000_000_000_000_000 {
            Err("the count is over the limit of 5e17")
        } else {
            Ok(Self { count, period })
        }
    }
}

pub(crate) const fn compute_gcd(mut a: u128, mut b: u128) -> u128 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}

impl FromStr for Rate {
    type Err = ConfigError;

    fn from_str(input: &str) -> Result<Self, ConfigError> {
        text::parse_rate(input)
            .and_then(|(count, period)| Self::validate_parameters(count, period))
            .map_err(|cause| {
                ConfigError::new(
                    format_args!("rate {:?}", text::get_excerpt(input)),
                    format_args!("{cause}; a rate looks like \"100/s\" or \"5/10m\""),
                )
            })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match text::to_largest_unit(self.period) {
            (1, unit) => write!(f, "{}/{unit}", self.count),
            (amount, unit) => write!(f, "{}/{amount}{unit}", self.count),
        }
    }
}

impl fmt::Debug for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rate({self})")
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Rate {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Rate {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = alloc::string::String::deserialize(deserializer)?;
        text.parse().map_err(serde::de::Error::custom)
    }
}
