//! The sharded key table: lock-free lookups, and the locked paths that create and promote keys.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::KeyHasher;
use super::entry::{Debts, KeyEntry, PINNED_POLICY, SUPPLIED_POLICY, start_from_debts};
use super::memory::{ArcCells, Slots};
use super::overflow::Overflow;
use super::shard::{DefaultPolicy, Shard, ShardTable, move_word};
use crate::algorithm::{InlineAlgorithm, Origin};
use crate::policy::Policy;
use crate::state::AtomicState;
use crate::store::{ReadTime, create_state_id};
use crate::sync::{AtomicU64, Mutex, MutexGuard, lock_mutex};

/// Enough that rebuilding one shard of a full default table takes well under a millisecond.
const MAX_SHARD_COUNT: usize = if cfg!(atomic_limiter_loom) { 1 } else { 512 };
const MIN_KEYS_PER_SHARD: usize = 128;

/// A key's state when it is inserted.
pub enum NewState<P: Policy> {
    Inline(u64),
    Boxed(Arc<KeyEntry<P>>),
}

#[derive(Clone, Copy)]
pub struct Budget {
    pub max_keys: usize,
    pub max_bytes: u64,
}

/// Plain counters that order nothing.
pub struct Usage {
    pub key_count: AtomicU64,
    pub bytes: AtomicU64,
    pub overflow_count: AtomicU64,
}

type ShardCell<K, P> = Option<Box<Shard<K, P>>>;

pub struct KeyTable<K, P: Policy, S> {
    pub tables: ArcCells<ShardTable<K, P>>,
    pub shard_mask: usize,
    pub hasher: S,
    /// Tells keys apart where the user's hasher does not.
    identity_hasher: KeyHasher,
    pub state_id: u64,
    /// When the next step of eviction is due. Only a hint.
    pub next_sweep_at: AtomicU64,
    pub shards: Box<[Mutex<ShardCell<K, P>>]>,
    pub default: Mutex<Arc<DefaultPolicy<P>>>,
    /// Relaxed: a new limit may apply a moment late.
    max_keys: AtomicU64,
    max_bytes: AtomicU64,
    pub usage: CachePadded<Usage>,
    pub overflow: Overflow,
    /// The shard that eviction visits next.
    pub sweep_cursor: Mutex<usize>,
}

/// A locked shard, with the table that it belongs to.
pub struct ShardGuard<'a, K, P: Policy, S> {
    pub owner: &'a KeyTable<K, P, S>,
    pub index: usize,
    pub cell: MutexGuard<'a, ShardCell<K, P>>,
}

impl<K, P: Policy, S> Deref for ShardGuard<'_, K, P, S> {
    type Target = Shard<K, P>;

    #[inline]
    fn deref(&self) -> &Shard<K, P> {
        self.cell.as_deref().expect("a guard's shard exists")
    }
}

impl<K, P: Policy, S> DerefMut for ShardGuard<'_, K, P, S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Shard<K, P> {
        self.cell.as_deref_mut().expect("a guard's shard exists")
    }
}

impl<K: Hash + Eq + Clone, P: Policy, S: BuildHasher> KeyTable<K, P, S> {
    pub fn new(policy: P, hasher: S, budget: Budget) -> Self {
        let mut table = Self {
            tables: ArcCells::new(0),
            shard_mask: 0,
            hasher,
            identity_hasher: KeyHasher::default(),
            state_id: create_state_id(),
            next_sweep_at: AtomicU64::new(0),
            shards: Box::new([]),
            default: Mutex::new(DefaultPolicy::new(policy, 1)),
            max_keys: AtomicU64::new(0),
            max_bytes: AtomicU64::new(0),
            usage: CachePadded::new(Usage {
                key_count: AtomicU64::new(0),
                bytes: AtomicU64::new(0),
                overflow_count: AtomicU64::new(0),
            }),
            overflow: Overflow::new(),
            sweep_cursor: Mutex::new(0),
        };
        table.configure_budget(budget);
        table
    }

    pub fn set_budget(&self, budget: Budget) {
        self.max_keys.store(budget.max_keys as u64, Relaxed);
        self.max_bytes.store(budget.max_bytes, Relaxed);
    }

    #[inline]
    pub fn get_budget(&self) -> Budget {
        Budget {
            max_keys: self.max_keys.load(Relaxed) as usize,
            max_bytes: self.max_bytes.load(Relaxed),
        }
    }

