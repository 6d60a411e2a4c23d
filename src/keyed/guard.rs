//! A locked shard, and how it creates, promotes and inserts keys.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::entry::{Debts, KeyEntry};
use super::plans::{DEFAULT_PLAN, Plan, UNLISTED_PLAN};
use super::shard::{Shard, ShardTable, move_word};
use super::table::{KeyTable, ShardCell};
use crate::algorithm::Origin;
use crate::policy::Policy;
use crate::store::ReadTime;
use crate::sync::MutexGuard;

/// A key's state when it is inserted.
pub enum NewState<P: Policy> {
    Inline(NewWord),
    Boxed(Arc<KeyEntry<P>>),
}

#[derive(Clone, Copy)]
pub struct NewWord {
    pub value: u64,
    pub plan: Plan,
    pub min_sequence: u64,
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

    /// `None` for a plan whose policy only its entry has.
    pub fn get_plan_policy(&self, plan: Plan) -> Option<&P> {
        if plan == DEFAULT_PLAN {
            Some(&self.default.policy)
        } else {
            self.owner.plans.get_policy(plan)
        }
    }

    #[inline]
    pub fn select_plan(&self, supplied: Option<&P>) -> Plan {
        supplied.map_or(DEFAULT_PLAN, |policy| self.owner.plans.intern_policy(policy))
    }

    /// The state of a key that is not in the table yet, if one word can hold it.
    #[inline]
    pub fn create_word(&self, policy: &P, plan: Plan, now: u64, origin: Origin) -> Option<NewWord> {
        let value = policy.as_inline().filter(|_| plan < UNLISTED_PLAN)?.create_word(now, origin);
        let min_sequence =
            if plan != DEFAULT_PLAN || self.has_foreign_grants { self.sequence + 1 } else { 0 };
        Some(NewWord { value, plan, min_sequence })
    }

