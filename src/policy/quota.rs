//! A policy's rate as text, which unlike a [`Rate`] can be a count per calendar month.

use alloc::string::String;
use core::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{AnyPolicy, FixedWindow, any::TypedPolicy};
use crate::error::ConfigError;
use crate::rate::text::{get_excerpt, parse_rate};
use crate::rate::{Rate, YEAR};

#[derive(Clone, Copy)]
pub enum QuotaRate {
    Periodic(Rate),
    Monthly(u64),
}

impl QuotaRate {
    pub fn from_policy(policy: AnyPolicy) -> Self {
        match policy.to_typed() {
            TypedPolicy::FixedWindow(fixed) if fixed.describe_calendar().0 => {
                Self::Monthly(fixed.get_rate().count)
            }
            _ => Self::Periodic(policy.get_rate()),
        }
    }

    pub fn parse_text(text: &str) -> Result<Self, ConfigError> {
        text.parse().map(Self::Periodic).or_else(|error| {
            let stem = text.trim_end().trim_end_matches(char::is_alphabetic);
            let unit = text.trim_end()[stem.len()..].to_lowercase();
            if !["mo", "month", "months"].contains(&&*unit) {
                return Err(error);
            }
            let cause = match parse_rate(&[stem, "y"].concat()) {
                Ok((count @ 1.., YEAR)) => return Ok(Self::Monthly(count)),
                Ok(_) => "months differ in length, so give days, as in 30d, or a whole count above 0 for one month",
                Err(cause) => cause,
            };
            Err(ConfigError::new(format_args!("rate {:?}", get_excerpt(text)), cause))
        })
    }

    /// The name of the policy for a rate that is given with none.
    pub fn get_default_policy(self) -> &'static str {
        if matches!(self, Self::Monthly(_)) { "fixed-window" } else { "token-bucket" }
    }

    /// Whether a fixed window of this rate can have a time zone.
    #[cfg(feature = "http")]
    pub fn has_calendar_unit(self) -> bool {
        !matches!(self, Self::Periodic(rate) if ![1, 7].map(|days| days * crate::rate::DAY).contains(&rate.period))
    }

    pub fn to_rate(self) -> Result<Rate, ConfigError> {
        match self {
            Self::Periodic(rate) => Ok(rate),
            Self::Monthly(_) => Err(ConfigError::new(
                format_args!("rate \"{self}\""),
                "months differ in length, so give days, as in 30d, or use a fixed-window",
            )),
        }
    }

    pub fn to_fixed_window(self, time_zone: Option<&str>) -> Result<FixedWindow, ConfigError> {
        match (self, time_zone) {
            (Self::Periodic(rate), None) => FixedWindow::try_new(rate),
            #[cfg(feature = "calendar")]
            (Self::Periodic(rate), Some(name)) => {
                FixedWindow::try_new(rate)?.try_with_time_zone(name)
            }
            #[cfg(feature = "calendar")]
            (Self::Monthly(count), name) => {
                FixedWindow::try_per_month(count)?.try_with_time_zone(name.unwrap_or("UTC"))
            }
            #[cfg(not(feature = "calendar"))]
            (_, name) => Err(ConfigError::new(
                format_args!("rate \"{self}\" in {:?}", get_excerpt(name.unwrap_or("UTC"))),
                "months and time zones need atomic-limiter's `calendar` feature",
            )),
        }
    }
}

impl fmt::Display for QuotaRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Periodic(rate) => rate.fmt(f),
            Self::Monthly(count) => write!(f, "{count}/month"),
        }
    }
}

impl Serialize for QuotaRate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for QuotaRate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse_text(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
