//! A rule on Redis: its keys, and its limit for each rate and kind of state.
//!
//! A plan of one rate has the rule's *plain* key, so a change of its period keeps the state. In a list, each
//! rate has a key for its period, which starts as a copy of the plain one if that has the period.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};

use super::client_key::ClientKey;
use super::rates::{MAX_RATE_COUNT, RateId, RateState, RuleRates};
use crate::error::Checked;
use crate::rate::SECOND;
use crate::redis::Server;
use crate::redis::backend::{BackendOptions, RedisBackend, RemoteKey};
use crate::redis::keys::{KeyNaming, RateKeys, get_kind_index};
use crate::redis::policy::RemotePolicy;
use crate::sync::lock_mutex;
use crate::{AnyPolicy, FixedWindow, Rate, SlidingWindow, Status, TokenBucket};

pub struct RemoteRule {
    naming: KeyNaming,
    /// A reload can change them.
    settings: Mutex<(Server, BackendOptions)>,
    /// Decisions that the fallback has made, for any of the rule's rates.
    pub fallback_count: Arc<AtomicU64>,
}

fn format_period_suffix(RateId { period, rank }: RateId) -> String {
    if rank == 0 { format!("p{period}") } else { format!("p{period}-{rank}") }
}

/// Release 0.2 kept a list's states by their position, from the longest period down.
fn format_position_suffix(position: usize) -> String {
    if position == 0 { String::new() } else { format!("r{position}") }
}

pub fn create_policy(
    policy: AnyPolicy,
    id: RateId,
    position: usize,
    is_single: bool,
) -> Checked<Arc<RemotePolicy>> {
    let keys = match is_single {
        true => RateKeys { preferred: Some(format_period_suffix(id)), ..RateKeys::default() },
        false => RateKeys {
            own: format_period_suffix(id),
            preferred: None,
            sources: [Some(format_position_suffix(position)), (position > 0).then(String::new)],
            skips_legacy_key: position > 0,
        },
    };
    RemotePolicy::with_keys(policy, keys)
}

impl RemoteRule {
    pub fn new(server: Server, naming: KeyNaming) -> Self {
        Self {
            naming,
            settings: Mutex::new((server, BackendOptions::default())),
            fallback_count: Arc::default(),
        }
    }

    fn open_backend<'a>(
        &self,
        state: &'a RateState,
        policy: &Arc<RemotePolicy>,
    ) -> &'a Arc<RedisBackend> {
        state.remote[get_kind_index(&policy.members[0].policy)].get_or_init(|| {
            let (server, options) = lock_mutex(&self.settings).clone();
            let fallback_count = Arc::clone(&self.fallback_count);
            let backend =
                RedisBackend::new(server.clone(), &self.naming, Arc::clone(policy), fallback_count);
            backend.apply_settings(&server, options);
            backend
        })
    }

    /// Makes the rule's own rates the defaults, for queued and unsettled requests too.
    pub fn apply_settings<'a>(
        &self,
        own: impl Iterator<Item = (&'a RateState, &'a Arc<RemotePolicy>)>,
        rates: &RuleRates,
        server: &Server,
        options: BackendOptions,
    ) {
        *lock_mutex(&self.settings) = (server.clone(), options);
        own.for_each(|(state, policy)| {
            self.open_backend(state, policy).replace_default_policy(Arc::clone(policy))
        });
        collect_backends(rates).iter().for_each(|backend| backend.apply_settings(server, options));
    }

    /// `is_default` is whether the policy is the rule's own.
    pub fn select_key(
        &self,
        state: &RateState,
        policy: &Arc<RemotePolicy>,
        is_default: bool,
        key: &ClientKey,
    ) -> RemoteKey {
        let backend = self.open_backend(state, policy);
        let base = backend.create_base_key(key.remote.as_deref().unwrap_or_default().as_bytes());
        RemoteKey {
            supplied_policy: (!is_default).then(|| Arc::clone(policy)),
            ..RemoteKey::new(backend, base[..].into())
        }
    }

    /// The client under every algorithm, and every period that is known here or is common, since
    /// any replica may have given it any plan.
    pub fn collect_keys(&self, rates: &RuleRates, key: &ClientKey) -> Vec<RemoteKey> {
        let (states, rate) = (rates.collect_states(), Rate::per_second(1));
        let periods = [1, 60, 3_600, 86_400, 604_800].map(|seconds| seconds * SECOND).into_iter();
        #[cfg(feature = "calendar")]
        let periods = periods.chain([FixedWindow::per_month(1).get_rate().period]);
        let common = periods.map(|period| format_period_suffix(RateId { period, rank: 0 }));
        let common = common.chain((0..MAX_RATE_COUNT).map(format_position_suffix));
        let known = states.iter().map(|(id, state)| (format_period_suffix(*id), state));
        let mut keys = Vec::new();
        for (own, state) in
            known.chain(common.zip(states.first().map(|(_, state)| state).into_iter().cycle()))
        {
            let policies: [AnyPolicy; 3] = [
                TokenBucket::new(rate).into(),
                SlidingWindow::new(rate).into(),
                FixedWindow::new(rate).into(),
            ];
            keys.extend(policies.into_iter().filter_map(|policy| {
                let keys = RateKeys { own: own.clone(), ..RateKeys::default() };
                Some(self.select_key(
                    state,
                    &RemotePolicy::with_keys(policy, keys).ok()?,
                    false,
                    key,
                ))
            }));
        }
        keys
    }

    #[cfg(feature = "metrics")]
    pub fn is_degraded(&self) -> bool {
        lock_mutex(&self.settings).0.is_degraded()
    }
}

pub fn collect_backends(rates: &RuleRates) -> Vec<Arc<RedisBackend>> {
    let states = rates.collect_states();
    states.iter().flat_map(|(_, state)| &state.remote).filter_map(OnceLock::get).cloned().collect()
}

/// Each key that this process knows, as it last saw it.
pub fn collect_cached_keys(rates: &RuleRates) -> Vec<(ClientKey, Status)> {
    let statuses =
        collect_backends(rates).into_iter().flat_map(|backend| backend.collect_cached_statuses());
    let create_key = |name: String| ClientKey { local: 0, remote: Some(name.into()) };
    statuses.map(|(name, status)| (create_key(name), status)).collect()
}