    /// An entry for a key that is not in the table yet. It refunds no earlier grant.
    pub fn create_entry<'a, Q: Hash + ?Sized>(
        &self,
        (hash, key): (u64, &Q),
        policy: &P,
        plan: Plan,
        now: u64,
        get_origin: impl Fn(usize) -> Origin<'a>,
    ) -> KeyEntry<P> {
        let sequence = self.sequence + 1;
        let entry =
            KeyEntry::new(policy, plan, now, get_origin, self.owner.get_state_id(hash), sequence);
        entry.store.iter_members().for_each(|member| member.import_ledger(sequence, None));
        self.void_reset_grants(&entry, key);
        entry
    }

    /// As `create_word`, or else `create_entry`.
    #[cfg(feature = "serde")]
    pub fn create_state<'a>(
        &self,
        key: (u64, &K),
        supplied: Option<&P>,
        now: u64,
        get_origin: impl Fn(usize) -> Origin<'a>,
    ) -> NewState<P> {
        let (policy, plan) = (supplied.unwrap_or(&self.default.policy), self.select_plan(supplied));
        match self.create_word(policy, plan, now, get_origin(0)) {
            Some(word) => NewState::Inline(word),
            None => {
                NewState::Boxed(Arc::new(self.create_entry(key, policy, plan, now, get_origin)))
            }
        }
    }

    /// An entry for an inline key, which settles its grants. The caller sets its word.
    pub fn create_slot_entry<Q: Hash + ?Sized>(
        &self,
        table: &ShardTable<K, P>,
        index: usize,
        (hash, key): (u64, &Q),
    ) -> KeyEntry<P> {
        let (plan, min_sequence) =
            (table.get_plan(index), table.get_min_sequence(index, self.sequence));
        let policy = self.get_plan_policy(plan).expect("an inline key's plan is listed");
        let entry = KeyEntry::new(
            policy,
            plan,
            0,
            Debts::default().get_origins(),
            self.owner.get_state_id(hash),
            self.sequence,
        );
        let (min_sequence, ledger) = match plan {
            DEFAULT_PLAN => (min_sequence.max(self.min_sequence), Some(&self.ledger)),
            _ => (min_sequence, None),
        };
        let ledger = self.key_ledgers.get_ledger(index).or(ledger);
        entry.store.get_first_member().import_ledger(min_sequence, ledger);
        self.void_reset_grants(&entry, key);
        entry
    }

    fn void_reset_grants<Q: Hash + ?Sized>(&self, entry: &KeyEntry<P>, key: &Q) {
        if let Some(sequence) = self.find_reset_sequence(|| self.owner.compute_key_id(key)) {
            entry.store.void_grants(sequence);
        }
    }

    /// The slot's entry, which is created from its word if it has none.
    pub fn promote_slot<Q: Hash + ?Sized>(
        &mut self,
        table: &ShardTable<K, P>,
        index: usize,
        key: (u64, &Q),
    ) -> Arc<KeyEntry<P>> {
        if let Some(entry) = table.get_entry(index) {
            return Arc::clone(entry);
        }
        let (entry, previous_bytes) =
            (Arc::new(self.create_slot_entry(table, index, key)), table.get_bytes());
        table.set_entry(index, Arc::clone(&entry));
        self.change_records(|shard| shard.key_ledgers.take_ledger(index));
        self.set_bytes(self.bytes + table.get_bytes() - previous_bytes);
        move_word(table.slots.get_word(index), |word| {
            entry.store.get_first_member().restore_word(Some(word))
        });
        entry
    }

    /// Gives `entry` the supplied policy, or else the default.
    pub fn apply_policy(
        &self,
        entry: &KeyEntry<P>,
        hash: u64,
        supplied: Option<&P>,
        time: ReadTime<'_>,
    ) {
        let policy = supplied.unwrap_or(&self.default.policy);
        if !policy.is_policy_of(&entry.store.members, time) {
            let now = time();
            entry
                .get_debts(now)
                .members
                .into_iter()
                .for_each(|debt| entry.raise_earlier_debt(debt, now));
        }
        entry.change_policy(policy, self.sequence, time);
        entry.set_plan(self.select_plan(supplied), self.owner.get_state_id(hash));
    }

    /// Inserts a key that the shard lacks. If there is no room for it, keeps its debt instead.
    #[inline(always)]
    pub fn insert_key(&mut self, hash: u64, key: K, state: NewState<P>, now: u64) {
        let mut bytes = super::hasher::estimate_heap_bytes(&key) as u64;
        match &state {
            NewState::Inline(NewWord { min_sequence: 0, .. }) => {}
            NewState::Inline(word) => self.raise_sequence(word.min_sequence),
            NewState::Boxed(entry) => bytes += entry.recount_bytes().1,
        }
        if self.claim_capacity(bytes, &state, now) {
            self.write_key(hash, key, state, bytes);
        } else {
            let (plan, debts) = self.describe_new_state(&state, now);
            self.record_removal(
                plan,
                if let NewState::Boxed(entry) = &state { Some(entry) } else { None },
            );
            self.record_overflow_debts(&key, plan, &debts, now);
        }
    }

    #[inline(always)]
    fn write_key(&mut self, hash: u64, key: K, state: NewState<P>, bytes: u64) {
        let shard = &mut **self;
        let table = shard.table.as_deref().expect("`claim_capacity` has created the table");
        let previous_bytes = table.get_bytes();
        table.slots.open_writer().insert_key(
            hash,
            key,
            #[inline(always)]
            |index| match state {
                NewState::Inline(NewWord { value, plan, min_sequence }) => {
                    table.set_label(index, plan, min_sequence);
                    table.slots.get_word(index).restore_state(value);
                }
                NewState::Boxed(entry) => {
                    table.set_entry(index, entry);
                    table.slots.get_word(index).retire_state();
                }
            },
        );
        let total_bytes = shard.bytes + bytes + table.get_bytes() - previous_bytes;
        (shard.key_count, shard.used_slot_count) = (shard.key_count + 1, shard.used_slot_count + 1);
        self.set_bytes(total_bytes);
    }

    /// Runs `change`, and counts what it does to the memory of the shard's records.
    #[inline]
    pub fn change_records<T>(&mut self, change: impl FnOnce(&mut Shard<K, P>) -> T) -> T {
        let (previous_bytes, result) = (self.get_record_bytes(), change(self));
        self.set_bytes((self.bytes + self.get_record_bytes()).saturating_sub(previous_bytes));
        result
    }

    #[inline]
    pub fn set_bytes(&mut self, bytes: u64) {
        if bytes != self.bytes {
            self.owner.usage.bytes.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
            self.bytes = bytes;
        }
    }
}
