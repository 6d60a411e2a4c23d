//! Keeps the table within its budget, and frees the memory of idle keys.
//!
//! A recovered key is the same as an unknown one, so evicting it loses nothing. When a full table
//! has too few of those, it evicts the least indebted keys, and keeps their debts as maxima by hash
//! that new keys start from. A key can then be refused early, but never exceeds its limit.
//! Paused keys go last, and pinned ones never.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;

use super::entry::{Debts, KeyEntry, Rank};
use super::guard::{NewState, ShardGuard};
use super::overflow::{DebtPolicy, OverflowCells, hash_key, raise_cell};
use super::plans::{DEFAULT_PLAN, PINNED_PLAN, Plan};
use super::shard::ShardTable;
use super::state::KeyState;
use super::table::KeyTable;
use crate::algorithm::Debt;
use crate::policy::Policy;
use crate::rate::SECOND;
use crate::store::{LockMode, MAX_MEMBERS};
use crate::sync::try_lock_mutex;

/// One step of a sweep stops after the shard that brings it to this many slots.
const SWEEP_STEP_SLOTS: usize = 2_048;

/// The time that a sweep waits for each slot visited, which bounds its share of the processor.
const SWEEP_NANOS_PER_SLOT: u64 = 1_000;

/// A key is kept for a second after it has recovered, plus this long for each key in the table,
/// since keys in a large table take longer to come round again.
const IDLE_NANOS_PER_KEY: u64 = 5_000;

/// A full shard evicts this share of its keys at once, which spreads the cost of a rebuild.
const EVICTED_SHARE_DIVISOR: usize = 8;

/// Up to this many keys, a shard evicts none that is more indebted than the new key.
const SMALL_SHARD_KEYS: usize = 64;

/// A sweep demotes entries once more than this share of a shard's keys can be.
const DEMOTED_SHARE_DIVISOR: usize = 64;

/// The overflow cells take at most this share of the budget.
pub const OVERFLOW_SHARE_DIVISOR: usize = 16;

impl<K: Hash + Eq + Clone, P: Policy, S: BuildHasher> KeyTable<K, P, S> {
    pub fn create_overflow_cells(
        &self,
        policy: &DebtPolicy,
        seed: Option<u64>,
        cell_count: usize,
    ) -> OverflowCells {
        OverflowCells::new(
            policy.clone(),
            seed,
            cell_count,
            self.get_budget().max_bytes / OVERFLOW_SHARE_DIVISOR as u64,
        )
    }

    /// Evicts the idle keys of the next few shards. Returns the range of steps taken, unless
    /// another thread is sweeping. A decision calls it, so it waits for no lock.
    #[cold]
    pub fn sweep_shards(&self, now: u64) -> Option<std::ops::Range<usize>> {
        let mut cursor = try_lock_mutex(&self.sweep_cursor)
            .filter(|_| now >= self.next_sweep_at.load(Relaxed))?;
        let idle_time = SECOND + self.usage.key_count.load(Relaxed) * IDLE_NANOS_PER_KEY;
        let (start, mut slot_count) = (*cursor, 0);
        // Keeps other callers on their fast path meanwhile.
        self.next_sweep_at.store(now.saturating_add(SECOND / 1_000), Relaxed);
        while slot_count < SWEEP_STEP_SLOTS && *cursor - start < self.shards.len() {
            let index = *cursor & self.shard_mask;
            *cursor += 1;
            let Some(cell) = try_lock_mutex(&self.shards[index]).filter(|cell| cell.is_some())
            else {
                continue;
            };
            let mut shard = ShardGuard { owner: self, index, cell };
            slot_count += shard.table.as_ref().map_or(1, |table| table.slots.len());
            shard.evict_recovered(now.saturating_sub(idle_time), now, LockMode::Bounded);
            shard.change_records(|shard| shard.drop_expired_records(now));
            let states = shard
                .table
                .iter()
                .filter(|table| table.has_entries())
                .flat_map(|table| table.iter_states(&self.plans));
            let demotable_count = states.filter(|(.., state)| shard.can_demote(state, now)).count();
            if shard.has_many_removed_keys()
                || demotable_count > shard.key_count / DEMOTED_SHARE_DIVISOR
            {
                shard.compact_table(now);
            }
            self.tables.free_replaced(index);
        }
        self.overflow.free_repaid(now);
        let pass_share = (*cursor - start) as u64 * SECOND / self.shards.len() as u64;
        self.next_sweep_at.store(
            now.saturating_add(pass_share.max(slot_count as u64 * SWEEP_NANOS_PER_SLOT)),
            Relaxed,
        );
        let steps = start..*cursor;
        *cursor %= 1 << 20;
        Some(steps)
    }
}

