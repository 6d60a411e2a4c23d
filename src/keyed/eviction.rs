//! Keeps the table within its budget, and frees the memory of idle keys.
//!
//! A recovered key is the same as an unknown one, so evicting it loses nothing. When a full table
//! has too few of those, it evicts the least indebted keys, and keeps their debts as maxima by hash
//! that new keys start from. A key can then be refused early, but never exceeds its limit.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::entry::{Debts, KeyEntry, PINNED_POLICY};
use super::overflow::{DebtPolicy, OverflowCells, hash_key, raise_cell};
use super::shard::ShardTable;
use super::table::{KeyTable, NewState, ShardGuard};
use crate::algorithm::Debt;
use crate::policy::Policy;
use crate::rate::SECOND;
use crate::store::MAX_MEMBERS;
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

/// Orders keys by how much evicting them would lose.
fn rank_debts(debts: &Debts, now: u64) -> (u64, u64) {
    let live = debts.iter().filter(|debt| debt.repaid_at > now);
    live.fold((0, 0), |(permits, time), debt| {
        (debt.permits.saturating_add(permits), debt.repaid_at.max(time))
    })
}

fn get_repayment_time(debts: &Debts) -> u64 {
    debts.iter().map(|debt| debt.repaid_at).max().unwrap_or(0)
}

impl<K: Hash + Eq + Clone, P: Policy, S: BuildHasher> KeyTable<K, P, S> {
    pub fn create_overflow_cells(
        &self,
        policy: &DebtPolicy,
        seed: Option<u64>,
        cell_count: usize,
    ) -> OverflowCells {
        OverflowCells::new(policy.clone(), seed, cell_count, self.get_budget().max_bytes / 8)
    }