    /// An unused table also gets a number of shards to suit the budget.
    pub fn configure_budget(&mut self, budget: Budget) {
        self.set_budget(budget);
        if self.shards.iter().all(|shard| lock_mutex(shard).is_none()) {
            let shard_count =
                1 << (budget.max_keys / MIN_KEYS_PER_SHARD).clamp(1, MAX_SHARD_COUNT).ilog2();
            (self.tables, self.shard_mask) = (ArcCells::new(shard_count), shard_count - 1);
            self.shards = (0..shard_count).map(|_| Mutex::new(None)).collect();
        }
    }

    #[inline(always)]
    pub fn compute_hash<Q: Hash + ?Sized>(&self, key: &Q) -> u64 {
        // The table uses the high bits, which a user's hasher may leave constant.
        self.hasher.hash_one(key).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    }

    pub fn compute_key_id<Q: Hash + ?Sized>(&self, key: &Q) -> u64 {
        self.identity_hasher.hash_one(key)
    }

    #[inline(always)]
    pub fn get_shard_index(&self, hash: u64) -> usize {
        (hash >> 55) as usize & self.shard_mask
    }

    #[inline(always)]
    pub fn get_state_id(&self, hash: u64) -> u64 {
        self.state_id.wrapping_add(hash)
    }

    #[inline]
    pub fn lock_shard(&self, index: usize) -> ShardGuard<'_, K, P, S> {
        let mut cell = lock_mutex(&self.shards[index]);
        cell.get_or_insert_with(|| Box::new(Shard::new(Arc::clone(&lock_mutex(&self.default)))));
        ShardGuard { owner: self, index, cell }
    }

    /// Locks each shard that has been used, in turn.
    pub fn iter_shards(&self) -> impl Iterator<Item = ShardGuard<'_, K, P, S>> {
        let shards = self.shards.iter().enumerate().map(|(index, shard)| ShardGuard {
            owner: self,
            index,
            cell: lock_mutex(shard),
        });
        shards.filter(|shard| shard.cell.is_some())
    }

    /// Runs `operation` on the key's slot without a lock, following rebuilds. The operation returns
    /// `None` if the slot's state is retired or cannot serve it, and then so may this.
    #[inline]
    pub fn with_slot<Q: Eq + ?Sized, T>(
        &self,
        hash: u64,
        key: &Q,
        mut operation: impl FnMut(&ShardTable<K, P>, usize, &AtomicState) -> Option<T>,
    ) -> Option<T>
    where
        K: Borrow<Q>,
    {
        loop {
            let guard = self.tables.load_cell(self.get_shard_index(hash))?;
            let mut followed: Option<Arc<ShardTable<K, P>>> = None;
            loop {
                let table = followed.as_deref().unwrap_or(&guard);
                // Loaded before the lookup, which then sees every key that this table will ever have.
                let successor = table.successor.get();
                if let Some((index, word)) =
                    table.slots.find_key(hash, |stored| stored.borrow() == key)
                {
                    if let Some(result) = operation(table, index, word) {
                        return Some(result);
                    }
                    // The successor's copy of a word is not final until that word is retired.
                    if word.load_state().is_ok() {
                        return None;
                    }
                }
                match successor.map(std::sync::Weak::upgrade) {
                    Some(Some(next)) => followed = Some(next),
                    Some(None) => break,
                    None if table.successor.get().is_some() => {}
                    None => return None,
                }
            }
        }
    }
}

