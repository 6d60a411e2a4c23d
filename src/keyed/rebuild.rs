//! Replaces a shard's table while decisions go on: to resize it, to change its default policy, or to
//! demote entries that have become words again.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::guard::{NewState, ShardGuard};
use super::hasher::estimate_heap_bytes;
use super::memory::Slots;
use super::plans::DEFAULT_PLAN;
use super::shard::{DefaultPolicy, ShardTable, move_word};
use super::state::KeyState;
use crate::algorithm::InlineAlgorithm;
use crate::policy::Policy;
use crate::store::ReadTime;

/// The changes of the default, which no eviction frees, take about this share of the budget at most.
const CHANGES_SHARE_DIVISOR: usize = 8;

/// What a new table differs in, besides its size.
#[derive(Clone, Copy)]
enum Change<'a, P> {
    None,
    Demote {
        now: u64,
    },
    /// `time` must not panic.
    Default {
        default: &'a Arc<DefaultPolicy<P>>,
        time: ReadTime<'a>,
    },
}

impl<K: Hash + Eq + Clone, P: Policy, S: BuildHasher> ShardGuard<'_, K, P, S> {
    /// Replaces the table with one for `key_capacity` keys.
    pub fn rebuild_table(&mut self, key_capacity: usize) {
        self.replace_table(key_capacity, Change::None);
    }

    /// Drops the slots of removed keys, and the entries that a word can stand for.
    pub fn compact_table(&mut self, now: u64) {
        self.replace_table(self.key_count, Change::Demote { now });
    }

    pub fn has_many_removed_keys(&self) -> bool {
        4 * (self.used_slot_count - self.key_count) > self.key_count
    }

    /// Gives a key whose window has grown a new entry, in which a decision finds the pool at once.
    /// Callers who meet the old one evicted wait for the shard's lock.
    pub fn replace_grown_entry(
        &mut self,
        table: &ShardTable<K, P>,
        index: usize,
        (hash, key): (u64, K),
        now: u64,
    ) -> bool {
        let Some((entry, next)) =
            table.get_entry(index).and_then(|entry| Some((entry, entry.take_grown_entry(now)?)))
        else {
            return false;
        };
        self.count_entry_bytes(entry);
        self.unlink_slots(table, [index]);
        self.insert_key(hash, key, NewState::Boxed(Arc::new(next)), now);
        if self.has_many_removed_keys() {
            self.rebuild_table(self.key_count);
        }
        true
    }

    pub fn can_demote(&self, state: &KeyState<P>, now: u64) -> bool {
        let KeyState::Entry(entry) = state else { return false };
        self.get_plan_policy(entry.get_plan()).is_some_and(|policy| policy.as_inline().is_some())
            && entry.fits_in_word(now)
    }

    /// Returns the highest word under the default that it has moved.
    fn replace_table(&mut self, key_capacity: usize, change: Change<P>) -> u64 {
        let default = Arc::clone(if let Change::Default { default, .. } = change {
            default
        } else {
            &self.default
        });
        let (mut bytes, mut max_word) = (0, 0);
        let next = (key_capacity > 0)
            .then(|| Arc::new(ShardTable::new(key_capacity, Arc::clone(&default), self.sequence)));
        if let (Some(old), Some(next)) = (&self.table.clone(), &next) {
            // The user's `Clone` and `Hash` run first, so that a panic in them changes nothing.
            let (mut moves, mut writer) =
                (Vec::with_capacity(self.key_count), next.slots.open_writer());
            let keep_entry = |index, next_index| {
                let entry = old.get_entry(index).expect("the slot has an entry");
                next.set_entry(next_index, Arc::clone(entry));
                next.slots.get_word(next_index).retire_state();
                entry.counted_bytes.load(Relaxed)
            };
            for (index, key, state) in old.iter_states(&self.owner.plans) {
                let becomes_word =
                    matches!(change, Change::Demote { now } if self.can_demote(&state, now));
                bytes += estimate_heap_bytes(key) as u64;
                writer.insert_key(self.owner.compute_hash(key), key.clone(), |next_index| {
                    match state {
                        KeyState::Entry(_) if !becomes_word => {
                            bytes += keep_entry(index, next_index)
                        }
                        _ => {
                            next.set_label(
                                next_index,
                                state.get_plan(),
                                old.get_min_sequence(index, self.sequence),
                            );
                            moves.push((index, next_index));
                        }
                    }
                });
            }
            old.successor.get_or_init(|| Box::new(Arc::downgrade(next)));
            let algorithms = old
                .default
                .policy
                .as_inline()
                .zip(default.policy.as_inline())
                .filter(|(old, next)| old != next);
            let mut ledgers = std::mem::take(&mut self.key_ledgers);
            for (index, next_index) in moves {
                if let Some(ledger) = ledgers.take_ledger(index) {
                    self.key_ledgers.insert_ledger(next_index, ledger);
                }
                let next_word = next.slots.get_word(next_index);
                match (old.get_entry(index), change) {
                    (Some(entry), Change::Demote { now }) => {
                        let is_moved = entry.export_word(now, &|word, min_sequence| {
                            next.sequence.fetch_max(entry.store.get_sequence(), Relaxed);
                            next.set_label(next_index, entry.get_plan(), min_sequence);
                            next_word.restore_state(word);
                        });
                        bytes += if is_moved { 0 } else { keep_entry(index, next_index) };
                    }
                    (_, Change::Default { time, .. }) if old.get_plan(index) == DEFAULT_PLAN => {
                        move_word(old.slots.get_word(index), |word| {
                            max_word = word.max(max_word);
                            next_word.restore_state(
                                algorithms.map_or(word, |(old, next)| {
                                    old.convert_word(word, time(), next)
                                }),
                            );
                        });
                    }
                    _ => move_word(old.slots.get_word(index), |word| next_word.restore_state(word)),
                }
            }
        }
        if let Some(next) = &next {
            (bytes, self.sequence) = (bytes + next.get_bytes(), next.sequence.load(Relaxed));
        }
        (self.table, self.used_slot_count, self.default) = (next.clone(), self.key_count, default);
        self.owner.tables.replace_cell(self.index, next);
        self.set_bytes(bytes + self.get_record_bytes());
        max_word
    }

    /// How many bytes a table for `key_capacity` keys would add.
    pub fn get_growth_bytes(&self, key_capacity: usize) -> u64 {
        let (slot_count, slot_bytes) = (self.table.as_ref())
            .map_or((0, Slots::<K>::BYTES_PER_SLOT), |table| {
                (table.slots.len(), table.get_slot_bytes())
            });
        (Slots::<K>::get_slot_count(key_capacity).saturating_sub(slot_count) * slot_bytes) as u64
    }

    /// Makes `default` the policy of every key that has none of its own.
    pub fn change_default(&mut self, default: &Arc<DefaultPolicy<P>>, time: ReadTime<'_>) {
        if default.version <= self.default.version {
            return;
        }
        let (previous, started_at) = (Arc::clone(&self.default), time());
        self.evict_recovered(started_at, started_at, crate::store::LockMode::Wait);
        if let Some(table) = self.table.clone() {
            for (index, key, state) in table.iter_states(&self.owner.plans) {
                // A key's own ledger must record the change.
                let needs_entry = default.policy.as_inline().is_none()
                    || self.key_ledgers.get_ledger(index).is_some();
                if needs_entry && state.get_plan() == DEFAULT_PLAN {
                    self.promote_slot(&table, index, (self.owner.compute_hash(key), key));
                }
            }
        }
        let first_sequence = self.advance_sequence(0);
        let max_word = self.replace_table(self.key_count, Change::Default { default, time });
        let (sequences, now) = (first_sequence..=self.advance_sequence(0) - 1, time());
        // The first word was converted earlier, when it was further in debt.
        let elapsed = match previous.policy.as_inline() {
            Some(InlineAlgorithm::Bucket(gcra)) => {
                gcra.get_position(now.saturating_sub(started_at))
            }
            _ => 0,
        };
        let max_word = max_word.saturating_add(elapsed);
        let shard_bytes = self.owner.get_budget().max_bytes as usize / self.owner.shards.len();
        self.change_records(|shard| {
            shard.record_default_change(&previous.policy, max_word, now, sequences);
            shard.ledger.shrink_changes(shard_bytes / CHANGES_SHARE_DIVISOR);
        });
        let Some(table) = self.table.clone() else { return };
        for (_, _, state) in table.iter_states(&self.owner.plans) {
            if let KeyState::Entry(entry) = state
                && entry.get_plan() == DEFAULT_PLAN
            {
                entry.change_policy(&default.policy, self.sequence, time);
                self.count_entry_bytes(entry);
            }
        }
        self.evict_excess(now);
    }
}
