//! Checks and normalises the parts of a rule set, and gives each rule its name and identity.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::Mutex;

use super::builder::Settings;
use super::rule::{KeyKind, Rates, Requirement, Rule};
use crate::AnyPolicy;
use crate::algorithm::any::AnyAlgorithm;
use crate::algorithm::gcra::BucketKind;
use crate::error::ConfigError;
use crate::http::paths::routes::{Effect, Route, split_route};
use crate::http::request::client_ip::{ClientIpResolver, parse_network};
use crate::http::request::field::{Field, parse_header_name};
use crate::http::request::head::Extractor;
use crate::http::state::rates::MAX_RATE_COUNT;
use crate::rate::text::{get_excerpt, normalize_choice};
use crate::sync::lock_mutex;

pub fn check_rule(rule: &Rule) -> Result<(), String> {
    let policies = || {
        [&rule.rates]
            .into_iter()
            .chain(rule.overrides.iter().map(|(_, rates)| rates))
            .map(Rates::get_policies)
    };
    let get_max_permits = |policy: &AnyPolicy| match policy.0 {
        AnyAlgorithm::Gcra(gcra) => gcra.get_max_permits(),
        AnyAlgorithm::SlidingLog(_) | AnyAlgorithm::FixedWindow(_) => policy.get_rate().count,
        AnyAlgorithm::WarmUp(_) => u64::MAX,
    };
    let max_cost = policies().flatten().map(get_max_permits).min().unwrap_or(u64::MAX);
    let has_rate =
        policies().any(|policies| !policies.is_empty()) || rule.policy_selector.is_some();
    let statuses = rule.charge_statuses.as_deref();
    Err(match () {
        () if rule.paths.is_empty() => "path is missing; \"/**\" matches every path".into(),
        () if matches!(&rule.rates, Rates::Policies(policies) if policies.is_empty())
            && rule.max_concurrent.is_none() =>
        {
            "rate is missing; a rate looks like \"100/s\"".into()
        }
        () if rule.max_concurrent == Some(0) => {
            "max_concurrent is 0; to refuse every request, write rate = \"0/s\"".into()
        }
        () if !has_rate
            && (rule.block_for > 0
                || rule.max_wait > 0
                || statuses.is_some()
                || rule.settles_cost) =>
        {
            "block_for, max_wait, charge_statuses and settle_cost need a rate that is not 0".into()
        }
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

pub fn describe_rule(index: usize, name: &str) -> String {
    format!("rule {} ({:?})", index + 1, get_excerpt(name))
}

/// Names outlive reloads in `RuleCounts` and `RuleStatus`, so each distinct one is kept.
fn intern_name(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut names = lock_mutex(&NAMES);
    let name = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
    names.insert(name);
    name
}

fn normalize_path(route: &str) -> String {
    let (methods, path) = split_route(route);
    let methods = methods.map(|methods| methods.to_uppercase() + " ").unwrap_or_default();
    format!("{methods}/{}", path.trim().trim_start_matches('/'))
}

#[cfg(feature = "redis")]
pub fn choose_key_naming(rule: &Rule, name: &str, identity: &str) -> crate::redis::keys::KeyNaming {
    use crate::redis::keys::{KeyNaming, compute_digest};
    match rule.name {
        Some(_) => KeyNaming { name: name.into(), suffix: String::new(), legacy_name: None },
        // Format 1 numbered the unnamed rules on one path by their position.
        None => KeyNaming {
            name: rule.paths.iter().map(|path| normalize_path(path)).min().unwrap_or_default(),
            suffix: compute_digest(identity.as_bytes())[..16].into(),
            legacy_name: Some(name.into()),
        },
    }
}

pub fn choose_name(rule: &Rule, names: &mut HashSet<String>) -> Result<&'static str, String> {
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
pub fn compute_identity(rule: &Rule, identities: &mut HashSet<String>) -> String {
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
    let describe_field =
        |name: &String| Field::parse_field(name).map(|field| field.to_string()).unwrap_or_default();
    let describe_requirement = |(name, requirement): &(String, Requirement)| {
        let field = describe_field(name);
        match requirement {
            // Release 0.2 had only headers, and did not name the kind.
            Requirement::Value(value) => {
                format!(
                    "{}:{}",
                    field.strip_prefix("header:").unwrap_or(&format!(" {field}")),
                    value.trim().to_lowercase()
                )
            }
            Requirement::Present => format!(" present {field}"),
            Requirement::Absent => format!(" absent {field}"),
        }
    };
    let exclusions =
        rule.exclusions.iter().map(|path| format!(" exclude {}", normalize_path(path)));
    let parts = [
        join_sorted(&mut rule.paths.iter().map(|path| normalize_path(path))),
        join_sorted(&mut rule.methods.iter().flatten().map(|method| method.trim().to_uppercase())),
        join_sorted(&mut rule.requirements.iter().map(describe_requirement).chain(exclusions)),
        join_sorted(&mut rule.charge_statuses.iter().flatten().map(u16::to_string)),
        match &rule.key.0 {
            KeyKind::Global => "global".into(),
            KeyKind::Fields(names) => {
                names.iter().map(describe_field).collect::<Vec<_>>().join("\t")
            }
            KeyKind::Custom(_) => "custom".into(),
        },
        rule.rates.get_policies().iter().map(describe_policy).collect::<Vec<_>>().join("\t"),
        format!("{} {}", rule.fixed_cost, rule.dry_run),
    ];
    let identity = number_duplicate(parts.join("\n"), identities);
    identities.insert(identity.clone());
    identity
}

pub fn parse_exempt_route(text: &str) -> Result<Route, String> {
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
    Route::parse_route(text, Effect::Exempt)
}

pub fn create_resolver(
    settings: &Settings,
    get_peer: Option<Extractor<Option<IpAddr>>>,
) -> Result<ClientIpResolver, ConfigError> {
    let parse_proxy = |text: &String| {
        let cause = "it must be an address, a network such as 10.0.0.0/8, or \"unix\"";
        parse_network(text).ok_or_else(|| {
            ConfigError::new(format!("trusted proxy {:?}", get_excerpt(text)), cause)
        })
    };
    let bits = settings.ipv6_prefix.unwrap_or(56);
    if !(1..=128).contains(&bits) {
        return Err(ConfigError::new(format!("ipv6_prefix of {bits}"), "it must be from 1 to 128"));
    }
    let is_unix = |text: &&String| normalize_choice(text.trim().trim_end_matches(':')) == "unix";
    let proxies = settings.trusted_proxies.iter();
    Ok(ClientIpResolver {
        get_peer,
        has_proxies: !settings.trusted_proxies.is_empty(),
        trusts_unix_peer: proxies.clone().any(|text| is_unix(&text)),
        trusted_proxies: proxies
            .filter(|text| !is_unix(text))
            .map(parse_proxy)
            .collect::<Result<_, _>>()?,
        header: parse_header_name(
            settings.forwarded_header.as_deref().unwrap_or("x-forwarded-for"),
        )
        .map_err(|cause| ConfigError::new("forwarded_header", cause))?,
        ipv6_mask: u128::MAX << (128 - bits),
    })
}