    /// Evicts the idle keys of the next few shards. Returns the range of steps taken, unless
    /// another thread is sweeping.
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
            let record_bytes = shard.get_record_bytes();
            shard.remove_expired_records(now);
            shard.set_bytes((shard.bytes + shard.get_record_bytes()).saturating_sub(record_bytes));
            shard.evict_recovered(now.saturating_sub(idle_time), now);
            if 4 * (shard.used_slot_count - shard.key_count) > shard.key_count {
                shard.rebuild_table(shard.key_count);
            }
        }
        self.tables.free_replaced();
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
    pub fn get_new_debts(&self, state: &NewState<P>, now: u64) -> Debts {
        match state {
            NewState::Inline(word) => self.get_inline_debts(*word, now),
            NewState::Boxed(entry) => entry.get_debts(now),
        }
    }

    fn get_inline_debts(&self, word: u64, now: u64) -> Debts {
        let debt = self.default.policy.as_inline().map(|algorithm| algorithm.get_debt(word, now));
        [debt.unwrap_or_default(), Debt::default(), Debt::default(), Debt::default()]
    }

    /// What a new key starts from.
    #[inline]
    pub fn get_initial_debts<Q: Hash + ?Sized>(&self, key: &Q, now: u64) -> Debts {
        let mut debts = [Debt { permits: u64::MAX, repaid_at: self.evicted_until }; MAX_MEMBERS];
        if self.owner.overflow.has_debts(now) {
            self.owner.overflow.load_debts(key, &mut debts, &self.default.debt_policy, now);
        }
        debts
    }

    /// Keeps the debts of a key that the table has no room for.
    pub fn record_overflow_debts(
        &mut self,
        key: &K,
        entry: Option<&Arc<KeyEntry<P>>>,
        debts: &Debts,
        now: u64,
    ) {
        if get_repayment_time(debts) <= now {
            self.evicted_until = self.evicted_until.max(get_repayment_time(debts));
            return;
        }
        let (KeyTable { overflow, usage, .. }, policy) = (self.owner, &self.default.debt_policy);
        let is_foreign = entry.is_some_and(|entry| {
            entry.get_policy_version() != policy.version || entry.store.get_pause_end() > now
        });
        let cell_count = (usage.key_count.load(Relaxed) as usize / 6).max(1_024);
        overflow.raise_debts(
            is_foreign,
            || self.owner.create_overflow_cells(policy, None, cell_count),
            |cells| raise_cell(cells, hash_key(cells.seed, key), debts, &policy.algorithms, now),
        );
        usage.overflow_count.fetch_add(1, Relaxed);
    }

    /// Retires and removes a live key, and returns its last debts. `is_reset` voids its grants.
    pub fn remove_slot<Q: Hash + ?Sized>(
        &mut self,
        table: &ShardTable<K, P>,
        index: usize,
        key: &Q,
        is_reset: bool,
        now: u64,
    ) -> Debts {
        let debts = match table.get_entry(index) {
            None => self.get_inline_debts(table.slots.get_word(index).retire_state(), now),
            Some(entry) => entry.evict_members(now),
        };
        self.unlink_slot(table, index, key, is_reset, &debts, now);
        debts
    }

    /// Removes a key whose state has been retired with these debts.
    fn unlink_slot<Q: Hash + ?Sized>(
        &mut self,
        table: &ShardTable<K, P>,
        index: usize,
        key: &Q,
        is_reset: bool,
        debts: &Debts,
        now: u64,
    ) {
        self.record_removal(table.get_entry(index), key, is_reset, debts, now);
        table.slots.open_writer().remove_key(index);
        self.key_count -= 1;
        self.owner.usage.key_count.fetch_sub(1, Relaxed);
    }

    /// Keeps the key's next state from refunding grants that it would misread.
    pub fn record_removal<Q: Hash + ?Sized>(
        &mut self,
        entry: Option<&Arc<KeyEntry<P>>>,
        key: &Q,
        is_reset: bool,
        debts: &Debts,
        now: u64,
    ) {
        let sequence = entry.map(|entry| entry.store.get_sequence());
        let ledger_expiry = entry.map_or(0, |entry| entry.get_ledger_expiry(now));
        let had_only_default =
            entry.is_none_or(|entry| entry.had_only_version(self.default.version));
        if is_reset || sequence.is_some() {
            self.advance_sequence(sequence.unwrap_or(0));
        }
        // Without its ledger or its policy, an inline successor would misread the key's grants.
        if let Some(algorithm) = self.default.policy.as_inline()
            && (is_reset || ledger_expiry > now || !had_only_default)
        {
            let last_due = get_repayment_time(debts).max(now);
            let expires_at = self.get_foreign_expiry(algorithm, last_due).max(ledger_expiry);
            let key_id = self.owner.compute_key_id(key);
            self.stop_refunds(key_id, expires_at);
        }
    }

    /// Evicts the keys that had recovered by `time`, and returns how many.
    pub fn evict_recovered(&mut self, time: u64, now: u64) -> usize {
        let Some(table) = self.table.clone() else { return 0 };
        let recovered_position =
            table.default.policy.as_inline().map_or(0, |algorithm| algorithm.get_position(time));
        let (mut inline_count, mut last_word, mut boxed_keys) = (0, 0, Vec::new());
        let mut writer = table.slots.open_writer();
        for (index, key, word) in table.slots.iter_keys() {
            match (word.load_state(), table.get_entry(index)) {
                // A key that is charged meanwhile stays.
                (Ok(mut observed), _) => {
                    let value = observed.get_value();
                    if value <= recovered_position && observed.retire_if_unchanged().is_ok() {
                        writer.remove_key(index);
                        (inline_count, last_word) = (inline_count + 1, value.max(last_word));
                    }
                }
                (_, Some(entry)) if has_recovered(entry, time, now) => {
                    boxed_keys.push((index, key, entry))
                }
                _ => {}
            }
        }
        drop(writer);
        self.key_count -= inline_count;
        self.owner.usage.key_count.fetch_sub(inline_count as u64, Relaxed);
        self.evicted_until =
            self.evicted_until.max(get_repayment_time(&self.get_inline_debts(last_word, now)));
        let mut evicted_count = inline_count;
        for (index, key, entry) in boxed_keys {
            let debts = entry.evict_members(now);
            if get_repayment_time(&debts) > now {
                // It was charged meanwhile. Callers who met it retired are waiting for this lock.
                entry.store.iter_members().for_each(|member| member.restore_word(None));
            } else {
                self.unlink_slot(&table, index, key, false, &debts, now);
                self.evicted_until = self.evicted_until.max(get_repayment_time(&debts));
                evicted_count += 1;
            }
        }
        evicted_count
    }

    /// Evicts a share of the shard's keys, and returns whether there were any to evict.
    #[cold]
    fn evict_key_fraction(&mut self, new_rank: Option<(u64, u64)>, now: u64) -> bool {
        let target_count = (self.key_count / EVICTED_SHARE_DIVISOR).max(1);
        let recovered_count = self.evict_recovered(now, now);
        let Some(table) = self.table.clone().filter(|_| recovered_count < target_count) else {
            return recovered_count > 0;
        };
        let max_rank = new_rank.filter(|_| self.key_count <= SMALL_SHARD_KEYS);
        let mut candidates = Vec::with_capacity(self.key_count);
        for (index, key, word) in table.slots.iter_keys() {
            let rank = match (word.load_state(), table.get_entry(index)) {
                (Ok(observed), _) => {
                    rank_debts(&self.get_inline_debts(observed.get_value(), now), now)
                }
                (_, Some(entry)) if entry.get_policy_version() != PINNED_POLICY => {
                    rank_debts(&entry.get_debts(now), now)
                }
                _ => (u64::MAX, u64::MAX),
            };
            candidates.extend(
                max_rank.is_none_or(|max_rank| rank <= max_rank).then_some((rank, index, key)),
            );
        }
        let victim_count = (target_count - recovered_count).min(candidates.len());
        if victim_count < candidates.len() {
            candidates.select_nth_unstable_by_key(victim_count, |(rank, ..)| *rank);
        }
        for (_, index, key) in &candidates[..victim_count] {
            let debts = self.remove_slot(&table, *index, *key, false, now);
            self.record_overflow_debts(key, table.get_entry(*index), &debts, now);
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
            || self.owner.usage.bytes.load(Relaxed) + self.owner.overflow.get_bytes() + added_bytes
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
            } else if self
                .evict_key_fraction(Some(rank_debts(&self.get_new_debts(state, now), now)), now)
            {
                if !fits_budget {
                    self.rebuild_table(self.key_count + 1);
                }
            } else {
                return false;
            }
        }
    }

    /// Counts an entry's present memory, and evicts keys if that exceeds the budget.
    pub fn update_entry_bytes(&mut self, entry: &KeyEntry<P>, now: u64) {
        if self.count_entry_bytes(entry, now) {
            self.evict_excess(now);
        }
    }

    /// As `update_entry_bytes`, for every entry of `table`.
    pub fn recount_entries(&mut self, table: &ShardTable<K, P>, now: u64) {
        for entry in table.slots.iter_keys().filter_map(|(index, ..)| table.get_entry(index)) {
            self.count_entry_bytes(entry, now);
        }
        self.evict_excess(now);
    }

    /// Returns whether the entry has grown.
    fn count_entry_bytes(&mut self, entry: &KeyEntry<P>, now: u64) -> bool {
        let (bytes, counted_bytes) = (entry.measure_bytes(now), entry.counted_bytes.load(Relaxed));
        entry.counted_bytes.store(bytes, Relaxed);
        self.set_bytes((self.bytes + bytes).saturating_sub(counted_bytes));
        bytes > counted_bytes
    }

    fn evict_excess(&mut self, now: u64) {
        while !self.fits_budget(1) && self.evict_key_fraction(None, now) {
            self.rebuild_table(self.key_count);
        }
    }

    /// Removes every key and every debt.
    #[cfg(feature = "http")]
    pub fn clear_shard(&mut self, now: u64) {
        if let Some(table) = self.table.clone() {
            table
                .slots
                .iter_keys()
                .for_each(|(index, key, _)| _ = self.remove_slot(&table, index, key, false, now));
        }
        self.remove_expired_records(u64::MAX);
        self.evicted_until = 0;
        self.rebuild_table(0);
    }
}

fn has_recovered<P: Policy>(entry: &KeyEntry<P>, time: u64, now: u64) -> bool {
    entry.get_policy_version() != PINNED_POLICY
        && entry.store.get_status(&|| now).is_ok_and(|status| status.reset_at <= time)
        && entry.get_ledger_expiry(now) <= now
}
