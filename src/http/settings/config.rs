//! The configuration file.

mod rates;
mod setting;

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer};

use self::rates::{RateSettings, create_policy, is_zero_rate};
use self::setting::{NUMBER, RuleError, Setting};
use super::builder::{Builder, RedisLocation, Settings};
use super::rule::{Key, Rates, Requirement, Rule};
use super::validation::describe_rule;
use crate::error::ConfigError;
use crate::http::response::fields::Headers;
use crate::rate::text::{get_excerpt, normalize_choice, parse_duration};

const RULE_FIELDS: &str = "path, exclude, rate, name, key, policy, time_zone, methods, burst, cost, max_wait, block_for, \
    max_concurrent, max_keys, dry_run, overrides, match, match_present, match_absent, match_headers, charge_statuses, \
    settle_cost and prefetch";

/// A rule set's settings, in any format that serde reads. The [module's page](crate::http) lists them.
///
/// ```
/// use atomic_limiter::http::{Config, RateLimitLayer};
///
/// let config: Config = toml::from_str("[[rule]]\npath = '/api/**'\nrate = '100/s'")?;
/// let layer = RateLimitLayer::from_config(config)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    trusted_proxies: Setting,
    forwarded_header: Option<String>,
    ipv6_prefix: Setting,
    exempt: Setting,
    headers: Option<String>,
    redis: Option<String>,
    redis_prefix: Setting,
    redis_timeout: Option<String>,
    redis_fallback: Option<String>,
    /// For editors.
    #[serde(rename = "$schema")]
    _schema: IgnoredAny,
    #[serde(alias = "rules", deserialize_with = "deserialize_rules")]
    rule: Vec<RuleConfig>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct RuleConfig {
    path: Setting,
    rate: Setting,
    name: Setting,
    key: Setting,
    policy: Setting,
    time_zone: Setting,
    methods: Setting,
    burst: Setting,
    cost: Setting,
    max_wait: Setting,
    max_keys: Setting,
    dry_run: Setting,
    overrides: Setting,
    match_headers: Setting,
    charge_statuses: Setting,
    settle_cost: Setting,
    prefetch: Setting,
    exclude: Setting,
    block_for: Setting,
    max_concurrent: Setting,
    #[serde(rename = "match")]
    matches: Setting,
    match_present: Setting,
    match_absent: Setting,
    #[serde(flatten)]
    unknown: BTreeMap<String, IgnoredAny>,
}

/// As `deny_unknown_fields`, but naming the rule.
fn deserialize_rules<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<RuleConfig>, D::Error> {
    let rules = Vec::<RuleConfig>::deserialize(deserializer)?;
    match rules
        .iter()
        .enumerate()
        .find_map(|(index, rule)| Some((index, rule, rule.unknown.keys().next()?)))
    {
        None => Ok(rules),
        Some((index, rule, field)) => Err(D::Error::custom(format!(
            "invalid {}: unknown field `{field}`; a rule has {RULE_FIELDS}, and the file's own settings go above the first rule",
            rule.describe_position(index),
        ))),
    }
}

fn read_duration(field: &str, text: &str) -> Result<u64, String> {
    parse_duration(text).map_err(|cause| {
        format!("{field} {:?}: {cause}; a time looks like \"500ms\"", get_excerpt(text))
    })
}

