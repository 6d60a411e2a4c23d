//! Checks settings, and turns them into the rules that decisions use.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock};

use ::http::header::{AUTHORIZATION, PROXY_AUTHORIZATION};
use ::http::{HeaderName, Method};
use ipnet::IpNet;

use crate::AnyPolicy;
use crate::KeyHasher;
use crate::algorithm::{Algorithm, gcra::BucketKind};
use crate::error::ConfigError;
use crate::http::paths::pattern::{Pattern, Patterns};
use crate::http::request::client_ip::{ClientIpResolver, parse_network, parse_node};
use crate::http::response::fields::{HeaderTemplate, Headers};
use crate::http::settings::builder::{Builder, RedisLocation, Settings};
use crate::http::settings::rule::{Extractor, KeyKind, PolicyList, Rule};
use crate::http::settings::validation::{
    check_rule, choose_name, compute_identity, create_resolver, parse_exempt_path,
    parse_header_name, parse_methods,
};
use crate::http::state::backend::{ClientKey, Plan, PlanMember, RuleState};
use crate::http::state::rates::{RateId, RuleRates};
use crate::limiter::limit::{Limit, charge_permits};
use crate::rate::text::get_excerpt;
use crate::sync::lock_mutex;

/// The number that exempt patterns match with. Rules' patterns match with their index.
pub(crate) const EXEMPT_PATTERN: u32 = u32::MAX;

/// Past this many of a selector's policies, each request builds its own plan.
const MAX_CACHED_PLANS: usize = 32;

pub(crate) struct CompiledRules {
    pub rules: Vec<Arc<CompiledRule>>,
    /// `None` if every rule applies to every path.
    pub patterns: Option<Patterns>,
    pub exempt_networks: Vec<IpNet>,
    pub resolver: ClientIpResolver,
    pub peer: Option<Extractor<Option<std::net::IpAddr>>>,
    pub headers: Headers,
    pub exposes_status: bool,
    /// Whether there is one rule, and it applies to every request.
    pub has_single_rule: bool,
    /// The request headers that decisions read. `None` if a closure may read any.
    #[cfg(feature = "actix")]
    pub read_headers: Option<Vec<HeaderName>>,
    #[cfg(feature = "redis")]
    pub redis: Option<crate::redis::Server>,
    redis_location: RedisLocation,
}

pub(crate) struct CompiledRule {
    pub name: &'static str,
    /// Rules with one identity share their state across reloads.
    pub identity: String,
    pub state: Arc<RuleState>,
    pub rates: RuleRates,
    pub plan: Plan,
    pub key: KeyKind<HeaderName>,
    pub overrides: HashMap<u128, Plan, KeyHasher>,
    /// Empty for all.
    pub methods: Vec<Method>,
    /// Each header must have one of its values.
    pub header_matches: Vec<(HeaderName, Vec<String>)>,
    /// Whether a request's grant is kept until its response.
    pub is_settled: bool,
    pub source: Rule,
    /// The plans of the first policies that the selector has chosen.
    selected_plans: Box<[OnceLock<(PolicyList, Plan)>]>,
}