impl<K: Hash + Eq + Clone, P: Policy, S: BuildHasher> ShardGuard<'_, K, P, S> {
    pub fn describe_new_state(&self, state: &NewState<P>, now: u64) -> (Plan, Debts) {
        match state {
            NewState::Inline(word) => (word.plan, self.get_word_debts(word.plan, word.value, now)),
            NewState::Boxed(entry) => (entry.get_plan(), entry.get_debts(now)),
        }
    }

    fn get_word_debts(&self, plan: Plan, word: u64, now: u64) -> Debts {
        let algorithm = self.get_plan_policy(plan).and_then(P::as_inline);
        Debts::from_first(algorithm.expect("an inline key's plan is listed").get_debt(word, now))
    }

    /// What a new key starts from.
    #[inline]
    pub fn get_initial_debts<Q: Hash + ?Sized>(&self, key: &Q, now: u64) -> Debts {
        let members = [Debt { permits: u64::MAX, repaid_at: self.evicted_until }; MAX_MEMBERS];
        let mut debts = Debts { members, paused_until: 0 };
        if self.owner.overflow.has_debts(now) {
            self.owner.overflow.load_debts(key, &mut debts, &self.default.debt_policy, now);
        }
        debts
    }

    /// Keeps the debts of a key that the table has no room for.
    pub fn record_overflow_debts(&mut self, key: &K, plan: Plan, debts: &Debts, now: u64) {
        if debts.get_repayment_time() <= now {
            self.evicted_until = self.evicted_until.max(debts.get_repayment_time());
            return;
        }
        let (KeyTable { overflow, usage, .. }, policy) = (self.owner, &self.default.debt_policy);
        let cell_count = (usage.key_count.load(Relaxed) as usize / 6).max(1_024);
        overflow.raise_debts(
            plan != DEFAULT_PLAN,
            || self.owner.create_overflow_cells(policy, None, cell_count),
            |cells| raise_cell(cells, hash_key(cells.seed, key), debts, &policy.algorithms, now),
        );
        usage.overflow_count.fetch_add(1, Relaxed);
    }

    /// Retires and removes a live key, and returns its last debts.
    pub fn remove_slot(&mut self, table: &ShardTable<K, P>, index: usize, now: u64) -> Debts {
        let debts = match table.get_entry(index) {
            None => self.get_word_debts(
                table.get_plan(index),
                table.slots.get_word(index).retire_state(),
                now,
            ),
            Some(entry) => entry
                .evict_members(now, LockMode::Wait, |_| true)
                .expect("nothing stops the eviction"),
        };
        self.unlink_slots(table, [index]);
        debts
    }

    /// Removes keys whose states have been retired, and returns how many.
    #[inline]
    pub fn unlink_slots(
        &mut self,
        table: &ShardTable<K, P>,
        indices: impl IntoIterator<Item = usize>,
    ) -> usize {
        let (mut writer, mut count) = (table.slots.open_writer(), 0);
        indices.into_iter().for_each(|index| {
            self.record_removal(
                table.get_plan(index),
                table.get_entry(index).map(|entry| &**entry),
            );
            if self.key_ledgers.get_ledger(index).is_some() {
                self.change_records(|shard| shard.key_ledgers.take_ledger(index));
                self.has_foreign_grants = true;
            }
            writer.remove_key(index);
            count += 1;
        });
        self.key_count -= count;
        self.owner.usage.key_count.fetch_sub(count as u64, Relaxed);
        count
    }

    /// Keeps the key's next state from refunding grants that it would misread.
    #[inline]
    pub fn record_removal(&mut self, plan: Plan, entry: Option<&KeyEntry<P>>) {
        self.has_foreign_grants |= plan != DEFAULT_PLAN || entry.is_some();
        if let Some(entry) = entry {
            self.advance_sequence(entry.store.get_sequence());
        }
    }

    /// Evicts those of `states` that had recovered by `time` and are not charged meanwhile, and returns how many.
    #[inline]
    pub fn evict_states<'a>(
        &mut self,
        table: &ShardTable<K, P>,
        states: impl IntoIterator<Item = (usize, KeyState<'a, P>)>,
        [time, now]: [u64; 2],
        lock_mode: LockMode,
    ) -> usize {
        let indices = states.into_iter().filter_map(
            #[inline(always)]
            move |(index, state)| match state.get_plan() {
                PINNED_PLAN => None,
                _ => state.evict_unused([time, now], time, lock_mode).map(|_| index),
            },
        );
        let count = self.unlink_slots(table, indices);
        if count > 0 {
            self.evicted_until = self.evicted_until.max(time);
        }
        count
    }

    /// As `evict_states`, for every key.
    pub fn evict_recovered(&mut self, time: u64, now: u64, lock_mode: LockMode) -> usize {
        let Some(table) = self.table.clone() else { return 0 };
        let states = table.iter_states(&self.owner.plans).map(|(index, _, state)| (index, state));
        self.evict_states(&table, states, [time, now], lock_mode)
    }

    /// Evicts a share of the shard's keys, and returns whether there were any to evict.
    #[cold]
    fn evict_key_fraction(&mut self, new_rank: Option<Rank>, now: u64) -> bool {
        let target_count = (self.key_count / EVICTED_SHARE_DIVISOR).max(1);
        let recovered_count = self.evict_recovered(now, now, LockMode::Wait);
        let Some(table) = self.table.clone().filter(|_| recovered_count < target_count) else {
            return recovered_count > 0;
        };
        let max_rank = new_rank.filter(|_| self.key_count <= SMALL_SHARD_KEYS);
        let mut candidates = Vec::with_capacity(self.key_count);
        for (index, key, state) in table.iter_states(&self.owner.plans) {
            let (rank, plan) = (state.get_debts(now).get_rank(now), state.get_plan());
            if plan != PINNED_PLAN && max_rank.is_none_or(|max_rank| rank <= max_rank) {
                candidates.push((rank, index, key, plan));
            }
        }
        let victim_count = (target_count - recovered_count).min(candidates.len());
        if victim_count < candidates.len() {
            candidates.select_nth_unstable_by_key(victim_count, |(rank, ..)| *rank);
        }
        for &(_, index, key, plan) in &candidates[..victim_count] {
            let debts = self.remove_slot(&table, index, now);
            self.record_overflow_debts(key, plan, &debts, now);
        }
        recovered_count + victim_count > 0
    }

    #[inline]
    fn has_free_slot(&self) -> bool {
        self.table
            .as_ref()
            .is_some_and(|table| self.used_slot_count < table.slots.get_key_capacity())
    }

    #[inline]
    fn fits_budget(&self, added_bytes: u64) -> bool {
        added_bytes == 0
            || self.owner.usage.bytes.load(Relaxed) + added_bytes
                <= self.owner.get_budget().max_bytes
    }

    /// Grows the table to hold `key_capacity` keys, if the budget allows.
    #[cfg(feature = "serde")]
    pub fn reserve_slots(&mut self, key_capacity: usize) {
        let growth_bytes = self.get_growth_bytes(key_capacity);
        if growth_bytes > 0 && self.fits_budget(growth_bytes) {
            self.rebuild_table(key_capacity);
        }
    }

    /// Counts one more key and makes a free slot for it, unless the budget has no room.
    #[inline]
    pub fn claim_capacity(&mut self, bytes: u64, state: &NewState<P>, now: u64) -> bool {
        let is_over_count = self.owner.usage.key_count.fetch_add(1, Relaxed)
            >= self.owner.get_budget().max_keys as u64;
        if !is_over_count && self.has_free_slot() && self.fits_budget(bytes) {
            return true;
        }
        // Given back meanwhile, so that a panic in the user's key leaves no claim.
        self.owner.usage.key_count.fetch_sub(1, Relaxed);
        self.free_capacity(bytes, state, now)
    }

    #[cold]
    fn free_capacity(&mut self, bytes: u64, state: &NewState<P>, now: u64) -> bool {
        let (usage, max_keys) = (&self.owner.usage, self.owner.get_budget().max_keys as u64);
        let (plan, debts) = self.describe_new_state(state, now);
        let new_rank = (plan != PINNED_PLAN).then(|| debts.get_rank(now));
        loop {
            // Room for a sixteenth more, so that removals alone do not cause a rebuild each.
            let key_capacity = self.key_count + 1 + self.key_count / 16;
            let growth_bytes =
                if self.has_free_slot() { 0 } else { self.get_growth_bytes(key_capacity) };
            let fits_budget = self.fits_budget(bytes + growth_bytes);
            if fits_budget && usage.key_count.load(Relaxed) < max_keys {
                if !self.has_free_slot() {
                    self.rebuild_table(key_capacity);
                }
                if usage
                    .key_count
                    .fetch_update(Relaxed, Relaxed, |count| (count < max_keys).then_some(count + 1))
                    .is_ok()
                {
                    return true;
                }
            } else if self.evict_key_fraction(new_rank, now) {
                if !fits_budget {
                    self.rebuild_table(self.key_count + 1);
                }
            } else if plan == PINNED_PLAN {
                // Nothing else could keep its policy.
                if !self.has_free_slot() {
                    self.rebuild_table(key_capacity);
                }
                usage.key_count.fetch_add(1, Relaxed);
                return true;
            } else {
                return false;
            }
        }
    }

    /// Counts the present memory of the slot's entry, and evicts keys if that or its ledger exceeds the budget.
    pub fn recount_slot(&mut self, table: &ShardTable<K, P>, index: usize, now: u64) {
        let has_ledger = self.key_ledgers.get_ledger(index).is_some();
        if has_ledger || table.get_entry(index).is_some_and(|entry| self.count_entry_bytes(entry)) {
            self.evict_excess(now);
        }
    }

    /// Returns whether the entry has grown.
    pub fn count_entry_bytes(&mut self, entry: &KeyEntry<P>) -> bool {
        let (previous_bytes, bytes) = entry.recount_bytes();
        self.set_bytes((self.bytes + bytes).saturating_sub(previous_bytes));
        bytes > previous_bytes
    }

    pub fn evict_excess(&mut self, now: u64) {
        while !self.fits_budget(1) && self.evict_key_fraction(None, now) {
            self.rebuild_table(self.key_count);
        }
    }
}