impl Config {
    /// A builder with these settings, to which closures, rules or a clock can be added.
    /// The [module's page](crate::http#plans) has an example.
    ///
    /// # Errors
    /// Naming the rule or setting, and the cause.
    pub fn into_builder(self) -> Result<Builder, ConfigError> {
        let headers = match self.headers.as_deref().map(normalize_choice).as_deref() {
            None => None,
            Some("ietf") => Some(Headers::Ietf),
            Some("xratelimit") => Some(Headers::XRateLimit),
            Some("none") => Some(Headers::None),
            Some(_) => {
                return Err(ConfigError::new(
                    "headers",
                    "it must be \"ietf\", \"x-ratelimit\" or \"none\"",
                ));
            }
        };
        let describe_error = |cause| ConfigError::new("setting", cause);
        // A template leaves the URL empty where there is no Redis.
        let is_blank = self.redis.as_ref().is_some_and(|url| url.trim().is_empty());
        let redis_location = RedisLocation {
            url: self.redis.clone().filter(|_| !is_blank),
            prefix: self
                .redis_prefix
                .to_text("redis_prefix")
                .map_err(describe_error)?
                .filter(|_| !is_blank),
        };
        let _redis_settings = self.read_redis_settings()?;
        #[cfg(not(feature = "redis"))]
        if redis_location != RedisLocation::default() {
            return Err(ConfigError::new(
                "redis setting",
                "turn on atomic-limiter's `redis` feature",
            ));
        }
        let read_list = |setting: &Setting, field| {
            setting.to_texts(field).map(Option::unwrap_or_default).map_err(describe_error)
        };
        let convert_rule = |(index, rule): (usize, &RuleConfig)| {
            rule.to_rule().map_err(|cause| ConfigError::new(rule.describe_position(index), cause))
        };
        let settings = Settings {
            rules: self.rule.iter().enumerate().map(convert_rule).collect::<Result<_, _>>()?,
            exempt: read_list(&self.exempt, "exempt")?,
            trusted_proxies: read_list(&self.trusted_proxies, "trusted_proxies")?,
            #[cfg(feature = "redis")]
            redis: redis_location
                .url
                .as_deref()
                .map(|url| create_server(url, _redis_settings))
                .transpose()?,
            forwarded_header: self.forwarded_header,
            ipv6_prefix: self
                .ipv6_prefix
                .parse_value("ipv6_prefix", "from 1 to 128")
                .map_err(describe_error)?,
            headers,
            redis_location,
        };
        Ok(Builder { file: Some(settings), ..Builder::default() })
    }

    /// The timeout in nanoseconds, and the fallback's position in `FALLBACKS`.
    fn read_redis_settings(&self) -> Result<(Option<u64>, usize), ConfigError> {
        let timeout =
            self.redis_timeout.as_deref().map(|text| read_duration("time", text)).transpose();
        let choice = self.redis_fallback.as_deref().map_or("inprocess".into(), normalize_choice);
        let cause = "it must be \"in-process\", \"grant-all\" or \"refuse-all\"";
        Ok((
            timeout.map_err(|cause| ConfigError::new("redis_timeout", cause))?,
            FALLBACKS
                .iter()
                .position(|name| *name == choice)
                .ok_or_else(|| ConfigError::new("redis_fallback", cause))?,
        ))
    }
}

const FALLBACKS: [&str; 3] = ["inprocess", "grantall", "refuseall"];

#[cfg(feature = "redis")]
fn create_server(
    url: &str,
    (timeout, fallback_index): (Option<u64>, usize),
) -> Result<crate::redis::Server, ConfigError> {
    use crate::redis::{Fallback, Server};

    let fallback = [Fallback::InProcess, Fallback::GrantAll, Fallback::RefuseAll][fallback_index];
    let server = Server::from_url(url)?.with_fallback(fallback);
    timeout
        .map(std::time::Duration::from_nanos)
        .into_iter()
        .try_fold(server, Server::try_with_timeout)
}

impl RuleConfig {
    fn describe_position(&self, index: usize) -> String {
        let get_first = |setting: &Setting| setting.to_texts("").ok().flatten()?.into_iter().next();
        describe_rule(
            index,
            &get_first(&self.name).or_else(|| get_first(&self.path)).unwrap_or_default(),
        )
    }

