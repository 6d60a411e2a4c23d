//! Checks a whole set of settings, and turns them into the rules that decisions use.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ipnet::IpNet;

use super::rule::{CompiledRule, RuleContext};
use crate::error::ConfigError;
use crate::http::paths::routes::{Effect, Route, Routes};
use crate::http::request::client_ip::{ClientIpResolver, parse_network};
use crate::http::request::key::KeySource;
use crate::http::response::fields::Headers;
use crate::http::settings::builder::{Builder, RedisLocation, Settings};
use crate::http::settings::rule::Rule;
use crate::http::settings::validation::{
    choose_name, compute_identity, create_resolver, describe_rule, parse_exempt_route,
};
use crate::http::state::rates::LocalStore;
use crate::http::state::rule::RuleState;
use crate::rate::text::get_excerpt;

pub struct CompiledRules {
    pub rules: Vec<Arc<CompiledRule>>,
    pub routes: Routes,
    pub exempt_networks: Vec<IpNet>,
    pub resolver: ClientIpResolver,
    pub exposes_status: bool,
    /// Whether a grant's status is read, for response fields or for the handler.
    pub needs_status: bool,
    /// Whether every request has exactly one charge, by address or for everybody, and needs nothing else.
    pub has_single_charge: bool,
    pub headers: Headers,
    #[cfg(feature = "actix")]
    pub inputs: super::inputs::Inputs,
    #[cfg(feature = "redis")]
    pub redis: Option<crate::redis::Server>,
    redis_location: RedisLocation,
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

fn parse_routes(texts: &[String], effect: Effect, setting: &str) -> Result<Vec<Route>, String> {
    let parse = |text: &String| match effect {
        Effect::Exclude(_) if parse_network(text).is_some() => {
            Err(format!("{setting} takes patterns; addresses go in `exempt` or `overrides`"))
        }
        _ => Route::parse_route(text, effect).map_err(|cause| format!("{setting}: {cause}")),
    };
    texts.iter().map(parse).collect()
}

fn has_single_charge(rule: &CompiledRule) -> bool {
    let Rule { max_wait, max_concurrent, dry_run, policy_selector, .. } = &rule.source;
    matches!((&rule.key, rule.plan.get_members()), (KeySource::Global | KeySource::Ip, [_]))
        && (*max_wait, *max_concurrent, *dry_run, rule.is_settled) == (0, None, false, false)
        && (rule.overrides.len(), rule.methods.len(), rule.conditions.len()) == (0, 0, 0)
        && policy_selector.is_none()
        && !rule.state.is_remote()
}

impl CompiledRules {
    /// Changes no state that `previous` uses, so an error leaves everything as it was.
    pub fn new(builder: &Builder, previous: Option<&Self>) -> Result<Self, ConfigError> {
        let settings = merge_settings(builder);
        if settings.rules.is_empty() {
            let cause = "it has no [[rule]], so it would limit nothing";
            return Err(ConfigError::new("rate limit configuration", cause));
        }
        // State in one Redis, or in this process, means nothing in another.
        let previous =
            previous.filter(|previous| previous.redis_location == settings.redis_location);
        let previous_rules: HashMap<_, _> = previous
            .iter()
            .flat_map(|previous| &previous.rules)
            .map(|rule| (&rule.identity, &**rule))
            .collect();
        let (resolver, headers) = (
            create_resolver(&settings, builder.peer.clone())?,
            settings.headers.unwrap_or_default(),
        );
        #[cfg(feature = "redis")]
        let redis = select_server(&settings, previous)?;
        let (mut names, mut identities, mut routes) = (HashSet::new(), HashSet::new(), Vec::new());
        let mut compile_rule = |index: usize, rule: &Rule| {
            let included = parse_routes(&rule.paths, Effect::Include(index), "path")?;
            let name = choose_name(rule, &mut names)?;
            let identity = compute_identity(rule, &mut identities);
            let is_global = rule.is_global() && rule.policy_selector.is_none();
            let previous = previous_rules.get(&identity).copied();
            let previous = previous.filter(|previous| previous.state.is_global == is_global);
            let create_state = || {
                #[cfg_attr(not(feature = "redis"), expect(unused_mut))]
                let mut state = RuleState::new(builder.clock.clone(), is_global);
                #[cfg(feature = "redis")]
                if let Some(server) = &redis {
                    let naming =
                        crate::http::settings::validation::choose_key_naming(rule, name, &identity);
                    state.redis =
                        Some(crate::http::state::remote::RemoteRule::new(server.clone(), naming));
                }
                Arc::new(state)
            };
            let state = previous.map_or_else(create_state, |previous| Arc::clone(&previous.state));
            let context = RuleContext {
                name,
                identity,
                state,
                previous,
                routes: &included,
                headers,
                resolver: &resolver,
            };
            let compiled = CompiledRule::new(rule.clone(), context)?;
            routes.extend(included.into_iter().chain(parse_routes(
                &rule.exclusions,
                Effect::Exclude(index),
                "exclude",
            )?));
            Ok::<_, String>(Arc::new(compiled))
        };
        let mut rules = Vec::new();
        for (index, rule) in settings.rules.iter().enumerate() {
            let label = rule.name.as_ref().or(rule.paths.first()).map_or("", String::as_str);
            rules.push(
                compile_rule(index, rule)
                    .map_err(|cause| ConfigError::new(describe_rule(index, label), cause))?,
            );
        }
        let mut exempt_networks = Vec::new();
        for text in &settings.exempt {
            let describe_error =
                |cause| ConfigError::new(format!("exempt entry {:?}", get_excerpt(text)), cause);
            match parse_network(text) {
                Some(network) => exempt_networks.push(network),
                None => routes.push(parse_exempt_route(text).map_err(describe_error)?),
            }
        }
        let routes =
            Routes::new(routes).map_err(|cause| ConfigError::new("path patterns", cause))?;
        Ok(Self {
            has_single_charge: routes.is_trivial()
                && exempt_networks.is_empty()
                && !builder.exposes_status
                && has_single_charge(&rules[0]),
            #[cfg(feature = "actix")]
            inputs: super::inputs::Inputs::new(&rules, &resolver),
            rules,
            routes,
            exempt_networks,
            resolver,
            exposes_status: builder.exposes_status,
            needs_status: builder.exposes_status || headers != Headers::None,
            headers,
            #[cfg(feature = "redis")]
            redis,
            redis_location: settings.redis_location,
        })
    }

