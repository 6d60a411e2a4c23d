//! A rule's state, which outlives reloads.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::client_key::ClientKey;
use super::concurrency::InFlightCounts;
use super::rates::{LocalStore, RateState, RuleRates};
use super::timer::RuleClock;
use crate::http::request::key::KeyValue;
use crate::sync::lock_mutex;
use crate::{AnyPolicy, KeyedLimiter, Limiter, Rate, TokenBucket};

/// The text of more keys than this, or of a longer one, is not kept.
const MAX_NAME_COUNT: usize = 16_384;
const MAX_NAME_BYTES: usize = 256;

pub struct RuleState {
    /// Granted, then refused. Plain counters that order nothing.
    pub counts: CachePadded<[AtomicU64; 2]>,
    /// Granted, refused, and refused in a dry run. Registered on first use, after the recorder.
    #[cfg(feature = "metrics")]
    pub counters: [OnceLock<metrics::Counter>; 3],
    /// Whether it has one key under one policy, and so needs no table.
    pub is_global: bool,
    clock: RuleClock,
    max_keys: Mutex<Option<usize>>,
    /// In process, the keys that are blocked. Decisions do not read it, but a new store starts from it.
    blocks: OnceLock<Box<KeyedLimiter<u128, TokenBucket, RuleClock>>>,
    pub in_flight: OnceLock<Arc<InFlightCounts>>,
    /// The text of keys that have been refused, by their digests.
    pub key_names: Mutex<HashMap<u128, String>>,
    #[cfg(feature = "redis")]
    pub redis: Option<super::remote::RemoteRule>,
}

impl RuleState {
    pub fn new(clock: RuleClock, is_global: bool) -> Self {
        Self {
            counts: Default::default(),
            #[cfg(feature = "metrics")]
            counters: Default::default(),
            is_global,
            clock,
            max_keys: Mutex::default(),
            blocks: OnceLock::new(),
            in_flight: OnceLock::new(),
            key_names: Mutex::default(),
            #[cfg(feature = "redis")]
            redis: None,
        }
    }

    /// Applies a rule's settings, which a reload may have changed.
    pub fn apply_settings<'a>(
        &self,
        own: impl Iterator<Item = (&'a RateState, AnyPolicy)>,
        rates: &RuleRates,
        max_keys: Option<usize>,
    ) {
        *lock_mutex(&self.max_keys) = max_keys;
        for (state, policy) in own {
            match state.local.get() {
                None => _ = self.open_store(state, &policy),
                Some(LocalStore::Global(limiter)) if limiter.get_policy() == policy => {}
                Some(LocalStore::Global(limiter)) => limiter.set_policy(policy),
                Some(LocalStore::Keyed(table)) => table.set_policy(policy),
            }
        }
        rates.visit_tables(|table| table.set_max_keys(max_keys));
    }

    #[inline(always)]
    pub fn open_store<'a>(&self, state: &'a RateState, policy: &AnyPolicy) -> &'a LocalStore {
        state.local.get_or_init(|| self.create_store(*policy))
    }

    #[cold]
    fn create_store(&self, policy: AnyPolicy) -> LocalStore {
        let store = match self.is_global {
            true => LocalStore::Global(Box::new(Limiter::with_clock(policy, self.clock.clone()))),
            false => LocalStore::Keyed(self.create_table(policy)),
        };
        for (key, status) in
            self.blocks.get().into_iter().flat_map(|blocks| blocks.iter_limited_keys())
        {
            store.pause_key(key, status.reset_after);
        }
        store
    }

    fn create_table<P: crate::Policy>(&self, policy: P) -> Box<KeyedLimiter<u128, P, RuleClock>> {
        let table = KeyedLimiter::with_clock(policy, self.clock.clone());
        Box::new(table.with_optional_max_keys(*lock_mutex(&self.max_keys)))
    }

    /// In process.
    pub fn block_key(&self, rates: &RuleRates, key: u128, duration: u64) {
        let duration = Duration::from_nanos(duration);
        let blocks =
            self.blocks.get_or_init(|| self.create_table(TokenBucket::new(Rate::per_second(1))));
        blocks.select_key(&key).pause_grants(duration);
        rates.visit_stores(|store| store.pause_key(key, duration));
    }

    /// In process.
    pub fn reset_key(&self, rates: &RuleRates, key: u128) {
        self.blocks.get().into_iter().for_each(|blocks| blocks.reset(&key));
        rates.visit_stores(|store| match store {
            LocalStore::Global(limiter) => limiter.reset(),
            LocalStore::Keyed(table) => table.reset(&key),
        });
    }

    #[inline(always)]
    pub fn is_remote(&self) -> bool {
        #[cfg(feature = "redis")]
        return self.redis.is_some();
        #[cfg(not(feature = "redis"))]
        false
    }

    #[inline(always)]
    pub fn create_key(&self, value: KeyValue<'_>) -> ClientKey {
        ClientKey::new(value, self.is_remote())
    }

    pub fn record_key_name(&self, digest: u128, get_name: impl FnOnce() -> String) {
        if lock_mutex(&self.key_names).contains_key(&digest) {
            return;
        }
        let (name, mut names) = (get_name(), lock_mutex(&self.key_names));
        // A key that is still limited is named again by its next refusal.
        if names.len() >= MAX_NAME_COUNT {
            names.clear();
        }
        names.extend((name.len() <= MAX_NAME_BYTES).then_some((digest, name)));
    }
}