impl CompiledRule {
    /// The plan for `policy`. It fails only on Redis, which cannot hold every policy.
    pub fn create_plan(&self, policy: &PolicyList, headers: Headers) -> Result<Plan, &'static str> {
        let mut policy = policy.clone();
        policy.sort_by_key(|member| std::cmp::Reverse(member.get_rate().period));
        let create_member = |(position, (member, id)): (usize, (&AnyPolicy, RateId))| {
            Ok(PlanMember {
                policy: *member,
                state: self.rates.open_state(id, position),
                template: Arc::new(HeaderTemplate::new(headers, self.name, member)),
                #[cfg(feature = "redis")]
                remote: (self.state.is_remote())
                    .then(|| {
                        crate::http::state::remote::create_policy(
                            *member,
                            id,
                            position,
                            policy.len() == 1,
                        )
                    })
                    .transpose()?,
            })
        };
        policy.iter().zip(RateId::list_ids(&policy)).enumerate().map(create_member).collect()
    }

    /// As `create_plan`, for a policy that the selector has chosen.
    pub fn get_selected_plan(
        &self,
        policy: PolicyList,
        headers: Headers,
    ) -> Result<Plan, &'static str> {
        let mut cached = self.selected_plans.iter().map_while(OnceLock::get);
        if let Some((_, plan)) = cached.find(|(cached_policy, _)| *cached_policy == policy) {
            return Ok(Arc::clone(plan));
        }
        let plan = self.create_plan(&policy, headers)?;
        if let Some(cell) = self.selected_plans.iter().find(|cell| cell.get().is_none()) {
            let _taken_meanwhile = cell.set((policy, Arc::clone(&plan)));
        }
        Ok(plan)
    }

    /// The key for a header's value, or `None` if it is blank.
    #[inline]
    pub fn create_header_key(&self, name: &HeaderName, value: &[u8]) -> Option<ClientKey> {
        let mut value = Cow::Borrowed(Some(value.trim_ascii()).filter(|value| !value.is_empty())?);
        // The scheme is case-insensitive, and any white space may follow it.
        if (name == AUTHORIZATION || name == PROXY_AUTHORIZATION)
            && let Some(index) = value.iter().position(u8::is_ascii_whitespace)
        {
            let mut scheme = value[..index].to_ascii_lowercase();
            scheme[0].make_ascii_uppercase();
            value = [&scheme, &b" "[..], value[index..].trim_ascii()].concat().into();
        }
        Some(self.state.create_text_key(&value))
    }

    /// The keys that an operator may mean by `text`: first as text, then as an address.
    pub fn parse_keys(&self, text: &str, resolver: &ClientIpResolver) -> Vec<ClientKey> {
        let address = parse_node(text.as_bytes(), false).or_else(|| {
            // An IPv6 client is a prefix.
            parse_network(text)
                .filter(|network| {
                    network.prefix_len() >= resolver.ipv6_mask.count_ones() as u8
                        && network.addr().is_ipv6()
                })
                .map(|network| network.addr())
        });
        let address_key =
            address.map(|address| self.state.create_address_key(resolver.compute_key(address)));
        match &self.key {
            KeyKind::Global => vec![self.state.create_global_key()],
            KeyKind::Ip => address_key.into_iter().collect(),
            KeyKind::Header(name) => self
                .create_header_key(name, text.as_bytes())
                .into_iter()
                .chain(address_key)
                .collect(),
            KeyKind::Custom(_) => [self.state.create_text_key(text.as_bytes())]
                .into_iter()
                .chain(address_key)
                .collect(),
        }
    }
}

pub(crate) fn describe_rule(index: usize, name: &str) -> String {
    format!("rule {} ({:?})", index + 1, get_excerpt(name))
}

/// Names outlive reloads in `RuleCounts` and `RuleStatus`, so each distinct one is kept.
pub(crate) fn intern_name(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut names = lock_mutex(&NAMES);
    let name = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
    names.insert(name);
    name
}

/// The settings in code, on top of the file's.
fn merge_settings(builder: &Builder) -> Settings {
    let (mut merged, code) = (builder.file.clone().unwrap_or_default(), builder.code.clone());
    merged.rules.extend(code.rules);
    merged.exempt.extend(code.exempt);
    merged.trusted_proxies.extend(code.trusted_proxies);
    Settings {
        forwarded_header: code.forwarded_header.or(merged.forwarded_header),
        ipv6_prefix: code.ipv6_prefix.or(merged.ipv6_prefix),
        headers: code.headers.or(merged.headers),
        #[cfg(feature = "redis")]
        redis: code.redis.or(merged.redis),
        ..merged
    }
}

