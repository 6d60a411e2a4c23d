//! A rule's rates, each as text or as a table with a policy of its own.

use super::setting::{NUMBER, RuleError, Setting};
use crate::http::settings::rule::Rates;
use crate::policy::quota::QuotaRate;
use crate::policy::{AnyPolicy, LeakyBucket, SlidingWindow, SmoothBursty, TokenBucket};
use crate::rate::text::{get_excerpt, normalize_choice};

const RATE_FIELDS: [&str; 4] = ["rate", "policy", "time_zone", "burst"];

/// What a rule sets for all of its rates, or a table for one.
#[derive(Clone, Default)]
pub struct RateSettings {
    pub policy: Option<String>,
    pub time_zone: Option<String>,
    pub burst: Option<u64>,
}

pub type ConfiguredRate = (QuotaRate, RateSettings);

impl RateSettings {
    pub fn read_settings(
        policy: &Setting,
        time_zone: &Setting,
        burst: &Setting,
    ) -> Result<Self, RuleError> {
        Ok(Self {
            policy: policy.to_text("policy")?,
            time_zone: time_zone.to_text("time_zone")?,
            burst: burst.parse_value("burst", NUMBER)?,
        })
    }

    /// What a rate leaves out is that of the rate in `replaced` with its period, or else the rule's.
    pub fn read_rates(
        &self,
        rates: &Setting,
        replaced: &[ConfiguredRate],
    ) -> Result<Vec<ConfiguredRate>, RuleError> {
        if self.burst.is_some() && rates.as_list().len() > 1 {
            Err(
                "burst does not say which of the rates it is for; write that one as { rate = \"100/s\", burst = 20 }",
            )?;
        }
        let read_item = |item| {
            let (rate, own) = read_rate(item)?;
            let get_period = |rate: QuotaRate| rate.to_rate().ok().map(|rate| rate.period);
            let same_period =
                replaced.iter().find(|(other, _)| get_period(*other) == get_period(rate));
            let inherited = same_period.map_or(self, |(_, settings)| settings);
            // A policy for all of a rule's rates is not meant for the one that only a fixed window can hold.
            let is_month_among_others =
                get_period(rate).is_none() && rates.as_list().len() + replaced.len() > 1;
            let policy =
                own.policy.or_else(|| inherited.policy.clone().filter(|_| !is_month_among_others));
            if own.burst.and(self.burst).is_some() {
                Err("burst is set both in the rule and in its rate")?;
            }
            let is_fixed = normalize_choice(policy.as_deref().unwrap_or(rate.get_default_policy()))
                == "fixedwindow";
            let time_zone = inherited
                .time_zone
                .as_ref()
                .or(self.time_zone.as_ref())
                .or_else(|| replaced.iter().find_map(|(_, settings)| settings.time_zone.as_ref()))
                .filter(|_| is_fixed && rate.has_calendar_unit());
            Ok((
                rate,
                Self {
                    policy,
                    time_zone: own.time_zone.or(time_zone.cloned()),
                    burst: own.burst.or(self.burst),
                },
            ))
        };
        rates.as_list().iter().map(read_item).collect()
    }
}

fn read_rate(item: &Setting) -> Result<ConfiguredRate, RuleError> {
    let (text, settings) = match item {
        Setting::Table(fields) => {
            if let Some(field) = fields.keys().find(|field| !RATE_FIELDS.contains(&field.as_str()))
            {
                Err(format!(
                    "a rate has the unknown field {:?}; it can have {}, and a key with dots in it needs quotes",
                    get_excerpt(field),
                    RATE_FIELDS.join(", ")
                ))?;
            }
            let [rate, policy, time_zone, burst] =
                RATE_FIELDS.map(|field| fields.get(field).unwrap_or(&Setting::Missing));
            (rate, RateSettings::read_settings(policy, time_zone, burst)?)
        }
        text => (text, RateSettings::default()),
    };
    let text = text.to_text("rate")?.ok_or("rate is missing; a rate looks like \"100/s\"")?;
    Ok((QuotaRate::parse_text(&text)?, settings))
}

pub fn create_policy(rates: &[ConfiguredRate]) -> Result<Rates, RuleError> {
    rates.iter().map(create_member).collect::<Result<_, _>>().map(Rates::Policies)
}

/// Whether it is one rate whose count is 0, with or without a period.
pub fn is_zero_rate(rates: &Setting) -> bool {
    let [rate] = rates.as_list() else { return false };
    let Ok(Some(text)) = rate.to_text("rate") else { return false };
    let period = text.trim().trim_start_matches('0');
    period.len() < text.trim().len()
        && (period.is_empty()
            || period.starts_with(['/', ' '])
                && QuotaRate::parse_text(&format!("1{period}")).is_ok())
}

fn create_member(
    (rate, RateSettings { policy, time_zone, burst }): &ConfiguredRate,
) -> Result<AnyPolicy, RuleError> {
    let kind = get_excerpt(policy.as_deref().unwrap_or(rate.get_default_policy()));
    let choice = normalize_choice(kind);
    let policy = match choice.as_str() {
        "tokenbucket" => {
            let rate = rate.to_rate()?;
            TokenBucket::new(rate).try_with_burst(burst.unwrap_or(rate.count))?.into()
        }
        "slidingwindow" => SlidingWindow::try_new(rate.to_rate()?)?.into(),
        "fixedwindow" => rate.to_fixed_window(time_zone.as_deref())?.into(),
        "leakybucket" => LeakyBucket::new(rate.to_rate()?).into(),
        "smoothbursty" => SmoothBursty::new(rate.to_rate()?).into(),
        _ => Err(format!(
            "the policy {kind:?} is none of token-bucket, sliding-window, fixed-window, leaky-bucket and smooth-bursty"
        ))?,
    };
    if burst.is_some() && choice != "tokenbucket" {
        Err(format!("a {kind} has no burst; only a token-bucket has"))?;
    }
    if time_zone.is_some() && choice != "fixedwindow" {
        Err(format!("a {kind} has no time_zone; only a fixed-window has"))?;
    }
    Ok(policy)
}
