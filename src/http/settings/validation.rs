//! Checks and normalises the parts of a rule set, and gives each rule its name and identity.

use std::collections::{BTreeSet, HashSet};

use ::http::{HeaderName, Method};

use super::builder::Settings;
use super::rule::{KeyKind, Rule};
use crate::AnyPolicy;
use crate::algorithm::any::AnyAlgorithm;
use crate::algorithm::gcra::BucketKind;
use crate::error::ConfigError;
use crate::http::engine::compile::intern_name;
use crate::http::paths::pattern::Pattern;
use crate::http::request::client_ip::{ClientIpResolver, parse_network};
use crate::http::state::backend::MAX_RATE_COUNT;
use crate::rate::text::get_excerpt;

pub(crate) fn check_rule(rule: &Rule) -> Result<(), String> {
    let policies =
        || [&rule.policy].into_iter().chain(rule.overrides.iter().map(|(_, policy)| policy));
    let get_max_permits = |policy: &AnyPolicy| match policy.0 {
        AnyAlgorithm::Gcra(gcra) => gcra.get_max_permits(),
        AnyAlgorithm::SlidingLog(_) | AnyAlgorithm::FixedWindow(_) => policy.get_rate().count,
        AnyAlgorithm::WarmUp(_) => u64::MAX,
    };
    let max_cost = policies().flatten().map(get_max_permits).min().unwrap_or(0);
    let statuses = rule.charge_statuses.as_deref();
    Err(match () {
        () if rule.paths.is_empty() => "path is missing; \"/**\" matches every path".into(),
        () if rule.policy.is_empty() => "rate is missing; a rate looks like \"100/s\"".into(),
        () if policies().any(|policy| policy.len() > MAX_RATE_COUNT) => {
            "a list of rates has at most 4".into()
        }
        () if rule.max_keys == Some(0) => "max_keys is 0, and must be at least 1".into(),
        () if rule.fixed_cost == 0 => "cost is 0, so the rule would limit nothing".into(),
        () if rule.fixed_cost > max_cost => format!(
            "cost is {}, but a rate here never grants more than {max_cost} at once",
            rule.fixed_cost
        ),
        () if !rule.overrides.is_empty() && rule.is_global() => {
            "overrides need a key, such as \"ip\" or \"header:x-api-key\"".into()
        }
        () if statuses.is_some_and(<[u16]>::is_empty) => {
            "charge_statuses is empty, so nothing would stay charged".into()
        }
        () => match statuses.into_iter().flatten().find(|status| !(100..600).contains(*status)) {
            Some(status) => format!("charge_statuses: {status} is not an HTTP status"),
            None => return Ok(()),
        },
    })
}

pub(crate) fn normalize_path(path: &str) -> String {
    format!("/{}", path.trim().trim_start_matches('/'))
}

pub(crate) fn choose_name(
    rule: &Rule,
    names: &mut HashSet<String>,
) -> Result<&'static str, String> {
    let name = match rule.name.as_deref().map(str::trim) {
        Some(name) if !(1..=256).contains(&name.len()) => {
            return Err("a name has 1 to 256 bytes".into());
        }
        Some(name) if names.contains(name) => return Err("another rule has this name".into()),
        Some(name) => name.to_owned(),
        None => {
            number_duplicate(normalize_path(rule.paths.first().map_or("", String::as_str)), names)
        }
    };
    names.insert(name.clone());
    Ok(intern_name(&name))
}

fn number_duplicate(text: String, used: &HashSet<String>) -> String {
    let numbered = (2..).map(|number| format!("{text} #{number}"));
    std::iter::once(text.clone())
        .chain(numbered)
        .find(|candidate| !used.contains(candidate))
        .unwrap_or_default()
}

