//! What this process knows of each key. It refuses a flood without asking Redis, gives the fallback
//! its start, and restores a key that the server has lost.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use smallvec::{SmallVec, smallvec};

use super::policy::RemotePolicy;
use super::prefetch::Stock;
use super::report::Unreported;
use crate::KeyHasher;
use crate::algorithm::Debt;
use crate::outcome::Denied;
use crate::rate::SECOND;
use crate::sync::lock_mutex;

const STRIPE_COUNT: usize = 16;

/// About 60 MiB over all stripes. Past it, the keys that have used least are forgotten.
const MAX_STRIPE_KEYS: usize = 12_500;

const PRUNE_INTERVAL: u64 = 10 * SECOND;

/// At its cap, the cache is searched for expired keys once in this many nanoseconds for each key.
const SWEEP_INTERVAL_PER_KEY: u64 = 10_000;

/// Times are on the default clock, unless they say otherwise.
pub struct KeyState {
    pub policy: Arc<RemotePolicy>,
    /// The server's time and the sequence number of the reply that `members` came from.
    pub reply_order: Option<(u64, u64)>,
    pub members: SmallVec<[MemberState; 1]>,
    pub paused_until: u64,
    pub denial: Option<CachedDenial>,
    /// From then on it says nothing, and the key is gone from Redis unless others use it.
    pub expires_at: u64,
    /// Whether the key counts towards `max_keys`.
    is_counted: bool,
    /// The fallback store whose state for the key is current, or 0.
    pub fallback_id: u64,
    /// Redis has known the fallback's grants since then.
    pub reported_at: u64,
    pub unreported: Option<Box<Unreported>>,
    pub stock: Option<Box<Stock>>,
}

#[derive(Clone, Copy, Default)]
pub struct MemberState {
    pub debt: Debt,
    /// `debt.repaid_at` on the server's clock.
    pub server_repaid_at: u64,
    /// When a window's oldest permit expires, or earlier.
    pub next_expiry: u64,
}

#[derive(Clone, Copy)]
pub struct CachedDenial {
    pub permits: u64,
    /// Redis answered between the two timestamps that these count from.
    pub earliest_ready_at: u64,
    pub latest_ready_at: u64,
    /// Redis is asked again then, so that another process's reset or refund is seen.
    pub expires_at: u64,
}

impl KeyState {
    /// The refusal, if it is known without asking Redis.
    #[inline]
    pub fn check_denial(
        &self,
        policy: &RemotePolicy,
        permits: u64,
        max_wait: u64,
        now: u64,
    ) -> Option<Denied> {
        let denial = self.denial.as_ref()?;
        let is_refused = denial.permits == permits
            && now < denial.expires_at
            && denial.earliest_ready_at > now.saturating_add(max_wait)
            && self.policy.is_same_as(policy);
        is_refused.then(|| Denied { wait: denial.latest_ready_at - now })
    }

    /// Whether Redis knew every grant of the fallback when it decided a call that was made at this time.
    pub fn was_reported_by(&self, requested_at: u64) -> bool {
        self.unreported.is_none() && requested_at > self.reported_at
    }

    fn get_rank(&self) -> (bool, u64, Option<(u64, u64)>) {
        let unreported =
            self.unreported.as_ref().map_or(0, |unreported| unreported.count_permits());
        (self.is_counted, self.members[0].debt.permits.saturating_add(unreported), self.reply_order)
    }
}

#[derive(Default)]
pub struct StateCache {
    stripes: [Mutex<Stripe>; STRIPE_COUNT],
    hasher: KeyHasher,
    /// The keys that count towards `max_keys`.
    counted_count: AtomicUsize,
    next_sweep_at: AtomicU64,
}

#[derive(Default)]
struct Stripe {
    by_key: HashMap<Arc<[u8]>, KeyState, KeyHasher>,
    next_prune_at: u64,
    prune_at_length: usize,
}

