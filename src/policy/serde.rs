//! Policies as tables of their settings, such as `{ rate = "100/s", burst = 20 }`.

use alloc::string::{String, ToString};
use core::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{LeakyBucket, SlidingWindow, SmoothBursty, SmoothWarmingUp, TokenBucket};
use crate::outcome::to_nanos;
use crate::rate::Rate;
use crate::rate::text::{get_excerpt, parse_duration, to_largest_unit};

fn format_duration(duration: Duration) -> String {
    let (amount, unit) = to_largest_unit(to_nanos(duration));
    if amount == 0 { "0".into() } else { format_args!("{amount}{unit}").to_string() }
}

fn read_duration(text: &str) -> Result<Duration, String> {
    let describe =
        |cause| format_args!("invalid time {:?}: {cause}", get_excerpt(text)).to_string();
    parse_duration(text).map(Duration::from_nanos).map_err(describe)
}

/// Puts the field's name before an error.
fn name_field<T, E: Error>(
    field: &str,
    result: Result<T, impl core::fmt::Display>,
) -> Result<T, E> {
    result.map_err(|error| E::custom(format_args!("field `{field}`: {error}")))
}

/// Implements both traits through a struct with these fields, besides `rate`.
macro_rules! implement_serde {
    ($policy:ident { $($field:ident: $type:ty = $value:expr),* }, |$this:ident, $rate:ident| $build:expr) => {
        const _: () = {
            $(fn $field<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<$type>, D::Error> {
                name_field(stringify!($field), Option::deserialize(deserializer))
            })*

            fn deserialize_rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Rate, D::Error> {
                name_field("rate", Rate::deserialize(deserializer))
            }

            $(#[allow(non_camel_case_types)]
            #[derive(Serialize)]
            #[serde(transparent)]
            struct $field { value: Option<$type> }

            impl<'de> Deserialize<'de> for $field {
                fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                    $field(deserializer).map(|value| Self { value })
                }
            })*

            #[derive(Serialize, Deserialize)]
            #[serde(deny_unknown_fields)]
            struct Settings {
                #[serde(deserialize_with = "deserialize_rate")]
                rate: Rate,
                $($field: $field,)*
            }

            impl Serialize for $policy {
                fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                    let $this = self;
                    Settings { rate: $this.get_rate(), $($field: $field { value: $value },)* }.serialize(serializer)
                }
            }

            impl<'de> Deserialize<'de> for $policy {
                fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                    let settings = Settings::deserialize(deserializer)?;
                    let $rate = settings.rate;
                    let ($($field,)*) = ($(settings.$field.value,)*);
                    $build
                }
            }
        };
    };
}

implement_serde!(TokenBucket { burst: u64 = Some(policy.get_burst()) }, |policy, rate| {
    name_field("burst", TokenBucket::new(rate).try_with_burst(burst.unwrap_or(rate.count)))
});

implement_serde!(SlidingWindow {}, |policy, rate| name_field("rate", SlidingWindow::try_new(rate)));

implement_serde!(LeakyBucket { queue: u64 = policy.get_queue() }, |policy, rate| {
    Ok(LeakyBucket::new(rate).with_queue(queue.unwrap_or(u64::MAX)))
});

implement_serde!(
    SmoothBursty { max_stored: String = Some(format_duration(policy.get_max_stored())) },
    |policy, rate| {
        let max_stored =
            name_field("max_stored", read_duration(max_stored.as_deref().unwrap_or("1s")))?;
        name_field("max_stored", SmoothBursty::new(rate).try_with_max_stored(max_stored))
    }
);

implement_serde!(
    SmoothWarmingUp {
        warm_up: String = Some(format_duration(policy.get_warm_up())),
        cold_factor: f64 = Some(policy.get_cold_factor())
    },
    |policy, rate| {
        let warm_up = name_field(
            "warm_up",
            read_duration(&warm_up.ok_or_else(|| Error::missing_field("warm_up"))?),
        )?;
        let policy = name_field("warm_up", SmoothWarmingUp::try_new(rate, warm_up))?;
        name_field("cold_factor", policy.try_with_cold_factor(cold_factor.unwrap_or(3.0)))
    }
);
