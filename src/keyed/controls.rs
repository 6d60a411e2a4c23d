//! What the HTTP and Redis front ends need of a key table besides its public methods.

// A build has any of those front ends, or none.
#![allow(dead_code)]

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use super::decision::KeySlot;
use super::entry::Debts;
use super::guard::NewState;
use super::plans::DEFAULT_PLAN;
use super::{KeyHandle, KeyedLimiter};
use crate::algorithm::{Debt, QuotaStatus, Request};
use crate::clock::Clock;
use crate::limiter::limit::Limit;
use crate::outcome::Denied;
use crate::policy::Policy;
use crate::store::MAX_MEMBERS;
use crate::store::multi::Probe;

impl<K: Hash + Eq + Clone, P: Policy, C: Clock, S: BuildHasher> KeyedLimiter<K, P, C, S> {
    /// A limiter with this cap, or with the default budget.
    pub(crate) fn with_optional_max_keys(self, max_keys: Option<usize>) -> Self {
        max_keys.into_iter().fold(self, Self::with_max_keys)
    }

    /// Changes the cap of a table in use. `None` restores the default budget.
    pub(crate) fn set_max_keys(&self, max_keys: Option<usize>) {
        self.table.set_budget(Self::compute_budget(&self.get_policy(), max_keys, None));
    }

    /// Forgets every key, and frees the table's memory.
    pub(crate) fn clear_keys(&self) {
        for mut shard in self.table.iter_shards() {
            if let Some(table) = shard.table.clone() {
                let now = self.timeline.read_time();
                table
                    .slots
                    .iter_keys()
                    .for_each(|(index, ..)| _ = shard.remove_slot(&table, index, now));
            }
            shard.rebuild_table(0);
        }
        self.table.overflow.free_repaid(u64::MAX);
    }
}

impl<K, Q, P, C, S> KeyHandle<'_, K, Q, P, C, S>
where
    K: Hash + Eq + Clone + Borrow<Q>,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    P: Policy,
    C: Clock,
    S: BuildHasher,
{
    /// As `probe_request`, with the key's slot in `limiter`, which is this handle's, if it needs no change for the request.
    pub(crate) fn probe_and_keep_slot<'a>(
        &self,
        limiter: &'a KeyedLimiter<K, P, C, S>,
        permits: u64,
        max_wait: u64,
    ) -> (Probe, Option<KeySlot<'a, K, P>>) {
        let (keys, time) = (&limiter.table, limiter.timeline.get_reader());
        if let Some(table) = keys.tables.try_load_cell(keys.get_shard_index(self.hash))
            && let Some((index, word)) =
                table.slots.find_key(self.hash, |stored| stored.borrow() == self.key)
            && let Some(state) = table.get_state(&keys.plans, index, word)
            && self.accepts_state(&state, DEFAULT_PLAN, &time)
            && let Ok(probe) = self.probe_state(state, &Request::new(permits, max_wait), &time)
        {
            return (probe, Some(KeySlot { table, index }));
        }
        (self.probe_request(permits, max_wait), None)
    }

    /// As `try_acquire_n`, and `observe` gets the status that the grant left.
    #[inline(always)]
    pub(crate) fn try_acquire_with_status(
        &self,
        found: Option<KeySlot<'_, K, P>>,
        permits: u64,
        as_of: Option<u64>,
        mut observe: Option<impl FnOnce(QuotaStatus)>,
    ) -> Result<crate::Grant, Denied> {
        let grant = self.try_acquire_observed(
            found,
            permits,
            as_of,
            #[inline(always)]
            |algorithm, word, now| {
                if let Some(observe) = observe.take() {
                    observe(algorithm.get_status(word, now));
                }
            },
        )?;
        if let Some(observe) = observe {
            observe({ *self }.get_quota());
        }
        Ok(grant)
    }

    /// Starts the key afresh from `debts`, whose times count from now, and from a pause.
    pub(crate) fn replace_state(&self, debts: [Debt; MAX_MEMBERS], paused_for: u64) {
        self.limiter.reset(self.key);
        let (mut shard, now) = (self.lock_shard(), self.limiter.timeline.read_time());
        let members =
            debts.map(|debt| Debt { repaid_at: now.saturating_add(debt.repaid_at), ..debt });
        if shard.find_slot(self.hash, self.key).is_none() {
            let policy = self.policy.unwrap_or(shard.default.policy);
            let debts = Debts { members, paused_until: 0 };
            let entry = shard.create_entry(
                (self.hash, self.key),
                &policy,
                shard.select_plan(self.policy.as_ref()),
                now,
                debts.get_origins(),
            );
            entry.store.extend_pause(now.saturating_add(paused_for));
            shard.insert_key(self.hash, self.key.to_owned(), NewState::Boxed(Arc::new(entry)), now);
        }
    }
}