impl StateCache {
    #[inline]
    fn lock_stripe(&self, key: &[u8]) -> MutexGuard<'_, Stripe> {
        lock_mutex(&self.stripes[self.hasher.hash_one(key) as usize % STRIPE_COUNT])
    }

    #[inline]
    pub fn with_state<T>(
        &self,
        key: &[u8],
        operation: impl FnOnce(&mut KeyState) -> T,
    ) -> Option<T> {
        self.lock_stripe(key).by_key.get_mut(key).map(operation)
    }

    /// As `with_state`, with an unused state for an unknown key.
    pub fn open_state<T>(
        &self,
        key: &Arc<[u8]>,
        policy: &Arc<RemotePolicy>,
        now: u64,
        operation: impl FnOnce(&mut KeyState) -> T,
    ) -> T {
        let mut stripe = self.lock_stripe(key);
        if now >= stripe.next_prune_at || stripe.by_key.len() > stripe.prune_at_length {
            self.prune_stripe(&mut stripe, now);
        }
        if let Some(state) = stripe.by_key.get_mut(key) {
            return operation(state);
        }
        operation(stripe.by_key.entry(Arc::clone(key)).or_insert(KeyState {
            policy: Arc::clone(policy),
            reply_order: None,
            members: smallvec![MemberState::default(); policy.members.len()],
            paused_until: 0,
            denial: None,
            expires_at: 0,
            is_counted: false,
            fallback_id: 0,
            reported_at: 0,
            unreported: None,
            stock: None,
        }))
    }

    fn prune_stripe(&self, stripe: &mut Stripe, now: u64) {
        stripe.by_key.retain(|_, state| {
            self.counted_count
                .fetch_sub((state.is_counted && state.expires_at <= now).into(), Relaxed);
            state.expires_at > now
        });
        if stripe.by_key.len() > MAX_STRIPE_KEYS / 4 * 3 {
            let mut ranks: Vec<_> = stripe.by_key.values().map(KeyState::get_rank).collect();
            let (_, threshold, _) = ranks.select_nth_unstable(MAX_STRIPE_KEYS / 4);
            stripe.by_key.retain(|_, state| state.is_counted || state.get_rank() > *threshold);
        }
        let length = stripe.by_key.len();
        stripe.by_key.shrink_to(2 * length);
        stripe.next_prune_at = now + PRUNE_INTERVAL;
        stripe.prune_at_length = MAX_STRIPE_KEYS.max(length + length / 4);
    }

    /// Whether the key may be created in Redis. It then counts until `counted_until` at least.
    pub fn count_key(&self, state: &mut KeyState, max_keys: usize, counted_until: u64) -> bool {
        let add_key = |count| (count < max_keys).then_some(count + 1);
        state.is_counted =
            state.is_counted || self.counted_count.fetch_update(Relaxed, Relaxed, add_key).is_ok();
        if state.is_counted {
            state.expires_at = state.expires_at.max(counted_until);
        }
        state.is_counted
    }

    /// Makes room under `max_keys`, unless that was tried a moment ago.
    pub fn sweep_expired(&self, max_keys: usize, now: u64) {
        let interval = SWEEP_INTERVAL_PER_KEY * (max_keys as u64).clamp(10_000, 100_000);
        let start_sweep = |time| (now >= time).then_some(now + interval);
        if self.counted_count.load(Relaxed) >= max_keys
            && self.next_sweep_at.fetch_update(Relaxed, Relaxed, start_sweep).is_ok()
        {
            self.stripes.iter().for_each(|stripe| self.prune_stripe(&mut lock_mutex(stripe), now));
        }
    }

    pub fn visit_states(&self, mut visit: impl FnMut(&Arc<[u8]>, &mut KeyState)) {
        for stripe in &self.stripes {
            lock_mutex(stripe).by_key.iter_mut().for_each(|(key, state)| visit(key, state));
        }
    }
}