/// An unnamed rule is identified by what it counts and by its limits. Redis keys hold a digest of
/// this text, so it is part of the stored format.
pub(crate) fn compute_identity(rule: &Rule, identities: &mut HashSet<String>) -> String {
    if let Some(name) = &rule.name {
        return format!("name={}", name.trim());
    }
    let join_sorted = |items: &mut dyn Iterator<Item = String>| {
        items.collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join("\t")
    };
    let describe_policy = |policy: &AnyPolicy| {
        let kind = match policy.0 {
            AnyAlgorithm::Gcra(gcra) => match gcra.kind {
                BucketKind::Token { burst } => format!("token {burst}"),
                BucketKind::Leaky { .. } => "leaky".into(),
                BucketKind::Bursty { .. } => "bursty".into(),
            },
            AnyAlgorithm::SlidingLog(_) => "window".into(),
            AnyAlgorithm::FixedWindow(counter) => format!(
                "fixed {}",
                counter.schedule.calendar.map_or("", |calendar| calendar.get_zone_name())
            ),
            AnyAlgorithm::WarmUp(_) => "warm-up".into(),
        };
        format!("{kind} {}/{}", policy.get_rate().count, policy.get_rate().period)
    };
    let parts = [
        join_sorted(&mut rule.paths.iter().map(|path| normalize_path(path))),
        join_sorted(&mut rule.methods.iter().flatten().map(|method| method.trim().to_uppercase())),
        join_sorted(
            &mut rule
                .header_matches
                .iter()
                .map(|(name, value)| format!("{}:{}", name.trim(), value.trim()).to_lowercase()),
        ),
        join_sorted(&mut rule.charge_statuses.iter().flatten().map(u16::to_string)),
        match &rule.key.0 {
            KeyKind::Global => "global".into(),
            KeyKind::Ip => "ip".into(),
            KeyKind::Header(name) => format!("header:{}", name.trim().to_lowercase()),
            KeyKind::Custom(_) => "custom".into(),
        },
        rule.policy.iter().map(describe_policy).collect::<Vec<_>>().join("\t"),
        format!("{} {}", rule.fixed_cost, rule.dry_run),
    ];
    let identity = number_duplicate(parts.join("\n"), identities);
    identities.insert(identity.clone());
    identity
}

pub(crate) fn parse_exempt_path(text: &str) -> Result<Pattern, String> {
    let host = text.trim().split('/').next().unwrap_or_default();
    let is_ipv4 = host.contains('.')
        && host.bytes().all(|byte| byte.is_ascii_digit() || b".*-: ".contains(&byte))
        && host.contains(|c: char| c.is_ascii_digit());
    if is_ipv4 || host.matches(':').count() >= 2 || host == "localhost" {
        return Err(
            "it is not an address or a network, such as 10.0.0.0/8; a path starts with \"/\""
                .into(),
        );
    }
    Pattern::parse_pattern(text)
}

pub(crate) fn create_resolver(settings: &Settings) -> Result<ClientIpResolver, ConfigError> {
    let parse_proxy = |text: &String| {
        let cause = "it must be an address or a network, such as 10.0.0.0/8";
        parse_network(text).ok_or_else(|| {
            ConfigError::new(format!("trusted proxy {:?}", get_excerpt(text)), cause)
        })
    };
    let bits = settings.ipv6_prefix.unwrap_or(56);
    if !(1..=128).contains(&bits) {
        return Err(ConfigError::new(format!("ipv6_prefix of {bits}"), "it must be from 1 to 128"));
    }
    Ok(ClientIpResolver {
        trusted_proxies: settings
            .trusted_proxies
            .iter()
            .map(parse_proxy)
            .collect::<Result<_, _>>()?,
        header: parse_header_name(
            settings.forwarded_header.as_deref().unwrap_or("x-forwarded-for"),
        )
        .map_err(|cause| ConfigError::new("forwarded_header", cause))?,
        ipv6_mask: u128::MAX << (128 - bits),
    })
}

/// Anything else is taken for a typing error, which would leave a route unlimited.
const METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS CONNECT TRACE QUERY PURGE \
    PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT SEARCH";

pub(crate) fn parse_header_name(name: &str) -> Result<HeaderName, String> {
    name.trim().parse().map_err(|_| format!("{:?} is not a header name", get_excerpt(name)))
}

pub(crate) fn parse_methods(names: &[String]) -> Result<Vec<Method>, String> {
    let parse = |name: &String| {
        let known = METHODS.split(' ').find(|known| known.eq_ignore_ascii_case(name.trim()));
        known
            .and_then(|known| known.parse().ok())
            .ok_or_else(|| format!("the method {:?} is none of {METHODS}", get_excerpt(name)))
    };
    let mut methods: Vec<Method> = names.iter().map(parse).collect::<Result<_, _>>()?;
    if methods.contains(&Method::GET) {
        // Routers serve HEAD from the GET handler.
        methods.push(Method::HEAD);
    }
    if methods.is_empty() {
        Err("methods is empty; leave it out to mean all".into())
    } else {
        Ok(methods)
    }
}
