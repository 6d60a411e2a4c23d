//! What the HTTP and Redis front ends need of a key table besides its public methods.

// A build has any of those front ends, or none.
#![allow(dead_code)]

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use super::entry::Debts;
use super::guard::NewState;
use super::{KeyHandle, KeyedLimiter};
use crate::algorithm::{Debt, QuotaStatus};
use crate::clock::Clock;
use crate::limiter::limit::Limit;
use crate::outcome::Denied;
use crate::policy::Policy;
use crate::store::MAX_MEMBERS;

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
    /// As `try_acquire_n`, but also returns the status that the grant left, if `needs_status` is set.
    #[inline(always)]
    pub(crate) fn try_acquire_with_status(
        &self,
        permits: u64,
        as_of: Option<u64>,
        needs_status: bool,
    ) -> Result<(crate::Grant, Option<QuotaStatus>), Denied> {
        let mut status = None;
        let grant = self.try_acquire_observed(permits, as_of, |algorithm, word, now| {
            status = needs_status.then(|| algorithm.get_status(word, now));
        })?;
        Ok((grant, status.or_else(|| needs_status.then(|| { *self }.get_quota()))))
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
