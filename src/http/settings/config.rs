//! The configuration file.

mod rates;
mod setting;

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer};

use self::rates::{RateSettings, create_policy};
use self::setting::{NUMBER, RuleError, Setting};
use super::builder::{Builder, Settings};
use super::rule::{Key, PolicyList, Rule};
use crate::error::ConfigError;
use crate::http::engine::compile::describe_rule;
use crate::http::response::fields::Headers;
use crate::rate::text::{get_excerpt, normalize_choice, parse_duration};

const RULE_FIELDS: &str = "path, rate, name, key, policy, time_zone, methods, burst, cost, max_wait, max_keys, dry_run, \
    overrides, match_headers, charge_statuses, settle_cost and prefetch";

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
    ipv6_prefix: Option<u8>,
    exempt: Setting,
    headers: Option<String>,
    redis: Option<String>,
    redis_prefix: Option<String>,
    redis_timeout: Option<String>,
    redis_fallback: Option<String>,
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
        #[cfg(not(feature = "redis"))]
        if self.redis.is_some() || self.redis_prefix.is_some() {
            return Err(ConfigError::new(
                "redis setting",
                "turn on atomic-limiter's `redis` feature",
            ));
        }
        let read_list = |setting: &Setting, field| {
            setting
                .to_texts(field)
                .map(Option::unwrap_or_default)
                .map_err(|cause| ConfigError::new("setting", cause))
        };
        let convert_rule = |(index, rule): (usize, &RuleConfig)| {
            rule.to_rule().map_err(|cause| ConfigError::new(rule.describe_position(index), cause))
        };
        let settings = Settings {
            rules: self.rule.iter().enumerate().map(convert_rule).collect::<Result<_, _>>()?,
            exempt: read_list(&self.exempt, "exempt")?,
            trusted_proxies: read_list(&self.trusted_proxies, "trusted_proxies")?,
            #[cfg(feature = "redis")]
            redis: self.create_server()?,
            forwarded_header: self.forwarded_header,
            ipv6_prefix: self.ipv6_prefix,
            headers,
            redis_location: super::builder::RedisLocation {
                url: self.redis,
                prefix: self.redis_prefix,
            },
        };
        Ok(Builder { file: Some(settings), ..Builder::default() })
    }

    #[cfg(feature = "redis")]
    fn create_server(&self) -> Result<Option<crate::redis::Server>, ConfigError> {
        use crate::redis::{Fallback, Server};

        let Some(url) = &self.redis else { return Ok(None) };
        let mut server = Server::from_url(url)?;
        if let Some(text) = &self.redis_timeout {
            let timeout = read_duration("time", text)
                .map_err(|cause| ConfigError::new("redis_timeout", cause))?;
            server = server.try_with_timeout(std::time::Duration::from_nanos(timeout))?;
        }
        let fallback = match self.redis_fallback.as_deref().map(normalize_choice).as_deref() {
            None | Some("inprocess") => Fallback::InProcess,
            Some("grantall") => Fallback::GrantAll,
            Some("refuseall") => Fallback::RefuseAll,
            Some(_) => {
                return Err(ConfigError::new(
                    "redis_fallback",
                    "it must be \"in-process\", \"grant-all\" or \"refuse-all\"",
                ));
            }
        };
        Ok(Some(server.with_fallback(fallback)))
    }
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
        let rates = common.read_rates(&self.rate, &[])?;
        let (policy, mut all_rates) = (create_policy(&rates)?, rates.clone());
        let mut rule = Rule {
            name: self.name.to_text("name")?,
            key: parse_key(self.key.to_text("key")?.as_deref().unwrap_or("global"))?,
            methods: self.methods.to_texts("methods")?,
            fixed_cost: self.cost.parse_value("cost", NUMBER)?.unwrap_or(1),
            max_wait: read_duration(
                "max_wait",
                self.max_wait.to_text("max_wait")?.as_deref().unwrap_or("0"),
            )?,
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
            ..Rule::from_members(self.path.to_texts("path")?.unwrap_or_default(), policy)
        };
        for (key, setting) in self.overrides.iter_entries("overrides")? {
            let policy = match setting.as_list() {
                [] => Err("overrides: a list of rates is empty; write \"unlimited\" for no limit")?,
                [Setting::Text(text)] if normalize_choice(text) == "unlimited" => PolicyList::new(),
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
        for (name, values) in self.match_headers.iter_entries("match_headers")? {
            let values =
                values.to_texts("a value in match_headers")?.filter(|values| !values.is_empty());
            rule.header_matches.extend(
                values
                    .ok_or("match_headers: a header has no value")?
                    .into_iter()
                    .map(|value| (name.clone(), value)),
            );
        }
        Ok(rule)
    }
}

fn parse_key(text: &str) -> Result<Key, String> {
    let (kind, header) =
        text.split_once(':').map_or((text, None), |(kind, header)| (kind, Some(header)));
    match (normalize_choice(kind).as_str(), header) {
        ("global", None) => Ok(Key::global()),
        ("ip", None) => Ok(Key::ip()),
        ("header", Some(name)) => Ok(Key::header(name)),
        _ => Err(format!(
            "the key {:?} is none of \"global\", \"ip\" and \"header:NAME\"",
            get_excerpt(text)
        )),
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
