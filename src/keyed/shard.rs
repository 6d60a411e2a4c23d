//! One shard: the table that readers see, and what its writer keeps under the lock.
//!
//! A key's state is its slot's word, or a [`KeyEntry`] beside it if that word is retired. Every
//! move follows one rule: write the successor, then retire the old word with a swap that proves
//! the copy current. A caller who loads a retired word finds the successor without waiting.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, OnceLock, Weak};

use super::entry::KeyEntry;
use super::ledgers::KeyLedgers;
use super::memory::Slots;
use super::overflow::DebtPolicy;
use super::plans::{Plan, UNLISTED_PLAN};
use crate::algorithm::ledger::BucketLedger;
use crate::algorithm::{InlineAlgorithm, Ledger};
use crate::policy::Policy;
use crate::state::AtomicState;
use crate::store::STATE_TAG_BITS;
use crate::sync::{AtomicU64, OnceBox};

/// A label keeps this many low bits of a sequence number. One that has wrapped reads as a later one.
const LABEL_MASK: u64 = u32::MAX as u64 >> STATE_TAG_BITS;

/// A shard ignores the overruns from before this many of its latest resets.
const RECENT_RESET_COUNT: usize = 32;

/// The policy of keys that have none of their own.
pub struct DefaultPolicy<P> {
    pub policy: P,
    /// Starts at 1.
    pub version: u64,
    pub debt_policy: DebtPolicy,
}

impl<P: Policy> DefaultPolicy<P> {
    pub fn new(policy: P, version: u64) -> Arc<Self> {
        let algorithms = (0..P::COUNT).map(|index| policy.get_member_algorithm(index)).collect();
        Arc::new(Self { policy, version, debt_policy: DebtPolicy { algorithms, version } })
    }
}

type EntryCells<P> = Box<[OnceLock<Arc<KeyEntry<P>>>]>;

#[repr(C)]
pub struct ShardTable<K, P: Policy> {
    pub slots: Slots<K>,
    pub default: Arc<DefaultPolicy<P>>,
    /// The shard's settlement sequence number, for the grants of inline keys.
    pub sequence: AtomicU64,
    /// By slot index, once one is not 0: an inline key's plan, below the lowest sequence number that it
    /// refunds. Relaxed, since a label is written before any reader can reach its word.
    labels: OnceLock<Box<[AtomicU32]>>,
    /// By slot index. A cell is set under the lock, before the slot's word is retired.
    entries: OnceLock<EntryCells<P>>,
    /// Set when a rebuild starts to move words. After that, no key is inserted or removed here.
    pub successor: OnceBox<Weak<Self>>,
}

impl<K, P: Policy> ShardTable<K, P> {
    pub fn new(key_count: usize, default: Arc<DefaultPolicy<P>>, sequence: u64) -> Self {
        Self {
            slots: Slots::new(key_count),
            default,
            sequence: AtomicU64::new(sequence),
            labels: OnceLock::new(),
            entries: OnceLock::new(),
            successor: OnceBox::new(),
        }
    }

    #[inline(always)]
    fn get_label(&self, index: usize) -> u32 {
        self.labels
            .get()
            .and_then(|labels| labels.get(index))
            .map_or(0, |label| label.load(Relaxed))
    }

    #[inline(always)]
    pub fn get_plan(&self, index: usize) -> Plan {
        self.get_label(index) % UNLISTED_PLAN
    }

    pub fn get_min_sequence(&self, index: usize, shard_sequence: u64) -> u64 {
        let low_bits = u64::from(self.get_label(index) >> STATE_TAG_BITS);
        shard_sequence - (shard_sequence.wrapping_sub(low_bits) & LABEL_MASK)
    }

    #[inline]
    pub fn set_label(&self, index: usize, plan: Plan, min_sequence: u64) {
        let label = (min_sequence as u32) << STATE_TAG_BITS | plan;
        if label != self.get_label(index) {
            let labels = self
                .labels
                .get_or_init(|| (0..self.slots.len()).map(|_| AtomicU32::new(0)).collect());
            labels[index].store(label, Relaxed);
        }
    }

    /// The caller has seen the slot's word retired, or holds the lock.
    #[inline]
    pub fn get_entry(&self, index: usize) -> Option<&Arc<KeyEntry<P>>> {
        self.entries.get()?[index].get()
    }

    #[inline(always)]
    pub fn prefetch_entries(&self, hash: u64) {
        if let Some(labels) = self.labels.get() {
            super::memory::prefetch_group(labels, hash);
        }
        if let Some(cells) = self.entries.get() {
            super::memory::prefetch_group(cells, hash);
        }
    }

    pub fn set_entry(&self, index: usize, entry: Arc<KeyEntry<P>>) {
        let cells =
            self.entries.get_or_init(|| (0..self.slots.len()).map(|_| OnceLock::new()).collect());
        let is_first = cells[index].set(entry).is_ok();
        debug_assert!(is_first, "a slot gets one entry");
    }

    pub fn has_entries(&self) -> bool {
        self.entries.get().is_some()
    }

    pub const ENTRY_CELL_BYTES: usize = size_of::<OnceLock<Arc<KeyEntry<P>>>>();