impl CompiledRules {
    /// Changes no state that `previous` uses, so an error leaves everything as it was.
    pub fn new(builder: &Builder, previous: Option<&Self>) -> Result<Self, ConfigError> {
        let settings = merge_settings(builder);
        if settings.rules.is_empty() {
            return Err(ConfigError::new(
                "rate limit configuration",
                "it has no [[rule]], so it would limit nothing",
            ));
        }
        // State in one Redis, or in this process, means nothing in another.
        let previous =
            previous.filter(|previous| previous.redis_location == settings.redis_location);
        let mut compiled = Self {
            rules: Vec::new(),
            patterns: None,
            exempt_networks: Vec::new(),
            resolver: create_resolver(&settings)?,
            peer: builder.peer.clone(),
            headers: settings.headers.unwrap_or_default(),
            exposes_status: builder.exposes_status,
            has_single_rule: false,
            #[cfg(feature = "actix")]
            read_headers: None,
            #[cfg(feature = "redis")]
            redis: select_server(&settings, previous)?,
            redis_location: settings.redis_location.clone(),
        };
        let previous_rules: HashMap<_, _> = previous
            .iter()
            .flat_map(|previous| &previous.rules)
            .map(|rule| (&rule.identity, &**rule))
            .collect();
        let (mut names, mut identities, mut patterns) =
            (HashSet::new(), HashSet::new(), Vec::new());
        for (rule, number) in settings.rules.into_iter().zip(0..) {
            let label = describe_rule(
                number as usize,
                rule.name.as_ref().or(rule.paths.first()).map_or("", String::as_str),
            );
            for path in &rule.paths {
                let pattern = Pattern::parse_pattern(path)
                    .map_err(|cause| ConfigError::new(&label, format!("path: {cause}")))?;
                patterns.extend([(pattern.to_decoded(), number), (pattern, number)]);
            }
            let mut compile = || {
                let name = choose_name(&rule, &mut names)?;
                let identity = compute_identity(&rule, &mut identities);
                let previous = previous_rules.get(&identity).copied();
                let previous =
                    previous.filter(|previous| previous.state.is_global == rule.is_global());
                let state = previous.map_or_else(
                    || compiled.create_state(builder, &rule, name, &identity),
                    |previous| Arc::clone(&previous.state),
                );
                compiled.compile_rule(rule.clone(), name, identity, state, previous)
            };
            let rule = compile().map_err(|cause| ConfigError::new(&label, cause))?;
            compiled.rules.push(Arc::new(rule));
        }
        for text in &settings.exempt {
            if let Some(network) = parse_network(text) {
                compiled.exempt_networks.push(network);
                continue;
            }
            let pattern = parse_exempt_path(text).map_err(|cause| {
                ConfigError::new(format!("exempt entry {:?}", get_excerpt(text)), cause)
            })?;
            let slashed = text.trim().ends_with('/').then(|| pattern.clone().with_final_slash());
            patterns.extend(
                [pattern.to_decoded(), pattern]
                    .into_iter()
                    .chain(slashed)
                    .map(|pattern| (pattern, EXEMPT_PATTERN)),
            );
        }
        if !patterns
            .iter()
            .all(|(pattern, number)| pattern.matches_everything() && *number != EXEMPT_PATTERN)
        {
            compiled.patterns = Some(
                Patterns::new(patterns)
                    .map_err(|cause| ConfigError::new("path patterns", cause))?,
            );
        }
        compiled.has_single_rule = compiled.patterns.is_none()
            && compiled.exempt_networks.is_empty()
            && matches!(&compiled.rules[..], [rule] if rule.methods.is_empty() && rule.header_matches.is_empty() && rule.source.conditions.is_empty());
        #[cfg(feature = "actix")]
        if builder.peer.is_none() && builder.responder.is_none() {
            compiled.read_headers = compiled.collect_read_headers();
        }
        Ok(compiled)
    }

    #[cfg(feature = "actix")]
    fn collect_read_headers(&self) -> Option<Vec<HeaderName>> {
        // A refusal tells gRPC by its content type.
        let mut names = HashSet::from([::http::header::CONTENT_TYPE]);
        if !self.resolver.trusted_proxies.is_empty() {
            names.insert(self.resolver.header.clone());
        }
        for rule in &self.rules {
            if rule.source.has_closure() {
                return None;
            }
            if let KeyKind::Header(name) = &rule.key {
                names.insert(name.clone());
            }
            names.extend(rule.header_matches.iter().map(|(name, _)| name.clone()));
        }
        Some(names.into_iter().collect())
    }

    fn create_state(
        &self,
        builder: &Builder,
        rule: &Rule,
        _name: &str,
        _identity: &str,
    ) -> Arc<RuleState> {
        #[cfg_attr(not(feature = "redis"), expect(unused_mut))]
        let mut state = RuleState::new(builder.clock.clone(), rule.is_global());
        #[cfg(feature = "redis")]
        {
            let create_remote = |server| {
                crate::http::state::remote::RemoteRule::new(server, rule, _name, _identity)
            };
            state.redis = self.redis.clone().map(create_remote);
        }
        Arc::new(state)
    }

