//! Policies as tables of their settings, such as `{ rate = "100/s", burst = 20 }`.

use alloc::string::{String, ToString};
use core::time::Duration;

use serde::de::Error;
use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::any::TypedPolicy;
use super::quota::QuotaRate;
use super::{
    AnyPolicy, FixedWindow, LeakyBucket, SlidingWindow, SmoothBursty, SmoothWarmingUp, TokenBucket,
};
use crate::outcome::to_nanos;
use crate::rate::text::{get_excerpt, normalize_choice, parse_duration, to_largest_unit};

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

fn deserialize_rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<QuotaRate, D::Error> {
    name_field("rate", QuotaRate::deserialize(deserializer))
}

/// Declares a type for each optional field, whose errors name it, and a struct of them all.
macro_rules! declare_fields {
    ($($field:ident: $type:ty),*) => {
        #[allow(non_camel_case_types)]
        mod field {
            use super::*;

            $(#[derive(Default, Serialize)]
            #[serde(transparent)]
            pub struct $field(pub Option<$type>);

            impl<'de> Deserialize<'de> for $field {
                fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                    name_field(stringify!($field), Option::deserialize(deserializer)).map(Self)
                }
            })*
        }

        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct AnySettings {
            #[serde(deserialize_with = "deserialize_rate")]
            rate: QuotaRate,
            $($field: field::$field,)*
        }

        impl AnySettings {
            fn new(rate: QuotaRate) -> Self {
                Self { rate, $($field: Default::default(),)* }
            }

            fn iter_set_fields(&self) -> impl Iterator<Item = &'static str> {
                [$(self.$field.0.is_some().then_some(stringify!($field))),*].into_iter().flatten()
            }
        }

        impl Serialize for AnySettings {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                // A binary format may tell fields apart by position alone.
                let skips_unset = serializer.is_human_readable();
                let field_count = if skips_unset { self.iter_set_fields().count() } else { [$(stringify!($field)),*].len() };
                let mut table = serializer.serialize_struct("AnySettings", 1 + field_count)?;
                table.serialize_field("rate", &self.rate)?;
                $(if self.$field.0.is_some() || !skips_unset {
                    table.serialize_field(stringify!($field), &self.$field)?;
                })*
                table.end()
            }
        }
    };
}

declare_fields!(policy: String, burst: u64, queue: u64, max_stored: String, warm_up: String, cold_factor: f64, time_zone: String);

/// Implements both traits for each policy, through a struct with its fields besides `rate`, and
/// for `AnyPolicy`, whose `policy` field has the name.
macro_rules! implement_serde {
    ($($name:literal => $policy:ident { $($field:ident = $value:expr),* }, |$this:ident, $rate:ident| $build:expr;)*) => {
        $(const _: () = {
            #[derive(Serialize, Deserialize)]
            #[serde(deny_unknown_fields)]
            struct Settings {
                #[serde(deserialize_with = "deserialize_rate")]
                rate: QuotaRate,
                $($field: field::$field,)*
            }

            impl $policy {
                fn from_fields<E: Error>($rate: QuotaRate, $(field::$field($field): field::$field),*) -> Result<Self, E> {
                    $build
                }
            }

            impl Serialize for $policy {
                fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                    let $this = self;
                    Settings { rate: QuotaRate::from_policy((*self).into()), $($field: field::$field($value),)* }.serialize(serializer)
                }
            }

            impl<'de> Deserialize<'de> for $policy {
                fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                    let settings = Settings::deserialize(deserializer)?;
                    Self::from_fields(settings.rate, $(settings.$field),*)
                }
            }
        };)*

        impl Serialize for AnyPolicy {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let settings = match self.to_typed() {
                    $(TypedPolicy::$policy($this) => AnySettings {
                        policy: field::policy(Some($name.into())),
                        $($field: field::$field($value),)*
                        ..AnySettings::new(QuotaRate::from_policy(*self))
                    },)*
                };
                settings.serialize(serializer)
            }
        }

        impl<'de> Deserialize<'de> for AnyPolicy {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let mut settings = AnySettings::deserialize(deserializer)?;
                let name = settings.policy.0.take().unwrap_or_else(|| settings.rate.get_default_policy().into());
                $(if normalize_choice(&name) == normalize_choice($name) {
                    let own_fields: &[&str] = &[$(stringify!($field)),*];
                    if let Some(field) = settings.iter_set_fields().find(|field| !own_fields.contains(field)) {
                        return name_field(field, Err(concat!("a ", $name, " has no such setting")));
                    }
                    return $policy::from_fields(settings.rate, $(settings.$field),*).map(Self::from);
                })*
                let names = [$($name),*].join(", ");
                name_field("policy", Err(format_args!("{:?} is none of {names}", get_excerpt(&name))))
            }
        }
    };
}

implement_serde! {
    "token-bucket" => TokenBucket { burst = Some(policy.get_burst()) }, |policy, rate| {
        let rate = name_field("rate", rate.to_rate())?;
        name_field("burst", TokenBucket::new(rate).try_with_burst(burst.unwrap_or(rate.count)))
    };
    "sliding-window" => SlidingWindow {}, |_policy, rate| name_field("rate", rate.to_rate().and_then(SlidingWindow::try_new));
    "fixed-window" => FixedWindow { time_zone = policy.describe_calendar().1.map(String::from) }, |policy, rate| {
        name_field(if time_zone.is_some() { "time_zone" } else { "rate" }, rate.to_fixed_window(time_zone.as_deref()))
    };
    "leaky-bucket" => LeakyBucket { queue = policy.get_queue() }, |policy, rate| {
        Ok(LeakyBucket::new(name_field("rate", rate.to_rate())?).with_queue(queue.unwrap_or(u64::MAX)))
    };
    "smooth-bursty" => SmoothBursty { max_stored = Some(format_duration(policy.get_max_stored())) }, |policy, rate| {
        let rate = name_field("rate", rate.to_rate())?;
        let max_stored = name_field("max_stored", read_duration(max_stored.as_deref().unwrap_or("1s")))?;
        name_field("max_stored", SmoothBursty::new(rate).try_with_max_stored(max_stored))
    };
    "smooth-warming-up" => SmoothWarmingUp {
        warm_up = Some(format_duration(policy.get_warm_up())),
        cold_factor = Some(policy.get_cold_factor())
    }, |policy, rate| {
        let rate = name_field("rate", rate.to_rate())?;
        let warm_up = warm_up.ok_or_else(|| Error::missing_field("warm_up"))?;
        let warm_up = name_field("warm_up", read_duration(&warm_up))?;
        let policy = name_field("warm_up", SmoothWarmingUp::try_new(rate, warm_up))?;
        name_field("cold_factor", policy.try_with_cold_factor(cold_factor.unwrap_or(3.0)))
    };
}
