//! The configuration file.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer};

use super::builder::{Builder, Settings};
use super::compile::describe_rule;
use super::fields::Headers;
use super::rule::{Key, PolicyList, Rule};
use crate::error::ConfigError;
use crate::policy::{AnyPolicy, LeakyBucket, SlidingWindow, SmoothBursty, TokenBucket};
use crate::rate::Rate;
use crate::rate::text::{get_excerpt, normalize_choice, parse_duration};

const RULE_FIELDS: &str = "path, rate, name, key, policy, methods, burst, cost, max_wait, max_keys, dry_run, \
    overrides, match_headers, charge_statuses and settle_cost";

type RuleError = Box<dyn std::error::Error>;

/// A rule set's settings, in any format that serde reads. The [module's page](super) lists them.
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

/// Any value. Its type is checked later, so that the error can name the rule and the field.
#[derive(Clone, Default, Deserialize)]
#[serde(untagged)]
enum Setting {
    #[default]
    Missing,
    Flag(bool),
    Number(u64),
    Text(String),
    List(Vec<Setting>),
    Table(BTreeMap<String, Setting>),
    Other(IgnoredAny),
}

impl Setting {
    /// A single value counts as a list of one.
    fn to_texts(&self, field: &str) -> Result<Option<Vec<String>>, String> {
        match self {
            Self::List(items) => items.iter().map(|item| item.to_text(field)).collect(),
            item => Ok(item.to_text(field)?.map(|text| vec![text])),
        }
    }

    fn to_text(&self, field: &str) -> Result<Option<String>, String> {
        match self {
            Self::Missing => Ok(None),
            Self::Text(text) => Ok(Some(text.clone())),
            Self::Number(number) => Ok(Some(number.to_string())),
            Self::Flag(flag) => Ok(Some(flag.to_string())),
            Self::Table(_) => Err(format!(
                "{field} must be text, not a table; a key with dots in it needs quotes"
            )),
            Self::List(_) => Err(format!("{field} must be one value, not a list")),
            Self::Other(_) => {
                Err(format!("{field} must be text, or a whole number that is not negative"))
            }
        }
    }

    fn parse_value<T: std::str::FromStr>(
        &self,
        field: &str,
        expected: &str,
    ) -> Result<Option<T>, String> {
        let parse = |text: String| {
            text.trim()
                .to_lowercase()
                .parse()
                .map_err(|_| format!("{field} is {:?}, and must be {expected}", get_excerpt(&text)))
        };
        self.to_text(field)?.map(parse).transpose()
    }

    fn iter_entries(&self, field: &str) -> Result<impl Iterator<Item = (&String, &Self)>, String> {
        match self {
            Self::Missing => Ok(None.into_iter().flatten()),
            Self::Table(entries) => Ok(Some(entries).into_iter().flatten()),
            _ => Err(format!("{field} must be a table, as in {{ name = \"value\" }}")),
        }
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct RuleConfig {
    path: Setting,
    rate: Setting,
    name: Setting,
    key: Setting,
    policy: Setting,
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

/// A choice without its letter case and separators.
fn read_duration(field: &str, text: &str) -> Result<u64, String> {
    parse_duration(text).map_err(|cause| {
        format!("{field} {:?}: {cause}; a time looks like \"500ms\"", get_excerpt(text))
    })
}

impl Config {
    /// A builder with these settings, to which closures, rules or a clock can be added.
    /// The [module's page](super#plans) has an example.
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
            redis_settings: [
                self.redis,
                self.redis_prefix,
                self.redis_timeout,
                self.redis_fallback,
            ],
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

    fn create_policy(&self, rates: &[String], burst: Option<u64>) -> Result<PolicyList, RuleError> {
        let kind = self.policy.to_text("policy")?.unwrap_or_else(|| "token-bucket".into());
        if burst.is_some() && rates.len() > 1 {
            Err(
                "burst does not say which of the rates it is for; give each rate a rule of its own",
            )?;
        }
        let create_member = |text: &String| -> Result<AnyPolicy, RuleError> {
            let rate = text.parse::<Rate>()?;
            Ok(match (normalize_choice(&kind).as_str(), burst) {
                ("tokenbucket", burst) => {
                    TokenBucket::new(rate).try_with_burst(burst.unwrap_or(rate.count))?.into()
                }
                ("slidingwindow", None) => SlidingWindow::try_new(rate)?.into(),
                ("leakybucket", None) => LeakyBucket::new(rate).into(),
                ("smoothbursty", None) => SmoothBursty::new(rate).into(),
                ("slidingwindow" | "leakybucket" | "smoothbursty", Some(_)) => {
                    Err(format!("a {kind} has no burst; only a token-bucket has"))?
                }
                _ => Err(format!(
                    "the policy {:?} is none of token-bucket, sliding-window, leaky-bucket and smooth-bursty",
                    get_excerpt(&kind)
                ))?,
            })
        };
        rates.iter().map(create_member).collect()
    }

    fn to_rule(&self) -> Result<Rule, RuleError> {
        const NUMBER: &str = "a whole number";
        let policy = self.create_policy(
            &self.rate.to_texts("rate")?.unwrap_or_default(),
            self.burst.parse_value("burst", NUMBER)?,
        )?;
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
            ..Rule::from_members(self.path.to_texts("path")?.unwrap_or_default(), policy)
        };
        for (key, rates) in self.overrides.iter_entries("overrides")? {
            let policy = match &rates.to_texts("an override")?.unwrap_or_default()[..] {
                [] => Err("overrides: a list of rates is empty; write \"unlimited\" for no limit")?,
                [text] if normalize_choice(text) == "unlimited" => PolicyList::new(),
                rates => self
                    .create_policy(rates, None)
                    .map_err(|cause| format!("overrides: {cause}, or \"unlimited\""))?,
            };
            rule.overrides.push((key.clone(), policy));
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