    fn to_rule(&self) -> Result<Rule, RuleError> {
        let common = RateSettings::read_settings(&self.policy, &self.time_zone, &self.burst)?;
        let is_closed = is_zero_rate(&self.rate);
        let rates = if is_closed { Vec::new() } else { common.read_rates(&self.rate, &[])? };
        let (policy, mut all_rates) =
            (if is_closed { Rates::Closed } else { create_policy(&rates)? }, rates.clone());
        let read_time = |setting: &Setting, field| {
            read_duration(field, setting.to_text(field)?.as_deref().unwrap_or("0"))
        };
        let mut rule = Rule {
            name: self.name.to_text("name")?,
            key: parse_key(self.key.to_texts("key")?)?,
            methods: self.methods.to_texts("methods")?,
            fixed_cost: self.cost.parse_value("cost", NUMBER)?.unwrap_or(1),
            max_wait: read_time(&self.max_wait, "max_wait")?,
            block_for: read_time(&self.block_for, "block_for")?,
            max_concurrent: self.max_concurrent.parse_value("max_concurrent", NUMBER)?,
            exclusions: self.exclude.to_texts("exclude")?.unwrap_or_default(),
            requirements: self.read_requirements()?,
            max_keys: self.max_keys.parse_value("max_keys", NUMBER)?,
            dry_run: self.dry_run.parse_value("dry_run", "true or false")?.unwrap_or(false),
            charge_statuses: self
                .charge_statuses
                .to_texts("charge_statuses")?
                .map(parse_statuses)
                .transpose()?,
            settles_cost: self
                .settle_cost
                .parse_value("settle_cost", "true or false")?
                .unwrap_or(false),
            prefetches: self.prefetch.parse_value("prefetch", "true or false")?.unwrap_or(false),
            ..Rule::from_rates(self.path.to_texts("path")?.unwrap_or_default(), policy)
        };
        for (key, setting) in self.overrides.iter_entries("overrides")? {
            let policy = match setting.as_list() {
                [] => Err("overrides: a list of rates is empty; write \"unlimited\" for no limit")?,
                [Setting::Text(text)] if normalize_choice(text) == "unlimited" => Rates::Unlimited,
                _ if is_zero_rate(setting) => Rates::Closed,
                _ => RateSettings { burst: None, ..common.clone() }
                    .read_rates(setting, &rates)
                    .inspect(|own_rates| all_rates.extend_from_slice(own_rates))
                    .and_then(|own_rates| create_policy(&own_rates))
                    .map_err(|cause| format!("overrides: {cause}, or \"unlimited\""))?,
            };
            rule.overrides.push((key.clone(), policy));
        }
        if common.time_zone.is_some()
            && all_rates.iter().all(|(_, settings)| settings.time_zone.is_none())
        {
            Err(
                "time_zone applies to none of the rates; it is for a fixed-window of a day, a week or a month",
            )?;
        }
        Ok(rule)
    }

    fn read_requirements(&self) -> Result<Vec<(String, Requirement)>, String> {
        let mut requirements = Vec::new();
        for (setting, name, prefix) in
            [(&self.matches, "match", ""), (&self.match_headers, "match_headers", "header:")]
        {
            for (field, values) in setting.iter_entries(name)? {
                let values = values
                    .to_texts(&format!("a value in {name}"))?
                    .filter(|values| !values.is_empty());
                let values = values
                    .ok_or_else(|| format!("{name}: {:?} has no value", get_excerpt(field)))?;
                requirements.extend(
                    values
                        .into_iter()
                        .map(|value| (format!("{prefix}{field}"), Requirement::Value(value))),
                );
            }
        }
        for (setting, name, requirement) in [
            (&self.match_present, "match_present", Requirement::Present),
            (&self.match_absent, "match_absent", Requirement::Absent),
        ] {
            let fields = setting.to_texts(name)?.unwrap_or_default();
            check_single_fields(&fields, name)?;
            requirements.extend(fields.into_iter().map(|field| (field, requirement.clone())));
        }
        Ok(requirements)
    }
}

/// A `+` is valid in a header's name, but no real one has it.
fn check_single_fields(fields: &[String], setting: &str) -> Result<(), String> {
    match fields.iter().find(|field| field.contains(['+', ','])) {
        Some(field) => Err(format!(
            "{setting}: {:?} is not one field; write several as a list, as in [\"header:a\", \"header:b\"]",
            get_excerpt(field)
        )),
        None => Ok(()),
    }
}

fn parse_key(fields: Option<Vec<String>>) -> Result<Key, String> {
    match fields.as_deref() {
        None => Ok(Key::global()),
        Some([name]) if normalize_choice(name) == "global" => Ok(Key::global()),
        Some(fields) => check_single_fields(fields, "key").map(|()| Key::fields(fields)),
    }
}

/// Statuses such as `401`, and classes such as `4xx`.
fn parse_statuses(texts: Vec<String>) -> Result<Vec<u16>, String> {
    let parse_range = |text: &String| {
        let range = match text.trim().to_lowercase().strip_suffix("xx") {
            Some(class) => class
                .parse::<u8>()
                .map(|class| u16::from(class) * 100..=u16::from(class) * 100 + 99),
            None => text.trim().parse().map(|status| status..=status),
        };
        range.map_err(|_| {
            format!(
                "charge_statuses: {:?} is not a status such as 401 or \"4xx\"",
                get_excerpt(text)
            )
        })
    };
    Ok(texts
        .iter()
        .map(parse_range)
        .collect::<Result<Vec<_>, _>>()?
        .into_iter()
        .flatten()
        .collect())
}

// By hand, because the Redis URL and the keys of overrides may be secrets.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules: Vec<_> = self
            .rule
            .iter()
            .enumerate()
            .map(|(index, rule)| rule.describe_position(index))
            .collect();
        f.debug_struct("Config").field("rule", &rules).finish_non_exhaustive()
    }
}
