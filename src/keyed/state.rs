//! A key's state, as a word or as an entry. Only [`ShardTable::get_state`] tells which it is.

use std::sync::atomic::Ordering::Relaxed;

use super::entry::{Debts, KeyEntry};
use super::plans::{DEFAULT_PLAN, Plan, PlanList};
use super::shard::ShardTable;
use crate::algorithm::InlineAlgorithm;
use crate::policy::Policy;
use crate::state::{AtomicState, ObservedState};
use crate::store::{LockMode, ReadTime, Store};

pub enum KeyState<'a, P: Policy> {
    Inline(InlineKey<'a, P>),
    Entry(&'a KeyEntry<P>),
}

/// A key whose whole state is one word.
pub struct InlineKey<'a, P> {
    pub word: &'a AtomicState,
    pub observed: ObservedState<'a>,
    pub policy: &'a P,
    pub algorithm: InlineAlgorithm<'a>,
    pub plan: Plan,
    /// For its grants.
    pub sequence: u64,
}

impl<'a, P: Policy> InlineKey<'a, P> {
    /// `None` if the word is retired, or the policy needs more than a word.
    #[inline(always)]
    pub fn new(
        word: &'a AtomicState,
        policy: &'a P,
        plan: Plan,
        get_sequence: impl FnOnce() -> u64,
    ) -> Option<Self> {
        let (algorithm, observed) = (policy.as_inline()?, word.load_state().ok()?);
        Some(Self { word, observed, policy, algorithm, plan, sequence: get_sequence() })
    }
}

impl<K, P: Policy> ShardTable<K, P> {
    /// The state of a live slot. `None` if it has been moved or evicted, which a holder of the
    /// shard's lock never sees.
    #[inline(always)]
    pub fn get_state<'a>(
        &'a self,
        plans: &'a PlanList<P>,
        index: usize,
        word: &'a AtomicState,
    ) -> Option<KeyState<'a, P>> {
        let get_sequence = || self.sequence.load(Relaxed);
        let inline = match self.get_plan(index) {
            DEFAULT_PLAN => InlineKey::new(word, &self.default.policy, DEFAULT_PLAN, get_sequence),
            plan => plans
                .get_policy(plan)
                .and_then(|policy| InlineKey::new(word, policy, plan, get_sequence)),
        };
        match inline {
            Some(key) => Some(KeyState::Inline(key)),
            None => {
                let entry = &**self.get_entry(index)?;
                super::memory::prefetch_value(entry);
                Some(KeyState::Entry(entry))
            }
        }
    }

    /// The index, key and state of each live slot, for the holder of the shard's lock.
    pub fn iter_states<'a>(
        &'a self,
        plans: &'a PlanList<P>,
    ) -> impl Iterator<Item = (usize, &'a K, KeyState<'a, P>)> {
        self.slots.iter_keys().filter_map(|(index, key, word)| {
            Some((index, key, self.get_state(plans, index, word)?))
        })
    }
}

impl<P: Policy> KeyState<'_, P> {
    #[inline(always)]
    pub fn get_plan(&self) -> Plan {
        match self {
            Self::Inline(key) => key.plan,
            Self::Entry(entry) => entry.get_plan(),
        }
    }

    #[inline(always)]
    pub fn has_policy(&self, policy: &P, time: ReadTime) -> bool {
        match self {
            Self::Inline(key) => key.policy == policy,
            Self::Entry(entry) => policy.is_policy_of(&entry.store.members, time),
        }
    }

    /// Whether it has been as good as unused since `time`.
    #[inline]
    pub fn has_recovered(&self, time: u64, now: u64) -> bool {
        match self {
            Self::Inline(key) => key.observed.get_value() <= key.algorithm.get_position(time),
            Self::Entry(entry) => entry.store.get_pause_end() <= time && entry.is_unused(time, now),
        }
    }

    pub fn get_debts(&self, now: u64) -> Debts {
        match self {
            Self::Inline(key) => {
                Debts::from_first(key.algorithm.get_debt(key.observed.get_value(), now))
            }
            Self::Entry(entry) => entry.get_debts(now),
        }
    }

    /// Retires the state and returns its last debts, unless `is_evictable` rejects those or it changes meanwhile.
    #[inline]
    pub fn evict_state(
        self,
        now: u64,
        lock_mode: LockMode,
        is_evictable: impl Fn(&Debts) -> bool,
    ) -> Option<Debts> {
        match self {
            Self::Inline(mut key) => {
                let debts =
                    Debts::from_first(key.algorithm.get_debt(key.observed.get_value(), now));
                (is_evictable(&debts) && key.observed.retire_if_unchanged().is_ok())
                    .then_some(debts)
            }
            Self::Entry(entry) => entry.evict_members(now, lock_mode, is_evictable),
        }
    }

    /// Runs `read` on the entry's store, or on a copy of the word, so that it promotes nothing.
    pub fn read_store<T>(&self, state_id: u64, read: impl FnOnce(&Store<P>) -> T) -> T {
        match self {
            Self::Entry(entry) => read(&entry.store),
            Self::Inline(InlineKey { observed, policy, plan, sequence, .. }) => {
                let copy = KeyEntry::new(
                    *policy,
                    *plan,
                    0,
                    Debts::default().to_origins(),
                    state_id,
                    *sequence,
                );
                copy.store.void_grants(*sequence);
                copy.store.get_first_member().restore_word(Some(observed.get_value()));
                read(&copy.store)
            }
        }
    }
}