    #[inline]
    pub fn get_slot_bytes(&self) -> usize {
        Slots::<K>::BYTES_PER_SLOT
            + self.labels.get().map_or(0, |_| size_of::<u32>())
            + self.entries.get().map_or(0, |_| Self::ENTRY_CELL_BYTES)
    }

    #[inline]
    pub fn get_bytes(&self) -> u64 {
        (size_of::<Self>() + 96 + self.slots.len() * self.get_slot_bytes()) as u64
    }
}

/// Copies `word` with `write_successor`, and retires it with that value.
pub fn move_word(word: &AtomicState, mut write_successor: impl FnMut(u64)) {
    let moved = word.update_state(|observed| {
        write_successor(observed.get_value());
        observed.retire_if_unchanged()
    });
    debug_assert!(moved.is_ok(), "only the holder of the shard's lock retires a slot's word");
}

/// What only the holder of the shard's lock uses. An insert reads the first cache line alone.
#[repr(C, align(64))]
pub struct Shard<K, P: Policy> {
    pub table: Option<Arc<ShardTable<K, P>>>,
    pub default: Arc<DefaultPolicy<P>>,
    pub key_count: usize,
    /// Slots of `table` that hold a key, live or removed.
    pub used_slot_count: usize,
    /// What the budget counts for this shard.
    pub bytes: u64,
    /// No lower than the sequence number of any grant whose entry has gone.
    pub sequence: u64,
    /// No recovered key that was evicted had recovered later. New keys start from here, so that a
    /// clock that steps back does not hand out those permits again.
    pub evicted_until: u64,
    /// Whether a key has gone whose grants the default would misread. New keys then refund only their own.
    pub has_foreign_grants: bool,
    /// The lowest sequence number that any key under the default refunds.
    pub min_sequence: u64,
    /// Key IDs, each with the sequence number that its reset left. Oldest first.
    recent_resets: VecDeque<(u64, u64)>,
    /// The changes of the default policy, which a promoted key's ledger starts from.
    pub ledger: BucketLedger,
    /// Each started as a copy of `ledger`, if its key is under the default.
    pub key_ledgers: KeyLedgers,
}

impl<K, P: Policy> Shard<K, P> {
    pub fn new(default: Arc<DefaultPolicy<P>>) -> Self {
        Self {
            table: None,
            default,
            key_count: 0,
            used_slot_count: 0,
            bytes: 0,
            sequence: 0,
            evicted_until: 0,
            has_foreign_grants: false,
            min_sequence: 0,
            recent_resets: VecDeque::new(),
            ledger: BucketLedger::EMPTY,
            key_ledgers: KeyLedgers::default(),
        }
    }

    /// Returns the new number, which is above `at_least`.
    pub fn advance_sequence(&mut self, at_least: u64) -> u64 {
        self.raise_sequence(self.sequence.max(at_least) + 1);
        self.sequence
    }

    pub fn raise_sequence(&mut self, sequence: u64) {
        self.sequence = self.sequence.max(sequence);
        if let Some(table) = &self.table {
            // Pairs with `get_state`: the refund that advanced it is visible.
            table.sequence.store(self.sequence, Release);
        }
    }

    pub fn record_reset(&mut self, key_id: u64) {
        self.recent_resets.retain(|(other_id, _)| *other_id != key_id);
        if self.recent_resets.len() == RECENT_RESET_COUNT {
            self.recent_resets.pop_front();
        }
        let sequence = self.advance_sequence(0);
        self.has_foreign_grants = true;
        self.recent_resets.push_back((key_id, sequence));
    }

    /// The sequence number that the key's last reset left, if that is recent.
    pub fn find_reset_sequence(&self, compute_key_id: impl FnOnce() -> u64) -> Option<u64> {
        let key_id = (!self.recent_resets.is_empty()).then(compute_key_id)?;
        self.recent_resets
            .iter()
            .find(|(other_id, _)| *other_id == key_id)
            .map(|(_, sequence)| *sequence)
    }

    /// Records that the default has replaced `previous`. No inline key's word was above `max_word`.
    pub fn record_default_change(
        &mut self,
        previous: &P,
        max_word: u64,
        now: u64,
        sequences: RangeInclusive<u64>,
    ) {
        let current = self.default.policy.as_inline();
        if !previous
            .as_inline()
            .zip(current)
            .is_some_and(|(previous, current)| previous.keeps_grants(current))
        {
            self.min_sequence = self.sequence;
        }
        if let (Some(InlineAlgorithm::Bucket(previous)), Some(InlineAlgorithm::Bucket(_))) =
            (previous.as_inline(), current)
        {
            self.ledger.record_policy_change(*previous, max_word, now, sequences);
        }
    }

    /// Frees what no grant depends on any more.
    pub fn drop_expired_records(&mut self, now: u64) {
        self.key_ledgers.drop_expired(now);
        match self.default.policy.as_inline() {
            Some(InlineAlgorithm::Bucket(gcra)) if !self.ledger.has_refilled(gcra, now) => {}
            _ => self.ledger.shrink_changes(0),
        }
    }

    /// The memory that the shard takes besides its table and keys.
    pub fn get_record_bytes(&self) -> u64 {
        (size_of::<Self>()
            + self.recent_resets.capacity() * size_of::<(u64, u64)>()
            + self.ledger.get_heap_bytes()
            + self.key_ledgers.get_bytes()) as u64
    }
}