impl<K: Hash + Eq + Clone, P: Policy, S: BuildHasher> ShardGuard<'_, K, P, S> {
    #[inline]
    pub fn find_slot<Q: Eq + ?Sized>(
        &self,
        hash: u64,
        key: &Q,
    ) -> Option<(Arc<ShardTable<K, P>>, usize)>
    where
        K: Borrow<Q>,
    {
        let table = self.table.as_ref()?;
        table
            .slots
            .find_key(hash, |stored| stored.borrow() == key)
            .map(|(index, _)| (Arc::clone(table), index))
    }

    /// An entry that is not in the table yet. Without a policy, it has the default.
    pub fn create_entry<'a, Q: Hash + ?Sized>(
        &self,
        (hash, key): (u64, &Q),
        policy: Option<&P>,
        now: u64,
        get_origin: impl Fn(usize) -> Origin<'a>,
    ) -> KeyEntry<P> {
        let DefaultPolicy { policy: default, version, .. } = &*self.default;
        let (policy, version) = policy
            .filter(|policy| *policy != default)
            .map_or((default, *version), |policy| (policy, SUPPLIED_POLICY));
        // An inline key's grants stay valid across entries, under the default policy that they were
        // made under. Any other key's ended with its last entry.
        let keeps_grants = default.as_inline().is_some() && version != SUPPLIED_POLICY;
        let (state_id, sequence) =
            (self.owner.get_state_id(hash), self.sequence + u64::from(!keeps_grants));
        let entry = KeyEntry::new(policy, version, now, get_origin, state_id, sequence);
        let (min_sequence, ledger) = match keeps_grants {
            true => (self.get_min_sequence(|| self.owner.compute_key_id(key)), Some(&self.ledger)),
            false => (sequence, None),
        };
        entry.store.iter_members().for_each(|member| member.import_ledger(min_sequence, ledger));
        if let Some(sequence) = self.find_reset_sequence(|| self.owner.compute_key_id(key)) {
            entry.store.void_grants(sequence);
        }
        entry
    }

    /// The slot's entry, which is created from its word if it has none.
    pub fn promote_slot<Q: Hash + ?Sized>(
        &mut self,
        table: &ShardTable<K, P>,
        index: usize,
        key: (u64, &Q),
        now: u64,
    ) -> Arc<KeyEntry<P>> {
        if let Some(entry) = table.get_entry(index) {
            return Arc::clone(entry);
        }
        let entry = Arc::new(self.create_entry(key, None, now, start_from_debts(Debts::default())));
        let member = entry.store.get_first_member();
        self.attach_entry(table, index, Arc::clone(&entry));
        move_word(table.slots.get_word(index), |word| member.restore_word(Some(word)));
        entry
    }

    fn attach_entry(&mut self, table: &ShardTable<K, P>, index: usize, entry: Arc<KeyEntry<P>>) {
        let get_bytes =
            || ShardTable::<K, P>::compute_bytes(table.slots.len(), table.has_entries());
        let previous_bytes = get_bytes();
        table.set_entry(index, entry);
        self.set_bytes(self.bytes + get_bytes() - previous_bytes);
    }

    /// Gives `entry` the supplied policy, or the default in place of an older or supplied one.
    pub fn apply_policy(&self, entry: &KeyEntry<P>, supplied: Option<&P>, time: ReadTime<'_>) {
        let DefaultPolicy { policy: default, version, .. } = &*self.default;
        let (policy, version) = match supplied {
            _ if entry.get_policy_version() == PINNED_POLICY => return,
            Some(policy) if policy != default => (policy, SUPPLIED_POLICY),
            _ => (default, *version),
        };
        // It is not evicted while the lock is held.
        let _ = entry.store.set_policy(policy, time);
        entry.policy_version.store(version, Relaxed);
    }

    /// Inserts a key that the shard lacks. If there is no room for it, keeps its debt instead.
    #[inline]
    pub fn insert_key(&mut self, hash: u64, key: K, state: NewState<P>, now: u64) {
        let mut bytes = super::hasher::estimate_heap_bytes(&key) as u64;
        if let NewState::Boxed(entry) = &state {
            entry.counted_bytes.store(entry.measure_bytes(now), Relaxed);
            bytes += entry.counted_bytes.load(Relaxed);
        }
        if self.claim_capacity(bytes, &state, now) {
            self.write_key(hash, key, state, bytes);
        } else {
            let debts = self.get_new_debts(&state, now);
            let entry = if let NewState::Boxed(entry) = &state { Some(entry) } else { None };
            if entry.is_some() {
                self.record_removal(entry, &key, false, &debts, now);
            }
            self.record_overflow_debts(&key, entry, &debts, now);
        }
    }

    #[inline]
    fn write_key(&mut self, hash: u64, key: K, state: NewState<P>, bytes: u64) {
        let shard = &mut **self;
        let table = shard.table.as_deref().expect("`claim_capacity` has created the table");
        let had_entries = table.has_entries();
        table.slots.open_writer().insert_key(hash, key, |index| match state {
            NewState::Inline(word) => table.slots.get_word(index).restore_state(word),
            NewState::Boxed(entry) => {
                table.set_entry(index, entry);
                table.slots.get_word(index).retire_state();
            }
        });
        let get_bytes =
            |has_entries| ShardTable::<K, P>::compute_bytes(table.slots.len(), has_entries);
        let total_bytes =
            shard.bytes + bytes + get_bytes(table.has_entries()) - get_bytes(had_entries);
        (shard.key_count, shard.used_slot_count) = (shard.key_count + 1, shard.used_slot_count + 1);
        self.set_bytes(total_bytes);
    }

    #[inline]
    pub fn set_bytes(&mut self, bytes: u64) {
        if bytes != self.bytes {
            self.owner.usage.bytes.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
            self.bytes = bytes;
        }
    }

    /// Replaces the table with one for `key_capacity` keys.
    pub fn rebuild_table(&mut self, key_capacity: usize) {
        self.replace_table(key_capacity, Arc::clone(&self.default), &|| 0);
    }

    /// Returns the highest word that it has moved. `time` is read only if `default` is a new policy,
    /// and must not panic.
    fn replace_table(
        &mut self,
        key_capacity: usize,
        default: Arc<DefaultPolicy<P>>,
        time: ReadTime<'_>,
    ) -> u64 {
        let (mut bytes, mut max_word) = (self.get_record_bytes(), 0);
        let next = (key_capacity > 0)
            .then(|| Arc::new(ShardTable::new(key_capacity, Arc::clone(&default), self.sequence)));
        if let (Some(old), Some(next)) = (&self.table, &next) {
            // The user's `Clone` and `Hash` run first, so that a panic in them changes nothing.
            let (mut moves, mut writer) =
                (Vec::with_capacity(self.key_count), next.slots.open_writer());
            for (index, key, word) in old.slots.iter_keys() {
                bytes += super::hasher::estimate_heap_bytes(key) as u64;
                writer.insert_key(
                    self.owner.compute_hash(key),
                    key.clone(),
                    |next_index| match old.get_entry(index) {
                        None => moves.push((word, next.slots.get_word(next_index))),
                        Some(entry) => {
                            bytes += entry.counted_bytes.load(Relaxed);
                            next.set_entry(next_index, Arc::clone(entry));
                            next.slots.get_word(next_index).retire_state();
                        }
                    },
                );
            }
            old.successor.get_or_init(|| Box::new(Arc::downgrade(next)));
            let change = old
                .default
                .policy
                .as_inline()
                .zip(next.default.policy.as_inline())
                .filter(|(old, next)| old != next);
            for (word, next_word) in moves {
                move_word(word, |value| {
                    max_word = value.max(max_word);
                    next_word.restore_state(
                        change.map_or(value, |(old, next)| old.convert_word(value, time(), next)),
                    )
                });
            }
        }
        bytes += next.as_ref().map_or(0, |next| {
            ShardTable::<K, P>::compute_bytes(next.slots.len(), next.has_entries())
        });
        (self.table, self.used_slot_count, self.default) = (next.clone(), self.key_count, default);
        self.owner.tables.replace_cell(self.index, next);
        self.set_bytes(bytes);
        max_word
    }

    /// How many bytes a table for `key_capacity` keys would add.
    pub fn get_growth_bytes(&self, key_capacity: usize) -> u64 {
        let (slot_count, has_entries) = self
            .table
            .as_ref()
            .map_or((0, false), |table| (table.slots.len(), table.has_entries()));
        let get_bytes = |slot_count| ShardTable::<K, P>::compute_bytes(slot_count, has_entries);
        get_bytes(Slots::<K>::get_slot_count(key_capacity)).saturating_sub(get_bytes(slot_count))
    }

    /// Makes `default` the policy of every key that has none of its own.
    pub fn change_default(&mut self, default: &Arc<DefaultPolicy<P>>, time: ReadTime<'_>) {
        if default.version <= self.default.version {
            return;
        }
        let previous = Arc::clone(&self.default);
        let changes_layout =
            previous.policy.as_inline().is_some() && default.policy.as_inline().is_none();
        if changes_layout {
            self.promote_inline_keys(time());
        }
        let first_sequence = self.advance_sequence(0);
        let (started_at, max_word) =
            (time(), self.replace_table(self.key_count, Arc::clone(default), time));
        let sequences = first_sequence..=self.advance_sequence(0) - 1;
        let now = time();
        // The first word was converted earlier, when it was further in debt.
        let elapsed = match previous.policy.as_inline() {
            Some(InlineAlgorithm::Bucket(gcra)) => {
                gcra.get_position(now.saturating_sub(started_at))
            }
            _ => 0,
        };
        self.record_default_change(
            &previous.policy,
            max_word.saturating_add(elapsed),
            now,
            sequences,
        );
        let Some(table) = self.table.clone() else { return };
        for entry in table.slots.iter_keys().filter_map(|(index, ..)| table.get_entry(index)) {
            if entry.get_policy_version() != SUPPLIED_POLICY {
                self.apply_policy(entry, None, time);
            }
        }
        if changes_layout {
            self.recount_entries(&table, now);
        }
    }

    /// Gives an entry to each key that has not recovered, before a default that needs them.
    fn promote_inline_keys(&mut self, now: u64) {
        self.evict_recovered(now, now);
        let Some(table) = self.table.clone() else { return };
        for (index, key, _) in table.slots.iter_keys() {
            self.promote_slot(&table, index, (self.owner.compute_hash(key), key), now);
        }
    }
}