    /// Applies the rules' settings to their state.
    pub fn activate_rules(&self) {
        for rule in &self.rules {
            let (members, max_keys) = (rule.plan.get_members().iter(), rule.source.max_keys);
            #[cfg(feature = "redis")]
            if let Some((remote, server)) = rule.state.redis.as_ref().zip(self.redis.as_ref()) {
                let options = crate::redis::backend::BackendOptions {
                    max_keys,
                    prefetches: rule.source.prefetches,
                };
                let own =
                    members.filter_map(|member| Some((&*member.state, member.remote.as_ref()?)));
                remote.apply_settings(own, &rule.rates, server, options);
                continue;
            }
            rule.state.apply_settings(
                members.map(|member| (&*member.state, member.policy)),
                &rule.rates,
                max_keys,
            );
        }
    }

    /// Frees the state that only `previous` had.
    pub fn clear_removed_rates(&self, previous: &Self) {
        let collect_states = |compiled: &Self| {
            let states = compiled.rules.iter().flat_map(|rule| rule.rates.collect_states());
            states.map(|(_, state)| (Arc::as_ptr(&state), state)).collect::<HashMap<_, _>>()
        };
        let kept = collect_states(self);
        for (address, state) in collect_states(previous) {
            if let (Some(LocalStore::Keyed(table)), false) =
                (state.local.get(), kept.contains_key(&address))
            {
                table.clear_keys();
            }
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
