//! The last state that this process saw for each key. It refuses a flood without asking Redis,
//! gives the fallback its start, and restores a key that the server has lost.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, MutexGuard};

use super::script::ScriptPolicy;
use crate::KeyHasher;
use crate::algorithm::Debt;
use crate::rate::SECOND;
use crate::sync::lock_mutex;

const STRIPE_COUNT: usize = 16;

/// About 50 MiB over all stripes. Past it, the keys that have used least are forgotten.
const MAX_STRIPE_KEYS: usize = 12_500;

const PRUNE_INTERVAL: u64 = 10 * SECOND;

/// One member's state. Times are on the default clock, unless they say otherwise.
#[derive(Clone, Copy)]
pub struct CachedState {
    /// The reply that it came from.
    pub sequence: u64,
    pub policy: ScriptPolicy,
    pub debt: Debt,
    /// `debt.repaid_at` on the server's clock.
    pub server_repaid_at: u64,
    pub paused_until: u64,
    /// When a window's oldest permit expires, or earlier.
    pub next_expiry: u64,
    pub denial: Option<CachedDenial>,
    /// The fallback store that has been started from this state, or 0.
    pub fallback_id: u64,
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

#[derive(Default)]
pub struct StateCache {
    stripes: [Mutex<Stripe>; STRIPE_COUNT],
    hasher: KeyHasher,
}

#[derive(Default)]
struct Stripe {
    by_key: HashMap<Arc<[u8]>, CachedState, KeyHasher>,
    next_prune_at: u64,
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
        operation: impl FnOnce(&mut CachedState) -> T,
    ) -> Option<T> {
        self.lock_stripe(key).by_key.get_mut(key).map(operation)
    }

    pub fn store_state(&self, key: &Arc<[u8]>, state: CachedState, now: u64) {
        let mut stripe = self.lock_stripe(key);
        if let Some(cached) = stripe.by_key.get_mut(key) {
            if cached.sequence < state.sequence {
                *cached = state;
            }
        } else {
            stripe.by_key.insert(Arc::clone(key), state);
        }
        if now >= stripe.next_prune_at || stripe.by_key.len() > MAX_STRIPE_KEYS {
            stripe.by_key.retain(|_, state| state.debt.repaid_at.max(state.paused_until) > now);
            if stripe.by_key.len() > MAX_STRIPE_KEYS / 4 * 3 {
                let mut ranks: Vec<_> = stripe
                    .by_key
                    .values()
                    .map(|state| (state.debt.permits, state.sequence))
                    .collect();
                let (_, threshold, _) = ranks.select_nth_unstable(MAX_STRIPE_KEYS / 4);
                stripe.by_key.retain(|_, state| (state.debt.permits, state.sequence) >= *threshold);
            }
            let length = stripe.by_key.len();
            stripe.by_key.shrink_to(2 * length);
            stripe.next_prune_at = now + PRUNE_INTERVAL;
        }
    }

    pub fn remove_state(&self, key: &[u8]) {
        self.lock_stripe(key).by_key.remove(key);
    }
}