    fn compile_rule(
        &self,
        source: Rule,
        name: &'static str,
        identity: String,
        state: Arc<RuleState>,
        previous: Option<&CompiledRule>,
    ) -> Result<CompiledRule, String> {
        check_rule(&source)?;
        let key = match &source.key.0 {
            KeyKind::Global => KeyKind::Global,
            KeyKind::Ip => KeyKind::Ip,
            KeyKind::Header(name) => KeyKind::Header(parse_header_name(name)?),
            KeyKind::Custom(key) => KeyKind::Custom(Arc::clone(key)),
        };
        let mut header_matches: HashMap<HeaderName, Vec<String>> = HashMap::new();
        for (name, value) in &source.header_matches {
            header_matches.entry(parse_header_name(name)?).or_default().push(value.trim().into());
        }
        let has_plans = !source.overrides.is_empty() || source.policy_selector.is_some();
        let mut rule = CompiledRule {
            name,
            identity,
            state,
            rates: RuleRates::new(
                &source.policy,
                has_plans,
                previous.map(|previous| &previous.rates),
            ),
            plan: Plan::from([]),
            key,
            overrides: HashMap::default(),
            methods: source.methods.as_deref().map(parse_methods).transpose()?.unwrap_or_default(),
            header_matches: header_matches.into_iter().collect(),
            is_settled: source.charge_statuses.is_some() || source.settles_cost,
            selected_plans: (source.policy_selector.iter())
                .flat_map(|_| (0..MAX_CACHED_PLANS).map(|_| OnceLock::new()))
                .collect(),
            source,
        };
        rule.plan = rule.create_plan(&rule.source.policy, self.headers)?;
        // The keys may be secrets, so errors give their position.
        for ((text, policy), number) in
            std::mem::take(&mut rule.source.overrides).into_iter().zip(1..)
        {
            let keys = rule.parse_keys(&text, &self.resolver);
            if keys.is_empty() {
                return Err(format!(
                    "overrides: key {number} is blank, or is not one client's address"
                ));
            }
            let plan = rule.create_plan(&policy, self.headers)?;
            // Under a header's rule, an address also stands for that client without the header.
            for key in keys {
                if rule.overrides.insert(key.local, Arc::clone(&plan)).is_some() {
                    return Err(format!("overrides: key {number} is the same client as another"));
                }
            }
        }
        if rule.source.prefetches && !rule.state.is_remote() {
            return Err("prefetch is for a rule on Redis, and there is no `redis` setting".into());
        }
        #[cfg(feature = "redis")]
        if rule.source.prefetches {
            let members = rule.overrides.values().chain([&rule.plan]).flat_map(|plan| plan.iter());
            members
                .filter_map(|member| member.remote.as_ref())
                .try_for_each(|policy| policy.check_prefetch())?;
        }
        Ok(rule)
    }

    /// Applies the rules' settings to their state.
    pub fn activate_rules(&self, is_initial: bool) {
        for rule in &self.rules {
            #[cfg(feature = "redis")]
            if let Some((remote, server)) = rule.state.redis.as_ref().zip(self.redis.as_ref()) {
                remote.apply_settings(rule, server);
                continue;
            }
            // A global rule has one key, and needs no more than one shard.
            let is_global = rule.state.is_global;
            let max_keys = if is_global { Some(1) } else { rule.source.max_keys };
            rule.state.apply_settings(&rule.plan, &rule.rates, max_keys);
            if is_global && is_initial {
                start_bursty_members_empty(rule);
            }
        }
    }

    /// Frees the state that only `previous` had.
    pub fn clear_removed_rates(&self, previous: &Self) {
        let collect_states = |compiled: &Self| {
            let states = compiled.rules.iter().flat_map(|rule| rule.rates.collect_states());
            states.map(|(_, state)| (Arc::as_ptr(&state), state)).collect::<HashMap<_, _>>()
        };
        let (kept, mut removed) = (collect_states(self), collect_states(previous));
        removed.retain(|address, _| !kept.contains_key(address));
        removed.values().filter_map(|state| state.local.get()).for_each(|table| table.clear_keys());
    }
}

/// A key starts as long idle, but Guava's limiter for a whole service starts with nothing stored.
fn start_bursty_members_empty(rule: &CompiledRule) {
    for member in rule.plan.iter() {
        if member
            .policy
            .0
            .as_gcra()
            .is_some_and(|gcra| matches!(gcra.kind, BucketKind::Bursty { .. }))
        {
            let handle = rule.state.select_local(member, true, &0);
            charge_permits(&handle, None, handle.get_quota().remaining.saturating_sub(1));
        }
    }
}

/// The server, which keeps its connections if its URL and prefix are unchanged.
#[cfg(feature = "redis")]
fn select_server(
    settings: &Settings,
    previous: Option<&CompiledRules>,
) -> Result<Option<crate::redis::Server>, ConfigError> {
    match (settings.redis.clone(), &settings.redis_location.prefix) {
        (None, Some(_)) => {
            Err(ConfigError::new("redis_prefix", "there is no `redis` setting for it to apply to"))
        }
        (None, None) => Ok(None),
        (Some(server), prefix) => {
            let server = previous
                .and_then(|previous| previous.redis.as_ref())
                .map_or(server.clone(), |previous| server.with_connections_of(previous));
            Ok(Some(prefix.iter().fold(server, |server, prefix| server.with_prefix(prefix))))
        }
    }
}
